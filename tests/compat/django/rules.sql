SELECT keyway.reference_table('shop_tenant'), keyway.reference_table('auth_user');
SELECT keyway.shard_table(name, 'tenant_id'), keyway.colocate_references(name)
FROM unnest('{shop_customer, shop_product, shop_order, shop_line}'::text[]) name;

-- The test runner copies this database, and with it the same rules.
CREATE DATABASE shop_rules;
\connect shop_rules
SELECT keyway.reference_table('shop_tenant'), keyway.reference_table('auth_user');
SELECT keyway.shard_table(name, 'tenant_id'), keyway.colocate_references(name)
FROM unnest('{shop_customer, shop_product, shop_order, shop_line}'::text[]) name;
