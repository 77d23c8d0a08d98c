-- Binding rules to tables. Every machine has the same rules and schema, so each reaches the same
-- result by itself; only the rows that it checks are its own.

-- The bindings that the rules call for now.
CREATE OR REPLACE VIEW keyway.wanted_binding AS
WITH RECURSIVE tree AS (
    SELECT t.relation, true AS is_root, r.kind, r.key_columns
    FROM keyway.rule r JOIN keyway.user_relation t USING (schema_name, table_name)
    WHERE t.relkind IN ('r', 'p') AND NOT EXISTS (SELECT FROM pg_inherits WHERE inhrelid = t.relation)
    UNION
    SELECT inhrelid, false, kind, key_columns FROM tree JOIN pg_inherits ON inhparent = relation)
SELECT tree.relation::regclass, n.nspname AS schema_name, c.relname AS table_name, is_root, tree.kind, key_columns,
       array_remove(ARRAY[a.attnum], NULL) AS key_numbers, array_remove(ARRAY[k.kind], NULL) AS key_kinds
FROM tree
JOIN pg_class c ON c.oid = tree.relation AND c.relpersistence <> 't'
JOIN pg_namespace n ON n.oid = c.relnamespace
LEFT JOIN pg_attribute a ON a.attrelid = c.oid AND a.attname = key_columns[1] AND a.attnum > 0
LEFT JOIN keyway.key_type k ON k.type = a.atttypid AND a.attgenerated = '' AND keyway.is_deterministic(a.attcollation);

-- A rule follows its table and key through renames, and a detached partition keeps its root's.
CREATE OR REPLACE FUNCTION keyway.follow_renames() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    vacated keyway.rule[];
    taken keyway.rule[];
BEGIN
    SELECT array_agg(r) FILTER (WHERE r.kind IS NOT NULL),
           array_agg((t.schema_name, t.table_name, coalesce(r.kind, b.kind),
                      CASE WHEN a.attname IS NOT NULL AND coalesce(r.key_columns = b.key_columns, true)
                           THEN ARRAY[a.attname] ELSE coalesce(r.key_columns, b.key_columns) END,
                      coalesce(r.colocates_references, EXISTS (SELECT FROM keyway.local_reference WHERE source = b.relation))
                     )::keyway.rule)
    INTO vacated, taken
    FROM keyway.binding b
    JOIN keyway.user_relation t ON t.relation = b.relation
    LEFT JOIN keyway.rule r ON (r.schema_name, r.table_name) = (b.schema_name, b.table_name)
    LEFT JOIN pg_attribute a ON a.attrelid = b.relation AND a.attnum = b.key_numbers[1] AND NOT a.attisdropped
    WHERE CASE WHEN r.kind IS NULL
               THEN NOT b.is_root AND NOT EXISTS (SELECT FROM pg_inherits WHERE inhrelid = b.relation)
               ELSE (t.schema_name, t.table_name) <> (b.schema_name, b.table_name) OR a.attname <> b.key_columns[1] END;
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
            format('table %s has no column "%s", which is its shard key', wanted.relation, wanted.key_columns[1]),
            'Name another key with keyway.shard_table, in double quotes if it has capitals, '
            'or drop the rule with keyway.plain_table.', '42703');
    ELSIF cardinality(wanted.key_kinds) < cardinality(wanted.key_columns) THEN
        PERFORM keyway.refuse(
            format('column "%s" of table %s cannot be a shard key', wanted.key_columns[1], wanted.relation),
            'A key is a smallint, integer, bigint, text, varchar or uuid, or a domain over one. '
            'It is not generated, and its collation is deterministic.');
    END IF;
END $$;

-- Returns the tables that were reference tables and no longer are.
CREATE OR REPLACE FUNCTION keyway.bind_rules() RETURNS regclass[] LANGUAGE plpgsql AS $$
DECLARE
    item record;
    released regclass[] := '{}';
BEGIN
    FOR item IN
        SELECT coalesce(w.relation, b.relation) AS relation, w AS wanted, w.kind AS new_kind, b.kind AS old_kind,
               (w.kind, w.key_numbers) IS DISTINCT FROM (b.kind, b.key_numbers) AS moves_rows
        FROM keyway.wanted_binding w FULL JOIN keyway.binding b ON b.relation::oid = w.relation::oid
        WHERE ROW(w.*) IS DISTINCT FROM ROW(b.*)
        ORDER BY w.is_root DESC, w.schema_name, w.table_name, b.schema_name, b.table_name
    LOOP
        DELETE FROM keyway.binding WHERE relation = item.relation;
        CONTINUE WHEN NOT EXISTS (SELECT FROM pg_class WHERE oid = item.relation);
        IF item.new_kind IS NOT NULL THEN
            PERFORM keyway.check_bindable(item.wanted);
            INSERT INTO keyway.binding SELECT (item.wanted).*;
        END IF;
        CONTINUE WHEN NOT item.moves_rows;
        IF keyway.has_row(item.relation) THEN
            PERFORM keyway.refuse(
                format('table %s has rows, so it cannot become %s', item.relation, CASE item.new_kind
                    WHEN 'sharded' THEN format('sharded by "%s"', (item.wanted).key_columns[1])
                    WHEN 'reference' THEN 'a reference table' ELSE 'a plain table' END),
                'A rule binds only to an empty table. Declare it for a new table, then copy the rows in.');
        END IF;
        PERFORM keyway.drop_shard_guard(item.relation);
        IF item.old_kind = 'reference' THEN
            released := released || item.relation;
        END IF;
    END LOOP;
    RETURN released;
END $$;
