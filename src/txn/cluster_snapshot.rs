//! A snapshot on every machine, in which each transaction that spans machines is whole or absent.

use std::ops::Deref;
use std::time::{Duration, Instant};

use futures::future::join_all;
use tokio::time::{sleep, timeout};
use tokio_postgres::Client;
use tokio_postgres::error::SqlState;

use crate::catalog::{Link, Machine};
use crate::error::{Error, Result, code};

/// A scan takes as long as its table needs.
const SCAN_LIMIT: Duration = Duration::from_secs(7 * 24 * 3600);
const ANSWER_LIMIT: Duration = Duration::from_secs(5);
/// Longer than recovery takes to settle a commit that holds the gate.
const GATE_LIMIT: Duration = Duration::from_secs(15);

/// Values and names must print alike on every machine.
const SETTINGS: &str = "SET statement_timeout = 0; SET idle_in_transaction_session_timeout = 0;
    SELECT set_config(name, '0', false) FROM pg_settings WHERE name = 'transaction_timeout';
    SET DateStyle = ISO, YMD; SET IntervalStyle = postgres; SET TimeZone = UTC; SET extra_float_digits = 3;
    SET bytea_output = hex; SET lc_monetary = 'C'; SET quote_all_identifiers = off";

/// None of these takes the snapshot.
const BEGIN: &str = "ROLLBACK; BEGIN ISOLATION LEVEL REPEATABLE READ; SAVEPOINT unlocked";
/// Commits queue behind this lock, so the machine limits both the wait for it and how long it is held.
const LOCK: &str = "SET LOCAL lock_timeout = '100ms'; SET LOCAL idle_in_transaction_session_timeout = '8s';
    LOCK keyway.gate IN SHARE MODE";
/// The snapshot outlives the savepoint, and the lock doesn't.
const SNAPSHOT: &str = "SELECT 1; ROLLBACK TO unlocked";

pub struct Reader {
    pub id: i32,
    pub name: String,
    link: Link,
}

impl Deref for Reader {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.link
    }
}

impl Reader {
    pub async fn open(machine: &Machine) -> Result<Self> {
        let opening = async {
            let link = machine.connect(SCAN_LIMIT).await?;
            link.batch_execute(SETTINGS).await?;
            Ok(Self { id: machine.id, name: machine.dialer.name.clone(), link })
        };
        machine.dialer.in_time(opening).await
    }

    /// False if a lock was not to be had.
    async fn run(&self, sql: &str) -> Result<bool> {
        match timeout(ANSWER_LIMIT, self.batch_execute(sql)).await {
            Ok(Err(error)) if error.code() == Some(&SqlState::LOCK_NOT_AVAILABLE) => Ok(false),
            Ok(outcome) => Ok(outcome.map(|()| true)?),
            Err(_) => Err(Error::new(code::CONNECTION_FAILURE, format!("no answer in {ANSWER_LIMIT:?}"))),
        }
    }

    /// Drops the locks that were taken since the snapshot, and any error. Holding them while another
    /// machine's reader waits could deadlock with DDL.
    pub async fn unlock(&self) -> Result<()> {
        Ok(self.batch_execute("ROLLBACK TO unlocked").await?)
    }

    /// Ends the snapshot, and tells whether something that shows through one has happened since it began.
    pub async fn end(&self) -> bool {
        let stamp = async || -> Result<String> { Ok(self.query_one("SELECT keyway.layout()", &[]).await?.try_get(0)?) };
        let changed = async || -> Result<bool> {
            self.unlock().await?;
            let then = stamp().await?;
            self.batch_execute("ROLLBACK").await?;
            Ok(stamp().await? != then)
        };
        changed().await.unwrap_or(false)
    }
}

/// Each with its reader's place.
pub enum Obstacle {
    Failed(usize, Error),
    /// The gate stayed shut there.
    CommitInDoubt(usize),
}

/// Begins a snapshot on each reader.
pub async fn begin(readers: &[Reader], gated: bool) -> Result<(), Obstacle> {
    let deadline = Instant::now() + GATE_LIMIT;
    loop {
        match attempt(readers, gated).await {
            Err(Obstacle::CommitInDoubt(_)) if Instant::now() < deadline => {
                join_all(readers.iter().map(|reader| reader.run("ROLLBACK"))).await;
                sleep(Duration::from_millis(200)).await;
            }
            outcome => return outcome,
        }
    }
}

async fn attempt(readers: &[Reader], gated: bool) -> Result<(), Obstacle> {
    let check = |index, outcome: Result<bool>| match outcome {
        Ok(true) => Ok(()),
        Ok(false) => Err(Obstacle::CommitInDoubt(index)),
        Err(error) => Err(Obstacle::Failed(index, error)),
    };
    let on_all = async |sql| {
        let outcomes = join_all(readers.iter().map(|reader| reader.run(sql))).await;
        outcomes.into_iter().enumerate().try_for_each(|(index, outcome)| check(index, outcome))
    };
    on_all(BEGIN).await?;
    if gated {
        // In machine order, as commits take it.
        for (index, reader) in readers.iter().enumerate() {
            check(index, reader.run(LOCK).await)?;
        }
    }
    on_all(SNAPSHOT).await
}
