//! One `keyway serve`.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

use base64::prelude::{BASE64_STANDARD, Engine};
use nix::sys::signal::Signal;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::{Login, Pauses, Ports, Process, current};

pub struct Proxy {
    pub process: Process,
    /// The program and the environment of the next start.
    pub program: PathBuf,
    pub env: Vec<(String, String)>,
    /// Its pause points, which outlast a restart.
    pub pauses: Pauses,
    config: PathBuf,
    database: String,
    ports: Ports,
}

impl Proxy {
    pub async fn start(config: &Path, database: &str, env: Vec<(String, String)>) -> Self {
        Self::start_program(current(), config, database, env).await
    }

    pub async fn start_program(program: PathBuf, config: &Path, database: &str, env: Vec<(String, String)>) -> Self {
        let (ports, pauses) = (Ports::claim(), Pauses::create());
        let process = serve(&program, config, &ports, &pauses, &env).await;
        Self { process, program, env, pauses, config: config.into(), database: database.into(), ports }
    }

    pub fn login(&self) -> Login {
        Login::superuser(self.ports.first, &self.database)
    }

    pub fn http_port(&self) -> u16 {
        self.ports.http()
    }

    /// The whole HTTP response. A login is a user and a password.
    pub async fn get(&self, path: &str, login: Option<(&str, &str)>) -> String {
        let (mut stream, mut text) =
            (TcpStream::connect(("127.0.0.1", self.http_port())).await.unwrap(), String::new());
        let login = login.map(|(user, password)| BASE64_STANDARD.encode(format!("{user}:{password}")));
        let login = login.map(|login| format!("Authorization: Basic {login}\r\n")).unwrap_or_default();
        stream.write_all(format!("GET {path} HTTP/1.1\r\nHost: keyway\r\n{login}\r\n").as_bytes()).await.unwrap();
        stream.read_to_string(&mut text).await.unwrap();
        text
    }

    /// The value of a series, named with its labels; 0 before its first event.
    pub async fn metric(&self, name: &str) -> f64 {
        let text = self.get("/metrics", None).await;
        text.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok()).unwrap_or(0.0)
    }

    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    pub async fn kill(&mut self) -> ExitStatus {
        self.process.stop(Signal::SIGKILL).await
    }

    /// Kills it if it is running, and starts it on the same ports.
    pub async fn restart(&mut self) {
        self.kill().await;
        self.process = serve(&self.program, &self.config, &self.ports, &self.pauses, &self.env).await;
    }
}

impl Drop for Proxy {
    /// An orderly stop could wait for the test's own clients.
    fn drop(&mut self) {
        self.process.signal(Signal::SIGKILL);
    }
}

async fn serve(program: &Path, config: &Path, ports: &Ports, pauses: &Pauses, env: &[(String, String)]) -> Process {
    let mut serve = Command::new(program);
    serve.arg("serve").arg("--config").arg(config).envs([pauses.env()]).envs(env.iter().cloned());
    serve.arg(format!("--listen=127.0.0.1:{}", ports.first)).arg(format!("--http-listen=127.0.0.1:{}", ports.http()));
    Process::spawn(&mut serve).listening(ports.first).await
}
