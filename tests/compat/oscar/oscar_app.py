"""django-oscar as it is published: its migrations, its checkout, and some reports."""

import os
from decimal import Decimal
from typing import Any
from urllib.parse import urlsplit

import django
import oscar
from django.conf import settings
from django.core.management import call_command
from django.db import IntegrityError, transaction
from django.db.models import Count, Sum
from oscar import defaults

url = urlsplit(os.environ["DATABASE_URL"])
login = {"NAME": url.path[1:], "USER": url.username, "PASSWORD": url.password, "HOST": url.hostname, "PORT": url.port}
settings.configure(
    DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", **login}},
    INSTALLED_APPS=[*oscar.INSTALLED_APPS, "sorl.thumbnail"],
    HAYSTACK_CONNECTIONS={"default": {"ENGINE": "haystack.backends.simple_backend.SimpleEngine"}},
    DEFAULT_AUTO_FIELD="django.db.models.AutoField",
    SECRET_KEY="not secret",
    SITE_ID=1,
    **{name: getattr(defaults, name) for name in dir(defaults) if name.startswith("OSCAR_")},
)
django.setup()

from django.contrib.auth.models import User  # noqa: E402
from oscar.core.loading import get_class, get_model  # noqa: E402
from oscar.test import factories  # noqa: E402

Basket, Order, Line = get_model("basket", "Basket"), get_model("order", "Order"), get_model("order", "Line")
Product, Review = get_model("catalogue", "Product"), get_model("reviews", "ProductReview")


def check_out(user: Any, products: list[Any], number: int) -> Any:
    basket = Basket.objects.create(owner=user)
    basket.strategy = get_class("partner.strategy", "Default")()
    for quantity, product in enumerate(products, 1):
        basket.add_product(product, quantity)
    with transaction.atomic():
        order = factories.create_order(number=number, basket=basket, user=user, guest_email="guest@example.com")
        order.notes.create(message="packed")
    return order


def main() -> None:
    call_command("migrate", verbosity=0)
    products = [
        factories.create_product(title=f"p{n}", upc=f"u{n}", price=Decimal(n + 1), num_in_stock=900) for n in range(6)
    ]
    country = get_model("address", "Country").objects.create(iso_3166_1_a2="NL", printable_name="Netherlands")
    users = [User.objects.create(username=f"user{n}") for n in range(12)]
    for n, user in enumerate(users):
        user.addresses.create(line1=f"Street {n}", postcode="1234 AB", country=country)
        Review.objects.create(product=products[n % 6], user=user, score=n % 5, title="t", body="b")
    orders = [
        check_out(user, products[n % 4 : n % 4 + 3], 1000 + n)
        for n, user in enumerate([*users, *users[:5], None, None])
    ]

    for taken in [
        lambda: User.objects.create(username="user3"),
        lambda: Order.objects.filter(pk=orders[1].pk).update(number="1000"),
    ]:
        try:
            with transaction.atomic():
                taken()
        except IntegrityError as error:
            print(str(error).splitlines()[0])
    users[2].delete()
    products[5].delete()
    orders[4].delete()

    print(list(Order.objects.order_by("number").values_list("number", "user__username", "total_incl_tax")))
    print(
        list(
            Line.objects.values_list("product__title")
            .annotate(Sum("quantity"), Count("order__user", distinct=True))
            .order_by("product__title")
        )
    )
    print(
        list(
            User.objects.annotate(spent=Sum("orders__lines__line_price_incl_tax"))
            .order_by("username")
            .values_list("username", "spent")
        )
    )
    print(list(Product.objects.order_by("title").values_list("title", "rating", "stockrecords__num_allocated")))
    print(
        Basket.objects.filter(owner=None).count(),
        get_model("analytics", "UserRecord").objects.aggregate(Sum("num_orders")),
    )


main()
