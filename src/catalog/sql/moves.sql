-- Moves and barriers, on home. Each change is one statement that first locks the row of `cluster`,
-- so changes never interleave, and a process that is paused holds no lock.

CREATE OR REPLACE VIEW keyway.running_move AS
SELECT * FROM keyway.move WHERE finished_at IS NULL AND state <> 'queued';

CREATE OR REPLACE VIEW keyway.foreign_shards AS
SELECT machine_id, shard FROM keyway.running_move, unnest(ARRAY[source_id, target_id]) machine_id, unnest(shards) shard;

CREATE OR REPLACE VIEW keyway.moves AS
SELECT id, state, source, target, cardinality(shards) AS shards,
       (SELECT coalesce(string_agg(CASE first WHEN last THEN first::text ELSE first || '-' || last END, ',' ORDER BY first), 'home')
        FROM (SELECT min(shard) AS first, max(shard) AS last FROM unnest(shards) WITH ORDINALITY s (shard, place)
              GROUP BY shard - place) runs) AS shard_list,
       coalesce((progress ->> 'rows_expected')::bigint, 0) AS rows_expected,
       coalesce((progress ->> 'rows_copied')::bigint, 0) AS rows_copied,
       coalesce((progress ->> 'bytes_copied')::bigint, 0) AS bytes_copied,
       coalesce((progress ->> 'copy_seconds')::float8, 0) AS copy_seconds,
       coalesce((progress ->> 'holds')::integer, 0) AS holds,
       coalesce((progress ->> 'longest_hold_ms')::float8, 0) AS longest_hold_ms,
       reverts, error, created_at, started_at, finished_at
FROM keyway.move;

CREATE OR REPLACE FUNCTION keyway.lock_cluster() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM keyway.cluster FOR NO KEY UPDATE;
    PERFORM keyway.commit_durably();
END $$;

CREATE OR REPLACE FUNCTION keyway.next_epoch() RETURNS bigint LANGUAGE sql AS $$
    NOTIFY keyway_catalog;
    UPDATE keyway.cluster SET epoch = epoch + 1 RETURNING epoch;
$$;

CREATE OR REPLACE FUNCTION keyway.require_no_move() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM keyway.refuse(format('move %s is under way', id),
                          'Wait for it, or stop it with keyway move cancel.', '55006')
    FROM keyway.running_move;
END $$;

-- For a client's DDL, once it holds the lock that keeps moves and machines from starting, and for a
-- write to a reference table. Gives the epoch of the latest change to the list of machines.
CREATE OR REPLACE FUNCTION keyway.members_epoch(alone boolean) RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF current_setting('transaction_isolation') IN ('repeatable read', 'serializable')
       AND NOT current_setting('transaction_read_only')::boolean THEN
        -- Locking fails with 40001 if the snapshot hides a newer row. Rolling back frees the lock.
        BEGIN
            PERFORM FROM keyway.cluster FOR SHARE;
            RAISE SQLSTATE 'KW000';
        EXCEPTION WHEN SQLSTATE 'KW000' THEN NULL;
        END;
    END IF;
    IF alone THEN
        PERFORM keyway.lock_schema();
        PERFORM keyway.require_no_move();
    END IF;
    RETURN (SELECT members_epoch FROM keyway.cluster);
END $$;

CREATE OR REPLACE FUNCTION keyway.register_proxy(proxy text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM keyway.lock_cluster();
    PERFORM keyway.evict_proxies(ARRAY(SELECT name FROM keyway.proxy WHERE seen_at < now() - interval '1 day'));
    INSERT INTO keyway.proxy (name, first_epoch) SELECT proxy, epoch FROM keyway.cluster ON CONFLICT DO NOTHING;
END $$;

-- No barrier waits for them from here on, so each first ends their connections and has its machines
-- require the new epoch. A proxy can learn that epoch only along with its eviction.
CREATE OR REPLACE FUNCTION keyway.evict_proxies(proxies text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    fence bigint;
BEGIN
    IF cardinality(proxies) > 0 THEN
        PERFORM keyway.lock_cluster();
        DELETE FROM keyway.proxy WHERE name = ANY (proxies);
        fence := keyway.next_epoch();
        UPDATE keyway.cluster SET fence_epoch = fence;
    END IF;
END $$;

-- Proxies report twice a second from when they learn of a barrier, which was raised at `since`.
CREATE OR REPLACE FUNCTION keyway.evict_silent_proxies(since timestamptz) RETURNS void LANGUAGE sql AS $$
    SELECT keyway.evict_proxies(ARRAY(
        SELECT name FROM keyway.proxy
        WHERE greatest(seen_at, since, pg_postmaster_start_time()) < clock_timestamp() - interval '3 seconds'))
$$;

CREATE OR REPLACE FUNCTION keyway.release_overdue_holds() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM keyway.release_tables('10 seconds');
    PERFORM keyway.hold_statements(NULL) FROM keyway.cluster WHERE hold_until < clock_timestamp();
    IF EXISTS (SELECT FROM keyway.running_move WHERE state = 'holding' AND hold_until < clock_timestamp()) THEN
        PERFORM keyway.lock_cluster();
        UPDATE keyway.move SET state = 'following', barrier = keyway.next_epoch()
        WHERE finished_at IS NULL AND state = 'holding' AND hold_until < clock_timestamp();
    END IF;
END $$;

-- `wanted` is an array of {source_id, target_id, shards}. The sources are those that were checked.
CREATE OR REPLACE FUNCTION keyway.queue_moves(wanted jsonb, new_mover text, new_rate bigint, reverted bigint)
RETURNS SETOF bigint LANGUAGE plpgsql AS $$
DECLARE
    item record;
BEGIN
    PERFORM keyway.lock_cluster();
    PERFORM keyway.refuse(format('table %s is being resharded', relation),
                          'Wait for that. If the command was killed, run keyway reshard --abort.', '55006') FROM keyway.shadow;
    FOR item IN SELECT * FROM jsonb_to_recordset(wanted) w (source_id integer, target_id integer, shards integer[]) LOOP
        PERFORM keyway.refuse(format('shard %s is already part of move %s', shard, id),
                              'Wait for that move, or stop it with keyway move cancel.', '55006')
        FROM keyway.move, unnest(shards) shard WHERE finished_at IS NULL AND shard = ANY (item.shards);
        PERFORM keyway.refuse(format('move %s is under way, and home moves only by itself', id),
                              'Wait for that move, or stop it with keyway move cancel.', '55006')
        FROM keyway.move WHERE finished_at IS NULL AND '{}' IN (shards, item.shards);
        PERFORM keyway.refuse(format('shard %s has just moved', number), 'Run the command again.', '55006')
        FROM keyway.shard WHERE number = ANY (item.shards) AND machine_id <> item.source_id;
        RETURN QUERY
        INSERT INTO keyway.move (source_id, target_id, source, target, shards, mover, lease_until, rate, reverts)
        SELECT s.id, t.id, s.name, t.name, item.shards, new_mover, clock_timestamp() + interval '3 seconds', new_rate, reverted
        FROM keyway.machine s, keyway.machine t WHERE s.id = item.source_id AND t.id = item.target_id
          AND (t.state = 'active' OR t.state <> 'leaving' AND item.shards = '{}')
        RETURNING id;
        IF NOT FOUND THEN
            PERFORM keyway.refuse('a machine that is isolated or being drained takes no shards',
                                  'Choose another, or run keyway machine set NAME --active.', '55000');
        END IF;
    END LOOP;
END $$;

-- A move that has stalled while switching holds traffic up, so its lease doesn't protect it.
CREATE OR REPLACE FUNCTION keyway.may_take(item keyway.move, taker text, wanted bigint[]) RETURNS boolean LANGUAGE sql
RETURN item.mover = taker OR coalesce(item.id = ANY (wanted), true)
    AND clock_timestamp() > least(item.lease_until, CASE item.state WHEN 'switching' THEN item.hold_until END);

-- Renews a mover's leases, gives it the moves whose leases have ended, and starts those whose turn
-- has come. Returns the ones that it is to drive. With `wanted`, it gets no others.
CREATE OR REPLACE FUNCTION keyway.take_moves(taker text, wanted bigint[], per_machine integer)
RETURNS SETOF bigint LANGUAGE plpgsql AS $$
DECLARE
    next keyway.move;
    epoch bigint;
BEGIN
    IF NOT EXISTS (SELECT FROM keyway.move m WHERE finished_at IS NULL AND keyway.may_take(m, taker, wanted)) THEN
        RETURN;
    END IF;
    PERFORM FROM keyway.cluster FOR NO KEY UPDATE;
    UPDATE keyway.move m
    SET mover = taker, lease_until = clock_timestamp() + interval '3 seconds', turn = turn + (mover <> taker)::integer,
        hold_until = CASE WHEN mover <> taker AND state = 'switching' THEN clock_timestamp() + interval '3 seconds'
                          ELSE hold_until END
    WHERE finished_at IS NULL AND keyway.may_take(m, taker, wanted);
    FOR next IN SELECT * FROM keyway.move WHERE finished_at IS NULL AND state = 'queued' AND mover = taker ORDER BY id LOOP
        -- A proxy tells running moves apart by the bits of one word.
        EXIT WHEN (SELECT count(*) FROM keyway.running_move) >= 100;
        CONTINUE WHEN EXISTS (
            SELECT FROM keyway.running_move, unnest(ARRAY[source_id, target_id]) machine
            WHERE machine IN (next.source_id, next.target_id) GROUP BY machine HAVING count(*) >= per_machine);
        -- DDL shares this lock, and checks for moves once it has it.
        BEGIN
            LOCK keyway.schema_lock IN EXCLUSIVE MODE NOWAIT;
        EXCEPTION WHEN lock_not_available THEN EXIT;
        END;
        EXIT WHEN EXISTS (SELECT FROM keyway.shadow);
        PERFORM keyway.commit_durably();
        epoch := keyway.next_epoch();
        UPDATE keyway.move SET state = 'preparing', first_epoch = epoch, barrier = epoch, started_at = clock_timestamp()
        WHERE id = next.id;
    END LOOP;
    PERFORM keyway.evict_silent_proxies(min(started_at)) FROM keyway.running_move HAVING count(*) > 0;
    RETURN QUERY SELECT id FROM keyway.running_move WHERE mover = taker;
END $$;

-- Begins an attempt, which until the switch starts over from the first barrier.
CREATE OR REPLACE FUNCTION keyway.next_turn(move_id bigint, taker text, last_error text) RETURNS SETOF keyway.move
LANGUAGE sql AS $$
    SELECT keyway.lock_cluster();
    UPDATE keyway.move
    SET turn = turn + 1, error = coalesce(last_error, error),
        barrier = CASE state WHEN 'switching' THEN barrier ELSE keyway.next_epoch() END,
        state = CASE WHEN state IN ('switching', 'cleaning', 'undoing') THEN state ELSE 'preparing' END
    WHERE id = move_id AND mover = taker AND finished_at IS NULL RETURNING *;
$$;

-- The compare-and-swap behind every step, the flip too. Gives the move's barrier, or null if the
-- step is no longer this turn's to take.
CREATE OR REPLACE FUNCTION keyway.advance_move(move_id bigint, own_turn integer, old_states text[], new_state text,
                                               hold_seconds float8, failure text) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    moved keyway.move;
BEGIN
    PERFORM keyway.lock_cluster();
    UPDATE keyway.move
    SET state = CASE WHEN new_state = 'failed' AND cancelled THEN 'cancelled' ELSE new_state END,
        barrier = CASE WHEN new_state IN ('copying', 'switching') THEN barrier ELSE keyway.next_epoch() END,
        hold_until = clock_timestamp() + make_interval(secs => hold_seconds),
        error = CASE WHEN new_state = 'failed' AND NOT cancelled THEN error ELSE failure END,
        finished_at = CASE WHEN new_state IN ('done', 'failed') THEN clock_timestamp() END
    WHERE id = move_id AND turn = own_turn AND state = ANY (old_states) RETURNING * INTO moved;
    IF moved.state = 'cleaning' THEN
        UPDATE keyway.shard SET machine_id = moved.target_id WHERE number = ANY (moved.shards);
    END IF;
    RETURN moved.barrier;
END $$;

CREATE OR REPLACE FUNCTION keyway.cancel_move(move_id bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    found_state text;
BEGIN
    PERFORM keyway.lock_cluster();
    SELECT state INTO found_state FROM keyway.move WHERE id = move_id;
    IF found_state IS NULL THEN
        PERFORM keyway.refuse(format('there is no move %s', move_id), 'keyway move list shows them.', '42704');
    ELSIF found_state IN ('switching', 'cleaning', 'done') THEN
        PERFORM keyway.refuse(format('move %s has already given its shards to their new machine', move_id),
                              format('Once it is done, keyway move revert %s moves them back.', move_id), '55000');
    ELSIF found_state = 'queued' THEN
        UPDATE keyway.move SET cancelled = true, state = 'cancelled', finished_at = clock_timestamp() WHERE id = move_id;
    ELSIF found_state NOT IN ('undoing', 'cancelled', 'failed') THEN
        UPDATE keyway.move SET cancelled = true, state = 'undoing', turn = turn + 1, barrier = keyway.next_epoch()
        WHERE id = move_id;
    END IF;
END $$;

-- Takes an empty machine out of routing. Gives the barrier after which no proxy uses it.
CREATE OR REPLACE FUNCTION keyway.retire_machine(leaver integer) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    barrier bigint;
BEGIN
    PERFORM keyway.lock_rules();
    PERFORM keyway.lock_cluster();
    PERFORM keyway.refuse(format('machine "%s" is home, which holds the catalog and the plain tables', name),
                          'Make another machine home first, with keyway machine home NAME.', '55000')
    FROM keyway.machine WHERE id = leaver AND is_home;
    PERFORM keyway.refuse(format('machine "%s" still owns %s shards', name, shards),
                          format('Empty it first with keyway machine drain %s.', name), '55000')
    FROM keyway.machines WHERE id = leaver AND shards > 0;
    PERFORM keyway.refuse(format('the machine is part of move %s', id),
                          'Wait for that move, or stop it with keyway move cancel.', '55006')
    FROM keyway.move WHERE finished_at IS NULL AND leaver IN (source_id, target_id);
    UPDATE keyway.machine SET state = 'leaving' WHERE id = leaver;
    barrier := keyway.next_epoch();
    UPDATE keyway.cluster SET members_epoch = barrier;
    RETURN barrier;
END $$;

CREATE OR REPLACE FUNCTION keyway.forget_machine(leaver integer) RETURNS void LANGUAGE sql AS $$
    SELECT keyway.lock_cluster();
    WITH gone AS (DELETE FROM keyway.machine WHERE id = leaver AND state = 'leaving' RETURNING name)
    INSERT INTO keyway.former_machine SELECT name FROM gone ON CONFLICT DO NOTHING;
    SELECT keyway.next_epoch();
$$;

-- Gives the barrier after which no proxy starts anything on them.
CREATE OR REPLACE FUNCTION keyway.set_paused(machines integer[], paused boolean) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    barrier bigint;
BEGIN
    PERFORM keyway.lock_cluster();
    UPDATE keyway.machine SET is_paused = paused WHERE id = ANY (machines);
    barrier := keyway.next_epoch();
    UPDATE keyway.cluster SET members_epoch = barrier;
    RETURN barrier;
END $$;

-- `former` are the addresses at which it is known to have been.
CREATE OR REPLACE FUNCTION keyway.set_address(moved integer, wanted text, former text[]) RETURNS void LANGUAGE sql AS $$
    SELECT keyway.lock_cluster();
    UPDATE keyway.machine SET address = wanted, former_addresses = array_remove((ARRAY[address] || former || former_addresses)[:32], wanted)
    WHERE id = moved;
    SELECT keyway.next_epoch();
$$;
