//! PgBouncer in front of Postgres, as the measure of a plain pooler.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use nix::unistd::{Uid, User};

use crate::support::*;

pub struct PgBouncer {
    pub process: Process,
    pub version: String,
    ports: Ports,
    _folder: Scratch,
}

impl PgBouncer {
    pub async fn start(servers: &[Login]) -> Self {
        let program = find_pgbouncer().unwrap_or_else(install_pgbouncer);
        let version = String::from_utf8(Command::new(&program).arg("--version").output().unwrap().stdout).unwrap();
        let (ports, folder) = (Ports::claim(), Scratch::create());
        // Given the password itself, PgBouncer would spend 9 ms on hashing it at each login.
        let users = folder.write("users.txt", format!("\"{}\" \"{VERIFIER}\"\n", servers[0].user));
        let mut pools = String::new();
        for (place, Login { port, database, .. }) in servers.iter().enumerate() {
            for mode in ["transaction", "session"] {
                pools += &format!("{mode}_{place} = host=127.0.0.1 port={port} dbname={database} pool_mode={mode}\n");
            }
        }
        let config = format!(
            "[databases]\n{pools}\
             [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {}\nunix_socket_dir =\n\
             auth_type = scram-sha-256\nauth_file = {}\ndefault_pool_size = 50\nmax_client_conn = 20000\nserver_tls_sslmode = disable\n\
             log_connections = 0\nlog_disconnections = 0\n",
            ports.first,
            users.display()
        );
        let mut command = Command::new(program);
        command.arg(folder.write("pgbouncer.ini", config));
        if Uid::effective().is_root() {
            let nobody = User::from_name("nobody").unwrap().expect("PgBouncer won't run as root");
            command.uid(nobody.uid.as_raw()).gid(nobody.gid.as_raw());
        }
        let process = Process::spawn(&mut command).listening(ports.first).await;
        Self { process, version: version.lines().next().unwrap().into(), ports, _folder: folder }
    }

    /// `pool_mode` is `transaction` or `session`.
    pub fn login(&self, server: usize, pool_mode: &str) -> Login {
        Login::superuser(self.ports.first, &format!("{pool_mode}_{server}"))
    }
}

fn find_pgbouncer() -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&path).chain(["/usr/sbin".into()]);
    folders.map(|folder| folder.join("pgbouncer")).find(|program| program.is_file())
}

fn install_pgbouncer() -> PathBuf {
    let sudo = if Uid::effective().is_root() { "" } else { "sudo " };
    let install = format!("{sudo}apt-get update -qq; {sudo}apt-get install -y -qq pgbouncer");
    eprintln!("PgBouncer was not found. Installing it with `{install}`.");
    Command::new("sh").args(["-c", &install]).status().unwrap();
    find_pgbouncer().expect("install pgbouncer and run this again")
}
