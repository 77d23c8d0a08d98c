//! Having machines join the transaction, and readying them for the statement.

use std::cmp::Reverse;

use super::StatementRun;
use super::draws::{prime_sequences, show_stored_draws};
use crate::catalog::Snapshot;
use crate::cold::cold;
use crate::error::{Error, Result, code};
use crate::exec::context::Context;
use crate::placement::{MachineId, MachineSet};
use crate::plan::Access;
use crate::sql::command::Level;
use crate::txn::State;

pub fn constraints_set_in_code() -> Error {
    Error::refusal(
        "SET CONSTRAINTS inside a function reaches only its own machine, and this transaction writes or checks on others",
        "Send it from the client.",
    )
}

impl StatementRun<'_> {
    pub async fn join(&mut self, machines: MachineSet, snapshot: &Snapshot) -> Result<()> {
        if self.txn.join_at_once(machines, snapshot, self.leasing) {
            return Ok(());
        }
        cold(|| self.client.wait(self.txn.join(machines, snapshot, self.leasing))).await
    }

    pub async fn join_one(&mut self, machine: MachineId, context: &Context) -> Result<MachineId> {
        self.join(MachineSet::only(machine), &context.snapshot).await.map(|()| machine)
    }

    pub async fn join_any(&mut self, context: &Context) -> Result<MachineId> {
        self.join_somewhere(&context.snapshot).await
    }

    /// For work that any machine can do: one that takes part already, or else one that answers and has room.
    pub async fn join_somewhere(&mut self, snapshot: &Snapshot) -> Result<MachineId> {
        if self.txn.is_pinned() {
            return self.join(self.only_home(), snapshot).await.map(|()| self.home());
        }
        self.txn.confirm_members(self.leasing).await;
        let first_of = |machines: MachineSet| machines.intersection(snapshot.map.machines()).first();
        if let Some(machine) = first_of(self.txn.used()).or(first_of(self.txn.machines())) {
            return Ok(machine);
        }
        let mut machines: Vec<MachineId> = snapshot.map.machines().iter().collect();
        let pools = &self.txn.pools;
        machines.sort_by_key(|&at| {
            (
                snapshot.moves.paused.contains(at),
                pools.seems_down(at) || snapshot.machines[at].dialer.is_down(),
                Reverse(pools.room_on(at)),
            )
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
        self.join_for_statement(machines, access, context).await?;
        self.await_commits(machines, false, context);
        self.note_enlisted(machines, access);
        Ok(())
    }

    /// The same for a query, which costs less.
    pub async fn enlist_query(&mut self, machines: MachineSet, access: Access, context: &Context) -> Result<()> {
        self.join_for_statement(machines, access, context).await?;
        self.await_commits(machines, true, context);
        self.note_enlisted(machines, access);
        Ok(())
    }

    /// Like `enlist`, but the caller does the waiting for commits that the session may have seen.
    pub async fn enlist_without_waiting(
        &mut self,
        machines: MachineSet,
        access: Access,
        context: &Context,
    ) -> Result<()> {
        self.join_for_statement(machines, access, context).await.map(|()| self.note_enlisted(machines, access))
    }

    async fn join_for_statement(&mut self, machines: MachineSet, access: Access, context: &Context) -> Result<()> {
        if self.env.changes.constraints_set_on.is_some_and(|own| own != machines && access > Access::Reads) {
            return Err(constraints_set_in_code());
        }
        if machines.union(self.txn.used()).len() > 1
            && self.txn.state() != State::Idle
            && !self.env.changes.schema
            && self.level(context) == Level::Serializable
        {
            return Err(Error::refusal(
                "a SERIALIZABLE transaction can't span machines",
                "Keep it to one key, or use REPEATABLE READ.",
            ));
        }
        // Before anything else asks the machine.
        let paused = machines.minus(self.txn.machines()).intersection(context.snapshot.moves.paused);
        if !paused.is_empty() {
            let resumed = async {
                self.txn.await_resume(paused).await;
                Ok(())
            };
            cold(|| self.client.wait(resumed)).await?;
        }
        if self.minds_view(context) {
            cold(|| self.align_view(machines, context)).await?;
        }
        self.join(machines, &context.snapshot).await
    }

    pub fn note_enlisted(&mut self, machines: MachineSet, access: Access) {
        if access > Access::Reads {
            self.txn.number_statement(machines);
        }
        self.txn.note_access(machines, access);
        self.txn.current.timekeeper = self.txn.current.timekeeper.or(machines.first());
        // Each time, since a rollback to a savepoint may have undone it.
        self.send_time(machines);
        self.start_noting(machines);
        if self.stores_draws && self.txn.state() != State::Idle {
            self.env.changes.stored_draws_on = self.env.changes.stored_draws_on.union(machines);
            show_stored_draws(self, machines);
        }
        self.start_observing(machines);
        if self.draws.is_some() {
            prime_sequences(self, machines, access);
        }
    }

    /// Gives their next requests the transaction's time, if it has been shared.
    pub fn send_time(&mut self, machines: MachineSet) {
        if let Some(time) = self.txn.current.time.clone() {
            self.txn.conns(machines).for_each(|(_, conn)| conn.precede(&time));
        }
    }

    /// Joins the one machine in `machines`, or any if it is empty.
    pub async fn enlist_one(&mut self, machines: MachineSet, access: Access, context: &Context) -> Result<MachineId> {
        let machine = match machines.first() {
            Some(machine) => machine,
            None => cold(|| self.join_any(context)).await?,
        };
        self.enlist_query(MachineSet::only(machine), access, context).await.map(|()| machine)
    }

    /// From here the machines note the changes that this statement must follow up on others. Otherwise they refuse them.
    pub fn start_noting(&mut self, machines: MachineSet) {
        let mut set = |sql| self.txn.conns(machines).for_each(|(_, conn)| conn.precede(sql));
        for (noting, sql) in [
            (&mut self.indexing, "SET LOCAL keyway.indexing = on"),
            (&mut self.referring, "SET LOCAL keyway.referring = on"),
            (&mut self.holding_triggers, "SELECT keyway.hold_triggers()"),
        ] {
            if let Some(noting) = noting {
                *noting = noting.union(machines);
                set(sql);
            }
        }
        if let Some(probing) = &mut self.probing {
            probing.machines = probing.machines.union(machines);
            set(if probing.includes_drawn {
                "SET LOCAL keyway.probing = on"
            } else {
                "SET LOCAL keyway.probing = undrawn"
            });
            self.env.changes.supplied_on = self.env.changes.supplied_on.union(machines);
            show_stored_draws(self, machines);
        }
    }

    /// Before the statement's first request to each of these machines.
    pub fn start_observing(&mut self, machines: MachineSet) {
        let Some(observation) = &mut self.observation else { return };
        let sql = format!("SELECT pg_catalog.set_config('keyway.footprint', {}, true)", observation.footprint);
        self.txn.conns(machines.minus(observation.machines)).for_each(|(_, conn)| conn.precede(&sql));
        observation.machines = observation.machines.union(machines);
    }
}
