SELECT keyway.shard_table('accounts', 'id'), keyway.shard_table('entries', 'account_id'), keyway.reference_table('currencies');
