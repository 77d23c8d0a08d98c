//! The rules that `keyway advise` writes, from its trial to `import` and `reshard`.

use std::io::Write;

use flate2::write::GzEncoder;
use nix::sys::signal::Signal;
use tokio_postgres::Client;

use super::*;

const TENANTS: &str = include_str!("tenants.sql");
const STATEMENTS: [&str; 4] = [
    "SELECT * FROM events e JOIN plans p ON p.id = e.plan WHERE company_id = 7",
    "SELECT * FROM new_events WHERE company_id = $1",
    "SELECT sum(cents) FROM companies c JOIN invoices ON payer = c.id WHERE c.id = $1",
    "SELECT * FROM jobs",
];
const PLACED: &str =
    "SELECT string_agg(concat_ws(' ', name, coalesce(key, kind)), ', ' ORDER BY name) FROM keyway.tables WHERE present";
const BY_COMPANY: &str = "Users companyId, companies id, events company_id, invoices payer, jobs plain, new_events company_id, \
    notes company_id, old_events company_id, paid_invoices payer, plans reference, shares company_id";
const TOTALS: &str =
    "SELECT (SELECT sum(count) FROM busy), (SELECT sum(cents) FROM invoices), (SELECT count(*) FROM shares)";
/// Each is refused for a cause of its own.
const HOSTILE: &str = "
    CREATE TABLE stays (company_id int NOT NULL, nights int4range, CONSTRAINT no_overlap EXCLUDE USING gist (nights WITH &&));
    CREATE RULE fixed AS ON DELETE TO plans DO INSTEAD NOTHING;
    CREATE FUNCTION purge() RETURNS void LANGUAGE plpgsql AS 'BEGIN DELETE FROM events; DELETE FROM notes; EXCEPTION WHEN check_violation THEN NULL; END';
    CREATE PROCEDURE nightly() LANGUAGE sql AS 'DELETE FROM jobs'";

fn gzipped(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Default::default());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

fn log() -> String {
    STATEMENTS.map(|sql| format!("{}\n", serde_json::json!({"message": format!("statement: {sql}")}))).concat()
}

#[track_caller]
fn assert_says(finished: &Finished, succeeds: bool, phrases: &[&str]) {
    let (said, missing) = (finished.output(), phrases.iter().find(|own| !finished.output().contains(**own)));
    assert!(finished.status.success() == succeeds && missing.is_none(), "{missing:?} in:\n{said}");
}

async fn assert_sharded(proxy: &Client) {
    assert_eq!(value(proxy, PLACED).await, BY_COMPANY);
    assert_eq!(value(proxy, TOTALS).await, "2004|125250|7");
}

#[tokio::test]
async fn an_import_takes_the_advice_in_any_order_and_a_dry_run_lists_all_that_is_wrong() {
    let (cluster, folder) = (Cluster::builder().own_oracle().start().await, Scratch::create());
    let (source, proxy) = (cluster.oracle().await, cluster.proxy().await);
    run(&source, TENANTS).await;
    let (workload, file) = (folder.write("log.json.gz", gzipped(&log())), folder.path().join("rules.sql"));
    let path = file.to_str().unwrap();
    let advice = advise(&cluster.oracle_login(), Some(&workload), &["--rules-file", path]).await;
    let costs = ["one_name on public.companies", "shared_with on public.shares", "4 of its rows have no key"];
    assert_says(
        &advice,
        true,
        &[&["Nothing that was tried is refused", "colocate_references('notes')"][..], &costs].concat(),
    );
    assert!(!advice.stdout.contains("colocate_references('shares')") && !advice.stdout.contains("NOT READ"));

    let rules = std::fs::read_to_string(&file).unwrap().lines().rev().collect::<Vec<_>>().join("\r\n");
    let (from, to) = (cluster.oracle_login().url(), cluster.proxy_login().url());
    let import = async |rules: &str, option| {
        folder.write("rules.sql", format!("\u{feff}{rules}"));
        cluster.command(&["import", "--from", &from, "--to", &to, "--rules-file", path, option]).await
    };
    run(&source, HOSTILE).await;
    let more = "SELECT keyway.shard_table('stays', 'company_id'), keyway.colocate_references('shares'), keyway.reference_table('jbos')";
    let faults =
        ["no_overlap", "rewrite rules", "7 of its rows point through shared_with", "jbos", "purge()", "nightly()"];
    assert_says(&import(&format!("{rules}\n{more}"), "--dry-run").await, false, &faults);
    assert_eq!(value(&proxy, "SELECT count(*) FROM keyway.tables").await, "0");
    run(&source, "DROP TABLE stays; DROP RULE fixed ON plans").await;
    assert_says(&import(&rules, "--cutover").await, true, &["The import is done"]);
    assert_sharded(&proxy).await;
}

#[tokio::test]
async fn a_reshards_dry_run_starts_from_the_rules_in_force_and_the_given_ddl() {
    let cluster = Cluster::new().await;
    let proxy = cluster.proxy().await;
    run(&proxy, "SELECT keyway.reference_table('plans'); CREATE TABLE plans (id int PRIMARY KEY)").await;
    let stays = "CREATE TABLE stays (k int, plan int REFERENCES plans, a int4range, b int4range, c int4range,
        EXCLUDE USING gist (a WITH &&), EXCLUDE USING gist (b WITH &&), EXCLUDE USING gist (c WITH &&));
        INSERT INTO stays DEFAULT VALUES; CREATE PUBLICATION feed FOR TABLE stays";
    run(&proxy, stays).await;
    let rules = "SELECT keyway.range_table('stays', 'k, plan', '{}'); ALTER TABLE stays DROP CONSTRAINT stays_b_excl";
    let tried =
        cluster.command(&["reshard", "--proxy", &cluster.proxy_login().url(), "--dry-run", "--rules", rules]).await;
    assert_says(
        &tried,
        false,
        &["stays_a_excl", "stays_c_excl", "1 of its rows have no key, which", "in a publication"],
    );
    assert!(!tried.stdout.contains("stays_b_excl") && !tried.stdout.contains("fkey"), "{}", tried.stdout);
    assert_eq!(value(&proxy, PLACED).await, "plans reference, stays plain");
}

#[tokio::test]
async fn rotated_logs_read_as_one_and_a_file_that_cannot_be_read_says_why() {
    let (cluster, folder) = (Cluster::new().await, Scratch::create());
    run(&cluster.oracle().await, TENANTS).await;
    let advise = async |files: &[&[u8]]| {
        let paths = files.iter().enumerate().map(|(at, bytes)| folder.write(&format!("log.{at}"), bytes));
        let mut command = keyway();
        command
            .args(["advise", "--url", &cluster.oracle_login().url(), "--no-trial", "--json", "--workload"])
            .args(paths);
        Finished::run(command).await
    };
    let clean = advise(&[log().as_bytes()]).await.json();
    let [a, b, c, d] = STATEMENTS.map(|sql| format!("[7] LOG:  statement: {}\r\n", sql.replace(" FROM", "\r\n\tFROM")));
    let joined = [gzipped(&format!("M jobs\n{a}")), gzipped(&format!("\u{feff}{b}"))].concat();
    assert_eq!(advise(&[&joined, b"", format!("\0\0{c}{d}[7] LO").as_bytes()]).await.json(), clean);
    assert_says(&advise(&[&joined[..40]]).await, false, &["log.0: the gzip file is cut off"]);
    assert_says(&advise(&[b"\x28\xb5\x2f\xfd"]).await, false, &["log.0: it is a zstd file"]);
}

/// Runs the guide's blocks with this test's ports in place of its hosts.
#[tokio::test]
async fn the_guide_to_sharding_in_place_runs_as_written() {
    let (machines, ports, folder) = (Machines::private(2).await, Ports::claim(), Scratch::create());
    for index in 0..2 {
        run(&machines.login(index).connect().await, "CREATE DATABASE shop").await;
    }
    run(&machines.login(0).database("shop").connect().await, TENANTS).await;
    folder.write("postgresql.log", log());
    let mut page = include_str!("../../../docs/sharding-in-place.md").to_owned();
    for (host, port) in
        [("db1:5432", machines.port(0)), ("db2:5432", machines.port(1)), ("127.0.0.1:6432", ports.first)]
    {
        page = page.replace(host, &format!("127.0.0.1:{port}"));
    }
    let (proxy, mut server) = (Login::superuser(ports.first, "shop"), None);
    for (language, code) in page.split("```").skip(1).step_by(2).filter_map(|own| own.split_once('\n')) {
        match language {
            "toml" => drop(folder.write("keyway.toml", format!("http_listen = \"off\"\n{code}"))),
            "sql" => drop(rows(&proxy.connect().await, code).await),
            "sh" => {
                for line in code.lines() {
                    let mut command = keyway();
                    command
                        .args(line.split_whitespace().skip(1))
                        .current_dir(folder.path())
                        .env("PGPASSWORD", PASSWORD);
                    match line {
                        "keyway serve" => server = Some(Process::spawn(&mut command).listening(ports.first).await),
                        _ => assert_says(&Finished::run(command).await, true, &[]),
                    }
                }
            }
            _ => assert_eq!(language, "text"),
        }
    }
    assert_sharded(&proxy.connect().await).await;
    let second = machines.login(1).database("shop").connect().await;
    assert_eq!(value(&second, "SELECT count(*) BETWEEN 800 AND 1200 FROM events").await, "t");
    server.unwrap().stop(Signal::SIGTERM).await;
}
