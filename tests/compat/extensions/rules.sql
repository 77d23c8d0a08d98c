SELECT keyway.shard_table('readings', 'meter'), keyway.shard_table('places', 'region');
