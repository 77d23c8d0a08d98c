from django.conf import settings
from django.db import migrations, models


def fill_domains(apps, _editor):
    for customer in apps.get_model("shop", "Customer").objects.all():
        customer.domain = customer.email.split("@")[1]
        customer.save()


class Migration(migrations.Migration):
    dependencies = [("shop", "0002_seed"), migrations.swappable_dependency(settings.AUTH_USER_MODEL)]
    operations = [
        migrations.RenameField("Customer", "mail", "email"),
        migrations.AlterField("Customer", "email", models.CharField(max_length=200)),
        migrations.AddField("Customer", "domain", models.CharField(max_length=100, null=True)),
        migrations.RunPython(fill_domains, migrations.RunPython.noop),
        migrations.AlterField("Customer", "domain", models.CharField(max_length=100, db_index=True)),
        migrations.AlterUniqueTogether("Customer", {("tenant", "email")}),
        migrations.AlterField("Product", "price", models.DecimalField(max_digits=12, decimal_places=2)),
        migrations.RunSQL("UPDATE shop_product SET price = price / 100", "UPDATE shop_product SET price = price * 100"),
        migrations.AlterField("Order", "number", models.BigIntegerField()),
        migrations.AddField("Order", "details", models.JSONField(default=dict)),
        migrations.AddField("Order", "clerk", models.ForeignKey(settings.AUTH_USER_MODEL, models.SET_NULL, null=True)),
    ]
