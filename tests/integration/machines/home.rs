//! Moving home.

use std::cell::Cell;

use nix::sys::signal::Signal;

use super::assert_fails;
use crate::apps::agree;
use crate::moves::{assert_clean, assert_same};
use crate::support::*;

const SCHEMA: &str = "
    rule: SELECT keyway.reference_table('kinds'), keyway.reference_table('sorts'), keyway.shard_table('items', 'id')
    CREATE TABLE sorts (id int PRIMARY KEY)
    CREATE TABLE kinds (id serial PRIMARY KEY, name text, sort int REFERENCES sorts)
    CREATE TABLE owners (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, kind int REFERENCES kinds ON DELETE CASCADE, visits int DEFAULT 0)
    CREATE TABLE items (id bigint PRIMARY KEY, owner bigint REFERENCES owners ON DELETE CASCADE)
    CREATE TABLE log (line text, at int)
    CREATE TABLE parts (n int, note text) PARTITION BY RANGE (n)
    CREATE TABLE parts_low PARTITION OF parts FOR VALUES FROM (0) TO (100)
    CREATE SEQUENCE tickets INCREMENT 5
    CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO log VALUES (NEW.name, 0); NOTIFY kinds; RETURN NULL; END'
    CREATE TRIGGER note AFTER INSERT ON kinds FOR EACH ROW EXECUTE FUNCTION note()
    INSERT INTO sorts VALUES (1)
    INSERT INTO kinds (name, sort) VALUES ('a', 1), ('b', 1), ('c', 1)
    INSERT INTO owners (kind) SELECT n % 3 + 1 FROM generate_series(1, 30) n
    INSERT INTO items SELECT n, n % 30 + 1 FROM generate_series(1, 90) n
    INSERT INTO parts VALUES (1, 'x'), (-0, NULL)
    ALTER TABLE parts ADD CHECK (n > 0) NOT VALID
    CREATE MATERIALIZED VIEW counted AS SELECT count(*) FROM items
    CREATE MATERIALIZED VIEW doubled AS SELECT 2 * count AS count, (SELECT count(*) FROM owners) AS owners FROM counted
    DELETE FROM items WHERE id = 90
    SELECT nextval('tickets')";
const CONTENTS: &[&str] = &[
    "SELECT * FROM owners ORDER BY 1",
    "SELECT * FROM items ORDER BY 1",
    "SELECT * FROM log ORDER BY 1, 2",
    "SELECT * FROM parts ORDER BY 1",
    "SELECT * FROM counted, doubled",
    "SELECT nextval('tickets')",
    "SELECT pg_get_constraintdef(oid) FROM pg_constraint WHERE conrelid = 'parts'::regclass",
    "SELECT prosrc FROM pg_proc WHERE proname = 'note'",
];
const HOME: &str = "SELECT name FROM keyway.machines WHERE home";

async fn furnished() -> Cluster {
    let cluster = Cluster::builder().machines(Machines::private(3).await).start().await;
    agree(&cluster, SCHEMA).await;
    cluster
}

#[tokio::test]
async fn it_takes_all_that_only_home_had_and_the_old_one_can_be_removed() {
    let mut cluster = furnished().await;
    let (other, is_over) = (cluster.another_proxy(&[]).await, Cell::new(false));
    let (pinned, listener) = (cluster.proxy().await, other.login().connect().await);
    run(&pinned, "CREATE TEMPORARY TABLE own (n int)").await;
    run(&listener, "LISTEN kinds").await;
    run(&cluster.proxy().await, "CREATE DATABASE second").await;
    let second = cluster.proxy_login().database("second").connect().await;
    run(&second, "CREATE TABLE plain (n serial); INSERT INTO plain DEFAULT VALUES").await;

    let visit = async |login: Login, owner: i64| {
        let (client, mut visits) = (login.connect().await, 0);
        while !is_over.get() {
            let sql = format!(
                "BEGIN; UPDATE owners SET visits = visits + 1 WHERE id = {owner}; UPDATE items SET owner = owner WHERE id < 5; COMMIT"
            );
            run(&client, if owner == 1 { &sql } else { "UPDATE owners SET visits = visits + 1 WHERE id = 2" }).await;
            visits += 1;
            tokio::time::sleep(std::time::Duration::from_millis(5)).await;
        }
        run(&cluster.oracle().await, &format!("UPDATE owners SET visits = {visits} WHERE id = {owner}")).await;
    };
    let change = async {
        for name in ["m2", "m3", "m2"] {
            assert!(cluster.succeed(&["machine", "home", name]).await.stdout.contains("is home"));
        }
        is_over.set(true);
    };
    tokio::join!(visit(cluster.proxy_login(), 1), visit(other.login(), 2), change);
    assert_eq!(value(&listener, HOME).await, "m2");
    assert!(pinned.is_closed());
    assert_eq!(
        value(&second, "INSERT INTO plain DEFAULT VALUES RETURNING n + (SELECT count(*) FROM plain)").await,
        "3"
    );
    assert_same(&cluster, CONTENTS).await;
    assert_eq!(cluster.on_machines("SELECT count(*) FROM owners").await, ["0", "30", "0"]);
    assert_clean(&cluster).await;

    cluster.succeed(&["machine", "drain", "m1"]).await;
    cluster.succeed(&["machine", "remove", "m1"]).await;
    cluster.machines.crash(0).await;
    cluster.server.restart().await;
    let later = "
        INSERT INTO kinds (name) VALUES ('d') RETURNING id
        23503: INSERT INTO kinds (name, sort) VALUES ('e', 9)
        INSERT INTO owners (kind) VALUES (4) RETURNING id
        23503: INSERT INTO items VALUES (1000, 999)
        DELETE FROM kinds WHERE id = 3
        REFRESH MATERIALIZED VIEW counted
        CREATE TABLE more (id serial, n int)
        INSERT INTO more (n) VALUES (1) RETURNING id";
    agree(&cluster, later).await;
    assert_same(&cluster, CONTENTS).await;
    cluster.succeed(&["verify"]).await;
}

#[tokio::test]
async fn it_can_be_killed_at_any_step() {
    let cluster = furnished().await;
    let client = cluster.proxy().await;
    let steps = [
        "move-published",
        "move-copied",
        "move-holding",
        "move-drained",
        "move-switching",
        "home-resigned",
        "move-cleaning",
    ];
    for (number, step) in steps.into_iter().enumerate() {
        let (pauses, name) = (Pauses::create(), ["m2", "m3", "m1"][number % 3]);
        pauses.arm(step);
        let mut moving = cluster.spawn(&["machine", "home", name], &[pauses.env()]);
        pauses.reached(step).await;
        moving.stop(Signal::SIGKILL).await;
        cluster.both(&format!("INSERT INTO log VALUES ('{step}', nextval('tickets'))")).await;
        eventually(&client, "SELECT state FROM keyway.moves ORDER BY id DESC LIMIT 1", "done").await;
        assert_eq!(value(&client, HOME).await, name, "{step}");
        assert_same(&cluster, CONTENTS).await;
    }
    assert_clean(&cluster).await;
}

#[tokio::test]
async fn a_proxy_that_starts_between_the_two_homes_finishes_the_change() {
    let (mut cluster, pauses) = (furnished().await, Pauses::create());
    cluster.server.process.stop(Signal::SIGTERM).await;
    pauses.arm("home-resigned");
    let mut moving = cluster.spawn(&["machine", "home", "m3"], &[pauses.env()]);
    pauses.reached("home-resigned").await;
    moving.stop(Signal::SIGKILL).await;
    cluster.server.restart().await;
    assert_same(&cluster, CONTENTS).await;
    cluster.succeed(&["machine", "home", "m3"]).await;
    assert_clean(&cluster).await;
}

#[tokio::test]
async fn a_cascade_meanwhile_is_followed_and_a_cancel_leaves_home_as_it_was() {
    let (cluster, pauses) = (furnished().await, Pauses::create());
    for (kind, is_cancelled) in [(1, true), (2, false)] {
        pauses.arm("move-copied");
        let mut moving = cluster.spawn(&["machine", "home", "m2"], &[pauses.env()]);
        pauses.reached("move-copied").await;
        assert_fails(&cluster, &["move", "--shards", "0-9", "--to", "m3"], "home moves only by itself").await;
        cluster.both(&format!("DELETE FROM kinds WHERE id = {kind}")).await;
        if is_cancelled {
            cluster.succeed(&["move", "cancel", "1"]).await;
        }
        pauses.release("move-copied");
        assert_eq!(moving.wait().await.success(), !is_cancelled, "{}", moving.output());
        assert_eq!(value(&cluster.proxy().await, HOME).await, if is_cancelled { "m1" } else { "m2" });
        assert_same(&cluster, CONTENTS).await;
        assert_clean(&cluster).await;
    }
}

#[tokio::test]
async fn sessions_that_may_know_the_old_oids_of_types_are_ended_and_obstacles_are_named() {
    let cluster = Cluster::builder().machines(Machines::private(2).await).start().await;
    run(&cluster.machine(1).await, "CREATE TEMPORARY TABLE shifts_oids ()").await;
    cluster.both("CREATE TYPE mood AS ENUM ('calm'); CREATE UNLOGGED TABLE moods (own mood); INSERT INTO moods VALUES ('calm')").await;
    assert_fails(&cluster, &["machine", "home", "m2"], "is unlogged").await;
    cluster.both("ALTER TABLE moods SET LOGGED").await;
    let client = cluster.proxy().await;
    let object = value(&client, "SELECT lo_create(0)").await;
    assert_fails(&cluster, &["machine", "home", "m2"], "large objects").await;
    run(&client, &format!("SELECT lo_unlink({object})")).await;
    assert_fails(&cluster, &["machine", "home", "m9"], "no machine").await;
    cluster.succeed(&["machine", "home", "m2"]).await;
    wait_until("the session has ended", async || client.is_closed()).await;
    let oids = "SELECT own::text, 'mood'::regtype::oid, own FROM moods";
    let row = cluster.proxy().await.query_one(oids, &[]).await.unwrap();
    assert_eq!((row.get::<_, &str>(0), row.get::<_, u32>(1)), ("calm", row.columns()[2].type_().oid()));
}

#[tokio::test]
async fn work_that_an_evicted_proxy_had_begun_is_not_lost_in_the_switch() {
    let (mut cluster, pauses) = (furnished().await, Pauses::create());
    let mut session = cluster.proxy_login().raw().await;
    session.play(&Script::new().parse("own", "INSERT INTO log VALUES ('late', 0)", &[]).flush().until(b'1')).await;
    cluster.server.process.signal(Signal::SIGSTOP);
    pauses.arm("move-switching");
    let mut moving = cluster.spawn(&["machine", "home", "m2"], &[pauses.env()]);
    pauses.reached("move-switching").await;
    cluster.server.process.signal(Signal::SIGCONT);
    wait_until("it knows", async || cluster.server.process.output().contains("cut off")).await;
    let answer = session.play(&Script::queries(["INSERT INTO log VALUES ('late', 0)"])).await.join("\n");
    pauses.release("move-switching");
    moving.wait().await;
    let stored = value(&cluster.proxy().await, "SELECT count(*) FROM log WHERE line = 'late'").await;
    assert_eq!(stored, if answer.contains("INSERT") { "1" } else { "0" }, "{answer}");
}

#[tokio::test]
async fn it_waits_for_a_backup_and_ends_a_pinned_session_whose_ddl_has_waited() {
    let (cluster, pauses) = (furnished().await, Pauses::create());
    let (pinned, backup, client) = (cluster.proxy().await, cluster.machine(1).await, cluster.proxy().await);
    run(&pinned, "CREATE TEMPORARY TABLE log (n int)").await;
    pauses.arm("move-copied");
    let mut moving = cluster.spawn(&["machine", "home", "m2"], &[pauses.env()]);
    pauses.reached("move-copied").await;
    run(&backup, "BEGIN; SELECT FROM owners").await;
    pauses.release("move-copied");
    let finish = async {
        eventually(&client, "SELECT holds > 0 AND state = 'following' FROM keyway.moves", "t").await;
        assert_eq!(value(&client, HOME).await, "m1");
        run(&backup, "COMMIT").await;
        assert!(moving.wait().await.success());
    };
    assert!(tokio::join!(pinned.batch_execute("CREATE TABLE more (n int); DELETE FROM log"), finish).0.is_err());
    assert_same(&cluster, CONTENTS).await;
}
