//! One call's variables, and the statements that read them.

use itertools::Itertools;

use super::cannot_interpret;
use super::evaluate::{Datum, Parameters, Rows, Type, query};
use crate::error::{Error, Result, code};
use crate::exec::{Context, StatementRun};
use crate::plan::names_a_column;
use crate::sql::command::Level;
use crate::sql::from::{defines_cte, has_alias, table_places};
use crate::sql::program::variables::{Place, Reference, names_a_table, references};
use crate::sql::quote;
use crate::sql::session::replace;
use crate::sql::text::Text;
use crate::wire::oid;

pub struct Variable {
    /// An argument also has its `$n`.
    pub names: Vec<String>,
    pub value: Held,
}

pub enum Held {
    Typed(Type, Datum),
    /// It has the columns of the row that it was last given.
    Record(Vec<(String, Datum)>),
}

/// A trigger's table of old or new rows.
pub struct Transition {
    pub name: String,
    pub row_type: String,
    /// An array of them.
    pub rows: Datum,
}

pub struct Frame {
    /// The function's name, which may qualify its arguments.
    pub label: String,
    /// Later ones hide earlier ones.
    pub variables: Vec<Variable>,
    pub transitions: Vec<Transition>,
    pub row_count: u64,
    /// How many statements may still read tables, for a function whose statements must share a snapshot.
    pub reads_left: Option<u8>,
    pub depth: usize,
}

impl Held {
    pub fn builtin(sql: &str, oid: u32, bytes: &[u8]) -> Self {
        Self::Typed(Type::builtin(sql, oid), Datum::new(oid, Some(bytes)))
    }

    pub fn null(own: Type) -> Self {
        let null = Datum::new(own.oid, None);
        Self::Typed(own, null)
    }
}

impl Frame {
    /// It starts with FOUND.
    pub fn of_block(depth: usize) -> Self {
        let found = Variable { names: vec!["found".to_owned()], value: Held::builtin("boolean", oid::BOOL, &[0]) };
        Self {
            label: String::new(),
            variables: vec![found],
            transitions: Vec::new(),
            row_count: 0,
            reads_left: None,
            depth,
        }
    }

    pub fn set_found(&mut self, is_found: bool) {
        self.variables[0].value = Held::builtin("boolean", oid::BOOL, &[is_found.into()]);
    }

    pub fn position(&self, name: &str) -> Option<usize> {
        self.variables.iter().rposition(|own| own.names.iter().any(|own| own == name))
    }

    pub fn variable(&mut self, name: &str) -> Result<&mut Held> {
        let unknown = || Error::new(code::SYNTAX_ERROR, format!("\"{name}\" is not a known variable"));
        self.position(name).map(|at| &mut self.variables[at].value).ok_or_else(unknown)
    }

    /// Nothing, if it is a table's column after all.
    fn value_sql(&self, path: &[String], parameters: &mut Parameters) -> Result<Option<String>> {
        let (name, fields) = match path {
            [label, name, fields @ ..] if *label == self.label && self.position(label).is_none() => {
                if self.position(name) != self.variables.iter().position(|own| own.names.contains(name)) {
                    return Err(cannot_interpret(format!("a variable that hides argument \"{name}\"")));
                }
                (name, fields)
            }
            [name, fields @ ..] => (name, fields),
            [] => return Ok(None),
        };
        let Some(at) = self.position(name) else { return Ok(None) };
        let field_sql = |field: &String| if field == "*" { "*".to_owned() } else { quote::name(field) };
        Ok(match (&self.variables[at].value, fields) {
            (Held::Typed(own, datum), []) => Some(format!("CAST({} AS {})", parameters.add(datum.clone()), own.sql)),
            (Held::Typed(own, datum), [field]) if own.is_row => {
                Some(format!("({}).{}", parameters.add(datum.clone()), field_sql(field)))
            }
            (Held::Record(columns), []) if !columns.is_empty() => {
                let items = columns
                    .iter()
                    .map(|(name, datum)| format!("{} AS {}", parameters.add(datum.clone()), quote::name(name)));
                Some(format!("(SELECT \"keyway: row\" FROM (SELECT {}) \"keyway: row\")", items.format(", ")))
            }
            (Held::Record(columns), [field]) if field != "*" && !columns.is_empty() => {
                columns.iter().find(|(name, _)| name == field).map(|(_, datum)| parameters.add(datum.clone()))
            }
            (Held::Record(_), _) => {
                return Err(cannot_interpret(format!("a use of record \"{name}\" before it is set, or with *")));
            }
            (Held::Typed(..), _) => None,
        })
    }

    /// The statement with parameters for its variables.
    fn substitute(&self, sql: &str, context: &Context, max_depth: usize) -> Result<(String, Parameters)> {
        let (text, mut parameters, mut replacements) = (Text::new(sql, true), Parameters::default(), Vec::new());
        if text.mentions("statement_timestamp") {
            return Err(cannot_interpret("a call of statement_timestamp".to_owned()));
        }
        // GROUP BY knows an expression again only if it has the same parameters.
        let mut known: Vec<(Vec<String>, String)> = Vec::new();
        let mut bare = Vec::new();
        for Reference { tokens, path, place } in
            references(&text, context.names(), |name| name == self.label || self.position(name).is_some())
        {
            let earlier = known.iter().find(|(own, _)| *own == path).map(|(_, value)| value.clone());
            let Some(value) = earlier.map_or_else(|| self.value_sql(&path, &mut parameters), |own| Ok(Some(own)))?
            else {
                continue;
            };
            if path.len() > 1 && names_a_table(&text, &path[0]) {
                return Err(cannot_interpret(format!("a name, \"{}\", that may be a variable or a table", path[0])));
            }
            if place == Place::Ordering {
                return Err(cannot_interpret(format!("an ORDER BY or GROUP BY of variable \"{}\"", path[0])));
            }
            bare.extend((path.len() == 1).then_some(replacements.len()));
            let name = path.last().filter(|name| *name != "*" && !name.starts_with('$')).map(|name| quote::name(name));
            let own = match (place, name) {
                (Place::Column, Some(name)) => format!("{value} AS {name}"),
                (Place::WithinColumn, Some(name)) => format!("(SELECT {value} AS {name})"),
                _ if text.is(tokens.end, "[") => format!("({value})"),
                _ => value.clone(),
            };
            replacements.push((tokens, own));
            known.push((path, value));
        }
        for at in table_places(&text).into_iter().filter(|&at| !text.is_any(at + 1, &[".", "("])) {
            let is_named =
                |own: &&Transition| text.name(at).is_some_and(|name| name == own.name && !defines_cte(&text, &name));
            let Some(Transition { row_type, rows, .. }) = self.transitions.iter().find(is_named) else { continue };
            let alias = if has_alias(&text, at + 1) { "" } else { text.at(at) };
            replacements.push((
                at..at + 1,
                format!("pg_catalog.unnest(CAST({} AS {row_type}[])) {alias}", parameters.add(rows.clone())),
            ));
        }
        if let Some(name) = names_a_column(&text, &replacements, &bare, context.names(), max_depth) {
            return Err(cannot_interpret(format!("a name, \"{name}\", that may be a variable or a column")));
        }
        Ok((replace(&text, replacements), parameters))
    }

    pub async fn query(&mut self, run: &mut StatementRun<'_>, sql: &str, is_binary: bool) -> Result<Rows> {
        let context = run.context().await?;
        let (sql, parameters) = self.substitute(sql, &context, run.worker.config().limits.max_nesting_depth)?;
        if let Some(left) = &mut self.reads_left {
            let effects = context.names().effects(&Text::new(&sql, true));
            let reads = u8::from(!effects.tables.is_empty() && run.level(&context) < Level::RepeatableRead);
            *left = left
                .checked_sub(reads)
                .filter(|_| effects.tables.iter().all(|own| !own.is_written))
                .ok_or_else(|| cannot_interpret("several queries or a write, though it isn't VOLATILE".to_owned()))?;
        }
        query(run, sql, &parameters, is_binary, self.depth).await
    }

    /// An expression's value: as it would be assigned to the type, or with none, as text.
    pub async fn evaluate(
        &mut self,
        run: &mut StatementRun<'_>,
        expression: &str,
        wanted: Option<&Type>,
    ) -> Result<Datum> {
        // It may go on as a query does.
        let is_query = Text::new(expression, true).find(0, "from").is_some();
        let value = if is_query { format!("(SELECT {expression})") } else { format!("({expression})") };
        let sql = format!("SELECT {}", wanted.map_or(Ok(value.clone()), |own| own.assigned_sql(&value))?);
        let Rows { mut rows, .. } = self.query(run, &sql, wanted.is_some()).await?;
        if rows.len() > 1 {
            return Err(Error::new(code::CARDINALITY_VIOLATION, "query returned more than one row"));
        }
        Ok(rows
            .pop()
            .and_then(|mut row| row.pop())
            .unwrap_or_else(|| Datum::new(wanted.map_or(oid::TEXT, |own| own.oid), None)))
    }

    /// A row's columns, as values of these types. One row type takes them all.
    pub async fn convert(
        &self,
        run: &mut StatementRun<'_>,
        row: Vec<Datum>,
        types: &[&Type],
        fills_row: bool,
    ) -> Result<Vec<Datum>> {
        let mut parameters = Parameters::default();
        let mut values = row.into_iter().map(|datum| parameters.add(datum)).collect_vec();
        if fills_row {
            values = vec![format!("ROW({})", values.join(", "))];
        }
        let casts = types
            .iter()
            .zip(values.iter().map(String::as_str).chain(std::iter::repeat("NULL")))
            .map(|(own, value)| own.assigned_sql(value));
        let sql = format!("SELECT {}", casts.collect::<Result<Vec<_>>>()?.join(", "));
        Ok(query(run, sql, &parameters, true, self.depth).await?.rows.pop().unwrap_or_default())
    }

    /// As INTO does. No row gives nulls.
    pub async fn store(
        &mut self,
        run: &mut StatementRun<'_>,
        targets: &[String],
        columns: &[(String, u32)],
        row: Option<Vec<Datum>>,
    ) -> Result<()> {
        let row = row.unwrap_or_else(|| columns.iter().map(|(_, oid)| Datum::new(*oid, None)).collect());
        let mut types = Vec::new();
        for target in targets {
            match self.variable(target)? {
                Held::Typed(own, _) => types.push(own.clone()),
                Held::Record(fields) => {
                    *fields = columns.iter().map(|(name, _)| name.clone()).zip(row).collect();
                    return Ok(());
                }
            }
        }
        let values = self.convert(run, row, &types.iter().collect_vec(), types[0].is_row).await?;
        for ((target, own), value) in targets.iter().zip(types).zip(values) {
            *self.variable(target)? = Held::Typed(own, value);
        }
        Ok(())
    }
}
