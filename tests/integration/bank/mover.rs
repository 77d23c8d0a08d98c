//! Random moves, some of which are killed, paused or cancelled.

use std::cell::Cell;
use std::time::Duration;

use nix::sys::signal::Signal;
use rand::Rng;
use rand::rngs::StdRng;
use tokio::time::{sleep, timeout};

use crate::support::{Cluster, eventually, rows};

/// Longer than a mover's lease.
const LONG_PAUSE: Duration = Duration::from_secs(5);

/// Counts in `done` the commands that moved their shards.
pub async fn keep_moving(cluster: &Cluster, mut random: StdRng, open: &Cell<bool>, done: &Cell<u64>) {
    while open.get() {
        let first = random.random_range(0..3800);
        let shards = format!("{first}-{}", first + random.random_range(0..296));
        let target = format!("m{}", random.random_range(1..=cluster.machines.count));
        let mut mover = cluster.spawn(&["move", "--shards", &shards, "--to", &target], &[]);
        let (fate, calm) = (random.random_range(0..8), Duration::from_millis(random.random_range(50..1200)));
        if timeout(calm, mover.wait()).await.is_err() {
            match fate {
                0 => mover.signal(Signal::SIGKILL),
                1 => {
                    mover.signal(Signal::SIGSTOP);
                    sleep(LONG_PAUSE).await;
                    mover.signal(Signal::SIGCONT);
                }
                2 => cancel_latest(cluster).await,
                _ => {}
            }
        }
        while mover.exit_status().is_none() && open.get() {
            sleep(Duration::from_millis(20)).await;
        }
        let has_moved = mover.exit_status().is_some_and(|status| status.success()) && mover.output().contains("done");
        done.set(done.get() + u64::from(has_moved));
        sleep(calm / 2).await;
    }
}

async fn cancel_latest(cluster: &Cluster) {
    let listed = cluster.command(&["move", "list", "--json"]).await;
    if listed.status.success()
        && let Some(latest) = listed.json().as_array().and_then(|moves| moves.last())
    {
        // It may come too late, or meet a machine that is down.
        cluster.command(&["move", "cancel", &latest["id"].to_string()]).await;
    }
}

/// Waits for the proxies to finish what is left, and says how the moves ended.
pub async fn outcomes(cluster: &Cluster) -> String {
    let home = cluster.machine(0).await;
    eventually(&home, "SELECT count(*) FROM keyway.moves WHERE finished_at IS NULL", "0").await;
    rows(&home, "SELECT count(*) || ' ' || state FROM keyway.moves GROUP BY state ORDER BY state").await.join(", ")
}
