-- What `keyway verify` asks each machine. All of it only reads.

-- Changes whenever something happens that an older snapshot can't hide.
CREATE OR REPLACE FUNCTION keyway.layout() RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN concat_ws(' ', keyway.schema_version(), (SELECT required FROM keyway.epoch), (SELECT epoch FROM keyway.cluster),
        (SELECT sum(hashint8extended(relfilenode::int8, oid::int8)) FROM pg_class
         WHERE oid >= 16384 AND relpersistence <> 't'));
END $$;

-- MAINTAIN is left out because only some versions of Postgres have it.
CREATE OR REPLACE FUNCTION keyway.print_grants(acl aclitem[]) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT 'grants ' || string_agg(DISTINCT item, ', ' ORDER BY item)
            FROM aclexplode(CASE WHEN cardinality(acl) > 0 THEN acl END),
                 concat(privilege_type, CASE WHEN is_grantable THEN '*' END, ' to ',
                        CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END) item
            WHERE privilege_type <> 'MAINTAIN');
END $$;

CREATE OR REPLACE FUNCTION keyway.print_access(kind "char", owner oid, acl aclitem[]) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN concat_ws(', ', 'owner ' || owner::regrole, keyway.print_grants(coalesce(acl, acldefault(kind, owner))));
END $$;

-- All that must be the same on every machine. `printed` is what depends on the version of Postgres.
-- Left out, because Keyway makes them differ: guards, a sequence's step and cycling, whether a
-- materialized view is filled, and whether a reference table's triggers fire.
CREATE OR REPLACE FUNCTION keyway.schema_items()
RETURNS TABLE (kind text, name text, part_of text, facts text, printed text) LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY
    WITH space AS (
        SELECT * FROM pg_namespace WHERE nspname NOT IN ('keyway', 'information_schema') AND nspname !~ '^pg_'
    ), packaged AS (
        SELECT classid, objid FROM pg_depend WHERE deptype = 'e'
    ), class AS (
        SELECT c.*, format('%I.%I', nspname, relname) COLLATE "default" AS label,
               c.oid IN (SELECT relation::oid FROM keyway.binding WHERE kind = 'reference') AS is_copied
        FROM pg_class c JOIN space n ON n.oid = relnamespace
        WHERE relkind IN ('r', 'p', 'f', 'v', 'm', 'S') AND ('pg_class'::regclass::oid, c.oid) NOT IN (TABLE packaged))

    SELECT CASE WHEN relkind IN ('v', 'm') THEN 'view' ELSE 'table' END, label, NULL::text,
           concat_ws(', ', 'kind ' || relkind::text, CASE relpersistence WHEN 'u' THEN 'unlogged' END,
               CASE WHEN relrowsecurity THEN 'row security' END, CASE WHEN relforcerowsecurity THEN 'forced' END,
               CASE relkind WHEN 'v' THEN (SELECT string_agg(o, ', ' ORDER BY o) FROM unnest(reloptions) o) END,
               (SELECT 'child of ' || string_agg(inhparent::regclass::text, ', ' ORDER BY inhseqno)
                FROM pg_inherits WHERE inhrelid = c.oid),
               (SELECT 'columns ' || string_agg(quote_ident(attname), ', ' ORDER BY attnum)
                FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped),
               keyway.print_access('r', relowner, relacl)) COLLATE "default",
           concat_ws(' ', CASE relkind WHEN 'v' THEN pg_get_viewdef(oid)
               -- Inside another query, its columns are printed with their tables' names.
               WHEN 'm' THEN regexp_replace(keyway.pg_get_viewdef(oid), '(\w+|"[^"]*")[.]|\s', '', 'g') END,
                     CASE relkind WHEN 'p' THEN pg_get_partkeydef(oid) END, pg_get_expr(relpartbound, oid)) COLLATE "default"
    FROM class c WHERE relkind <> 'S'
    UNION ALL
    SELECT 'column', format('%s.%I', label, attname), label,
           concat_ws(', ', format_type(atttypid, atttypmod), CASE WHEN attnotnull THEN 'not null' END,
               'collation ' || nullif(nullif(attcollation, 0), 100)::regcollation,
               'identity ' || nullif(attidentity::text, ''), 'generated ' || nullif(attgenerated::text, ''),
               CASE WHEN atthasdef THEN 'with a default' END, keyway.print_grants(attacl)),
           pg_get_expr(adbin, adrelid)
    FROM class c JOIN pg_attribute ON attrelid = c.oid AND attnum > 0 AND NOT attisdropped
    LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum) WHERE relkind <> 'S'
    UNION ALL
    SELECT 'sequence', label, NULL,
           format('%s from %s to %s, %s', seqtypid::regtype, seqmin, seqmax, keyway.print_access('s', relowner, relacl)), NULL
    FROM class c JOIN pg_sequence ON seqrelid = c.oid
    UNION ALL
    SELECT 'constraint', format('%I on %s', conname, label), label,
           concat_ws(', ', 'kind ' || contype::text, CASE WHEN NOT convalidated THEN 'not valid' END,
               CASE WHEN NOT is_copied AND k.oid IN (SELECT tgconstraint FROM pg_trigger WHERE tgenabled = 'D')
                         AND k.oid NOT IN (SELECT foreign_key FROM keyway.remote_reference) THEN 'disabled' END),
           keyway.unwrap_check(pg_get_constraintdef(k.oid))
    FROM class c JOIN pg_constraint k ON conrelid = c.oid
    -- A foreign key to a partitioned table has a helper for each partition, named differently by each version.
    WHERE contype NOT IN ('n', 't') AND NOT (contype = 'f' AND conparentid <> 0)
    UNION ALL
    SELECT 'index', indexrelid::regclass::text, label,
           concat_ws(', ', 'on ' || label, CASE WHEN indisunique THEN 'unique' END,
                     CASE WHEN NOT indisvalid THEN 'invalid' END),
           pg_get_indexdef(indexrelid)
    FROM class c JOIN pg_index ON indrelid = c.oid
    UNION ALL
    SELECT 'trigger', format('%I on %s', tgname, label), label,
           concat_ws(', ', t.tgfoid::regproc, CASE WHEN NOT is_copied THEN CASE t.tgenabled
               WHEN 'D' THEN 'disabled' WHEN 'A' THEN 'enabled always' WHEN 'R' THEN 'enabled for replicas' END END),
           pg_get_triggerdef(t.oid)
    FROM keyway.user_trigger JOIN pg_trigger t USING (tgrelid, tgname) JOIN class c ON c.oid = tgrelid
    UNION ALL
    SELECT 'rewrite rule', format('%I on %s', rulename, label), label, 'state ' || ev_enabled::text, pg_get_ruledef(r.oid)
    FROM class c JOIN pg_rewrite r ON ev_class = c.oid AND rulename <> '_RETURN'
    UNION ALL
    SELECT 'policy', format('%I on %s', polname, label), label,
           concat_ws(', ', 'command ' || polcmd::text, CASE WHEN NOT polpermissive THEN 'restrictive' END,
               (SELECT 'to ' || string_agg(r::text, ', ' ORDER BY r::text) FROM unnest(polroles::regrole[]) r)),
           concat_ws(' ', 'USING ' || pg_get_expr(polqual, polrelid), 'WITH CHECK ' || pg_get_expr(polwithcheck, polrelid))
    FROM class c JOIN pg_policy ON polrelid = c.oid AND polname <> keyway.policy_name()
    UNION ALL
    SELECT 'function', p.oid::regprocedure::text, NULL,
           concat_ws(', ', keyway.queuing_source(p), 'returns ' || pg_get_function_result(p.oid), 'volatility ' || provolatile::text,
               CASE WHEN prosecdef THEN 'security definer' END, keyway.print_access('f', proowner, proacl)),
           CASE prokind WHEN 'a' THEN (SELECT concat_ws(', ', aggtransfn, aggfinalfn, aggcombinefn, agginitval)
                                       FROM pg_aggregate WHERE aggfnoid = p.oid)
                        ELSE replace(pg_get_functiondef(p.oid), prosrc, keyway.queuing_source(p)) END
    FROM pg_proc p JOIN space n ON n.oid = pronamespace
    WHERE ('pg_proc'::regclass::oid, p.oid) NOT IN (TABLE packaged)
    UNION ALL
    SELECT 'type', t.oid::regtype::text, NULL,
           concat_ws(', ', CASE typtype
               WHEN 'e' THEN (SELECT 'enum ' || string_agg(quote_literal(enumlabel), ', ' ORDER BY enumsortorder)
                              FROM pg_enum WHERE enumtypid = t.oid)
               WHEN 'd' THEN 'domain over ' || format_type(typbasetype, typtypmod)
               WHEN 'r' THEN (SELECT 'range of ' || rngsubtype::regtype FROM pg_range WHERE rngtypid = t.oid)
               ELSE (SELECT string_agg(format('%I %s', attname, format_type(atttypid, atttypmod)), ', ' ORDER BY attnum)
                     FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0 AND NOT attisdropped) END,
               CASE WHEN typnotnull THEN 'not null' END, keyway.print_access('T', typowner, typacl)),
           concat_ws(', ', pg_get_expr(typdefaultbin, 0),
               (SELECT string_agg(pg_get_constraintdef(k.oid), ', ' ORDER BY conname) FROM pg_constraint k
                WHERE contypid = t.oid AND contype <> 'n'))
    FROM pg_type t JOIN space n ON n.oid = typnamespace
    WHERE (typtype IN ('e', 'd', 'r') OR typrelid IN (SELECT oid FROM pg_class WHERE relkind = 'c'))
      AND ('pg_type'::regclass::oid, t.oid) NOT IN (TABLE packaged)
    UNION ALL
    SELECT 'operator', o.oid::regoperator::text, NULL, oprcode::text, NULL
    FROM pg_operator o JOIN space n ON n.oid = oprnamespace
    WHERE ('pg_operator'::regclass::oid, o.oid) NOT IN (TABLE packaged)
    UNION ALL
    SELECT 'schema', quote_ident(nspname), NULL, keyway.print_access('n', nspowner, nspacl), NULL FROM space
    UNION ALL
    SELECT 'extension', quote_ident(extname), NULL, 'in schema ' || extnamespace::regnamespace, 'version ' || extversion
    FROM pg_extension
    UNION ALL
    SELECT 'default privileges', concat('of ', defaclrole::regrole, ' for kind ', defaclobjtype,
                                        ' in ' || nullif(defaclnamespace, 0)::regnamespace), NULL,
           keyway.print_grants(defaclacl), NULL
    FROM pg_default_acl
    UNION ALL
    SELECT 'rule for table', format('%I.%I', schema_name, table_name), NULL,
           concat_ws(' ', concat_ws(' by ', kind, nullif(array_to_string(key_columns, ', '), '')), layout, 'id ' || id_column)
           || CASE WHEN colocates_references THEN ', with co-located references' ELSE '' END, NULL
    FROM keyway.rule
    UNION ALL
    SELECT 'bound rule for table', label, label,
           concat_ws(' ', concat_ws(' by ', kind, nullif(array_to_string(key_columns, ', '), '')), layout, 'id ' || id_column), NULL
    FROM keyway.binding JOIN class c ON c.oid = relation
    UNION ALL
    SELECT 'global index on', format('%I.%I.%I', r.schema_name, r.table_name, r.column_name), NULL,
           concat_ws(' behind ', 'number ' || id, constraint_name), NULL
    FROM keyway.index_rule r LEFT JOIN keyway.index_binding USING (id)
    UNION ALL
    SELECT 'rule for function', format('%I.%I', schema_name, function_name), NULL, argument, NULL
    FROM keyway.function_rule;
END $$;

-- The guards that `install_guards` would restore, and the triggers that `reconcile` would switch off.
CREATE OR REPLACE FUNCTION keyway.guard_faults() RETURNS TABLE (target text, fault text) LANGUAGE plpgsql STABLE AS $$
DECLARE
    home boolean := keyway.at_home();
BEGIN
    RETURN QUERY
    SELECT label, format('guard %s on table %s %s', g.name, label, flaw) COLLATE "default"
    FROM keyway.user_relation t JOIN keyway.wanted_guards(home) g USING (relation)
    LEFT JOIN pg_trigger ON (tgrelid, tgname) = (t.relation, g.name)
    CROSS JOIN LATERAL (SELECT format('%I.%I', t.schema_name, t.table_name) COLLATE "default", CASE
        WHEN tgenabled IS NULL THEN 'is missing'
        WHEN tgenabled::text <> CASE WHEN g.always THEN 'A' ELSE 'O' END THEN 'is not enabled as Keyway left it'
        WHEN strpos(g.definition, tgfoid::regproc::text || '(') = 0 THEN 'calls another function' END) f (label, flaw)
    WHERE flaw IS NOT NULL
    UNION ALL
    SELECT r.target::text, format('trigger %I on reference table %s would fire on this copy too', trigger_name, r.target)
    FROM keyway.triggers_run_at_home(ARRAY(SELECT relation FROM keyway.binding WHERE kind = 'reference')) r
    WHERE NOT home AND state <> 'D' AND (r.target, trigger_name) IN (SELECT tgrelid, tgname FROM keyway.user_trigger)
    UNION ALL
    SELECT DISTINCT m.target::text, format('a constraint''s trigger on table %s would fire where it must not', m.target)
    FROM keyway.wrong_mutes(keyway.every_relation()) m WHERE definition IS NOT NULL
    UNION ALL
    SELECT relation::regclass::text, format('table %s %s, so its rows can''t be checked', relation::regclass, obstacle[1])
    FROM keyway.user_relation, keyway.hides_rows(relation) obstacle WHERE relkind <> 'S' AND obstacle IS NOT NULL;
END $$;

REVOKE ALL ON FUNCTION keyway.layout, keyway.print_grants, keyway.print_access, keyway.schema_items, keyway.guard_faults
FROM PUBLIC;
