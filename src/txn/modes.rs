//! A transaction's isolation level, access mode and deferrability.

use super::{Entry, State, Transaction};
use crate::error::Result;
use crate::placement::{MachineId, MachineSet};
use crate::sql::command::{Level, Modes};
use crate::sql::quote;

pub(super) const READ_ONLY: &str = "SET TRANSACTION READ ONLY";
const WRITABLE: &str = "keyway: writable";

impl Transaction {
    /// Notes modes that the members have accepted, for those that join later.
    pub fn add_modes(&mut self, mut modes: Modes) {
        if self.current.state == State::Idle {
            return;
        }
        // Unlike the other modes, this one ends with the savepoint that it was set in.
        if self.has_savepoints() && modes.read_only.take() == Some(true) {
            self.record(READ_ONLY.to_owned());
        }
        self.current.modes = modes.or(self.current.modes);
    }

    /// The modes in force. Only a machine knows what SET and the role's defaults have made of them.
    pub async fn current_modes(&mut self) -> Result<Modes> {
        const SHOW: &str = "SHOW transaction_isolation; SHOW transaction_read_only; SHOW transaction_deferrable";
        let is_open = matches!(self.current.state, State::Block | State::Implicit);
        let Some(member) = self.members.first_mut().filter(|_| is_open) else { return Ok(self.current.modes) };
        let reply = member.lease.conn.run(SHOW).await?;
        let is_on = |row| reply.text(row, 0).map(|value| value == "on");
        Ok(Modes { level: reply.text(0, 0).and_then(Level::named), read_only: is_on(1), deferrable: is_on(2) })
    }

    /// To precede what may make a transaction READ ONLY after it has written. Its commit must still
    /// write, and releasing a savepoint is the only way back.
    pub async fn keep_writable(&mut self) -> Result<()> {
        if self.current.state != State::Idle && self.may_have_written() && !self.has_savepoints() {
            for machine in self.machines().minus(self.current.kept_writable).iter() {
                self.conn(machine)?.run(&format!("SAVEPOINT {}", quote::name(WRITABLE))).await?;
                self.current.kept_writable = self.current.kept_writable.union(MachineSet::only(machine));
            }
        }
        Ok(())
    }

    /// Whether the machine joined in time to be made writable again, if that is needed.
    pub fn can_decide(&self, machine: MachineId) -> bool {
        self.current.kept_writable.is_empty() || self.current.kept_writable.contains(machine)
    }

    pub fn is_read_only_in_savepoint(&self) -> bool {
        self.current.log.iter().any(Entry::is_read_only)
    }

    /// The statements, each with its semicolon, after which a member that has written can write again.
    pub(super) fn writable_again(&self, machine: MachineId) -> Vec<String> {
        let release = |name: &str| format!("RELEASE {}", quote::name(name));
        match () {
            () if self.current.kept_writable.contains(machine) => vec![release(WRITABLE)],
            () if self.is_read_only_in_savepoint() => {
                self.current.log.iter().rev().filter_map(Entry::savepoint).map(release).collect()
            }
            () => Vec::new(),
        }
    }
}
