-- What users can ask about placement.

CREATE OR REPLACE FUNCTION keyway.shard_on_path(written text, path name[], key text) RETURNS integer
LANGUAGE plpgsql STABLE STRICT SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    target regclass := keyway.find_table(written, path);
BEGIN
    IF target IS NULL THEN
        RAISE undefined_table USING MESSAGE = format('relation "%s" does not exist', written);
    END IF;
    CASE (SELECT key_kinds[1] FROM keyway.binding WHERE relation = target)
        WHEN 'integer' THEN RETURN hashint8extended(key::bigint, 4096) & 4095;
        WHEN 'text' THEN RETURN hashtextextended(key COLLATE "C", 4096) & 4095;
        WHEN 'uuid' THEN RETURN uuid_hash_extended(key::uuid, 4096) & 4095;
        ELSE RAISE wrong_object_type USING MESSAGE = format('table %s is not sharded', target),
                                           HINT = 'The view keyway.tables shows each table''s rule.';
    END CASE;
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
       nullif(array_to_string(coalesce(b.key_columns, r.key_columns), ', '), '') AS key, t.relation IS NOT NULL AS present
FROM (SELECT * FROM keyway.user_relation WHERE relkind IN ('r', 'p')) t
FULL JOIN keyway.rule r USING (schema_name, table_name)
LEFT JOIN (SELECT relation, kind, key_columns FROM keyway.binding) b ON b.relation::oid = t.relation;
