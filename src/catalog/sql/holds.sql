-- Holding tables while their rows are placed afresh, so that no statement is routed by one rule and run under another.

-- With those that share their foreign keys' fate, and every partition and child.
CREATE OR REPLACE FUNCTION keyway.held_with(wanted regclass[]) RETURNS SETOF oid LANGUAGE sql STABLE AS $$
    WITH RECURSIVE link (known, other) AS (
        SELECT confrelid, conrelid FROM pg_constraint WHERE contype = 'f'
        UNION SELECT inhparent, inhrelid FROM pg_inherits UNION SELECT inhrelid, inhparent FROM pg_inherits
    ), held (relation) AS (SELECT unnest(wanted)::oid UNION SELECT other FROM held JOIN link ON known = relation)
    TABLE held
$$;

CREATE OR REPLACE FUNCTION keyway.hold_tables(wanted regclass[]) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    epoch bigint;
BEGIN
    PERFORM keyway.lock_cluster(), keyway.require_no_move();
    PERFORM keyway.refuse(format('table %s is being resharded', relation), 'Wait for that.', '55006') FROM keyway.held_table;
    PERFORM keyway.refuse(format('%s is not a table that can have a rule', given), 'Name an ordinary, topmost table.', '42809')
    FROM unnest(wanted) given
    WHERE given::oid NOT IN (SELECT relation FROM keyway.user_relation WHERE relkind IN ('r', 'p') EXCEPT SELECT inhrelid FROM pg_inherits);
    epoch := keyway.next_epoch();
    UPDATE keyway.cluster SET revision = revision + 1;
    INSERT INTO keyway.held_table SELECT keyway.held_with(wanted), epoch;
    RETURN epoch;
END $$;

-- A hold that `take_hold` has locked ends with that transaction.
CREATE OR REPLACE FUNCTION keyway.release_tables(age interval) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM keyway.held_table WHERE relation IN (
        SELECT relation FROM keyway.held_table WHERE since <= clock_timestamp() - age FOR UPDATE SKIP LOCKED);
    IF FOUND THEN
        UPDATE keyway.cluster SET revision = revision + 1;
        PERFORM keyway.next_epoch();
    END IF;
END $$;

-- Its own transaction may then use the tables, and the others when it commits.
CREATE OR REPLACE FUNCTION keyway.take_hold(own bigint, tables integer) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    taken integer;
BEGIN
    PERFORM keyway.begin_rule_change('table');
    DELETE FROM keyway.held_table WHERE barrier = own;
    GET DIAGNOSTICS taken = ROW_COUNT;
    IF taken <> tables AND keyway.at_home() THEN
        PERFORM keyway.refuse('the hold on the tables has run out', 'Run the command again.', '55000');
    END IF;
END $$;

-- Adding a foreign key afresh checks the rows that were loaded past it. A local one leaves out the shard key.
CREATE OR REPLACE VIEW keyway.reference_check AS
SELECT c.oid AS foreign_key, conrelid::regclass AS source, c.oid IN (SELECT foreign_key FROM keyway.local_reference) AS is_local,
       convalidated AS is_valid,
       concat_ws('; ', format('ALTER TABLE %s DROP CONSTRAINT %I', label, conname),
                 format('ALTER TABLE %s ADD CONSTRAINT %I %s', label, conname, pg_get_constraintdef(c.oid)),
                 format('COMMENT ON CONSTRAINT %I ON %s IS ', conname, label) || quote_literal(obj_description(c.oid, 'pg_constraint'))
       ) AS statements
FROM pg_constraint c, CAST(conrelid::regclass AS text) label WHERE contype = 'f' AND conparentid = 0;
