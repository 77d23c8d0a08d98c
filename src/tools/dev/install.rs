//! Installing Postgres with the system's package manager.

use std::{env, io};

use anyhow::{Context, Result, ensure};
use nix::unistd::Uid;
use tokio::process::Command;

struct Manager {
    program: &'static str,
    /// Arguments for a step that may fail without harm, as when one repository of many is down.
    prepare: Option<&'static str>,
    install: &'static str,
    needs_root: bool,
}

const MANAGERS: &[Manager] = &[
    Manager { program: "apt-get", prepare: Some("update"), install: "install -y postgresql", needs_root: true },
    Manager {
        program: "dnf",
        // Enterprise Linux offers an old version unless told otherwise.
        prepare: Some("module enable -y postgresql:16"),
        install: "install -y postgresql-server postgresql-contrib",
        needs_root: true,
    },
    Manager { program: "pacman", prepare: None, install: "-S --needed --noconfirm postgresql", needs_root: true },
    Manager { program: "apk", prepare: Some("update"), install: "add postgresql postgresql-contrib", needs_root: true },
    Manager {
        program: "zypper",
        prepare: None,
        install: "--non-interactive install postgresql-server postgresql-contrib",
        needs_root: true,
    },
    Manager { program: "brew", prepare: None, install: "install postgresql@17", needs_root: false },
];

pub async fn postgres(oldest: u32) -> Result<()> {
    let manager = MANAGERS.iter().find(|manager| on_path(manager.program));
    let manager = manager.context("found none of apt-get, dnf, pacman, apk, zypper and brew")?;
    let sudo = manager.needs_root && !Uid::effective().is_root();
    let shown = format!("{}{} {}", if sudo { "sudo " } else { "" }, manager.program, manager.install);
    ensure!(!sudo || on_path("sudo"), "`{} {}` needs root, and there is no sudo", manager.program, manager.install);
    eprintln!("Postgres {oldest} or later was not found. Installing it with `{shown}`.");
    if let Some(arguments) = manager.prepare {
        manager.command(sudo, arguments).status().await.with_context(|| format!("cannot run {}", manager.program))?;
    }
    let status =
        manager.command(sudo, manager.install).status().await.with_context(|| format!("cannot run `{shown}`"))?;
    ensure!(status.success(), "`{shown}` failed ({status})");
    Ok(())
}

impl Manager {
    fn command(&self, sudo: bool, arguments: &str) -> Command {
        // The variable goes through `env` because sudo clears the environment.
        let mut command = Command::new(if sudo { "sudo" } else { "env" });
        command.args(sudo.then_some("env")).args(["DEBIAN_FRONTEND=noninteractive", self.program]);
        command.args(arguments.split(' ')).stdout(io::stderr());
        command
    }
}

fn on_path(program: &str) -> bool {
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|folder| folder.join(program).is_file())
}
