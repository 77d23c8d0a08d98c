from django.db import migrations, models


def table(name, /, **fields):
    return migrations.CreateModel(name, [("id", models.BigAutoField(primary_key=True)), *fields.items()])


def owned(name, **fields):
    return table(name, tenant=models.ForeignKey("shop.Tenant", models.CASCADE), **fields)


class Migration(migrations.Migration):
    initial = True
    operations = [
        table("Tenant", name=models.CharField(max_length=50, unique=True)),
        owned("Customer", mail=models.CharField(max_length=100)),
        owned(
            "Product",
            sku=models.CharField(max_length=20),
            price=models.IntegerField(),
            stock=models.PositiveIntegerField(default=100),
        ),
        owned("Order", customer=models.ForeignKey("shop.Customer", models.CASCADE), number=models.IntegerField()),
        owned(
            "Line",
            order=models.ForeignKey("shop.Order", models.CASCADE, related_name="lines"),
            product=models.ForeignKey("shop.Product", models.PROTECT),
            quantity=models.IntegerField(),
        ),
        migrations.AlterUniqueTogether("Product", {("tenant", "sku")}),
    ]
