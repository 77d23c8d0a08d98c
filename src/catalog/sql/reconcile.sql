-- What runs around DDL. Each step finds its work with one query, so it never mistakes another
-- transaction's commit for work, and touches nothing else.

CREATE OR REPLACE FUNCTION keyway.reconcile(from_home text) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    home boolean := keyway.at_home();
    orders jsonb;
    released regclass[];
    indexes jsonb;
BEGIN
    IF from_home IS NOT NULL OR NOT home THEN
        orders := keyway.unseal('reconcile', from_home);
    END IF;
    -- Home's lock is released while its holder is still prepared elsewhere. This waits for it here.
    PERFORM CASE WHEN NOT home AND keyway.is_on('keyway.rules_changed') THEN keyway.lock_rules()
                 ELSE keyway.lock_schema() END;
    PERFORM keyway.renew_guards();
    PERFORM keyway.follow_trust_renames(), keyway.follow_renames(), keyway.follow_index_renames(), keyway.follow_layouts(orders -> 'layouts');
    released := keyway.bind_rules();
    IF home THEN
        PERFORM keyway.check_inheritance(), keyway.check_unique_constraints(), keyway.check_foreign_keys(),
                keyway.check_hidden_reads(), keyway.check_reference_tables(), keyway.check_cascades(),
                keyway.check_publications();
    END IF;
    indexes := CASE WHEN home THEN keyway.wanted_indexes() ELSE orders -> 'indexes' END;
    PERFORM keyway.bind_indexes(indexes), keyway.note_local_references(), keyway.note_probed_indexes();
    PERFORM keyway.install_guards(home);
    PERFORM keyway.log_shared_relations(), keyway.forget_dropped_sequences();
    IF home THEN
        RETURN keyway.seal('reconcile', jsonb_build_object(
            'sequences', keyway.lead_sequences(), 'indexes', indexes,
            'layouts', (SELECT jsonb_agg(r) FROM keyway.rule r WHERE layout IS NOT NULL AND keyway.is_on('keyway.rules_changed')),
            'triggers', (SELECT jsonb_object_agg(format('%s %I', target, trigger_name), state)
                         FROM keyway.triggers_run_at_home(released))));
    END IF;

    PERFORM keyway.follow_sequences(orders -> 'sequences');
    PERFORM keyway.install_appliers();
    PERFORM keyway.switch_trigger(target, trigger_name,
                                  coalesce(orders -> 'triggers' ->> format('%s %I', target, trigger_name), 'O'))
    FROM keyway.triggers_run_at_home(released);
    PERFORM keyway.switch_trigger(target, trigger_name, 'D')
    FROM keyway.triggers_run_at_home(ARRAY(SELECT relation FROM keyway.binding WHERE kind = 'reference'))
    WHERE state <> 'D';
    RETURN NULL;
END $$;

CREATE OR REPLACE FUNCTION keyway.schema_version() RETURNS bigint LANGUAGE sql STABLE
RETURN (SELECT coalesce(sum(changes), 0)::bigint FROM keyway.schema_change);

CREATE OR REPLACE FUNCTION keyway.announce() RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    folded bigint;
BEGIN
    -- Folds older rows into the new one, where that can neither wait nor fail.
    IF current_setting('transaction_isolation') = 'read committed' THEN
        WITH old AS (
            DELETE FROM keyway.schema_change
            WHERE id = ANY (ARRAY(SELECT id FROM keyway.schema_change FOR UPDATE SKIP LOCKED)) RETURNING changes)
        SELECT sum(changes) INTO folded FROM old;
    END IF;
    INSERT INTO keyway.schema_change (changes) VALUES (coalesce(folded, 0) + 1);
    IF keyway.at_home() THEN
        -- The proxies must print every view to learn of the change, which waits for an exclusive lock on any of its tables.
        PERFORM pg_get_viewdef(ev_class) FROM pg_locks l JOIN pg_depend d ON (refclassid, refobjid) = ('pg_class'::regclass, l.relation)
        JOIN pg_rewrite r ON (r.tableoid, r.oid) = (d.classid, d.objid) JOIN pg_class v ON v.oid = ev_class AND relkind = 'v' AND relpersistence <> 't'
        WHERE mode = 'AccessExclusiveLock' AND pid <> pg_backend_pid()
          AND l.database = (SELECT oid FROM pg_database WHERE datname = current_database());
        NOTIFY keyway_catalog;
    END IF;
END $$;
