-- Deciding a commit that spans machines. The primary key of `decision` settles the race between
-- the transaction itself and recovery.

CREATE OR REPLACE FUNCTION keyway.commit_durably() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF pg_catalog.current_setting('synchronous_commit') NOT IN ('on', 'remote_apply') THEN
        SET LOCAL synchronous_commit = on;
    END IF;
END $$;

-- Has this transaction's commit wait until the disk, and a synchronous replica, have all that came before.
CREATE OR REPLACE FUNCTION keyway.await_replica() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM keyway.commit_durably(), pg_logical_emit_message(true, 'keyway', '');
END $$;

-- A value may be stored on another machine, whose log would not keep this one from drawing it again after a crash.
-- A draw that logs nothing relies on a record which its own transaction may not have flushed.
CREATE OR REPLACE FUNCTION keyway.flush_draws() RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    wait bigint := pg_sequence_last_value('keyway.still_until') - keyway.microseconds(clock_timestamp());
BEGIN
    -- A time to restore to is passing, and this machine's clock may be ahead.
    IF wait > 0 THEN
        PERFORM pg_sleep(least(wait / 1e6, 5));
    END IF;
    IF pg_current_xact_id_if_assigned() IS NOT NULL THEN
        PERFORM keyway.commit_durably();
    ELSIF pg_current_wal_insert_lsn() > pg_current_wal_flush_lsn() OR current_setting('synchronous_standby_names') <> '' THEN
        PERFORM keyway.await_replica();
    END IF;
END $$;

-- What a transaction that has written no row here still has at stake: `writes` to a foreign table, which its COMMIT
-- makes, or `locks` that must not be freed before its writes elsewhere are decided. A notification counts as a lock.
CREATE OR REPLACE FUNCTION keyway.stake(has_notified boolean) RETURNS text LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF pg_current_xact_id_if_assigned() IS NOT NULL OR current_setting('transaction_read_only')::boolean THEN
        RETURN NULL;
    END IF;
    RETURN coalesce((
        SELECT max(CASE WHEN mode = 'RowExclusiveLock' AND relation IN (SELECT ftrelid FROM pg_foreign_table) THEN 'writes'
                        WHEN locktype = 'advisory' OR mode NOT IN ('AccessShareLock', 'RowShareLock', 'RowExclusiveLock') THEN 'locks' END)
        FROM pg_locks WHERE pid = pg_backend_pid() AND locktype IN ('advisory', 'relation')), CASE WHEN has_notified THEN 'locks' END);
END $$;

-- Shows that a call is the proxy's, and holds for one transaction. `txn::commit` computes the same.
CREATE OR REPLACE FUNCTION keyway.commit_token(transaction xid) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT encode(sha256(key || convert_to(machine_id || ':' || transaction, 'UTF8')), 'hex') FROM keyway.secret, keyway.identity);
END $$;

-- The advisory lock that a prepared transaction holds for each machine that it has used.
CREATE OR REPLACE FUNCTION keyway.commit_lock(name text, machine integer) RETURNS bigint LANGUAGE sql IMMUTABLE
RETURN hashtextextended(name COLLATE "C", machine);

-- What each machine of a commit does before it is prepared under this name, or decides. `parts` is for its marker in `stream.sql`.
-- An assignment costs far less than PERFORM.
CREATE OR REPLACE FUNCTION keyway.take_gate(token text, name text, machines integer[], parts text) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    machine integer;
    promised bigint;
    done text;
BEGIN
    IF token IS DISTINCT FROM keyway.commit_token(pg_current_xact_id()::xid) THEN
        PERFORM keyway.refuse('a connection can enter the gate only for its own commit', 'Only Keyway itself calls this function.', '42501');
    END IF;
    -- Only its own role, or a superuser, can finish what a proxy has left prepared.
    IF NOT keyway.may_become(quote_ident(keyway.caller())::regrole) AND keyway.known_superuser() IS NULL THEN
        PERFORM keyway.refuse_stranger(quote_ident(keyway.caller())::regrole, 'to recover its commits across machines');
    END IF;
    done := pg_advisory_xact_lock(keyway.commit_lock(token, 0));
    FOREACH machine IN ARRAY machines LOOP
        done := pg_advisory_xact_lock(keyway.commit_lock(name, machine));
    END LOOP;
    LOCK TABLE keyway.gate IN ROW EXCLUSIVE MODE;
    IF parts IS NOT NULL AND current_setting('wal_level') = 'logical' THEN
        done := pg_logical_emit_message(true, 'keyway', concat_ws(
            ' ', 'commit', coalesce(nullif(current_setting('keyway.first_statement', true), '')::integer, 0), parts, token));
    END IF;
    done := setval('keyway.last_commit', pg_current_xact_id()::text::bigint);
    promised := pg_sequence_last_value('keyway.quiet_until') - keyway.microseconds(clock_timestamp());
    -- The decider, which `{0}` marks, is never prepared. The bound is for a clock that has been set back.
    IF promised > 0 AND machines <> '{0}' THEN
        done := pg_sleep(least(promised / 1e6, 1));
    END IF;
    RETURN keyway.commit_durably();
END $$;

CREATE OR REPLACE FUNCTION keyway.enter_gate(token text, name text, machines integer[], parts text DEFAULT NULL) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lock_timeout = 0 AS $$
BEGIN
    RETURN keyway.take_gate(token, name, machines, parts);
END $$;

CREATE OR REPLACE FUNCTION keyway.decide(token text, id text, parts text DEFAULT NULL) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lock_timeout = 0 AS $$
DECLARE
    done text := keyway.take_gate(token, id, '{0}', parts);
BEGIN
    -- Until something is prepared, recovery can't see that a stopped proxy holds the gate.
    done := set_config('idle_in_transaction_session_timeout', '8s', true);
    INSERT INTO keyway.decision (id, committed) VALUES (id, true);
END $$;

-- Whether the commit happened, after making sure that it no longer can if it hasn't. Null while the
-- deciding transaction is open; `overdue` ends it.
CREATE OR REPLACE FUNCTION keyway.settle(commit_id text, decider_pid integer, decider_start bigint, overdue boolean)
RETURNS boolean LANGUAGE plpgsql SET lock_timeout = '10ms' AS $$
BEGIN
    FOR attempt IN 1 .. 100 LOOP
        BEGIN
            INSERT INTO keyway.decision (id, committed) VALUES (commit_id, false) ON CONFLICT DO NOTHING;
            -- A decision whose backend was ended is visible before a synchronous replica has it.
            PERFORM keyway.await_replica();
            RETURN (SELECT committed FROM keyway.decision WHERE id = commit_id);
        EXCEPTION WHEN lock_not_available THEN
            EXIT WHEN NOT overdue;
            -- Once only: a backend that outlives the signal is already committing or ending.
            PERFORM keyway.signal(pid, true) FROM pg_stat_get_activity(decider_pid)
            WHERE attempt = 1 AND keyway.microseconds(backend_start) = decider_start AND backend_xid IS NOT NULL;
        END;
    END LOOP;
    RETURN NULL;
END $$;

-- Publishes one proxy's waiting transactions and returns the other proxies', for deadlock detection.
CREATE OR REPLACE FUNCTION keyway.share_waiting(publisher text, own text) RETURNS SETOF text LANGUAGE sql AS $$
    DELETE FROM keyway.waiting WHERE proxy IN (
        SELECT proxy FROM keyway.waiting WHERE published_at < now() - interval '10 seconds' AND proxy <> publisher
        FOR UPDATE SKIP LOCKED);
    INSERT INTO keyway.waiting VALUES (publisher, own, now())
    ON CONFLICT (proxy) DO UPDATE SET transactions = own, published_at = now();
    SELECT transactions FROM keyway.waiting WHERE proxy <> publisher;
$$;
