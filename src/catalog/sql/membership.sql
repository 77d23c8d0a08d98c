-- A machine's place in the cluster, and the connections that it admits.

-- The bitmap is a constant in a function so that guards read no table, and replacing it locks
-- none. PL/pgSQL keeps it compiled between statements; an SQL function would be parsed for each.
CREATE OR REPLACE FUNCTION keyway.own_shards(bitmap bytea) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format(
        'CREATE OR REPLACE FUNCTION keyway.owned_shards() RETURNS bytea LANGUAGE plpgsql IMMUTABLE PARALLEL SAFE AS %L',
        format('BEGIN RETURN %L::pg_catalog.bytea; END', chr(92) || 'x' || encode(bitmap, 'hex')));
    GRANT EXECUTE ON FUNCTION keyway.owned_shards() TO PUBLIC;
END $$;

CREATE OR REPLACE FUNCTION keyway.microseconds(moment timestamptz) RETURNS bigint LANGUAGE sql STABLE
RETURN (extract(epoch FROM moment) * 1000000)::bigint;

CREATE OR REPLACE FUNCTION keyway.admit(cluster text, machine text, proxy text, epoch bigint) RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    me keyway.identity := (SELECT i FROM keyway.identity i);
    oldest bigint;
    born timestamptz := (SELECT backend_start FROM pg_stat_get_activity(pg_backend_pid()));
BEGIN
    IF (me.cluster, me.machine_name) IS DISTINCT FROM (cluster, machine) THEN
        PERFORM keyway.refuse(
            format('expected machine "%s" of cluster %s, but reached machine "%s" of cluster %s',
                   machine, cluster, me.machine_name, me.cluster),
            'Check the machine''s URL in the configuration.', '08004');
    END IF;
    -- A barrier updates this row, so it either sees this connection or is seen by it.
    SELECT required INTO oldest FROM keyway.epoch FOR SHARE;
    IF oldest = 9223372036854775806 THEN
        PERFORM keyway.refuse(format('this host is no longer the primary of machine "%s"', machine),
                              'Make it a replica of the new one.', '08001');
    ELSIF (epoch >= oldest) IS NOT TRUE THEN
        PERFORM keyway.refuse(format('machine "%s" requires map epoch %s, not %s', machine, oldest, epoch),
                              'The proxy must read the shard map again.', '55000');
    END IF;
    PERFORM keyway.join_role(quote_ident(session_user)::regrole) WHERE NOT keyway.may_become(quote_ident(session_user)::regrole);
    -- The first label stays: a client can't change it by calling again.
    INSERT INTO keyway.backend VALUES (pg_backend_pid(), born, left(proxy, 64), epoch) ON CONFLICT DO NOTHING;

    IF current_setting('transaction_isolation') = 'read committed' THEN
        -- The list of backends must be newer than the rows, or a newcomer would look dead.
        PERFORM pg_stat_clear_snapshot();
        DELETE FROM keyway.backend WHERE ctid = ANY (ARRAY(
            SELECT b.ctid FROM keyway.backend b
            WHERE (b.pid, b.started) NOT IN (
                SELECT a.pid, a.backend_start FROM pg_stat_get_activity(NULL) a WHERE a.backend_start IS NOT NULL)
            FOR UPDATE SKIP LOCKED));
    END IF;
    RETURN keyway.microseconds(born);
END $$;

-- A machine that was down while the cluster was upgraded serves no newer proxy until it has caught up.
CREATE OR REPLACE FUNCTION keyway.has_routines(version integer) RETURNS boolean
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
RETURN (SELECT routines_version >= version FROM keyway.identity);

-- On home: grows with each change to the schema, the rules, the machines or the map, on which the others then rely.
CREATE OR REPLACE FUNCTION keyway.home_progress() RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT keyway.schema_version() + revision + members_epoch + reshard_epoch FROM keyway.cluster)
           + (SELECT coalesce(max(barrier), 0) FROM keyway.move WHERE state IN ('cleaning', 'done'));
END $$;

-- A copy of home differs from the original in its address and in its server's run, while home itself changes only one
-- of these at a time. `marks` has both. A backup that is restored in home's place has made less progress.
CREATE OR REPLACE FUNCTION keyway.knows_home(marks text[], reached bigint) RETURNS boolean
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
RETURN CASE WHEN keyway.at_home() THEN keyway.home_progress() >= reached ELSE (
    SELECT (bool_or(mark = ANY (marks) AND starts_with(mark, 'run ')) OR bool_or(mark = ANY (marks)) AND reached >= max(progress)) IS NOT FALSE
    FROM keyway.known_home JOIN keyway.identity USING (cluster)) END;

CREATE OR REPLACE FUNCTION keyway.serve_home(marks text[], reached bigint) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF NOT keyway.knows_home(marks, reached) THEN
        RETURN false;
    END IF;
    IF NOT keyway.at_home() AND NOT pg_is_in_recovery()
       AND NOT marks <@ ARRAY(SELECT mark FROM keyway.known_home JOIN keyway.identity USING (cluster) WHERE progress >= reached) THEN
        SET LOCAL synchronous_commit = local;
        INSERT INTO keyway.known_home AS known SELECT DISTINCT cluster, unnest(marks), now(), reached FROM keyway.identity ORDER BY 2
        ON CONFLICT (cluster, mark) DO UPDATE SET progress = greatest(known.progress, reached);
        DELETE FROM keyway.known_home WHERE mark IN (
            SELECT mark FROM keyway.known_home WHERE starts_with(mark, 'run ') ORDER BY noted_at DESC OFFSET 16);
    END IF;
    RETURN true;
END $$;

-- Goes ahead of each read on a replica, whose connections no barrier can end. The fence comes before a
-- move's deletes in the log, so a replica that lacks the rows refuses the proxy that would look for them.
CREATE OR REPLACE FUNCTION keyway.check_epoch(epoch bigint) RETURNS void
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF epoch < (SELECT required FROM keyway.epoch) THEN
        PERFORM keyway.refuse('shards may have moved while this proxy was cut off', 'Run the statement again.', '40001');
    END IF;
END $$;

-- So that no proxy goes back to an earlier primary, even one that starts while the later is out of reach.
CREATE OR REPLACE FUNCTION keyway.record_timeline(machine_id integer, new_system bigint, new_timeline bigint)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM keyway.machine
               WHERE id = machine_id AND (system IS DISTINCT FROM new_system OR timeline < new_timeline)) THEN
        PERFORM keyway.lock_cluster();
        UPDATE keyway.machine SET system = new_system, timeline = new_timeline
        WHERE id = machine_id AND (system IS DISTINCT FROM new_system OR timeline < new_timeline);
        PERFORM keyway.next_epoch();
    END IF;
END $$;
