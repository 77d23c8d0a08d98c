//! Which of a machine's hosts is its primary, and how far each replica has got. No sockets.
//!
//! A promotion starts a new timeline. So of two hosts that take writes, the one on the later timeline is
//! the primary, and once a timeline has been seen no earlier one is ever used again.

use std::collections::VecDeque;
use std::time::Instant;

use crate::error::Error;

/// At four a second, these reach back further than any lag that reads would accept.
const MAX_MARKS: usize = 4096;

/// A history of the data. Timelines compare only within one system, which an upgrade replaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lineage {
    pub system: i64,
    pub timeline: i64,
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

pub struct Roles {
    pub seen: Vec<Seen>,
    primary: Option<usize>,
    /// The last host to have been the primary.
    incumbent: Option<usize>,
    newest: Option<Lineage>,
    /// The current primary's, oldest first.
    marks: VecDeque<Mark>,
    turn: usize,
}

impl Roles {
    pub fn new(hosts: usize) -> Self {
        let seen = vec![Seen::Nothing; hosts];
        Self { seen, primary: None, incumbent: None, newest: None, marks: VecDeque::new(), turn: 0 }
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

    fn lineage_of(&self, host: usize) -> Option<Lineage> {
        if let Seen::Primary(lineage, _) = self.seen[host] { Some(lineage) } else { None }
    }

    pub fn is_outdated(&self, own: Lineage) -> bool {
        self.newest.is_some_and(|newest| newest.system == own.system && newest.timeline > own.timeline)
    }

    /// Takes on a timeline that another proxy has seen. Gives whether that rules out the primary.
    pub fn learn(&mut self, lineage: Lineage) -> bool {
        if self.newest.is_none_or(|own| own.system == lineage.system && own.timeline < lineage.timeline) {
            self.newest = Some(lineage);
        }
        let current = self.primary.and_then(|host| self.lineage_of(host));
        let is_outdated = current.is_some_and(|own| self.is_outdated(own));
        self.primary = self.primary.filter(|_| !is_outdated);
        is_outdated
    }

    pub fn note(&mut self, host: usize, seen: Seen) {
        if self.primary == Some(host) {
            match seen {
                Seen::Primary(lineage, mark) if Some(lineage) == self.newest => {
                    self.marks.drain(..self.marks.len().saturating_sub(MAX_MARKS - 1));
                    self.marks.push_back(mark);
                }
                _ => self.primary = None,
            }
        }
        // A replica that streams a timeline shows that it exists, even if its primary is out of reach.
        if let Seen::Replica { lineage, .. } = seen
            && self.newest.is_none_or(|own| own.system == lineage.system && own.timeline < lineage.timeline)
        {
            self.learn(lineage);
        }
        self.seen[host] = seen;
    }

    /// The host that should be the primary. There is none if several have an equal claim.
    pub fn candidate(&self) -> Option<usize> {
        let claims = (0..self.seen.len()).filter_map(|host| Some((host, self.lineage_of(host)?)));
        let mut claims: Vec<(usize, Lineage)> = claims.filter(|(_, own)| !self.is_outdated(*own)).collect();
        let is_known = |own: &Lineage| self.newest.is_some_and(|newest| newest.system == own.system);
        if claims.iter().any(|(_, own)| is_known(own)) {
            claims.retain(|(_, own)| is_known(own));
        }
        let all = claims.clone();
        claims.retain(|(_, own)| {
            all.iter().all(|(_, other)| other.system != own.system || other.timeline <= own.timeline)
        });
        match claims[..] {
            [(only, _)] => Some(only),
            _ => self.incumbent.filter(|incumbent| claims.iter().any(|(host, _)| host == incumbent)),
        }
    }

    /// The other hosts that take writes to the same data.
    pub fn rivals(&self, winner: usize) -> Vec<usize> {
        let system = |host| self.lineage_of(host).map(|own| own.system);
        (0..self.seen.len())
            .filter(|&host| host != winner && system(host).is_some() && system(host) == system(winner))
            .collect()
    }

    pub fn vacate(&mut self) {
        self.primary = None;
    }

    /// Does nothing if the host has stopped being the candidate.
    pub fn crown(&mut self, host: usize) {
        if self.candidate() == Some(host) && self.primary != Some(host) {
            (self.primary, self.incumbent, self.newest) = (Some(host), Some(host), self.lineage_of(host));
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
    use std::time::Duration;

    use super::*;

    fn lineage(timeline: i64) -> Lineage {
        Lineage { system: 7, timeline }
    }

    fn primary(timeline: i64) -> Seen {
        Seen::Primary(lineage(timeline), Mark { at: Instant::now(), position: 0, required: 1 })
    }

    fn elect(roles: &mut Roles, host: usize, seen: Seen) -> Option<usize> {
        roles.note(host, seen);
        roles.candidate().inspect(|&winner| roles.crown(winner));
        roles.primary()
    }

    #[test]
    fn the_later_timeline_wins_for_good() {
        let mut roles = Roles::new(2);
        assert_eq!(elect(&mut roles, 0, primary(1)), Some(0));
        assert_eq!(elect(&mut roles, 1, primary(2)), Some(1));
        assert_eq!(roles.rivals(1), [0]);
        assert_eq!(elect(&mut roles, 1, Seen::Silent), None);
        assert_eq!(elect(&mut roles, 0, primary(1)), None);
        assert_eq!(elect(&mut roles, 0, primary(3)), Some(0));
        assert!(roles.learn(lineage(4)) && roles.candidate().is_none());
    }

    #[test]
    fn equal_claims_leave_the_incumbent_or_nobody() {
        let mut roles = Roles::new(2);
        roles.note(0, primary(2));
        assert_eq!(elect(&mut roles, 1, primary(2)), None);
        assert_eq!(elect(&mut roles, 0, Seen::Silent), Some(1));
        assert_eq!(elect(&mut roles, 0, primary(2)), Some(1));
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
