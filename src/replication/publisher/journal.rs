//! The order of the change stream, as home stores it before any consumer sees it.
//!
//! A *cut* says how far each machine's log has been taken, and never divides a commit. What lies between two cuts is one
//! transaction of the stream. A machine sends only the commits that touch a stream's publications, so each *selection* of
//! publications has its own chain of cuts. No two cuts have one position, and a slot that changes its selection branches off
//! where it is. Every chain passes through each *beginning*, the cut at which a slot was made. So slots with one selection agree
//! on each position after the later one's beginning, which a subscription relies on.

use std::collections::BTreeMap;

use sha2::{Digest, Sha256};
use tokio_postgres::types::Type;
use tokio_postgres::{Client, Row};

use crate::error::{Error, Result, code};

/// Beyond any machine's own positions, so that a consumer which starts from one of those skips nothing.
const ORIGIN: u64 = 1 << 60;
/// The positions after a cut that still stand for it. Some consumers add a message's length to its position.
const GAP: u64 = 64;
/// Chains that are behind still need positions before a new beginning. One takes at most five for a byte of log.
const ROOM_FOR_A_BYTE: u64 = 256;

/// A position in each machine's log, by machine id.
pub type Logs = BTreeMap<i32, u64>;
/// A transaction with no position yet: how many changes it has, and how far it takes some of the logs.
pub type Draft = (u64, Vec<(i32, u64)>);

#[derive(Clone, Default)]
pub struct Cut {
    pub position: u64,
    pub logs: Logs,
}

/// From one cut to the next. Each of its messages has a position from `start` to `end`.
pub struct Step {
    pub start: u64,
    pub end: u64,
    pub logs: Vec<(i32, u64)>,
}

pub fn show(position: u64) -> String {
    format!("{:X}/{:X}", position >> 32, position as u32)
}

fn steps_from(mut end: u64, drafts: Vec<Draft>) -> Vec<Step> {
    let place = |(changes, logs)| {
        let start = end + GAP;
        end = start + changes + 2;
        Step { start, end, logs }
    };
    drafts.into_iter().map(place).collect()
}

/// A row of `keyway.cut`.
struct Run {
    before: Cut,
    steps: Vec<Step>,
}

impl Run {
    const COLUMNS: &str = "previous, base, first, steps";

    async fn find(home: &Client, query: &str, position: u64, selection: &str) -> Result<Option<Self>> {
        let query = format!(
            "SELECT {}, keyway.require_home()::text FROM (SELECT $2) one LEFT JOIN ({query} LIMIT 1) own ON true",
            Self::COLUMNS
        );
        let position = position.min(i64::MAX as u64) as i64;
        Self::read(&home.query_typed_one(&query, &[(&position, Type::INT8), (&selection, Type::TEXT)]).await?)
    }

    fn read(row: &Row) -> Result<Option<Self>> {
        let Some(previous) = row.try_get::<_, Option<i64>>(0)? else { return Ok(None) };
        Ok(Some(Self {
            before: Cut { position: previous as u64, logs: serde_json::from_str(row.try_get(1)?)? },
            steps: steps_from(row.try_get::<_, i64>(2)? as u64, serde_json::from_str(row.try_get(3)?)?),
        }))
    }
}

const RUN_AT: &str = "SELECT * FROM keyway.cut WHERE first <= $1 ORDER BY first DESC";

impl Cut {
    pub fn on(&self, machine: i32) -> u64 {
        self.logs.get(&machine).copied().unwrap_or_default()
    }

    pub fn advance(&mut self, step: &Step) {
        self.position = step.end;
        for &(machine, position) in &step.logs {
            self.logs.insert(machine, position.max(self.on(machine)));
        }
    }

    /// The step to it, where no change lies between.
    pub fn leap(&self) -> Step {
        Step { start: self.position - 2, end: self.position, logs: self.logs.clone().into_iter().collect() }
    }

    /// The last one that a consumer at this position has had. Nothing if no stream has such a position.
    pub async fn at(home: &Client, position: u64) -> Result<Option<Self>> {
        let Some(Run { before: mut cut, steps }) = Run::find(home, RUN_AT, position, "").await? else {
            return Ok(None);
        };
        let last = steps.last().map_or(cut.position, |step| step.end);
        steps.iter().take_while(|step| step.end <= position).for_each(|step| cut.advance(step));
        Ok((position < last + GAP).then_some(cut))
    }

    /// One that a slot has confirmed.
    pub async fn confirmed(home: &Client, position: u64) -> Result<Self> {
        Self::at(home, position).await?.ok_or_else(|| {
            Error::new(code::WRONG_STATE, "home no longer has this part of the stream")
                .hint("Drop the slot, make a new one, and copy the tables afresh.")
        })
    }

    pub async fn next_beginning(&self, home: &Client) -> Result<Option<Self>> {
        let query = "SELECT * FROM keyway.cut WHERE selection = '' AND previous > $1 ORDER BY previous";
        Ok(Run::find(home, query, self.position, "").await?.map(|run| run.before))
    }
}

/// The highest that any stream has.
pub async fn latest_position(home: &Client) -> Result<u64> {
    let last: Option<i64> =
        home.query_one_scalar("SELECT (SELECT last FROM keyway.cut ORDER BY first DESC LIMIT 1)", &[]).await?;
    Ok(last.map_or(ORIGIN, |own| own as u64))
}

/// The caller has called `keyway.lock_cuts`, and read `logs` since. The slots have yet to confirm `backlog` bytes of log.
pub async fn add_beginning(home: &Client, logs: &Logs, backlog: u64) -> Result<u64> {
    let position = latest_position(home).await? + (backlog + GAP) * ROOM_FOR_A_BYTE;
    let insert = "INSERT INTO keyway.cut VALUES ($1, $1, '', $1, $2, '[]')";
    home.execute(insert, &[&(position as i64), &serde_json::to_string(logs)?]).await?;
    Ok(position)
}

/// The cuts of one selection.
pub struct Chain(String);

impl Chain {
    /// The text must differ if the changes may.
    pub fn of(selection: &str) -> Self {
        Self(hex::encode(&Sha256::digest(selection)[..16]))
    }

    /// Some of the steps that follow a cut, if any have been stored.
    pub async fn following(&self, home: &Client, cut: &Cut) -> Result<Vec<Step>> {
        let query = format!(
            "SELECT * FROM ({RUN_AT} LIMIT 1) begun WHERE selection = $2 AND last > $1
             UNION ALL SELECT * FROM keyway.cut WHERE selection = $2 AND previous = $1"
        );
        let steps = Run::find(home, &query, cut.position, &self.0).await?.map(|run| run.steps).unwrap_or_default();
        Ok(steps.into_iter().filter(|step| step.end > cut.position).collect())
    }

    /// Gives nothing if another process has gone on from this cut first, or if another beginning is next by now.
    pub async fn extend(
        &self,
        home: &Client,
        cut: &Cut,
        beginning: Option<&Cut>,
        drafts: Vec<Draft>,
    ) -> Result<Vec<Step>> {
        let (base, stored) = (serde_json::to_string(&cut.logs)?, serde_json::to_string(&drafts)?);
        let mut steps = steps_from(0, drafts);
        let (previous, next) = (cut.position as i64, beginning.map(|own| own.position as i64));
        let (gap, length) = (GAP as i64, steps.last().map_or(0, |step| step.end as i64));
        let values = [
            (&self.0 as _, Type::TEXT),
            (&previous as _, Type::INT8),
            (&next as _, Type::INT8),
            (&gap as _, Type::INT8),
            (&length as _, Type::INT8),
            (&base as _, Type::TEXT),
            (&stored as _, Type::TEXT),
        ];
        let row = home.query_typed_one("SELECT keyway.add_cuts($1, $2, $3, $4, $5, $6, $7)", &values).await?;
        let Some(first) = row.try_get::<_, Option<i64>>(0)? else { return Ok(Vec::new()) };
        steps.iter_mut().for_each(|step| (step.start, step.end) = (step.start + first as u64, step.end + first as u64));
        Ok(steps)
    }
}
