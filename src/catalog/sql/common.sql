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

-- For a function that no client's code may call. The proxy refuses a client's own call.
CREATE OR REPLACE FUNCTION keyway.require_statement(wanted text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF current_query() IS DISTINCT FROM wanted THEN
        PERFORM keyway.refuse('only Keyway itself calls this function', 'Leave the call out.', '42501');
    END IF;
END $$;

-- A table with its partitions and inheritance children, at any depth.
CREATE OR REPLACE FUNCTION keyway.family(root regclass) RETURNS SETOF regclass
LANGUAGE sql STABLE ROWS 2 SET search_path = pg_catalog, pg_temp AS $$
    WITH RECURSIVE tree (member) AS (
        SELECT root::oid UNION SELECT inhrelid FROM tree JOIN pg_inherits ON inhparent = member)
    SELECT member::regclass FROM tree
$$;

-- Its topmost ancestors, or else itself.
CREATE OR REPLACE FUNCTION keyway.roots(relation oid) RETURNS oid[] LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN coalesce((SELECT array_agg(DISTINCT root) FROM pg_inherits, unnest(keyway.roots(inhparent)) root WHERE inhrelid = relation),
                    ARRAY[relation]);
END $$;

-- The tables and sequences that Keyway manages.
CREATE OR REPLACE VIEW keyway.user_relation AS
SELECT c.oid AS relation, n.nspname AS schema_name, c.relname AS table_name, c.relkind, c.relowner, c.relfilenode
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.oid >= 16384 AND c.relkind IN ('r', 'p', 'f', 'S') AND c.relpersistence <> 't' AND n.nspname <> 'keyway'
  AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e');

-- Null for a type that no key may have, such as a domain that rounds its times.
CREATE OR REPLACE FUNCTION keyway.key_kind(type oid) RETURNS text LANGUAGE plpgsql STABLE STRICT AS $$
BEGIN
    IF type >= 10000 THEN
        RETURN (SELECT kind FROM pg_type, keyway.key_kind(typbasetype) kind
                WHERE oid = type AND NOT (starts_with(kind, 'time') AND typtypmod BETWEEN 0 AND 5));
    END IF;
    RETURN CASE WHEN type IN ('int2'::regtype, 'int4'::regtype, 'int8'::regtype) THEN 'integer'
                WHEN type IN ('text'::regtype, 'varchar'::regtype) THEN 'text'
                WHEN type = 'uuid'::regtype THEN 'uuid' WHEN type = 'date'::regtype THEN 'date'
                WHEN type = 'timestamp'::regtype THEN 'timestamp' WHEN type = 'timestamptz'::regtype THEN 'timestamptz' END;
END $$;

CREATE OR REPLACE VIEW keyway.key_type AS SELECT oid AS type, kind FROM pg_type, keyway.key_kind(oid) kind WHERE kind IS NOT NULL;

-- What is left of a type without its domains.
CREATE OR REPLACE FUNCTION keyway.base_type(type oid) RETURNS regtype LANGUAGE plpgsql STABLE STRICT
SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF type < 10000 THEN
        RETURN type;
    END IF;
    RETURN coalesce(keyway.base_type((SELECT typbasetype FROM pg_type WHERE oid = type AND typtype = 'd')), type::regtype);
END $$;

-- From Postgres 18, NOT NULL may be NOT VALID.
CREATE OR REPLACE FUNCTION keyway.is_never_null(a pg_attribute) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT a.attnotnull AND (current_setting('server_version_num')::integer < 180000 OR NOT EXISTS (
        SELECT FROM pg_constraint WHERE conrelid = a.attrelid AND contype = 'n' AND conkey[1] = a.attnum AND NOT convalidated))
$$;

-- Without those that have been dropped.
CREATE OR REPLACE FUNCTION keyway.column_names(relation regclass, numbers smallint[]) RETURNS name[]
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN ARRAY(SELECT attname FROM unnest(numbers) WITH ORDINALITY n (number, place)
                 JOIN pg_catalog.pg_attribute ON (attrelid, attnum) = (relation::oid, number) AND NOT attisdropped ORDER BY place);
END $$;

CREATE OR REPLACE FUNCTION keyway.is_deterministic(collation_oid oid) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF collation_oid IN (0, 100) THEN
        RETURN true;
    END IF;
    RETURN (SELECT collisdeterministic FROM pg_catalog.pg_collation WHERE oid = collation_oid);
END $$;

-- Runs statements with a role's rights alone. Unlike after SET ROLE, the code that they run can't get the control role's back.
CREATE OR REPLACE FUNCTION keyway.run_as(author regrole, statements text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    runner text := 'runner_' || pg_backend_pid();
BEGIN
    EXECUTE format('CREATE FUNCTION keyway.%I(text) RETURNS void LANGUAGE plpgsql SECURITY DEFINER AS ''BEGIN EXECUTE $1; END''', runner);
    PERFORM keyway.hand_over(runner, author);
    EXECUTE format('SELECT keyway.%I($1)', runner) USING statements;
    SET LOCAL search_path = pg_catalog, pg_temp;
    EXECUTE format('DROP FUNCTION keyway.%I', runner);
END $$;

-- The rows of a query that reads this table, as `new`, and not its children. Keeps writers out until the
-- transaction ends.
CREATE OR REPLACE FUNCTION keyway.read_as_owner(relation regclass, item text, rest text) RETURNS SETOF text[]
LANGUAGE plpgsql SET row_security = off SET check_function_bodies = off AS $$
DECLARE
    probe text := format('keyway.probe_%s()', pg_backend_pid());
    class record;
BEGIN
    EXECUTE format('LOCK TABLE ONLY %s IN SHARE ROW EXCLUSIVE MODE', relation);
    IF pg_relation_size(relation) = 0 THEN
        RETURN;
    END IF;
    PERFORM keyway.require_new_snapshot(relation);
    SELECT relowner::regrole AS owner, relforcerowsecurity AS forced INTO class FROM pg_class WHERE oid = relation;
    IF class.forced THEN
        EXECUTE format('ALTER TABLE ONLY %s NO FORCE ROW LEVEL SECURITY', relation);
    END IF;
    -- Even planning a scan can run the functions in a table's indexes, so its owner does it.
    EXECUTE format('CREATE FUNCTION %s RETURNS SETOF text[] LANGUAGE sql SECURITY DEFINER SET DateStyle = ISO AS %L', probe,
                   format('SELECT %s FROM ONLY %s AS new %s', item, relation, rest));
    PERFORM keyway.hand_over('probe_' || pg_backend_pid(), class.owner);
    RETURN QUERY EXECUTE 'SELECT * FROM ' || probe;
    SET LOCAL search_path = pg_catalog, pg_temp;
    EXECUTE 'DROP FUNCTION ' || probe;
    IF class.forced THEN
        EXECUTE format('ALTER TABLE ONLY %s FORCE ROW LEVEL SECURITY', relation);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION keyway.require_new_snapshot(relation regclass) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('transaction_isolation') IN ('repeatable read', 'serializable') THEN
        PERFORM keyway.refuse(format('cannot check the rows of table %s from an old snapshot', relation),
                              'Run this statement at isolation level READ COMMITTED.');
    END IF;
END $$;

CREATE OR REPLACE FUNCTION keyway.has_row(relation regclass, condition text DEFAULT 'true') RETURNS boolean
LANGUAGE sql AS $$
    SELECT count(*) > 0 FROM keyway.read_as_owner(relation, 'NULL::pg_catalog.text[]', format('WHERE %s LIMIT 1', condition))
$$;

-- Before a new constraint is checked against the rows of a table and its partitions.
CREATE OR REPLACE FUNCTION keyway.hold_rows(relation regclass) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format('LOCK TABLE %s IN SHARE MODE', relation);
    PERFORM keyway.require_new_snapshot(relation) FROM keyway.family(relation) member WHERE pg_relation_size(member) > 0;
END $$;

-- For FROM: the rows that a table's constraints cover, which include its partitions' but not its children's.
CREATE OR REPLACE FUNCTION keyway.own_rows_sql(relation regclass) RETURNS text LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN (SELECT CASE relkind WHEN 'r' THEN 'ONLY ' ELSE '' END || relation FROM pg_class WHERE oid = relation);
END $$;
