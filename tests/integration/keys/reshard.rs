//! Giving tables that have rows other rules.

use nix::sys::signal::Signal;

use super::*;

const ALL: &str = "SELECT tenant, n, total FROM totals ORDER BY 1, 2";

/// Plain tables, of 200 orders with a line each.
async fn with_orders() -> Cluster {
    let cluster = Cluster::new().await;
    cluster
        .both(
            "CREATE TABLE orders (id serial PRIMARY KEY, tenant int NOT NULL, n int, twice int GENERATED ALWAYS AS (2 * n) STORED);
             CREATE TABLE lines (order_id int REFERENCES orders, tenant int, total int);
             CREATE VIEW totals AS SELECT o.tenant, n, total FROM orders o LEFT JOIN lines ON order_id = id;
             INSERT INTO orders (tenant, n) SELECT n % 20, n FROM generate_series(1, 200) n;
             INSERT INTO lines SELECT id, tenant, twice FROM orders",
        )
        .await;
    cluster
}

fn spawn(cluster: &Cluster, arguments: &[&str], pauses: &Pauses) -> Process {
    let Login { port, user, password, database } = cluster.proxy_login();
    let url = format!("postgres://{user}:{password}@127.0.0.1:{port}/{database}");
    cluster.spawn(&[&["reshard", "--proxy", &url], arguments].concat(), &[pauses.env()])
}

async fn reach(process: &mut Process, pauses: &Pauses, point: &str) {
    wait_until(point, async || pauses.is_reached(point) || process.exit_status().is_some()).await;
    assert!(pauses.is_reached(point), "{}", process.output());
}

/// Gives whether it succeeded, and what it said.
async fn reshard(cluster: &Cluster, arguments: &[&str]) -> (bool, String) {
    let pauses = Pauses::create();
    let mut process = spawn(cluster, arguments, &pauses);
    (process.wait().await.success(), process.output())
}

#[tokio::test]
async fn plain_tables_are_sharded_and_then_get_other_keys() {
    let cluster = with_orders().await;
    let by_tenant = "SELECT keyway.shard_table('orders', 'tenant'), keyway.shard_table('lines', 'tenant'), keyway.colocate_references('lines')";
    let by_range =
        "SELECT keyway.range_table('orders', 'id', '{100}'), keyway.range_table('lines', 'order_id', '{100}')";
    cluster.both("INSERT INTO lines VALUES (1, 2, -1)").await;
    let (succeeded, said) = reshard(&cluster, &["orders", "--rules", by_tenant]).await;
    assert!(!succeeded && said.contains("lines_order_id_fkey"), "{said}");
    cluster.both("DELETE FROM lines WHERE total = -1").await;
    assert_eq!(counts(&cluster, "orders").await, [200, 0, 0, 0]);

    for (arguments, condition, used) in [
        (&["orders", "--rules", by_tenant][..], "tenant = 7", 4),
        (&["orders=id", "lines=tenant"], "id = 7", 4),
        (&["orders", "--rules", by_range], "id < 50", 2),
    ] {
        let (succeeded, said) = reshard(&cluster, arguments).await;
        assert!(succeeded && said.contains("Copied public.lines: 200 rows."), "{said}");
        assert_eq!(counts(&cluster, "lines").await.iter().filter(|&&count| count > 0).count(), used);
        assert_reach(&cluster, "orders", &[(condition, 1)]).await;
        assert_eq!(sqlstate(&cluster.proxy().await, "INSERT INTO lines VALUES (-5, 1, 0)").await, "23503");
        cluster.both("INSERT INTO orders (tenant, n) SELECT 3, -n FROM generate_series(1, 8) n").await;
        assert_same(&cluster, &[ALL, "SELECT count(DISTINCT id) FROM orders"]).await;
    }
    assert_clean(&cluster).await;
}

#[tokio::test]
async fn statements_wait_and_are_routed_afresh_and_a_kill_changes_no_row() {
    let cluster = with_orders().await;
    cluster.both("CREATE TABLE other (n int)").await;
    let second = cluster.another_proxy(&[]).await;
    let (older, waiting, free) = (cluster.proxy().await, second.login().connect().await, cluster.proxy().await);
    let (arguments, mut held) = (["orders=id", "lines=order_id"], 0.0);
    for is_killed in [true, false] {
        let pauses = Pauses::create();
        pauses.arm("reshard-caught-up");
        pauses.arm("reshard-committing");
        let mut process = spawn(&cluster, &arguments, &pauses);
        reach(&mut process, &pauses, "reshard-caught-up").await;
        run(&older, "BEGIN; INSERT INTO other VALUES (1)").await;
        pauses.release("reshard-caught-up");
        // A transaction that began before the hold may still use the tables, and is waited for.
        eventually(&cluster.machine(0).await, "SELECT count(*) FROM keyway.held_table", "2").await;
        run(&older, "UPDATE lines SET total = total + 1; COMMIT").await;
        run(&cluster.oracle().await, "UPDATE lines SET total = total + 1").await;
        reach(&mut process, &pauses, "reshard-committing").await;
        let end = async {
            wait_until("it is held", async || second.metric("keyway_held_statements_total").await > held).await;
            run(&free, "INSERT INTO other VALUES (2)").await;
            if is_killed {
                process.signal(Signal::SIGKILL)
            } else {
                pauses.release("reshard-committing")
            }
            assert_eq!(process.wait().await.success(), !is_killed, "{}", process.output());
            // Spares the test the wait for the hold to run out.
            run(&cluster.machine(0).await, "UPDATE keyway.held_table SET since = since - interval '10 s'").await;
        };
        assert_eq!(tokio::join!(value(&waiting, "SELECT count(*) FROM totals"), end).0, "200");
        held = second.metric("keyway_held_statements_total").await;
        assert_eq!(counts(&cluster, "orders").await[0] == 200, is_killed);
    }
    assert_same(&cluster, &[ALL]).await;
    assert_clean(&cluster).await;
}

#[tokio::test]
#[ignore = "slow: run with --ignored"]
async fn a_proxy_that_is_stopped_throughout_does_not_answer_by_the_old_rule() {
    let cluster = with_orders().await;
    let mut second = cluster.another_proxy(&[]).await;
    let client = second.login().connect().await;
    run(&client, ALL).await;
    second.process.signal(Signal::SIGSTOP);
    let change = async {
        let (succeeded, said) = reshard(&cluster, &["orders=id", "lines=order_id"]).await;
        second.process.signal(Signal::SIGCONT);
        assert!(succeeded, "{said}");
    };
    let (answer, ()) = tokio::join!(client.query_one("SELECT count(*) FROM orders", &[]), change);
    assert!(answer.ok().is_none_or(|row| row.get::<_, i64>(0) == 200));
    eventually(&client, "SELECT count(*) FROM orders", "200").await;
}

/// Nothing of a run is left, on any machine.
async fn assert_no_shadows(cluster: &Cluster) {
    let left = "SELECT (SELECT count(*) FROM pg_namespace WHERE nspname = 'keyway_reshard') + (SELECT count(*) FROM keyway.row_change)
        + (SELECT count(*) FROM pg_trigger WHERE tgname = 'keyway_reshard_log') + (SELECT count(*) FROM keyway.shadow)
        + (SELECT count(*) FROM keyway.index_entry WHERE split_part(entry, ':', 1)::int NOT IN (SELECT id FROM keyway.index_binding))";
    assert_eq!(cluster.on_machines(left).await, ["0"; 4]);
}

/// Runs `changes` on both sides after the copy, again before the last hold, and once more at the end.
async fn reshard_amid(cluster: &Cluster, arguments: &[&str], changes: &str) {
    let (pauses, points) = (Pauses::create(), ["reshard-copied", "reshard-caught-up"]);
    points.iter().for_each(|point| pauses.arm(point));
    let mut process = spawn(cluster, arguments, &pauses);
    for point in points {
        reach(&mut process, &pauses, point).await;
        cluster.both(changes).await;
        pauses.release(point);
    }
    assert!(process.wait().await.success(), "{}", process.output());
    cluster.both(changes).await;
    assert_no_shadows(cluster).await;
}

#[tokio::test]
#[ignore = "slow: run with --ignored"]
async fn tables_of_every_build_take_writes_meanwhile_and_keep_all_that_they_had() {
    let cluster = Cluster::new().await;
    let columns =
        "gone text, a int, b int, email text, twice int GENERATED ALWAYS AS (2 * b) STORED, big text, doc json,
                   ratio float8, span int4range, PRIMARY KEY (a, b), CHECK (b >= 0)";
    cluster.sharded("wide", "a", columns).await;
    run(&cluster.proxy().await, "SELECT keyway.global_index('wide', 'email'), keyway.shard_table('parted', 'a')").await;
    cluster
        .both(
            "ALTER TABLE wide DROP gone, ALTER big SET STORAGE EXTERNAL, SET (fillfactor = 70), ADD UNIQUE (email);
             CREATE INDEX ON wide (lower(email)) WHERE b > 3; CREATE INDEX ON wide USING gist (span);
             CREATE INDEX ON wide (ratio); CREATE INDEX ON wide (ratio);
             CREATE TABLE parted (a int, b int, note text) PARTITION BY RANGE (b);
             CREATE TABLE low PARTITION OF parted FOR VALUES FROM (0) TO (20);
             CREATE TABLE high PARTITION OF parted DEFAULT; CREATE INDEX ON parted (b);
             INSERT INTO wide (a, b, email, big, doc, ratio, span)
             SELECT n % 9, n, n || '@x', repeat(md5(n::text), 200), '{ \"n\": \"(,)\" }', n / 7::float8, int4range(n, n + 2)
             FROM generate_series(1, 60) n;
             INSERT INTO parted SELECT n % 5, n % 30, nullif(n % 3, 0)::text FROM generate_series(1, 120) n;
             ALTER TABLE wide ADD late int DEFAULT 5, SET (toast.autovacuum_enabled = off);
             CREATE TYPE pair AS (x int, y text); CREATE TYPE mood AS ENUM ('glad'); CREATE DOMAIN own_mood AS mood;
             CREATE TABLE typed (k int NOT NULL, p pair NOT NULL, m own_mood NOT NULL, n int, UNIQUE (p, m, k));
             INSERT INTO typed SELECT n, (n, 'y')::pair, 'glad', 0 FROM generate_series(1, 9) n;
             CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE division_by_zero; END';
             CREATE TRIGGER fail AFTER TRUNCATE ON typed EXECUTE FUNCTION fail(); ALTER TABLE typed ENABLE ALWAYS TRIGGER fail",
        )
        .await;
    // Two rows trade their emails, rows change machine and partition, and some have twins.
    let changes = "BEGIN; UPDATE wide SET email = email || '!' WHERE b IN (1, 2);
        UPDATE wide SET email = (3 - left(email, 1)::int) || '@x' WHERE b IN (1, 2); COMMIT;
        UPDATE wide SET a = a + 1, late = late + 1 WHERE b % 7 = 3; UPDATE wide SET b = b + 1000 WHERE b % 11 = 5;
        DELETE FROM wide WHERE b = (SELECT min(b) FROM wide WHERE b > 20);
        UPDATE typed SET n = n + 1;
        UPDATE parted SET b = (b + 7) % 30 WHERE a = 2; DELETE FROM parted WHERE b = 4; INSERT INTO parted VALUES (1, 4, ''), (1, 4, '')";
    let reads = [
        "SELECT a, b, email, twice, md5(big), doc::text, ratio, span, late FROM wide ORDER BY b",
        "SELECT b FROM wide WHERE email = '1@x'",
        "SELECT b FROM wide WHERE lower(email) = '8@x' AND b > 3 OR span @> 40 OR ratio = 2 ORDER BY 1",
        "INSERT INTO wide (a, b, email) VALUES (77, 77777, '2@x')",
        "SELECT * FROM parted ORDER BY a, b, note",
        "SELECT count(*) FROM low",
        "SELECT k, p::text, n FROM typed ORDER BY k",
        "TRUNCATE typed",
        "SELECT t.reloptions FROM pg_class c JOIN pg_class t ON t.oid = c.reltoastrelid WHERE c.relname = 'wide'",
    ];
    reshard_amid(&cluster, &["wide=b", "parted=b", "typed=k"], changes).await;
    cluster.same(Script::queries(reads)).await;
    assert_reach(&cluster, "wide", &[("b = 7", 1)]).await;
    assert_reach(&cluster, "parted", &[("b = 7", 1)]).await;
    assert_clean(&cluster).await;

    for rule in ["reference_table", "plain_table"] {
        let rules = format!("SELECT keyway.{rule}('wide')");
        reshard_amid(&cluster, &["wide", "--rules", &rules], changes).await;
        cluster.same(Script::queries(reads)).await;
    }
    assert_eq!(counts(&cluster, "wide").await[1..], [0; 3]);
    for index in 0..4 {
        let machine = cluster.machine(index).await;
        let faults = "CREATE EXTENSION amcheck; SELECT bt_index_parent_check(indexrelid, true) FROM pg_index
            JOIN pg_class c ON c.oid = indexrelid WHERE relam = 403 AND relkind = 'i' AND indrelid > 16384;
            SELECT count(*) FROM pg_class c JOIN pg_class t ON t.oid = c.reltoastrelid
            JOIN pg_depend d ON (d.classid, d.objid) = (t.tableoid, t.oid)
            WHERE (t.relname, t.relowner, d.refobjid) <> ('pg_toast_' || c.oid, c.relowner, c.oid) AND c.oid > 16384";
        run(&machine, faults.rsplit_once(';').unwrap().0).await;
        assert_eq!(value(&machine, faults.rsplit_once(';').unwrap().1).await, "0");
        assert_eq!(value(&machine, "SELECT count(*) FROM verify_heapam('wide')").await, "0");
    }
}

#[tokio::test]
#[ignore = "slow: run with --ignored"]
async fn what_would_spoil_the_shadows_ends_the_run_and_changes_nothing() {
    let cluster = with_orders().await;
    let by_id = ["orders=id", "lines=order_id"];
    cluster
        .both(
            "CREATE TYPE mood AS ENUM ('glad'); CREATE TABLE audited (n int); CREATE TABLE published (n int);
             CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO published VALUES (new.n); RETURN NULL; END';
             CREATE TRIGGER audit AFTER INSERT ON audited FOR EACH ROW EXECUTE FUNCTION audit()",
        )
        .await;
    run(&cluster.machine(0).await, "CREATE PUBLICATION news FOR TABLE published").await;
    for (change, complaint) in [
        ("ALTER TABLE lines ADD extra int", "was altered, emptied or rewritten"),
        ("ALTER TYPE mood RENAME VALUE 'glad' TO 'sad'", "or a type was altered"),
        ("CREATE INDEX ON lines (total)", "have changed meanwhile"),
    ] {
        let pauses = Pauses::create();
        pauses.arm("reshard-caught-up");
        let mut process = spawn(&cluster, &by_id, &pauses);
        reach(&mut process, &pauses, "reshard-caught-up").await;
        cluster.both(change).await;
        pauses.release("reshard-caught-up");
        assert!(!process.wait().await.success() && process.output().contains(complaint), "{}", process.output());
        assert_no_shadows(&cluster).await;
    }
    for (arguments, complaint) in [
        (
            &["lines", "--rules", "BEGIN; SELECT keyway.shard_table('lines', 'total'); COMMIT"][..],
            "can't be part of the rules: BEGIN",
        ),
        (&["audited=n"], "a trigger of \"audited\" locks a reference row or uses a plain table"),
        (&["published=n"], "is in publication"),
        (&["lines", "--rules", "ALTER TABLE lines ADD CHECK (total > 2)"], "violates check constraint"),
        (&["lines", "--rules", "ALTER TABLE lines ADD FOREIGN KEY (total) REFERENCES orders"], "lines_total_fkey"),
    ] {
        let (succeeded, said) = reshard(&cluster, arguments).await;
        assert!(!succeeded && said.contains(complaint), "{said}");
    }
    let emptying = "BEGIN; SELECT keyway.empty_tables('{lines}'); COMMIT";
    assert!(cluster.proxy().await.batch_execute(emptying).await.is_err());
    assert_eq!(counts(&cluster, "lines").await, [200, 0, 0, 0]);
    assert_same(&cluster, &[ALL]).await;
    assert_no_shadows(&cluster).await;
}

#[tokio::test]
async fn a_killed_run_keeps_moves_away_until_it_is_aborted() {
    let (cluster, pauses) = (with_orders().await, Pauses::create());
    pauses.arm("reshard-copied");
    let mut process = spawn(&cluster, &["orders=id", "lines=order_id"], &pauses);
    reach(&mut process, &pauses, "reshard-copied").await;
    assert!(reshard(&cluster, &["--abort"]).await.1.contains("running already"));
    process.stop(Signal::SIGKILL).await;
    cluster.both("UPDATE lines SET total = 0").await;
    let dump = cluster.proxy_login().tool("pg_dump").await.output().await.unwrap();
    let dump = String::from_utf8(dump.stdout).unwrap();
    assert!(dump.contains("COPY public.lines") && !dump.contains("keyway_reshard"), "{dump}");
    let refused = cluster.command(&["move", "--shards", "0-4095", "--to", "m2"]).await;
    assert!(refused.output().contains("keyway reshard --abort"), "{}", refused.output());
    assert!(reshard(&cluster, &["--abort"]).await.0);
    assert_no_shadows(&cluster).await;
    assert_same(&cluster, &[ALL]).await;
}

#[tokio::test]
async fn a_snapshot_from_before_the_last_changes_is_refused() {
    let (cluster, pauses) = (with_orders().await, Pauses::create());
    let (points, reader) = (["reshard-caught-up", "reshard-held"], cluster.proxy().await);
    points.iter().for_each(|point| pauses.arm(point));
    let mut process = spawn(&cluster, &["orders", "--rules", "CREATE INDEX ON orders (n)"], &pauses);
    reach(&mut process, &pauses, points[0]).await;
    run(&reader, "DELETE FROM lines").await;
    pauses.release(points[0]);
    reach(&mut process, &pauses, points[1]).await;
    run(&reader, "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT count(*) FROM pg_class").await;
    pauses.release(points[1]);
    assert!(process.wait().await.success(), "{}", process.output());
    let answer = reader.query_one("SELECT count(*) FROM lines", &[]).await;
    assert_eq!(answer.unwrap_err().code().unwrap().code(), "40001");
}

#[tokio::test]
#[ignore = "slow: run with --ignored"]
async fn pgbench_runs_through_a_change_of_key_and_loses_nothing() {
    let cluster = Cluster::new().await;
    let (login, client) = (cluster.proxy_login(), cluster.proxy().await);
    run(&client, "SELECT keyway.shard_table('pgbench_accounts', 'aid')").await;
    login.pgbench("-i -s 1").await;
    let change = async {
        eventually(&client, "SELECT count(*) > 20 FROM pgbench_history", "t").await;
        reshard(&cluster, &["pgbench_history=aid", "pgbench_tellers=tid", "pgbench_branches=bid"]).await
    };
    let (mut change, mut done) = (std::pin::pin!(futures::future::maybe_done(change)), 0);
    while matches!(*change, futures::future::MaybeDone::Future(_)) {
        let mut load = std::pin::pin!(login.pgbench("-n -c 3 -t 40 -M prepared"));
        tokio::select! { _ = &mut load => {}, () = &mut change => drop(load.await) }
        done += 120;
    }
    let (succeeded, said) = change.take_output().unwrap();
    assert!(succeeded, "{said}");
    let totals = "SELECT count(*), sum(delta) = ALL (SELECT sum(abalance) FROM pgbench_accounts UNION ALL
        SELECT sum(tbalance) FROM pgbench_tellers UNION ALL SELECT sum(bbalance) FROM pgbench_branches) FROM pgbench_history";
    let row = client.query_one(totals, &[]).await.unwrap();
    assert_eq!((row.get::<_, i64>(0), row.get::<_, bool>(1)), (done, true));
    assert!(counts(&cluster, "pgbench_history").await.iter().all(|&count| count > 0));
}

#[tokio::test]
async fn a_shadow_takes_all_that_its_table_had_or_else_gives_it_its_rows() {
    let cluster = Cluster::builder().role("reader").start().await;
    let schema = "
        CREATE TABLE kinds (id int PRIMARY KEY)
        CREATE TABLE a (id int GENERATED ALWAYS AS IDENTITY (START 7) PRIMARY KEY, gone int, n serial, kind int REFERENCES kinds, note text DEFAULT 'x' NOT NULL, UNIQUE (id, n) DEFERRABLE) WITH (fillfactor = 70)
        CREATE TABLE b (id int PRIMARY KEY, a int REFERENCES a ON DELETE CASCADE)
        ALTER TABLE a DROP gone, ALTER note SET STATISTICS 50, ENABLE ROW LEVEL SECURITY, REPLICA IDENTITY FULL
        CREATE INDEX lowered ON a (lower(note)); ALTER TABLE a CLUSTER ON lowered
        INSERT INTO a (note) SELECT 'n' || n FROM generate_series(1, 40) n
        INSERT INTO b SELECT id, id FROM a
        ALTER TABLE a ADD CONSTRAINT late CHECK (id > 20) NOT VALID; ALTER TABLE b ADD CHECK (id > 20) NOT VALID
        CREATE VIEW v WITH (security_barrier) AS SELECT id, note FROM a GROUP BY id
        CREATE FUNCTION notes() RETURNS bigint LANGUAGE sql RETURN (SELECT count(*) FROM a)
        CREATE FUNCTION doubled(b) RETURNS int LANGUAGE sql RETURN 2 * $1.id
        CREATE FUNCTION same() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END'
        CREATE TRIGGER same BEFORE UPDATE ON a FOR EACH ROW EXECUTE FUNCTION same(); ALTER TABLE a DISABLE TRIGGER same
        CREATE POLICY low ON a FOR SELECT TO reader USING (id < 10); CREATE STATISTICS pairs ON id, n FROM a
        GRANT SELECT, UPDATE (note) ON a TO reader; GRANT USAGE ON a_id_seq TO reader
        COMMENT ON TABLE a IS 't'; COMMENT ON COLUMN a.note IS 'c'; COMMENT ON INDEX lowered IS 'i'; COMMENT ON CONSTRAINT a_pkey ON a IS 'k'; COMMENT ON POLICY low ON a IS 'p'";
    crate::apps::agree(&cluster, schema).await;
    let dump = async || {
        let output = cluster.proxy_login().tool("pg_dump").await.arg("--schema-only").output().await.unwrap();
        let text = String::from_utf8(output.stdout).unwrap();
        text.lines().filter(|line| !line.starts_with('\\')).map(str::to_owned).collect::<Vec<_>>()
    };
    let (client, oids) =
        (cluster.proxy().await, "SELECT oid FROM pg_class WHERE relname IN ('a', 'b') ORDER BY relname");
    let (before, former) = (dump().await, rows(&client, oids).await);
    let done = cluster.command(&["reshard", "a=id", "b=a", "--proxy", &cluster.proxy_login().url()]).await;
    assert!(done.status.success(), "{}", done.output());
    assert_eq!(dump().await, before);
    let now = rows(&client, oids).await;
    assert_eq!([now[0] == former[0], now[1] == former[1]], [false, true]);
    let later = "
        SELECT * FROM v ORDER BY id
        SELECT notes()
        INSERT INTO a (note) VALUES ('new') RETURNING id > 46, n > 40
        23503: INSERT INTO a (kind) VALUES (1)
        DELETE FROM a WHERE id < 30
        SELECT id, doubled(b) FROM b ORDER BY 1";
    crate::apps::agree(&cluster, later).await;
    assert!(cluster.command(&["verify"]).await.status.success());
}
