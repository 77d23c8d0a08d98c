//! The order of the change stream, which is the same for every slot and through every proxy.
//!
//! A *cut* says how far each machine's log has been taken, and never divides a commit. What lies between two cuts is one
//! transaction of the stream, and the cut's number gives its position. A cut is stored on home before any consumer sees it.

use std::collections::BTreeMap;

use tokio_postgres::Client;
use tokio_postgres::types::Type;

use crate::error::{Error, Result, code};

/// Leaves room for a position for each message.
const STRIDE_BITS: u32 = 24;
/// Beyond any machine's own positions, so that a consumer which starts from one of those skips nothing.
const ORIGIN: u64 = 1 << 60;

/// By machine id.
pub type Positions = BTreeMap<i32, u64>;
/// The positions that a cut raises. A zero first forgets what its machine had.
pub type Step = Vec<(i32, u64)>;

#[derive(Clone, Default)]
pub struct Cut {
    pub number: i64,
    pub positions: Positions,
}

pub fn position_of(cut: i64) -> u64 {
    ORIGIN + (cut.unsigned_abs() << STRIDE_BITS)
}

/// The last one that ends at or before a position.
pub fn cut_at(position: u64) -> i64 {
    (position.saturating_sub(ORIGIN) >> STRIDE_BITS) as i64
}

pub fn show(position: u64) -> String {
    format!("{:X}/{:X}", position >> 32, position as u32)
}

impl Cut {
    pub fn on(&self, machine: i32) -> u64 {
        self.positions.get(&machine).copied().unwrap_or_default()
    }

    pub fn advance(&mut self, step: &Step) {
        self.number += 1;
        for &(machine, position) in step {
            self.positions.insert(machine, if position == 0 { 0 } else { position.max(self.on(machine)) });
        }
    }

    /// The one with this number, or else the latest.
    pub async fn read(home: &Client, number: i64) -> Result<Self> {
        let (mut cut, steps) = run_with(home, number).await?;
        steps.iter().take(usize::try_from(number - cut.number).unwrap_or_default()).for_each(|step| cut.advance(step));
        Ok(cut)
    }

    /// Some of those that follow, if there are any.
    pub async fn following(&self, home: &Client) -> Result<Vec<Step>> {
        let (before, mut steps) = run_with(home, self.number + 1).await?;
        match usize::try_from(self.number - before.number) {
            Ok(known) if known <= steps.len() => Ok(steps.split_off(known)),
            _ => Err(Error::new(code::WRONG_STATE, "home no longer has this part of the stream")
                .hint("Drop the slot, make a new one, and copy the tables afresh.")),
        }
    }

    /// False if another process has made the next ones first.
    pub async fn extend(&self, home: &Client, steps: &[Step]) -> Result<bool> {
        let (first, last) = (self.number + 1, self.number + steps.len() as i64);
        let (base, steps) = (serde_json::to_string(&self.positions)?, serde_json::to_string(steps)?);
        let values =
            [(&first as _, Type::INT8), (&last as _, Type::INT8), (&base as _, Type::TEXT), (&steps as _, Type::TEXT)];
        Ok(home.query_typed_one("SELECT keyway.add_cuts($1, $2, $3, $4)", &values).await?.try_get(0)?)
    }
}

/// The stored run that has this cut, or else the last: the cut before it, and its steps.
async fn run_with(home: &Client, number: i64) -> Result<(Cut, Vec<Step>)> {
    let query = "SELECT first, base, steps, keyway.require_home()::text
                 FROM (SELECT) one LEFT JOIN (SELECT * FROM keyway.cut WHERE first <= $1 ORDER BY first DESC LIMIT 1) own ON true";
    let row = home.query_typed_one(query, &[(&number, Type::INT8)]).await?;
    let Some(first) = row.try_get::<_, Option<i64>>(0)? else { return Ok(Default::default()) };
    Ok((
        Cut { number: first - 1, positions: serde_json::from_str(row.try_get(1)?)? },
        serde_json::from_str(row.try_get(2)?)?,
    ))
}
