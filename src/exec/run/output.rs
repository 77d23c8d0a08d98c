//! Rows that a statement gives to the proxy instead of the client.

use bytes::{Bytes, BytesMut};

use crate::error::{Error, Result};
use crate::exec::Executor;
use crate::exec::budget::{Budget, ROW_OVERHEAD};
use crate::placement::MachineId;
use crate::wire::request::{self, Arguments, Bind, Value};
use crate::wire::row;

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

/// What a client would have bound.
pub fn arguments(values: &[Value<'_>], binary_results: &[bool]) -> Result<Arguments> {
    const HEADER: usize = 5;
    let mut message = BytesMut::new();
    request::bind(&mut message, b"", b"", values, binary_results);
    Ok(Bind::read(&message.freeze().slice(HEADER..))?.arguments)
}

impl Executor {
    pub fn emit(&mut self, body: &[u8], shown: Option<usize>) -> Result<()> {
        match &mut self.running.buffered {
            Some(buffered) => buffered.add(body, shown)?,
            None => self.client.row(body, shown),
        }
        Ok(())
    }

    /// After a row that was emitted as it came, does the same in bulk for those that have arrived behind it.
    pub fn pass_rows(&mut self, machine: MachineId) -> Result<u64> {
        if self.client.copy_encoder.is_some() || self.running.buffered.is_some() || self.client.skips_rows {
            return Ok(0);
        }
        Ok(self.txn.conn(machine)?.link.move_rows(&mut self.client.link.output))
    }

    pub fn no_rows(&self) -> Buffered {
        Buffered { rows: Vec::new(), budget: Budget::new(&self.worker) }
    }

    /// Runs a statement that was asked for no description, and keeps its rows.
    pub async fn buffering<T>(&mut self, work: impl AsyncFnOnce(&mut Self) -> Result<T>) -> Result<(T, Buffered)> {
        self.running.buffered = Some(Box::new(self.no_rows()));
        let outcome = work(self).await;
        let buffered = self.running.buffered.take().ok_or_else(|| Error::internal("the buffered rows are missing"))?;
        Ok((outcome?, *buffered))
    }
}
