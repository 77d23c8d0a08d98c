-- Skipping a machine's share of a sequence ahead, so that it gives no value that is behind another machine's.

-- Afterwards it gives only values beyond `bound`.
CREATE OR REPLACE FUNCTION keyway.lift_sequence(state keyway.sequence, bound numeric) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    coming numeric := coalesce(pg_sequence_last_value(state.relation)::numeric + state.increment,
                               (keyway.read_sequence(state.relation, state.increment)).next);
    draws numeric := floor((bound - coming) / state.increment) + 1;
    goal bigint;
BEGIN
    -- setval could undo someone else's draw, so it is used only from further behind than anyone draws meanwhile.
    -- Locking the sequence instead would hold up all inserts until the client's commit.
    IF draws > 200000 THEN
        BEGIN
            LOCK keyway.lift_lock;
            goal := coming + (draws - 1) * state.increment;
            draws := (goal - coalesce(pg_sequence_last_value(state.relation), coming - state.increment)) / state.increment;
            IF draws > 200000 THEN
                PERFORM setval(state.relation, goal);
                draws := 0;
            END IF;
            RAISE SQLSTATE 'KW000';
        EXCEPTION WHEN SQLSTATE 'KW000' THEN NULL;
        END;
    END IF;
    IF draws > 0 THEN
        IF (SELECT seqcache > 1 FROM pg_sequence WHERE seqrelid = state.relation) THEN
            DISCARD SEQUENCES;
        END IF;
        PERFORM nextval(state.relation) FROM generate_series(1, draws::integer);
    END IF;
END $$;

-- For what `backend::Own::Lift` can't do with the client's own rights and a few draws. Only a proxy can make the `proof`.
CREATE OR REPLACE FUNCTION keyway.lift_named(name text, bound bigint, proof bytea) RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM keyway.lift_sequence(s, bound) FROM keyway.sequence s
    WHERE s.relation = to_regclass(name) AND interleaved AND NOT current_setting('transaction_read_only')::boolean
      AND sha256(proof) = (SELECT sha256(sha256(key || sha256(int8send(bound) || convert_to(name, 'UTF8')))) FROM keyway.secret);
    RETURN 0;
END $$;

-- In the form of `exec::rising::shares`.
CREATE OR REPLACE FUNCTION keyway.last_draws(names text[]) RETURNS TABLE (name text, increment bigint, last bigint, id oid)
LANGUAGE sql SET lock_timeout = '100ms' AS $$
    SELECT name, coalesce(seqincrement, 0), pg_sequence_last_value(seqrelid), CASE seqcache WHEN 1 THEN seqrelid END
    FROM unnest(names) name LEFT JOIN (
        keyway.sequence JOIN pg_sequence ON seqrelid = relation AND interleaved AND NOT seqcycle
    ) ON relation = to_regclass(name)
$$;
