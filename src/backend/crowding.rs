//! When a server has no room for a connection, this proxy's idle ones there give way, whoever's they are.

use std::sync::LazyLock;
use std::time::Duration;

use tokio::sync::broadcast::{self, Receiver, Sender};
use tokio::time::sleep;

use super::conn::fatal_state;
use super::{Conn, Dialer};
use crate::config::Host;
use crate::error::{Result, code};

/// For the other threads to close theirs, and the server to notice.
const PAUSES: [Duration; 3] = [Duration::from_millis(20), Duration::from_millis(80), Duration::from_millis(300)];

static FULL: LazyLock<Sender<Vec<Host>>> = LazyLock::new(|| broadcast::channel(16).0);

/// Gives the hosts of each machine that is found to be full.
pub(super) fn full_machines() -> Receiver<Vec<Host>> {
    FULL.subscribe()
}

pub(super) async fn making_room(dialer: &Dialer, connect: impl AsyncFn() -> Result<Conn>) -> Result<Conn> {
    for pause in PAUSES {
        match connect().await {
            // A role's own limit has the same SQLSTATE, and others' connections don't count for it.
            Err(error)
                if fatal_state(&error) == Some(code::TOO_MANY_CONNECTIONS) && !error.message().contains("for role") =>
            {
                let _ = FULL.send(dialer.address.hosts.clone());
                sleep(pause).await;
            }
            outcome => return outcome,
        }
    }
    connect().await
}
