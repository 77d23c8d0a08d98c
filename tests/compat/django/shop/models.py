from django.conf import settings
from django.db import models


class Tenant(models.Model):
    name = models.CharField(max_length=50, unique=True)


class Owned(models.Model):
    tenant = models.ForeignKey(Tenant, models.CASCADE)

    class Meta:
        abstract = True


class Customer(Owned):
    email = models.CharField(max_length=200)
    domain = models.CharField(max_length=100, db_index=True)

    class Meta:
        unique_together = [("tenant", "email")]


class Product(Owned):
    sku = models.CharField(max_length=20)
    price = models.DecimalField(max_digits=12, decimal_places=2)
    stock = models.PositiveIntegerField(default=100)

    class Meta:
        unique_together = [("tenant", "sku")]


class Order(Owned):
    customer = models.ForeignKey(Customer, models.CASCADE)
    number = models.BigIntegerField()
    details = models.JSONField(default=dict)
    clerk = models.ForeignKey(settings.AUTH_USER_MODEL, models.SET_NULL, null=True)


class Line(Owned):
    order = models.ForeignKey(Order, models.CASCADE, related_name="lines")
    product = models.ForeignKey(Product, models.PROTECT)
    quantity = models.IntegerField()
