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
CREATE OR REPLACE FUNCTION keyway.entry_sql(own keyway.index_binding) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN format('ARRAY[CASE WHEN new.%2$I IS NOT NULL THEN pg_catalog.format(''%1$s:%%s'', %3$s) END, %4$s]',
                  own.id, own.column_name,
                  format(CASE k.kind WHEN 'uuid' THEN 'pg_catalog.encode(pg_catalog.uuid_send(new.%I), ''hex'')' ELSE 'new.%I' END,
                         own.column_name),
                  (SELECT string_agg(format('CASE WHEN new.%1$I IS NOT NULL THEN pg_catalog.format(''%%s'', new.%1$I) END', name), ', ') FROM unnest(b.key_columns) name))
    FROM keyway.binding b JOIN pg_attribute a ON (a.attrelid, a.attnum) = (own.relation::oid, own.column_number)
    JOIN keyway.key_type k ON k.type = a.atttypid WHERE b.relation = own.relation;
END $$;

-- The statement that notes changes in batches of 256 kB. `source` gives each one's `index_id`, `balance`, `entry` and `key`.
CREATE OR REPLACE FUNCTION keyway.noting_sql(source text, is_netted boolean) RETURNS text LANGUAGE sql STABLE
RETURN format(
    'INSERT INTO keyway.index_change (index_id, balance, is_netted, entries, keys) '
    'SELECT index_id, balance, %L, array_agg(entry), array_agg(key) FROM ('
    '    SELECT *, sum(16 + octet_length(entry) + octet_length(key)) OVER (ROWS UNBOUNDED PRECEDING) / 262144 AS batch '
    '    FROM (%s OFFSET 0) changes (index_id, balance, entry, key) WHERE entry IS NOT NULL) sized '
    'GROUP BY batch, index_id, balance', is_netted, source);

-- The lock waits for entries that are on their way in.
CREATE OR REPLACE FUNCTION keyway.clear_index(id integer) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    LOCK TABLE keyway.index_entry IN SHARE ROW EXCLUSIVE MODE;
    IF pg_relation_size('keyway.index_entry') > 0 THEN
        PERFORM keyway.require_new_snapshot('keyway.index_entry');
    END IF;
    DELETE FROM keyway.index_entry WHERE entry >= id || ':' AND entry < id || ';';
    DELETE FROM keyway.index_change WHERE transaction = pg_current_xact_id() AND index_id = id;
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
CREATE OR REPLACE FUNCTION keyway.wanted_indexes() RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT coalesce(jsonb_agg(own), '[]') FROM (
        SELECT DISTINCT ON (id) id, w.schema_name, w.table_name, w.column_name, w.constraint_name,
               (w.relation, w.column_number) IS DISTINCT FROM (b.relation, b.column_number) OR 4 > (
                   SELECT count(*) FROM pg_trigger JOIN keyway.guard ON name = tgname AND duty = 'index' AND always
                   WHERE tgrelid = w.relation AND tgenabled = 'A') AS is_stale
        FROM keyway.backed_index w LEFT JOIN keyway.index_binding b USING (id) ORDER BY id, indexrelid) own);
END $$;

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
            EXECUTE keyway.noting_sql('SELECT $1, 1, parts[1], parts[2:]::text FROM keyway.read_as_owner($2, $3, '''') parts', false)
            USING item.id, item.relation, keyway.entry_sql(item.own);
        END IF;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION keyway.note_index_change() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET DateStyle = ISO AS $$
DECLARE
    item record;
    -- Each with its balance.
    rows_sql text := CASE
        WHEN TG_LEVEL = 'STATEMENT' THEN 'SELECT $3 AS balance, %s AS parts FROM changed new'
        ELSE 'SELECT -1 AS balance, %1$s AS parts FROM (SELECT ($1).*) new WHERE $4 <> ''INSERT'' '
             'UNION ALL SELECT 1, %1$s FROM (SELECT ($2).*) new WHERE $4 <> ''DELETE''' END;
BEGIN
    IF TG_OP = 'TRUNCATE' THEN
        PERFORM keyway.clear_index(id) FROM keyway.index_binding WHERE relation = TG_RELID;
        RETURN NULL;
    ELSIF TG_LEVEL = 'STATEMENT' THEN
        IF NOT EXISTS (SELECT FROM changed) THEN
            RETURN NULL;
        END IF;
    END IF;
    IF NOT keyway.is_on('keyway.indexing') THEN
        -- A move writes as a replica, and its rows' entries stay as they are.
        IF current_setting('session_replication_role') <> 'replica' THEN
            PERFORM keyway.refuse(format('this write to table %s would not reach its global index', TG_RELID::regclass),
                                  'Write to it through Keyway, in an INSERT, UPDATE, DELETE or COPY of its own.');
        END IF;
        RETURN NULL;
    END IF;
    FOR item IN SELECT id, keyway.entry_sql(b) AS parts FROM keyway.index_binding b WHERE relation = TG_RELID LOOP
        EXECUTE keyway.noting_sql(format('SELECT %s, balance, parts[1], parts[2:]::text FROM (%s OFFSET 0) own',
                                         item.id, format(rows_sql, item.parts)), false)
        USING OLD, NEW, CASE TG_OP WHEN 'INSERT' THEN 1 ELSE -1 END, TG_OP;
    END LOOP;
    RETURN NULL;
END $$;

-- IMMUTABLE has it asked once for a statement, and not for each row. That is enough, since a move claims the machine,
-- and then waits for the statements that are under way, before it brings any row.
CREATE OR REPLACE FUNCTION keyway.began_among_foreign_rows() RETURNS boolean LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN keyway.holds_foreign_rows();
END $$;

-- A foreign row may be out of date, so it must not stand in a value's way. If it was yet to be handed over, its move
-- copies again. If it does still have the value, the global index fails the write.
CREATE OR REPLACE FUNCTION keyway.release_indexed_value() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    item record;
BEGIN
    FOR item IN SELECT column_name FROM keyway.index_binding WHERE relation = TG_RELID LOOP
        PERFORM keyway.spoil(TG_RELID, format('new.%1$I = ($1).%1$I', item.column_name), NEW);
    END LOOP;
    RETURN NEW;
END $$;

-- The next of the statement's removals, or of its additions, sealed, for each machine. All removals must come first.
-- `owners` has a byte for each shard.
CREATE OR REPLACE FUNCTION keyway.take_index_changes(adding boolean, owners bytea)
RETURNS TABLE (machine integer, has_more boolean, sealed text)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    own xid8 := pg_current_xact_id_if_assigned();
    wanted integer := CASE WHEN adding THEN 1 ELSE -1 END;
    batch record;
    places tid[];
    bytes bigint := 0;
BEGIN
    PERFORM set_config('keyway.indexing', 'off', true);
    -- An entry may have come and gone, or gone and come.
    IF EXISTS (SELECT FROM keyway.index_change WHERE transaction = own AND balance = -1 AND NOT is_netted)
       AND EXISTS (SELECT FROM keyway.index_change WHERE transaction = own AND balance = 1) THEN
        EXECUTE 'WITH taken AS (DELETE FROM keyway.index_change WHERE transaction = $1 RETURNING *) ' || keyway.noting_sql(
            'SELECT index_id, sign(sum(balance))::integer, entry, key FROM taken, unnest(entries, keys) u (entry, key) '
            'GROUP BY index_id, entry, key HAVING sum(balance) <> 0', true) USING own;
    END IF;
    FOR batch IN
        SELECT ctid, pg_column_size(entries) + pg_column_size(keys) AS size FROM keyway.index_change
        WHERE transaction = own AND balance = wanted
    LOOP
        has_more := bytes > 500000;
        EXIT WHEN has_more;
        places := places || batch.ctid;
        bytes := bytes + batch.size;
    END LOOP;
    IF places IS NULL THEN
        RETURN;
    END IF;
    RETURN QUERY
    WITH taken AS (DELETE FROM keyway.index_change WHERE ctid = ANY (places) RETURNING entries, keys)
    SELECT get_byte(owners, (hashtextextended(entry, 4096) & 4095)::integer), has_more,
           keyway.seal('entries', jsonb_build_array(adding, array_agg(entry)::text, array_agg(key)::text))
    FROM (SELECT unnest(entries) AS entry, unnest(keys) AS key FROM taken) changes GROUP BY 1;
END $$;

CREATE OR REPLACE FUNCTION keyway.apply_index_changes(sealed text[]) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    part jsonb;
    entries text[] COLLATE "C";
    keys text[];
    stored text[] COLLATE "C";
    duplicate text;
    own keyway.index_binding;
BEGIN
    FOR part IN SELECT keyway.open_seal('entries', one) FROM unnest(sealed) one LOOP
        entries := entries || (part ->> 1)::text[];
        keys := keys || (part ->> 2)::text[];
    END LOOP;
    -- ON CONFLICT searches the index twice, which for many entries costs more than a subtransaction.
    IF part -> 0 = 'true' AND cardinality(entries) > 1000 THEN
        BEGIN
            INSERT INTO keyway.index_entry
            SELECT entry, key::text[] FROM (SELECT unnest(entries) AS entry, unnest(keys) AS key) given ORDER BY entry;
            RETURN;
        EXCEPTION WHEN unique_violation THEN NULL;
        END;
    END IF;
    -- For a removal, this waits for an entry that is yet to commit, which a DELETE would pass over.
    WITH new AS (
        INSERT INTO keyway.index_entry SELECT entry, key::text[] FROM (SELECT unnest(entries) AS entry, unnest(keys) AS key) given
        ORDER BY entry ON CONFLICT DO NOTHING RETURNING entry)
    SELECT coalesce(array_agg(entry), '{}') INTO stored FROM new;
    IF part -> 0 = 'false' THEN
        DELETE FROM keyway.index_entry WHERE entry = ANY (entries);
    ELSIF cardinality(stored) < cardinality(entries) THEN
        duplicate := (SELECT unnest(entries) EXCEPT ALL SELECT unnest(stored) ORDER BY 1 LIMIT 1);
        SELECT * INTO own FROM keyway.index_binding WHERE id = split_part(duplicate, ':', 1)::integer;
        RAISE unique_violation USING SCHEMA = own.schema_name, TABLE = own.table_name, CONSTRAINT = own.constraint_name,
            MESSAGE = format('duplicate key value violates unique constraint "%s"', own.constraint_name),
            DETAIL = format('Key (%I)=(%s) already exists.', own.column_name, substr(duplicate, strpos(duplicate, ':') + 1));
    END IF;
END $$;

-- A row for each column of the key, and none if no row has the value. One null if the caller may not know.
-- A null in the key itself says no more than that.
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
