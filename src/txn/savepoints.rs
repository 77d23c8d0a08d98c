//! The client's savepoints, which every member has, and the one from which a statement can start over.

use std::collections::HashSet;

use futures::future::join_all;

use super::{Entry, State, Transaction, View};
use crate::error::{Error, Result, code};
use crate::placement::MachineSet;
use crate::sql::quote;

pub(super) const STATEMENT_SAVEPOINT: &str = "keyway_statement_savepoint";

impl Transaction {
    /// Before a statement that may have to start over. A transaction that has done nothing needs no savepoint.
    pub fn mark_statement(&mut self) {
        self.release_statement();
        self.current.has_statement_savepoint = self.current.state != State::Idle && !self.used().is_empty();
        for member in self.members.iter_mut().filter(|_| self.current.has_statement_savepoint) {
            member.lease.conn.precede(&format!("SAVEPOINT {STATEMENT_SAVEPOINT}"));
        }
    }

    /// Ends what the statement is doing, undoes it, and frees its locks.
    pub async fn undo_statement(&mut self) -> Result<()> {
        self.cancel().await;
        self.quiesce().await;
        self.members.iter_mut().for_each(|member| member.waiting_since = None);
        if !self.current.has_statement_savepoint {
            self.dismiss(|_| true).await;
            self.current.view = View::Separate;
            return Ok(());
        }
        self.on_all("ROLLBACK TO", STATEMENT_SAVEPOINT).await
    }

    /// Once its members have nothing more to say.
    pub fn release_statement(&mut self) {
        if std::mem::take(&mut self.current.has_statement_savepoint) {
            self.members
                .iter_mut()
                .for_each(|member| member.lease.conn.precede(&format!("RELEASE {STATEMENT_SAVEPOINT}")));
        }
    }

    pub(super) async fn on_all(&mut self, command: &str, savepoint: &str) -> Result<()> {
        // A rollback takes a statement's number with it.
        self.current.numbered.1 = MachineSet::EMPTY;
        let sql = format!("{command} {}", quote::name(savepoint));
        join_all(self.members.iter_mut().map(|member| member.lease.conn.run(&sql)))
            .await
            .into_iter()
            .try_for_each(|reply| reply.map(drop))
    }

    pub fn has_savepoints(&self) -> bool {
        self.current.log.iter().any(|entry| entry.savepoint().is_some())
    }

    /// How many savepoints it has.
    pub fn depth(&self) -> usize {
        self.current.log.iter().filter_map(Entry::savepoint).count()
    }

    fn find_savepoint(&self, name: &str) -> Result<usize> {
        let found = self.current.log.iter().rposition(|entry| entry.savepoint() == Some(name));
        found.ok_or_else(|| Error::new(code::UNKNOWN_SAVEPOINT, format!("savepoint \"{name}\" does not exist")))
    }

    pub async fn savepoint(&mut self, name: &str) -> Result<()> {
        // Cut short, this may have happened on some machines only.
        self.current.savepoints_in_doubt = self.current.log.iter().any(|entry| entry.savepoint() == Some(name));
        self.on_all("SAVEPOINT", name).await?;
        self.current.savepoints_in_doubt = false;
        self.current.log.push(Entry::Savepoint(name.to_owned()));
        Ok(())
    }

    pub async fn release_savepoint(&mut self, name: &str) -> Result<()> {
        let at = self.find_savepoint(name)?;
        let released: Vec<Entry> =
            self.current.log.extract_if(at.., |entry| entry.savepoint().is_some() || entry.is_read_only()).collect();
        let names: HashSet<&str> = released.iter().filter_map(Entry::savepoint).collect();
        self.current.savepoints_in_doubt =
            self.current.log.iter().filter_map(Entry::savepoint).any(|name| names.contains(name));
        self.on_all("RELEASE SAVEPOINT", name).await?;
        self.current.savepoints_in_doubt = false;
        Ok(())
    }

    pub async fn roll_back_to(&mut self, name: &str) -> Result<()> {
        self.current.log.truncate(self.find_savepoint(name)? + 1);
        self.on_all("ROLLBACK TO SAVEPOINT", name).await?;
        self.current.state = State::Block;
        Ok(())
    }
}
