//! Sharding by range, and splitting one.

use super::*;
use crate::moves::Paused;

async fn ranged(cluster: &Cluster, table: &str, key: &str, starts: &str, columns: &str) {
    run(&cluster.proxy().await, &format!("SELECT keyway.range_table('{table}', '{key}', ARRAY[{starts}])")).await;
    cluster.both(&format!("CREATE TABLE {table} ({columns})")).await;
}

#[tokio::test]
async fn conditions_reach_only_the_machines_that_can_match() {
    let cluster = Cluster::new().await;
    ranged(&cluster, "days", "day", "'2025-02-01', '2025-03-01', '2025-04-01'", "day date").await;
    ranged(&cluster, "words", "word", "'g', 'n', 't'", "word text COLLATE \"C\"").await;
    ranged(&cluster, "names", "name", "'g', 'n', 't'", "name text COLLATE \"en-x-icu\"").await;
    ranged(&cluster, "loans", "branch, member", "'{b}', '{b,50}', '{c}'", "branch text, member int").await;
    let letters = "SELECT chr(n) || 'x' FROM generate_series(65, 122) n";
    cluster
        .both(&format!(
            "INSERT INTO days SELECT date '2025-01-01' + generate_series(0, 119); INSERT INTO words {letters};
             INSERT INTO names {letters}; INSERT INTO loans SELECT chr(97 + n % 3), n FROM generate_series(0, 99) n"
        ))
        .await;
    assert_eq!(counts(&cluster, "days").await, [31, 28, 31, 30]);
    let days = [
        ("day = '2025-03-01'", 1),
        ("day > '2025-03-31'", 1),
        ("day >= date '2025-03-31'", 2),
        ("'2025-02-01' > day", 1),
        ("day BETWEEN '2025-02-01' AND '2025-03-01'", 2),
        ("day NOT BETWEEN '2025-02-01' AND '2025-03-01'", 4),
        ("day BETWEEN SYMMETRIC '2025-03-01' AND '2025-02-01'", 4),
        ("day >= '2025-02-01' AND day < '2025-03-01'", 1),
        ("day < '2025-01-09' OR day > '2025-04-09'", 2),
        ("day = ANY ('{2025-01-05,2025-01-06}')", 1),
        ("NOT day < '2025-04-01'", 4),
        ("day < timestamp '2025-02-01 10:00'", 4),
        ("day > 'March 31, 2025'", 4),
    ];
    assert_reach(&cluster, "days", &days).await;
    let words = [
        ("word >= 'n' AND word < 't'", 1),
        ("word LIKE 'h%'", 1),
        ("word LIKE '%x'", 4),
        ("word ILIKE 'h%'", 4),
        ("word > 'u' COLLATE \"en-x-icu\"", 4),
    ];
    assert_reach(&cluster, "words", &words).await;
    assert_reach(&cluster, "names", &[("name > 'u'", 4), ("name LIKE 'h_'", 1), ("name = 'Ux'", 1)]).await;
    let loans = [
        ("branch = 'a'", 1),
        ("branch = 'b'", 2),
        ("branch = 'b' AND member >= 50", 1),
        ("member = 4", 4),
        ("(branch, member) IN (('a', 3), ('c', 2))", 2),
    ];
    assert_reach(&cluster, "loans", &loans).await;
    // The outer join keeps the days that fail its condition.
    assert_same(&cluster, &["SELECT count(*) FROM days a LEFT JOIN days b ON a.day = b.day AND a.day > '2025-04-01'"])
        .await;
    assert_clean(&cluster).await;
}

#[tokio::test]
async fn times_are_placed_rightly_in_any_zone_and_style() {
    let cluster = Cluster::new().await;
    ranged(
        &cluster,
        "events",
        "at",
        "'2025-02-01', '2025-03-01', '2025-04-01'",
        "at timestamptz DEFAULT '2025-03-09 10:00Z', n int",
    )
    .await;
    let script = Script::queries([
        "SET TimeZone = 'Asia/Tokyo'; SET DateStyle = 'SQL, DMY'",
        "INSERT INTO events VALUES ('2025-02-01 08:00', 1), ('2025-02-01 10:00', 2), ('01/03/2025 09:00', 3), (DEFAULT, 4)",
        "INSERT INTO events VALUES ('2025-04-01', 5)",
    ])
    .copy("COPY events FROM STDIN", ["2025-02-01 08:59\t6\n01/04/2025 09:00\t7\n2025-04-02 00:00+00\t8\n"])
    .copy("COPY events (n) FROM STDIN", ["9\n"])
    .copy("COPY events FROM STDIN", ["soon\t10\n"])
    .query("SELECT n FROM events WHERE at < '2025-02-01 09:00' OR at >= date '2025-04-01' ORDER BY n");
    cluster.same(script).await;
    assert_eq!(counts(&cluster, "events").await, [2, 1, 4, 2]);
    let cases = [
        ("at >= '2025-04-01 00:00+00'", 1),
        ("at >= '2025-04-01'", 2),
        ("at BETWEEN '2025-03-12' AND '2025-03-20'", 1),
    ];
    assert_reach(&cluster, "events", &cases).await;
}

#[tokio::test]
async fn a_range_is_split_and_one_half_moved_under_writes() {
    let cluster = Cluster::new().await;
    ranged(&cluster, "accounts", "id", "'100'", "id int PRIMARY KEY, n int NOT NULL DEFAULT 0").await;
    ranged(&cluster, "cards", "account", "'100'", "account bigint REFERENCES accounts").await;
    cluster
        .both("INSERT INTO accounts SELECT generate_series(0, 299); INSERT INTO cards SELECT id FROM accounts")
        .await;
    let (proxy, other) = (cluster.proxy().await, cluster.another_proxy(&[]).await);
    let writer = other.login().connect().await;

    run(&writer, "BEGIN; UPDATE accounts SET n = 0 WHERE id = 250").await;
    assert_eq!(sqlstate(&proxy, "SELECT keyway.split_range('accounts', '200')").await, "55P03");
    run(&writer, "COMMIT").await;
    let shard = value(&proxy, "SELECT keyway.split_range('accounts', '200')").await;
    assert_eq!(counts(&cluster, "accounts").await, [100, 0, 200, 0]);
    let mover = Paused::at(&cluster, &shard, "m4", "move-following").await;
    for sql in [
        "UPDATE accounts SET n = n + 1 WHERE id >= 150",
        "INSERT INTO accounts VALUES (900)",
        "UPDATE cards SET account = 900 WHERE account = 150",
    ] {
        run(&writer, sql).await;
        run(&cluster.oracle().await, sql).await;
    }
    mover.finish("move-following").await;
    assert_eq!(
        (counts(&cluster, "accounts").await, counts(&cluster, "cards").await),
        (vec![100, 0, 100, 101], vec![100, 0, 99, 101])
    );
    assert_same(&cluster, &["SELECT * FROM accounts LEFT JOIN cards ON id = account ORDER BY 1"]).await;
    assert_reach(&cluster, "cards", &[("account >= 200", 1), ("account >= 199", 2)]).await;
    let ranges = rows(&proxy, "SELECT start, machine FROM keyway.ranges WHERE name = 'cards'").await;
    assert_eq!(ranges, ["NULL|m1", "100|m3", "200|m4"]);

    // Declaring the first ranges again changes nothing.
    run(&proxy, "SELECT keyway.range_table('accounts', 'id', '{100}')").await;
    for (sql, state) in [
        ("split_range('accounts', '0200')", "22023"),
        ("split_range('accounts', 'many')", "22P02"),
        ("split_range('nothing', '1')", "42809"),
        ("range_table('accounts', 'id', '{5}')", "0A000"),
    ] {
        assert_eq!(sqlstate(&proxy, &format!("SELECT keyway.{sql}")).await, state, "{sql}");
    }
    assert_clean(&cluster).await;
}

#[tokio::test]
async fn an_arrays_members_are_read_as_the_type_that_they_share() {
    let cluster = Cluster::new().await;
    run(&cluster.proxy().await, "SELECT keyway.range_table('events', 'at', '{2025-01-02 05:00, 2025-03-01}')").await;
    cluster.both("CREATE TABLE events (at timestamp); INSERT INTO events VALUES ('2025-01-02'), ('2025-02-01')").await;
    let members = "ARRAY['2025-01-02 10:00', '2025-02-01'::date]";
    let (own_type, cast) = (format!("at = ANY ({members})"), format!("at = ANY ({members}::timestamp[])"));
    assert_reach(&cluster, "events", &[(&own_type, 4), (&cast, 1)]).await;
    assert_eq!(rows(&cluster.proxy().await, "SELECT shard FROM keyway.ranges ORDER BY 1").await, ["0", "1366", "2731"]);
}
