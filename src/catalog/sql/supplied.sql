-- Unique constraints without the shard key. A value that a statement supplies, rather than draws from a default that never
-- repeats, is noted here. `probes.sql` then looks for it on the other machines.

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

-- Whether the default of a column, or that of the table it is a partition of, never repeats:
--   counted   it is straight from a sequence
--   random    it has a whole random uuid in it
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
        WHEN calls ~ '^([^.]+[.])?(gen_random_uuid|uuid_generate_v[147][a-z]*|uuid_?v[47])$' THEN 'random' END) own (kind)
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

-- The unique and exclusion constraints of sharded tables under which rows on two machines could clash. They can't if they must
-- have one key, one id column, or one co-located parent.
CREATE OR REPLACE VIEW keyway.keyless_index AS
SELECT i.*, b.schema_name FROM keyway.binding b JOIN pg_index i ON i.indrelid = b.relation
CROSS JOIN LATERAL (SELECT ARRAY(
    SELECT i.indkey[place] FROM generate_series(0, i.indnkeyatts - 1) place
    -- As `char`, two keys that differ in their trailing spaces would be equal.
    WHERE keyway.is_deterministic(i.indcollation[place]) AND (SELECT opcintype <> 'bpchar'::regtype FROM pg_opclass WHERE oid = i.indclass[place])
      AND (NOT i.indisexclusion OR EXISTS (
          SELECT FROM pg_constraint c JOIN pg_operator o ON o.oid = c.conexclop[place + 1]
          WHERE c.conrelid = i.indrelid AND c.conindid = i.indexrelid AND o.oprname = '='))) OFFSET 0) equal (numbers)
WHERE b.kind = 'sharded' AND (i.indisunique OR i.indisexclusion) AND NOT b.key_numbers <@ numbers AND (b.id_number = ANY (numbers)) IS NOT TRUE
  AND (i.indnullsnotdistinct OR NOT EXISTS (
      SELECT FROM keyway.local_reference JOIN pg_constraint c ON c.oid = foreign_key
      WHERE source = b.relation AND convalidated AND conkey <@ numbers OFFSET 0));

-- Null if they can't be probed for. A probe runs as the control role, so it must run none of the owner's code.
CREATE OR REPLACE FUNCTION keyway.index_keys(index_id oid) RETURNS keyway.index_key[]
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN (
        SELECT array_agg((own.attname, format('(%s)::%s', coalesce(quote_ident(own.attname), pg_get_indexdef(index_id, place + 1, false)), type),
                          type, coalesce(' COLLATE ' || nullif(i.indcollation[place], 0)::regcollation, ''),
                          format('OPERATOR(%s.=)', o.oprnamespace::regnamespace), o.oprcanhash AND t.typcategory NOT IN ('A', 'R'),
                          t.typcategory = 'A')::keyway.index_key ORDER BY place)
        FROM pg_index i CROSS JOIN generate_series(0, i.indnkeyatts - 1) place
        JOIN pg_opclass p ON p.oid = i.indclass[place]
        JOIN pg_attribute part ON (part.attrelid, part.attnum) = (index_id, place + 1)
        LEFT JOIN pg_attribute own ON (own.attrelid, own.attnum) = (i.indrelid, i.indkey[place])
        -- As a join it would read every type, of which each table has two.
        CROSS JOIN LATERAL (SELECT * FROM pg_type WHERE oid = CASE (SELECT typtype FROM pg_type WHERE oid = p.opcintype)
                                WHEN 'p' THEN keyway.base_type(part.atttypid) ELSE p.opcintype END OFFSET 0) t
        CROSS JOIN format_type(t.oid, -1) type
        LEFT JOIN pg_amop m ON (m.amopfamily, m.amoplefttype, m.amoprighttype, m.amopstrategy) = (p.opcfamily, p.opcintype, p.opcintype, 3)
        LEFT JOIN pg_operator o ON o.oid = m.amopopr AND o.oprname = '='
        WHERE i.indexrelid = index_id AND NOT i.indisexclusion AND concat(i.indexprs, i.indpred) !~ ':varattno 0 |COERCETODOMAIN'
          AND NOT EXISTS (
              SELECT FROM pg_depend d WHERE (classid, objid) = ('pg_class'::regclass, index_id)
                AND refclassid IN ('pg_proc'::regclass, 'pg_operator'::regclass, 'pg_opclass'::regclass)
                AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (d.refclassid, d.refobjid, 'e')))
        HAVING bool_and(o.oid IS NOT NULL AND t.typtype NOT IN ('c', 'p') AND (t.oid < 16384 OR t.typtype IN ('b', 'e') AND t.typcategory <> 'A')));
END $$;

-- As `probed_index` should have them. A partition's part of its parent's index counts too, for writes straight to it.
CREATE OR REPLACE VIEW keyway.wanted_probe AS
SELECT format('%I.%I', i.schema_name, x.relname) AS name, x.oid AS index_id, i.indrelid::regclass AS relation,
       keyway.column_names(i.indrelid, ARRAY(
           SELECT DISTINCT number FROM unnest(read.numbers || ARRAY(
               SELECT hit[1]::smallint FROM pg_attrdef, regexp_matches(adbin::text, ':varattno ([0-9]+)', 'g') hit
               WHERE adrelid = i.indrelid AND adnum = ANY (read.numbers))) number ORDER BY 1)) AS columns,
       keyway.index_keys(x.oid) AS keys, coalesce(pg_get_expr(i.indpred, i.indrelid), 'true') AS predicate, i.indnullsnotdistinct AS has_equal_nulls,
       coalesce(own.drawn, '{}') AS drawn, own.sources[1] AS source
FROM keyway.keyless_index i JOIN pg_class x ON x.oid = i.indexrelid
CROSS JOIN LATERAL (SELECT i.indkey[:i.indnkeyatts - 1] || ARRAY(
    SELECT hit[1]::smallint FROM regexp_matches(concat(i.indexprs, i.indpred), ':varattno ([0-9]+)', 'g') hit)) read (numbers)
CROSS JOIN LATERAL (
    SELECT array_agg(name), array_agg(name ORDER BY place) FILTER (WHERE d.kind IS NOT NULL),
           array_agg(CASE d.kind WHEN 'counted' THEN d.source END ORDER BY place) FILTER (WHERE d.kind IS NOT NULL)
    FROM unnest(keyway.column_names(i.indrelid, i.indkey[:i.indnkeyatts - 1])) WITH ORDINALITY k (name, place)
    CROSS JOIN keyway.default_kind(i.indrelid, name) d) own (columns, drawn, sources)
WHERE i.indisvalid AND i.schema_name <> 'keyway_reshard' AND NOT keyway.is_backed(i.indexrelid)
  AND NOT EXISTS (
      SELECT FROM keyway.trusted_column JOIN keyway.binding root USING (schema_name, table_name)
      WHERE column_name = ANY (own.columns) AND i.indrelid IN (SELECT keyway.family(root.relation)));

-- In the queries below, an index's values are the columns k1, k2 and so on. This is the one that its sequence fills.
CREATE OR REPLACE FUNCTION keyway.drawn_key(own keyway.probed_index) RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN (SELECT 'k' || min(ordinality) FROM unnest(own.keys) WITH ORDINALITY WHERE name = own.drawn[1]);
END $$;

-- SQL for whether the index's sequence must pass a row's value. One at the very end of the range marks a special row,
-- and would use the sequence up.
CREATE OR REPLACE FUNCTION keyway.usual_id_sql(own keyway.probed_index) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT format('%I BETWEEN %L::bigint AND %L::bigint', keyway.drawn_key(own), seqmin + (seqmax / 100 - seqmin / 100) * (seqincrement < 0)::int,
                          seqmax - (seqmax / 100 - seqmin / 100) * (seqincrement > 0)::int) FROM pg_sequence WHERE seqrelid = own.source);
END $$;

-- Queues the values that a query gives in the index's columns. It and the next are in PL/pgSQL, which keeps its plans.
CREATE OR REPLACE FUNCTION keyway.supply_sql(own keyway.probed_index, query text) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    usual text := CASE WHEN own.source IS NOT NULL THEN keyway.usual_id_sql(own) END;
BEGIN
    RETURN (SELECT format(
        'INSERT INTO keyway.supplied (index_name, values_given, extremes, columns) SELECT %L, count(*), %s, ARRAY[%s] '
        'FROM (SELECT *, row_number() OVER () / 50000 AS "batch number" FROM (%s) given) numbered GROUP BY "batch number"', own.name,
        CASE WHEN usual IS NULL THEN 'NULL' ELSE format('ARRAY[min(%1$I) FILTER (WHERE %2$s), max(%1$I) FILTER (WHERE %2$s)]', keyway.drawn_key(own), usual) END,
        string_agg(format('concat(array_agg(k%s%s))', ordinality, CASE WHEN is_array THEN '::text' END), ', '), query)
        FROM unnest(own.keys) WITH ORDINALITY);
END $$;

-- The values that a source's rows, or else the table's, have in the index.
CREATE OR REPLACE FUNCTION keyway.index_values_sql(own keyway.probed_index, source text) RETURNS text
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    source := coalesce(source, keyway.own_rows_sql(own.relation));
    IF own.keys IS NULL THEN
        RETURN (SELECT format('SELECT %s FROM %s new WHERE ROW(%s) IS NOT NULL', string_agg(format('concat(%I)', name), ', '), source,
                              string_agg(quote_ident(name), ', ') FILTER (WHERE name = ANY (own.drawn))) FROM unnest(own.columns) name);
    END IF;
    RETURN (SELECT format('SELECT * FROM (SELECT %s FROM %s new WHERE %s) indexed WHERE %s',
                          string_agg(format('%s%s AS k%s', expression, collating, ordinality), ', '), source, own.predicate,
                          string_agg(CASE WHEN own.has_equal_nulls THEN 'true' ELSE format('k%s IS NOT NULL', ordinality) END, ' AND '))
            FROM unnest(own.keys) WITH ORDINALITY);
END $$;

-- The rows that a new index finds are probed for too.
CREATE OR REPLACE FUNCTION keyway.note_probed_indexes(scope oid[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    item record;
    own keyway.probed_index;
    changed oid[] := '{}';
    checked oid[] := ARRAY(SELECT index_id FROM keyway.probed_index);
BEGIN
    FOR item IN
        SELECT name, w::text AS wanted, coalesce(w.relation, known.relation) AS relation, w.index_id <> ALL (checked) AS is_new,
               known.drawn AS was_drawn
        FROM (SELECT * FROM keyway.wanted_probe WHERE relation = ANY (scope)) w
        FULL JOIN (SELECT * FROM keyway.probed_index WHERE relation = ANY (scope)) known USING (name) WHERE w::text IS DISTINCT FROM known::text
    LOOP
        DELETE FROM keyway.probed_index WHERE name = item.name;
        changed := changed || item.relation::oid;
        CONTINUE WHEN item.wanted IS NULL;
        INSERT INTO keyway.probed_index SELECT (item.wanted::keyway.probed_index).* RETURNING * INTO own;
        -- What an earlier release has accepted must not stop its upgrade.
        CONTINUE WHEN NOT keyway.is_on('keyway.probing');
        IF own.keys IS NULL AND own.drawn = '{}' AND item.was_drawn IS DISTINCT FROM '{}' THEN
            PERFORM keyway.refuse(
                format('constraint %s does not include the shard key of its table, and can''t be checked across machines', own.name),
                'It is an exclusion constraint, or uses a function or a composite type of yours. Add the key to it, compared by equality.');
        ELSIF item.is_new AND own.keys IS NOT NULL AND NOT keyway.is_copying() AND EXISTS (
            SELECT FROM pg_index WHERE indexrelid = own.index_id AND (age(xmin) <= 0 OR item.was_drawn IS NULL AND own.drawn = '{}')
               -- A new parent index covers its partitions.
               AND indexrelid NOT IN (SELECT inhrelid FROM pg_inherits WHERE inhparent <> ALL (checked))) THEN
            PERFORM keyway.hold_rows(own.relation), keyway.require_every_row(own.relation);
            EXECUTE keyway.supply_sql(own, keyway.index_values_sql(own, NULL));
        END IF;
    END LOOP;
    PERFORM keyway.refresh_guard(changed, 'keyway_unique_update');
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
        CONTINUE WHEN own.drawn <> '{}' AND NOT keyway.is_on('keyway.probing');
        query := keyway.index_values_sql(own, 'new_rows')
                 || CASE TG_OP WHEN 'UPDATE' THEN ' EXCEPT ' || keyway.index_values_sql(own, 'old_rows') ELSE '' END;
        IF own.keys IS NULL THEN
            EXECUTE format('SELECT EXISTS (%s)', query) INTO is_given;
            IF is_given THEN
                PERFORM keyway.refuse(format('values that are given for constraint %s can''t be checked across machines', own.name),
                    'It is an exclusion constraint, or uses a function or a composite type of yours. Leave its column to its default, '
                    'add the shard key to it, or vouch for the values with keyway.trust_unique.');
            END IF;
            CONTINUE;
        END IF;
        -- The statement's rows may lie in other children than the index's own table.
        SELECT relkind = 'p' OR NOT relhassubclass INTO is_all FROM pg_class WHERE oid = TG_RELID AND oid = own.relation;
        IF is_all IS NOT TRUE THEN
            PERFORM keyway.require_every_row(own.relation);
            query := format(CASE WHEN own.has_equal_nulls THEN '(%s) INTERSECT (%s)' ELSE 'SELECT * FROM (%s) given WHERE ROW(given.*) IN (%s)' END,
                            query, keyway.index_values_sql(own, NULL));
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
    FOR own IN SELECT * FROM keyway.probed_index WHERE source = state.relation AND keys IS NOT NULL
               AND index_id NOT IN (SELECT inhrelid FROM pg_inherits) AND abs(next) < 2 ^ 63 - 1 LOOP
        PERFORM keyway.require_every_row(own.relation);
        EXECUTE keyway.supply_sql(own, format('%1$s AND %2$s AND %3$I %4$s %5$L::bigint ORDER BY %3$I %6$s LIMIT 1',
            keyway.index_values_sql(own, NULL), keyway.usual_id_sql(own), keyway.drawn_key(own), CASE WHEN state.step > 0 THEN '>=' ELSE '<=' END,
            trunc(next), CASE WHEN state.step > 0 THEN 'DESC' END));
    END LOOP;
END $$;

-- A foreign row may be out of date, so it must not stand in a value's way. If its owner does have the value, the probe finds that.
CREATE OR REPLACE FUNCTION keyway.release_probed_value() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET standard_conforming_strings = on AS $$
DECLARE
    own keyway.probed_index;
BEGIN
    FOR own IN SELECT * FROM keyway.probed_index WHERE relation = TG_RELID AND keys IS NOT NULL AND drawn = '{}' LOOP
        PERFORM keyway.spoil(TG_RELID, (
            SELECT own.predicate || ' AND ' || string_agg(format('%s%s %s (SELECT k%s FROM (%s) given)', expression, collating,
                       CASE WHEN own.has_equal_nulls THEN 'IS NOT DISTINCT FROM' ELSE equals END, ordinality,
                       keyway.index_values_sql(own, '(SELECT ($1).*)')), ' AND ')
            FROM unnest(own.keys) WITH ORDINALITY), NEW);
    END LOOP;
    RETURN NEW;
END $$;
