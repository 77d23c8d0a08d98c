-- Reference tables on home: recording each changed row, for the proxy to carry to the copies.

-- Runs in the capture trigger's WHEN, at the moment of the change. The trigger itself runs later,
-- perhaps after those of changes that other triggers made to the same row. Anyone may call this,
-- so it records only an order, never a row.
CREATE OR REPLACE FUNCTION keyway.mark_change(target oid, old_tid tid, new_tid tid) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    INSERT INTO keyway.change (relation, old_place, new_place) VALUES (target, old_tid, new_tid);
    RETURN true;
END $$;

-- format() prints with output functions; a cast to text could be the user's own code.
CREATE OR REPLACE FUNCTION keyway.capture_change() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    old_tid tid;
    new_tid tid;
    new_text text;
    -- Measuring a row fetches its values, which is cheap only if the table has no huge ones.
    may_be_huge boolean := (SELECT pg_relation_size(reltoastrelid) > 16e6 FROM pg_class WHERE oid = TG_RELID);
BEGIN
    IF TG_OP <> 'INSERT' THEN
        old_tid := OLD.ctid;
        IF may_be_huge OR pg_column_size(OLD) > 32768 THEN
            OLD := jsonb_populate_record(OLD, keyway.needless_values(TG_RELID));
        END IF;
    END IF;
    IF TG_OP <> 'DELETE' THEN
        new_tid := NEW.ctid;
        IF may_be_huge OR pg_column_size(NEW) > 32768 THEN
            new_text := keyway.row_with_tokens(TG_RELID, new_tid);
        END IF;
        IF new_text IS NULL THEN
            new_text := format('%s', NEW);
        END IF;
    END IF;
    INSERT INTO keyway.change (relation, old_place, new_place, operation, old_row, new_row)
    VALUES (TG_RELID, old_tid, new_tid, TG_OP, format('%s', OLD), coalesce(new_text, ''));
    RETURN NULL;
END $$;

CREATE OR REPLACE FUNCTION keyway.take_changes() RETURNS SETOF text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    own xid8 := pg_current_xact_id_if_assigned();
    has_pieces boolean;
BEGIN
    PERFORM set_config('keyway.shipping', 'off', true);
    IF NOT EXISTS (SELECT FROM keyway.change WHERE transaction = own) THEN
        RETURN;
    END IF;
    RETURN QUERY SELECT * FROM keyway.take_pieces(own);
    has_pieces := FOUND;
    RETURN QUERY
    WITH taken AS (
        DELETE FROM keyway.change WHERE transaction = own RETURNING *
    ), marked AS (
        -- A change comes just after its mark among those with the same places.
        SELECT *, CASE WHEN coalesce(old_place, new_place) IS NULL THEN position
                       ELSE lag(position, 1, position) OVER same_row END AS moment
        FROM taken WINDOW same_row AS (PARTITION BY relation, old_place, new_place ORDER BY position)
    ), sized AS (
        SELECT *, sum(64 + octet_length(old_row) + octet_length(new_row)) OVER (ORDER BY moment) / 750000 AS batch
        FROM marked WHERE operation IS NOT NULL)
    SELECT keyway.seal('changes', jsonb_agg(
        jsonb_build_array(relation::regclass::text, operation, old_row, new_row) ORDER BY moment))
    FROM sized GROUP BY batch ORDER BY batch;
    RETURN QUERY SELECT keyway.seal('changes', '{}') WHERE has_pieces;
END $$;

-- With null rows, queues the removal of all rows.
CREATE OR REPLACE FUNCTION keyway.queue_replacement(target regclass, new_rows text[]) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM keyway.require_owner(target);
    IF NOT keyway.at_home() OR NOT EXISTS (SELECT FROM keyway.binding WHERE relation = target AND kind = 'reference') THEN
        PERFORM keyway.refuse(format('%s is not a reference table on the home machine', target),
                              'Only home''s copy of a reference table can be shipped.', '42809');
    END IF;
    INSERT INTO keyway.change (relation, operation, old_row, new_row)
    SELECT target, CASE WHEN new_rows IS NULL THEN 'CLEAR' ELSE 'REFILL' END, '', coalesce(new_row, '')
    FROM unnest(coalesce(new_rows, '{""}')) new_row;
END $$;

-- The next two read the user's table, so they run with the caller's rights.
CREATE OR REPLACE FUNCTION keyway.ship_table(relation regclass) RETURNS void
LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp SET row_security = off AS $$
DECLARE
    member regclass;
    new_row text;
BEGIN
    FOR member IN SELECT keyway.family(relation) LOOP
        PERFORM keyway.queue_replacement(member, '{}');
        CONTINUE WHEN (SELECT relkind <> 'r' FROM pg_class WHERE oid = member);
        EXECUTE format('LOCK TABLE ONLY %s IN SHARE ROW EXCLUSIVE MODE', member);
        PERFORM keyway.queue_replacement(member, NULL);
        FOR new_row IN EXECUTE format('SELECT format(''%%s'', t.*) FROM ONLY %s t', member) LOOP
            PERFORM keyway.queue_replacement(member, ARRAY[new_row]);
        END LOOP;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION keyway.checksum(relation regclass) RETURNS text
LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp SET row_security = off AS $$
DECLARE
    member regclass;
    part record;
    total_rows numeric := 0;
    total_hash numeric := 0;
BEGIN
    FOR member IN SELECT keyway.family(relation) LOOP
        EXECUTE format('SELECT count(*) AS rows, sum(hashtextextended(format(''%%s'', t.*) COLLATE "C", 0)) AS hash '
                       'FROM ONLY %s t', member) INTO part;
        total_rows := total_rows + part.rows;
        total_hash := total_hash + coalesce(part.hash, 0);
    END LOOP;
    RETURN format('%s:%s', total_rows, total_hash);
END $$;
