//! The state of one statement in the making, and its random choices.

use std::cell::{Cell, RefCell};

use rand::prelude::*;
use serde_json::Value;

use super::catalog::Kind;

/// Brackets the index of an argument until the statement is whole and its parameters can be numbered.
const ARGUMENT_MARK: char = '\u{1}';

/// An expression with its kind.
#[derive(Clone, PartialEq)]
pub struct Column {
    pub sql: String,
    pub kind: Kind,
    /// Whether it is just `alias.name`. After GROUP BY, subqueries may use only those.
    pub plain: bool,
}

impl Column {
    pub fn computed(sql: String, kind: Kind) -> Self {
        Self { sql, kind, plain: false }
    }

    pub fn name(&self) -> &str {
        self.sql.rsplit('.').next().unwrap()
    }
}

/// A query, or the name of one. Its columns are called c1, c2 and so on.
#[derive(Clone)]
pub struct Query {
    pub sql: String,
    pub kinds: Vec<Kind>,
    pub rows: f64,
}

/// What an expression may refer to.
#[derive(Clone)]
pub struct Scope {
    pub columns: Vec<Column>,
    pub outer: Vec<Column>,
    pub ctes: Vec<Query>,
    /// Roughly how many times an expression here is evaluated. It keeps statements cheap.
    pub loops: f64,
}

impl Scope {
    pub fn root() -> Self {
        Self { columns: Vec::new(), outer: Vec::new(), ctes: Vec::new(), loops: 1.0 }
    }

    pub fn with(&self, columns: Vec<Column>, rows: f64) -> Self {
        Self { columns, loops: self.loops * rows.max(1.0), ..self.clone() }
    }

    /// Where a subquery that may refer to this scope starts.
    pub fn correlated(&self) -> Self {
        let outer = self.columns.iter().filter(|column| column.plain).chain(&self.outer).cloned().collect();
        Self { columns: Vec::new(), outer, ..self.clone() }
    }

    pub fn uncorrelated(&self) -> Self {
        Self { ctes: self.ctes.clone(), ..Self::root() }
    }
}

/// Its state is in cells, so that calls can nest inside `format!`.
pub struct Generator {
    random: RefCell<StdRng>,
    arguments: RefCell<Vec<Value>>,
    aliases: Cell<u32>,
    /// How many more tables the statement should read.
    tables_left: Cell<i32>,
    /// The user that most keyed predicates name, so that whole statements often fall on one machine.
    pub favourite_user: i64,
    pub keyed_share: f64,
    pub parameter_share: f64,
}

impl Generator {
    /// Statement number `index` of a run, as a line of a case file.
    pub fn statement(seed: u64, index: u64) -> String {
        let mut random = StdRng::seed_from_u64(seed.rotate_left(32) ^ index);
        let this = Self {
            arguments: RefCell::default(),
            aliases: Cell::new(0),
            tables_left: Cell::new(*[1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5, 6].choose(&mut random).unwrap()),
            favourite_user: *[42, random.random_range(1..=8)].choose(&mut random).unwrap(),
            keyed_share: *[0.0, 0.1, 0.2, 0.8].choose(&mut random).unwrap(),
            parameter_share: *[0.0, 0.0, 0.5].choose(&mut random).unwrap(),
            random: RefCell::new(random),
        };
        let sql = if this.chance(0.1) { this.write() } else { this.outermost_query() };
        this.number_parameters(&sql)
    }

    fn number_parameters(&self, marked: &str) -> String {
        let (mut sql, mut used) = (String::new(), Vec::<usize>::new());
        let mut parts = marked.split(ARGUMENT_MARK);
        while let Some(text) = parts.next() {
            sql += text;
            let Some(index) = parts.next().map(|index| index.parse().unwrap()) else { break };
            if !used.contains(&index) {
                used.push(index);
            }
            sql += &format!("${}", used.iter().position(|&other| other == index).unwrap() + 1);
        }
        let arguments: Value = used.iter().map(|&index| self.arguments.borrow()[index].clone()).collect();
        if used.is_empty() { sql } else { format!("{sql} -- args: {arguments}") }
    }

    pub fn parameter(&self, value: Value) -> String {
        let mut arguments = self.arguments.borrow_mut();
        arguments.push(value);
        format!("{ARGUMENT_MARK}{}{ARGUMENT_MARK}", arguments.len() - 1)
    }

    pub fn alias(&self, prefix: &str) -> String {
        self.aliases.set(self.aliases.get() + 1);
        format!("{prefix}{}", self.aliases.get())
    }

    pub fn tables_left(&self) -> i32 {
        self.tables_left.get()
    }

    pub fn count_table(&self) {
        self.tables_left.set(self.tables_left() - 1);
    }

    /// Runs `make` with some of the tables held back for what comes after it.
    pub fn sparing<T>(&self, tables: i32, make: impl FnOnce() -> T) -> T {
        self.tables_left.set(self.tables_left() - tables);
        let made = make();
        self.tables_left.set(self.tables_left() + tables);
        made
    }

    pub fn chance(&self, share: f64) -> bool {
        self.random.borrow_mut().random_bool(share)
    }

    /// Both ends are included.
    pub fn between(&self, low: i64, high: i64) -> i64 {
        self.random.borrow_mut().random_range(low..=high)
    }

    pub fn pick<T: Clone>(&self, items: &[T]) -> T {
        self.any(items.iter()).unwrap().clone()
    }

    pub fn any<T>(&self, items: impl Iterator<Item = T>) -> Option<T> {
        items.collect::<Vec<_>>().into_iter().choose(&mut *self.random.borrow_mut())
    }

    pub fn weighted<'a, T>(&self, items: &'a [T], weight: impl Fn(&T) -> u32) -> &'a T {
        items.choose_weighted(&mut *self.random.borrow_mut(), weight).unwrap()
    }

    pub fn shuffled<T>(&self, mut items: Vec<T>) -> Vec<T> {
        items.shuffle(&mut *self.random.borrow_mut());
        items
    }

    pub fn several<T>(&self, low: i64, high: i64, mut make: impl FnMut() -> T) -> Vec<T> {
        (0..self.between(low, high)).map(|_| make()).collect()
    }

    /// An optional clause.
    pub fn maybe(&self, share: f64, make: impl FnOnce() -> String) -> String {
        if self.chance(share) { make() } else { String::new() }
    }
}

pub fn list(columns: &[Column]) -> String {
    columns.iter().map(|column| column.sql.as_str()).collect::<Vec<_>>().join(", ")
}
