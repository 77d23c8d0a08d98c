//! A sequence that no table owns counts on home, one by one, until another machine first has to draw from it.

use std::sync::Arc;
use std::time::Duration;

use crate::cold::cold;
use crate::error::{Error, Result, code};
use crate::exec::Executor;
use crate::exec::context::Context;
use crate::placement::{HOME, MachineSet};
use crate::sql::names::Nextvals;
use crate::sql::quote;

impl Executor {
    /// Before a statement that may make these draws on these machines. Gives whether the schema has changed.
    pub async fn interleave_sequences(
        &mut self,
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
        if names.is_empty() || machines.minus(MachineSet::only(HOME)).is_empty() {
            return Ok(false);
        }
        let list = quote::text_array(names.iter().copied());
        // No other transaction could see a sequence that this one has made, or alter one that it has drawn from.
        if self.changes.schema || self.has_locked_on_home(&list).await? {
            return self.interleave_in_transaction(&list).await.map(|()| true).map_err(|error| {
                let error = self.blame_deadlock(error);
                if error.code() != code::DEADLOCK {
                    return error;
                }
                Error::refusal(
                    "a sequence can't start to count on several machines while another transaction has drawn from it",
                    "Run the transaction again.",
                )
            });
        }
        let (catalog, patience) = (Arc::clone(&self.worker.cluster.catalog), self.patience());
        self.client.unless_interrupted(self.clock.within(catalog.interleave(&list, patience))).await.map(|()| true)
    }

    /// A rollback would return the sequences to where they stood, so values are first set aside there for good.
    async fn interleave_in_transaction(&mut self, list: &str) -> Result<()> {
        let context = self.begin_change(false).await?;
        let reply = self.ask(HOME, &format!("SELECT * FROM keyway.reserve_values({list})"), &[]).await?;
        for row in 0..reply.rows.len() {
            let number = |column| reply.text(row, column)?.parse().ok();
            let reserve = number(1).zip(number(2)).map(|(least, greatest)| least..=greatest);
            self.sequences.reserves.extend(reply.text(row, 0).map(str::to_owned).zip(reserve));
        }
        self.reconcile(&context).await
    }

    /// After the transaction. If it was rolled back, this spares the next one another gap, and the limit on its draws.
    pub async fn finish_interleaving(&mut self) {
        let (reserves, catalog) = (std::mem::take(&mut self.sequences.reserves), &self.worker.cluster.catalog);
        if reserves.keys().any(|name| catalog.snapshot().schema.free_sequences.contains(name)) {
            let _ =
                cold(|| async { catalog.interleave(&quote::text_array(reserves.keys()), Duration::ZERO).await }).await;
        }
    }

    async fn has_locked_on_home(&mut self, names: &str) -> Result<bool> {
        let locks = format!(
            "SELECT FROM pg_catalog.pg_locks, pg_catalog.pg_identify_object('pg_catalog.pg_class'::pg_catalog.regclass, relation, 0) \
             WHERE pid = pg_catalog.pg_backend_pid() AND identity = ANY ({names})"
        );
        Ok(self.txn.used().contains(HOME) && !self.ask(HOME, &locks, &[]).await?.rows.is_empty())
    }
}
