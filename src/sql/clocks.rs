//! Writing out the defaults and views that read the clock, so that they get the transaction's one time like any
//! call of `now()`.

use super::bind::bind;
use super::columns::{self, Insertion};
use super::from::{ENDS_FROM, as_subquery, defines_cte, table_places};
use super::lists::Rows;
use super::names::{Effect, Names};
use super::quote;
use super::session::{self, Replacement};
use super::text::Text;
use super::tree::{Expr, Kind, Query};
use super::walk::Node;
use crate::error::{Error, Result};
use crate::placement::schema::{Column, Placement, Relation, Trait};
use crate::wire::oid;

const MAX_DEPTH: usize = 100;
const WITH_EQUALITY: &[u32] =
    &[oid::BOOL, oid::FLOAT4, oid::FLOAT8, oid::NUMERIC, oid::TIME, oid::INTERVAL, oid::JSONB];
const TAKE_RECORDS: &[&str] = &[
    "count",
    "row_to_json",
    "to_json",
    "to_jsonb",
    "json_agg",
    "jsonb_agg",
    "json_build_object",
    "jsonb_build_object",
];

/// A statement with those clocks written out.
pub struct Shown {
    pub sql: String,
    /// It names columns or tables that the statement didn't, and so may need more privileges.
    pub needs_more: bool,
}

/// Gives `None` if the statement has no such default or view.
pub fn shown(text: &Text<'_>, names: Names<'_>) -> Result<Option<Shown>> {
    let mut rewriter = Rewriter { text, names, replacements: Vec::new(), needs_more: false };
    for at in 0..text.len() {
        let target = text.after_any(at, &["insert into", "merge into", "update"]).map(|at| text.skip(at, &["only"]));
        if let Some((target, table)) = target.and_then(|at| Some((at, names.relation(&text.qualified_name(at)?.0)?))) {
            rewriter.write(target, table)?;
        }
    }
    rewriter.views()?;
    let Rewriter { replacements, needs_more, .. } = rewriter;
    Ok((!replacements.is_empty()).then(|| Shown { sql: session::replace(text, replacements), needs_more }))
}

/// The column's default, if it reads the clock. In a volatile one nothing could tell whose time it was.
pub fn clock_default<'a>(column: &'a Column, names: Names<'_>) -> Option<&'a str> {
    let sql = column.default.as_deref()?;
    (!session::clock_calls(&Text::new(sql, true), names).is_empty()
        && !names.effects_of_code(sql).has(Effect::Volatile))
    .then_some(sql)
}

pub fn own_time(what: &str, hint: &str) -> Error {
    Error::refusal(format!("{what} reads the clock, and here would get each machine's own time"), hint)
}

/// The tables and views that a view reads, at any depth.
fn bases<'a>(view: &Relation, names: Names<'a>) -> Vec<&'a Relation> {
    let Placement::View { definition } = &view.placement else { return Vec::new() };
    let used = names.effects_of_code(definition).tables;
    let named = |own: &super::names::Use| {
        let family = own.family;
        names.schema.relations_named(&own.name).iter().filter(move |table| table.family == family).map(|table| &**table)
    };
    used.iter().flat_map(named).collect()
}

fn reads_clock(view: &Relation, names: Names<'_>) -> bool {
    [view].into_iter().chain(bases(view, names)).any(|own| match &own.placement {
        Placement::View { definition } => !session::clock_calls(&Text::new(definition, true), names).is_empty(),
        _ => false,
    })
}

struct Rewriter<'a> {
    text: &'a Text<'a>,
    names: Names<'a>,
    replacements: Vec<Replacement>,
    needs_more: bool,
}

impl Rewriter<'_> {
    /// Postgres prints stored SQL with standard strings.
    fn stored(&self, sql: &str) -> String {
        let text = Text::new(sql, true);
        let escaped = (0..text.len()).filter(|&at| !self.text.standard_strings && text.at(at).contains('\\'));
        session::replace(
            &text,
            escaped.filter_map(|at| Some((at..at + 1, quote::literal(&text.string(at)?)))).collect(),
        )
    }

    fn views(&mut self) -> Result<()> {
        let (text, names) = (self.text, self.names);
        let whole = (0..text.len()).filter_map(|at| text.after(at, "table"));
        for at in table_places(text).into_iter().chain(whole).map(|at| text.skip(at, &["only"])) {
            let Some((name, end)) = text.qualified_name(at).filter(|(_, end)| !text.is(*end, "(")) else { continue };
            let view = names.relation(&name).filter(|own| name.len() > 1 || !defines_cte(text, &own.name));
            let Some(view) = view.filter(|own| reads_clock(own, names)) else { continue };
            let Placement::View { definition } = &view.placement else { continue };
            // Written out, it reads its tables as the user and not as its owner.
            if !view.has(Trait::SecurityInvoker) && bases(view, names).iter().any(|own| own.has(Trait::RowSecurity)) {
                return Err(own_time(&format!("view \"{}\"", view.name), "Set security_invoker on the view."));
            }
            if self.needs_row_type(view) {
                return Err(own_time(&format!("view \"{}\"", view.name), "Select its columns instead of whole rows."));
            }
            let inner = shown(&Text::new(definition, true), Names { path: &[], temporary: &[], ..names })?;
            let query = self.stored(inner.as_ref().map_or(definition, |own| &own.sql));
            let start = at - usize::from(text.follows(at, &["only"]));
            if text.follows(start, &["table"]) {
                self.replacements.push((start - 1..start, "SELECT * FROM".to_owned()));
            }
            self.replacements.extend(as_subquery(text, start..end, [&view.schema, &view.name], &query));
            self.needs_more = true;
        }
        Ok(())
    }

    /// Written out, a view's rows are plain records, which only some functions can't tell from rows of its type.
    fn needs_row_type(&self, view: &Relation) -> bool {
        let Ok(tree) = bind(self.text, self.names, MAX_DEPTH, Some(&[])) else { return false };
        let mut scans = Node::Query(&tree.query).tables();
        scans.retain(|table| table.relation().is_some_and(|own| own.family == view.family));
        let is_row = |expr: &Expr| matches!(expr.kind, Kind::WholeRow(rel) if scans.iter().any(|own| own.rel == rel));
        let exprs = Node::Query(&tree.query).exprs();
        let takes_records = |expr: &&&Expr| expr.call().is_some_and(|call| TAKE_RECORDS.contains(&call.name.as_str()));
        let harmless = exprs.iter().filter(takes_records).flat_map(|call| &call.args).filter(|own| is_row(own)).count();
        exprs.iter().filter(|own| is_row(own)).count() > harmless
    }

    fn write(&mut self, target: usize, table: &Relation) -> Result<()> {
        let (text, names, before) = (self.text, self.names, self.replacements.len());
        let insertions = Insertion::all(text, target, table);
        for column in bases(table, names).into_iter().flat_map(|base| &base.columns) {
            let has_own = table.columns.iter().any(|own| own.name == column.name && own.default.is_some());
            let is_shown = table.columns.iter().any(|own| own.name == column.name);
            let is_left = |own: &Insertion| !is_shown || own.columns.is_some() && own.fills(text, &column.name).0;
            if !has_own && insertions.iter().any(is_left) && clock_default(column, names).is_some() {
                let hint = "Give the column a value or a default in the view, or write to the table.";
                return Err(own_time(&format!("behind a view, the default of \"{}\"", column.name), hint));
            }
        }
        let default = |name: &String| clock_default(table.columns.iter().find(|own| own.name == *name)?, names);
        if !table.columns.iter().any(|column| clock_default(column, names).is_some()) {
            return Ok(());
        }
        let assigned = columns::assignments(text, target);
        let assigned = assigned.iter().map(|(name, value)| (*value, name)).filter(|(at, _)| text.is(*at, "default"));
        for (at, name) in insertions.iter().flat_map(|own| own.written_defaults()).chain(assigned) {
            let sql = default(name).map(|sql| (at..at + 1, self.stored(sql)));
            self.replacements.extend(sql);
        }
        insertions.iter().try_for_each(|insertion| self.add_columns(insertion, target, table))?;
        self.needs_more |= self.replacements.len() > before && table.has(Trait::ColumnGrants);
        Ok(())
    }

    /// How many columns the INSERT whose target starts here has.
    fn width(&self, target: usize) -> Option<usize> {
        let repeats = Rows::of(self.text).map(|rows| rows.repeats).unwrap_or_default();
        let tree = bind(self.text, self.names, MAX_DEPTH, Some(&repeats)).ok()?;
        Node::Query(&tree.query)
            .queries()
            .into_iter()
            .filter_map(Query::write)
            .find_map(|write| (write.target.named()?.written?.name == target).then_some(write.insert()?.columns.len()))
    }

    fn add_columns(&mut self, insertion: &Insertion, target: usize, table: &Relation) -> Result<()> {
        let (text, &Insertion { list, source, .. }) = (self.text, insertion);
        let first = |width| table.columns.iter().take(width).map(|own| own.name.clone()).collect();
        let given: Vec<String> =
            insertion.columns.clone().unwrap_or_else(|| first(self.width(target).unwrap_or(usize::MAX)));
        let missing = table.columns.iter().filter(|column| !given.contains(&column.name));
        // Not every type has the equality that these need.
        let compares = (source..text.len()).any(|at| {
            text.after(at, "select distinct").is_some_and(|next| !text.is(next, "on"))
                || text.is_any(at, &["intersect", "except"])
                || text.is(at, "union") && !text.is(at + 1, "all")
        });
        let has_equality = |own: &Column| own.key_kind.is_some() || WITH_EQUALITY.contains(&own.type_oid);
        let fits_select_list =
            !compares || missing.clone().all(|own| has_equality(own) || clock_default(own, self.names).is_none());
        let (columns, defaults): (Vec<String>, Vec<String>) = missing
            .filter_map(|own| Some((quote::name(&own.name), self.stored(clock_default(own, self.names)?))))
            .unzip();
        if columns.is_empty() {
            return Ok(());
        }
        // A name such as `now` could clash with one in ORDER BY.
        let items: String = defaults.iter().map(|sql| format!(", {sql} AS \"column default\"")).collect();
        let (columns, defaults) = (columns.join(", "), defaults.join(", "));
        let append = |at: usize, sql: &str| (at..at + 1, format!("{}{sql}", text.at(at)));
        let extend = |open: usize, sql: &str| (text.step(open) - 1..text.step(open), format!(", {sql})"));
        if text.is(source, "default") {
            self.replacements.push((source..source + 2, format!("({columns}) VALUES ({defaults})")));
            return Ok(());
        } else if let Some(rows) = &insertion.rows {
            self.replacements.extend(rows.iter().map(|&row| extend(row, &defaults)));
        } else if let Some(ends) = item_ends(text, source).filter(|_| fits_select_list) {
            self.replacements.extend(ends.into_iter().map(|at| append(at, &items)));
        } else {
            // In a subquery a bare string would be text, which Postgres then rejects for a column of another type.
            let is_after = |&at: &usize| text.after_any(at, &["on conflict", "returning"]).is_some();
            let last = columns::statement(text, source).take_while(|at| !is_after(at)).last().unwrap_or(source);
            let query = text.slice(source..text.step(last));
            self.replacements
                .push((source..text.step(last), format!("SELECT *{items} FROM ({query}) given WHERE true")));
        }
        let given: Vec<String> = given.iter().map(|name| quote::name(name)).collect();
        self.replacements.push(match insertion.is_listed {
            true => extend(list, &columns),
            false => append(list - 1, &format!(" ({}, {columns})", given.join(", "))),
        });
        Ok(())
    }
}

/// The last token of each select list of the query. Gives `None` unless every branch is a bare SELECT.
fn item_ends(text: &Text<'_>, query: usize) -> Option<Vec<usize>> {
    if text.is(query, "(") && text.is_any(text.step(query), &["", ")", ";", "on", "returning"]) {
        return item_ends(text, query + 1);
    }
    let is_keyword = |at: usize| !text.follows(at, &[".", "as"]);
    let tokens: Vec<usize> = text.level(query).collect();
    let selects = tokens.iter().filter(|&&at| text.is(at, "select") && is_keyword(at));
    let operators = tokens.iter().filter(|&&at| text.is_any(at, &["union", "intersect", "except"]) && is_keyword(at));
    let ends_items = |&at: &usize| {
        let is_clause = text.is_any(at, ENDS_FROM) && !text.is(at, "when") && !text.follows(at, &["within"]);
        (is_clause || text.after_any(at, &["from", "on conflict", ";"]).is_some())
            && is_keyword(at)
            && !text.follows(at, &["distinct"])
    };
    let last = |&select: &usize| Some(text.step(text.level(select + 1).take_while(|at| !ends_items(at)).last()?) - 1);
    selects.map(last).collect::<Option<Vec<_>>>().filter(|ends| ends.len() == operators.count() + 1)
}
