-- The tables and views, in the form of `source::SourceTable`. Partitions and children count for their topmost table.
WITH RECURSIVE base (type, root) AS (
    SELECT oid, oid FROM pg_catalog.pg_type WHERE typtype <> 'd'
    UNION ALL
    SELECT t.oid, root FROM base JOIN pg_catalog.pg_type t ON t.typbasetype = base.type AND t.typtype = 'd'
), family (member, top) AS (
    SELECT oid, oid FROM pg_catalog.pg_class WHERE oid >= 16384 AND oid NOT IN (SELECT inhrelid FROM pg_catalog.pg_inherits)
    UNION
    SELECT inhrelid, top FROM family JOIN pg_catalog.pg_inherits ON inhparent = member
), listed AS MATERIALIZED (
    SELECT c.oid, n.nspname, c.relname, c.relkind, ARRAY(SELECT member FROM family WHERE top = c.oid) AS members,
           ARRAY(SELECT attname FROM pg_catalog.pg_attribute
                 WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum) AS names
    FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
    WHERE c.oid IN (SELECT top FROM family) AND c.relkind IN ('r', 'p', 'v', 'm', 'f') AND c.relpersistence <> 't' AND n.nspname <> 'keyway'
      AND NOT EXISTS (SELECT FROM pg_catalog.pg_depend
                      WHERE (classid, objid, deptype) = ('pg_catalog.pg_class'::regclass, c.oid, 'e')))
SELECT coalesce(json_agg(json_build_object(
    'oid', c.oid::int8, 'schema', c.nspname, 'name', c.relname,
    'written', concat_ws('.', quote_ident(nullif(c.nspname, 'public')), quote_ident(c.relname)),
    'bytes', (SELECT sum(pg_table_size(member)) FROM unnest(c.members) member),
    'is_table', c.relkind IN ('r', 'p'),
    'is_copyable', NOT EXISTS (SELECT FROM pg_catalog.pg_class WHERE oid = ANY (c.members) AND (relforcerowsecurity OR relhasrules)),
    'children', ARRAY(SELECT ARRAY[nspname, relname] FROM pg_catalog.pg_class m JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
                      WHERE m.oid = ANY (c.members) AND m.oid <> c.oid),
    'view', CASE c.relkind WHEN 'v' THEN rtrim(pg_get_viewdef(c.oid), ';') END,
    'columns', ARRAY(
        SELECT json_build_object(
            'name', a.attname, 'written', quote_ident(a.attname), 'type_oid', a.atttypid::int8,
            'type_name', format_type(root, NULL),
            'kind', CASE WHEN a.attgenerated <> '' THEN NULL
                         WHEN t.typname ~ '^int[248]$' THEN 'integer' WHEN t.typname = 'uuid' THEN 'uuid'
                         WHEN t.typname IN ('text', 'varchar') AND o.collisdeterministic THEN 'text'
                         WHEN t.typname ~ '^(date|timestamp|timestamptz)$' AND a.atttypmod NOT BETWEEN 0 AND 5 THEN t.typname END,
            'is_time', t.typname IN ('date', 'timestamp', 'timestamptz'),
            'is_scalar', t.typcategory IN ('B', 'D', 'E', 'I', 'N', 'S') OR t.typname = 'uuid',
            'is_serial', a.attidentity <> '' OR own ~ 'nextval[(]')
        FROM pg_catalog.pg_attribute a
        JOIN base ON base.type = a.atttypid JOIN pg_catalog.pg_type t ON t.oid = root
        LEFT JOIN pg_catalog.pg_collation o ON o.oid = a.attcollation
        LEFT JOIN pg_catalog.pg_attrdef d ON (d.adrelid, d.adnum) = (a.attrelid, a.attnum)
        CROSS JOIN coalesce(pg_get_expr(d.adbin, d.adrelid), '') own
        WHERE a.attrelid = c.oid AND a.attname = ANY (c.names) ORDER BY a.attnum),
    'primary_key', ARRAY(
        SELECT array_position(c.names, attname) - 1 FROM pg_catalog.pg_constraint
        JOIN pg_catalog.pg_attribute ON attrelid = conrelid AND attnum = ANY (conkey) WHERE conrelid = c.oid AND contype = 'p'),
    'references', ARRAY(
        SELECT json_build_object('target', target.oid::int8, 'pairs', pairs)
        FROM pg_catalog.pg_constraint k JOIN listed target ON k.confrelid = ANY (target.members)
        CROSS JOIN LATERAL (
            SELECT array_agg(ARRAY[array_position(c.names, a.attname) - 1, array_position(target.names, b.attname) - 1])
                   FILTER (WHERE a.attname = ANY (c.names) AND b.attname = ANY (target.names))
            FROM unnest(k.conkey, k.confkey) pair (own, other)
            JOIN pg_catalog.pg_attribute a ON (a.attrelid, a.attnum) = (k.conrelid, own)
            JOIN pg_catalog.pg_attribute b ON (b.attrelid, b.attnum) = (k.confrelid, other)) found (pairs)
        WHERE k.conrelid = ANY (c.members) AND k.contype = 'f' AND k.conparentid = 0 AND pairs IS NOT NULL ORDER BY k.conname)
) ORDER BY c.nspname, c.relname), '[]')::text
FROM listed c
