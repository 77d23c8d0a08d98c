//! Asking machines that have joined, and waiting for their replies while minding the client.

use std::future::poll_fn;
use std::task::Poll;

use bytes::Bytes;

use super::StatementRun;
use super::draws::collect_sequences;
use super::watch::read_ahead;
use crate::backend::Reply;
use crate::cold::cold;
use crate::error::{Error, Result};
use crate::exec::client::Stop;
use crate::placement::{MachineId, MachineSet};
use crate::txn::State;
use crate::wire::request::Value;
use crate::wire::{Frame, tag};

/// Replies after which a statement has more to come, so that passing them on can't complete it.
fn may_precede_error(tag: u8) -> bool {
    matches!(
        tag,
        tag::PARSE_COMPLETE
            | tag::BIND_COMPLETE
            | tag::PARAMETER_DESCRIPTION
            | tag::ROW_DESCRIPTION
            | tag::NO_DATA
            | tag::COPY_OUT_RESPONSE
            | tag::DATA_ROW
    )
}

pub fn name_machine(error: Error, machine: &str) -> Error {
    let message = format!("{} (on machine \"{machine}\")", error.message());
    error.with(crate::error::field::MESSAGE, message)
}

impl StatementRun<'_> {
    /// The next reply from any of these machines, all of which must be busy. Notices go to the client.
    pub async fn next(&mut self, from: MachineSet) -> Result<(MachineId, Frame)> {
        loop {
            let is_cancelled = self.client.clock.is_winding_down();
            let event = poll_fn(|cx| {
                if self.client.is_congested()
                    && let Poll::Ready(interrupt) = self.client.poll_stop(cx)
                {
                    return Poll::Ready(Err(interrupt));
                }
                if self.client.is_congested() {
                    return Poll::Pending;
                }
                for (machine, conn) in self.txn.conns(from) {
                    if let Poll::Ready(reply) = conn.poll_reply(cx) {
                        return Poll::Ready(Ok((machine, reply)));
                    }
                }
                self.client.poll_stop(cx).map(Err)
            });
            match event.await {
                Ok((machine, Ok(Frame { tag: tag::NOTICE_RESPONSE, body }))) if !self.muted.contains(machine) => {
                    self.pass_notice(body)
                }
                Ok((_, Ok(Frame { tag: tag::NOTICE_RESPONSE, .. }))) => {}
                Ok((machine, Ok(frame))) if is_cancelled && may_precede_error(frame.tag) => {
                    return Ok((machine, frame));
                }
                Ok(_) | Err(Stop::Cancel(_)) if is_cancelled => return Err(self.client.clock.end_wind_down()),
                Ok((machine, Ok(frame))) if frame.tag == tag::READY_FOR_QUERY && self.draws.is_some() => {
                    return collect_sequences(self, machine).map(|()| (machine, frame));
                }
                Ok((machine, reply)) => return reply.map(|frame| (machine, frame)),
                // A statement that commits by itself may finish anyway, and the client must know if it did.
                Err(Stop::Cancel(_)) if self.txn.state() == State::Idle && self.txn.may_have_written() => {
                    cold(|| self.txn.cancel()).await;
                }
                // A machine keeps its first replies in its buffer, and Postgres sends them ahead of the error.
                Err(Stop::Cancel(_)) if !self.client.is_congested() => {
                    cold(|| self.txn.cancel()).await;
                    self.client.clock.wind_down();
                }
                Err(Stop::Cancel(error) | Stop::Gone(error)) => return Err(error),
            }
        }
    }

    /// All that `next` has still to give from a machine, if nothing in it needs `next`'s care.
    pub fn take_result(&mut self, machine: MachineId) -> Option<Bytes> {
        let is_plain = !self.client.clock.is_winding_down() && self.draws.is_none() && !self.client.link.converts();
        self.txn.conn(machine).ok().filter(|_| is_plain)?.take_result()
    }

    /// Each machine's whole reply to the request that it was sent, in machine order.
    pub async fn replies(&mut self, machines: MachineSet) -> Result<Vec<Reply>> {
        if self.attempt.as_ref().is_some_and(|attempt| attempt.waits_for_tables()) {
            cold(|| read_ahead(self, machines, None)).await?;
        }
        let (mut replies, mut busy): (Vec<Reply>, _) = (machines.iter().map(|_| Reply::default()).collect(), machines);
        while !busy.is_empty() {
            let (machine, frame) = self.next(busy).await?;
            if frame.tag == tag::READY_FOR_QUERY {
                busy = busy.minus(MachineSet::only(machine));
            }
            replies[machines.rank(machine)].add(frame);
        }
        Ok(replies)
    }

    /// Runs a statement with a small result on machines that have joined.
    pub async fn ask_each(&mut self, machines: MachineSet, sql: &str, values: &[Value<'_>]) -> Result<Vec<Reply>> {
        self.txn.conns(machines).for_each(|(_, conn)| conn.call(sql, values, false));
        self.replies(machines).await
    }

    pub async fn ask(&mut self, machine: MachineId, sql: &str, values: &[Value<'_>]) -> Result<Reply> {
        Ok(self.ask_each(MachineSet::only(machine), sql, values).await?.pop().unwrap_or_default())
    }

    /// Runs a client's statement on one machine and then on the rest, whose notices would repeat
    /// the first's. Two such statements queue on the first machine instead of deadlocking across them.
    pub async fn lead_then_follow(&mut self, machines: MachineSet, sql: &str) -> Result<Reply> {
        let Some(leader) = Some(self.home()).filter(|&home| machines.contains(home)).or(machines.first()) else {
            return Ok(Reply::default());
        };
        let reply = self.ask(leader, sql, &[]).await?;
        self.follow(machines.minus(MachineSet::only(leader)), sql, &[]).await?;
        Ok(reply)
    }

    /// An error names its machine, since the leader had none.
    pub async fn follow(&mut self, machines: MachineSet, sql: &str, values: &[Value<'_>]) -> Result<()> {
        self.muted = machines;
        let outcome = self.ask_each(machines, sql, values).await;
        self.muted = MachineSet::EMPTY;
        outcome.map(drop).map_err(|error| match self.txn.conns(machines).find(|(_, conn)| conn.has_failed()) {
            Some((_, conn)) => name_machine(error, &conn.dialer.name),
            None => error,
        })
    }

    /// Runs statements on one member, and gives the value that they SHOW. Unlike a query, that takes no snapshot.
    pub async fn shown(&mut self, sql: &str) -> Result<String> {
        let machine = self.txn.machines().first().unwrap_or(self.home());
        self.txn.conn(machine)?.query(sql.as_bytes());
        let replies = self.replies(MachineSet::only(machine)).await?;
        Ok(replies[0].text(0, 0).unwrap_or_default().to_owned())
    }

    /// Reads these machines' requests to their ends. A cancel would fail the transaction.
    pub async fn discard_replies(&mut self, mut busy: MachineSet) -> Result<()> {
        while !busy.is_empty() {
            if let (machine, tag::READY_FOR_QUERY) =
                self.next(busy).await.map(|(machine, frame)| (machine, frame.tag))?
            {
                busy = busy.minus(MachineSet::only(machine));
            }
        }
        Ok(())
    }
}
