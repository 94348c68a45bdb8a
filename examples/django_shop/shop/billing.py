"""Ordinary ORM code, which knows nothing of leaders or fences."""

from django.db import transaction
from django.db.models import F

from shop.models import Customer, Invoice

LATE_FEE = 5


def invoice_everyone(period):
    """Idempotent: a second call for the period finds its invoices, and adds none."""
    for customer in Customer.objects.exclude(invoice__period=period):
        with transaction.atomic():
            Invoice.objects.create(customer=customer, period=period, amount=customer.price)
            Customer.objects.filter(pk=customer.pk).update(owed=F("owed") + customer.price)
    Invoice.objects.filter(period__lt=period).update(late=True)


def charge_late_fees():
    """Not idempotent: each call charges again."""
    return Customer.objects.filter(invoice__late=True).update(fees=F("fees") + LATE_FEE)
