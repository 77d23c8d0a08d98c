//! The clients of all proxies, as they are at this moment: listing them, and cancelling or ending them.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::{broadcast, mpsc};
use tokio::time::timeout;

use crate::catalog::Catalog;
use crate::error::Result;

/// Linux's pids are below this. Those of the backends on other machines than home are moved up by multiples of it.
pub const PIDS_OF_A_MACHINE: i32 = 1 << 22;
/// Clients' pids start above those of all machines, and each proxy has a range of its own.
const FIRST_PID: i32 = 1 << 29;
const PIDS_OF_A_PROXY: i32 = 1 << 20;
/// For a thread that is busy.
const THREAD_LIMIT: Duration = Duration::from_millis(500);

/// Shared by all databases.
pub struct Clients {
    first: Arc<Catalog>,
    surveys: broadcast::Sender<Survey>,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Question {
    List,
    /// These two list only the clients that they name.
    Cancel(Vec<i32>),
    Terminate(Vec<i32>),
}

/// A question on its way to each thread's share of each database.
#[derive(Clone)]
pub struct Survey {
    pub question: Question,
    pub reply: mpsc::UnboundedSender<Vec<Client>>,
}

/// The names are those of `pg_stat_activity`'s columns.
#[derive(Serialize, Deserialize)]
pub struct Client {
    pub pid: i32,
    pub datname: String,
    pub usename: String,
    pub application_name: String,
    pub client_addr: Option<String>,
    pub client_port: i32,
    pub role_oid: Option<u32>,
    pub backend_start: String,
    pub xact_start: Option<String>,
    pub query_start: String,
    pub state_change: String,
    pub state: String,
    pub query: String,
    /// Those that it holds, each by its pid and its start in microseconds.
    pub backends: Vec<(i32, i64)>,
}

impl Clients {
    pub fn new(first: Arc<Catalog>) -> Self {
        Self { first, surveys: broadcast::Sender::new(256) }
    }

    /// The pids that this proxy gives its clients.
    pub fn pids(&self) -> std::ops::RangeInclusive<i32> {
        let start = FIRST_PID + self.first.number % ((i32::MAX - FIRST_PID) / PIDS_OF_A_PROXY) * PIDS_OF_A_PROXY;
        start..=start + (PIDS_OF_A_PROXY - 1)
    }

    pub fn surveys(&self) -> broadcast::Receiver<Survey> {
        self.surveys.subscribe()
    }

    async fn ask_threads(&self, question: Question) -> Vec<Client> {
        let ((reply, mut replies), mut clients) = (mpsc::unbounded_channel(), Vec::new());
        let _ = self.surveys.send(Survey { question, reply });
        let _ = timeout(THREAD_LIMIT, async {
            while let Some(own) = replies.recv().await {
                clients.extend(own);
            }
        })
        .await;
        clients
    }

    pub async fn ask(&self, question: Question) -> Result<Vec<Client>> {
        let text = serde_json::to_string(&question)?;
        let (mut clients, answers) = tokio::join!(self.ask_threads(question), self.first.ask_proxies(&text));
        clients.extend(answers?.iter().flat_map(|own| serde_json::from_str::<Vec<Client>>(own).unwrap_or_default()));
        Ok(clients)
    }

    /// Never returns.
    pub async fn answer_proxies(self: Arc<Self>) {
        let answer = async |text: String| match serde_json::from_str(&text) {
            Ok(question) => serde_json::to_string(&self.ask_threads(question).await).unwrap_or_default(),
            Err(_) => String::new(),
        };
        self.first.answer_proxies(answer).await
    }
}
