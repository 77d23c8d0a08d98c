//! Statements that change rows.

use super::{Expr, From, Query, RelId, Table};

/// INSERT, UPDATE, DELETE or MERGE.
#[derive(Clone, Debug, PartialEq)]
pub struct Write {
    pub target: Table,
    pub action: Action,
    /// FROM or USING; MERGE's source.
    pub from: Vec<From>,
    /// WHERE; MERGE's ON.
    pub filter: Vec<Expr>,
    pub returning: Vec<Expr>,
    /// As in `Names`.
    pub fired_apart: Option<u32>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Insert(Box<Insert>),
    Update(Vec<Assignment>),
    Delete,
    Merge(Vec<MergeClause>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Insert {
    /// Positions in the target, one for each column of the source.
    pub columns: Vec<usize>,
    pub overriding: &'static str,
    /// `DEFAULT VALUES` is one row of no values.
    pub source: Query,
    pub conflict: Option<Conflict>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Conflict {
    pub target: Option<Expr>,
    /// The bare columns in the target, when it is a list.
    pub columns: Option<Vec<usize>>,
    /// Its name, when it is a constraint.
    pub constraint: Option<String>,
    pub excluded: RelId,
    /// Empty for DO NOTHING.
    pub set: Vec<Assignment>,
    pub filter: Vec<Expr>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Assignment {
    pub columns: Vec<usize>,
    /// The left side, when it is not one whole column.
    pub target: Option<Expr>,
    pub value: Expr,
}

#[derive(Clone, Debug, PartialEq)]
pub struct MergeClause {
    pub when: When,
    pub condition: Vec<Expr>,
    /// Absent for DO NOTHING.
    pub action: Option<Action>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum When {
    Matched,
    NotMatched,
    NotMatchedBySource,
}

impl Write {
    pub fn insert(&self) -> Option<&Insert> {
        if let Action::Insert(insert) = &self.action { Some(insert) } else { None }
    }

    /// Whether it leaves all existing rows alone.
    pub fn only_adds(&self) -> bool {
        self.insert().is_some_and(|insert| insert.conflict.is_none())
    }

    /// Whether its filter discards rows, as a SELECT's does.
    pub fn filters_rows(&self) -> bool {
        matches!(self.action, Action::Update(_) | Action::Delete)
    }
}
