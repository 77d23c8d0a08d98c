-- What a session carries from machine to machine, such as its sequence values. The proxy puts
-- these functions in place of Postgres's own; with the same names, they give columns the same names.

CREATE OR REPLACE FUNCTION keyway.sequence_names() RETURNS text[]
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off AS $$
    SELECT ARRAY(SELECT (pg_identify_object(c.tableoid, c.oid, 0)).identity FROM pg_sequence JOIN pg_class c ON c.oid = seqrelid
                 WHERE relnamespace <> 'keyway'::regnamespace)
$$;

-- This connection's currval of the named sequences, or with null of all, and under '' its lastval. It follows a client's
-- statement, in its transaction, so it must not fail.
-- A search_path of its own would double its cost, so it qualifies every name and uses no operator.
CREATE OR REPLACE FUNCTION keyway.drawn(names text[], is_last_try boolean DEFAULT false) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    item pg_catalog.text;
    drawn pg_catalog.jsonb;
BEGIN
    BEGIN
        -- The usual case, in one expression: each costs a transaction its set-up.
        IF names[2] IS NULL AND names[1] IS NOT NULL THEN
            RETURN pg_catalog.json_build_object('', pg_catalog.lastval(), names[1], pg_catalog.currval(names[1]::pg_catalog.regclass));
        END IF;
    EXCEPTION WHEN OTHERS THEN
    END;
    BEGIN
        drawn := pg_catalog.jsonb_build_object('', pg_catalog.lastval());
    EXCEPTION WHEN OTHERS THEN
        drawn := '{}';
    END;
    IF names IS NULL THEN
        names := keyway.sequence_names();
    END IF;
    FOREACH item IN ARRAY names LOOP
        BEGIN
            drawn := pg_catalog.jsonb_concat(drawn, pg_catalog.jsonb_build_object(item, pg_catalog.currval(item::pg_catalog.regclass)));
        EXCEPTION
            WHEN insufficient_privilege THEN
                CONTINUE WHEN is_last_try;
                RETURN keyway.drawn_without_rights(names);
            WHEN OTHERS THEN NULL;
        END;
    END LOOP;
    RETURN drawn;
END $$;

-- A role needs no right on an identity column's sequence to draw from it.
CREATE OR REPLACE FUNCTION keyway.drawn_without_rights(names text[]) RETURNS text
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp RETURN keyway.drawn(names, true);

-- What the proxy kept for the session of a sequence, or under '' of the last. See `exec::sequences`.
CREATE OR REPLACE FUNCTION keyway.kept_draw(name text) RETURNS bigint LANGUAGE plpgsql SET search_path = pg_catalog AS $$
DECLARE
    kept jsonb := nullif(current_setting('keyway.drawn', true), '');
BEGIN
    IF kept -> 'doubtful' ? name THEN
        PERFORM keyway.refuse('currval and lastval aren''t known after a statement that may have drawn has failed', 'Use RETURNING.');
    END IF;
    RETURN CASE name WHEN '' THEN kept ->> 'last' ELSE kept -> 'each' ->> name END;
END $$;

-- What the running statement has drawn comes first.
CREATE OR REPLACE FUNCTION keyway.currval(target regclass) RETURNS bigint
LANGUAGE plpgsql STRICT SET search_path = pg_catalog SET quote_all_identifiers = off AS $$
BEGIN
    RETURN currval(target);
EXCEPTION WHEN object_not_in_prerequisite_state THEN
    RETURN coalesce(keyway.kept_draw((pg_identify_object('pg_class'::regclass, target, 0)).identity), currval(target));
END $$;

CREATE OR REPLACE FUNCTION keyway.lastval() RETURNS bigint LANGUAGE plpgsql SET search_path = pg_catalog AS $$
BEGIN
    RETURN lastval();
EXCEPTION WHEN object_not_in_prerequisite_state THEN
    RETURN coalesce(keyway.kept_draw(''), lastval());
END $$;

CREATE OR REPLACE FUNCTION keyway.pg_listening_channels(channels text[]) RETURNS SETOF text LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT unnest(channels);
END;

-- Being volatile, it sees the DDL that its caller has waited for.
CREATE OR REPLACE FUNCTION keyway.fail_after_ddl(version bigint) RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF keyway.schema_version() > version THEN
        RAISE invalid_sql_statement_name USING MESSAGE = 'the schema has changed since this statement was prepared';
    END IF;
    RETURN 0;
END $$;

-- Ends a statement whose parameters' types Postgres has inferred. Being immutable, it runs just when that is planned.
CREATE OR REPLACE FUNCTION keyway.zero_until_ddl(version bigint) RETURNS bigint LANGUAGE plpgsql IMMUTABLE PARALLEL SAFE AS $$
BEGIN
    RETURN keyway.fail_after_ddl(version);
END $$;

-- For a step of a plan from that version of the schema. Each of `known` has a table, a column, its type and its collation.
CREATE OR REPLACE FUNCTION keyway.check_column_types(version bigint, known text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF keyway.schema_version() > version THEN
        PERFORM keyway.refuse(format('column "%s" of %s changed its type after this statement was planned', attname, attrelid::regclass),
                              'Run the statement again.')
        FROM jsonb_array_elements(known::jsonb) own JOIN pg_attribute ON (attrelid, attname) = (to_regclass(own ->> 0), own ->> 1)
        WHERE atttypid <> to_regtype(own ->> 2) OR attcollation <> to_regcollation(own ->> 3);
    END IF;
END $$;

-- Being immutable, it runs just when its caller is planned.
CREATE OR REPLACE FUNCTION keyway.keeps_column_types(version bigint, known text) RETURNS boolean LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    PERFORM keyway.check_column_types(version, known);
    RETURN true;
END $$;

GRANT EXECUTE ON FUNCTION keyway.check_column_types, keyway.keeps_column_types, keyway.fail_after_ddl, keyway.zero_until_ddl,
    keyway.drawn, keyway.drawn_without_rights, keyway.sequence_names,
    keyway.kept_draw, keyway.currval, keyway.lastval, keyway.pg_listening_channels TO PUBLIC;

-- For `exec::query::tenant`: what an expression gives under the caller's settings and rights. No row if it fails, or its condition does.
CREATE OR REPLACE FUNCTION keyway.compute(expression text, condition text) RETURNS TABLE (type oid, is_array boolean, value text)
LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY EXECUTE pg_catalog.format(
        'SELECT keyway.compared_type(pg_catalog.pg_typeof(v)), pg_catalog.pg_typeof(v)::pg_catalog.text OPERATOR(pg_catalog.~~) ''%%[]'', '
        'v::pg_catalog.text FROM (SELECT (%s) WHERE %s OFFSET 0) computed (v)', expression, condition);
EXCEPTION WHEN OTHERS THEN RETURN;
END $$;

-- An array's elements' type, or else the type itself. A `name` compares as text.
CREATE OR REPLACE FUNCTION keyway.compared_type(type regtype) RETURNS oid LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN CASE WHEN type = 'name'::regtype THEN 'text'::regtype WHEN type::text LIKE '%[]' THEN (SELECT typelem::regtype FROM pg_type WHERE oid = type)
                ELSE type END;
END $$;

CREATE OR REPLACE FUNCTION keyway.reject_other_key() RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RAISE insufficient_privilege USING MESSAGE = 'the conflicting row has another key than keyway.key names';
END $$;

GRANT EXECUTE ON FUNCTION keyway.compute, keyway.compared_type, keyway.reject_other_key TO PUBLIC;
