-- Giving home to another machine. That is a move with no shards: it copies the plain tables, and holds every statement for its switch.
-- The old home's `resign` is the moment of the change. Whoever then finds its signpost has the new home `take_over`.

CREATE OR REPLACE FUNCTION keyway.entry_of(m keyway.machine) RETURNS jsonb LANGUAGE sql STABLE
RETURN jsonb_build_object('id', m.id, 'name', m.name, 'address', m.address, 'system', m.system, 'timeline', m.timeline,
                          'former_addresses', m.former_addresses);

CREATE OR REPLACE FUNCTION keyway.post_sign(new_epoch bigint, new_home jsonb) RETURNS void LANGUAGE sql AS $$
    SELECT keyway.commit_durably();
    INSERT INTO keyway.signpost AS own (epoch, home) VALUES (new_epoch, new_home)
    ON CONFLICT (singleton) DO UPDATE SET epoch = new_epoch, home = new_home, estate = NULL WHERE own.epoch < new_epoch;
$$;

-- Has this machine serve that home too, unless it has `reached` less than is known of home.
CREATE OR REPLACE FUNCTION keyway.expect_home(marks text[], reached bigint DEFAULT NULL) RETURNS void LANGUAGE sql AS $$
    SELECT keyway.refuse('that is an earlier state of home than the other machines have known', 'Give the address of the latest.', '55000')
    FROM keyway.known_home JOIN keyway.identity USING (cluster) WHERE progress > reached LIMIT 1;
    SELECT keyway.commit_durably();
    INSERT INTO keyway.known_home (cluster, mark, progress) SELECT DISTINCT cluster, unnest(marks), 0 FROM keyway.identity
    ON CONFLICT (cluster, mark) DO UPDATE SET noted_at = now();
$$;

-- On home: refuses if it has something that can't go along.
CREATE OR REPLACE FUNCTION keyway.check_estate() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM keyway.refuse('home has large objects, whose changes can''t be followed', 'Keep them in a bytea column instead.', '55000')
    FROM pg_largeobject_metadata LIMIT 1;
    PERFORM keyway.refuse(format('home has logical replication slot "%s", which can''t move', slot_name), 'Drop it, and make it again afterwards.', '55000')
    FROM pg_replication_slots WHERE database = current_database() AND NOT temporary AND slot_name !~ '^keyway_slot_';
    -- The stream's order is handed over while statements are held.
    PERFORM keyway.refuse(format('replication slot "%s" is far behind', name), 'Let its consumer catch up, or drop it.', '55000')
    FROM (SELECT name FROM keyway.slot ORDER BY confirmed NULLS FIRST LIMIT 1) slowest WHERE (SELECT sum(octet_length(steps)) FROM keyway.cut) > 1e7;
    PERFORM keyway.refuse(format('home has subscription "%s", which can''t move', subname), 'Drop it, and make it again afterwards.', '55000')
    FROM pg_subscription WHERE subdbid = (SELECT oid FROM pg_database WHERE datname = current_database());
END $$;

-- The rows that users have added to extensions' tables, which no move copies. They must be the same on both machines.
CREATE OR REPLACE FUNCTION keyway.extension_rows() RETURNS SETOF text LANGUAGE plpgsql AS $$
DECLARE
    item record;
BEGIN
    FOR item IN SELECT own::regclass, condition FROM pg_extension, unnest(extconfig, extcondition) listed (own, condition)
                JOIN pg_class c ON c.oid = own WHERE relkind = 'r' AND has_table_privilege(own, 'SELECT') ORDER BY own::regclass::text LOOP
        RETURN QUERY EXECUTE format('SELECT %L || sum(hashtextextended(own::text, 0)) FROM (SELECT * FROM %s %s) own HAVING count(*) > 0',
                                    item.own || ' ', item.own, item.condition);
    END LOOP;
END $$;

-- Each after those that it reads.
CREATE OR REPLACE FUNCTION keyway.filled_views() RETURNS SETOF text LANGUAGE sql STABLE AS $$
    WITH RECURSIVE reader (relation, path) AS (
        SELECT oid, ARRAY[oid] FROM pg_class WHERE relkind = 'm'
        UNION SELECT ev_class, path || ev_class FROM reader
        JOIN pg_depend ON (refclassid, refobjid, classid) = ('pg_class'::regclass, relation, 'pg_rewrite'::regclass)
        JOIN pg_rewrite r ON r.oid = objid WHERE ev_class <> ALL (path))
    SELECT format('%s.%I', relnamespace::regnamespace, relname) FROM reader JOIN pg_class c ON c.oid = relation
    WHERE relkind = 'm' AND relispopulated GROUP BY c.oid, relnamespace, relname ORDER BY max(cardinality(path)), 1
$$;

-- From the temporary table `keyway_rows`.
CREATE OR REPLACE FUNCTION keyway.fill_view(name text) RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM keyway.allow_staging(name::regclass);
    EXECUTE format('GRANT SELECT ON pg_temp.keyway_rows TO %s', (SELECT relowner::regrole FROM pg_class WHERE oid = name::regclass));
    PERFORM keyway.refresh_from(name::regclass, 'pg_temp.keyway_rows', false);
    DROP TABLE pg_temp.keyway_rows;
END $$;

CREATE OR REPLACE FUNCTION keyway.empty_views() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    name text;
BEGIN
    FOR name IN SELECT keyway.filled_views() LOOP
        EXECUTE format('REFRESH MATERIALIZED VIEW %s WITH NO DATA', name);
    END LOOP;
END $$;

-- Whether the switch would get its locks at once. A backup that reads straight from the machine would hold up every statement.
CREATE OR REPLACE FUNCTION keyway.may_lock_tables() RETURNS boolean LANGUAGE plpgsql SET lock_timeout = '20ms' AS $$
BEGIN
    EXECUTE coalesce((SELECT 'LOCK ' || string_agg('ONLY ' || relation::regclass, ', ') FROM keyway.user_relation
                      WHERE relkind IN ('r', 'p') AND relation NOT IN (SELECT relation FROM keyway.placed)), '');
    RAISE SQLSTATE 'KW000';
EXCEPTION
    WHEN SQLSTATE 'KW000' THEN RETURN true;
    WHEN lock_not_available THEN RETURN false;
END $$;

-- The tables that have rows only on home, in the order of their foreign keys.
CREATE OR REPLACE FUNCTION keyway.home_tables() RETURNS text[] LANGUAGE sql IMMUTABLE
RETURN '{cluster,machine,shard,sequence_share,proxy,move,former_machine,database,slot,cut}'::text[];

-- On home, as a replica. Does nothing unless the move is switching.
CREATE OR REPLACE FUNCTION keyway.resign(move_id bigint, own_turn integer) RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    heir integer;
    epoch bigint;
    estate jsonb;
    name text;
    rows jsonb;
    references_ regclass[] := ARRAY(SELECT relation FROM keyway.binding WHERE kind = 'reference');
BEGIN
    -- Whoever makes a slot takes the same locks as this, on several connections.
    PERFORM keyway.lock_schema();
    IF keyway.advance_move(move_id, own_turn, '{switching}', 'cleaning', NULL, NULL) IS NULL THEN
        RETURN;
    END IF;
    LOCK keyway.cut, keyway.slot IN EXCLUSIVE MODE;
    UPDATE keyway.move SET lease_until = clock_timestamp() + interval '3 seconds' WHERE id = move_id RETURNING target_id INTO heir;
    UPDATE keyway.machine SET is_home = false WHERE is_home;
    UPDATE keyway.machine SET is_home = true WHERE id = heir;
    UPDATE keyway.cluster c SET revision = revision + 1 RETURNING c.epoch INTO epoch;
    estate := jsonb_build_object(
        'sequences', (
            SELECT jsonb_agg(jsonb_build_object('name', seqrelid::regclass::text, 'last', last, 'called', called, 'cycles', seqcycle))
            FROM pg_sequence JOIN pg_class c ON c.oid = seqrelid LEFT JOIN keyway.sequence ON relation = seqrelid,
                 LATERAL (SELECT * FROM keyway.read_sequence(seqrelid, 0) WHERE relpersistence <> 't' AND interleaved IS NOT TRUE
                          AND has_sequence_privilege(seqrelid, 'SELECT') OFFSET 0) own
            WHERE relnamespace <> 'keyway'::regnamespace OR relname IN ('proxy_number', 'machine_id_seq', 'move_id_seq')),
        'triggers', (SELECT jsonb_object_agg(format('%s %I', target, trigger_name), state) FROM keyway.triggers_run_at_home(references_)
                     WHERE (target, trigger_name) IN (SELECT tgrelid, tgname FROM keyway.user_trigger)),
        'functions', (SELECT jsonb_agg(pg_get_functiondef(oid)) FROM pg_proc p
                      WHERE oid >= 16384 AND prosrc ~* 'notify' AND keyway.queuing_source(p) <> prosrc AND keyway.function_source(p) IS NOT NULL),
        'verifiers', (SELECT jsonb_agg(jsonb_build_object('name', rolname, 'verifier', verifier, 'set_at', set_at))
                      FROM keyway.verifier JOIN pg_roles ON oid = role_id));
    FOREACH name IN ARRAY keyway.home_tables() LOOP
        EXECUTE format('SELECT coalesce(jsonb_agg(own), ''[]'') FROM keyway.%I own', name) INTO rows;
        estate := estate || jsonb_build_object(name, rows);
    END LOOP;
    PERFORM keyway.post_sign(epoch, keyway.entry_of(m)) FROM keyway.machine m WHERE id = heir;
    EXECUTE 'UPDATE keyway.signpost SET estate = $1' USING estate;
    -- A proxy that found no databases here would take them for dropped.
    FOREACH name IN ARRAY array_remove(keyway.home_tables(), 'database') || '{verifier,activity}'::text[] LOOP
        EXECUTE format('DELETE FROM keyway.%I', name);
    END LOOP;
    UPDATE keyway.identity SET is_home = false;

    -- Its plain rows are foreign from here on, and the move deletes them.
    PERFORM keyway.create_guard(relation, g.name) FROM keyway.wanted_guards(false) g WHERE duty = 'stay empty';
    PERFORM keyway.install_guards(false, keyway.every_relation()), keyway.install_appliers(), keyway.queue_notifications();
    PERFORM keyway.switch_trigger(target, trigger_name, 'D') FROM keyway.triggers_run_at_home(references_) WHERE state <> 'D';
    PERFORM keyway.mute_triggers(keyway.every_relation());
    PERFORM keyway.park_sequence(s) FROM keyway.sequence s JOIN pg_sequence ON seqrelid = relation WHERE NOT interleaved;
END $$;

-- On the new home. It may be called any number of times.
CREATE OR REPLACE FUNCTION keyway.take_over(new_epoch bigint, own_entry jsonb, estate jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET check_function_bodies = off AS $$
DECLARE
    name text;
    item record;
    state keyway.sequence;
BEGIN
    PERFORM FROM keyway.identity WHERE machine_id = (own_entry ->> 'id')::integer FOR UPDATE;
    IF NOT FOUND OR EXISTS (SELECT FROM keyway.signpost WHERE epoch >= new_epoch) THEN
        RETURN;
    END IF;
    PERFORM keyway.set_replication_role('replica'), keyway.post_sign(new_epoch, own_entry);
    UPDATE keyway.identity SET is_home = true;
    DELETE FROM keyway.database;
    FOREACH name IN ARRAY keyway.home_tables() LOOP
        EXECUTE format('INSERT INTO keyway.%1$I OVERRIDING SYSTEM VALUE SELECT * FROM jsonb_populate_recordset(NULL::keyway.%1$I, $1)', name) USING estate -> name;
    END LOOP;
    INSERT INTO keyway.verifier SELECT oid, verifier, set_at
    FROM jsonb_to_recordset(nullif(estate -> 'verifiers', 'null')) v (name name, verifier text, set_at timestamptz) JOIN pg_roles ON rolname = v.name;
    -- Times that the old home's clock gave mean nothing here.
    UPDATE keyway.proxy SET seen_at = clock_timestamp();
    UPDATE keyway.move SET lease_until = clock_timestamp() + interval '3 seconds' WHERE finished_at IS NULL;

    FOR item IN SELECT * FROM jsonb_to_recordset(estate -> 'sequences') s (name text, last bigint, called boolean, cycles boolean) LOOP
        state := (SELECT s FROM keyway.sequence s WHERE relation = to_regclass(item.name));
        IF state.relation IS NOT NULL THEN
            state.increment := state.step;
            PERFORM keyway.set_increment(state.relation, state.step, item.cycles), keyway.remember_sequence(state);
        END IF;
        PERFORM setval(own, item.last, item.called) FROM to_regclass(item.name) own WHERE has_sequence_privilege(own, 'UPDATE');
    END LOOP;
    PERFORM keyway.install_guards(true, keyway.every_relation());
    PERFORM keyway.install_owners_functions('applier', 'regclass, text, text[], text[]', NULL, '{}');
    PERFORM keyway.switch_trigger(target, trigger_name, wanted)
    FROM keyway.triggers_run_at_home(ARRAY(SELECT relation FROM keyway.binding WHERE kind = 'reference')) t,
         coalesce(estate -> 'triggers' ->> format('%s %I', target, trigger_name), 'O') wanted WHERE t.state <> wanted;
    PERFORM keyway.mute_triggers(keyway.every_relation());
    FOR name IN SELECT jsonb_array_elements_text(nullif(estate -> 'functions', 'null')) LOOP
        EXECUTE name;
    END LOOP;
    NOTIFY keyway_catalog;
END $$;

-- On the machine that is to be home: refuses if `take_over` would fail.
CREATE OR REPLACE FUNCTION keyway.check_heir() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM keyway.refuse(format('only a superuser can enable the triggers of the constraints of reference table %s', target),
                          'Drop those constraints through a proxy, and add them again.', '55000')
    FROM keyway.triggers_run_at_home(ARRAY(SELECT relation FROM keyway.binding WHERE kind = 'reference'))
    WHERE state = 'D' AND NOT keyway.is_superuser() AND (target, trigger_name) NOT IN (SELECT tgrelid, tgname FROM keyway.user_trigger);
END $$;
