//! Waiting for a client that has been told ReadyForQuery, and may have notifications or a timeout due.

use std::future::pending;
use std::sync::Arc;

use crate::error::Result;
use crate::exec::Executor;
use crate::txn::State;
use crate::wire::{Frame, tag};

impl Executor {
    /// Whether waiting takes more than reading the next message.
    pub fn minds_idling(&mut self, is_ready: bool) -> bool {
        self.start_idling(is_ready) || self.listens()
    }

    /// An error ends the session. Only a client that `is_ready` has seen its transaction end.
    pub async fn idle(&mut self, is_ready: bool) -> Result<Option<Frame>> {
        let inbox = self.listening.as_ref().map(|listening| Arc::clone(&listening.inbox));
        let delivers = is_ready && self.txn.state() == State::Idle;
        loop {
            if let Some(inbox) = &inbox {
                while delivers
                    && !self.client.is_congested()
                    && let Some(body) = inbox.take()
                {
                    self.client.send(tag::NOTIFICATION_RESPONSE, &body);
                }
                inbox.check()?;
            }
            let client = &mut self.client;
            let progress = async {
                match client.is_congested() {
                    true => client.flush().await.map(|()| None),
                    false => client.next_message().await.map(Some),
                }
            };
            let news = async {
                match &inbox {
                    Some(inbox) => inbox.changed.notified().await,
                    None => pending().await,
                }
            };
            match self
                .clock
                .within(async {
                    tokio::select! { biased; step = progress => step, () = news => Ok(None) }
                })
                .await?
            {
                Some(message) => return Ok(message),
                None => continue,
            }
        }
    }
}
