//! Setting the session's timeouts, which the proxy keeps in the client's `Clock`.

use super::SessionSettings;
use crate::backend::{IDLE_TIMEOUTS, Timeouts, stand_in};
use crate::error::Result;
use crate::exec::{Call, ClientIo, Description, Outcome, StatementRun, deliver_rows};
use crate::sql::command::Set;
use crate::sql::quote;
use crate::txn::{Leasing, State, Transaction, custom};
use crate::wire::oid;
use crate::wire::response::{Field, Tag};

impl SessionSettings {
    /// Those in force.
    pub fn timeouts(&mut self, client: &mut ClientIo, txn: &mut Transaction) -> Timeouts {
        self.changes.timeouts.last().map_or_else(|| client.clock.timeouts_under(&txn.settings), |(_, own)| *own)
    }

    pub fn undo_timeouts(&mut self, depth: usize) {
        self.changes.timeouts.retain(|(own, _)| *own < depth);
    }

    /// After a RELEASE that leaves so many savepoints.
    pub fn keep_timeouts(&mut self, depth: usize) {
        self.changes.timeouts.iter_mut().for_each(|(own, _)| *own = depth.min(*own));
    }

    fn note_timeout(&mut self, client: &mut ClientIo, txn: &mut Transaction, name: &str, value: &str) {
        let (mut timeouts, depth) = (self.timeouts(client, txn), txn.depth());
        timeouts.set(name, value);
        self.changes.timeouts.pop_if(|(own, _)| *own == depth);
        self.changes.timeouts.push((depth, timeouts));
    }

    /// Gives the client's value of an idle timeout to its stand-in.
    async fn set_idle_timeout(
        &mut self,
        run: &mut StatementRun<'_>,
        name: &str,
        value: &str,
        local: bool,
    ) -> Result<()> {
        let sql = format!("SET{} {} = {}", scope(local), stand_in(name), quote::literal(value));
        self.set(run, Set::Settings { names: vec![stand_in(name)], local, resets: false }, &sql).await?;
        self.note_timeout(run.client, run.txn, name, value);
        Ok(())
    }

    /// After the members have changed a setting, which may be a timeout.
    pub async fn follow_timeout(&mut self, run: &mut StatementRun<'_>, name: &str, local: bool) -> Result<()> {
        if !Timeouts::NAMES.contains(&name) || run.txn.state() == State::Idle {
            return Ok(());
        }
        let value = run.shown(&format!("SHOW {name}")).await?;
        if !IDLE_TIMEOUTS.contains(&name) {
            self.note_timeout(run.client, run.txn, name, &value);
            return Ok(());
        }
        if value != "0" {
            let off = format!("SET{} {name} = 0", scope(local));
            run.follow(run.txn.machines(), &off, &[]).await?;
            run.txn.record(off);
        }
        self.set_idle_timeout(run, name, &value, local).await
    }

    pub async fn set_minding_timeouts(&mut self, run: &mut StatementRun<'_>, set: Set, sql: &str) -> Result<Tag> {
        run.leasing = Leasing::ForSet;
        let (names, local) = match &set {
            Set::Settings { names, local, .. } => (names.clone(), *local),
            // Only a server that has `transaction_timeout` can have been given one.
            Set::ResetAll => {
                let has_all = !self.timeouts(run.client, run.txn).transaction.is_zero();
                let names = Timeouts::NAMES.into_iter().filter(|name| has_all || *name != "transaction_timeout");
                (names.map(str::to_owned).collect(), false)
            }
            Set::Transaction(_) | Set::Constraints(_) => (Vec::new(), false),
        };
        run.txn.current.coming_custom = custom::new_among(run.txn, &names);
        if let (Set::Settings { resets: false, .. }, [name]) = (&set, &names[..])
            && IDLE_TIMEOUTS.contains(&name.as_str())
            && !(local && run.txn.state() == State::Idle)
        {
            // One machine checks it, and has it switched off again before it can be idle.
            run.open_transaction();
            run.join_somewhere(&run.snapshot()).await?;
            let value = run.shown(&format!("{sql}\n; SHOW {name}; SET{} {name} = 0", scope(local))).await?;
            return self.set_idle_timeout(run, name, &value, local).await.map(|()| Tag::new("SET"));
        }
        let tag = self.set(run, set, sql).await?;
        for name in &names {
            self.follow_timeout(run, name, local).await?;
        }
        Ok(tag)
    }
}

pub async fn show_idle_timeout(run: &mut StatementRun<'_>, call: Call<'_>, name: &str) -> Result<Outcome> {
    let machine = run.join_somewhere(&run.snapshot()).await?;
    let rows = run.ask(machine, &format!("SHOW {}", stand_in(name)), &[]).await?.rows;
    let fields = Some(vec![Field::new(name, oid::TEXT, -1)]);
    let parameters = call.statement.declared.to_vec();
    run.client.describe(call, &Description { parameters, fields })?;
    deliver_rows(run, rows, Tag::new("SHOW"), call.fetch).await
}

fn scope(local: bool) -> &'static str {
    if local { " LOCAL" } else { "" }
}
