-- A machine that joins a running cluster. Only the control role calls these.

-- A stored setting as the end of ALTER ... SET. Each item of a list must be a literal of its own.
CREATE OR REPLACE FUNCTION keyway.setting_clause(entry text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT format('SET %I TO %s', name, CASE
        WHEN lower(name) IN ('search_path', 'temp_tablespaces', 'session_preload_libraries', 'local_preload_libraries')
        THEN (SELECT coalesce(string_agg(quote_literal(coalesce(replace(item[1], '""', '"'), item[2])), ', '), '''''')
              FROM regexp_matches(value, '"((?:[^"]|"")*)"|([^", ]+)', 'g') item)
        ELSE quote_literal(value) END)
    FROM split_part(entry, '=', 1) name, substr(entry, length(name) + 2) value
$$;

-- For an import: a stored setting of this database, or of a role in it. It runs with its caller's rights.
CREATE OR REPLACE FUNCTION keyway.set_default(who regrole, entry text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('ALTER %s DATABASE %I %s', 'ROLE ' || who || ' IN', current_database(), keyway.setting_clause(entry));
END $$;
GRANT EXECUTE ON FUNCTION keyway.set_default TO PUBLIC;

-- On home: the statements that give a server the roles that it lacks, and the memberships and rights to settings. `theirs` has its
-- roles, and those that it may not create. A statement that isn't required is about the control role itself.
CREATE OR REPLACE FUNCTION keyway.role_statements(theirs jsonb) RETURNS TABLE (statement text, is_required boolean) LANGUAGE sql STABLE AS $$
    WITH role AS (
        SELECT *, theirs -> 'roles' ? rolname AS is_present, rolname = current_user AS is_control FROM pg_roles r
        WHERE theirs -> 'roles' ? rolname OR NOT keyway.belongs_to_service(rolname) AND (
            NOT (rolsuper AND theirs -> 'barred' ? 'super' OR rolreplication AND theirs -> 'barred' ? 'replication'
                 OR rolbypassrls AND theirs -> 'barred' ? 'bypass')
            OR EXISTS (SELECT FROM pg_shdepend WHERE refobjid = r.oid AND dbid = (SELECT oid FROM pg_database WHERE datname = current_database()))))
    SELECT statement, is_required FROM (
        SELECT 1, concat_ws(' ', format('CREATE ROLE %I CONNECTION LIMIT %s PASSWORD %L', rolname, rolconnlimit,
                                         CASE WHEN has_table_privilege('pg_authid', 'SELECT') THEN (keyway.passwords(oid))[1] END),
                            'VALID UNTIL ' || quote_literal(to_json(rolvaliduntil) #>> '{}'),
                            CASE WHEN rolsuper THEN 'SUPERUSER' END, CASE WHEN NOT rolinherit THEN 'NOINHERIT' END,
                            CASE WHEN rolcreaterole THEN 'CREATEROLE' END, CASE WHEN rolcreatedb THEN 'CREATEDB' END,
                            CASE WHEN rolcanlogin THEN 'LOGIN' END, CASE WHEN rolreplication THEN 'REPLICATION' END,
                            CASE WHEN rolbypassrls THEN 'BYPASSRLS' END), true
        FROM role WHERE NOT is_present
        UNION ALL
        -- From Postgres 16, a membership has two more options and may be granted several times.
        SELECT 2, format('GRANT %s TO %s', roleid::regrole, member::regrole) || coalesce(' WITH ' || nullif(concat_ws(', ',
                      CASE WHEN bool_or(admin_option) AND NOT b.is_control THEN 'ADMIN OPTION' END,
                      'INHERIT ' || bool_or((to_jsonb(m) ->> 'inherit_option')::boolean),
                      'SET ' || bool_or((to_jsonb(m) ->> 'set_option')::boolean)), ''), ''), NOT b.is_control
        FROM pg_auth_members m JOIN role a ON a.oid = roleid JOIN role b ON b.oid = member
        WHERE NOT keyway.belongs_to_service(b.rolname) AND NOT theirs -> 'members' @> jsonb_build_array(jsonb_build_object(a.rolname, b.rolname))
        GROUP BY roleid, member, b.is_control
        UNION ALL
        SELECT 3, format('ALTER ROLE %s %s', setrole::regrole, keyway.setting_clause(entry)), true
        FROM pg_db_role_setting JOIN role ON oid = setrole, unnest(setconfig) entry WHERE setdatabase = 0 AND NOT is_present
        UNION ALL
        SELECT 4, format('GRANT %s ON PARAMETER %I TO %s %s', privilege_type, parname,
                         CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END,
                         CASE WHEN is_grantable THEN 'WITH GRANT OPTION' END), is_control IS NOT TRUE
        FROM pg_parameter_acl CROSS JOIN aclexplode(paracl) LEFT JOIN role r ON r.oid = grantee
        WHERE grantee = 0 OR NOT rolsuper AND NOT keyway.belongs_to_service(rolname)
    ) s (stage, statement, is_required) ORDER BY stage
$$;

-- On home: the statements that give `target` this database's owner, grants and settings. `theirs`
-- has the other server's settings; those that would change an answer are overridden.
CREATE OR REPLACE FUNCTION keyway.database_statements(target text, theirs jsonb) RETURNS SETOF text
LANGUAGE sql STABLE AS $$
    WITH here AS (SELECT * FROM pg_database WHERE datname = current_database())
    SELECT statement FROM (
        SELECT 1, format('ALTER DATABASE %1$I OWNER TO %2$s; REVOKE ALL ON DATABASE %1$I FROM PUBLIC', target, datdba::regrole)
        FROM here
        UNION ALL
        SELECT 2, format('GRANT %s ON DATABASE %I TO %s %s', privilege_type, target,
                         CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END,
                         CASE WHEN is_grantable THEN 'WITH GRANT OPTION' END)
        FROM here, aclexplode(coalesce(datacl, acldefault('d', datdba)))
        UNION ALL
        SELECT 3, format('ALTER DATABASE %I SET %I TO %L', target, name, reset_val) FROM pg_settings
        WHERE name IN ('TimeZone', 'DateStyle', 'IntervalStyle', 'bytea_output', 'extra_float_digits', 'lc_monetary',
                       'lc_numeric', 'lc_time', 'default_text_search_config')
          AND source NOT IN ('user', 'database user') AND reset_val IS DISTINCT FROM theirs ->> name
        UNION ALL
        SELECT 4, CASE setrole WHEN 0 THEN 'ALTER' ELSE format('ALTER ROLE %s IN', setrole::regrole) END
                  || format(' DATABASE %I %s', target, keyway.setting_clause(entry))
        FROM here JOIN pg_db_role_setting ON setdatabase = here.oid, unnest(setconfig) entry
    ) s (stage, statement) ORDER BY stage
$$;

-- On home: a share of the sequences that no machine has. If there is none, the largest is halved.
-- Home's goes last, since the values of keys are drawn there.
CREATE OR REPLACE FUNCTION keyway.spare_share() RETURNS keyway.sequence_share LANGUAGE sql AS $$
    LOCK TABLE keyway.sequence_share IN EXCLUSIVE MODE;
    WITH halved AS (
        UPDATE keyway.sequence_share SET slots = slots * 2
        WHERE NOT EXISTS (SELECT FROM keyway.sequence_share WHERE machine_id IS NULL) AND machine_id = (
            SELECT id FROM keyway.machine JOIN keyway.sequence_share ON machine_id = id
            WHERE state <> 'leaving' ORDER BY slots, is_home, id LIMIT 1)
        RETURNING slot, slots)
    INSERT INTO keyway.sequence_share SELECT slot + slots / 2, slots, NULL FROM halved;
    SELECT * FROM keyway.sequence_share WHERE machine_id IS NULL ORDER BY slots, slot LIMIT 1;
$$;

-- The sequences that still count as they did before this machine's share was halved.
CREATE OR REPLACE FUNCTION keyway.wide_sequences() RETURNS SETOF regclass LANGUAGE sql STABLE AS $$
    SELECT relation FROM keyway.sequence JOIN pg_sequence ON seqrelid = relation, keyway.identity
    WHERE interleaved AND increment <> step::numeric * sequence_slots
$$;

CREATE OR REPLACE FUNCTION keyway.narrow_sequence(target regclass) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    usual_role text := keyway.set_replication_role('replica');
    state keyway.sequence := (SELECT s FROM keyway.sequence s WHERE relation = target);
    options pg_sequence := (SELECT q FROM pg_sequence q WHERE seqrelid = target);
    here record;
BEGIN
    state.increment := state.step * (SELECT sequence_slots FROM keyway.identity);
    PERFORM keyway.set_increment(target, state.increment, options.seqcycle);
    SELECT * INTO here FROM keyway.read_sequence(target, state.step);
    IF here.called THEN
        -- It stays called: that is how a later change of increment knows that it has given values.
        PERFORM setval(target, least(greatest(keyway.own_value(state, here.last), options.seqmin), options.seqmax)::bigint);
    ELSE
        PERFORM keyway.move_sequence(target, keyway.aligned_position(state, NULL));
    END IF;
    PERFORM keyway.remember_sequence(state), keyway.set_replication_role(usual_role);
END $$;

-- For `raise_sequences`: each interleaved sequence's first value beyond all that it has given here.
CREATE OR REPLACE FUNCTION keyway.sequence_positions() RETURNS jsonb LANGUAGE sql AS $$
    SELECT coalesce(jsonb_object_agg(relation::text, (keyway.read_sequence(relation, step)).next), '{}')
    FROM keyway.sequence JOIN pg_sequence ON seqrelid = relation WHERE interleaved
$$;

-- On home: what every machine holds of the catalog, for `settle_in`.
CREATE OR REPLACE FUNCTION keyway.welcome() RETURNS jsonb LANGUAGE sql AS $$
    SELECT jsonb_build_object(
        'rule', (SELECT jsonb_agg(r) FROM keyway.rule r),
        'function_rule', (SELECT jsonb_agg(r) FROM keyway.function_rule r),
        'index_rule', (SELECT jsonb_agg(r) FROM keyway.index_rule r), 'indexes', keyway.wanted_indexes(),
        'trusted_column', (SELECT jsonb_agg(r) FROM keyway.trusted_column r),
        'admin', (SELECT jsonb_agg(a) FROM keyway.admin a),
        'signpost', (SELECT jsonb_agg(s) FROM keyway.signpost s),
        'schema_version', keyway.schema_version(),
        'sequences', (
            SELECT coalesce(jsonb_agg(jsonb_build_object(
                'name', relation::text, 'state', to_jsonb(s) - 'relation', 'cycles', seqcycle, 'regrouped', false,
                'next', (keyway.read_sequence(relation, step)).next)), '[]')
            FROM keyway.sequence s JOIN pg_sequence ON seqrelid = relation))
$$;

-- On a newcomer that has home's schema. Reconciling turns home's guards and sequences into a copy's.
CREATE OR REPLACE FUNCTION keyway.settle_in(welcome jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    name text;
BEGIN
    FOREACH name IN ARRAY ARRAY['rule', 'function_rule', 'index_rule', 'trusted_column', 'admin', 'signpost'] LOOP
        EXECUTE format('INSERT INTO keyway.%1$I SELECT * FROM jsonb_populate_recordset(NULL::keyway.%1$I, $1)', name)
        USING nullif(welcome -> name, 'null');
    END LOOP;
    INSERT INTO keyway.schema_change (changes) VALUES ((welcome ->> 'schema_version')::bigint);
    PERFORM keyway.reconcile(keyway.seal('reconcile', jsonb_build_object(
        'sequences', welcome -> 'sequences', 'indexes', welcome -> 'indexes')));
END $$;

-- On a newcomer. Drops the checks that home's old reference rows may fail, and returns the
-- statements that put them back.
CREATE OR REPLACE FUNCTION keyway.lift_unvalidated_checks() RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    item record;
    restore text := '';
BEGIN
    FOR item IN
        SELECT relation, conname, pg_get_constraintdef(c.oid) AS definition
        FROM keyway.binding JOIN pg_constraint c ON conrelid = relation
        WHERE kind = 'reference' AND contype IN ('c', 'n') AND NOT convalidated AND coninhcount = 0
    LOOP
        EXECUTE format('ALTER TABLE %s DROP CONSTRAINT %I', item.relation, item.conname);
        restore := restore || format('ALTER TABLE %s ADD CONSTRAINT %I %s;', item.relation, item.conname, item.definition);
    END LOOP;
    RETURN restore;
END $$;

-- On a newcomer. Adds rows to a copy as its owner, the way that shipped changes arrive; with null
-- rows, empties it.
CREATE OR REPLACE FUNCTION keyway.load_rows(target text, new_rows text[]) RETURNS void LANGUAGE sql AS $$
    SELECT keyway.apply_changes(keyway.seal('changes', jsonb_agg(
        jsonb_build_array(target, CASE WHEN new_rows IS NULL THEN 'CLEAR' ELSE 'REFILL' END, '', new_row))))
    FROM unnest(coalesce(new_rows, '{""}')) new_row
$$;

REVOKE ALL ON FUNCTION keyway.setting_clause, keyway.role_statements, keyway.database_statements, keyway.spare_share,
    keyway.wide_sequences, keyway.narrow_sequence, keyway.sequence_positions, keyway.welcome, keyway.settle_in,
    keyway.lift_unvalidated_checks, keyway.load_rows FROM PUBLIC;
