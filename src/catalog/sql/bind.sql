-- Binding rules to tables. Every machine has the same rules and schema, so each reaches the same
-- result by itself; only the rows that it checks are its own.

-- The bindings that the rules call for now.
CREATE OR REPLACE VIEW keyway.wanted_binding AS
SELECT c.oid::regclass AS relation, n.nspname AS schema_name, c.relname AS table_name, is_root, tree.kind, key_columns,
       coalesce(key.numbers, '{}') AS key_numbers, layout,
       CASE WHEN cardinality(key.kinds) = cardinality(key_columns) THEN keyway.scheme(key.kinds, layout) END AS scheme,
       id_column,
       (SELECT attnum FROM pg_attribute WHERE attrelid = c.oid AND attname = id_column AND atttypid = 'int8'::regtype
          AND NOT atthasdef AND attidentity = '') AS id_number
FROM pg_class c
JOIN pg_namespace n ON n.oid = c.relnamespace AND c.relkind IN ('r', 'p', 'f') AND c.relpersistence <> 't'
CROSS JOIN LATERAL (
    SELECT DISTINCT t.relation = c.oid AS is_root, r.kind, r.key_columns, r.layout, r.id_column
    FROM unnest(keyway.roots(c.oid)) root, LATERAL (SELECT * FROM keyway.user_relation WHERE relation = root OFFSET 0) t
    JOIN keyway.rule r USING (schema_name, table_name) WHERE t.relkind IN ('r', 'p')) tree
CROSS JOIN LATERAL (
    SELECT array_agg(a.attnum ORDER BY place), array_agg(k.kind ORDER BY place) FILTER (WHERE k.kind IS NOT NULL)
    FROM unnest(key_columns) WITH ORDINALITY part (name, place)
    JOIN pg_attribute a ON a.attrelid = c.oid AND a.attname = part.name AND a.attnum > 0
    LEFT JOIN keyway.key_kind(a.atttypid) k (kind) ON a.attgenerated = '' AND keyway.is_deterministic(a.attcollation)
        AND NOT (starts_with(k.kind, 'time') AND a.atttypmod BETWEEN 0 AND 5)) key (numbers, kinds);

-- A rule follows its table and columns through renames, and a detached partition keeps its root's.
CREATE OR REPLACE FUNCTION keyway.follow_renames(scope oid[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    vacated keyway.rule[];
    taken keyway.rule[];
BEGIN
    SELECT array_agg(r) FILTER (WHERE r.kind IS NOT NULL),
           array_agg((t.schema_name, t.table_name, coalesce(r.kind, b.kind),
                      CASE WHEN coalesce(r.key_columns = b.key_columns, true) THEN now.key ELSE r.key_columns END,
                      coalesce(r.colocates_references, EXISTS (SELECT FROM keyway.local_reference WHERE source = b.relation)),
                      CASE WHEN r.kind IS NULL THEN b.layout ELSE r.layout END,
                      CASE WHEN r.kind IS NULL OR r.id_column = b.id_column THEN now.id ELSE r.id_column END
                     )::keyway.rule)
    INTO vacated, taken
    FROM keyway.binding b
    JOIN keyway.user_relation t ON t.relation = b.relation
    LEFT JOIN keyway.rule r ON (r.schema_name, r.table_name) = (b.schema_name, b.table_name)
    CROSS JOIN LATERAL (
        SELECT CASE WHEN cardinality(names) = cardinality(b.key_columns) THEN names ELSE b.key_columns END,
               coalesce((SELECT attname FROM pg_attribute WHERE (attrelid, attnum) = (t.relation, b.id_number) AND NOT attisdropped),
                        b.id_column)
        FROM keyway.column_names(b.relation, b.key_numbers) names) now (key, id)
    WHERE b.relation = ANY (scope) AND CASE WHEN r.kind IS NULL
               THEN NOT b.is_root AND NOT EXISTS (SELECT FROM pg_inherits WHERE inhrelid = b.relation)
               ELSE (t.schema_name, t.table_name, now.key, now.id)
                    IS DISTINCT FROM (b.schema_name, b.table_name, b.key_columns, b.id_column) END;
    IF taken IS NOT NULL THEN
        DELETE FROM keyway.rule r USING unnest(vacated) v
        WHERE (r.schema_name, r.table_name) = (v.schema_name, v.table_name);
        -- A rule that already waits at the new name wins.
        INSERT INTO keyway.rule SELECT * FROM unnest(taken) ON CONFLICT DO NOTHING;
    END IF;
END $$;

CREATE OR REPLACE FUNCTION keyway.check_bindable(wanted keyway.wanted_binding) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF (SELECT relkind = 'f' FROM pg_class WHERE oid = wanted.relation) THEN
        PERFORM keyway.refuse(format('foreign table %s cannot be part of a %s table', wanted.relation, wanted.kind),
                              'Use an ordinary table.');
    ELSIF cardinality(wanted.key_numbers) < cardinality(wanted.key_columns) THEN
        PERFORM keyway.refuse(
            format('table %s has no column "%s", which is its shard key', wanted.relation, (
                SELECT unnest(wanted.key_columns) EXCEPT SELECT unnest(keyway.column_names(wanted.relation, wanted.key_numbers)) LIMIT 1)),
            'Name another key with keyway.shard_table, in double quotes if it has capitals, '
            'or drop the rule with keyway.plain_table.', '42703');
    ELSIF wanted.kind = 'sharded' AND wanted.scheme IS NULL THEN
        PERFORM keyway.refuse(
            format('"%s" of table %s cannot be a shard key', array_to_string(wanted.key_columns, ', '), wanted.relation),
            'A key''s columns are integers, text, varchar, uuids, dates or timestamps of full precision, or domains over '
            'those. They are not generated, and their collations are deterministic.');
    ELSIF wanted.id_column IS NOT NULL AND wanted.id_number IS NULL THEN
        PERFORM keyway.refuse(format('"%s" cannot be the id column of table %s', wanted.id_column, wanted.relation),
                              'It must be a bigint with no default or identity. keyway.id_column with a null drops the rule.');
    END IF;
END $$;

-- A migration may add a key's column after its table. A rule that is declared just now is more likely misspelt.
CREATE OR REPLACE FUNCTION keyway.awaits_key(wanted keyway.wanted_binding) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF cardinality(wanted.key_numbers) = cardinality(wanted.key_columns) OR NOT wanted.is_root THEN
        RETURN false;
    END IF;
    RETURN (SELECT relkind = 'r' FROM pg_class WHERE oid = wanted.relation) AND NOT keyway.has_row(wanted.relation)
       AND (SELECT NOT keyway.is_own_version(xmin) FROM keyway.rule WHERE (schema_name, table_name) = (wanted.schema_name, wanted.table_name));
END $$;

CREATE OR REPLACE FUNCTION keyway.reject_keyless_row() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM keyway.check_bindable(wanted) FROM keyway.wanted_binding wanted WHERE relation = TG_RELID;
    RETURN NEW;
END $$;

-- Returns the tables that were reference tables and no longer are.
CREATE OR REPLACE FUNCTION keyway.bind_rules(scope oid[]) RETURNS regclass[] LANGUAGE plpgsql AS $$
DECLARE
    item record;
    released regclass[] := '{}';
BEGIN
    FOR item IN
        SELECT coalesce(w.relation, b.relation) AS relation, w::keyway.wanted_binding AS wanted, w.kind AS new_kind, b.kind AS old_kind,
               (w.kind, w.key_numbers, w.layout) IS DISTINCT FROM (b.kind, b.key_numbers, b.layout) AS moves_rows,
               w.id_number IS DISTINCT FROM b.id_number AS has_other_id,
               -- Only that key's rows would move, and the new guard looks for those.
               w.layout ? 'salts' AND w.key_numbers[1] = b.key_numbers[1] AS adds_salt
        FROM unnest(ARRAY(SELECT own FROM keyway.wanted_binding own WHERE relation = ANY (scope))) w
        FULL JOIN (SELECT * FROM keyway.binding WHERE relation = ANY (scope)) b ON b.relation::oid = w.relation::oid
        WHERE ROW(w.*) IS DISTINCT FROM ROW(b.*)
        ORDER BY w.is_root DESC, w.schema_name, w.table_name, b.schema_name, b.table_name
    LOOP
        DELETE FROM keyway.binding WHERE relation = item.relation;
        CONTINUE WHEN NOT EXISTS (SELECT FROM pg_class WHERE oid = item.relation);
        CONTINUE WHEN item.old_kind IS NULL AND keyway.awaits_key(item.wanted);
        IF item.new_kind IS NOT NULL THEN
            PERFORM keyway.check_bindable(item.wanted);
            INSERT INTO keyway.binding SELECT (item.wanted).*;
        END IF;
        IF item.has_other_id THEN
            PERFORM keyway.drop_guards(item.relation, '{id}');
        END IF;
        CONTINUE WHEN NOT item.moves_rows;
        IF item.adds_salt IS NOT TRUE AND keyway.has_row(item.relation) THEN
            PERFORM keyway.refuse(
                format('table %s has rows, so it cannot become %s', item.relation, CASE item.new_kind
                    WHEN 'sharded' THEN format('sharded by "%s"', array_to_string((item.wanted).key_columns, ', '))
                    WHEN 'reference' THEN 'a reference table' ELSE 'a plain table' END),
                'A rule binds only to an empty table. For one that has rows, run keyway reshard.');
        END IF;
        PERFORM keyway.drop_guards(item.relation, '{shard,id,index}');
        IF item.old_kind = 'reference' THEN
            released := released || item.relation;
        END IF;
    END LOOP;
    RETURN released;
END $$;
