//! What moves, imports, resharding and adding a machine share: copying rows, following and applying the changes to them,
//! and comparing the result. `publisher` is the cluster's own stream of changes.

mod apply;
mod checksum;
mod copy;
pub mod pgoutput;
pub mod publisher;
pub mod stream;

pub use apply::{Applier, Column, column_list, keep_up, queue, settle};
pub use checksum::Checksum;
pub use copy::{CHUNK, copy_in, copy_out, pump};

/// For a connection that reads or writes such rows. They must print and read alike on both sides, and nothing may cut a
/// step short.
pub const SETTINGS: &[(&str, &str)] = &[
    ("DateStyle", "ISO, YMD"),
    ("IntervalStyle", "postgres"),
    ("TimeZone", "UTC"),
    ("extra_float_digits", "3"),
    ("bytea_output", "hex"),
    ("lc_monetary", "C"),
    ("xmloption", "content"),
    ("array_nulls", "on"),
    ("standard_conforming_strings", "on"),
    ("default_transaction_isolation", "read committed"),
    ("default_transaction_read_only", "off"),
    ("statement_timeout", "0"),
    ("lock_timeout", "0"),
    ("idle_session_timeout", "0"),
    ("idle_in_transaction_session_timeout", "0"),
];

/// No trigger may fire a second time. Foreign keys would reject rows that arrive before their parents, and cascade what
/// the log has anyway. Only a superuser could ask for this while logging in.
pub const AS_REPLICA: &str = "SET session_replication_role = replica; SET keyway.copying = on";
