//! Starting a statement, or a step of one, on several machines so that their snapshots agree.
//!
//! A query takes its snapshot when it is bound, so it runs only once the machines' marks have shown that they agree.
//! A write takes its own only when it runs, so it is watched until it has, and is undone if they don't.

use bytes::Bytes;

use crate::backend::{Conn, Own};
use crate::error::{Result, field};
use crate::exec::context::Context;
use crate::exec::run::watch::Watched;
use crate::exec::statement::Job;
use crate::exec::{Executor, attempts};
use crate::pause;
use crate::placement::{MachineId, MachineSet};
use crate::plan::{Access, Tables};
use crate::txn::Tries;
use crate::txn::gate::{Mark, Pass};
use crate::wire::array::ArrayBuilder;
use crate::wire::request::{self, Value};
use crate::wire::{oid, row, tag};

pub struct Launch<'a> {
    pub machines: MachineSet,
    pub access: Access,
    pub tables: &'a Tables,
    /// False if it reads under a snapshot that was taken before, or keeps to rows that were chosen under one.
    pub takes_snapshot: bool,
    /// With a name, it is only bound.
    pub portal: &'a [u8],
    /// Whether the client is owed the portal's description from a machine.
    pub describes: bool,
    /// The client is owed replies once a machine has accepted it.
    pub is_last: bool,
    /// Positions in errors are of the client's own text.
    pub is_as_written: bool,
    /// Adds its Parse and Bind.
    pub bind: &'a dyn Fn(MachineId, &mut Conn),
}

/// What it takes to find out whether rows that a statement meant to lock have left for other machines.
pub struct KeyCheck {
    tables: Bytes,
    snapshots: Vec<(MachineId, Bytes)>,
}

/// The rows that the machines gave for `Own::Mark`.
type Marks = Vec<(MachineId, Bytes)>;

impl KeyCheck {
    fn new(tables: &Tables, marks: &Marks) -> Self {
        let mut names = ArrayBuilder::new(oid::TEXT);
        tables.locks.iter().for_each(|name| names.push(Some(name.as_bytes())));
        let snapshot =
            |(machine, body): &(MachineId, Bytes)| Some((*machine, Bytes::copy_from_slice(row::fields(body).nth(2)??)));
        Self { tables: names.finish().freeze(), snapshots: marks.iter().filter_map(snapshot).collect() }
    }

    fn arguments(&self, machine: MachineId) -> [Value<'_>; 2] {
        let snapshot = self.snapshots.iter().find(|(own, _)| *own == machine).filter(|_| !pause::is_off("key-changes"));
        [Some(&self.tables[..]), snapshot.map(|(_, own)| &own[..])].map(|bytes| Value { bytes, binary: true })
    }
}

impl<'a> Launch<'a> {
    /// For a statement that runs in one step, in other words than the client's.
    pub fn whole(
        job: &Job<'a>,
        machines: MachineSet,
        portal: &'a [u8],
        bind: &'a dyn Fn(MachineId, &mut Conn),
    ) -> Self {
        let (access, tables) = (job.route.access, &job.route.tables);
        Self {
            machines,
            access,
            tables,
            takes_snapshot: true,
            portal,
            describes: false,
            is_last: true,
            is_as_written: false,
            bind,
        }
    }

    /// Ends a request in which it has been bound.
    fn run(&self, machine: MachineId, conn: &mut Conn, check: Option<&KeyCheck>) {
        if self.describes {
            request::describe(conn.request(), request::Object::Portal, self.portal);
        }
        if self.portal.is_empty() {
            request::execute(conn.request(), b"", 0);
            check.into_iter().for_each(|check| conn.end_with_own(Own::CheckKeyChanges, &check.arguments(machine)));
        }
        conn.sync();
    }
}

impl Executor {
    /// Leaves the machines busy with its results. Gives a check that is due once a named portal has been read.
    pub async fn launch(&mut self, job: &Job<'_>, launch: &Launch<'_>) -> Result<Option<KeyCheck>> {
        job.check_fan_out(launch.machines)?;
        if !launch.tables.locks.is_empty() {
            pause::at("step-locking").await;
        }
        let outcome = self.launch_on_machines(job, launch).await;
        outcome.map_err(|error| if launch.is_as_written { error } else { error.without(field::POSITION) })
    }

    async fn launch_on_machines(&mut self, job: &Job<'_>, launch: &Launch<'_>) -> Result<Option<KeyCheck>> {
        let Launch { machines, tables, portal, bind, .. } = *launch;
        // A machine where a write finds no rows needn't be prepared, and only it can tell.
        let (context, access) = (job.context, launch.access.min(Access::MayWrite));
        let is_together =
            machines.len() > 1 && tables.reads && launch.takes_snapshot && self.wants_statement_snapshot(context);
        let is_watched =
            portal.is_empty() && self.running.attempt.is_some() && (!tables.locks.is_empty() || is_together);
        if !is_together {
            self.enlist_query(machines, access, context).await?;
            for (machine, conn) in self.txn.conns(machines) {
                bind(machine, conn);
                launch.run(machine, conn, None);
            }
            return if is_watched { self.read_ahead(machines, None).await.map(|_| None) } else { Ok(None) };
        }
        // A quick read that may run twice doesn't wait to be told that its snapshots agree.
        if access == Access::Reads && portal.is_empty() && !job.route.effects.may_act && !job.needs.is_slow.get() {
            self.enlist_without_waiting(machines, access, context).await?;
            return self.run_unless_torn(launch, context).await.map(|()| None);
        }
        self.open_transaction();
        let is_write = launch.access == Access::Writes;
        let marks = if is_write {
            self.enlist_query(machines, access, context).await?;
            self.bind_and_mark(machines, bind, launch.is_last).await?
        } else {
            self.enlist_without_waiting(machines, access, context).await?;
            self.bind_until_agreed(machines, portal, context, bind, launch.is_last).await?
        };
        let mut tries = self.tries();
        tries.is_careful |= job.route.effects.may_lock;
        let pass = if is_write { Some(self.pass(machines, &mut tries, context).await?) } else { None };
        let check = (is_write || !tables.locks.is_empty()).then(|| KeyCheck::new(tables, &marks));
        if launch.is_last {
            self.client.acknowledge();
        }
        self.txn.conns(machines).for_each(|(machine, conn)| launch.run(machine, conn, check.as_ref()));
        if is_watched {
            let watched = pass.map(|pass| Watched { pass, tries: &mut tries, starts_at_once: true });
            if !self.read_ahead(machines, watched).await? {
                return Err(self.start_over_with(tries));
            }
        }
        Ok(check.filter(|_| !portal.is_empty()))
    }

    /// Readings for snapshots on all these members.
    pub async fn pass(&mut self, machines: MachineSet, tries: &mut Tries, context: &Context) -> Result<Pass> {
        let passing = self.txn.pass(machines, MachineSet::EMPTY, tries, &context.snapshot);
        Ok(self.client.unless_interrupted(self.clock.within(passing)).await?.0)
    }

    /// The same for a statement that has yet to wait for commits. Readings mostly make that needless.
    pub async fn pass_or_wait(&mut self, machines: MachineSet, tries: &mut Tries, context: &Context) -> Result<Pass> {
        let pass = self.pass(machines, tries, context).await?;
        if !pass.is_settled(machines) {
            self.await_commits(machines, true, context);
        }
        Ok(pass)
    }

    async fn run_unless_torn(&mut self, launch: &Launch<'_>, context: &Context) -> Result<()> {
        let (machines, mut tries) = (launch.machines, self.tries());
        loop {
            let pass = self.pass_or_wait(machines, &mut tries, context).await?;
            for (machine, conn) in self.txn.conns(machines) {
                (launch.bind)(machine, conn);
                conn.add_own(Own::Mark, &[]);
                if pass.holds_gates() {
                    request::flush(conn.request());
                }
                launch.run(machine, conn, None);
            }
            let marks = self.read_marks(machines, tag::COMMAND_COMPLETE, launch.is_last).await?;
            if self.agrees(pass, &marks, &mut tries)? {
                if launch.is_last {
                    self.client.acknowledge();
                }
                return Ok(());
            }
            self.discard_replies(machines).await?;
        }
    }

    /// Binds a portal on these members of a transaction, again and again until its snapshots agree.
    pub async fn bind_until_agreed(
        &mut self,
        machines: MachineSet,
        portal: &[u8],
        context: &Context,
        bind: &dyn Fn(MachineId, &mut Conn),
        is_last: bool,
    ) -> Result<Marks> {
        let mut tries = self.tries();
        if machines.len() == 1 {
            self.await_commits(machines, true, context);
            return self.bind_and_mark(machines, bind, is_last).await;
        }
        loop {
            let pass = self.pass_or_wait(machines, &mut tries, context).await?;
            let marks = self.bind_and_mark(machines, bind, is_last).await?;
            if self.agrees(pass, &marks, &mut tries)? {
                return Ok(marks);
            }
            self.txn.conns(machines).for_each(|(_, conn)| conn.close_portal(portal));
        }
    }

    async fn bind_and_mark(
        &mut self,
        machines: MachineSet,
        bind: &dyn Fn(MachineId, &mut Conn),
        is_last: bool,
    ) -> Result<Marks> {
        for (machine, conn) in self.txn.conns(machines) {
            bind(machine, conn);
            conn.add_own(Own::Mark, &[]);
            conn.sync_early();
        }
        self.read_marks(machines, tag::READY_FOR_QUERY, is_last).await
    }

    /// Reads each machine's replies up to the first with the tag `until`.
    async fn read_marks(&mut self, mut waiting: MachineSet, until: u8, is_last: bool) -> Result<Marks> {
        let mut marks = Vec::with_capacity(waiting.len());
        while !waiting.is_empty() {
            let (machine, frame) = self.next(waiting).await?;
            match frame.tag {
                tag::PARSE_COMPLETE if is_last => self.client.acknowledge_parse(),
                tag::DATA_ROW => marks.push((machine, frame.body)),
                tag if tag == until => waiting = waiting.minus(MachineSet::only(machine)),
                _ => {}
            }
        }
        Ok(marks)
    }

    /// Lets go of the gates.
    fn agrees(&self, pass: Pass, marks: &Marks, tries: &mut Tries) -> Result<bool> {
        let marks: Option<Vec<_>> = marks.iter().map(|(machine, body)| Some((*machine, Mark::read(body)?))).collect();
        self.txn.agrees(&pass, &marks.ok_or_else(attempts::no_mark)?, tries)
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

    /// For a portal that has given its last row. It is too late to start over.
    pub async fn check_key_changes(&mut self, check: &KeyCheck) -> Result<()> {
        let machines: MachineSet = check.snapshots.iter().map(|(machine, _)| *machine).collect();
        for (machine, conn) in self.txn.conns(machines) {
            conn.add_own(Own::CheckKeyChanges, &check.arguments(machine));
            conn.sync();
        }
        self.discard_replies(machines).await
    }
}
