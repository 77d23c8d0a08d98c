SELECT keyway.shard_table('passages', 'tenant');
