-- Materialized views over sharded tables. `exec::utility::fill` has the order of these steps.

-- Resetting an option that doesn't exist changes nothing. It keeps other refreshes out, and has this backend read the view's rule afresh.
CREATE OR REPLACE FUNCTION keyway.touch_view(view regclass) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format('ALTER MATERIALIZED VIEW %s RESET (keyway)', view);
END $$;

-- The view's query is about to run as `runner`. Postgres would run it as the owner, whose code must not gain another's rights.
CREATE OR REPLACE FUNCTION keyway.begin_refresh(view regclass, runner name) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM keyway.require_owner(view);
    PERFORM keyway.refuse(format('only its owner can refresh materialized view %s, which reads sharded tables', view),
                          format('Run SET ROLE %s first.', relowner::regrole))
    FROM pg_class WHERE oid = view AND pg_get_userbyid(relowner) <> runner;
    PERFORM keyway.touch_view(view);
END $$;

-- Only REFRESH can write a materialized view. So for its length, and unseen by other transactions, the view reads the staged rows.
CREATE OR REPLACE FUNCTION keyway.refresh(view regclass, is_concurrent boolean) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    original pg_node_tree := (SELECT ev_action FROM pg_rewrite WHERE ev_class = view);
BEGIN
    PERFORM keyway.require_owner(view);
    IF (SELECT count(DISTINCT ARRAY(SELECT ARRAY[atttypid::bigint, atttypmod] FROM pg_attribute WHERE attrelid = own AND attnum > 0 ORDER BY attnum))
        FROM unnest(ARRAY[view, to_regclass('pg_temp.keyway_rows')]) own) > 1 THEN
        PERFORM keyway.refuse(format('the staged rows don''t fit materialized view %s', view), 'Run REFRESH again.', '55000');
    END IF;
    CREATE TEMPORARY VIEW keyway_query AS TABLE pg_temp.keyway_rows;
    UPDATE pg_rewrite SET ev_action = (SELECT ev_action FROM pg_rewrite WHERE ev_class = to_regclass('pg_temp.keyway_query')) WHERE ev_class = view;
    PERFORM keyway.touch_view(view);
    EXECUTE format('REFRESH MATERIALIZED VIEW %s %s', CASE WHEN is_concurrent THEN 'CONCURRENTLY' END, view);
    UPDATE pg_rewrite SET ev_action = original WHERE ev_class = view;
    PERFORM keyway.touch_view(view);
    DROP VIEW pg_temp.keyway_query;
    DROP TABLE pg_temp.keyway_rows;
END $$;

-- For the caller's search path, with its constants exact.
CREATE OR REPLACE FUNCTION keyway.view_query(name text) RETURNS text LANGUAGE sql STABLE SET extra_float_digits = 3 SET datestyle = 'ISO'
RETURN (SELECT pg_get_viewdef(oid) FROM pg_class WHERE oid = to_regclass(name) AND relkind = 'm');

GRANT EXECUTE ON FUNCTION keyway.view_query, keyway.begin_refresh, keyway.refresh TO PUBLIC;
