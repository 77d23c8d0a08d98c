//! Prints a tree as SQL.

use std::fmt;

use super::constant::Origin;
use super::quote;
use super::tree::{
    Action, Assignment, Body, ColumnRef, Expr, From, Insert, JoinKind, Kind, Query, RelId, Rels, Select, Source, Table,
    When, Write,
};

/// A table may be called `old` or `new`.
const OLD_ROW: &str = "\"old row\"";
const NEW_ROW: &str = "\"new row\"";

/// Stands in SQL for a `bytea` with a bit set for each shard that the machine owns. No client can send a NUL.
pub const OWNED_SHARDS: &str = "\0owned\0";

/// Stands for the most rows that a step is to give as candidates for locking.
pub const CANDIDATES: &str = "\0candidates\0";

/// SQL with gaps for what only an execution knows.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sql(pub Vec<Piece>);

#[derive(Clone, Debug, PartialEq)]
pub enum Piece {
    Text(String),
    /// One of the client's, counted from 0.
    Parameter(usize),
    /// A subquery over an earlier step's rows. `rel` tells uses of one step apart.
    Input {
        /// How many of the step's first columns it has.
        width: usize,
        step: usize,
        rel: RelId,
    },
    TypeOf {
        step: usize,
        column: usize,
    },
}

impl Sql {
    pub fn push(&mut self, text: &str) {
        match self.0.last_mut() {
            Some(Piece::Text(last)) => last.push_str(text),
            _ => self.0.push(Piece::Text(text.to_owned())),
        }
    }
}

impl fmt::Display for Sql {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|piece| match piece {
            Piece::Text(text) => {
                f.write_str(&text.replace(OWNED_SHARDS, "<own shards>").replace(CANDIDATES, "<candidates>"))
            }
            Piece::Parameter(index) => write!(f, "${}", index.wrapping_add(1)),
            Piece::Input { step, .. } => write!(f, "<step {}>", step + 1),
            Piece::TypeOf { step, column } => write!(f, "<type of step {} column {}>", step + 1, column + 1),
        })
    }
}

pub fn query(rels: &Rels, query: &Query) -> Sql {
    Printer::new(rels).query(query).take()
}

pub struct Printer<'a> {
    rels: &'a Rels,
    sql: Sql,
}

impl<'a> Printer<'a> {
    pub fn new(rels: &'a Rels) -> Self {
        Self { rels, sql: Sql::default() }
    }

    /// What has been printed since the last call.
    pub fn take(&mut self) -> Sql {
        std::mem::take(&mut self.sql)
    }

    pub fn text(&mut self, text: &str) -> &mut Self {
        self.sql.push(text);
        self
    }

    fn alias(&mut self, rel: RelId) -> &mut Self {
        self.text(&quote::name(&self.rels.0[rel].alias))
    }

    fn column_name(&mut self, rel: RelId, index: usize) -> &mut Self {
        self.text(&quote::name(&self.rels.column(ColumnRef { rel, index }).name))
    }

    /// Prints nothing, not even `before`, for an empty list.
    fn list<T>(
        &mut self,
        before: &str,
        items: impl IntoIterator<Item = T>,
        between: &str,
        mut print: impl FnMut(&mut Self, T) -> &mut Self,
    ) -> &mut Self {
        for (index, item) in items.into_iter().enumerate() {
            print(self.text(if index == 0 { before } else { between }), item);
        }
        self
    }

    fn exprs(&mut self, before: &str, exprs: &[Expr]) -> &mut Self {
        self.list(before, exprs, ", ", Self::expr)
    }

    fn conjuncts(&mut self, before: &str, conjuncts: &[Expr]) -> &mut Self {
        self.list(before, conjuncts, " AND ", Self::connected)
    }

    fn column_list(&mut self, rel: RelId, columns: impl ExactSizeIterator<Item = usize>) -> &mut Self {
        let close = if columns.len() > 0 { ")" } else { "" };
        self.list(" (", columns, ", ", |printer, index| printer.column_name(rel, index)).text(close)
    }

    fn all_columns(&mut self, rel: RelId) -> &mut Self {
        self.column_list(rel, 0..self.rels.0[rel].columns.len())
    }

    fn parenthesized(&mut self, query: &Query) -> &mut Self {
        self.text("(").query(query).text(")")
    }

    fn query(&mut self, query: &Query) -> &mut Self {
        let with = if query.with.iter().any(|cte| cte.recursive) { "WITH RECURSIVE " } else { "WITH " };
        self.list(with, &query.with, ", ", |printer, cte| {
            let link = if cte.materialized { " AS MATERIALIZED " } else { " AS " };
            printer.alias(cte.rel).all_columns(cte.rel).text(link).parenthesized(&cte.query).text(" ")
        });
        match &query.body {
            Body::Select(select) => self.select(select),
            Body::Set { operator, left, right } => {
                self.parenthesized(left).text(" ").text(operator).text(" ").parenthesized(right)
            }
            Body::Values(rows) => self.list("VALUES ", rows, ", ", |printer, row| printer.exprs("(", row).text(")")),
            Body::Write(write) => self.write(write),
        };
        self.list(" ORDER BY ", &query.order_by, ", ", |printer, sort| printer.expr(&sort.expr).text(&sort.suffix()));
        self.list(" OFFSET ", &query.offset, "", Self::operand);
        match &query.limit {
            Some(limit) if query.with_ties => self.text(" FETCH FIRST (").expr(limit).text(") ROWS WITH TIES"),
            limit => self.list(" LIMIT ", limit, "", Self::operand),
        };
        self.list(" ", &query.locks, " ", |printer, lock| {
            printer.text(&lock.strength).list(" OF ", lock.of.iter().copied(), ", ", Self::alias).text(&lock.wait)
        })
    }

    fn select(&mut self, select: &Select) -> &mut Self {
        match select.distinct_on.as_deref() {
            None => self.text("SELECT"),
            Some([]) => self.text("SELECT DISTINCT"),
            Some(keys) => self.exprs("SELECT DISTINCT ON (", keys).text(")"),
        };
        self.exprs(" ", &select.items).list(" FROM ", &select.from, ", ", Self::from);
        self.conjuncts(" WHERE ", &select.filter).exprs(" GROUP BY ", &select.group_by);
        self.list(" HAVING ", &select.having, "", Self::expr)
    }

    fn from(&mut self, from: &From) -> &mut Self {
        let join = match from {
            From::Table(table) => return self.table(table),
            From::Join(join) => join,
        };
        let keyword = match join.kind {
            JoinKind::Inner => " JOIN ",
            JoinKind::Left => " LEFT JOIN ",
            JoinKind::Right => " RIGHT JOIN ",
            JoinKind::Full => " FULL JOIN ",
        };
        self.from(&join.left).text(keyword);
        match &join.right {
            From::Table(table) => self.table(table),
            nested => self.text("(").from(nested).text(")"),
        };
        self.on(&join.on)
    }

    fn on(&mut self, conjuncts: &[Expr]) -> &mut Self {
        if conjuncts.is_empty() { self.text(" ON true") } else { self.conjuncts(" ON ", conjuncts) }
    }

    fn table(&mut self, table: &Table) -> &mut Self {
        let rel = table.rel;
        match &table.source {
            Source::Named(named) => {
                self.text(&named.sql).text(" AS ").alias(rel).list(" ", &named.sample, "", Self::expr)
            }
            Source::Derived { query, lateral } => {
                self.text(if *lateral { "LATERAL " } else { "" }).parenthesized(query);
                self.text(" AS ").alias(rel).column_list(rel, 0..query.width())
            }
            Source::Function { call, ordinality, columns } => {
                self.expr(call).text(if *ordinality { " WITH ORDINALITY AS " } else { " AS " }).alias(rel).text(columns)
            }
            Source::Cte(cte) => self.alias(*cte).text(" AS ").alias(rel).all_columns(rel),
            Source::Input { step, columns } => {
                self.sql.0.push(Piece::Input { step: *step, rel, width: columns.len().max(1) });
                self.text(" AS ").alias(rel).column_list(rel, columns.iter().copied())
            }
        }
    }

    fn write(&mut self, write: &Write) -> &mut Self {
        let target = write.target.rel;
        match &write.action {
            Action::Insert(insert) => {
                return self.insert_head(write, insert).insert_source(insert).insert_tail(write, insert);
            }
            Action::Update(set) => {
                self.text("UPDATE ").table(&write.target).assignments(target, set);
                self.list(" FROM ", &write.from, ", ", Self::from).conjuncts(" WHERE ", &write.filter)
            }
            Action::Delete => {
                self.text("DELETE FROM ").table(&write.target);
                self.list(" USING ", &write.from, ", ", Self::from).conjuncts(" WHERE ", &write.filter)
            }
            Action::Merge(clauses) => {
                self.text("MERGE INTO ").table(&write.target).list(" USING ", &write.from, "", Self::from);
                self.on(&write.filter).list("", clauses, "", |printer, clause| {
                    printer.text(match clause.when {
                        When::Matched => " WHEN MATCHED",
                        When::NotMatched => " WHEN NOT MATCHED",
                        When::NotMatchedBySource => " WHEN NOT MATCHED BY SOURCE",
                    });
                    printer.conjuncts(" AND ", &clause.condition).text(" THEN ");
                    match &clause.action {
                        Some(Action::Insert(insert)) => {
                            printer.text("INSERT").insert_columns(target, insert).insert_source(insert)
                        }
                        Some(Action::Update(set)) => printer.text("UPDATE").assignments(target, set),
                        Some(_) => printer.text("DELETE"),
                        None => printer.text("DO NOTHING"),
                    }
                })
            }
        };
        self.returning(write)
    }

    fn returning(&mut self, write: &Write) -> &mut Self {
        let with = format!(" RETURNING WITH (OLD AS {OLD_ROW}, NEW AS {NEW_ROW}) ");
        self.exprs(if write.returns_versions() { &with } else { " RETURNING " }, &write.returning)
    }

    /// An INSERT up to its source.
    pub fn insert_head(&mut self, write: &Write, insert: &Insert) -> &mut Self {
        self.text("INSERT INTO ").table(&write.target).insert_columns(write.target.rel, insert)
    }

    fn insert_columns(&mut self, target: RelId, insert: &Insert) -> &mut Self {
        self.column_list(target, insert.columns.iter().copied()).text(insert.overriding).text(" ")
    }

    fn insert_source(&mut self, insert: &Insert) -> &mut Self {
        match &insert.source.body {
            Body::Values(_) if insert.columns.is_empty() => self.text("DEFAULT VALUES"),
            Body::Values(_) => self.query(&insert.source),
            _ => self.parenthesized(&insert.source),
        }
    }

    /// An INSERT after its source.
    pub fn insert_tail(&mut self, write: &Write, insert: &Insert) -> &mut Self {
        if let Some(conflict) = &insert.conflict {
            self.text(" ON CONFLICT").list(" ", &conflict.target, "", Self::expr);
            self.text(if conflict.set.is_empty() { " DO NOTHING" } else { " DO UPDATE" });
            self.assignments(write.target.rel, &conflict.set).conjuncts(" WHERE ", &conflict.filter);
        }
        self.returning(write)
    }

    fn assignments(&mut self, rel: RelId, set: &[Assignment]) -> &mut Self {
        self.list(" SET ", set, ", ", |printer, assignment| {
            match &assignment.target {
                Some(target) => printer.expr(target),
                None => printer.list("", &assignment.columns, "", |printer, &index| printer.column_name(rel, index)),
            };
            printer.text(" = ").expr(&assignment.value)
        })
    }

    /// An operand of AND or OR.
    fn connected(&mut self, expr: &Expr) -> &mut Self {
        if matches!(expr.kind, Kind::And | Kind::Or) { self.text("(").expr(expr).text(")") } else { self.expr(expr) }
    }

    /// An expression that no operator around it can split.
    fn operand(&mut self, expr: &Expr) -> &mut Self {
        use Kind::{And, Equals, EqualsAny, In, InQuery, Negate, Or, Template};
        match expr.kind {
            And | Or | Equals | EqualsAny | In | InQuery(_) | Negate | Template(_) => {
                self.text("(").expr(expr).text(")")
            }
            _ => self.expr(expr),
        }
    }

    fn template(&mut self, parts: &[String], args: &[Expr]) -> &mut Self {
        for (index, part) in parts.iter().enumerate() {
            self.text(part).list("", args.get(index), "", Self::expr);
        }
        self
    }

    /// Operands of a template stand exactly as they did in the client's text, whose parentheses are
    /// part of the template.
    pub fn expr(&mut self, expr: &Expr) -> &mut Self {
        let args = expr.args.as_slice();
        match &expr.kind {
            Kind::Column(column) => self.alias(column.rel).text(".").column_name(column.rel, column.index),
            // Bare, the alias could be taken for a column of that name; bare `t.*` would be expanded.
            Kind::WholeRow(rel) => self.text("COALESCE(").alias(*rel).text(".*)"),
            Kind::Output(index) => self.text(&(index + 1).to_string()),
            Kind::Constant(constant) => match &constant.origin {
                Origin::Null => self.text("NULL"),
                Origin::Literal { text, .. } => self.text(text),
                Origin::Parameter(index) => {
                    self.sql.0.push(Piece::Parameter(*index));
                    self
                }
            },
            Kind::Constants(_) => self.expr(&args[0]),
            Kind::Default => self.text("DEFAULT"),
            Kind::Version { is_old } => match args[0].kind {
                Kind::Column(own) => {
                    self.text(if *is_old { OLD_ROW } else { NEW_ROW }).text(".").column_name(own.rel, own.index)
                }
                _ => self.expr(&args[0]),
            },
            Kind::And => self.conjuncts("", args),
            Kind::Or => self.list("", args, " OR ", Self::connected),
            Kind::Equals => self.list("", args, " = ", Self::operand),
            Kind::In => self.operand(&args[0]).exprs(" IN (", &args[1..]).text(")"),
            Kind::EqualsAny => self.operand(&args[0]).exprs(" = ANY (", &args[1..]).text(")"),
            Kind::Row => self.text("(").exprs("", args).text(")"),
            Kind::Array => self.text("ARRAY[").exprs("", args).text("]"),
            Kind::Cast(_, type_name) => self.exprs("CAST(", args).text(" AS ").text(type_name).text(")"),
            Kind::Negate => self.text("- ").operand(&args[0]),
            Kind::Common => self.list("CASE WHEN true THEN ", args, " ELSE ", Self::expr).text(" END"),
            Kind::Call(call) => self.template(&call.template, args),
            Kind::Subquery(query) => self.parenthesized(query),
            Kind::Exists(query) => self.text("EXISTS ").parenthesized(query),
            Kind::InQuery(query) => self.operand(&args[0]).text(" IN ").parenthesized(query),
            Kind::Sets(parts) | Kind::Template(parts) => self.template(parts, args),
            &Kind::CastLike { step, column } => {
                self.exprs("CAST(", args).text(" AS ").sql.0.push(Piece::TypeOf { step, column });
                self.text(")")
            }
        }
    }
}
