//! `currval` and `lastval`, for a session whose statements run on many connections that others use too.

use std::collections::{BTreeMap, BTreeSet};

use crate::sql::names::Nextvals;
use crate::sql::quote;

/// The name under which a machine reports `lastval`.
pub const LAST: &str = "";

const MAX_SEQUENCES: usize = 4096;

pub type Drawn = BTreeMap<String, i64>;

#[derive(Default)]
pub struct Sequences {
    values: Drawn,
    /// The name in `values` that `lastval` gives.
    last: Option<String>,
    /// Those that a statement may have drawn from before it failed, after which no machine can be asked.
    doubtful: BTreeSet<String>,
}

impl Sequences {
    pub fn learn(&mut self, mut drawn: Drawn) {
        self.doubtful.retain(|name| !drawn.contains_key(name));
        if let Some(last) = drawn.remove(LAST) {
            let source = drawn.iter().find(|(_, value)| **value == last).map_or(LAST, |(name, _)| name).to_owned();
            drawn.insert(source.clone(), last);
            self.last = Some(source);
        }
        self.values.extend(drawn);
        while self.values.len() > MAX_SEQUENCES {
            self.values.pop_first();
        }
    }

    /// For a statement that has failed.
    pub fn doubt_after(&mut self, nextvals: &Nextvals) {
        if !nextvals.is_empty() && self.doubtful.len() < MAX_SEQUENCES {
            let known = self.values.keys().filter(|_| nextvals.all().is_none());
            self.doubtful.extend(known.chain(&nextvals.sequences).cloned().chain([LAST.to_owned()]));
        }
    }

    /// Whether another machine has since given a newer value for one of a connection's.
    pub fn has_overtaken(&self, drawn: &Drawn) -> bool {
        drawn.iter().filter(|(name, _)| *name != LAST).any(|(name, value)| self.values.get(name) != Some(value))
    }

    pub fn as_setting(&self) -> String {
        let last = self.last.as_ref().and_then(|name| self.values.get(name));
        let json = serde_json::json!({ "last": last, "each": self.values, "doubtful": self.doubtful }).to_string();
        format!("SELECT pg_catalog.set_config('keyway.drawn', {}, true)", quote::literal(&json))
    }
}
