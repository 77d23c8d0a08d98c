//! A role with no grants can't hold up the others, or read their keys.

use super::*;

async fn with_visitor() -> (Stage, Client) {
    let stage = Stage::new(Cluster::builder().user("visitor", "")).await;
    run(&stage.near().await, "REVOKE ALL ON accounts FROM PUBLIC").await;
    let visitor = stage.far.login().user("visitor").connect().await;
    (stage, visitor)
}

#[tokio::test]
async fn an_ordinary_role_cant_take_the_gate() {
    let (stage, visitor) = with_visitor().await;
    let direct = stage.cluster.machine_login(1).user("visitor").connect().await;
    let attempts = [
        "LOCK keyway.gate",
        "LOCK keyway.gate IN ROW EXCLUSIVE MODE",
        "LOCK keyway.schema_lock",
        "SELECT keyway.hold_gate(100, false, '{}')",
        "SELECT keyway.enter_gate('token', 'name', '{}')",
        "SELECT keyway.decide('token', 'name')",
        "SELECT setval('keyway.last_commit', 1)",
    ];
    for client in [&visitor, &direct] {
        for sql in attempts {
            assert_eq!(sqlstate(client, &format!("BEGIN; {sql}")).await, "42501", "{sql}");
            run(client, "ROLLBACK").await;
        }
    }
}

#[tokio::test]
async fn locks_that_need_no_rights_hold_up_nobody() {
    let (stage, visitor) = with_visitor().await;
    let keys = "SELECT pg_advisory_xact_lock(1801812343, k), pg_advisory_xact_lock(k) FROM generate_series(0, 20) k";
    let client = stage.near().await;
    let scene = async || {
        run(&visitor, &format!("BEGIN; {keys}")).await;
        // Postgres locks a statement's tables as it parses, and checks rights only when it runs.
        let direct = stage.cluster.machine_login(1).user("visitor").connect().await;
        run(&direct, &format!("BEGIN; {keys}; PREPARE p AS DELETE FROM keyway.gate")).await;
        run(&client, &stage.transfer()).await;
        assert_eq!(value(&client, TOTAL).await, "0");
        assert!(direct.batch_execute("SELECT 1").await.is_err());
        run(&visitor, "ROLLBACK").await;
    };
    stage.still_and_moving(scene).await;
    run(&visitor, &format!("BEGIN; {keys}")).await;
    let later = "SELECT keyway.shard_table('later', 'k'); CREATE TABLE later (k bigserial)";
    run(&client, &format!("{later}; INSERT INTO later DEFAULT VALUES")).await;
}

#[tokio::test]
async fn salted_keys_show_only_to_those_who_may_read_their_tables() {
    let (stage, visitor) = with_visitor().await;
    let owner = stage.near().await;
    stage.cluster.sharded("posts", "author", "author text, id int NOT NULL").await;
    run(&owner, "SELECT keyway.salt_key('posts', 'star', 4, 'id')").await;
    let count = "SELECT count(DISTINCT key) FROM keyway.salts";
    assert_eq!([value(&owner, count).await, value(&visitor, count).await], ["1", "0"]);
    run(&owner, "GRANT SELECT ON posts TO visitor").await;
    assert_eq!(value(&visitor, count).await, "1");
}

#[tokio::test]
async fn a_role_that_queues_for_the_gate_is_turned_out() {
    let (stage, _) = with_visitor().await;
    let login = stage.cluster.machine_login(1).user("visitor");
    let (blocker, intruder) = (login.connect().await, login.connect().await);
    run(&blocker, "BEGIN; PREPARE p AS TABLE keyway.gate").await;
    assert_eq!(sqlstate(&intruder, "CREATE RULE r AS ON INSERT TO keyway.gate DO NOTHING").await, "57P01");
    run(&stage.near().await, &stage.transfer()).await;
}
