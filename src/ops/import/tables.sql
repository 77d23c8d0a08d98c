-- The tables that hold rows, in the form of `source::ImportedTable`.
WITH RECURSIVE ancestry (oid, ancestor) AS (
    SELECT oid, oid FROM pg_catalog.pg_class WHERE oid >= 16384 AND relkind = 'r' AND relpersistence <> 't'
    UNION
    SELECT oid, inhparent FROM ancestry JOIN pg_catalog.pg_inherits ON inhrelid = ancestor)
SELECT coalesce(json_agg(json_build_object(
    'oid', c.oid::int8, 'name', format('%I.%I', n.nspname, c.relname), 'rows', greatest(c.reltuples, 0)::int8,
    'is_logged', c.relpersistence = 'p',
    'family', ARRAY(SELECT ARRAY[an.nspname, a.relname] FROM ancestry y JOIN pg_catalog.pg_class a ON a.oid = y.ancestor
                    JOIN pg_catalog.pg_namespace an ON an.oid = a.relnamespace WHERE y.oid = c.oid),
    'weak_identity', CASE WHEN c.relreplident <> 'f' AND identity.numbers IS NULL
                          THEN CASE c.relreplident WHEN 'n' THEN 'NOTHING' ELSE 'DEFAULT' END END,
    'has_generated_identity', EXISTS (
        SELECT FROM pg_catalog.pg_attribute WHERE attrelid = c.oid AND attgenerated <> '' AND NOT attisdropped
           AND (c.relreplident = 'f' OR coalesce(attnum = ANY (identity.numbers), true))),
    'columns', ARRAY(
        SELECT jsonb_build_object('name', attname, 'is_nullable', NOT attnotnull, 'identifies', coalesce(attnum = ANY (identity.numbers), false)) || coalesce((
            WITH RECURSIVE chain (type) AS (
                SELECT atttypid UNION SELECT typbasetype FROM chain JOIN pg_catalog.pg_type t ON t.oid = type AND typtype = 'd')
            SELECT jsonb_build_object('base_type', format('%s.%I', t.typnamespace::regnamespace, t.typname),
                                      'equals', format('OPERATOR(%s.%s)', o.oprnamespace::regnamespace, o.oprname))
            FROM chain JOIN pg_catalog.pg_type t ON t.oid = type AND typtype <> 'd' AND t.oid >= 16384
            JOIN pg_catalog.pg_opclass p ON p.oid = identity.classes[array_position(identity.numbers, attnum) - 1]
            JOIN pg_catalog.pg_amop m ON (amopfamily, amoplefttype, amoprighttype, amopstrategy) = (opcfamily, opcintype, opcintype, 3)
            JOIN pg_catalog.pg_operator o ON o.oid = amopopr), '{}')
        FROM pg_catalog.pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND attgenerated = ''
        ORDER BY attnum)
) ORDER BY n.nspname, c.relname), '[]')
FROM pg_catalog.pg_class c
JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
LEFT JOIN LATERAL (
    SELECT indkey[:indnkeyatts - 1], indclass FROM pg_catalog.pg_index
    WHERE indrelid = c.oid AND indimmediate
      AND CASE c.relreplident WHEN 'i' THEN indisreplident WHEN 'n' THEN false ELSE indisprimary END) identity (numbers, classes) ON true
WHERE c.oid IN (SELECT oid FROM ancestry)
  AND NOT EXISTS (SELECT FROM pg_catalog.pg_depend WHERE (classid, objid, deptype) = ('pg_catalog.pg_class'::regclass, c.oid, 'e'))
