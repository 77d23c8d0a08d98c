//! A transaction's isolation level, access mode and deferrability.

use super::{State, Transaction};
use crate::sql::command::Modes;

impl Transaction {
    /// Keeps only the latest mode of each kind.
    pub fn add_modes(&mut self, modes: &Modes) {
        const KINDS: [&[&str]; 3] = [
            &[
                " isolation level serializable",
                " isolation level repeatable read",
                " isolation level read committed",
                " isolation level read uncommitted",
            ],
            &[" read only", " read write"],
            &[" deferrable", " not deferrable"],
        ];
        let all = format!("{}{}", self.modes.sql, modes.sql);
        let found = |mode: &&'static str| Some((all.rfind(mode)? + mode.len(), mode.len(), *mode));
        let latest = KINDS.iter().filter_map(|kind| kind.iter().filter_map(found).max());
        self.modes.sql = latest.map(|(.., mode)| mode).collect();
        self.modes.serializable = modes.serializable.or(self.modes.serializable);
    }

    /// The modes that a chained transaction inherits. Only a machine knows what SET has made of them.
    pub async fn current_modes(&mut self) -> Modes {
        const SHOW: &str = "SHOW transaction_isolation; SHOW transaction_read_only; SHOW transaction_deferrable";
        if self.state == State::Block
            && let Some(member) = self.members.first_mut()
            && let Ok(reply) = member.lease.conn.run(SHOW).await
            && let Some(level) = reply.text(0, 0)
        {
            let access = if reply.text(1, 0) == Some("on") { "only" } else { "write" };
            let not = if reply.text(2, 0) == Some("on") { "" } else { " not" };
            let sql = format!(" isolation level {level} read {access}{not} deferrable");
            return Modes { sql, serializable: Some(level == "serializable") };
        }
        self.modes.clone()
    }
}
