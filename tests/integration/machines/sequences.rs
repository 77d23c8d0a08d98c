//! No value of a sequence is given twice, as machines come and go.

use std::collections::HashSet;

use tokio_postgres::Client;

use super::add;
use crate::support::*;

/// Draws from every machine, from the later ones more, and checks that all values are new.
async fn draw(machines: &[Client], seen: &mut HashSet<(&'static str, i64)>) {
    for (position, machine) in machines.iter().enumerate() {
        for sequence in ["up", "down", "cached"] {
            let query = format!("SELECT nextval('{sequence}') FROM generate_series(1, {})", 20 + 7 * position);
            for value in rows(machine, &query).await {
                assert!(seen.insert((sequence, value.parse().unwrap())), "{sequence} gave {value} again on {position}");
            }
        }
    }
}

#[tokio::test]
async fn shares_are_halved_and_used_again() {
    let cluster = Cluster::new().await;
    let (client, mut seen) = (cluster.proxy().await, HashSet::new());
    let create = "CREATE SEQUENCE up AS int; CREATE SEQUENCE down INCREMENT -3; CREATE SEQUENCE cached CACHE 50";
    run(&client, &interleaving("public.up,public.down,public.cached", create)).await;
    let mut machines = futures::future::join_all((0..4).map(|index| cluster.machine(index))).await;
    draw(&machines, &mut seen).await;
    machines.push(add(&cluster, "m5").await.connect().await);
    draw(&machines, &mut seen).await;

    // Home is moved on, by a number of its own steps that is no multiple of the others'.
    for change in [
        "CREATE TABLE wait_for_the_new_machine ()",
        "SELECT setval('up', 1002), setval('cached', 100002)",
        "ALTER SEQUENCE up MAXVALUE 2000000000; ALTER SEQUENCE cached MAXVALUE 2000000000",
        "SELECT setval('up', 5006); ALTER SEQUENCE up MAXVALUE 2000000001",
        "ALTER SEQUENCE down INCREMENT -6",
        "ALTER SEQUENCE up RESTART WITH 10007",
        "ALTER SEQUENCE up RESTART WITH 20011 INCREMENT 5",
    ] {
        run(&client, change).await;
        draw(&machines, &mut seen).await;
    }

    // The removed machine is far ahead of the others, and its successor must start beyond it.
    for _ in 0..10 {
        draw(&machines[4..], &mut seen).await;
    }
    machines.pop();
    cluster.succeed(&["machine", "remove", "m5"]).await;
    machines.push(add(&cluster, "m6").await.connect().await);
    for _ in 0..10 {
        draw(&machines, &mut seen).await;
    }
    let shares = "SELECT string_agg(slot || '/' || slots, ' ' ORDER BY slot) FROM keyway.sequence_share";
    assert_eq!(value(&machines[0], shares).await, "0/4 1/8 2/4 3/4 5/8");
}
