//! From a statement and a snapshot to a plan that is plain data.
//!
//! Planning has two stages. A [`Route`] depends only on a statement's shape, and says which keys it
//! needs. When those lie on one machine, or every machine can run the statement as written, that is
//! all. Otherwise the statement's exact text is planned as a [`Merge`], in which the proxy combines
//! the rows, and as a [`Pipeline`] of steps that a Postgres finishes.

mod aggregate;
mod body;
mod checks;
mod code;
mod column;
mod column_types;
mod finish;
mod keys;
mod locality;
mod merge;
mod owners;
mod ownership;
mod policies;
mod references;
mod repeats;
mod route;
mod routine;
mod sample;
mod splice;
mod spread;
mod steps;
mod system_columns;
mod tables;
mod tenant;
#[cfg(test)]
mod tests;
mod variables;
mod whole;

pub use crate::sql::print::{CANDIDATES, OWNED_SHARDS};
pub use checks::{NEEDS_FIRING, check_functions};
pub use code::machines_of_code;
pub use column::Column;
pub use column_types::ColumnTypes;
pub use finish::{Terms, Trust, default_sql};
pub use keys::{Computation, Computed, Keys, Lookup, OpenKeys};
pub use merge::{Merge, Order, Part};
pub use owners::{key_in, machines_of_step, owner_of, row_keys};
pub use policies::check_policies;
pub use route::{Access, Route, SELECTS_INTO, Upsert, route};
pub use routine::{NEEDS_INTERPRETER, check_bulk_write, resolve};
pub use spread::{Spread, spread, tells_domains};
pub use steps::{
    Chosen, Cut, KeyUpdate, PIECE, Pipeline, Place, Purpose, Recount, RowLimit, SkippedCopies, Step, StepSql, Written,
};
pub use tables::Tables;
pub use tenant::{Confinement, KEY_VALUE, cannot_confine, confine};
pub use variables::names_a_column;
