//! A second server with a machine's data: a streaming replica, or a backup that is restored.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use nix::sys::signal::Signal;
use nix::unistd::Uid;

use super::{Login, Machines, Ports, Process, Scratch, postgres_program, run, value, wait_until};

pub struct Replica {
    server: Option<Process>,
    ports: Ports,
    folder: Scratch,
}

impl Replica {
    /// A base backup, which follows its machine once it is started.
    pub async fn copy(machines: &Machines, index: usize) -> Self {
        let rules = "host all all 127.0.0.1/32 scram-sha-256\nhost replication all 127.0.0.1/32 scram-sha-256\n";
        machines.write(index, "pg_hba.conf", rules);
        machines.configure(index, &[("wal_keep_size", "1GB")]).await;
        let replica = Self { server: None, ports: Ports::claim(), folder: Scratch::create() };
        let owner = fs::metadata(machines.data(index)).unwrap();
        chown(replica.folder.path(), Some(owner.uid()), Some(owner.gid())).unwrap();
        let mut backup = machines.login(index).tool("pg_basebackup").await.into_std();
        backup.args(["--checkpoint=fast", "--no-sync", "--write-recovery-conf", "--pgdata"]).arg(replica.data());
        replica.as_owner(&mut backup);
        // The new rules hold once the server has reloaded.
        wait_until("the backup is taken", async || backup.output().unwrap().status.success()).await;
        replica
    }

    pub async fn of(machines: &Machines, index: usize) -> Self {
        let mut replica = Self::copy(machines, index).await;
        replica.start(&[]).await;
        replica
    }

    fn as_owner(&self, command: &mut Command) {
        let owner = fs::metadata(self.folder.path()).unwrap();
        if Uid::effective().is_root() {
            command.uid(owner.uid()).gid(owner.gid());
        }
        command.current_dir("/").env("LC_ALL", "C");
    }

    fn data(&self) -> PathBuf {
        self.folder.path().join("data")
    }

    /// Takes settings as `name=value`.
    pub async fn start(&mut self, settings: &[&str]) {
        let mut server = Command::new(postgres_program("postgres").await);
        server.arg("-D").arg(self.data()).args(["-p", &self.port().to_string()]);
        server.args(settings.iter().flat_map(|setting| ["-c", setting]));
        self.as_owner(&mut server);
        self.server = Some(Process::spawn(&mut server));
        wait_until("the replica answers", async || self.login().try_connect().await.is_ok()).await;
    }

    pub fn port(&self) -> u16 {
        self.ports.first
    }

    pub fn login(&self) -> Login {
        Login::superuser(self.port(), "postgres")
    }

    pub async fn promote(&self) {
        let client = self.login().connect().await;
        assert_eq!(value(&client, "SELECT pg_promote()").await, "t");
    }

    pub async fn pause_replay(&self) {
        let client = self.login().connect().await;
        run(&client, "SELECT pg_wal_replay_pause()").await;
        super::eventually(&client, "SELECT pg_get_wal_replay_pause_state()", "paused").await;
    }

    pub async fn resume_replay(&self) {
        run(&self.login().connect().await, "SELECT pg_wal_replay_resume()").await;
    }

    pub async fn crash(&mut self) {
        self.server.take().unwrap().stop(Signal::SIGQUIT).await;
    }
}

impl Drop for Replica {
    fn drop(&mut self) {
        self.server.iter_mut().for_each(|server| server.signal(Signal::SIGQUIT));
    }
}
