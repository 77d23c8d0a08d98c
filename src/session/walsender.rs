//! The commands of a logical replication connection, which takes SQL too.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use bytes::BytesMut;
use tokio::sync::{mpsc, watch};

use crate::error::{Error, Result, code};
use crate::exec::{ClientIo, Order, StatementRun, client_gone, failed_transaction};
use crate::replication::publisher::beginning::{self, Beginning};
use crate::replication::publisher::journal::{latest_position, show};
use crate::replication::publisher::slots::{Slot, require_right};
use crate::replication::publisher::{Options, Stream};
use crate::replication::stream::position;
use crate::sql::text::Text;
use crate::txn::State;
use crate::wire::response::{Field, row_description};
use crate::wire::{Reader, oid, put_frame, row, tag};

const COPY_BOTH_RESPONSE: u8 = b'W';

fn malformed(command: &str) -> Error {
    Error::new(code::SYNTAX_ERROR, format!("syntax error in {command}"))
}

fn unsupported(what: &str) -> Error {
    Error::refusal(
        format!("the change stream does not support {what}"),
        "Use a lasting logical slot with pgoutput, in text and UTF8.",
    )
}

/// Either `(name 'value', ...)` or bare words. One with no value is on.
fn options(text: &Text<'_>, start: usize) -> BTreeMap<String, String> {
    let (mut options, mut at, is_list) =
        (BTreeMap::new(), start + usize::from(text.is(start, "(")), text.is(start, "("));
    while let Some(name) = text.name(at) {
        let has_value = is_list && !text.is_any(at + 1, &[",", ")"]);
        options.insert(
            name,
            if has_value { text.string(at + 1).unwrap_or_else(|| text.at(at + 1).to_owned()) } else { "on".to_owned() },
        );
        at += 1 + usize::from(has_value) + usize::from(is_list);
    }
    options
}

fn is_on(options: &BTreeMap<String, String>, name: &str) -> bool {
    options.get(name).is_some_and(|value| !["off", "false", "0", "f", "no"].contains(&&*value.to_ascii_lowercase()))
}

fn slot_name(text: &Text<'_>, at: usize) -> Result<String> {
    let name = text.name(at).ok_or_else(|| malformed(text.at(0)))?;
    match name.bytes().all(|own| own.is_ascii_lowercase() || own.is_ascii_digit() || own == b'_') && !name.is_empty() {
        true => Ok(name),
        false => Err(Error::new("42602", format!("replication slot name \"{name}\" contains invalid character")).hint(
            "Replication slot names may only contain lower case letters, numbers, and the underscore character.",
        )),
    }
}

fn send_row(out: &mut BytesMut, columns: [(&str, Option<&str>); 4]) {
    let fields =
        columns.map(
            |(name, _)| {
                if name == "timeline" { Field::new(name, oid::INT4, 4) } else { Field::new(name, oid::TEXT, -1) }
            },
        );
    row_description(out, &fields, Default::default());
    put_frame(out, tag::DATA_ROW, |out| row::put_row(out, columns.map(|(_, value)| value.map(str::as_bytes))));
}

#[derive(Default)]
pub struct Walsender {
    /// A new slot's snapshot lasts until the next command.
    exported: Option<Beginning>,
}

impl Walsender {
    /// Gives false for SQL.
    pub async fn answer(&mut self, run: &mut StatementRun<'_>, sql: &[u8]) -> Result<bool> {
        self.exported = None;
        let text = Text::from_bytes(sql, true)?;
        let command = text.at(0).to_ascii_uppercase();
        match &*command {
            "IDENTIFY_SYSTEM" | "CREATE_REPLICATION_SLOT" | "DROP_REPLICATION_SLOT" | "START_REPLICATION" => {}
            "ALTER_REPLICATION_SLOT"
            | "READ_REPLICATION_SLOT"
            | "TIMELINE_HISTORY"
            | "BASE_BACKUP"
            | "UPLOAD_MANIFEST" => return Err(unsupported(&command)),
            _ => return Ok(false),
        }
        if run.txn.state() == State::Failed {
            return Err(failed_transaction());
        }
        let catalog = std::sync::Arc::clone(&run.worker.database.catalog);
        require_right(&catalog, &run.env.user.on_machines.user).await?;
        // None of this is work that a move of home should wait for.
        run.env.footprint.borrow_mut().began_at = None;
        match &*command {
            "IDENTIFY_SYSTEM" => {
                let latest = show(latest_position(&*catalog.home().await?).await?);
                let system = (crate::placement::hash::bytes(catalog.cluster.as_bytes(), 0) >> 1).to_string();
                let database = run.worker.config().database.clone();
                send_row(
                    &mut run.client.link.output,
                    [
                        ("systemid", Some(&system)),
                        ("timeline", Some("1")),
                        ("xlogpos", Some(&latest)),
                        ("dbname", Some(&database)),
                    ],
                );
            }
            "CREATE_REPLICATION_SLOT" => self.exported = create_slot(run, &text).await?,
            "DROP_REPLICATION_SLOT" => {
                let slot = Slot::find(&catalog, &slot_name(&text, 1)?).await?;
                while let Err(error) = slot.remove(&catalog).await {
                    if error.code() != code::OBJECT_IN_USE || !text.is(2, "wait") {
                        return Err(error);
                    }
                    run.client.rest_for(Duration::from_millis(50)).await?;
                }
            }
            _ => start_replication(run, &text).await?,
        }
        run.client.send(tag::COMMAND_COMPLETE, format!("{command}\0").as_bytes());
        Ok(true)
    }
}

/// Gives its beginning, if the snapshot is exported.
async fn create_slot(run: &mut StatementRun<'_>, text: &Text<'_>) -> Result<Option<Beginning>> {
    let (name, options) = (slot_name(text, 1)?, options(text, 4));
    if !text.is(2, "logical") {
        return Err(unsupported(&format!("{} slots", text.at(2).to_ascii_lowercase())));
    } else if text.name(3).as_deref() != Some("pgoutput") {
        return Err(unsupported(&format!("plugin {}", text.at(3))));
    } else if is_on(&options, "two_phase") {
        return Err(unsupported("two_phase"));
    }
    let asks = |mode: &str, word: &str| options.get("snapshot").is_some_and(|own| own == mode) || is_on(&options, word);
    let uses = asks("use", "use_snapshot");
    let exports = !uses && !asks("nothing", "noexport_snapshot");
    if uses {
        run.require_no_snapshot().await?;
    } else if !run.txn.used().is_empty() {
        return Err(Error::new("25001", "cannot create a replication slot in a transaction that has run a statement"));
    }
    run.env.footprint.borrow_mut().began_at = None;
    let catalog = std::sync::Arc::clone(&run.worker.database.catalog);
    let slot = Slot::reserve(&catalog, &name).await?;
    let mut outcome = run.client.unless_interrupted(beginning::begin(&catalog, &slot)).await;
    if let (Ok(own), true) = (&outcome, uses) {
        outcome = run.import_snapshot(&own.snapshot).await.and(outcome);
    }
    if outcome.is_err() {
        // The first error is the one to report.
        let _ = slot.remove(&catalog).await;
    }
    let beginning = outcome?;
    let (start, snapshot) = (show(beginning.position), exports.then(|| beginning.snapshot.name()));
    let columns = [
        ("slot_name", Some(&*name)),
        ("consistent_point", Some(&start)),
        ("snapshot_name", snapshot.as_deref()),
        ("output_plugin", Some("pgoutput")),
    ];
    send_row(&mut run.client.link.output, columns);
    Ok(exports.then_some(beginning))
}

async fn start_replication(run: &mut StatementRun<'_>, text: &Text<'_>) -> Result<()> {
    if !text.is(1, "slot") || !text.is(3, "logical") {
        return Err(unsupported("physical replication"));
    }
    let (name, list) =
        (slot_name(text, 2)?, (4..text.len()).find(|&at| text.is_any(at, &["(", ";"])).unwrap_or(text.len()));
    let start =
        (list > 4).then(|| position(text.slice(4..list))).flatten().ok_or_else(|| malformed("START_REPLICATION"))?;
    let given = options(text, list);
    let known = ["proto_version", "publication_names", "messages", "streaming", "origin", "binary", "two_phase"];
    if let Some(name) = given.keys().find(|name| !known.contains(&name.as_str())) {
        return Err(Error::new(code::INVALID_PARAMETER, format!("unrecognized pgoutput option: {name}")));
    } else if let Some(option) = ["binary", "two_phase"].into_iter().find(|name| is_on(&given, name)) {
        return Err(unsupported(option));
    } else if run.client.link.converts() {
        return Err(unsupported("this client encoding"));
    }
    let publications = given
        .get("publication_names")
        .ok_or_else(|| Error::new(code::INVALID_PARAMETER, "publication_names parameter missing"))?;
    // The replication protocol's strings know no backslashes.
    let origin = if given.get("origin").is_some_and(|own| own == "none") { ", origin 'none'" } else { "" };
    let passed_on = format!("publication_names '{}'{origin}", publications.replace('\'', "''"));
    let options =
        Options { consumer: run.client.link.presence.pid.get(), passed_on, wants_messages: is_on(&given, "messages") };
    let (catalog, config) = (std::sync::Arc::clone(&run.worker.database.catalog), run.worker.config());
    let mut stream =
        run.client.unless_interrupted(Stream::open(&catalog, &config.control, &name, start, options)).await?;
    run.client.send(COPY_BOTH_RESPONSE, &[0; 3]);
    let ((sender, chunks), (reported, flushed)) = (mpsc::channel(1), watch::channel(0));
    let outcome = tokio::select! {
        error = stream.run(sender, &flushed) => Err(error),
        outcome = relay(run.client, chunks, &reported) => outcome,
    };
    let last = *flushed.borrow();
    outcome.and(stream.confirm(last).await)?;
    run.client.send(tag::COPY_DONE, &[]);
    run.client.send(tag::COMMAND_COMPLETE, b"COPY 0\0");
    Ok(())
}

/// Until the consumer ends the copy.
async fn relay(
    client: &mut ClientIo,
    mut chunks: mpsc::Receiver<bytes::Bytes>,
    reported: &watch::Sender<u64>,
) -> Result<()> {
    poll_fn(|cx| {
        loop {
            if client.link.presence.order() >= Order::Leave {
                client.link.presence.give(Order::End);
                return Poll::Ready(Err(client_gone()));
            }
            let stop = client.poll_interrupt(cx);
            let mut has_progressed = false;
            while let Some(frame) = client.link.take(false)? {
                match (frame.tag, frame.body.split_first()) {
                    (tag::COPY_DATA, Some((b'r', rest))) => {
                        let mut reader = Reader(rest);
                        let flushed = reader.bytes(8).and_then(|_| reader.u64())?;
                        reported.send_modify(|own| *own = flushed.max(*own));
                    }
                    (tag::COPY_DATA, _) => {}
                    (tag::COPY_DONE, _) => return Poll::Ready(Ok(())),
                    _ => {
                        client.link.presence.give(Order::End);
                        return Poll::Ready(Err(client_gone()));
                    }
                }
                has_progressed = true;
            }
            if let Poll::Ready(stop) = stop {
                return Poll::Ready(Err(stop.into()));
            }
            if !client.is_congested()
                && let Poll::Ready(Some(chunk)) = chunks.poll_recv(cx)
            {
                client.link.output.extend_from_slice(&chunk);
            } else if !has_progressed {
                return Poll::Pending;
            }
        }
    })
    .await
}
