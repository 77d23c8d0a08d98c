//! Which of a machine's hosts is its primary, and how far each replica has got. No sockets.
//!
//! A promotion starts a new timeline. So of two hosts that take writes, the one on the later timeline is
//! the primary, and once a timeline has been seen no earlier one is ever used again.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::error::Error;

/// At four a second, these reach back further than any lag that reads would accept.
const MAX_MARKS: usize = 4096;

/// A history of the data. Each `initdb` starts another system.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lineage {
    pub system: i64,
    pub timeline: i64,
}

impl Lineage {
    pub fn precedes(self, other: Self) -> bool {
        self.system == other.system && self.timeline < other.timeline
    }
}

/// All that the primary had committed by `at` lies before `position` in its log.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mark {
    pub at: Instant,
    pub position: u64,
    /// The map epoch that it required then.
    pub required: i64,
}

/// What a look at a host showed.
#[derive(Clone, Debug, PartialEq)]
pub enum Seen {
    Nothing,
    /// It answers. No more is asked of a machine's only host.
    Alive,
    /// It refuses the connection, or the login.
    Closed(Error),
    Silent,
    Primary(Lineage, Mark),
    /// It was the primary, and has been told that another is.
    Deposed,
    /// The timeline is 0 unless it is streaming.
    Replica {
        lineage: Lineage,
        replayed: u64,
    },
}

#[derive(Default)]
pub struct Roles {
    pub seen: Vec<Seen>,
    primary: Option<usize>,
    /// The last host to have been the primary.
    incumbent: Option<usize>,
    vacant_since: Option<Instant>,
    newest: Option<Lineage>,
    /// The current primary's, oldest first.
    marks: VecDeque<Mark>,
    turn: usize,
}

impl Roles {
    pub fn new(hosts: usize) -> Self {
        Self { seen: vec![Seen::Nothing; hosts], vacant_since: Some(Instant::now()), ..Self::default() }
    }

    pub fn primary(&self) -> Option<usize> {
        self.primary
    }

    pub fn incumbent(&self) -> Option<usize> {
        self.incumbent
    }

    pub fn newest(&self) -> Option<Lineage> {
        self.newest
    }

    /// Whether it is an earlier timeline, or other data altogether.
    pub fn is_outdated(&self, own: Lineage) -> bool {
        self.newest.is_some_and(|newest| newest.system != own.system || newest.timeline > own.timeline)
    }

    /// How long there has been no primary.
    pub fn vacancy(&self) -> Duration {
        self.vacant_since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    /// Gives whether there was one.
    pub fn vacate(&mut self) -> bool {
        self.vacant_since.get_or_insert_with(Instant::now);
        self.primary.take().is_some()
    }

    /// Takes on a timeline that is known to exist. Gives whether that rules out whichever host was in use.
    pub fn learn(&mut self, lineage: Lineage) -> bool {
        let is_news = self.newest != Some(lineage) && !self.is_outdated(lineage);
        if is_news {
            self.newest = Some(lineage);
            self.vacate();
        }
        is_news && self.incumbent.is_some()
    }

    /// Gives the same as `learn`.
    pub fn note(&mut self, host: usize, seen: Seen) -> bool {
        match (self.primary == Some(host), &seen) {
            (true, &Seen::Primary(lineage, mark)) if Some(lineage) == self.newest => {
                self.marks.drain(..self.marks.len().saturating_sub(MAX_MARKS - 1));
                self.marks.push_back(mark);
            }
            (true, _) => drop(self.vacate()),
            (false, _) => {}
        }
        self.seen[host] = seen;
        // A replica that streams a timeline shows that it exists, even if its primary is out of reach.
        let Seen::Replica { lineage, .. } = self.seen[host] else { return false };
        self.newest.is_some() && self.learn(lineage)
    }

    fn claims(&self) -> impl Iterator<Item = (usize, Lineage)> {
        self.seen.iter().enumerate().filter_map(|(host, seen)| match seen {
            Seen::Primary(lineage, _) => Some((host, *lineage)),
            _ => None,
        })
    }

    /// The host that should be the primary. Where claims are equal, proxies might choose differently, so none is.
    pub fn candidate(&self) -> Option<(usize, Lineage)> {
        let live = || self.claims().filter(|(_, own)| !self.is_outdated(*own));
        live().find(|&(host, own)| live().all(|(other, theirs)| other == host || theirs.precedes(own)))
    }

    /// The hosts that still take writes on a timeline before this one.
    pub fn rivals(&self, winner: Lineage) -> Vec<usize> {
        self.claims().filter(|(_, own)| own.precedes(winner)).map(|(host, _)| host).collect()
    }

    /// Does nothing if the host has stopped being the candidate.
    pub fn crown(&mut self, winner: (usize, Lineage)) {
        if self.candidate() == Some(winner) && self.primary != Some(winner.0) {
            (self.primary, self.incumbent, self.newest) = (Some(winner.0), Some(winner.0), Some(winner.1));
            self.vacant_since = None;
            self.marks.clear();
        }
    }

    /// The latest mark that a replica has passed.
    pub fn progress(&self, host: usize) -> Option<Mark> {
        let Seen::Replica { lineage, replayed } = self.seen[host] else { return None };
        let passed = self.marks.iter().rev().find(|mark| mark.position <= replayed);
        passed.filter(|_| Some(lineage) == self.newest).copied()
    }

    /// A replica that has all that was committed before `since`, and admits this epoch. They take turns.
    pub fn replica(&mut self, since: Instant, epoch: i64) -> Option<usize> {
        let hosts = self.seen.len();
        let is_fit = |host: &usize| self.progress(*host).is_some_and(|mark| mark.at > since && mark.required <= epoch);
        self.turn = (1..=hosts).map(|step| (self.turn + step) % hosts).find(is_fit)?;
        Some(self.turn)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lineage(timeline: i64) -> Lineage {
        Lineage { system: 7, timeline }
    }

    fn primary(timeline: i64) -> Seen {
        Seen::Primary(lineage(timeline), Mark { at: Instant::now(), position: 0, required: 1 })
    }

    fn elect(roles: &mut Roles, host: usize, seen: Seen) -> Option<usize> {
        roles.note(host, seen);
        match roles.candidate() {
            Some(winner) => roles.crown(winner),
            None => drop(roles.vacate()),
        }
        roles.primary()
    }

    #[test]
    fn the_later_timeline_wins_for_good() {
        let mut roles = Roles::new(2);
        assert_eq!(elect(&mut roles, 0, primary(1)), Some(0));
        assert_eq!(elect(&mut roles, 1, primary(2)), Some(1));
        assert_eq!(roles.rivals(lineage(2)), [0]);
        assert_eq!(elect(&mut roles, 1, Seen::Silent), None);
        assert_eq!(elect(&mut roles, 0, primary(1)), None);
        assert_eq!(elect(&mut roles, 0, primary(3)), Some(0));
        assert!(roles.learn(lineage(4)) && roles.candidate().is_none());
    }

    #[test]
    fn equal_claims_leave_nobody_and_depose_nobody() {
        let mut roles = Roles::new(2);
        assert_eq!(elect(&mut roles, 0, primary(2)), Some(0));
        assert_eq!(elect(&mut roles, 1, primary(2)), None);
        assert_eq!(roles.rivals(lineage(2)), [0; 0]);
        assert_eq!(elect(&mut roles, 0, Seen::Silent), Some(1));
    }

    #[test]
    fn other_data_is_never_taken_for_the_machine() {
        let mut roles = Roles::new(2);
        let stranger =
            Seen::Primary(Lineage { system: 8, timeline: 9 }, Mark { at: Instant::now(), position: 0, required: 1 });
        assert_eq!(elect(&mut roles, 0, primary(1)), Some(0));
        assert_eq!(elect(&mut roles, 1, stranger), Some(0));
        assert_eq!(elect(&mut roles, 0, Seen::Silent), None);
        assert_eq!(elect(&mut roles, 0, primary(1)), Some(0));
    }

    #[test]
    fn a_replica_on_a_later_timeline_rules_out_the_primary() {
        let mut roles = Roles::new(3);
        assert_eq!(elect(&mut roles, 0, primary(1)), Some(0));
        assert_eq!(elect(&mut roles, 1, Seen::Replica { lineage: lineage(2), replayed: 0 }), None);
    }

    #[test]
    fn a_replica_serves_only_what_it_is_known_to_have() {
        let (mut roles, start) = (Roles::new(3), Instant::now());
        let time = |seconds| start + Duration::from_secs(seconds);
        elect(&mut roles, 0, primary(1));
        for (second, position, required) in [(10, 100, 1), (20, 200, 5)] {
            roles.note(0, Seen::Primary(lineage(1), Mark { at: time(second), position, required }));
        }
        roles.note(1, Seen::Replica { lineage: lineage(1), replayed: 150 });
        roles.note(2, Seen::Replica { lineage: lineage(0), replayed: 900 });
        assert_eq!([roles.replica(time(9), 1), roles.replica(time(10), 1)], [Some(1), None]);
        roles.note(2, Seen::Replica { lineage: lineage(1), replayed: 200 });
        assert_eq!([roles.replica(time(10), 4), roles.replica(time(10), 5)], [None, Some(2)]);
        assert_eq!([roles.replica(time(0), 5), roles.replica(time(0), 5)], [Some(1), Some(2)]);
    }
}
