use super::*;

const PEOPLE: &str = "
    rule: SELECT keyway.shard_table('people', 'org')
    CREATE TABLE people (id bigserial PRIMARY KEY, org int NOT NULL, email text UNIQUE, visits int DEFAULT 0)
    INSERT INTO people (org, email) SELECT g, 'p' || g FROM generate_series(1, 12) g";

#[tokio::test]
async fn every_kind_of_unique_index_holds_across_machines() {
    let script = "
        rule: SELECT keyway.shard_table('things', 'k')
        CREATE EXTENSION citext; CREATE TYPE mood AS ENUM ('up', 'down')
        CREATE TABLE things (k int, a int, b varchar(9), c citext, n numeric, tags int[], m mood, t timestamptz, open boolean, twice int GENERATED ALWAYS AS (a * 2) STORED)
        INSERT INTO things SELECT g, g, 'b' || g, 'c' || g, g, ARRAY[g], CASE g WHEN 1 THEN 'up'::mood END, NULL, g = 1 FROM generate_series(1, 12) g
        23505: CREATE UNIQUE INDEX ON things ((k / 20 + a % 11))
        23505: CREATE UNIQUE INDEX CONCURRENTLY rest ON things ((a % 11))
        DROP INDEX IF EXISTS rest
        CREATE UNIQUE INDEX CONCURRENTLY ON things (lower(b))
        CREATE UNIQUE INDEX ON things (c); CREATE UNIQUE INDEX ON things (n); CREATE UNIQUE INDEX ON things (tags)
        CREATE UNIQUE INDEX ON things (twice); CREATE UNIQUE INDEX ON things (m, t) NULLS NOT DISTINCT WHERE m IS NOT NULL
        CREATE UNIQUE INDEX ON things ((true)) WHERE open
        23505: INSERT INTO things (k, b) VALUES (1, 'x'), (2, 'y'), (3, 'z'), (4, 'B9')
        23505: INSERT INTO things (k, n) SELECT g, 77 FROM generate_series(1, 2) g
        refused: ALTER TABLE things ADD EXCLUDE (a WITH =)
        UPDATE things SET a = a + 100, b = b || 'x'
        UPDATE things SET k = k + 1
        ALTER TABLE things ALTER n TYPE numeric(9, 2), DROP tags
        SET TimeZone = 'Asia/Kolkata'; SET DateStyle = 'SQL, DMY'; INSERT INTO things (k, m, t) VALUES (1, 'down', '2020-01-02 03:04+00')";
    let clashes = [
        "b = 'B1X'",
        "c = 'C1'",
        "n = 1.000",
        "a = 101",
        "m = 'up'",
        "open = true",
        "m = 'down', t = '2020-01-02 03:04+00'",
    ];
    let clashes = clashes
        .map(|set| (3..7).map(|k| format!("\n23505: UPDATE things SET {set} WHERE k = {k}")).collect::<String>());
    let cluster = Cluster::new().await;
    let freed =
        "\nUPDATE things SET open = false WHERE open \n UPDATE things SET open = true WHERE k = 5 \n TABLE things";
    agree(&cluster, &format!("{script}{}{freed}", clashes.concat())).await;
    cluster.same(Script::new().copy("COPY things (k, c) FROM STDIN", ["1\tnew\n2\tC9\n3\tC8\n"])).await;
    assert_verified(&cluster).await;
}

#[tokio::test]
async fn an_index_under_a_colocated_parent_needs_no_other_machine() {
    let cluster = Cluster::new().await;
    let script = "
        rule: SELECT keyway.shard_table(t, 'firm'), keyway.colocate_references(t) FROM unnest('{bills,taxes}'::text[]) t
        CREATE TABLE bills (id serial PRIMARY KEY, firm int NOT NULL)
        CREATE TABLE taxes (firm int NOT NULL, bill int NOT NULL REFERENCES bills, tax int NOT NULL, UNIQUE (bill, tax))";
    agree(&cluster, script).await;
    let (proxy, explain) = (cluster.proxy().await, "EXPLAIN (ROUTE) INSERT INTO taxes VALUES (1, 1, 1)");
    assert_eq!(rows(&proxy, explain).await.len(), 1);
    run(&proxy, "ALTER TABLE taxes DROP CONSTRAINT taxes_bill_fkey").await;
    assert!(rows(&proxy, explain).await[1].starts_with("check|4|"));
}

#[tokio::test]
async fn a_write_that_is_not_checked_is_refused() {
    let cluster = Cluster::new().await;
    agree(&cluster, PEOPLE).await;
    let machine = cluster.machine(1).await;
    assert_eq!(sqlstate(&machine, "UPDATE people SET email = 'x' || email").await, "0A000");
    run(&machine, "UPDATE people SET visits = 1, email = email").await;
}

#[tokio::test]
async fn on_conflict_finds_its_row_on_any_machine() {
    let cluster = Cluster::new().await;
    let upserts = (1..7).map(|org| {
        format!(
            "
            INSERT INTO people (org, email) VALUES ({org}, 'p9') ON CONFLICT (email) DO UPDATE SET visits = people.visits + 1 RETURNING org, visits
            BEGIN; UPDATE people SET visits = visits + 10 WHERE org = 1
            INSERT INTO people (org, email) VALUES ({org}, 'p8') ON CONFLICT DO NOTHING
            INSERT INTO people VALUES (500, {org}, 'new') ON CONFLICT ON CONSTRAINT people_pkey DO UPDATE SET visits = excluded.org
            COMMIT
            23505: INSERT INTO people VALUES (600, {org}, 'p7') ON CONFLICT (id) DO NOTHING
            23505: INSERT INTO people VALUES (500, {org}, 'x') ON CONFLICT (id) DO UPDATE SET email = 'p7'"
        )
    });
    let bulk = "
        INSERT INTO people (org, email) SELECT g, 'p' || g FROM generate_series(1, 20) g ON CONFLICT (email) DO UPDATE SET visits = 7
        SELECT org, email, visits FROM people";
    agree(&cluster, &format!("{PEOPLE}{}{bulk}", upserts.collect::<String>())).await;
    let (proxy, sql) = (
        cluster.proxy().await,
        "INSERT INTO people (org, email) VALUES ($1, 'p3') ON CONFLICT (email) DO UPDATE SET visits = $1",
    );
    for org in 1..7i32 {
        assert_eq!(proxy.execute(sql, &[&org]).await.unwrap(), 1);
        assert_eq!(proxy.query_one(&format!("{sql} RETURNING org"), &[&org]).await.unwrap().get::<_, i32>(0), 3);
    }
}

#[tokio::test]
async fn racing_upserts_make_one_row_and_count_every_visit() {
    let cluster = Cluster::new().await;
    let script = "
        rule: SELECT keyway.shard_table(t, 'id') FROM unnest('{probed,indexed}'::text[]) t; SELECT keyway.global_index('indexed', 'email')
        CREATE TABLE probed (id bigserial PRIMARY KEY, email text UNIQUE, visits int DEFAULT 1); CREATE TABLE indexed (LIKE probed INCLUDING ALL)";
    agree(&cluster, script).await;
    for table in ["probed", "indexed"] {
        let visit = async |_| {
            let client = cluster.proxy().await;
            for turn in 0..12 {
                let set = "ON CONFLICT (email) DO UPDATE SET visits = own.visits + 1";
                run(&client, &format!("INSERT INTO {table} AS own (email) VALUES ('e{}') {set}", turn / 2)).await;
            }
        };
        futures::future::join_all((0..4).map(visit)).await;
        assert_eq!(value(&cluster.proxy().await, &format!("SELECT count(*), sum(visits) FROM {table}")).await, "6|48");
    }
}

#[tokio::test]
async fn an_upsert_inserts_if_its_conflict_goes_meanwhile() {
    let cluster = Cluster::new().await;
    agree(&cluster, PEOPLE).await;
    let (one, other, pauses) = (cluster.proxy().await, cluster.proxy().await, &cluster.server.pauses);
    let org = value(&one, "SELECT min(g) FROM generate_series(2, 12) g WHERE keyway.shard_of('people', g) / 1024 <> keyway.shard_of('people', 1) / 1024").await;
    pauses.arm("upsert-conflict-found");
    let upsert =
        format!("INSERT INTO people (org, email) VALUES ({org}, 'p1') ON CONFLICT (email) DO NOTHING RETURNING org");
    let delete = async {
        pauses.reached("upsert-conflict-found").await;
        run(&other, "DELETE FROM people WHERE org = 1").await;
        pauses.release("upsert-conflict-found");
    };
    assert_eq!(tokio::join!(value(&one, &upsert), delete).0, org);
}

#[tokio::test]
async fn migrations_and_other_constraints_leave_the_check_exact() {
    let cluster = Cluster::builder().user("clerk", "").start().await;
    let script = "
        rule: SELECT keyway.shard_table(name, 'org') FROM unnest('{logs,part,mail,child}'::text[]) name
        CREATE TABLE logs (id int, org int, d int, PRIMARY KEY (id, d)) PARTITION BY LIST (d); CREATE TABLE part (id int NOT NULL, org int, d int NOT NULL)
        INSERT INTO part SELECT 1, g, 2 FROM generate_series(1, 2) g
        23505: ALTER TABLE logs ATTACH PARTITION part FOR VALUES IN (2)
        CREATE TABLE mail (org int, address text, id int PRIMARY KEY); INSERT INTO mail SELECT g, 'a', g FROM generate_series(1, 9) g
        BEGIN; DELETE FROM mail WHERE org > 1; CREATE UNIQUE INDEX one_each ON mail (address); COMMIT
        INSERT INTO mail SELECT g, 'a' || g, g FROM generate_series(2, 9) g; ALTER INDEX one_each RENAME TO single
        INSERT INTO mail VALUES (1, 'a2', 1) ON CONFLICT (address) DO NOTHING
        INSERT INTO mail VALUES (1, 'a3', 1) ON CONFLICT (address) DO UPDATE SET id = 30 RETURNING org
        23505: INSERT INTO mail VALUES (1, 'new', 1) ON CONFLICT (address) DO NOTHING
        BEGIN; REINDEX TABLE mail; UPDATE mail SET org = org + 1; COMMIT
        TABLE mail
        refused: CREATE TABLE child (org int, address char(9) REFERENCES mail (address))
        GRANT UPDATE (address), SELECT (org) ON mail TO clerk";
    agree(&cluster, script).await;
    let proxy = cluster.proxy().await;
    proxy.batch_execute("SET ROLE clerk").await.unwrap();
    for org in 3..9 {
        let error = proxy.batch_execute(&format!("UPDATE mail SET address = 'a' WHERE org = {org}")).await.unwrap_err();
        assert!(!error.as_db_error().unwrap().detail().unwrap_or_default().contains("=(a)"), "{error:?}");
    }
    assert_verified(&cluster).await;
}

#[tokio::test]
async fn a_value_waits_for_the_removal_of_its_row_on_another_machine() {
    let cluster = Cluster::new().await;
    cluster.sharded("seats", "org", "org bigint, seat int UNIQUE").await;
    let ([here, there], one, other) = (cluster.keys().await, cluster.proxy().await, cluster.proxy().await);
    run(&one, &format!("INSERT INTO seats VALUES ({there}, 1)")).await;
    for (end, wanted) in [("ROLLBACK", Err("23505".to_owned())), ("COMMIT", Ok(vec!["1".to_owned()]))] {
        run(&other, &format!("BEGIN; DELETE FROM seats WHERE org = {there}")).await;
        let finish = async {
            await_lock_wait(&cluster).await;
            run(&other, end).await
        };
        let insert = format!("INSERT INTO seats VALUES ({here}, 1)");
        assert_eq!(tokio::join!(answer(&one, &insert), finish).0, wanted);
    }
}

#[tokio::test]
async fn a_batch_follows_each_of_its_conflicts() {
    let rows = |first: i32| (1..=8).map(|n| format!("('e{}')", first + n)).collect::<Vec<_>>().join(", ");
    let (insert, update) =
        ("INSERT INTO members AS own (email) VALUES", "ON CONFLICT (email) DO UPDATE SET visits = own.visits + 1");
    let script = format!(
        "rule: SELECT keyway.shard_table('members', 'id')
        CREATE TABLE members (id uuid PRIMARY KEY DEFAULT gen_random_uuid(), email text UNIQUE, visits int DEFAULT 1)
        {insert} {}
        {insert} {} {update} RETURNING email, visits
        {insert} {}, ('e15') ON CONFLICT DO NOTHING;
        {insert} {} {update}
        21000: {insert} {}, ('e3') {update}
        refused: {insert} {} {update} WHERE own.visits < 9
        SELECT email, visits FROM members",
        rows(0),
        rows(3),
        rows(7),
        rows(9),
        rows(0),
        rows(0),
    );
    agree(&Cluster::new().await, &script).await;
}
