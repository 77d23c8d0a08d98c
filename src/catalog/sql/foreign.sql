-- A machine's part in a move, during which it holds foreign rows: those of shards that it doesn't own.

-- Opens each transaction in which a mover changes anything here. The row stays locked, so once a
-- later turn has claimed the move, no earlier one can write.
CREATE OR REPLACE FUNCTION keyway.claim_move(claimed bigint, own_turn integer, machine integer, stays_open boolean)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    LOCK keyway.replica_identity_lock IN ROW SHARE MODE;
    INSERT INTO keyway.move_claim AS c SELECT claimed, own_turn, stays_open FROM keyway.identity WHERE machine_id = machine
    ON CONFLICT (move_id) DO UPDATE SET turn = own_turn, is_open = stays_open WHERE c.turn <= own_turn;
    IF NOT FOUND THEN
        PERFORM keyway.refuse(format('move %s has been taken over', claimed), 'Another process carries it on.', '55006');
    END IF;
END $$;

CREATE OR REPLACE FUNCTION keyway.check_claim(claimed bigint, own_turn integer) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM keyway.move_claim WHERE move_id = claimed AND turn = own_turn FOR SHARE;
    IF NOT FOUND THEN
        PERFORM keyway.refuse(format('move %s has been taken over', claimed), 'Another process carries it on.', '55006');
    END IF;
    PERFORM keyway.mark('move');
END $$;

CREATE OR REPLACE FUNCTION keyway.change_ownership(shards integer[], owned boolean) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    before bytea;
    bitmap bytea;
    shard integer;
BEGIN
    LOCK keyway.ownership_lock IN SHARE UPDATE EXCLUSIVE MODE;
    -- Taking any table's lock shows this backend the function as the last mover left it.
    LOCK TABLE keyway.spoiled_shard IN ACCESS SHARE MODE;
    EXECUTE 'SELECT keyway.owned_shards()' INTO before;
    bitmap := before;
    FOREACH shard IN ARRAY shards LOOP
        bitmap := set_bit(bitmap, shard, owned::integer);
    END LOOP;
    IF bitmap <> before THEN
        PERFORM keyway.own_shards(bitmap);
    END IF;
END $$;

-- Signals the connections of evicted proxies, and counts those that are still there. The epoch that
-- the machine requires must have been raised, and committed, first.
CREATE OR REPLACE FUNCTION keyway.end_evicted(live text[]) RETURNS bigint LANGUAGE sql AS $$
    SELECT count(keyway.signal(b.pid, true)) FROM keyway.backend b
    JOIN pg_stat_get_activity(NULL) a ON (a.pid, a.backend_start) = (b.pid, b.started)
    WHERE b.epoch < (SELECT required FROM keyway.epoch) AND b.proxy <> ALL (live)
$$;

-- Waits for the commits across machines that have begun here; false if that takes too long.
CREATE OR REPLACE FUNCTION keyway.pass_gate() RETURNS boolean LANGUAGE plpgsql SET lock_timeout = '20ms' AS $$
BEGIN
    LOCK TABLE keyway.gate IN SHARE MODE;
    RAISE SQLSTATE 'KW000';
EXCEPTION
    WHEN SQLSTATE 'KW000' THEN RETURN true;
    WHEN lock_not_available THEN RETURN false;
END $$;

-- Puts a marker in the stream of changes, behind every commit that has begun here.
CREATE OR REPLACE FUNCTION keyway.mark_changes(marker text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF NOT keyway.pass_gate() THEN
        RETURN false;
    END IF;
    -- Only what has been flushed is decoded.
    SET LOCAL synchronous_commit = local;
    PERFORM pg_logical_emit_message(true, 'keyway', marker);
    RETURN true;
END $$;

-- Changes with the publication. From Postgres 18, a stream only warns if its publication is missing, and skips the rows.
CREATE OR REPLACE FUNCTION keyway.publication_state(publication text) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT coalesce((SELECT concat_ws(' ', p.oid, p.xmin, ARRAY(SELECT oid FROM pg_publication_rel WHERE prpubid = p.oid ORDER BY 1))
                     FROM pg_publication p WHERE pubname = publication), '')
$$;

-- The streaming replicas that lack some of the log up to this position.
CREATE OR REPLACE FUNCTION keyway.replicas_behind(wanted pg_lsn) RETURNS SETOF integer LANGUAGE sql AS $$
    SELECT pid FROM pg_stat_replication r JOIN pg_stat_activity USING (pid)
    WHERE datid IS NULL AND r.state IN ('catchup', 'streaming') AND flush_lsn < wanted
$$;

-- The open transactions that may have written sharded rows.
CREATE OR REPLACE FUNCTION keyway.writers() RETURNS SETOF text LANGUAGE sql AS $$
    SELECT DISTINCT virtualtransaction FROM pg_locks l JOIN keyway.placed b ON b.relation::oid = l.relation
    WHERE l.mode = 'RowExclusiveLock' AND l.granted
      AND l.database = (SELECT oid FROM pg_database WHERE datname = current_database())
$$;

-- The tables that hold sharded rows, or else plain ones, in the form of `moves::tables::MovedTable`.
CREATE OR REPLACE FUNCTION keyway.moved_tables(are_plain boolean) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT coalesce(json_agg(json_build_object(
        'oid', c.oid::bigint, 'name', format('%I.%I', n.nspname, c.relname), 'key', b.key_columns, 'scheme', b.scheme,
        'rows', greatest(c.reltuples, pg_stat_get_live_tuples(c.oid), 0)::bigint,
        'definitions', ARRAY(SELECT pg_get_indexdef(indexrelid) FROM pg_index WHERE indrelid = c.oid AND indisunique
                             UNION SELECT keyway.unwrap_check(pg_get_constraintdef(oid)) FROM pg_constraint
                                   WHERE conrelid = c.oid AND contype <> 'n' ORDER BY 1),
        'has_identity', c.relreplident = 'f' OR c.relreplident <> 'n' AND i.indexrelid IS NOT NULL
                                                AND i.indisreplident = (c.relreplident = 'i'),
        'has_policies', row_security_active(c.oid),
        'is_published', c.oid IN (SELECT relid FROM pg_publication, pg_get_publication_tables(pubname::text)),
        'obstacle', CASE
            WHEN NOT pg_has_role(c.relowner, 'USAGE')
                THEN ARRAY['has an owner that the control role is no member of', format('Run GRANT %s TO %I.', c.relowner::regrole, current_user)]
            WHEN keyway.hides_rows(c.oid) IS NOT NULL THEN keyway.hides_rows(c.oid)
            WHEN NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND attgenerated = '')
                THEN ARRAY['has no stored column', 'Add one, or drop the table.']
            WHEN c.relpersistence = 'u' THEN ARRAY['is unlogged, so its changes cannot be followed',
                                                   'Run ALTER TABLE ... SET LOGGED.']
            WHEN EXISTS (SELECT FROM keyway.user_trigger WHERE tgrelid = c.oid AND tgenabled IN ('A', 'R'))
              OR EXISTS (SELECT FROM pg_rewrite WHERE ev_class = c.oid AND ev_enabled IN ('A', 'R'))
                THEN ARRAY['has an ALWAYS or REPLICA trigger or rule, which would fire for the moved rows',
                           'Run ALTER TABLE ... ENABLE TRIGGER (or RULE) for it, with neither word.']
            WHEN (i.indexrelid IS NULL OR c.relreplident IN ('f', 'n'))
                 AND EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attgenerated = 'v')
                THEN ARRAY['has a virtual column and no key as its replica identity, so its changes cannot be followed',
                           'Give it a primary key, and REPLICA IDENTITY DEFAULT.'] END,
        'columns', ARRAY(
            SELECT json_build_object(
                'name', a.attname, 'type_name', format_type(a.atttypid, a.atttypmod), 'is_fixed', a.attidentity = 'a',
                'is_nullable', NOT keyway.is_never_null(a),
                'base_type', format_type(keyway.base_type(a.atttypid), -1),
                'equals', (SELECT format('OPERATOR(%s.%s)', o.oprnamespace::regnamespace, o.oprname)
                           FROM generate_series(0, i.indnkeyatts - 1) place
                           JOIN pg_opclass p ON p.oid = i.indclass[place]
                           JOIN pg_amop m ON (m.amopfamily, m.amoplefttype, m.amoprighttype, m.amopstrategy)
                                           = (p.opcfamily, p.opcintype, p.opcintype, 3)
                           JOIN pg_operator o ON o.oid = m.amopopr
                           WHERE i.indkey[place] = a.attnum LIMIT 1))
            FROM pg_attribute a WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped AND a.attgenerated = ''
            ORDER BY a.attnum)) ORDER BY n.nspname, c.relname), '[]')::text
    FROM (SELECT * FROM keyway.placed WHERE NOT are_plain
          UNION ALL SELECT relation, '{}', NULL FROM keyway.user_relation WHERE are_plain AND relation NOT IN (SELECT relation FROM keyway.binding)) b
    JOIN pg_class c ON c.oid = b.relation JOIN pg_namespace n ON n.oid = c.relnamespace
    LEFT JOIN LATERAL (
        SELECT * FROM pg_index x WHERE indrelid = c.oid AND indisvalid AND indimmediate AND NOT indisexclusion
          AND (indisreplident AND c.relreplident = 'i' OR indisprimary)
          AND NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attnum = ANY (x.indkey) AND attgenerated <> '')
        ORDER BY indisreplident DESC LIMIT 1) i ON true
    WHERE c.relkind = 'r'
$$;

-- Publishing a table that has no replica identity would make the application's updates fail.
CREATE OR REPLACE FUNCTION keyway.borrow_identity(target regclass) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM keyway.refuse(format('table %s has a virtual column, so its whole rows cannot be followed', target),
                          'Run the move again while no row of it changes its key.', '55000')
    FROM pg_attribute WHERE attrelid = target AND attgenerated = 'v';
    INSERT INTO keyway.borrowed_identity
    SELECT target, CASE relreplident WHEN 'd' THEN 'DEFAULT' ELSE coalesce((
        SELECT format('USING INDEX %I', x.relname) FROM pg_index JOIN pg_class x ON x.oid = indexrelid
        WHERE indrelid = target AND indisreplident), 'NOTHING') END
    FROM pg_class WHERE oid = target AND relreplident <> 'f' ON CONFLICT DO NOTHING;
    IF (SELECT relreplident <> 'f' FROM pg_class WHERE oid = target) THEN
        EXECUTE format('ALTER TABLE ONLY %s REPLICA IDENTITY FULL', target);
    END IF;
END $$;

-- Gives one table its own identity or one of its checks back, unless another move may need it. False when none is left.
CREATE OR REPLACE FUNCTION keyway.return_identity(ending bigint) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    item keyway.borrowed_identity;
BEGIN
    -- A move that starts meanwhile has either claimed the machine by now, or will borrow afresh.
    LOCK keyway.replica_identity_lock IN EXCLUSIVE MODE;
    IF EXISTS (SELECT FROM keyway.move_claim WHERE is_open AND move_id <> ending) THEN
        RETURN false;
    END IF;
    DELETE FROM keyway.borrowed_identity WHERE relation = (SELECT relation FROM keyway.borrowed_identity LIMIT 1)
    RETURNING * INTO item;
    IF EXISTS (SELECT FROM pg_class WHERE oid = item.relation) THEN
        EXECUTE format('ALTER TABLE ONLY %s REPLICA IDENTITY %s', item.relation, item.original);
    END IF;
    RETURN item.relation IS NOT NULL OR keyway.spare_old_rows(keyway.every_relation(), false);
END $$;

CREATE OR REPLACE FUNCTION keyway.holds_foreign_rows() RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN EXISTS (SELECT FROM keyway.move_claim WHERE is_open);
END $$;

-- Deletes the foreign rows, as `new`, that meet a condition on the row $1. No trigger fires, and their entries in global indexes stay.
CREATE OR REPLACE FUNCTION keyway.spoil(target regclass, condition text, item anyelement) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    usual_role text := keyway.set_replication_role('replica');
    indexing text := coalesce(current_setting('keyway.indexing', true), '');
    copying text := coalesce(current_setting('keyway.copying', true), '');
BEGIN
    PERFORM set_config('keyway.indexing', 'off', true), set_config('keyway.copying', 'on', true), keyway.mark('hide');
    EXECUTE (SELECT format('WITH gone AS (DELETE FROM %s AS new WHERE %s AND %s RETURNING %s AS shard) '
                           'INSERT INTO keyway.spoiled_shard SELECT DISTINCT shard FROM gone',
                           keyway.own_rows_sql(keyway.require_every_row(target)), condition, coalesce(keyway.misplaced_test(target), 'true'),
                           coalesce((SELECT keyway.shard_sql(scheme, key_columns) FROM keyway.binding WHERE relation = target), '0')))
    USING item;
    PERFORM keyway.mark('show');
    PERFORM keyway.set_replication_role(usual_role), set_config('keyway.indexing', indexing, true), set_config('keyway.copying', copying, true);
END $$;

-- Off home, a plain table's rows are all foreign. A foreign row must neither block a change to the reference row that it points at, nor take its
-- cascade, so it is deleted first. If it was yet to be handed over, its move copies again.
CREATE OR REPLACE FUNCTION keyway.release_reference_row() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    item record;
    is_kept boolean;
BEGIN
    FOR item IN
        SELECT c.conrelid::regclass AS relation,
               string_agg(format('($1).%I OPERATOR(%s.%s) new.%I', theirs.attname, o.oprnamespace::regnamespace, o.oprname,
                                 own.attname), ' AND ') AS points_at,
               string_agg(format('format(''%%s'', ($1).%1$I) = format(''%%s'', ($2).%1$I) COLLATE "C"', theirs.attname),
                          ' AND ') AS unchanged
        FROM pg_constraint c
        LEFT JOIN keyway.binding b ON b.relation::oid = c.conrelid
        CROSS JOIN unnest(c.conkey, c.confkey, c.conpfeqop) pair (own_number, their_number, equals)
        JOIN pg_attribute own ON (own.attrelid, own.attnum) = (c.conrelid, pair.own_number)
        JOIN pg_attribute theirs ON (theirs.attrelid, theirs.attnum) = (c.confrelid, pair.their_number)
        JOIN pg_operator o ON o.oid = pair.equals
        WHERE c.contype = 'f' AND c.confrelid = TG_RELID AND coalesce(b.kind = 'sharded', NOT keyway.at_home()) GROUP BY c.oid, c.conrelid
    LOOP
        IF TG_OP = 'UPDATE' THEN
            EXECUTE 'SELECT ' || item.unchanged INTO is_kept USING OLD, NEW;
            CONTINUE WHEN is_kept;
        END IF;
        PERFORM keyway.spoil(item.relation, item.points_at, OLD);
    END LOOP;
    RETURN NULL;
END $$;
