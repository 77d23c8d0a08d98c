//! Waiting for a client that has been told ReadyForQuery, and may have notifications or a timeout due.

use futures::future::OptionFuture;

use super::Session;
use crate::error::Result;
use crate::txn::State;
use crate::wire::{Frame, tag};

impl Session {
    /// Whether waiting takes more than reading the next message.
    pub fn minds_idling(&mut self, is_ready: bool) -> bool {
        let timeouts = self.state.settings.timeouts(&mut self.client, &mut self.txn);
        self.client.clock.start_idling(timeouts, &self.txn, is_ready) || self.state.listens.inbox().is_some()
    }

    /// An error ends the session. Only a client that `is_ready` has seen its transaction end.
    pub async fn idle(&mut self, is_ready: bool) -> Result<Option<Frame>> {
        let inbox = self.state.listens.inbox().cloned();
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
            let news = inbox.as_ref().map(|inbox| inbox.changed.notified());
            let (expiry, client) = (self.client.clock.expiry(), &mut self.client);
            let progress = async {
                match client.is_congested() {
                    true => client.flush().await.map(|()| None),
                    false => client.next_message().await.map(Some),
                }
            };
            tokio::select! {
                biased;
                step = progress => if let Some(message) = step? { return Ok(message) },
                Some(()) = OptionFuture::from(news) => {}
                Some(error) = OptionFuture::from(expiry) => return Err(error),
            }
        }
    }
}
