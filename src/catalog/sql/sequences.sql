-- Sequences. One that only home needs counts there as usual and is parked elsewhere. Any other is
-- interleaved: each machine steps over the values of all the others. Shares differ in size once a
-- machine has been added, so each machine has an increment of its own.

-- The first value from `start` on, in the sequence's direction, that is this machine's to give.
CREATE OR REPLACE FUNCTION keyway.own_value(state keyway.sequence, start numeric) RETURNS numeric
LANGUAGE sql STABLE AS $$
    SELECT start + stride * mod(mod(sequence_slot - turn, sequence_slots) + sequence_slots, sequence_slots)
    FROM keyway.identity,
         LATERAL (SELECT sign(state.step::numeric) * state.grain) s (stride),
         LATERAL (SELECT floor((start - state.origin)::numeric(60, 25) / stride)) t (turn)
$$;

-- `next` is the value that one Postgres would give next.
CREATE OR REPLACE FUNCTION keyway.read_sequence(target regclass, step bigint,
    OUT last numeric, OUT called boolean, OUT next numeric) LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format('SELECT last_value, is_called FROM %s', target) INTO last, called;
    next := last + CASE WHEN called THEN step ELSE 0 END;
END $$;

-- Where an interleaved sequence must go to give only its own values, none before `bound`. Null if
-- it is there already.
CREATE OR REPLACE FUNCTION keyway.aligned_position(state keyway.sequence, bound numeric) RETURNS numeric
LANGUAGE plpgsql AS $$
DECLARE
    direction numeric := sign(state.step::numeric);
    here record;
    coming numeric;
BEGIN
    SELECT * INTO here FROM keyway.read_sequence(state.relation, state.step);
    coming := here.last + CASE WHEN here.called THEN state.increment ELSE 0 END;
    IF keyway.own_value(state, coming) = coming AND coalesce((coming - bound) * direction >= 0, true) THEN
        RETURN NULL;
    END IF;
    RETURN keyway.own_value(state, direction * greatest(here.next * direction, bound * direction));
END $$;

-- A value beyond the sequence's range leaves it used up.
CREATE OR REPLACE FUNCTION keyway.move_sequence(target regclass, next numeric) RETURNS void LANGUAGE plpgsql STRICT AS $$
BEGIN
    PERFORM setval(target, least(greatest(next, seqmin), seqmax)::bigint, next NOT BETWEEN seqmin AND seqmax)
    FROM pg_sequence WHERE seqrelid = target;
END $$;

-- Also locks out nextval until the transaction ends, so what is read afterwards stays true.
CREATE OR REPLACE FUNCTION keyway.set_increment(target regclass, increment bigint, cycles boolean) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format('ALTER SEQUENCE %s INCREMENT BY %s %s CYCLE', target, increment, CASE WHEN NOT cycles THEN 'NO' END);
END $$;

CREATE OR REPLACE FUNCTION keyway.remember_sequence(state keyway.sequence) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    state.filenode := pg_relation_filenode(state.relation);
    DELETE FROM keyway.sequence WHERE relation = state.relation;
    INSERT INTO keyway.sequence SELECT (state).*;
END $$;

CREATE OR REPLACE FUNCTION keyway.forget_dropped_sequences(scope oid[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM keyway.sequence WHERE relation = ANY (scope) AND NOT EXISTS (SELECT FROM pg_sequence WHERE seqrelid = relation);
END $$;

CREATE OR REPLACE VIEW keyway.owned_sequence AS
SELECT objid AS sequence, (SELECT kind FROM keyway.binding WHERE relation = refobjid) IS NOT DISTINCT FROM 'sharded' AS is_sharded FROM pg_depend
WHERE classid = 'pg_class'::regclass AND refclassid = 'pg_class'::regclass AND deptype IN ('a', 'i') AND refobjsubid > 0;

-- On home: settles each sequence that is new or was altered, and returns orders for the others. One that no table owns
-- is interleaved from when the setting `keyway.interleaving` first names it.
CREATE OR REPLACE FUNCTION keyway.lead_sequences(scope oid[]) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    slots integer := (SELECT sequence_slots FROM keyway.identity);
    item record;
    state keyway.sequence;
    here record;
    regrouped boolean;
    orders jsonb[] := '{}';
BEGIN
    FOR item IN
        WITH wanted AS MATERIALIZED (
            SELECT t.relation, t.relfilenode, q.seqincrement, q.seqcycle, seqmax::numeric - seqmin AS span,
                   EXISTS (SELECT FROM pg_depend d JOIN pg_attrdef a ON (d.classid, d.objid) = ('pg_attrdef'::regclass, a.oid)
                           JOIN keyway.binding b ON b.relation = a.adrelid AND b.kind = 'sharded'
                           WHERE (d.refclassid, d.refobjid) = ('pg_class'::regclass, t.relation) OFFSET 0) OR coalesce(
                       (SELECT bool_or(is_sharded) FROM keyway.owned_sequence WHERE sequence = t.relation),
                       (SELECT interleaved FROM keyway.sequence WHERE relation = t.relation)
                       OR t.relation::regclass::text = ANY (nullif(current_setting('keyway.interleaving', true), '')::text[]),
                       false) AS interleaved
            FROM keyway.user_relation t JOIN pg_sequence q ON q.seqrelid = t.relation WHERE t.relation = ANY (scope))
        SELECT w.*, s AS known, coalesce(s.interleaved, false) AS was_interleaved,
               -- An increment that the client has just given may equal the multiplied one.
               CASE WHEN w.seqincrement = s.increment AND NOT keyway.is_on('keyway.increment_given') THEN s.step
                    ELSE w.seqincrement END AS step
        FROM wanted w LEFT JOIN keyway.sequence s ON s.relation::oid = w.relation
        WHERE (w.interleaved, w.seqincrement, w.relfilenode) IS DISTINCT FROM (s.interleaved, s.increment, s.filenode)
        ORDER BY w.relation
    LOOP
        IF item.interleaved AND item.seqcycle AND item.span < 1e9 THEN
            PERFORM keyway.refuse(format('sequence %s would repeat values early when it cycles on several machines', item.relation::regclass),
                'Draw from it in a statement of its own, or use NO CYCLE and take the remainder of its values.');
        END IF;
        state := item.known;
        state.relation := item.relation;
        state.increment := item.step * CASE WHEN item.interleaved THEN slots ELSE 1 END;
        IF item.interleaved OR item.was_interleaved THEN
            PERFORM keyway.set_increment(state.relation, state.increment, item.seqcycle);
        END IF;
        SELECT * INTO here FROM keyway.read_sequence(state.relation, item.step);
        -- Home doesn't know how far the others have counted. While a new step is a multiple of the
        -- grain, every machine can keep its share of the values, and none can repeat.
        regrouped := NOT item.was_interleaved OR item.step <> state.step
            AND (NOT here.called OR mod(item.step, state.grain) <> 0 OR (item.step > 0) <> (state.step > 0));
        IF regrouped THEN
            state.grain := abs(item.step::numeric);
        END IF;
        -- A new origin deals the shares anew, which is safe only if every machine has restarted. Home
        -- can also be uncalled after it was moved, but then it stands on a value of its own.
        IF regrouped OR NOT here.called AND keyway.own_value(state, here.next) <> here.next THEN
            state.origin := here.next;
        END IF;
        state.step := item.step;
        state.interleaved := item.interleaved;
        IF state.interleaved THEN
            PERFORM keyway.move_sequence(state.relation, keyway.aligned_position(state, NULL));
        END IF;
        PERFORM keyway.remember_sequence(state);
        PERFORM keyway.supply_furthest(state, here.next) WHERE state.interleaved AND keyway.is_probing();
        orders := orders || jsonb_build_object('name', state.relation::text, 'state', to_jsonb(state) - 'relation',
                                               'next', here.next, 'cycles', item.seqcycle, 'regrouped', regrouped);
    END LOOP;
    RETURN to_jsonb(orders);
END $$;

-- Makes the next step overflow. Moving it to its end instead would make a lower MAXVALUE fail here.
CREATE OR REPLACE FUNCTION keyway.park_sequence(state keyway.sequence) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    state.increment := CASE WHEN state.step > 0 THEN 9223372036854775807 ELSE -9223372036854775807 END;
    PERFORM keyway.set_increment(state.relation, state.increment, false);
    PERFORM setval(state.relation, CASE WHEN state.step > 0 THEN least(greatest(seqstart, 1), seqmax)
                                        ELSE greatest(least(seqstart, -2), seqmin) END)
    FROM pg_sequence WHERE seqrelid = state.relation;
    PERFORM keyway.remember_sequence(state);
END $$;

CREATE OR REPLACE FUNCTION keyway.follow_sequences(orders jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    item record;
    state keyway.sequence;
    was_interleaved boolean;
    here record;
BEGIN
    FOR item IN
        SELECT * FROM jsonb_to_recordset(orders) o (name text, state jsonb, next numeric, cycles boolean, regrouped boolean)
    LOOP
        state := jsonb_populate_record(NULL::keyway.sequence, item.state);
        state.relation := to_regclass(item.name);
        CONTINUE WHEN state.relation IS NULL;
        IF NOT state.interleaved THEN
            PERFORM keyway.park_sequence(state);
            CONTINUE;
        END IF;
        state.increment := state.step * (SELECT sequence_slots FROM keyway.identity);
        PERFORM keyway.set_increment(state.relation, state.increment, item.cycles);
        was_interleaved := (SELECT interleaved FROM keyway.sequence WHERE relation = state.relation);
        SELECT * INTO here FROM keyway.read_sequence(state.relation, state.step);
        IF was_interleaved IS NULL AND here.called THEN
            PERFORM keyway.refuse(format('new sequence %s would give the same values on several machines', item.name),
                'Add the column with no default, create the sequence, then fill the column with UPDATE.');
        ELSIF was_interleaved AND item.regrouped AND here.called
              AND (here.last - item.next) * sign(state.step::numeric) >= 0 THEN
            PERFORM keyway.refuse(format('sequence %s could repeat values with this increment', item.name),
                'Add RESTART WITH a value beyond all that are in use.');
        END IF;
        PERFORM keyway.move_sequence(state.relation, CASE WHEN was_interleaved
            THEN keyway.aligned_position(state, item.next) ELSE keyway.own_value(state, item.next) END);
        PERFORM keyway.remember_sequence(state);
        PERFORM keyway.supply_furthest(state, item.next) WHERE keyway.is_probing();
    END LOOP;
END $$;

-- This ALTER only locks. One that gave the sequence a new file would be undone by a rollback, which
-- the client's setval is not.
CREATE OR REPLACE FUNCTION keyway.lock_sequence(target regclass) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format('ALTER SEQUENCE %s OWNER TO %s', target, (SELECT relowner::regrole FROM pg_class WHERE oid = target));
END $$;

-- On home, before a client's transaction interleaves these. Each skips up to a million values in its present file, to
-- which a rollback returns, and goes on where it was in a new one. The transaction may draw only those values. One that
-- it has made or altered has a new file already, whose draws Postgres would take back too.
CREATE OR REPLACE FUNCTION keyway.reserve_values(names text[]) RETURNS TABLE (name text, least_value bigint, greatest_value bigint)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    own pg_sequence;
    here record;
    last_skipped bigint;
BEGIN
    PERFORM set_config('keyway.interleaving', names::text, true);
    FOR own IN
        SELECT q.* FROM pg_sequence q JOIN keyway.sequence s ON relation = seqrelid AND NOT interleaved
        WHERE relation::text = ANY (names) AND NOT (age(s.xmin) <= 0 AND seqrelid IN (
            SELECT relation FROM pg_locks WHERE pid = pg_backend_pid() AND locktype = 'relation' AND mode ~ '^(ShareRow|Access)Exclusive'))
        ORDER BY seqrelid
    LOOP
        PERFORM keyway.lock_sequence(own.seqrelid);
        SELECT * INTO here FROM keyway.read_sequence(own.seqrelid, own.seqincrement);
        last_skipped := here.last;
        IF has_sequence_privilege(keyway.caller(), own.seqrelid, 'USAGE, UPDATE') THEN
            last_skipped := setval(own.seqrelid, (here.last + own.seqincrement * least(1000000,
                div(CASE WHEN own.seqincrement > 0 THEN own.seqmax ELSE own.seqmin END - here.last, own.seqincrement * 2.0)))::bigint);
        END IF;
        PERFORM keyway.set_increment(own.seqrelid, own.seqincrement, own.seqcycle);
        PERFORM setval(own.seqrelid, here.last::bigint, here.called);
        RETURN QUERY SELECT own.seqrelid::regclass::text, CASE WHEN own.seqincrement > 0 THEN own.seqmin ELSE last_skipped END,
                            CASE WHEN own.seqincrement > 0 THEN last_skipped ELSE own.seqmax END;
    END LOOP;
END $$;

-- Returns where the sequence stood, which is beyond all that it gave while it was out of line.
CREATE OR REPLACE FUNCTION keyway.align_sequence(state keyway.sequence, bound numeric) RETURNS numeric
LANGUAGE plpgsql AS $$
DECLARE
    misplaced boolean := keyway.aligned_position(state, bound) IS NOT NULL;
    stood numeric;
BEGIN
    IF misplaced THEN
        PERFORM keyway.lock_sequence(state.relation);
        -- This machine's share may have been halved during the wait.
        SELECT * INTO state FROM keyway.sequence WHERE relation = state.relation;
    END IF;
    stood := (keyway.read_sequence(state.relation, state.step)).next;
    IF misplaced THEN
        PERFORM keyway.move_sequence(state.relation, keyway.aligned_position(state, bound));
    END IF;
    RETURN stood;
END $$;

-- `bounds` maps the names of sequences to the first value that each may give.
CREATE OR REPLACE FUNCTION keyway.raise_sequences(bounds jsonb) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM keyway.align_sequence(s, bound.value::numeric)
    FROM jsonb_each_text(bounds) bound JOIN keyway.sequence s ON s.relation = to_regclass(bound.key) AND s.interleaved;
END $$;

CREATE OR REPLACE FUNCTION keyway.align_sequences(from_home text) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    touched oid[];
    state keyway.sequence;
    bounds jsonb := '{}';
BEGIN
    IF from_home IS NOT NULL OR NOT keyway.at_home() THEN
        bounds := keyway.unseal('align', from_home);
        PERFORM keyway.raise_sequences(bounds);
        PERFORM keyway.supply_furthest(s, bound.value::numeric)
        FROM jsonb_each_text(bounds) bound JOIN keyway.sequence s ON s.relation = to_regclass(bound.key);
        RETURN NULL;
    END IF;
    -- setval keeps its lock, which tells which sequences to look at. With no such lock, it ran in
    -- an earlier transaction, and any may have changed.
    SELECT array_agg(relation) INTO touched FROM pg_locks JOIN pg_sequence ON seqrelid = relation
    WHERE pid = pg_backend_pid() AND mode = 'RowExclusiveLock';
    FOR state IN
        SELECT s.* FROM keyway.sequence s JOIN pg_sequence ON seqrelid = s.relation
        WHERE s.interleaved AND (touched IS NULL OR s.relation::oid = ANY (touched)) ORDER BY s.relation
    LOOP
        bounds := bounds || jsonb_build_object(state.relation::text, keyway.align_sequence(state, NULL));
        PERFORM keyway.supply_furthest(state, (bounds -> state.relation::text)::numeric);
    END LOOP;
    RETURN keyway.seal('align', bounds);
END $$;

-- An INSERT needs no privilege on an identity column's sequence, so neither does this.
CREATE OR REPLACE FUNCTION keyway.next_identity(relation regclass, column_name name) RETURNS bigint
LANGUAGE plpgsql STRICT SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    source regclass;
BEGIN
    IF NOT has_any_column_privilege(keyway.caller(), relation, 'INSERT') THEN
        RAISE insufficient_privilege USING MESSAGE = format('permission denied for table %s',
                                                            (SELECT relname FROM pg_class WHERE oid = relation));
    END IF;
    SELECT d.objid INTO source FROM pg_attribute a
    JOIN pg_depend d ON (d.refclassid, d.refobjid, d.refobjsubid) = ('pg_class'::regclass, a.attrelid, a.attnum)
    JOIN pg_sequence ON seqrelid = d.objid AND d.classid = 'pg_class'::regclass AND d.deptype = 'i'
    WHERE a.attrelid = coalesce(pg_partition_root(relation), relation) AND a.attname = column_name;
    IF source IS NULL THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('column "%s" of table %s is not an identity column', column_name, relation);
    END IF;
    RETURN nextval(source);
END $$;

-- The rest lets clients see a sequence as one Postgres would show it.

CREATE OR REPLACE FUNCTION keyway.own_step(target oid) RETURNS bigint
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT step FROM keyway.sequence WHERE relation = target::regclass
$$;

CREATE OR REPLACE FUNCTION keyway.identity_step(schema_name name, table_name name, column_name name) RETURNS bigint
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
RETURN keyway.own_step(pg_get_serial_sequence(format('%I.%I', schema_name, table_name), column_name)::regclass);

-- A name for it that is the same on every machine, and in every encoding.
CREATE OR REPLACE FUNCTION keyway.position_key(target regclass) RETURNS text LANGUAGE sql STABLE
RETURN encode(convert_to(target::text, 'UTF8'), 'hex');

-- Where the named interleaved sequences stand here, or with null all that the role may read.
CREATE OR REPLACE FUNCTION keyway.read_positions(names text[]) RETURNS jsonb
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT coalesce(jsonb_object_agg(keyway.position_key(relation), to_jsonb(keyway.read_sequence(relation, step))), '{}')
    FROM keyway.sequence JOIN pg_sequence ON seqrelid = relation
    WHERE interleaved AND (names IS NULL OR relation = ANY (ARRAY(SELECT to_regclass(name) FROM unnest(names) name)))
      AND has_sequence_privilege(keyway.caller(), relation, 'SELECT, USAGE')
$$;

-- On home, given the others' `read_positions`: a position from which one Postgres would repeat no
-- machine's values. Null for a role that may not read it.
CREATE OR REPLACE FUNCTION keyway.pg_get_sequence_data(others jsonb, target regclass, OUT last_value bigint, OUT is_called boolean)
LANGUAGE plpgsql STRICT SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    state keyway.sequence := (SELECT s FROM keyway.sequence s WHERE relation = target AND interleaved);
    options pg_sequence := (SELECT q FROM pg_sequence q WHERE seqrelid = target);
    direction integer := sign(state.step);
    coming numeric;
BEGIN
    IF options.seqrelid IS NULL OR NOT has_sequence_privilege(keyway.caller(), target, 'SELECT, USAGE')
       OR pg_is_other_temp_schema((SELECT relnamespace FROM pg_class WHERE oid = target)) THEN
        RETURN;
    END IF;
    SELECT last, called INTO last_value, is_called FROM keyway.read_sequence(target, 0);
    IF state.relation IS NULL THEN
        RETURN;
    END IF;
    -- Machines that all still stand in the round where they were put have given nothing of it.
    SELECT direction * CASE WHEN NOT bool_or(called) AND max(next) - min(next) < abs(state.step::numeric) * count(*)
                            THEN min(next * direction) ELSE max(next * direction) END
    INTO coming
    FROM (SELECT called, next FROM keyway.read_sequence(target, state.step)
          UNION ALL
          SELECT (own ->> 'called')::boolean, (own ->> 'next')::numeric
          FROM jsonb_array_elements(others) machine, jsonb_extract_path(machine, keyway.position_key(target)) own
          WHERE own IS NOT NULL) positions;
    is_called := coming <> options.seqstart AND coming - state.step BETWEEN options.seqmin AND options.seqmax
                 OR coming NOT BETWEEN options.seqmin AND options.seqmax;
    last_value := least(greatest(coming - CASE WHEN is_called THEN state.step ELSE 0 END, options.seqmin), options.seqmax);
END $$;

CREATE OR REPLACE FUNCTION keyway.pg_sequence_last_value(others jsonb, target regclass) RETURNS bigint LANGUAGE sql
RETURN (SELECT last_value FROM keyway.pg_get_sequence_data(others, target) WHERE is_called);
