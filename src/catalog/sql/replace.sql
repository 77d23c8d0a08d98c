-- Giving a table its shadow's rows. The shadow takes the table's name, and all else that the table has or that depends on it. Where
-- that can't be done with DDL, the rows are copied instead.

-- What must follow once another table with the same columns, indexes and valid checks has this one's name, in order.
-- The `author` owns the object that a statement is about. A statement is null if there is no way to write it.
CREATE OR REPLACE FUNCTION keyway.furnishings(own regclass) RETURNS TABLE (statement text, author oid) LANGUAGE sql STABLE AS $$
    WITH class AS (SELECT * FROM pg_class WHERE oid = own
    ), attribute AS (SELECT * FROM pg_attribute WHERE attrelid = own AND attnum > 0 AND NOT attisdropped
    ), dependent AS (SELECT DISTINCT classid, objid FROM pg_depend WHERE (refclassid, refobjid) = ('pg_class'::regclass, own)
    ), owned AS (
        SELECT q.*, attname, attidentity, deptype FROM pg_depend JOIN pg_sequence q ON (classid, objid) = ('pg_class'::regclass, seqrelid)
        JOIN attribute ON (refclassid, refobjid, refobjsubid) = ('pg_class'::regclass, attrelid, attnum)
    ), granted (relation, columns, acl) AS (
        SELECT oid::regclass, NULL, relacl FROM pg_class WHERE oid = own OR oid IN (SELECT seqrelid FROM owned WHERE deptype = 'i')
        UNION ALL SELECT own, format('(%I)', attname), attacl FROM attribute)
    SELECT statement, CASE WHEN statement !~ '^SELECT' THEN coalesce(CASE stage WHEN 5 THEN (
        SELECT relowner FROM pg_class WHERE oid IN (SELECT ev_class FROM pg_rewrite WHERE oid = place UNION SELECT polrelid FROM pg_policy WHERE oid = place)
        UNION ALL SELECT proowner FROM pg_proc WHERE oid = place LIMIT 1) END, (SELECT relowner FROM class)) END
    FROM (
        SELECT 1, 0::oid, format('ALTER TABLE %s RESET (autovacuum_enabled), %s ROW LEVEL SECURITY, %s ROW LEVEL SECURITY, REPLICA IDENTITY DEFAULT', own,
                                 CASE WHEN relrowsecurity THEN 'ENABLE' ELSE 'DISABLE' END, CASE WHEN relforcerowsecurity THEN 'FORCE' ELSE 'NO FORCE' END)
        FROM class WHERE relkind = 'r'
        UNION ALL SELECT 1, indexrelid, format('SET LOCAL default_tablespace = %L; %s', coalesce(spcname, ''), pg_get_indexdef(indexrelid))
        FROM class JOIN pg_index ON indrelid = own JOIN pg_class x ON x.oid = indexrelid LEFT JOIN pg_tablespace t ON t.oid = x.reltablespace WHERE class.relkind = 'm'
        UNION ALL SELECT 2, 0, format('ALTER TABLE %s SET (%s%I = %L)', own, CASE c.relkind WHEN 't' THEN 'toast.' END, option_name, option_value)
        FROM class JOIN pg_class c ON c.oid IN (own, class.reltoastrelid), pg_options_to_table(c.reloptions)
        UNION ALL SELECT 2, 0, format('ALTER TABLE %s ALTER %I SET (%I = %L)', own, attname, option_name, option_value) FROM attribute, pg_options_to_table(attoptions)
        UNION ALL SELECT 2, 0, format('ALTER %s %s ALTER %s SET STATISTICS %s', CASE attrelid WHEN own THEN 'TABLE' ELSE 'INDEX' END, attrelid::regclass,
                                      CASE attrelid WHEN own THEN quote_ident(attname) ELSE attnum::text END, attstattarget)
        FROM pg_attribute WHERE attrelid IN (SELECT own UNION SELECT indexrelid FROM pg_index WHERE indrelid = own) AND attnum > 0 AND NOT attisdropped
          AND attstattarget >= 0 AND (attrelid = own OR (SELECT indkey[attnum - 1] = 0 FROM pg_index WHERE indexrelid = attrelid))
        UNION ALL SELECT 2, 0, CASE deptype WHEN 'a' THEN format('ALTER SEQUENCE %s OWNED BY %s.%I', seqrelid::regclass, own, attname) ELSE format(
            'ALTER TABLE %s ALTER %I ADD GENERATED %s AS IDENTITY (SEQUENCE NAME %s START %s INCREMENT %s MINVALUE %s MAXVALUE %s CACHE %s %s CYCLE)',
            own, attname, CASE attidentity WHEN 'a' THEN 'ALWAYS' ELSE 'BY DEFAULT' END, seqrelid::regclass, seqstart, seqincrement, seqmin, seqmax, seqcache,
            CASE WHEN NOT seqcycle THEN 'NO' END) END FROM owned
        UNION ALL SELECT 3, 0, format('ALTER TABLE %s ALTER %I SET DEFAULT %s', own, attname, pg_catalog.pg_get_expr(adbin, adrelid))
        FROM attribute JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum) WHERE attgenerated = ''
        UNION ALL SELECT 3, oid, format('ALTER TABLE %s ADD CONSTRAINT %I %s', own, conname, CASE contype WHEN 'c' THEN pg_catalog.pg_get_constraintdef(oid) ELSE format(
            '%s USING INDEX %I %s %s', CASE contype WHEN 'p' THEN 'PRIMARY KEY' ELSE 'UNIQUE' END, conname,
            CASE WHEN condeferrable THEN 'DEFERRABLE' END, CASE WHEN condeferred THEN 'INITIALLY DEFERRED' END) END)
        FROM pg_constraint WHERE conrelid = own AND (contype = 'c' AND NOT convalidated OR contype IN ('p', 'u') AND conexclop IS NULL)
        UNION ALL SELECT 4, 0, format('ALTER TABLE %s CLUSTER ON %I', own, relname) FROM pg_index JOIN pg_class c ON c.oid = indexrelid WHERE indrelid = own AND indisclustered
        UNION ALL SELECT 4, 0, format('ALTER TABLE %s REPLICA IDENTITY %s', own, CASE relreplident WHEN 'f' THEN 'FULL' ELSE coalesce((
            SELECT format('USING INDEX %I', x.relname) FROM pg_index JOIN pg_class x ON x.oid = indexrelid WHERE indrelid = own AND indisreplident), 'NOTHING') END)
        FROM class WHERE relreplident <> 'd'
        UNION ALL SELECT 4, oid, format('ALTER TABLE %s ADD CONSTRAINT %I %s NOT VALID; ', conrelid::regclass, conname,
                                        regexp_replace(pg_catalog.pg_get_constraintdef(oid), ' NOT VALID$', ''))
                                 || format('SELECT keyway.follow_foreign_key(%s, %L, %L, %L)', oid, conrelid::regclass, conname, convalidated)
        FROM pg_constraint WHERE contype = 'f' AND own IN (conrelid, confrelid)
        UNION ALL SELECT 5, oid, pg_catalog.pg_get_triggerdef(oid) || format('; SELECT keyway.switch_trigger(%L, %L, %L)', own, tgname, tgenabled)
        FROM pg_trigger WHERE tgrelid = own AND NOT tgisinternal AND tgfoid <> 'keyway.never_fire'::regproc
        UNION ALL SELECT 5, r.oid, CASE
            WHEN relkind = 'm' THEN (SELECT format('SELECT keyway.replace_view(%s, %L)', ev_class, keyway.staging_query(ev_class)) FROM class WHERE relkind = 'm')
            WHEN rulename = '_RETURN' THEN format('CREATE OR REPLACE VIEW %s %s AS %s', ev_class::regclass, (
                SELECT 'WITH (' || string_agg(format('%I = %L', option_name, option_value), ', ') || ')' FROM pg_options_to_table(reloptions)),
                pg_catalog.pg_get_viewdef(ev_class))
            ELSE 'CREATE OR REPLACE' || substr(pg_catalog.pg_get_ruledef(r.oid), 7) || CASE ev_enabled WHEN 'O' THEN '' ELSE format('ALTER TABLE %s %s RULE %I',
                ev_class::regclass, CASE ev_enabled WHEN 'D' THEN 'DISABLE' WHEN 'A' THEN 'ENABLE ALWAYS' ELSE 'ENABLE REPLICA' END, rulename) END END
        FROM dependent JOIN pg_rewrite r ON (r.tableoid, r.oid) = (classid, objid) JOIN pg_class c ON c.oid = ev_class WHERE (ev_class, rulename) <> (own, '_RETURN')
        UNION ALL SELECT 5, p.oid, concat(CASE polrelid WHEN own THEN format('CREATE POLICY %I ON %s AS %s FOR %s TO %s', polname, own,
            CASE WHEN polpermissive THEN 'PERMISSIVE' ELSE 'RESTRICTIVE' END,
            CASE polcmd WHEN 'r' THEN 'SELECT' WHEN 'a' THEN 'INSERT' WHEN 'w' THEN 'UPDATE' WHEN 'd' THEN 'DELETE' ELSE 'ALL' END,
            (SELECT string_agg(CASE role WHEN 0 THEN 'PUBLIC' ELSE role::regrole::text END, ', ') FROM unnest(polroles) role))
            ELSE format('ALTER POLICY %I ON %s', polname, polrelid::regclass) END,
            ' USING (' || pg_catalog.pg_get_expr(polqual, polrelid) || ')', ' WITH CHECK (' || pg_catalog.pg_get_expr(polwithcheck, polrelid) || ')')
        FROM dependent JOIN pg_policy p ON (p.tableoid, p.oid) = (classid, objid)
        UNION ALL SELECT 5, objid, pg_get_functiondef(objid) FROM dependent WHERE classid = 'pg_proc'::regclass
        UNION ALL SELECT 5, oid, format('DROP STATISTICS %1$s; %2$s; ALTER STATISTICS %1$s SET STATISTICS %3$s; ALTER STATISTICS %1$s OWNER TO %4$s',
                                        format('%s.%I', stxnamespace::regnamespace, stxname), pg_get_statisticsobjdef(oid), coalesce(stxstattarget, -1), stxowner::regrole)
        FROM pg_statistic_ext WHERE stxrelid = own
        -- A new sequence has its owner's default privileges.
        UNION ALL SELECT 6, 0, format('SELECT keyway.revoke_grants(%L)', seqrelid::regclass) FROM owned WHERE deptype = 'i'
        UNION ALL SELECT 2, 0, format('ALTER MATERIALIZED VIEW %1$s ALTER %2$I SET STORAGE %3$s', own, attname, keyway.storage_name(attstorage))
            || coalesce(format(', ALTER %I SET COMPRESSION ', attname) || CASE attcompression WHEN 'l' THEN 'lz4' WHEN 'p' THEN 'pglz' END, '')
        FROM class, attribute WHERE relkind = 'm'
        UNION ALL SELECT 6, 0, format('REVOKE ALL ON %s FROM %s', relation, (SELECT relowner::regrole FROM class)) FROM granted WHERE columns IS NULL AND acl IS NOT NULL
        UNION ALL SELECT 7, place::oid, CASE grantor WHEN (SELECT relowner FROM class) THEN format('GRANT %s %s ON %s TO %s %s', privilege_type, columns, relation,
            CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END, CASE WHEN is_grantable THEN 'WITH GRANT OPTION' END) END
        FROM granted, aclexplode(CASE WHEN cardinality(acl) > 0 THEN acl END) WITH ORDINALITY a (grantor, grantee, privilege_type, is_grantable, place)
        UNION ALL SELECT 8, 0, format('COMMENT ON %s %s IS %L', regexp_replace(type, '^table | object$|^materialized view (?=column)', ''), identity, description)
        FROM pg_description, pg_identify_object(classoid, objoid, objsubid) WHERE (classoid, objoid) IN (
            TABLE dependent UNION SELECT tableoid, oid FROM pg_class WHERE oid = own OR oid IN (SELECT indexrelid FROM pg_index WHERE indrelid = own))
    ) s (stage, place, statement) ORDER BY stage, place
$$;

CREATE OR REPLACE FUNCTION keyway.revoke_grants(own regclass) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE coalesce((SELECT string_agg(DISTINCT format('REVOKE ALL ON %s FROM %s', own, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END), '; ')
                      FROM pg_class, aclexplode(relacl) WHERE oid = own AND grantee <> relowner), '');
END $$;

CREATE OR REPLACE FUNCTION keyway.follow_foreign_key(former oid, source regclass, name name, was_valid boolean) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    own oid := (SELECT oid FROM pg_constraint WHERE (conrelid, conname) = (source, name));
BEGIN
    UPDATE keyway.remote_reference SET foreign_key = own WHERE foreign_key = former;
    UPDATE keyway.local_reference SET foreign_key = own WHERE foreign_key = former;
    PERFORM keyway.mark_valid(own) WHERE was_valid;
END $$;

-- Has Keyway's own tables name another relation.
CREATE OR REPLACE FUNCTION keyway.follow_relation(former regclass, heir regclass) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    item record;
BEGIN
    FOR item IN SELECT attrelid::regclass AS own, attname FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
                WHERE relnamespace = 'keyway'::regnamespace AND relkind = 'r' AND atttypid = 'regclass'::regtype AND attname <> 'shadow' LOOP
        EXECUTE format('DELETE FROM %1$s WHERE %2$I = $2; UPDATE %1$s SET %2$I = $2 WHERE %2$I = $1', item.own, item.attname) USING former, heir;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION keyway.swap_table(own regclass, shadow regclass) RETURNS void LANGUAGE plpgsql SET check_function_bodies = off AS $$
DECLARE
    class pg_class := (SELECT c FROM pg_class c WHERE oid = own);
    statements text[] := ARRAY(SELECT f.statement FROM keyway.furnishings(own) f);
    aside text := 'keyway_former_' || own::oid;
    statement text;
    item record;
BEGIN
    IF array_position(statements, NULL) > 0 OR class.reloftype <> 0 OR EXISTS (
        SELECT FROM pg_inherits WHERE own IN (inhrelid, inhparent)
        UNION ALL SELECT FROM pg_seclabel WHERE (classoid, objoid) = ('pg_class'::regclass, own)
        UNION ALL SELECT FROM pg_trigger WHERE tgconstrrelid = own AND NOT tgisinternal
        UNION ALL SELECT FROM pg_constraint WHERE own IN (conrelid, confrelid) AND (conparentid <> 0 OR contype = 'n' AND NOT convalidated)
        -- The user's rows may name the table by its OID.
        UNION ALL SELECT FROM keyway.user_relation JOIN pg_attribute ON attrelid = relation WHERE atttypid IN ('regclass'::regtype, 'regclass[]'::regtype))
    THEN
        RAISE feature_not_supported;
    END IF;
    EXECUTE format('CREATE SCHEMA %I; GRANT CREATE ON SCHEMA keyway_reshard TO %s', aside, class.relowner::regrole);
    FOR statement IN
        SELECT format('ALTER TABLE %s DROP CONSTRAINT %I', conrelid::regclass, conname) FROM pg_constraint WHERE contype = 'f' AND own IN (conrelid, confrelid)
        UNION ALL SELECT format('ALTER SEQUENCE %s OWNED BY NONE', seqrelid::regclass) FROM pg_depend JOIN pg_sequence ON seqrelid = objid
                  WHERE (classid, refclassid, refobjid, deptype) = ('pg_class'::regclass, 'pg_class'::regclass, own, 'a')
        UNION ALL SELECT format('DROP TRIGGER %I ON %s', tgname, shadow) FROM pg_trigger WHERE tgrelid = shadow AND NOT tgisinternal
        UNION ALL SELECT format('ALTER TABLE %s RENAME CONSTRAINT %I TO %I', shadow, b.conname, a.conname)
                  FROM pg_constraint a JOIN pg_constraint b USING (contype, conkey) WHERE contype = 'n' AND (a.conrelid, b.conrelid) = (own, shadow)
    LOOP
        EXECUTE statement;
    END LOOP;
    PERFORM keyway.revoke_grants(shadow);
    FOR item IN SELECT one, other, relname FROM keyway.twin_indexes(own, shadow) JOIN pg_class ON oid = one LOOP
        EXECUTE format('ALTER INDEX %s RENAME TO %I', item.other, item.relname);
        UPDATE keyway.probed_index SET index_id = item.other WHERE index_id = item.one;
    END LOOP;
    EXECUTE format('ALTER TABLE %1$s SET SCHEMA %2$I; ALTER TABLE %3$s OWNER TO %4$s; ALTER TABLE %3$s RENAME TO %5$I; ALTER TABLE keyway_reshard.%5$I SET SCHEMA %6$s',
                   own, aside, shadow, class.relowner::regrole, class.relname, class.relnamespace::regnamespace);
    PERFORM keyway.follow_relation(own, shadow);
    FOREACH statement IN ARRAY statements LOOP
        EXECUTE statement;
    END LOOP;
    -- An identity column's sequence can't change tables, so the new one goes on from it.
    FOR item IN SELECT oid::regclass AS former, format('%s.%I', class.relnamespace::regnamespace, relname)::regclass AS heir
                FROM pg_class WHERE relnamespace = aside::regnamespace AND relkind = 'S' LOOP
        EXECUTE format('SELECT setval($1, last_value, is_called) FROM %s', item.former) USING item.heir;
        UPDATE keyway.sequence SET filenode = pg_relation_filenode(item.heir) WHERE relation = item.former AND filenode = pg_relation_filenode(item.former);
        PERFORM keyway.follow_relation(item.former, item.heir);
    END LOOP;
    -- This fails if anything still depends on it.
    EXECUTE format('DROP TABLE %s; DROP SCHEMA %I', own, aside);
END $$;

-- Each index of a table, with one of the same shape on the other. Either is null if there is none.
CREATE OR REPLACE FUNCTION keyway.twin_indexes(own regclass, shadow regclass) RETURNS TABLE (one regclass, other regclass) LANGUAGE sql STABLE AS $$
    WITH numbered AS (
        SELECT *, row_number() OVER (PARTITION BY indrelid, indisunique, indisexclusion, shape) AS twin
        FROM keyway.index_shape WHERE indrelid IN (own, shadow))
    SELECT a.indexrelid::regclass, b.indexrelid::regclass FROM (SELECT * FROM numbered WHERE indrelid = own) a
    FULL JOIN (SELECT * FROM numbered WHERE indrelid = shadow) b USING (indisunique, indisexclusion, shape, twin)
$$;

-- The caller is a replica, so only the triggers and rules that are marked ALWAYS or REPLICA could fire.
CREATE OR REPLACE FUNCTION keyway.copy_table(own regclass, shadow regclass) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    columns text := (SELECT string_agg(quote_ident(attname), ', ') FROM pg_attribute WHERE attrelid = own AND attnum > 0 AND NOT attisdropped AND attgenerated = '');
    before text;
    after text;
BEGIN
    SELECT string_agg(off, ', '), string_agg(back, ', ') INTO before, after FROM (
        SELECT format('DISABLE %s %I', kind, name), format('ENABLE %s %s %I', CASE state WHEN 'A' THEN 'ALWAYS' ELSE 'REPLICA' END, kind, name)
        FROM (SELECT 'TRIGGER', tgname, tgenabled FROM pg_trigger WHERE tgrelid = own AND NOT tgisinternal
              UNION ALL SELECT 'RULE', rulename, ev_enabled FROM pg_rewrite WHERE ev_class = own) woken (kind, name, state) WHERE state IN ('A', 'R')
        UNION ALL SELECT 'NO FORCE ROW LEVEL SECURITY', 'FORCE ROW LEVEL SECURITY' FROM pg_class WHERE oid = own AND relforcerowsecurity) clauses (off, back);
    EXECUTE coalesce(format('ALTER TABLE ONLY %s ', own) || before, '');
    PERFORM keyway.suspend_checks(own, true);
    EXECUTE format('INSERT INTO %s (%s) OVERRIDING SYSTEM VALUE SELECT %2$s FROM %3$s; DROP TABLE %3$s', own, columns, shadow);
    PERFORM keyway.suspend_checks(own, false);
    EXECUTE coalesce(format('ALTER TABLE ONLY %s ', own) || after, '');
END $$;

-- Both must be locked, and the table must be empty.
CREATE OR REPLACE FUNCTION keyway.take_rows(own regclass, shadow regclass) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM keyway.twin_indexes(own, shadow) WHERE one IS NULL OR other IS NULL) OR (
        SELECT count(DISTINCT (relam, relpersistence, keyway.row_shape(oid), ARRAY(
            SELECT attisdropped FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 ORDER BY attnum))) <> 1
        FROM pg_class c WHERE oid IN (own, shadow))
    THEN
        PERFORM keyway.refuse(format('table %s no longer matches its shadow', own),
                              'Run the command again. The tables keep their old rules.', '55000');
    END IF;
    BEGIN
        PERFORM keyway.swap_table(own, shadow);
    EXCEPTION
        WHEN lock_not_available OR deadlock_detected THEN RAISE;
        WHEN OTHERS THEN PERFORM keyway.copy_table(own, shadow);
    END;
END $$;
