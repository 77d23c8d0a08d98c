"""A multi-tenant shop, with the contrib apps and Django's own `id` keys and foreign keys."""

import io
import os
from contextlib import redirect_stderr
from urllib.parse import urlsplit

import django
from django.conf import settings
from django.core.management import call_command
from django.core.paginator import Paginator
from django.db import IntegrityError, connection, transaction
from django.db.models import Avg, Count, Exists, F, Max, OuterRef, Q, Subquery, Sum, Window
from django.db.models.functions import Rank
from django.test.runner import DiscoverRunner

url = urlsplit(os.environ["DATABASE_URL"])
login = {"NAME": url.path[1:], "USER": url.username, "PASSWORD": url.password, "HOST": url.hostname, "PORT": url.port}
contrib = ["admin", "auth", "contenttypes", "sessions", "sites", "flatpages", "redirects", "postgres"]
settings.configure(
    DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", **login, "TEST": {"TEMPLATE": "shop_rules"}}},
    INSTALLED_APPS=[*(f"django.contrib.{name}" for name in contrib), "shop"],
    DEFAULT_AUTO_FIELD="django.db.models.BigAutoField",
    SECRET_KEY="not secret",
)
django.setup()

from django.contrib.auth.models import Permission, User  # noqa: E402
from django.contrib.sessions.backends.db import SessionStore  # noqa: E402
from shop.models import Customer, Line, Order, Product, Tenant  # noqa: E402


def show(rows):
    print(list(rows))


def write():
    clerk = User.objects.create_user("clerk")
    clerk.user_permissions.set(Permission.objects.filter(codename__endswith="_order"))
    session = SessionStore()
    session["user"] = clerk.username
    session.save()
    print(sorted(clerk.get_all_permissions()), SessionStore(session.session_key)["user"])

    products = {(product.tenant_id, product.sku): product for product in Product.objects.all()}
    Line.objects.bulk_create(
        Line(tenant_id=order.tenant_id, order=order, product=products[order.tenant_id, f"p{n}"], quantity=n + 1)
        for order in Order.objects.all()
        for n in range(order.number % 4)
    )
    for tenant in Tenant.objects.order_by("name"):
        for email in ["c1@host1.example", "new@host9.example"]:
            customer, created = Customer.objects.get_or_create(tenant=tenant, email=email)
            print(created, end=" ")
        with transaction.atomic():
            product = Product.objects.select_for_update().get(tenant=tenant, sku="p1")
            product.stock = F("stock") - 3
            product.save()
            order = customer.order_set.create(
                tenant=tenant, number=1000 + tenant.id, clerk=clerk, details={"rush": True}
            )
            order.lines.create(tenant=tenant, product=product, quantity=3)
            print(Order.objects.select_for_update().select_related("customer").get(pk=order.pk).customer.email)
        Product.objects.update_or_create(tenant=tenant, sku="p2", defaults={"stock": tenant.id})

    for product in products.values():
        product.price += 1
    print(Product.objects.bulk_update(products.values(), ["price"]))
    restocked = [Product(tenant=tenant, sku="p4", price=1, stock=7) for tenant in Tenant.objects.all()]
    Product.objects.bulk_create(
        restocked, update_conflicts=True, unique_fields=["tenant", "sku"], update_fields=["stock"]
    )
    for broken in [Customer(tenant_id=2, email="new@host9.example"), Order(tenant_id=2, customer_id=10**9, number=0)]:
        try:
            with transaction.atomic():
                Product.objects.update(stock=0)
                broken.save()
        except IntegrityError as error:
            print(type(error.__cause__).__name__)


def read():
    orders = Order.objects.order_by("number")
    show((o.number, o.customer.email, o.tenant.name) for o in orders.select_related("customer", "tenant")[10:14])
    show(orders.filter(tenant_id=3, customer__domain="host1.example").values_list("number", "customer__email"))
    show(sorted(line.product.sku for line in o.lines.all()) for o in orders.prefetch_related("lines__product")[:6])
    totals = orders.annotate(total=Sum(F("lines__quantity") * F("lines__product__price")), count=Count("lines"))
    page = Paginator(totals.filter(count__gt=1), 7).page(3)
    print(page.paginator.count, [(order.number, order.total) for order in page])
    show(Tenant.objects.annotate(n=Count("order"), top=Max("order__number")).order_by("name").values_list("n", "top"))
    print(Product.objects.aggregate(Avg("price"), Sum("stock"), low=Count("id", filter=Q(stock__lt=10))))
    latest = Order.objects.filter(customer=OuterRef("pk")).order_by("-number").values("number")[:1]
    show(Customer.objects.annotate(last=Subquery(latest)).order_by("-last").values_list("email", "last")[:10])
    print(orders.filter(~Exists(Line.objects.filter(order=OuterRef("pk")))).count())
    ranked = Product.objects.annotate(rank=Window(Rank(), partition_by="sku", order_by="-price"))
    show(ranked.filter(rank=1).order_by("sku").values_list("sku", "tenant__name"))
    show(Customer.objects.order_by("domain").values_list("domain", flat=True).distinct())
    print(orders.filter(details__rush=True, clerk__username="clerk").count(), len(Order.objects.in_bulk()))
    print(sum(order.number * at for at, order in enumerate(orders.iterator(chunk_size=9))))
    with transaction.atomic():
        print(sum(line.quantity for line in Line.objects.select_related("order").iterator(chunk_size=20)))
        print(len(Product.objects.select_for_update(skip_locked=True).filter(sku="p0")))


def delete():
    print(sorted(Customer.objects.filter(domain="host2.example").delete()[1].items()))
    print(Line.objects.filter(order__customer__domain="host0.example").update(quantity=F("quantity") * 2))
    User.objects.get(username="clerk").delete()
    print(Order.objects.filter(clerk=None).count(), Line.objects.aggregate(Sum("quantity")))


def run_tests():
    with connection.cursor() as cursor:
        cursor.execute("SELECT FROM pg_database WHERE datname = 'shop_rules'")
        if cursor.rowcount == 0:
            cursor.execute("CREATE DATABASE shop_rules")
    runner = DiscoverRunner(interactive=False, verbosity=0)
    runner.run_checks = lambda databases: None
    # Its report has times in it.
    with redirect_stderr(io.StringIO()) as report:
        failures = runner.run_tests(["shop"])
    print(report.getvalue() if failures else report.getvalue().partition("Ran ")[2].partition(" in ")[0])


call_command("migrate", skip_checks=True)
write()
read()
delete()
call_command("migrate", "shop", "0002", skip_checks=True)
call_command("migrate", skip_checks=True)
show(connection.introspection.table_names())
call_command("inspectdb", "shop_order", "shop_line")
run_tests()
