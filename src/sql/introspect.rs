//! Queries of the system catalogs and of sequences, which should show the user's database and not Keyway's
//! additions to it. Each table that would is replaced by a subquery with the same columns.
//!
//! This goes by what a query reads, not by who sends it, so it serves pg_dump, psql and ORMs alike.

use std::ops::Range;

use super::from::{ENDS_FROM, as_subquery, defines_cte, table_places};
use super::names::Names;
use super::quote;
use super::session::Replacement;
use super::text::Text;

/// The catalog has a stand-in for each, which takes the other machines' positions first.
const POSITION_FUNCTIONS: &[&str] = &["pg_get_sequence_data", "pg_sequence_last_value"];
const PRINTERS: &[&str] = &["pg_get_constraintdef", "pg_get_triggerdef", "pg_get_ruledef", "pg_get_viewdef"];
const SEQUENCE_COLUMNS: [&str; 3] = ["last_value", "log_cnt", "is_called"];
const SYSTEM_COLUMNS: &[&str] = &["tableoid", "xmin", "xmax", "cmin", "cmax", "ctid"];

enum Source {
    /// Without the rows that fail this condition.
    Filtered(String),
    /// pg_dump must find the schema of every object, and leaves out those whose names start with `pg_`.
    SchemasToDump,
    Steps,
    StandardSequences,
    SequenceView,
    /// With the steps that identity columns were given.
    StandardColumns,
    /// These columns, and the others without the stand-ins for the clock.
    Printed(&'static str, &'static [&'static str]),
    Sequence,
}

struct Read {
    tokens: Range<usize>,
    schema: String,
    name: String,
    source: Source,
}

/// A statement's uses of such tables and functions.
pub struct Introspection<'a> {
    text: &'a Text<'a>,
    reads: Vec<Read>,
    calls: Vec<Range<usize>>,
    /// The calls that may print a stand-in for the clock.
    printers: Vec<Range<usize>>,
}

/// A subquery has no primary key, so its other columns couldn't be selected.
pub(super) fn groups_by_key(text: &Text<'_>) -> bool {
    let is_key = |at| text.is_any(at, &["oid", "seqrelid"]);
    (0..text.len())
        .filter_map(|at| text.after(at, "group by"))
        .any(|start| text.level(start).take_while(|&at| !text.is_any(at, ENDS_FROM)).any(is_key))
}

fn shows_steps(text: &Text<'_>) -> bool {
    (0..text.len()).any(|at| {
        text.name(at).is_some_and(|name| name == "identity_increment")
            || text.is(at, "*") && text.follows(at, &["select", ",", "."])
    })
}

/// What stands in for a system catalog or view.
fn source_of(name: &str, text: &Text<'_>) -> Option<Source> {
    let by_schema = |column: &str| Source::Filtered(format!("{column} NOT IN ('keyway', 'keyway_reshard')"));
    Some(match name {
        "pg_namespace" if text.mentions("tableoid") => Source::SchemasToDump,
        "columns" if shows_steps(text) => Source::StandardColumns,
        "pg_policies" => {
            Source::Printed("schemaname, tablename, policyname, permissive, roles, cmd", &["qual", "with_check"])
        }
        "pg_matviews" => Source::Printed(
            "schemaname, matviewname, matviewowner, tablespace, hasindexes, ispopulated",
            &["definition"],
        ),
        "pg_rules" => Source::Printed("schemaname, tablename, rulename", &["definition"]),
        "check_constraints" => {
            Source::Printed("constraint_catalog, constraint_schema, constraint_name", &["check_clause"])
        }
        "pg_sequence" => Source::Steps,
        "pg_sequences" => Source::SequenceView,
        "sequences" => Source::StandardSequences,
        // Lists of objects, each with the column that names a row's schema.
        "pg_namespace" => by_schema("nspname"),
        "pg_tables" | "pg_views" | "pg_indexes" => by_schema("schemaname"),
        "schemata" => by_schema("schema_name"),
        "tables" | "views" | "columns" | "table_constraints" | "key_column_usage" => by_schema("table_schema"),
        "routines" => by_schema("routine_schema"),
        // Lists with rows of Keyway's outside its schema, each with a condition that those fail.
        "pg_trigger" => Source::Filtered(
            "tgfoid NOT IN (SELECT oid FROM pg_catalog.pg_proc WHERE pronamespace = 'keyway'::pg_catalog.regnamespace)"
                .into(),
        ),
        "pg_policy" => Source::Filtered("polname <> keyway.policy_name()".into()),
        "pg_publication" => Source::Filtered("pubname !~ '^keyway_move_[0-9]+$'".into()),
        "triggers" => Source::Filtered("action_statement !~ '^EXECUTE FUNCTION \"?keyway\"?[.]'".into()),
        _ => return None,
    })
}

fn read_at(text: &Text<'_>, at: usize, names: Names<'_>) -> Option<Read> {
    let (parts, end) = text.qualified_name(at).filter(|(_, end)| !text.is(*end, "("))?;
    let (name, qualifiers) = parts.split_last()?;
    let (schema, source) = if let Some(relation) = names.relation(&parts) {
        let is_sequence = relation.columns.iter().map(|column| &column.name).eq(SEQUENCE_COLUMNS);
        (is_sequence && relation.schema != "pg_temp").then(|| (relation.schema.clone(), Source::Sequence))?
    } else {
        let schema = if name.starts_with("pg_") { "pg_catalog" } else { "information_schema" };
        let is_searched = schema == "pg_catalog" || names.path.iter().any(|searched| searched == schema);
        qualifiers.last().map_or(is_searched, |given| given == schema).then_some(())?;
        (schema.to_owned(), source_of(name, text)?)
    };
    // An outer join would show Keyway's objects with no schema.
    let is_padded = name == "pg_namespace" && at > 0 && text.follows(at - 1, &["left", "outer"]);
    let is_other = qualifiers.is_empty() && defines_cte(text, name);
    let read = Read { tokens: at..end, schema, name: name.clone(), source };
    (!is_padded && !is_other && !text.is(end, "tablesample")).then_some(read)
}

/// Whoever asks for Keyway's objects by name gets them. The database may have the same name.
fn names_ours(text: &Text<'_>) -> bool {
    let is_ours = |word: &str| word == "keyway" || word.starts_with("keyway_");
    let is_database = |at| text.is_any(at, &["current_database", "datname"]) || text.at(at).ends_with("_catalog");
    (0..text.len()).any(|at| {
        let compared = if text.follows(at, &["="]) { at.saturating_sub(4)..at } else { 0..0 };
        text.at(at).to_ascii_lowercase().split(|c: char| !c.is_alphanumeric() && c != '_').any(is_ours)
            && !compared.filter(|&at| !text.is(at + 1, ".")).any(is_database)
    })
}

impl<'a> Introspection<'a> {
    pub fn of(text: &'a Text<'a>, names: Names<'_>) -> Self {
        let mut reads: Vec<Read> = table_places(text).into_iter().filter_map(|at| read_at(text, at, names)).collect();
        if !reads.is_empty() && groups_by_key(text) {
            reads.clear();
        }
        let call = |at: usize| {
            let start = if text.follows(at, &["."]) { at.checked_sub(2)? } else { at };
            (start == at || text.is(start, "pg_catalog")).then_some(start..at + 2)
        };
        let calls = (0..text.len()).filter(|&at| text.is_any(at, POSITION_FUNCTIONS) && text.is(at + 1, "("));
        let prints = |&at: &usize| {
            text.is(at + 1, "(")
                && (text.is_any(at, PRINTERS)
                    || text.is(at, "pg_get_expr") && ["pg_policy", "conbin"].iter().any(|own| text.mentions(own)))
        };
        let printers = (0..text.len()).filter(prints).filter_map(call).collect();
        Self { text, reads, calls: calls.filter_map(call).collect(), printers }
    }

    pub fn is_empty(&self) -> bool {
        self.reads.is_empty() && self.calls.is_empty() && self.printers.is_empty()
    }

    /// The query for a machine's positions in the sequences whose values the statement may read.
    pub fn question(&self) -> Option<String> {
        let reads_values = self.text.mentions("*") || self.text.sql.to_ascii_lowercase().contains("last_value");
        let lists_all = reads_values && self.reads.iter().any(|read| matches!(read.source, Source::SequenceView));
        if lists_all || !self.calls.is_empty() {
            return Some("SELECT keyway.read_positions(NULL)".to_owned());
        }
        let named = self.reads.iter().filter(|read| matches!(read.source, Source::Sequence));
        let named: Vec<String> = named.map(|read| quote::literal(&read.table())).collect();
        (!named.is_empty()).then(|| format!("SELECT keyway.read_positions(ARRAY[{}])", named.join(", ")))
    }

    /// `answers` are the other machines' to `question`.
    pub fn replacements(&self, answers: &[&str]) -> Vec<Replacement> {
        let (text, others) = (self.text, quote::literal(&format!("[{}]", answers.join(", "))));
        let asks_for_ours = names_ours(text);
        let is_hiding =
            |read: &&Read| matches!(read.source, Source::Filtered(_) | Source::SchemasToDump | Source::StandardColumns);
        let used = SYSTEM_COLUMNS.iter().filter(|column| text.mentions(column));
        let system_columns: String = used.map(|column| format!("{column}, ")).collect();

        let call = |tokens: &Range<usize>| (tokens.clone(), format!("keyway.{}({others}, ", text.at(tokens.end - 2)));
        let mut replacements: Vec<Replacement> = self.calls.iter().map(call).collect();
        replacements.extend(
            self.printers.iter().map(|tokens| (tokens.clone(), format!("keyway.{}(", text.at(tokens.end - 2)))),
        );
        for read in self.reads.iter().filter(|read| !(asks_for_ours && is_hiding(read))) {
            let query = read.query(if read.is_table() { &system_columns } else { "" }, &others);
            replacements.extend(as_subquery(text, read.tokens.clone(), [&read.schema, &read.name], &query));
        }
        replacements
    }
}

impl Read {
    fn table(&self) -> String {
        quote::qualified(&[&self.schema, &self.name])
    }

    /// Views have no system columns.
    fn is_table(&self) -> bool {
        matches!(self.source, Source::Sequence)
            || ["pg_namespace", "pg_trigger", "pg_policy", "pg_publication", "pg_sequence"]
                .contains(&self.name.as_str())
    }

    fn query(&self, system_columns: &str, others: &str) -> String {
        let with_oid = |schema: &str, name: &str| {
            format!(
                "JOIN pg_catalog.pg_namespace n ON nspname = {schema} AND nspname <> 'keyway' \
                 JOIN pg_catalog.pg_class c ON relnamespace = n.oid AND relname = {name}"
            )
        };
        let (columns, rest) = match &self.source {
            Source::Filtered(condition) => ("*".to_owned(), format!("WHERE {condition}")),
            Source::SchemasToDump => (
                "oid, CASE WHEN nspname IN ('keyway', 'keyway_reshard') THEN pg_catalog.concat('pg_', nspname)::pg_catalog.name \
                 ELSE nspname END AS nspname, nspowner, nspacl".into(),
                String::new(),
            ),
            Source::Printed(plain, printed) => {
                let cast = if self.schema == "pg_catalog" { "" } else { "::information_schema.character_data" };
                let printed = printed.iter().map(|name| match &*self.name {
                    "pg_matviews" => format!(", keyway.unwrap_view({name}) AS {name}"),
                    _ => format!(", keyway.swap_clocks({name}, false){cast} AS {name}"),
                });
                let own = if self.name == "pg_policies" { "WHERE policyname <> keyway.policy_name()" } else { "" };
                (printed.fold((*plain).to_owned(), |list, item| list + &item), own.into())
            }
            Source::Steps => (
                "seqrelid, seqtypid, seqstart, coalesce(keyway.own_step(seqrelid), seqincrement) AS seqincrement, \
                 seqmax, seqmin, seqcache, seqcycle"
                    .into(),
                String::new(),
            ),
            Source::StandardSequences => (
                "sequence_catalog, sequence_schema, sequence_name, data_type, numeric_precision, \
                 numeric_precision_radix, numeric_scale, start_value, minimum_value, maximum_value, \
                 coalesce(keyway.own_step(c.oid)::information_schema.character_data, increment) AS increment, \
                 cycle_option"
                    .into(),
                with_oid("sequence_schema", "sequence_name"),
            ),
            Source::StandardColumns => (
                "table_catalog, table_schema, table_name, column_name, ordinal_position, column_default, is_nullable, \
                 data_type, character_maximum_length, character_octet_length, numeric_precision, numeric_precision_radix, \
                 numeric_scale, datetime_precision, interval_type, interval_precision, character_set_catalog, \
                 character_set_schema, character_set_name, collation_catalog, collation_schema, collation_name, \
                 domain_catalog, domain_schema, domain_name, udt_catalog, udt_schema, udt_name, scope_catalog, \
                 scope_schema, scope_name, maximum_cardinality, dtd_identifier, is_self_referencing, is_identity, \
                 identity_generation, identity_start, CASE is_identity WHEN 'YES' THEN coalesce(keyway.identity_step(\
                 table_schema, table_name, column_name)::information_schema.character_data, identity_increment) END \
                 AS identity_increment, identity_maximum, identity_minimum, identity_cycle, is_generated, \
                 generation_expression, is_updatable"
                    .into(),
                "WHERE table_schema NOT IN ('keyway', 'keyway_reshard')".into(),
            ),
            Source::SequenceView => (
                format!(
                    "schemaname, sequencename, sequenceowner, data_type, start_value, min_value, max_value, \
                     coalesce(keyway.own_step(c.oid), increment_by) AS increment_by, cycle, cache_size, \
                     keyway.pg_sequence_last_value({others}, c.oid) AS last_value"
                ),
                with_oid("schemaname", "sequencename"),
            ),
            Source::Sequence => (
                "coalesce(p.last_value, own.last_value) AS last_value, log_cnt, \
                 coalesce(p.is_called, own.is_called) AS is_called"
                    .into(),
                format!(", keyway.pg_get_sequence_data({others}, own.tableoid) p"),
            ),
        };
        format!("SELECT {system_columns}{columns} FROM {} own {rest}", self.table())
    }
}
