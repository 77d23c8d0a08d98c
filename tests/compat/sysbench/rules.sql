SELECT keyway.shard_table('sbtest1', 'id'), keyway.shard_table('sbtest2', 'id');
