-- The code that a call or a write may run. Postgres's own objects are those with OIDs below 16384.

CREATE OR REPLACE FUNCTION keyway.function_source(p pg_proc) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN p.prosqlbody IS NULL THEN p.prosrc ELSE pg_get_function_sqlbody(p.oid) END
    WHERE p.oid >= 16384 AND p.pronamespace <> 'keyway'::regnamespace
      AND p.prolang NOT IN (SELECT oid FROM pg_language WHERE lanname IN ('c', 'internal'))
      AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = ('pg_proc'::regclass, p.oid, 'e'))
$$;

-- For a function whose code Keyway doesn't read, in the form of `placement::schema::Unread`. Null if it is harmless.
CREATE OR REPLACE FUNCTION keyway.unread_kind(p pg_proc) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN lanname = 'c' AND p.provolatile = 'v' AND p.prorettype <> 'trigger'::regtype THEN 'keeps_state' ELSE 'acts' END
    FROM pg_language WHERE oid = p.prolang AND p.provolatile <> 'i' AND keyway.function_source(p) IS NULL AND NOT EXISTS (
        SELECT FROM pg_depend JOIN pg_extension e ON e.oid = refobjid
        WHERE (classid, objid, deptype) = ('pg_proc'::regclass, p.oid, 'e') AND lanname IN ('c', 'internal')
          AND extname IN ('uuid-ossp', 'pgcrypto', 'unaccent', 'moddatetime', 'insert_username', 'pg_stat_statements', 'pg_uuidv7',
                          'pg_trgm', 'postgis') AND p.proname NOT IN ('set_limit', 'st_estimatedextent'))
$$;

-- How such a function in C could learn of a user's table, in the form of `placement::schema::Reach`. An extension's knows only what it is passed.
CREATE OR REPLACE FUNCTION keyway.reach(p pg_proc) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN p.prorettype = 'trigger'::regtype OR bool_or(typname IN ('oid', 'regclass'))
                  OR NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = ('pg_proc'::regclass, p.oid, 'e')) THEN 'any_table'
                WHEN bool_or(typcategory IN ('A', 'C', 'P', 'S') OR typname ~ '^jsonb?$') THEN 'named_tables' END
    FROM pg_type WHERE oid = ANY (p.proargtypes) HAVING p.prolang IN (SELECT oid FROM pg_language WHERE lanname IN ('c', 'internal'))
$$;

-- What a constraint, default, rule, policy, cast or trigger's condition calls, as SQL: functions that aren't harmless, the clock, pg_trigger_depth and current_setting.
-- Printing the expression would wait for a lock on its table.
CREATE OR REPLACE FUNCTION keyway.stored_calls(class regclass, object oid, tree text) RETURNS TABLE (function oid, code text)
LANGUAGE plpgsql STABLE ROWS 1 SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN QUERY
    SELECT p.oid, format('%I()', p.proname) FROM pg_depend d JOIN pg_proc p ON (d.refclassid, d.refobjid) = ('pg_proc'::regclass, p.oid)
    WHERE (d.classid, d.objid) = (class, object) AND p.oid >= 16384 AND p.pronamespace <> 'keyway'::regnamespace
      AND coalesce(keyway.function_source(p), keyway.unread_kind(p)) IS NOT NULL
    UNION ALL
    SELECT DISTINCT 0::oid, 'keyway.now()' FROM pg_depend d JOIN pg_proc p ON (d.refclassid, d.refobjid) = ('pg_proc'::regclass, p.oid)
    WHERE (d.classid, d.objid) = (class, object) AND p.pronamespace = 'keyway'::regnamespace AND proname = ANY (keyway.clock_names())
    UNION ALL
    SELECT 0::oid, 'pg_trigger_depth()' WHERE tree ~ ':funcid 3163 '
    UNION ALL
    SELECT 0::oid, format('current_setting(%L)', (SELECT string_agg(chr(byte::int & 127), '') FROM unnest(string_to_array(hit[1], ' ')) byte))
    FROM regexp_matches(tree, ':funcid (?:2077|3294) [^{]*[{](?:CONST [^[}]*[[] (?:-?[0-9]+ ){4}([^]]+) )?', 'g') hit;
END $$;

-- Those that check a value of a domain, or of a type that is made of it.
CREATE OR REPLACE VIEW keyway.domain_call AS
WITH RECURSIVE checked (type, code) AS (
    SELECT contypid, code FROM pg_constraint c, keyway.stored_calls(c.tableoid, c.oid, conbin::text)
    WHERE contypid >= 16384 AND contypid <> 'keyway.pass'::regtype
    UNION SELECT whole, code FROM checked, LATERAL (
        SELECT oid FROM pg_type WHERE type IN (typbasetype, typelem)
        UNION ALL SELECT reltype FROM pg_attribute JOIN pg_class c ON c.oid = attrelid AND relkind = 'c' WHERE atttypid = type
        UNION ALL SELECT unnest(ARRAY[rngtypid, rngmultitypid]) FROM pg_range WHERE rngsubtype = type) made (whole))
TABLE checked;

-- All that a call may run: the body, the arguments' defaults, an aggregate's own functions, and the `checks` of domains.
CREATE OR REPLACE FUNCTION keyway.function_code(p pg_proc, checks jsonb) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT nullif(concat_ws(E'\n; ', keyway.function_source(p), pg_get_expr(p.proargdefaults, 0), (
        SELECT string_agg(format('%I()', f.proname), '; ')
        FROM pg_aggregate a JOIN pg_proc f ON f.oid IN (a.aggtransfn, a.aggfinalfn, a.aggmtransfn, a.aggmfinalfn)
        WHERE a.aggfnoid = p.oid AND f.oid >= 16384), (
        SELECT string_agg(checks ->> type::text, '; ') FROM unnest(coalesce(p.proallargtypes, p.proargtypes::oid[]) || p.prorettype) type
        WHERE checks IS NOT NULL)), '')
$$;

-- Where one write may lead to another: through views, rules, children and cascades.
CREATE OR REPLACE VIEW keyway.write_path (origin, cause, target, effect) AS
WITH event (name) AS (VALUES ('insert'), ('delete'), ('update'))
SELECT inhparent, name, inhrelid, name FROM pg_inherits, (TABLE event UNION ALL SELECT 'truncate') event
-- An update may move a row to another partition.
UNION SELECT inhparent, 'update', inhrelid, name FROM pg_inherits JOIN pg_class c ON c.oid = inhrelid, event
      WHERE relispartition
UNION SELECT confrelid, 'delete', conrelid, CASE confdeltype WHEN 'c' THEN 'delete' ELSE 'update' END
      FROM pg_constraint WHERE contype = 'f' AND confdeltype IN ('c', 'n', 'd')
UNION SELECT confrelid, 'update', conrelid, 'update'
      FROM pg_constraint WHERE contype = 'f' AND confupdtype IN ('c', 'n', 'd')
UNION SELECT confrelid, 'truncate', conrelid, 'truncate' FROM pg_constraint WHERE contype = 'f'
UNION SELECT r.ev_class, cause.name, d.refobjid, effect.name FROM event cause, event effect, pg_rewrite r
      JOIN pg_depend d ON (d.classid, d.objid) = ('pg_rewrite'::regclass, r.oid) AND d.refobjid <> r.ev_class
      WHERE r.ev_class >= 16384 AND (cause.name = effect.name OR r.ev_type <> '1');

-- The relations from which such a path leads to a reference table. This and the next two look only within `reach`.
CREATE OR REPLACE FUNCTION keyway.relations_reaching_reference(reach oid[]) RETURNS SETOF oid LANGUAGE plpgsql STABLE ROWS 10 AS $$
BEGIN
    IF EXISTS (SELECT FROM keyway.binding WHERE relation = ANY (reach) AND kind = 'reference') THEN
        RETURN QUERY WITH RECURSIVE leads AS MATERIALIZED (
            SELECT DISTINCT origin, target FROM keyway.write_path WHERE target = ANY (reach) AND effect <> 'truncate'
        ), reaching (object) AS (
            SELECT origin FROM leads JOIN keyway.binding ON relation::oid = target AND kind = 'reference'
            UNION SELECT origin FROM leads JOIN reaching ON object = target)
        TABLE reaching;
    END IF;
END $$;

-- The triggers that a write to a relation may fire.
CREATE OR REPLACE FUNCTION keyway.triggers_fired(reach oid[]) RETURNS TABLE (oid oid, fires json) LANGUAGE plpgsql STABLE ROWS 10 AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM keyway.user_trigger WHERE tgrelid = ANY (reach)) THEN
        RETURN;
    END IF;
    RETURN QUERY WITH RECURSIVE leads AS MATERIALIZED (
        SELECT * FROM keyway.write_path WHERE target = ANY (reach)
    ), fired (relation, event, owner, sharded, function, may_wait, is_statement) AS (
        SELECT tgrelid, name, tgrelid, b.relation, tgfoid, tgdeferrable, tgtype & 1 = 0 AND b.relation IS NOT NULL AND name <> 'truncate'
        FROM keyway.user_trigger JOIN pg_class c ON c.oid = tgrelid AND relpersistence <> 't'
        LEFT JOIN keyway.binding b ON b.relation::oid = tgrelid AND b.kind = 'sharded'
        JOIN (VALUES ('insert', 4), ('delete', 8), ('update', 16), ('truncate', 32)) event (name, bit) ON tgtype & bit <> 0
        WHERE tgrelid = ANY (reach) AND tgenabled <> 'D'
        UNION SELECT origin, cause, owner, sharded, function, may_wait, is_statement FROM fired JOIN leads ON (target, effect) = (relation, event)
              -- A parent's write doesn't fire its child's.
              WHERE NOT (is_statement AND owner = target AND EXISTS (SELECT FROM pg_inherits WHERE (inhparent, inhrelid) = (origin, target))))
    SELECT relation, json_agg(json_build_object(
        'on', event, 'is_deferrable', may_wait, 'is_statement', is_statement, 'table', json_build_object('schema', cn.nspname, 'name', c.relname),
        'function', json_build_object('schema', pn.nspname, 'name', p.proname)) ORDER BY c.relname, p.proname, c.oid, p.oid, event, may_wait, is_statement)
    -- Where there is no key, only the function matters, and one table can stand for all that have it.
    FROM (SELECT relation, event, function, may_wait, is_statement, min(owner) AS owner FROM fired GROUP BY 1, 2, 3, 4, 5, sharded) own
    JOIN pg_class c ON c.oid = owner JOIN pg_namespace cn ON cn.oid = c.relnamespace
    JOIN pg_proc p ON p.oid = function JOIN pg_namespace pn ON pn.oid = p.pronamespace
    GROUP BY relation;
END $$;

-- What else such a write may run: the functions in checks, domains, defaults, rules and triggers' conditions, and
-- the tables in rules. Any use of a table may run the functions in its policies. A materialized view is written by its query.
CREATE OR REPLACE FUNCTION keyway.code_evaluated(reach oid[]) RETURNS TABLE (oid oid, evaluates json) LANGUAGE plpgsql STABLE ROWS 10 AS $$
#variable_conflict use_column
DECLARE
    own jsonb;
BEGIN
    WITH rule AS (
        SELECT tableoid, * FROM pg_rewrite
        WHERE ev_class = ANY (reach) AND (ev_type <> '1' OR (SELECT relkind = 'm' FROM pg_class WHERE oid = ev_class))
    ), stored (relation, events, class, object, tree, own_function) AS (
        SELECT conrelid, '{insert,update}'::text[], tableoid, oid, conbin::text, NULL::oid FROM pg_constraint WHERE conrelid = ANY (reach) AND contype = 'c'
        UNION ALL SELECT adrelid, '{insert,update}', tableoid, oid, NULL, NULL FROM pg_attrdef WHERE adrelid = ANY (reach)
        UNION ALL SELECT tgrelid, '{insert,update,delete}', tableoid, oid, tgqual::text, tgfoid FROM pg_trigger
                  WHERE tgrelid = ANY (reach) AND tgqual IS NOT NULL AND tgenabled <> 'D' AND (tgrelid, tgname) IN (
                      SELECT tgrelid, tgname FROM keyway.user_trigger WHERE tgrelid = ANY (reach))
        UNION ALL SELECT polrelid, '{use}', tableoid, oid, concat(polqual, polwithcheck), NULL FROM pg_policy
                  WHERE polrelid = ANY (reach) AND polname <> keyway.policy_name()
        UNION ALL SELECT ev_class, '{insert,update,delete}', tableoid, oid, concat(ev_qual, ev_action), NULL FROM rule)
    SELECT jsonb_agg(item) INTO own FROM (
        SELECT relation, events, code FROM stored, keyway.stored_calls(class, object, tree) WHERE function IS DISTINCT FROM own_function
        UNION ALL SELECT ev_class, '{insert,update,delete}', format('TABLE %I', relname) FROM rule r
                  JOIN pg_depend d ON (d.classid, d.objid, d.refclassid) = ('pg_rewrite'::regclass, r.oid, 'pg_class'::regclass)
                  JOIN pg_class o ON o.oid = d.refobjid WHERE o.oid <> ev_class) item;
    IF EXISTS (SELECT FROM pg_constraint WHERE contypid >= 16384 AND contypid <> 'keyway.pass'::regtype) THEN
        SELECT coalesce(own, '[]') || coalesce(jsonb_agg(item), '[]') INTO own FROM (
            SELECT attrelid AS relation, '{insert,update}'::text[] AS events, code
            FROM pg_attribute JOIN keyway.domain_call ON atttypid = type WHERE attrelid = ANY (reach)) item;
    END IF;
    IF own <> '[]' THEN
        RETURN QUERY WITH RECURSIVE leads AS MATERIALIZED (
            SELECT * FROM keyway.write_path WHERE target = ANY (reach)
        ), reached (relation, event, code, is_sharded) AS (
            SELECT f.relation, unnest(events), code, (SELECT kind FROM keyway.binding WHERE relation = f.relation) IS NOT DISTINCT FROM 'sharded'
            FROM jsonb_to_recordset(own) f (relation oid, events text[], code text)
            UNION SELECT origin, cause, code, is_sharded FROM reached JOIN leads ON (target, effect) = (relation, event))
        SELECT relation, json_agg(json_build_object('on', event, 'code', code, 'is_sharded', is_sharded) ORDER BY code, event, is_sharded)
        FROM reached GROUP BY relation;
    END IF;
END $$;

-- The checks across machines that such a write may need, in the form of `placement::schema::RemoteCheck`.
CREATE OR REPLACE FUNCTION keyway.checks_set_off(reach oid[]) RETURNS TABLE (oid oid, sets_off json) LANGUAGE plpgsql STABLE ROWS 10 AS $$
#variable_conflict use_column
BEGIN
    IF NOT EXISTS (SELECT FROM keyway.probed_index WHERE relation = ANY (reach) AND drawn = '{}'
                   UNION ALL SELECT FROM keyway.remote_reference) THEN
        RETURN;
    END IF;
    RETURN QUERY WITH RECURSIVE leads AS MATERIALIZED (
        SELECT * FROM keyway.write_path WHERE target = ANY (reach)
    ), needed (relation, event, kind, family) AS (
        SELECT relation::oid, unnest('{insert,update}'::text[]), 'unique', 0::oid FROM keyway.probed_index WHERE relation = ANY (reach) AND drawn = '{}'
        UNION SELECT relation, unnest('{insert,update}'::text[]), 'reference', 0 FROM unnest(reach) relation, keyway.references_from(relation)
        UNION SELECT target, event, CASE WHEN acts THEN 'action' ELSE 'reference' END, CASE WHEN acts THEN (keyway.roots(source))[1] ELSE 0 END
              FROM keyway.remote_reference, LATERAL (VALUES ('delete', on_delete IN ('c', 'n', 'd')), ('update', on_update IN ('c', 'n', 'd'))) e (event, acts)
              WHERE target = ANY (reach)
        UNION SELECT origin, cause, kind, family FROM needed JOIN leads ON (target, effect) = (relation, event))
    SELECT relation, json_agg(json_build_object('on', event, 'kind', kind, 'family', family::bigint) ORDER BY event, kind, family)
    FROM needed GROUP BY relation;
END $$;
