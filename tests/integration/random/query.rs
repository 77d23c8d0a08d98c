//! SELECT, set operations and CTEs.
//!
//! Wherever order decides which rows are kept or how they are shown, rows that tie are identical.

use super::catalog::Kind::{self, *};
use super::from::{Relation, column_names};
use super::generator::{Column, Generator, Query, Scope, list};

/// What the query's reader needs.
#[derive(Clone, Copy)]
enum Shape<'a> {
    /// The client reads it: any columns, under any names, and their order shows.
    Outermost,
    Free,
    Kinds(&'a [Kind]),
}

/// The rows that a select list is computed from.
struct Input {
    /// From FROM to HAVING.
    sql: String,
    scope: Scope,
    rows: f64,
    unique: Option<Vec<Column>>,
    /// Columns that the select list should favour.
    featured: Vec<Column>,
    /// Aggregates of the `Loose` kind.
    loose: Vec<Column>,
}

impl Generator {
    pub fn outermost_query(&self) -> String {
        self.shaped_query(&Scope::root(), Shape::Outermost).sql
    }

    pub fn query(&self, scope: &Scope, kinds: Option<&[Kind]>) -> Query {
        self.shaped_query(scope, kinds.map_or(Shape::Free, Shape::Kinds))
    }

    fn shaped_query(&self, scope: &Scope, shape: Shape<'_>) -> Query {
        let share = if matches!(shape, Shape::Outermost) { 0.14 } else { 0.05 };
        let mut scope = scope.clone();
        let with = self.maybe(if self.tables_left() > 0 { share } else { 0.0 }, || self.with_clause(&mut scope));
        let combine = self.tables_left() > 1 && self.chance(share);
        let query = if combine { self.set_operation(&scope, shape) } else { self.select(&scope, shape) };
        Query { sql: with + &query.sql, ..query }
    }

    /// It ends with a blank, and its names are added to `scope`.
    pub fn with_clause(&self, scope: &mut Scope) -> String {
        let recursive = self.chance(0.25);
        let definitions = self.several(1, if self.tables_left() > 2 { 2 } else { 1 }, || {
            let (name, inner) = (self.alias("w"), scope.uncorrelated());
            let body =
                if recursive { self.recursion(&inner, &name) } else { self.sparing(1, || self.query(&inner, None)) };
            let names =
                self.maybe(if recursive { 1.0 } else { 0.2 }, || format!("({})", column_names(body.kinds.len())));
            let how = self.pick(&["", "", "MATERIALIZED ", "NOT MATERIALIZED "]);
            let definition = format!("{name}{names} AS {how}({})", body.sql);
            scope.ctes.push(Query { sql: name, ..body });
            definition
        });
        format!("WITH {}{} ", if recursive { "RECURSIVE " } else { "" }, definitions.join(", "))
    }

    /// A walk of a few steps from some users.
    fn recursion(&self, scope: &Scope, name: &str) -> Query {
        let start = self.sparing(2, || self.query(scope, Some(&[UserId]))).sql;
        let (next, join) = self.pick(&[
            ("n.referrer", "JOIN users n ON n.id = r.c1"),
            ("n.id", "JOIN users n ON n.referrer = r.c1"),
            ("n.user_id", "JOIN reviews n ON n.product_id = r.c1 AND n.stars > 2"),
            ("n.user_id + 1", "LEFT JOIN flagged n ON n.user_id = r.c1"),
        ]);
        let sql = format!(
            "(SELECT DISTINCT c1::bigint, 0 FROM ({start}) s ORDER BY 1 LIMIT 4) {} \
             SELECT {next}, r.c2 + 1 FROM {name} r {join} WHERE r.c2 < {}",
            self.pick(&["UNION", "UNION ALL"]),
            self.row_count(1, 3),
        );
        Query { sql, kinds: vec![UserId, Small], rows: 25.0 }
    }

    fn set_operation(&self, scope: &Scope, shape: Shape<'_>) -> Query {
        let kinds = match shape {
            Shape::Kinds(kinds) => kinds.to_vec(),
            _ => self
                .several(1, 2, || self.pick(&[UserId, UserId, UserId, OrderId, ProductId, Small, Money, Word, Status])),
        };
        let (mut sql, mut rows) = (String::new(), 0.0);
        let branches = if self.tables_left() > 2 && self.chance(0.4) { 3 } else { 2 };
        for left in (0..branches).rev() {
            let branch = self.sparing(left, || self.query(scope, Some(&kinds)));
            let simple = branch.sql.starts_with("SELECT") && !branch.sql.contains("ORDER BY");
            sql += &if simple && self.chance(0.7) { branch.sql } else { format!("({})", branch.sql) };
            if left > 0 {
                sql += self.pick(&[" UNION", " UNION", " UNION", " INTERSECT", " EXCEPT"]);
                sql += self.pick(&[" ", " ALL "]);
            }
            rows += branch.rows;
        }
        if self.chance(0.35) {
            let keys = (1..=kinds.len()).map(|n| format!("{}{n}{}", self.pick(&["", "c"]), self.direction()));
            sql += &format!(" ORDER BY {}", self.shuffled(keys.collect()).join(", "));
            sql += &self.maybe(0.6, || self.limit(rows, true));
        }
        Query { sql, kinds, rows }
    }

    fn select(&self, scope: &Scope, shape: Shape<'_>) -> Query {
        let outermost = matches!(shape, Shape::Outermost);
        let wanted = if let Shape::Kinds(kinds) = shape { kinds } else { &[] };
        let relation = self.source(scope, wanted.first().copied());
        let star = self.any(relation.tables.iter()).map(|(_, columns)| columns.clone());
        let only_table = star.as_ref().is_some_and(|columns| columns.len() == relation.columns.len());
        let grouped = self.chance(if outermost { 0.38 } else { 0.22 });
        let input = if grouped { self.grouped(scope, relation, wanted) } else { self.ungrouped(scope, relation) };
        let distinct = self.chance(0.1);

        let (outputs, select_list) = match star.filter(|_| outermost && !grouped && self.chance(0.12)) {
            Some(columns) if only_table => (columns, "*".to_owned()),
            Some(columns) => (columns.clone(), columns[0].sql.replace(&format!(".{}", columns[0].name()), ".*")),
            None => {
                let mut outputs = self.outputs(&input, wanted);
                if outermost && !distinct {
                    outputs.extend(input.loose.iter().cloned());
                }
                let named = |(n, output): (u32, &Column)| {
                    format!("{}{}", output.sql, self.maybe(if outermost { 0.4 } else { 1.0 }, || format!(" AS c{n}")))
                };
                let select_list = (1..).zip(&outputs).map(named).collect::<Vec<_>>().join(", ");
                (outputs, select_list)
            }
        };

        let hidden =
            self.any(input.scope.columns.iter()).filter(|_| !distinct).map(|column| self.key(&input.scope, column));
        let (mut quantifier, mut tail, mut rows) = (String::new(), String::new(), input.rows);
        if distinct {
            quantifier += "DISTINCT ";
        }
        // Postgres can fail on WITH TIES when it reads a lone min or max from an index.
        let ties_are_safe = !grouped || input.rows > 1.0;
        let total_order = || self.total_order(&outputs, &select_list, input.unique.as_deref().filter(|_| !distinct));
        match (self.between(0, if outermost { 19 } else { 39 }), hidden) {
            (0, Some(key)) => {
                quantifier = format!("DISTINCT ON ({}) ", key.sql);
                tail = format!(" ORDER BY {}{}, {}", key.sql, self.direction(), total_order());
            }
            // Ties are all kept, so only a client could see their order.
            (1, Some(key)) if !outermost && ties_are_safe => {
                tail = format!(
                    " ORDER BY {}{} FETCH FIRST {} ROWS WITH TIES",
                    key.sql,
                    self.direction(),
                    self.between(1, 5)
                );
            }
            (1..=10, hidden) => {
                let lead = hidden.filter(|_| self.chance(0.5)).map(|key| {
                    let collate = self.maybe(if key.kind.is_text() { 0.2 } else { 0.0 }, || {
                        format!(" COLLATE {}", self.pick(&["\"C\"", "\"en-x-icu\""]))
                    });
                    format!("{}{collate}{}, ", key.sql, self.direction())
                });
                tail = format!(" ORDER BY {}{}", lead.unwrap_or_default(), total_order());
                if self.chance(if outermost { 0.55 } else { 0.9 }) {
                    tail += &self.limit(rows, ties_are_safe);
                    rows = if tail.contains("OFFSET") { rows } else { rows.min(12.0) };
                }
            }
            _ => {}
        }
        // A computed id may have few distinct values, which would make a join on it large.
        let kinds =
            outputs.iter().map(|output| if output.plain { output.kind } else { output.kind.family() }).collect();
        Query { sql: format!("SELECT {quantifier}{select_list} {}{tail}", input.sql), kinds, rows }
    }

    /// Something to group or sort by, which the query may then repeat.
    fn key(&self, scope: &Scope, column: &Column) -> Column {
        match self.between(0, 15) {
            0 if self.tables_left() > 0 => Column::computed(format!("({})", self.subquery_predicate(scope)), Bool),
            1 if self.tables_left() > 0 => {
                Column::computed(self.scalar_subquery(&self.subquery_scope(scope), Small), Small)
            }
            _ => self.function_of(column),
        }
    }

    fn ungrouped(&self, scope: &Scope, relation: Relation) -> Input {
        let id = self.column_like(&relation.columns, UserId).filter(|_| self.chance(0.6));
        let Relation { sql, columns, rows, unique, .. } = relation;
        Input { sql, scope: scope.with(columns, rows), rows, unique, featured: Vec::from_iter(id), loose: Vec::new() }
    }

    fn grouped(&self, scope: &Scope, relation: Relation, wanted: &[Kind]) -> Input {
        let before = scope.with(relation.columns.clone(), relation.rows);
        let column = || {
            let weight = |column: &Column| if column.kind.spread() < 5.0 || column.kind == UserId { 4 } else { 1 };
            self.weighted(&relation.columns, weight).clone()
        };
        let table = self.any(relation.tables.iter().filter(|(table, _)| table.primary_key > 0));
        let (keys, clause, unique) = match (self.between(0, 11), table) {
            (0..=2, _) => (Vec::new(), String::new(), None),
            (3, Some((table, columns))) => {
                let key = &columns[..table.primary_key];
                (columns.clone(), list(key), Some(key.to_vec()))
            }
            (4, _) => {
                let mut keys = vec![column(), column()];
                let form = self.pick(&[
                    "ROLLUP (@1, @2)",
                    "CUBE (@1, @2)",
                    "GROUPING SETS ((@1), (@2), ())",
                    "@1, ROLLUP (@2)",
                ]);
                // Postgres before 18 takes two columns of a subquery for one if they have the same source.
                if keys.iter().all(|key| key.sql.starts_with('s')) {
                    keys[1] = keys[0].clone();
                }
                let clause = form.replace("@1", &keys[0].sql).replace("@2", &keys[1].sql);
                let grouping = Column::computed(format!("grouping({})", list(&keys)), Small);
                // Postgres before 18 skips sorting by a bare key that WHERE has pinned, though here it can be NULL.
                keys.iter_mut().for_each(|key| *key = Column::computed(format!("coalesce({})", key.sql), key.kind));
                keys.push(grouping);
                (keys, clause, None)
            }
            _ => {
                let keys = self.several(1, 2, || self.key(&before, &column()));
                (keys.clone(), list(&keys), Some(keys))
            }
        };

        let extra = self.several(1, 2, || if self.chance(0.4) { Small } else { self.pick(&relation.columns).kind });
        let aggregates: Vec<_> =
            wanted.iter().chain(&extra).filter_map(|&kind| self.aggregate(&before, kind)).collect();
        let rows = if keys.is_empty() { 1.0 } else { relation.rows };
        let featured = keys.iter().take(2).chain(&aggregates).filter(|_| self.chance(0.85)).cloned().collect();
        let after = scope.with([keys, aggregates].concat(), rows);
        let group_by = if clause.is_empty() { clause } else { format!(" GROUP BY {clause}") };
        let having = self.maybe(0.22, || format!(" HAVING {}", self.predicate(&after, 1)));
        let loose =
            self.several(0, 2, || self.sparing(9, || self.aggregate(&before, Loose))).into_iter().flatten().collect();
        Input { sql: format!("{}{group_by}{having}", relation.sql), scope: after, rows, unique, featured, loose }
    }

    fn outputs(&self, input: &Input, wanted: &[Kind]) -> Vec<Column> {
        let scope = &input.scope;
        let computed = |kind, depth| Column::computed(self.expression(scope, kind, depth), kind);
        if !wanted.is_empty() {
            return wanted.iter().map(|&kind| computed(kind, u32::from(self.chance(0.3)))).collect();
        }
        let least = i64::from(input.featured.len() < 2);
        let more = self.several(least, least + 2, || match (self.between(0, 11), self.any(scope.columns.iter())) {
            (0, _) => self.window(scope, input.unique.as_deref()).unwrap_or_else(|| computed(Small, 0)),
            (1, _) | (_, None) => computed(self.pick(&[Small, Money, Bool, Word]), 2),
            (2, Some(column)) => computed(column.kind, 2),
            (_, Some(column)) => self.function_of(column),
        });
        [input.featured.clone(), more].concat()
    }

    /// Sort keys under which tied rows have the same outputs.
    fn total_order(&self, outputs: &[Column], select_list: &str, unique: Option<&[Column]>) -> String {
        // An output with no alias can take the name c1 from a subquery, which would make that name ambiguous.
        let clear_names = !select_list.contains("SELECT") && !select_list.contains(".c");
        let key = |(n, output): (u32, &Column)| match self.between(0, 2) {
            0 if clear_names && select_list.contains(&format!("{} AS c{n}", output.sql)) => format!("c{n}"),
            1 if output.plain => output.sql.clone(),
            _ => n.to_string(),
        };
        let mut keys = self.shuffled((1..).zip(outputs).map(key).collect());
        if let Some(unique) = unique.filter(|_| self.chance(0.6)) {
            keys.truncate(self.between(0, 1) as usize);
            keys.extend(unique.iter().map(|column| column.sql.clone()));
        } else {
            keys.extend(
                outputs.iter().filter(|output| output.kind == Loose).map(|output| format!("{}::text", output.sql)),
            );
        }
        keys.into_iter().map(|key| key + self.direction()).collect::<Vec<_>>().join(", ")
    }

    fn limit(&self, rows: f64, ties_are_safe: bool) -> String {
        let offset = || self.row_count(0, 1 + (rows as i64 / 8).min(9));
        match self.between(0, 9) {
            0 => format!(" OFFSET {}", offset()),
            1 | 2 => format!(" LIMIT {} OFFSET {}", self.row_count(0, 12), offset()),
            3 if ties_are_safe && self.chance(0.5) => format!(" FETCH FIRST {} ROWS WITH TIES", self.between(1, 12)),
            3 => format!(" FETCH FIRST {} ROWS ONLY", self.between(1, 12)),
            _ => format!(" LIMIT {}", self.row_count(1, 12)),
        }
    }

    /// A subquery that gives at most one row.
    pub fn scalar_subquery(&self, scope: &Scope, kind: Kind) -> String {
        if kind == Tags {
            return format!("ARRAY(SELECT c1 FROM ({}) s ORDER BY 1 LIMIT 3)", self.query(scope, Some(&[Word])).sql);
        }
        let relation = self.source(scope, Some(kind));
        let inner = scope.with(relation.columns.clone(), relation.rows);
        match self.aggregate(&inner, kind).filter(|_| self.chance(0.7)) {
            Some(aggregate) => format!("(SELECT {} {})", aggregate.sql, relation.sql),
            None => {
                let lead = self.maybe(0.5, || format!("{}{}, ", self.pick(&relation.columns).sql, self.direction()));
                let value = self.expression(&inner, kind, 0);
                format!("(SELECT {value} {} ORDER BY {lead}1{} LIMIT 1)", relation.sql, self.direction())
            }
        }
    }
}
