SELECT keyway.shard_table(name, 'org') FROM unnest('{members,projects,tasks}'::text[]) name;
