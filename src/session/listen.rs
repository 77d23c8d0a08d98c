//! LISTEN and UNLISTEN, which no machine sees: the proxy listens for all its clients.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::catalog::Inbox;
use crate::error::Result;
use crate::exec::Executor;
use crate::placement::MachineSet;
use crate::sql::command::Listen;
use crate::sql::quote;
use crate::sql::session::Replacement;
use crate::sql::text::Text;
use crate::txn::State;
use crate::wire::response::Tag;
use crate::wire::tag;

/// What a channel or a pending command may cost the proxy.
const ENTRY_SIZE: usize = 512;

pub struct Listening {
    pub inbox: Arc<Inbox>,
    channels: BTreeSet<String>,
    /// What the transaction has asked for, each within so many savepoints.
    pending: Vec<(usize, Listen)>,
    /// The machines that the session has used since it was last idle.
    used: MachineSet,
}

/// The channels that a session will have if its transaction commits.
pub struct Intent(BTreeSet<String>);

/// The calls of `pg_listening_channels`, each as its tokens up to the opening parenthesis.
pub fn channel_lists(text: &Text<'_>) -> impl Iterator<Item = std::ops::Range<usize>> {
    let calls = (0..text.len()).filter(|&at| text.after(at, "pg_listening_channels ( )").is_some());
    calls.filter_map(|at| match text.follows(at, &["."]) {
        true => at.checked_sub(2).filter(|&schema| text.is(schema, "pg_catalog")).map(|schema| schema..at + 2),
        false => Some(at..at + 2),
    })
}

impl Executor {
    pub fn listen(&mut self, listen: Listen) -> Result<Tag> {
        self.open_transaction();
        let tag = Tag::new(if matches!(listen, Listen::On(_)) { "LISTEN" } else { "UNLISTEN" });
        let limit = self.worker.config().limits.max_listener_queue;
        let listening = self.listening.get_or_insert_with(|| {
            let (channels, pending, used) = (BTreeSet::new(), Vec::new(), MachineSet::EMPTY);
            Box::new(Listening { inbox: Inbox::new(limit), channels, pending, used })
        });
        listening.pending.push((self.txn.depth(), listen));
        let size = (listening.channels.len() + listening.pending.len()) * ENTRY_SIZE;
        self.check_session_size(self.statements.bytes + size).map(|()| tag)
    }

    /// Forgets what was asked for within so many savepoints or more.
    pub fn undo_listens(&mut self, depth: usize) {
        self.listening.iter_mut().for_each(|listening| listening.pending.retain(|(own, _)| *own < depth));
    }

    /// After a RELEASE that leaves so many savepoints.
    pub fn keep_listens(&mut self, depth: usize) {
        let pending = self.listening.iter_mut().flat_map(|listening| &mut listening.pending);
        pending.for_each(|(own, _)| *own = depth.min(*own));
    }

    pub fn note_machines_used(&mut self) {
        if let Some(listening) = &mut self.listening {
            listening.used = listening.used.union(self.txn.machines());
        }
    }

    /// Just before a commit, so that the session hears its own NOTIFY, and a failure rolls back.
    pub async fn begin_listens(&mut self) -> Result<Option<Intent>> {
        self.note_machines_used();
        let Some(listening) = self.listening.as_mut().filter(|own| !own.pending.is_empty()) else { return Ok(None) };
        let mut wanted = listening.channels.clone();
        for (_, listen) in listening.pending.drain(..) {
            match listen {
                Listen::On(channel) => drop(wanted.insert(channel)),
                Listen::Off(Some(channel)) => drop(wanted.remove(&channel)),
                Listen::Off(None) => wanted.clear(),
            }
        }
        let new: Vec<String> = wanted.difference(&listening.channels).cloned().collect();
        if !new.is_empty() {
            self.worker.cluster.catalog.add_listener(&listening.inbox, new).await?;
        }
        Ok(Some(Intent(wanted)))
    }

    pub fn end_listens(&mut self, intent: Option<Intent>, committed: bool) {
        let (Some(listening), Some(Intent(mut other))) = (&mut self.listening, intent) else { return };
        if committed {
            std::mem::swap(&mut listening.channels, &mut other);
        }
        for channel in other.difference(&listening.channels) {
            self.worker.cluster.catalog.remove_listener(&listening.inbox, channel);
        }
        self.listening.take_if(|listening| listening.channels.is_empty());
    }

    pub fn listens(&self) -> bool {
        self.listening.is_some()
    }

    /// Before ReadyForQuery. As in Postgres, a reply comes after the notifications that committed before it.
    pub async fn send_notifications(&mut self) -> Result<()> {
        let Some(listening) = self.listening.as_mut().filter(|_| self.txn.state() == State::Idle) else {
            return Ok(());
        };
        self.worker.cluster.catalog.hear(std::mem::take(&mut listening.used)).await;
        for body in std::iter::from_fn(|| listening.inbox.take()).take(listening.inbox.waiting()) {
            self.client.send(tag::NOTIFICATION_RESPONSE, &body);
            if self.client.is_congested() {
                self.client.flush().await?;
            }
        }
        Ok(())
    }

    /// Gives the session's channels to the catalog's stand-in.
    pub fn with_channels(&self, text: &Text<'_>) -> Vec<Replacement> {
        let channels = self.listening.iter().flat_map(|listening| &listening.channels);
        let list = channels.map(|channel| quote::literal(channel)).collect::<Vec<_>>().join(", ");
        let call = format!("keyway.pg_listening_channels(ARRAY[{list}]::pg_catalog.text[]");
        channel_lists(text).map(|tokens| (tokens, call.clone())).collect()
    }
}
