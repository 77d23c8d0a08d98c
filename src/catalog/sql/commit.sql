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

CREATE OR REPLACE FUNCTION keyway.decide(id text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lock_timeout = 0 AS $$
BEGIN
    IF split_part(id, ':', 4) IS DISTINCT FROM pg_backend_pid()::text OR length(id) > 200 THEN
        PERFORM keyway.refuse('a connection can decide only its own commit', 'Only Keyway itself calls this function.', '42501');
    END IF;
    LOCK TABLE keyway.gate IN ROW EXCLUSIVE MODE;
    -- Until something is prepared, recovery can't see that a stopped proxy holds the gate.
    SET LOCAL idle_in_transaction_session_timeout = '8s';
    INSERT INTO keyway.decision (id, committed) VALUES (id, true);
    PERFORM keyway.commit_durably();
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
            PERFORM pg_terminate_backend(pid) FROM pg_stat_get_activity(decider_pid)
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
