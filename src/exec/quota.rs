//! A user's limits on rate and concurrency, in all and for each key. They hold for one proxy.
//!
//! Only the start of a transaction waits, so nobody waits while holding a lock or a connection. Its later
//! statements are charged all the same, which delays the transactions that follow.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout_at};

use crate::activity::KeyName;
use crate::config::{Quota, User};
use crate::error::{Error, Result, code};

/// Whoever has been quiet may use this much time's worth at once.
const BURST: Duration = Duration::from_secs(1);
/// An account is dropped when it is back at rest. Past this many, further keys go unlimited.
const MAX_ACCOUNTS: usize = 100_000;

#[derive(Default)]
pub struct Quotas {
    hasher: RandomState,
    accounts: Mutex<Accounts>,
}

#[derive(Default)]
struct Accounts {
    by_digest: foldhash::HashMap<u64, Account>,
    /// New accounts until the next sweep.
    credit: usize,
}

struct Account {
    /// When all that has been charged is paid off.
    clear_at: Instant,
    places: Arc<Semaphore>,
}

/// A transaction's places among those that may run at once.
#[derive(Default)]
pub struct Turn {
    places: SmallVec<[OwnedSemaphorePermit; 2]>,
    has_key: bool,
}

/// What a statement's session holds, and so whether it may wait.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    Starting,
    InTransaction,
    Pinned,
}

impl Quotas {
    /// Gives how long the statement should wait, and the account's places. One that would wait longer
    /// than `patience` is not charged.
    fn charge(
        &self,
        user: &User,
        key: Option<&KeyName>,
        quota: Quota,
        patience: Duration,
    ) -> (Duration, Arc<Semaphore>) {
        let (digest, now) = (self.hasher.hash_one((&user.name, key, quota)), Instant::now());
        let open =
            || Account { clear_at: now, places: Arc::new(Semaphore::new(quota.concurrency.unwrap_or(0) as usize)) };
        let Accounts { by_digest, credit } = &mut *self.accounts.lock();
        if !by_digest.contains_key(&digest) {
            if *credit == 0 {
                by_digest.retain(|_, own| own.clear_at > now || Arc::strong_count(&own.places) > 1);
                *credit = by_digest.len().max(1024);
            }
            *credit -= 1;
            if by_digest.len() >= MAX_ACCOUNTS && key.is_some() {
                return (Duration::ZERO, open().places);
            }
        }
        let account = by_digest.entry(digest).or_insert_with(open);
        let clear_at =
            account.clear_at.max(now) + quota.rate.map_or(Duration::ZERO, |rate| Duration::from_secs(1) / rate);
        let wait = (clear_at - now).saturating_sub(BURST);
        if wait <= patience {
            account.clear_at = clear_at;
        }
        (wait, Arc::clone(&account.places))
    }

    /// The key's turn comes first, so that one key's queue takes up none of its user's places. A statement that
    /// may not wait is only charged, but for its transaction's first key: that is turned away, or it would have no limit.
    pub async fn take_turn(
        &self,
        turn: &mut Turn,
        user: &User,
        key: Option<&KeyName>,
        standing: Standing,
        patience: Duration,
    ) -> Result<()> {
        let (deadline, may_wait) = (Instant::now() + patience, standing == Standing::Starting);
        let is_first_key = !turn.has_key && standing != Standing::Pinned;
        let mut taken: SmallVec<[_; 2]> = SmallVec::new();
        let of_key = key.map(|key| (Some(key), user.key_quota, ["max_key_rate", "max_key_concurrency"]));
        let of_user = (None, user.quota, ["max_rate", "max_concurrency"]);
        for (key, quota, [rate, concurrency]) in of_key.into_iter().chain([of_user]) {
            if quota == Quota::default() {
                continue;
            }
            let (wait, places) = self.charge(user, key, quota, patience);
            if !(may_wait || is_first_key && key.is_some()) {
                continue;
            }
            if wait > patience || (may_wait && !wait.is_zero()) {
                throttle(rate, wait <= patience, user)?;
                sleep(wait).await;
            }
            match Arc::clone(&places).try_acquire_owned() {
                Ok(place) => taken.push(place),
                Err(_) if quota.concurrency.is_some() => {
                    let deadline = if may_wait { deadline } else { Instant::now() };
                    let place = timeout_at(deadline.into(), places.acquire_owned()).await.ok().and_then(Result::ok);
                    throttle(concurrency, place.is_some(), user)?;
                    taken.extend(place);
                }
                Err(_) => {}
            }
        }
        turn.places.extend(taken);
        turn.has_key |= key.is_some();
        Ok(())
    }
}

fn throttle(limit: &'static str, is_admitted: bool, user: &User) -> Result<()> {
    let outcome = if is_admitted { "delayed" } else { "refused" };
    metrics::counter!("keyway_throttled_statements_total", "limit" => limit, "outcome" => outcome).increment(1);
    is_admitted.then_some(()).ok_or_else(|| {
        Error::new(code::OVER_QUOTA, format!("the statement is over {limit} of user \"{}\"", user.name))
            .hint("Send less, or raise that limit or pool.wait_timeout.")
    })
}
