//! Who may log in, and what they may do.

use crate::fixtures::*;
use crate::support::*;

async fn attempt(login: &Login) -> Vec<String> {
    let mut transcript = Raw::open(login.port).await.log_in(login, &[]).await;
    transcript.retain(|line| !line.starts_with("Parameter"));
    transcript
}

#[tokio::test]
async fn scram_goes_as_in_postgres() {
    let cluster = Cluster::new().await;
    for login in [cluster.oracle_login(), cluster.proxy_login()] {
        for (login, outcome) in [
            (login.clone(), "Ready I"),
            (login.clone().password("wrong"), "Error 28P01"),
            (login.clone().password(""), "Error 28P01"),
            // An unknown user can't be told from a wrong password.
            (login.clone().user("nobody_at_all"), "Error 28P01"),
            (login.clone().database("missing"), "Error 3D000"),
        ] {
            let mut transcript = attempt(&login).await;
            transcript.retain(|line| !matches!(line.as_str(), "Authentication 12" | "Authentication 0"));
            assert_eq!(transcript, ["Authentication 10", "Authentication 11", outcome], "{login:?}");
        }
    }
    assert!(!cluster.server.process.output().contains(PASSWORD));
}

#[tokio::test]
async fn each_user_reaches_the_machines_as_its_own_role() {
    let mapped = format!(
        "[[users]]\nname = \"mapped\"\npassword = {{ env = \"MAPPED_PASSWORD\" }}\n\
         machine_user = \"login_ann\"\nmachine_password = \"{PASSWORD}\"\n\
         [[users]]\nname = \"trusted\"\ntrust = true\nmachine_user = \"login_bob\"\nmachine_password = \"{PASSWORD}\""
    );
    let builder = Cluster::builder().one_connection().user("login_ann", "").user("login_bob", "");
    let (cluster, keys) = items(builder.config(&mapped).env("MAPPED_PASSWORD", "pä ss")).await;
    cluster.both("GRANT SELECT ON items TO login_ann").await;
    let login = |user| cluster.proxy_login().user(user);
    let allowed = [login("login_ann").connect().await, login("mapped").password("pä ss").connect().await];
    let denied = [login("login_bob").connect().await, login("trusted").password("").connect().await];
    for id in keys {
        let who = format!("SELECT session_user, current_user FROM items WHERE id = {id}");
        for (allowed, denied) in allowed.iter().zip(&denied) {
            assert_eq!(value(allowed, &who).await, "login_ann|login_ann");
            assert_eq!(sqlstate(denied, &who).await, "42501");
        }
    }
    assert_eq!(sqlstate(&allowed[0], "SET ROLE postgres").await, "42501");
    assert_eq!(lines(&attempt(&login("mapped")).await, "Error"), ["28P01"]);
    assert_eq!(attempt(&login("trusted")).await, ["Authentication 0", "Ready I"]);
}

#[tokio::test]
async fn an_ordinary_user_can_write_across_machines() {
    let (cluster, _) = items(Cluster::builder().user("login_ann", "")).await;
    cluster.both("GRANT ALL ON items TO login_ann").await;
    let client = cluster.proxy_login().user("login_ann").connect().await;
    assert_eq!(client.execute("UPDATE items SET note = 'mine'", &[]).await.unwrap(), 100);
    run(&client, &format!("INSERT INTO items VALUES {}", list(101..=120, |id| format!("({id}, 'mine')")))).await;
    assert_eq!(value(&client, "SELECT count(*) FROM items WHERE note = 'mine'").await, "120");
}

#[tokio::test]
async fn only_admins_change_rules() {
    let cluster = Cluster::builder().user("login_ann", "").user("login_admin", "admin = true").start().await;
    let ordinary = cluster.proxy_login().user("login_ann").connect().await;
    for sql in ["SELECT keyway.shard_table('orders', 'id')", "SELECT keyway.reference_table('orders')"] {
        assert_eq!(sqlstate(&ordinary, sql).await, "42501");
    }
    // However the call is dressed up, the rule must not appear.
    for sql in [
        "DO $$ BEGIN PERFORM keyway.shard_table('orders', 'id'); END $$",
        "SELECT * FROM (SELECT keyway.reference_table('orders')) hidden",
    ] {
        assert!(["42501", "0A000", "42883"].contains(&sqlstate(&ordinary, sql).await.as_str()), "{sql}");
    }
    assert_eq!(value(&ordinary, "SELECT count(*) FROM keyway.tables").await, "0");
    let admin = cluster.proxy_login().user("login_admin").connect().await;
    run(&admin, "SELECT keyway.shard_table('orders', 'id')").await;
    assert_eq!(value(&ordinary, "SELECT count(*) FROM keyway.tables").await, "1");
}

#[tokio::test]
async fn a_user_may_be_kept_from_fanning_out() {
    let (cluster, [_, b, ..]) = items(Cluster::builder().user("login_ann", "fan_out = false")).await;
    cluster.both("GRANT ALL ON items TO login_ann").await;
    run(&cluster.proxy().await, ALL_ITEMS).await;
    let client = cluster.proxy_login().user("login_ann").connect().await;
    assert_eq!(value(&client, &format!("SELECT id FROM items WHERE id = {b}")).await, b.to_string());
    for sql in [ALL_ITEMS, "DELETE FROM items"] {
        let error = failure(&client, sql).await;
        assert!(["0A000", "42501"].contains(&error.code().code()) && error.hint().is_some(), "{error:?}");
    }
    cluster.same(Script::queries([ALL_ITEMS])).await;
}
