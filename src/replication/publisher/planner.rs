//! Choosing the next cuts from the parts that have been read.

use futures::future::try_join_all;

use super::feed::Feed;
use super::journal::{Cut, Draft};
use super::order::{Begun, Head};
use super::slots::log_position;
use crate::catalog::CONTROL_LIMIT;
use crate::error::{Error, Result};

/// A machine with no part may yet send one that was committed before another machine's.
#[derive(Clone, Default)]
struct Horizon {
    /// Once its feed has come this far, it has no more of those.
    position: u64,
    /// By feed: the parts for which that holds end at or before this.
    clears: Vec<u64>,
    /// The same for the last horizon that its feed has reached, since the feeds may never reach theirs at one time.
    cleared: Vec<u64>,
    /// Where its feed was at the last look, until the machine has been made to flush its log.
    last_seen: Option<u64>,
}

#[derive(Default)]
pub struct Planner {
    /// By feed.
    horizons: Vec<Horizon>,
    /// No cut may go beyond it.
    pub beginning: Option<Cut>,
}

impl Planner {
    pub fn new(feeds: usize) -> Self {
        let first = Horizon { clears: vec![0; feeds], cleared: vec![0; feeds], ..Horizon::default() };
        Self { horizons: vec![first; feeds], beginning: None }
    }

    fn limit(&self, feed: &Feed) -> u64 {
        self.beginning.as_ref().map_or(u64::MAX, |own| own.on(feed.machine.id))
    }

    /// The next beginning, if no change is left before it.
    pub fn beginning_reached(&self, feeds: &[Feed]) -> Option<&Cut> {
        self.beginning.as_ref().filter(|_| feeds.iter().all(|feed| feed.head(0, self.limit(feed)).is_finished()))
    }

    pub fn plan(&self, feeds: &mut [Feed]) -> Vec<Draft> {
        let (mut taken, mut begun) = (vec![0; feeds.len()], Begun::default());
        let (mut drafts, mut draft) = (Vec::new(), Draft::default());
        loop {
            let heads: Vec<Head<'_>> =
                feeds.iter().zip(&taken).map(|(feed, &count)| feed.head(count, self.limit(feed))).collect();
            if begun.is_empty() && !self.is_clear(&heads) {
                break;
            }
            let Some(chosen) = begun.take_next(&heads) else { break };
            for (at, part) in chosen.into_iter().filter_map(|at| Some((at, heads[at].part?))) {
                // A slot may change its selection at this cut, and must not then get the changes that came before.
                let passed = part.after.iter().filter_map(|&(machine, position)| {
                    let own = heads.iter().position(|head| head.machine == machine)?;
                    Some((machine, heads[own].cut_for(position)?.min(self.limit(&feeds[own]))))
                });
                draft.0 += part.changes;
                draft.1.extend(passed.chain([(heads[at].machine, part.end)]));
                taken[at] += 1;
            }
            if begun.is_empty() {
                drafts.push(std::mem::take(&mut draft));
            }
        }
        // One transaction of the stream may be made of more parts than are usually read ahead.
        for (feed, count) in feeds.iter_mut().zip(taken).filter(|_| drafts.is_empty()) {
            if count == feed.parts.len() {
                feed.make_room();
            }
        }
        drafts
    }

    /// Whether no machine can still send an earlier part than the earliest of these.
    fn is_clear(&self, heads: &[Head<'_>]) -> bool {
        let parts = heads.iter().enumerate().filter_map(|(at, head)| Some((at, head.part?)));
        parts.min_by_key(|(_, part)| part.time).is_some_and(|(at, part)| {
            heads.iter().zip(&self.horizons).all(|(head, horizon)| {
                let clears = if head.position >= horizon.position { &horizon.clears } else { &horizon.cleared };
                head.part.is_some() || head.is_finished() || part.end <= clears[at]
            })
        })
    }

    /// A cut that only lets the idle machines forget their logs.
    pub fn skip_idle(&self, feeds: &[Feed], cut: &Cut) -> Option<Draft> {
        let idle = feeds.iter().filter(|feed| feed.parts.is_empty());
        let reached = idle.map(|feed| (feed.machine.id, feed.position.min(self.limit(feed))));
        let logs: Vec<(i32, u64)> = reached.filter(|&(machine, position)| position > cut.on(machine)).collect();
        (!logs.is_empty()).then_some((0, logs))
    }

    /// Renews the horizons that have been reached.
    pub async fn look_ahead(&mut self, feeds: &[Feed]) -> Result<()> {
        let clears: Vec<u64> =
            feeds.iter().zip(&self.horizons).map(|(feed, own)| feed.position.max(own.position)).collect();
        let ask = async |(feed, known): (&Feed, &Horizon)| {
            if feed.position < known.position {
                // What has been flushed may end inside a record of a transaction that has fallen idle.
                let is_stuck = known.last_seen == Some(feed.position) && feed.parts.is_empty();
                if is_stuck {
                    log_position(&feed.machine).await?;
                }
                let last_seen = known.last_seen.map(|_| feed.position).filter(|_| !is_stuck);
                return Ok(Horizon { last_seen, ..known.clone() });
            }
            let query = "SELECT (pg_current_wal_flush_lsn() - '0/0')::int8";
            let row = feed.machine.control(CONTROL_LIMIT).await?.query_typed_one(query, &[]).await?;
            Ok::<_, Error>(Horizon {
                position: row.try_get::<_, i64>(0)? as u64,
                clears: clears.clone(),
                cleared: known.clears.clone(),
                last_seen: Some(0),
            })
        };
        self.horizons = try_join_all(feeds.iter().zip(&self.horizons).map(ask)).await?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::replication::publisher::part::Part;

    #[test]
    fn a_part_is_clear_once_each_other_feed_has_reached_some_horizon_beyond_it() {
        let mut part = Part::default();
        part.end = 10;
        let is_clear = |cleared: u64, positions: [u64; 2]| {
            let horizon =
                Horizon { position: 50, clears: vec![20, 0, 0], cleared: vec![cleared, 0, 0], last_seen: None };
            Planner { horizons: vec![horizon; 3], beginning: None }.is_clear(&[
                Head { machine: 0, part: Some(&part), position: 20 },
                Head { machine: 1, part: None, position: positions[0] },
                Head { machine: 2, part: None, position: positions[1] },
            ])
        };
        assert!(is_clear(9, [50, 50]) && !is_clear(9, [50, 49]));
        // Machines that write to other tables get new horizons in turn, and never stand at both.
        assert!(is_clear(10, [50, 49]) && is_clear(10, [49, 50]));
    }
}
