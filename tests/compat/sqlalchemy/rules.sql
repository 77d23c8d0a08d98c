SELECT keyway.shard_table('teams', 'id');
SELECT keyway.shard_table(name, 'team_id'), keyway.colocate_references(name) FROM unnest('{projects, tasks}'::text[]) name;
