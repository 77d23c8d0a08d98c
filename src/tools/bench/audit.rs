//! Comparing what the clients were told about their writes with the rows that exist.

use std::pin::pin;
use std::time::{Duration, Instant};

use futures::TryStreamExt;
use serde::Serialize;
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::workload::Operation;
use crate::backend::Target;
use crate::error::{Error, Result, code};

/// Time for a machine to come back, and for recovery to settle what it had prepared.
const PATIENCE: Duration = Duration::from_secs(60);
const ATTEMPT_LIMIT: Duration = Duration::from_secs(600);
/// A write's id is its client's number, and then its place in that client's ledger.
const PLACE_BITS: u32 = 40;

const UNBALANCED: &str = "SELECT count(*) FROM keyway_bench.users u
    LEFT JOIN (SELECT user_id, sum(cents) AS paid FROM keyway_bench.payments GROUP BY user_id) p ON p.user_id = u.id
    WHERE u.balance <> -coalesce(p.paid, 0)";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Told {
    Committed,
    Failed,
    Unknown,
}

impl Told {
    pub fn of(outcome: &Result<()>, may_have_committed: bool) -> Self {
        match outcome.as_ref().map_err(Error::code) {
            Ok(()) => Self::Committed,
            // These are raised before anything is sent to a machine.
            Err(code::CANNOT_CONNECT) => Self::Failed,
            Err(state) if may_have_committed && ["08", "57P", "XX"].iter().any(|class| state.starts_with(class)) => {
                Self::Unknown
            }
            Err(_) => Self::Failed,
        }
    }
}

/// One client's writes, at two bytes each.
pub struct Ledger {
    client: u16,
    writes: Vec<(Operation, Told)>,
}

impl Ledger {
    pub fn new(client: u16) -> Self {
        Self { client, writes: Vec::new() }
    }

    pub fn next_id(&self) -> i64 {
        i64::from(self.client) << PLACE_BITS | self.writes.len() as i64
    }

    pub fn note(&mut self, operation: Operation, told: Told) {
        if operation.rows() != [0, 0] {
            self.writes.push((operation, told));
        }
    }
}

#[derive(Debug, Default, PartialEq, Eq, Serialize)]
pub struct Audit {
    pub acknowledged: u64,
    pub failed: u64,
    pub unknown: u64,
    /// Of the acknowledged, those that lack a row.
    pub missing: u64,
    /// Writes with more rows than they stored, or with any after they had failed.
    pub surplus: u64,
    /// Of the unknown, those with only some of their rows.
    pub partial: u64,
    /// Users whose balance isn't the sum of their payments.
    pub unbalanced: u64,
    /// Why the rows could not be read.
    pub error: Option<String>,
}

impl Audit {
    pub fn has_passed(&self) -> bool {
        self.missing + self.surplus + self.partial + self.unbalanced == 0 && self.error.is_none()
    }

    fn add(&mut self, operation: Operation, told: Told, found: [u8; 2]) {
        let wanted = if told == Told::Failed { [0, 0] } else { operation.rows() };
        let lacks = found[0] < wanted[0] || found[1] < wanted[1];
        self.surplus += u64::from(found[0] > wanted[0] || found[1] > wanted[1]);
        self.missing += u64::from(told == Told::Committed && lacks);
        self.partial += u64::from(told == Told::Unknown && lacks && found != [0, 0]);
        match told {
            Told::Committed => self.acknowledged += 1,
            Told::Unknown => self.unknown += 1,
            Told::Failed => self.failed += 1,
        }
    }
}

/// Tries the targets in turn, until one can read every row.
pub async fn check(targets: &[Target], run: i64, ledgers: &[Ledger]) -> Audit {
    let (start, mut failure) = (Instant::now(), String::new());
    for target in targets.iter().cycle().take_while(|_| start.elapsed() < PATIENCE) {
        failure = match timeout(ATTEMPT_LIMIT, read(target, run, ledgers)).await {
            Ok(Ok(audit)) => return audit,
            Ok(Err(error)) => error.message().to_owned(),
            Err(_) => format!("no answer in {ATTEMPT_LIMIT:?}"),
        };
        warn!("cannot check the writes yet: {failure}");
        sleep(Duration::from_secs(2)).await;
    }
    Audit { error: Some(failure), ..Audit::default() }
}

async fn read(target: &Target, run: i64, ledgers: &[Ledger]) -> Result<Audit> {
    let (client, mut audit) = (target.connect().await?, Audit::default());
    // In a cluster this waits for the commits that are in doubt, and sees each of them whole.
    client.batch_execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY").await?;
    let mut found: Vec<Vec<[u8; 2]>> = ledgers.iter().map(|ledger| vec![[0, 0]; ledger.writes.len()]).collect();
    for (kind, table) in ["orders", "payments"].into_iter().enumerate() {
        let query = format!("SELECT id FROM keyway_bench.{table} WHERE run = $1");
        let mut rows = pin!(client.query_raw(query.as_str(), [run]).await?);
        while let Some(row) = rows.try_next().await? {
            let id = row.try_get::<_, i64>(0)? as usize;
            match found.get_mut(id >> PLACE_BITS).and_then(|own| own.get_mut(id % (1 << PLACE_BITS))) {
                Some(counts) => counts[kind] = counts[kind].saturating_add(1),
                None => audit.surplus += 1,
            }
        }
    }
    for (ledger, found) in ledgers.iter().zip(found) {
        ledger.writes.iter().zip(found).for_each(|(&(operation, told), found)| audit.add(operation, told, found));
    }
    audit.unbalanced = client.query_one(UNBALANCED, &[]).await?.try_get::<_, i64>(0)?.unsigned_abs();
    client.batch_execute("COMMIT").await?;
    Ok(audit)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_must_be_as_its_client_was_told() {
        let verdict = |told, found| {
            let mut audit = Audit::default();
            audit.add(Operation::Checkout, told, found);
            [audit.missing, audit.surplus, audit.partial]
        };
        assert_eq!(verdict(Told::Committed, [1, 1]), [0, 0, 0]);
        assert_eq!(verdict(Told::Committed, [1, 0]), [1, 0, 0]);
        assert_eq!(verdict(Told::Committed, [2, 1]), [0, 1, 0]);
        assert_eq!(verdict(Told::Failed, [0, 0]), [0, 0, 0]);
        assert_eq!(verdict(Told::Failed, [1, 1]), [0, 1, 0]);
        assert_eq!(verdict(Told::Unknown, [0, 0]), [0, 0, 0]);
        assert_eq!(verdict(Told::Unknown, [1, 1]), [0, 0, 0]);
        assert_eq!(verdict(Told::Unknown, [0, 1]), [0, 0, 1]);
    }
}
