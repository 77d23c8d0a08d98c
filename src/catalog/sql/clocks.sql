-- The transaction's one time. These stand in for Postgres's own functions, in statements and in stored expressions.

CREATE OR REPLACE FUNCTION keyway.now() RETURNS timestamptz LANGUAGE sql STABLE PARALLEL SAFE
RETURN coalesce(nullif(current_setting('keyway.now', true), '')::timestamptz, pg_catalog.now());

CREATE OR REPLACE FUNCTION keyway.transaction_timestamp() RETURNS timestamptz LANGUAGE sql STABLE PARALLEL SAFE
RETURN keyway.now();
CREATE OR REPLACE FUNCTION keyway.statement_timestamp() RETURNS timestamptz LANGUAGE sql STABLE PARALLEL SAFE
RETURN current_setting('keyway.statement_time')::timestamptz;
CREATE OR REPLACE FUNCTION keyway."current_timestamp"() RETURNS timestamptz LANGUAGE sql STABLE PARALLEL SAFE
RETURN keyway.now();
CREATE OR REPLACE FUNCTION keyway."current_date"() RETURNS date LANGUAGE sql STABLE PARALLEL SAFE
RETURN keyway.now()::date;
CREATE OR REPLACE FUNCTION keyway."current_time"() RETURNS timetz LANGUAGE sql STABLE PARALLEL SAFE
RETURN keyway.now()::timetz;
CREATE OR REPLACE FUNCTION keyway."localtime"() RETURNS time LANGUAGE sql STABLE PARALLEL SAFE
RETURN keyway.now()::time;
CREATE OR REPLACE FUNCTION keyway."localtimestamp"() RETURNS timestamp LANGUAGE sql STABLE PARALLEL SAFE
RETURN keyway.now()::timestamp;

CREATE OR REPLACE FUNCTION keyway."current_timestamp"(digits integer) RETURNS timestamptz LANGUAGE sql STABLE PARALLEL SAFE
RETURN pg_catalog.timestamptz(keyway.now(), least(digits, 6));
CREATE OR REPLACE FUNCTION keyway."current_time"(digits integer) RETURNS timetz LANGUAGE sql STABLE PARALLEL SAFE
RETURN pg_catalog.timetz(keyway."current_time"(), least(digits, 6));
CREATE OR REPLACE FUNCTION keyway."localtime"(digits integer) RETURNS time LANGUAGE sql STABLE PARALLEL SAFE
RETURN pg_catalog.time(keyway."localtime"(), least(digits, 6));
CREATE OR REPLACE FUNCTION keyway."localtimestamp"(digits integer) RETURNS timestamp LANGUAGE sql STABLE PARALLEL SAFE
RETURN pg_catalog.timestamp(keyway."localtimestamp"(), least(digits, 6));

CREATE OR REPLACE FUNCTION keyway.clock_names() RETURNS name[] LANGUAGE sql IMMUTABLE
RETURN '{now,transaction_timestamp,current_timestamp,current_date,current_time,localtime,localtimestamp}'::name[];

-- A printed expression with the stand-ins for Postgres's own functions, or the other way round.
CREATE OR REPLACE FUNCTION keyway.swap_clocks(printed text, to_stand_ins boolean) RETURNS text
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF printed !~ (CASE WHEN to_stand_ins THEN '(now|transaction_timestamp)[(]|CURRENT_[DT]|LOCALTIME' ELSE 'keyway"?[.]' END) THEN
        RETURN printed;
    END IF;
    printed := CASE WHEN to_stand_ins THEN printed ELSE keyway.unwrap_check(printed) END;
    RETURN (WITH clock (own, stand_in) AS (
        SELECT CASE WHEN name !~ '^(current|local)' THEN name || '()' ELSE upper(name) || coalesce('(' || digits || ')', '') END,
               format('keyway."%s"(%s)', name, digits)
        FROM unnest(keyway.clock_names()) name, unnest('{NULL,0,1,2,3,4,5,6}'::integer[]) digits WHERE digits IS NULL OR name ~ '^(current|local)')
    SELECT string_agg(coalesce(CASE WHEN to_stand_ins THEN stand_in ELSE own END, token[1]), '' ORDER BY place)
    FROM regexp_matches(printed, '''[^'']*''|(?:[[:alnum:]_$.]|"[^"]*")+(?:[(][0-9]*[)])?|.', 'g') WITH ORDINALITY t (token, place)
    LEFT JOIN clock ON CASE WHEN to_stand_ins THEN own = token[1]
                            ELSE replace(token[1], '"', '') = replace(stand_in, '"', '') END);
END $$;

-- Whether a stored expression may call one of Postgres's own: now, transaction_timestamp, or one that is a keyword.
CREATE OR REPLACE FUNCTION keyway.reads_own_clock(tree text) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN tree ~ ':funcid (1299|2647) |SQLVALUEFUNCTION :op [0-8] ';

-- No statement can be rewritten to give a policy, check, rule or trigger's condition the transaction's time, so those
-- themselves are. That may run their functions, so it is done with the rights of whoever made them.
CREATE OR REPLACE FUNCTION keyway.store_one_time(scope oid[], has_domains boolean) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    item record;
BEGIN
    FOR item IN
        WITH stored (class, object, writer, owner, printed, statement, validation, state) AS (
            SELECT p.tableoid, p.oid, p.xmin, relowner, pg_get_expr(tree, polrelid), ARRAY[format('ALTER POLICY %I ON %s %s (', polname, polrelid::regclass, clause), ')'], NULL, NULL
            FROM pg_policy p JOIN pg_class c ON c.oid = polrelid, LATERAL (VALUES ('USING', polqual), ('WITH CHECK', polwithcheck)) own (clause, tree)
            WHERE polrelid = ANY (scope) AND keyway.reads_own_clock(tree::text)
            UNION ALL
            SELECT k.tableoid, k.oid, k.xmin, owner, regexp_replace(pg_get_constraintdef(k.oid), ' NOT VALID$', ''),
                   ARRAY[format('ALTER %1$s DROP CONSTRAINT %2$I; ALTER %1$s ADD CONSTRAINT %2$I ', subject, conname),
                         format(' NOT VALID; COMMENT ON CONSTRAINT %I ON %s IS %L', conname, regexp_replace(subject, '^TABLE ', ''), obj_description(k.oid, 'pg_constraint'))],
                   CASE WHEN convalidated THEN format('ALTER %s VALIDATE CONSTRAINT %I', subject, conname) END, NULL
            FROM (SELECT tableoid, xmin, * FROM pg_constraint WHERE conrelid = ANY (scope)
                  UNION ALL SELECT tableoid, xmin, * FROM pg_constraint WHERE has_domains AND contypid >= 16384) k, LATERAL (
                SELECT 'TABLE ' || oid::regclass, relowner FROM pg_class WHERE oid = conrelid AND relpersistence <> 't'
                UNION ALL SELECT 'DOMAIN ' || oid::regtype, typowner FROM pg_type WHERE oid = contypid) own (subject, owner)
            WHERE contype = 'c' AND coninhcount = 0 AND keyway.reads_own_clock(conbin::text)
            UNION ALL
            SELECT r.tableoid, r.oid, r.xmin, relowner, substr(pg_get_ruledef(r.oid), 7), '{"CREATE OR REPLACE",""}', NULL, NULL
            FROM pg_rewrite r JOIN pg_class c ON c.oid = ev_class
            WHERE ev_class = ANY (scope) AND ev_type <> '1' AND keyway.reads_own_clock(concat(ev_qual, ev_action))
            UNION ALL
            SELECT t.tableoid, t.oid, t.xmin, relowner, substr(pg_get_triggerdef(t.oid), 7),
                   CASE WHEN tgconstraint = 0 THEN '{"CREATE OR REPLACE",""}' ELSE ARRAY[format('DROP TRIGGER %I ON %s; CREATE', tgname, tgrelid::regclass), ''] END, NULL,
                   format('SELECT keyway.switch_trigger(%s, %L, %L)', tgrelid, tgname, nullif(tgenabled, 'O'))
            FROM pg_trigger t JOIN pg_class c ON c.oid = tgrelid
            WHERE tgrelid = ANY (scope) AND tgparentid = 0 AND keyway.reads_own_clock(tgqual::text))
        SELECT statement[1] || CASE class WHEN 'pg_constraint'::regclass THEN keyway.wrap_check(swapped) ELSE swapped END || statement[2] AS statement,
               validation, CASE WHEN state !~ 'NULL[)]$' THEN state END AS state,
               CASE WHEN keyway.is_own_version(writer) AND keyway.caller() <> current_user AND pg_has_role(keyway.caller(), owner, 'USAGE')
                    THEN quote_ident(keyway.caller())::regrole ELSE owner::regrole END AS author
        FROM stored, keyway.swap_clocks(printed, true) swapped WHERE swapped <> printed
    LOOP
        PERFORM keyway.run_as(item.author, item.statement);
        EXECUTE coalesce(item.state, '');
        BEGIN
            PERFORM keyway.run_as(item.author, item.validation) WHERE item.validation IS NOT NULL;
        -- Time has passed since an old check was validated. Postgres can't validate a domain that is in an array.
        EXCEPTION WHEN check_violation OR feature_not_supported THEN
        END;
    END LOOP;
END $$;

-- These show such an object as it was given.
CREATE OR REPLACE FUNCTION keyway.pg_get_expr(tree pg_node_tree, relation oid, pretty boolean DEFAULT false) RETURNS text LANGUAGE sql STABLE
RETURN keyway.swap_clocks(pg_catalog.pg_get_expr(tree, relation, pretty), false);
CREATE OR REPLACE FUNCTION keyway.pg_get_constraintdef(object oid, pretty boolean DEFAULT false) RETURNS text LANGUAGE sql STABLE
RETURN keyway.swap_clocks(pg_catalog.pg_get_constraintdef(object, pretty), false);
CREATE OR REPLACE FUNCTION keyway.pg_get_triggerdef(object oid, pretty boolean DEFAULT false) RETURNS text LANGUAGE sql STABLE
RETURN regexp_replace(keyway.swap_clocks(pg_catalog.pg_get_triggerdef(object, pretty), false), ' WHEN [(]"?keyway"?[.]"?fires_here"?[(][)][)]', '');
CREATE OR REPLACE FUNCTION keyway.pg_get_ruledef(object oid, pretty boolean DEFAULT false) RETURNS text LANGUAGE sql STABLE
RETURN keyway.swap_clocks(pg_catalog.pg_get_ruledef(object, pretty), false);

DO $$ BEGIN
    EXECUTE (SELECT format('GRANT EXECUTE ON FUNCTION %s TO PUBLIC', string_agg(oid::regprocedure::text, ', ')) FROM pg_proc
             WHERE pronamespace = 'keyway'::regnamespace AND proname = ANY (keyway.clock_names() || '{statement_timestamp,clock_names,swap_clocks,
                 pg_get_expr,pg_get_constraintdef,pg_get_triggerdef,pg_get_ruledef}'));
END $$;
