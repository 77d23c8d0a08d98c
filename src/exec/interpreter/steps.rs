//! A program's control flow.

use itertools::Itertools;

use super::cannot_interpret;
use super::definition::{Definition, Returns};
use super::evaluate::{Datum, MAX_VALUES, Parameters, Rows, Type, query, too_many_values};
use super::frame::{Frame, Held, Variable};
use crate::error::{Error, Result, code, field};
use crate::exec::StatementRun;
use crate::exec::budget::Budget;
use crate::sql::program::{Declaration, Step};
use crate::sql::quote;
use crate::sql::text::Text;
use crate::wire::oid;
use crate::wire::request::Value;

#[derive(PartialEq, Eq)]
enum Flow {
    Next,
    Exit,
    Continue,
    Return,
}

struct Activation<'a> {
    frame: &'a mut Frame,
    /// Absent for a DO block or a trigger.
    definition: Option<&'a Definition>,
    /// The positions of the output arguments among the variables.
    outputs: Vec<usize>,
    rows: Vec<Vec<Datum>>,
    budget: Budget,
}

/// Gives whether it ended with RETURN.
pub async fn run_block(run: &mut StatementRun<'_>, frame: &mut Frame, body: &Step) -> Result<bool> {
    let budget = Budget::new(run.worker);
    Activation { frame, definition: None, outputs: Vec::new(), rows: Vec::new(), budget }
        .step(run, body)
        .await
        .map(|flow| flow == Flow::Return)
}

/// Gives its result, with the columns that `Returns` has.
pub async fn run_function(
    run: &mut StatementRun<'_>,
    definition: &Definition,
    given: Vec<Datum>,
    depth: usize,
) -> Result<Vec<Vec<Datum>>> {
    let is_skipped = definition.is_strict && given.iter().any(|own| own.bytes.is_none());
    let reads_left = (!definition.is_volatile).then_some(1);
    let mut frame = Frame { label: definition.name.clone(), reads_left, ..Frame::of_block(depth) };
    let (mut given, mut outputs) = (given.into_iter(), Vec::new());
    if definition.is_sql {
        frame.variables[0].names.clear();
    }
    // A body in SQL sees only its inputs.
    for (argument, number) in definition.arguments.iter().filter(|own| own.is_input || !definition.is_sql).zip(1..) {
        let own = Type::of(run, &argument.type_sql).await?;
        let value = argument.is_input.then(|| given.next()).flatten().unwrap_or_else(|| Datum::new(own.oid, None));
        outputs.extend((argument.is_output && !definition.is_sql).then_some(frame.variables.len()));
        frame.variables.push(Variable {
            names: vec![argument.name.clone(), format!("${number}")],
            value: Held::Typed(own, value),
        });
    }
    let mut call = Activation {
        frame: &mut frame,
        definition: Some(definition),
        outputs,
        rows: Vec::new(),
        budget: Budget::new(run.worker),
    };
    let has_returned = is_skipped || call.step(run, &definition.body).await? == Flow::Return;
    let nulls = match &definition.returns {
        Returns::Rows { is_set: true, .. } => return Ok(call.rows),
        Returns::Rows { columns, .. } => columns.iter().map(|(_, own)| Datum::new(own.oid, None)).collect(),
        Returns::Value(own) => {
            vec![Datum::new(own.oid, (own.oid == oid::VOID && !is_skipped && !definition.is_sql).then_some(b""))]
        }
    };
    if !is_skipped && !call.outputs.is_empty() {
        call.give(run, None).await?;
    } else if !has_returned && !definition.is_sql && nulls[0].oid != oid::VOID {
        return Err(Error::new(code::NO_RETURN, "control reached end of function without RETURN"));
    }
    Ok(if call.rows.is_empty() { vec![nulls] } else { call.rows })
}

/// Postgres stops a query once it has the rows that INTO needs, and so locks no others.
fn limited(sql: &str, rows: usize) -> String {
    let text = Text::new(sql, true);
    let is_whole = text.level(0).any(|at| {
        text.is_any(at, &["limit", "fetch", "insert", "delete", "merge", "call"])
            || text.is(at, "update") && !text.follows(at, &["for", "key"])
    });
    if is_whole || text.is(0, "(") { sql.to_owned() } else { format!("{sql} LIMIT {rows}") }
}

async fn declared_type(run: &mut StatementRun<'_>, frame: &mut Frame, sql: &str) -> Result<Held> {
    let text = Text::new(sql, true);
    let copied = text.qualified_name(0).filter(|(_, end)| text.after(*end, "% type") == Some(text.len()));
    let sql = match copied.as_ref().and_then(|(name, _)| name.split_last()) {
        _ if text.len() == 1 && text.is(0, "record") => return Ok(Held::Record(Vec::new())),
        None if text.after(text.len().max(2) - 2, "% rowtype").is_some() => text.slice(0..text.len() - 2).to_owned(),
        None => sql.to_owned(),
        Some((name, [])) => match frame.variable(name)? {
            Held::Typed(own, _) => own.sql.clone(),
            Held::Record(_) => return Ok(Held::Record(Vec::new())),
        },
        Some((column, table)) => {
            let (context, table) = (run.context().await?, quote::qualified(table));
            let machine = run.join_any(&context).await?;
            let reply = run
                .ask(machine, "SELECT keyway.column_type($1, $2)", &[Value::text(&table), Value::text(column)])
                .await?;
            reply.text(0, 0).ok_or_else(|| cannot_interpret(format!("a variable of type {sql}")))?.to_owned()
        }
    };
    Type::of(run, &sql).await.map(Held::null)
}

impl Activation<'_> {
    async fn steps(&mut self, run: &mut StatementRun<'_>, steps: &[Step]) -> Result<Flow> {
        for step in steps {
            match Box::pin(self.step(run, step)).await? {
                Flow::Next => {}
                flow => return Ok(flow),
            }
        }
        Ok(Flow::Next)
    }

    /// One turn of a loop. Gives what follows the loop, if it ends.
    async fn turn(&mut self, run: &mut StatementRun<'_>, body: &[Step]) -> Result<Option<Flow>> {
        Ok(match self.steps(run, body).await? {
            Flow::Next | Flow::Continue => None,
            Flow::Exit => Some(Flow::Next),
            Flow::Return => Some(Flow::Return),
        })
    }

    async fn builtin(&mut self, run: &mut StatementRun<'_>, expression: &str, sql: &str, oid: u32) -> Result<Datum> {
        self.frame.evaluate(run, expression, Some(&Type::builtin(sql, oid))).await
    }

    async fn holds(&mut self, run: &mut StatementRun<'_>, condition: Option<&str>) -> Result<bool> {
        let Some(condition) = condition else { return Ok(true) };
        Ok(self.builtin(run, condition, "boolean", oid::BOOL).await?.bytes.as_deref() == Some(&[1]))
    }

    async fn step(&mut self, run: &mut StatementRun<'_>, step: &Step) -> Result<Flow> {
        match step {
            Step::Block(declarations, steps) => return self.block(run, declarations, steps).await,
            Step::Assign { target, value } => self.assign(run, target, value).await?,
            Step::If(branches) => {
                for (condition, steps) in branches {
                    if self.holds(run, condition.as_deref()).await? {
                        return self.steps(run, steps).await;
                    }
                }
            }
            // Even with no condition it asks a machine, which is when a cancel or a timeout is noticed.
            Step::While(condition, body) => {
                while self.holds(run, Some(condition.as_deref().unwrap_or("true"))).await? {
                    if let Some(flow) = self.turn(run, body).await? {
                        return Ok(flow);
                    }
                }
            }
            Step::Count { counter, bounds, body } => return self.count(run, counter, bounds, body).await,
            Step::ForRows { targets, query, body } => return self.for_rows(run, targets, query, body).await,
            Step::Exit => return Ok(Flow::Exit),
            Step::Continue => return Ok(Flow::Continue),
            Step::Return(None) => return Ok(Flow::Return),
            // Postgres ignores what a statement-level trigger returns.
            Step::Return(_) if self.definition.is_none() => return Ok(Flow::Return),
            Step::Return(Some(value)) => return self.give(run, Some(value)).await.map(|()| Flow::Return),
            Step::ReturnNext(value) => self.give(run, value.as_deref()).await?,
            Step::ReturnQuery(sql) => self.give_rows(run, sql).await?,
            Step::Result(sql) => self.give_result(run, sql).await?,
            Step::Perform(sql) => drop(self.statement(run, sql).await?),
            Step::Query { sql, targets, is_strict } => self.query_into(run, sql, targets, *is_strict).await?,
            Step::RowCount(target) => {
                self.assign(run, target, &format!("CAST({} AS bigint)", self.frame.row_count)).await?
            }
            Step::Raise(pieces, values) => self.raise(run, pieces, values).await?,
        }
        Ok(Flow::Next)
    }

    async fn block(
        &mut self,
        run: &mut StatementRun<'_>,
        declarations: &[Declaration],
        steps: &[Step],
    ) -> Result<Flow> {
        let outer = self.frame.variables.len();
        for Declaration { name, type_sql, value } in declarations {
            let held = match (declared_type(run, self.frame, type_sql).await?, value) {
                (Held::Typed(own, _), Some(value)) => {
                    let value = self.frame.evaluate(run, value, Some(&own)).await?;
                    Held::Typed(own, value)
                }
                (Held::Record(_), Some(_)) => return Err(cannot_interpret("an assignment to a record".to_owned())),
                // A domain may forbid the null.
                (Held::Typed(own, _), None) => {
                    let null = format!("SELECT CAST(NULL AS {})", own.sql);
                    query(run, null, &Parameters::default(), false, self.frame.depth).await.map(|_| Held::null(own))?
                }
                (record, None) => record,
            };
            self.frame.variables.push(Variable { names: vec![name.clone()], value: held });
        }
        self.steps(run, steps).await.inspect(|_| self.frame.variables.truncate(outer))
    }

    async fn assign(&mut self, run: &mut StatementRun<'_>, target: &str, value: &str) -> Result<()> {
        let Held::Typed(own, _) = self.frame.variable(target)? else {
            return Err(cannot_interpret("an assignment to a record".to_owned()));
        };
        let own = own.clone();
        let value = self.frame.evaluate(run, value, Some(&own)).await?;
        self.frame.variable(target).map(|held| *held = Held::Typed(own, value))
    }

    async fn count(
        &mut self,
        run: &mut StatementRun<'_>,
        counter: &str,
        bounds: &[String; 2],
        body: &[Step],
    ) -> Result<Flow> {
        let mut numbers = [0; 2];
        for (number, bound) in numbers.iter_mut().zip(bounds) {
            let bytes =
                self.builtin(run, bound, "integer", oid::INT4).await?.bytes.and_then(|own| own[..].try_into().ok());
            *number = i32::from_be_bytes(
                bytes.ok_or_else(|| Error::new(code::NULL_NOT_ALLOWED, "bound of FOR loop cannot be null"))?,
            );
        }
        let mut end = None;
        for number in numbers[0]..=numbers[1] {
            run.client.rest_for(std::time::Duration::ZERO).await?;
            let value = Held::builtin("integer", oid::INT4, &number.to_be_bytes());
            self.frame.variables.push(Variable { names: vec![counter.to_owned()], value });
            end = self.turn(run, body).await?;
            self.frame.variables.pop();
            if end.is_some() {
                break;
            }
        }
        self.frame.set_found(numbers[0] <= numbers[1]);
        Ok(end.unwrap_or(Flow::Next))
    }

    async fn for_rows(
        &mut self,
        run: &mut StatementRun<'_>,
        targets: &[String],
        sql: &str,
        body: &[Step],
    ) -> Result<Flow> {
        let Rows { columns, rows, .. } = self.frame.query(run, sql, true).await?;
        let (columns, is_found, mut end) = (columns.unwrap_or_default(), !rows.is_empty(), None);
        let size = rows.iter().flatten().map(size_of_datum).sum();
        self.budget.spend(size, 0)?;
        if !is_found {
            self.frame.store(run, targets, &columns, None).await?;
        }
        for row in rows {
            self.frame.store(run, targets, &columns, Some(row)).await?;
            end = self.turn(run, body).await?;
            if end.is_some() {
                break;
            }
        }
        self.budget.refund(size);
        self.frame.set_found(is_found);
        Ok(end.unwrap_or(Flow::Next))
    }

    /// One that sets FOUND and ROW_COUNT.
    async fn statement(&mut self, run: &mut StatementRun<'_>, sql: &str) -> Result<Rows> {
        let rows = self.frame.query(run, sql, true).await?;
        if !Text::new(sql, true).is(0, "call") {
            self.frame.row_count = rows.count;
            self.frame.set_found(rows.count > 0);
        }
        Ok(rows)
    }

    async fn query_into(
        &mut self,
        run: &mut StatementRun<'_>,
        sql: &str,
        targets: &[String],
        is_strict: bool,
    ) -> Result<()> {
        let own = if targets.is_empty() { sql.to_owned() } else { limited(sql, 1 + usize::from(is_strict)) };
        let Rows { columns, mut rows, .. } = self.statement(run, &own).await?;
        let is_write = ["insert", "update", "delete", "merge"].into_iter().any(|verb| {
            let text = Text::new(sql, true);
            text.find(0, verb).is_some_and(|at| !text.follows(at, &["for", "key"]))
        });
        let columns = match (columns, targets.is_empty()) {
            (None, true) => return Ok(()),
            (Some(_), true) if Text::new(sql, true).is(0, "call") => {
                return Err(cannot_interpret("a CALL with output arguments".to_owned()));
            }
            (Some(_), true) => return Err(Error::new(code::SYNTAX_ERROR, "query has no destination for result data")),
            (None, false) => {
                return Err(Error::new(code::SYNTAX_ERROR, "INTO used with a command that cannot return data"));
            }
            (Some(columns), false) => columns,
        };
        match rows.len() {
            0 if is_strict => return Err(Error::new(code::NO_DATA_FOUND, "query returned no rows")),
            2.. if is_strict || is_write => {
                return Err(Error::new(code::TOO_MANY_ROWS, "query returned more than one row"));
            }
            _ => rows.truncate(1),
        }
        self.frame.row_count = rows.len() as u64;
        self.frame.store(run, targets, &columns, rows.pop()).await
    }

    fn returns(&self) -> Result<&Returns> {
        self.definition
            .map(|own| &own.returns)
            .ok_or_else(|| Error::new(code::DATATYPE_MISMATCH, "a DO block can't return a value"))
    }

    /// Adds a value to the result, or with none the output arguments.
    async fn give(&mut self, run: &mut StatementRun<'_>, value: Option<&str>) -> Result<()> {
        let row = match (self.returns()?, value) {
            (Returns::Value(own) | Returns::Rows { whole: Some(own), .. }, Some(value)) => {
                let own = own.clone();
                vec![self.frame.evaluate(run, value, Some(&own)).await?]
            }
            _ => self
                .outputs
                .iter()
                .filter_map(|&at| match &self.frame.variables[at].value {
                    Held::Typed(_, datum) => Some(datum.clone()),
                    Held::Record(_) => None,
                })
                .collect(),
        };
        self.give_whole(run, row).await
    }

    /// A set of a row type is kept as its columns.
    async fn give_whole(&mut self, run: &mut StatementRun<'_>, mut row: Vec<Datum>) -> Result<()> {
        if matches!(self.returns()?, Returns::Rows { whole: Some(own), .. } if own.is_row) {
            let mut parameters = Parameters::default();
            let sql = format!("SELECT ({}).*", row.into_iter().map(|own| parameters.add(own)).join(""));
            row = query(run, sql, &parameters, true, self.frame.depth).await?.rows.pop().unwrap_or_default();
        }
        self.keep(vec![row])
    }

    fn keep(&mut self, rows: Vec<Vec<Datum>>) -> Result<()> {
        self.budget.spend(rows.iter().flatten().map(size_of_datum).sum(), 0)?;
        self.rows.extend(rows);
        if self.rows.len() * self.rows.first().map_or(0, Vec::len) > MAX_VALUES {
            Err(too_many_values())
        } else {
            Ok(())
        }
    }

    async fn give_rows(&mut self, run: &mut StatementRun<'_>, sql: &str) -> Result<()> {
        let Rows { columns: given, rows, .. } = self.statement(run, sql).await?;
        match self.returns()? {
            Returns::Rows { columns, .. }
                if columns.iter().map(|(_, own)| own.oid).eq(given.iter().flatten().map(|(_, oid)| *oid)) =>
            {
                self.keep(rows)
            }
            _ => Err(Error::new(code::DATATYPE_MISMATCH, "structure of query does not match function result type")),
        }
    }

    /// The last statement of a body in SQL, whose columns may need casts, and may be the result's whole row.
    async fn give_result(&mut self, run: &mut StatementRun<'_>, sql: &str) -> Result<()> {
        let (types, whole, is_set) = match self.returns()? {
            Returns::Value(own) => (vec![own.clone()], Some(own.clone()), false),
            Returns::Rows { columns, is_set, whole } => {
                (columns.iter().map(|(_, own)| own.clone()).collect(), whole.clone(), *is_set)
            }
        };
        let Rows { columns, mut rows, .. } =
            self.statement(run, &if is_set { sql.to_owned() } else { limited(sql, 1) }).await?;
        let given = columns.iter().flatten().map(|(_, oid)| *oid).collect_vec();
        rows.truncate(if is_set { usize::MAX } else { 1 });
        if types.iter().all(|own| own.modifier < 0) && types.iter().map(|own| own.oid).eq(given.iter().copied()) {
            return self.keep(rows);
        }
        for row in rows {
            let row = match &whole {
                Some(own) if given == [own.oid] => row,
                Some(own) => self.frame.convert(run, row, &[own], own.is_row).await?,
                None => self.frame.convert(run, row, &types.iter().collect_vec(), false).await?,
            };
            self.give_whole(run, row).await?;
        }
        Ok(())
    }

    /// Postgres formats the message, and knows the conditions' names.
    async fn raise(&mut self, run: &mut StatementRun<'_>, pieces: &[String], values: &[String]) -> Result<()> {
        let mut literals = Vec::new();
        for value in values {
            let text = self.frame.evaluate(run, value, None).await?.bytes;
            literals.push(text.map_or_else(|| "NULL".to_owned(), |own| quote::literal(&String::from_utf8_lossy(&own))));
        }
        let block = format!("BEGIN {}; END", pieces.iter().interleave(&literals).join(" "));
        let context = run.context().await?;
        let machine = run.join_any(&context).await?;
        run.ask(machine, &format!("DO {}", quote::literal(&block)), &[])
            .await
            .map(drop)
            .map_err(|error| error.without(field::CONTEXT))
    }
}

fn size_of_datum(datum: &Datum) -> usize {
    size_of::<Datum>() + datum.bytes.as_ref().map_or(0, |own| own.len())
}
