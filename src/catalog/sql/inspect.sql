-- What users can ask about placement.

CREATE OR REPLACE FUNCTION keyway.shard_on_path(written text, path name[], key text) RETURNS integer
LANGUAGE plpgsql STABLE STRICT SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    target regclass := keyway.find_table(written, path);
    bound keyway.binding := (SELECT b FROM keyway.binding b WHERE relation = target);
    parts text[];
    digits text;
BEGIN
    IF target IS NULL THEN
        RAISE undefined_table USING MESSAGE = format('relation "%s" does not exist', written);
    ELSIF bound.scheme IS NULL THEN
        RAISE wrong_object_type USING MESSAGE = format('table %s is not sharded', target),
                                      HINT = 'The view keyway.tables shows each table''s rule.';
    ELSIF bound.layout ? 'salts' THEN
        -- In the session's time zone, unlike a rule's key.
        EXECUTE 'SELECT ' || keyway.digits_sql(keyway.kinds(bound.scheme), ARRAY[quote_literal(key)]) INTO digits;
        IF bound.scheme #> '{method,salts}' ? digits THEN
            PERFORM keyway.refuse(format('key %L is salted, and has several shards', key), 'The view keyway.salts shows them.', '22023');
        END IF;
        RETURN keyway.shard_by(keyway.scheme((keyway.kinds(bound.scheme))[:1], NULL), ARRAY[key]);
    END IF;
    parts := keyway.key_parts(key, cardinality(bound.key_columns));
    IF cardinality(parts) < cardinality(bound.key_columns) THEN
        PERFORM keyway.refuse(format('%L is only a part of a key of table %s', key, target), 'Give every column.', '22023');
    END IF;
    RETURN keyway.shard_by(bound.scheme, parts);
END $$;

CREATE OR REPLACE FUNCTION keyway.shard_of(name text, key text) RETURNS integer LANGUAGE sql STABLE
RETURN keyway.shard_on_path(name, current_schemas(false), key);

CREATE OR REPLACE FUNCTION keyway.shard_of(name text, key bigint) RETURNS integer LANGUAGE sql STABLE
RETURN keyway.shard_on_path(name, current_schemas(false), key::text);

CREATE OR REPLACE FUNCTION keyway.shard_of(name text, key uuid) RETURNS integer LANGUAGE sql STABLE
RETURN keyway.shard_on_path(name, current_schemas(false), key::text);

CREATE OR REPLACE VIEW keyway.shards AS
SELECT s.number AS shard, m.name AS machine FROM keyway.shard s JOIN keyway.machine m ON m.id = s.machine_id;

CREATE OR REPLACE VIEW keyway.machines AS
SELECT m.name, m.id, m.is_home AS home, m.address,
       (SELECT count(*)::integer FROM keyway.shard WHERE machine_id = m.id) AS shards
FROM keyway.machine m;

CREATE OR REPLACE VIEW keyway.tables AS
SELECT schema_name::text AS schema, table_name::text AS name, coalesce(b.kind, r.kind, 'plain') AS kind,
       nullif(array_to_string((coalesce(b.columns, r.key_columns))[:CASE WHEN coalesce(bound_layout, layout) ? 'salts' THEN 1 ELSE 8 END], ', '), '') AS key,
       t.relation IS NOT NULL AS present,
       CASE WHEN coalesce(bound_layout, layout) ? 'ranges' THEN 'range' WHEN coalesce(b.columns, r.key_columns) <> '{}' THEN 'hash' END AS method,
       CASE WHEN coalesce(bound_layout, layout) ? 'salts' THEN (coalesce(b.columns, r.key_columns))[2]::text END AS salt,
       coalesce(id, id_column)::text AS id_column, coalesce(b.columns, r.key_columns)::text[] AS key_columns
FROM (SELECT * FROM keyway.user_relation WHERE relkind IN ('r', 'p')) t
FULL JOIN keyway.rule r USING (schema_name, table_name)
LEFT JOIN (SELECT relation, kind, key_columns, layout, id_column FROM keyway.binding) b (relation, kind, columns, bound_layout, id)
    ON b.relation::oid = t.relation;
