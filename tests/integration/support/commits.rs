//! What tests of commits share.

use tokio_postgres::Client;

use super::{Cluster, Login, Proxy, Relay, eventually, run};

/// The pause points of a commit that spans machines, in order.
pub const COMMIT_POINTS: [&str; 5] =
    ["commit-begun", "commit-recorded", "commit-prepared", "commit-decided", "commit-finished"];

pub const COUNT_PREPARED: &str = "SELECT count(*) FROM pg_prepared_xacts WHERE database = current_database()";

/// What a client learned from the statement that was to commit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Told {
    Committed,
    Failed,
    /// It got `08007`, or lost its connection.
    Unknown,
}

impl Told {
    pub fn by<T>(answer: &Result<T, tokio_postgres::Error>) -> Self {
        match answer.as_ref().map_err(|error| error.code().map(|state| state.code())) {
            Ok(_) => Self::Committed,
            Err(None | Some("08007")) => Self::Unknown,
            Err(Some(_)) => Self::Failed,
        }
    }
}

impl Cluster {
    pub async fn wait_until_nothing_is_prepared(&self) {
        for index in 0..self.machines.count {
            eventually(&self.machine(index).await, COUNT_PREPARED, "0").await;
        }
    }

    /// The round trips that statements make to the oracle, and from a [`Cluster::relayed_proxy`] to its machines.
    pub async fn round_trips(&self, proxy: &Proxy, relays: &[Relay], statements: &[&str]) -> (usize, usize) {
        let count = async |client: Client, relays: &[Relay]| {
            let mut totals = [0; 2];
            // The first time opens connections and fills caches.
            for total in &mut totals {
                for sql in statements {
                    run(&client, sql).await;
                }
                *total = relays.iter().map(Relay::round_trips).sum();
            }
            totals[1] - totals[0]
        };
        let relay = Relay::to(self.oracle_login().port).await;
        let direct = Login { port: relay.port, ..self.oracle_login() }.connect().await;
        (count(direct, &[relay]).await, count(proxy.login().connect().await, relays).await)
    }
}
