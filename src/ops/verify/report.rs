//! What `keyway verify` found.

use serde::Serialize;

use crate::config::Config;
use crate::error::Error;

#[derive(Default, Serialize)]
pub struct Report {
    pub ok: bool,
    /// How many were checked.
    pub machines: usize,
    pub tables: usize,
    pub problems: Vec<Problem>,
    /// What was left out, and why.
    pub notes: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Check {
    Machine,
    Commit,
    Read,
    Reference,
    Placement,
    Index,
    Schema,
    Rule,
    Guard,
    Map,
}

#[derive(Serialize)]
pub struct Problem {
    pub check: Check,
    pub machine: String,
    /// Empty if it is about the whole machine.
    pub object: String,
    pub message: String,
}

impl Problem {
    pub fn is_like(&self, other: &Self) -> bool {
        (self.check, &self.machine, &self.object) == (other.check, &other.machine, &other.object)
    }
}

impl Report {
    pub fn add(&mut self, check: Check, machine: &str, object: &str, message: String) {
        self.problems.push(Problem { check, machine: machine.into(), object: object.into(), message });
    }

    pub fn down(&mut self, machine: &str, cause: &Error) {
        self.add(Check::Machine, machine, "", format!("is down, so it was not checked: {}", cause.message()));
    }

    pub fn unreadable(&mut self, machine: &str, task: &str, cause: &Error) {
        self.add(Check::Read, machine, "", format!("cannot {task}: {}", cause.message()));
    }

    /// Adds what was found in one database.
    pub fn include(&mut self, found: Self, config: &Config) {
        let place = if config.is_first { String::new() } else { format!("in database {}: ", config.database) };
        let placed = |problem: Problem| Problem { message: format!("{place}{}", problem.message), ..problem };
        self.problems.extend(found.problems.into_iter().map(placed));
        self.notes.extend(found.notes.iter().map(|note| format!("{place}{note}")));
        self.ok &= found.ok;
        (self.machines, self.tables) = (self.machines.max(found.machines), self.tables + found.tables);
    }

    pub fn render(&self) -> String {
        let problems = self.problems.iter().map(|problem| format!("{}: {}", problem.machine, problem.message));
        let found = if self.ok { "no problems".into() } else { counted(self.problems.len() as u64, "problem") };
        let (machines, tables) = (counted(self.machines as u64, "machine"), counted(self.tables as u64, "table"));
        let summary = format!("Checked {machines} and {tables}: {found}.");
        problems.chain(self.notes.iter().cloned()).chain([summary]).collect::<Vec<_>>().join("\n")
    }
}

pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
