-- Large values in reference tables. Printing, sealing and reading a row each copy it several times, so such a value
-- travels by itself, in pieces, and the row has a token in its place.

-- These types all take digits for a value. A domain's checks may not.
CREATE OR REPLACE FUNCTION keyway.may_travel_apart(type oid) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN type = ANY ('{text,varchar,bytea,json,jsonb}'::regtype[]::oid[]);

-- Puts a row's large values aside, and gives the rest as text. It reads the table, since a trigger's row can't be passed
-- on without its values being fetched. Null if that can't be done, as when the row has changed again.
CREATE OR REPLACE FUNCTION keyway.row_with_tokens(target regclass, place tid) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    item record;
    token text;
    cells text[];
    result text;
BEGIN
    IF NOT has_table_privilege(target, 'SELECT') OR row_security_active(target) THEN
        RETURN NULL;
    END IF;
    FOR item IN SELECT * FROM pg_attribute WHERE attrelid = target AND attnum > 0 AND NOT attisdropped ORDER BY attnum LOOP
        token := NULL;
        IF keyway.may_travel_apart(item.atttypid) AND item.attgenerated <> 'v' THEN
            EXECUTE format('INSERT INTO keyway.large_value (token, %s) SELECT $2, %2$I FROM ONLY %3$s '
                           'WHERE ctid = $1 AND pg_column_size(%2$I) > 32768 RETURNING token',
                           CASE item.atttypid WHEN 'bytea'::regtype THEN 'bytes' ELSE 'string' END, item.attname, target)
            INTO token USING place, '1' || translate(gen_random_uuid()::text, 'abcdef-', '012345');
        END IF;
        -- A virtual column would run its owner's code.
        cells := cells || coalesce(quote_literal(token), CASE item.attgenerated WHEN 'v' THEN 'NULL' END, quote_ident(item.attname));
    END LOOP;
    EXECUTE format('SELECT format(''%%s'', ROW(%s)) FROM ONLY %s WHERE ctid = $1', array_to_string(cells, ', '), target)
    INTO result USING place;
    RETURN result;
END $$;

-- A null for each column that may be large, if the copies find a row by its primary key and so need none of them.
CREATE OR REPLACE FUNCTION keyway.needless_values(target regclass) RETURNS jsonb LANGUAGE sql STABLE
RETURN (SELECT coalesce(jsonb_object_agg(attname, NULL::text), '{}') FROM pg_attribute JOIN pg_index ON indrelid = attrelid
        WHERE attrelid = target AND indisprimary AND indimmediate AND NOT indisexclusion
          AND keyway.may_travel_apart(atttypid) AND attnum <> ALL (indkey));

CREATE OR REPLACE FUNCTION keyway.take_pieces(own xid8) RETURNS SETOF text LANGUAGE plpgsql AS $$
DECLARE
    own_token text;
    whole bytea;
BEGIN
    FOR own_token IN SELECT token FROM keyway.large_value WHERE transaction = own LOOP
        SELECT coalesce(bytes || '', convert_to(string, 'UTF8')) INTO whole FROM keyway.large_value
        WHERE transaction = own AND token = own_token;
        FOR place IN 1 .. length(whole) BY 500000 LOOP
            RETURN NEXT keyway.seal('changes', jsonb_build_object(
                'token', own_token, 'place', place, 'bytes', encode(substr(whole, place, 500000), 'base64')));
        END LOOP;
    END LOOP;
    DELETE FROM keyway.large_value WHERE transaction = own;
END $$;

-- Off home. With no token, it says that the rows which needed the pieces have all been applied.
CREATE OR REPLACE FUNCTION keyway.keep_piece(piece jsonb) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM set_config('keyway.has_pieces', (piece ? 'token')::text, true);
    IF piece ? 'token' THEN
        INSERT INTO keyway.large_value (token, place, bytes)
        VALUES (piece ->> 'token', (piece -> 'place')::integer, decode(piece ->> 'bytes', 'base64'));
    ELSE
        DELETE FROM keyway.large_value WHERE transaction = pg_current_xact_id();
    END IF;
END $$;

-- The next two give null for what is no token.
CREATE OR REPLACE FUNCTION keyway.large_bytes(wanted text) RETURNS bytea
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (SELECT string_agg(bytes, '' ORDER BY place) FROM keyway.large_value
            WHERE transaction = pg_current_xact_id() AND token = wanted COLLATE "C");
END $$;

CREATE OR REPLACE FUNCTION keyway.large_string(wanted text) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN pg_catalog.convert_from(keyway.large_bytes(wanted), 'UTF8');
END $$;
