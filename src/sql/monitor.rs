//! Queries that ask what the server is doing, or how large things are, which no one machine knows. Each such view or function is
//! replaced by one that is given the whole cluster's facts.

use std::ops::Range;

use super::from::{as_subquery, defines_cte, table_places};
use super::names::Names;
use super::quote;
use super::session::Replacement;
use super::text::Text;

pub const SIZE_FUNCTIONS: &[&str] = &["pg_relation_size", "pg_table_size", "pg_indexes_size", "pg_total_relation_size"];
const COUNTED_VIEWS: &[&str] = &[
    "pg_stat_all_tables",
    "pg_stat_user_tables",
    "pg_statio_all_tables",
    "pg_statio_user_tables",
    "pg_stat_all_indexes",
    "pg_stat_user_indexes",
    "pg_statio_all_indexes",
    "pg_statio_user_indexes",
];
/// These know a backend only by its own pid.
const BY_BACKEND: &[&str] = &["pg_stat_get_", "pg_stat_ssl", "pg_stat_gssapi", "pg_log_backend_"];

/// What a statement must be told.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Topic {
    Activity,
    Locks,
    Blockers,
    /// Whom its role may cancel or terminate.
    Signals,
    OwnPid,
    Sizes,
    DatabaseSize,
    /// The totals for sharded relations in a view, or in `pg_class`.
    Counters(String),
    /// The view of `pg_stat_statements`, by its qualified name.
    Statements(String),
    PreparedStatements,
    Cursors,
    Slots,
    SlotsToDrop,
}

struct Use {
    topic: Topic,
    /// For a call, these end with the opening parenthesis.
    tokens: Range<usize>,
    /// Set for a view.
    schema: Option<String>,
    name: String,
}

pub struct Monitoring<'a> {
    text: &'a Text<'a>,
    uses: Vec<Use>,
}

fn view_at(text: &Text<'_>, at: usize, names: Names<'_>) -> Option<Use> {
    let (parts, end) = text.qualified_name(at).filter(|(_, end)| !text.is_any(*end, &["(", "tablesample"]))?;
    let (name, qualifiers) = parts.split_last().filter(|(name, own)| !own.is_empty() || !defines_cte(text, name))?;
    let schema = names.relation(&parts).map_or("pg_catalog", |own| &own.schema);
    let topic = match name.as_str() {
        "pg_stat_statements" if schema != "pg_catalog" => Topic::Statements(quote::qualified(&[schema, name])),
        _ if schema != "pg_catalog" || qualifiers.last().is_some_and(|own| own != schema) => return None,
        "pg_stat_activity" => Topic::Activity,
        "pg_locks" => Topic::Locks,
        "pg_prepared_statements" => Topic::PreparedStatements,
        "pg_cursors" => Topic::Cursors,
        "pg_replication_slots" => Topic::Slots,
        // A subquery has no primary key to group by. A dump has no use for the estimates.
        "pg_class"
            if ["reltuples", "relpages"].iter().any(|own| text.mentions(own))
                && !text.mentions("tableoid")
                && !super::introspect::groups_by_key(text) =>
        {
            Topic::Counters(name.clone())
        }
        _ if COUNTED_VIEWS.contains(&name.as_str()) => Topic::Counters(name.clone()),
        _ => return None,
    };
    Some(Use { topic, tokens: at..end, schema: Some(schema.to_owned()), name: name.clone() })
}

fn call_at(text: &Text<'_>, at: usize) -> Option<Use> {
    let name = text.is(at + 1, "(").then(|| text.name(at))??;
    let start =
        if text.follows(at, &["."]) { at.checked_sub(2).filter(|&own| text.is(own, "pg_catalog"))? } else { at };
    let topic = match name.as_str() {
        "pg_blocking_pids" => Topic::Blockers,
        "pg_cancel_backend" | "pg_terminate_backend" => Topic::Signals,
        "pg_backend_pid" if !text.names().any(|own| BY_BACKEND.iter().any(|start| own.starts_with(start))) => {
            Topic::OwnPid
        }
        "pg_drop_replication_slot" => Topic::SlotsToDrop,
        "pg_database_size" => Topic::DatabaseSize,
        _ if SIZE_FUNCTIONS.contains(&name.as_str()) => Topic::Sizes,
        _ => return None,
    };
    Some(Use { topic, tokens: start..at + 2, schema: None, name })
}

impl<'a> Monitoring<'a> {
    pub fn of(text: &'a Text<'a>, names: Names<'_>) -> Self {
        let views = table_places(text).into_iter().filter_map(|at| view_at(text, at, names));
        Self { text, uses: views.chain((0..text.len()).filter_map(|at| call_at(text, at))).collect() }
    }

    pub fn topics(&self) -> impl Iterator<Item = &Topic> {
        self.uses.iter().map(|own| &own.topic)
    }

    /// One of the views or functions that only home can be told about.
    pub fn needing_home(&self) -> Option<&str> {
        self.uses.iter().find(|own| own.topic != Topic::OwnPid).map(|own| own.name.as_str())
    }

    /// The relations whose sizes it asks for, if literals name them all.
    pub fn sized(&self) -> Option<Vec<String>> {
        let (text, calls) = (self.text, self.uses.iter().filter(|own| own.topic == Topic::Sizes));
        let literal =
            |at: usize| text.string(at).filter(|_| text.is_any(text.skip(at + 1, &[":: regclass"]), &[")", ","]));
        calls
            .map(|own| literal(own.tokens.end).filter(|name| !name.starts_with(|first: char| first.is_ascii_digit())))
            .collect()
    }

    /// `facts` gives each topic's, as JSON.
    pub fn replacements(&self, facts: impl Fn(&Topic) -> String) -> Vec<Replacement> {
        let replace = |Use { topic, tokens, schema, name }: &Use| {
            let facts = format!("{}::pg_catalog.jsonb", quote::literal(&facts(topic)));
            let Some(schema) = schema else {
                let comma = if self.text.is(tokens.end, ")") { "" } else { ", " };
                return vec![(tokens.clone(), format!("keyway.{name}({facts}{comma}"))];
            };
            let view = quote::qualified(&[schema, name]);
            let query = match topic {
                Topic::Counters(_) => {
                    let (key, rest) = match name.as_str() {
                        "pg_class" => ("oid", ""),
                        _ if self.text.mentions("keyway") => (counted_key(name), ""),
                        _ => (counted_key(name), "WHERE own.schemaname NOT IN ('keyway', 'keyway_reshard')"),
                    };
                    format!(
                        "SELECT r.* FROM {view} own, pg_catalog.jsonb_populate_record(own, coalesce({facts} -> own.{key}::pg_catalog.text, '{{}}')) r {rest}"
                    )
                }
                // Subtracting from home's position gives bytes, as on one Postgres.
                Topic::Slots => {
                    let behind = |column: &str, bytes: &str| {
                        format!(
                            "'{column}', GREATEST(pg_catalog.pg_current_wal_lsn() - '0/0' - (item ->> '{bytes}')::pg_catalog.int8, 1) + '0/0'::pg_catalog.pg_lsn"
                        )
                    };
                    let mut columns = vec![behind("restart_lsn", "wal_bytes")];
                    if self.text.names().any(|own| own.starts_with("pg_current_wal_")) {
                        columns.push(behind("confirmed_flush_lsn", "lag_bytes"));
                    }
                    format!(
                        "SELECT * FROM {view} WHERE slot_name !~ '^keyway_slot_' UNION ALL SELECT r.* FROM pg_catalog.jsonb_array_elements({facts}) item, \
                         pg_catalog.jsonb_populate_record(NULL::{view}, item || pg_catalog.jsonb_build_object({})) r",
                        columns.join(", ")
                    )
                }
                // The condition has Postgres check the right to read the view.
                _ => format!(
                    "SELECT r.* FROM pg_catalog.jsonb_array_elements({facts}) item, \
                     pg_catalog.jsonb_populate_record(NULL::{view}, keyway.with_own_oids(item)) r \
                     WHERE NOT EXISTS (SELECT FROM {view} WHERE false)"
                ),
            };
            as_subquery(self.text, tokens.clone(), [schema, name], &query)
        };
        self.uses.iter().flat_map(replace).collect()
    }
}

/// The column of a view of counters that has the relation's OID.
pub fn counted_key(view: &str) -> &'static str {
    match view {
        "pg_class" => "oid",
        _ if view.ends_with("_indexes") => "indexrelid",
        _ => "relid",
    }
}

/// Whether the statement only resets counters, which it must then do on every machine.
pub fn resets_counters(text: &Text<'_>) -> bool {
    let call = text
        .qualified_name(text.skip(1, &["* from"]))
        .filter(|(_, end)| text.is(0, "select") && text.after(*end, "( )") == Some(text.len()));
    call.is_some_and(|(name, _)| {
        name.last().is_some_and(|own| own == "pg_stat_reset" || own == "pg_stat_statements_reset")
    })
}
