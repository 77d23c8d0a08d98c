//! Polling for a reply instead of sleeping. It saves the time that waking takes, and costs CPU meanwhile.
//!
//! Sleeping costs CPU too, on a virtual machine often as much as a short wait does. So by default a thread
//! measures both, and polls only while that stays within a few times the cost of sleeping.

use std::cell::Cell;
use std::future::poll_fn;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use nix::time::ClockId;
use tokio::task::{spawn_local, yield_now};

/// How long the thread stays awake after a write, unless sleeping is so dear that its allowance covers more.
const WINDOW: Duration = Duration::from_micros(200);
const LONGEST_WINDOW: Duration = Duration::from_millis(1);
/// The most that polling may cost, against sleeping. A keyed read on the same computer takes about three times.
const ALLOWANCE: f64 = 4.0;

// These are counts of writes.
/// Over which sleeping is measured.
const SHORTEST_SLEEP: u64 = 128;
/// The sleep between two tries at polling doubles, up to this, each time that it costs too much.
const LONGEST_SLEEP: u64 = 16_384;
/// After which sleeping is measured again.
const LONGEST_POLL: u64 = 4096;
/// Polling that has kept to its allowance for so long ends by chance, and is soon tried again.
const PROVEN: u64 = 512;
/// Between two looks at the cost of polling. It may also be ahead of its allowance by twice as many.
const STEP: u64 = 16;

thread_local! {
    static WRITES: Cell<u64> = const { Cell::new(0) };
    /// The polling task, and the count of writes that it waits for.
    static SLEEPER: Cell<Option<Waker>> = const { Cell::new(None) };
    static AWAITED: Cell<u64> = const { Cell::new(0) };
}

pub(super) fn note_write() {
    WRITES.set(WRITES.get() + 1);
    if WRITES.get() == AWAITED.get()
        && let Some(sleeper) = SLEEPER.take()
    {
        sleeper.wake();
    }
}

async fn sleep_through(writes: u64) {
    AWAITED.set(WRITES.get() + writes);
    let is_over = || WRITES.get() >= AWAITED.get();
    poll_fn(|cx| {
        SLEEPER.set(Some(cx.waker().clone()));
        if is_over() { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
}

/// Keeps the thread awake after each of the next writes. Stops early, and gives the time that was lost, if
/// another program takes the core: a thread that polls doesn't get it back as promptly as one that is woken.
async fn poll_through(writes: u64, window: Duration) -> Duration {
    let (mut seen, mut written_at) = (WRITES.get(), Instant::now());
    let end = seen + writes;
    while seen < end {
        // The runtime looks at its sockets before it comes back here.
        yield_now().await;
        let now = Instant::now();
        if WRITES.get() != seen {
            (seen, written_at) = (WRITES.get(), now);
        } else if now - written_at < window {
            // Whoever is to reply may be waiting for this very core.
            std::thread::yield_now();
            if now.elapsed() > 2 * WINDOW {
                return now.elapsed();
            }
        } else {
            sleep_through(1).await;
        }
    }
    Duration::ZERO
}

/// The runtime's count of parks won't do: with a few clients, most parks find a socket ready and don't sleep.
#[cfg(target_os = "linux")]
fn count_sleeps() -> Option<f64> {
    use nix::sys::resource::{UsageWho, getrusage};
    Some(getrusage(UsageWho::RUSAGE_THREAD).ok()?.voluntary_context_switches() as f64)
}

#[cfg(not(target_os = "linux"))]
fn count_sleeps() -> Option<f64> {
    None
}

/// What this thread has used and done.
struct Usage {
    cpu_seconds: f64,
    writes: f64,
    sleeps: f64,
}

impl Usage {
    fn now() -> Option<Self> {
        let cpu = Duration::from(ClockId::CLOCK_THREAD_CPUTIME_ID.now().ok()?);
        Some(Self { cpu_seconds: cpu.as_secs_f64(), writes: WRITES.get() as f64, sleeps: count_sleeps()? })
    }

    fn since(start: &Self) -> Option<Self> {
        let Self { cpu_seconds, writes, sleeps } = Self::now()?;
        let cpu_seconds = cpu_seconds - start.cpu_seconds;
        Some(Self { cpu_seconds, writes: writes - start.writes, sleeps: sleeps - start.sleeps })
    }

    /// With more to do at a time, sleeping gathers batches, which polling would break up.
    fn is_one_at_a_time(&self) -> bool {
        self.sleeps > 0.75 * self.writes
    }

    /// The seconds that polling may cost for each write, where sleeping has cost this.
    fn allowance(&self) -> f64 {
        ALLOWANCE * self.cpu_seconds / self.writes
    }

    /// A query has two writes, and nearly all its waiting follows one of them.
    fn window(&self) -> Duration {
        Duration::try_from_secs_f64(2.0 * self.allowance()).map_or(WINDOW, |own| own.clamp(WINDOW, LONGEST_WINDOW))
    }

    fn is_cheap_beside(&self, sleeping: &Self, lost: Duration) -> bool {
        let allowed = sleeping.allowance() * (self.writes + 2.0 * STEP as f64);
        self.cpu_seconds + lost.as_secs_f64() <= allowed
    }
}

/// For a thread with a local runtime.
pub fn start_busy_polling() {
    spawn_local(async {
        loop {
            sleep_through(1).await;
            poll_through(LONGEST_POLL, WINDOW).await;
        }
    });
}

/// For a thread with a local runtime.
pub fn start_polling_while_cheap() {
    spawn_local(poll_while_cheap());
}

/// Ends only if the system doesn't tell a thread's CPU time and sleeps.
async fn poll_while_cheap() -> Option<()> {
    let mut sleep = SHORTEST_SLEEP;
    'measuring: loop {
        sleep_through(sleep - SHORTEST_SLEEP).await;
        let start = Usage::now()?;
        sleep_through(SHORTEST_SLEEP).await;
        let sleeping = Usage::since(&start)?;
        if sleeping.is_one_at_a_time() {
            let (start, mut lost) = (Usage::now()?, Duration::ZERO);
            for polled in (0..LONGEST_POLL).step_by(STEP as usize) {
                lost += poll_through(STEP, sleeping.window()).await;
                if !Usage::since(&start)?.is_cheap_beside(&sleeping, lost) {
                    sleep = if polled < PROVEN { (2 * sleep).min(LONGEST_SLEEP) } else { SHORTEST_SLEEP };
                    continue 'measuring;
                }
            }
            sleep = SHORTEST_SLEEP;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn usage(micros_each: f64, writes: f64, sleeps: f64) -> Usage {
        Usage { cpu_seconds: micros_each * writes / 1e6, writes, sleeps }
    }

    #[test]
    fn polling_goes_on_only_where_sleeping_is_dear() {
        let (dear, cheap, polling) = (usage(18.0, 128.0, 128.0), usage(8.0, 128.0, 128.0), usage(50.0, 512.0, 0.0));
        assert!(polling.is_cheap_beside(&dear, Duration::ZERO) && !polling.is_cheap_beside(&cheap, Duration::ZERO));
        assert!(!polling.is_cheap_beside(&dear, Duration::from_millis(20)));
        assert!(dear.is_one_at_a_time() && !usage(10.0, 128.0, 20.0).is_one_at_a_time());
    }

    #[test]
    fn a_slow_computer_polls_for_longer_but_never_for_long() {
        let window = |micros_each| usage(micros_each, 128.0, 128.0).window();
        assert_eq!([window(5.0), window(5000.0)], [WINDOW, LONGEST_WINDOW]);
        assert!(WINDOW < window(50.0) && window(50.0) < LONGEST_WINDOW);
    }

    #[cfg(target_os = "linux")]
    #[test]
    fn a_sleep_is_counted() {
        let start = Usage::now().unwrap();
        std::thread::sleep(LONGEST_WINDOW);
        assert!(Usage::since(&start).unwrap().sleeps >= 1.0);
    }

    /// A thread that polls never parks.
    #[tokio::test]
    async fn a_polling_thread_sleeps_once_its_writes_have_stopped() {
        let parks = || tokio::runtime::Handle::current().metrics().worker_park_count(0);
        let polling = async {
            start_busy_polling();
            for _ in 0..3 {
                yield_now().await;
                note_write();
                let (before, start) = (parks(), Instant::now());
                while parks() == before {
                    assert!(start.elapsed() < Duration::from_secs(60));
                    tokio::time::sleep(10 * WINDOW).await;
                }
            }
        };
        tokio::task::LocalSet::new().run_until(polling).await;
    }
}
