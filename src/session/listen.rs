//! LISTEN and UNLISTEN, which no machine sees: the proxy listens for all its clients.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::catalog::Inbox;
use crate::error::Result;
use crate::exec::{Environment, StatementRun, Worker};
use crate::placement::MachineSet;
use crate::sql::command::Listen;
use crate::txn::{State, Transaction};
use crate::wire::response::Tag;
use crate::wire::tag;

/// What a channel or a pending command may cost the proxy.
const ENTRY_SIZE: usize = 512;

#[derive(Default)]
pub struct Listens {
    active: Option<Box<Listening>>,
}

struct Listening {
    inbox: Arc<Inbox>,
    /// What the transaction has asked for, each within so many savepoints.
    pending: Vec<(usize, Listen)>,
    /// The machines that the session has used since it was last idle.
    used: MachineSet,
}

/// The channels that a session will have if its transaction commits.
pub struct Intent(BTreeSet<String>);

impl Listens {
    pub fn listen(&mut self, run: &mut StatementRun<'_>, listen: Listen, other_bytes: usize) -> Result<Tag> {
        run.open_transaction();
        let tag = Tag::new(if matches!(listen, Listen::On(_)) { "LISTEN" } else { "UNLISTEN" });
        let limit = run.worker.config().limits.max_listener_queue;
        let listening = self.active.get_or_insert_with(|| {
            Box::new(Listening { inbox: Inbox::new(limit), pending: Vec::new(), used: MachineSet::EMPTY })
        });
        listening.pending.push((run.txn.depth(), listen));
        let size = (run.env.channels.len() + listening.pending.len()) * ENTRY_SIZE;
        run.check_session_size(other_bytes + size).map(|()| tag)
    }

    /// Forgets what was asked for within so many savepoints or more.
    pub fn undo(&mut self, depth: usize) {
        self.active.iter_mut().for_each(|listening| listening.pending.retain(|(own, _)| *own < depth));
    }

    /// After a RELEASE that leaves so many savepoints.
    pub fn release(&mut self, depth: usize) {
        let pending = self.active.iter_mut().flat_map(|listening| &mut listening.pending);
        pending.for_each(|(own, _)| *own = depth.min(*own));
    }

    pub fn note_machines_used(&mut self, txn: &mut Transaction) {
        if let Some(listening) = &mut self.active {
            listening.used = listening.used.union(txn.machines());
        }
    }

    /// Just before a commit, so that the session hears its own NOTIFY, and a failure rolls back.
    pub async fn before_commit(&mut self, run: &mut StatementRun<'_>) -> Result<Option<Intent>> {
        self.note_machines_used(run.txn);
        let Some(listening) = self.active.as_mut().filter(|own| !own.pending.is_empty()) else { return Ok(None) };
        let mut wanted = run.env.channels.clone();
        for (_, listen) in listening.pending.drain(..) {
            match listen {
                Listen::On(channel) => drop(wanted.insert(channel)),
                Listen::Off(Some(channel)) => drop(wanted.remove(&channel)),
                Listen::Off(None) => wanted.clear(),
            }
        }
        let new: Vec<String> = wanted.difference(&run.env.channels).cloned().collect();
        if !new.is_empty() {
            run.worker.database.catalog.add_listener(&listening.inbox, new).await?;
        }
        Ok(Some(Intent(wanted)))
    }

    pub fn after_commit(&mut self, worker: &Worker, env: &mut Environment, intent: Option<Intent>, committed: bool) {
        let (Some(listening), Some(Intent(mut other))) = (&mut self.active, intent) else { return };
        if committed {
            std::mem::swap(&mut env.channels, &mut other);
        }
        for channel in other.difference(&env.channels) {
            worker.database.catalog.remove_listener(&listening.inbox, channel);
        }
        self.active.take_if(|_| env.channels.is_empty());
    }

    pub fn inbox(&self) -> Option<&Arc<Inbox>> {
        self.active.as_ref().map(|listening| &listening.inbox)
    }

    /// Before ReadyForQuery. As in Postgres, a reply comes after the notifications that committed before it.
    pub async fn send_notifications(&mut self, run: &mut StatementRun<'_>) -> Result<()> {
        let Some(listening) = self.active.as_mut().filter(|_| run.txn.state() == State::Idle) else {
            return Ok(());
        };
        run.worker.database.catalog.hear(std::mem::take(&mut listening.used)).await;
        for body in std::iter::from_fn(|| listening.inbox.take()).take(listening.inbox.waiting()) {
            run.client.send(tag::NOTIFICATION_RESPONSE, &body);
            if run.client.is_congested() {
                run.client.flush().await?;
            }
        }
        Ok(())
    }
}
