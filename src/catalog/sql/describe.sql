-- The schema as JSON, in the form of `placement::schema::Objects`. Postgres's own objects are
-- those with OIDs below 16384.

CREATE OR REPLACE VIEW keyway.lasting_schema AS
SELECT oid, nspname FROM pg_namespace WHERE nspname !~ '^pg_(toast|temp_)';

-- An operator is described as a function, named by its symbol, that calls its own. So are a domain and a cast
-- to a type, as `::name`, and an implicit cast, as `::`.
CREATE OR REPLACE FUNCTION keyway.describe_operators() RETURNS json LANGUAGE sql STABLE AS $$
    SELECT coalesce(json_agg(json_build_object(
        'schema', namespace::regnamespace::text, 'name', name, 'source', code)), '[]')
    FROM (SELECT o.oprnamespace, o.oprname::text, format('%I()', p.proname) FROM pg_operator o JOIN pg_proc p ON p.oid = o.oprcode
          WHERE o.oid >= 16384 AND p.oid >= 16384 AND coalesce(keyway.function_source(p), keyway.unread_kind(p)) IS NOT NULL
          UNION ALL
          SELECT typnamespace, '::' || typname, code FROM keyway.domain_call JOIN pg_type t ON t.oid = type
          UNION ALL
          SELECT typnamespace, '::' || name, code FROM pg_cast c JOIN pg_type t ON t.oid = casttarget,
          keyway.stored_calls(c.tableoid, c.oid, NULL), LATERAL (SELECT typname::text UNION SELECT '' WHERE castcontext <> 'e') n (name)
          WHERE c.oid >= 16384
    ) own (namespace, name, code)
$$;

-- Whether a read can act only through a function that it names. Casts, operators, domains' checks and policies run
-- theirs unnamed. pg_depend leaves out Postgres's own functions, so the stored expressions are searched.
CREATE OR REPLACE FUNCTION keyway.acts_only_by_name() RETURNS boolean LANGUAGE sql STABLE AS $$
    WITH expression (tree, is_followed) AS (
        SELECT conbin::text, false FROM pg_constraint WHERE contypid > 0 AND oid >= 16384 AND contypid <> 'keyway.pass'::regtype
        -- A read doesn't name the tables that its policies read.
        UNION ALL SELECT polqual::text, polrelid NOT IN (
            SELECT refobjid FROM pg_depend JOIN pg_policy other ON (classid, objid) = ('pg_policy'::regclass, other.oid)
            WHERE refclassid = 'pg_class'::regclass AND refobjid <> other.polrelid)
        FROM pg_policy WHERE polcmd IN ('r', '*') AND polname <> keyway.policy_name()
    ), unnamed (function, is_followed) AS (
        SELECT castfunc, false FROM pg_cast WHERE oid >= 16384
        UNION SELECT oprcode, false FROM pg_operator WHERE oid >= 16384
        UNION SELECT found[1]::oid, is_followed FROM expression, regexp_matches(tree, ':(?:funcid|aggfnoid|winfnoid) ([0-9]+)', 'g') found)
    SELECT NOT EXISTS (SELECT FROM expression WHERE tree ~ ':hasForUpdate true|:relkind v')
       AND NOT EXISTS (
           SELECT FROM unnamed JOIN pg_proc p ON p.oid = function
           WHERE provolatile = 'v' OR proname ~ '^(pg_|txid_|statement_timestamp)'
              -- A stable function can call a volatile one. Those of a policy count against its own table.
              OR provolatile = 's' AND NOT is_followed AND p.oid >= 16384 AND keyway.function_source(p) IS NOT NULL)
$$;

-- What a call passes, which for a procedure includes its OUT arguments. `number` is the `$n` of the body.
CREATE OR REPLACE FUNCTION keyway.passed_arguments(p pg_proc)
RETURNS TABLE (place bigint, name text, number bigint, key_kind text) LANGUAGE sql STABLE AS $$
    SELECT row_number() OVER (ORDER BY a.listed), coalesce(a.name, ''),
           CASE WHEN a.mode = 'o' THEN NULL
                WHEN p.prolang <> (SELECT oid FROM pg_language WHERE lanname = 'sql') THEN a.listed
                ELSE count(*) FILTER (WHERE a.mode IS DISTINCT FROM 'o') OVER (ORDER BY a.listed) END,
           CASE WHEN a.mode IS DISTINCT FROM 'o' AND (t.typtype = 'd' OR t.typname ~ '^(int[248]|text|varchar|uuid)$')
                THEN keyway.key_kind(a.type) END
    FROM unnest(coalesce(p.proallargtypes, p.proargtypes::oid[]), p.proargmodes, p.proargnames)
         WITH ORDINALITY a (type, mode, name, listed)
    JOIN pg_type t ON t.oid = a.type
    WHERE p.prokind = 'p' OR coalesce(a.mode, 'i') IN ('i', 'b', 'v')
$$;

-- In the form of `placement::schema::SqlQuery`. Null unless the function's body can stand in for a call of it.
CREATE OR REPLACE FUNCTION keyway.describe_query(p pg_proc) RETURNS json LANGUAGE sql STABLE AS $$
    SELECT json_build_object('body', keyway.function_source(p), 'is_strict', p.proisstrict, 'gives_rows', t.typtype IN ('c', 'p'),
        'arguments', ARRAY(SELECT format_type(type, -1) FROM unnest(p.proargtypes) type),
        'results', CASE t.typtype
            WHEN 'c' THEN ARRAY(SELECT format_type(atttypid, -1) FROM pg_attribute
                                WHERE attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped ORDER BY attnum)
            WHEN 'p' THEN ARRAY(SELECT format_type(type, -1) FROM unnest(p.proallargtypes, p.proargmodes) a (type, mode) WHERE mode IN ('o', 'b', 't'))
            ELSE ARRAY[format_type(t.oid, -1)] END)
    FROM pg_type t, pg_language l
    WHERE t.oid = p.prorettype AND l.oid = p.prolang AND lanname = 'sql' AND p.prokind = 'f' AND NOT p.prosecdef AND p.provariadic = 0
      AND NOT EXISTS (SELECT FROM pg_options_to_table(p.proconfig) WHERE option_name <> 'search_path')
      AND NOT EXISTS (SELECT FROM pg_type WHERE oid = ANY (coalesce(p.proallargtypes, p.proargtypes::oid[])) AND typtype IN ('p', 'd'))
      AND (t.typtype <> 'p' OR t.typname = 'record' AND p.proallargtypes IS NOT NULL)
$$;

-- What the planner needs to route a call by its key.
CREATE OR REPLACE FUNCTION keyway.describe_routine(p pg_proc) RETURNS json LANGUAGE sql STABLE AS $$
    SELECT json_build_object(
        'arguments', coalesce(json_agg(a ORDER BY a.place), '[]'),
        'arity', ARRAY[count(*) - p.pronargdefaults, CASE p.provariadic WHEN 0 THEN count(*) ELSE 100 END],
        'query', keyway.describe_query(p),
        'row_type', (SELECT typname FROM pg_type WHERE oid = p.proargtypes[0] AND typtype = 'c'),
        'is_sql', p.prolang IN (SELECT oid FROM pg_language WHERE lanname IN ('sql', 'plpgsql')),
        'search_path', (SELECT option_value FROM pg_options_to_table(p.proconfig) WHERE option_name = 'search_path'),
        'custom_settings', ARRAY(SELECT lower(option_name) FROM pg_options_to_table(p.proconfig) WHERE option_name ~ '[.]'),
        'rule', (SELECT argument FROM keyway.function_rule r JOIN pg_namespace n ON n.nspname = r.schema_name
                 WHERE n.oid = p.pronamespace AND r.function_name = p.proname))
    FROM keyway.passed_arguments(p) a
$$;

CREATE OR REPLACE FUNCTION keyway.describe_functions(builtin boolean) RETURNS json LANGUAGE sql STABLE AS $$
    SELECT coalesce(json_agg(json_build_object(
        'schema', n.nspname, 'name', p.proname, 'aggregate', p.prokind = 'a', 'volatile', p.provolatile = 'v',
        'returns_set', p.proretset,
        'takes', CASE WHEN p.provariadic = 0 AND p.pronargdefaults = 0 AND p.prokind <> 'p'
                       AND p.oid NOT IN (SELECT aggfnoid FROM pg_aggregate WHERE aggkind <> 'n')
                       AND NOT (p.prokind = 'a' AND NOT builtin AND p.proargtypes::oid[] && ARRAY(
                           SELECT oid FROM pg_type WHERE typtype = 'd' UNION ALL
                           SELECT casttarget FROM pg_cast WHERE castcontext = 'i' AND castsource < 16384 AND casttarget >= 16384))
                      THEN p.proargtypes::oid[]::bigint[] END,
        'unread', unread, 'reach', CASE WHEN unread IS NOT NULL THEN keyway.reach(p) END,
        'unread_source', CASE WHEN unread IS NOT NULL AND p.prolang NOT IN (SELECT oid FROM pg_language WHERE lanname IN ('c', 'internal'))
                              THEN coalesce(pg_get_function_sqlbody(p.oid), p.prosrc) END,
        'source', CASE WHEN is_users THEN keyway.function_code(p, (
            SELECT jsonb_object_agg(type, calls) FROM (
                SELECT type, string_agg(code, '; ') FROM keyway.domain_call GROUP BY type) own (type, calls))) END,
        'routine', CASE WHEN is_users AND (t.typname = 'trigger' OR keyway.function_source(p) IS NOT NULL)
                        THEN keyway.describe_routine(p) ELSE '{}' END,
        'columns', CASE
            WHEN t.typtype = 'c' THEN ARRAY(
                SELECT attname::text FROM pg_attribute
                WHERE attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped ORDER BY attnum)
            WHEN cardinality(outputs.names) > 1 THEN ARRAY(
                SELECT coalesce(nullif(name, ''), 'column' || place) FROM unnest(outputs.names) WITH ORDINALITY o (name, place))
            WHEN t.typname IN ('record', 'anyelement', 'anynonarray', 'anycompatible', 'anycompatiblenonarray')
                 OR t.typtype = 'd' AND t.typcategory = 'C' THEN NULL
            ELSE array_remove(outputs.names, '') END)), '[]')
    FROM pg_proc p
    JOIN keyway.lasting_schema n ON n.oid = p.pronamespace
    JOIN pg_type t ON t.oid = p.prorettype
    CROSS JOIN LATERAL (SELECT ARRAY(
        SELECT coalesce(name, '') FROM unnest(p.proargmodes, p.proargnames) a (mode, name) WHERE mode IN ('o', 'b', 't'))
    ) outputs (names)
    CROSS JOIN LATERAL (SELECT NOT builtin AND n.nspname <> 'keyway') owner (is_users)
    CROSS JOIN LATERAL (SELECT CASE WHEN is_users THEN keyway.unread_kind(p) END OFFSET 0) code (unread)
    WHERE (p.oid < 16384) = builtin AND (n.nspname <> 'keyway' OR has_function_privilege('public', p.oid, 'EXECUTE'))
$$;

-- The row types of the scope's relations and their arrays, or with no scope every user type.
CREATE OR REPLACE FUNCTION keyway.types_in(scope oid[]) RETURNS oid[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF scope IS NULL THEN
        RETURN ARRAY(SELECT oid FROM pg_type WHERE oid >= 16384);
    END IF;
    RETURN ARRAY(SELECT unnest(ARRAY[t.oid, typarray]) FROM pg_class c JOIN pg_type t ON t.oid = reltype WHERE c.oid = ANY (scope));
END $$;

CREATE OR REPLACE FUNCTION keyway.describe_types(types oid[]) RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT coalesce(json_agg(json_build_object(
        'relation', coalesce((SELECT typrelid FROM pg_type WHERE oid = t.typelem), t.typrelid)::bigint,
        'oid', t.oid::bigint, 'name', format('%I.%I', n.nspname, t.typname), 'array', t.typarray::bigint,
        'collatable', t.typcollation <> 0,
        'fields', ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = t.typrelid AND t.oid >= 16384 AND attnum > 0 AND NOT attisdropped
                          AND (SELECT relkind = 'c' FROM pg_class WHERE oid = t.typrelid) ORDER BY attnum),
        'holds', CASE t.typtype
            WHEN 'e' THEN '"label"'::json
            WHEN 'd' THEN json_build_object('base', t.typbasetype::bigint)
            WHEN 'r' THEN (SELECT json_build_object('bounds', rngsubtype::bigint) FROM pg_range WHERE rngtypid = t.oid)
            WHEN 'm' THEN (SELECT json_build_object('ranges', rngtypid::bigint) FROM pg_range WHERE rngmultitypid = t.oid) END,
        'form', CASE
            WHEN t.typtype = 'p' THEN 'pseudo'
            WHEN t.typtype = 'c' THEN 'composite'
            WHEN t.typtype = 'b' AND t.typinput = 'array_in'::regproc THEN 'array'
            WHEN t.typsend = 0 OR t.typreceive = 0 OR t.oid < 16384 AND t.typname ~ '^(reg|pg_(node|nd|dep|mcv|brin))' THEN 'other'
            WHEN t.typtype IN ('b', 'e') OR t.oid < 16384 AND t.typtype IN ('r', 'm') THEN 'scalar'
            ELSE 'other' END)), '[]')
    FROM pg_type t JOIN keyway.lasting_schema n ON n.oid = t.typnamespace
    WHERE t.oid = ANY (types) AND n.nspname <> 'keyway');
END $$;

-- Some C libraries' C.UTF-8 misplaces characters, so a sample from every length of encoding decides.
CREATE OR REPLACE FUNCTION keyway.sorts_bytewise(collation_oid oid) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
DECLARE
    agrees boolean;
BEGIN
    EXECUTE format('SELECT array_agg(s ORDER BY s COLLATE %s) = array_agg(s ORDER BY s COLLATE "C") '
                   'FROM (SELECT chr(a) || chr(b) FROM unnest($1) a, unnest($1) b) sample (s)', collation_oid::regcollation)
    INTO agrees
    USING ARRAY[1, 32, 45, 48, 65, 90, 95, 97, 127, 128, 201, 233, 255, 256, 769, 888, 2047, 2048, 8364, 20013,
                55295, 57344, 65533, 65535, 65536, 128512, 131072, 917505, 1114111];
    RETURN agrees;
EXCEPTION WHEN OTHERS THEN
    -- The system no longer has this locale.
    RETURN false;
END $$;

CREATE OR REPLACE FUNCTION keyway.describe_collations(builtin boolean) RETURNS json LANGUAGE sql STABLE AS $$
    SELECT coalesce(json_agg(json_build_object(
        'name', format('%I.%I', n.nspname, c.collname), 'deterministic', c.collisdeterministic,
        'bytewise', CASE
            WHEN provider = 'b' OR provider = 'c' AND locale IN ('C', 'POSIX') THEN true
            WHEN provider = 'c' AND locale ~* '^C[.]UTF-?8$' THEN keyway.sorts_bytewise(c.oid)
            ELSE false END)), '[]')
    FROM pg_collation c
    JOIN keyway.lasting_schema n ON n.oid = c.collnamespace
    JOIN pg_database d ON d.datname = current_database() AND c.collencoding IN (-1, d.encoding)
    CROSS JOIN LATERAL (SELECT CASE c.collprovider WHEN 'd' THEN d.datlocprovider ELSE c.collprovider END,
                               CASE c.collprovider WHEN 'd' THEN d.datcollate ELSE c.collcollate END) l (provider, locale)
    WHERE (c.oid < 16384) = builtin
$$;

-- Columns whose value names one row of a sharded table: one that is unique alone, and the foreign
-- keys to it. Those are co-located, so rows that agree in such a value have the same key. That takes
-- a check at once, of every row: none that is deferred or that a null in another column skips.
CREATE OR REPLACE FUNCTION keyway.identifying_columns(scope oid[]) RETURNS TABLE (relation oid, number smallint, identity text)
LANGUAGE sql STABLE AS $$
    WITH RECURSIVE known (relation, number, identity) AS (
        SELECT indrelid, indkey[0], indrelid || '.' || indkey[0]
        FROM pg_index JOIN keyway.binding b ON b.relation::oid = indrelid AND b.kind = 'sharded'
        WHERE indrelid = ANY (scope) AND indisunique AND indisvalid AND indimmediate AND indnkeyatts = 1 AND indpred IS NULL
        UNION
        SELECT conrelid, conkey[array_position(confkey, number)], identity
        FROM known JOIN pg_constraint c ON confrelid = known.relation AND number = ANY (confkey) AND convalidated
        JOIN keyway.binding b ON b.relation::oid = conrelid AND b.kind = 'sharded'
        WHERE conrelid = ANY (scope) AND NOT EXISTS (SELECT FROM keyway.references_from(conrelid) WHERE name = conname) AND conkey <@ (b.key_numbers || conkey[array_position(confkey, number)])
          AND (cardinality(conkey) = 1 OR NOT condeferrable AND NOT EXISTS (
              SELECT FROM pg_attribute a WHERE attrelid = conrelid AND attnum = ANY (b.key_numbers) AND NOT keyway.is_never_null(a))))
    SELECT relation, number, min(identity) FROM known
    WHERE NOT (SELECT relkind <> 'p' AND relhassubclass AND EXISTS (SELECT FROM pg_inherits WHERE inhparent = relation OFFSET 0)
               FROM pg_class WHERE oid = relation)
    GROUP BY relation, number
$$;

-- `reach` has the scope and all that a write to it may reach.
CREATE OR REPLACE FUNCTION keyway.describe_relations(scope oid[], reach oid[]) RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (WITH RECURSIVE listed AS MATERIALIZED (
        SELECT c.*, n.nspname FROM pg_class c JOIN keyway.lasting_schema n ON n.oid = c.relnamespace
        WHERE c.oid = ANY (scope) AND c.oid >= 16384 AND c.relkind IN ('r', 'p', 'f', 'm', 'S', 'v')
          AND (n.nspname <> 'keyway' OR c.relkind = 'v' AND has_table_privilege('public', c.oid, 'SELECT'))
    ), foreign_key AS MATERIALIZED (
        SELECT conrelid, confrelid, confkey, convalidated, confupdtype IN ('c', 'n', 'd') OR confdeltype IN ('c', 'n', 'd') AS acts
        FROM pg_constraint WHERE conrelid = ANY (reach) AND contype = 'f'
    ), checked AS MATERIALIZED (
        -- A row that changes its partition is inserted anew.
        SELECT oid, names || keyway.column_names(oid, (SELECT partattrs FROM pg_partitioned_table WHERE partrelid = oid)) AS names
        FROM listed, array_cat(keyway.undrawn_columns(oid), keyway.reference_columns(oid)) names WHERE names <> '{}'
    ), shape AS MATERIALIZED (
        SELECT a.attrelid AS oid, array_agg(a.attnum ORDER BY a.attnum) AS numbers, json_agg(json_build_object(
            'name', a.attname, 'type_oid', a.atttypid::bigint, 'is_nullable', NOT keyway.is_never_null(a), 'identifies', i.identity,
            'key_kind', CASE WHEN k.kind <> 'text' OR keyway.is_deterministic(a.attcollation) THEN k.kind END,
            'is_referenced', (a.attrelid, a.attnum) IN (SELECT confrelid, unnest(confkey) FROM foreign_key),
            'is_checked', (a.attname = ANY (checked.names)) IS TRUE,
            'collation', CASE k.kind WHEN 'text' THEN a.attcollation::regcollation::text END,
            -- A default names no column, and printing it without its table takes no lock.
            'default', CASE a.attgenerated WHEN '' THEN pg_get_expr(coalesce(d.adbin, t.typdefaultbin), 0) END,
            'max_length', CASE k.kind WHEN 'text' THEN nullif(greatest(a.atttypmod, t.typtypmod), -1) - 4 END,
            'sequence', CASE WHEN a.attidentity <> '' THEN (keyway.default_kind(a.attrelid, a.attname)).source::text END,
            'generated', CASE WHEN a.attgenerated <> '' THEN 'expression' WHEN a.attidentity = 'a' THEN 'identity_always'
                              WHEN a.attidentity = 'd' THEN 'identity_by_default' END) ORDER BY a.attnum) AS columns
        FROM listed c LEFT JOIN checked USING (oid)
        JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
        JOIN pg_type t ON t.oid = a.atttypid
        CROSS JOIN keyway.key_kind(a.atttypid) k (kind)
        LEFT JOIN pg_attrdef d ON (d.adrelid, d.adnum) = (a.attrelid, a.attnum)
        LEFT JOIN keyway.identifying_columns(scope) i ON (i.relation, i.number) = (a.attrelid, a.attnum)
        GROUP BY a.attrelid
    ), indexed (relation) AS (
        SELECT relation::oid FROM keyway.index_binding
        UNION SELECT confrelid FROM indexed JOIN pg_constraint ON conrelid = indexed.relation
              JOIN keyway.binding b ON b.relation::oid = confrelid AND b.kind = 'sharded'
              WHERE contype = 'f' AND (confupdtype IN ('c', 'n', 'd') OR confdeltype IN ('c', 'n', 'd'))
    ), inherited (oid, trait) AS (
        SELECT tgrelid, 'row_triggers' FROM keyway.user_trigger WHERE tgrelid = ANY (reach) AND tgtype & 1 = 1
        UNION SELECT conrelid, 'points_to_itself' FROM foreign_key WHERE conrelid = confrelid
        UNION SELECT conrelid, 'may_have_orphans' FROM foreign_key WHERE NOT convalidated
        UNION SELECT relation, 'reaches_index' FROM indexed
        UNION SELECT relation, 'held' FROM keyway.held_table
        UNION SELECT oid, 'unlogged' FROM pg_class WHERE oid = ANY (reach) AND relpersistence = 'u'
        UNION SELECT confrelid, 'referenced' FROM foreign_key
        UNION SELECT confrelid, 'cascades' FROM foreign_key WHERE acts
        UNION SELECT oid, 'inherited' FROM listed
              WHERE relkind <> 'p' AND relhassubclass AND EXISTS (SELECT FROM pg_inherits WHERE inhparent = oid OFFSET 0)
        UNION SELECT inhparent, trait FROM inherited JOIN pg_inherits ON inhrelid = oid
    ), probed (oid, columns, drawn) AS (
        SELECT relation::oid, columns, drawn FROM keyway.probed_index WHERE relation = ANY (reach)
        UNION SELECT inhparent, columns, drawn FROM probed JOIN pg_inherits ON inhrelid = oid
    ), triggers AS MATERIALIZED (
        SELECT tgrelid AS oid, array_agg(DISTINCT proname) AS functions
        FROM keyway.user_trigger JOIN pg_proc p ON p.oid = tgfoid WHERE tgrelid = ANY (scope) GROUP BY tgrelid
    ), rewrites AS MATERIALIZED (
        SELECT r.ev_class AS oid, array_agg(DISTINCT o.relname) AS tables FROM pg_rewrite r
        JOIN pg_depend d ON (d.classid, d.objid, d.refclassid) = ('pg_rewrite'::regclass, r.oid, 'pg_class'::regclass)
        JOIN pg_class o ON o.oid = d.refobjid
        WHERE r.ev_type <> '1' AND r.ev_class = ANY (scope) AND o.oid <> r.ev_class GROUP BY r.ev_class
    ), loose AS MATERIALIZED (
        SELECT i.indrelid AS oid, json_agg(json_build_object('name', x.relname, 'columns', ARRAY(
            SELECT (SELECT count(*) FROM pg_attribute WHERE attrelid = i.indrelid AND attnum BETWEEN 1 AND number - 1 AND NOT attisdropped)
            FROM unnest(i.indkey[:i.indnkeyatts - 1]) number WHERE number > 0),
            'is_exact', keyway.is_backed(x.oid) OR EXISTS (
                SELECT FROM keyway.probed_index WHERE relation = i.indrelid AND name = format('%I.%I', i.schema_name, x.relname)))
            ORDER BY x.relname) AS indexes
        FROM keyway.keyless_index i JOIN pg_class x ON x.oid = i.indexrelid
        WHERE i.indrelid = ANY (scope) GROUP BY i.indrelid
    ), probes AS MATERIALIZED (
        SELECT oid, json_agg(json_build_object('columns', columns, 'drawn', drawn) ORDER BY columns, drawn) AS probed FROM probed GROUP BY oid
    ), traits AS MATERIALIZED (
        SELECT oid, array_agg(DISTINCT trait) AS traits FROM (
            TABLE inherited
            UNION ALL SELECT oid, 'row_security' FROM listed WHERE relrowsecurity
            UNION ALL SELECT oid, option_name FROM listed, pg_options_to_table(reloptions) WHERE option_name = 'check_option'
            UNION ALL SELECT attrelid, 'column_grants' FROM pg_attribute WHERE attrelid = ANY (scope) AND attacl IS NOT NULL
            UNION ALL SELECT unnest(extconfig), 'configuration' FROM pg_extension e WHERE extconfig IS NOT NULL AND EXISTS (
                SELECT FROM pg_depend JOIN pg_proc p ON (classid, objid) = ('pg_proc'::regclass, p.oid)
                JOIN pg_language l ON l.oid = prolang WHERE refobjid = e.oid AND provolatile = 'i' AND lanname = 'c')
            UNION ALL SELECT relation, 'free' FROM keyway.sequence WHERE relation = ANY (scope) AND NOT interleaved
                      AND NOT EXISTS (SELECT FROM keyway.owned_sequence WHERE sequence = relation)
            UNION ALL SELECT seqrelid, 'cycles' FROM pg_sequence WHERE seqrelid = ANY (scope) AND seqcycle AND seqmax::numeric - seqmin < 1e9
            UNION ALL SELECT seqrelid, 'cached' FROM keyway.sequence JOIN pg_sequence ON seqrelid = relation
                      WHERE relation = ANY (scope) AND interleaved AND seqcache > 1
            UNION ALL SELECT ev_class, 'rules' FROM pg_rewrite WHERE ev_class = ANY (scope) AND ev_type <> '1'
            UNION ALL SELECT oid, 'reaches_reference' FROM keyway.relations_reaching_reference(reach) oid
            UNION ALL SELECT oid, option_name FROM listed, pg_options_to_table(reloptions)
                      WHERE CASE WHEN option_name IN ('security_invoker', 'security_barrier') THEN option_value::boolean END
        ) every GROUP BY oid)
    SELECT coalesce(json_agg(json_build_object(
        'oid', c.oid::bigint, 'schema', c.nspname, 'name', c.relname, 'rows', c.reltuples, 'family', (keyway.roots(c.oid))[1]::bigint,
        'sharded_children', CASE b.kind WHEN 'reference' THEN ARRAY(
            SELECT DISTINCT coalesce(pg_partition_root(conrelid)::oid, conrelid)::bigint FROM foreign_key
            JOIN keyway.binding child ON child.relation::oid = conrelid AND child.kind = 'sharded' WHERE confrelid = c.oid ORDER BY 1) ELSE '{}' END,
        'triggers', coalesce(functions, '{}'), 'rewritten_to', coalesce(tables, '{}'),
        'unique_without_key', coalesce(indexes, '[]'), 'fires', coalesce(fires, '[]'),
        'evaluates', coalesce(evaluates, '[]'), 'probed', coalesce(probed, '[]'), 'sets_off', coalesce(sets_off, '[]'),
        'remote_references', ARRAY(SELECT name FROM keyway.remote_reference WHERE c.oid IN (source, target) ORDER BY name),
        -- The likeness must cover all that passes from a partition to its parent.
        'partition', (SELECT json_build_object('parent', inhparent::bigint, 'likeness', hashtextextended(
                          ROW(t.traits, fires, evaluates, probed, sets_off)::text, 0)) FROM pg_inherits WHERE inhrelid = c.oid AND c.relispartition),
        'policies', CASE WHEN b.kind = 'sharded' THEN ARRAY(
            SELECT json_build_object(
                'name', polname, 'command', polcmd, 'is_permissive', polpermissive,
                'roles', ARRAY(SELECT pg_get_userbyid(role) FROM unnest(polroles) role WHERE role <> 0),
                'using', pg_catalog.pg_get_expr(polqual, polrelid), 'check', pg_catalog.pg_get_expr(polwithcheck, polrelid),
                'reads_sharded', concat(polqual, polwithcheck) ~ 'RANGETBLENTRY' AND EXISTS (
                    SELECT FROM keyway.tables_read(p.tableoid, p.oid) other JOIN keyway.binding ON relation = other AND kind = 'sharded'
                    WHERE other <> polrelid))
            FROM pg_policy p WHERE polrelid = c.oid AND polname <> keyway.policy_name() ORDER BY polname) ELSE '{}' END,
        'sequence', CASE c.relkind WHEN 'S' THEN c.oid::regclass::text END,
        'columns', coalesce(s.columns, '[]'), 'traits', coalesce(t.traits, '{}'),
        'primary_key', ARRAY(SELECT array_position(s.numbers, number) - 1 FROM pg_constraint k, unnest(k.conkey) number
                             WHERE k.conrelid = c.oid AND k.contype = 'p'),
        'id_column', array_position(s.numbers, b.id_number) - 1,
        'global_indexes', ARRAY(SELECT json_build_object('id', id, 'column', array_position(s.numbers, column_number) - 1)
                                FROM keyway.index_binding i WHERE i.relation::oid = c.oid ORDER BY id),
        'placement', CASE
            WHEN b.kind = 'sharded' THEN json_build_object('sharded', json_build_object(
                'key', ARRAY(SELECT array_position(s.numbers, unnest(b.key_numbers)) - 1), 'scheme', b.scheme))
            WHEN c.relkind = 'v' AND c.nspname <> 'keyway' THEN json_build_object(
                'view', json_build_object('definition', coalesce(rtrim(pg_get_viewdef(c.oid), ';'), '')))
            ELSE to_json(coalesce(b.kind, 'plain')) END)), '[]')
    FROM listed c LEFT JOIN shape s USING (oid) LEFT JOIN traits t USING (oid)
    LEFT JOIN triggers USING (oid) LEFT JOIN rewrites USING (oid) LEFT JOIN loose USING (oid)
    LEFT JOIN probes USING (oid) LEFT JOIN keyway.checks_set_off(reach) k USING (oid)
    LEFT JOIN keyway.triggers_fired(reach) f USING (oid) LEFT JOIN keyway.code_evaluated(reach) e USING (oid)
    LEFT JOIN keyway.binding b ON b.relation::oid = c.oid);
END $$;

-- Escapes all but ASCII where the session's encoding would change it or reject it.
CREATE OR REPLACE FUNCTION keyway.portable(document json) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    result text := document::text;
    point integer;
BEGIN
    IF current_setting('client_encoding') = 'UTF8' THEN
        RETURN result;
    END IF;
    FOR point IN SELECT DISTINCT ascii(m[1]) FROM regexp_matches(result, '[^[:ascii:]]', 'g') m LOOP
        result := replace(result, chr(point), (
            SELECT string_agg(chr(92) || 'u' || lpad(to_hex(unit), 4, '0'), '')
            FROM unnest(CASE WHEN point < 65536 THEN ARRAY[point]
                             ELSE ARRAY[55232 + (point >> 10), 56320 + (point & 1023)] END) unit));
    END LOOP;
    RETURN result;
END $$;

-- Being stable, it reads all under one snapshot. With a `scope`, it replaces only what belongs to those relations.
CREATE OR REPLACE FUNCTION keyway.description(known text, samples oid[]) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    news record := keyway.changed_since(known);
    scope oid[] := coalesce(news.scope, keyway.every_relation());
    reach oid[] := scope;
    acts_only_by_name boolean;
BEGIN
    IF news.scope IS NULL THEN
        PERFORM keyway.plan_for(scope);
        RETURN json_build_object(
            'mark', news.mark, 'relations', keyway.describe_relations(scope, scope), 'types', keyway.describe_types(keyway.types_in(NULL)),
            'functions', keyway.describe_functions(false), 'operators', keyway.describe_operators(),
            'acts_only_by_name', keyway.acts_only_by_name(), 'collations', keyway.describe_collations(false));
    ELSIF scope = '{}' THEN
        RETURN json_build_object('mark', news.mark, 'scope', scope);
    END IF;
    reach := keyway.reach_of_writes(scope, samples);
    PERFORM keyway.plan_for(reach);
    -- A policy may have come, changed, or gone with its table.
    IF EXISTS (SELECT FROM pg_policy WHERE polrelid = ANY (scope))
       OR EXISTS (SELECT FROM unnest(scope) own WHERE (SELECT oid FROM pg_class WHERE oid = own) IS NULL) THEN
        acts_only_by_name := keyway.acts_only_by_name();
    END IF;
    RETURN json_build_object('mark', news.mark, 'scope', scope::bigint[], 'relations', keyway.describe_relations(scope, reach),
                             'types', keyway.describe_types(keyway.types_in(scope)), 'acts_only_by_name', acts_only_by_name);
END $$;

CREATE OR REPLACE FUNCTION keyway.describe(known text DEFAULT NULL, samples oid[] DEFAULT '{}') RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    document json;
BEGIN
    FOR attempt IN 1 .. 5 LOOP
        BEGIN
            SELECT keyway.description(known, samples) INTO document;
            -- Printing a view locks its tables. Rolling back releases them, so that a transaction
            -- that asks doesn't hold up everyone else's DDL until it ends.
            RAISE SQLSTATE 'KW000';
        EXCEPTION
            WHEN SQLSTATE 'KW000' THEN
                RETURN keyway.portable(document);
            -- Something was dropped between being listed and being printed.
            WHEN internal_error OR undefined_table OR undefined_column OR undefined_function OR undefined_object THEN
                IF attempt = 5 THEN
                    RAISE;
                END IF;
        END;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION keyway.describe_builtin() RETURNS text
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT json_build_object('functions', keyway.describe_functions(true),
                             'types', keyway.describe_types(ARRAY(SELECT oid FROM pg_type WHERE oid < 16384)),
                             'collations', keyway.describe_collations(true))::text
$$;

-- Each user type's name, with its OID, its array type's and its relation's on this machine. The rest is as in `description`.
CREATE OR REPLACE FUNCTION keyway.user_types(known text DEFAULT NULL) RETURNS text
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    news record := keyway.changed_since(known);
    types oid[] := keyway.types_in(news.scope);
BEGIN
    RETURN keyway.portable(json_build_object('mark', news.mark, 'scope', news.scope::bigint[], 'types', (
        SELECT coalesce(json_object_agg(format('%I.%I', n.nspname, t.typname), ARRAY[t.oid, t.typarray, t.typrelid]::bigint[]), '{}')
        FROM pg_type t JOIN keyway.lasting_schema n ON n.oid = t.typnamespace
        WHERE t.oid = ANY (types) AND n.nspname <> 'keyway' AND (t.typtype <> 'b' OR t.typinput <> 'array_in'::regproc))));
END $$;
