//! The client's savepoints, which every member has.

use std::collections::HashSet;

use futures::future::join_all;

use super::transaction::Entry;
use super::{State, Transaction};
use crate::error::{Error, Result, code};
use crate::sql::quote;

impl Transaction {
    pub(super) async fn on_all(&mut self, command: &str, savepoint: &str) -> Result<()> {
        let sql = format!("{command} {}", quote::name(savepoint));
        join_all(self.members.iter_mut().map(|member| member.lease.conn.run(&sql)))
            .await
            .into_iter()
            .try_for_each(|reply| reply.map(drop))
    }

    pub fn has_savepoints(&self) -> bool {
        self.log.iter().any(|entry| entry.savepoint().is_some())
    }

    /// How many savepoints it has.
    pub fn depth(&self) -> usize {
        self.log.iter().filter_map(Entry::savepoint).count()
    }

    fn find_savepoint(&self, name: &str) -> Result<usize> {
        let found = self.log.iter().rposition(|entry| entry.savepoint() == Some(name));
        found.ok_or_else(|| Error::new(code::UNKNOWN_SAVEPOINT, format!("savepoint \"{name}\" does not exist")))
    }

    pub async fn savepoint(&mut self, name: &str) -> Result<()> {
        // Cut short, this may have happened on some machines only.
        self.savepoints_in_doubt = self.log.iter().any(|entry| entry.savepoint() == Some(name));
        self.on_all("SAVEPOINT", name).await?;
        self.savepoints_in_doubt = false;
        self.log.push(Entry::Savepoint(name.to_owned()));
        Ok(())
    }

    pub async fn release_savepoint(&mut self, name: &str) -> Result<()> {
        let at = self.find_savepoint(name)?;
        let released: Vec<Entry> =
            self.log.extract_if(at.., |entry| entry.savepoint().is_some() || entry.is_read_only()).collect();
        let names: HashSet<&str> = released.iter().filter_map(Entry::savepoint).collect();
        self.savepoints_in_doubt = self.log.iter().filter_map(Entry::savepoint).any(|name| names.contains(name));
        self.on_all("RELEASE SAVEPOINT", name).await?;
        self.savepoints_in_doubt = false;
        Ok(())
    }

    pub async fn roll_back_to(&mut self, name: &str) -> Result<()> {
        self.log.truncate(self.find_savepoint(name)? + 1);
        self.on_all("ROLLBACK TO SAVEPOINT", name).await?;
        self.state = State::Block;
        Ok(())
    }
}
