-- Watching what code does that Keyway can't read.

-- What this transaction has done so far to all that such code must leave alone: the rows of the tables that this
-- machine has only a part of, but for those that the statement itself uses, and the schema. Unlike locks, the
-- counters also show what a block did before it caught an exception.
CREATE OR REPLACE FUNCTION keyway.work_done(spared text[], writes boolean) RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
BEGIN
    IF NOT current_setting('track_counts')::boolean THEN
        PERFORM keyway.refuse('Keyway can''t tell what this statement''s code reads while track_counts is off', 'Turn it on.');
    END IF;
    RETURN jsonb_build_object(
        'tables', (
            WITH RECURSIVE own (relation) AS (
                SELECT keyway.family(oid)::oid FROM pg_class WHERE relname = ANY (spared::name[])
                UNION SELECT CASE relation WHEN conrelid THEN confrelid ELSE conrelid END
                      FROM own JOIN pg_constraint ON contype = 'f' AND relation IN (conrelid, confrelid) WHERE writes
            ), counted AS (
                SELECT coalesce(indrelid, c.oid) AS relation, pg_stat_get_xact_numscans(c.oid) AS scans,
                       pg_stat_get_xact_tuples_returned(c.oid) + pg_stat_get_xact_tuples_inserted(c.oid)
                       + pg_stat_get_xact_tuples_updated(c.oid) + pg_stat_get_xact_tuples_deleted(c.oid) AS rows
                FROM pg_class c LEFT JOIN pg_index ON indexrelid = c.oid WHERE c.oid >= 16384 AND relkind IN ('r', 'i')
            ), used AS MATERIALIZED (
                SELECT relation, sum(scans) AS scans, sum(rows) AS rows FROM counted WHERE scans + rows > 0 GROUP BY relation)
            SELECT coalesce(jsonb_object_agg(u.relation::regclass::text, ARRAY[scans, rows]), '{}')
            FROM used u JOIN keyway.user_relation USING (relation) LEFT JOIN keyway.binding b ON b.relation::oid = u.relation
            WHERE spared IS NOT NULL AND u.relation NOT IN (TABLE own)
              AND (b.kind = 'sharded' OR b.kind IS NULL AND NOT keyway.at_home() AND NOT keyway.is_on('keyway.repeating'))),
        'role_sum', (SELECT sum(hashtext(concat_ws(' ', rolname, rolsuper, rolinherit, rolcreaterole, rolcreatedb, rolcanlogin, rolreplication,
                                                   rolconnlimit, extract(epoch FROM rolvaliduntil), rolbypassrls))) FROM pg_roles),
        -- TRUNCATE counts no rows.
        'files', (SELECT coalesce(sum(relfilenode::bigint), 0) FROM keyway.binding JOIN pg_class ON oid = relation))
        || (SELECT jsonb_build_object('catalogs', sum(changes), 'roles', sum(changes) FILTER (WHERE relname ~ '^pg_(auth|db_role|database)'))
            FROM pg_class, LATERAL (SELECT pg_stat_get_xact_tuples_inserted(oid) + pg_stat_get_xact_tuples_updated(oid)
                                           + pg_stat_get_xact_tuples_deleted(oid)) c (changes)
            WHERE oid < 16384 AND relkind = 'r' AND relname !~ '^pg_(statistic|largeobject)');
END $$;

-- In the form of `exec::effects::observe::Footprint`. It has no settings of its own, which would hide the session's.
CREATE OR REPLACE FUNCTION keyway.footprint(names text[], is_observed boolean, spared text[], writes boolean) RETURNS text
LANGUAGE sql RETURN keyway.portable((jsonb_build_object(
    'settings', (SELECT coalesce(jsonb_object_agg(lower(name), current_setting(name, true)), '{}') FROM (
        SELECT unnest(names) UNION ALL SELECT name FROM pg_settings WHERE is_observed AND source = 'session' AND name !~ '^transaction_') own (name)))
    || CASE WHEN is_observed THEN keyway.work_done(spared, writes) ELSE '{}' END)::json);

-- Whether a row that shows here, with this `xmin`, was written by this transaction or one of its savepoints.
CREATE OR REPLACE FUNCTION keyway.is_own_version(writer xid) RETURNS boolean LANGUAGE sql STABLE
RETURN (SELECT CASE WHEN ahead < 1 << 24 AND age(writer) <= 0 THEN pg_xact_status((own + ahead)::text::xid8) = 'in progress' ELSE false END
        FROM CAST(pg_current_xact_id_if_assigned()::text AS bigint) own, int8and(writer::text::bigint - own, 4294967295) ahead);

-- What this transaction's DDL may have stored: each new column's value in a sharded table's old rows, and any reference table that it has altered.
CREATE OR REPLACE FUNCTION keyway.new_values() RETURNS TABLE (relation text, column_name name, value text)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT relation::text, attname, md5(attmissingval::text)
    FROM keyway.binding JOIN pg_class c ON c.oid = relation
    LEFT JOIN pg_attribute a ON kind = 'sharded' AND attrelid = c.oid AND atthasmissing AND keyway.is_own_version(a.xmin)
    WHERE CASE WHEN keyway.is_own_version(c.xmin) AND (kind = 'reference' OR attname IS NOT NULL) THEN pg_relation_size(c.oid) > 0 END
$$;

-- What has happened to the roles since the setting `keyway.footprint` was last given one. Servers may have other roles besides.
CREATE OR REPLACE FUNCTION keyway.role_change() RETURNS text LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT CASE WHEN now -> 'roles' <> before -> 'roles' THEN ((now ->> 'role_sum')::numeric - (before ->> 'role_sum')::numeric)::text ELSE '0' END
    FROM keyway.work_done(NULL, false) now, CAST(nullif(current_setting('keyway.footprint', true), '') AS jsonb) before
$$;

-- Equal on machines that have the same lasting objects, and have made the same changes to memberships, defaults and comments.
CREATE OR REPLACE FUNCTION keyway.schema_digest() RETURNS text
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT sum(hashtextextended(item, 0))::text FROM (
        SELECT concat_ws(' ', kind, name, facts, printed) FROM keyway.schema_items()
        UNION ALL SELECT concat_ws(' ', roleid::regrole, member::regrole, admin_option) FROM pg_auth_members
        WHERE keyway.is_own_version(xmin) AND pg_get_userbyid(member) <> current_user
        UNION ALL SELECT concat_ws(' ', type, identity, description) FROM (
            SELECT xmin, classoid, objoid, objsubid, description FROM pg_description WHERE objoid >= 16384 OR classoid = 'pg_namespace'::regclass
            UNION ALL SELECT xmin, classoid, objoid, 0, description FROM pg_shdescription) d, pg_identify_object(classoid, objoid, objsubid)
        WHERE keyway.is_own_version(d.xmin) AND identity !~ 'pg_temp' AND type NOT IN ('large object', 'database')
        UNION ALL SELECT concat_ws(' ', setrole::regrole, setconfig) FROM pg_db_role_setting WHERE keyway.is_own_version(xmin)) items (item)
$$;

-- The sequences that this transaction has used.
CREATE OR REPLACE FUNCTION keyway.used_sequences() RETURNS text[] LANGUAGE sql SET search_path = pg_catalog, pg_temp
RETURN ARRAY(SELECT seqrelid::regclass::text FROM pg_locks JOIN pg_sequence ON seqrelid = relation WHERE pid = pg_backend_pid());

-- Code that has changed the schema on home is repeated on the other machines. Its sequences count there until it ends.
CREATE OR REPLACE FUNCTION keyway.begin_repeating(sequences text[]) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    usual_role text;
BEGIN
    PERFORM keyway.require_statement('SELECT keyway.begin_repeating($1)');
    usual_role := keyway.set_replication_role('replica');
    PERFORM keyway.set_increment(relation, step, false) FROM keyway.sequence WHERE NOT interleaved AND relation::text = ANY (sequences);
    PERFORM keyway.set_replication_role(usual_role), keyway.mark('hide');
END $$;

-- What it has written to plain tables doesn't belong there.
CREATE OR REPLACE FUNCTION keyway.end_repeating() RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_keyway, pg_temp SET row_security = on AS $$
DECLARE
    target regclass;
    usual_role text;
BEGIN
    IF NOT keyway.is_superuser() THEN
        PERFORM keyway.join_owners(keyway.every_relation(), true), keyway.open_tables(keyway.every_relation());
    END IF;
    usual_role := keyway.set_replication_role('replica');
    FOR target IN
        SELECT relation FROM keyway.user_relation WHERE relkind = 'r' AND relation NOT IN (SELECT relation FROM keyway.binding)
          AND pg_stat_get_xact_tuples_inserted(relation) > 0 AND NOT keyway.at_home()
    LOOP
        EXECUTE format('DELETE FROM ONLY %s', keyway.require_every_row(target));
    END LOOP;
    PERFORM keyway.park_sequence(s) FROM keyway.sequence s JOIN pg_sequence ON seqrelid = relation
    WHERE NOT interleaved AND seqincrement <> increment AND NOT keyway.at_home();
    PERFORM keyway.set_replication_role(usual_role), set_config('keyway.repeating', 'off', true), keyway.mark('show');
END $$;

GRANT EXECUTE ON FUNCTION keyway.used_sequences, keyway.begin_repeating, keyway.end_repeating, keyway.work_done, keyway.footprint, keyway.schema_digest, keyway.role_change, keyway.new_values, keyway.portable TO PUBLIC;
