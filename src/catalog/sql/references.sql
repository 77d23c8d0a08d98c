-- Foreign keys whose two rows may be on different machines. Their own triggers would look only at this machine, so they are
-- disabled or muted. Guards note each change instead, and `exec::effects::references` carries out what it needs:
--   added       a row points to these values, so a target must have them
--   validated   the same, for a row that was there before its constraint
--   removed     a target has lost these values, so no row may point to them, unless another target has them
--   restricted  the same with no exception, and never deferred
--   deleted     the rows that point to them get ON DELETE's action
--   updated     or ON UPDATE's

-- As `remote_reference` should have them. A partition's copy of its parent's is left out.
CREATE OR REPLACE VIEW keyway.spanning_reference AS
SELECT c.oid AS foreign_key, c.conname AS name, c.conrelid::regclass AS source, c.confrelid::regclass AS target,
       ARRAY(SELECT (own.attname, theirs.attname, types[1], types[2], coalesce(' COLLATE ' || (
                        SELECT format('%s.%I', collnamespace::regnamespace, collname) FROM pg_collation WHERE oid = theirs.attcollation), ''),
                     format('OPERATOR(%s.%s)', o.oprnamespace::regnamespace, o.oprname))::keyway.column_pair
             FROM unnest(c.conkey, c.confkey, c.conpfeqop) WITH ORDINALITY pair (own_number, their_number, equals, place)
             JOIN pg_attribute own ON (own.attrelid, own.attnum) = (c.conrelid, own_number)
             JOIN pg_attribute theirs ON (theirs.attrelid, theirs.attnum) = (c.confrelid, their_number)
             JOIN pg_operator o ON o.oid = equals
             CROSS JOIN LATERAL (
                 SELECT array_agg(CASE WHEN typtype = 'e' OR typtype = 'b' AND typcategory <> 'A' THEN format('%s.%I', typnamespace::regnamespace, typname) END
                                  ORDER BY side)
                 FROM unnest(ARRAY[own.atttypid, theirs.atttypid]) WITH ORDINALITY given (type, side)
                 JOIN pg_type t ON t.oid = keyway.base_type(type)) both_sides (types)
             ORDER BY place) AS pairs,
       c.confdeltype AS on_delete, c.confupdtype AS on_update, c.confmatchtype AS match_type, c.condeferrable AS is_deferrable,
       c.condeferred AS is_deferred, keyway.column_names(c.conrelid, coalesce(c.confdelsetcols, c.conkey)) AS cleared
FROM pg_constraint c
LEFT JOIN keyway.binding source ON source.relation::oid = c.conrelid
LEFT JOIN keyway.binding target ON target.relation::oid = c.confrelid
WHERE c.contype = 'f' AND c.conparentid = 0 AND 'sharded' IN (source.kind, target.kind) AND 'reference' NOT IN (concat(source.kind), concat(target.kind))
  AND ((source.scheme = target.scheme) IS NOT TRUE OR EXISTS (
      SELECT * FROM unnest(source.key_numbers, target.key_numbers) EXCEPT SELECT * FROM unnest(c.conkey, c.confkey)))
  AND NOT EXISTS (SELECT FROM keyway.local_reference WHERE source = c.conrelid AND foreign_key = c.oid OFFSET 0);

CREATE OR REPLACE FUNCTION keyway.has_action(own keyway.remote_reference) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN own.on_delete IN ('c', 'n', 'd') OR own.on_update IN ('c', 'n', 'd');

-- A table with its partitions, which share its foreign keys.
CREATE OR REPLACE FUNCTION keyway.with_partitions(relation regclass) RETURNS SETOF oid LANGUAGE sql STABLE ROWS 2 AS $$
    SELECT keyway.family(relation)::oid FROM pg_class WHERE oid = relation AND relkind = 'p' UNION SELECT relation::oid
$$;

-- The foreign keys that a table's rows point through.
CREATE OR REPLACE FUNCTION keyway.references_from(relation regclass) RETURNS SETOF keyway.remote_reference
LANGUAGE plpgsql STABLE ROWS 2 SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN QUERY SELECT * FROM keyway.remote_reference WHERE source = ANY (relation || ARRAY(SELECT pg_partition_ancestors(relation)));
END $$;

-- The columns of either side.
CREATE OR REPLACE FUNCTION keyway.reference_columns(relation regclass) RETURNS name[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(SELECT pair.source FROM keyway.references_from(relation), unnest(pairs) pair
                 UNION SELECT pair.target FROM keyway.remote_reference own, unnest(pairs) pair WHERE own.target = relation ORDER BY 1);
END $$;

CREATE OR REPLACE FUNCTION keyway.check_remote_references(scope oid[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM keyway.refuse(format('foreign key "%s" of table %s would span machines, which it can''t %s', name, source, obstacle),
                          'Shard both tables by the columns of the foreign key, or make its target a reference table.')
    FROM keyway.remote_reference own JOIN pg_class s ON s.oid = source JOIN pg_class t ON t.oid = target JOIN pg_roles o ON o.oid = s.relowner,
    LATERAL (SELECT CASE
        WHEN t.relkind = 'p' OR t.relispartition THEN 'to a partitioned table'
        WHEN EXISTS (SELECT FROM unnest(pairs) WHERE source_type IS NULL OR target_type IS NULL) THEN 'with an array, a range or a composite type'
        -- An enum's casts are its owner's code, which the lookup must not run.
        WHEN EXISTS (SELECT FROM unnest(pairs) JOIN pg_type ON oid IN (source_type::regtype, target_type::regtype)
                     WHERE source_type <> target_type AND (typtype = 'e' OR oid = 'bpchar'::regtype)) THEN 'between an enum or char(n) and another type'
        WHEN NOT keyway.has_action(own) THEN NULL
        WHEN s.relforcerowsecurity AND NOT o.rolsuper AND NOT o.rolbypassrls THEN 'with an action under forced row-level security'
        WHEN EXISTS (SELECT FROM keyway.user_trigger JOIN keyway.binding ON relation = source WHERE tgrelid = source AND tgtype & 1 = 0 AND tgtype & 24 > 0)
            THEN 'with an action that fires a statement-level trigger' END) found (obstacle)
    WHERE source = ANY (scope) AND obstacle IS NOT NULL;
END $$;

CREATE OR REPLACE FUNCTION keyway.note_remote_references(scope oid[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    item record;
    changed oid[] := '{}';
    former oid[] := '{}';
BEGIN
    FOR item IN
        SELECT foreign_key, w::text AS wanted, coalesce(w.source, known.source) AS source, coalesce(w.target, known.target) AS target
        FROM (SELECT * FROM keyway.spanning_reference WHERE source = ANY (scope)) w
        FULL JOIN (SELECT * FROM keyway.remote_reference WHERE source = ANY (scope)) known USING (foreign_key) WHERE w::text IS DISTINCT FROM known::text
    LOOP
        DELETE FROM keyway.remote_reference WHERE foreign_key = item.foreign_key;
        INSERT INTO keyway.remote_reference SELECT (item.wanted::keyway.remote_reference).* WHERE item.wanted IS NOT NULL;
        former := former || item.foreign_key;
        changed := changed || item.target::oid || ARRAY(SELECT keyway.with_partitions(item.source));
    END LOOP;
    PERFORM keyway.refresh_guard(changed, 'keyway_refer_update');
    PERFORM keyway.switch_trigger(tgrelid, tgname, state)
    FROM (WITH RECURSIVE tree (root, member) AS (
              SELECT own, own FROM (SELECT unnest(former) UNION SELECT foreign_key FROM keyway.remote_reference
                                    WHERE source = ANY (scope) OR target = ANY (scope)) roots (own)
              UNION ALL SELECT root, oid FROM tree JOIN pg_constraint ON conparentid = member)
          SELECT member, CASE WHEN root IN (SELECT foreign_key FROM keyway.remote_reference) THEN 'D' ELSE 'O' END FROM tree) own (member, state)
    JOIN pg_trigger ON tgconstraint = member AND tgenabled::text <> state;
    PERFORM keyway.install_owners_functions('actor', 'text', 'LANGUAGE plpgsql AS $b$BEGIN EXECUTE $1; END$b$',
                                            ARRAY(SELECT source FROM keyway.remote_reference own WHERE keyway.has_action(own)));
END $$;

-- As text, in a form that any session reads alike.
CREATE OR REPLACE FUNCTION keyway.parts_sql(own keyway.remote_reference, is_target boolean, row_sql text) RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN (SELECT format('ARRAY[%s]', string_agg(format('CASE WHEN %1$s.%2$I IS NOT NULL THEN concat(%1$s.%2$I) COLLATE "C" END', row_sql,
                                                         CASE WHEN is_target THEN target ELSE source END), ', ')) FROM unnest(own.pairs));
END $$;

CREATE OR REPLACE FUNCTION keyway.reject_reference(own keyway.remote_reference, kind text, parts text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    source name := (SELECT relname FROM pg_class WHERE oid = own.source);
    target name := (SELECT relname FROM pg_class WHERE oid = own.target);
    is_added boolean := kind IN ('added', 'validated');
    key text := (SELECT format('Key (%s)=(%s)', string_agg(CASE WHEN is_added THEN p.source ELSE p.target END, ', '), array_to_string(parts, ', '))
                 FROM unnest(own.pairs) p);
BEGIN
    RAISE EXCEPTION USING SCHEMA = (SELECT nspname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = own.source),
        TABLE = source, CONSTRAINT = own.name,
        ERRCODE = CASE WHEN kind = 'restricted' AND current_setting('server_version_num')::integer >= 180000 THEN '23001' ELSE '23503' END,
        MESSAGE = CASE WHEN is_added THEN format('insert or update on table "%s" violates foreign key constraint "%s"', source, own.name)
                       ELSE format('update or delete on table "%s" violates foreign key constraint "%s" on table "%s"', target, own.name, source) END,
        DETAIL = CASE WHEN array_position(parts, NULL) > 0 THEN 'MATCH FULL does not allow mixing of null and nonnull key values.'
                      -- The values may be ones that the client has no right to read.
                      WHEN NOT has_table_privilege(keyway.caller(), CASE WHEN is_added THEN own.source ELSE own.target END, 'SELECT')
                           OR (SELECT relrowsecurity FROM pg_class WHERE oid = CASE WHEN is_added THEN own.source ELSE own.target END)
                      THEN 'Key' ELSE key END
                 || CASE WHEN array_position(parts, NULL) > 0 THEN '' WHEN is_added THEN format(' is not present in table "%s".', target)
                         ELSE format(' is still referenced from table "%s".', source) END;
END $$;

CREATE OR REPLACE FUNCTION keyway.note_reference_change() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    own keyway.remote_reference;
    before text[];
    after text[];
    action "char";
    is_noted boolean := false;
BEGIN
    FOR own IN SELECT * FROM keyway.references_from(TG_RELID) WHERE TG_OP <> 'DELETE' LOOP
        EXECUTE format('SELECT %s, %s', keyway.parts_sql(own, false, '($1)'), keyway.parts_sql(own, false, '($2)')) INTO before, after USING OLD, NEW;
        CONTINUE WHEN before = after OR array_remove(after, NULL) = '{}' OR array_position(after, NULL) > 0 AND own.match_type <> 'f';
        INSERT INTO keyway.reference_change (foreign_key, kind, parts) VALUES (own.foreign_key, 'added', after);
        is_noted := true;
    END LOOP;
    FOR own IN SELECT * FROM keyway.remote_reference WHERE target = TG_RELID AND TG_OP <> 'INSERT' LOOP
        EXECUTE format('SELECT %s, %s', keyway.parts_sql(own, true, '($1)'), keyway.parts_sql(own, true, '($2)')) INTO before, after USING OLD, NEW;
        CONTINUE WHEN before = after OR array_position(before, NULL) > 0;
        action := CASE TG_OP WHEN 'DELETE' THEN own.on_delete ELSE own.on_update END;
        -- A default may be the very value that has gone.
        INSERT INTO keyway.reference_change (foreign_key, kind, parts)
        SELECT own.foreign_key, kind, CASE kind WHEN 'updated' THEN before || after ELSE before END
        FROM (VALUES ('removed', '{a,d}'::"char"[]), ('restricted', '{r}'), (lower(TG_OP) || 'd', '{c,n,d}')) kinds (kind, actions)
        WHERE action = ANY (actions);
        is_noted := true;
    END LOOP;
    IF is_noted AND NOT keyway.is_on('keyway.referring') THEN
        PERFORM keyway.refuse_unchecked(TG_RELID);
    END IF;
    RETURN NULL;
END $$;

-- The table's foreign keys that are NOT VALID.
CREATE OR REPLACE FUNCTION keyway.unvalidated_references(relation regclass) RETURNS name[] LANGUAGE sql STABLE
RETURN ARRAY(SELECT conname FROM pg_constraint WHERE conrelid = relation AND contype = 'f' AND NOT convalidated);

-- Of those but for the `spared`, marks the ones that span machines as valid, and their transaction then checks the rows.
CREATE OR REPLACE FUNCTION keyway.validate_remote_references(relation regclass, spared name[]) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    own keyway.remote_reference;
BEGIN
    PERFORM keyway.require_owner(relation), keyway.join_owners(ARRAY[relation], true), keyway.hold_rows(relation);
    FOR own IN SELECT * FROM keyway.remote_reference
               WHERE source = relation AND name = ANY (keyway.unvalidated_references(relation)) AND name <> ALL (spared) LOOP
        EXECUTE format('INSERT INTO keyway.reference_change (foreign_key, kind, parts) SELECT DISTINCT $1, ''validated'', parts '
                       'FROM (SELECT %s FROM %s new) own (parts) WHERE array_remove(parts, NULL) <> ''{}'' AND ($2 OR array_position(parts, NULL) IS NULL)',
                       keyway.parts_sql(own, false, 'new'), keyway.own_rows_sql(keyway.require_every_row(relation))) USING own.foreign_key, own.match_type = 'f';
        PERFORM keyway.mark_valid(own.foreign_key);
    END LOOP;
END $$;

-- Postgres validates the rest. That may run the user's casts, so it has only the caller's rights.
CREATE OR REPLACE FUNCTION keyway.validate_references(relation regclass, spared name[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    wanted name;
BEGIN
    PERFORM keyway.validate_remote_references(relation, spared);
    FOR wanted IN SELECT unnest(keyway.unvalidated_references(relation)) EXCEPT SELECT unnest(spared) LOOP
        EXECUTE format('ALTER TABLE %s VALIDATE CONSTRAINT %I', relation, wanted);
    END LOOP;
END $$;
