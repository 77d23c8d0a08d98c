//! What the session does about the connections that stay with it.

use super::Executor;
use crate::txn::NAMING;

impl Executor {
    /// Gives home's connection back once its temporary tables, locks and held cursors are gone.
    pub async fn unpin_if_unused(&mut self) {
        if !self.has_loaded && self.txn.unpin_if_unused().await {
            self.context = None;
        }
    }

    /// After code that may have changed settings. In session mode its changes last, so those that give
    /// names their meaning are read back at commit, as a SET's are.
    pub fn follow_names_in_session_mode(&mut self) {
        if self.txn.is_in_session_mode() {
            self.changes.settings.extend(NAMING.map(|name| (name.to_owned(), None)));
            (self.changes.any_setting, self.changes.context, self.context) = (true, true, None);
        }
    }
}
