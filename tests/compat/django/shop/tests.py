"""For Django's test runner, which creates a database of its own and empties it between tests."""

from django.db import IntegrityError
from django.test import TestCase, TransactionTestCase

from shop.models import Customer, Tenant


def add_customers() -> None:
    for number in range(8):
        Customer.objects.create(tenant=Tenant.objects.create(name=f"tried{number}"), email="tried@example.com")


class RolledBack(TestCase):
    def test_a_customer_is_unique_within_its_tenant(self):
        add_customers()
        with self.assertRaises(IntegrityError):
            Customer.objects.create(tenant=Tenant.objects.get(name="tried3"), email="tried@example.com")


class Flushed(TransactionTestCase):
    def test_customers_go_with_their_tenant(self):
        add_customers()
        Tenant.objects.filter(name__in=["tried1", "tried2"]).delete()
        self.assertEqual(Customer.objects.filter(email="tried@example.com").count(), 6)
