-- Makes a database that was once a machine, or nearly became one, like a new one.
DO $$
DECLARE
    statement text;
BEGIN
    FOR statement IN
        SELECT text FROM (
            SELECT 1, format('DROP EVENT TRIGGER IF EXISTS %I', evtname) FROM pg_event_trigger e
            WHERE NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (e.tableoid, e.oid, 'e'))
            UNION ALL
            SELECT 1, format('DROP PUBLICATION %I', pubname) FROM pg_publication
            UNION ALL
            SELECT 2, format('DROP EXTENSION IF EXISTS %I CASCADE', extname) FROM pg_extension WHERE oid >= 16384
            UNION ALL
            SELECT 3, format('DROP SCHEMA IF EXISTS %I CASCADE', nspname) FROM pg_namespace
            WHERE nspname <> 'information_schema' AND NOT starts_with(nspname, 'pg_')
            UNION ALL
            SELECT 4, format('DROP FOREIGN DATA WRAPPER IF EXISTS %I CASCADE', fdwname) FROM pg_foreign_data_wrapper
            UNION ALL
            SELECT 4, format('DROP CAST IF EXISTS (%s AS %s)', castsource::regtype, casttarget::regtype) FROM pg_cast
            WHERE oid >= 16384 AND castsource < 16384 AND casttarget < 16384
            UNION ALL
            -- Default privileges for the whole database: all are revoked, then the built-in ones granted.
            SELECT stage, format('ALTER DEFAULT PRIVILEGES FOR ROLE %s ' || action, defaclrole::regrole, objects,
                                 CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END, privilege_type)
            FROM pg_default_acl
            JOIN (VALUES ('r', 'r', 'TABLES'), ('S', 's', 'SEQUENCES'), ('f', 'f', 'FUNCTIONS'), ('T', 'T', 'TYPES'),
                         ('n', 'n', 'SCHEMAS')) k (stored, code, objects) ON stored = defaclobjtype::text,
            LATERAL (VALUES (5, 'REVOKE %4$s ON %2$s FROM %3$s', defaclacl),
                            (6, 'GRANT %4$s ON %2$s TO %3$s', acldefault(code::"char", defaclrole))) a (stage, action, acl),
            aclexplode(acl)
            WHERE defaclnamespace = 0
        ) s (stage, text) ORDER BY stage
    LOOP
        EXECUTE statement;
    END LOOP;
END $$;

CREATE SCHEMA public AUTHORIZATION pg_database_owner;
GRANT USAGE ON SCHEMA public TO PUBLIC;
COMMENT ON SCHEMA public IS 'standard public schema';
