-- Unique constraints that rest on a default which never repeats. A value that a statement supplies instead is
-- noted here, and `probes.sql` then looks for it on the other machines.

CREATE OR REPLACE FUNCTION keyway.set_trust_rule(written text, path name[], trusted text, enabled boolean) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    own keyway.rule := keyway.rule_to_change(written, path);
BEGIN
    DELETE FROM keyway.trusted_column
    WHERE (schema_name, table_name, column_name) = (own.schema_name, own.table_name, keyway.column_name(trusted));
    INSERT INTO keyway.trusted_column SELECT own.schema_name, own.table_name, keyway.column_name(trusted) WHERE enabled;
END $$;

CREATE OR REPLACE FUNCTION keyway.trust_unique(name text, trusted text, enabled boolean DEFAULT true) RETURNS void LANGUAGE sql
RETURN keyway.set_trust_rule(name, current_schemas(false), trusted, enabled);

-- The rule follows its table. A renamed column is checked again.
CREATE OR REPLACE FUNCTION keyway.follow_trust_renames() RETURNS void LANGUAGE sql AS $$
    WITH moved AS (
        DELETE FROM keyway.trusted_column own USING keyway.binding b JOIN keyway.user_relation t ON t.relation = b.relation
        WHERE (own.schema_name, own.table_name) = (b.schema_name, b.table_name)
          AND (t.schema_name, t.table_name) <> (b.schema_name, b.table_name) RETURNING t.schema_name, t.table_name, column_name)
    INSERT INTO keyway.trusted_column TABLE moved ON CONFLICT DO NOTHING
$$;

-- How the default of a column, or that of the table it is a partition of, makes its values:
--   counted   straight from a sequence
--   random    with a whole random uuid in them
--   derived   from a sequence in some other way
--   cut       from a part of a uuid
CREATE OR REPLACE FUNCTION keyway.default_kind(target regclass, column_name name, OUT kind text, OUT source regclass)
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    SELECT own.kind, coalesce(
        (SELECT objid FROM pg_depend JOIN pg_sequence ON seqrelid = objid WHERE deptype = 'i'
           AND (classid, refclassid, refobjid, refobjsubid) = ('pg_class'::regclass, 'pg_class'::regclass, a.attrelid, a.attnum)),
        to_regclass(replace(substring(written, '^\(*nextval\(''(.*)''::regclass\)'), '''''', '''')))
    INTO kind, source
    FROM pg_attribute a JOIN pg_type t ON t.oid = a.atttypid
    LEFT JOIN pg_attrdef d ON (d.adrelid, d.adnum) = (a.attrelid, a.attnum)
    CROSS JOIN pg_get_expr(CASE a.attgenerated WHEN '' THEN coalesce(d.adbin, t.typdefaultbin) END, 0) written
    CROSS JOIN regexp_replace(written, '''([^'']|'''')*''|::[[:alnum:]_ ."]+|[()| ,]|\mreplace\M', '', 'g') calls
    CROSS JOIN LATERAL (SELECT CASE
        WHEN a.attidentity <> '' OR calls = 'nextval' AND keyway.base_type(a.atttypid) = ANY ('{int2,int4,int8}'::regtype[]) THEN 'counted'
        WHEN calls ~ '^([^.]+[.])?(gen_random_uuid|uuid_generate_v[147][a-z]*|uuid_?v[47])$' THEN 'random'
        WHEN written ~ 'nextval[(]' THEN 'derived'
        WHEN written ~ '(gen_random_uuid|uuid_generate_v[147][a-z]*|uuid_?v[47])[(]' THEN 'cut' END) own (kind)
    WHERE a.attrelid IN (target, pg_partition_root(target)) AND a.attname = column_name AND own.kind IS NOT NULL
    ORDER BY a.attrelid = target DESC LIMIT 1;
END $$;

-- Whether a global index stands behind it. Most schemas have none, and needn't plan the search.
CREATE OR REPLACE FUNCTION keyway.is_backed(index_id oid) RETURNS boolean LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM keyway.index_rule) THEN
        RETURN false;
    END IF;
    RETURN EXISTS (SELECT FROM keyway.backed_index WHERE indexrelid = index_id);
END $$;

-- As `probed_index` should have them. A partition's part of its parent's index counts too, for writes straight to it.
CREATE OR REPLACE VIEW keyway.wanted_probe AS
SELECT format('%I.%I', b.schema_name, x.relname) AS name, x.oid AS index_id, b.relation, own.columns,
       -- The probe runs as the control role, so it must run none of the owner's code.
       CASE WHEN i.indpred IS NULL AND i.indexprs IS NULL AND NOT i.indnullsnotdistinct AND NOT i.indisexclusion AND own.are_plain
            THEN own.types END AS types,
       coalesce(own.drawn, '{}') AS drawn, own.sources[1] AS source
FROM keyway.binding b JOIN pg_index i ON i.indrelid = b.relation JOIN pg_class x ON x.oid = i.indexrelid
CROSS JOIN LATERAL (
    SELECT array_agg(attname ORDER BY place), array_agg(t.oid::regtype ORDER BY place),
           bool_and(t.typcategory NOT IN ('A', 'C') AND (t.oid < 16384 OR t.typtype IN ('b', 'e'))),
           array_agg(attname ORDER BY place) FILTER (WHERE d.kind IN ('counted', 'random')),
           array_agg(CASE d.kind WHEN 'counted' THEN d.source END ORDER BY place) FILTER (WHERE d.kind IN ('counted', 'random'))
    FROM unnest(i.indkey[:i.indnkeyatts - 1]) WITH ORDINALITY k (number, place)
    JOIN pg_attribute a ON (attrelid, attnum) = (i.indrelid, number) JOIN pg_type t ON t.oid = keyway.base_type(atttypid)
    CROSS JOIN keyway.default_kind(b.relation, attname) d) own (columns, types, are_plain, drawn, sources)
WHERE b.kind = 'sharded' AND (i.indisunique OR i.indisexclusion) AND i.indisvalid AND b.schema_name <> 'keyway_reshard'
  AND NOT b.key_numbers <@ i.indkey[:i.indnkeyatts - 1] AND (b.id_number = ANY (i.indkey[:i.indnkeyatts - 1])) IS NOT TRUE
  AND own.columns IS NOT NULL AND NOT keyway.is_backed(i.indexrelid)
  AND NOT EXISTS (
      SELECT FROM keyway.trusted_column JOIN keyway.binding root USING (schema_name, table_name)
      WHERE column_name = ANY (own.columns) AND b.relation IN (SELECT keyway.family(root.relation)));

-- SQL for whether the index's sequence must pass a row's value. One at the very end of the range marks a special row,
-- and would use the sequence up.
CREATE OR REPLACE FUNCTION keyway.usual_id_sql(own keyway.probed_index) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT format('%I BETWEEN %L::bigint AND %L::bigint', own.drawn[1], seqmin + (seqmax / 100 - seqmin / 100) * (seqincrement < 0)::int,
                          seqmax - (seqmax / 100 - seqmin / 100) * (seqincrement > 0)::int) FROM pg_sequence WHERE seqrelid = own.source);
END $$;

-- Queues the values that a query gives in the index's columns. It and the next are in PL/pgSQL, which keeps its plans.
CREATE OR REPLACE FUNCTION keyway.supply_sql(own keyway.probed_index, query text) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    usual text := keyway.usual_id_sql(own);
BEGIN
    RETURN (SELECT format(
        'INSERT INTO keyway.supplied (index_name, values_given, extremes, columns) SELECT %L, count(*), %s, ARRAY[%s] '
        'FROM (SELECT *, row_number() OVER () / 50000 AS "batch number" FROM (%s) given) numbered GROUP BY "batch number"', own.name,
        CASE WHEN usual IS NULL THEN 'NULL' ELSE format('ARRAY[min(%1$I) FILTER (WHERE %2$s), max(%1$I) FILTER (WHERE %2$s)]', own.drawn[1], usual) END,
        string_agg(format('array_agg(%I)::text', name), ', '), query) FROM unnest(own.columns) name);
END $$;

CREATE OR REPLACE FUNCTION keyway.index_values_sql(own keyway.probed_index, source text) RETURNS text
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    source := coalesce(source, (SELECT CASE relkind WHEN 'r' THEN 'ONLY ' ELSE '' END || own.relation || ' new'
                                FROM pg_class WHERE oid = own.relation));
    RETURN (SELECT format('SELECT %1$s FROM %2$s WHERE ROW(%1$s) IS NOT NULL', string_agg(quote_ident(name), ', '), source)
            FROM unnest(own.columns) name);
END $$;

-- The rows that a new index finds are probed for too.
CREATE OR REPLACE FUNCTION keyway.note_probed_indexes(scope oid[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    item record;
BEGIN
    FOR item IN
        SELECT name, w::text::keyway.probed_index AS wanted, w.relation, w.types, w.index_id IS DISTINCT FROM known.index_id AS is_new
        FROM (SELECT * FROM keyway.wanted_probe WHERE relation = ANY (scope)) w
        FULL JOIN (SELECT * FROM keyway.probed_index WHERE relation = ANY (scope)) known USING (name) WHERE w::text IS DISTINCT FROM known::text
    LOOP
        DELETE FROM keyway.probed_index WHERE name = item.name;
        CONTINUE WHEN item.relation IS NULL;
        INSERT INTO keyway.probed_index SELECT (item.wanted).*;
        IF item.is_new AND item.types IS NOT NULL AND keyway.is_probing() AND EXISTS (
            SELECT FROM pg_index WHERE indexrelid = item.name::regclass AND age(xmin) <= 0
               AND indexrelid NOT IN (SELECT inhrelid FROM pg_inherits)) THEN
            EXECUTE keyway.supply_sql(item.wanted, keyway.index_values_sql(item.wanted, NULL));
        END IF;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION keyway.note_supplied() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    own keyway.probed_index;
    query text;
    is_all boolean;
    is_given boolean;
BEGIN
    FOR own IN
        SELECT * FROM keyway.probed_index WHERE relation = TG_RELID
        UNION ALL SELECT p.* FROM keyway.family(TG_RELID) member JOIN keyway.probed_index p ON relation = member
                  WHERE (SELECT relhassubclass FROM pg_class WHERE oid = TG_RELID) AND member <> TG_RELID
                    AND name::regclass NOT IN (SELECT inhrelid FROM pg_inherits)
    LOOP
        query := keyway.index_values_sql(own, 'new_rows')
                 || CASE TG_OP WHEN 'UPDATE' THEN ' EXCEPT ' || keyway.index_values_sql(own, 'old_rows') ELSE '' END;
        IF own.types IS NULL THEN
            EXECUTE format('SELECT EXISTS (%s)', query) INTO is_given;
            IF is_given THEN
                PERFORM keyway.refuse(format('values that are given for constraint %s can''t be checked across machines', own.name),
                    'It is partial, or has an expression or an unusual type. Leave its column to its default, add the shard key '
                    'to it, or vouch for the values with keyway.trust_unique.');
            END IF;
            CONTINUE;
        END IF;
        -- The statement's rows may lie in other children than the index's own table.
        SELECT relkind = 'p' OR NOT relhassubclass INTO is_all FROM pg_class WHERE oid = TG_RELID AND oid = own.relation;
        IF is_all IS NOT TRUE THEN
            query := format('SELECT * FROM (%s) given WHERE ROW(given.*) IN (%s)', query, keyway.index_values_sql(own, NULL));
        END IF;
        EXECUTE keyway.supply_sql(own, query);
    END LOOP;
    RETURN NULL;
END $$;

-- For a sequence that may have been set back to `next`: counts this machine's furthest id as supplied, if that lies ahead.
CREATE OR REPLACE FUNCTION keyway.supply_furthest(state keyway.sequence, next numeric) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    own keyway.probed_index;
BEGIN
    FOR own IN SELECT * FROM keyway.probed_index WHERE source = state.relation AND types IS NOT NULL
               AND index_id NOT IN (SELECT inhrelid FROM pg_inherits) AND abs(next) < 2 ^ 63 - 1 LOOP
        EXECUTE keyway.supply_sql(own, format('%1$s AND %2$s AND %3$I %4$s %5$L::bigint ORDER BY %3$I %6$s LIMIT 1',
            keyway.index_values_sql(own, NULL), keyway.usual_id_sql(own), own.drawn[1], CASE WHEN state.step > 0 THEN '>=' ELSE '<=' END,
            trunc(next), CASE WHEN state.step > 0 THEN 'DESC' END));
    END LOOP;
END $$;
