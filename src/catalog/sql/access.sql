-- Who may use what, and the settings that a client's session must not change. Runs last.

DO $$
DECLARE
    grantee text;
    routine text;
BEGIN
    -- Default privileges may have given other roles a share of whatever the control role creates.
    FOR grantee IN
        SELECT 'PUBLIC'
        UNION SELECT a.grantee::regrole::text FROM pg_default_acl, aclexplode(defaclacl) a
        WHERE a.grantee <> 0 AND pg_get_userbyid(a.grantee) <> current_user
    LOOP
        EXECUTE format('REVOKE ALL ON SCHEMA keyway FROM %1$s; REVOKE ALL ON ALL TABLES IN SCHEMA keyway FROM %1$s; '
                       'REVOKE ALL ON ALL SEQUENCES IN SCHEMA keyway FROM %1$s; '
                       'REVOKE ALL ON ALL FUNCTIONS IN SCHEMA keyway FROM %1$s', grantee);
    END LOOP;

    -- These print or read values and names that must mean the same on every machine.
    FOREACH routine IN ARRAY ARRAY['capture_change', 'apply_changes', 'ship_table', 'checksum', 'describe', 'log_row_change',
                                   'net_row_changes', 'plan_shadow', 'create_shadows', 'note_supplied', 'probe_values',
                                   'note_probed_indexes', 'claim_values', 'probe_again', 'supply_furthest', 'note_reference_change',
                                   'validate_remote_references', 'note_transition', 'adopt_shadows', 'spare_old_rows',
                                   'allow_staging'] LOOP
        EXECUTE format('ALTER FUNCTION keyway.%I SET DateStyle = ISO, YMD SET IntervalStyle = postgres SET TimeZone = UTC '
                       'SET extra_float_digits = 3 SET bytea_output = hex SET lc_monetary = "C" SET xmloption = content '
                       'SET array_nulls = on SET standard_conforming_strings = on SET quote_all_identifiers = off', routine);
    END LOOP;

    -- These read or delete the user's rows as the control role. See `is_own_work`.
    FOREACH routine IN ARRAY ARRAY['find_values', 'supply_furthest', 'note_supplied', 'note_probed_indexes', 'find_references',
                                   'keep_references_local', 'spoil', 'validate_remote_references'] LOOP
        EXECUTE format('ALTER FUNCTION keyway.%I SET search_path = pg_catalog, pg_keyway, pg_temp SET row_security = on', routine);
    END LOOP;

    -- It only reads times, which come in a form that any session reads alike. Its cascades may depend on these.
    ALTER FUNCTION keyway.apply_changes RESET TimeZone RESET DateStyle;

    -- These query the system catalogs, where compiling a plan takes longer than running it.
    FOREACH routine IN ARRAY ARRAY['reconcile', 'align_sequences', 'take_changes', 'apply_changes', 'describe',
                                   'describe_builtin', 'user_types', 'take_index_changes', 'note_index_change',
                                   'apply_index_changes'] LOOP
        EXECUTE format('ALTER FUNCTION keyway.%I SET jit = off SET max_parallel_workers_per_gather = 0 '
                       'SET quote_all_identifiers = off', routine);
    END LOOP;

    -- These look up a few relations by index, under plans that they keep. `plan_for` changes the mode for many.
    FOREACH routine IN ARRAY ARRAY['reconcile', 'describe', 'user_types'] LOOP
        EXECUTE format('ALTER FUNCTION keyway.%I SET plan_cache_mode = force_generic_plan SET random_page_cost = 1', routine);
    END LOOP;

    IF to_regproc('keyway.owned_shards') IS NOT NULL THEN
        GRANT EXECUTE ON FUNCTION keyway.owned_shards TO PUBLIC;
    END IF;
END $$;

GRANT USAGE ON SCHEMA keyway TO PUBLIC;
GRANT SELECT ON keyway.shards, keyway.machines, keyway.tables, keyway.moves, keyway.ranges, keyway.salts,
    keyway.global_indexes TO PUBLIC;
-- `reports` itself asks for an admin.
GRANT SELECT ON keyway.proxies, keyway.clients, keyway.pools, keyway.hosts, keyway.statements, keyway.shard_load,
    keyway.machine_load, keyway.hot_keys TO PUBLIC;
GRANT EXECUTE ON FUNCTION keyway.reports TO PUBLIC;

-- For users.
GRANT EXECUTE ON FUNCTION keyway.shard_table, keyway.reference_table, keyway.plain_table, keyway.colocate_references,
    keyway.range_table, keyway.split_range, keyway.salt_key, keyway.id_column, keyway.global_index, keyway.take_hold,
    keyway.trust_unique,
    keyway.next_id(bigint), keyway.next_id(text), keyway.next_id(uuid),
    keyway.shard_of(text, text), keyway.shard_of(text, bigint), keyway.shard_of(text, uuid) TO PUBLIC;

-- A proxy knows only of functions that all may call. These run with their caller's rights, so they need the control role's.
GRANT EXECUTE ON FUNCTION keyway.empty_tables, keyway.create_shadows, keyway.adopt_shadows, keyway.drop_shadows TO PUBLIC;

-- For the proxy, on its users' connections.
GRANT EXECUTE ON FUNCTION keyway.admit, keyway.has_routines, keyway.check_epoch, keyway.flush_draws, keyway.mark_after, keyway.mark_statement, keyway.stake,
    keyway.enter_gate, keyway.await_commits, keyway.note_key_change, keyway.check_key_changes, keyway.open_step,
    keyway.literal, keyway.exact_text, keyway.miss_row, keyway.lift_guard, keyway.reconcile, keyway.announce,
    keyway.align_sequences, keyway.next_identity, keyway.take_changes, keyway.apply_changes, keyway.checksum,
    keyway.ship_table, keyway.describe, keyway.describe_builtin, keyway.user_types, keyway.decide,
    keyway.members_epoch, keyway.own_step, keyway.identity_step, keyway.read_positions, keyway.pg_get_sequence_data,
    keyway.pg_sequence_last_value, keyway.take_index_changes, keyway.apply_index_changes, keyway.find_key,
    keyway.take_supplied, keyway.claim_values, keyway.probe_values, keyway.lift_named, keyway.knows_home,
    keyway.reserve_values, keyway.take_references, keyway.refuse_pending, keyway.find_references, keyway.reject_change, keyway.apply_action,
    keyway.unvalidated_references, keyway.validate_references, keyway.validate_remote_references, keyway.hold_triggers,
    keyway.take_transitions, keyway.statement_triggers TO PUBLIC;

-- For materialized views.
GRANT EXECUTE ON FUNCTION keyway.view_query, keyway.begin_refresh, keyway.refresh, keyway.is_staged, keyway.staged_rows, keyway.unwrap_view,
    keyway.pg_get_viewdef(oid), keyway.pg_get_viewdef(text), keyway.pg_get_viewdef(oid, boolean), keyway.pg_get_viewdef(text, boolean),
    keyway.pg_get_viewdef(oid, integer) TO PUBLIC;

GRANT SELECT ON keyway.last_commit TO PUBLIC;

-- Called by those above, or by guards, with the user's rights.
GRANT EXECUTE ON FUNCTION keyway.refuse, keyway.family, keyway.may_see_keys, keyway.set_rule, keyway.shard_on_path,
    keyway.lift_guard_on_path, keyway.mark_change, keyway.queue_replacement, keyway.apply_rows,
    keyway.apply_statement, keyway.holds_foreign_rows, keyway.set_reference_rule, keyway.split_on_path,
    keyway.salt_on_path, keyway.set_id_rule, keyway.set_index_rule, keyway.next_id_in, keyway.set_trust_rule,
    keyway.began_among_foreign_rows, keyway.may_travel_apart, keyway.large_bytes, keyway.large_string,
    keyway.is_copying, keyway.rejects_shard, keyway.rejects_hash, keyway.is_probing, keyway.note_unclaimed, keyway.base_type, keyway.meets_test, keyway.fires_here,
    keyway.is_holding_triggers, keyway.mute, keyway.unmute, keyway.unless_copying, keyway.unwrap_check, keyway.is_own_work, keyway.policy_name,
    keyway.check_pass TO PUBLIC;
