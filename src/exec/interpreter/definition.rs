//! A function as `keyway.definition` gives it.

use serde::Deserialize;

use super::evaluate::Type;
use crate::error::{Error, Result, field};
use crate::exec::{Context, Statement, StatementRun, description_in};
use crate::sql::program::site::Site;
use crate::sql::program::{Obstacle, Step, read_plpgsql, read_sql};
use crate::wire::oid;
use crate::wire::request::Value;

pub struct Definition {
    pub name: String,
    pub arguments: Vec<Argument>,
    pub returns: Returns,
    pub is_strict: bool,
    pub is_volatile: bool,
    pub is_sql: bool,
    pub body: Step,
}

#[derive(Deserialize)]
pub struct Argument {
    pub name: String,
    pub type_sql: String,
    pub default: Option<String>,
    pub is_input: bool,
    pub is_output: bool,
}

pub enum Returns {
    Value(Type),
    /// A set, or several output arguments. `whole` is the type of a row, unless it has none.
    Rows {
        columns: Vec<(String, Type)>,
        is_set: bool,
        whole: Option<Type>,
    },
}

#[derive(Deserialize)]
struct Stored {
    arguments: Vec<Argument>,
    result: String,
    is_strict: bool,
    is_sql: bool,
    source: String,
    obstacle: Option<Obstacle>,
}

impl Definition {
    pub async fn read(
        run: &mut StatementRun<'_>,
        site: &Site<'_>,
        context: &Context,
    ) -> Result<Result<Self, Obstacle>> {
        let (function, machine) = (site.function, run.join_any(context).await?);
        let sql = format!("SELECT keyway.definition($1, $2, {})", site.arguments.len());
        let reply = run.ask(machine, &sql, &[Value::text(&function.schema), Value::text(&function.name)]).await;
        let reply = reply.map_err(|error| error.without(field::CONTEXT))?;
        let stored: Stored = serde_json::from_str(reply.text(0, 0).unwrap_or_default())
            .map_err(|error| Error::internal(format!("a function's definition can't be read: {error}")))?;
        let outputs: Vec<&Argument> = stored.arguments.iter().filter(|own| own.is_output).collect();
        let is_rows = function.returns_set || outputs.len() > 1;
        if let Some(obstacle) = stored
            .obstacle
            .or_else(|| (is_rows && !site.is_in_from).then(|| "rows as its result outside FROM".to_owned()))
        {
            return Ok(Err(obstacle));
        }
        let result = Type::of(run, &stored.result).await?;
        let body = if stored.is_sql {
            read_sql(&stored.source, result.oid != oid::VOID)
        } else {
            read_plpgsql(&stored.source)
        };
        let mut columns = Vec::new();
        if result.is_row && outputs.len() < 2 {
            let fields = Statement::unnamed(format!("SELECT ({}).*", result.null_sql()).into(), Default::default());
            let fields = description_in(run, &fields, context).await?;
            let column = |own| {
                Type::of_field(own, context).map(|column| (String::from_utf8_lossy(&own.name).into_owned(), column))
            };
            columns = fields.fields.iter().flatten().map(column).collect::<Result<_>>()?;
        } else if outputs.is_empty() {
            columns.push((String::new(), result.clone()));
        } else {
            for own in &outputs {
                columns.push((own.name.clone(), Type::of(run, &own.type_sql).await?));
            }
        }
        // The name of a lone output argument is that of the column.
        let is_named = outputs.len() == 1 && site.is_in_from;
        let whole = Some(result.clone()).filter(|_| outputs.len() < 2);
        let returns = if is_rows || is_named {
            Returns::Rows { columns, is_set: function.returns_set, whole }
        } else {
            Returns::Value(result)
        };
        let Stored { arguments, is_strict, is_sql, .. } = stored;
        Ok(body.map(|body| Self {
            name: function.name.clone(),
            arguments,
            returns,
            is_strict,
            is_volatile: function.volatile,
            is_sql,
            body,
        }))
    }

    pub fn inputs(&self) -> impl Iterator<Item = &Argument> {
        self.arguments.iter().filter(|own| own.is_input)
    }
}
