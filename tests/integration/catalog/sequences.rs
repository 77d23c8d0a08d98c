//! Sequences never give a value twice, on one machine or on two.

use std::collections::HashSet;

use super::{as_owner, assert_refused};
use crate::support::{Cluster, interleaving, rows, run, sqlstate, value};

/// One value from each machine, in machine order.
async fn draw(cluster: &Cluster, sequence: &str) -> Vec<i64> {
    let values = cluster.on_machines(&format!("SELECT nextval('{sequence}')")).await;
    values.iter().map(|value| value.parse().unwrap()).collect()
}

#[tokio::test]
async fn machines_take_turns_at_the_users_step() {
    let (cluster, owner) = as_owner().await;
    run(
        &owner,
        &interleaving(
            "public.up,public.down",
            "CREATE SEQUENCE up INCREMENT 10 START 100; CREATE SEQUENCE down INCREMENT -1",
        ),
    )
    .await;
    assert_eq!([draw(&cluster, "up").await, draw(&cluster, "up").await], [[100, 110, 120, 130], [140, 150, 160, 170]]);
    assert_eq!([draw(&cluster, "down").await, draw(&cluster, "down").await], [[-1, -2, -3, -4], [-5, -6, -7, -8]]);
    run(&owner, "ALTER SEQUENCE up MAXVALUE 100000").await;
    assert_eq!(draw(&cluster, "up").await, [180, 190, 200, 210]);
    run(&owner, "ALTER SEQUENCE up RESTART WITH 7").await;
    assert_eq!(draw(&cluster, "up").await, [7, 17, 27, 37]);
}

#[tokio::test]
async fn truncate_restarts_every_machine_in_its_own_turn() {
    let cluster = Cluster::new().await;
    cluster.sharded("t", "k", "k int, id int GENERATED ALWAYS AS IDENTITY").await;
    draw(&cluster, "t_id_seq").await;
    run(&cluster.proxy().await, "TRUNCATE t RESTART IDENTITY").await;
    assert_eq!(draw(&cluster, "t_id_seq").await, [1, 2, 3, 4]);
}

#[tokio::test]
async fn a_plain_tables_sequence_counts_on_home_until_a_sharded_table_shares_it() {
    let (cluster, owner) = as_owner().await;
    run(&owner, "CREATE TABLE p (id serial, n int)").await;
    assert_eq!(rows(&owner, "INSERT INTO p (n) VALUES (0), (0), (0) RETURNING id").await, ["1", "2", "3"]);
    run(&owner, "ALTER SEQUENCE p_id_seq MAXVALUE 1000").await;
    assert_eq!(sqlstate(&cluster.machine(1).await, "SELECT nextval('p_id_seq')").await, "2200H");
    run(&owner, "SELECT keyway.shard_table('s', 'k')").await;
    run(&owner, "CREATE TABLE s (k int, id int DEFAULT nextval('p_id_seq'))").await;
    assert_eq!(draw(&cluster, "p_id_seq").await, [4, 5, 6, 7]);
}

#[tokio::test]
async fn setval_raises_every_machine() {
    let (cluster, owner) = as_owner().await;
    run(&owner, &interleaving("public.s", "CREATE SEQUENCE s")).await;
    assert_eq!(value(&owner, "SELECT setval('s', 1002)").await, "1002");
    let drawn: HashSet<i64> = [draw(&cluster, "s").await, draw(&cluster, "s").await].concat().into_iter().collect();
    assert_eq!(drawn, (1003..=1010).collect());
}

#[tokio::test]
async fn a_new_increment_repeats_nothing_however_far_a_machine_has_run_ahead() {
    let (cluster, owner) = as_owner().await;
    run(&owner, &interleaving("public.s", "CREATE SEQUENCE s INCREMENT 2")).await;
    let mut drawn = draw(&cluster, "s").await;
    let ahead = rows(&cluster.machine(2).await, "SELECT nextval('s') FROM generate_series(1, 200)").await;
    drawn.extend(ahead.iter().map(|value| value.parse::<i64>().unwrap()));

    assert_refused(&owner, "ALTER SEQUENCE s INCREMENT 3").await;
    for change in ["INCREMENT 6", "INCREMENT 3 RESTART WITH 10000"] {
        run(&owner, &format!("ALTER SEQUENCE s {change}")).await;
        for _ in 0..5 {
            drawn.extend(draw(&cluster, "s").await);
        }
    }
    assert_eq!(drawn.iter().collect::<HashSet<_>>().len(), drawn.len(), "{drawn:?}");
}

#[tokio::test]
async fn a_serial_column_is_not_added_to_rows_on_several_machines() {
    let cluster = Cluster::new().await;
    let client = cluster.proxy().await;
    cluster.sharded("t", "k", "k int8").await;
    for key in cluster.keys::<2>().await {
        run(&client, &format!("INSERT INTO t VALUES ({key})")).await;
    }
    assert_refused(&client, "ALTER TABLE t ADD id serial").await;
}
