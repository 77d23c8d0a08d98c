//! Getting hold of machines, and waiting for them while minding the client.

use std::cmp::Reverse;
use std::future::poll_fn;
use std::task::Poll;

use bytes::Bytes;

use crate::backend::Reply;
use crate::catalog::Snapshot;
use crate::cold::cold;
use crate::error::{Error, Result, code};
use crate::exec::Executor;
use crate::exec::client::Interrupt;
use crate::exec::context::Context;
use crate::placement::{HOME, MachineId, MachineSet};
use crate::plan::Access;
use crate::sql::command::Level;
use crate::txn::State;
use crate::wire::request::Value;
use crate::wire::{Frame, tag};

/// Why a wait has ended early.
enum Stop {
    Cancel(Error),
    Gone(Error),
}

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

impl Executor {
    fn poll_interrupt(&mut self, cx: &mut std::task::Context<'_>) -> Poll<Stop> {
        match self.client.poll_interrupt(cx) {
            Poll::Ready(Interrupt::Cancel) => Poll::Ready(Stop::Cancel(Interrupt::Cancel.into())),
            Poll::Ready(other) => Poll::Ready(Stop::Gone(other.into())),
            Poll::Pending => self.clock.poll(cx).map(Stop::Cancel),
        }
    }

    pub async fn join(&mut self, machines: MachineSet, snapshot: &Snapshot) -> Result<()> {
        self.client.unless_interrupted(self.clock.within(self.txn.join(machines, snapshot))).await
    }

    pub async fn join_one(&mut self, machine: MachineId, context: &Context) -> Result<MachineId> {
        self.join(MachineSet::only(machine), &context.snapshot).await.map(|()| machine)
    }

    pub async fn join_any(&mut self, context: &Context) -> Result<MachineId> {
        self.join_somewhere(&context.snapshot).await
    }

    /// For work that any machine can do: one that takes part already, or else one that answers and has room.
    pub async fn join_somewhere(&mut self, snapshot: &Snapshot) -> Result<MachineId> {
        if self.txn.pins {
            return self.join(MachineSet::only(HOME), snapshot).await.map(|()| HOME);
        }
        self.txn.confirm_members().await;
        let first_of = |machines: MachineSet| machines.intersection(snapshot.map.machines()).first();
        if let Some(machine) = first_of(self.txn.used()).or(first_of(self.txn.machines())) {
            return Ok(machine);
        }
        let mut machines: Vec<MachineId> = snapshot.map.machines().iter().collect();
        let pools = &self.txn.pools;
        machines.sort_by_key(|&at| {
            (pools.seems_down(at) || snapshot.machines[at].dialer.is_down(), Reverse(pools.room_on(at)))
        });
        let mut first_failure = None;
        for machine in machines {
            match self.join(MachineSet::only(machine), snapshot).await {
                Err(error) if error.code() == code::CANNOT_CONNECT => first_failure = first_failure.or(Some(error)),
                outcome => return outcome.map(|()| machine),
            }
        }
        Err(first_failure.unwrap_or_else(|| Error::internal("the cluster has no machines")))
    }

    /// Joins the machines for one of the client's statements.
    pub async fn enlist(&mut self, machines: MachineSet, access: Access, context: &Context) -> Result<()> {
        self.join_for_statement(machines, context).await?;
        self.await_commits(machines, false, context);
        self.note_enlisted(machines, access);
        Ok(())
    }

    /// The same for a query, which costs less.
    pub async fn enlist_query(&mut self, machines: MachineSet, access: Access, context: &Context) -> Result<()> {
        self.join_for_statement(machines, context).await?;
        self.await_commits(machines, true, context);
        self.note_enlisted(machines, access);
        Ok(())
    }

    /// The same for one that will see to the commits which the session may have seen.
    pub async fn enlist_without_waiting(
        &mut self,
        machines: MachineSet,
        access: Access,
        context: &Context,
    ) -> Result<()> {
        self.join_for_statement(machines, context).await.map(|()| self.note_enlisted(machines, access))
    }

    async fn join_for_statement(&mut self, machines: MachineSet, context: &Context) -> Result<()> {
        if machines.union(self.txn.used()).len() > 1
            && self.txn.state() != State::Idle
            && !self.changes.schema
            && self.level(context) == Level::Serializable
        {
            return Err(Error::refusal(
                "a SERIALIZABLE transaction can't span machines",
                "Keep it to one key, or use REPEATABLE READ.",
            ));
        }
        if self.minds_view(context) {
            cold(|| self.align_view(machines, context)).await?;
        }
        self.join(machines, &context.snapshot).await
    }

    pub fn note_enlisted(&mut self, machines: MachineSet, access: Access) {
        self.txn.note_access(machines, access);
        self.txn.timekeeper = self.txn.timekeeper.or(machines.first());
        // Each time, since a rollback to a savepoint may have undone it.
        if let Some(time) = self.txn.time.clone() {
            self.txn.conns(machines).for_each(|(_, conn)| conn.precede(&time));
        }
        if self.running.indexing.is_some() {
            self.start_indexing(machines);
        }
        if self.running.probing.is_some() {
            self.start_probing(machines);
        }
        self.start_observing(machines);
        if self.sequences.is_watching() {
            self.prime_sequences(machines, access);
        }
    }

    /// Makes the statement part of a transaction that the session will end.
    pub fn open_transaction(&mut self) {
        if self.txn.state() == State::Idle {
            self.txn.open(State::Implicit);
        }
    }

    /// The next reply from any of these machines, all of which must be busy. Notices go to the client.
    pub async fn next(&mut self, from: MachineSet) -> Result<(MachineId, Frame)> {
        loop {
            let is_cancelled = self.clock.is_winding_down();
            let event = poll_fn(|cx| {
                if self.client.is_congested()
                    && let Poll::Ready(interrupt) = self.poll_interrupt(cx)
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
                self.poll_interrupt(cx).map(Err)
            });
            match event.await {
                Ok((machine, Ok(Frame { tag: tag::NOTICE_RESPONSE, body })))
                    if !self.running.muted.contains(machine) =>
                {
                    self.pass_notice(body)
                }
                Ok((_, Ok(Frame { tag: tag::NOTICE_RESPONSE, .. }))) => {}
                Ok((machine, Ok(frame))) if is_cancelled && may_precede_error(frame.tag) => {
                    return Ok((machine, frame));
                }
                Ok(_) | Err(Stop::Cancel(_)) if is_cancelled => return Err(self.clock.end_wind_down()),
                Ok((machine, Ok(frame))) if frame.tag == tag::READY_FOR_QUERY && self.sequences.is_watching() => {
                    return self.collect_sequences(machine).map(|()| (machine, frame));
                }
                Ok((machine, reply)) => return reply.map(|frame| (machine, frame)),
                // A statement that commits by itself may finish anyway, and the client must know if it did.
                Err(Stop::Cancel(_)) if self.txn.state() == State::Idle && self.txn.may_have_written() => {
                    cold(|| self.txn.cancel()).await;
                }
                // A machine keeps its first replies in its buffer, and Postgres sends them ahead of the error.
                Err(Stop::Cancel(_)) if !self.client.is_congested() => {
                    cold(|| self.txn.cancel()).await;
                    self.clock.wind_down();
                }
                Err(Stop::Cancel(error) | Stop::Gone(error)) => return Err(error),
            }
        }
    }

    /// All that `next` has still to give from a machine, if nothing in it needs `next`'s care.
    pub fn take_result(&mut self, machine: MachineId) -> Option<Bytes> {
        let is_plain = !self.clock.is_winding_down() && !self.sequences.is_watching() && !self.client.link.converts();
        self.txn.conn(machine).ok().filter(|_| is_plain)?.take_result()
    }

    /// Waits until the client has taken enough of its rows.
    pub async fn relieve(&mut self) -> Result<()> {
        poll_fn(|cx| match self.poll_interrupt(cx) {
            Poll::Pending if !self.client.is_congested() => Poll::Ready(Ok(())),
            waiting => waiting.map(|(Stop::Cancel(error) | Stop::Gone(error))| Err(error)),
        })
        .await
    }

    /// Each machine's whole reply to the request that it was sent, in machine order.
    pub async fn replies(&mut self, machines: MachineSet) -> Result<Vec<Reply>> {
        if self.running.attempt.as_ref().is_some_and(|attempt| attempt.waits_for_tables()) {
            cold(|| self.read_ahead(machines, None)).await?;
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
        let Some(leader) = machines.first() else { return Ok(Reply::default()) };
        let reply = self.ask(leader, sql, &[]).await?;
        self.follow(machines.minus(MachineSet::only(leader)), sql, &[]).await?;
        Ok(reply)
    }

    /// An error names its machine, since the leader had none.
    pub async fn follow(&mut self, machines: MachineSet, sql: &str, values: &[Value<'_>]) -> Result<()> {
        self.running.muted = machines;
        let outcome = self.ask_each(machines, sql, values).await;
        self.running.muted = MachineSet::EMPTY;
        outcome.map(drop).map_err(|error| match self.txn.conns(machines).find(|(_, conn)| conn.has_failed()) {
            Some((_, conn)) => name_machine(error, &conn.dialer.name),
            None => error,
        })
    }
}

pub fn name_machine(error: Error, machine: &str) -> Error {
    let message = format!("{} (on machine \"{machine}\")", error.message());
    error.with(crate::error::field::MESSAGE, message)
}
