-- Helpers for the other files. A function with no search_path of its own is either private, and
-- inherits a fixed one, or qualifies every name because it needs its caller's.

CREATE OR REPLACE FUNCTION keyway.refuse(message text, hint text, state text DEFAULT '0A000') RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE EXCEPTION USING MESSAGE = message, HINT = hint, ERRCODE = state;
END $$;

CREATE OR REPLACE FUNCTION keyway.at_home() RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT is_home FROM keyway.identity);
END $$;

CREATE OR REPLACE FUNCTION keyway.is_on(setting text) RETURNS boolean LANGUAGE sql STABLE
RETURN coalesce(current_setting(setting, true) = 'on', false);

-- The role that the session acts as. Inside SECURITY DEFINER, current_user is the control role.
CREATE OR REPLACE FUNCTION keyway.caller() RETURNS name LANGUAGE sql STABLE
RETURN coalesce(nullif(current_setting('role'), 'none')::name, session_user);

CREATE OR REPLACE FUNCTION keyway.require_owner(relation regclass) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM pg_class WHERE oid = relation AND pg_has_role(keyway.caller(), relowner, 'USAGE')) THEN
        RAISE insufficient_privilege USING MESSAGE = format('must be owner of table %s', relation);
    END IF;
END $$;

-- A table with its partitions and inheritance children, at any depth.
CREATE OR REPLACE FUNCTION keyway.family(root regclass) RETURNS SETOF regclass
LANGUAGE sql STABLE ROWS 2 SET search_path = pg_catalog, pg_temp AS $$
    WITH RECURSIVE tree (member) AS (
        SELECT root::oid UNION SELECT inhrelid FROM tree JOIN pg_inherits ON inhparent = member)
    SELECT member::regclass FROM tree
$$;

-- The tables and sequences that Keyway manages.
CREATE OR REPLACE VIEW keyway.user_relation AS
SELECT c.oid AS relation, n.nspname AS schema_name, c.relname AS table_name, c.relkind, c.relowner, c.relfilenode
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.oid >= 16384 AND c.relkind IN ('r', 'p', 'f', 'S') AND c.relpersistence <> 't' AND n.nspname <> 'keyway'
  AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e');

-- The types that a key may have, and the function that hashes each.
CREATE OR REPLACE VIEW keyway.key_type AS
WITH RECURSIVE known (type, kind, hash) AS (
    VALUES ('int2'::regtype::oid, 'integer', 'hashint2extended'), ('int4'::regtype, 'integer', 'hashint4extended'),
           ('int8'::regtype, 'integer', 'hashint8extended'), ('text'::regtype, 'text', 'hashtextextended'),
           ('varchar'::regtype, 'text', 'hashtextextended'), ('uuid'::regtype, 'uuid', 'uuid_hash_extended')
    UNION ALL
    SELECT t.oid, kind, hash FROM known JOIN pg_type t ON t.typbasetype = known.type AND t.typtype = 'd')
SELECT * FROM known;

CREATE OR REPLACE FUNCTION keyway.is_deterministic(collation_oid oid) RETURNS boolean LANGUAGE sql STABLE
RETURN collation_oid IN (0, 100) OR (SELECT collisdeterministic FROM pg_collation WHERE oid = collation_oid);

-- Whether a row of this table, not counting its children, meets the condition. Keeps writers out
-- until the transaction ends.
CREATE OR REPLACE FUNCTION keyway.has_row(relation regclass, condition text DEFAULT 'true') RETURNS boolean
LANGUAGE plpgsql SET row_security = off SET check_function_bodies = off AS $$
DECLARE
    probe text := format('keyway.probe_%s()', pg_backend_pid());
    class record;
    answer boolean;
BEGIN
    EXECUTE format('LOCK TABLE ONLY %s IN SHARE ROW EXCLUSIVE MODE', relation);
    IF pg_relation_size(relation) = 0 THEN
        RETURN false;
    END IF;
    SELECT relowner::regrole AS owner, relforcerowsecurity AS forced INTO class FROM pg_class WHERE oid = relation;
    IF class.forced THEN
        EXECUTE format('ALTER TABLE ONLY %s NO FORCE ROW LEVEL SECURITY', relation);
    END IF;
    -- Even planning a scan can run the functions in a table's indexes, so its owner does it.
    EXECUTE format('CREATE FUNCTION %s RETURNS boolean LANGUAGE sql SECURITY DEFINER AS %L', probe,
                   format('SELECT EXISTS (SELECT FROM ONLY %s AS new WHERE %s)', relation, condition));
    EXECUTE format('ALTER FUNCTION %s OWNER TO %s', probe, class.owner);
    EXECUTE 'SELECT ' || probe INTO answer;
    SET LOCAL search_path = pg_catalog, pg_temp;
    EXECUTE 'DROP FUNCTION ' || probe;
    IF class.forced THEN
        EXECUTE format('ALTER TABLE ONLY %s FORCE ROW LEVEL SECURITY', relation);
    END IF;
    IF NOT answer AND current_setting('transaction_isolation') IN ('repeatable read', 'serializable') THEN
        PERFORM keyway.refuse(format('cannot check the rows of table %s from an old snapshot', relation),
                              'Run this statement at isolation level READ COMMITTED.');
    END IF;
    RETURN answer;
END $$;
