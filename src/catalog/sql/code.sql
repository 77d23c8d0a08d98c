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

-- What a constraint, default, rule, policy, cast or trigger's condition calls, as SQL: functions that aren't harmless, and current_setting.
-- Printing the expression would wait for a lock on its table.
CREATE OR REPLACE VIEW keyway.stored_call (classid, objid, function, code) AS
SELECT d.classid, d.objid, p.oid, format('%I()', p.proname) FROM pg_proc p
JOIN pg_depend d ON (d.refclassid, d.refobjid) = ('pg_proc'::regclass, p.oid)
WHERE p.oid >= 16384 AND p.pronamespace <> 'keyway'::regnamespace AND coalesce(keyway.function_source(p), keyway.unread_kind(p)) IS NOT NULL
UNION ALL
SELECT tableoid, oid, 0::oid,
       format('current_setting(%L)', (SELECT string_agg(chr(byte::int & 127), '') FROM unnest(string_to_array(found[1], ' ')) byte))
FROM (SELECT tableoid, oid, conbin::text FROM pg_constraint WHERE oid >= 16384
      UNION ALL SELECT tableoid, oid, concat(polqual, polwithcheck) FROM pg_policy
      UNION ALL SELECT tableoid, oid, tgqual::text FROM pg_trigger WHERE tgname !~* '^keyway_'
      UNION ALL SELECT tableoid, oid, concat(ev_qual, ev_action) FROM pg_rewrite
                WHERE oid >= 16384 AND (ev_type <> '1' OR ev_class IN (SELECT oid FROM pg_class WHERE relkind = 'm'))) stored (tableoid, oid, tree),
     regexp_matches(tree, ':funcid (?:2077|3294) [^{]*[{](?:CONST [^[}]*[[] (?:-?[0-9]+ ){4}([^]]+) )?', 'g') found;

-- Those that check a value of a domain, or of a type that is made of it.
CREATE OR REPLACE VIEW keyway.domain_call AS
WITH RECURSIVE checked (type, code) AS (
    SELECT contypid, code FROM keyway.stored_call
    JOIN pg_constraint c ON (classid, objid) = ('pg_constraint'::regclass, c.oid) WHERE contypid <> 0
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

-- The relations from which such a path leads to a reference table.
CREATE OR REPLACE FUNCTION keyway.relations_reaching_reference() RETURNS SETOF oid LANGUAGE sql STABLE AS $$
    WITH RECURSIVE leads AS MATERIALIZED (
        SELECT DISTINCT origin, target FROM keyway.write_path WHERE effect <> 'truncate'
    ), reaching (object) AS (
        SELECT origin FROM leads JOIN keyway.binding ON relation::oid = target AND kind = 'reference'
        UNION SELECT origin FROM leads JOIN reaching ON object = target)
    TABLE reaching
$$;

-- The triggers that a write to a relation may fire.
CREATE OR REPLACE FUNCTION keyway.triggers_fired() RETURNS TABLE (oid oid, fires json) LANGUAGE sql STABLE AS $$
    WITH RECURSIVE leads AS MATERIALIZED (TABLE keyway.write_path), fired (relation, event, owner, function, may_wait) AS (
        -- Where there is no key, only the function matters, and one table can stand for all that have it.
        SELECT tgrelid, name, coalesce(b.relation::oid, min(tgrelid) OVER (PARTITION BY tgfoid, b.relation)), tgfoid, tgdeferrable
        FROM keyway.user_trigger JOIN pg_class c ON c.oid = tgrelid AND relpersistence <> 't'
        LEFT JOIN keyway.binding b ON b.relation::oid = tgrelid AND b.kind = 'sharded'
        JOIN (VALUES ('insert', 4), ('delete', 8), ('update', 16), ('truncate', 32)) event (name, bit) ON tgtype & bit <> 0
        WHERE tgenabled <> 'D'
        UNION SELECT origin, cause, owner, function, may_wait FROM fired JOIN leads ON (target, effect) = (relation, event))
    SELECT relation, json_agg(json_build_object(
        'on', event, 'is_deferrable', may_wait, 'table', json_build_object('schema', cn.nspname, 'name', c.relname),
        'function', json_build_object('schema', pn.nspname, 'name', p.proname)) ORDER BY c.relname, p.proname)
    FROM fired JOIN pg_class c ON c.oid = owner JOIN pg_namespace cn ON cn.oid = c.relnamespace
    JOIN pg_proc p ON p.oid = function JOIN pg_namespace pn ON pn.oid = p.pronamespace
    GROUP BY relation
$$;

-- What else such a write may run: the functions in checks, domains, defaults, rules and triggers' conditions, and
-- the tables in rules. Any use of a table may run the functions in its policies. A materialized view is written by its query.
CREATE OR REPLACE FUNCTION keyway.code_evaluated() RETURNS TABLE (oid oid, evaluates json) LANGUAGE sql STABLE AS $$
    WITH RECURSIVE leads AS MATERIALIZED (TABLE keyway.write_path), called AS MATERIALIZED (
        TABLE keyway.stored_call
    ), storing (event) AS (
        VALUES ('insert'), ('update')
    ), writing (event) AS (
        TABLE storing UNION ALL SELECT 'delete'
    ), rule AS (
        SELECT oid, ev_class FROM pg_rewrite
        WHERE ev_class >= 16384 AND (ev_type <> '1' OR ev_class IN (SELECT oid FROM pg_class WHERE relkind = 'm'))
    ), own (relation, event, code) AS (
        SELECT relation, event, code FROM storing, (
            SELECT conrelid, code FROM called JOIN pg_constraint c ON (classid, objid) = ('pg_constraint'::regclass, c.oid)
            UNION SELECT adrelid, code FROM called JOIN pg_attrdef a ON (classid, objid) = ('pg_attrdef'::regclass, a.oid)
            UNION SELECT attrelid, code FROM keyway.domain_call JOIN pg_attribute ON atttypid = type) f (relation, code)
        UNION SELECT tgrelid, event, code FROM writing, called
              JOIN pg_trigger t ON (classid, objid) = ('pg_trigger'::regclass, t.oid) AND function <> tgfoid AND tgenabled <> 'D'
        UNION SELECT polrelid, 'use', code FROM called JOIN pg_policy p ON (classid, objid) = ('pg_policy'::regclass, p.oid)
        UNION SELECT ev_class, event, code FROM writing, called JOIN rule r ON (classid, objid) = ('pg_rewrite'::regclass, r.oid)
        UNION SELECT ev_class, event, format('TABLE %I', relname) FROM writing, rule r
              JOIN pg_depend d ON (d.classid, d.objid, d.refclassid) = ('pg_rewrite'::regclass, r.oid, 'pg_class'::regclass)
              JOIN pg_class o ON o.oid = d.refobjid WHERE o.oid <> ev_class
    ), reached (relation, event, code, is_sharded) AS (
        SELECT relation, event, code, relation IN (SELECT relation::oid FROM keyway.binding WHERE kind = 'sharded') FROM own
        UNION SELECT origin, cause, code, is_sharded FROM reached JOIN leads ON (target, effect) = (relation, event))
    SELECT relation, json_agg(json_build_object('on', event, 'code', code, 'is_sharded', is_sharded) ORDER BY code, event)
    FROM reached GROUP BY relation
$$;
