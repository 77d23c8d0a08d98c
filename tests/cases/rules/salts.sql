SELECT keyway.salt_key('orders', '42', 4, 'id'), keyway.salt_key('order_items', '42', 4, 'order_id')
SELECT keyway.salt_key('orders', '7', 2, 'id'), keyway.salt_key('order_items', '7', 2, 'order_id')
SELECT keyway.salt_key('reviews', '3', 16, 'user_id')
