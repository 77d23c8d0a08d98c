//! The proxy's own cursors, for queries that no one machine can keep open.
//!
//! One that only goes forward, within its transaction, streams from the machines' portals. One that is
//! held or scrolls, or whose effects on several machines can't be left half done, has all its rows gathered when it is declared.

use std::rc::Rc;

use bytes::Bytes;

use crate::error::{Error, Result, code, field};
use crate::exec::{
    Buffered, Call, Cursor, Description, Fetch, Job, Outcome, Source, StatementRun, Stream, deliver, description_in,
    resume, run_for_session,
};
use crate::placement::MachineSet;
use crate::sql::command::{Declare, Motion};
use crate::wire::request::{self, Value};
use crate::wire::response::Tag;
use crate::wire::row;

/// The most rows that a FETCH holds at a time.
const BATCH: u64 = 1000;

pub struct OwnCursor {
    pub description: Rc<Description>,
    /// The format of its rows.
    binary: bool,
    scroll: Option<bool>,
    rows: Rows,
    /// The row that it is on, counted from 1. It may also be just before the first or just after the last.
    position: u64,
}

enum Rows {
    Streaming(Box<Cursor>),
    /// It streamed, and is now past its last row.
    Spent,
    Gathered(Buffered),
}

/// A motion in two parts: going to a position, and then reading so many rows on from it.
struct Walk {
    from: u64,
    rows: u64,
    backward: bool,
}

impl OwnCursor {
    pub fn portal(&self) -> Option<&Cursor> {
        if let Rows::Streaming(portal) = &self.rows { Some(portal) } else { None }
    }

    /// The position after the last row, or the greatest while that is unknown.
    fn end(&self) -> u64 {
        match &self.rows {
            Rows::Streaming(_) => u64::MAX,
            Rows::Spent => self.position,
            Rows::Gathered(buffered) => buffered.rows.len() as u64 + 1,
        }
    }

    fn is_on_row(&self) -> bool {
        (1..self.end()).contains(&self.position)
    }

    fn walk(&self, motion: Motion) -> Result<Walk> {
        let (here, end) = (self.position, self.end());
        let forward = |from: u64, rows| Walk { from: from.min(end), rows, backward: false };
        let to = |row: u64| forward(row.saturating_sub(1), row.min(1));
        let (walk, turns_back) = match motion {
            Motion::Rows(0) | Motion::Relative(0) if self.is_on_row() => (to(here), true),
            Motion::Rows(0) | Motion::Relative(0) => (forward(here, 0), false),
            Motion::Rows(rows) => (Walk { from: here, rows: rows.unsigned_abs(), backward: rows < 0 }, rows < 0),
            Motion::Relative(rows) => (to(here.saturating_add_signed(rows)), rows < 0),
            Motion::Absolute(row @ ..0) => (to(end.saturating_add_signed(row)), true),
            Motion::Absolute(row) => (to(row as u64), here > 0 && row as u64 <= here),
        };
        match (self.scroll, &self.rows) {
            (Some(false), _) if turns_back => Err(Error::new(code::WRONG_STATE, "cursor can only scan forward")
                .hint("Declare it with SCROLL option to enable backward scan.")),
            (_, Rows::Streaming(_) | Rows::Spent) if turns_back => Err(Error::refusal(
                "this cursor streams from several machines, so it can only scan forward",
                "Declare it with SCROLL.",
            )),
            _ => Ok(walk),
        }
    }
}

pub async fn open_cursor(
    run: &mut StatementRun<'_>,
    declare: &Declare,
    job: &Job<'_>,
    machines: MachineSet,
) -> Result<OwnCursor> {
    let description = description_in(run, job.call.statement, job.context).await?;
    let work = async |run: &mut StatementRun<'_>, fetch| {
        let job = Job { call: Call { fetch, ..job.call }, ..*job };
        let outcome = Box::pin(run_for_session(run, &job, machines)).await;
        outcome.map_err(|error| error.without(field::POSITION))
    };
    let streams = !declare.hold && declare.scroll != Some(true);
    let rows = match if streams { work(run, Fetch::Nothing).await? } else { Outcome::Deferred } {
        Outcome::Suspended(portal) => Rows::Streaming(portal),
        _ => Rows::Gathered(run.buffering(async |run| work(run, Fetch::All).await).await?.1),
    };
    Ok(OwnCursor { description, binary: declare.binary, scroll: declare.scroll, rows, position: 0 })
}

/// Moves over so many rows, or as many as there are, and gives them.
async fn move_over(run: &mut StatementRun<'_>, cursor: &mut OwnCursor, count: u64, backward: bool) -> Result<Buffered> {
    let (here, end) = (cursor.position, cursor.end());
    match std::mem::replace(&mut cursor.rows, Rows::Spent) {
        Rows::Spent => Ok(run.no_rows()),
        Rows::Gathered(all) => {
            cursor.position = if backward { here.saturating_sub(count) } else { end.min(here + count) };
            let row = |position: u64| all.rows.get(position.checked_sub(1)? as usize).cloned();
            let rows = match backward {
                true => (cursor.position..here).rev().filter_map(row).collect(),
                false => (here + 1..=cursor.position).filter_map(row).collect(),
            };
            cursor.rows = Rows::Gathered(all);
            Ok(Buffered { rows, ..run.no_rows() })
        }
        Rows::Streaming(portal) => {
            let read = async |run: &mut StatementRun<'_>| resume(run, portal, Fetch::Rows(count as u32)).await;
            let (outcome, buffered) = run.buffering(read).await?;
            cursor.position += buffered.rows.len() as u64;
            match outcome {
                Outcome::Suspended(portal) => cursor.rows = Rows::Streaming(portal),
                _ => cursor.position += 1,
            }
            Ok(buffered)
        }
    }
}

/// FETCH, or with `moves`, MOVE.
pub async fn fetch_own(
    run: &mut StatementRun<'_>,
    call: Call<'_>,
    cursor: &mut OwnCursor,
    motion: Motion,
    moves: bool,
) -> Result<Outcome> {
    let parameters = call.statement.declared.to_vec();
    let description = Description { parameters, fields: cursor.description.fields.clone().filter(|_| !moves) };
    // The simple protocol describes the rows only once it has some.
    let mut owes_description = call.arguments.is_none();
    if !owes_description {
        run.client.describe(call, &description)?;
        run.client.acknowledge();
    }
    if moves && matches!(motion, Motion::Rows(0) | Motion::Relative(0)) {
        return Ok(Outcome::Done(Tag::counted("MOVE", cursor.is_on_row().into())));
    }
    let walk = cursor.walk(motion)?;
    while cursor.position < walk.from && cursor.portal().is_some() {
        move_over(run, cursor, BATCH.min(walk.from - cursor.position), false).await?;
    }
    if let Rows::Gathered(_) = cursor.rows {
        cursor.position = walk.from;
    }
    let own_formats = request::Arguments::default().with_results(cursor.binary);
    let formats = call.arguments.unwrap_or(&own_formats).results();
    let converts = (0..description.column_types().count()).any(|column| formats.is_binary(column) != cursor.binary);
    let (mut count, mut later) = (0, run.no_rows());
    loop {
        let wanted = BATCH.min(walk.rows - count);
        let mut batch = if wanted > 0 { move_over(run, cursor, wanted, walk.backward).await? } else { run.no_rows() };
        let given = batch.rows.len() as u64;
        if converts && given > 0 {
            batch.rows = convert_formats(run, &batch.rows, cursor, &formats.codes()).await?;
        }
        if std::mem::take(&mut owes_description) && !moves {
            run.client.owe_description(description.fields.as_deref(), formats);
            run.client.acknowledge();
        }
        for row in batch.rows.iter().filter(|_| !moves) {
            match call.fetch {
                Fetch::All => run.emit(row, None)?,
                _ => later.add(row, None)?,
            }
            if run.client.is_congested() {
                run.client.relieve().await?;
            }
        }
        count += given;
        if given < wanted || count == walk.rows {
            break;
        }
    }
    let tag = Tag::counted(if moves { "MOVE" } else { "FETCH" }, count);
    if later.rows.is_empty() {
        return Ok(Outcome::Done(tag));
    }
    let mut stream = Stream::new(MachineSet::EMPTY, Vec::new(), &run.snapshot(), later.budget);
    (stream.source, stream.is_write, stream.tag) = (Source::Held(later.rows.into()), true, tag);
    deliver(run, stream, call.fetch).await
}

/// A portal's formats are fixed when it is bound, but each FETCH may ask for its own. Home, whose
/// type OIDs the rows have, reads them in one and writes them in the other.
async fn convert_formats(
    run: &mut StatementRun<'_>,
    rows: &[Bytes],
    cursor: &OwnCursor,
    binary: &[bool],
) -> Result<Vec<Bytes>> {
    let context = run.context().await?;
    run.join_one(run.home(), &context).await?;
    let types: Vec<u32> = cursor.description.column_types().collect();
    let parameters: Vec<String> = (1..=types.len()).map(|number| format!("${number}")).collect();
    let conn = run.txn.conn(run.home())?;
    request::parse(conn.request(), b"", format!("SELECT {}", parameters.join(", ")).as_bytes(), &types);
    for row in rows {
        let values: Vec<_> = row::fields(row).map(|bytes| Value { bytes, binary: cursor.binary }).collect();
        request::bind(conn.request(), b"", b"", &values, binary);
        request::execute(conn.request(), b"", 0);
    }
    conn.sync();
    Ok(run.replies(run.only_home()).await?.pop().unwrap_or_default().rows)
}
