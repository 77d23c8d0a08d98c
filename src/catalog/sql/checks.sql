-- Rows that a constraint must take on trust, since they were checked elsewhere or are older than it.

-- Around a check's expression: for good if that reads the time, and while rows are copied in if it is NOT VALID.
CREATE OR REPLACE FUNCTION keyway.unless_copying(holds boolean) RETURNS boolean LANGUAGE sql STABLE
RETURN holds OR keyway.is_copying();

CREATE OR REPLACE FUNCTION keyway.wrap_check(printed text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN regexp_replace(printed, '^CHECK [(](?!keyway[.]unless_copying)(.*)[)]', 'CHECK (keyway.unless_copying(\1))');

CREATE OR REPLACE FUNCTION keyway.unwrap_check(printed text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN regexp_replace(printed, '^((?:CHECK )?[(]*)"?keyway"?[.]"?unless_copying"?[(](.*)[)]([A-Z ]*)$', '\1\2\3');

-- Wraps, or unwraps, one NOT VALID check of these tables. False when none is left.
CREATE OR REPLACE FUNCTION keyway.spare_old_rows(tables oid[], is_spared boolean) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    own record;
BEGIN
    SELECT conname, conrelid::regclass AS target, relowner, wanted INTO own
    FROM pg_constraint k JOIN pg_class c ON c.oid = conrelid, pg_catalog.pg_get_constraintdef(k.oid) printed,
         LATERAL (SELECT CASE WHEN is_spared THEN keyway.wrap_check(printed) ELSE keyway.unwrap_check(printed) END) changed (wanted)
    WHERE contype = 'c' AND NOT convalidated AND coninhcount = 0 AND wanted <> printed AND keyway.unwrap_check(printed) !~ 'keyway[.]'
      AND EXISTS (SELECT FROM keyway.family(conrelid) member WHERE member = ANY (tables)) LIMIT 1;
    IF FOUND THEN
        PERFORM keyway.run_as(own.relowner, concat(
            format('ALTER TABLE %1$s DROP CONSTRAINT %2$I; ALTER TABLE %1$s ADD CONSTRAINT %2$I %3$s; ', own.target, own.conname, own.wanted),
            string_agg(format('COMMENT ON CONSTRAINT %I ON %s IS %L; ', conname, member, obj_description(k.oid, 'pg_constraint'))
                       || CASE WHEN convalidated THEN format('ALTER TABLE %s VALIDATE CONSTRAINT %I; ', member, conname) ELSE '' END, '')))
        FROM keyway.family(own.target) member JOIN pg_constraint k ON (conrelid, conname) = (member::oid, own.conname);
        RETURN true;
    END IF;
    RETURN false;
END $$;

-- All of one table's, in this transaction.
CREATE OR REPLACE FUNCTION keyway.suspend_checks(target regclass, is_suspended boolean) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    WHILE keyway.spare_old_rows(ARRAY[target], is_suspended) LOOP END LOOP;
END $$;

-- Makes a foreign key valid without a look at its rows, which may point to other machines. Postgres validates it with a query, and
-- under this row security that query finds none.
CREATE OR REPLACE FUNCTION keyway.mark_valid(foreign_key oid) RETURNS void LANGUAGE plpgsql SET row_security = on SET client_min_messages = warning AS $$
DECLARE
    own pg_constraint := (SELECT k FROM pg_constraint k WHERE oid = foreign_key);
    validation text := format('ALTER TABLE %s VALIDATE CONSTRAINT %I', own.conrelid::regclass, own.conname);
    stand_in text := 'keyway_' || pg_current_xact_id();
    tables oid[] := ARRAY(SELECT keyway.with_partitions(own.conrelid) UNION SELECT keyway.with_partitions(own.confrelid));
    owners regrole[] := ARRAY(SELECT DISTINCT relowner FROM pg_class WHERE oid = ANY (tables));
    has_policies boolean := EXISTS (SELECT FROM pg_policy WHERE polrelid = ANY (tables));
    hiding text;
    showing text;
BEGIN
    SELECT string_agg(format('ALTER TABLE ONLY %1$s ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY; '
                             'CREATE POLICY keyway_none ON %1$s AS RESTRICTIVE USING (false)', oid::regclass), '; '),
           string_agg(format('DROP POLICY keyway_none ON %1$s; ALTER TABLE ONLY %1$s %2$s ROW LEVEL SECURITY, %3$s ROW LEVEL SECURITY', oid::regclass,
                             CASE WHEN relrowsecurity THEN 'ENABLE' ELSE 'DISABLE' END,
                             CASE WHEN relforcerowsecurity THEN 'FORCE' ELSE 'NO FORCE' END), '; ') INTO hiding, showing
    FROM pg_class WHERE oid IN (SELECT keyway.with_partitions(own.conrelid)) AND pg_relation_size(oid) > 0;
    EXECUTE coalesce(hiding, '');
    -- The tables' policies are planned too, so it must not be the control role that validates.
    IF hiding IS NULL THEN
        EXECUTE validation;
    ELSIF cardinality(owners) = 1 AND (SELECT NOT rolsuper AND NOT rolbypassrls FROM pg_roles WHERE oid = owners[1]) THEN
        PERFORM keyway.run_as(owners[1], validation);
    ELSIF NOT has_policies AND (SELECT NOT rolsuper AND NOT rolbypassrls FROM pg_roles WHERE rolname = current_user) THEN
        EXECUTE validation;
    ELSE
        -- That last role only stands for the use of their schemas.
        PERFORM keyway.run_as(quote_ident(coalesce(keyway.known_superuser(), current_user))::regrole, format(
            'CREATE ROLE %I IN ROLE %s %s', stand_in, array_to_string(owners, ', '),
            CASE WHEN NOT has_policies AND keyway.known_superuser() IS NOT NULL THEN ', pg_read_all_data' END));
        PERFORM keyway.run_as(stand_in::regrole, validation);
        PERFORM keyway.run_as(quote_ident(coalesce(keyway.known_superuser(), current_user))::regrole, format('DROP ROLE %I', stand_in));
    END IF;
    EXECUTE coalesce(showing, '');
END $$;
