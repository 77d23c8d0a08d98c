-- A sharded table's statement-level triggers. Each machine would fire them, so for a write on several they are held back, and
-- `exec::interpreter::triggers` fires them once.

CREATE OR REPLACE FUNCTION keyway.is_holding_triggers() RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN EXISTS (SELECT FROM keyway.transition WHERE transaction = pg_current_xact_id_if_assigned());
END $$;

-- Their condition. The setting only spares other statements the lookup.
CREATE OR REPLACE FUNCTION keyway.fires_here() RETURNS boolean LANGUAGE sql
RETURN CASE WHEN current_setting('keyway.firing', true) = 'on' AND pg_trigger_depth() = 0 THEN NOT keyway.is_holding_triggers() ELSE true END;

-- A client's code must not skip an audit by calling this.
CREATE OR REPLACE FUNCTION keyway.hold_triggers() RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM keyway.require_statement('SELECT keyway.hold_triggers()'), set_config('keyway.firing', 'on', true);
    INSERT INTO keyway.transition DEFAULT VALUES;
END $$;

-- Ends the hold, and gives the statement's rows for the transition tables, as arrays without their braces.
CREATE OR REPLACE FUNCTION keyway.take_transitions() RETURNS TABLE (operation text, is_old boolean, items text)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM keyway.require_statement('SELECT * FROM keyway.take_transitions()'), set_config('keyway.firing', 'off', true);
    RETURN QUERY WITH taken AS (DELETE FROM keyway.transition WHERE transaction = pg_current_xact_id_if_assigned() RETURNING *)
    SELECT t.operation, t.is_old, left(substr(array_agg(item)::text, 2), -1) FROM taken t WHERE item IS NOT NULL GROUP BY 1, 2;
END $$;

CREATE OR REPLACE FUNCTION keyway.note_transition() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF TG_OP <> 'INSERT' THEN
        INSERT INTO keyway.transition (operation, is_old, item) SELECT TG_OP, true, concat(old_rows.*) FROM old_rows;
    END IF;
    IF TG_OP <> 'DELETE' THEN
        INSERT INTO keyway.transition (operation, is_old, item) SELECT TG_OP, false, concat(new_rows.*) FROM new_rows;
    END IF;
    RETURN NULL;
END $$;

CREATE OR REPLACE FUNCTION keyway.let_triggers_be_held(scope oid[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    item record;
BEGIN
    FOR item IN
        SELECT tgrelid, tgname, t.tgenabled, pg_get_triggerdef(t.oid) AS definition FROM keyway.user_trigger u JOIN pg_trigger t USING (tgrelid, tgname)
        JOIN keyway.binding ON relation::oid = tgrelid AND kind = 'sharded'
        WHERE tgrelid = ANY (scope) AND t.tgtype & 1 = 0 AND t.tgtype & 28 > 0 AND tgqual IS NULL
    LOOP
        EXECUTE regexp_replace(item.definition, '^CREATE((?:[^"]|"[^"]*")*? FOR EACH STATEMENT) ', 'CREATE OR REPLACE\1 WHEN (keyway.fires_here()) ');
        PERFORM keyway.switch_trigger(item.tgrelid, item.tgname, item.tgenabled::text) WHERE item.tgenabled <> 'O';
    END LOOP;
END $$;

-- In the form of `exec::interpreter::triggers::Trigger`: those that are enabled for this session, in the order in which they fire.
CREATE OR REPLACE FUNCTION keyway.statement_triggers(target regclass) RETURNS text LANGUAGE sql STABLE
RETURN (SELECT keyway.portable(coalesce(json_agg(json_build_object(
        'name', tgname, 'is_before', tgtype & 2 > 0, 'old_table', tgoldtable, 'new_table', tgnewtable, 'source', prosrc, 'function', proname,
        'operations', ARRAY(SELECT name FROM (VALUES ('INSERT', 4), ('DELETE', 8), ('UPDATE', 16)) event (name, bit) WHERE tgtype & bit > 0),
        'columns', ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = tgrelid AND attnum = ANY (tgattr)),
        'argument_count', tgnargs, 'arguments', CASE WHEN tgnargs > 0 THEN format('[0:%s]=%s', tgnargs - 1, ARRAY(
            SELECT convert_from(decode(part[1], 'hex'), current_setting('server_encoding'))
            FROM regexp_matches(encode(tgargs, 'hex'), '((?:0[^0]|[^0].)*)00', 'g') part)) END,
        'obstacle', CASE
            WHEN pg_get_triggerdef(t.oid) !~ 'FOR EACH STATEMENT WHEN [(]("?keyway"?[.])?"?fires_here"?[(][)][)] ' THEN 'a WHEN condition'
            WHEN lanname <> 'plpgsql' THEN 'a body in another language'
            WHEN prosecdef THEN 'SECURITY DEFINER'
            WHEN proconfig IS NOT NULL THEN 'a SET clause'
            WHEN provolatile <> 'v' THEN 'a function that isn''t VOLATILE'
            WHEN EXISTS (SELECT FROM pg_attribute WHERE attrelid = tgrelid AND attnum = ANY (tgattr) AND attgenerated <> '') THEN 'a generated column to watch'
            WHEN EXISTS (SELECT FROM pg_constraint WHERE (conrelid, confrelid) = (tgrelid, tgrelid)
                           AND (confdeltype IN ('c', 'n', 'd') OR confupdtype IN ('c', 'n', 'd'))) THEN 'a table that cascades to itself' END)
        ORDER BY tgname), '[]'))
    FROM pg_trigger t JOIN pg_proc p ON p.oid = tgfoid JOIN pg_language l ON l.oid = prolang
    WHERE tgrelid = target AND tgtype & 1 = 0 AND pronamespace <> 'keyway'::regnamespace
      AND tgenabled IN ('A', CASE current_setting('session_replication_role') WHEN 'replica' THEN 'R' ELSE 'O' END::"char"));
