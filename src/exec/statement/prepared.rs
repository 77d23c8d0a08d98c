//! A plan for several machines, with what Postgres has said of the columns that move.

use std::rc::Rc;

use super::Description;
use crate::merge::TypedMerge;
use crate::placement::{Key, KeyKind, KeyValue};
use crate::plan::{Column, ColumnTypes, Pipeline};
use crate::sql::constant::{Constant, Values};

pub struct Prepared {
    /// Of the client's statement. An INSERT that needs nothing of it has none.
    pub description: Rc<Description>,
    pub plan: Plan,
    pub column_types: ColumnTypes,
}

pub enum Plan {
    Merge(Box<TypedMerge>),
    /// With the columns of each step that a later one reads.
    Steps(Pipeline, Vec<Vec<Column>>),
}

/// LIMIT or OFFSET as a count; `Some(None)` when there is none, and `None` if it can't be read.
pub fn count(constant: Option<&Constant>, values: &Values<'_>) -> Option<Option<u64>> {
    match constant.map(|constant| constant.key(KeyKind::Integer, values)) {
        None | Some(KeyValue::Null) => Some(None),
        Some(KeyValue::Key(Key::Integer(count))) => u64::try_from(count).ok().map(Some),
        Some(_) => None,
    }
}

impl Prepared {
    pub fn holds_for(&self, values: &Values<'_>) -> bool {
        match &self.plan {
            Plan::Merge(merge) => {
                [&merge.plan.limit, &merge.plan.offset].iter().all(|own| count(own.as_ref(), values).is_some())
            }
            Plan::Steps(pipeline, _) => pipeline.holds_for(values),
        }
    }
}
