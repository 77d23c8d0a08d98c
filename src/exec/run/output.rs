//! Where a statement's rows and notices go.

use bytes::Bytes;

use super::StatementRun;
use crate::error::{Error, Result};
use crate::exec::budget::{Budget, ROW_OVERHEAD};
use crate::exec::{Call, Description};
use crate::placement::MachineId;
use crate::wire::copy::Encoder;
use crate::wire::{put_body, put_frame, row, tag};

pub enum Output {
    Client,
    /// To the client, as the data of a COPY.
    Copy(Box<Encoder>),
    /// A MOVE passes over them.
    Nowhere,
    Buffer(Box<Buffered>),
}

/// Rows that a statement gives to the proxy.
pub struct Buffered {
    pub rows: Vec<Bytes>,
    pub budget: Budget,
}

impl Buffered {
    /// It is copied, since a slice would keep a machine's whole read buffer alive.
    pub fn add(&mut self, body: &[u8], shown: Option<usize>) -> Result<()> {
        self.budget.spend(body.len() + ROW_OVERHEAD, 0)?;
        self.rows.push(row::prefix(body, shown.unwrap_or(usize::MAX)));
        Ok(())
    }
}

const MAX_HELD_NOTICES: usize = 64 * 1024;

impl StatementRun<'_> {
    /// Gives a row, or as many of its first columns as `shown` says.
    pub fn emit(&mut self, body: &[u8], shown: Option<usize>) -> Result<()> {
        let out = &mut self.client.link.output;
        match (&mut self.output, shown) {
            (Output::Client, None) => put_body(out, tag::DATA_ROW, body),
            (Output::Client, Some(columns)) => put_frame(out, tag::DATA_ROW, |out| row::put_prefix(out, body, columns)),
            (Output::Copy(encoder), _) => {
                let cut = shown.map(|columns| row::prefix(body, columns));
                put_frame(out, tag::COPY_DATA, |out| encoder.encode(cut.as_deref().unwrap_or(body), out));
            }
            (Output::Nowhere, _) => {}
            (Output::Buffer(buffered), _) => buffered.add(body, shown)?,
        }
        self.client.link.convert();
        Ok(())
    }

    /// After a row that was emitted as it came, does the same in bulk for those that have arrived behind it.
    pub fn pass_rows(&mut self, machine: MachineId) -> Result<u64> {
        if !matches!(self.output, Output::Client) {
            return Ok(0);
        }
        Ok(self.txn.conn(machine)?.link.move_rows(&mut self.client.link.output))
    }

    /// Owes the description, if the call asks for it. The simple protocol has no NoData.
    pub fn describe(&mut self, call: Call<'_>, description: &Description) -> Result<()> {
        let describe = call.describe.filter(|_| !self.speaks_simple || description.fields.is_some());
        self.client.describe(Call { describe, ..call }, description)
    }

    pub fn no_rows(&self) -> Buffered {
        Buffered { rows: Vec::new(), budget: Budget::new(self.worker) }
    }

    /// Runs a statement that was asked for no description, and keeps its rows.
    pub async fn buffering<T>(&mut self, work: impl AsyncFnOnce(&mut Self) -> Result<T>) -> Result<(T, Buffered)> {
        let buffer = Output::Buffer(Box::new(self.no_rows()));
        let before = std::mem::replace(&mut self.output, buffer);
        let outcome = work(self).await?;
        match std::mem::replace(&mut self.output, before) {
            Output::Buffer(buffered) => Ok((outcome, *buffered)),
            _ => Err(Error::internal("the buffered rows are missing")),
        }
    }

    /// A notice of a try that is undone would come again.
    pub fn pass_notice(&mut self, body: Bytes) {
        let Some(attempt) = &mut self.attempt else { return self.client.send(tag::NOTICE_RESPONSE, &body) };
        attempt.notice_bytes += body.len();
        attempt.notices.push(Bytes::copy_from_slice(&body));
        if attempt.notice_bytes > MAX_HELD_NOTICES {
            self.release_notices();
        }
    }

    pub fn release_notices(&mut self) {
        if let Some(attempt) = &mut self.attempt {
            attempt.notices.drain(..).for_each(|body| self.client.send(tag::NOTICE_RESPONSE, &body));
            attempt.notice_bytes = 0;
        }
    }
}
