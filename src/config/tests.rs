use std::fs;
use std::time::Duration;

use super::*;
use crate::error::{Result, code};

/// Seven lines, so what a test appends starts on line 8.
const MINIMAL: &str = r#"control = { user = "postgres", password = "hunter2" }
[[machines]]
name = "m1"
url = "postgres://127.0.0.1:1/shop"
[[users]]
name = "app"
password = "hunter2"
"#;

fn load(text: impl AsRef<[u8]>, beside: &[(&str, &str)]) -> Result<Config> {
    let directory = tempfile::tempdir().unwrap();
    for (name, contents) in beside {
        let path = directory.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }
    fs::write(directory.path().join("keyway.toml"), text).unwrap();
    Config::load(&directory.path().join("keyway.toml"))
}

#[track_caller]
fn assert_refused(text: impl AsRef<[u8]>, line: usize, fault: &str) {
    let error = load(text, &[]).unwrap_err();
    assert_eq!(error.code(), code::CONFIG_FILE);
    assert!(error.message().contains(&format!("keyway.toml:{line}: ")), "not line {line}: {error}");
    assert!(error.message().contains(fault), "not {fault:?}: {error}");
    assert!(!error.to_string().contains("hunter2"), "{error}");
}

#[test]
fn defaults() {
    let config = load(MINIMAL, &[]).unwrap();
    assert_eq!(
        (config.listen.to_string().as_str(), config.http_listen),
        ("127.0.0.1:6432", super::HttpListen::Default)
    );
    assert_eq!(config.database, "keyway");
    assert!((1..=8).contains(&config.threads));
    let user = &config.users[0];
    assert_eq!((user.admin, user.fan_out, user.pool_size), (false, true, 50));
    assert_eq!((&user.on_machines.user, &user.on_machines.password), (&user.name, &user.password));
    assert!(!format!("{config:?}").contains("hunter2"));
}

#[test]
fn the_example_loads_and_shows_the_true_defaults() {
    let secrets = [("secrets/control", "one\n"), ("secrets/app", "two\n")];
    let config = load(include_str!("../../config/keyway.toml"), &secrets).unwrap();
    assert_eq!((config.machines.len(), config.users.len(), config.tables.len()), (2, 2, 3));
    assert_eq!(format!("{:?}", config.limits), format!("{:?}", Limits::default()));
    assert_eq!(format!("{:?}", config.pool), format!("{:?}", Pool::default()));
}

#[test]
fn secrets_paths_and_units() {
    let text = format!(
        r#"{MINIMAL}
        [[users]]
        name = "report"
        password = {{ file = "password" }}
        machine_user = "reader"
        machine_password = {{ env = "CARGO_PKG_NAME" }}
        pool_size = 3
        [[machines]]
        name = "m2"
        url = "postgres://127.0.0.1:2/shop?sslmode=verify-full&sslrootcert=ca.pem"
        [pool]
        size = 7
        single_machine_share = "75%"
        wait_timeout = "1m 500ms"
        [limits]
        max_message_size = "2 MiB"
        plan_cache_size = 4096
        "#
    );
    let config = load(text, &[("password", "\u{feff} two words \r\n"), ("ca.pem", "")]).unwrap();
    let report = &config.users[1];
    assert_eq!(report.password.as_ref().unwrap().expose(), " two words ");
    assert_eq!(report.on_machines.user, "reader");
    assert_eq!(report.on_machines.password.as_ref().unwrap().expose(), env!("CARGO_PKG_NAME"));
    assert_eq!((config.users[0].pool_size, report.pool_size), (7, 3));
    assert!(config.machines[1].address.ssl_root_cert.as_ref().unwrap().is_absolute());
    assert_eq!((config.pool.single_machine_share, config.pool.wait_timeout), (0.75, Duration::from_millis(60_500)));
    assert_eq!((config.limits.max_message_size, config.limits.plan_cache_size), (2 << 20, 4096));
}

#[test]
fn windows_files() {
    let windows = format!("\u{feff}{}", MINIMAL.replace('\n', "\r\n"));
    assert_eq!(format!("{:?}", load(&windows, &[])), format!("{:?}", load(MINIMAL, &[])));
    assert_refused(format!("{windows}admin = 1\r\n"), 8, "admin: expected a boolean");
    assert_refused(windows.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>(), 1, "UTF-8");
}

#[test]
fn faults_are_named_with_their_line() {
    for (extra, line, fault) in [
        ("pasword = \"hunter2\"", 8, "unknown key `pasword`"),
        ("password = \"hunter2\"", 8, "duplicate key"),
        ("machine_password = hunter2", 8, "quoted"),
        ("machine_password = \"hunter2", 8, "string"),
        ("machine_password = [\"hunter2\"]", 8, "machine_password: expected \"text\""),
        ("machine_password = \"\"", 8, "empty"),
        ("machine_password = { env = \"KEYWAY_NOT_SET\" }", 8, "KEYWAY_NOT_SET is not set"),
        ("machine_password = { file = \"absent\" }", 8, "cannot read"),
        ("admin = \"hunter2\"", 8, "admin: expected a boolean"),
        ("pool_size = 0", 8, "pool_size: expected a whole number above zero"),
        ("trust = true", 6, "both a password and trust"),
        ("[[users]]\nname = \"b\"", 9, "no password"),
        ("[[users]]\nname = \"app\"\ntrust = true", 9, "listed twice"),
        ("[[users]]\nname = \"\"", 9, "1 to 63 bytes"),
        ("[[machines]]\nname = \"m2\"", 8, "missing key `url`"),
        ("[[machines]]\nname = \"m1\"\nurl = \"postgres://h/d\"", 9, "listed twice"),
        ("[[machines]]\nname = \"m2\"\nurl = \"postgres://127.0.0.1:1/shop\"", 10, "already this database"),
        ("[[machines]]\nname = \"m2\"\nurl = \"postgres://a:hunter2@h/d\"", 10, "user or a password"),
        ("[[tables]]\nname = \"t\"", 9, "either a key or reference"),
        ("[[tables]]\nname = \"t\"\nkey = \"k\"\nreference = true", 9, "either a key or reference"),
        ("[tables]\nname = \"t\"", 8, "double brackets"),
        ("[tls]\ncertificate = \"absent\"\nkey = \"absent\"", 9, "certificate: cannot read"),
        ("[tls]\ncertificate = \".\"\nkey = \"-----BEGIN hunter2\"", 10, "not its contents"),
        ("[pool]\nsingle_machine_share = 0.75", 9, "expected a percentage"),
        ("[pool]\nwait_timeout = 30", 9, "with its unit"),
        ("[pool]\nwait_timeout = \"0s\"", 9, "from 1ms"),
        ("[limits]\nmax_gather_size = \"0MiB\"", 9, "above zero"),
        ("[limits]\nmax_message_size = \"2GiB\"", 9, "to 1GiB"),
        ("[limit]", 8, "unknown key `limit`"),
    ] {
        assert_refused(format!("{MINIMAL}{extra}\n"), line, fault);
    }
    assert_refused(format!("listen = \"6432\"\n{MINIMAL}"), 1, "an address and a port");
    assert_refused(format!("threads = 5000\n{MINIMAL}"), 1, "at most");
    assert_refused("machines = [\"postgres://a:hunter2@h/d\"]", 1, "a [[machines]] section");
    assert!(load("", &[]).unwrap_err().message().contains("no [control] section"));
}

#[test]
fn machines_are_limited() {
    let machine = |n| format!("[[machines]]\nname = \"m{n}\"\nurl = \"postgres://127.0.0.1:{n}/shop\"\n");
    let full = MINIMAL.to_owned() + &(2..=MAX_MACHINES).map(machine).collect::<String>();
    assert_eq!(load(&full, &[]).unwrap().machines.len(), MAX_MACHINES);
    assert_refused(full.clone() + &machine(999), full.lines().count() + 2, "at most 128");
}
