-- An extension's settings look like custom ones until its library is loaded.
CREATE OR REPLACE FUNCTION keyway.load_extensions() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    own oid;
BEGIN
    FOR own IN SELECT DISTINCT ON (probin) oid FROM pg_proc WHERE oid >= 16384 AND probin IS NOT NULL AND EXISTS (
        SELECT FROM pg_db_role_setting, unnest(setconfig) entry, split_part(entry, '=', 1) name
        WHERE name ~ '[.]' AND name !~ '^keyway[.]' AND pg_settings_get_flags(name) IS NULL
          AND setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database())))
    LOOP
        BEGIN
            -- Unlike LOAD, this needs no superuser.
            PERFORM fmgr_c_validator(own);
        EXCEPTION WHEN OTHERS THEN NULL; -- Then no session can use it either.
        END;
    END LOOP;
END $$;

-- Null if the control role may not read the server's files.
CREATE OR REPLACE FUNCTION keyway.configured(wanted text, built_in text) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((SELECT setting FROM pg_file_settings WHERE lower(name) = wanted AND error IS NULL ORDER BY seqno DESC LIMIT 1), built_in);
EXCEPTION WHEN insufficient_privilege THEN RETURN NULL;
END $$;

-- Newest first. Of those that were set through a proxy, any may be the role's present one.
CREATE OR REPLACE FUNCTION keyway.passwords(wanted oid) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF has_table_privilege('pg_authid', 'SELECT') THEN
        RETURN ARRAY(SELECT rolpassword FROM pg_authid WHERE oid = wanted AND rolpassword IS NOT NULL);
    END IF;
    RETURN ARRAY(SELECT verifier FROM keyway.verifier WHERE role_id = wanted ORDER BY set_at DESC);
END $$;

-- On home: what a new session of each of these roles starts from, in the form of `catalog::roles::Role`.
CREATE OR REPLACE FUNCTION keyway.describe_roles(names text[]) RETURNS text LANGUAGE sql STABLE AS $$
    WITH known AS MATERIALIZED (
        SELECT lower(name) AS name, source, reset_val, boot_val FROM pg_settings WHERE context = 'user'
    ), server AS MATERIALIZED (
        -- The defaults of this role or database hide some of the server's.
        SELECT name, CASE WHEN name IN (
            SELECT lower(split_part(entry, '=', 1)) FROM pg_db_role_setting, unnest(setconfig) entry
            WHERE setrole IN (0, quote_ident(session_user)::regrole) AND setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database())))
            OR source IN ('user', 'database', 'database user', 'global') THEN keyway.configured(name, boot_val) ELSE reset_val END AS value, changes_answers
        FROM known k, LATERAL (SELECT name IN (
            'timezone', 'datestyle', 'intervalstyle', 'timezone_abbreviations', 'search_path', 'extra_float_digits', 'bytea_output',
            'lc_monetary', 'lc_numeric', 'lc_time', 'default_text_search_config', 'xmloption', 'xmlbinary', 'array_nulls',
            'standard_conforming_strings', 'backslash_quote', 'transform_null_equals', 'quote_all_identifiers', 'row_security',
            'default_transaction_isolation', 'gin_fuzzy_search_limit')) own (changes_answers)
        WHERE changes_answers OR name IN (SELECT lower(split_part(entry, '=', 1)) FROM pg_db_role_setting, unnest(setconfig) entry))
    SELECT coalesce(jsonb_object_agg(wanted, jsonb_build_object(
        'oid', r.oid::bigint, 'login', hashtextextended(concat_ws(' ', r.oid, rolcanlogin, keyway.passwords(r.oid), rolvaliduntil < now(),
                                            has_database_privilege(r.oid, current_database(), 'CONNECT')), 0),
        'hides_password', NOT has_table_privilege('pg_authid', 'SELECT'),
        'overridden', (SELECT coalesce(jsonb_object_agg(name, value), '{}') FROM server WHERE value IS NOT NULL AND NOT changes_answers),
        'privileged', (SELECT coalesce(jsonb_object_agg(name, entry ORDER BY setrole, setdatabase), '{}')
                       FROM pg_db_role_setting, unnest(setconfig) entry, lower(split_part(entry, '=', 1)) name
                       WHERE setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database())) AND setrole IN (0, r.oid)
                         AND name <> ALL (chosen) AND name <> 'client_encoding'),
        'settings', settings, 'chosen', chosen)), '{}')::text
    FROM unnest(names) wanted LEFT JOIN pg_roles r ON rolname = wanted, LATERAL (
            SELECT jsonb_object_agg(name, value ORDER BY rank), coalesce(array_agg(DISTINCT name) FILTER (WHERE rank > 0), '{}') FROM (
                SELECT name, value, 0 FROM server WHERE value IS NOT NULL AND changes_answers
                UNION ALL
                -- Only a new connection takes on those that are left out below, and a change here has the pools open new ones.
                SELECT 'keyway.defaults', hashtext(string_agg(setconfig::text, ' ' ORDER BY setdatabase, setrole))::text, 0 FROM pg_db_role_setting
                WHERE setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database())) AND setrole IN (0, r.oid)
                HAVING count(*) > 0
                UNION ALL
                SELECT name, substr(entry, strpos(entry, '=') + 1), 1 + (setdatabase <> 0)::int + 2 * (setrole <> 0)::int
                FROM pg_db_role_setting, unnest(setconfig) entry, lower(split_part(entry, '=', 1)) name
                WHERE setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database())) AND setrole IN (0, r.oid)
                  AND (name IN (SELECT name FROM known) OR name ~ '[.]' AND pg_settings_get_flags(name) IS NULL)
                  -- At a login, a missing tablespace is an error, and a library's settings come before it is loaded.
                  AND name !~ '^client_encoding$|tablespace|^default_table_access_method$'
                  AND (name !~ '[.]' OR NOT EXISTS (SELECT FROM pg_db_role_setting WHERE setconfig::text ~ '_preload_libraries=')
                                        AND current_setting('session_preload_libraries') = '')) s (name, value, rank)) own (settings, chosen)
$$;

REVOKE ALL ON FUNCTION keyway.describe_roles, keyway.configured, keyway.passwords, keyway.load_extensions FROM PUBLIC;
