-- From a key to its shard, as `placement::Scheme` does it in the proxy. Stored rows depend on these values for ever.
-- The SQL that is built here qualifies every name, and has `%1$s` for the key's first column.

CREATE OR REPLACE FUNCTION keyway.cast_sql(kind text, value text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN format('CAST(%s AS pg_catalog.%s)', value, CASE kind WHEN 'integer' THEN 'int8' ELSE kind END);

CREATE OR REPLACE FUNCTION keyway.hash_sql(kind text, value text, seed text DEFAULT '''4096''') RETURNS text
LANGUAGE sql IMMUTABLE
RETURN format(CASE kind WHEN 'integer' THEN 'pg_catalog.hashint8extended(%s, %s)'
                        WHEN 'text' THEN 'pg_catalog.hashtextextended(%s COLLATE pg_catalog."C", %s)'
                        WHEN 'uuid' THEN 'pg_catalog.uuid_hash_extended(%s, %s)'
                        WHEN 'timestamptz' THEN 'pg_catalog.timestamp_hash_extended(pg_catalog.timezone(''UTC'', %s), %s)'
                        ELSE 'pg_catalog.timestamp_hash_extended(CAST(%s AS pg_catalog.timestamp), %s)' END,
              keyway.cast_sql(kind, value), seed);

-- Hex digits that sort as the values do, text by its bytes. No value's digits begin another's.
CREATE OR REPLACE FUNCTION keyway.digits_sql(kinds text[], written text[]) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT format('pg_catalog.encode(%s, ''hex'')', coalesce(string_agg(format(CASE kind
        WHEN 'text' THEN 'pg_catalog.convert_to(%2$s, ''UTF8'') OPERATOR(pg_catalog.||) pg_catalog.decode(''00'', ''hex'')'
        WHEN 'uuid' THEN 'pg_catalog.uuid_send(%2$s)'
        ELSE 'pg_catalog.set_byte(pg_catalog.%1$s(%2$s), 0, pg_catalog.get_byte(pg_catalog.%1$s(%2$s), 0) OPERATOR(pg_catalog.#) 128)' END,
        CASE kind WHEN 'integer' THEN 'int8send' ELSE kind || '_send' END, keyway.cast_sql(kind, value)),
        ' OPERATOR(pg_catalog.||) ' ORDER BY place), ''''''))
    FROM unnest(written, kinds[:cardinality(written)]) WITH ORDINALITY part (value, kind, place)
$$;

-- For the first columns of a key, as a rule has them.
CREATE OR REPLACE FUNCTION keyway.digits(kinds text[], parts jsonb) RETURNS text
LANGUAGE plpgsql STABLE SET DateStyle = ISO, YMD SET TimeZone = UTC AS $$
DECLARE
    result text;
BEGIN
    PERFORM keyway.refuse(format('%s depends on the time at which it is read', part), 'Write the date itself.', '22023')
    FROM jsonb_array_elements_text(parts) WITH ORDINALITY p (part, place)
    WHERE kinds[place] ~ '^(date|time)' AND part ~* 'now|today|tomorrow|yesterday';
    EXECUTE 'SELECT ' || keyway.digits_sql(kinds, ARRAY(SELECT quote_literal(jsonb_array_elements_text(parts)))) INTO result;
    RETURN result;
END $$;

CREATE OR REPLACE FUNCTION keyway.scheme(kinds text[], layout jsonb) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
DECLARE
    columns text[] := ARRAY(SELECT '%' || generate_subscripts(kinds, 1) || '$s');
    hash text := keyway.hash_sql(kinds[1], columns[1]);
    as_shard text := '(%s OPERATOR(pg_catalog.&) ''4095''::pg_catalog.int8)';
    starts text[];
    shards integer[];
    salts jsonb;
BEGIN
    IF layout ? 'ranges' THEN
        SELECT array_agg(start ORDER BY start COLLATE "C"), array_agg((item -> 'shard')::integer ORDER BY start COLLATE "C")
        INTO starts, shards FROM jsonb_array_elements(layout -> 'ranges') item, keyway.digits(kinds, item -> 'from') start;
        PERFORM keyway.refuse('two ranges start at the same key', 'The view keyway.ranges shows where each starts.', '22023')
        FROM unnest(starts) start GROUP BY start HAVING count(*) > 1;
        RETURN jsonb_build_object('kinds', kinds, 'method', jsonb_build_object('ranges', jsonb_build_object(
            'starts', starts, 'shards', shards)), 'sql', format(
            '(%L::pg_catalog.int8[])[pg_catalog.width_bucket(%s COLLATE pg_catalog."C", %L::pg_catalog.text[])]',
            shards, keyway.digits_sql(kinds, columns), starts));
    ELSIF layout ? 'salts' THEN
        SELECT jsonb_object_agg(keyway.digits(kinds, jsonb_build_array(item -> 'key')), item -> 'shards')
        INTO salts FROM jsonb_array_elements(layout -> 'salts') item;
        IF (SELECT count(*) FROM jsonb_each(salts)) < jsonb_array_length(layout -> 'salts') THEN
            PERFORM keyway.refuse('that key is salted already', 'The view keyway.salts shows how.', '22023');
        END IF;
        RETURN jsonb_build_object('kinds', kinds, 'method', jsonb_build_object('salts', salts), 'sql', format(
            'CASE WHEN %s IS NULL THEN NULL %s ELSE %s END', columns[2], (
                SELECT string_agg(format(
                    'WHEN %s OPERATOR(pg_catalog.=) %L THEN (%L::pg_catalog.int8[])[pg_catalog.mod(%s, %s) OPERATOR(pg_catalog.+) 1]',
                    keyway.digits_sql(kinds, columns[:1]), key, translate(value::text, '[] ', '{}'),
                    format(as_shard, keyway.hash_sql(kinds[2], columns[2])), jsonb_array_length(value)), ' ' ORDER BY key)
                FROM jsonb_each(salts)), format(as_shard, hash)));
    END IF;
    FOR place IN 2 .. cardinality(kinds) LOOP
        hash := keyway.hash_sql(kinds[place], columns[place], hash);
    END LOOP;
    RETURN jsonb_build_object('kinds', kinds, 'sql', format(as_shard, hash));
END $$;

CREATE OR REPLACE FUNCTION keyway.kinds(scheme jsonb) RETURNS text[] LANGUAGE sql IMMUTABLE
RETURN ARRAY(SELECT jsonb_array_elements_text(scheme -> 'kinds'));

-- As `Scheme::takes_nulls`. Such a key is in shard 0.
CREATE OR REPLACE FUNCTION keyway.takes_nulls(scheme jsonb) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN NOT scheme ? 'method' OR scheme -> 'method' ? 'ranges' AND jsonb_array_length(scheme -> 'kinds') = 1;

-- The shard of the row `new`.
CREATE OR REPLACE FUNCTION keyway.shard_sql(scheme jsonb, key_columns name[]) RETURNS text LANGUAGE sql STABLE
RETURN format(format(CASE WHEN keyway.takes_nulls(scheme) THEN 'COALESCE(%s, 0)' ELSE '%s' END, scheme ->> 'sql'),
              VARIADIC ARRAY(SELECT format('new.%I', unnest(key_columns))));

-- The shard of a key that is given as text.
CREATE OR REPLACE FUNCTION keyway.shard_by(scheme jsonb, parts text[]) RETURNS integer LANGUAGE plpgsql STABLE AS $$
DECLARE
    shard integer;
BEGIN
    EXECUTE 'SELECT ' || format(scheme ->> 'sql', VARIADIC ARRAY(SELECT quote_nullable(unnest(parts)))) INTO shard;
    RETURN shard;
END $$;

-- A key of several columns is written as an array.
CREATE OR REPLACE FUNCTION keyway.key_parts(written text, columns integer) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF columns = 1 AND written IS NOT NULL THEN
        RETURN ARRAY[written];
    ELSIF (starts_with(written, '{') AND cardinality(written::text[]) BETWEEN 1 AND columns
           AND array_position(written::text[], NULL) IS NULL) IS NOT TRUE THEN
        PERFORM keyway.refuse(format('%L is not a key of %s columns', written, columns),
                              'Write one of several columns as an array, such as ''{central,7}''. No part may be null.', '22023');
    END IF;
    RETURN written::text[];
END $$;

-- Every table whose rows go with their shards.
CREATE OR REPLACE VIEW keyway.placed AS
SELECT relation, key_columns, scheme FROM keyway.binding WHERE kind = 'sharded'
UNION ALL
SELECT 'keyway.index_entry'::regclass, '{entry}', keyway.scheme('{text}', NULL) WHERE EXISTS (SELECT FROM keyway.index_binding);
