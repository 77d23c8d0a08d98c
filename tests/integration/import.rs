//! `keyway import`, from the oracle into a cluster.

use nix::sys::signal::Signal;
use tokio_postgres::Client;

use crate::support::*;

const PGBENCH_RULES: &str =
    "SELECT keyway.shard_table('pgbench_accounts', 'aid'), keyway.shard_table('pgbench_history', 'aid'),
    keyway.shard_table('pgbench_tellers', 'tid'), keyway.reference_table('pgbench_branches')";
const LEFTOVERS: &str = "SELECT (SELECT count(*) FROM pg_replication_slots WHERE database = current_database())
    + (SELECT count(*) FROM pg_publication) + (SELECT count(*) FROM pg_class WHERE relreplident = 'f')";

fn start(cluster: &Cluster, pauses: &Pauses, options: &[&str]) -> Process {
    let (from, to) = (cluster.oracle_login().url(), cluster.proxy_login().url());
    cluster.spawn(&[&["import", "--from", &from, "--to", &to], options].concat(), &[pauses.env()])
}

/// Whether it succeeded, and what it said.
async fn import(cluster: &Cluster, options: &[&str]) -> (bool, String) {
    let mut process = start(cluster, &Pauses::create(), options);
    (process.wait().await.success(), process.output())
}

async fn run_until(cluster: &Cluster, point: &str, options: &[&str]) -> (Process, Pauses) {
    let pauses = Pauses::create();
    pauses.arm(point);
    let mut process = start(cluster, &pauses, options);
    wait_until(point, async || process.exit_status().map_or(pauses.is_reached(point), |_| panic!("it ended early")))
        .await;
    (process, pauses)
}

async fn assert_same_rows(cluster: &Cluster, tables: &[&str]) {
    let (source, proxy) = (cluster.oracle().await, cluster.proxy().await);
    for table in tables {
        let digest = async |client: &Client| {
            let mut all = rows(client, &format!("TABLE {table}")).await;
            all.sort();
            all
        };
        let (theirs, ours) = (digest(&source).await, digest(&proxy).await);
        assert!(theirs == ours && !ours.is_empty(), "{table}: {} and {} rows", theirs.len(), ours.len());
    }
    let verified = cluster.command(&["verify"]).await;
    assert!(verified.status.success(), "{}", verified.output());
}

#[tokio::test]
#[ignore = "slow: run with --ignored"]
async fn a_database_under_load_arrives_whole_though_the_importer_is_killed_at_each_step() {
    let cluster = Cluster::builder().own_oracle().start().await;
    cluster.oracle_login().pgbench("-i -q").await;
    run(&cluster.proxy().await, PGBENCH_RULES).await;
    let mut pgbench = cluster.oracle_login().tool("pgbench").await.into_std();
    let mut load = Process::spawn(pgbench.args("-n -c 2 -R 15 -T 600".split(' ')));

    // The second run is killed with one table copied, so the others come from a later snapshot.
    run_until(&cluster, "import-copying", &[]).await.0.stop(Signal::SIGKILL).await;
    for point in ["import-copied-table", "import-applied", "import-applied", "import-frozen", "import-cut-over"] {
        run_until(&cluster, point, &["--cutover"]).await.0.stop(Signal::SIGKILL).await;
    }
    // What the application has written since the cutover must survive the last run.
    let proxy = cluster.proxy().await;
    run(&proxy, "INSERT INTO pgbench_history (aid) VALUES (-1)").await;
    let (is_done, said) = import(&cluster, &["--cutover"]).await;
    assert!(is_done && said.contains("The import is done"), "{said}");
    assert_eq!(value(&proxy, "DELETE FROM pgbench_history WHERE aid = -1 RETURNING aid").await, "-1");

    load.wait().await;
    assert_same_rows(&cluster, &["pgbench_accounts", "pgbench_history", "pgbench_tellers", "pgbench_branches"]).await;
    let source = cluster.oracle().await;
    assert_eq!(
        (sqlstate(&source, "DELETE FROM pgbench_history").await.as_str(), value(&source, LEFTOVERS).await.as_str()),
        ("25006", "0")
    );
    assert_eq!(value(&proxy, "SELECT count(*) FROM keyway.tables").await, "4");
}

const SHOP: &str = "
    CREATE TYPE mood AS ENUM ('sad', 'glad');
    CREATE TABLE kinds (id serial PRIMARY KEY, name text);
    CREATE TABLE owners (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, kind int REFERENCES kinds, essay text,
                         size int GENERATED ALWAYS AS (length(essay)) STORED);
    ALTER TABLE owners ALTER essay SET STORAGE EXTERNAL;
    CREATE TABLE pets (id bigserial PRIMARY KEY, owner bigint REFERENCES owners ON DELETE CASCADE, feeling mood, edits int DEFAULT 0);
    CREATE FUNCTION count_edit() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.edits = NEW.edits + 1; RETURN NEW; END';
    CREATE TRIGGER counted BEFORE INSERT OR UPDATE ON pets FOR EACH ROW EXECUTE FUNCTION count_edit();
    ALTER TABLE pets ENABLE ALWAYS TRIGGER counted;
    CREATE TABLE visits (owner bigint, day date, detail json) PARTITION BY RANGE (day);
    CREATE TABLE old_visits PARTITION OF visits FOR VALUES FROM (MINVALUE) TO ('2020-01-01');
    CREATE TABLE new_visits PARTITION OF visits DEFAULT;
    CREATE TABLE \"Odd notes\" (body text, at point);
    CREATE MATERIALIZED VIEW kind_names AS SELECT name FROM kinds;
    INSERT INTO kinds (name) VALUES ('cat'), ('dog');
    INSERT INTO owners (kind, essay) SELECT 1, repeat(n::text, 5000) FROM generate_series(1, 20) n;
    INSERT INTO pets (owner, feeling) SELECT id, 'sad' FROM owners;
    INSERT INTO visits SELECT id, '2019-01-01', '{}' FROM owners, generate_series(1, 2);
    INSERT INTO \"Odd notes\" VALUES ('a', '(1,2)');
    REFRESH MATERIALIZED VIEW kind_names";
const SHOP_RULES: &str = "SELECT keyway.reference_table('kinds'), keyway.shard_table('owners', 'id'),
    keyway.shard_table('pets', 'owner'), keyway.shard_table('visits', 'owner')";

async fn shop() -> (Cluster, Client) {
    let cluster = Cluster::builder().own_oracle().start().await;
    let source = cluster.oracle().await;
    run(&source, SHOP).await;
    run(&cluster.proxy().await, SHOP_RULES).await;
    (cluster, source)
}

#[tokio::test]
async fn going_back_to_a_source_that_has_followed_the_cluster_loses_no_write() {
    let cluster = Cluster::builder().machines(Machines::private(2).await).own_oracle().start().await;
    let (source, proxy, options) = (cluster.oracle().await, cluster.proxy().await, ["--cutover", "--follow-back"]);
    run(&source, SHOP).await;
    run(&proxy, SHOP_RULES).await;
    assert!(import(&cluster, &options).await.1.contains("would fire again: counted on public.pets"));
    run(&source, "ALTER TABLE pets ENABLE TRIGGER counted").await;
    run_until(&cluster, "import-sequences-set", &options).await.0.stop(Signal::SIGKILL).await;
    let (mut process, pauses) = run_until(&cluster, "import-freezing", &options).await;
    run(&cluster.oracle().await, "INSERT INTO visits VALUES (1, '2024-01-01')").await;
    pauses.release("import-freezing");
    assert!(process.wait().await.success(), "{}", process.output());
    let changes =
        "INSERT INTO kinds (name) VALUES ('eel'); DELETE FROM owners WHERE id < 4; UPDATE owners SET kind = 2;
        INSERT INTO visits VALUES (5, '2024-01-01'), (6, '2019-01-01'); INSERT INTO \"Odd notes\" VALUES ('last')";
    run(&proxy, changes).await;
    eventually(&cluster.oracle().await, "SELECT count(*) FROM \"Odd notes\"", "2").await;
    run(&proxy, "INSERT INTO pets (owner) SELECT id FROM owners").await;
    let (is_done, said) = import(&cluster, &["--go-back"]).await;
    assert!(is_done, "{said}");
    assert_same_rows(&cluster, &["kinds", "owners", "pets", "visits"]).await;
    let is_new = "WITH own AS (INSERT INTO pets (owner) VALUES (9) RETURNING id) SELECT id > (SELECT max(id) FROM pets) FROM own";
    assert_eq!(value(&cluster.oracle().await, is_new).await, "t");
    assert_eq!(
        (
            value(&cluster.oracle().await, LEFTOVERS).await,
            value(&proxy, "SELECT count(*) FROM pg_replication_slots").await
        ),
        ("0".into(), "0".into())
    );
}

#[tokio::test]
async fn every_kind_of_change_is_followed_and_the_cluster_carries_on() {
    let (cluster, source) = shop().await;
    let (mut process, pauses) = run_until(&cluster, "import-copied", &["--cutover"]).await;
    for change in [
        "UPDATE owners SET kind = 2 WHERE id < 10",
        "UPDATE pets SET owner = 21 - owner, feeling = 'glad'",
        "DELETE FROM owners WHERE id IN (3, 4)",
        "BEGIN; UPDATE owners SET kind = 1 WHERE id = 5; UPDATE owners SET essay = essay || '!' WHERE id = 6;
         UPDATE owners SET kind = NULL WHERE id IN (5, 6); INSERT INTO pets (id, owner) SELECT -n, 7 FROM generate_series(1, 99) n;
         DELETE FROM pets WHERE id < -50; UPDATE pets SET id = id - 100 WHERE id < 3; COMMIT",
        "UPDATE visits SET day = '2024-01-01' WHERE ctid IN (SELECT min(ctid) FROM old_visits GROUP BY owner)",
        "UPDATE visits SET owner = owner + 100, detail = NULL WHERE owner < 5",
        "UPDATE kinds SET name = upper(name); INSERT INTO kinds (name) VALUES (E'tab\\t\\\\'); REFRESH MATERIALIZED VIEW kind_names",
        "TRUNCATE \"Odd notes\"; INSERT INTO \"Odd notes\" VALUES (NULL, '(3,4)'), ('', '(3,4)'), ('', '(3,4)')",
        "DELETE FROM \"Odd notes\" WHERE ctid = (SELECT max(ctid) FROM \"Odd notes\")",
        "BEGIN; DELETE FROM pets; ROLLBACK",
    ] {
        run(&source, change).await;
    }
    pauses.release("import-copied");
    assert!(process.wait().await.success(), "{}", process.output());
    assert_same_rows(&cluster, &["kinds", "owners", "pets", "old_visits", "new_visits", "\"Odd notes\"", "kind_names"])
        .await;

    let proxy = cluster.proxy().await;
    assert_eq!(value(&proxy, "INSERT INTO owners DEFAULT VALUES RETURNING id > 20").await, "t");
    for owner in [1, 2, 5, 6, 7] {
        assert_eq!(
            value(&proxy, &format!("INSERT INTO pets (owner) VALUES ({owner}) RETURNING id > 20, edits")).await,
            "t|1"
        );
    }
    assert_eq!(value(&proxy, "SELECT tgenabled FROM pg_trigger WHERE tgname = 'counted'").await, "A");
    assert_eq!(sqlstate(&proxy, "INSERT INTO pets (owner) VALUES (3)").await, "23503");
}

#[tokio::test]
#[ignore = "slow: run with --ignored"]
async fn what_is_wrong_is_reported_and_leaves_the_source_as_it_was() {
    let ((cluster, source), folder) = (shop().await, Scratch::create());
    let proxy = cluster.proxy().await;
    let fails_with = async |options: &[&str], complaint: &str| {
        let (is_done, said) = import(&cluster, options).await;
        assert!(!is_done && said.contains(complaint), "{said}");
    };
    run(&source, "ALTER TABLE owners REPLICA IDENTITY FULL").await;
    fails_with(&[], "public.owners needs a primary key without generated columns").await;
    run(&source, "ALTER TABLE owners REPLICA IDENTITY DEFAULT").await;
    run(&source, "ALTER TABLE pets ADD CONSTRAINT lone EXCLUDE (edits WITH =) WHERE (false)").await;
    fails_with(&[], "does not include the shard key").await;
    assert_eq!(value(&proxy, "SELECT count(*) FROM keyway.tables WHERE present").await, "0");
    assert_eq!(value(&source, LEFTOVERS).await, "0");
    run(&source, "ALTER TABLE pets DROP CONSTRAINT lone").await;

    let reads =
        "SELECT * FROM pets JOIN owners ON owners.id = owner; DELETE FROM pets; SELECT inet_server_port() FROM kinds";
    let reads = folder.write("reads.sql", reads);
    fails_with(&["--cutover", "--replay", reads.to_str().unwrap()], "Replayed 2 reads, with 1 mismatches. 1 more")
        .await;

    // A client that makes itself writable is noticed, and the source opens again.
    let (mut process, pauses) = run_until(&cluster, "import-sequences-set", &["--cutover"]).await;
    let frozen = cluster.oracle().await;
    run(&frozen, "BEGIN READ WRITE; UPDATE pets SET feeling = 'glad' WHERE id = 1; COMMIT").await;
    pauses.release("import-sequences-set");
    assert!(!process.wait().await.success() && process.output().contains("still writes"), "{}", process.output());
    wait_until("the read-only session has been ended", async || frozen.is_closed()).await;

    // The log would show nothing of what appears at the last moment.
    for (change, complaint, undo) in [
        ("CREATE TABLE late AS SELECT 1 AS n", "schema has changed", "DROP TABLE late"),
        ("SELECT lo_create(77777)", "large objects", "SELECT lo_unlink(77777)"),
    ] {
        let (mut process, pauses) = run_until(&cluster, "import-freezing", &["--cutover"]).await;
        run(&cluster.oracle().await, change).await;
        pauses.release("import-freezing");
        assert!(!process.wait().await.success() && process.output().contains(complaint), "{}", process.output());
        run(&cluster.oracle().await, undo).await;
    }

    run_until(&cluster, "import-frozen", &["--cutover"]).await.0.stop(Signal::SIGKILL).await;

    run(&proxy, "UPDATE pets SET edits = 9 WHERE owner = 7").await;
    fails_with(&["--cutover"], "public.pets: the checksums differ").await;
    let source = cluster.oracle().await;
    run(&source, "ALTER TABLE pets ADD name text; UPDATE pets SET name = 'Rex'").await;
    fails_with(&["--cutover"], "schema has changed").await;
    assert!(import(&cluster, &["--abort"]).await.0);
    assert_eq!(value(&source, LEFTOVERS).await, "0");
}
