//! One snapshot for all the steps of a statement.

use crate::backend::{Conn, Own};
use crate::error::Result;
use crate::exec::query::launch::bind_until_agreed;
use crate::exec::run::view::out_of_reach;
use crate::exec::{Context, Environment, Fetch, Job, StatementRun};
use crate::pause;
use crate::placement::{MachineId, MachineSet};
use crate::plan::{Access, Pipeline, Step, machines_of_step};
use crate::txn::{State, Transaction};
use crate::wire::request;

/// How the steps that read tables come to read them at one moment.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StepSnapshot {
    /// There is at most one such step, or the transaction has one snapshot, or none is wanted.
    Own,
    /// These machines keep one in a portal, under which each such step is opened.
    Kept(MachineSet),
}

impl StepSnapshot {
    /// Whether a step on these machines is to be opened under the kept snapshot.
    pub fn serves(self, step: &Step, machines: MachineSet, context: &Context) -> Result<bool> {
        match self {
            Self::Kept(kept) if step.tables.reads && !step.needs_latest() => {
                machines.minus(kept).first().map_or(Ok(true), |machine| Err(out_of_reach(machine, context)))
            }
            _ => Ok(false),
        }
    }
}

/// Takes one snapshot for all the steps of a statement, before the first of them.
pub async fn snapshot_for_steps(
    run: &mut StatementRun<'_>,
    job: &Job<'_>,
    pipeline: &Pipeline,
) -> Result<StepSnapshot> {
    let (context, map) = (job.context, &job.context.snapshot.map);
    let steps = pipeline.order.iter().map(|&index| &pipeline.steps[index]);
    let reading: Vec<(&Step, MachineSet)> = (steps.filter(|step| step.tables.reads && !step.needs_latest()))
        .map(|step| (step, machines_of_step(step, &job.values, map)))
        .collect();
    if reading.len() < 2 && pipeline.pieces.is_none() || !run.wants_statement_snapshot(context) {
        return Ok(StepSnapshot::Own);
    }
    let (mut needed, mut wanted) = (MachineSet::EMPTY, MachineSet::EMPTY);
    for &(step, machines) in &reading {
        wanted = wanted.union(machines);
        // Its inputs may lead it to only some.
        if !step.routings.iter().any(|routing| routing.prunes) {
            needed = needed.union(machines);
        }
    }
    wanted = wanted.or(run.home());
    // As in Postgres, the tables are locked first. A snapshot from before a TRUNCATE would show them empty.
    let lock_tables = |machine: MachineId, conn: &mut Conn| {
        let here = reading.iter().filter(|(_, machines)| machines.is_empty() || machines.contains(machine));
        for naming in here.filter_map(|(step, _)| step.tables.naming.as_ref()) {
            request::parse(conn.request(), b"", naming.as_bytes(), &[]);
        }
    };
    run.open_transaction();
    // Postgres runs no cursor's query in parallel, so where nothing can tell, the transaction's level is raised.
    if is_alone_in_transaction(run.env, run.txn, job) {
        return run.restart(needed, wanted, context, lock_tables).await.map(|()| StepSnapshot::Own);
    }
    let joining = run.txn.join_reachable(needed, wanted, &context.snapshot);
    let machines = run.client.wait(joining).await?;
    run.enlist_without_waiting(machines, Access::Reads, context).await?;
    let keep = |machine: MachineId, conn: &mut Conn| {
        lock_tables(machine, conn);
        conn.bind_own(Own::KeepSnapshot, &[]);
    };
    bind_until_agreed(run, machines, Own::KeepSnapshot.name(), context, &keep, false).await?;
    Ok(StepSnapshot::Kept(machines))
}

/// Whether the statement only reads, and its transaction holds nothing else and ends with it.
fn is_alone_in_transaction(env: &Environment, txn: &Transaction, Job { call, route, .. }: &Job<'_>) -> bool {
    (call.last && call.fetch == Fetch::All && txn.state() == State::Implicit)
        && (route.access == Access::Reads && !route.has_effects())
        && (!txn.may_have_written() && txn.log_size() == 0 && !env.changes.portals)
        && memchr::memmem::find(&call.statement.sql, b"transaction_isolation").is_none()
        && !pause::is_off("raised-level")
}
