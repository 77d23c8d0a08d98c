SELECT keyway.shard_table('customers', 'id'), keyway.shard_table('orders', 'customer_id'),
       keyway.shard_table('visits', 'customer_id'), keyway.reference_table('countries');
