-- Which relations a change to the schema concerns. `reconcile` and `describe` look at only those, their *scope*.
--
-- Some facts pass from a relation to what depends on it, as a table's name does to its views. Others pass to where
-- a write may come from, as a partition's triggers do to its parent. So a change gives two lists: the relations that it has
-- *altered*, whose facts pass both ways, and those that it has only *touched*, as a new foreign key does its target.

-- With those that have been dropped, and that the catalog has yet to forget.
CREATE OR REPLACE FUNCTION keyway.every_relation() RETURNS oid[] LANGUAGE sql STABLE
RETURN ARRAY(SELECT oid FROM pg_class WHERE oid >= 16384 AND relkind IN ('r', 'p', 'f', 'm', 'S', 'v')
               AND (relnamespace <> 'keyway'::regnamespace OR relkind = 'v')
             UNION SELECT relation FROM keyway.binding UNION SELECT relation FROM keyway.sequence);

-- A write to `origin` may lead to one to `target`.
CREATE OR REPLACE VIEW keyway.link (origin, target, kind) AS
SELECT inhparent, inhrelid, 'child'::text FROM pg_inherits
-- Only pg_depend has an index on a foreign key's target.
UNION ALL SELECT refobjid, conrelid, CASE conparentid WHEN 0 THEN 'foreign key' ELSE 'derived foreign key' END
          FROM pg_depend d JOIN pg_constraint c ON (classid, objid) = ('pg_constraint'::regclass, c.oid)
          WHERE refclassid = 'pg_class'::regclass AND refobjid = confrelid
UNION ALL SELECT ev_class, refobjid, 'rule' FROM pg_depend d JOIN pg_rewrite r ON (classid, objid) = ('pg_rewrite'::regclass, r.oid)
          WHERE refclassid = 'pg_class'::regclass;

-- Null if something that belongs to no relation depends on an altered one, as a function may on its row type.
CREATE OR REPLACE FUNCTION keyway.scope(altered oid[], touched oid[]) RETURNS oid[] LANGUAGE plpgsql STABLE STRICT SET enable_seqscan = off AS $$
BEGIN
    IF altered || touched = '{}' THEN
        RETURN '{}';
    END IF;
    touched := touched || ARRAY(
        WITH RECURSIVE reached (relation) AS (
            SELECT unnest(altered)
            UNION SELECT dependent FROM reached, LATERAL (
                SELECT CASE classid
                    WHEN 'pg_class'::regclass THEN objid
                    WHEN 'pg_constraint'::regclass THEN (SELECT conrelid FROM pg_constraint WHERE oid = objid)
                    WHEN 'pg_attrdef'::regclass THEN (SELECT adrelid FROM pg_attrdef WHERE oid = objid)
                    WHEN 'pg_trigger'::regclass THEN (SELECT tgrelid FROM pg_trigger WHERE oid = objid)
                    WHEN 'pg_rewrite'::regclass THEN (SELECT ev_class FROM pg_rewrite WHERE oid = objid)
                    WHEN 'pg_policy'::regclass THEN (SELECT polrelid FROM pg_policy WHERE oid = objid)
                    ELSE CASE WHEN deptype IN ('a', 'i') THEN relation ELSE 0 END END
                FROM pg_depend WHERE refclassid IN ('pg_class'::regclass, 'pg_type'::regclass) AND refobjid = ANY (relation || (
                    SELECT ARRAY[oid, typarray] FROM pg_type WHERE oid = (SELECT reltype FROM pg_class WHERE oid = relation)))
                -- An identity column names its sequence, which is what depends on it.
                UNION ALL SELECT refobjid FROM pg_depend
                          WHERE (classid, objid, deptype) = ('pg_class'::regclass, relation, 'i') AND refobjsubid > 0
                OFFSET 0) next (dependent) WHERE relation <> 0)
        TABLE reached);
    IF 0 = ANY (touched) THEN
        RETURN NULL;
    END IF;
    RETURN ARRAY(
        WITH RECURSIVE reached (relation) AS (
            SELECT unnest(touched)
            UNION SELECT origin FROM reached, LATERAL (
                SELECT origin FROM keyway.link WHERE target = relation
                -- A default decides whether its sequence is interleaved.
                UNION ALL SELECT refobjid FROM pg_attrdef a JOIN pg_depend ON (classid, objid) = ('pg_attrdef'::regclass, a.oid)
                          WHERE adrelid = relation AND refclassid = 'pg_class'::regclass
                OFFSET 0) next)
        TABLE reached);
END $$;

-- These relations, and all that a write to them may reach, less the partitions that `samples` stand for. That is in the form of
-- `placement::samples`. One parent of many has the planner expect many of any.
CREATE OR REPLACE FUNCTION keyway.reach_of_writes(scope oid[], samples oid[]) RETURNS oid[] LANGUAGE plpgsql STABLE
SET enable_seqscan = off AS $$
DECLARE
    -- A partitioned index has children too, which no description needs.
    newest oid[] := ARRAY(SELECT oid FROM pg_class WHERE oid = ANY (scope) AND relkind <> 'I');
    -- A sample that has changed no longer stands for the others.
    sampled oid[] := ARRAY(
        SELECT samples[n][1] FROM generate_subscripts(samples, 1) n GROUP BY 1
        HAVING bool_and(samples[n][2] = samples[n][3] OR NOT samples[n:n][2:3] <@ scope));
BEGIN
    -- A level at a time, which for thousands of partitions takes one pass over each index.
    WHILE newest <> '{}' LOOP
        newest := ARRAY(
            SELECT inhrelid FROM pg_inherits WHERE inhparent = ANY (ARRAY(SELECT unnest(newest) EXCEPT SELECT unnest(sampled)))
            UNION SELECT unnest(samples[n:n][2:3]) FROM generate_subscripts(samples, 1) n WHERE samples[n][1] = ANY (newest)
            -- A partition that has its parent's foreign key is reached through the parent.
            UNION SELECT target FROM keyway.link WHERE origin = ANY (newest) AND kind <> 'child'
                    AND (kind <> 'derived foreign key' OR origin IN (SELECT inhrelid FROM pg_inherits WHERE inhrelid = ANY (newest)))
            EXCEPT SELECT unnest(scope));
        scope := scope || newest;
    END LOOP;
    RETURN scope;
END $$;

-- Planning takes longer than running for a few relations, so those plans are kept. They would be slow for many.
CREATE OR REPLACE FUNCTION keyway.plan_for(scope oid[]) RETURNS text LANGUAGE sql
RETURN set_config('plan_cache_mode', CASE WHEN cardinality(scope) > 300 THEN 'force_custom_plan' ELSE 'force_generic_plan' END, true);

-- Notes what this transaction's latest statement has changed, and gives its scope; null for everything. The arguments
-- are in the form of `sql::extent::Extent`.
CREATE OR REPLACE FUNCTION keyway.note_change(extent text, names name[]) RETURNS oid[] LANGUAGE plpgsql AS $$
DECLARE
    locked oid[] := '{}';
    altered oid[];
    touched oid[];
    scope oid[];
BEGIN
    -- `announce` couldn't fold the note.
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        RETURN NULL;
    END IF;
    -- A new table takes a name such as `_x` from an array type.
    IF extent <> 'all' AND coalesce(current_setting('keyway.interleaving', true), '') = ''
       AND NOT EXISTS (SELECT FROM pg_event_trigger WHERE evtenabled <> 'D')
       AND NOT EXISTS (SELECT FROM pg_class WHERE relname = ANY (names) AND starts_with(relname, '_')) THEN
        IF extent <> 'unlocked' THEN
            locked := ARRAY(SELECT DISTINCT relation FROM pg_locks WHERE pid = pg_backend_pid() AND relation >= 16384
                              AND mode IN ('ShareUpdateExclusiveLock', 'ShareLock', 'ShareRowExclusiveLock', 'AccessExclusiveLock'));
        END IF;
        altered := CASE extent WHEN 'locked' THEN locked ELSE ARRAY(
            SELECT oid FROM pg_class WHERE relname = ANY (names) AND (extent = 'unlocked' OR oid = ANY (locked))) END;
        altered := altered || ARRAY(SELECT indrelid FROM pg_index WHERE indexrelid = ANY (altered));
        IF extent IN ('locked', 'dropped') THEN
            touched := locked;
            -- Dropping an inheritance child doesn't lock its parent.
            IF cardinality(locked) > (SELECT count(*) FROM pg_class WHERE oid = ANY (locked)) AND extent = 'dropped' THEN
                touched := touched || ARRAY(SELECT oid FROM pg_class WHERE relhassubclass AND relkind IN ('r', 'f'));
            END IF;
        ELSE
            -- The locks of earlier statements are still held.
            touched := ARRAY(SELECT unnest(locked) EXCEPT SELECT unnest(c.touched) FROM keyway.schema_change c
                             WHERE transaction = pg_current_xact_id());
        END IF;
        scope := keyway.scope(altered, touched);
    END IF;
    INSERT INTO keyway.schema_change (changes, transaction, altered, touched) VALUES (0, pg_current_xact_id(), altered, scope);
    RETURN scope;
END $$;

-- Gives this schema's mark. For a reader that has the schema with the mark `known`, also gives the scope of what is new to
-- it, counting this transaction's own changes. That is null if the reader has missed a commit.
CREATE OR REPLACE FUNCTION keyway.changed_since(known text, OUT mark text, OUT scope oid[]) LANGUAGE plpgsql STABLE AS $$
DECLARE
    is_told boolean;
    altered oid[];
    touched oid[];
BEGIN
    mark := (SELECT coalesce(string_agg(id::text, ' ' ORDER BY id), '') FROM keyway.schema_change WHERE changes > 0);
    IF known IS NULL OR current_setting('transaction_isolation') <> 'read committed' THEN
        RETURN;
    END IF;
    WITH news AS (SELECT * FROM keyway.schema_change
                  WHERE CASE changes WHEN 0 THEN transaction = pg_current_xact_id_if_assigned() ELSE mark <> known END)
    SELECT NOT EXISTS (SELECT FROM news c WHERE c.touched IS NULL OR changes > 0 AND (follows, id::text) IS DISTINCT FROM (known, mark)),
           ARRAY(SELECT DISTINCT unnest(c.altered) FROM news c), ARRAY(SELECT DISTINCT unnest(c.touched) FROM news c)
    INTO is_told, altered, touched;
    -- The lists are widened afresh, since the writer couldn't see a view or a foreign key that was made meanwhile.
    scope := CASE WHEN is_told AND (mark = known OR mark <> '') THEN keyway.scope(altered, touched) END;
END $$;
