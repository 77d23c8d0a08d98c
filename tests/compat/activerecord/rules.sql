SELECT keyway.shard_table('blogs', 'id');
SELECT keyway.shard_table(name, 'blog_id'), keyway.colocate_references(name) FROM unnest('{posts, comments}'::text[]) name;
