//! What a statement needs of its session. It is cached with the route.

use std::cell::Cell;
use std::ops::Deref;
use std::sync::Arc;

use super::batches::ReadBatches;
use super::hot::{HotShape, MAX_TEXT};
use crate::activity::Shape;
use crate::placement::schema::Trait;
use crate::plan::{Confinement, Route};
use crate::sql::names::{Effect, Names};
use crate::sql::redact::redact;
use crate::sql::text::Text;
use crate::sql::{clocks, session};

const OF_CONFIG_CALLS: &[&str] =
    &["select", "pg_catalog", ".", "set_config", "(", ",", ")", "::", "text", "true", "false", "as", ";"];

pub struct Needs {
    pub findings: Findings,
    /// Absent if it may not share a request.
    pub batches: Option<ReadBatches>,
    /// Absent if it may not be prepared for the client.
    pub hot: Option<HotShape>,
}

/// The part that any thread can work out.
pub struct Findings {
    pub shape: Arc<Shape>,
    pub confinement: Option<Box<Confinement>>,
    pub reads_clock: bool,
    /// A column default or a view that it uses reads the clock.
    pub hides_clock: bool,
    /// It calls `currval` or `lastval`, and none of the code that it runs does.
    pub recalls: bool,
    pub lists_channels: bool,
    pub names_unlogged: bool,
    pub names_a_write: bool,
    /// It only calls `set_config`, with plain values.
    pub only_sets: bool,
    /// Its latest run took long.
    pub is_slow: Cell<bool>,
    /// How well it has lately found the row that it names. See `query::guess`.
    pub finds: Cell<u8>,
    pub may_draw: bool,
    /// Roughly, with its route.
    pub size: usize,
}

impl Deref for Needs {
    type Target = Findings;

    fn deref(&self) -> &Findings {
        &self.findings
    }
}

impl Findings {
    pub fn of(text: &Text<'_>, names: Names<'_>, route: &Route) -> Self {
        let nextvals = &route.effects.conduct.nextvals;
        let shape = Shape::new(redact(text.sql.as_bytes(), text.standard_strings), route.effects.sharded.clone());
        Self {
            size: text.sql.len() + 3 * text.sql.len().min(MAX_TEXT) + 64 * text.len() + shape.text.len(),
            shape,
            confinement: None,
            reads_clock: !session::clock_calls(text, names).is_empty() || route.effects.has(Effect::StoredClock),
            hides_clock: !matches!(clocks::shown(text, names), Ok(None)),
            recalls: !nextvals.read_in_code && !session::last_value_calls(text, names).is_empty(),
            lists_channels: session::channel_lists(text).next().is_some(),
            names_unlogged: (0..text.len())
                .filter_map(|at| text.name(at))
                .any(|name| names.schema.relations_named(&name).iter().any(|table| table.has(Trait::Unlogged))),
            names_a_write: ["insert", "update", "delete", "merge"].into_iter().any(|verb| text.mentions(verb)),
            only_sets: (0..text.len()).all(|at| {
                text.is_any(at, OF_CONFIG_CALLS)
                    || text.tokens[at].is_literal()
                    || text.at(at).starts_with('$')
                    || text.follows(at, &["as"])
            }),
            is_slow: Cell::new(false),
            finds: Cell::new(0),
            may_draw: !nextvals.is_empty(),
        }
    }
}
