-- Keeping a session from seeing a commit on one machine and not on another.

-- Waits for the prepared transactions that the session may have seen elsewhere. `seen` has, for each other machine's
-- id, the milliseconds since the session last heard from it. It can't have seen what was prepared after that.
-- A machine that had no part in a commit can show the work of someone who saw it, so that counts for a second.
CREATE OR REPLACE FUNCTION keyway.await_commits(seen text) RETURNS void
LANGUAGE plpgsql STRICT SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lock_timeout = '100ms' AS $$
DECLARE
    request jsonb := seen;
    names text[];
    keys bigint[];
    -- Those that a machine with a part in them may have shown.
    direct bigint[];
    own integer := request -> 'own';
BEGIN
    SELECT array_agg(gid), array_agg(keyway.commit_lock(gid, own)), array_agg(keyway.commit_lock(gid, machine::integer))
    INTO names, keys, direct FROM pg_prepared_xact(), jsonb_each_text(request -> 'ages') s (machine, age)
    WHERE prepared <= statement_timestamp() - (age::bigint * 0.999 - 10) * interval '1 ms';
    WHILE names IS NOT NULL LOOP
        BEGIN
            PERFORM pg_advisory_xact_lock_shared(CASE WHEN prepared > clock_timestamp() - interval '1 s' THEN key ELSE other END)
            FROM unnest(names, keys, direct) k (gid, key, other) JOIN pg_prepared_xact() USING (gid);
            -- Rolling back frees the locks.
            RAISE SQLSTATE 'KW000';
        EXCEPTION
            WHEN SQLSTATE 'KW000' THEN RETURN;
            WHEN lock_not_available THEN NULL;
        END;
        IF clock_timestamp() > statement_timestamp() + (request -> 'limit')::bigint * interval '1 ms' THEN
            PERFORM keyway.refuse(
                format('a commit that this session may have seen is in doubt on machine "%s"', (SELECT machine_name FROM keyway.identity)),
                'Run the statement again. keyway status shows the commits that are in doubt.', '55P03');
        END IF;
    END LOOP;
END $$;

-- Promises to prepare nothing for so long, if no commit is under way and none has come since the `settled` one.
CREATE OR REPLACE FUNCTION keyway.promise_quiet(settled bigint, microseconds bigint, OUT last_commit bigint, OUT is_given boolean)
LANGUAGE plpgsql AS $$
BEGIN
    last_commit := pg_sequence_last_value('keyway.last_commit');
    is_given := false;
    IF last_commit = settled THEN
        LOCK TABLE keyway.gate IN SHARE MODE NOWAIT;
        -- No commit can come between this and the end of the transaction, but another proxy's promise can.
        PERFORM pg_advisory_xact_lock(hashtextextended(key::text, 0)) FROM keyway.secret;
        SET LOCAL synchronous_commit = off;
        PERFORM setval('keyway.quiet_until', greatest(pg_sequence_last_value('keyway.quiet_until'),
                                                      keyway.microseconds(clock_timestamp()) + microseconds));
        is_given := true;
    END IF;
EXCEPTION WHEN lock_not_available THEN NULL;
END $$;

-- Postgres takes some locks before it checks rights. No role may have commits queue behind one.
CREATE OR REPLACE FUNCTION keyway.end_intruders() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM keyway.signal(pid, true) FROM pg_locks l JOIN pg_class c ON c.oid = l.relation
    WHERE database = (SELECT oid FROM pg_database WHERE datname = current_database()) AND relnamespace = 'keyway'::regnamespace
      AND (mode = 'AccessExclusiveLock' OR relname = 'schema_lock' AND mode = 'RowExclusiveLock'
           OR relname IN ('gate', 'decision', 'key_change') AND mode IN ('ShareLock', 'ShareRowExclusiveLock', 'ExclusiveLock'))
      AND EXISTS (SELECT FROM pg_stat_get_activity(l.pid) WHERE NOT pg_has_role(usesysid, relowner, 'MEMBER'));
END $$;

-- Holds commits across machines here until the transaction ends, and gives the latest. `state` is one of:
--   held      none is under way
--   in doubt  only prepared ones are, which have been left; `partners` are the other machines that they used
--   stuck     one has stopped before it was prepared, or as the decider
--   busy      they did not end within `wait_ms`
CREATE OR REPLACE FUNCTION keyway.hold_gate(wait_ms integer, was_blocked boolean, machines integer[],
    OUT state text, OUT last_commit bigint, OUT clock bigint, OUT partners integer[]) LANGUAGE plpgsql AS $$
BEGIN
    IF was_blocked THEN
        -- In this order, a commit that has set the value and not ended is among the holders.
        last_commit := pg_sequence_last_value('keyway.last_commit');
        SELECT * INTO state, partners FROM keyway.inspect_gate(machines);
    END IF;
    IF state IS NULL THEN
        PERFORM set_config('lock_timeout', wait_ms::text, true);
        BEGIN
            LOCK TABLE keyway.gate IN SHARE MODE;
            SELECT 'held', pg_sequence_last_value('keyway.last_commit'), '{}' INTO state, last_commit, partners;
        EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
            state := 'busy';
        END;
    END IF;
    clock := keyway.microseconds(clock_timestamp());
END $$;

-- Gives no state if the gate is worth waiting for.
CREATE OR REPLACE FUNCTION keyway.inspect_gate(machines integer[], OUT state text, OUT partners integer[])
LANGUAGE plpgsql AS $$
DECLARE
    left_behind text[];
    holders record;
BEGIN
    FOR attempt IN 1 .. 20 LOOP
        PERFORM pg_stat_clear_snapshot();
        WITH held AS MATERIALIZED (
            SELECT * FROM pg_locks WHERE granted AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
        ), holder AS (
            SELECT pid, clock_timestamp() - a.query_start AS age,
                   -- Merely parsing a statement takes this lock, with no right to the table.
                   NOT has_table_privilege(a.usesysid, 'keyway.gate', 'UPDATE') AND NOT EXISTS (
                       SELECT FROM held mark WHERE mark.pid = l.pid AND locktype = 'advisory' AND objsubid = 1
                       AND classid::bigint << 32 | objid::bigint = keyway.commit_lock(keyway.commit_token(a.backend_xid), 0)) AS intrudes
            FROM held l LEFT JOIN pg_stat_get_activity(NULL) a USING (pid)
            WHERE relation = 'keyway.gate'::regclass AND mode = 'RowExclusiveLock')
        SELECT count(*) AS total, bool_or(age > '1 s') AS has_stuck, array_agg(pid) FILTER (WHERE intrudes OR age > '8 s') AS overdue
        INTO holders FROM holder;
        -- No role's own code may keep the gate.
        PERFORM keyway.signal(pid, true) FROM unnest(holders.overdue) pid
        WHERE pid IN (SELECT pid FROM pg_locks WHERE relation = 'keyway.gate'::regclass AND mode = 'RowExclusiveLock');
        left_behind := ARRAY(SELECT gid FROM pg_prepared_xacts WHERE database = current_database()
                             AND starts_with(gid, 'keyway:') AND prepared < clock_timestamp() - interval '1 s');
        IF holders.overdue IS NOT NULL OR left_behind = '{}' AND holders.has_stuck IS NOT TRUE THEN
            RETURN;
        END IF;
        state := 'stuck';
        EXIT WHEN holders.has_stuck;
        IF holders.total = cardinality(left_behind) THEN
            -- Each holds its own machine's lock too, unless it has just ended.
            SELECT CASE count(DISTINCT gid) WHEN cardinality(left_behind) THEN 'in doubt' ELSE state END, array_agg(DISTINCT machine)
            INTO state, partners FROM unnest(left_behind) gid, unnest(machines) machine, pg_locks
            WHERE locktype = 'advisory' AND pid IS NULL AND classid::bigint << 32 | objid::bigint = keyway.commit_lock(gid, machine);
            RETURN;
        END IF;
        PERFORM pg_sleep(0.001);
    END LOOP;
END $$;

-- Called by a transaction that has taken rows of this table off this machine, to store them under other keys.
CREATE OR REPLACE FUNCTION keyway.note_key_change(target regclass) RETURNS void
LANGUAGE plpgsql STRICT SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT has_table_privilege(keyway.caller(), target, 'DELETE') THEN
        RAISE insufficient_privilege USING MESSAGE = format('permission denied for table %s', target);
    END IF;
    INSERT INTO keyway.key_change (tables)
    SELECT array_agg(relname) FROM keyway.family(coalesce(pg_partition_root(target), target)) member JOIN pg_class ON oid = member;
END $$;

-- The proxy knows this error by its constraint, and starts the statement over if it can.
CREATE OR REPLACE FUNCTION keyway.miss_row() RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RAISE serialization_failure USING CONSTRAINT = 'keyway_key_change', HINT = 'Run the transaction again.',
        MESSAGE = 'could not serialize access due to a concurrent update of rows on several machines';
END $$;

-- A statement that finds a row deleted passes over it, and can't tell that it lives on elsewhere.
CREATE OR REPLACE FUNCTION keyway.check_key_changes(names text[], began pg_snapshot) RETURNS void
LANGUAGE plpgsql STABLE STRICT SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF EXISTS (SELECT FROM keyway.key_change WHERE transaction >= pg_snapshot_xmin(began) AND tables && names::name[]
               AND NOT pg_visible_in_snapshot(transaction, began) AND transaction IS DISTINCT FROM pg_current_xact_id_if_assigned()) THEN
        PERFORM keyway.miss_row();
    END IF;
END $$;

-- Only a transaction that was open when a change committed asks about it.
CREATE OR REPLACE FUNCTION keyway.forget_key_changes() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE keyway.key_change SET ended_by = clock_timestamp() WHERE ended_by IS NULL;
    DELETE FROM keyway.key_change WHERE ended_by < (SELECT min(xact_start) FROM pg_stat_activity WHERE datname = current_database());
END $$;

-- READ COMMITTED has no way to use a snapshot again, but a STABLE function has that of the query which calls it.
-- So each row that is fetched from such a query opens a cursor under one snapshot. It runs as its caller.
CREATE OR REPLACE FUNCTION keyway.open_step() RETURNS void LANGUAGE plpgsql STABLE SET cursor_tuple_fraction = 1 AS $$
DECLARE
    request pg_catalog.refcursor := 'kw_step';
    result pg_catalog.refcursor;
    query pg_catalog.text;
BEGIN
    FETCH request INTO result, query;
    CLOSE request;
    OPEN result NO SCROLL FOR EXECUTE query;
END $$;

-- A value as SQL that this session reads back exactly.
CREATE OR REPLACE FUNCTION keyway.literal(value anyelement) RETURNS text LANGUAGE plpgsql STABLE
SET DateStyle = ISO SET IntervalStyle = postgres SET extra_float_digits = 3 AS $$
BEGIN
    RETURN pg_catalog.format('CAST(%L AS %s)', value, pg_catalog.format_type(pg_catalog.pg_typeof(value), -1));
END $$;

-- The same as text.
CREATE OR REPLACE FUNCTION keyway.exact_text(value anyelement) RETURNS text LANGUAGE plpgsql STABLE STRICT
SET DateStyle = ISO SET IntervalStyle = postgres SET extra_float_digits = 3 AS $$
BEGIN
    RETURN pg_catalog.format('%s', value);
END $$;

-- The table locks that a backend holds or waits for, as statements that take them.
CREATE OR REPLACE FUNCTION keyway.table_locks(backend integer) RETURNS TABLE (name text, statement text) LANGUAGE sql AS $$
    SELECT relname::text, format('LOCK TABLE ONLY %s IN %s MODE', c.oid::regclass,
                                 upper(regexp_replace(left(mode, -4), '(.)([A-Z])', '\1 \2', 'g')))
    FROM pg_locks l JOIN pg_class c ON c.oid = l.relation JOIN pg_stat_get_activity(backend) a USING (pid)
    WHERE l.database = (SELECT oid FROM pg_database WHERE datname = current_database())
      AND relkind IN ('r', 'p') AND relpersistence <> 't' AND c.oid >= 16384 AND relnamespace <> 'keyway'::regnamespace
      AND mode IN ('ShareLock', 'ShareRowExclusiveLock', 'ExclusiveLock', 'AccessExclusiveLock')
$$;

CREATE OR REPLACE FUNCTION keyway.await_tables(names text[], wait_ms integer) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    SET LOCAL synchronous_commit = off;
    DELETE FROM keyway.awaited_table WHERE name IN (
        SELECT name FROM keyway.awaited_table WHERE until < clock_timestamp() FOR UPDATE SKIP LOCKED);
    INSERT INTO keyway.awaited_table SELECT DISTINCT unnest(names), clock_timestamp() + wait_ms * interval '1 ms' ORDER BY 1
    ON CONFLICT (name) DO UPDATE SET until = excluded.until;
    NOTIFY keyway_catalog;
END $$;
