//! SQL-level PREPARE.
