from django.db import models


class Customer(models.Model):
    name = models.CharField(max_length=100, unique=True)
    price = models.IntegerField()
    owed = models.IntegerField(default=0)
    fees = models.IntegerField(default=0)


class Invoice(models.Model):
    # As in many real shops, no constraint stands in the way of a second invoice for a period.
    customer = models.ForeignKey(Customer, models.PROTECT)
    period = models.DateTimeField()
    amount = models.IntegerField()
    late = models.BooleanField(default=False)
