-- A customer's own tables go by the customer, and those that have only a parent's id by that. The catalogue stays plain.
SELECT keyway.shard_table(name, key) FROM (VALUES
    ('auth_user', 'id'), ('address_useraddress', 'user_id'), ('basket_basket', 'owner_id'), ('basket_line', 'basket_id'),
    ('order_order', 'user_id'), ('order_line', 'order_id'), ('order_lineprice', 'order_id'), ('order_ordernote', 'order_id'),
    ('analytics_userrecord', 'user_id'), ('reviews_productreview', 'user_id')) own (name, key);
