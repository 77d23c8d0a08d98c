//! COMMIT tells the truth about machines that wrote no row of their own.

use super::*;

#[tokio::test]
async fn a_foreign_write_that_fails_to_commit_is_not_acknowledged() {
    let stage = Stage::new(Cluster::builder()).await;
    let (client, remote, login) = (stage.near().await, stage.cluster.oracle().await, stage.cluster.oracle_login());
    run(&remote, "CREATE TABLE far (id int UNIQUE DEFERRABLE INITIALLY DEFERRED)").await;
    let Login { port, database, user, password } = login;
    let statements = [
        "CREATE EXTENSION postgres_fdw".to_owned(),
        format!(
            "CREATE SERVER s FOREIGN DATA WRAPPER postgres_fdw OPTIONS (host '127.0.0.1', port '{port}', dbname '{database}')"
        ),
        format!("CREATE USER MAPPING FOR CURRENT_USER SERVER s OPTIONS (user '{user}', password '{password}')"),
        "CREATE FOREIGN TABLE far (id int) SERVER s".to_owned(),
        "CREATE FUNCTION export(int) RETURNS void LANGUAGE sql AS 'INSERT INTO far VALUES ($1)'".to_owned(),
    ];
    for sql in statements {
        run(&client, &sql).await;
    }
    let (transfer, state) = (stage.transfer(), read(stage.keys[2]));
    let scene = async || {
        run(&remote, "TRUNCATE far; INSERT INTO far VALUES (1)").await;
        for write in ["INSERT INTO far VALUES (1)", "SELECT export(1)"] {
            for beside in [&transfer, &add(stage.keys[2], 1), &state, TOTAL] {
                run(&client, &format!("BEGIN; {write}; {beside}")).await;
                assert_eq!(sqlstate(&client, "COMMIT").await, "23505", "{write}; {beside}");
            }
        }
        assert_eq!(value(&stage.far().await, &state).await, "0");
        stage.half_commit(&format!("SELECT export(2); {transfer}")).await.finish().await;
        assert_eq!([value(&remote, "SELECT count(*) FROM far").await, value(&client, &state).await], ["2", "1"]);
    };
    stage.still_and_moving(scene).await;
}

#[tokio::test]
async fn a_value_that_is_stored_is_not_drawn_again_after_home_crashes() {
    let machines = Machines::private(2).await;
    // Left to itself, home would write its log within a moment.
    machines.configure(0, &[("wal_writer_delay", "10s")]).await;
    let cluster = Cluster::builder().machines(machines).start().await;
    cluster.sharded("events", "tenant", "tenant int8, id int8").await;
    let ([_, tenant], client) = (cluster.keys().await, cluster.proxy().await);
    run(&client, "CREATE SEQUENCE ids").await;
    let (mut stored, draw, other) = (0, "SELECT nextval('ids')", cluster.another_proxy(&[]).await);
    for ending in ["COMMIT", "ROLLBACK"] {
        // This draw logs the next 32, and its transaction doesn't end. The draws after it log nothing.
        let first = other.login().connect().await;
        run(&first, &format!("BEGIN; {draw}")).await;
        let id = value(&client, &format!("BEGIN; {draw}")).await;
        run(&client, &format!("INSERT INTO events VALUES ({tenant}, {id}); COMMIT")).await;
        assert!(id.parse::<i64>().unwrap() > stored);
        stored = id.parse().unwrap();
        cluster.machines.crash(0).await;
        cluster.machines.start(0).await;
        let _ = first.batch_execute(ending).await;
        eventually(&client, "SELECT count(*) FROM pg_class WHERE relname = 'ids'", "1").await;
        assert_eq!(value(&client, &format!("SELECT last_value >= {stored} AND is_called FROM ids")).await, "t");
    }
}

#[tokio::test]
async fn a_writer_that_cant_be_prepared_decides_for_the_locks() {
    let stage = Stage::new(Cluster::builder()).await;
    let body = "BEGIN CREATE TEMP TABLE IF NOT EXISTS scratch () ON COMMIT DROP; RETURN NEW; END";
    let trigger = "CREATE TRIGGER t BEFORE UPDATE ON accounts FOR EACH ROW EXECUTE FUNCTION scratch()";
    let client = stage.near().await;
    run(&client, &format!("CREATE FUNCTION scratch() RETURNS trigger LANGUAGE plpgsql AS '{body}'; {trigger}")).await;
    for lock in ["SELECT pg_advisory_xact_lock(1)", "LOCK accounts", "SELECT pg_advisory_lock(1)"] {
        run(&client, &format!("BEGIN; {lock}; {}; COMMIT", add(stage.keys[2], 1))).await;
    }
    assert_eq!(value(&client, TOTAL).await, "3");
}
