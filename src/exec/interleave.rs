//! A sequence that no table owns counts on home, one by one, until another machine first has to draw from it.

use std::sync::Arc;

use super::{Context, Executor};
use crate::cold::cold;
use crate::error::Result;
use crate::placement::{HOME, MachineSet};
use crate::sql::names::Nextvals;
use crate::sql::quote;

impl Executor {
    /// Before a statement that may make these draws on these machines. Gives whether the schema has changed.
    pub(super) async fn interleave_sequences(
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
        let request = format!("SELECT pg_catalog.set_config('keyway.interleaving', {list}::pg_catalog.text, true)");
        // No other transaction could see a sequence that this one has made, or alter one that it has drawn from.
        if self.changes.schema || self.has_locked_on_home(&list).await? {
            self.sequences.undoable.extend(names.into_iter().map(|name| (name.clone(), None)));
            let context = self.begin_change(false).await?;
            self.ask(HOME, &request, &[]).await?;
            return self.reconcile(&context).await.map(|()| true);
        }
        let (catalog, patience) = (Arc::clone(&self.worker.cluster.catalog), self.patience());
        self.client.unless_interrupted(self.clock.within(catalog.interleave(&request, patience))).await.map(|()| true)
    }

    /// A rollback returns a sequence that this transaction has interleaved to where it stood, though a draw is for good.
    pub async fn skip_undone_draws(&self) {
        for (name, drawn) in &self.sequences.undoable {
            if let Some(drawn) = drawn {
                cold(|| self.worker.cluster.catalog.skip_values(name, drawn)).await;
            }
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
