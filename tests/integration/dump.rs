//! pg_dump, psql and other readers of the catalogs see the user's database and none of Keyway's additions.

use std::process::Output;

use crate::fixtures::*;
use crate::support::*;

const SHOP: &str = include_str!("../compat/pg_dump/shop.sql");
const RULES: &str = include_str!("../compat/pg_dump/rules.sql");
/// Takes values from every sequence, and fails if one of them is in use.
const GROW: &str = "INSERT INTO customers (name) SELECT 'new' FROM generate_series(1, 9); \
                    INSERT INTO orders (customer_id, total) SELECT id, 1 FROM customers; \
                    INSERT INTO notes DEFAULT VALUES; INSERT INTO countries DEFAULT VALUES; \
                    SELECT count(*) = count(DISTINCT id) FROM orders";
const EMPTY: &str = "DROP SCHEMA public CASCADE; CREATE SCHEMA public";

async fn attempt(login: &Login, tool: &str, arguments: &[&str]) -> Output {
    login.tool(tool).await.args(arguments).output().await.unwrap()
}

async fn tool(login: &Login, tool: &str, arguments: &[&str]) -> Vec<u8> {
    let output = attempt(login, tool, arguments).await;
    assert!(output.status.success(), "{tool} {arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

/// A plain dump's lines, in an order that doesn't depend on that of the rows. Sequences may have gaps.
async fn contents(login: &Login) -> Vec<String> {
    let dump = String::from_utf8(tool(login, "pg_dump", &[]).await).unwrap();
    let is_telling = |line: &&str| {
        !["--", "\\restrict", "\\unrestrict", "SELECT pg_catalog.setval"].iter().any(|start| line.starts_with(start))
    };
    let mut lines: Vec<String> = dump.lines().filter(is_telling).map(str::to_owned).collect();
    lines.sort();
    lines
}

async fn assert_same_contents(cluster: &Cluster, case: &str) {
    let (ours, theirs) = (contents(&cluster.proxy_login()).await, contents(&cluster.oracle_login()).await);
    let missing = |from: &[String], other: &[String]| other.iter().find(|line| !from.contains(line)).cloned();
    assert!(ours == theirs, "{case}: extra {:?}, missing {:?}", missing(&theirs, &ours), missing(&ours, &theirs));
}

async fn transfer(from: &Login, format: &str, to: &Login, options: &[&str]) {
    let folder = Scratch::create();
    let path = folder.write("dump", tool(from, "pg_dump", &[format]).await);
    let path = path.to_str().unwrap();
    match format {
        "--format=custom" => {
            tool(to, "pg_restore", &[&["--exit-on-error", "--dbname", &to.database, path], options].concat()).await
        }
        _ => tool(to, "psql", &[&["-X", "--set=ON_ERROR_STOP=1", "--file", path], options].concat()).await,
    };
}

#[tokio::test]
async fn a_dump_through_the_proxy_restores_into_one_postgres() {
    let cluster = Cluster::new().await;
    let (proxy, oracle) = (cluster.proxy().await, cluster.oracle().await);
    cluster.both(EMPTY).await;
    run(&proxy, RULES).await;
    run(&proxy, SHOP).await;
    // Names that pg_dump's own queries use as aliases and columns.
    for table in ["t", "c", "n", "src", "oid"] {
        run(&proxy, &format!("SELECT keyway.shard_table('{table}', 'k'); CREATE TABLE {table} (k int)")).await;
    }
    // One machine runs far ahead of home.
    run(&proxy, "SELECT nextval('tickets') FROM t").await;
    run(&cluster.machine(2).await, "SELECT nextval('tickets') FROM generate_series(1, 50)").await;
    for format in ["--format=plain", "--inserts", "--format=custom"] {
        run(&oracle, EMPTY).await;
        transfer(&cluster.proxy_login(), format, &cluster.oracle_login(), &[]).await;
        assert_same_contents(&cluster, format).await;
        assert_eq!(
            value(&oracle, "SELECT count(*), nextval('tickets'), nextval('tickets') FROM orders").await,
            "300|2090|2100"
        );
        assert_eq!(value(&oracle, GROW).await, "t");
    }
    assert!(!contents(&cluster.proxy_login()).await.concat().to_lowercase().contains("keyway"));

    let folder = Scratch::create();
    let path = folder.path().join("parts");
    let parallel = attempt(&cluster.proxy_login(), "pg_dump", &["-Fd", "-j2", "-f", path.to_str().unwrap()]).await;
    let complaint = String::from_utf8_lossy(&parallel.stderr);
    assert!(!parallel.status.success() && complaint.contains("not supported through Keyway"), "{complaint}");
}

#[tokio::test]
#[ignore = "slow: run with --ignored"]
async fn a_plain_dump_restores_into_tables_with_rules() {
    let cluster = Cluster::new().await;
    let proxy = cluster.proxy().await;
    cluster.both(EMPTY).await;
    run(&cluster.oracle().await, SHOP).await;
    run(&proxy, RULES).await;
    for (format, options) in [("--format=plain", &[][..]), ("--format=custom", &["--single-transaction", "--clean"])] {
        transfer(&cluster.oracle_login(), format, &cluster.proxy_login(), options).await;
        assert_same_contents(&cluster, format).await;
        assert_placed(&cluster, "orders", "customer_id").await;
        assert_placed(&cluster, "visits", "customer_id").await;
        assert_eq!(value(&proxy, GROW).await, "t");
    }
    assert!(cluster.command(&["verify"]).await.output().contains("no problems"));
}

#[tokio::test]
async fn the_catalogs_show_only_the_users_objects() {
    let cluster = Cluster::new().await;
    cluster.reference("units", "name text PRIMARY KEY").await;
    cluster.sharded("items", "id", "id bigserial PRIMARY KEY, unit text REFERENCES units").await;
    cluster.both("CREATE SEQUENCE down INCREMENT -5; CREATE SEQUENCE fresh START 7; SELECT setval('down', -40)").await;
    let transcript = cluster
        .same(Script::queries([
            "SELECT tgname FROM pg_trigger WHERE NOT tgisinternal",
            "SELECT trigger_name FROM information_schema.triggers",
            "SELECT pg_catalog.pg_namespace.nspname FROM pg_catalog.pg_namespace WHERE nspname !~ '^pg_' ORDER BY 1",
            "SELECT relname FROM (pg_class c JOIN pg_namespace AS n ON n.oid = relnamespace), pg_am \
         WHERE relam = pg_am.oid AND relkind = 'r' AND nspname !~ '^(pg_|info)' ORDER BY 1",
            "SELECT n.nspname FROM pg_namespace n WHERE nspname = 'public' GROUP BY n.oid",
            "SELECT table_name FROM information_schema.tables WHERE table_schema !~ '^(pg_|info)' ORDER BY 1",
            "WITH pg_tables AS (SELECT 1 AS fresh) SELECT 1 IS DISTINCT FROM fresh, substring('ab' FROM fresh) \
         FROM pg_tables",
            "SELECT schema_name FROM information_schema.schemata \
         WHERE schema_name LIKE 'k%' AND (current_database() = 'keyway' OR true)",
            "SELECT * FROM pg_sequences ORDER BY sequencename",
            "SELECT * FROM information_schema.sequences ORDER BY sequence_name",
            "SELECT seqincrement, pg_sequence_last_value(seqrelid) FROM pg_sequence WHERE seqrelid = 'down'::regclass",
            "SELECT public.down.last_value, down.is_called, f.last_value, f.is_called FROM public.down, fresh f",
        ]))
        .await;
    assert_eq!(lines(&transcript, "Error"), [""; 0]);
    let asked = "SELECT count(*) FROM pg_trigger WHERE tgname = 'Keyway_shard_guard'";
    assert_eq!(value(&cluster.proxy().await, asked).await, "1");
}
