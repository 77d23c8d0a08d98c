//! The `HELP` line of each metric.

use metrics::{describe_counter, describe_gauge, describe_histogram};

const COUNTERS: &[(&str, &str)] = &[
    ("keyway_statements_total", "Statements run, by strategy."),
    ("keyway_machine_statements_total", "Queries and writes that each machine was sent."),
    ("keyway_errors_total", "Statements that failed."),
    ("keyway_gathered_rows_total", "Rows read from machines for rewritten statements."),
    ("keyway_auto_prepared_statements_total", "Statements that ran as ones that the proxy had prepared."),
    ("keyway_pipelined_reads_total", "Reads that shared a request."),
    ("keyway_pipelines_broken_total", "Shared requests that were given up."),
    ("keyway_plan_cache_misses_total", "Statements that had to be parsed."),
    ("keyway_stalled_clients_total", "Sessions ended by limits.stall_timeout."),
    ("keyway_throttled_statements_total", "Statements that a user's limits delayed or refused."),
    ("keyway_pool_timeouts_total", "Waits that passed pool.wait_timeout."),
    ("keyway_pool_refusals_total", "Waits that pool.max_waiting turned away."),
    ("keyway_slot_wal_bytes", "The WAL that a replication slot keeps on a machine."),
    ("keyway_slot_lag_bytes", "How much of a machine's WAL a slot's consumer has yet to confirm."),
    ("keyway_commits_total", "Transactions that the proxy committed, or failed to."),
    ("keyway_two_phase_commits_total", "Commits begun with several writing machines."),
    ("keyway_recovered_transactions_total", "Prepared transactions that recovery ended."),
    ("keyway_deadlocks_total", "Deadlocks across machines that this proxy broke."),
    ("keyway_consistent_reads_total", "Snapshots of several machines that agreed."),
    ("keyway_gate_retries_total", "Waits for a machine's gate that were given up."),
    ("keyway_gate_holds_total", "Pauses of commits across machines, for snapshots."),
    ("keyway_quiet_promises_total", "Machines' promises to prepare no transaction for a moment."),
    ("keyway_snapshots_retaken_total", "Snapshots that were taken again."),
    ("keyway_statements_restarted_total", "Statements that were undone and run again."),
    ("keyway_failovers_total", "Changes of primary."),
    ("keyway_replica_reads_total", "Reads sent to a replica."),
    ("keyway_held_statements_total", "Statements that waited for a move's hold."),
];
const HISTOGRAMS: &[(&str, &str)] = &[
    ("keyway_statement_seconds", "How long queries and writes took."),
    ("keyway_pool_wait_seconds", "How long clients waited for a connection."),
];
const GAUGES: &[(&str, &str)] = &[
    ("keyway_plan_cache_bytes", "The size of the plan caches."),
    ("keyway_clients", "Client connections."),
    ("keyway_pool_busy_connections", "Pooled connections in use."),
    ("keyway_pool_waiting_clients", "Clients that wait for a connection."),
    ("keyway_in_doubt_transactions", "Prepared transactions that await recovery."),
    ("keyway_machine_up", "1 if the machine answers."),
    ("keyway_replica_lag_seconds", "How far behind a replica may be."),
    ("keyway_map_epoch", "The version of the shard map in use."),
    ("keyway_machine_shards", "Shards that the machine owns."),
    ("keyway_moves_running", "Moves under way."),
    ("keyway_config_reload_failed", "1 if the last reload was refused."),
    ("keyway_build_info", "Always 1, with the proxy's version."),
];

pub fn describe() {
    COUNTERS.iter().for_each(|&(name, help)| describe_counter!(name, help));
    HISTOGRAMS.iter().for_each(|&(name, help)| describe_histogram!(name, help));
    GAUGES.iter().for_each(|&(name, help)| describe_gauge!(name, help));
}
