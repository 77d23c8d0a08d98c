//! Writing the merged stream as a walsender does.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use bytes::{BufMut, Bytes, BytesMut};
use tokio::sync::mpsc;

use super::interleave::Interleaving;
use super::journal::Step;
use super::part::Part;
use crate::error::{Error, Result, code};
use crate::wire::{POSTGRES_EPOCH, put_frame, tag};

/// Like `wal_sender_timeout`. A machine can't stop while its stream is stuck.
const STALL_LIMIT: Duration = Duration::from_secs(60);
const CHUNK: usize = 64 * 1024;

pub struct Output {
    /// Takes whole CopyData messages.
    consumer: mpsc::Sender<Bytes>,
    buffer: BytesMut,
    /// The latest description of each table and type that the consumer has, by its kind and OID.
    described: HashMap<Bytes, Bytes>,
    /// The open transaction's time, and the position of its last message.
    open: Option<(i64, u64)>,
    now: i64,
}

impl Output {
    pub fn new(consumer: mpsc::Sender<Bytes>) -> Self {
        Self { consumer, buffer: BytesMut::new(), described: HashMap::new(), open: None, now: 0 }
    }

    pub fn is_in_transaction(&self) -> bool {
        self.open.is_some()
    }

    pub fn read_clock(&mut self) {
        self.now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as i64 - POSTGRES_EPOCH;
    }

    fn put(&mut self, position: u64, message: &[&[u8]]) {
        put_frame(&mut self.buffer, tag::COPY_DATA, |out| {
            out.put_u8(b'w');
            [position, position, self.now as u64].into_iter().for_each(|number| out.put_u64(number));
            message.iter().for_each(|piece| out.extend_from_slice(piece));
        });
    }

    pub async fn flush(&mut self) -> Result<()> {
        if self.buffer.is_empty() {
            return Ok(());
        }
        let sending = self.consumer.send_timeout(std::mem::take(&mut self.buffer).freeze(), STALL_LIMIT);
        sending
            .await
            .map_err(|_| Error::new(code::CANCELED, format!("the consumer has read nothing for {STALL_LIMIT:?}")))
    }

    async fn send(&mut self, step: &Step, time: i64, message: Bytes) -> Result<()> {
        let (start, commit) = (step.start, step.end - 1);
        if self.open.is_none() {
            // Postgres's first three ids stand for no transaction.
            let id = (commit as u32).max(3);
            self.put(start, &[b"B", &commit.to_be_bytes(), &time.to_be_bytes(), &id.to_be_bytes()]);
        }
        let (_, last) = self.open.get_or_insert((time, start));
        if matches!(message[0], b'R' | b'Y') {
            if self.described.get(&message[..5]) != Some(&message) {
                self.put(0, &[&message]);
                let own = Bytes::copy_from_slice(&message);
                self.described.insert(own.slice(..5), own);
            }
            return Ok(());
        }
        *last = (*last + 1).min(commit - 1);
        let position = *last;
        match message[0] {
            b'M' => self.put(position, &[&message[..2], &position.to_be_bytes(), &message[10..]]),
            _ => self.put(position, &[&message]),
        }
        if self.buffer.len() >= CHUNK { self.flush().await } else { Ok(()) }
    }

    /// The parts of one commit, in this step's transaction.
    pub async fn write(&mut self, step: &Step, parts: Vec<Part>) -> Result<()> {
        let time = parts.iter().map(|part| part.time).max().filter(|time| *time > 0).unwrap_or(self.now);
        let mut messages = Interleaving::new(parts)?;
        while let Some(message) = messages.take()? {
            self.send(step, time, message).await?;
        }
        Ok(())
    }

    pub fn commit(&mut self, step: &Step) {
        if let Some((time, _)) = self.open.take() {
            let end = step.end;
            self.put(end, &[b"C\0", &(end - 1).to_be_bytes(), &end.to_be_bytes(), &time.to_be_bytes()]);
        }
    }

    pub fn keep_alive(&mut self, position: u64, wants_reply: bool) {
        put_frame(&mut self.buffer, tag::COPY_DATA, |out| {
            out.put_u8(b'k');
            out.put_u64(position);
            out.put_i64(self.now);
            out.put_u8(wants_reply.into());
        });
    }
}
