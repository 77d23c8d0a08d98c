-- The cluster's change stream. `replication::publisher` merges the machines' own, and goes by markers in their transactions:
--   commit N NAME IDS it is one part of a commit on these machines, and its first rows are of statement N
--   statement N M     its first rows are of statement N of a transaction across machines, and those that follow of statement M
--   move              all of its rows are a move's
--   after ID LSN ...  it comes after these positions of those machines' logs
--   copy OIDS         its rows of these tables are copies of home's
--   hide, show        the rows between them are Keyway's own doing

-- Any role can write a message to the log, so a marker ends in what only Keyway can work out.
CREATE OR REPLACE FUNCTION keyway.mark(marker text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('wal_level') = 'logical' THEN
        PERFORM pg_logical_emit_message(true, 'keyway', marker || ' ' || keyway.commit_token(pg_current_xact_id()::xid));
    END IF;
END $$;

-- It needs no token, since it orders only its own transaction's rows. A message would give an id to a transaction that may not write.
CREATE OR REPLACE FUNCTION keyway.mark_statement(number integer) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF pg_current_xact_id_if_assigned() IS NULL THEN
        RETURN set_config('keyway.first_statement', number::text, true);
    END IF;
    RETURN CASE current_setting('wal_level') WHEN 'logical' THEN pg_logical_emit_message(true, 'keyway', concat_ws(
        ' ', 'statement', coalesce(nullif(current_setting('keyway.first_statement', true), '')::integer, 0), number)) END;
END $$;

-- For a proxy that doesn't know the transaction's id. Its token is for the positions, which do no harm if they are repeated.
CREATE OR REPLACE FUNCTION keyway.mark_after(positions text, token text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF current_setting('wal_level') = 'logical' AND pg_current_xact_id_if_assigned() IS NOT NULL THEN
        PERFORM pg_logical_emit_message(true, 'keyway', concat_ws(' ', 'after', positions, token));
    END IF;
END $$;

-- A position beyond every commit that has ended here, which the log reaches when this transaction commits.
CREATE OR REPLACE FUNCTION keyway.log_position() RETURNS bigint LANGUAGE sql AS $$
    SELECT keyway.commit_durably();
    SELECT (pg_logical_emit_message(true, 'keyway', '') - '0/0')::bigint;
$$;

CREATE OR REPLACE FUNCTION keyway.require_home() RETURNS void LANGUAGE sql
RETURN CASE WHEN NOT keyway.at_home() THEN keyway.refuse('home has just moved', 'Try again.', '40001') END;

-- One process at a time gives out positions. No user can lock that row.
CREATE OR REPLACE FUNCTION keyway.lock_cuts() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    -- `resign` keeps this out.
    LOCK keyway.cut IN ROW EXCLUSIVE MODE;
    PERFORM FROM keyway.secret FOR UPDATE;
    PERFORM keyway.require_home(), keyway.commit_durably();
END $$;

-- Gives their first position. Null if another process has gone on from that cut first, or if the next beginning is not the expected one.
CREATE OR REPLACE FUNCTION keyway.add_cuts(own_selection text, own_previous bigint, expected bigint, gap bigint, length bigint,
    own_base text, own_steps text, OUT own_first bigint) LANGUAGE plpgsql AS $$
BEGIN
    PERFORM keyway.lock_cuts();
    IF expected IS DISTINCT FROM (SELECT min(previous) FROM keyway.cut WHERE selection = '' AND previous > own_previous) THEN
        RETURN;
    END IF;
    SELECT last + gap INTO own_first FROM keyway.cut WHERE first < coalesce(expected, 9223372036854775807) ORDER BY first DESC LIMIT 1;
    IF own_first IS NULL OR own_first + length + gap > expected THEN
        PERFORM keyway.refuse('the stream has no positions left for these changes', 'Drop the slot, make a new one, and copy the tables afresh.', '55000');
    END IF;
    INSERT INTO keyway.cut VALUES (own_first, own_first + length, own_selection, own_previous, own_base, own_steps)
    ON CONFLICT (selection, previous) DO NOTHING RETURNING first INTO own_first;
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
