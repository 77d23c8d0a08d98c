-- Skipping a machine's share of a sequence ahead, so that it gives no value that is behind another machine's.

-- Afterwards it gives only values beyond `bound`.
CREATE OR REPLACE FUNCTION keyway.lift_sequence(state keyway.sequence, bound numeric) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    draws numeric := floor((bound - coalesce(pg_sequence_last_value(state.relation)::numeric + state.increment,
                                             (keyway.read_sequence(state.relation, state.increment)).next)) / state.increment) + 1;
BEGIN
    -- Drawing takes no lock, and can't undo someone else's draw as setval could.
    IF draws > 500000 THEN
        PERFORM keyway.align_sequence(state, bound + sign(state.step::numeric));
    ELSIF draws > 0 THEN
        PERFORM nextval(state.relation) FROM generate_series(1, draws::integer);
    END IF;
END $$;

-- `bounds` is JSON that maps names to values. Only a proxy can make its `proof`.
CREATE OR REPLACE FUNCTION keyway.lift_sequences(bounds text, proof text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM keyway.lift_sequence(s, bound.value::numeric)
    FROM json_each_text(bounds::json) bound, keyway.sequence s
    WHERE s.relation = to_regclass(bound.key) AND interleaved AND NOT current_setting('transaction_read_only')::boolean
      AND sha256(decode(proof, 'hex')) = (SELECT sha256(sha256(key || sha256(convert_to(bounds, 'UTF8')))) FROM keyway.secret);
END $$;

-- In the form of `exec::rising::positions`.
CREATE OR REPLACE FUNCTION keyway.last_draws(names text[]) RETURNS TABLE (name text, direction bigint, last bigint)
LANGUAGE sql SET lock_timeout = '100ms' AS $$
    SELECT name, coalesce(sign(step::numeric)::bigint, 0), pg_sequence_last_value(seqrelid)
    FROM unnest(names) name LEFT JOIN (
        keyway.sequence JOIN pg_sequence ON seqrelid = relation AND interleaved AND seqcache = 1 AND NOT seqcycle
    ) ON relation = to_regclass(name)
$$;
