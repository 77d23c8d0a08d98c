-- How the control role does its work without being a superuser.

CREATE OR REPLACE FUNCTION keyway.is_superuser() RETURNS boolean LANGUAGE sql STABLE
RETURN (SELECT rolsuper FROM pg_roles WHERE rolname = current_user);

-- Whether SET ROLE may name it.
CREATE OR REPLACE FUNCTION keyway.may_become(other oid) RETURNS boolean LANGUAGE sql STABLE
RETURN pg_has_role(other, CASE WHEN current_setting('server_version_num')::integer < 160000 THEN 'MEMBER' ELSE 'SET' END);

-- One that the control role has been made a member of, so as to serve that superuser's own sessions and tables.
CREATE OR REPLACE FUNCTION keyway.known_superuser() RETURNS name LANGUAGE sql STABLE
RETURN (SELECT rolname FROM pg_roles WHERE rolsuper AND keyway.may_become(oid) ORDER BY rolname <> current_user, rolname LIMIT 1);

CREATE OR REPLACE FUNCTION keyway.refuse_stranger(other oid, purpose text) RETURNS void LANGUAGE sql
RETURN keyway.refuse(format('the control role %I must be a member of role %s %s', current_user, other::regrole, purpose),
                     format('On every machine, run GRANT %s TO %I as a role that may.', other::regrole, current_user), '42501');

-- Makes the control role a member. If it can't be, that is an error only with a `purpose`.
CREATE OR REPLACE FUNCTION keyway.join_role(other oid, purpose text DEFAULT NULL) RETURNS void LANGUAGE plpgsql SET client_min_messages = error AS $$
DECLARE
    statement text;
    iam oid := to_regrole('rds_iam');
BEGIN
    IF pg_has_role(other, 'USAGE') AND keyway.may_become(other) THEN
        RETURN;
    END IF;
    statement := format('GRANT %s TO %I %s', other::regrole, current_user,
                        CASE WHEN current_setting('server_version_num')::integer >= 160000 THEN 'WITH INHERIT TRUE, SET TRUE' END);
    -- On RDS, a member of this role can't log in with a password.
    IF (pg_has_role(other, iam, 'MEMBER') AND NOT pg_has_role(iam, 'MEMBER')) IS NOT TRUE THEN
        BEGIN
            BEGIN
                EXECUTE statement;
            EXCEPTION WHEN insufficient_privilege THEN
                IF keyway.known_superuser() IS NULL THEN
                    RAISE;
                END IF;
                PERFORM keyway.run_as(quote_ident(keyway.known_superuser())::regrole, statement);
            END;
            RETURN;
        EXCEPTION
            -- Another session has just done it.
            WHEN unique_violation THEN RETURN;
            WHEN insufficient_privilege OR invalid_grant_operation OR feature_not_supported OR reserved_name THEN NULL;
        END;
    END IF;
    PERFORM keyway.refuse_stranger(other, purpose) WHERE purpose IS NOT NULL;
END $$;

-- Only an owner may put guards on a table, or publish it.
CREATE OR REPLACE FUNCTION keyway.join_owners(scope oid[], is_required boolean) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM keyway.join_role(owner, CASE WHEN is_required THEN 'to manage ' || min(managed)::regclass END) FROM (
        SELECT relowner, (SELECT relation FROM keyway.user_relation WHERE relation = c.oid AND relkind <> 'f') FROM pg_class c
        WHERE oid = ANY (scope) AND oid >= 16384 AND relpersistence <> 't'
        UNION ALL SELECT nspowner, NULL FROM pg_namespace
        WHERE oid IN (SELECT relnamespace FROM pg_class WHERE oid = ANY (scope) AND oid >= 16384 AND relpersistence <> 't')) own (owner, managed)
    -- The first superuser owns the system catalogs, and the tables of trusted extensions.
    WHERE (owner <> 10 OR managed IS NOT NULL) AND NOT (pg_has_role(owner, 'USAGE') AND keyway.may_become(owner)) GROUP BY owner;
END $$;

-- Gives away a function of schema keyway. Its new owner must be able to create in its schema, so it changes hands in another.
CREATE OR REPLACE FUNCTION keyway.hand_over(name text, heir regrole) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF keyway.is_superuser() OR has_schema_privilege(heir, 'keyway', 'CREATE') THEN
        EXECUTE format('ALTER FUNCTION keyway.%I OWNER TO %s', name, heir);
        RETURN;
    END IF;
    PERFORM keyway.join_role(heir, 'to act with its rights');
    EXECUTE format('CREATE SCHEMA %1$I; GRANT CREATE ON SCHEMA %1$I TO %3$s; ALTER FUNCTION keyway.%2$I SET SCHEMA %1$I; '
                   'ALTER FUNCTION %1$I.%2$I OWNER TO %3$s; ALTER FUNCTION %1$I.%2$I SET SCHEMA keyway; DROP SCHEMA %1$I',
                   'keyway_' || pg_current_xact_id(), name, heir);
END $$;

-- Cancels a backend's statement, or with `ends` ends the backend.
CREATE OR REPLACE FUNCTION keyway.signal(pid integer, ends boolean, wait_ms bigint DEFAULT 0) RETURNS boolean LANGUAGE plpgsql STRICT AS $$
DECLARE
    statement text := 'SELECT CASE WHEN $2 THEN pg_catalog.pg_terminate_backend($1, $3) ELSE pg_catalog.pg_cancel_backend($1) END';
    is_sent boolean;
BEGIN
    EXECUTE statement INTO is_sent USING pid, ends, wait_ms;
    RETURN is_sent;
EXCEPTION WHEN insufficient_privilege THEN
    IF keyway.known_superuser() IS NULL THEN
        RAISE;
    END IF;
    PERFORM set_config('role', keyway.known_superuser(), true);
    EXECUTE statement INTO is_sent USING pid, ends, wait_ms;
    SET LOCAL ROLE NONE;
    RETURN is_sent;
END $$;

-- Until the transaction ends. Gives what it was. Some services allow it only in a SET statement.
CREATE OR REPLACE FUNCTION keyway.set_replication_role(wanted text) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    former text := current_setting('session_replication_role');
BEGIN
    EXECUTE format('SET LOCAL session_replication_role = %L', wanted);
    RETURN former;
END $$;

-- Forced row security binds a table's owner, and so the control role. One more policy lets that role see every row, but only in
-- Keyway's own work, since it may be a client too. Such work has schema `pg_keyway`, which can't exist, on its search path.
-- IMMUTABLE has it asked while the statement is planned.
CREATE OR REPLACE FUNCTION keyway.is_own_work() RETURNS boolean LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN pg_catalog.strpos(pg_catalog.current_setting('search_path'), 'pg_keyway') OPERATOR(pg_catalog.>) 0;
END $$;

-- Postgres plans the policy with the last name first, and then drops the others unseen. So no owner's code runs as the control role.
CREATE OR REPLACE FUNCTION keyway.policy_name() RETURNS name LANGUAGE sql IMMUTABLE RETURN chr(1114111) || 'keyway_control';

-- The tables that hide rows from the control role and lack that policy, or have one that has been changed.
CREATE OR REPLACE VIEW keyway.closed_table AS
SELECT c.oid AS relation FROM pg_class c
WHERE relforcerowsecurity AND relpersistence <> 't' AND pg_has_role(relowner, 'USAGE') AND row_security_active(c.oid) AND NOT EXISTS (
    SELECT FROM pg_policy WHERE polrelid = c.oid AND polname = keyway.policy_name() AND polpermissive AND polcmd = '*' AND polwithcheck IS NULL
      AND polroles = ARRAY[quote_ident(current_user)::regrole::oid] AND polqual::text ~ format('^[{]FUNCEXPR :funcid %s ', 'keyway.is_own_work'::regproc::oid));

CREATE OR REPLACE FUNCTION keyway.open_tables(scope oid[]) RETURNS void LANGUAGE plpgsql SET client_min_messages = warning AS $$
DECLARE
    target regclass;
BEGIN
    FOR target IN SELECT relation FROM keyway.closed_table WHERE relation = ANY (scope) LOOP
        EXECUTE format('DROP POLICY IF EXISTS %2$I ON %1$s; CREATE POLICY %2$I ON %1$s TO CURRENT_USER USING (keyway.is_own_work())', target, keyway.policy_name());
    END LOOP;
END $$;

-- Why the control role would not see all of a table's rows, and what to do. Null if it would.
CREATE OR REPLACE FUNCTION keyway.hides_rows(target regclass) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF NOT row_security_active(target) THEN
        RETURN NULL;
    END IF;
    RETURN (
        SELECT ARRAY[format('has %s policy "%s", which would hide rows from the control role', CASE WHEN polpermissive THEN 'a' ELSE 'restrictive' END, polname),
                     format('On every machine, run ALTER ROLE %I BYPASSRLS. Or make the policy permissive, or end FORCE ROW LEVEL SECURITY.', current_user)]
        FROM pg_policy, unnest(polroles) bound
        WHERE polrelid = target AND (NOT polpermissive OR polname > keyway.policy_name()) AND CASE bound WHEN 0 THEN true ELSE pg_has_role(bound, 'USAGE') END
        UNION ALL
        SELECT ARRAY['is not wholly open to the control role', format('Run GRANT %s TO %I on every machine, and restart a proxy.', relowner::regrole, current_user)]
        FROM pg_class WHERE oid = target AND (NOT pg_has_role(relowner, 'USAGE') OR EXISTS (SELECT FROM keyway.closed_table WHERE relation = target))
        LIMIT 1);
END $$;

-- Before the control role reads or deletes a table's rows.
CREATE OR REPLACE FUNCTION keyway.require_every_row(target regclass) RETURNS regclass LANGUAGE plpgsql STABLE AS $$
DECLARE
    obstacle text[] := CASE WHEN row_security_active(target) THEN keyway.hides_rows(target) END;
BEGIN
    IF obstacle IS NOT NULL THEN
        PERFORM keyway.refuse(format('table %s %s', target, obstacle[1]), obstacle[2], '42501');
    END IF;
    RETURN target;
END $$;

CREATE OR REPLACE FUNCTION keyway.belongs_to_service(role_name name) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN role_name ~ '^(pg_|rds_|rdsadmin$|rdsrepladmin$|rdstopmgr$|rdsproxyadmin$|cloudsql|alloydb|azure_|azuresu$)';
