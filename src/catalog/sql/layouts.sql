-- Splitting a range and salting a key.
--
-- Rows that are there already get other shards of the machine that they are on, so none has to move, and a proxy that
-- has yet to hear of it still finds them. A move then takes those shards elsewhere. Only home knows the map, so it
-- chooses, and the other machines follow in `reconcile`.

-- Shards of the same machine as this one, those that the fewest ranges and salts use first.
CREATE OR REPLACE FUNCTION keyway.shards_beside(own integer, wanted integer) RETURNS integer[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    result integer[] := ARRAY(
        SELECT number FROM keyway.shard LEFT JOIN (
            SELECT used::integer AS number, count(*) AS uses
            FROM keyway.rule, jsonb_path_query(layout, 'strict $.** ? (@.type() == "number")') used GROUP BY 1) u USING (number)
        WHERE machine_id = (SELECT machine_id FROM keyway.shard WHERE number = own) AND number <> own
        ORDER BY coalesce(uses, 0), pinned, (number - own) & 4095 LIMIT wanted);
BEGIN
    IF cardinality(result) < wanted THEN
        PERFORM keyway.refuse(format('the machine of shard %s has only %s other shards', own, cardinality(result)),
                              'Move some to it first.', '55000');
    END IF;
    RETURN result;
END $$;

-- Writers of the table wait from here to the commit. A short timeout keeps them from waiting behind a long transaction.
CREATE OR REPLACE FUNCTION keyway.refine(new_rule keyway.rule) RETURNS void LANGUAGE plpgsql SET lock_timeout = '400ms' AS $$
DECLARE
    wanted keyway.wanted_binding;
BEGIN
    UPDATE keyway.rule SET key_columns = new_rule.key_columns, layout = new_rule.layout
    WHERE (schema_name, table_name) = (new_rule.schema_name, new_rule.table_name);
    FOR wanted IN
        SELECT * FROM keyway.wanted_binding WHERE relation IN (
            SELECT keyway.family(relation) FROM keyway.binding
            WHERE (schema_name, table_name) = (new_rule.schema_name, new_rule.table_name))
        ORDER BY is_root DESC, schema_name, table_name
    LOOP
        PERFORM keyway.check_bindable(wanted);
        IF wanted.layout ? 'salts' AND NOT (SELECT attnotnull FROM pg_attribute
                                            WHERE (attrelid, attnum) = (wanted.relation::oid, wanted.key_numbers[2])) THEN
            PERFORM keyway.refuse(format('column "%s" of table %s may be null', wanted.key_columns[2], wanted.relation),
                                  'Salt by a column that is NOT NULL.', '42P16');
        END IF;
        DELETE FROM keyway.binding WHERE relation = wanted.relation;
        INSERT INTO keyway.binding SELECT (wanted).*;
        PERFORM keyway.create_guard(wanted.relation, tgname), keyway.switch_trigger(wanted.relation, tgname, tgenabled::text)
        FROM pg_trigger WHERE tgrelid = wanted.relation AND tgname IN ('Keyway_shard_guard', 'keyway_index_update');
    END LOOP;
EXCEPTION WHEN lock_not_available THEN
    PERFORM keyway.refuse(format('a transaction is keeping table %I.%I busy', new_rule.schema_name, new_rule.table_name),
                          'Run the statement again.', '55P03');
END $$;

-- `home_rules` are those of home's that have a layout. Any other change to them was made here too.
CREATE OR REPLACE FUNCTION keyway.follow_layouts(home_rules jsonb) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM keyway.refine(theirs) FROM jsonb_populate_recordset(NULL::keyway.rule, nullif(home_rules, 'null')) theirs
    JOIN keyway.rule own USING (schema_name, table_name) WHERE own.layout IS DISTINCT FROM theirs.layout
    ORDER BY schema_name, table_name;
END $$;

CREATE OR REPLACE FUNCTION keyway.bound_scheme(own keyway.rule) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    result jsonb := (SELECT scheme FROM keyway.binding
                     WHERE (schema_name, table_name) = (own.schema_name, own.table_name) AND layout IS NOT DISTINCT FROM own.layout);
BEGIN
    IF result IS NULL THEN
        PERFORM keyway.refuse(format('table %I.%I does not exist, or its rule has just changed', own.schema_name, own.table_name),
                              'Create the table first, and use a statement for each change.', '42P01');
    END IF;
    RETURN result;
END $$;

CREATE OR REPLACE FUNCTION keyway.split_on_path(written text, path name[], start text) RETURNS integer
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    own keyway.rule := keyway.rule_to_change(written, path);
    parts jsonb := to_jsonb(keyway.key_parts(start, cardinality(own.key_columns)));
    ranges jsonb;
    shard integer;
BEGIN
    IF (own.layout ? 'ranges') IS NOT TRUE THEN
        PERFORM keyway.refuse(format('table %s is not sharded by range', written), 'See keyway.range_table.', '42809');
    ELSIF NOT keyway.at_home() THEN
        RETURN NULL;
    END IF;
    ranges := keyway.bound_scheme(own);
    shard := (keyway.shards_beside((ranges #> '{method,ranges,shards}' -> (width_bucket(
        keyway.digits(keyway.kinds(ranges), parts) COLLATE "C",
        ARRAY(SELECT jsonb_array_elements_text(ranges #> '{method,ranges,starts}'))) - 1))::integer, 1))[1];
    -- The tables that are co-located with it stay so.
    PERFORM keyway.refine(jsonb_populate_record(r, jsonb_build_object('layout', jsonb_build_object('ranges', (
        SELECT jsonb_agg(item ORDER BY keyway.digits(keyway.kinds(ranges), item -> 'from') COLLATE "C")
        FROM jsonb_array_elements((r.layout -> 'ranges') || jsonb_build_object('from', parts, 'shard', shard)) item)))))
    FROM keyway.rule r LEFT JOIN keyway.binding b USING (schema_name, table_name)
    WHERE coalesce(b.scheme = ranges, r.layout = own.layout) ORDER BY schema_name, table_name;
    RETURN shard;
END $$;

CREATE OR REPLACE FUNCTION keyway.split_range(name text, start text) RETURNS integer LANGUAGE sql
RETURN keyway.split_on_path(name, current_schemas(false), start);

-- It must read the key as `digits` will.
CREATE OR REPLACE FUNCTION keyway.salt_on_path(written text, path name[], key text, count integer, salt text, in_place boolean)
RETURNS integer[] LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET DateStyle = ISO, YMD SET TimeZone = UTC AS $$
DECLARE
    own keyway.rule := keyway.rule_to_change(written, path);
    columns name[] := own.key_columns[:1] || keyway.column_name(salt);
    shards integer[];
    first integer;
BEGIN
    IF key IS NULL OR (count BETWEEN 2 AND 256) IS NOT TRUE THEN
        PERFORM keyway.refuse('a key is salted over 2 to 256 shards', 'Give the key, and a number in that range.', '22023');
    ELSIF columns[1] = columns[2] OR own.id_column IS NOT NULL OR NOT (
            own.layout IS NULL AND cardinality(own.key_columns) = 1
            OR own.layout IS NOT NULL AND own.layout ? 'salts' AND own.key_columns = columns) THEN
        PERFORM keyway.refuse(format('table %s cannot be salted by %s', written, salt),
            'It must be sharded by the hash of one other column, have no id column, and salt all its keys by the same.', '42809');
    END IF;
    SELECT ARRAY(SELECT jsonb_array_elements(item -> 'shards')::integer) INTO shards
    FROM keyway.rule, jsonb_array_elements(layout -> 'salts') item
    WHERE item ->> 'key' = key AND jsonb_array_length(item -> 'shards') = count
    ORDER BY (schema_name, table_name) <> (own.schema_name, own.table_name), schema_name, table_name LIMIT 1;
    IF in_place AND NOT keyway.at_home() OR own.layout -> 'salts' @> jsonb_build_array(jsonb_build_object('key', key, 'shards', shards)) THEN
        RETURN shards;
    ELSIF in_place THEN
        first := keyway.shard_by(keyway.scheme((keyway.kinds(keyway.bound_scheme(own)))[:1], NULL), ARRAY[key]);
        IF shards IS NULL OR (SELECT count(DISTINCT machine_id) FROM keyway.shard WHERE number = ANY (shards || first)) > 1 THEN
            shards := first || keyway.shards_beside(first, count - 1);
        END IF;
    END IF;
    shards := coalesce(shards, ARRAY(
        SELECT ((hashtextextended(key COLLATE "C", 4096) & 4095) + step * 4096 / count) % 4096 FROM generate_series(0, count - 1) step));
    own.key_columns := columns;
    own.layout := jsonb_build_object('salts', coalesce(own.layout -> 'salts', '[]') || jsonb_build_object('key', key, 'shards', shards));
    IF in_place THEN
        PERFORM keyway.refine(own);
    ELSE
        UPDATE keyway.rule SET key_columns = own.key_columns, layout = own.layout
        WHERE (schema_name, table_name) = (own.schema_name, own.table_name);
    END IF;
    RETURN shards;
END $$;

CREATE OR REPLACE FUNCTION keyway.salt_key(name text, key text, shards integer, salt text, in_place boolean DEFAULT false)
RETURNS integer[] LANGUAGE sql
RETURN keyway.salt_on_path(name, current_schemas(false), key, shards, salt, in_place IS TRUE);

-- A rule's keys are rows' values, so they show only to an admin, and to a role that may read all those rows.
CREATE OR REPLACE FUNCTION keyway.may_see_keys(schema_name name, table_name name) RETURNS boolean
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
RETURN keyway.is_admin() OR EXISTS (
    SELECT FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE (nspname, relname) = (schema_name, table_name) AND has_table_privilege(keyway.caller(), c.oid, 'SELECT')
      AND (NOT relrowsecurity OR pg_has_role(keyway.caller(), relowner, 'USAGE')));

CREATE OR REPLACE VIEW keyway.ranges WITH (security_barrier) AS
SELECT schema_name::text AS schema, table_name::text AS name,
       CASE WHEN cardinality(key_columns) = 1 THEN item #>> '{from,0}'
            ELSE nullif(ARRAY(SELECT jsonb_array_elements_text(item -> 'from')), '{}')::text END AS start,
       s.number AS shard, m.name AS machine
FROM keyway.rule CROSS JOIN jsonb_array_elements(layout -> 'ranges') item
JOIN keyway.shard s ON s.number = (item -> 'shard')::integer JOIN keyway.machine m ON m.id = s.machine_id
WHERE keyway.may_see_keys(schema_name, table_name);

CREATE OR REPLACE VIEW keyway.salts WITH (security_barrier) AS
SELECT schema_name::text AS schema, table_name::text AS name, item ->> 'key' AS key, s.number AS shard, m.name AS machine
FROM keyway.rule CROSS JOIN jsonb_array_elements(layout -> 'salts') item CROSS JOIN jsonb_array_elements(item -> 'shards') shard
JOIN keyway.shard s ON s.number = shard::integer JOIN keyway.machine m ON m.id = s.machine_id
WHERE keyway.may_see_keys(schema_name, table_name);
