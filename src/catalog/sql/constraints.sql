-- Refusing what no machine could enforce, or compute, from its own rows.

CREATE OR REPLACE FUNCTION keyway.check_inheritance(scope oid[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM keyway.refuse(format('table %s must have the same rule as its parent %s', t.relation::regclass,
                                 i.inhparent::regclass),
                          'Declare the rule on the topmost table only; keyway.plain_table drops a child''s own.')
    FROM pg_inherits i
    JOIN keyway.user_relation t ON t.relation = i.inhrelid
    LEFT JOIN keyway.binding parent ON parent.relation::oid = i.inhparent
    LEFT JOIN keyway.binding child ON child.relation::oid = i.inhrelid
    LEFT JOIN keyway.rule own ON (own.schema_name, own.table_name) = (t.schema_name, t.table_name)
    WHERE i.inhrelid = ANY (scope) AND (
        (parent.kind, parent.key_columns, parent.layout) IS DISTINCT FROM (child.kind, child.key_columns, child.layout)
        OR own.kind IS NOT NULL
           AND (own.kind, own.key_columns, own.layout) IS DISTINCT FROM (child.kind, child.key_columns, child.layout));
END $$;

-- The foreign keys between sharded tables that leave out the target's key, as an ORM's to `id` do, and are declared to keep to one.
CREATE OR REPLACE VIEW keyway.keyless_reference AS
SELECT c.oid AS foreign_key, c.conname AS name, source.relation AS source, target.relation AS target,
       c.condeferrable AS may_wait, format('%s AND (%s)', pairs.match, keys.apart) AS strays,
       keys.differ AS key_differs, pairs.differ AS columns_differ
FROM pg_constraint c
JOIN keyway.binding source ON source.relation::oid = c.conrelid AND source.kind = 'sharded'
JOIN keyway.binding target ON target.relation::oid = c.confrelid AND target.kind = 'sharded' AND target.scheme = source.scheme
CROSS JOIN LATERAL (
    SELECT string_agg(concat('(new.', quote_ident(own), ' = parent.', quote_ident(theirs),
                             CASE kind WHEN 'text' THEN ' COLLATE "C"' END, ') IS NOT TRUE'), ' OR '),
           string_agg(concat('($1).', quote_ident(theirs), ' IS DISTINCT FROM ($2).', quote_ident(theirs)), ' OR ')
    FROM unnest(source.key_columns, target.key_columns, keyway.kinds(source.scheme)) part (own, theirs, kind)) keys (apart, differ)
CROSS JOIN LATERAL (
    SELECT string_agg(format('parent.%I OPERATOR(%s.%s) new.%I', theirs.attname, o.oprnamespace::regnamespace, o.oprname,
                             own.attname), ' AND ' ORDER BY place),
           string_agg(format('format(''%%s'', ($1).%1$I) <> format(''%%s'', ($2).%1$I) COLLATE "C"', theirs.attname),
                      ' OR ' ORDER BY place)
    FROM unnest(c.conkey, c.confkey, c.conpfeqop) WITH ORDINALITY pair (own_number, their_number, equals, place)
    JOIN pg_attribute own ON (own.attrelid, own.attnum) = (c.conrelid, own_number)
    JOIN pg_attribute theirs ON (theirs.attrelid, theirs.attnum) = (c.confrelid, their_number)
    JOIN pg_operator o ON o.oid = equals) pairs (match, differ)
WHERE c.contype = 'f' AND NOT target.key_numbers <@ c.confkey AND EXISTS (
    SELECT FROM keyway.binding root JOIN keyway.rule USING (schema_name, table_name)
    WHERE colocates_references AND root.relation = ANY (keyway.roots(c.conrelid)) OFFSET 0);

-- Gives their guards what to test. A new one is tested on the rows that are there already.
CREATE OR REPLACE FUNCTION keyway.note_local_references(scope oid[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    item record;
BEGIN
    FOR item IN
        SELECT foreign_key, ROW(w.*)::keyway.local_reference AS wanted, w.name, w.source, w.target, w.strays, known.name IS NULL AS is_new
        FROM (SELECT * FROM keyway.keyless_reference WHERE source = ANY (scope)) w
        FULL JOIN (SELECT * FROM keyway.local_reference WHERE source = ANY (scope)) known USING (foreign_key)
        WHERE ROW(w.*)::text IS DISTINCT FROM ROW(known.*)::text
    LOOP
        DELETE FROM keyway.local_reference WHERE foreign_key = item.foreign_key;
        CONTINUE WHEN item.name IS NULL;
        IF item.foreign_key IN (SELECT foreign_key FROM keyway.remote_reference) AND EXISTS (
            SELECT FROM keyway.family(item.source) member WHERE keyway.has_row(member)) THEN
            PERFORM keyway.refuse(format('the rows of table %s may point through "%s" to other machines', item.source, item.name),
                                  'In one transaction, drop the foreign key, declare the rule, and add the foreign key again.');
        ELSIF item.is_new AND keyway.has_row(item.source, format('EXISTS (SELECT FROM %s parent WHERE %s)', item.target, item.strays)) THEN
            PERFORM keyway.reject_stray_reference(item.source, item.name);
        END IF;
        INSERT INTO keyway.local_reference SELECT (item.wanted).*;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION keyway.check_foreign_keys(scope oid[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM keyway.refuse(
        format('foreign key "%s" from reference table %s to %s table %s would span machines', c.conname,
               source.relation, coalesce(target.kind, 'plain'), c.confrelid::regclass),
        format('Make %s a reference table first, or leave %s plain.', c.confrelid::regclass, source.relation))
    FROM pg_constraint c JOIN keyway.binding source ON source.relation::oid = c.conrelid AND source.kind = 'reference'
    LEFT JOIN keyway.binding target ON target.relation::oid = c.confrelid
    WHERE c.conrelid = ANY (scope) AND c.contype = 'f' AND target.kind IS DISTINCT FROM 'reference';
END $$;

-- The tables that a policy or a view's rule reads, through any views.
CREATE OR REPLACE FUNCTION keyway.tables_read(class regclass, object oid) RETURNS SETOF oid
LANGUAGE sql STABLE ROWS 2 AS $$
    WITH RECURSIVE seen (relation) AS (
        SELECT refobjid FROM pg_depend WHERE (classid, objid, refclassid) = (class, object, 'pg_class'::regclass)
        UNION
        SELECT d.refobjid FROM seen
        JOIN pg_class v ON v.oid = relation AND v.relkind = 'v'
        JOIN pg_rewrite r ON r.ev_class = v.oid AND r.ev_type = '1'
        JOIN pg_depend d ON (d.classid, d.objid, d.refclassid) = ('pg_rewrite'::regclass, r.oid, 'pg_class'::regclass))
    SELECT oid FROM seen JOIN pg_class ON oid = relation WHERE relkind IN ('r', 'p', 'm', 'f')
$$;

CREATE OR REPLACE FUNCTION keyway.check_policies(scope oid[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM keyway.refuse(
        format('policy "%s" on table %s reads table %s, whose rows may be on another machine',
               p.polname, p.polrelid::regclass, other::regclass),
        format('Make %s a reference table, or test only the row''s own columns and settings.', other::regclass))
    FROM pg_policy p
    CROSS JOIN keyway.tables_read('pg_policy', p.oid) other
    LEFT JOIN keyway.binding own ON own.relation::oid = p.polrelid
    LEFT JOIN keyway.binding theirs ON theirs.relation::oid = other
    WHERE p.polrelid = ANY (scope) AND other <> p.polrelid AND CASE theirs.kind
        -- The proxy sees to it that the two keys are equal.
        WHEN 'sharded' THEN (own.scheme = theirs.scheme) IS NOT TRUE WHEN 'reference' THEN false ELSE own.kind IS NOT NULL END;
END $$;

-- Off home, where a materialized view would have only this machine's part.
CREATE OR REPLACE FUNCTION keyway.check_materialized_views(scope oid[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM keyway.refuse(format('materialized view %s would be filled from a part of sharded table %s', v.oid::regclass, b.relation),
                          'Create it in a statement of its own, or WITH NO DATA.')
    FROM pg_class v JOIN pg_rewrite r ON r.ev_class = v.oid
    CROSS JOIN keyway.tables_read('pg_rewrite', r.oid) other
    JOIN keyway.binding b ON b.relation::oid = other AND b.kind = 'sharded'
    WHERE v.oid = ANY (scope) AND v.relkind = 'm' AND relispopulated AND age(r.xmin) <= 0;
END $$;

-- The table's owner applies shipped rows to the copies, and they must arrive unchanged.
CREATE OR REPLACE FUNCTION keyway.check_reference_tables(scope oid[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM keyway.refuse(
        format('reference table %s cannot have %s', b.relation,
               CASE WHEN c.relforcerowsecurity THEN 'forced row-level security' ELSE 'rewrite rules' END),
        CASE WHEN c.relforcerowsecurity THEN 'Enable row-level security without FORCE.' ELSE 'Use a trigger.' END)
    FROM keyway.binding b JOIN pg_class c ON c.oid = b.relation
    WHERE b.relation = ANY (scope) AND b.kind = 'reference'
      AND (c.relforcerowsecurity OR EXISTS (SELECT FROM pg_rewrite WHERE ev_class = c.oid));
END $$;

-- Before Postgres 18, an AFTER trigger that a cascade sets off runs as whoever ran the outer
-- statement. On a copy that is the reference table's owner, whose rights it must not gain.
CREATE OR REPLACE FUNCTION keyway.check_cascades(scope oid[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM keyway.refuse(
        format('trigger "%s" on table %s would run as the owner of reference table %s', t.tgname, c.oid::regclass,
               r.oid::regclass),
        'A foreign key''s action leads from one table to the other. Give them the same owner.')
    FROM (WITH RECURSIVE reached (origin, relation) AS (
              SELECT relation::oid, relation::oid FROM keyway.binding WHERE relation = ANY (scope) AND kind = 'reference'
              UNION
              SELECT origin, conrelid FROM reached JOIN pg_constraint ON confrelid = relation
              WHERE conrelid = ANY (scope) AND (confupdtype IN ('c', 'n', 'd') OR confdeltype IN ('c', 'n', 'd'))
                AND conrelid NOT IN (SELECT relation::oid FROM keyway.binding WHERE kind = 'reference'))
          TABLE reached) cascade
    JOIN keyway.user_trigger t ON t.tgrelid = cascade.relation AND t.tgtype & 2 = 0 AND t.tgtype & 24 <> 0
    JOIN pg_class c ON c.oid = cascade.relation
    JOIN pg_class r ON r.oid = cascade.origin
    WHERE NOT pg_has_role(c.relowner, r.relowner, 'USAGE');
END $$;

-- Its subscribers would get the catalog, with the cluster's secret.
CREATE OR REPLACE FUNCTION keyway.check_publications() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM keyway.refuse(format('publication "%s" would include Keyway''s own tables', pubname),
                          'Name the tables, or use FOR TABLES IN SCHEMA.')
    FROM pg_publication p
    WHERE puballtables AND age(p.xmin) <= 0
       OR EXISTS (SELECT FROM pg_publication_namespace n
                  WHERE pnpubid = p.oid AND pnnspid = 'keyway'::regnamespace AND age(n.xmin) <= 0)
       OR EXISTS (SELECT FROM pg_publication_rel r JOIN pg_class c ON c.oid = prrelid
                  WHERE prpubid = p.oid AND relnamespace = 'keyway'::regnamespace AND age(r.xmin) <= 0);
END $$;

-- A crash would empty one machine's copy of such a table, or have such a sequence give its values again.
CREATE OR REPLACE FUNCTION keyway.log_shared_relations(scope oid[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    item record;
BEGIN
    FOR item IN
        SELECT c.oid::regclass AS relation, CASE relkind WHEN 'S' THEN 'SEQUENCE' ELSE 'TABLE' END AS kind FROM pg_class c
        WHERE c.oid = ANY (scope) AND relpersistence = 'u' AND relnamespace <> 'keyway'::regnamespace AND CASE relkind
            WHEN 'r' THEN c.oid IN (SELECT relation FROM keyway.binding WHERE schema_name <> 'keyway_reshard')
            WHEN 'S' THEN NOT EXISTS (
                SELECT FROM pg_depend WHERE (classid, objid, refclassid) = ('pg_class'::regclass, c.oid, 'pg_class'::regclass)
                  AND refobjid NOT IN (SELECT relation FROM keyway.binding)) END
        ORDER BY c.oid
    LOOP
        EXECUTE format('ALTER %s %s SET LOGGED', item.kind, item.relation);
    END LOOP;
END $$;
