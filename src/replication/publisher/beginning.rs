//! Where a new slot begins. Writes are held for a moment, so that a snapshot agrees exactly with a cut.

use std::time::{Duration, Instant};

use futures::future::{join_all, try_join_all};
use tokio::time::sleep;

use super::journal::add_beginning;
use super::slots::{Slot, backlog, log_position};
use crate::catalog::{CONTROL_LIMIT, Catalog, Link, Machine};
use crate::error::{Error, Result, code};
use crate::pause;
use crate::sql::command::ExportedSnapshot;

const POLL: Duration = Duration::from_millis(5);
const FIRST_HOLD: Duration = Duration::from_millis(60);
const LONGEST_HOLD: Duration = Duration::from_secs(1);
/// This holds up no statement. It ends any autovacuum, which takes `deadlock_timeout`.
const PREPARE: &str = "BEGIN; SET LOCAL idle_in_transaction_session_timeout = '10s';
    SELECT set_config('lock_timeout', (setting::int8 + 1000)::text, true) FROM pg_settings WHERE name = 'deadlock_timeout';
    SELECT keyway.lock_user_tables('SHARE UPDATE EXCLUSIVE')";
const LOCK: &str = "SET LOCAL lock_timeout = '30ms'; SELECT keyway.lock_user_tables('SHARE')";

pub struct Beginning {
    pub position: u64,
    /// It can be imported until this is dropped.
    pub snapshot: ExportedSnapshot,
    _exporters: Vec<Link>,
}

async fn connect(machine: &Machine) -> Result<Link> {
    let link = machine.connect(CONTROL_LIMIT).await?;
    link.close_at(None);
    link.batch_execute("SET statement_timeout = 0; SET idle_in_transaction_session_timeout = 0").await?;
    Ok(link)
}

async fn on_all(links: &[Link], sql: &str) -> Result<()> {
    Ok(join_all(links.iter().map(|link| link.batch_execute(sql))).await.into_iter().collect::<Result<(), _>>()?)
}

async fn hold(home: &Machine, time: Option<Duration>) -> Result<()> {
    let seconds = time.map(|own| own.as_secs_f64());
    Ok(home.control(CONTROL_LIMIT).await?.execute("SELECT keyway.hold_statements($1)", &[&seconds]).await.map(drop)?)
}

/// Makes the machines' slots. It waits for the transactions that have written, as Postgres does.
pub async fn begin(catalog: &Catalog, slot: &Slot) -> Result<Beginning> {
    loop {
        catalog.refresh().await?;
        let machines = catalog.snapshot().home_first();
        let lockers = try_join_all(machines.iter().map(connect)).await?;
        let on_each = |sql: &'static str| {
            machines.iter().zip(&lockers).map(move |(machine, link)| async move {
                link.execute(sql, &[&slot.name_on(&catalog.cluster, machine.id)]).await
            })
        };
        pause::at("slot-making").await;
        try_join_all(on_each("SELECT keyway.create_slot($1)")).await?;
        pause::at("slot-made").await;
        let (warden, exporters) = (connect(&machines[0]).await?, try_join_all(machines.iter().map(connect)).await?);
        if stop_writes(catalog, &machines, &warden, &lockers).await? {
            return mark_beginning(catalog, slot, &machines, &warden, &lockers, exporters).await;
        }
        drop(warden);
        // A machine that has left would keep its part for ever. It may be down by now.
        join_all(on_each("SELECT pg_drop_replication_slot($1)")).await;
    }
}

/// False if the machines have changed. It keeps no lock between its attempts, since a transaction that it waits for may need any.
async fn stop_writes(catalog: &Catalog, machines: &[Machine], warden: &Link, lockers: &[Link]) -> Result<bool> {
    let mut limit = FIRST_HOLD;
    loop {
        // No machine joins, and no DDL runs, while this has its transaction open.
        warden.batch_execute("BEGIN; SELECT keyway.lock_rules()").await?;
        catalog.refresh().await?;
        if !catalog.snapshot().home_first().iter().map(|own| own.id).eq(machines.iter().map(|own| own.id)) {
            return Ok(false);
        }
        warden.batch_execute("SELECT keyway.require_home()").await?;
        // DDL that has committed on home may still be prepared on the others.
        on_all(&lockers[1..], "SELECT keyway.lock_rules()").await?;
        match try_locking(&machines[0], lockers, limit).await {
            Err(error) if [code::LOCK_NOT_AVAILABLE, code::DEADLOCK].contains(&error.code()) => {}
            Ok(false) => {}
            outcome => return outcome,
        }
        on_all(lockers, "ROLLBACK").await.and(hold(&machines[0], None).await)?;
        warden.batch_execute("ROLLBACK").await?;
        sleep(4 * limit).await;
        limit = LONGEST_HOLD.min(2 * limit);
    }
}

/// Takes the snapshot and the cut, and lets the writes go on.
async fn mark_beginning(
    catalog: &Catalog,
    slot: &Slot,
    machines: &[Machine],
    warden: &Link,
    lockers: &[Link],
    exporters: Vec<Link>,
) -> Result<Beginning> {
    pause::at("slot-holding").await;
    let epoch = catalog.snapshot().epoch;
    let export = async |(machine, link): (&Machine, &Link)| {
        link.batch_execute("BEGIN ISOLATION LEVEL REPEATABLE READ").await?;
        Ok::<_, Error>((machine.id, link.query_one_scalar("SELECT pg_export_snapshot()", &[]).await?))
    };
    let parts = try_join_all(machines.iter().zip(&exporters).map(export)).await?;
    // No stream stores a cut meanwhile, so none goes beyond this one.
    warden.batch_execute("SET LOCAL idle_in_transaction_session_timeout = '10s'; SELECT keyway.lock_cuts()").await?;
    let position = async |machine: &Machine| Ok::<_, Error>((machine.id, log_position(machine).await?));
    let logs = try_join_all(machines.iter().map(position)).await?.into_iter().collect();
    // A commit shows that its locks were held throughout.
    on_all(lockers, "COMMIT").await?;
    hold(&machines[0], None).await?;
    let backlogs = try_join_all(lockers.iter().map(|link| backlog(&catalog.cluster, link))).await?;
    let position = add_beginning(warden, &logs, backlogs.iter().sum()).await?;
    warden.execute("SELECT keyway.confirm_slot($1, $2)", &[&slot.id, &(position as i64)]).await?;
    warden.batch_execute("COMMIT").await?;
    Ok(Beginning { position, snapshot: ExportedSnapshot { epoch, parts }, _exporters: exporters })
}

/// The locks are what keeps writes out. The hold only lets the open transactions end, which would otherwise queue behind them.
async fn try_locking(home: &Machine, lockers: &[Link], limit: Duration) -> Result<bool> {
    on_all(lockers, PREPARE).await?;
    hold(home, Some(limit + LONGEST_HOLD)).await?;
    let start = Instant::now();
    while start.elapsed() < limit {
        sleep(POLL).await;
        let writers: Vec<bool> =
            try_join_all(lockers.iter().map(|link| link.query_one_scalar("SELECT keyway.has_writers()", &[]))).await?;
        if !writers.contains(&true) {
            return on_all(lockers, LOCK).await.map(|()| true);
        }
    }
    Ok(false)
}
