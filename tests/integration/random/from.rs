//! FROM and WHERE.

use super::catalog::Kind::{self, *};
use super::catalog::{TABLES, Table};
use super::generator::{Column, Generator, Query, Scope};

/// A join is left out if it would make about this many rows, or this many over all the times that it runs.
const MAX_JOIN_ROWS: f64 = 500.0;
const MAX_JOIN_WORK: f64 = 20_000.0;

/// One item of FROM, or several joined.
pub struct Relation {
    pub sql: String,
    pub columns: Vec<Column>,
    pub rows: f64,
    /// Columns that tell any two rows apart, if some are known to.
    pub unique: Option<Vec<Column>>,
    /// The tables and views in it, with their columns.
    pub tables: Vec<(&'static Table, Vec<Column>)>,
}

fn qualified(alias: &str, name: &str, kind: Kind) -> Column {
    Column { sql: format!("{alias}.{name}"), kind, plain: true }
}

pub fn column_names(count: usize) -> String {
    (1..=count).map(|n| format!("c{n}")).collect::<Vec<_>>().join(", ")
}

impl Generator {
    pub fn table(&self, table: &'static Table) -> Relation {
        self.count_table();
        let alias = self.alias(&table.name[..2]);
        let columns: Vec<_> = table.columns.iter().map(|&(name, kind)| qualified(&alias, name, kind)).collect();
        Relation {
            sql: format!("{}{} {alias}", self.maybe(0.05, || "public.".into()), table.name),
            rows: table.rows,
            unique: (table.primary_key > 0).then(|| columns[..table.primary_key].to_vec()),
            tables: vec![(table, columns.clone())],
            columns,
        }
    }

    /// Gives an alias to something that can stand in FROM.
    pub fn derived(&self, query: Query, name_columns: bool) -> Relation {
        let alias = self.alias("s");
        let names = if name_columns { format!("({})", column_names(query.kinds.len())) } else { String::new() };
        let columns = (1..).zip(query.kinds).map(|(n, kind)| qualified(&alias, &format!("c{n}"), kind)).collect();
        Relation {
            sql: format!("{} {alias}{names}", query.sql),
            columns,
            rows: query.rows,
            unique: None,
            tables: vec![],
        }
    }

    fn subquery(&self, scope: &Scope, prefix: &str) -> Relation {
        let query = self.query(scope, None);
        self.derived(Query { sql: format!("{prefix}({})", query.sql), ..query }, false)
    }

    fn constant_rows(&self) -> Relation {
        let id = self.pick(&[UserId, UserId, ProductId, OrderId]);
        let (sql, kinds) = match self.between(0, 3) {
            0 => (format!("generate_series(1, {})", self.between(0, 8)), vec![id]),
            1 => (format!("unnest({})", self.array(id)), vec![id]),
            _ => {
                let other = self.pick(&[Country, Money, Word, Status]);
                let rows = self.several(1, 4, || format!("({}, {})", self.constant(id), self.constant(other)));
                (format!("(VALUES {})", rows.join(", ")), vec![id, other])
            }
        };
        self.derived(Query { sql, kinds, rows: 4.0 }, true)
    }

    /// It has a column of the `wanted` kind if a table was chosen and some table has one.
    pub fn relation(&self, scope: &Scope, wanted: Option<Kind>) -> Relation {
        match self.between(0, 19) {
            0..=11 if !scope.ctes.is_empty() => self.derived(self.pick(&scope.ctes), false),
            0..=3 | 12 if self.tables_left() > 0 => self.subquery(scope, ""),
            13 if self.chance(0.6) => self.constant_rows(),
            _ => {
                let suits = |table: &Table| table.columns.iter().any(|&(_, kind)| Some(kind) == wanted);
                self.table(self.weighted(TABLES, |table| table.weight * if suits(table) { 1000 } else { 1 }))
            }
        }
    }

    pub fn joined_relations(&self, scope: &Scope, wanted: Option<Kind>) -> Relation {
        let mut relation = self.relation(scope, wanted);
        while self.tables_left() > 0 && self.chance(0.55) {
            relation = self.join(scope, relation);
        }
        relation
    }

    /// An equality between the two sides, most often of user ids, and how much it narrows their product.
    pub fn link(&self, left: &[Column], right: &[Column]) -> Option<(String, f64)> {
        let pairs = left.iter().flat_map(|a| right.iter().map(move |b| (a, b)));
        let pairs: Vec<_> = pairs.filter(|(a, b)| a.kind.family() == b.kind.family()).collect();
        if pairs.is_empty() {
            return None;
        }
        let (a, b) = self.weighted(&pairs, |(a, b)| match a.kind {
            _ if a.kind != b.kind => 1,
            UserId if a.name() != "referrer" && b.name() != "referrer" => 150,
            UserId | OrderId | ProductId | Country => 50,
            _ => 3,
        });
        let spread = a.kind.spread().min(b.kind.spread());
        let (a, b) = if self.chance(0.5) { (a, b) } else { (b, a) };
        Some((format!("{} = {}", a.sql, b.sql), spread))
    }

    fn join(&self, scope: &Scope, left: Relation) -> Relation {
        let ids = left.columns.iter().filter(|column| matches!(column.kind, UserId | OrderId | ProductId | Country));
        let wanted = self.any(ids).map(|column| column.kind);
        let lateral = scope.loops * left.rows <= 200.0 && self.chance(0.12);
        let right = if lateral {
            self.subquery(&scope.with(left.columns.clone(), left.rows).correlated(), "LATERAL ")
        } else if self.tables_left() > 1 && self.chance(0.1) {
            let first = self.relation(scope, wanted);
            let width = first.columns.len();
            let nested = self.join(scope, first);
            if nested.columns.len() > width { Relation { sql: format!("({})", nested.sql), ..nested } } else { nested }
        } else {
            self.relation(scope, wanted)
        };

        let link = self.link(&left.columns, &right.columns).filter(|_| !lateral && self.chance(0.95));
        let rows = (left.rows * right.rows / link.as_ref().map_or(1.0, |link| link.1)).max(left.rows);
        if rows > MAX_JOIN_ROWS || rows * scope.loops > MAX_JOIN_WORK {
            return left;
        }
        let columns = [&left.columns[..], &right.columns].concat();
        let both = scope.with(columns.clone(), rows);
        let how = self.pick(&[
            "JOIN",
            "JOIN",
            "JOIN",
            "JOIN",
            "LEFT JOIN",
            "LEFT JOIN",
            "LEFT JOIN",
            "RIGHT JOIN",
            "FULL JOIN",
        ]);
        let has_one_user =
            |side: &Relation| side.columns.iter().filter(|column| column.name() == "user_id").count() == 1;
        let (how, condition) = match link {
            Some((_, spread))
                if spread == UserId.spread() && has_one_user(&left) && has_one_user(&right) && self.chance(0.3) =>
            {
                (how, " USING (user_id)".to_owned())
            }
            // Postgres can run a full join only by an equality, which a further condition might fold away.
            Some((link, _)) if how == "FULL JOIN" => (how, format!(" ON {link}")),
            Some((link, _)) => {
                let more = match self.between(0, 9) {
                    0 | 1 => Some(self.predicate(&both, 1)),
                    2 => self.link(&left.columns, &right.columns).map(|link| link.0),
                    3 => self.key_condition(&right).or_else(|| self.key_condition(&left)),
                    _ => None,
                };
                (how, format!(" ON {}", [link].into_iter().chain(more).collect::<Vec<_>>().join(" AND ")))
            }
            None if self.chance(0.4) => ("CROSS JOIN", String::new()),
            None if lateral => ("LEFT JOIN", " ON true".to_owned()),
            None => (self.pick(&["JOIN", "LEFT JOIN", "RIGHT JOIN"]), format!(" ON {}", self.predicate(&both, 1))),
        };
        Relation {
            sql: format!("{} {how} {}{condition}", left.sql, right.sql),
            columns,
            rows,
            unique: left.unique.zip(right.unique).map(|(left, right)| [left, right].concat()),
            tables: left.tables.into_iter().chain(right.tables).collect(),
        }
    }

    fn key_condition(&self, relation: &Relation) -> Option<String> {
        let keys = relation.tables.iter().map(|(_, columns)| &columns[0]);
        let key = self.any(keys.chain(relation.columns.iter().filter(|column| column.kind == UserId).take(1)))?;
        Some(self.keyed_predicate(&key.sql, key.kind))
    }

    /// The WHERE clause, if any, and roughly how many rows pass it.
    pub fn filter(&self, scope: &Scope, relation: &Relation, mut conditions: Vec<String>) -> (String, f64) {
        let mut rows = relation.rows;
        if let Some((link, spread)) = self.link(&relation.columns, &scope.outer).filter(|_| self.chance(0.85)) {
            conditions.push(link);
            rows /= spread;
        }
        if let Some(keyed) = self.key_condition(relation).filter(|_| self.chance(self.keyed_share)) {
            conditions.push(keyed);
            rows /= 4.0;
        }
        if self.chance(if conditions.is_empty() || self.tables_left() > 0 { 0.6 } else { 0.25 }) {
            let mut inner = scope.with(relation.columns.clone(), relation.rows);
            if self.chance(0.3) {
                inner.columns.iter_mut().for_each(|column| unqualify(column, &relation.columns));
            }
            // Most predicates are false for most rows, and an empty result tests little.
            conditions.push(match self.between(0, 4) {
                0 | 1 => format!("({} OR {})", self.predicate(&inner, 2), self.predicate(&inner, 0)),
                2 => format!("({}) IS NOT TRUE", self.predicate(&inner, 2)),
                _ => self.predicate(&inner, 2),
            });
        }
        let clause = self.shuffled(conditions).join(" AND ");
        (if clause.is_empty() { clause } else { format!(" WHERE {clause}") }, rows)
    }

    /// FROM and WHERE together.
    pub fn source(&self, scope: &Scope, wanted: Option<Kind>) -> Relation {
        let mut relation = self.joined_relations(scope, wanted);
        let mut conditions = Vec::new();
        if self.tables_left() > 0 && relation.rows * scope.loops <= 100.0 && self.chance(0.15) {
            let other = self.relation(scope, Some(UserId));
            if let Some((link, spread)) = self.link(&relation.columns, &other.columns) {
                conditions.push(link);
                relation.sql += &format!(", {}", other.sql);
                relation.rows *= (other.rows / spread).max(1.0);
                relation.columns.extend(other.columns);
                relation.tables.extend(other.tables);
                relation.unique = None;
            }
        }
        let (filter, rows) = self.filter(scope, &relation, conditions);
        Relation { sql: format!("FROM {}{filter}", relation.sql), rows, ..relation }
    }
}

/// Drops the alias where the name alone is clear. A subquery could capture the bare name, so it may not use it.
fn unqualify(column: &mut Column, all: &[Column]) {
    if all.iter().filter(|other| other.name() == column.name()).count() == 1 {
        *column = Column::computed(column.name().to_owned(), column.kind);
    }
}
