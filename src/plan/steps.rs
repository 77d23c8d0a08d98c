//! A statement as a series of steps, each of which may read the rows of earlier ones.

use std::borrow::Cow;
use std::ops::RangeInclusive;
use std::sync::Arc;

use super::sample::WrittenRows;
use super::{Access, Keys, Tables};
use crate::placement::{KeyKind, KeyValue, Scheme};
use crate::sql::constant::{Constant, Values};
use crate::sql::print::{Piece, Sql};
use crate::sql::tree::RelId;

/// Stands in SQL after a hash, for the operations that make it 0 if its row is in the piece at hand.
pub const PIECE: &str = "\0piece\0";

#[derive(Clone, Debug)]
pub struct Pipeline {
    /// The last one's rows are the statement's.
    pub steps: Vec<Step>,
    /// The order to run them in: reads first, as one statement's writes are hidden from its reads. It leaves
    /// out the recounts.
    pub order: Vec<usize>,
    /// The plan holds only if each of these can be read as a key.
    pub trusted: Vec<(KeyKind, Constant)>,
    /// The steps need other privileges than the statement does, so its own must be checked.
    pub checks_privileges: bool,
    /// These steps run once for each piece. The later ones read only the last of them.
    pub pieces: Option<RangeInclusive<usize>>,
}

/// How a plan can hold fewer rows at once. The first two say what to hash, to cut a SELECT's rows into pieces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cut {
    /// The table's shard key, or else its primary key.
    Table(RelId),
    /// The table's columns in GROUP BY.
    Groups(RelId),
    /// Leave out the steps that copy gathered rows only to learn their true number.
    Copies,
}

#[derive(Clone, Debug)]
pub struct Step {
    pub sql: StepSql,
    pub place: Place,
    pub access: Access,
    pub tables: Tables,
    pub routings: Vec<Routing>,
    /// Set if it writes or locks only the rows that an earlier step has named.
    pub chosen: Option<Chosen>,
    pub key_update: Option<KeyUpdate>,
    pub skips: Option<SkippedCopies>,
    /// A query with the same columns, which is safe to run with `LIMIT 0`. Absent if it gives no rows.
    pub probe: Option<Sql>,
    /// How to plan the statement again if this step's rows are too many.
    pub cut: Option<Cut>,
}

#[derive(Clone, Debug)]
pub struct Chosen {
    pub step: usize,
    /// For when it has passed over some of them.
    pub recount: Option<Recount>,
    pub limit: Option<RowLimit>,
}

/// For a step that locks reference rows' copies with SKIP LOCKED. It gives the key of each that it got.
#[derive(Clone, Debug)]
pub struct SkippedCopies {
    /// The step that has locked the rows on home, and where its rows have that key.
    pub locked: usize,
    pub key: Vec<usize>,
}

/// A chosen row that is neither written nor still there may have been given another key, or another `ctid`. Only
/// starting over can follow it.
#[derive(Clone, Copy, Debug)]
pub struct Recount {
    /// It gives, on each machine, the number of chosen rows that are there.
    pub step: usize,
    /// A step that has written some of them too.
    pub earlier: Option<usize>,
    pub written: Written,
}

/// Whether the rows that a step has written are still found by the columns that chose them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Written {
    Stay,
    Leave,
    /// Then only a count before the write tells anything, once this step has locked the rows.
    Unknown {
        lock: usize,
    },
}

/// The LIMIT and OFFSET of a query that locks. Its rows start with the columns by which they were chosen.
#[derive(Clone, Debug)]
pub struct RowLimit {
    pub limit: Constant,
    pub offset: Option<Constant>,
    /// The steps from this one to the chosen one find the candidates, and run again if more are needed.
    pub first: usize,
}

/// A step's part in an UPDATE that assigns the shard key.
#[derive(Clone, Debug)]
pub enum KeyUpdate {
    /// It updates rows where they are. The machine rejects one that would have to move, for this reason.
    InPlace(&'static str),
    /// It deletes the rows that leave their machines, from the table of this name.
    Departures(String),
    /// It updates the others where they are.
    Stayers,
    /// It inserts the rows that moved. Those that an earlier step updated in place count as its own.
    Arrivals { stayed: Option<usize> },
}

#[derive(Clone, Debug)]
pub enum Place {
    /// The machines that hold these keys.
    Owners(Keys),
    Home,
    Anywhere,
}

#[derive(Clone, Debug)]
pub enum StepSql {
    Whole(Sql),
    /// An INSERT of which each machine gets its own rows.
    Rows {
        head: Sql,
        rows: InsertRows,
        tail: Sql,
        scheme: Arc<Scheme>,
        /// For each column of the key, the step that evaluates its values which aren't constants.
        computed_by: Vec<Option<usize>>,
        /// RETURNING ends with added columns, the key's, since rows may be skipped.
        returns_key: bool,
    },
}

#[derive(Clone, Debug)]
pub enum InsertRows {
    Printed(Vec<InsertRow>),
    Written(Box<WrittenRows>),
}

/// A row of VALUES.
#[derive(Clone, Debug)]
pub struct InsertRow {
    /// One for each column of the key. Where it is absent, the value is the next of the computed ones.
    pub key: Vec<Option<Constant>>,
    /// Its text, each piece with the column of the key whose computed value follows it.
    pub pieces: Vec<(Sql, Option<usize>)>,
}

/// Says that a machine needs only those rows of an input whose key it owns.
#[derive(Clone, Debug)]
pub struct Routing {
    pub step: usize,
    pub rel: RelId,
    pub columns: Vec<usize>,
    pub scheme: Arc<Scheme>,
    /// A machine that gets no rows has nothing to do.
    pub prunes: bool,
    pub purpose: Purpose,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// Sending every machine all the rows would only be slower.
    Saving,
    /// Each row must meet its matches, on one machine only.
    Matching,
    Storing,
}

impl std::fmt::Display for StepSql {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Whole(sql) => write!(f, "{sql}"),
            Self::Rows { head, rows, tail, .. } => {
                write!(f, "{head}<each machine's own of {} rows>{tail}", rows.count())
            }
        }
    }
}

impl InsertRows {
    pub fn count(&self) -> usize {
        match self {
            Self::Printed(rows) => rows.len(),
            Self::Written(rows) => rows.spans.len(),
        }
    }

    /// Absent if it is computed.
    pub fn key<'a>(&'a self, row: usize, part: usize, kind: KeyKind, values: &Values<'a>) -> Option<KeyValue<'a>> {
        match self {
            Self::Printed(rows) => rows[row].key[part].as_ref().map(|constant| constant.key(kind, values)),
            Self::Written(rows) => Some(rows.keys[part].key(row, kind, values)),
        }
    }

    pub fn pieces(&self, row: usize) -> Cow<'_, [(Sql, Option<usize>)]> {
        match self {
            Self::Printed(rows) => Cow::Borrowed(&rows[row].pieces),
            Self::Written(rows) => Cow::Owned(vec![(rows.row(row), None)]),
        }
    }
}

impl Pipeline {
    /// Whether each constant that it takes for a key can be read as one.
    pub fn holds_for(&self, values: &Values<'_>) -> bool {
        let has_keys = |step: &Step| match &step.sql {
            StepSql::Rows { rows: InsertRows::Written(rows), scheme, .. } => (rows.keys.iter().zip(&scheme.kinds))
                .all(|(column, &kind)| column.keys(kind, values).all(|key| key != KeyValue::Unknown)),
            _ => true,
        };
        self.trusted.iter().all(|(kind, constant)| constant.key(*kind, values) != KeyValue::Unknown)
            && self.steps.iter().all(has_keys)
    }

    /// Whether it is only an INSERT whose rows are dealt out as the client gave them.
    pub fn is_split_insert(&self) -> bool {
        matches!(&self.steps[..], [only] if matches!(only.sql, StepSql::Rows { .. }))
    }

    pub fn summary(&self) -> String {
        match self.steps.len() {
            _ if self.is_split_insert() => "rows split by key".to_owned(),
            1 => "1 step".to_owned(),
            steps => format!("{steps} steps"),
        }
    }
}

impl Step {
    /// Whether it takes a snapshot only when it runs, and can't be given an earlier one.
    pub fn needs_latest(&self) -> bool {
        self.access == Access::Writes || !self.tables.locks.is_empty()
    }

    /// The steps whose rows it reads, each with the table that they stand as.
    pub fn inputs(&self) -> impl Iterator<Item = (usize, Option<RelId>)> {
        let (parts, computed_by): (Vec<&Sql>, &[_]) = match &self.sql {
            StepSql::Whole(sql) => (vec![sql], &[]),
            StepSql::Rows { head, rows: InsertRows::Written(_), tail, .. } => (vec![head, tail], &[]),
            StepSql::Rows { head, rows: InsertRows::Printed(rows), tail, computed_by, .. } => {
                (rows.iter().flat_map(|row| &row.pieces).map(|(sql, _)| sql).chain([head, tail]).collect(), computed_by)
            }
        };
        let input =
            |piece: &Piece| if let Piece::Input { step, rel, .. } = *piece { Some((step, Some(rel))) } else { None };
        parts
            .into_iter()
            .flat_map(|sql| &sql.0)
            .filter_map(input)
            .chain(computed_by.iter().flatten().map(|&step| (step, None)))
    }

    /// The earlier step whose rows count as this one's too.
    pub fn stayed(&self) -> Option<usize> {
        if let Some(KeyUpdate::Arrivals { stayed }) = self.key_update { stayed } else { None }
    }

    /// The kinds of the key's columns, if they are added to its RETURNING.
    pub fn returned_key(&self) -> &[KeyKind] {
        if let StepSql::Rows { scheme, returns_key: true, .. } = &self.sql { &scheme.kinds } else { &[] }
    }

    pub fn routing_note(&self) -> String {
        self.routings.iter().map(|routing| format!(", by the keys from step {}", routing.step + 1)).collect()
    }
}
