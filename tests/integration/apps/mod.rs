//! What applications do that were not written for a sharded database.

mod foreign_keys;
mod functions;
mod migrations;
mod null_keys;
mod random;
mod statements;
mod tenants;
mod unique;

use tokio_postgres::{Client, SimpleQueryMessage};

use crate::support::*;

/// Rows, in order if the statement asks for one, and then the count; or the SQLSTATE.
async fn answer(client: &Client, sql: &str) -> Result<Vec<String>, String> {
    let messages = client.simple_query(sql).await.map_err(|error| error.code().unwrap().code().to_owned())?;
    let show = |message: SimpleQueryMessage| match message {
        SimpleQueryMessage::Row(row) => Some(format!("{:?}", (0..row.len()).map(|at| row.get(at)).collect::<Vec<_>>())),
        SimpleQueryMessage::CommandComplete(count) => Some(count.to_string()),
        _ => None,
    };
    let mut lines: Vec<String> = messages.into_iter().filter_map(show).collect();
    if !sql.contains("ORDER BY") {
        lines.sort();
    }
    Ok(lines)
}

/// Runs each line through the proxy and on the oracle, which must agree. A line may start with a word:
///
/// - `rule:` runs through the proxy only;
/// - `refused:` must be refused there;
/// - `direct:` must also need only one machine;
/// - a SQLSTATE, which both must give.
pub async fn agree(cluster: &Cluster, script: &str) {
    agree_on(&cluster.proxy().await, &cluster.oracle().await, script).await;
}

pub async fn agree_on(proxy: &Client, oracle: &Client, script: &str) {
    let mut faults = Vec::new();
    for line in script.lines().map(str::trim).filter(|line| !line.is_empty()) {
        let (word, sql) = line.split_once(": ").filter(|(word, _)| !word.contains(' ')).unwrap_or(("", line));
        if word == "direct" {
            let route = rows(proxy, &format!("EXPLAIN (ROUTE) {sql}")).await;
            faults.extend((!route[0].starts_with("direct")).then(|| format!("{sql}\n  runs as {route:?}")));
        }
        let wanted = match word {
            "rule" => {
                run(proxy, sql).await;
                continue;
            }
            "refused" => Err("0A000".to_owned()),
            _ => answer(oracle, sql).await,
        };
        let is_meant =
            wanted.as_ref().map_or_else(|state| [state, "refused"].contains(&word), |_| ["", "direct"].contains(&word));
        assert!(is_meant, "{sql}\n  gives {wanted:?} on the oracle");
        let got = answer(proxy, sql).await;
        if got != wanted {
            let cause = if got.is_err() { format!("{:?}", proxy.simple_query(sql).await.err()) } else { String::new() };
            faults.push(format!("{sql}\n  gave {got:?} for {wanted:?} {cause}"));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

async fn assert_verified(cluster: &Cluster) {
    let report = cluster.command(&["verify"]).await.output();
    assert!(report.contains("no problems"), "{report}");
}

async fn await_lock_wait(cluster: &Cluster) {
    let waiting =
        "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'";
    wait_until("a wait for a lock", async || cluster.on_machines(waiting).await.iter().any(|count| count != "0")).await;
}
