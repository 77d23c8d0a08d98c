//! `keyway advise`, on a library's loans.

mod rules;

use std::path::Path;

use serde_json::Value;

use crate::support::*;

const SCHEMA: &str = include_str!("library.sql");
const WORKLOAD: &str = include_str!("workload.sql");
const ROWS: &str = "SELECT setseed(0.5);
    INSERT INTO branches SELECT unnest('{central,east,harbour,north,south,west}'::text[]);
    INSERT INTO members SELECT n, n || '@example.org' FROM generate_series(1, 6000) n;
    INSERT INTO loans (member, branch, day)
    SELECT 1 + floor(random() * 6000),
           CASE WHEN random() >= 0.02
                THEN ('{central,east,harbour,north,south,west}'::text[])[width_bucket(random(), '{0,.45,.63,.77,.88,.96}'::float8[])] END,
           current_date - 179 + n * 180 / 20000
    FROM generate_series(0, 19999) n";

async fn fill(login: &Login) {
    run(&login.connect().await, &format!("{SCHEMA}; {ROWS}")).await;
}

async fn library() -> (Cluster, Scratch) {
    let cluster = Cluster::builder().role("adviser").start().await;
    fill(&cluster.oracle_login()).await;
    run(&cluster.oracle().await, "GRANT SELECT ON loans TO adviser").await;
    (cluster, Scratch::create())
}

async fn advise(login: &Login, workload: Option<&Path>, options: &[&str]) -> Finished {
    let mut command = keyway();
    command.args(["advise", "--url", &login.url()]).args(options);
    command.args(workload.iter().flat_map(|path| [Path::new("--workload"), path]));
    Finished::run(command).await
}

/// As a role that may only read the one table.
async fn report(cluster: &Cluster, workload: &Path, options: &[&str]) -> Value {
    advise(&cluster.oracle_login().user("adviser"), Some(workload), &[options, &["--json"]].concat()).await.json()
}

fn candidate<'a>(report: &'a Value, name: &str) -> &'a Value {
    report["candidates"]
        .as_array()
        .unwrap()
        .iter()
        .find(|own| own["name"] == name)
        .unwrap_or_else(|| panic!("no {name} in {report}"))
}

fn assert_near(candidate: &Value, figure: &str, expected: f64, slack: f64) {
    assert!((candidate[figure].as_f64().unwrap() - expected).abs() <= slack, "{figure} is not {expected}: {candidate}");
}

fn warnings(candidate: &Value) -> Vec<&str> {
    candidate["warnings"].as_array().unwrap().iter().map(|own| own["kind"].as_str().unwrap()).collect()
}

fn assert_library_figures(report: &Value) {
    for (name, machines, slack) in [
        ("member by hash", 2.65, 0.01),
        ("day by range", 2.95, 0.01),
        ("day by hash", 3.40, 0.01),
        ("branch by hash", 3.40, 0.01),
        ("(branch, member) by range", 3.5, 0.07),
    ] {
        assert_near(candidate(report, name), "machines_per_query", machines, slack);
    }
    assert_eq!(report["recommended"], "member by hash");
}

#[tokio::test]
async fn it_finds_and_weighs_the_candidates() {
    let (cluster, folder) = library().await;
    let (workload, page) = (folder.write("workload.sql", WORKLOAD), folder.path().join("advice.html"));
    let whole = report(&cluster, &workload, &["--html", page.to_str().unwrap()]).await;
    assert_library_figures(&whole);
    let [member, day, branch] =
        ["member by hash", "day by range", "branch by hash"].map(|name| candidate(&whole, name));
    let oracle = cluster.oracle().await;
    let exact = async |sql: &str| value(&oracle, sql).await.parse::<f64>().unwrap();
    let members = exact("SELECT count(DISTINCT member) FROM loans").await;
    assert_near(member, "distinct_values", members, 0.0);
    let busiest = "SELECT max(n) * 4.0 / 20000 FROM (SELECT count(*) n FROM loans GROUP BY (hashint8extended(member, 4096) & 4095) / 1024) s";
    assert_near(member, "row_skew", exact(busiest).await, 1e-9);
    assert_near(day, "recent_share", 1.0, 0.0);
    assert_near(branch, "rows_without_key", exact("SELECT count(*) FROM loans WHERE branch IS NULL").await, 0.0);
    assert_near(branch, "rows_without_key", 400.0, 50.0);
    assert_eq!(warnings(member), [""; 0]);
    assert_eq!(warnings(day), ["few_values", "growing"]);
    assert_eq!(warnings(branch), ["few_values", "no_key", "giant_key"]);
    assert!(whole["not_tried"].as_str().unwrap().contains("permission denied"), "{}", whole["not_tried"]);
    let rules = member["rules"].to_string();
    for rule in ["('members', 'id')", "('fines', 'member')", "('sponsors', 'member')", "reference_table('branches')"] {
        assert!(rules.contains(rule) && !rules.contains("reminders"), "{rule} in {rules}");
    }
    assert!(std::fs::read_to_string(page).unwrap().contains("Recommended: member by hash"));

    let sampled = report(&cluster, &workload, &["--sample", "5000"]).await;
    assert_near(&sampled, "sampled_rows", 5000.0, 400.0);
    assert_near(candidate(&sampled, "member by hash"), "distinct_values", members, 0.15 * members);
    assert_library_figures(&sampled);
}

#[tokio::test]
async fn a_file_reads_the_same_however_it_was_saved() {
    let (cluster, folder) = library().await;
    let clean = report(&cluster, &folder.write("clean.sql", WORKLOAD), &[]).await;
    let windows = format!(
        "\u{feff}{}",
        WORKLOAD.replace('\n', "\r\n").replace("FROM loans\r", "FROM loans /* all; of them */\r")
    );
    let wide: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [windows.into_bytes(), wide, WORKLOAD.trim_end().trim_end_matches(';').into()] {
        assert_eq!(report(&cluster, &folder.write("saved.sql", bytes), &[]).await, clean);
    }
    let broken = folder.write("broken.sql", WORKLOAD.replace("weight: 20", "weight: 2,5"));
    for (workload, options, complaint) in [
        (Some(broken.as_path()), &[][..], "broken.sql: line 6: expected a weight"),
        (Some(&folder.path().join("clean.sql")), &["--key", "shelf"], "Choose from id, member, branch, day."),
        (Some(&folder.path().join("clean.sql")), &["--table", "fines"], "has no rows"),
        (None, &[], "--workload"),
    ] {
        let failed = advise(&cluster.oracle_login(), workload, options).await;
        assert!(!failed.status.success() && failed.stderr.contains(complaint), "{}", failed.output());
    }
}

#[tokio::test]
async fn it_follows_keys_as_the_planner_does() {
    let (cluster, folder) = library().await;
    let cases = [
        ("SELECT * FROM members m JOIN loans l ON l.member = m.id WHERE m.id = $1", [1.0, 4.0]),
        (
            "SELECT * FROM loans WHERE member IN (1, 2) AND day BETWEEN current_date - 100 AND current_date - 80",
            [1.75, 2.0],
        ),
        ("SELECT * FROM loans WHERE member = 1 OR day >= $1", [4.0, 4.0]),
        ("SELECT * FROM loans WHERE $1 <= day", [4.0, 1.0]),
        ("INSERT INTO loans (member, day) VALUES ($1, current_date)", [1.0, 1.0]),
        ("UPDATE loans SET member = $1 WHERE id = $2", [4.0, 4.0]),
        ("UPDATE branches SET name = $1 WHERE name = $2", [4.0, 4.0]),
        ("SELECT * FROM settings", [1.0, 1.0]),
    ];
    let workload = cases.map(|(sql, _)| format!("{sql};\n")).concat()
        + "SELECT 1; SELECT * FROM laons; SELECT * FROM loans WHERE id = = 1";
    let report =
        report(&cluster, &folder.write("cases.sql", workload), &["--key", "member", "--key", "day:range"]).await;
    let both = ["member by hash", "day by range"].map(|name| candidate(&report, name));
    for (place, (sql, expected)) in cases.into_iter().enumerate() {
        let found = both.map(|own| (own["machines_by_statement"][place].as_f64().unwrap() * 100.0).round() / 100.0);
        assert_eq!(found, expected, "{sql}");
    }
    assert_eq!((warnings(both[0]), report["skipped"].as_array().unwrap().len()), (vec!["updated"], 2));
}

#[tokio::test]
async fn it_reads_a_servers_own_log_and_statistics() {
    let (server, folder) = (Machines::private(1).await, Scratch::create());
    let (login, log) = (server.login(0), server.data(0).with_extension("log"));
    server.configure(0, &[("shared_preload_libraries", "pg_stat_statements")]).await;
    server.restart(0).await;
    fill(&login).await;
    let client = login.connect().await;
    run(&client, "CREATE EXTENSION pg_stat_statements; SELECT pg_stat_statements_reset(); SET log_statement = 'all'")
        .await;
    for turn in 0..100 {
        let sql = match turn {
            0..45 => "SELECT *\nFROM loans WHERE member = 1234".to_owned(),
            45..65 => "SELECT count(*) FROM loans WHERE branch = 'central' AND day = '2026-01-01'".to_owned(),
            65..80 => "SELECT branch, count(*) FROM loans WHERE day > current_date - 7 GROUP BY branch".to_owned(),
            80..95 => format!("SELECT * FROM loans WHERE id = {turn}"),
            _ => "SELECT count(*) FROM loans".to_owned(),
        };
        run(&client, &sql).await;
    }
    assert_library_figures(&advise(&login, None, &["--json", "--no-trial"]).await.json());

    // A log has the values, and so shows that all those requests were for one member.
    let logged =
        advise(&login, Some(&folder.write("postgresql.log", std::fs::read(log).unwrap())), &["--json", "--no-trial"])
            .await
            .json();
    assert_near(candidate(&logged, "member by hash"), "machines_per_query", 2.65, 0.01);
    assert_near(candidate(&logged, "member by hash"), "request_skew", 4.0 / 2.65, 0.01);
}
