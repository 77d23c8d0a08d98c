//! The tellers and readers, and the record of what they were told.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use rand::Rng;
use rand::rngs::StdRng;
use tokio::time::{sleep, timeout};
use tokio_postgres::{Client, Error};

use super::{ACCOUNTS, OPENING_BALANCE};
use crate::support::{Login, PATIENCE, Told};

pub const RETRY_AFTER: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct History {
    pub transfers: Vec<(Transfer, Told)>,
    /// Each read that gave a wrong total, and by how much.
    pub torn: Vec<(Reading, i64)>,
    reads: BTreeMap<Reading, u64>,
    failed_reads: u64,
    issued: i64,
}

impl History {
    pub fn note_read(&mut self, read: Reading, total: Result<i64, Error>) {
        match total.map(|total| total - ACCOUNTS * OPENING_BALANCE) {
            Ok(0) => *self.reads.entry(read).or_default() += 1,
            Ok(error) => self.torn.push((read, error)),
            Err(_) => self.failed_reads += 1,
        }
    }

    pub fn count(&self, wanted: Told) -> u64 {
        self.transfers.iter().filter(|(_, told)| *told == wanted).count() as u64
    }

    pub fn is_enough(&self, seconds: u64) -> bool {
        let was_read = |read| self.reads.get(read).is_some_and(|count| *count >= seconds / 3);
        self.count(Told::Committed) >= 3 * seconds && Reading::ALL.iter().all(was_read)
    }
}

impl fmt::Display for History {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [committed, failed, unknown] = [Told::Committed, Told::Failed, Told::Unknown].map(|told| self.count(told));
        writeln!(f, "transfers: {committed} acknowledged, {failed} failed, {unknown} unknown")?;
        write!(f, "reads: {:?} right, {} torn, {} failed", self.reads, self.torn.len(), self.failed_reads)
    }
}

#[derive(Clone)]
pub struct Transfer {
    pub id: i64,
    /// Accounts, and amounts that add up to nothing.
    pub legs: Vec<(i64, i64)>,
}

impl Transfer {
    fn random(id: i64, random: &mut StdRng) -> Self {
        let count = random.random_range(2..=3);
        let accounts = rand::seq::index::sample(random, ACCOUNTS as usize, count);
        let mut legs: Vec<_> = accounts.iter().map(|index| (index as i64 + 1, random.random_range(1..100))).collect();
        legs[0].1 = -legs[1..].iter().map(|(_, amount)| amount).sum::<i64>();
        // One order of locking, so that transfers don't deadlock.
        legs.sort_unstable();
        Self { id, legs }
    }

    fn statements(&self) -> Vec<String> {
        let leg = |(account, amount): &(i64, i64)| {
            [
                format!("UPDATE accounts SET balance = balance + {amount} WHERE id = {account}"),
                format!("INSERT INTO ledger VALUES ({account}, {}, {amount})", self.id),
            ]
        };
        self.legs.iter().flat_map(leg).collect()
    }

    pub async fn in_a_block(&self, client: &Client) -> Told {
        for sql in ["BEGIN".to_owned()].into_iter().chain(self.statements()) {
            if client.batch_execute(&sql).await.is_err() {
                let _ = client.batch_execute("ROLLBACK").await;
                return Told::Failed;
            }
        }
        Told::by(&client.batch_execute("COMMIT").await)
    }

    async fn in_one_query(&self, client: &Client) -> Told {
        Told::by(&client.batch_execute(&self.statements().join("; ")).await)
    }
}

/// The ways to read that promise a whole transfer or none of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reading {
    Alone,
    ReadCommitted,
    RepeatableRead,
}

impl Reading {
    pub const ALL: [Self; 3] = [Self::Alone, Self::ReadCommitted, Self::RepeatableRead];

    pub async fn total(self, client: &Client) -> Result<i64, Error> {
        let sum = async |condition: &str| -> Result<i64, Error> {
            let sql = format!("SELECT sum(balance)::bigint FROM accounts WHERE {condition}");
            Ok(client.query_typed(&sql, &[]).await?[0].get(0))
        };
        let total = async {
            match self {
                Self::Alone => return sum("true").await,
                Self::ReadCommitted => client.batch_execute("BEGIN").await?,
                Self::RepeatableRead => client.batch_execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY").await?,
            }
            // A block starts on one machine, and the others join later.
            let first = sum("id = 1").await?;
            if self == Self::ReadCommitted { sum("true").await } else { Ok(first + sum("id > 1").await?) }
        };
        let total = total.await;
        if self != Self::Alone {
            let _ = client.batch_execute("COMMIT").await;
        }
        total
    }
}

pub async fn answered<T>(what: &str, work: impl Future<Output = T>) -> T {
    timeout(PATIENCE, work).await.unwrap_or_else(|_| panic!("{what} got no answer"))
}

pub async fn teller(login: &Login, mut random: StdRng, history: &RefCell<History>, open: &Cell<bool>) {
    while open.get() {
        if let Ok(client) = answered("a login", login.try_connect()).await {
            while open.get() && !client.is_closed() {
                history.borrow_mut().issued += 1;
                let transfer = Transfer::random(history.borrow().issued, &mut random);
                let told = match random.random() {
                    true => answered("a transfer", transfer.in_a_block(&client)).await,
                    false => answered("a transfer", transfer.in_one_query(&client)).await,
                };
                history.borrow_mut().transfers.push((transfer, told));
                sleep(if told == Told::Committed { RETRY_AFTER / 5 } else { RETRY_AFTER }).await;
            }
        }
        sleep(RETRY_AFTER).await;
    }
}

pub async fn reader(login: &Login, read: Reading, history: &RefCell<History>, open: &Cell<bool>) {
    while open.get() {
        if let Ok(client) = answered("a login", login.try_connect()).await {
            while open.get() && !client.is_closed() {
                let total = answered("a read", read.total(&client)).await;
                history.borrow_mut().note_read(read, total);
                sleep(RETRY_AFTER).await;
            }
        }
        sleep(RETRY_AFTER).await;
    }
}
