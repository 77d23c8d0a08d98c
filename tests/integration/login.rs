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

#[tokio::test]
async fn a_role_that_is_made_in_sql_logs_in_on_every_proxy() {
    let (cluster, _) = items(
        Cluster::builder().superuser_control().machines(Machines::private(4).await).setting("database_logins = true"),
    )
    .await;
    let (admin, other) = (cluster.proxy().await, cluster.another_proxy(&[]).await);
    let (here, there) = (cluster.proxy_login().user("fresh"), other.login().user("fresh"));
    run(&admin, "CREATE ROLE fresh LOGIN PASSWORD 'first'; GRANT SELECT ON items TO fresh").await;
    run(&admin, "ALTER ROLE fresh SET search_path = public, own").await;
    let (read, expected) =
        ("SELECT current_user, current_setting('search_path'), count(*) >= 0 FROM items", "fresh|public, own|t");
    let open = here.clone().password("first").connect().await;
    assert_eq!(value(&open, read).await, expected);
    assert_eq!(value(&there.clone().password("first").connect().await, read).await, expected);
    assert_eq!(sqlstate(&open, "SELECT keyway.reference_table('x')").await, "42501");

    // An open session goes on with the new password, once any client has given that.
    run(&admin, "ALTER ROLE fresh PASSWORD 'second'").await;
    assert_eq!(lines(&attempt(&here.clone().password("first")).await, "Error"), ["28P01"]);
    assert_eq!(value(&here.clone().password("second").connect().await, read).await, expected);
    cluster
        .on_machines("SELECT count(pg_terminate_backend(pid, 9000)) FROM pg_stat_activity WHERE usename = 'fresh'")
        .await;
    eventually(&open, read, expected).await;

    for (change, state) in [
        ("ALTER ROLE fresh VALID UNTIL '2001-01-01'", "28P01"),
        ("ALTER ROLE fresh VALID UNTIL 'infinity' NOLOGIN", "28000"),
        ("SET password_encryption = md5; ALTER ROLE fresh LOGIN PASSWORD 'second'", "28P01"),
        ("DROP OWNED BY fresh; DROP ROLE fresh", "28P01"),
    ] {
        run(&admin, change).await;
        assert_eq!(lines(&attempt(&there.clone().password("second")).await, "Error"), [state], "{change}");
    }
}

#[tokio::test]
async fn only_listed_users_log_in_by_default() {
    let cluster = Cluster::builder().role("login_unlisted").start().await;
    assert_eq!(lines(&attempt(&cluster.proxy_login().user("login_unlisted")).await, "Error"), ["28P01"]);
}

#[tokio::test]
async fn access_rules_say_who_may_come_from_where() {
    let folder = Scratch::create();
    let rules = "[[access]]\nfrom = [\"local\"]\nmethod = \"password\"\n\
                 [[access]]\nusers = [\"login_ann\"]\nmethod = \"reject\"\n\
                 [[access]]\nfrom = [\"10.0.0.0/8\", \"127.0.0.0/8\"]\nusers = [\"postgres\", \"login_ann\"]\nmethod = \"password\"";
    let socket = folder.write("note", "").with_file_name("");
    let builder = Cluster::builder().user("login_ann", "").user("login_bob", "").config(rules);
    let cluster = builder.setting(&format!("unix_socket_directory = {socket:?}")).start().await;
    assert_eq!(value(&cluster.proxy().await, "SELECT 1").await, "1");
    for user in ["login_ann", "login_bob"] {
        assert_eq!(attempt(&cluster.proxy_login().user(user)).await, ["Error 28000"]);
    }
    for (password, said) in [(PASSWORD, "login_ann|-1\n"), ("wrong", "")] {
        let mut psql = cluster.proxy_login().user("login_ann").password(password).tool("psql").await;
        let sql = "SELECT usename, client_port FROM pg_stat_activity WHERE pid = pg_backend_pid()";
        let output = psql.env("PGHOST", &socket).args(["-XAtc", sql]).output().await.unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stdout), said, "{output:?}");
    }
}

#[tokio::test]
async fn a_command_gives_a_password_for_each_host() {
    let folder = Scratch::create();
    let (secret, calls) = (folder.write("secret", PASSWORD), folder.write("calls", ""));
    let user = |name: &str, command: &str| {
        format!(
            "[[users]]\nname = \"{name}\"\ntrust = true\nmachine_user = \"login_ann\"\nmachine_password_command = '{command}'\n"
        )
    };
    let working = user("tokens", &format!("echo $PGUSER $PGHOST $PGPORT >> {calls:?}; cat {secret:?}; echo"));
    let (cluster, _) = items(Cluster::builder().role("login_ann").config(&working)).await;
    cluster.both("GRANT SELECT ON items TO login_ann").await;
    run(&cluster.proxy_login().user("tokens").connect().await, "SELECT count(*) FROM items").await;
    let called = std::fs::read_to_string(&calls).unwrap();
    assert_eq!(called.lines().count(), cluster.machines.count, "{called}");
    assert!(called.contains(&format!("login_ann 127.0.0.1 {}\n", cluster.machines.port(1))), "{called}");

    let failing = Cluster::builder().role("login_ann").config(&user("tokens", "echo hunter2; exit 3")).start().await;
    let error = match failing.proxy_login().user("tokens").try_connect().await {
        Ok(client) => format!("{:?}", failure(&client, "SELECT 1").await),
        Err(error) => format!("{error:?}"),
    };
    assert!(error.contains("password command") && !error.contains("hunter2"), "{error}");
}
