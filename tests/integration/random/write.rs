//! INSERT, UPDATE, DELETE and MERGE. Only a duplicate key can make one fail, and no row's fate depends on another's.

use super::catalog::Kind::{self, *};
use super::catalog::{TABLES, Table};
use super::from::{Relation, column_names};
use super::generator::{Column, Generator, Query, Scope, list};

/// Columns that an UPDATE may set. An order's or payment's id is unique by itself, so its key is free to change.
const ASSIGNABLE: &[(&str, &[&str])] = &[
    ("orders", &["status", "total", "gift", "note", "lead_time", "user_id"]),
    ("orders", &["status", "total", "note"]),
    ("users", &["name", "country", "referrer", "joined"]),
    ("payments", &["amount", "method", "user_id"]),
    ("order_items", &["product_id"]),
    ("reviews", &["body"]),
    ("logins", &["user_id", "seen"]),
    ("coupons", &["percent"]),
    ("products", &["price", "tags"]),
    ("flagged", &["reason"]),
];

/// A table that takes new rows; its key and one more column; then any others that need a value, and those values.
type Insertable = (&'static str, [(&'static str, Kind); 2], &'static str, &'static str);

const INSERTABLE: &[Insertable] = &[
    ("coupons", [("code", Coupon), ("percent", Small)], "", ""),
    ("flagged", [("user_id", UserId), ("reason", Word)], "", ""),
    ("countries", [("code", Country), ("region", Word)], ", name", ", 'New'"),
    ("logins", [("token", Token), ("user_id", UserId)], ", seen", ", '2026-03-01'"),
    ("users", [("id", UserId), ("name", Name)], ", email, joined", ", 'new@example.com', '2026-03-01'"),
];

fn table_named(name: &str) -> &'static Table {
    TABLES.iter().find(|table| table.name == name).unwrap()
}

impl Generator {
    pub fn write(&self) -> String {
        let mut scope = Scope::root();
        let choice = self.between(0, 13);
        let with = self.maybe(if choice < 12 { 0.1 } else { 0.0 }, || self.with_clause(&mut scope));
        with + &match choice {
            0..=6 => self.update_or_delete(&scope, 0.4).0,
            7 | 8 => self.insert_values(),
            9 | 10 => self.upsert_from_query(&scope),
            11 => self.insert_payments(&scope),
            12 => self.merge(&scope),
            _ => {
                let (write, kinds) = self.update_or_delete(&scope, 1.0);
                let names = column_names(kinds.len());
                scope.ctes.push(Query { sql: "changed".into(), kinds, rows: 80.0 });
                format!("WITH changed({names}) AS ({write}) SELECT * FROM ({}) s", self.query(&scope, None).sql)
            }
        }
    }

    /// The statement, and the kinds that it returns.
    fn update_or_delete(&self, scope: &Scope, returning_share: f64) -> (String, Vec<Kind>) {
        let (name, assignable) = self.pick(ASSIGNABLE);
        let target = self.table(table_named(name));
        let own = scope.with(target.columns.clone(), target.rows);
        let (verb, others) = if self.chance(0.6) {
            let mut names = self.shuffled(assignable.to_vec());
            names.truncate(self.between(1, 2) as usize);
            let assignments = names.into_iter().map(|name| {
                let column = target.columns.iter().find(|column| column.name() == name).unwrap();
                let value =
                    if self.chance(0.5) { self.constant(column.kind) } else { self.expression(&own, column.kind, 2) };
                format!("{name} = coalesce({value}, {})", column.sql)
            });
            (format!("UPDATE {} SET {}", target.sql, assignments.collect::<Vec<_>>().join(", ")), "FROM")
        } else {
            (format!("DELETE FROM {}", target.sql), "USING")
        };

        // A row may match several of the other relation's, so nothing that is stored or returned comes from those.
        let (mut joined, mut conditions, mut from) = (target, Vec::new(), String::new());
        if self.tables_left() > 0 && self.chance(0.35) {
            let other = self.relation(scope, Some(own.columns[0].kind));
            if let Some((link, spread)) = self.link(&joined.columns, &other.columns) {
                from = format!(" {others} {}", other.sql);
                conditions.push(link);
                let rows = joined.rows * (other.rows / spread).max(1.0);
                joined = Relation { columns: [joined.columns, other.columns].concat(), rows, ..joined };
            }
        }
        let (filter, _) = self.filter(scope, &joined, conditions);
        let returned: Vec<Column> = self.several(1, 3, || self.function_of(&self.pick(&own.columns)));
        let returning = self.maybe(returning_share, || format!(" RETURNING {}", list(&returned)));
        (format!("{verb}{from}{filter}{returning}"), returned.iter().map(|column| column.kind).collect())
    }

    fn returning(&self) -> &'static str {
        self.pick(&["", " RETURNING *"])
    }

    fn not_null(&self, make: impl Fn() -> String) -> String {
        std::iter::repeat_with(make).find(|value| !value.contains("NULL")).unwrap()
    }

    fn insert_values(&self) -> String {
        let mut id = 1000;
        let rows = self.several(1, 5, || {
            id += 1;
            let user = self.not_null(|| self.operand(UserId)) + self.pick(&["", "", "", "::int + 1"]);
            let status = if self.chance(0.3) { "DEFAULT".to_owned() } else { self.not_null(|| self.operand(Status)) };
            let id = if self.chance(0.1) { self.between(1, 80) } else { id };
            format!("({id}, {user}, {status}, {}, '2026-03-01 00:00+00', {})", self.operand(Money), self.operand(Word))
        });
        let conflict = self.pick(&["", "", " ON CONFLICT DO NOTHING"]);
        let rows = rows.join(", ");
        format!(
            "INSERT INTO orders (id, user_id, status, total, placed_at, note) VALUES {rows}{conflict}{}",
            self.returning()
        )
    }

    /// One row for each key, with no NULLs.
    fn keyed_rows(&self, scope: &Scope, kinds: [Kind; 2]) -> String {
        let rows = self.query(scope, Some(&kinds)).sql;
        format!("SELECT c1, max(c2) AS c2 FROM ({rows}) s WHERE c1 IS NOT NULL AND c2 IS NOT NULL GROUP BY c1")
    }

    fn upsert_from_query(&self, scope: &Scope) -> String {
        let (table, [(key, key_kind), (other, other_kind)], more, values) = self.pick(INSERTABLE);
        let rows = self.keyed_rows(scope, [key_kind, other_kind]);
        let conflict = match self.between(0, 4) {
            0 => String::new(),
            1 | 2 => " ON CONFLICT DO NOTHING".to_owned(),
            _ => format!(" ON CONFLICT ({key}) DO UPDATE SET {other} = excluded.{other}"),
        };
        format!(
            "INSERT INTO {table} ({key}, {other}{more}) SELECT c1, c2{values} FROM ({rows}) r{conflict}{}",
            self.returning()
        )
    }

    fn insert_payments(&self, scope: &Scope) -> String {
        format!(
            "INSERT INTO payments SELECT c1, 9000 + row_number() OVER (ORDER BY c1, c2), 1, coalesce(c2, 0.00), 'auto' \
             FROM ({}) s WHERE c1 IS NOT NULL{}",
            self.query(scope, Some(&[UserId, Money])).sql,
            self.returning(),
        )
    }

    fn merge(&self, scope: &Scope) -> String {
        let (table, [(key, key_kind), (other, other_kind)], more, values) = self.pick(INSERTABLE);
        format!(
            "MERGE INTO {table} t USING ({}) r ON t.{key} = r.c1{} WHEN MATCHED THEN UPDATE SET {other} = r.c2{}",
            self.keyed_rows(scope, [key_kind, other_kind]),
            self.maybe(0.4, || format!(" WHEN MATCHED AND r.c2 > {} THEN DELETE", self.operand(other_kind))),
            self.maybe(0.7, || format!(
                " WHEN NOT MATCHED THEN INSERT ({key}, {other}{more}) VALUES (r.c1, r.c2{values})"
            )),
        )
    }
}
