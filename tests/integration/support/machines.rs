//! Postgres servers, run by `keyway dev --no-proxy`.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::unistd::Uid;
use tokio::process::Command;
use tokio::sync::OnceCell;

use super::login::VERIFIER;
use super::{CONTROL, Login, PASSWORD, Ports, Process, SUPERUSER, Scratch, keyway, run};

/// Numbered from 0, which is home and is named `m1`.
pub struct Machines {
    pub count: usize,
    // Fields are dropped in order: the servers stop before their ports and folder go.
    _dev: Process,
    ports: Ports,
    folder: Scratch,
}

impl Machines {
    pub async fn oracle() -> Arc<Self> {
        static ORACLE: OnceCell<Arc<Machines>> = OnceCell::const_new();
        ORACLE.get_or_init(|| Self::launch(1, None)).await.clone()
    }

    pub async fn shared() -> Arc<Self> {
        static SHARED: OnceCell<Arc<Machines>> = OnceCell::const_new();
        SHARED.get_or_init(|| Self::private(4)).await.clone()
    }

    /// Up to five servers that a test may crash or reconfigure.
    pub async fn private(count: usize) -> Arc<Self> {
        // The oracle goes first and alone, as it may have to install Postgres.
        Self::oracle().await;
        Self::launch(count, None).await
    }

    /// As on a managed service: the control role is no superuser's member. `KEYWAY_NEWER_PG_BIN` may name another version for them.
    pub async fn managed(count: usize, is_newer: bool) -> Arc<Self> {
        Self::oracle().await;
        let machines = Self::launch(count, std::env::var_os("KEYWAY_NEWER_PG_BIN").filter(|_| is_newer)).await;
        for index in 0..count {
            run(&machines.login(index).connect().await, &format!("REVOKE {SUPERUSER} FROM {CONTROL}")).await;
        }
        machines
    }

    async fn launch(count: usize, programs: Option<std::ffi::OsString>) -> Arc<Self> {
        assert!(count <= 5, "a block of ports has room for five machines");
        let (ports, folder) = (Ports::claim(), Scratch::create());
        let mut dev = keyway();
        dev.envs(programs.map(|folder| ("KEYWAY_PG_BIN", folder)));
        dev.args(["dev", "--no-proxy", "--password", PASSWORD, "--machines", &count.to_string()]);
        dev.args(["--port", &ports.first.to_string(), "--http-port", &ports.http().to_string()]);
        let dev = Process::spawn(dev.arg("--dir").arg(folder.path())).ready().await;
        let machines = Self { count, _dev: dev, ports, folder };
        for index in 0..count {
            machines.create_roles(index).await;
            // Tests kill processes, never the computer, so nothing needs to reach the disk.
            machines.configure(index, &[("fsync", "off")]).await;
        }
        Arc::new(machines)
    }

    /// The first superuser owns the system catalogs, and so would lend its members more than any service does. Another takes its name.
    async fn create_roles(&self, index: usize) {
        let login = format!("LOGIN CREATEROLE CREATEDB REPLICATION PASSWORD '{VERIFIER}'");
        let control = format!(
            "CREATE ROLE {CONTROL} SUPERUSER {login} IN ROLE pg_monitor, pg_signal_backend;
             GRANT SET ON PARAMETER session_replication_role TO {CONTROL}; ALTER DATABASE postgres OWNER TO {CONTROL}"
        );
        run(&self.login(index).connect().await, &control).await;
        let rename =
            format!("ALTER ROLE {SUPERUSER} RENAME TO founder; CREATE ROLE {SUPERUSER} SUPERUSER BYPASSRLS {login}");
        run(&self.login(index).user(CONTROL).connect().await, &rename).await;
        run(
            &self.login(index).connect().await,
            &format!("ALTER ROLE {CONTROL} NOSUPERUSER; GRANT {SUPERUSER} TO {CONTROL}"),
        )
        .await;
    }

    pub fn port(&self, index: usize) -> u16 {
        assert!(index < self.count);
        self.ports.first + 1 + index as u16
    }

    /// As the superuser, to a database that no test uses.
    pub fn login(&self, index: usize) -> Login {
        Login::superuser(self.port(index), "postgres")
    }

    pub fn data(&self, index: usize) -> PathBuf {
        self.folder.path().join(format!("m{}", index + 1))
    }

    pub fn pid(&self, index: usize) -> u32 {
        let text = fs::read_to_string(self.data(index).join("postmaster.pid")).unwrap();
        text.lines().next().unwrap().parse().unwrap()
    }

    /// Puts a file among the data, for the server alone to read.
    pub fn write(&self, index: usize, name: &str, contents: &str) {
        let (owner, path) = (fs::metadata(self.data(index)).unwrap(), self.data(index).join(name));
        fs::write(&path, contents).unwrap();
        fs::set_permissions(&path, Permissions::from_mode(0o600)).unwrap();
        chown(&path, Some(owner.uid()), None).unwrap();
    }

    /// Changes settings and asks for a reload. Call `restart` to be sure that they hold.
    pub async fn configure(&self, index: usize, settings: &[(&str, &str)]) {
        let client = self.login(index).connect().await;
        for (name, value) in settings {
            run(&client, &format!("ALTER SYSTEM SET {name} = '{value}'")).await;
        }
        run(&client, "SELECT pg_reload_conf()").await;
    }

    /// Ends the server with no checkpoint, so that it next starts through crash recovery.
    pub async fn crash(&self, index: usize) {
        Self::pg_ctl(&self.data(index), &["stop", "--mode=immediate"]).await;
    }

    pub async fn start(&self, index: usize) {
        Self::pg_ctl(&self.data(index), &["start"]).await;
    }

    pub async fn restart(&self, index: usize) {
        Self::pg_ctl(&self.data(index), &["restart", "--mode=fast"]).await;
    }

    pub async fn pg_ctl(data: &Path, arguments: &[&str]) {
        let mut command = Command::new(postgres_program("pg_ctl").await);
        command.args(arguments).arg("--pgdata").arg(data).arg("--log").arg(data.with_extension("log"));
        if Uid::effective().is_root() {
            let owner = fs::metadata(data).unwrap();
            command.uid(owner.uid()).gid(owner.gid());
        }
        let output = command.current_dir("/").env("LC_ALL", "C").output().await.unwrap();
        assert!(output.status.success(), "pg_ctl {arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
    }
}

/// A program of the same Postgres that `keyway dev` found.
pub async fn postgres_program(name: &str) -> PathBuf {
    let started_as = fs::read_to_string(Machines::oracle().await.data(0).join("postmaster.opts")).unwrap();
    Path::new(started_as.trim_end()).with_file_name(name)
}
