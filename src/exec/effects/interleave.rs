//! A sequence that no table owns counts on home, one by one, until another machine first has to draw from it.

use std::time::Duration;

use super::schema::{begin_change, reconcile};
use crate::catalog::sequences;
use crate::cold::cold;
use crate::error::{Error, Result, code};
use crate::exec::{Context, StatementRun};
use crate::placement::MachineSet;
use crate::sql::extent::Extent;
use crate::sql::names::Nextvals;
use crate::sql::quote;

/// Before a statement that may make these draws on these machines. Gives whether the schema has changed.
pub async fn interleave_sequences(
    run: &mut StatementRun<'_>,
    nextvals: &Nextvals,
    machines: MachineSet,
    context: &Context,
) -> Result<bool> {
    let schema = &context.snapshot.schema;
    // One that cycles can't be interleaved, and a name that is only computed is most likely another's.
    let may_draw = |name: &&String| {
        nextvals.anywhere.contains(*name) || nextvals.computed && !schema.cycling_sequences.contains(name)
    };
    let names: Vec<&String> = schema.free_sequences.iter().filter(may_draw).collect();
    if names.is_empty() || machines.minus(run.only_home()).is_empty() {
        return Ok(false);
    }
    let list = quote::text_array(names.iter().copied());
    // No other transaction could see a sequence that this one has made, or alter one that it has drawn from.
    if run.env.changes.schema || has_locked_on_home(run, &list).await? {
        return interleave_in_transaction(run, &list).await.map(|()| true).map_err(|error| {
            let error = run.txn.blame_deadlock(error);
            if error.code() != code::DEADLOCK {
                return error;
            }
            Error::refusal(
                "a sequence can't start to count on several machines while another transaction has drawn from it",
                "Run the transaction again.",
            )
        });
    }
    let (catalog, patience) = (&run.worker.database.catalog, run.patience());
    run.client.wait(sequences::interleave(catalog, &list, patience)).await.map(|()| true)
}

/// A rollback would return the sequences to where they stood, so values are first set aside there for good.
async fn interleave_in_transaction(run: &mut StatementRun<'_>, list: &str) -> Result<()> {
    let context = begin_change(run, false).await?;
    let reply = run.ask(run.home(), &format!("SELECT * FROM keyway.reserve_values({list})"), &[]).await?;
    for row in 0..reply.rows.len() {
        let number = |column| reply.text(row, column)?.parse().ok();
        let reserve = number(1).zip(number(2)).map(|(least, greatest)| (run.txn.depth(), least..=greatest));
        run.env.changes.reserves.extend(reply.text(row, 0).map(str::to_owned).zip(reserve));
    }
    reconcile(run, &Extent::All, &context).await
}

/// After the transaction. If it was rolled back, this spares the next one another gap, and the limit on its draws.
pub async fn finish_interleaving(run: &mut StatementRun<'_>) {
    let (reserves, catalog) = (std::mem::take(&mut run.env.changes.reserves), &run.worker.database.catalog);
    if reserves.keys().any(|name| catalog.snapshot().schema.free_sequences.contains(name)) {
        let _ = cold(|| async {
            sequences::interleave(catalog, &quote::text_array(reserves.keys()), Duration::ZERO).await
        })
        .await;
    }
}

async fn has_locked_on_home(run: &mut StatementRun<'_>, names: &str) -> Result<bool> {
    let locks = format!(
        "SELECT FROM pg_catalog.pg_locks, pg_catalog.pg_identify_object('pg_catalog.pg_class'::pg_catalog.regclass, relation, 0) \
         WHERE pid = pg_catalog.pg_backend_pid() AND identity = ANY ({names})"
    );
    Ok(run.txn.used().contains(run.home()) && !run.ask(run.home(), &locks, &[]).await?.rows.is_empty())
}
