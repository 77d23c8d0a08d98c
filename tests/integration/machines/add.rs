//! What a new machine is given, what is refused, and an `add` that is killed.

use nix::sys::signal::Signal;

use super::{assert_fails, spare};
use crate::support::*;

const SCHEMA: &[&str] = &[
    "CREATE ROLE staff",
    "CREATE ROLE clerk LOGIN PASSWORD 'till' IN ROLE staff",
    "ALTER ROLE clerk SET search_path = \"Sh,op\", public",
    "CREATE EXTENSION citext",
    "CREATE SCHEMA \"Sh,op\" AUTHORIZATION staff",
    "CREATE TYPE mood AS ENUM ('sad', 'glad')",
    "SELECT keyway.reference_table('lands'), keyway.shard_table('orders', 'buyer'), keyway.shard_table('later', 'k')",
    "CREATE TABLE lands (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, gone int, name citext, since timestamptz DEFAULT now(),
                         area float8 DEFAULT random(), loud text GENERATED ALWAYS AS (upper(name)) STORED, parent int REFERENCES lands)",
    "ALTER TABLE lands DROP gone",
    "CREATE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.area := random(); RETURN NEW; END'",
    "CREATE TRIGGER stamp BEFORE INSERT ON lands FOR EACH ROW EXECUTE FUNCTION stamp()",
    "INSERT INTO lands (name, parent) SELECT E'l\\\\\"(,\\n' || n, 3000 FROM generate_series(1, 3000) n",
    "ALTER TABLE lands ADD CHECK (id > 10) NOT VALID",
    "CREATE TABLE orders (gone int, id serial, buyer int8, land int REFERENCES lands, how mood) PARTITION BY HASH (buyer)",
    "ALTER TABLE orders DROP gone",
    "CREATE TABLE orders_all PARTITION OF orders FOR VALUES WITH (MODULUS 1, REMAINDER 0)",
    "CREATE TABLE notes (id serial, note text)",
    "INSERT INTO notes (note) VALUES ('at home')",
    "CREATE MATERIALIZED VIEW counted AS SELECT count(*) FROM notes",
    "ALTER TABLE lands OWNER TO staff",
    "GRANT SELECT ON orders TO staff",
    "ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO staff",
];

#[tokio::test]
async fn a_new_server_becomes_a_machine_like_the_others() {
    let (first, second) = tokio::join!(Machines::private(1), Machines::private(1));
    let clerk = "[[users]]\nname = \"clerk\"\npassword = \"till\"";
    let cluster = Cluster::builder().machines(first).config(clerk).start().await;
    let (client, home) = (cluster.proxy().await, cluster.machine(0).await);
    for statement in SCHEMA {
        run(&client, statement).await;
    }
    run(&home, &format!("ALTER DATABASE {} SET work_mem = '5MB'", cluster.database)).await;
    let login = second.login(0).database("new one");
    let url = format!("postgres://someone:hunter2@127.0.0.1:{}/new%20one", login.port);
    let arguments = ["machine", "add", "far", &url, "--weight", "2", "--capacity", "1GiB"];

    second.configure(0, &[("wal_level", "replica"), ("TimeZone", "Asia/Tokyo")]).await;
    second.restart(0).await;
    assert_fails(&cluster, &arguments, "Set wal_level = logical").await;
    let made = "SELECT (SELECT count(*) FROM pg_database WHERE datname = 'new one'), to_regrole('staff')";
    assert_eq!(value(&second.login(0).connect().await, made).await, "0|NULL");
    second.configure(0, &[("wal_level", "logical")]).await;
    second.restart(0).await;
    let server = second.login(0).connect().await;
    run(&server, "CREATE ROLE clerk LOGIN BYPASSRLS PASSWORD 'other'").await;
    assert_fails(&cluster, &arguments, "ALTER ROLE clerk NOSUPERUSER INHERIT NOBYPASSRLS").await;
    run(&server, "ALTER ROLE clerk NOBYPASSRLS").await;
    assert_fails(&cluster, &arguments, "does not let role \"clerk\" log in").await;
    run(&login.connect().await, "DROP OWNED BY clerk; DROP ROLE clerk").await;

    let added = cluster.command(&arguments).await;
    assert!(added.status.success() && added.stderr.contains("are not used"), "{}", added.output());
    assert!(!added.output().contains("hunter2"));
    let entry = "SELECT address, weight, capacity, (SELECT shards FROM keyway.machines WHERE name = 'far')
                 FROM keyway.machine WHERE name = 'far'";
    assert_eq!(value(&home, entry).await, format!("postgres://127.0.0.1:{}/new%20one|2|1073741824|0", login.port));

    let (far, home) = (login.connect().await, cluster.machine(0).await);
    for same in [
        "SELECT keyway.checksum('lands'), keyway.schema_version()",
        "SELECT current_setting('work_mem'), current_setting('TimeZone')",
        "SELECT * FROM keyway.tables ORDER BY 1, 2",
        "SELECT relname, relowner::regrole, relacl FROM pg_class WHERE relnamespace = 'public'::regnamespace ORDER BY 1",
        "SELECT conname, convalidated FROM pg_constraint WHERE conrelid = 'lands'::regclass ORDER BY 1",
        "SELECT * FROM keyway.admin",
    ] {
        assert_eq!(rows(&far, same).await, rows(&home, same).await, "{same}");
    }
    let as_clerk = login.clone().user("clerk").password("till").connect().await;
    assert_eq!(value(&as_clerk, "SELECT current_schema, count(*) FROM orders").await, "Sh,op|0");
    for (sql, state) in [
        ("INSERT INTO orders (buyer) VALUES (1)", "0A000"),
        ("INSERT INTO notes VALUES (1)", "0A000"),
        ("DELETE FROM lands", "0A000"),
        ("SELECT nextval('notes_id_seq')", "2200H"),
    ] {
        assert_eq!(sqlstate(&far, sql).await, state, "{sql}");
    }

    run(&client, "INSERT INTO lands (name) VALUES ('after')").await;
    run(&client, "CREATE TABLE later (k int)").await;
    let state = "SELECT keyway.checksum('lands'), (SELECT present FROM keyway.tables WHERE name = 'later')";
    eventually(&far, state, &value(&home, state).await).await;
    assert!(cluster.succeed(&arguments).await.stdout.contains("already"));

    // What the machine keeps is wiped when it comes back.
    cluster.succeed(&["machine", "remove", "far"]).await;
    run(&client, "DROP TABLE later; ALTER DEFAULT PRIVILEGES REVOKE SELECT ON TABLES FROM staff").await;
    cluster.succeed(&arguments).await;
    let state = format!(
        "{state}, (SELECT count(*) FROM pg_default_acl), (SELECT nspacl FROM pg_namespace WHERE nspname = 'public')"
    );
    assert_eq!(value(&far, &state).await, value(&home, &state).await);
}

#[tokio::test]
async fn an_unfit_database_is_refused_and_left_alone() {
    let (cluster, other) = tokio::join!(Cluster::new(), Cluster::new());
    let server = cluster.machines.login(0).connect().await;
    for (name, options, contents, reason) in [
        ("latin", "ENCODING 'LATIN1' LOCALE 'C'", "", "not UTF8"),
        ("icu", "LOCALE_PROVIDER icu ICU_LOCALE 'sv'", "", "different collation"),
        ("used", "", "CREATE VIEW v AS SELECT 1", "not empty: it holds view public.v"),
    ] {
        let login = spare(&cluster, name);
        run(&server, &format!("CREATE DATABASE {} TEMPLATE template0 {options}", login.database)).await;
        let inside = login.connect().await;
        run(&inside, contents).await;
        assert_fails(&cluster, &["machine", "add", name, &login.url()], reason).await;
        assert_eq!(value(&inside, "SELECT to_regnamespace('keyway')").await, "NULL");
    }
    let unused = spare(&cluster, "unused").url();
    for (name, url, reason) in [
        ("m2", unused.as_str(), "already has a machine \"m2\""),
        ("twin", &cluster.machine_login(1).url(), "already machine \"m2\" of this cluster"),
        ("theirs", &other.machine_login(1).url(), "of another cluster"),
        ("bad", "mysql://127.0.0.1/db", "must start with postgres://"),
        ("", &unused, "expected a name"),
    ] {
        assert_fails(&cluster, &["machine", "add", name, url], reason).await;
    }
    assert_fails(&cluster, &["machine", "add", "m5", &unused, "--weight", "NaN"], "expected a number").await;
    let untouched = "SELECT count(*), max(slots) FROM keyway.sequence_share";
    assert_eq!(value(&cluster.machine(0).await, untouched).await, "4|4");
}

#[tokio::test]
#[ignore = "slow: run with --ignored"]
async fn a_killed_add_is_finished_by_the_next_while_writes_go_on() {
    let cluster = Cluster::new().await;
    cluster.reference("lands", "id serial PRIMARY KEY, at timestamptz DEFAULT now()").await;
    cluster.sharded("orders", "k", "k int, a serial, b serial").await;
    let (client, home, pauses) = (cluster.proxy().await, cluster.machine(0).await, Pauses::create());
    let login = spare(&cluster, "m5");
    let arguments = ["machine", "add", "m5", &login.url()];
    let write = "INSERT INTO lands DEFAULT VALUES; INSERT INTO orders SELECT generate_series(1, 20)";
    for point in ["join-narrowing", "join-furnished", "join-copied", "join-committing"] {
        pauses.arm(point);
        let mut adding = cluster.spawn(&arguments, &[pauses.env()]);
        pauses.reached(point).await;
        adding.stop(Signal::SIGKILL).await;
        pauses.release(point);
        run(&client, write).await;
        run(&client, &format!("CREATE TABLE \"{point}\" ()")).await;
        assert_eq!(value(&client, "SELECT count(*) FROM keyway.machines").await, "4");
    }

    // One write comes between the two copies, and another write and DDL wait for the commit.
    pauses.arm("join-copied");
    pauses.arm("join-committing");
    let mut adding = cluster.spawn(&arguments, &[pauses.env()]);
    pauses.reached("join-copied").await;
    run(&client, write).await;
    pauses.release("join-copied");
    pauses.reached("join-committing").await;
    let migration = cluster.proxy().await;
    tokio::join!(run(&client, write), run(&migration, "CREATE TABLE late ()"), async {
        let waiting =
            "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'";
        eventually(&home, waiting, "2").await;
        pauses.release("join-committing");
    });
    assert!(adding.wait().await.success());

    let newcomer = login.connect().await;
    let state = "SELECT keyway.checksum('lands'), (SELECT string_agg(name, ' ' ORDER BY name) FROM keyway.tables)";
    eventually(&newcomer, state, &value(&home, state).await).await;
    assert_eq!(
        value(&client, "SELECT count(*), count(DISTINCT a), count(DISTINCT b) FROM orders").await,
        "120|120|120"
    );
    assert_eq!(value(&home, "SELECT count(*), max(slots) FROM keyway.sequence_share").await, "5|8");
}

#[tokio::test]
async fn a_migration_that_holds_a_reference_table_is_let_through() {
    let cluster = Cluster::new().await;
    cluster.reference("lands", "id int").await;
    let (client, login) = (cluster.proxy().await, spare(&cluster, "m5"));
    run(&client, "BEGIN; INSERT INTO lands VALUES (1)").await;
    let mut adding = cluster.spawn(&["machine", "add", "m5", &login.url()], &[]);
    wait_until("the lock is tried", async || adding.output().contains("waiting for a transaction")).await;
    run(&cluster.proxy().await, "INSERT INTO lands VALUES (2)").await;
    run(&client, "CREATE TABLE t (); COMMIT").await;
    assert!(adding.wait().await.success());
    assert_eq!(value(&login.connect().await, "SELECT count(*), 't'::regclass FROM lands").await, "2|t");
}
