-- The triggers that keep each row on the machine where it belongs.

CREATE OR REPLACE FUNCTION keyway.reject_misplaced_row() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    bound keyway.binding := (SELECT b FROM keyway.binding b WHERE relation = TG_RELID);
    key text;
    is_null boolean;
BEGIN
    FOREACH key IN ARRAY CASE WHEN keyway.takes_nulls(bound.scheme) THEN '{}' ELSE bound.key_columns END LOOP
        EXECUTE format('SELECT ($1).%I IS NULL', key) INTO is_null USING NEW;
        IF is_null THEN
            RAISE not_null_violation USING SCHEMA = TG_TABLE_SCHEMA, TABLE = TG_TABLE_NAME, COLUMN = key,
                MESSAGE = format('null value in column "%s" of relation "%s" violates not-null constraint', key, TG_TABLE_NAME),
                HINT = 'The column is part of a salted key, or of a range key of several columns, so every row needs a value for it.';
        END IF;
    END LOOP;
    key := array_to_string(bound.key_columns, ', ');
    RAISE feature_not_supported USING SCHEMA = TG_TABLE_SCHEMA, TABLE = TG_TABLE_NAME, COLUMN = key, CONSTRAINT = lower(TG_NAME),
        MESSAGE = format('new row for relation "%s" does not belong on machine "%s"', TG_TABLE_NAME,
                         (SELECT machine_name FROM keyway.identity)),
        HINT = format('Its shard key "%s" belongs to another machine. A trigger, function, cascade or UPDATE must keep '
                      'to the key that it ran for; write other keys in statements of their own.', key);
END $$;

CREATE OR REPLACE FUNCTION keyway.reject_write_off_home() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF keyway.is_on('keyway.repeating') OR keyway.is_copying() THEN
        RETURN NULL;
    -- A change to a reference row cascades to this copy of the table too, and finds it empty.
    ELSIF TG_OP = 'INSERT' OR NOT keyway.is_applying()
       OR NOT EXISTS (SELECT FROM pg_constraint WHERE conrelid = TG_RELID AND contype = 'f') THEN
        PERFORM keyway.refuse(format('plain table %s can be written only on the home machine', TG_RELID::regclass),
            'A trigger or function that runs for a sharded row cannot write to it. '
            'Shard it by the same key, or write to it in a statement of its own.');
    END IF;
    RETURN NULL;
END $$;

CREATE OR REPLACE FUNCTION keyway.refuse_unchecked(target regclass) RETURNS void LANGUAGE sql
RETURN keyway.refuse(format('this write to table %s would not be checked against the rows on other machines', target),
    'Write through Keyway, and not from a deferred trigger or with SQL that is built at run time. If the constraint is new, run the statement again.');

CREATE OR REPLACE FUNCTION keyway.reject_unchecked_write() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM keyway.refuse_unchecked(TG_RELID);
    RETURN NULL;
END $$;

CREATE OR REPLACE FUNCTION keyway.reject_unshipped_write() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT (CASE WHEN keyway.at_home() THEN keyway.is_on('keyway.shipping')
                 ELSE keyway.is_applying() AND pg_trigger_depth() = 1 END) THEN
        PERFORM keyway.refuse(
            format('this write to reference table %s would not reach its other copies', TG_RELID::regclass),
            'Write to it through Keyway, in an INSERT, UPDATE, DELETE or COPY of its own.');
    END IF;
    RETURN NULL;
END $$;

CREATE OR REPLACE FUNCTION keyway.reject_stray_reference(source regclass, foreign_key name) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    bound keyway.binding := (SELECT b FROM keyway.binding b WHERE relation = source);
BEGIN
    RAISE foreign_key_violation USING SCHEMA = bound.schema_name, TABLE = bound.table_name, CONSTRAINT = foreign_key,
        MESSAGE = format('insert or update on table "%s" violates foreign key constraint "%s"', bound.table_name, foreign_key),
        DETAIL = format('A row would point to one whose shard key differs from its own "%s".', array_to_string(bound.key_columns, ', ')),
        HINT = 'keyway.colocate_references keeps this table''s foreign keys within one key.';
END $$;

-- A foreign key that leaves out the key would hold by luck for two keys on one machine, until one of them moved.
CREATE OR REPLACE FUNCTION keyway.keep_references_local() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    item keyway.local_reference;
    is_rekeyed boolean;
    is_new boolean;
    strays boolean;
BEGIN
    FOR item IN SELECT * FROM keyway.local_reference WHERE TG_RELID::regclass IN (source, target) LOOP
        strays := false;
        IF item.source = TG_RELID THEN
            EXECUTE format('SELECT EXISTS (SELECT FROM (SELECT ($1).*) new, %s parent WHERE %s)', keyway.require_every_row(item.target), item.strays)
            INTO strays USING NEW;
        END IF;
        IF item.target = TG_RELID AND NOT strays THEN
            -- Rows can have been waiting for a new one only if the foreign key is deferred.
            is_new := item.may_wait;
            IF TG_OP = 'UPDATE' THEN
                EXECUTE format('SELECT %s, %s', item.key_differs, item.columns_differ) INTO is_rekeyed, is_new USING NEW, OLD;
            END IF;
            IF is_rekeyed THEN
                PERFORM keyway.refuse(
                    format('cannot change the shard key of a row of %s, which foreign key "%s" points to', item.target, item.name),
                    'Insert the new row and delete the old.');
            ELSIF is_new THEN
                EXECUTE format('SELECT EXISTS (SELECT FROM (SELECT ($1).*) parent, %s new WHERE %s)', keyway.require_every_row(item.source), item.strays)
                INTO strays USING NEW;
            END IF;
        END IF;
        IF strays THEN
            PERFORM keyway.reject_stray_reference(item.source, item.name);
        END IF;
    END LOOP;
    RETURN NULL;
END $$;

-- What a sharded table's guards must do.
CREATE OR REPLACE FUNCTION keyway.sharded_duties(relation regclass) RETURNS text[] LANGUAGE sql STABLE
RETURN ARRAY(SELECT 'shard' UNION SELECT 'colocate' FROM keyway.local_reference WHERE relation IN (source, target)
             UNION SELECT 'id' FROM keyway.binding b WHERE b.relation = sharded_duties.relation AND id_number IS NOT NULL
             UNION SELECT 'unique' FROM keyway.probed_index p WHERE p.relation = sharded_duties.relation AND drawn = '{}'
             UNION SELECT 'index' FROM keyway.index_binding i WHERE i.relation = sharded_duties.relation);

-- Whether a move or an import is writing rows that have been checked where they came from.
CREATE OR REPLACE FUNCTION keyway.is_copying() RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN pg_catalog.current_setting('session_replication_role') OPERATOR(pg_catalog.=) 'replica'
       AND (pg_catalog.current_setting('keyway.copying', true) OPERATOR(pg_catalog.=) 'on') IS TRUE;
END $$;

-- The placement guard's test. Each statement parses and plans a trigger's condition afresh, whereas a function keeps its plan.
CREATE OR REPLACE FUNCTION keyway.rejects_shard(shard bigint) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF pg_catalog.get_bit(keyway.owned_shards(), shard) OPERATOR(pg_catalog.=) 1 THEN
        RETURN false;
    END IF;
    RETURN NOT keyway.is_copying();
END $$;

-- The same for a key that is one hashed column, given its hash.
CREATE OR REPLACE FUNCTION keyway.rejects_hash(hash bigint) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF pg_catalog.get_bit(keyway.owned_shards(), coalesce(hash OPERATOR(pg_catalog.&) 4095, 0)) OPERATOR(pg_catalog.=) 1 THEN
        RETURN false;
    END IF;
    RETURN NOT keyway.is_copying();
END $$;

-- With `undrawn`, only the indexes that no default fills are probed.
CREATE OR REPLACE FUNCTION keyway.is_probing() RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (pg_catalog.current_setting('keyway.probing', true) OPERATOR(pg_catalog.=) ANY ('{on,undrawn}')) IS TRUE AND NOT keyway.is_copying();
END $$;

-- Each guard, with %1$s for its table and %2$s for its `guard_test`. A move writes foreign rows as a replica, and
-- only those that are marked `always` fire then. Triggers fire in the order of their names, so those with a capital
-- come before a foreign key's.
CREATE OR REPLACE VIEW keyway.guard (name, duty, always, definition) AS VALUES
    ('Keyway_shard_guard'::name, 'shard', true, 'AFTER INSERT OR UPDATE ON %1$s FOR EACH ROW '
     'WHEN (%2$s) EXECUTE FUNCTION keyway.reject_misplaced_row()'),
    -- Format 1's, until `renew_guards` has replaced them.
    ('keyway_shard_guard', 'former', false, NULL),
    ('keyway_index_write', 'former', false, NULL),
    ('keyway_rule_guard', 'former', false, NULL),
    ('keyway_unique_insert', 'unique', true, 'AFTER INSERT ON %1$s FOR EACH ROW '
     'WHEN (NOT keyway.is_probing() AND NOT keyway.is_copying()) EXECUTE FUNCTION keyway.reject_unchecked_write()'),
    ('keyway_unique_update', 'unique', true, 'AFTER UPDATE ON %1$s FOR EACH ROW '
     'WHEN (%2$s AND NOT keyway.is_probing() AND NOT keyway.is_copying()) EXECUTE FUNCTION keyway.reject_unchecked_write()'),
    ('keyway_unique_release', 'unique', false, 'BEFORE INSERT OR UPDATE ON %1$s FOR EACH ROW '
     'WHEN (keyway.began_among_foreign_rows()) EXECUTE FUNCTION keyway.release_probed_value()'),
    ('keyway_refer_insert', 'point', false, 'AFTER INSERT ON %1$s FOR EACH ROW EXECUTE FUNCTION keyway.note_reference_change()'),
    ('keyway_refer_delete', 'be pointed to', false, 'AFTER DELETE ON %1$s FOR EACH ROW EXECUTE FUNCTION keyway.note_reference_change()'),
    ('keyway_refer_update', 'refer', false, 'AFTER UPDATE ON %1$s FOR EACH ROW WHEN (%2$s) EXECUTE FUNCTION keyway.note_reference_change()'),
    ('keyway_supply_insert', 'probe', true, 'AFTER INSERT ON %1$s REFERENCING NEW TABLE new_rows '
     'WHEN (keyway.is_probing()) EXECUTE FUNCTION keyway.note_supplied()'),
    ('keyway_supply_update', 'probe', true, 'AFTER UPDATE ON %1$s REFERENCING OLD TABLE old_rows NEW TABLE new_rows '
     'WHEN (keyway.is_probing()) EXECUTE FUNCTION keyway.note_supplied()'),
    ('keyway_transition_insert', 'transition', true, 'AFTER INSERT ON %1$s REFERENCING NEW TABLE new_rows '
     'WHEN (NOT keyway.fires_here()) EXECUTE FUNCTION keyway.note_transition()'),
    ('keyway_transition_update', 'transition', true, 'AFTER UPDATE ON %1$s REFERENCING OLD TABLE old_rows NEW TABLE new_rows '
     'WHEN (NOT keyway.fires_here()) EXECUTE FUNCTION keyway.note_transition()'),
    ('keyway_transition_delete', 'transition', true, 'AFTER DELETE ON %1$s REFERENCING OLD TABLE old_rows '
     'WHEN (NOT keyway.fires_here()) EXECUTE FUNCTION keyway.note_transition()'),
    ('keyway_reference_guard', 'colocate', false,
     'AFTER INSERT OR UPDATE ON %1$s FOR EACH ROW EXECUTE FUNCTION keyway.keep_references_local()'),
    ('keyway_id_filler', 'id', false, 'BEFORE INSERT ON %1$s FOR EACH ROW WHEN (%2$s) EXECUTE FUNCTION keyway.fill_id()'),
    ('keyway_id_guard', 'id', true,
     'AFTER INSERT OR UPDATE ON %1$s FOR EACH ROW WHEN (%2$s) EXECUTE FUNCTION keyway.reject_stray_id()'),
    ('keyway_index_insert', 'index', true,
     'AFTER INSERT ON %1$s REFERENCING NEW TABLE changed EXECUTE FUNCTION keyway.note_index_change()'),
    ('keyway_index_delete', 'index', true,
     'AFTER DELETE ON %1$s REFERENCING OLD TABLE changed EXECUTE FUNCTION keyway.note_index_change()'),
    -- By row, so that an update of other columns costs only this test.
    ('keyway_index_update', 'index', true,
     'AFTER UPDATE ON %1$s FOR EACH ROW WHEN (%2$s) EXECUTE FUNCTION keyway.note_index_change()'),
    ('keyway_index_truncate', 'index', true, 'AFTER TRUNCATE ON %1$s EXECUTE FUNCTION keyway.note_index_change()'),
    ('keyway_index_release', 'index', false, 'BEFORE INSERT OR UPDATE ON %1$s FOR EACH ROW '
     'WHEN (keyway.began_among_foreign_rows()) EXECUTE FUNCTION keyway.release_indexed_value()'),
    ('keyway_reshard_log', 'log', true,
     'AFTER INSERT OR UPDATE OR DELETE ON %1$s FOR EACH ROW EXECUTE FUNCTION keyway.log_row_change()'),
    ('keyway_key_guard', 'await key', true, 'BEFORE INSERT ON %1$s FOR EACH ROW EXECUTE FUNCTION keyway.reject_keyless_row()'),
    ('keyway_home_guard', 'stay empty', true,
     'BEFORE INSERT OR UPDATE OR DELETE ON %1$s EXECUTE FUNCTION keyway.reject_write_off_home()'),
    ('keyway_copy_guard', 'copy', true,
     'BEFORE INSERT OR UPDATE OR DELETE ON %1$s EXECUTE FUNCTION keyway.reject_unshipped_write()'),
    ('Keyway_release_guard', 'release', true, 'AFTER UPDATE OR DELETE ON %1$s FOR EACH ROW '
     'WHEN (keyway.holds_foreign_rows()) EXECUTE FUNCTION keyway.release_reference_row()'),
    ('keyway_capture_insert', 'capture', true, 'AFTER INSERT ON %1$s FOR EACH ROW '
     'WHEN (keyway.mark_change(NEW.tableoid, NULL, NEW.ctid)) EXECUTE FUNCTION keyway.capture_change()'),
    ('keyway_capture_update', 'capture', true, 'AFTER UPDATE ON %1$s FOR EACH ROW '
     'WHEN (keyway.mark_change(OLD.tableoid, OLD.ctid, NEW.ctid)) EXECUTE FUNCTION keyway.capture_change()'),
    ('keyway_capture_delete', 'capture', true, 'AFTER DELETE ON %1$s FOR EACH ROW '
     'WHEN (keyway.mark_change(OLD.tableoid, OLD.ctid, NULL)) EXECUTE FUNCTION keyway.capture_change()');

CREATE OR REPLACE VIEW keyway.user_trigger AS
SELECT tgrelid, tgname, tgtype, tgfoid, tgenabled, tgdeferrable FROM pg_trigger
WHERE NOT tgisinternal AND tgname NOT IN (SELECT name FROM keyway.guard) AND tgname !~ '_ConstraintTrigger_.*(~| end)$';

CREATE OR REPLACE FUNCTION keyway.misplaced_test(target regclass) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT format('get_bit(keyway.owned_shards(), %s) IS DISTINCT FROM 1', keyway.shard_sql(scheme, key_columns))
    FROM keyway.binding WHERE relation = target AND kind = 'sharded'
$$;

-- The columns of the table's unique indexes that no default fills.
CREATE OR REPLACE FUNCTION keyway.undrawn_columns(target regclass) RETURNS name[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(SELECT DISTINCT unnest(columns) FROM keyway.probed_index WHERE relation = target AND drawn = '{}' ORDER BY 1);
END $$;

-- It compares bytes, since a type may have no equality.
CREATE OR REPLACE FUNCTION keyway.change_test(columns name[]) RETURNS text LANGUAGE sql STABLE
RETURN (SELECT format('record_image_ne(ROW(%s), ROW(%s))', string_agg(format('old.%I', name), ', '), string_agg(format('new.%I', name), ', '))
        FROM unnest(columns) name);

CREATE OR REPLACE FUNCTION keyway.guard_test(target regclass, guard name) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT CASE guard
        WHEN 'keyway_unique_update' THEN keyway.change_test(keyway.undrawn_columns(target))
        WHEN 'keyway_refer_update' THEN keyway.change_test(keyway.reference_columns(target))
        WHEN 'keyway_id_filler' THEN format('new.%I IS NULL', id_column)
        WHEN 'keyway_id_guard' THEN format('(new.%I & 4095) IS DISTINCT FROM %s', id_column, keyway.shard_sql(scheme, key_columns))
        WHEN 'keyway_index_update' THEN (
            SELECT string_agg(format('old.%1$I IS DISTINCT FROM new.%1$I', name), ' OR ')
            FROM unnest(key_columns || ARRAY(SELECT column_name FROM keyway.index_binding WHERE relation = target ORDER BY id)) name)
        ELSE (SELECT coalesce('keyway.rejects_hash(' || substring(shard FROM '^COALESCE[(][(]([^&]*) OPERATOR[(]pg_catalog.&[)] .4095.::pg_catalog.int8[)], 0[)]$'),
                              'keyway.rejects_shard(' || shard) || ')'
              FROM keyway.shard_sql(scheme, key_columns) shard) END
    FROM (SELECT) one LEFT JOIN keyway.binding ON relation = target
$$;

CREATE OR REPLACE FUNCTION keyway.create_guard(target regclass, guard_name name) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE (SELECT format('CREATE OR REPLACE TRIGGER %I ', name) || format(definition, target, keyway.guard_test(target, name))
             FROM keyway.guard WHERE name = guard_name);
END $$;

-- For a guard whose test may have changed.
CREATE OR REPLACE FUNCTION keyway.refresh_guard(tables oid[], guard_name name) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM keyway.create_guard(tgrelid, tgname) FROM pg_trigger WHERE tgrelid = ANY (tables) AND tgname = guard_name;
END $$;

CREATE OR REPLACE FUNCTION keyway.drop_guards(target regclass, duties text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    guard_name name;
BEGIN
    FOR guard_name IN SELECT name FROM keyway.guard JOIN pg_trigger ON tgname = name WHERE tgrelid = target AND duty = ANY (duties) LOOP
        EXECUTE format('DROP TRIGGER %I ON %s', guard_name, target);
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION keyway.lift_guard_on_path(written text, path name[]) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    target regclass := keyway.find_table(written, path);
BEGIN
    IF target IS NOT NULL THEN
        PERFORM keyway.require_owner(target);
        PERFORM keyway.join_owners(ARRAY[member], true), keyway.drop_guards(member, '{shard,id,index,unique,refer}'), keyway.drop_mutes(member)
        FROM keyway.family(target) member;
    END IF;
END $$;

-- Postgres won't drop or retype a column that a trigger's WHEN reads.
CREATE OR REPLACE FUNCTION keyway.lift_guard(name text) RETURNS void LANGUAGE sql
RETURN keyway.lift_guard_on_path(name, current_schemas(false));

-- A guard vouches for the rows already there too.
CREATE OR REPLACE FUNCTION keyway.check_rows(target regclass, guard name, duty text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF duty = 'shard' AND keyway.has_row(target, keyway.misplaced_test(target)) THEN
        PERFORM keyway.refuse(format('this change would leave rows of table %s on the wrong machine', target),
                              'Use keyway reshard. To salt a key that has rows, you can also pass in_place => true.');
    ELSIF guard = 'keyway_id_guard' AND keyway.has_row(target, keyway.guard_test(target, guard)) THEN
        PERFORM keyway.refuse(format('table %s has rows whose ids do not carry their shards', target),
                              'Set them to keyway.next_id of their keys first, or use keyway.global_index.');
    ELSIF duty = 'stay empty' AND keyway.has_row(target) THEN
        PERFORM keyway.refuse(format('plain table %s would have rows outside the home machine', target),
                              'Create the table empty, then fill it with INSERT.');
    END IF;
END $$;

CREATE OR REPLACE FUNCTION keyway.wanted_guards(home boolean)
RETURNS TABLE (relation oid, name name, duty text, always boolean, definition text) LANGUAGE sql STABLE AS $$
    SELECT t.relation, g.*
    FROM keyway.user_relation t
    LEFT JOIN keyway.binding b ON b.relation::oid = t.relation
    CROSS JOIN unnest(CASE
        WHEN b.kind = 'sharded' THEN CASE t.relkind WHEN 'r' THEN keyway.sharded_duties(b.relation) END || CASE
            WHEN EXISTS (SELECT FROM keyway.probed_index p WHERE p.relation = b.relation
                         UNION ALL SELECT FROM pg_inherits WHERE inhparent = t.relation
                                   AND (SELECT relhassubclass FROM pg_class WHERE oid = t.relation)) THEN ARRAY['probe'] END
            || ARRAY(SELECT DISTINCT 'transition' FROM pg_trigger WHERE tgrelid = t.relation AND coalesce(tgoldtable, tgnewtable) IS NOT NULL
                       AND tgtype & 1 = 0 AND tgname NOT IN (SELECT name FROM keyway.guard))
        WHEN b.kind = 'reference' AND home AND t.relkind = 'r' THEN ARRAY['copy', 'capture', 'release']
        WHEN b.kind = 'reference' AND t.relkind = 'r' THEN ARRAY['copy', 'release']
        WHEN b.kind = 'reference' THEN ARRAY['copy']
        WHEN NOT home THEN ARRAY['stay empty']
        WHEN EXISTS (SELECT FROM keyway.rule r WHERE (r.schema_name, r.table_name) = (t.schema_name, t.table_name)) THEN ARRAY['await key'] END
        || CASE WHEN t.relkind = 'r' AND EXISTS (SELECT FROM keyway.remote_reference) THEN ARRAY(
            SELECT unnest('{point,refer}'::text[]) FROM keyway.references_from(t.relation)
            UNION SELECT unnest('{be pointed to,refer}'::text[]) FROM keyway.remote_reference WHERE target = t.relation) END
        || ARRAY(SELECT 'log' FROM keyway.shadow s WHERE s.relation::oid = t.relation AND (home OR b.kind = 'sharded'))) d (duty)
    JOIN keyway.guard g USING (duty)
    WHERE t.relkind IN ('r', 'p')
$$;

CREATE OR REPLACE FUNCTION keyway.install_guards(home boolean, scope oid[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    item record;
BEGIN
    FOR item IN
        WITH wanted AS (
            SELECT * FROM keyway.wanted_guards(home) WHERE relation = ANY (scope)
        ), present AS (
            SELECT tgrelid AS relation, tgname AS name, tgenabled FROM pg_trigger
            WHERE tgrelid = ANY (scope) AND tgname IN (SELECT name FROM keyway.guard))
        SELECT relation::regclass, name, duty, always, tgenabled
        FROM wanted FULL JOIN present USING (relation, name)
        WHERE duty IS NULL OR tgenabled IS DISTINCT FROM (CASE WHEN always THEN 'A' ELSE 'O' END)::"char"
        ORDER BY relation::regclass::text, name
    LOOP
        IF item.duty IS NULL THEN
            EXECUTE format('DROP TRIGGER %I ON %s', item.name, item.relation);
            CONTINUE;
        END IF;
        IF item.tgenabled IS NULL THEN
            PERFORM keyway.check_rows(item.relation, item.name, item.duty);
            PERFORM keyway.create_guard(item.relation, item.name);
        END IF;
        IF item.always OR item.tgenabled IS NOT NULL THEN
            PERFORM keyway.switch_trigger(item.relation, item.name, CASE WHEN item.always THEN 'A' ELSE 'O' END);
        END IF;
    END LOOP;
END $$;

-- The part of the upgrade from format 1 that locks the user's tables. The former guard has vouched for their rows.
CREATE OR REPLACE FUNCTION keyway.renew_guards() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM keyway.create_guard(tgrelid, 'Keyway_shard_guard') FROM pg_trigger WHERE tgname = 'keyway_shard_guard';
    IF FOUND THEN
        PERFORM keyway.note_local_references(keyway.every_relation());
        PERFORM keyway.note_remote_references(keyway.every_relation());
        PERFORM keyway.install_guards(keyway.at_home(), keyway.every_relation());
        PERFORM keyway.mute_triggers(keyway.every_relation());
    END IF;
END $$;

-- A commit in doubt keeps its tables locked until a proxy has started, so the upgrade can't wait for them.
CREATE OR REPLACE FUNCTION keyway.try_renewing_guards() RETURNS boolean LANGUAGE plpgsql SET lock_timeout = '100ms' AS $$
BEGIN
    IF NOT keyway.is_superuser() THEN
        -- It may have been one until now.
        PERFORM keyway.join_owners(keyway.every_relation(), false);
        PERFORM keyway.open_tables(keyway.every_relation());
    END IF;
    PERFORM keyway.renew_guards();
    RETURN true;
EXCEPTION WHEN lock_not_available OR deadlock_detected THEN RETURN false;
END $$;

-- `state` is as in pg_trigger.tgenabled.
CREATE OR REPLACE FUNCTION keyway.switch_trigger(target regclass, trigger_name name, state text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    -- `mute_triggers` sees to those.
    IF EXISTS (SELECT FROM pg_trigger WHERE (tgrelid, tgname) = (target, trigger_name) AND tgisinternal AND state IN ('D', tgenabled::text))
       AND NOT keyway.is_superuser() THEN
        RETURN;
    END IF;
    EXECUTE format('ALTER TABLE ONLY %s %s TRIGGER %I', target, CASE state
        WHEN 'D' THEN 'DISABLE' WHEN 'A' THEN 'ENABLE ALWAYS' WHEN 'R' THEN 'ENABLE REPLICA' ELSE 'ENABLE' END,
        trigger_name);
END $$;
