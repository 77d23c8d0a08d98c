//! A batch whose rows have conflicts on different machines is run a row at a time, in its order.

use std::collections::{HashSet, VecDeque};
use std::ops::Range;

use itertools::Itertools;

use crate::error::{Error, Result, code, field};
use crate::exec::budget::{Budget, ROW_OVERHEAD};
use crate::exec::{Call, Fetch, Job, Outcome, Statement, StatementRun, Stream, description_in, execute_query};
use crate::placement::MachineSet;
use crate::placement::schema::Trait;
use crate::sql::quote;
use crate::sql::text::Text;
use crate::wire::request::Arguments;
use crate::wire::response::Tag;
use crate::wire::row;

/// The parts of an `INSERT ... VALUES`, as bytes of its text.
pub struct Batch {
    rows: Vec<Range<usize>>,
    /// What to add so that it also returns the primary key, if it may update.
    identity: String,
}

impl Batch {
    pub fn of(job: &Job<'_>) -> Option<Self> {
        let text = Text::from_bytes(&job.call.statement.sql, job.context.standard_strings).ok()?;
        let table = job.context.names().relation(&text.qualified_name(text.after(0, "insert into")?)?.0)?;
        let (start, end) = (text.find(0, "values")? + 1, text.find(0, "on conflict")?);
        let tokens = text.level(start).take_while(|&at| at < end).filter(|&at| !text.is(at, ",")).collect_vec();
        let rows = tokens.iter().map(|&at| text.span(at..text.step(at))).collect_vec();
        let (key, updates) = (
            table.primary_key.iter().map(|&at| quote::name(&table.columns[at].name)),
            text.find(end, "do update").is_some(),
        );
        let identity = match (updates, text.find(end, "returning")) {
            (false, _) => String::new(),
            (true, Some(_)) => format!(", {}", key.format(", ")),
            (true, None) => format!(" RETURNING {}", key.format(", ")),
        };
        // A later row would see what an earlier one has done, and an earlier one can't point to a later.
        // A row that a WHERE passes over doesn't show whether an earlier one has written it, which is an error.
        let is_apart = !(start..text.len()).any(|at| text.is(at, "select"))
            && text.find(end, "do update").is_none_or(|at| text.find(at, "where").is_none())
            && !table.fires.iter().any(|own| own.is_statement);
        let is_plain =
            rows.len() > 1 && tokens.iter().all(|&at| text.is(at, "(")) && !(updates && table.primary_key.is_empty());
        (is_apart && is_plain && !table.has(Trait::PointsToItself)).then_some(Self { rows, identity })
    }

    pub async fn run(&self, run: &mut StatementRun<'_>, job: &Job<'_>) -> Result<Stream> {
        let description = description_in(run, job.call.statement, job.context).await?;
        let (shown, given) = (description.column_types().count(), job.call.arguments.cloned().unwrap_or_default());
        let sql = Text::from_bytes(&job.call.statement.sql, job.context.standard_strings)
            .map(|text| &text.sql[..text.span(0..text.len()).end])?;
        let (head, tail) = (&sql[..self.rows[0].start], &sql[self.rows.last().map_or(0, |own| own.end)..]);
        let (mut rows, mut seen, mut count, mut budget) = (VecDeque::new(), HashSet::new(), 0, Budget::new(run.worker));
        for own in &self.rows {
            let one = format!("{head}{}{tail}{}", &sql[own.clone()], self.identity);
            let statement = Statement::unnamed(one.into(), description.parameters[..].into());
            let width = description_in(run, &statement, job.context).await?.column_types().count();
            let formats = (0..width).map(|at| at < shown && given.results().is_binary(at)).collect_vec();
            let arguments = Arguments::new(&given.values().collect_vec(), &formats)?;
            let call = Call {
                statement: &statement,
                arguments: Some(&arguments),
                describe: None,
                fetch: Fetch::All,
                last: false,
            };
            let mut inner = StatementRun::new(run.worker, run.client, run.env, run.txn);
            let done = inner.buffering(async |inner| Box::pin(execute_query(inner, call)).await).await;
            let (outcome, buffered) = done.map_err(|error| error.without(field::POSITION))?;
            count += if let Outcome::Done(tag) = outcome { tag.rows() } else { 0 };
            for body in buffered.rows {
                budget.spend(body.len() + ROW_OVERHEAD, 0)?;
                let identity = row::fields(&body).skip(shown).map(|own| own.map(<[u8]>::to_vec)).collect_vec();
                if !identity.is_empty() && !seen.insert(identity) {
                    return Err(Error::new(
                        code::CARDINALITY_VIOLATION,
                        "ON CONFLICT DO UPDATE command cannot affect row a second time",
                    ));
                }
                rows.extend((shown > 0).then(|| row::prefix(&body, shown)));
            }
        }
        let empty = Stream::new(MachineSet::EMPTY, Vec::new(), &job.context.snapshot, budget);
        Ok(empty.holding(rows, Tag::counted("INSERT 0", count)))
    }
}
