//! What the functions and triggers that a statement reaches may leave in its connections.

use std::collections::HashSet;

use super::Executor;
use crate::error::{Error, Result};
use crate::placement::schema::{Function, Schema};
use crate::placement::{HOME, MachineSet};
use crate::sql::text::Text;

/// Judged by names alone, so each may be true of code that never does it.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Traces {
    notifies: bool,
    listens: bool,
    prepares: bool,
    /// A cursor WITH HOLD, or a session's advisory lock.
    holds: bool,
}

pub(super) fn may_write(text: &Text<'_>) -> bool {
    ["insert", "update", "delete", "merge"].into_iter().any(|verb| text.mentions(verb))
}

impl Traces {
    /// The text is a statement or procedural code.
    pub fn of(text: &Text<'_>, schema: &Schema) -> Self {
        let (mut traces, mut seen) = (Self::default(), HashSet::new());
        let mut functions = traces.scan(text, schema);
        while let Some(function) = functions.pop() {
            if let Some(source) = function.source.as_ref().filter(|_| seen.insert(std::ptr::from_ref(function))) {
                traces.holds |= source.to_ascii_lowercase().contains("with hold");
                functions.extend(traces.scan(&Text::new(source, true), schema));
            }
        }
        traces
    }

    /// Gives the functions that the text may call or fire.
    fn scan<'a>(&mut self, text: &Text<'_>, schema: &'a Schema) -> Vec<&'a Function> {
        let writes = may_write(text);
        let (mut functions, mut expressions) = (Vec::new(), Vec::new());
        for (at, name) in (0..text.len()).filter_map(|at| Some((at, text.name(at)?))) {
            let starts_statement = at == 0 || text.follows(at, &[";", "begin", "then", "else", "loop"]);
            let is_command = |word, next: &[&str]| {
                starts_statement && text.is(at, word) && text.name(at + 1).is_some() && text.is_any(at + 2, next)
            };
            self.notifies |= is_command("notify", &["", ";", ","]);
            self.listens |= is_command("listen", &["", ";"]);
            self.prepares |= is_command("prepare", &["as", "("]);
            if text.is(at + 1, "(") {
                self.notifies |= name == "pg_notify";
                self.holds |= name.starts_with("pg_") && name.contains("_advisory_lock");
                functions.extend(schema.functions_named(&name));
            }
            for table in schema.relations_named(&name).iter().filter(|_| writes) {
                functions.extend(table.triggers.iter().flat_map(|trigger| schema.functions_named(trigger)));
                functions.extend(table.fires.iter().filter_map(|trigger| schema.trigger_function(trigger)));
                expressions.extend(table.evaluates.iter().map(|own| &own.code));
                expressions.extend(table.columns.iter().filter_map(|column| column.default.as_ref()));
            }
        }
        // None of them has a write, so this goes no deeper.
        for expression in expressions.into_iter().map(|sql| Text::new(sql, true)).filter(|own| !may_write(own)) {
            functions.extend(self.scan(&expression, schema));
        }
        functions
    }

    pub fn any(self) -> bool {
        self != Self::default()
    }

    pub fn check(self) -> Result<()> {
        match self.listens {
            true => {
                Err(Error::refusal("LISTEN is not supported inside a function or DO block", "Send it from the client."))
            }
            false => Ok(()),
        }
    }
}

impl Executor {
    /// After a statement on these machines, even one that failed: an error undoes few of these.
    pub(super) fn confine(&mut self, traces: Traces, machines: MachineSet) {
        let machines = if machines.is_empty() { self.txn.used() } else { machines };
        if traces.notifies {
            self.txn.note_unpreparable(machines);
        }
        if traces.holds && self.txn.used().contains(HOME) {
            self.txn.pin();
            self.txn.has_session_locks = true;
        }
        for (machine, conn) in self.txn.conns(self.txn.used()) {
            if traces.prepares || (traces.holds && machine != HOME && machines == MachineSet::only(machine)) {
                conn.retire();
            }
        }
    }
}
