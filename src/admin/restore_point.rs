//! `keyway restore-point`: a named place in every machine's log, or a time, which no commit across machines straddles.
//!
//! Such a commit holds each writer's gate until it has ended there. So while every gate is held here,
//! each one is behind us on all its machines or ahead on all.

use std::time::{Duration, Instant};

use futures::future::{join_all, try_join_all};
use itertools::Itertools;
use serde::Serialize;
use tokio::time::sleep;
use tokio_postgres::error::SqlState;

use super::grid;
use crate::catalog::databases::{self, Turn};
use crate::catalog::{Lease, Machine, Members};
use crate::config::{Config, HOME};
use crate::error::{Error, Result, code};
use crate::pause;

/// Longer than recovery takes to settle a commit that holds a gate.
const PATIENCE: Duration = Duration::from_secs(15);
/// Commits queue behind this lock, so the machine limits both the wait for it and how long it is held.
const LOCK: &str = "BEGIN; SET LOCAL lock_timeout = '100ms'; SET LOCAL idle_in_transaction_session_timeout = '8s';
    LOCK keyway.gate IN SHARE MODE";

/// Commits are held for as long as the machines' clocks differ, and about a second more.
const MAX_SKEW: i64 = 3 * SECOND;
const SECOND: i64 = 1_000_000;
const MAY_NAME: &str = "SELECT has_function_privilege('pg_create_restore_point(text)', 'EXECUTE') AND has_function_privilege('pg_switch_wal()', 'EXECUTE')";

#[derive(Serialize)]
#[serde(untagged)]
enum Point {
    Named { name: String, machines: Vec<Place> },
    Timed { time: String },
}

#[derive(Serialize)]
struct Place {
    machine: String,
    lsn: String,
    wal_file: String,
}

pub async fn make(config: &Config, name: Option<&str>, json: bool) -> Result<()> {
    // No database is half made or half dropped at the point.
    let turn = Turn::take(config).await?;
    let (home, machines) = freeze(config).await?;
    let (mut homes, mut gated) = (vec![home], machines.clone());
    for other in databases::others(config).await? {
        let (home, machines) = freeze(&other).await?;
        homes.push(home);
        gated.extend(machines);
    }
    let links = try_join_all(gated.iter().map(|machine| machine.control(4 * PATIENCE))).await?;
    let own = &links[..machines.len()];
    let rights: Vec<bool> = try_join_all(own.iter().map(|link| link.query_one_scalar(MAY_NAME, &[]))).await?;
    let name = name.filter(|_| !rights.contains(&false));
    take_gates(&gated, &links).await?;
    pause::at("restore-point-gated").await;

    let marking = async {
        let point = match name {
            Some(name) => Point::Named { name: name.to_owned(), machines: mark(name, &machines, own).await? },
            None => Point::Timed { time: outlast_a_second(&links).await? },
        };
        // A commit shows that its lock was held throughout.
        try_join_all(links.iter().chain(&homes).map(|link| link.batch_execute("COMMIT"))).await?;
        turn.confirm().await?;
        // A point is of use once its file has been archived. Recovery reaches a time only if a later commit follows.
        let close = if name.is_some() { "SELECT pg_switch_wal()" } else { "SELECT keyway.await_replica()" };
        try_join_all(own.iter().map(|link| link.batch_execute(close))).await?;
        Ok(point)
    };
    let unusable = |error: Error| match name {
        Some(_) => error.hint("Some machines may have the point. Don't use it, and choose another name."),
        None => error,
    };
    super::print(&marking.await.map_err(unusable)?, json, |point| match point {
        Point::Named { name, machines } => {
            let rows = machines.iter().map(|own| [own.machine.clone(), own.lsn.clone(), own.wal_file.clone()]);
            let table = grid(["MACHINE", "LSN", "WAL FILE"], rows).unwrap_or_default();
            format!("{table}\n\nRestore every machine with recovery_target_name = '{name}'.")
        }
        Point::Timed { time } => format!("Restore every machine with recovery_target_time = '{time}'."),
    })
}

async fn mark(name: &str, machines: &[Machine], links: &[Lease]) -> Result<Vec<Place>> {
    let mark = async |(machine, link): (&Machine, &Lease)| -> Result<Place> {
        let query = "SELECT lsn::text, pg_walfile_name(lsn) FROM pg_create_restore_point($1) lsn";
        let row = link.query_one(query, &[&name]).await?;
        Ok(Place { machine: machine.dialer.name.clone(), lsn: row.try_get(0)?, wal_file: row.try_get(1)? })
    };
    // Home goes last, so that it has drawn every id that the others hold.
    let mut places = try_join_all(machines.iter().zip(links).skip(1).map(mark)).await?;
    places.insert(HOME, mark((&machines[HOME], &links[HOME])).await?);
    Ok(places)
}

/// Waits until every machine's clock has passed a whole second that none had reached, and gives that. Services take no finer time.
async fn outlast_a_second(links: &[Lease]) -> Result<String> {
    let read = async || -> Result<Vec<i64>> {
        Ok(try_join_all(
            links.iter().map(|link| link.query_one_scalar("SELECT keyway.microseconds(clock_timestamp())", &[])),
        )
        .await?)
    };
    let (start, clocks) = (Instant::now(), read().await?);
    let [earliest, latest] = [clocks.iter().min(), clocks.iter().max()].map(|own| own.copied().unwrap_or_default());
    let skew = latest - earliest + start.elapsed().as_micros() as i64;
    if skew > MAX_SKEW {
        let message = format!("the machines' clocks differ by {:.1} s", skew as f64 / SECOND as f64);
        return Err(Error::new(code::WRONG_STATE, message).hint("Synchronize them, and try again."));
    }
    let time = ((latest + SECOND / 2) / SECOND + 1) * SECOND;
    let until = time + skew + SECOND / 10;
    let still = format!("SELECT setval('keyway.still_until', {until})");
    try_join_all(links.iter().map(|link| link.batch_execute(&still))).await?;
    if read().await?.iter().any(|clock| *clock >= time) {
        return Err(Error::new(code::WRONG_STATE, "a machine was too slow to answer").hint("Try again."));
    }
    while read().await?.iter().any(|clock| *clock <= time + SECOND / 20) {
        sleep(Duration::from_millis(50)).await;
    }
    let print = "SELECT to_char(to_timestamp($1::int8) AT TIME ZONE 'UTC', 'YYYY-MM-DD HH24:MI:SS+00')";
    Ok(links[HOME].query_one_scalar(print, &[&(time / SECOND)]).await?)
}

/// Takes the locks on a database's home that keep machines from coming or going, and moves from taking their next step.
async fn freeze(config: &Config) -> Result<(Lease, Vec<Machine>)> {
    let (members, machines) = Members::open(config).await?;
    let (home, start) = (machines[HOME].control(4 * PATIENCE).await?, Instant::now());
    loop {
        home.batch_execute("BEGIN; SELECT keyway.lock_schema(); SELECT keyway.lock_cluster()").await?;
        // Such a move changes its machines' shards, and holds statements meanwhile.
        let switching = "SELECT id FROM keyway.running_move WHERE state IN ('holding', 'switching') LIMIT 1";
        let Some(id) = home.query_opt_scalar::<i64, _>(switching, &[]).await? else {
            return members.list(&home).await.map(|machines| (home, machines));
        };
        home.batch_execute("ROLLBACK").await?;
        if start.elapsed() > PATIENCE {
            return Err(Error::new(code::WRONG_STATE, format!("move {id} is switching")).hint("See keyway move list."));
        }
        sleep(Duration::from_millis(50)).await;
    }
}

/// In machine order, as commits take them.
async fn take_gates(machines: &[Machine], links: &[Lease]) -> Result<()> {
    let (start, order) = (Instant::now(), (0..links.len()).sorted_by_key(|&at| machines[at].id).collect_vec());
    'attempt: loop {
        for (taken, &at) in order.iter().enumerate() {
            let link = &links[at];
            match link.batch_execute(LOCK).await {
                Err(error) if error.code() == Some(&SqlState::LOCK_NOT_AVAILABLE) => {
                    join_all(order[..=taken].iter().map(|&at| links[at].batch_execute("ROLLBACK"))).await;
                    pause::at("restore-point-blocked").await;
                    if start.elapsed() > PATIENCE {
                        let message = format!("a commit is in doubt on machine \"{}\"", machines[at].dialer.name);
                        return Err(Error::new(code::LOCK_NOT_AVAILABLE, message)
                            .hint("See keyway status, and check that a proxy is running."));
                    }
                    sleep(Duration::from_millis(200)).await;
                    continue 'attempt;
                }
                outcome => outcome?,
            }
        }
        return Ok(());
    }
}
