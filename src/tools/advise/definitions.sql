-- What the planner needs of the functions, in the form of `placement::schema::Objects`. Their bodies are left out.
SELECT json_build_object('functions', json_agg(json_build_object(
    'schema', n.nspname, 'name', p.proname, 'aggregate', p.prokind = 'a', 'volatile', p.provolatile = 'v',
    'returns_set', p.proretset,
    'columns', CASE WHEN t.typtype = 'c' THEN ARRAY(SELECT attname::text FROM pg_catalog.pg_attribute
                                                    WHERE attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped
                                                    ORDER BY attnum)
                    WHEN t.typtype <> 'p' THEN '{}' END)))::text
FROM pg_catalog.pg_proc p
JOIN pg_catalog.pg_namespace n ON n.oid = p.pronamespace
JOIN pg_catalog.pg_type t ON t.oid = p.prorettype
