-- The cluster's change stream. `replication::publisher` merges the machines' own, and goes by markers in their transactions:
--   commit NAME IDS   it is one part of a commit on these machines
--   move              all of its rows are a move's
--   after ID LSN      what follows comes after this position of that machine's log
--   copy OIDS         its rows of these tables are copies of home's
--   hide, show        the rows between them are Keyway's own doing

-- Any role can write a message to the log, so a marker ends in what only Keyway can work out.
CREATE OR REPLACE FUNCTION keyway.mark(marker text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('wal_level') = 'logical' THEN
        PERFORM pg_logical_emit_message(true, 'keyway', marker || ' ' || keyway.commit_token(pg_current_xact_id()::xid));
    END IF;
END $$;

-- A position beyond every commit that has ended here, which the log reaches when this transaction commits.
CREATE OR REPLACE FUNCTION keyway.log_position() RETURNS bigint LANGUAGE sql AS $$
    SELECT keyway.commit_durably();
    SELECT (pg_logical_emit_message(true, 'keyway', '') - '0/0')::bigint;
$$;

CREATE OR REPLACE FUNCTION keyway.require_home() RETURNS void LANGUAGE sql
RETURN CASE WHEN NOT keyway.at_home() THEN keyway.refuse('home has just moved', 'Try again.', '40001') END;

-- False if another process has made the next cuts first.
CREATE OR REPLACE FUNCTION keyway.add_cuts(new_first bigint, new_last bigint, new_base text, new_steps text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    -- `resign` keeps this out.
    LOCK keyway.cut IN ROW EXCLUSIVE MODE;
    PERFORM keyway.require_home(), keyway.commit_durably();
    INSERT INTO keyway.cut SELECT new_first, new_last, new_base, new_steps WHERE new_first = (SELECT coalesce(max(last), 0) + 1 FROM (
        SELECT last FROM keyway.cut ORDER BY first DESC LIMIT 1) latest) ON CONFLICT DO NOTHING;
    RETURN FOUND;
END $$;

CREATE OR REPLACE FUNCTION keyway.confirm_slot(slot_id text, reached bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    LOCK keyway.cut IN ROW EXCLUSIVE MODE;
    PERFORM keyway.require_home(), keyway.commit_durably();
    UPDATE keyway.slot SET confirmed = greatest(confirmed, reached) WHERE id = slot_id;
    IF NOT FOUND THEN
        PERFORM keyway.refuse('the replication slot has been dropped', 'Make a new one, and copy the tables afresh.', '42704');
    END IF;
    DELETE FROM keyway.cut WHERE first IN (
        SELECT first FROM keyway.cut, (SELECT min(coalesce(confirmed, 0)) FROM keyway.slot) needed (oldest)
        WHERE first < oldest AND last < oldest FOR UPDATE OF cut SKIP LOCKED);
END $$;

-- With null, releases them.
CREATE OR REPLACE FUNCTION keyway.hold_statements(seconds float8) RETURNS void LANGUAGE sql AS $$
    UPDATE keyway.cluster SET hold_until = clock_timestamp() + make_interval(secs => seconds);
    SELECT keyway.next_epoch();
$$;

CREATE OR REPLACE FUNCTION keyway.lock_user_tables(mode text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format('LOCK %s keyway.gate IN %s MODE', (
        SELECT string_agg(format('ONLY %s, ', relation::regclass), '' ORDER BY relation) FROM keyway.user_relation WHERE relkind = 'r'), mode);
END $$;

CREATE OR REPLACE FUNCTION keyway.has_writers() RETURNS boolean LANGUAGE sql
RETURN EXISTS (SELECT FROM pg_locks l JOIN keyway.user_relation USING (relation)
               WHERE mode = 'RowExclusiveLock' AND relkind = 'r' AND database = (SELECT oid FROM pg_database WHERE datname = current_database()));

-- From Postgres 17, a replica can keep a copy of it. That is safe only if no consumer can get ahead of the replica.
CREATE OR REPLACE FUNCTION keyway.create_slot(wanted text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format('SELECT pg_create_logical_replication_slot($1, ''pgoutput'' %s)',
                   CASE WHEN current_setting('synchronized_standby_slots', true) <> '' THEN ', failover => true' END) USING wanted;
END $$;
