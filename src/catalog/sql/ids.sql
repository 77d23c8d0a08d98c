-- Ids that carry their shard: 51 bits of microseconds since 2025, then 12 of shard.

-- A machine takes only the ticks of its share, and each only once, whatever its clock does.
CREATE OR REPLACE FUNCTION keyway.next_id_in(shard bigint) RETURNS bigint
LANGUAGE plpgsql STRICT SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    tick bigint;
BEGIN
    LOCK keyway.id_lock IN SHARE UPDATE EXCLUSIVE MODE;
    SELECT earliest + ((sequence_slot - earliest) % sequence_slots + sequence_slots) % sequence_slots INTO tick
    FROM keyway.identity, keyway.id_clock,
         greatest(last_value + 1, (extract(epoch FROM clock_timestamp()) * 1e6)::bigint - 1735689600000000) earliest;
    -- This form leaves `lastval` alone. Rolling back frees the lock, and doesn't undo it.
    PERFORM setval('keyway.id_clock', tick, false);
    RAISE SQLSTATE 'KW000';
EXCEPTION WHEN SQLSTATE 'KW000' THEN
    RETURN tick * 4096 + (shard & 4095);
END $$;

CREATE OR REPLACE FUNCTION keyway.next_id(key bigint) RETURNS bigint LANGUAGE sql
RETURN keyway.next_id_in(hashint8extended(key, 4096));

CREATE OR REPLACE FUNCTION keyway.next_id(key text) RETURNS bigint LANGUAGE sql
RETURN keyway.next_id_in(hashtextextended(key COLLATE "C", 4096));

CREATE OR REPLACE FUNCTION keyway.next_id(key uuid) RETURNS bigint LANGUAGE sql
RETURN keyway.next_id_in(uuid_hash_extended(key, 4096));

CREATE OR REPLACE FUNCTION keyway.fill_id() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    bound keyway.binding := (SELECT b FROM keyway.binding b WHERE relation = TG_RELID);
    shard bigint;
BEGIN
    EXECUTE format('SELECT %s FROM (SELECT ($1).*) new', keyway.shard_sql(bound.scheme, bound.key_columns)) INTO shard USING NEW;
    -- Outside a subquery, the call would remember the table's columns until the transaction ends, through any ALTER.
    RETURN (SELECT jsonb_populate_record(NEW, jsonb_build_object(bound.id_column, keyway.next_id_in(shard))));
END $$;

CREATE OR REPLACE FUNCTION keyway.reject_stray_id() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    id name := (SELECT id_column FROM keyway.binding WHERE relation = TG_RELID);
BEGIN
    RAISE check_violation USING SCHEMA = TG_TABLE_SCHEMA, TABLE = TG_TABLE_NAME, COLUMN = id, CONSTRAINT = TG_NAME,
        MESSAGE = format('column "%s" of the new row for relation "%s" does not carry the shard of its key', id, TG_TABLE_NAME),
        HINT = 'Leave the column out, or set it to keyway.next_id of the row''s key.';
END $$;

CREATE OR REPLACE FUNCTION keyway.set_id_rule(written text, path name[], id text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    own keyway.rule := keyway.rule_to_change(written, path);
BEGIN
    IF id IS NOT NULL AND (own.layout IS NOT NULL OR keyway.column_name(id) = ANY (own.key_columns)) THEN
        PERFORM keyway.refuse(format('%s cannot be the id column of table %s', id, written),
            'The table must be sharded by the hash of other columns. Splitting and salting change a row''s shard.', '42809');
    END IF;
    UPDATE keyway.rule SET id_column = CASE WHEN id IS NOT NULL THEN keyway.column_name(id) END
    WHERE (schema_name, table_name) = (own.schema_name, own.table_name);
END $$;

CREATE OR REPLACE FUNCTION keyway.id_column(name text, id text) RETURNS void LANGUAGE sql
RETURN keyway.set_id_rule(name, current_schemas(false), id);
