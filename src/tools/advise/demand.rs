//! What each statement asks of the table: which keys, by the proxy's own planner, and which ranges.

use std::collections::HashMap;
use std::ops::Range;

use itertools::Itertools;
use serde::Serialize;
use tokio_postgres::Client;

use super::design::Design;
use super::source::{Database, Sample, SourceTable};
use super::ties::Ties;
use super::workload::Statement;
use crate::config::Limits;
use crate::error::{Error, Result, code};
use crate::placement::KeyValue;
use crate::placement::schema::Schema;
use crate::plan::{self, Keys, Route};
use crate::sql::constant::{Origin, Values};
use crate::sql::names::Names;
use crate::sql::redact::redact;
use crate::sql::shape::Shape;
use crate::sql::text::Text;
use crate::sql::tree::{Action, ColumnRef, Expr, Kind, RelId, Table, Tree};
use crate::sql::walk::Node;

/// With fewer examples than this, a statement's literals stand for any value.
const TELLING_EXAMPLES: usize = 20;
/// The length that is assumed of an array parameter.
const ARRAY_LENGTH: usize = 10;

/// One shape of statement.
pub struct Use {
    pub text: String,
    /// Its part of the workload.
    pub share: f64,
    pub examples: Vec<String>,
    /// The table's columns that it compares for equality, and that it sets.
    pub equated: Vec<usize>,
    pub updated: Vec<usize>,
    /// The comparisons that every row which it needs must pass. Empty if it reads the table more than once.
    pub spans: Vec<Span>,
    pub inserts: bool,
    pub ties: Ties,
}

pub struct Span {
    pub column: usize,
    /// What follows the column, such as `>= current_date - 7`; absent if that depends on a parameter.
    test: Option<String>,
    has_upper_end: bool,
}

/// The values of a column that a statement's ranges select.
pub enum Stretch {
    /// Places in the sample's sorted values.
    Ranks(Range<u32>),
    /// It starts at a parameter, and has no end.
    Latest,
}

#[derive(Serialize)]
pub struct Skipped {
    pub statement: String,
    pub cause: String,
}

/// The keys of one execution: `None` for all, and within the list `None` for one that isn't known.
pub type Wanted = Option<Vec<Option<String>>>;

fn names<'a>(schema: &'a Schema, database: &'a Database) -> Names<'a> {
    Names { schema, path: &database.path, temporary: &[], fired_apart: None }
}

/// Leaves out the statements that use no table, and gives apart those that can't be read.
pub fn analyze(database: &Database, statements: Vec<Statement>) -> Result<(Vec<Use>, Vec<Skipped>)> {
    let schema = Design::new(database, &Ties::default(), 0, false).schema()?;
    let (mut uses, mut skipped) = (Vec::new(), Vec::new());
    for Statement { examples, weight } in statements {
        let (text, sql) = (redact(examples[0].as_bytes(), true), Text::new(&examples[0], true));
        let mentioned: Vec<String> = sql.names().collect();
        if mentioned.iter().all(|name| schema.relations_named(name).is_empty()) {
            let is_of_catalogs = mentioned.iter().any(|name| name.starts_with("pg_") || name == "information_schema");
            if !is_of_catalogs && ["from", "into", "update"].into_iter().any(|word| sql.mentions(word)) {
                skipped.push(Skipped { statement: text, cause: "it names no table of this database".to_owned() });
            }
            continue;
        }
        match plan::resolve(&sql, names(&schema, database), Limits::default().max_nesting_depth) {
            Ok(tree) => uses.push(Use::new(text, weight, &tree, database, examples.clone())),
            Err(error) => skipped.push(Skipped { statement: text, cause: error.message().to_owned() }),
        }
    }
    let whole: f64 = uses.iter().map(|own| own.share).sum();
    uses.iter_mut().for_each(|own| own.share /= whole);
    if uses.is_empty() {
        let cause = skipped.first().map_or("none of its statements uses a table of this database", |own| &own.cause);
        return Err(Error::new(code::WRONG_STATE, format!("the workload is of no use: {cause}")).hint(
            "Check the database's name. pg_stat_statements hides other roles' statements without pg_read_all_stats.",
        ));
    }
    Ok((uses, skipped))
}

impl Use {
    fn new(text: String, share: f64, tree: &Tree, database: &Database, examples: Vec<String>) -> Self {
        let (root, table) = (Node::Query(&tree.query), database.table());
        let ties = Ties::of(root, database);
        let is_ours = |own: &&Table| own.relation().is_some_and(|relation| relation.family == table.oid);
        let scans: Vec<RelId> = root.tables().into_iter().filter(is_ours).map(|own| own.rel).collect();
        let own_column = |expr: &Expr| match expr.kind {
            Kind::Column(ColumnRef { rel, index }) if scans.contains(&rel) => Some(index),
            _ => None,
        };
        let mut own = Self {
            text,
            share,
            examples,
            equated: Vec::new(),
            updated: Vec::new(),
            spans: Vec::new(),
            inserts: false,
            ties,
        };
        for expr in root.exprs() {
            if matches!(expr.kind, Kind::Equals | Kind::In | Kind::EqualsAny | Kind::InQuery(_)) {
                own.equated.extend(expr.args.iter().filter_map(own_column));
            }
        }
        for query in root.queries() {
            let tests = query.filter().iter().filter(|_| scans.len() == 1);
            own.spans.extend(tests.filter_map(|test| Span::of(test, own_column)));
            match query.write().filter(|write| scans.contains(&write.target.rel)).map(|write| &write.action) {
                Some(Action::Update(set)) => own.updated.extend(set.iter().flat_map(|one| &one.columns)),
                Some(Action::Insert(_)) => own.inserts = true,
                _ => {}
            }
        }
        own
    }

    /// The planner's route under a design, and the keys of each example. An error is a refusal.
    pub fn plan(&self, schema: &Schema, database: &Database) -> Result<(Route, Vec<Wanted>)> {
        let text = Text::new(&self.examples[0], true);
        let route = plan::route(&text, names(schema, database), Limits::default().max_nesting_depth)?;
        let (mut shape, arguments, is_telling) =
            (Shape::default(), Default::default(), self.examples.len() >= TELLING_EXAMPLES);
        let each = self.examples.iter().take(if is_telling { usize::MAX } else { 1 }).map(|sql| {
            shape.scan(0, sql.as_bytes(), true);
            let values = Values {
                sql: sql.as_bytes(),
                literals: &shape.literals,
                standard_strings: true,
                arguments: &arguments,
                types: &[],
            };
            let keys = wanted(&route.keys, &values)?.into_iter().sorted().dedup();
            Some(keys.map(|key| key.ok().filter(|_| is_telling)).collect())
        });
        let each = each.collect();
        Ok((route, each))
    }
}

/// A key that isn't known is told from the others by where it is written.
fn wanted(keys: &Keys, values: &Values<'_>) -> Option<Vec<Result<String, String>>> {
    let known = |value: KeyValue<'_>, place: String| value.known().map(|key| key.to_string()).ok_or(place);
    match keys {
        Keys::All | Keys::Compared(..) | Keys::Found(..) | Keys::Placed(..) => None,
        Keys::Value(kind, constant) => Some(vec![known(constant.key(*kind, values), format!("{:?}", constant.origin))]),
        Keys::Listed(kind, list) => {
            Some(list.keys(*kind, values).enumerate().map(|(at, key)| known(key, format!("member {at}"))).collect())
        }
        Keys::Elements(kind, constant) => {
            let (mut elements, place) = (Vec::new(), |at| format!("{:?} {at}", constant.origin));
            match constant.elements(*kind, values, |element| elements.push(known(element, place(elements.len())))) {
                Some(()) => Some(elements),
                None => Some((0..ARRAY_LENGTH).map(|at| Err(place(at))).collect()),
            }
        }
        Keys::Union(parts) => Some(parts.iter().map(|part| wanted(part, values)).collect::<Option<Vec<_>>>()?.concat()),
        Keys::Intersection(parts) => parts.iter().filter_map(|part| wanted(part, values)).min_by_key(Vec::len),
    }
}

impl Span {
    fn of(test: &Expr, own_column: impl Fn(&Expr) -> Option<usize>) -> Option<Self> {
        let Kind::Template(parts) = &test.kind else { return None };
        let operator = parts.get(1)?.trim_matches([' ', '(', ')']);
        let (column, operator, ends) = match (operator, &test.args[..]) {
            ("<" | "<=" | ">" | ">=" | "BETWEEN", [subject, ends @ ..]) if own_column(subject).is_some() => {
                (own_column(subject)?, operator.to_owned(), ends)
            }
            ("<" | "<=", [_, subject]) => (own_column(subject)?, operator.replace('<', ">"), &test.args[..1]),
            (">" | ">=", [_, subject]) => (own_column(subject)?, operator.replace('>', "<"), &test.args[..1]),
            _ => return None,
        };
        if ends.iter().any(|end| !Node::Expr(end).is_closed()) {
            return None;
        }
        let ends: Option<Vec<String>> = ends.iter().map(|end| Some(format!("({})", constant_sql(end)?))).collect();
        let has_upper_end = !operator.starts_with('>');
        Some(Self { column, test: ends.map(|ends| format!("{operator} {}", ends.join(" AND "))), has_upper_end })
    }
}

/// SQL for an expression of literals and of Postgres's own functions that have no effects.
fn constant_sql(expr: &Expr) -> Option<String> {
    let operands: Vec<String> = expr.args.iter().map(constant_sql).collect::<Option<_>>()?;
    let fill = |parts: &[String]| parts.iter().interleave_shortest(&operands).join("");
    match &expr.kind {
        Kind::Constant(constant) => match &constant.origin {
            Origin::Literal { text, .. } => Some(text.to_string()),
            _ => None,
        },
        Kind::Negate => Some(format!("- {}", operands[0])),
        Kind::Cast(_, name) => Some(format!("CAST({} AS {name})", operands[0])),
        Kind::Template(parts) => Some(fill(parts)),
        Kind::Call(call) if call.facts.builtin && !call.facts.volatile => Some(fill(&call.template)),
        _ => None,
    }
}

/// By statement and column. Postgres does the comparing, so every type and expression means what it should.
pub async fn locate_spans(
    client: &Client,
    table: &SourceTable,
    uses: &[Use],
    sample: &Sample,
) -> Result<HashMap<(usize, usize), Stretch>> {
    let mut stretches = HashMap::new();
    for (place, own) in uses.iter().enumerate() {
        for (&column, values) in &sample.columns {
            let spans: Vec<&Span> = own.spans.iter().filter(|span| span.column == column).collect();
            let tests: Vec<String> =
                spans.iter().filter_map(|span| Some(format!("value {}", span.test.as_ref()?))).collect();
            if tests.is_empty() {
                let grows = table.columns[column].is_time || table.columns[column].is_serial;
                if grows && !spans.is_empty() && spans.iter().all(|span| !span.has_upper_end) {
                    stretches.insert((place, column), Stretch::Latest);
                }
                continue;
            }
            let query = format!(
                "SELECT min(rank)::int4 - 1, max(rank)::int4 FROM (SELECT text::{}, rank
                 FROM unnest($1::text[]) WITH ORDINALITY s (text, rank)) s (value, rank) WHERE {}",
                table.columns[column].type_name,
                tests.join(" AND ")
            );
            client.batch_execute("SAVEPOINT span").await?;
            // One that fails is taken to select everything.
            if let Ok(row) = client.query_one(&query, &[&values.sorted]).await {
                let ranks = row.try_get::<_, Option<i32>>(0)?.zip(row.try_get::<_, Option<i32>>(1)?);
                // A range that misses the sample is most likely one of rows that are newer.
                let stretch = ranks.map_or(Stretch::Latest, |(first, end)| Stretch::Ranks(first as u32..end as u32));
                stretches.insert((place, column), stretch);
            }
            client.batch_execute("ROLLBACK TO span; RELEASE span").await?;
        }
    }
    Ok(stretches)
}
