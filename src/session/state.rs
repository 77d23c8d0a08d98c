//! What a client believes that a server keeps for it. Each part commits and rolls back by itself.

use super::cursors::Cursors;
use super::listen::Listens;
use super::prepared::Statements;
use super::settings::SessionSettings;
use crate::error::{Error, code};
use crate::exec::SessionLists;

#[derive(Default)]
pub struct SessionState {
    pub settings: SessionSettings,
    pub statements: Statements,
    pub cursors: Cursors,
    pub listens: Listens,
    /// Left for the portals, which follow it.
    pub savepoint_end: Option<SavepointEnd>,
    /// Why the session can't go on.
    pub fatal: Option<Error>,
}

/// Each with the number of savepoints that are left.
#[derive(Clone, Copy)]
pub enum SavepointEnd {
    Released(usize),
    Undone(usize),
}

pub fn lost_session() -> Error {
    Error::new(
        code::CONNECTION_FAILURE,
        "the session's own connection to a machine was lost, with its temporary tables and locks",
    )
}

impl SessionState {
    /// For a statement that may read the views of these.
    pub fn lists_for(&self, sql: &[u8]) -> Option<Box<SessionLists>> {
        // Every statement comes here, so the text is neither copied nor lexed.
        let names_view = |start: usize| {
            let is_here =
                |view: &[u8]| sql[start..].get(..view.len()).is_some_and(|own| own.eq_ignore_ascii_case(view));
            is_here(b"pg_prepared_statements") || is_here(b"pg_cursors")
        };
        memchr::memchr_iter(b'_', sql).filter_map(|at| at.checked_sub("pg".len())).any(names_view).then(|| {
            Box::new(SessionLists { prepared_statements: self.statements.list(), cursors: self.cursors.list() })
        })
    }
}
