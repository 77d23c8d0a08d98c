//! Keeping a sequence's values rising, though each machine draws its own.
//!
//! The proxy knows the furthest value of each, from its own statements and by asking the machines about the other
//! proxies'. A machine that is behind skips ahead in the request of the statement that draws.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use futures::future::join_all;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tokio::time::timeout;
use tokio_postgres::Row;
use tokio_postgres::types::Type;

use crate::backend::{Conn, Own};
use crate::catalog::{Machine, Snapshot};
use crate::error::Result;
use crate::placement::MachineId;
use crate::wire::request::Value;

/// What other proxies have drawn is known within this.
const ASK_EVERY: Duration = Duration::from_millis(700);
/// A machine that is down or locked must not hold up the other machines' inserts.
const ANSWER_LIMIT: Duration = Duration::from_millis(200);
/// Each takes a name, and some dozens of bytes for each machine.
const MAX_SEQUENCES: usize = 20_000;

/// Shared by all threads. Sequences go by the machines' names for them.
#[derive(Default)]
pub struct Furthest(Mutex<Known>);

#[derive(Default)]
struct Known {
    /// DDL may restart a sequence, so all that is known is of one schema.
    schema_id: u64,
    by_name: HashMap<String, Position>,
}

struct Position {
    /// 1 or -1. It is 0 where Postgres wouldn't keep the values in order, or one machine draws them all.
    direction: i64,
    /// Times the direction, with the machine that gave it.
    furthest: Option<(i64, MachineId)>,
    shares: HashMap<MachineId, Share>,
    drawn_at: Instant,
    asked_at: Instant,
    /// When the last question that has been answered was asked.
    known_at: Instant,
}

/// A sequence on one machine.
#[derive(Clone, Copy, Default)]
struct Share {
    increment: i64,
    /// It has given this value, and perhaps later ones.
    last: Option<i64>,
    /// Absent if connections keep several of its values.
    oid: Option<u32>,
}

/// The value that a machine's share must pass before it draws.
pub struct Lift<'a> {
    name: &'a str,
    bound: i64,
    share: Share,
}

impl Position {
    fn note(&mut self, machine: MachineId, value: i64) {
        self.furthest = self.furthest.max(Some((value.saturating_mul(self.direction), machine)));
        self.shares.entry(machine).or_default().last = Some(value);
    }
}

impl Lift<'_> {
    /// Puts it ahead of the connection's next request.
    pub fn precede(&self, conn: &mut Conn, secret: &[u8]) {
        let Share { increment, last, oid } = self.share;
        // The quick way subtracts the two.
        let oid = oid.filter(|_| last.is_some_and(|last| self.bound.checked_sub(last).is_some())).map(u32::to_be_bytes);
        let (bound, increment) = (self.bound.to_be_bytes(), increment.to_be_bytes());
        let subject = Sha256::new_with_prefix(bound).chain_update(self.name).finalize();
        let proof = Sha256::new_with_prefix(secret).chain_update(subject).finalize();
        let values = [
            oid.as_ref().map(|own| &own[..]),
            Some(&bound),
            Some(&increment),
            Some(self.name.as_bytes()),
            Some(&proof),
        ];
        conn.precede_own(Own::Lift, &values.map(|bytes| Value { bytes, binary: true }));
    }
}

impl Furthest {
    fn with<T: Default>(&self, schema_id: u64, work: impl FnOnce(&mut HashMap<String, Position>) -> T) -> T {
        let mut known = self.0.lock();
        if known.schema_id < schema_id || known.by_name.len() > MAX_SEQUENCES {
            *known = Known { schema_id, by_name: HashMap::new() };
        }
        if known.schema_id == schema_id { work(&mut known.by_name) } else { T::default() }
    }

    pub fn forget(&self) {
        self.0.lock().by_name.clear();
    }

    /// Those of these that the caller must ask the machines about. While one asks in good time, the others go on.
    pub fn due(&self, names: &BTreeSet<String>, schema_id: u64) -> Vec<String> {
        self.with(schema_id, |known| {
            let mut is_due = |name: &String| match known.get_mut(name) {
                None => true,
                Some(own) if own.direction == 0 => false,
                Some(own) if own.asked_at.elapsed() < ASK_EVERY => own.known_at.elapsed() > ASK_EVERY + ANSWER_LIMIT,
                Some(own) => {
                    own.asked_at = Instant::now();
                    true
                }
            };
            names.iter().filter(|name| is_due(name)).cloned().collect()
        })
    }

    pub async fn ask(&self, names: Vec<String>, snapshot: &Snapshot) {
        let (all, now) = (snapshot.map.machines(), Instant::now());
        let machines = all.iter().filter(|&at| !snapshot.machines[at].dialer.is_down());
        let ask = async |at: MachineId| {
            Some((at, timeout(ANSWER_LIMIT, shares(&snapshot.machines[at], &names)).await.ok()?.ok()?))
        };
        let answers: Vec<_> = join_all(machines.map(ask)).await.into_iter().flatten().collect();
        let is_whole = answers.len() == all.len();
        self.with(snapshot.schema_id, |known| {
            for (machine, answer) in answers {
                for (name, share) in answer {
                    let (direction, shares) = (share.increment.signum(), HashMap::new());
                    let new =
                        || Position { direction, furthest: None, shares, drawn_at: now, asked_at: now, known_at: now };
                    let position = known.entry(name).or_insert_with(new);
                    // Someone may have set it back.
                    if is_whole && position.drawn_at < now && position.known_at < now {
                        position.furthest = None;
                    }
                    position.known_at = position.known_at.max(now);
                    position.shares.insert(machine, share);
                    share.last.into_iter().for_each(|value| position.note(machine, value));
                }
            }
        });
    }

    pub fn note(&self, machine: MachineId, drawn: &BTreeMap<String, i64>, schema_id: u64) {
        self.with(schema_id, |known| {
            for (name, &value) in drawn {
                if let Some(position) = known.get_mut(name) {
                    position.note(machine, value);
                    position.drawn_at = Instant::now();
                }
            }
        });
    }

    /// What the machine must do before it draws from these.
    pub fn lifts<'a>(&self, machine: MachineId, names: &'a BTreeSet<String>, schema_id: u64) -> Vec<Lift<'a>> {
        self.with(schema_id, |known| {
            let lift = |name: &'a String| {
                let own = known.get(name).filter(|own| own.direction != 0)?;
                let (furthest, _) = own.furthest.filter(|&(_, leader)| leader != machine)?;
                let share = own.shares.get(&machine).copied().unwrap_or_default();
                let next = share.oid.and(share.last).and_then(|last| last.checked_add(share.increment));
                let is_ahead = next.is_some_and(|next| next.saturating_mul(own.direction) > furthest);
                (!is_ahead).then_some(Lift { name, bound: furthest.saturating_mul(own.direction), share })
            };
            names.iter().filter_map(lift).collect()
        })
    }
}

/// One whose values needn't rise has no increment.
async fn shares(machine: &Machine, names: &[String]) -> Result<Vec<(String, Share)>> {
    let client = machine.control(5 * ANSWER_LIMIT).await?;
    let rows = client.query_typed("SELECT * FROM keyway.last_draws($1)", &[(&names, Type::TEXT_ARRAY)]).await?;
    let share = |row: &Row| {
        Ok((row.try_get(0)?, Share { increment: row.try_get(1)?, last: row.try_get(2)?, oid: row.try_get(3)? }))
    };
    rows.iter().map(share).collect()
}
