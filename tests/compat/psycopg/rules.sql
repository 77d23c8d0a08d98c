SELECT keyway.shard_table('readings', 'sensor');
