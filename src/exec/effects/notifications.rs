//! Bringing a transaction's notifications to one machine, since only the one that decides its commit can send any.

use std::sync::atomic::Ordering;

use crate::catalog::Snapshot;
use crate::error::Result;
use crate::exec::StatementRun;
use crate::placement::MachineSet;
use crate::plan::Access;
use crate::wire::request::Value;

/// Moves those that are queued to the first of these machines, or to home. It comes before a statement that notifies there,
/// which keeps them in order.
pub async fn gather_notifications(run: &mut StatementRun<'_>, machines: MachineSet, snapshot: &Snapshot) -> Result<()> {
    // Its commit then says who has sent them.
    if run.worker.database.catalog.has_listeners() {
        run.open_transaction();
    }
    move_notifications(run, machines, snapshot).await
}

async fn move_notifications(run: &mut StatementRun<'_>, machines: MachineSet, snapshot: &Snapshot) -> Result<()> {
    let target = machines.first().filter(|_| !machines.contains(run.home())).unwrap_or(run.home());
    let (only, queued) = (MachineSet::only(target), run.txn.unpreparable().intersection(run.txn.machines()));
    for machine in queued.minus(only).minus(run.only_home()).iter() {
        while let Some(list) = run.ask(machine, "SELECT keyway.take_notifications()", &[]).await?.text(0, 0) {
            run.join(only, snapshot).await?;
            run.txn.note_access(only, Access::MayWrite);
            run.txn.note_unpreparable(only);
            run.ask(target, "SELECT keyway.add_notifications($1)", &[Value::text(list)]).await?;
        }
    }
    Ok(())
}

/// Before a commit.
pub async fn settle_notifications(run: &mut StatementRun<'_>, snapshot: &Snapshot) -> Result<()> {
    let pinned = if run.txn.is_pinned() { run.only_home() } else { MachineSet::EMPTY };
    let senders = run.txn.unpreparable().union(pinned);
    move_notifications(run, senders, snapshot).await?;
    let (catalog, client) = (&run.worker.database.catalog, run.txn.client_pid);
    for (machine, conn) in run.txn.conns(senders.union(run.txn.unpreparable())) {
        // What the backend has sent for the last client must have come first.
        if let Some(notifier) = conn.notifier().filter(|own| own.load(Ordering::Relaxed) != client) {
            catalog.hear(MachineSet::only(machine)).await;
            notifier.store(client, Ordering::Relaxed);
        }
    }
    Ok(())
}
