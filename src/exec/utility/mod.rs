//! Utility statements that the machines carry out.

mod ddl;
pub mod explain;
mod reading;
pub mod temporary;
