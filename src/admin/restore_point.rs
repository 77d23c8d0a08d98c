//! `keyway restore-point`: a named place in every machine's log, which no commit across machines straddles.
//!
//! Such a commit holds each writer's gate until it has ended there. So while every gate is held here,
//! each one is behind us on all its machines or ahead on all.

use std::time::{Duration, Instant};

use futures::future::{join_all, try_join_all};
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

#[derive(Serialize)]
struct Point {
    name: String,
    machines: Vec<Place>,
}

#[derive(Serialize)]
struct Place {
    machine: String,
    lsn: String,
    wal_file: String,
}

pub async fn make(config: &Config, name: &str, json: bool) -> Result<()> {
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
    take_gates(&gated, &links).await?;
    pause::at("restore-point-gated").await;

    let mark = async |(machine, link): (&Machine, &Lease)| -> Result<Place> {
        let query = "SELECT lsn::text, pg_walfile_name(lsn) FROM pg_create_restore_point($1) lsn";
        let row = link.query_one(query, &[&name]).await?;
        Ok(Place { machine: machine.dialer.name.clone(), lsn: row.try_get(0)?, wal_file: row.try_get(1)? })
    };
    let marking = async {
        // Home goes last, so that it has drawn every id that the others hold.
        let mut places = try_join_all(machines.iter().zip(&links).skip(1).map(mark)).await?;
        places.insert(HOME, mark((&machines[HOME], &links[HOME])).await?);
        // A commit shows that its lock was held throughout.
        try_join_all(links.iter().chain(&homes).map(|link| link.batch_execute("COMMIT"))).await?;
        turn.confirm().await?;
        // A point is of use once its file has been archived.
        try_join_all(links[..machines.len()].iter().map(|link| link.batch_execute("SELECT pg_switch_wal()"))).await?;
        Ok(places)
    };
    let unusable =
        |error: Error| error.hint("Some machines may have the point. Don't use it, and choose another name.");
    let point = Point { name: name.to_owned(), machines: marking.await.map_err(unusable)? };
    super::print(&point, json, |point| {
        let rows = point.machines.iter().map(|own| [own.machine.clone(), own.lsn.clone(), own.wal_file.clone()]);
        let table = grid(["MACHINE", "LSN", "WAL FILE"], rows).unwrap_or_default();
        format!("{table}\n\nRestore every machine with recovery_target_name = '{}'.", point.name)
    })
}

/// Takes the lock on a database's home that keeps moves from starting, and machines from coming or going.
async fn freeze(config: &Config) -> Result<(Lease, Vec<Machine>)> {
    let (members, machines) = Members::open(config).await?;
    let home = machines[HOME].control(4 * PATIENCE).await?;
    home.batch_execute("BEGIN; SELECT keyway.lock_schema(); SELECT keyway.require_no_move()").await?;
    members.list(&home).await.map(|machines| (home, machines))
}

/// In machine order, as commits take them.
async fn take_gates(machines: &[Machine], links: &[Lease]) -> Result<()> {
    let start = Instant::now();
    'attempt: loop {
        for (at, link) in links.iter().enumerate() {
            match link.batch_execute(LOCK).await {
                Err(error) if error.code() == Some(&SqlState::LOCK_NOT_AVAILABLE) => {
                    join_all(links[..=at].iter().map(|link| link.batch_execute("ROLLBACK"))).await;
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
