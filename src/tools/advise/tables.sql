-- The tables and views, in the form of `source::SourceTable`. Partitions count for their topmost table.
WITH RECURSIVE base (type, root) AS (
    SELECT oid, oid FROM pg_catalog.pg_type WHERE typtype <> 'd'
    UNION ALL
    SELECT t.oid, root FROM base JOIN pg_catalog.pg_type t ON t.typbasetype = base.type AND t.typtype = 'd'
), listed AS MATERIALIZED (
    SELECT c.oid, n.nspname, c.relname, c.relkind,
           ARRAY(SELECT attnum FROM pg_catalog.pg_attribute
                 WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum) AS numbers
    FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
    WHERE c.oid >= 16384 AND c.relkind IN ('r', 'p', 'v') AND NOT c.relispartition AND c.relpersistence <> 't'
      AND NOT EXISTS (SELECT FROM pg_catalog.pg_depend
                      WHERE (classid, objid, deptype) = ('pg_catalog.pg_class'::regclass, c.oid, 'e')))
SELECT coalesce(json_agg(json_build_object(
    'oid', c.oid::int8, 'schema', c.nspname, 'name', c.relname,
    'written', concat_ws('.', quote_ident(nullif(c.nspname, 'public')), quote_ident(c.relname)),
    'bytes', coalesce((SELECT sum(pg_table_size(relid)) FROM pg_partition_tree(c.oid)), pg_table_size(c.oid)),
    'view', CASE c.relkind WHEN 'v' THEN rtrim(pg_get_viewdef(c.oid), ';') END,
    'columns', ARRAY(
        SELECT json_build_object(
            'name', a.attname, 'written', quote_ident(a.attname), 'type_oid', a.atttypid::int8,
            'type_name', format_type(root, NULL),
            'kind', CASE WHEN t.typname ~ '^int[248]$' THEN 'integer' WHEN t.typname = 'uuid' THEN 'uuid'
                         WHEN t.typname IN ('text', 'varchar') AND o.collisdeterministic THEN 'text'
                         WHEN t.typname ~ '^(date|timestamp|timestamptz)$' AND a.atttypmod NOT BETWEEN 0 AND 5 THEN t.typname END,
            'is_time', t.typname IN ('date', 'timestamp', 'timestamptz'),
            'is_scalar', t.typcategory IN ('B', 'D', 'E', 'I', 'N', 'S') OR t.typname = 'uuid',
            'is_serial', a.attidentity <> '' OR own ~ 'nextval[(]',
            'is_drawn', a.attidentity <> '' OR own ~ '(nextval|gen_random_uuid|uuid_generate_v[147][a-z]*|uuid_?v[47])[(]')
        FROM pg_catalog.pg_attribute a
        JOIN base ON base.type = a.atttypid JOIN pg_catalog.pg_type t ON t.oid = root
        LEFT JOIN pg_catalog.pg_collation o ON o.oid = a.attcollation
        LEFT JOIN pg_catalog.pg_attrdef d ON (d.adrelid, d.adnum) = (a.attrelid, a.attnum)
        CROSS JOIN coalesce(pg_get_expr(d.adbin, d.adrelid), '') own
        WHERE a.attrelid = c.oid AND a.attnum = ANY (c.numbers) ORDER BY a.attnum),
    'uniques', ARRAY(
        SELECT json_build_object('name', x.relname, 'is_primary', i.indisprimary, 'columns', ARRAY(
            SELECT array_position(c.numbers, number) - 1 FROM unnest(i.indkey[:i.indnkeyatts - 1]) number WHERE number > 0))
        FROM pg_catalog.pg_index i JOIN pg_catalog.pg_class x ON x.oid = i.indexrelid
        WHERE i.indrelid = c.oid AND (i.indisunique OR i.indisexclusion) ORDER BY x.relname),
    'references', ARRAY(
        SELECT json_build_object('name', k.conname, 'target', k.confrelid::int8, 'pairs', ARRAY(
            SELECT ARRAY[array_position(c.numbers, own) - 1, array_position(target.numbers, other) - 1]
            FROM unnest(k.conkey, k.confkey) pair (own, other)))
        FROM pg_catalog.pg_constraint k JOIN listed target ON target.oid = k.confrelid
        WHERE k.conrelid = c.oid AND k.contype = 'f' ORDER BY k.conname)
) ORDER BY c.nspname, c.relname), '[]')::text
FROM listed c
