//! A session's part in a move of home: it begins nothing during the switch, and ends if it depended on the old one.

use super::Session;
use crate::error::{Error, Result, code};
use crate::exec::Order;

impl Session {
    pub(super) async fn await_new_home(&mut self) -> Result<()> {
        metrics::counter!("keyway_held_statements_total").increment(1);
        let (catalog, limit) = (&self.worker.database.catalog, self.worker.config().pool.wait_timeout);
        let released = async {
            while catalog.is_held() {
                let _ = catalog.changes().wait_for(|()| !catalog.is_held()).await;
            }
        };
        tokio::time::timeout(limit, released).await.map_err(|_| {
            Error::new(
                code::SHUTTING_DOWN,
                format!("terminating connection because home has been moving for {limit:?}"),
            )
            .hint("Connect again. keyway status shows whether the old or the new home is down.")
        })
    }

    /// With no await between the look at the hold and this, as for a statement's footprint.
    pub(super) fn begin_work(&mut self) -> Result<()> {
        let (catalog, presence) = (&self.worker.database.catalog, &self.client.link.presence);
        let version = catalog.version();
        self.env.footprint.borrow_mut().began_at = Some(version);
        if std::mem::replace(&mut self.home_checked_at, version) != version {
            let snapshot = catalog.snapshot();
            self.txn.home = snapshot.map.home;
            if !presence.follow_home(&snapshot) {
                presence.give(Order::Leave);
                return Err(Error::new(code::SHUTTING_DOWN, "terminating connection because home has moved"));
            }
        }
        Ok(())
    }
}
