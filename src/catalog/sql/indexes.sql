-- Global indexes: unique constraints that hold across machines, and that lead from a value to its row's key.
--
-- A row's machine notes what each statement changes. The proxy then carries that to the machines of the entries, in
-- the same transaction, where a primary key finds the duplicates.

-- An id that is still bound is not free.
CREATE OR REPLACE FUNCTION keyway.last_index_id() RETURNS integer LANGUAGE sql STABLE
RETURN (SELECT coalesce(max(id), 0) FROM (SELECT id FROM keyway.index_rule UNION ALL SELECT id FROM keyway.index_binding) taken);

CREATE OR REPLACE FUNCTION keyway.set_index_rule(written text, path name[], indexed text, enabled boolean) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    own keyway.rule := keyway.rule_to_change(written, path);
BEGIN
    IF enabled THEN
        INSERT INTO keyway.index_rule
        VALUES (keyway.last_index_id() + 1, own.schema_name, own.table_name, keyway.column_name(indexed)) ON CONFLICT DO NOTHING;
    ELSE
        DELETE FROM keyway.index_rule
        WHERE (schema_name, table_name, column_name) = (own.schema_name, own.table_name, keyway.column_name(indexed));
    END IF;
END $$;

CREATE OR REPLACE FUNCTION keyway.global_index(name text, indexed text, enabled boolean DEFAULT true) RETURNS void LANGUAGE sql
RETURN keyway.set_index_rule(name, current_schemas(false), indexed, enabled);

CREATE OR REPLACE VIEW keyway.global_indexes AS
SELECT r.schema_name::text AS schema, r.table_name::text AS name, r.column_name::text AS "column",
       b.constraint_name::text AS "constraint"
FROM keyway.index_rule r LEFT JOIN keyway.index_binding b USING (id);

-- The unique indexes that a rule can stand behind.
CREATE OR REPLACE VIEW keyway.backed_index AS
SELECT r.*, x.relname AS constraint_name, b.relation, a.attnum AS column_number, i.indexrelid
FROM keyway.index_rule r
JOIN keyway.binding b USING (schema_name, table_name)
JOIN pg_attribute a ON a.attrelid = b.relation AND a.attname = r.column_name AND keyway.is_deterministic(a.attcollation)
JOIN keyway.key_type k ON k.type = a.atttypid AND k.kind IN ('integer', 'text', 'uuid')
JOIN pg_index i ON i.indrelid = b.relation AND i.indkey[0] = a.attnum AND i.indnkeyatts = 1 AND i.indpred IS NULL
    AND i.indisunique AND i.indimmediate AND i.indisvalid AND NOT i.indnullsnotdistinct
    AND keyway.is_deterministic(i.indcollation[0])
JOIN pg_opclass o ON o.oid = i.indclass[0] AND o.oid < 16384 AND o.opcname ~ '^(int[248]|uuid|(text|varchar)(_pattern)?)_ops$'
JOIN pg_class x ON x.oid = i.indexrelid AND x.relkind = 'i'
WHERE b.kind = 'sharded' AND b.key_numbers <> ARRAY[a.attnum]
  AND NOT EXISTS (SELECT FROM pg_inherits WHERE b.relation::oid IN (inhparent, inhrelid));

-- The entry of the row `new`, then its key; all as one array.
CREATE OR REPLACE FUNCTION keyway.entry_sql(own keyway.index_binding) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT format('ARRAY[CASE WHEN new.%2$I IS NOT NULL THEN pg_catalog.format(''%1$s:%%s'', %3$s) END, %4$s]',
                  own.id, own.column_name,
                  format(CASE k.kind WHEN 'uuid' THEN 'pg_catalog.encode(pg_catalog.uuid_send(new.%I), ''hex'')' ELSE 'new.%I' END,
                         own.column_name),
                  (SELECT string_agg(format('pg_catalog.format(''%%s'', new.%I)', name), ', ') FROM unnest(b.key_columns) name))
    FROM keyway.binding b JOIN pg_attribute a ON (a.attrelid, a.attnum) = (own.relation::oid, own.column_number)
    JOIN keyway.key_type k ON k.type = a.atttypid WHERE b.relation = own.relation
$$;

-- The lock waits for entries that are on their way in.
CREATE OR REPLACE FUNCTION keyway.clear_index(id integer) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    LOCK TABLE keyway.index_entry IN SHARE ROW EXCLUSIVE MODE;
    IF pg_relation_size('keyway.index_entry') > 0 THEN
        PERFORM keyway.require_new_snapshot('keyway.index_entry');
    END IF;
    DELETE FROM keyway.index_entry WHERE entry >= id || ':' AND entry < id || ';';
    DELETE FROM keyway.index_change WHERE transaction = pg_current_xact_id() AND starts_with(entry, id || ':');
END $$;

CREATE OR REPLACE FUNCTION keyway.follow_index_renames() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    item keyway.index_rule;
BEGIN
    FOR item IN
        SELECT id, t.schema_name, t.table_name, attname FROM keyway.index_binding b
        JOIN keyway.user_relation t ON t.relation = b.relation
        JOIN pg_attribute ON (attrelid, attnum) = (t.relation, column_number) AND NOT attisdropped
        WHERE (t.schema_name, t.table_name, attname) <> (b.schema_name, b.table_name, b.column_name)
    LOOP
        -- A rule that already waits at the new name wins.
        DELETE FROM keyway.index_rule WHERE id = item.id;
        IF FOUND THEN
            INSERT INTO keyway.index_rule SELECT (item).* ON CONFLICT DO NOTHING;
        END IF;
    END LOOP;
END $$;

-- On home: the indexes that are to be in force. One whose table was written unseen, or could have been, is built afresh.
CREATE OR REPLACE FUNCTION keyway.wanted_indexes() RETURNS jsonb LANGUAGE sql STABLE AS $$
    SELECT coalesce(jsonb_agg(own), '[]') FROM (
        SELECT DISTINCT ON (id) id, w.schema_name, w.table_name, w.column_name, w.constraint_name,
               (w.relation, w.column_number) IS DISTINCT FROM (b.relation, b.column_number) OR 3 > (
                   SELECT count(*) FROM pg_trigger JOIN keyway.guard ON name = tgname AND duty = 'index' AND always
                   WHERE tgrelid = w.relation AND tgenabled = 'A') AS is_stale
        FROM keyway.backed_index w LEFT JOIN keyway.index_binding b USING (id) ORDER BY id, indexrelid) own
$$;

-- Every machine goes by home's word, since an index that is built concurrently is on some before the others.
CREATE OR REPLACE FUNCTION keyway.bind_indexes(wanted jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    item record;
BEGIN
    FOR item IN
        WITH w AS (
            SELECT id, is_stale, (id, schema_name, table_name, column_name, constraint_name, relation, attnum)::keyway.index_binding AS own
            FROM jsonb_to_recordset(wanted) w (
                id integer, schema_name name, table_name name, column_name name, constraint_name name, is_stale boolean)
            JOIN keyway.binding USING (schema_name, table_name)
            JOIN pg_attribute ON attrelid = relation AND attname = column_name)
        SELECT id, own, is_stale, coalesce((own).relation, b.relation) AS relation, b.relation AS earlier
        FROM w FULL JOIN keyway.index_binding b USING (id) WHERE is_stale IS NOT FALSE OR own IS DISTINCT FROM b ORDER BY id
    LOOP
        DELETE FROM keyway.index_binding WHERE id = item.id;
        IF item.is_stale IS NOT FALSE THEN
            PERFORM keyway.drop_guards(relation, '{index}') FROM unnest(ARRAY[item.relation, item.earlier]) relation;
            PERFORM keyway.clear_index(item.id);
        END IF;
        CONTINUE WHEN item.is_stale IS NULL;
        INSERT INTO keyway.index_binding SELECT (item.own).*;
        IF item.is_stale THEN
            INSERT INTO keyway.index_change (entry, key, balance)
            SELECT parts[1], parts[2:], 1 FROM keyway.read_as_owner(item.relation, keyway.entry_sql(item.own), '') parts
            WHERE parts[1] IS NOT NULL;
        END IF;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION keyway.note_index_change() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET DateStyle = ISO AS $$
DECLARE
    entry_of text;
    before text[];
    after text[];
BEGIN
    IF TG_OP = 'TRUNCATE' THEN
        PERFORM keyway.clear_index(id) FROM keyway.index_binding WHERE relation = TG_RELID;
        RETURN NULL;
    ELSIF NOT keyway.is_on('keyway.indexing') THEN
        -- A move writes as a replica, and its rows' entries stay as they are.
        IF current_setting('session_replication_role') <> 'replica' THEN
            PERFORM keyway.refuse(format('this write to table %s would not reach its global index', TG_RELID::regclass),
                                  'Write to it through Keyway, in an INSERT, UPDATE, DELETE or COPY of its own.');
        END IF;
        RETURN NULL;
    END IF;
    FOR entry_of IN
        SELECT format('SELECT %s FROM (SELECT ($1).*) new', keyway.entry_sql(b)) FROM keyway.index_binding b WHERE relation = TG_RELID
    LOOP
        IF TG_OP <> 'INSERT' THEN
            EXECUTE entry_of INTO before USING OLD;
        END IF;
        IF TG_OP <> 'DELETE' THEN
            EXECUTE entry_of INTO after USING NEW;
        END IF;
        INSERT INTO keyway.index_change (entry, key, balance)
        SELECT parts[1], parts[2:], balance FROM (VALUES (before, -1), (after, 1)) v (parts, balance)
        WHERE parts[1] IS NOT NULL AND before IS DISTINCT FROM after;
    END LOOP;
    RETURN NULL;
END $$;

-- A foreign row may be out of date, so it must not stand in a value's way. If it was yet to be handed over, its move
-- copies again. If it does still have the value, the global index fails the write.
CREATE OR REPLACE FUNCTION keyway.release_indexed_value() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET session_replication_role = replica
SET keyway.indexing = off AS $$
DECLARE
    item record;
BEGIN
    FOR item IN SELECT column_name FROM keyway.index_binding WHERE relation = TG_RELID LOOP
        EXECUTE keyway.spoiling_sql(TG_RELID, format('new.%1$I = ($1).%1$I', item.column_name)) USING NEW;
    END LOOP;
    RETURN NEW;
END $$;

-- The next of the statement's removals, or of its additions, sealed, for each shard. All removals must come first.
CREATE OR REPLACE FUNCTION keyway.take_index_changes(adding boolean) RETURNS TABLE (shard bigint, has_more boolean, sealed text)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    own xid8 := pg_current_xact_id_if_assigned();
    -- Rows that this transaction has deleted stay in the index, and would be passed again and again.
    first text COLLATE "C" := coalesce(current_setting('keyway.index_position', true), '');
    next text COLLATE "C" := (
        SELECT entry FROM keyway.index_change WHERE transaction = own AND entry > first ORDER BY entry OFFSET 1000 LIMIT 1);
BEGIN
    PERFORM set_config('keyway.indexing', 'off', true), set_config('keyway.index_position', coalesce(next, ''), true);
    IF own IS NULL THEN
        RETURN;
    END IF;
    RETURN QUERY
    WITH netted AS (
        SELECT entry, key, sum(balance) AS balance FROM keyway.index_change
        WHERE transaction = own AND entry > first AND entry <= coalesce(next, ';') GROUP BY 1, 2
    ), taken AS (
        DELETE FROM keyway.index_change WHERE adding AND transaction = own AND entry > first AND entry <= coalesce(next, ';'))
    SELECT hashtextextended(entry, 4096) & 4095, next IS NOT NULL,
           keyway.seal('entries', jsonb_agg(jsonb_build_object('entry', entry, 'key', key, 'balance', balance)))
    FROM netted WHERE CASE WHEN adding THEN balance > 0 ELSE balance < 0 END GROUP BY 1;
    IF next IS NOT NULL AND NOT FOUND THEN
        RETURN QUERY SELECT NULL::bigint, true, NULL::text;
    END IF;
END $$;

CREATE OR REPLACE FUNCTION keyway.apply_index_changes(sealed text[]) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    item record;
    own keyway.index_binding;
BEGIN
    FOR item IN
        SELECT c.* FROM unnest(sealed) part, jsonb_to_recordset(keyway.open_seal('entries', part)) c (entry text, key text[], balance integer)
        ORDER BY entry COLLATE "C"
    LOOP
        -- This waits for an entry that is yet to commit, which a DELETE would pass over.
        INSERT INTO keyway.index_entry VALUES (item.entry, item.key) ON CONFLICT DO NOTHING;
        IF item.balance < 0 THEN
            DELETE FROM keyway.index_entry WHERE entry = item.entry;
        ELSIF NOT FOUND THEN
            SELECT * INTO own FROM keyway.index_binding WHERE id = split_part(item.entry, ':', 1)::integer;
            RAISE unique_violation USING SCHEMA = own.schema_name, TABLE = own.table_name, CONSTRAINT = own.constraint_name,
                MESSAGE = format('duplicate key value violates unique constraint "%s"', own.constraint_name),
                DETAIL = format('Key (%I)=(%s) already exists.', own.column_name, substr(item.entry, strpos(item.entry, ':') + 1));
        END IF;
    END LOOP;
END $$;

-- A row for each column of the key, and none if no row has the value. One null if the caller may not know.
CREATE OR REPLACE FUNCTION keyway.find_key(wanted text) RETURNS SETOF text
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF EXISTS (SELECT FROM keyway.index_binding JOIN pg_class c ON c.oid = relation
               WHERE id = split_part(wanted, ':', 1)::integer AND NOT relrowsecurity
                 AND has_table_privilege(keyway.caller(), relation, 'SELECT')) THEN
        RETURN QUERY SELECT unnest(key) FROM keyway.index_entry WHERE entry = wanted;
    ELSE
        RETURN NEXT NULL;
    END IF;
END $$;
