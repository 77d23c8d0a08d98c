-- What each machine tells `exec::monitor`, and the stand-ins that are given the whole cluster's answer as `facts`.

CREATE OR REPLACE FUNCTION keyway.ask_proxies(new_id bigint, asker text, text text) RETURNS bigint LANGUAGE sql AS $$
    DELETE FROM keyway.question WHERE ctid = ANY (ARRAY(SELECT ctid FROM keyway.question WHERE asked_at < now() - interval '10 s' FOR UPDATE SKIP LOCKED));
    WITH asked AS (INSERT INTO keyway.question (id, proxy, question) SELECT new_id, proxy, text FROM keyway.activity
                   WHERE proxy <> asker AND expires_at > now() RETURNING pg_notify('keyway_catalog', ''))
    SELECT count(*) FROM asked;
$$;

-- In the form of `exec::monitor::activity::Report`. Objects of this database also go by their names, since each machine has its own OIDs.
CREATE OR REPLACE FUNCTION keyway.backends(wants_locks boolean) RETURNS text LANGUAGE sql AS $$
    SELECT json_build_object(
        'backends', ARRAY(
            SELECT json_build_object(
                'pid', pid, 'started', coalesce(keyway.microseconds(backend_start), 0), 'is_in_database', is_here,
                'row', to_jsonb(a) || CASE WHEN is_here THEN jsonb_build_object('datname', ''::text) ELSE '{}' END,
                'blockers', CASE wait_event_type WHEN 'Lock' THEN pg_blocking_pids(pid) ELSE '{}' END,
                'is_spare', (pid = pg_backend_pid() OR state = 'idle' AND (usename = session_user AND application_name ~ '^keyway '
                             OR (pid, backend_start) IN (SELECT pid, started FROM keyway.backend))) IS TRUE)
            FROM pg_stat_activity a, LATERAL (SELECT (datname = current_database()) IS TRUE) own (is_here)),
        'locks', ARRAY(
            SELECT to_jsonb(l) || jsonb_build_object('datname', CASE WHEN d.oid IS NOT NULL THEN '' END,
                                                     'relation_name', CASE WHEN c.oid IS NOT NULL THEN ARRAY[nspname, relname] END)
            FROM pg_locks l LEFT JOIN pg_database d ON (d.oid, datname) = (l.database, current_database())
            LEFT JOIN (pg_class c JOIN pg_namespace n ON n.oid = relnamespace) ON c.oid = relation AND d.oid IS NOT NULL
            WHERE wants_locks AND (nspname IS DISTINCT FROM 'keyway' OR NOT granted)))::text
$$;

-- In the form of `exec::monitor::activity::Rights`, by role. The server's own processes have none.
CREATE OR REPLACE FUNCTION keyway.rights_over_roles() RETURNS text LANGUAGE sql STABLE
RETURN (SELECT keyway.portable(json_object_agg(name, json_build_object(
        'oid', oid, 'may_see', is_own OR pg_has_role('pg_read_all_stats', 'USAGE'),
        'may_cancel', may_signal AND has_function_privilege('pg_catalog.pg_cancel_backend(integer)', 'EXECUTE'),
        'may_terminate', may_signal AND has_function_privilege('pg_catalog.pg_terminate_backend(integer, bigint)', 'EXECUTE'))))
    FROM (SELECT rolname, oid::bigint, rolsuper, pg_has_role(oid, 'USAGE') FROM pg_roles
          UNION ALL SELECT '', 0, true, false) r (name, oid, is_super, is_own),
         -- A pooled connection's is_superuser is as old as the connection.
         LATERAL (SELECT rolsuper OR NOT is_super AND (is_own OR pg_has_role('pg_signal_backend', 'USAGE'))
                  FROM pg_roles WHERE rolname = current_user) caller (may_signal));

-- A row of a view, with this machine's OIDs for the objects that it names. An empty `datname` stands for this database.
CREATE OR REPLACE FUNCTION keyway.with_own_oids(item jsonb) RETURNS jsonb LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF item ->> 'datname' IS NOT NULL THEN
        item := item || coalesce((SELECT jsonb_build_object('datname', datname, 'datid', oid, 'database', oid, 'dbid', oid) FROM pg_database
                                  WHERE datname = coalesce(nullif(item ->> 'datname', ''), current_database())::name), '{}');
    END IF;
    IF item ->> 'usename' IS NOT NULL THEN
        item := item || (SELECT jsonb_build_object('usesysid', own, 'userid', own) FROM CAST(to_regrole(quote_ident(item ->> 'usename')) AS oid) own);
    END IF;
    IF item ->> 'relation_name' IS NOT NULL THEN
        item := item || jsonb_build_object('relation', (
            SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
            WHERE (nspname, relname) = ((item #>> '{relation_name,0}')::name, (item #>> '{relation_name,1}')::name)));
    END IF;
    RETURN item;
END $$;

CREATE OR REPLACE FUNCTION keyway.pg_backend_pid(facts jsonb) RETURNS integer LANGUAGE sql STABLE RETURN facts::integer;

CREATE OR REPLACE FUNCTION keyway.pg_blocking_pids(facts jsonb, pid integer) RETURNS integer[] LANGUAGE sql STABLE STRICT
RETURN ARRAY(SELECT jsonb_array_elements(facts -> pid::text)::integer);

CREATE OR REPLACE FUNCTION keyway.note_signal(facts jsonb, pid integer, verb text) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT facts ? pid::text THEN
        RAISE WARNING 'PID % is not a PostgreSQL backend process', pid;
        RETURN false;
    ELSIF facts -> pid::text -> ('may_' || verb) = 'false' THEN
        RAISE insufficient_privilege USING MESSAGE = format('permission denied to %s process', verb),
            DETAIL = 'That takes the rights of its role or of pg_signal_backend. Only a superuser may signal a superuser''s.';
    END IF;
    PERFORM set_config('keyway.signals', concat(current_setting('keyway.signals', true), ' ', verb, ':', pid), true);
    RETURN true;
END $$;

CREATE OR REPLACE FUNCTION keyway.pg_cancel_backend(facts jsonb, pid integer) RETURNS boolean LANGUAGE sql STRICT
RETURN keyway.note_signal(facts, pid, 'cancel');
CREATE OR REPLACE FUNCTION keyway.pg_terminate_backend(facts jsonb, pid integer, timeout bigint DEFAULT 0) RETURNS boolean LANGUAGE sql STRICT
RETURN keyway.note_signal(facts, pid, 'terminate');

-- `facts` has the names of the cluster's slots.
CREATE OR REPLACE FUNCTION keyway.pg_drop_replication_slot(facts jsonb, wanted name) RETURNS void LANGUAGE plpgsql STRICT AS $$
BEGIN
    IF facts ? wanted THEN
        PERFORM set_config('keyway.signals', concat(current_setting('keyway.signals', true), ' drop:', wanted), true);
    ELSE
        PERFORM pg_catalog.pg_drop_replication_slot(wanted);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION keyway.take_signals() RETURNS text LANGUAGE sql
RETURN current_setting('keyway.signals', true) || set_config('keyway.signals', '', true);

-- The sharded tables and their indexes.
CREATE OR REPLACE FUNCTION keyway.sharded_relations() RETURNS TABLE (oid oid, name text)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT own, own::regclass::text FROM keyway.binding, LATERAL (
        SELECT relation::oid UNION ALL SELECT indexrelid FROM pg_index WHERE indrelid = relation) parts (own) WHERE kind = 'sharded'
$$;

-- These four give rows in the form of `exec::monitor::totals::Row`.
CREATE OR REPLACE FUNCTION keyway.sharded_sizes(names text[]) RETURNS text LANGUAGE sql
RETURN (SELECT keyway.portable(json_agg(json_build_object(
        'name', name, 'oid', oid, 'main', pg_relation_size(oid), 'fsm', pg_relation_size(oid, 'fsm'), 'vm', pg_relation_size(oid, 'vm'),
        'of_table', pg_table_size(oid), 'of_indexes', pg_indexes_size(oid))))
    FROM keyway.sharded_relations() WHERE names IS NULL OR oid IN (SELECT to_regclass(unnest(names))));

CREATE OR REPLACE FUNCTION keyway.database_size() RETURNS text LANGUAGE sql
RETURN (SELECT json_agg(json_build_object('name', '', 'oid', oid, 'bytes', pg_database_size(oid))) FROM pg_database WHERE datname = current_database());

CREATE OR REPLACE FUNCTION keyway.sharded_counters(view name, key name, OUT list text) LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET TimeZone = UTC AS $$
BEGIN
    EXECUTE format('SELECT keyway.portable(json_agg(jsonb_build_object(''name'', s.name, ''oid'', s.oid) || ('
                   '    SELECT jsonb_object_agg(key, value) FROM jsonb_each(to_jsonb(own)) WHERE key ~ $1))) '
                   'FROM %I own JOIN keyway.sharded_relations() s ON s.oid = own.%I', view, key)
    INTO list USING CASE view WHEN 'pg_class' THEN '^rel(pages|tuples|allvisible)$' ELSE '_' END;
END $$;

CREATE OR REPLACE FUNCTION keyway.statement_counters(view regclass, OUT list text) LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('SELECT keyway.portable(json_agg(to_jsonb(own) || jsonb_build_object(''datname'', '''', ''usename'', pg_get_userbyid(userid), '
                   '    ''name'', concat_ws('' '', userid::regrole, toplevel, query)))) '
                   'FROM %s own WHERE dbid = (SELECT oid FROM pg_database WHERE datname = current_database())', view) INTO list;
END $$;

CREATE OR REPLACE FUNCTION keyway.pg_relation_size(facts jsonb, relation regclass, fork text DEFAULT 'main') RETURNS bigint LANGUAGE sql STRICT
RETURN coalesce(CASE WHEN fork IN ('main', 'fsm', 'vm') THEN (facts -> relation::oid::text -> fork)::bigint END, pg_catalog.pg_relation_size(relation, fork));
CREATE OR REPLACE FUNCTION keyway.pg_table_size(facts jsonb, relation regclass) RETURNS bigint LANGUAGE sql STRICT
RETURN coalesce((facts -> relation::oid::text -> 'of_table')::bigint, pg_catalog.pg_table_size(relation));
CREATE OR REPLACE FUNCTION keyway.pg_indexes_size(facts jsonb, relation regclass) RETURNS bigint LANGUAGE sql STRICT
RETURN coalesce((facts -> relation::oid::text -> 'of_indexes')::bigint, pg_catalog.pg_indexes_size(relation));
CREATE OR REPLACE FUNCTION keyway.pg_total_relation_size(facts jsonb, relation regclass) RETURNS bigint LANGUAGE sql STRICT
RETURN keyway.pg_table_size(facts, relation) + keyway.pg_indexes_size(facts, relation);
CREATE OR REPLACE FUNCTION keyway.pg_database_size(facts jsonb, id oid) RETURNS bigint LANGUAGE sql STRICT
RETURN coalesce((facts -> id::text -> 'bytes')::bigint, pg_catalog.pg_database_size(id));
CREATE OR REPLACE FUNCTION keyway.pg_database_size(facts jsonb, name name) RETURNS bigint LANGUAGE sql STRICT
RETURN coalesce((SELECT (facts -> oid::text -> 'bytes')::bigint FROM pg_database WHERE datname = name), pg_catalog.pg_database_size(name));

REVOKE ALL ON FUNCTION keyway.ask_proxies, keyway.backends FROM PUBLIC;
GRANT EXECUTE ON FUNCTION keyway.rights_over_roles, keyway.with_own_oids, keyway.pg_backend_pid, keyway.pg_blocking_pids, keyway.note_signal,
    keyway.pg_cancel_backend, keyway.pg_terminate_backend, keyway.pg_drop_replication_slot, keyway.take_signals, keyway.sharded_relations, keyway.sharded_sizes,
    keyway.database_size, keyway.sharded_counters, keyway.statement_counters, keyway.pg_relation_size, keyway.pg_table_size,
    keyway.pg_indexes_size, keyway.pg_total_relation_size, keyway.pg_database_size(jsonb, oid), keyway.pg_database_size(jsonb, name) TO PUBLIC;
