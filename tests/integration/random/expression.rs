//! Scalar expressions and predicates. None can fail at run time, so the order of evaluation never shows.

use super::catalog::Kind::{self, *};
use super::generator::{Column, Generator, Scope, list};

/// A subquery is correlated only where it would run at most this often.
const MAX_SUBQUERY_LOOPS: f64 = 200.0;

impl Generator {
    /// A column of this kind, or failing that of its family.
    pub fn column_like(&self, columns: &[Column], kind: Kind) -> Option<Column> {
        let exact = self.any(columns.iter().filter(|column| column.kind == kind)).filter(|_| self.chance(0.9));
        exact.or_else(|| self.any(columns.iter().filter(|column| column.kind.family() == kind.family()))).cloned()
    }

    pub fn expression(&self, scope: &Scope, kind: Kind, depth: u32) -> String {
        let inner = || self.expression(scope, kind, depth - 1);
        match self.between(0, if depth == 0 { 0 } else { 19 }) {
            1 => format!("CASE WHEN {} THEN {} ELSE {} END", self.predicate(scope, depth - 1), inner(), inner()),
            2 => format!("{}({}, {})", self.pick(&["coalesce", "nullif", "greatest", "least"]), inner(), inner()),
            3 | 4 if matches!(kind.family(), Small | Money) => {
                format!("({} {} {})", inner(), self.pick(&["+", "-"]), inner())
            }
            3..=8 if kind == Bool => format!("({})", self.predicate(scope, depth - 1)),
            9..=13 if self.tables_left() > 0 => self.scalar_subquery(&self.subquery_scope(scope), kind),
            _ => {
                let outer = self.column_like(&scope.outer, kind).filter(|_| self.chance(0.15));
                match outer.or_else(|| self.column_like(&scope.columns, kind)) {
                    Some(column) if self.chance(0.95) => {
                        Some(self.function_of(&column))
                            .filter(|made| made.kind.family() == kind.family())
                            .unwrap_or(column)
                            .sql
                    }
                    _ => self.constant(kind),
                }
            }
        }
    }

    /// Most often the column itself. It always mentions the column, so it suits GROUP BY, ORDER BY and aggregates.
    pub fn function_of(&self, column: &Column) -> Column {
        let kind = column.kind;
        let forms: &[(&str, Kind)] = match kind.family() {
            _ if kind == Loose || self.chance(0.72) => return column.clone(),
            _ if self.chance(0.15) => {
                return Column::computed(format!("coalesce({}, {})", column.sql, self.constant(kind)), kind);
            }
            Small => &[
                ("(@ % 3)", Small),
                ("(@ + 1)", kind),
                ("(@ / 4)", Small),
                ("(- @)", Small),
                ("abs(@ - 3)", Small),
                ("@::int", kind),
                ("@::text", Word),
                ("(@ * 1.25)", Money),
                ("(@ > 2)", Bool),
            ],
            Money => &[("(@ * 2)", Money), ("round(@ / 3, 2)", Money), ("(@ / 100)::int", Small), ("(@ > 200)", Bool)],
            Float => &[("(@ * 2)", Float), ("(@ < 200)", Bool)],
            Word | Name | Email => {
                &[("upper(@)", kind), ("left(@, 1)", kind), ("(@ || '!')", kind), ("length(@)", Small)]
            }
            Status => &[("@::text", Word), ("(@ >= 'shipped')", Bool)],
            Bool => &[("(NOT @)", Bool), ("@::int", Small), ("(@ IS TRUE)", Bool)],
            Date => &[("(@ + 30)", Date), ("extract(year FROM @)::int", Small), ("to_char(@, 'MM')", Word)],
            Instant => &[("date_trunc('week', @)", Instant), ("@::date", Date), ("(@ AT TIME ZONE 'UTC')", Timestamp)],
            Timestamp => &[("(@ + interval '1 day')", Timestamp), ("extract(dow FROM @)::int", Small)],
            Span => &[("extract(day FROM @)::int", Small)],
            Token => &[("right(@::text, 1)", Word)],
            Tags => &[("(@)[1]", Word), ("cardinality(@)", Small), ("(@ || 'z'::text)", Tags)],
            _ => &[("(@ ->> 'theme')", Word), ("(@ ->> 'n')::int", Small), ("(@ - 'n')", Json)],
        };
        let (form, kind) = self.pick(forms);
        Column::computed(form.replace('@', &column.sql), kind)
    }

    pub fn predicate(&self, scope: &Scope, depth: u32) -> String {
        let inner = || self.predicate(scope, depth - 1);
        match self.between(0, if depth == 0 { 0 } else { 15 }) {
            1 => format!("({} AND {})", inner(), inner()),
            2 | 3 => format!("({} OR {})", inner(), inner()),
            4 => format!("({} {} {} {} {})", inner(), self.and_or(), inner(), self.and_or(), inner()),
            5 => format!("NOT {}", inner()),
            6 if self.chance(0.4) => format!("({}) IS {}", inner(), self.pick(&["NOT TRUE", "NOT FALSE", "NULL"])),
            7..=13 if self.tables_left() > 0 => self.subquery_predicate(scope),
            _ => self.comparison(scope, depth),
        }
    }

    fn and_or(&self) -> &'static str {
        self.pick(&["AND", "OR"])
    }

    pub fn operator(&self) -> &'static str {
        self.pick(&["=", "<>", "<>", "<", "<=", ">", ">", ">="])
    }

    fn subject(&self, scope: &Scope) -> Column {
        match self.any(scope.columns.iter()) {
            Some(column) => self.function_of(column),
            None => Column::computed(self.constant(UserId), UserId),
        }
    }

    fn comparison(&self, scope: &Scope, depth: u32) -> String {
        let Column { sql, kind, .. } = self.subject(scope);
        let (not, operand) = (self.pick(&["", "NOT "]), || self.operand(kind));
        match self.between(0, 11) {
            0 => format!("{sql} IS {}NULL", self.pick(&["", "NOT ", "NOT "])),
            1 => format!("{sql} {not}IN ({})", self.several(1, 4, operand).join(", ")),
            2 => format!("{sql} {not}BETWEEN {}{} AND {}", self.pick(&["", "SYMMETRIC "]), operand(), operand()),
            3 => format!("{sql} IS {not}DISTINCT FROM {}", operand()),
            4 if kind != Tags => format!("{sql} {} ({})", self.pick(&["= ANY", "<> ALL", "> ANY"]), self.array(kind)),
            5 | 6 => format!("{sql} {} {}", self.operator(), self.expression(scope, kind, depth.saturating_sub(1))),
            7 | 8 if kind.is_text() => {
                format!("{sql} {not}{} {}", self.pick(&["LIKE", "ILIKE"]), self.pick(&["'%a%'", "'_a%'", "'%E'"]))
            }
            7..=10 if kind == Bool => sql,
            7..=10 if matches!(kind, Tags | Json) => format!("{sql} @> {}", operand()),
            _ => format!("{sql} {} {}", self.operator(), operand()),
        }
    }

    /// A condition of the sort that routes a statement, if `column` is a key.
    pub fn keyed_predicate(&self, column: &str, kind: Kind) -> String {
        let operand = || self.operand(kind);
        match self.between(0, 11) {
            0 => format!("{column} IN ({})", self.several(1, 4, operand).join(", ")),
            1 => format!("{column} = ANY({})", self.array(kind)),
            2 => format!("({column} = {} OR {column} = {})", operand(), operand()),
            3 => format!("{} = {column}", operand()),
            _ => format!("{column} = {}", operand()),
        }
    }

    pub fn subquery_scope(&self, scope: &Scope) -> Scope {
        if scope.loops <= MAX_SUBQUERY_LOOPS && self.chance(0.65) { scope.correlated() } else { scope.uncorrelated() }
    }

    pub fn subquery_predicate(&self, scope: &Scope) -> String {
        let (inner, not) = (self.subquery_scope(scope), self.pick(&["", "", "NOT "]));
        let id = self.column_like(&scope.columns, self.pick(&[UserId, UserId, OrderId, ProductId]));
        let subject = id.filter(|_| self.chance(0.7)).unwrap_or_else(|| self.subject(scope));
        let (sql, kind) = (&subject.sql, subject.kind);
        let query = |kinds: &[Kind]| self.query(&inner, Some(kinds)).sql;
        match self.between(0, 9) {
            0..=2 => format!("{not}EXISTS ({})", self.query(&inner, None).sql),
            3..=5 => format!("{sql} {not}IN ({})", query(&[kind])),
            6 => format!("{sql} {} {} ({})", self.operator(), self.pick(&["ANY", "ALL"]), query(&[kind])),
            7 => {
                let pair = [subject.clone(), self.subject(scope)];
                format!("({}) {not}IN ({})", list(&pair), query(&[kind, pair[1].kind]))
            }
            _ => format!("{sql} {} {}", self.operator(), self.scalar_subquery(&inner, kind)),
        }
    }

    /// An aggregate of this kind over the scope's own columns, which keeps it at the scope's query level.
    pub fn aggregate(&self, scope: &Scope, kind: Kind) -> Option<Column> {
        let argument = |kind: Kind| {
            let column = self.column_like(&scope.columns, kind)?;
            Some(Some(self.function_of(&column)).filter(|made| made.kind == column.kind).unwrap_or(column).sql)
        };
        let any = self.any(scope.columns.iter())?;
        let distinct = if self.chance(0.15) { "DISTINCT " } else { "" };
        let call = |name: &str, kind| Some(format!("{name}({distinct}{})", argument(kind)?));
        let ordered = |name: &str, kind, more: &str| {
            let value = argument(kind)?;
            let lead = if distinct.is_empty() { self.maybe(0.5, || format!("{}, ", any.sql)) } else { String::new() };
            Some(format!("{name}({distinct}{value}{more} ORDER BY {lead}{value}{})", self.direction()))
        };
        let number = self.column_like(&scope.columns, self.pick(&[Money, Small])).map_or(Small, |column| column.kind);
        // `@` is where the call goes.
        let (call, form) = match (kind.family(), self.between(0, 9)) {
            (Small, 0..=2) if kind == Small => (Some("count(*)".to_owned()), "@"),
            (Small, 3..=5) if kind == Small => (call("count", any.kind), "@"),
            (Small, 6..=7) if kind == Small => (call("sum", Small), "(@ % 1000)::int"),
            (Money, 0..=4) => (call("sum", Money), "@"),
            (Money, 5..=6) => (call("avg", number), "round(@, 2)"),
            (Bool, _) => (call(self.pick(&["bool_and", "bool_or", "every"]), Bool), "@"),
            (Word | Name | Email, 0..=2) => (ordered("string_agg", kind, ", ','"), "@"),
            (Tags, 0..=6) => (ordered("array_agg", Word, ""), "@"),
            (Loose, 0..=3) => (call("avg", number), "@"),
            (Loose, 4..=6) => (call("sum", number), "@"),
            (Loose, 7) => (call(self.pick(&["stddev", "var_pop"]), number), "@"),
            (Loose, 8) => (ordered(self.pick(&["array_agg", "jsonb_agg"]), number, ""), "@"),
            (Loose, _) => (call(self.pick(&["sum", "avg"]), Span), "@"),
            (_, choice) if choice == 9 || !kind.has_min_and_max() => {
                let name = self.pick(&["mode()", "percentile_disc(0.5)"]);
                (argument(kind).map(|value| format!("{name} WITHIN GROUP (ORDER BY {value})")), "@")
            }
            _ => (call(self.pick(&["min", "max"]), kind), "@"),
        };
        // A filter that mentions only outer columns would hand `count(*)` to the outer query.
        let may_filter = scope.outer.is_empty() || call.as_deref() != Some("count(*)");
        let filter =
            self.maybe(if may_filter { 0.15 } else { 0.0 }, || format!(" FILTER (WHERE {})", self.predicate(scope, 1)));
        Some(Column::computed(form.replace('@', &(call? + &filter)), kind))
    }

    /// `unique` tells any two rows apart. Without it, only functions that treat peers alike are used.
    pub fn window(&self, scope: &Scope, unique: Option<&[Column]>) -> Option<Column> {
        let Column { sql: value, kind, .. } = self.any(scope.columns.iter())?.clone();
        let partition = self.maybe(0.65, || {
            let user = self.column_like(&scope.columns, UserId).filter(|_| self.chance(0.5));
            format!("PARTITION BY {} ", user.unwrap_or_else(|| self.subject(scope)).sql)
        });
        let mut order = format!("ORDER BY {}{}", self.subject(scope).sql, self.direction());
        let unique = unique.filter(|columns| !columns.is_empty() && self.chance(0.6));
        if let Some(columns) = unique {
            order += &format!(", {}", list(columns));
        }
        let frame = self.maybe(0.4, || {
            let unit = if unique.is_some() { "ROWS" } else { "GROUPS" };
            let bounds = self.pick(&["2 PRECEDING AND CURRENT ROW", "1 PRECEDING AND 1 FOLLOWING"]);
            format!(" {unit} BETWEEN {bounds}{}", self.pick(&["", "", " EXCLUDE CURRENT ROW", " EXCLUDE TIES"]))
        });
        let (call, kind) = match self.between(0, 7) {
            0 | 1 if unique.is_some() => (self.pick(&["row_number()", "row_number()", "ntile(3)"]).to_owned(), Small),
            2 | 3 if unique.is_some() => {
                (format!("{}({value})", self.pick(&["lag", "lead", "first_value", "last_value"])), kind)
            }
            0 | 4 => (self.pick(&["rank()", "dense_rank()"]).to_owned(), Small),
            1 | 5 => return Some(Column::computed(format!("count({value}) OVER ({})", partition.trim_end()), Small)),
            _ if kind == Money => (format!("sum({value})"), Money),
            _ if kind.has_min_and_max() => (format!("{}({value})", self.pick(&["min", "max"])), kind),
            _ => ("count(*)".to_owned(), Small),
        };
        Some(Column::computed(format!("{call} OVER ({partition}{order}{frame})"), kind))
    }

    pub fn direction(&self) -> &'static str {
        self.pick(&["", "", "", " DESC", " DESC", " NULLS FIRST", " DESC NULLS LAST"])
    }
}
