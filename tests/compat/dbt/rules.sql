SELECT keyway.shard_table('sales', 'shop'), keyway.shard_table('daily', 'shop');
