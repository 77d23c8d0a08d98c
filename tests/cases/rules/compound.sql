SELECT keyway.shard_table('orders', 'user_id, id'), keyway.shard_table('order_items', 'user_id, order_id')
SELECT keyway.shard_table('payments', 'user_id, id'), keyway.shard_table('reviews', 'user_id, product_id')
