//! A replication slot: its publication, its snapshot and its changes. The last two take a replication connection.

use std::future::poll_fn;

use bytes::Bytes;

use super::pgoutput;
use crate::backend::Conn;
use crate::error::{Error, Result};
use crate::wire::{put_body, tag};

/// Replaces any that an earlier attempt left. The tables' names are quoted.
pub fn publication_sql<'a>(name: &str, tables: impl Iterator<Item = &'a String>) -> String {
    let tables: Vec<String> = tables.map(|table| format!("ONLY {table}")).collect();
    let list = if tables.is_empty() { String::new() } else { format!("FOR TABLE {}", tables.join(", ")) };
    format!("DROP PUBLICATION IF EXISTS {name}; CREATE PUBLICATION {name} {list}")
}

/// Begins a transaction that sees every commit before the position that it gives. A temporary slot has the rest.
pub async fn snapshot(source: &mut Conn, slot: &str) -> Result<u64> {
    source.run("BEGIN READ ONLY ISOLATION LEVEL REPEATABLE READ").await?;
    let slot =
        source.run(&format!("CREATE_REPLICATION_SLOT {slot} TEMPORARY LOGICAL pgoutput (SNAPSHOT 'use')")).await?;
    slot.text(0, 1).and_then(position).ok_or_else(|| Error::protocol("a slot has no position"))
}

/// A position as Postgres writes it, such as `16/B374D848`.
pub fn position(text: &str) -> Option<u64> {
    let (high, low) = text.split_once('/')?;
    Some(u64::from_str_radix(high, 16).ok()? << 32 | u64::from_str_radix(low, 16).ok()?)
}

pub fn start(source: &mut Conn, slot: &str, publication: &str) {
    let options = format!("proto_version '1', publication_names '{publication}', messages 'true'");
    source.query(format!("START_REPLICATION SLOT {slot} LOGICAL 0/0 ({options})").as_bytes());
}

/// Gives the body of a `pgoutput::Message`, and loses none if it is cancelled. A stream that has ended fails with `state`.
pub async fn next(source: &mut Conn, state: &'static str) -> Result<Bytes> {
    loop {
        let frame = poll_fn(|cx| source.poll_reply(cx)).await?;
        match frame.tag {
            tag::COPY_DATA => return Ok(frame.body),
            tag::COPY_DONE | tag::COMMAND_COMPLETE | tag::READY_FOR_QUERY => {
                return Err(Error::new(state, "the source ended its stream of changes"));
            }
            _ => {}
        }
    }
}

/// Lets the source forget its log up to here.
pub fn confirm(source: &mut Conn, position: u64) {
    put_body(&mut source.link.output, tag::COPY_DATA, &pgoutput::feedback(position));
}
