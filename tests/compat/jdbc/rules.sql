SELECT keyway.shard_table('payments', 'account');
