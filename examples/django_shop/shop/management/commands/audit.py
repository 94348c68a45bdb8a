from django.core.management.base import BaseCommand, CommandError
from django.db.models import Count, F, Sum
from shop.models import Customer, Invoice


class Command(BaseCommand):
    help = "Fail if a customer was invoiced twice for a period, or owes what no invoice shows."

    def handle(self, **options):
        periods = Invoice.objects.values("customer__name", "period").annotate(count=Count("id"))
        for twice in periods.filter(count__gt=1):
            raise CommandError(f"{twice['customer__name']} was invoiced twice: {twice['period']}")
        customers = Customer.objects.annotate(billed=Sum("invoice__amount", default=0))
        for customer in customers.exclude(owed=F("billed")):
            raise CommandError(f"{customer.name} owes {customer.owed}, not {customer.billed}")
