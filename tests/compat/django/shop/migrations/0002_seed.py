from django.db import migrations


def seed(apps, _editor):
    tenant, customer, product, order = (apps.get_model("shop", n) for n in ["Tenant", "Customer", "Product", "Order"])
    tenants = tenant.objects.bulk_create(tenant(name=f"shop {n}") for n in range(8))
    product.objects.bulk_create(product(tenant=t, sku=f"p{n}", price=250 * n + t.id) for t in tenants for n in range(5))
    customers = customer.objects.bulk_create(
        customer(tenant=t, mail=f"c{n}@host{n % 3}.example") for n in range(6) for t in tenants
    )
    order.objects.bulk_create(order(tenant=c.tenant, customer=c, number=n) for n, c in enumerate(customers * 2))


class Migration(migrations.Migration):
    dependencies = [("shop", "0001_initial")]
    operations = [migrations.RunPython(seed, migrations.RunPython.noop)]
