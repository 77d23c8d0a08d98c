//! The changes in a replication slot, read over a replication connection.

use std::future::poll_fn;

use bytes::Bytes;

use super::pgoutput;
use crate::backend::Conn;
use crate::error::{Error, Result};
use crate::wire::{put_body, tag};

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
