SELECT keyway.shard_table('messages', 'room');
