//! Child processes and folders that never outlive the tests.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use parking_lot::Mutex;
use tempfile::{NamedTempFile, TempDir};

/// How long to wait for what must happen. It turns a hang into a failure, and measures nothing.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Statics are never dropped, and a killed process runs no code, so another process cleans up.
/// Each line that it reads lists our live children; its input ends when we do.
const JANITOR_SCRIPT: &str = r#"
    while read -r line; do pids=$line; done
    kill -TERM $pids; kill -CONT $pids
    tries=0
    for pid in $pids; do
        while [ $tries -lt 100 ] && kill -0 $pid; do sleep 0.1; tries=$((tries + 1)); done
        kill -0 $pid && kill -KILL $pid
    done
    rm -rf "$0"
"#;

struct Janitor {
    root: PathBuf,
    shell: Child,
    pids: Vec<u32>,
}

static JANITOR: LazyLock<Mutex<Janitor>> = LazyLock::new(|| {
    let root = open_folder(&std::env::temp_dir(), "keyway-test-").keep();
    let mut shell = Command::new("sh");
    shell.args(["-c", JANITOR_SCRIPT]).arg(&root).process_group(0);
    let shell = shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    Mutex::new(Janitor { root, shell, pids: Vec::new() })
});

fn update_janitor(change: impl FnOnce(&mut Vec<u32>)) {
    let mut janitor = JANITOR.lock();
    change(&mut janitor.pids);
    let line: String = janitor.pids.iter().map(|pid| format!("{pid} ")).chain(["\n".into()]).collect();
    janitor.shell.stdin.as_mut().unwrap().write_all(line.as_bytes()).unwrap();
}

/// Under root the servers run as another user, whose `pg_ctl` must reach their data.
fn open_folder(parent: &Path, prefix: &str) -> TempDir {
    let folder = tempfile::Builder::new().prefix(prefix).tempdir_in(parent).unwrap();
    fs::set_permissions(&folder, Permissions::from_mode(0o755)).unwrap();
    folder
}

/// A folder that is deleted when dropped.
pub struct Scratch(TempDir);

impl Scratch {
    pub fn create() -> Self {
        Self(open_folder(&JANITOR.lock().root, "scratch-"))
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path().join(name);
        fs::write(&path, contents).unwrap();
        path
    }
}

/// The program under test.
pub fn current() -> PathBuf {
    env!("CARGO_BIN_EXE_keyway").into()
}

pub fn keyway() -> Command {
    let mut command = Command::new(current());
    command.env_remove("KEYWAY_CONFIG");
    command
}

/// What a command left when it ended.
#[derive(Debug)]
pub struct Finished {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    pub async fn run(command: Command) -> Self {
        let mut command = tokio::process::Command::from(command);
        let output = tokio::time::timeout(2 * PATIENCE, command.kill_on_drop(true).output()).await;
        let output = output.unwrap_or_else(|_| panic!("{command:?} did not end")).unwrap();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self { status: output.status, stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }

    /// Its stdout, then its stderr.
    pub fn output(&self) -> String {
        format!("{}{}", self.stdout, self.stderr)
    }

    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|cause| panic!("{cause} in:\n{}", self.output()))
    }
}

/// A background process, stopped when dropped. Its output is shown if the test fails.
pub struct Process {
    child: Child,
    output: NamedTempFile,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let output = NamedTempFile::new_in(&JANITOR.lock().root).unwrap();
        let log = || File::options().append(true).open(&output).unwrap();
        let child = command.stdin(Stdio::null()).stdout(log()).stderr(log()).spawn();
        let child = child.unwrap_or_else(|cause| panic!("cannot run {command:?}: {cause}"));
        update_janitor(|pids| pids.push(child.id()));
        Self { child, output }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Its stdout and stderr so far.
    pub fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.output).unwrap()).into_owned()
    }

    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        let status = self.child.try_wait().unwrap()?;
        update_janitor(|pids| pids.retain(|pid| *pid != self.child.id()));
        Some(status)
    }

    pub fn signal(&mut self, signal: Signal) {
        if self.exit_status().is_none() {
            kill(Pid::from_raw(self.pid().cast_signed()), signal).unwrap();
        }
    }

    pub async fn wait(&mut self) -> ExitStatus {
        wait_until("the process exits", async || self.exit_status().is_some()).await;
        self.exit_status().unwrap()
    }

    pub async fn stop(&mut self, signal: Signal) -> ExitStatus {
        self.signal(signal);
        self.wait().await
    }

    /// Waits for `keyway dev` to say that it is ready, which may take as long as installing Postgres.
    pub async fn ready(mut self) -> Self {
        let deadline = Instant::now() + 10 * PATIENCE;
        while !self.output().contains("Press Ctrl-C") {
            assert!(self.exit_status().is_none() && Instant::now() < deadline, "keyway dev did not start");
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        self
    }

    /// Waits for it to accept connections.
    pub async fn listening(mut self, port: u16) -> Self {
        let listens = async || {
            assert_eq!(self.exit_status(), None, "the process exited before it listened");
            tokio::net::TcpStream::connect(("127.0.0.1", port)).await.is_ok()
        };
        wait_until("the process listens", listens).await;
        self
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("---- output of process {} ----\n{}", self.pid(), self.output());
        }
        self.signal(Signal::SIGTERM);
        self.signal(Signal::SIGCONT);
        let deadline = Instant::now() + PATIENCE;
        while self.exit_status().is_none() {
            if Instant::now() > deadline {
                self.signal(Signal::SIGKILL);
            }
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

pub async fn wait_until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds().await {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}
