//! Sparing statements their wait for commits, while there are none.
//!
//! Asking a machine whether anything is prepared costs a keyed read a tenth of its time. So a busy proxy has each
//! quiet machine promise, again and again, to prepare nothing for a moment. The first commit to come waits that out.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use tokio::task::JoinSet;
use tokio::time::{sleep, sleep_until};
use tokio_postgres::types::Type;

use super::Gates;
use crate::catalog::{Catalog, Machine};
use crate::error::Result;
use crate::pause;
use crate::placement::{MAX_MACHINES, MachineId};

const PROMISE: Duration = Duration::from_millis(40);
const RENEW_EVERY: Duration = Duration::from_millis(25);
/// The machine's clock may run faster than the proxy's.
const MARGIN: Duration = Duration::from_millis(1);
/// A machine promises nothing until it has had no commit for so long, which is as often as one can be delayed.
const QUIET_FOR: Duration = Duration::from_secs(2);
const LOOK_EVERY: Duration = Duration::from_millis(200);
/// A promise costs as much as several waits, so it must spare this many.
const WORTHWHILE: u32 = 12;

static START: LazyLock<Instant> = LazyLock::new(Instant::now);

/// By machine.
pub(super) struct Promises([Promise; MAX_MACHINES]);

#[derive(Default)]
struct Promise {
    /// In microseconds since `START`.
    until: AtomicU64,
    /// The waits that were wanted since the last look. It stops at enough, so that threads mostly only read it.
    wanted: AtomicU32,
}

impl Default for Promises {
    fn default() -> Self {
        Self(std::array::from_fn(|_| Promise::default()))
    }
}

fn microseconds(moment: Instant) -> u64 {
    moment.saturating_duration_since(*START).as_micros() as u64
}

impl Gates {
    /// Whether the machine is known to have nothing prepared at this moment.
    pub fn is_quiet(&self, machine: MachineId, now: Instant) -> bool {
        let Some(Promise { until, wanted }) = self.promises.0.get(machine) else { return false };
        if wanted.load(Ordering::Relaxed) < 16 * WORTHWHILE {
            wanted.fetch_add(1, Ordering::Relaxed);
        }
        microseconds(now) < until.load(Ordering::Relaxed)
    }

    pub(super) async fn collect_promises(self: &Arc<Self>, catalog: &Arc<Catalog>) {
        let (mut tasks, mut changes) = (JoinSet::new(), catalog.changes());
        loop {
            for machine in tasks.len()..catalog.snapshot().machines.len().min(MAX_MACHINES) {
                tasks.spawn(Arc::clone(self).renew_for_ever(machine, Arc::clone(catalog)));
            }
            if changes.changed().await.is_err() {
                return;
            }
        }
    }

    async fn renew_for_ever(self: Arc<Self>, machine: MachineId, catalog: Arc<Catalog>) {
        let (promise, mut looked_at) = (&self.promises.0[machine], Instant::now());
        // The machine's `last_commit`, and since when it is known to have been that.
        let mut latest: Option<(i64, Instant)> = None;
        loop {
            let (asked_at, wanted) = (Instant::now(), promise.wanted.swap(0, Ordering::Relaxed));
            let renewals = (asked_at - std::mem::replace(&mut looked_at, asked_at)).div_duration_f64(RENEW_EVERY);
            let is_worthwhile = f64::from(wanted) >= f64::from(WORTHWHILE) * renewals.clamp(1.0, 16.0)
                || pause::is_off("short-promises");
            let settled = latest.filter(|(_, since)| since.elapsed() > QUIET_FOR).map(|(commit, _)| commit);
            if is_worthwhile && let Ok((commit, is_given)) = ask(&catalog.snapshot().machines[machine], settled).await {
                latest = latest.filter(|(known, _)| *known == commit).or(Some((commit, asked_at)));
                if is_given {
                    metrics::counter!("keyway_quiet_promises_total").increment(1);
                    promise.until.store(microseconds(asked_at + promised() - MARGIN), Ordering::Relaxed);
                    sleep_until((asked_at + RENEW_EVERY).into()).await;
                    continue;
                }
            }
            sleep(LOOK_EVERY).await;
        }
    }
}

/// A test needs one that outlasts its own steps.
fn promised() -> Duration {
    if pause::is_off("short-promises") { 25 * PROMISE } else { PROMISE }
}

/// Gives the machine's `last_commit`. It promises only if that is still the `settled` one.
async fn ask(machine: &Machine, settled: Option<i64>) -> Result<(i64, bool)> {
    let arguments = [(&settled as _, Type::INT8), (&(promised().as_micros() as i64) as _, Type::INT8)];
    let client = machine.control(Duration::from_secs(1)).await?;
    let row = client.query_typed_one("SELECT * FROM keyway.promise_quiet($1, $2)", &arguments).await?;
    Ok((row.try_get(0)?, row.try_get(1)?))
}
