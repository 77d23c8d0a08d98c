-- Carrying out what the guards of `references.sql` have noted. A *batch* is changes of one kind for one foreign key.

-- A batch's rows as VALUES, with the columns `number`, k1, k2 and so on. Only those with these numbers, if any are given.
CREATE OR REPLACE FUNCTION keyway.changes_sql(own keyway.remote_reference, batch jsonb, numbers integer[]) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    types text[] := ARRAY(SELECT CASE WHEN batch ->> 'kind' IN ('added', 'validated') THEN source_type ELSE target_type END FROM unnest(own.pairs));
BEGIN
    RETURN (SELECT format('(VALUES %s) change (number, %s)', string_agg(format('(%s, %s)', number, list), ', '),
                          (SELECT string_agg('k' || place, ', ') FROM generate_series(1, jsonb_array_length(batch #> '{rows,0}')) place))
            FROM jsonb_array_elements(batch -> 'rows') WITH ORDINALITY item (parts, number), LATERAL (
                SELECT string_agg(format('%L::%s', part, (types || types)[place]), ', ')
                FROM jsonb_array_elements_text(parts) WITH ORDINALITY p (part, place)) own (list)
            WHERE numbers IS NULL OR number IN (SELECT unnest(numbers)));
END $$;

-- Whether a row `new` of either table has the values of a `change`. The foreign key's operator has the target on its left.
CREATE OR REPLACE FUNCTION keyway.matching_sql(own keyway.remote_reference, is_target boolean) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT string_agg(format(CASE WHEN is_target THEN 'new.%2$I%3$s %4$s change.k%5$s' ELSE 'change.k%5$s%3$s %4$s new.%1$I' END,
                                     source, target, CASE WHEN is_target OR NOT keyway.is_deterministic(substr(collating, 10)::regcollation)
                                                          THEN collating END, equals, ordinality), ' AND ')
            FROM unnest(own.pairs) WITH ORDINALITY p (source, target, source_type, target_type, given, equals), nullif(given, '') collating);
END $$;

-- The shards that may have such rows, as a list. It is empty for a plain table, and null if the values don't give the key.
CREATE OR REPLACE FUNCTION keyway.shards_of_changes(own keyway.remote_reference, batch jsonb, is_target boolean) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    bound keyway.binding := (SELECT b FROM keyway.binding b WHERE relation = CASE WHEN is_target THEN own.target ELSE own.source END);
    key record;
    shards text;
BEGIN
    IF bound.kind IS NULL THEN
        RETURN '';
    END IF;
    SELECT array_agg(name) AS names, string_agg(format('k%s AS %I', ordinality, name), ', ') AS list INTO key
    FROM unnest(own.pairs) WITH ORDINALITY, LATERAL (SELECT CASE WHEN is_target THEN target ELSE source END) side (name)
    WHERE keyway.key_kind(source_type::regtype) = keyway.key_kind(target_type::regtype)
      AND (collating = '' OR keyway.is_deterministic(substr(nullif(collating, ''), 10)::regcollation));
    IF bound.key_columns <@ key.names THEN
        EXECUTE format('SELECT string_agg(DISTINCT (%s)::text, '' '') FROM (SELECT %s FROM %s) new',
                       keyway.shard_sql(bound.scheme, bound.key_columns), key.list, keyway.changes_sql(own, batch, NULL)) INTO shards;
    END IF;
    RETURN shards;
END $$;

-- The next batch of actions, or of checks, sealed. `modes` has the transaction's SET CONSTRAINTS in order, each a name or null,
-- whether it defers, and the schemas to search.
CREATE OR REPLACE FUNCTION keyway.take_references(wants_actions boolean, modes jsonb)
RETURNS TABLE (sealed text, kind text, size integer, target_shards text, source_shards text, has_more boolean, has_deferred boolean)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    id xid8 := pg_current_xact_id_if_assigned();
    due oid[];
    kinds text[];
    own keyway.remote_reference;
    batch jsonb;
BEGIN
    -- It skips from each group to the next, since a deferred one may be long.
    WITH RECURSIVE pending (foreign_key, kind) AS (
        SELECT 0::oid, ''::text
        UNION ALL SELECT next.* FROM pending p, LATERAL (
            SELECT c.foreign_key, c.kind FROM keyway.reference_change c
            WHERE c.transaction = id AND (c.foreign_key, c.kind) > (p.foreign_key, p.kind) ORDER BY 1, 2 LIMIT 1) next)
    SELECT array_agg(p.foreign_key) FILTER (WHERE NOT waits), array_agg(p.kind) FILTER (WHERE NOT waits), bool_or(waits) INTO due, kinds, has_deferred
    FROM pending p JOIN keyway.remote_reference r USING (foreign_key), LATERAL (
        SELECT r.is_deferrable AND p.kind IN ('added', 'removed') AND coalesce((
            SELECT mode -> 1 = 'true' FROM jsonb_array_elements(modes) WITH ORDINALITY m (mode, place)
            WHERE mode ->> 0 IS NULL OR mode ->> 0 = r.name AND (SELECT connamespace FROM pg_constraint WHERE oid = r.foreign_key) = (
                SELECT n.oid FROM jsonb_array_elements_text(mode -> 2) WITH ORDINALITY s (name, turn) JOIN pg_namespace n ON nspname = s.name
                JOIN pg_constraint ON (conname, connamespace) = (r.name, n.oid) ORDER BY turn LIMIT 1)
            ORDER BY place DESC LIMIT 1), r.is_deferred)) state (waits)
    WHERE (p.kind IN ('deleted', 'updated')) = wants_actions;
    IF due IS NOT NULL THEN
        SELECT * INTO own FROM keyway.remote_reference r WHERE r.foreign_key = due[1];
        kind := kinds[1];
        WITH taken AS (
            DELETE FROM keyway.reference_change WHERE ctid = ANY (ARRAY(
                SELECT c.ctid FROM keyway.reference_change c WHERE (c.transaction, c.foreign_key, c.kind) = (id, due[1], kind) LIMIT 2000))
            RETURNING parts)
        SELECT jsonb_build_object('source', own.source::text, 'name', own.name, 'kind', kind, 'rows', jsonb_agg(DISTINCT parts)),
               count(*) = 2000 OR cardinality(due) > 1 INTO batch, has_more FROM taken;
        SELECT keyway.seal('reference', batch), jsonb_array_length(batch -> 'rows'), keyway.shards_of_changes(own, batch, true),
               keyway.shards_of_changes(own, batch, false) INTO sealed, size, target_shards, source_shards;
        PERFORM keyway.reject_reference(own, kind, parts)
        FROM (SELECT ARRAY(SELECT jsonb_array_elements_text(item)) FROM jsonb_array_elements(batch -> 'rows') item
              WHERE own.match_type = 'f' AND kind IN ('added', 'validated') AND item @> 'null') mixed (parts);
    END IF;
    RETURN NEXT;
END $$;

CREATE OR REPLACE FUNCTION keyway.refuse_pending(tables regclass[]) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM keyway.refuse(format('cannot change table %s because it has pending trigger events', own), 'Run SET CONSTRAINTS ALL IMMEDIATE first.', '55006')
    FROM (SELECT DISTINCT foreign_key, kind FROM keyway.reference_change WHERE transaction = pg_current_xact_id_if_assigned()) c
    JOIN keyway.remote_reference USING (foreign_key), LATERAL (SELECT CASE kind WHEN 'added' THEN source ELSE target END) side (own)
    WHERE own = ANY (tables);
END $$;

CREATE OR REPLACE FUNCTION keyway.reference_of(batch jsonb) RETURNS keyway.remote_reference LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT r FROM keyway.remote_reference r WHERE source = (batch ->> 'source')::regclass AND name = batch ->> 'name');
END $$;

-- The numbers of the changes whose values a row of either table has here. That row is locked, as Postgres would lock it.
CREATE OR REPLACE FUNCTION keyway.find_references(sealed text, is_target boolean, numbers integer[]) RETURNS SETOF integer
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    batch jsonb := keyway.open_seal('reference', sealed);
    own keyway.remote_reference := keyway.reference_of(batch);
    relation regclass := CASE WHEN is_target THEN own.target ELSE own.source END;
BEGIN
    RETURN QUERY EXECUTE format('SELECT number FROM %s, LATERAL (SELECT FROM %s new WHERE %s AND NOT (%s) LIMIT 1 FOR KEY SHARE) found',
        keyway.changes_sql(own, batch, numbers), keyway.own_rows_sql(keyway.require_every_row(relation)), keyway.matching_sql(own, is_target),
        coalesce(CASE WHEN keyway.holds_foreign_rows() THEN keyway.misplaced_test(relation) END, 'false'));
END $$;

CREATE OR REPLACE FUNCTION keyway.reject_change(sealed text, number integer) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    batch jsonb := keyway.open_seal('reference', sealed);
BEGIN
    PERFORM keyway.reject_reference(keyway.reference_of(batch), batch ->> 'kind', ARRAY(SELECT jsonb_array_elements_text(batch -> 'rows' -> (number - 1))));
END $$;

-- Evaluates one of Keyway's tests on a row, whatever the search path of the query around it.
CREATE OR REPLACE FUNCTION keyway.meets_test(test text, item anyelement) RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    result boolean;
BEGIN
    EXECUTE format('SELECT %s FROM (SELECT ($1).*) new', test) INTO result USING item;
    RETURN result;
END $$;

-- As in Postgres, the action runs as its table's owner, and its triggers have the client's search `path`. So it qualifies every name.
CREATE OR REPLACE FUNCTION keyway.apply_action(sealed text, path text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    batch jsonb := keyway.open_seal('reference', sealed);
    own keyway.remote_reference := keyway.reference_of(batch);
    is_update boolean := batch ->> 'kind' = 'updated';
    action "char" := CASE WHEN is_update THEN own.on_update ELSE own.on_delete END;
    misplaced text := CASE WHEN keyway.holds_foreign_rows() THEN keyway.misplaced_test(own.source) END;
    actor text := format('SELECT keyway.%I($1)', 'actor_' || own.source::oid);
    statement text;
BEGIN
    SELECT format(CASE WHEN action = 'c' AND NOT is_update THEN 'DELETE FROM %1$s new USING %3$s' ELSE 'UPDATE %s new SET %s FROM %s' END,
                  keyway.own_rows_sql(own.source),
                  string_agg(format('%I = %s', source, CASE action WHEN 'n' THEN 'NULL' WHEN 'd' THEN 'DEFAULT'
                                                            ELSE 'change.k' || ordinality + cardinality(own.pairs) END), ', '),
                  keyway.changes_sql(own, batch, NULL))
           || ' WHERE ' || keyway.matching_sql(own, false)
           || CASE WHEN misplaced IS NULL THEN '' ELSE format(' AND NOT keyway.meets_test(%L, new.*)', misplaced) END
    INTO statement FROM unnest(own.pairs) WITH ORDINALITY WHERE is_update OR source = ANY (own.cleared);
    PERFORM set_config('search_path', path, true);
    EXECUTE actor USING statement;
    SET LOCAL search_path = pg_catalog, pg_temp;
END $$;
