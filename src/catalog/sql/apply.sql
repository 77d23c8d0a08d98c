-- Reference tables off home: applying the rows that home changed.

-- Any client can set a setting, so this one counts only with a value that no client can compute.
CREATE OR REPLACE FUNCTION keyway.applying_token() RETURNS text LANGUAGE sql
RETURN keyway.mac('applying', pg_current_xact_id()::text);

CREATE OR REPLACE FUNCTION keyway.is_applying() RETURNS boolean LANGUAGE sql
RETURN coalesce(current_setting('keyway.applying', true) = keyway.applying_token(), false);

-- The statement for one change to a copy: $1 is the old row and $2 the new, or an array of new rows.
-- `frozen` tests for a change that UPDATE has no way to make.
CREATE OR REPLACE FUNCTION keyway.apply_statement(target regclass, operation text, OUT statement text, OUT frozen text)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    row_type regtype := (SELECT reltype FROM pg_class WHERE oid = target);
    old_row text := format('unnest(ARRAY[$1::%s]) o', row_type);
    new_row text := format('unnest(ARRAY[$2::%s]) n', row_type);
    list record;
    same_row text;
BEGIN
    SELECT string_agg(format('%I', attname), ', ') AS names,
           string_agg(format('c.%I', attname), ', ') AS stored,
           string_agg(format('o.%I', attname), ', ') AS old,
           string_agg(new_value, ', ') AS new,
           string_agg(format('%I = %s', attname, new_value), ', ') FILTER (WHERE attidentity <> 'a') AS assignments,
           string_agg(format('o.%1$I <> n.%1$I', attname), ' OR ') FILTER (WHERE attidentity = 'a') AS renumbered
    INTO list FROM pg_attribute, format(CASE
        WHEN NOT keyway.may_travel_apart(atttypid) OR current_setting('keyway.has_pieces', true) IS DISTINCT FROM 'true' THEN 'n.%I'
        WHEN atttypid = 'bytea'::regtype THEN 'coalesce(keyway.large_bytes(encode(n.%1$I, ''escape'')), n.%1$I)'
        ELSE 'coalesce(keyway.large_string(n.%1$I::text)::%2$s, n.%1$I)' END, attname, atttypid::regtype) new_value
    WHERE attrelid = target AND attnum > 0 AND NOT attisdropped AND attgenerated = '';

    SELECT string_agg(format('t.%1$I::%4$s OPERATOR(%2$s.%3$s) o.%1$I::%4$s', a.attname, o.oprnamespace::regnamespace, o.oprname,
                             format_type(keyway.base_type(a.atttypid), -1)), ' AND ')
    INTO same_row
    FROM pg_index i CROSS JOIN generate_series(0, i.indnkeyatts - 1) place
    JOIN pg_attribute a ON a.attrelid = i.indrelid AND a.attnum = i.indkey[place]
    JOIN pg_opclass c ON c.oid = i.indclass[place]
    JOIN pg_amop m ON (m.amopfamily, m.amoplefttype, m.amoprighttype, m.amopstrategy) = (c.opcfamily, c.opcintype, c.opcintype, 3)
    JOIN pg_operator o ON o.oid = m.amopopr
    WHERE i.indrelid = target AND i.indisprimary AND i.indimmediate AND NOT i.indisexclusion;
    -- With no key, any one of the equal rows will do. They are compared as text because not every
    -- type has an equality, and some equalities ignore differences.
    same_row := coalesce(same_row, format(
        't.ctid = (SELECT c.ctid FROM ONLY %s c, %s WHERE format(''%%s'', ROW(%s)) = format(''%%s'', ROW(%s)) COLLATE "C" '
        'LIMIT 1 FOR NO KEY UPDATE OF c)', target, old_row, list.stored, list.old));

    statement := CASE
        WHEN operation = 'CLEAR' THEN format('DELETE FROM ONLY %s', target)
        WHEN operation IN ('INSERT', 'REFILL') THEN format(
            'INSERT INTO %s %s OVERRIDING SYSTEM VALUE SELECT %s FROM unnest($2::%s[]) n',
            target, '(' || list.names || ')', list.new, row_type)
        WHEN operation = 'DELETE' THEN format('DELETE FROM ONLY %s t USING %s WHERE %s', target, old_row, same_row)
        WHEN list.assignments IS NULL THEN format('SELECT FROM ONLY %s t, %s WHERE %s', target, old_row, same_row)
        ELSE format('UPDATE ONLY %s t SET %s FROM %s, %s WHERE %s', target, list.assignments, old_row, new_row, same_row)
    END;
    IF operation = 'UPDATE' THEN
        frozen := 'SELECT ' || list.renumbered || format(' FROM %s, %s', old_row, new_row);
    END IF;
END $$;

-- Runs as the table's owner, whose checks, indexes and cascades it sets off.
CREATE OR REPLACE FUNCTION keyway.apply_rows(target regclass, operation text, old_rows text[], new_rows text[])
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET row_security = off AS $$
DECLARE
    home_schema regnamespace;
    plan record;
    is_frozen boolean;
    hits bigint;
    deadline timestamptz;
BEGIN
    SELECT relnamespace INTO home_schema FROM pg_class WHERE oid = target AND pg_get_userbyid(relowner) = current_user;
    IF NOT FOUND THEN
        RAISE insufficient_privilege USING MESSAGE = format('only its owner applies changes to table %s', target);
    END IF;
    SELECT * INTO plan FROM keyway.apply_statement(target, operation);
    -- The owner's functions may rely on a usual path. The client's would let it act as the owner.
    PERFORM set_config('search_path', format('pg_catalog, %s, public, pg_temp', home_schema), true);
    IF operation NOT IN ('UPDATE', 'DELETE') THEN
        EXECUTE plan.statement USING old_rows, new_rows;
        RETURN;
    END IF;
    FOR i IN 1 .. cardinality(old_rows) LOOP
        IF plan.frozen IS NOT NULL THEN
            EXECUTE plan.frozen INTO is_frozen USING old_rows[i], new_rows[i];
            IF is_frozen THEN
                PERFORM keyway.refuse(format('cannot renumber a row of reference table %s', target),
                                      'Make its identity column GENERATED BY DEFAULT.');
            END IF;
        END IF;
        deadline := clock_timestamp() + interval '3 seconds';
        LOOP
            EXECUTE plan.statement USING old_rows[i], new_rows[i];
            GET DIAGNOSTICS hits = ROW_COUNT;
            EXIT WHEN hits = 1;
            -- Home commits first, so the row may be in a transaction that is still prepared here.
            IF hits > 1 OR clock_timestamp() > deadline
               OR current_setting('transaction_isolation') IN ('repeatable read', 'serializable') THEN
                PERFORM keyway.refuse(format('a copy of reference table %s lacks the row that was changed', target),
                                      'Retry the transaction.', '40001');
            END IF;
            PERFORM pg_sleep(0.005);
        END LOOP;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION keyway.apply_changes(batch text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    changes jsonb := keyway.unseal('changes', batch);
    usual_role text := current_setting('session_replication_role');
    was_copying text := coalesce(current_setting('keyway.copying', true), '');
    run record;
BEGIN
    IF jsonb_typeof(changes) = 'object' THEN
        PERFORM keyway.keep_piece(changes);
        RETURN;
    END IF;
    PERFORM set_config('keyway.applying', keyway.applying_token(), true);
    FOR run IN
        SELECT name::regclass AS target, operation, array_agg(old_row ORDER BY place) AS old_rows,
               array_agg(new_row ORDER BY place) AS new_rows
        FROM (SELECT c ->> 0 AS name, c ->> 1 AS operation, c ->> 2 AS old_row, c ->> 3 AS new_row, place,
                     place - row_number() OVER (PARTITION BY c ->> 0, c ->> 1 ORDER BY place) AS streak
              FROM jsonb_array_elements(changes) WITH ORDINALITY e (c, place)) numbered
        GROUP BY name, operation, streak ORDER BY min(place)
    LOOP
        IF run.operation IN ('CLEAR', 'REFILL') THEN
            PERFORM keyway.set_replication_role('replica'), set_config('keyway.copying', 'on', true);
        END IF;
        PERFORM keyway.mark(concat_ws(' ', 'copy', run.target::oid, (SELECT string_agg(own::oid::text, ' ') FROM pg_partition_ancestors(run.target) own)));
        PERFORM keyway.suspend_checks(run.target, true) WHERE run.operation = 'REFILL';
        EXECUTE format('SELECT keyway.%I($1, $2, $3, $4)', 'applier_' || run.target::oid)
        USING run.target, run.operation, run.old_rows, run.new_rows;
        -- The owner's code has run, and may have set anything.
        SET LOCAL search_path = pg_catalog, pg_temp;
        PERFORM keyway.suspend_checks(run.target, false) WHERE run.operation = 'REFILL';
        PERFORM keyway.set_replication_role(usual_role), set_config('keyway.copying', was_copying, true)
        WHERE current_setting('session_replication_role') <> usual_role OR run.operation IN ('CLEAR', 'REFILL');
    END LOOP;
    PERFORM set_config('keyway.applying', '', true);
END $$;

-- SECURITY DEFINER forbids SET ROLE, so each of these tables gets a function that belongs to its owner, named `prefix_oid`.
CREATE OR REPLACE FUNCTION keyway.install_owners_functions(prefix text, arguments text, body text, tables oid[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    item record;
BEGIN
    FOR item IN
        WITH wanted AS (
            SELECT (prefix || '_' || oid)::name AS name, relowner FROM pg_class WHERE oid = ANY (tables)
        ), present AS (
            SELECT proname AS name, proowner, prosecdef FROM pg_proc
            WHERE proname > (prefix || '_')::name AND proname < (prefix || '_:')::name AND pronamespace = 'keyway'::regnamespace)
        SELECT name, format('keyway.%I(%s)', name, arguments) AS signature, relowner, proowner
        FROM wanted FULL JOIN present USING (name) WHERE relowner IS DISTINCT FROM proowner OR NOT prosecdef
    LOOP
        IF item.proowner IS NOT NULL THEN
            EXECUTE 'DROP FUNCTION ' || item.signature;
        END IF;
        CONTINUE WHEN item.relowner IS NULL;
        EXECUTE format('CREATE FUNCTION %s RETURNS void SECURITY DEFINER %s', item.signature, body);
        EXECUTE format('REVOKE ALL ON FUNCTION %s FROM PUBLIC', item.signature);
        PERFORM keyway.hand_over(item.name, item.relowner);
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION keyway.install_appliers() RETURNS void LANGUAGE sql
RETURN keyway.install_owners_functions('applier', 'regclass, text, text[], text[]', 'LANGUAGE sql AS $b$SELECT keyway.apply_rows($1, $2, $3, $4)$b$',
    ARRAY(SELECT c.oid FROM keyway.binding b JOIN pg_class c ON c.oid = b.relation WHERE b.kind = 'reference' AND c.relkind = 'r'));

-- The triggers whose work home has done already when a table's rows are shipped: its users' own,
-- those of its foreign keys, on either side, and those of its deferrable unique constraints.
CREATE OR REPLACE FUNCTION keyway.triggers_run_at_home(tables regclass[])
RETURNS TABLE (target regclass, trigger_name name, state text) LANGUAGE sql STABLE AS $$
    SELECT tgrelid::regclass, tgname, tgenabled::text FROM keyway.user_trigger WHERE tgrelid = ANY (tables::oid[])
    UNION ALL
    SELECT tgrelid::regclass, tgname, tgenabled::text FROM pg_constraint c JOIN pg_trigger ON tgconstraint = c.oid
    WHERE tgisinternal AND c.conrelid = ANY (tables::oid[])
$$;
