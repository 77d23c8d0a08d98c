//! The name of a commit that spans machines. It holds all that recovery needs, so any proxy can
//! settle a prepared transaction from its name alone.

use std::time::{Duration, Instant};

/// `keyway:<cluster>:<decider>:<pid>:<backend start>:<random>`. `keyway.decide` reads the pid.
#[derive(Clone, Debug)]
pub struct CommitId {
    text: String,
    /// The id of the machine whose own commit decides, and the backend that holds it open.
    pub decider: i32,
    pub pid: i32,
    pub backend_start: i64,
    made: Instant,
}

impl CommitId {
    pub fn new(cluster: &str, decider: i32, pid: i32, backend_start: i64) -> Self {
        Self::with_nonce(cluster, decider, pid, backend_start, rand::random())
    }

    fn with_nonce(cluster: &str, decider: i32, pid: i32, backend_start: i64, nonce: u64) -> Self {
        let text = format!("{}{decider}:{pid}:{backend_start}:{nonce:016x}", Self::prefix(cluster));
        Self { text, decider, pid, backend_start, made: Instant::now() }
    }

    /// What the names of all of a cluster's prepared transactions start with.
    pub fn prefix(cluster: &str) -> String {
        format!("keyway:{}:", cluster.replace(|letter: char| !letter.is_ascii_alphanumeric(), ""))
    }

    /// The commit and the participant that a prepared transaction's name stands for, if it is
    /// exactly what `prepared_name` gives in this cluster.
    pub fn parse(cluster: &str, prepared_name: &str) -> Option<(Self, i32)> {
        let parts: Vec<&str> = prepared_name.strip_prefix(&Self::prefix(cluster))?.split(':').collect();
        let [decider, pid, start, nonce, participant] = parts[..] else { return None };
        let nonce = u64::from_str_radix(nonce, 16).ok()?;
        let id = Self::with_nonce(cluster, decider.parse().ok()?, pid.parse().ok()?, start.parse().ok()?, nonce);
        let participant = participant.parse().ok()?;
        (id.prepared_name(participant) == prepared_name).then_some((id, participant))
    }

    /// The argument of `keyway.decide`. Like the next, it is safe between quotes in SQL.
    pub fn decision(&self) -> &str {
        &self.text
    }

    /// Names are shared by all databases of a server, so each participant has its own.
    pub fn prepared_name(&self, participant: i32) -> String {
        format!("{}:{participant}", self.text)
    }

    /// The time since this value was made.
    pub fn age(&self) -> Duration {
        self.made.elapsed()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prepared_name_gives_back_its_commit() {
        let id = CommitId::new("c0ffee", 3, i32::MAX, i64::MAX);
        let (parsed, participant) = CommitId::parse("c0ffee", &id.prepared_name(7)).unwrap();
        assert_eq!((parsed.decider, parsed.pid, parsed.backend_start, participant), (3, i32::MAX, i64::MAX, 7));
        assert_eq!(parsed.decision(), id.decision());
        assert_ne!(id.decision(), CommitId::new("c0ffee", 3, i32::MAX, i64::MAX).decision());
    }

    #[test]
    fn other_names_are_not_ours() {
        let name = CommitId::new("c0ffee", 1, 2, 3).prepared_name(4);
        assert!(CommitId::parse("c0ffe", &name).is_none());
        for other in [format!("{name}:5"), format!("{name}'"), name.replace(":2:", ":+2:"), "keyway:c0ffee:".into()] {
            assert!(CommitId::parse("c0ffee", &other).is_none(), "{other}");
        }
    }
}
