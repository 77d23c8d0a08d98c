-- Declaring where a table's rows live. `reconcile` makes the declarations take effect.

CREATE OR REPLACE FUNCTION keyway.lock_schema() RETURNS void LANGUAGE sql
AS 'LOCK keyway.schema_lock IN ROW SHARE MODE';

CREATE OR REPLACE FUNCTION keyway.lock_rules() RETURNS void LANGUAGE sql
AS 'LOCK keyway.schema_lock IN EXCLUSIVE MODE';

-- The schema and table that a name means on a search path, whether or not the table exists.
CREATE OR REPLACE FUNCTION keyway.locate(written text, path name[], OUT schema_name name, OUT table_name name)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    parts name[] := parse_ident(written);
    wanted name := parts[cardinality(parts)];
BEGIN
    IF parts IS NULL OR cardinality(parts) > 3 OR (cardinality(parts) = 3 AND parts[1] <> current_database()) THEN
        PERFORM keyway.refuse(format('%L is not the name of a table', written),
                              'Write it as in SQL: orders, shop.orders or "Orders".', '42602');
    END IF;
    table_name := wanted;
    schema_name := coalesce(parts[cardinality(parts) - 1], (
        SELECT s.name FROM unnest(path) WITH ORDINALITY s (name, place)
        ORDER BY EXISTS (SELECT FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
                         WHERE n.nspname = s.name AND c.relname = wanted) DESC,
                 EXISTS (SELECT FROM keyway.rule r WHERE r.schema_name = s.name AND r.table_name = wanted) DESC,
                 s.place
        LIMIT 1));
END $$;

CREATE OR REPLACE FUNCTION keyway.find_table(written text, path name[]) RETURNS regclass LANGUAGE sql STABLE AS $$
    SELECT c.oid::regclass FROM keyway.locate(written, path) l
    JOIN pg_namespace n ON n.nspname = l.schema_name
    JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = l.table_name
$$;

CREATE OR REPLACE FUNCTION keyway.column_name(written text) RETURNS name LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF cardinality(parse_ident(written)) IS DISTINCT FROM 1 THEN
        PERFORM keyway.refuse(format('%L is not the name of a column', written),
                              'Write it as in SQL, without the table: user_id or "userId".', '42602');
    END IF;
    RETURN (parse_ident(written))[1];
END $$;

CREATE OR REPLACE FUNCTION keyway.key_columns(key text) RETURNS name[] LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    -- A comma inside quotes has an odd number of them after it.
    columns name[] := ARRAY(SELECT keyway.column_name(part)
                            FROM unnest(coalesce(regexp_split_to_array(key, ',(?=[^"]*(?:"[^"]*"[^"]*)*$)'), '{NULL}')) part);
BEGIN
    IF cardinality(columns) > 8 OR (SELECT count(DISTINCT name) < count(*) FROM unnest(columns) name) THEN
        PERFORM keyway.refuse(format('%L cannot be a shard key', key), 'Name up to eight columns, each once.', '42602');
    END IF;
    RETURN columns;
END $$;

-- `new_kind` is 'plain' when the rule is to be dropped. Salting a key or splitting a range leaves it the same rule.
CREATE OR REPLACE FUNCTION keyway.has_rule(written text, path name[], new_kind text, key text, new_layout jsonb DEFAULT NULL)
RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT coalesce(r.kind, 'plain') = new_kind AND (new_kind <> 'sharded' OR CASE
        WHEN r.layout ? 'salts' THEN new_layout IS NULL AND r.key_columns[:1] = keyway.key_columns(key)
        ELSE r.key_columns = keyway.key_columns(key) AND (r.layout IS NULL) = (new_layout IS NULL) AND NOT EXISTS (
            SELECT jsonb_path_query(new_layout, 'strict $.ranges[*].from')
            EXCEPT SELECT jsonb_path_query(r.layout, 'strict $.ranges[*].from')) END)
    FROM keyway.locate(written, path) LEFT JOIN keyway.rule r USING (schema_name, table_name)
$$;

CREATE OR REPLACE FUNCTION keyway.is_admin() RETURNS boolean LANGUAGE sql STABLE
RETURN EXISTS (SELECT FROM keyway.admin WHERE role_name IN (session_user, keyway.caller()))
    OR EXISTS (SELECT FROM pg_roles WHERE rolname = keyway.caller() AND rolsuper)
    OR has_schema_privilege(keyway.caller(), 'keyway', 'CREATE');

CREATE OR REPLACE FUNCTION keyway.require_rule_change(subject text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF NOT keyway.is_admin() THEN
        PERFORM keyway.refuse(format('permission denied to change a %s''s rule', subject),
                              'Connect as a user that has admin = true in Keyway''s configuration.', '42501');
    END IF;
    IF NOT keyway.is_on('keyway.everywhere') THEN
        PERFORM keyway.refuse('a rule must change on every machine at once',
                              'Call this function through Keyway, in a SELECT of its own.');
    END IF;
END $$;

CREATE OR REPLACE FUNCTION keyway.begin_rule_change(subject text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM keyway.require_rule_change(subject);
    -- The other machines lock in `reconcile`, so that all lock after home.
    IF keyway.at_home() THEN
        PERFORM keyway.lock_rules();
    END IF;
    SET LOCAL keyway.rules_changed = on;
END $$;

-- Begins a change to the rule of a sharded table.
CREATE OR REPLACE FUNCTION keyway.rule_to_change(written text, path name[]) RETURNS keyway.rule LANGUAGE plpgsql AS $$
DECLARE
    result keyway.rule;
BEGIN
    PERFORM keyway.begin_rule_change('table');
    SELECT r.* INTO result FROM keyway.locate(written, path) JOIN keyway.rule r USING (schema_name, table_name)
    WHERE kind = 'sharded';
    IF NOT FOUND THEN
        PERFORM keyway.refuse(format('table %s has no rule that shards it', written), 'Call keyway.shard_table first.', '42809');
    END IF;
    RETURN result;
END $$;

-- Ranges go to evenly spaced shards, in the order given, rounded up as a new cluster's machines are. Those that
-- another rule has already keep its shards, so that the two tables are co-located.
CREATE OR REPLACE FUNCTION keyway.range_layout(key text, starts text[]) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
DECLARE
    columns integer := cardinality(keyway.key_columns(key));
    result jsonb;
BEGIN
    IF cardinality(starts) > 4095 THEN
        PERFORM keyway.refuse('a table can have at most 4096 ranges', 'Give fewer, and split those that grow.', '54000');
    END IF;
    SELECT jsonb_build_object('ranges', jsonb_agg(jsonb_build_object(
        'from', CASE place WHEN 1 THEN '{}' ELSE keyway.key_parts(start, columns) END,
        'shard', ((place - 1) * 4096 + cardinality(starts)) / (cardinality(starts) + 1)) ORDER BY place))
    INTO result FROM unnest('{""}' || starts) WITH ORDINALITY s (start, place);
    RETURN coalesce((
        SELECT layout FROM keyway.rule
        WHERE jsonb_path_query_array(layout, '$.ranges[*].from') = jsonb_path_query_array(result, '$.ranges[*].from')
        ORDER BY schema_name, table_name LIMIT 1), result);
END $$;

CREATE OR REPLACE FUNCTION keyway.set_rule(written text, path name[], new_kind text, key text, starts text[] DEFAULT NULL)
RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    target record;
    existing regclass;
    new_layout jsonb;
BEGIN
    PERFORM keyway.require_rule_change('table');
    SELECT * INTO target FROM keyway.locate(written, path);
    IF target.schema_name IS NULL THEN
        PERFORM keyway.refuse('no schema has been selected for the rule', 'Qualify the table''s name.', '3F000');
    END IF;
    new_layout := CASE WHEN starts IS NOT NULL THEN keyway.range_layout(key, starts) END;
    IF keyway.has_rule(written, path, new_kind, key, new_layout) THEN
        RETURN;
    END IF;
    PERFORM keyway.begin_rule_change('table');
    IF new_kind <> 'sharded' THEN
        DELETE FROM keyway.index_rule WHERE schema_name = target.schema_name AND table_name = target.table_name;
    END IF;
    IF new_kind = 'plain' THEN
        DELETE FROM keyway.rule WHERE schema_name = target.schema_name AND table_name = target.table_name;
        RETURN;
    END IF;
    existing := keyway.find_table(written, path);
    IF target.schema_name IN ('keyway', 'information_schema') OR starts_with(target.schema_name, 'pg_')
       OR existing IS NOT NULL
          AND NOT EXISTS (SELECT FROM keyway.user_relation WHERE relation = existing AND relkind IN ('r', 'p')) THEN
        PERFORM keyway.refuse(format('%I.%I is not an ordinary table', target.schema_name, target.table_name),
            'Views, sequences, and foreign, temporary, system and extension tables cannot have a rule.', '42809');
    END IF;
    INSERT INTO keyway.rule VALUES (target.schema_name, target.table_name, new_kind,
                                    CASE new_kind WHEN 'sharded' THEN keyway.key_columns(key) ELSE '{}' END, false, new_layout)
    ON CONFLICT (schema_name, table_name) DO UPDATE
    SET kind = excluded.kind, key_columns = excluded.key_columns, layout = excluded.layout, id_column = NULL;
END $$;

-- These bodies are bound when created, so the caller's search path decides only what `name` means.
CREATE OR REPLACE FUNCTION keyway.shard_table(name text, key text) RETURNS void LANGUAGE sql
RETURN keyway.set_rule(name, current_schemas(false), 'sharded', key);

CREATE OR REPLACE FUNCTION keyway.range_table(name text, key text, starts text[]) RETURNS void LANGUAGE sql
RETURN keyway.set_rule(name, current_schemas(false), 'sharded', key, coalesce(starts, '{}'));

CREATE OR REPLACE FUNCTION keyway.reference_table(name text) RETURNS void LANGUAGE sql
RETURN keyway.set_rule(name, current_schemas(false), 'reference', NULL);

CREATE OR REPLACE FUNCTION keyway.plain_table(name text) RETURNS void LANGUAGE sql
RETURN keyway.set_rule(name, current_schemas(false), 'plain', NULL);

CREATE OR REPLACE FUNCTION keyway.set_reference_rule(written text, path name[], enabled boolean) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    own keyway.rule := keyway.rule_to_change(written, path);
BEGIN
    UPDATE keyway.rule SET colocates_references = enabled IS TRUE
    WHERE (schema_name, table_name) = (own.schema_name, own.table_name);
END $$;

CREATE OR REPLACE FUNCTION keyway.colocate_references(name text, enabled boolean DEFAULT true) RETURNS void LANGUAGE sql
RETURN keyway.set_reference_rule(name, current_schemas(false), enabled);
