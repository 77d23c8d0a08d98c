//! Ids that carry their shard.

use super::*;

#[tokio::test]
async fn a_row_is_found_by_its_id_on_one_machine_even_after_it_has_moved() {
    let cluster = Cluster::new().await;
    let proxy = cluster.proxy().await;
    run(&proxy, "SELECT keyway.shard_table('orders', 'tenant'), keyway.id_column('orders', 'id')").await;
    run(&proxy, "CREATE TABLE orders (id bigint PRIMARY KEY, tenant text, tags int[] DEFAULT '{1}')").await;
    let mut ids = Vec::new();
    for tenant in ["acme", "Zoë", "acme", "other"] {
        ids.push(
            value(&proxy, &format!("INSERT INTO orders VALUES (keyway.next_id('{tenant}'), '{tenant}') RETURNING id"))
                .await,
        );
        ids.push(value(&proxy, &format!("INSERT INTO orders (tenant) VALUES ('{tenant}') RETURNING id")).await);
    }
    let numbers: Vec<i64> = ids.iter().map(|id| id.parse().unwrap()).collect();
    assert!(numbers.is_sorted() && (numbers[0] & 4095, numbers[3] & 4095) == (1267, 2882), "{numbers:?}");
    cluster.succeed(&["move", "--shards", "1267", "--to", "m4"]).await;
    run(&proxy, "ALTER TABLE orders RENAME id TO number").await;
    for id in &ids {
        let sql = format!("SELECT tags FROM orders WHERE number = {id}");
        assert_eq!((machines(&proxy, &sql).await, value(&proxy, &sql).await.as_str()), (1, "{1}"));
    }
    let upsert = format!(
        "INSERT INTO orders VALUES ({}, 'acme') ON CONFLICT (number) DO UPDATE SET tags = NULL RETURNING tags",
        ids[0]
    );
    assert_eq!(value(&proxy, &upsert).await, "NULL");
    for sql in ["INSERT INTO orders VALUES (5, 'acme')", "UPDATE orders SET tenant = 'Zoë' WHERE tenant = 'acme'"] {
        assert_eq!(sqlstate(&proxy, sql).await, "23514", "{sql}");
    }
    run(&proxy, "SELECT keyway.shard_table('old', 'k'); CREATE TABLE old (k int, id bigint, n serial); INSERT INTO old VALUES (42, 1)").await;
    for column in ["id", "n"] {
        assert_eq!(sqlstate(&proxy, &format!("SELECT keyway.id_column('old', '{column}')")).await, "0A000");
    }
    assert_clean(&cluster).await;
}

#[tokio::test]
async fn ids_of_one_shard_never_repeat_though_machines_draw_at_once_and_a_clock_is_behind() {
    let cluster = Cluster::new().await;
    // With every machine's last tick in the future, none can go by its clock.
    cluster.on_machines("SELECT setval('keyway.id_clock', 1::int8 << 50)").await;
    let draw = async |machine| {
        rows(&cluster.machine(machine).await, "SELECT keyway.next_id(42) FROM generate_series(1, 1500)").await
    };
    let ids = futures::future::join_all([0, 0, 1, 2, 3, 3].map(draw)).await.concat();
    assert_eq!(ids.iter().collect::<std::collections::HashSet<_>>().len(), 9000);
}

#[tokio::test]
async fn an_id_is_filled_into_the_row_as_its_table_now_is() {
    let cluster = Cluster::new().await;
    let proxy = cluster.proxy().await;
    run(&proxy, "SELECT keyway.shard_table('orders', 'k'), keyway.id_column('orders', 'id')").await;
    cluster.both("CREATE TABLE orders (k int, id bigint, n int)").await;
    let migration = "INSERT INTO orders (k, n) VALUES (4, 1); ALTER TABLE orders ADD note text, ALTER n TYPE numeric;
                     INSERT INTO orders (k, n, note) VALUES (4, 1.5, 'kept'); ALTER TABLE orders RENAME id TO number;
                     INSERT INTO orders (k, n) VALUES (4, 2)";
    cluster.both(migration).await;
    assert_same(&cluster, &["SELECT k, n, note FROM orders ORDER BY n"]).await;
    assert_eq!(value(&proxy, "SELECT count(DISTINCT number) FROM orders").await, "3");
}
