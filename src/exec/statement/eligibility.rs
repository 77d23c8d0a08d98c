//! Whether a statement has lately been quick enough for a short cut, and has gained by it. A short cut, which is a read
//! batch or a plan that is shared between executions, can make some statements slower.

use std::cell::Cell;
use std::time::Duration;

/// How long the machine has for a batch. It is the most that a read can lose by one.
pub const PATIENCE: Duration = Duration::from_millis(100);
/// The quick runs alone that a new statement needs. Each failure doubles them, up to the most.
const FIRST_PROBATION: u32 = 64;
const LONGEST_PROBATION: u32 = 1 << 14;
/// On average, a run by the short cut may take twice as long as one alone, and this much more.
const ALLOWANCE: Duration = Duration::from_micros(500);
/// How far that may be overdrawn, since a busy machine or proxy delays even the quickest now and then.
const MAX_DEBT: Duration = Duration::from_millis(100);

pub struct Eligibility {
    /// Quick runs alone that are still needed.
    owed: Cell<u32>,
    probation: Cell<u32>,
    /// A moving average.
    time_alone: Cell<Duration>,
    debt: Cell<Duration>,
}

impl Default for Eligibility {
    fn default() -> Self {
        let (owed, probation) = (Cell::new(FIRST_PROBATION), Cell::new(FIRST_PROBATION));
        Self { owed, probation, time_alone: Cell::default(), debt: Cell::default() }
    }
}

impl Eligibility {
    pub fn is_eligible(&self) -> bool {
        self.owed.get() == 0
    }

    /// Times include the wait for a connection, which batches shorten.
    pub fn note_alone(&self, time: Duration, pool_wait: Duration, has_failed: bool) {
        let was_quick = !has_failed && time < pool_wait + PATIENCE / 2;
        self.owed.update(|owed| if was_quick { owed.saturating_sub(1) } else { owed.max(FIRST_PROBATION) });
        if was_quick {
            self.time_alone.update(|average| (average * 15 + time) / 16);
        }
    }

    pub fn note_shared(&self, time: Duration) {
        self.debt.update(|debt| (debt + time).saturating_sub(2 * self.time_alone.get() + ALLOWANCE));
        if self.debt.get() > MAX_DEBT {
            self.suspend();
        } else if self.debt.get().is_zero() {
            self.probation.update(|probation| (probation - 1).max(FIRST_PROBATION));
        }
    }

    /// The batches that were already under way count as one failure.
    pub fn suspend(&self) {
        if self.owed.get() <= FIRST_PROBATION {
            self.probation.update(|probation| (2 * probation).min(LONGEST_PROBATION));
        }
        self.owed.set(self.probation.get());
        self.debt.set(Duration::ZERO);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs a statement 100,000 times, in a batch whenever it may, and gives the share of those.
    fn share_batched(alone: impl Fn(u64) -> u64, shared: impl Fn(u64) -> u64) -> f64 {
        let (eligibility, mut count) = (Eligibility::default(), 0);
        for run in 0..100_000 {
            if eligibility.is_eligible() {
                count += 1;
                eligibility.note_shared(Duration::from_micros(shared(run)));
            } else {
                eligibility.note_alone(Duration::from_micros(alone(run)), Duration::ZERO, false);
            }
        }
        f64::from(count) / 1e5
    }

    #[test]
    fn a_cheap_statement_is_batched_however_far_its_machine_is_and_despite_stalls() {
        assert!(share_batched(|_| 100, |_| 400) > 0.99);
        assert!(share_batched(|_| 20_000, |_| 20_400) > 0.99);
        assert!(share_batched(|_| 100, |run| if run % 5000 < 16 { 30_000 } else { 400 }) > 0.95);
    }

    #[test]
    fn one_that_holds_others_up_hardly_ever_is() {
        assert!(share_batched(|_| 2000, |_| 16_000) < 0.002);
        assert!(share_batched(|run| if run % 50 == 0 { 60_000 } else { 100 }, |_| 400) == 0.0);
    }

    #[test]
    fn it_is_batched_again_when_the_load_has_slowed_everything_alike() {
        let time = |run| if run < 1000 { 100 } else { 30_000 };
        assert!(share_batched(time, time) > 0.99);
    }

    #[test]
    fn a_wait_for_the_pool_is_not_held_against_it_but_an_error_is() {
        let (eligibility, wait) = (Eligibility::default(), Duration::from_secs(1));
        (0..FIRST_PROBATION).for_each(|_| eligibility.note_alone(wait + ALLOWANCE, wait, false));
        assert!(eligibility.is_eligible());
        eligibility.note_alone(ALLOWANCE, Duration::ZERO, true);
        assert!(!eligibility.is_eligible());
    }
}
