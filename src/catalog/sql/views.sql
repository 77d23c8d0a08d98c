-- Materialized views over sharded tables. `exec::utility::fill` has the order of these steps.
--
-- Only REFRESH can write a materialized view. So its query is given a second branch, which takes the place of the first while the
-- setting `keyway.staged` names a table with the rows. Clients are shown the first alone.

-- IMMUTABLE, so that the first branch is not even planned then.
CREATE OR REPLACE FUNCTION keyway.is_staged() RETURNS boolean LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN (pg_catalog.current_setting('keyway.staged', true) OPERATOR(pg_catalog.<>) '') IS TRUE;
END $$;

CREATE OR REPLACE FUNCTION keyway.staged_rows() RETURNS SETOF record LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF pg_catalog.current_setting('keyway.staged', true) OPERATOR(pg_catalog.<>) '' THEN
        RETURN QUERY EXECUTE pg_catalog.format('TABLE %s', pg_catalog.current_setting('keyway.staged')::pg_catalog.oid::pg_catalog.regclass);
    END IF;
END $$;

-- A printed query without that branch. It keeps its WITH if a column has been renamed since.
CREATE OR REPLACE FUNCTION keyway.unwrap_view(printed text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN coalesce((
    SELECT CASE WHEN part[1] ~ ' AS ' THEN concat(part[1], part[2], part[3], part[4], ';')
                ELSE substr(regexp_replace(part[3], '(''[^'']*''|"[^"]*")|(\n) {16}', '\1\2', 'g'), 2) || ';' END
    FROM regexp_match(printed, '^( SELECT(?:[^("]|"[^"]*")*)([(] WITH "?keyway_query"? AS [(])(\n.*)(\n +[)]\n +SELECT(?:[^("]|"[^"]*")*[)] "?keyway_rows"?)\s+WHERE [(]?NOT "?keyway"?[.]"?is_staged') part
    WHERE part IS NOT NULL), printed);

CREATE OR REPLACE FUNCTION keyway.pg_get_viewdef(view oid) RETURNS text LANGUAGE sql STABLE RETURN keyway.unwrap_view(pg_catalog.pg_get_viewdef(view));
CREATE OR REPLACE FUNCTION keyway.pg_get_viewdef(view text) RETURNS text LANGUAGE sql STABLE RETURN keyway.unwrap_view(pg_catalog.pg_get_viewdef(view));
CREATE OR REPLACE FUNCTION keyway.pg_get_viewdef(view oid, pretty boolean) RETURNS text LANGUAGE sql STABLE
RETURN keyway.unwrap_view(pg_catalog.pg_get_viewdef(view, pretty));
CREATE OR REPLACE FUNCTION keyway.pg_get_viewdef(view text, pretty boolean) RETURNS text LANGUAGE sql STABLE
RETURN keyway.unwrap_view(pg_catalog.pg_get_viewdef(view, pretty));
CREATE OR REPLACE FUNCTION keyway.pg_get_viewdef(view oid, width integer) RETURNS text LANGUAGE sql STABLE
RETURN keyway.unwrap_view(pg_catalog.pg_get_viewdef(view, width));

CREATE OR REPLACE FUNCTION keyway.staging_query(view regclass) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT format('SELECT * FROM (WITH keyway_query AS (%s) TABLE keyway_query) keyway_rows WHERE NOT keyway.is_staged() '
                  'UNION ALL SELECT * FROM keyway.staged_rows() staged (%s)',
                  rtrim(keyway.pg_get_viewdef(view::oid), ';'),
                  string_agg(concat(quote_ident(attname), ' ', format_type(atttypid, atttypmod), ' COLLATE ' || nullif(attcollation, 0)::regcollation), ', ' ORDER BY attnum))
    FROM pg_attribute WHERE attrelid = view AND attnum > 0
$$;

CREATE OR REPLACE FUNCTION keyway.refresh_from(view regclass, staged regclass, is_concurrent boolean) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM set_config('keyway.staged', staged::oid::text, true);
    EXECUTE format('REFRESH MATERIALIZED VIEW %s %s', CASE WHEN is_concurrent THEN 'CONCURRENTLY' END, view);
    SET LOCAL search_path = pg_catalog, pg_temp;
    PERFORM set_config('keyway.staged', '', true);
END $$;

-- Makes it anew with this query, and with the rows and all else that it has.
CREATE OR REPLACE FUNCTION keyway.replace_view(own regclass, query text) RETURNS void LANGUAGE plpgsql SET check_function_bodies = off SET default_tablespace = '' AS $$
DECLARE
    class pg_class := (SELECT c FROM pg_class c WHERE oid = own);
    name text := own;
    aside text := 'keyway_former_' || own::oid;
    later jsonb := (SELECT jsonb_agg(f) FROM keyway.furnishings(own) f);
    item record;
BEGIN
    -- It may depend on two views that have been replaced.
    IF class.oid IS NULL THEN
        RETURN;
    END IF;
    PERFORM keyway.join_role(class.relowner, 'to refresh ' || name);
    EXECUTE format('CREATE SCHEMA %1$I; GRANT USAGE ON SCHEMA %1$I TO %2$s; ALTER MATERIALIZED VIEW %3$s SET SCHEMA %1$I', aside, class.relowner::regrole, own);
    PERFORM keyway.run_as(class.relowner, format('CREATE MATERIALIZED VIEW %s USING %I %s AS %s WITH NO DATA', name, (SELECT amname FROM pg_am WHERE oid = class.relam),
                                                 (SELECT format('TABLESPACE %I', spcname) FROM pg_tablespace WHERE oid = class.reltablespace), query));
    PERFORM keyway.revoke_grants(name::regclass);
    PERFORM keyway.refresh_from(name::regclass, own, false) WHERE class.relispopulated;
    FOR item IN SELECT * FROM jsonb_to_recordset(later) f (statement text, author oid) LOOP
        IF item.statement IS NULL THEN
            PERFORM keyway.refuse(format('materialized view %s has rights that another role than its owner has granted', name), 'Have its owner grant them.');
        ELSIF item.author IS NULL THEN
            EXECUTE item.statement;
        ELSE
            PERFORM keyway.run_as(item.author, item.statement);
        END IF;
    END LOOP;
    EXECUTE format('DROP MATERIALIZED VIEW %s; DROP SCHEMA %I', own, aside);
EXCEPTION WHEN dependent_objects_still_exist THEN
    PERFORM keyway.refuse(format('materialized view %s must be made anew before its first refresh, and its row type is in use', name),
                          'Refresh it once before anything uses its row type.');
END $$;

-- Gives whether it had to be replaced.
CREATE OR REPLACE FUNCTION keyway.allow_staging(view regclass) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF keyway.pg_get_viewdef(view::oid) <> pg_catalog.pg_get_viewdef(view) THEN
        RETURN false;
    END IF;
    PERFORM keyway.replace_view(view, keyway.staging_query(view));
    RETURN true;
END $$;

-- The view's query is about to run as `runner`. Postgres would run it as the owner, whose code must not gain another's rights.
CREATE OR REPLACE FUNCTION keyway.begin_refresh(view regclass, runner name) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM keyway.require_owner(view);
    PERFORM keyway.refuse(format('only its owner can refresh materialized view %s, which reads sharded tables', view),
                          format('Run SET ROLE %s first.', relowner::regrole))
    FROM pg_class WHERE oid = view AND pg_get_userbyid(relowner) <> runner;
    PERFORM keyway.join_role(relowner, 'to refresh ' || view) FROM pg_class WHERE oid = view;
    -- Resetting an option that doesn't exist changes nothing, and keeps other refreshes out.
    EXECUTE format('ALTER MATERIALIZED VIEW %s RESET (keyway)', view);
    RETURN keyway.allow_staging(view);
END $$;

CREATE OR REPLACE FUNCTION keyway.refresh(view regclass, is_concurrent boolean) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM keyway.require_owner(view);
    IF (SELECT count(DISTINCT ARRAY(SELECT ARRAY[atttypid::bigint, atttypmod] FROM pg_attribute WHERE attrelid = own AND attnum > 0 ORDER BY attnum))
        FROM unnest(ARRAY[view, to_regclass('pg_temp.keyway_rows')]) own) > 1 THEN
        PERFORM keyway.refuse(format('the staged rows don''t fit materialized view %s', view), 'Run REFRESH again.', '55000');
    END IF;
    PERFORM keyway.refresh_from(view, 'pg_temp.keyway_rows', is_concurrent);
    DROP TABLE pg_temp.keyway_rows;
END $$;

-- For the caller's search path, with its constants exact.
CREATE OR REPLACE FUNCTION keyway.view_query(name text) RETURNS text LANGUAGE sql STABLE SET extra_float_digits = 3 SET datestyle = 'ISO'
RETURN (SELECT keyway.pg_get_viewdef(oid) FROM pg_class WHERE oid = to_regclass(name) AND relkind = 'm');
