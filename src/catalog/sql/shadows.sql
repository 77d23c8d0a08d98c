-- Resharding. Each table gets a shadow: a table with its columns and indexes, under the rule that it is to have.
-- Once the shadow has all of the rows, it takes the table's place, as `replace.sql` has it.

-- An index without its name and its table's.
CREATE OR REPLACE VIEW keyway.index_shape AS
SELECT indrelid, indexrelid, indisunique, indisexclusion, substr(whole, strpos(whole, start) + length(start)) AS shape
FROM pg_index JOIN pg_class c ON c.oid = indrelid JOIN pg_namespace n ON n.oid = relnamespace,
     pg_get_indexdef(indexrelid) whole, format(' ON %I.%I USING ', nspname, relname) start;

-- What decides how a row is stored, but for the gaps that dropped columns leave.
CREATE OR REPLACE FUNCTION keyway.row_shape(relation regclass) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT string_agg(concat_ws(' ', quote_ident(attname), format_type(atttypid, atttypmod), attcollation::regcollation, attgenerated),
                      ', ' ORDER BY attnum)
    FROM pg_attribute WHERE attrelid = relation AND attnum > 0 AND NOT attisdropped
$$;

CREATE OR REPLACE FUNCTION keyway.plan_shadow(target regclass) RETURNS jsonb
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT jsonb_build_object(
        'name', target::text, 'kind', kind, 'key', coalesce(key_columns, '{}'), 'layout', layout, 'id_column', id_column,
        'global_indexes', ARRAY(SELECT column_name FROM keyway.index_binding WHERE relation = target ORDER BY 1),
        'alterations', ARRAY(
            SELECT format('ALTER %I SET NOT NULL', attname) FROM pg_attribute WHERE attrelid = target AND attnum > 0 AND attnotnull
            UNION ALL
            SELECT format('ADD CONSTRAINT %I %s', conname, pg_get_constraintdef(oid)) FROM pg_constraint
            WHERE conrelid = target AND contype = 'c' AND convalidated ORDER BY 1),
        'indexes', ARRAY(
            SELECT jsonb_build_object('is_unique', indisunique, 'shape', shape, 'space', coalesce(spcname, ''), 'exclusion', (
                SELECT pg_get_constraintdef(oid) FROM pg_constraint WHERE conindid = indexrelid AND contype <> 'f' AND indisexclusion))
            FROM keyway.index_shape JOIN pg_class c ON c.oid = indexrelid LEFT JOIN pg_tablespace s ON s.oid = reltablespace
            WHERE indrelid = target ORDER BY 1))
    FROM (SELECT) one LEFT JOIN keyway.binding ON relation = target
$$;

CREATE OR REPLACE VIEW keyway.shadow_plan AS
SELECT relation, keyway.plan_shadow(relation) AS plan FROM keyway.user_relation WHERE relkind = 'r';

-- A write of each kind that fires a trigger, to learn whether a proxy would refuse it.
CREATE OR REPLACE VIEW keyway.trigger_probe (statement) AS
SELECT DISTINCT format(form, tgrelid::regclass, columns[1], array_to_string(columns, ', '))
FROM keyway.user_trigger JOIN keyway.user_relation ON relation = tgrelid AND tgenabled IN ('O', 'A')
JOIN (VALUES (4, 'INSERT INTO %1$s (%3$s) OVERRIDING SYSTEM VALUE SELECT %3$s FROM %1$s'), (8, 'DELETE FROM %1$s'),
             (16, 'UPDATE %1$s SET %2$s = %2$s')) kind (bit, form) ON tgtype & bit > 0
CROSS JOIN LATERAL (
    SELECT array_agg(quote_ident(attname) ORDER BY attidentity, attnum) FROM pg_attribute
    WHERE attrelid = tgrelid AND attnum > 0 AND NOT attisdropped AND attgenerated = '') own (columns);

CREATE OR REPLACE FUNCTION keyway.check_plan(target regclass) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = target AND attnum > 0 AND NOT attisdropped AND attgenerated = '') THEN
        PERFORM keyway.refuse(format('table %s has no stored column', target), 'Add one, or drop the table.');
    END IF;
END $$;

CREATE OR REPLACE FUNCTION keyway.storage_name(storage "char") RETURNS text LANGUAGE sql IMMUTABLE
RETURN CASE storage WHEN 'p' THEN 'PLAIN' WHEN 'e' THEN 'EXTERNAL' WHEN 'm' THEN 'MAIN' ELSE 'EXTENDED' END;

-- Each column must keep its number, so a dropped one leaves its gap here too.
CREATE OR REPLACE FUNCTION keyway.create_like(original regclass, name text) RETURNS regclass LANGUAGE plpgsql AS $$
DECLARE
    class pg_class := (SELECT c FROM pg_class c WHERE oid = original);
    alteration text;
BEGIN
    PERFORM set_config('default_tablespace', coalesce((SELECT spcname FROM pg_tablespace WHERE oid = class.reltablespace), ''), true);
    -- Locking a table that is being vacuumed takes a second.
    EXECUTE format('CREATE %s TABLE %s (%s) USING %I WITH (%s)', CASE class.relpersistence WHEN 'u' THEN 'UNLOGGED' END, name, (
        SELECT string_agg(quote_ident(CASE WHEN attisdropped THEN 'keyway gap ' || attnum ELSE attname END) || ' ' || CASE
            WHEN attisdropped THEN 'integer'
            ELSE concat(format_type(atttypid, atttypmod),
                        CASE attcompression WHEN 'l' THEN ' COMPRESSION lz4' WHEN 'p' THEN ' COMPRESSION pglz' END,
                        ' COLLATE ' || nullif(attcollation, 0)::regcollation,
                        CASE WHEN attgenerated <> '' THEN format(' GENERATED ALWAYS AS (%s) %s', pg_get_expr(adbin, adrelid),
                                                                 CASE attgenerated WHEN 's' THEN 'STORED' ELSE 'VIRTUAL' END) END)
            END, ', ' ORDER BY attnum)
        FROM pg_attribute LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum) WHERE attrelid = original AND attnum > 0),
        (SELECT amname FROM pg_am WHERE oid = class.relam),
        array_to_string(ARRAY(
            SELECT format('%I = %L', option_name, option_value) FROM pg_options_to_table(class.reloptions)
            WHERE option_name <> 'autovacuum_enabled') || 'autovacuum_enabled = off'::text, ', '));
    FOR alteration IN
        SELECT CASE WHEN attisdropped THEN format('DROP %I', 'keyway gap ' || attnum)
                    ELSE format('ALTER %I SET STORAGE %s', attname, keyway.storage_name(attstorage)) END
        FROM pg_attribute LEFT JOIN pg_type t ON t.oid = atttypid
        WHERE attrelid = original AND attnum > 0 AND (attisdropped OR attstorage <> typstorage)
    LOOP
        EXECUTE format('ALTER TABLE %s %s', name, alteration);
    END LOOP;
    -- Roles that may read every table would otherwise get past the original's policies.
    EXECUTE format('ALTER TABLE %s ENABLE ROW LEVEL SECURITY', name);
    RETURN name::regclass;
END $$;

-- Changes find their rows by a shadow's replica identity, or else by an index on its key that is dropped at the end.
CREATE OR REPLACE FUNCTION keyway.give_identity(shadow regclass, key name[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    best name := (
        SELECT relname FROM pg_index JOIN pg_class c ON c.oid = indexrelid
        WHERE indrelid = shadow AND indisunique AND NOT indisexclusion AND indpred IS NULL AND indexprs IS NULL AND NOT EXISTS (
            SELECT FROM pg_attribute WHERE attrelid = shadow AND attnum = ANY (indkey) AND (NOT attnotnull OR attgenerated <> ''))
        ORDER BY indnkeyatts, relname LIMIT 1);
BEGIN
    IF best IS NOT NULL THEN
        EXECUTE format('ALTER TABLE %s REPLICA IDENTITY USING INDEX %I', shadow, best);
    ELSIF key <> '{}' THEN
        EXECUTE format('CREATE INDEX %I ON %s USING hash (%I)', 'lookup ' || md5(shadow::text), shadow, key[cardinality(key)]);
    END IF;
END $$;

-- What a logged row's text depends on, besides its table's columns.
CREATE OR REPLACE VIEW keyway.type_part (part, meaning) AS
SELECT oid::text, enumlabel::text FROM pg_enum
UNION ALL
SELECT attrelid || '.' || attnum, atttypid::text FROM pg_attribute JOIN pg_class c ON c.oid = attrelid WHERE relkind = 'c' AND attnum > 0;

-- `plans` are rows of `shadow_plan` from under the new rules, each with the name of its `shadow`.
CREATE OR REPLACE FUNCTION keyway.create_shadows(plans jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET default_tablespace = '' AS $$
DECLARE
    plan jsonb;
    original regclass;
    made regclass;
    item record;
BEGIN
    PERFORM keyway.begin_rule_change('table');
    CREATE SCHEMA keyway_reshard;
    FOR plan IN SELECT jsonb_array_elements(plans) LOOP
        original := plan ->> 'name';
        PERFORM keyway.check_plan(original), keyway.require_every_row(original);
        made := keyway.create_like(original, format('keyway_reshard.%I', plan ->> 'shadow'));
        INSERT INTO keyway.shadow
        SELECT original, made, pg_relation_filenode(original), keyway.row_shape(original), jsonb_object_agg(part, meaning) FROM keyway.type_part;
        FOR item IN SELECT jsonb_array_elements_text(plan -> 'alterations') AS clause LOOP
            EXECUTE format('ALTER TABLE %s %s', made, item.clause);
        END LOOP;
        FOR item IN SELECT * FROM jsonb_to_recordset(plan -> 'indexes') i (is_unique boolean, shape text, space text, exclusion text) LOOP
            PERFORM set_config('default_tablespace', item.space, true);
            EXECUTE coalesce(format('ALTER TABLE %s ADD ', made) || item.exclusion,
                             format('CREATE %s INDEX ON %s USING %s', CASE WHEN item.is_unique THEN 'UNIQUE' END, made, item.shape));
        END LOOP;
        PERFORM keyway.give_identity(made, ARRAY(SELECT jsonb_array_elements_text(plan -> 'key'))::name[]);
        INSERT INTO keyway.rule
        SELECT 'keyway_reshard', shadow, kind, key, false, layout, id_column
        FROM jsonb_to_record(plan) p (shadow name, kind text, key name[], layout jsonb, id_column name) WHERE kind IS NOT NULL;
        INSERT INTO keyway.index_rule
        SELECT keyway.last_index_id() + place, 'keyway_reshard', plan ->> 'shadow', name
        FROM jsonb_array_elements_text(plan -> 'global_indexes') WITH ORDINALITY g (name, place);
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION keyway.log_row_change() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF TG_OP <> 'INSERT' THEN
        INSERT INTO keyway.row_change VALUES (TG_RELID, -1, format('%s', OLD));
    END IF;
    IF TG_OP <> 'DELETE' THEN
        INSERT INTO keyway.row_change VALUES (TG_RELID, 1, format('%s', NEW));
    END IF;
    RETURN NULL;
END $$;

-- Neither TRUNCATE nor ALTER TABLE fires the trigger that logs. A machine that has joined since has no row.
CREATE OR REPLACE FUNCTION keyway.shadow_of(original regclass) RETURNS regclass LANGUAGE plpgsql STABLE AS $$
DECLARE
    result regclass := (
        SELECT shadow FROM keyway.shadow
        WHERE relation = original AND file = pg_relation_filenode(relation) AND row_shape = keyway.row_shape(relation)
          AND NOT EXISTS (SELECT FROM keyway.type_part WHERE meaning <> type_parts ->> part));
BEGIN
    IF result IS NULL THEN
        PERFORM keyway.refuse(format('table %s or a type was altered, emptied or rewritten meanwhile, or a machine was added', original),
                              'Run the command again. The tables keep their old rules.', '55000');
    END IF;
    RETURN result;
END $$;

-- The rows that have gone from this machine, or those that have come, since `row_change` was last emptied. They are
-- read as the shadow's, since the table itself may be locked.
CREATE OR REPLACE FUNCTION keyway.net_row_changes(original regclass, sign integer) RETURNS SETOF text[] LANGUAGE plpgsql AS $$
DECLARE
    shadow regclass := keyway.shadow_of(keyway.require_every_row(original));
BEGIN
    RETURN QUERY EXECUTE format(
        'SELECT ARRAY[%s] FROM (SELECT image::%s AS own, sum(balance) * $2 AS copies FROM keyway.row_change WHERE relation = $1 '
        'GROUP BY image HAVING sum(balance) * $2 > 0 OFFSET 0) netted, generate_series(1, copies)', (
            SELECT string_agg(format('CASE num_nulls((own).%1$I) WHEN 0 THEN format(''%%s'', (own).%1$I) COLLATE "C" END', attname),
                              ', ' ORDER BY attnum)
            FROM pg_attribute WHERE attrelid = shadow AND attnum > 0 AND NOT attisdropped AND attgenerated = ''), shadow)
    USING original, sign;
END $$;

-- Deleting a global index's entries would take long, so it gets a new id instead. `sweep_indexes` deletes them.
CREATE OR REPLACE FUNCTION keyway.empty_tables(tables regclass[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    last integer := keyway.last_index_id();
    woken pg_trigger[] := ARRAY(
        SELECT t FROM pg_trigger t JOIN keyway.user_trigger u USING (tgrelid, tgname)
        WHERE tgrelid = ANY (tables::oid[]) AND t.tgtype & 32 > 0 AND t.tgenabled IN ('A', 'R'));
BEGIN
    PERFORM keyway.begin_rule_change('table');
    PERFORM keyway.refuse(format('table %I.%I is in publication %I, whose subscribers would see it emptied', schemaname, tablename, pubname),
                          'Take it out of the publication, and copy it to the subscribers afresh afterwards.')
    FROM pg_publication_tables WHERE format('%I.%I', schemaname, tablename) = ANY (tables::text[]);
    PERFORM keyway.shadow_of(relation) FROM keyway.user_relation
    WHERE relation = ANY (tables::oid[]) AND relkind = 'r' AND to_regnamespace('keyway_reshard') IS NOT NULL;
    WITH renumbered AS (
        UPDATE keyway.index_binding b SET id = last + place
        FROM (SELECT id, row_number() OVER (ORDER BY id) FROM keyway.index_binding WHERE relation = ANY (tables)) own (id, place)
        WHERE b.id = own.id RETURNING own.id AS before, b.id AS after)
    UPDATE keyway.index_rule SET id = after FROM renumbered WHERE id = before;
    -- The same row twice, so that no commit succeeds until `adopt_shadows` has deleted them.
    INSERT INTO keyway.rows_set_aside VALUES (true), (true);
    -- The caller is a replica, for which the others don't fire.
    PERFORM keyway.switch_trigger(tgrelid, tgname, 'D') FROM unnest(woken);
    EXECUTE 'TRUNCATE ' || array_to_string(tables, ', ');
    PERFORM keyway.switch_trigger(tgrelid, tgname, tgenabled::text) FROM unnest(woken);
END $$;

CREATE OR REPLACE FUNCTION keyway.sweep_indexes() RETURNS void LANGUAGE sql AS $$
    DELETE FROM keyway.index_entry WHERE split_part(entry, ':', 1)::integer NOT IN (SELECT id FROM keyway.index_binding)
$$;

CREATE OR REPLACE FUNCTION keyway.drop_shadows() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = warning AS $$
BEGIN
    PERFORM keyway.begin_rule_change('table');
    -- First, so that no writer is left to wait for `row_change`.
    PERFORM keyway.drop_guards(relation, '{log}') FROM keyway.shadow;
    DROP SCHEMA IF EXISTS keyway_reshard CASCADE;
    DELETE FROM keyway.rule WHERE schema_name = 'keyway_reshard';
    DELETE FROM keyway.index_rule WHERE schema_name = 'keyway_reshard';
    DELETE FROM keyway.shadow;
    TRUNCATE keyway.row_change;
END $$;

-- After `empty_tables` and the new rules.
CREATE OR REPLACE FUNCTION keyway.adopt_shadows() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = warning AS $$
DECLARE
    own keyway.shadow;
    item record;
BEGIN
    PERFORM keyway.begin_rule_change('table');
    FOR own IN SELECT * FROM keyway.shadow ORDER BY relation::text LOOP
        EXECUTE format('LOCK %s; DROP INDEX IF EXISTS keyway_reshard.%I', own.shadow, 'lookup ' || md5(own.shadow::text));
        -- Its global indexes take the ids of the shadow's, which have the entries.
        FOR item IN
            SELECT a.id AS empty, b.id AS filled FROM keyway.index_binding a JOIN keyway.index_binding b USING (column_name)
            WHERE a.relation = own.relation AND b.relation = own.shadow
        LOOP
            DELETE FROM keyway.index_rule WHERE id = item.filled;
            DELETE FROM keyway.index_binding WHERE id = item.filled;
            UPDATE keyway.index_rule SET id = item.filled WHERE id = item.empty;
            UPDATE keyway.index_binding SET id = item.filled WHERE id = item.empty;
        END LOOP;
        PERFORM keyway.take_rows(own.relation, own.shadow);
    END LOOP;
    PERFORM keyway.drop_shadows();
    DELETE FROM keyway.rows_set_aside;
    IF keyway.at_home() THEN
        PERFORM keyway.next_epoch();
        UPDATE keyway.cluster SET reshard_epoch = epoch;
    END IF;
END $$;
