-- What runs around DDL. Each step finds its work in the scope with one query, so it never mistakes another
-- transaction's commit for work, and touches nothing else.

-- A new backend takes longer to plan a step than to run it, so each is skipped if the scope has nothing of its kind.
CREATE OR REPLACE FUNCTION keyway.reconcile(from_home text, extent text DEFAULT 'all', names name[] DEFAULT '{}') RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    home boolean := keyway.at_home();
    orders jsonb;
    scope oid[];
    is_whole boolean;
    kinds text[];
    released regclass[] := '{}';
    has_indexes boolean;
    has_foreign_keys boolean;
    has_references boolean;
    has_mutes boolean;
    indexes jsonb := '[]';
    sequences jsonb := '[]';
    triggers jsonb;
    elsewhere tid[];
BEGIN
    IF from_home IS NOT NULL OR NOT home THEN
        orders := keyway.unseal('reconcile', from_home);
    END IF;
    -- Home's lock is released while its holder is still prepared elsewhere. This waits for it here.
    PERFORM CASE WHEN NOT home AND keyway.is_on('keyway.rules_changed') THEN keyway.lock_rules()
                 ELSE keyway.lock_schema() END;
    scope := keyway.note_change(extent, names);
    is_whole := scope IS NULL;
    scope := coalesce(scope, keyway.every_relation());
    PERFORM keyway.plan_for(scope);
    IF scope <> '{}' AND NOT keyway.is_superuser() THEN
        PERFORM keyway.join_owners(scope, true);
        PERFORM keyway.open_tables(scope) WHERE EXISTS (SELECT FROM pg_class WHERE oid = ANY (scope) AND relforcerowsecurity);
    END IF;
    PERFORM keyway.renew_guards() WHERE is_whole;
    has_indexes := EXISTS (SELECT FROM keyway.index_rule UNION ALL SELECT FROM keyway.index_binding);
    kinds := ARRAY(SELECT DISTINCT kind FROM keyway.binding WHERE relation = ANY (scope));
    IF kinds <> '{}' THEN
        PERFORM keyway.follow_trust_renames() WHERE EXISTS (SELECT FROM keyway.trusted_column);
        PERFORM keyway.follow_renames(scope), CASE WHEN has_indexes THEN keyway.follow_index_renames() END;
    END IF;
    PERFORM keyway.follow_layouts(orders -> 'layouts') WHERE orders -> 'layouts' <> 'null';
    IF scope <> '{}' THEN
        released := keyway.bind_rules(scope);
        kinds := kinds || ARRAY(SELECT DISTINCT kind FROM keyway.binding WHERE relation = ANY (scope));
    END IF;
    has_references := 'reference' = ANY (kinds);
    has_foreign_keys := EXISTS (SELECT FROM pg_constraint WHERE conrelid = ANY (scope) AND contype = 'f');
    IF home THEN
        PERFORM keyway.check_inheritance(scope) WHERE EXISTS (SELECT FROM pg_inherits WHERE inhrelid = ANY (scope));
        PERFORM keyway.check_foreign_keys(scope) WHERE has_foreign_keys AND has_references;
        PERFORM keyway.check_policies(scope) WHERE EXISTS (SELECT FROM pg_policy WHERE polrelid = ANY (scope));
        PERFORM keyway.check_reference_tables(scope), keyway.check_cascades(scope) WHERE has_references;
        PERFORM keyway.check_publications() WHERE is_whole AND EXISTS (SELECT FROM pg_publication);
    END IF;
    IF has_indexes THEN
        indexes := CASE WHEN home THEN keyway.wanted_indexes() ELSE orders -> 'indexes' END;
        elsewhere := ARRAY(SELECT ctid FROM keyway.index_binding WHERE relation <> ALL (scope) ORDER BY id);
        PERFORM keyway.bind_indexes(indexes);
        -- It may have bound one that another session has built concurrently.
        IF NOT is_whole AND elsewhere <> ARRAY(SELECT ctid FROM keyway.index_binding WHERE relation <> ALL (scope) ORDER BY id) THEN
            scope := coalesce(keyway.note_change('all', '{}'), keyway.every_relation());
            kinds := kinds || '{sharded}';
            PERFORM keyway.plan_for(scope);
        END IF;
    END IF;
    IF 'sharded' = ANY (kinds) THEN
        PERFORM keyway.note_local_references(scope)
        WHERE has_foreign_keys OR EXISTS (SELECT FROM keyway.local_reference WHERE source = ANY (scope));
        PERFORM keyway.note_probed_indexes(scope) WHERE EXISTS (
            SELECT FROM keyway.binding JOIN pg_index ON indrelid = relation
            WHERE relation = ANY (scope) AND (indisexclusion OR indisunique AND (
                NOT key_numbers <@ indkey[:indnkeyatts - 1] OR NOT indcollation::oid[] <@ '{0,100}' OR scheme -> 'kinds' ? 'text'))
            UNION ALL SELECT FROM keyway.probed_index WHERE relation = ANY (scope));
    END IF;
    IF has_foreign_keys OR EXISTS (SELECT FROM keyway.remote_reference WHERE source = ANY (scope)) THEN
        PERFORM keyway.note_remote_references(scope);
        PERFORM keyway.check_remote_references(scope) WHERE home AND EXISTS (SELECT FROM keyway.remote_reference WHERE source = ANY (scope));
    END IF;
    PERFORM keyway.store_one_time(scope, is_whole) WHERE is_whole OR EXISTS (
        SELECT FROM pg_policy WHERE polrelid = ANY (scope)
        UNION ALL SELECT FROM pg_constraint WHERE conrelid = ANY (scope) AND keyway.reads_own_clock(conbin::text)
        UNION ALL SELECT FROM pg_rewrite WHERE ev_class = ANY (scope) AND ev_type <> '1'
        UNION ALL SELECT FROM pg_trigger WHERE tgrelid = ANY (scope) AND keyway.reads_own_clock(tgqual::text));
    IF scope <> '{}' THEN
        PERFORM keyway.install_guards(home, scope);
        PERFORM keyway.let_triggers_be_held(scope) WHERE EXISTS (SELECT FROM pg_trigger WHERE tgrelid = ANY (scope) AND tgtype & 1 = 0 AND tgqual IS NULL
                                                                   AND tgname !~* '^keyway_');
        PERFORM keyway.log_shared_relations(scope) WHERE EXISTS (SELECT FROM pg_class WHERE oid = ANY (scope) AND relpersistence = 'u');
        PERFORM keyway.forget_dropped_sequences(scope);
    END IF;
    has_mutes := has_foreign_keys OR has_references OR EXISTS (SELECT FROM pg_trigger WHERE tgrelid = ANY (scope) AND tgname ~ '_ConstraintTrigger_');
    IF home THEN
        PERFORM keyway.mute_triggers(scope) WHERE has_mutes;
        IF EXISTS (SELECT FROM pg_sequence WHERE seqrelid = ANY (scope)) THEN
            sequences := keyway.lead_sequences(scope);
        END IF;
        PERFORM set_config('keyway.increment_given', 'off', true);
        IF released <> '{}' THEN
            triggers := (SELECT jsonb_object_agg(format('%s %I', target, trigger_name), state) FROM keyway.triggers_run_at_home(released));
        END IF;
        RETURN keyway.seal('reconcile', jsonb_build_object(
            'sequences', sequences, 'indexes', indexes, 'triggers', triggers,
            'layouts', (SELECT jsonb_agg(r) FROM keyway.rule r WHERE layout IS NOT NULL AND keyway.is_on('keyway.rules_changed'))));
    END IF;

    PERFORM keyway.follow_sequences(orders -> 'sequences');
    PERFORM keyway.check_materialized_views(scope) WHERE EXISTS (SELECT FROM pg_class WHERE oid = ANY (scope) AND relkind = 'm');
    PERFORM keyway.queue_notifications() WHERE is_whole;
    PERFORM keyway.install_appliers() WHERE has_references OR is_whole;
    IF has_references THEN
        PERFORM keyway.switch_trigger(target, trigger_name,
                                      coalesce(orders -> 'triggers' ->> format('%s %I', target, trigger_name), 'O'))
        FROM keyway.triggers_run_at_home(released);
        PERFORM keyway.switch_trigger(target, trigger_name, 'D')
        FROM keyway.triggers_run_at_home(ARRAY(SELECT relation FROM keyway.binding WHERE relation = ANY (scope) AND kind = 'reference'))
        WHERE state <> 'D';
    END IF;
    PERFORM keyway.mute_triggers(scope) WHERE has_mutes;
    RETURN NULL;
END $$;

CREATE OR REPLACE FUNCTION keyway.schema_version() RETURNS bigint LANGUAGE sql STABLE
RETURN (SELECT coalesce(sum(changes), 0)::bigint FROM keyway.schema_change);

CREATE OR REPLACE FUNCTION keyway.announce() RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- Folds older rows, and this transaction's notes, into the new one, where that can neither wait nor fail.
    IF current_setting('transaction_isolation') = 'read committed' THEN
        WITH old AS (
            DELETE FROM keyway.schema_change
            WHERE id = ANY (ARRAY(SELECT id FROM keyway.schema_change FOR UPDATE SKIP LOCKED)) RETURNING *
        ), own AS (SELECT * FROM old WHERE transaction = pg_current_xact_id())
        INSERT INTO keyway.schema_change (changes, follows, altered, touched)
        SELECT coalesce(sum(changes), 0) + 1, coalesce(string_agg(id::text, ' ' ORDER BY id) FILTER (WHERE changes > 0), ''),
               ARRAY(SELECT DISTINCT unnest(altered) FROM own),
               CASE WHEN (SELECT bool_and(touched IS NOT NULL) FROM own) THEN ARRAY(SELECT DISTINCT unnest(touched) FROM own) END
        FROM old;
    ELSE
        INSERT INTO keyway.schema_change (changes) VALUES (1);
    END IF;
    IF keyway.at_home() THEN
        -- The proxies must print every view and policy to learn of the change, which waits for an exclusive lock on any of its tables.
        PERFORM pg_get_viewdef(ev_class) FROM pg_locks l JOIN pg_depend d ON (refclassid, refobjid) = ('pg_class'::regclass, l.relation)
        JOIN pg_rewrite r ON (r.tableoid, r.oid) = (d.classid, d.objid) JOIN pg_class v ON v.oid = ev_class AND relkind = 'v' AND relpersistence <> 't'
        WHERE mode = 'AccessExclusiveLock' AND pid <> pg_backend_pid()
          AND l.database = (SELECT oid FROM pg_database WHERE datname = current_database());
        PERFORM pg_get_expr(coalesce(polqual, polwithcheck), polrelid) FROM pg_locks l JOIN pg_policy ON polrelid = l.relation
        WHERE EXISTS (SELECT FROM pg_policy) AND mode = 'AccessExclusiveLock' AND pid <> pg_backend_pid()
          AND l.database = (SELECT oid FROM pg_database WHERE datname = current_database());
        NOTIFY keyway_catalog;
    END IF;
END $$;
