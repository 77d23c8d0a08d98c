-- Looking for supplied values on the other machines. `exec::effects::supplied` has the order of these steps.

-- Keeps the index's sequence from drawing any of a batch's values here, where no other machine would notice.
CREATE OR REPLACE FUNCTION keyway.pass_supplied(own keyway.probed_index, batch keyway.supplied) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM keyway.lift_sequence(s, furthest) FROM keyway.sequence s, coalesce(batch.extremes[1 + (step > 0)::int]) furthest
    WHERE s.relation = own.source AND interleaved AND furthest IS NOT NULL;
END $$;

-- A writer is taken to store values that it has drawn, unless it has supplied some: it may have called nextval only to
-- supply the value. The proxy calls this for one that does both.
CREATE OR REPLACE FUNCTION keyway.note_unclaimed() RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    LOCK keyway.unclaimed_lock IN ACCESS SHARE MODE;
END $$;

-- The statement's next batch, sealed.
CREATE OR REPLACE FUNCTION keyway.take_supplied() RETURNS TABLE (sealed text, is_bulk boolean, has_more boolean)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    batch keyway.supplied;
BEGIN
    PERFORM set_config('keyway.probing', 'off', true);
    IF pg_current_xact_id_if_assigned() IS NULL THEN
        RETURN;
    END IF;
    DELETE FROM keyway.supplied WHERE ctid = (SELECT ctid FROM keyway.supplied WHERE transaction = pg_current_xact_id_if_assigned() LIMIT 1)
    RETURNING * INTO batch;
    IF FOUND THEN
        is_bulk := batch.values_given >= 500;
        IF is_bulk THEN
            LOCK keyway.unclaimed_lock IN ROW SHARE MODE;
        END IF;
        PERFORM keyway.pass_supplied(own, batch) FROM keyway.probed_index own WHERE name = batch.index_name;
        RETURN QUERY SELECT keyway.seal('probe', to_jsonb(batch)), is_bulk,
                            EXISTS (SELECT FROM keyway.supplied WHERE transaction = batch.transaction);
    END IF;
END $$;

-- One key's values as an array. The subquery keeps the planner from going through them.
CREATE OR REPLACE FUNCTION keyway.given_array_sql(key keyway.index_key, list text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN format('(SELECT %L::%2$s[])::%2$s[]', list, CASE WHEN key.is_array THEN 'text' ELSE key.type END);

CREATE OR REPLACE FUNCTION keyway.given_values_sql(own keyway.probed_index, batch keyway.supplied) RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN (SELECT format('SELECT %s FROM unnest(%s) given (%s)',
                          string_agg(format('k%1$s::%2$s%3$s AS k%1$s', place, (own.keys[place]).type, (own.keys[place]).collating), ', '),
                          string_agg(keyway.given_array_sql(own.keys[place], batch.columns[place]), ', '), string_agg('k' || place, ', '))
            FROM generate_subscripts(own.keys, 1) place);
END $$;

-- On home: waits for whoever has claimed the same values. They are hashed as their types are, since equal ones may be written differently.
CREATE OR REPLACE FUNCTION keyway.claim_values(sealed text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    batch keyway.supplied := jsonb_populate_record(NULL::keyway.supplied, keyway.open_seal('probe', sealed));
    own keyway.probed_index := (SELECT p FROM keyway.probed_index p WHERE name = batch.index_name);
BEGIN
    EXECUTE format('INSERT INTO keyway.claimed_value SELECT DISTINCT hash_record_extended(ROW($1%s), 0) FROM (%s) given '
                   'ORDER BY 1 ON CONFLICT (hash) DO UPDATE SET hash = excluded.hash',
                   (SELECT string_agg(', k' || ordinality, '') FROM unnest(own.keys) WITH ORDINALITY WHERE is_hashable),
                   keyway.given_values_sql(own, batch))
    USING hashtext(concat(own.relation::oid, own.keys));
END $$;

-- How many entries of the table's indexes, or of its partitions', this transaction's scans have met.
CREATE OR REPLACE FUNCTION keyway.entries_met(target regclass) RETURNS numeric LANGUAGE plpgsql AS $$
BEGIN
    IF NOT current_setting('track_counts')::boolean THEN
        PERFORM keyway.refuse('Keyway can''t check a supplied unique value while track_counts is off', 'Turn it on.');
    END IF;
    -- Any of them may serve the scan, and REINDEX CONCURRENTLY changes their OIDs.
    RETURN (SELECT sum(pg_stat_get_xact_tuples_returned(indexrelid)) FROM pg_index
            WHERE indrelid = ANY (ARRAY(SELECT target::oid UNION SELECT relid::oid FROM pg_partition_tree(target))));
END $$;

-- The rows that have one of the batch's values and meet a condition. The index has more `entries` than that if a row is dead,
-- is newer than the snapshot, or isn't committed. A table that is being loaded has no statistics, and any plan
-- but a scan of the index would take rows times values.
CREATE OR REPLACE FUNCTION keyway.find_values(own keyway.probed_index, batch keyway.supplied, condition text, locking text DEFAULT '',
    OUT row_count bigint, OUT example text, OUT entries numeric)
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off SET enable_mergejoin = off
SET jit = off SET max_parallel_workers_per_gather = 0 SET plan_cache_mode = force_generic_plan SET enable_memoize = off AS $$
DECLARE
    met numeric := keyway.entries_met(own.relation);
    shown text := (SELECT string_agg(format('CASE WHEN %1$s IS NULL THEN ''null'' ELSE concat(%1$s) END', expression), ', ') FROM unnest(own.keys));
    scan text := format('SELECT concat_ws('', '', %s) AS shown FROM %s new WHERE %s AND NOT (%s) AND %s AND ', shown,
                        keyway.own_rows_sql(keyway.require_every_row(own.relation)),
                        own.predicate, CASE WHEN keyway.holds_foreign_rows() THEN keyway.misplaced_test(own.relation) ELSE 'false' END, condition);
    first keyway.index_key := own.keys[1];
    given text;
    -- Which keys are null, as a digit for each. An index finds those by another condition.
    patterns text[] := ARRAY[repeat('0', cardinality(own.keys))];
    query text;
BEGIN
    IF cardinality(own.keys) = 1 AND NOT own.has_equal_nulls AND NOT first.is_array THEN
        query := scan || format('%s%s %s ANY (%s)', first.expression, first.collating, first.equals, keyway.given_array_sql(first, batch.columns[1])) || locking;
    ELSE
        given := keyway.given_values_sql(own, batch);
        IF own.has_equal_nulls THEN
            EXECUTE format('SELECT array_agg(DISTINCT concat(%s)) FROM (%s) given',
                           (SELECT string_agg(format('(k%s IS NULL)::int', place), ', ') FROM generate_subscripts(own.keys, 1) place), given) INTO patterns;
        END IF;
        SELECT string_agg(format('SELECT shown FROM (%s) given, LATERAL (%s OFFSET 0) found', given, scan || matches || locking), ' UNION ALL ') INTO query
        FROM unnest(patterns) pattern, LATERAL (
            SELECT string_agg(format(CASE substr(pattern, ordinality::int, 1) WHEN '1' THEN '%1$s IS NULL AND given.k%4$s IS NULL'
                                          ELSE '%s%s %s given.k%s' END, expression, collating, equals, ordinality), ' AND ')
            FROM unnest(own.keys) WITH ORDINALITY) every (matches);
    END IF;
    EXECUTE format('SELECT count(*), min(shown COLLATE "C") FROM (%s) found', query) INTO row_count, example;
    entries := coalesce(keyway.entries_met(own.relation) - met, 0);
END $$;

CREATE OR REPLACE FUNCTION keyway.reject_duplicate(own keyway.probed_index, duplicate text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    names text := (SELECT string_agg(pg_get_indexdef(own.name::regclass, place, true), ', ') FROM generate_subscripts(own.keys, 1) place);
BEGIN
    -- The values may be ones that the client has no right to read.
    IF NOT has_table_privilege(keyway.caller(), own.relation, 'SELECT') OR (SELECT relrowsecurity FROM pg_class WHERE oid = own.relation) THEN
        duplicate := '...';
    END IF;
    IF (SELECT NOT indimmediate FROM pg_index WHERE indexrelid = own.index_id) THEN
        PERFORM keyway.refuse(format('(%s)=(%s) is also on another machine, where constraint %s can''t be deferred', names, duplicate, own.name),
                              'Exchange the values in one statement.');
    END IF;
    RAISE unique_violation USING SCHEMA = (parse_ident(own.name))[1], CONSTRAINT = (parse_ident(own.name))[2],
        TABLE = (SELECT relname FROM pg_class WHERE oid = own.relation),
        MESSAGE = format('duplicate key value violates unique constraint "%s"', (parse_ident(own.name))[2]),
        DETAIL = format('Key (%s)=(%s) already exists.', names, duplicate);
END $$;

-- The other transactions, begun by `since`, that write to the index's table. One that draws its ids may still be in its `statement`
-- of that time, where anything may keep a drawn value from reaching the index.
CREATE OR REPLACE FUNCTION keyway.rival_writers(own keyway.probed_index, backend integer, since timestamptz)
RETURNS TABLE (has_unclaimed boolean, is_drawing boolean, statement text) LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_stat_clear_snapshot();
    RETURN QUERY WITH writer AS (
        SELECT pid, array_agg(relation) AS locked, bool_or(relation = 'keyway.unclaimed_lock'::regclass AND mode = 'RowShareLock') AS is_bulk FROM pg_locks
        WHERE locktype = 'relation' AND database = (SELECT oid FROM pg_database WHERE datname = current_database()) AND pid IS DISTINCT FROM backend
        GROUP BY pid, virtualtransaction HAVING bool_or(mode = 'RowExclusiveLock' AND relation IN (SELECT keyway.family(own.relation))))
    SELECT draws, has_drawn AND wait_event_type IS DISTINCT FROM 'Lock',
           -- One that has been cut short could do anything.
           CASE WHEN has_drawn AND draws THEN CASE WHEN octet_length(query) + 8 < pg_size_bytes(current_setting('track_activity_query_size')) THEN query ELSE '' END END
    FROM writer LEFT JOIN pg_stat_get_activity(NULL) a USING (pid), LATERAL (
        SELECT own.source = ANY (locked) AND state = 'active' AND query_start <= since,
               is_bulk OR own.drawn <> '{}' AND ('keyway.unclaimed_lock'::regclass = ANY (locked)
                   OR coalesce(own.source = ANY (locked), true) AND 'keyway.supplied'::regclass <> ALL (locked))
    ) d (has_drawn, draws)
    WHERE coalesce(xact_start <= since, true);
END $$;

-- The open transactions that haven't written to the table.
CREATE OR REPLACE FUNCTION keyway.mere_lockers(target regclass) RETURNS xid[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(SELECT unnest(array_agg(transactionid) FILTER (WHERE locktype = 'transactionid' AND mode = 'ExclusiveLock')) FROM pg_locks
                 GROUP BY virtualtransaction
                 HAVING bool_or(mode = 'RowExclusiveLock' AND relation IN (SELECT keyway.family(target))) IS NOT TRUE);
END $$;

-- Fails on a duplicate. Gives the time, in microseconds, if there may be one that this transaction can't see.
CREATE OR REPLACE FUNCTION keyway.probe_values(sealed text) RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    batch keyway.supplied := jsonb_populate_record(NULL::keyway.supplied, keyway.open_seal('probe', sealed));
    own keyway.probed_index := (SELECT p FROM keyway.probed_index p WHERE name = batch.index_name);
    last bigint := pg_sequence_last_value(own.source);
    is_drawn boolean;
    result record;
    settled record;
BEGIN
    -- First, so that no draw can come after the search.
    PERFORM keyway.pass_supplied(own, batch);
    -- A value that has just been drawn may not have reached the index yet.
    SELECT EXISTS (SELECT FROM keyway.rival_writers(own, pg_backend_pid(), clock_timestamp())
                   WHERE is_drawing OR statement IS NOT NULL AND (last::numeric - batch.extremes[1 + (step < 0)::int]) * step >= 0) INTO is_drawn
    FROM keyway.sequence s WHERE relation = own.source AND (batch.values_given > 1 OR keyway.own_value(s, batch.extremes[1]) = batch.extremes[1]);
    result := keyway.find_values(own, batch, 'true');
    IF result.row_count > 0 THEN
        -- As in Postgres, a row that is being deleted or changed is waited for, and one that is only locked is not.
        settled := keyway.find_values(own, batch, format('new.xmax = ANY (%L::xid[])', '0'::xid || keyway.mere_lockers(own.relation)));
        IF settled.row_count = 0 THEN
            settled := keyway.find_values(own, batch, 'true', ' FOR SHARE');
        END IF;
        PERFORM keyway.reject_duplicate(own, settled.example) WHERE settled.row_count > 0;
    ELSIF (result.entries > 0 OR is_drawn) IS NOT TRUE THEN
        RETURN NULL;
    END IF;
    -- Such a lock keeps out other writers, and `probe_again` too.
    IF NOT EXISTS (SELECT FROM pg_locks WHERE pid = pg_backend_pid() AND relation = own.relation
                     AND mode IN ('ShareLock', 'ShareRowExclusiveLock', 'ExclusiveLock', 'AccessExclusiveLock')) THEN
        -- `probe_again` would wait for such a partition, and wouldn't know the index by a new name.
        IF EXISTS (SELECT FROM pg_locks WHERE pid = pg_backend_pid() AND mode = 'AccessExclusiveLock' AND relation IN (SELECT keyway.family(own.relation)))
           OR (SELECT keyway.is_own_version(xmin) FROM keyway.probed_index WHERE name = own.name) THEN
            PERFORM keyway.refuse(format('a value for constraint %s can''t be checked once its transaction has locked or changed a part of the table', own.name),
                                  'Commit first, or LOCK the whole table.');
        END IF;
        RETURN keyway.microseconds(clock_timestamp());
    ELSIF current_setting('transaction_isolation') NOT IN ('read committed', 'read uncommitted') THEN
        PERFORM keyway.refuse(format('a value for constraint %s may be in a row that is newer than the snapshot', own.name),
                              'Use READ COMMITTED for a transaction that locks the table and reuses its values.');
    END IF;
    RETURN NULL;
END $$;

-- On another connection than that of `backend`, which has probed. Gives whether a transaction that was writing at that time
-- may still turn out to have one of the values, and the `statements` that might if they can draw. A row that shows here may be one
-- that `backend` has deleted, so that must probe once more in the end. If it `keeps_snapshot` it can't, and this fails on
-- any row that may be newer than that snapshot.
CREATE OR REPLACE FUNCTION keyway.probe_again(sealed text, backend integer, microseconds bigint, keeps_snapshot boolean,
    OUT must_wait boolean, OUT statements text[])
LANGUAGE plpgsql SET jit = off SET lock_timeout = '100ms' AS $$
DECLARE
    batch keyway.supplied := jsonb_populate_record(NULL::keyway.supplied, convert_from(decode(substr(sealed, 65), 'base64'), 'UTF8')::jsonb);
    own keyway.probed_index := (SELECT p FROM keyway.probed_index p WHERE name = batch.index_name);
    since timestamptz := to_timestamp(microseconds / 1e6);
    rivals record;
    result record;
    newer text;
    untouched record;
BEGIN
    SELECT bool_or(has_unclaimed) AS have_unclaimed, bool_or(is_drawing) AS are_drawing, array_agg(statement) AS statements
    INTO rivals FROM keyway.rival_writers(own, backend, since);
    result := keyway.find_values(own, batch, 'true');
    IF keeps_snapshot AND result.row_count > 0 THEN
        SELECT format('(age(new.xmin) > age(%L::xid) OR new.xmax = %L::xid) IS NOT TRUE', backend_xmin, backend_xid) INTO newer
        FROM (SELECT) one LEFT JOIN pg_stat_get_activity(backend) ON true;
        untouched := keyway.find_values(own, batch, newer || ' AND new.xmax = ''0''');
        IF untouched.row_count > 0 THEN
            PERFORM keyway.reject_duplicate(own, untouched.example);
        ELSIF (SELECT row_count > 0 FROM keyway.find_values(own, batch, newer)) THEN
            PERFORM keyway.refuse(format('a value for constraint %s is in a row that may be newer than the snapshot', own.name),
                                  'Run the transaction again.', '40001');
        END IF;
    END IF;
    must_wait := (result.entries > result.row_count AND (rivals.have_unclaimed OR rivals.are_drawing)
                  OR rivals.are_drawing AND clock_timestamp() < since + interval '1 s') IS TRUE;
    statements := array_remove(coalesce(rivals.statements, '{}'), NULL);
EXCEPTION WHEN lock_not_available THEN
    must_wait := true;
END $$;

CREATE OR REPLACE FUNCTION keyway.forget_claims() RETURNS void LANGUAGE sql AS $$
    DELETE FROM keyway.supplied;
    DELETE FROM keyway.reference_change;
    DELETE FROM keyway.claimed_value WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM keyway.claimed_value
        WHERE age(xmin) > (SELECT max(age(backend_xmin)) FROM pg_stat_activity WHERE datname = current_database())
        LIMIT 200000 FOR UPDATE SKIP LOCKED));
$$;
