//! Carrying home's changes to reference tables to the other copies.

use crate::error::Result;
use crate::exec::placement::learn_members;
use crate::exec::{Context, StatementRun};
use crate::placement::MachineSet;
use crate::plan::Access;
use crate::wire::request::Value;
use crate::wire::{row, tag};

/// From here home records what changes in reference tables.
pub async fn start_shipping(run: &mut StatementRun<'_>, context: &Context) -> Result<()> {
    run.enlist(run.only_home(), Access::MayWrite, context).await?;
    run.txn.conn(run.home())?.precede("SET LOCAL keyway.shipping = on");
    Ok(())
}

/// Applies home's recorded changes to the other copies. Rows are shipped, not the statement, so
/// `now()` and serial values agree.
pub async fn ship_changes(run: &mut StatementRun<'_>, context: &Context) -> Result<()> {
    let snapshot = match learn_members(run, &context.snapshot, false).await? {
        true => &run.snapshot(),
        false => &context.snapshot,
    };
    let (home, all) = (run.only_home(), snapshot.map.machines());
    run.txn.conn(run.home())?.call("SELECT keyway.take_changes()", &[], false);
    loop {
        match run.next(home).await?.1 {
            frame if frame.tag == tag::DATA_ROW => {
                run.join(all, snapshot).await?;
                // The copies' foreign keys may have actions.
                run.txn.number_statement(all.minus(home));
                run.txn.note_access(all, Access::Writes);
                let batch = Value { bytes: row::fields(&frame.body).next().flatten(), binary: false };
                run.muted = all.minus(home);
                run.start_noting(all.minus(home));
                run.send_time(all.minus(home));
                run.ask_each(all.minus(home), "SELECT keyway.apply_changes($1)", &[batch]).await?;
                run.muted = MachineSet::EMPTY;
            }
            frame if frame.tag == tag::READY_FOR_QUERY => return Ok(()),
            _ => {}
        }
    }
}

/// A new column's default, such as `now()`, may have given each copy other values.
pub async fn repair_copies(run: &mut StatementRun<'_>, table: &str, context: &Context) -> Result<()> {
    let sums =
        run.ask_each(context.snapshot.map.machines(), "SELECT keyway.checksum($1)", &[Value::text(table)]).await?;
    if sums.iter().any(|sum| sum.rows != sums[0].rows) {
        run.ask(run.home(), "SELECT keyway.ship_table($1)", &[Value::text(table)]).await?;
        ship_changes(run, context).await?;
    }
    Ok(())
}
