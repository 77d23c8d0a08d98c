-- What there is to ask about a schema under its rules, in the form of `trial::Questions`.
WITH routine AS (
    SELECT p.* FROM pg_proc p JOIN pg_language l ON l.oid = prolang AND lanname NOT IN ('c', 'internal')
    WHERE p.oid >= 16384 AND pronamespace <> 'keyway'::regnamespace
      AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = ('pg_proc'::regclass, p.oid, 'e'))
), statement (sql) AS (
    SELECT format('SELECT * FROM %s', relation::regclass) FROM keyway.user_relation WHERE relkind = 'v'
    UNION ALL
    SELECT format('SELECT %s.%I(%s)', pronamespace::regnamespace, proname, (
        SELECT string_agg(concat(CASE WHEN provariadic <> 0 AND place = pronargs THEN 'VARIADIC ' END, 'NULL::', format_type(type, NULL)),
                          ', ' ORDER BY place)
        FROM unnest(proargtypes) WITH ORDINALITY argument (type, place)))
    FROM routine WHERE prokind = 'f' AND prorettype NOT IN ('trigger'::regtype, 'event_trigger'::regtype)
    UNION ALL
    SELECT statement FROM keyway.trigger_probe
), cost (subject, cause) AS (
    SELECT format('%s on %s', name, relation), 'Each new value is looked for on every machine.'
    FROM keyway.probed_index WHERE drawn = '{}'
    UNION ALL
    SELECT format('%I on %s', name, source), 'Its rows may be on different machines, so a write to either table may need several.'
    FROM keyway.remote_reference
), untried (subject, cause) AS (
    SELECT oid::regprocedure::text, 'Whether it keeps to one machine shows only when it runs.'
    FROM routine WHERE prokind = 'p' OR prosrc ~* '\mexecute\M'
), count (relation, query, fact, kind) AS (
    SELECT source::text, format('SELECT count(*) FROM %s new WHERE EXISTS (SELECT FROM %s parent WHERE %s)', source, target, strays),
           format('point through %I to a row with another key, which colocate_references forbids', name), 'stray'
    FROM keyway.local_reference JOIN pg_constraint c ON c.oid = foreign_key AND conparentid = 0
    UNION ALL
    SELECT relation::text, format('SELECT count(*) FROM %s WHERE %s', relation, nulls),
           CASE WHEN takes_nulls THEN 'have no key, and so all go to one shard' ELSE 'have no key, which a rule of this kind needs' END,
           CASE WHEN takes_nulls THEN 'cost' ELSE 'fault' END
    FROM keyway.binding, keyway.takes_nulls(scheme) takes_nulls, LATERAL (
        SELECT string_agg(format('%I IS NULL', attname), ' OR ') FROM pg_attribute
        WHERE attrelid = relation AND attnum = ANY (key_numbers) AND NOT attnotnull) own (nulls)
    WHERE is_root AND nulls IS NOT NULL)
SELECT json_build_object(
    'statements', ARRAY(SELECT sql FROM statement ORDER BY 1),
    'costs', ARRAY(SELECT ARRAY[subject, cause] FROM cost ORDER BY 1),
    'untried', ARRAY(SELECT ARRAY[subject, cause] FROM untried ORDER BY 1),
    'rows', ARRAY(SELECT ARRAY[relation, query, fact, kind] FROM count ORDER BY 1))
