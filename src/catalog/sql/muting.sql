-- Constraints' own triggers that must not fire on this machine: those of foreign keys that span machines, and those of a reference
-- table's copy. Only a superuser can disable one. Otherwise it gets two neighbours in the order of names. Postgres tests a row against
-- its triggers in that order, so the condition of the first makes the session a replica, and that of the second undoes this.

CREATE OR REPLACE FUNCTION keyway.never_fire() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';

CREATE OR REPLACE FUNCTION keyway.unmute() RETURNS boolean LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF current_setting('keyway.muted', true) IN ('origin', 'local') THEN
        PERFORM keyway.set_replication_role(current_setting('keyway.muted')), set_config('keyway.muted', '', true);
    END IF;
    RETURN false;
END $$;

-- What these tables' neighbours should be. One that is to go has no `definition`.
CREATE OR REPLACE FUNCTION keyway.wrong_mutes(tables oid[]) RETURNS TABLE (target regclass, name name, is_present boolean, definition text)
LANGUAGE sql STABLE AS $$
    WITH idle AS (
        SELECT t.*, CASE
            WHEN tgtype & 16 = 0 OR NOT is_remote THEN ''
            -- An update is checked if it changes the columns, or a row that its own transaction wrote.
            WHEN tgname ~ '_c_' THEN format('(age(old.xmin) <= 0 OR %s) AND ', keyway.change_test(keyway.column_names(tgrelid, conkey)))
            ELSE keyway.change_test(keyway.column_names(tgrelid, confkey)) || ' AND ' END AS test
        FROM pg_trigger t JOIN pg_class c ON c.oid = tgrelid AND relkind = 'r' JOIN pg_constraint k ON k.oid = tgconstraint, LATERAL (
            WITH RECURSIVE line (own, parent) AS (
                SELECT k.oid, k.conparentid UNION ALL SELECT oid, conparentid FROM line JOIN pg_constraint ON oid = parent)
            SELECT EXISTS (SELECT FROM line JOIN keyway.remote_reference ON foreign_key = own)) found (is_remote)
        WHERE tgrelid = ANY (tables) AND tgisinternal AND tgenabled <> 'D' AND (is_remote OR NOT keyway.at_home() AND EXISTS (
            SELECT FROM keyway.binding WHERE relation = conrelid::regclass AND kind = 'reference'))
    ), wanted AS (
        SELECT tgrelid, own.name::name AS tgname, tgtype, state, format('AFTER %s ON %s FOR EACH ROW WHEN (%s) EXECUTE FUNCTION keyway.never_fire()',
                   CASE tgtype & 28 WHEN 4 THEN 'INSERT' WHEN 8 THEN 'DELETE' WHEN 16 THEN 'UPDATE' ELSE 'INSERT OR UPDATE' END,
                   tgrelid::regclass, condition) AS definition
        FROM idle, LATERAL (VALUES
            (left(tgname, -1) || chr(ascii(right(tgname, 1)) - 1) || '~', 'O'::"char",
             format('%skeyway.mute(keyway.check_pass(''{t}'', %L))', test, tgrelid::regclass)),
            (tgname || ' end', 'R', 'keyway.unmute()')) own (name, state, condition))
    SELECT tgrelid::regclass, tgname, p.oid IS NOT NULL, definition
    FROM wanted w FULL JOIN (SELECT * FROM pg_trigger WHERE tgrelid = ANY (tables) AND NOT tgisinternal
                             AND (tgfoid = 'keyway.never_fire'::regproc OR tgname ~ '^[[:alpha:]]+_ConstraintTrigger_')) p USING (tgrelid, tgname)
    WHERE ((w.tgtype, w.state) = (p.tgtype, p.tgenabled) AND tgfoid = 'keyway.never_fire'::regproc AND tgattr = ''
           AND (state = 'O' OR tgqual::text ~ format('^[{]FUNCEXPR :funcid %s ', 'keyway.unmute'::regproc::oid))) IS NOT TRUE
$$;

-- A pass can be made only by the control role, so a client can't call this to become a replica.
CREATE OR REPLACE FUNCTION keyway.mute(pass keyway.pass[]) RETURNS boolean LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF pass[1] IS NOT TRUE THEN
        PERFORM keyway.refuse('only Keyway itself calls this function', 'Leave the call out.', '42501');
    END IF;
    PERFORM set_config('keyway.muted', keyway.set_replication_role('replica'), true);
    RETURN false;
END $$;

-- Nor may the table's owner take a second neighbour away, or come between the two. IMMUTABLE has that checked once for a statement.
CREATE OR REPLACE FUNCTION keyway.check_pass(pass keyway.pass[], relation regclass) RETURNS keyway.pass[]
LANGUAGE plpgsql IMMUTABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    muting text := format(':funcid %s ', 'keyway.mute'::regproc::oid);
    unmuting text := format('{FUNCEXPR :funcid %s ', 'keyway.unmute'::regproc::oid);
BEGIN
    IF EXISTS (
        SELECT FROM (
            SELECT tgtype, CASE WHEN tgfoid = 'keyway.never_fire'::regproc THEN strpos(tgqual::text, muting) > 0 END AS mutes, lead(tgisinternal) OVER names AS is_adjacent,
                   lead(CASE WHEN tgenabled = 'R' AND tgattr = '' AND starts_with(tgqual::text, unmuting) THEN tgtype END, 2) OVER names AS unmuted_type
            FROM pg_trigger WHERE tgrelid = relation WINDOW names AS (ORDER BY tgname)) own
        WHERE mutes AND (is_adjacent AND unmuted_type = tgtype) IS NOT TRUE)
    THEN
        PERFORM keyway.refuse_unchecked(relation);
    END IF;
    RETURN pass;
END $$;

-- For these tables, and those at the other ends of their foreign keys.
CREATE OR REPLACE FUNCTION keyway.mute_triggers(scope oid[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    item record;
BEGIN
    FOR item IN SELECT * FROM keyway.wrong_mutes(scope || ARRAY(SELECT tgconstrrelid FROM pg_trigger WHERE tgrelid = ANY (scope) AND tgisinternal))
                ORDER BY target::text, name LOOP
        IF item.is_present THEN
            PERFORM keyway.refuse(format('the name of trigger "%s" is like those that Postgres gives to its own', item.name), 'Choose another.', '42939')
            FROM pg_trigger WHERE (tgrelid, tgname) = (item.target, item.name) AND tgfoid <> 'keyway.never_fire'::regproc;
            EXECUTE format('DROP TRIGGER %I ON %s', item.name, item.target);
        END IF;
        CONTINUE WHEN item.definition IS NULL;
        EXECUTE format('CREATE TRIGGER %I %s', item.name, item.definition);
        PERFORM keyway.switch_trigger(item.target, item.name, 'R') WHERE item.name ~ ' end$';
    END LOOP;
END $$;

-- Before a change to a column that a condition reads.
CREATE OR REPLACE FUNCTION keyway.drop_mutes(target regclass) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    own name;
BEGIN
    FOR own IN SELECT tgname FROM pg_trigger WHERE tgrelid = target AND tgfoid = 'keyway.never_fire'::regproc LOOP
        EXECUTE format('DROP TRIGGER %I ON %s', own, target);
    END LOOP;
END $$;
