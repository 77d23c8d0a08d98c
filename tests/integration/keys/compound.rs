//! Keys of several columns.

use super::*;

#[tokio::test]
async fn a_whole_key_goes_to_one_machine_however_its_row_was_written() {
    let cluster = Cluster::new().await;
    let columns =
        "branch text DEFAULT 'east', member int, day date DEFAULT '2025-03-01', n serial, PRIMARY KEY (branch, member)";
    cluster.sharded("loans", "branch, member", columns).await;
    cluster
        .sharded("fines", "branch, who", "branch varchar, who bigint, FOREIGN KEY (branch, who) REFERENCES loans")
        .await;
    let statements = [
        "INSERT INTO loans SELECT 'central', generate_series(1, 60)",
        "INSERT INTO loans (member, branch) VALUES (1, 'west'), (1 + 1, lower('WEST')), (3, DEFAULT) RETURNING branch, member",
        "INSERT INTO loans VALUES ('west', 9), ('central', 7), ('west', 10) ON CONFLICT (member, branch) DO NOTHING RETURNING member",
        "INSERT INTO fines SELECT branch, member FROM loans WHERE member % 2 = 0",
        "INSERT INTO fines VALUES ('nowhere', 1)",
        "INSERT INTO loans VALUES ('west', NULL)",
        "UPDATE fines SET who = who - 1 WHERE branch = 'central'",
        "MERGE INTO loans l USING (SELECT 'north' b, generate_series(1, 9) m) s ON member = m AND b = branch \
         WHEN NOT MATCHED THEN INSERT (member, branch) VALUES (m, b)",
    ];
    let script = Script::queries(statements)
        .copy("COPY loans (member, branch) FROM STDIN (FORMAT csv)", ["100,\"a,b\"\n101,south\n102,south\n"])
        .copy("COPY loans (member) FROM STDIN (HEADER)", ["member\n200\n201\n202\n203\n"])
        .query("SELECT branch, member, who FROM loans LEFT JOIN (SELECT branch, who, who AS member FROM fines) f USING (branch, member) ORDER BY 1, 2");
    cluster.same(script).await;
    assert!(counts(&cluster, "loans").await.iter().all(|&count| count > 5));
    let cases = [
        ("branch = 'central' AND member = 7", 1),
        ("(member, branch) = (201, 'east')", 1),
        ("branch = 'central'", 4),
        ("member = 7", 4),
    ];
    assert_reach(&cluster, "loans", &cases).await;

    let proxy = cluster.proxy().await;
    assert_eq!(value(&proxy, "SELECT keyway.shard_of('loans', '{central,7}')").await, "3000");
    for (on, strategy) in [("l.branch = f.branch AND member = who", "merge"), ("member = who", "finish")] {
        let route = rows(&proxy, &format!("EXPLAIN (ROUTE) SELECT 1 FROM loans l JOIN fines f ON {on}")).await;
        assert!(route[0].starts_with(strategy), "{route:?}");
    }
    assert_eq!(sqlstate(&proxy, "INSERT INTO loans VALUES ('x', 1) ON CONFLICT (member) DO NOTHING").await, "42P10");
    run(&proxy, "CREATE FUNCTION owed(int) RETURNS void LANGUAGE sql AS 'DELETE FROM fines WHERE who = $1'").await;
    run(&proxy, "SELECT keyway.route_function('owed', '$1')").await;
    assert!(value(&proxy, "EXPLAIN (ROUTE) SELECT owed(1)").await.starts_with("code|"));
    run(&proxy, "ALTER TABLE loans RENAME member TO reader").await;
    assert_eq!(value(&proxy, "SELECT key FROM keyway.tables WHERE name = 'loans'").await, "branch, reader");
    assert_clean(&cluster).await;
}

#[tokio::test]
async fn times_hash_alike_in_the_proxy_and_on_the_machines() {
    let cluster = Cluster::new().await;
    cluster.sharded("marks", "day, local, instant", "day date, local timestamp, instant timestamptz").await;
    let times = "SELECT t, t, t FROM (SELECT timestamptz '2024-02-29 12:00Z' + n * interval '1000 days 1.25 s' \
                 FROM generate_series(-900, 3000, 13) n UNION VALUES ('infinity'::timestamptz), ('-infinity')) s (t)";
    cluster.both(&format!("INSERT INTO marks {times}")).await;
    let proxy = cluster.proxy().await;
    for row in rows(&proxy, "SELECT * FROM marks ORDER BY 1").await.iter().step_by(10) {
        let sql = format!("SELECT count(*) FROM marks WHERE (day, local, instant) = ('{}')", row.replace('|', "', '"));
        assert_eq!((machines(&proxy, &sql).await, value(&proxy, &sql).await.as_str()), (1, "1"), "{sql}");
    }
    let rounding = "SELECT keyway.shard_table('rough', 'at'); CREATE TABLE rough (at timestamp(3))";
    assert_eq!(sqlstate(&proxy, rounding).await, "0A000");
    assert_clean(&cluster).await;
}
