//! Starting a statement, or a step of one, on several machines so that their snapshots agree.
//!
//! A query takes its snapshot when it is bound, so it runs only once the machines' marks have shown that they agree.
//! A write takes its own only when it runs, so it is watched until it has, and is undone if they don't.

use crate::backend::{Conn, Own};
use crate::error::{Result, field};
use crate::exec::attempts::start_over_with;
use crate::exec::key_check::{KeyCheck, Marks};
use crate::exec::run::attempt;
use crate::exec::run::watch::{Watched, read_ahead};
use crate::exec::{Context, Job, StatementRun};
use crate::pause;
use crate::placement::{MachineId, MachineSet};
use crate::plan::{Access, Tables};
use crate::sql::names::Effect;
use crate::txn::gate::{Mark, Pass};
use crate::txn::{Transaction, Tries};
use crate::wire::{request, tag};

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

/// Whether the snapshots must agree. A query is then bound on all its machines before it gives anything.
pub fn binds_together(run: &StatementRun<'_>, machines: MachineSet, tables: &Tables, context: &Context) -> bool {
    machines.len() > 1 && tables.reads && run.wants_statement_snapshot(context)
}

/// Leaves the machines busy with its results. Gives a check that is due once a named portal has been read.
pub async fn start_on_machines(
    run: &mut StatementRun<'_>,
    job: &Job<'_>,
    launch: &Launch<'_>,
) -> Result<Option<KeyCheck>> {
    job.check_fan_out(launch.machines)?;
    if !launch.tables.locks.is_empty() {
        pause::at("step-locking").await;
    }
    let outcome = launch_on_machines(run, job, launch).await;
    outcome.map_err(|error| if launch.is_as_written { error } else { error.without(field::POSITION) })
}

async fn launch_on_machines(
    run: &mut StatementRun<'_>,
    job: &Job<'_>,
    launch: &Launch<'_>,
) -> Result<Option<KeyCheck>> {
    let Launch { machines, tables, portal, bind, .. } = *launch;
    // A machine where a write finds no rows needn't be prepared, and only it can tell.
    let (context, access) = (job.context, launch.access.min(Access::MayWrite));
    let is_together = launch.takes_snapshot && binds_together(run, machines, tables, context);
    let is_watched = portal.is_empty() && run.attempt.is_some() && (!tables.locks.is_empty() || is_together);
    if !is_together {
        run.enlist_query(machines, access, context).await?;
        for (machine, conn) in run.txn.conns(machines) {
            bind(machine, conn);
            launch.run(machine, conn, None);
        }
        return if is_watched { read_ahead(run, machines, None).await.map(|_| None) } else { Ok(None) };
    }
    // A quick read that may run twice doesn't wait to be told that its snapshots agree.
    if access == Access::Reads
        && portal.is_empty()
        && !job.route.effects.has(Effect::MayAct)
        && !job.needs.is_slow.get()
    {
        run.enlist_without_waiting(machines, access, context).await?;
        return run_unless_torn(run, launch, context).await.map(|()| None);
    }
    run.open_transaction();
    let is_write = launch.access == Access::Writes;
    let marks = if is_write {
        run.enlist_query(machines, access, context).await?;
        bind_and_mark(run, machines, bind, launch.is_last).await?
    } else {
        run.enlist_without_waiting(machines, access, context).await?;
        bind_until_agreed(run, machines, portal, context, bind, launch.is_last).await?
    };
    let mut tries = run.tries();
    tries.is_careful |= job.route.effects.has(Effect::MayLock);
    let pass = if is_write { Some(pass_gates(run, machines, &mut tries, context).await?) } else { None };
    let check = (is_write || !tables.locks.is_empty()).then(|| KeyCheck::new(tables, &marks));
    if launch.is_last {
        run.client.acknowledge();
    }
    run.txn.conns(machines).for_each(|(machine, conn)| launch.run(machine, conn, check.as_ref()));
    if is_watched {
        let watched = pass.map(|pass| Watched { pass, tries: &mut tries, starts_at_once: true });
        if !read_ahead(run, machines, watched).await? {
            return Err(start_over_with(run, tries));
        }
    }
    Ok(check.filter(|_| !portal.is_empty()))
}

/// Readings for snapshots on all these members.
pub async fn pass_gates(
    run: &mut StatementRun<'_>,
    machines: MachineSet,
    tries: &mut Tries,
    context: &Context,
) -> Result<Pass> {
    let passing = run.txn.pass(machines, MachineSet::EMPTY, tries, &context.snapshot);
    Ok(run.client.wait(passing).await?.0)
}

/// The same for a statement that has yet to wait for commits. Readings mostly make that needless.
pub async fn pass_or_wait(
    run: &mut StatementRun<'_>,
    machines: MachineSet,
    tries: &mut Tries,
    context: &Context,
) -> Result<Pass> {
    let pass = pass_gates(run, machines, tries, context).await?;
    if !pass.is_settled(machines) {
        run.await_commits(machines, true, context);
    }
    Ok(pass)
}

async fn run_unless_torn(run: &mut StatementRun<'_>, launch: &Launch<'_>, context: &Context) -> Result<()> {
    let (machines, mut tries) = (launch.machines, run.tries());
    loop {
        let pass = pass_or_wait(run, machines, &mut tries, context).await?;
        for (machine, conn) in run.txn.conns(machines) {
            (launch.bind)(machine, conn);
            conn.add_own(Own::Mark, &[]);
            if pass.holds_gates() {
                request::flush(conn.request());
            }
            launch.run(machine, conn, None);
        }
        let marks = read_marks(run, machines, tag::COMMAND_COMPLETE, launch.is_last).await?;
        if marks_agree(run.txn, pass, &marks, &mut tries)? {
            if launch.is_last {
                run.client.acknowledge();
            }
            return Ok(());
        }
        run.discard_replies(machines).await?;
    }
}

/// Binds a portal on these members of a transaction, again and again until its snapshots agree.
pub async fn bind_until_agreed(
    run: &mut StatementRun<'_>,
    machines: MachineSet,
    portal: &[u8],
    context: &Context,
    bind: &dyn Fn(MachineId, &mut Conn),
    is_last: bool,
) -> Result<Marks> {
    let mut tries = run.tries();
    if machines.len() == 1 {
        run.await_commits(machines, true, context);
        return bind_and_mark(run, machines, bind, is_last).await;
    }
    loop {
        let pass = pass_or_wait(run, machines, &mut tries, context).await?;
        let marks = bind_and_mark(run, machines, bind, is_last).await?;
        if marks_agree(run.txn, pass, &marks, &mut tries)? {
            return Ok(marks);
        }
        run.txn.conns(machines).for_each(|(_, conn)| conn.close_portal(portal));
    }
}

async fn bind_and_mark(
    run: &mut StatementRun<'_>,
    machines: MachineSet,
    bind: &dyn Fn(MachineId, &mut Conn),
    is_last: bool,
) -> Result<Marks> {
    for (machine, conn) in run.txn.conns(machines) {
        bind(machine, conn);
        conn.add_own(Own::Mark, &[]);
        conn.sync_early();
    }
    read_marks(run, machines, tag::READY_FOR_QUERY, is_last).await
}

/// Reads each machine's replies up to the first with the tag `until`.
async fn read_marks(run: &mut StatementRun<'_>, mut waiting: MachineSet, until: u8, is_last: bool) -> Result<Marks> {
    let mut marks = Vec::with_capacity(waiting.len());
    while !waiting.is_empty() {
        let (machine, frame) = run.next(waiting).await?;
        match frame.tag {
            tag::PARSE_COMPLETE if is_last => run.client.acknowledge_parse(),
            tag::DATA_ROW => marks.push((machine, frame.body)),
            tag if tag == until => waiting = waiting.minus(MachineSet::only(machine)),
            _ => {}
        }
    }
    Ok(marks)
}

/// Lets go of the gates.
fn marks_agree(txn: &Transaction, pass: Pass, marks: &Marks, tries: &mut Tries) -> Result<bool> {
    let marks: Option<Vec<_>> = marks.iter().map(|(machine, body)| Some((*machine, Mark::read(body)?))).collect();
    txn.agrees(&pass, &marks.ok_or_else(attempt::no_mark)?, tries)
}

/// Joins several machines for a query that is only explained.
pub async fn enlist_many(
    run: &mut StatementRun<'_>,
    machines: MachineSet,
    access: Access,
    job: &Job<'_>,
) -> Result<()> {
    job.check_fan_out(machines)?;
    run.enlist(machines, access.min(Access::MayWrite), job.context).await
}
