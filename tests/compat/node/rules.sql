SELECT keyway.shard_table('todos', 'owner');
