//! Installing Postgres with the system's package manager.

use std::process::ExitStatus;
use std::{env, io};

use anyhow::{Context, Result, ensure};
use nix::unistd::Uid;
use tokio::process::Command;

/// Each program, the arguments of a first step if it has one, and those that install. The first step may fail
/// without harm, as when one repository of many is down.
const MANAGERS: &[(&str, Option<&str>, &str)] = &[
    ("apt-get", Some("update"), "install -y postgresql"),
    // Enterprise Linux offers an old version unless told otherwise.
    ("dnf", Some("module enable -y postgresql:16"), "install -y postgresql-server postgresql-contrib"),
    ("pacman", None, "-S --needed --noconfirm postgresql"),
    ("apk", Some("update"), "add postgresql postgresql-contrib"),
    ("zypper", None, "--non-interactive install postgresql-server postgresql-contrib"),
    ("brew", None, "install postgresql@17"),
];

pub async fn postgres(oldest: u32) -> Result<()> {
    let manager = MANAGERS.iter().find(|(program, ..)| on_path(program));
    let &(program, prepare, install) = manager.context("found none of apt-get, dnf, pacman, apk, zypper and brew")?;
    let sudo = program != "brew" && !Uid::effective().is_root();
    let shown = format!("{}{program} {install}", if sudo { "sudo " } else { "" });
    ensure!(!sudo || on_path("sudo"), "`{program} {install}` needs root, and there is no sudo");
    eprintln!("Postgres {oldest} or later was not found. Installing it with `{shown}`.");
    if let Some(arguments) = prepare {
        run(sudo, program, arguments).await.with_context(|| format!("cannot run {program}"))?;
    }
    let status = run(sudo, program, install).await.with_context(|| format!("cannot run `{shown}`"))?;
    ensure!(status.success(), "`{shown}` failed ({status})");
    Ok(())
}

async fn run(sudo: bool, program: &str, arguments: &str) -> io::Result<ExitStatus> {
    // The variable goes through `env` because sudo clears the environment.
    let mut command = Command::new(if sudo { "sudo" } else { "env" });
    command.args(sudo.then_some("env")).args(["DEBIAN_FRONTEND=noninteractive", program]);
    command.args(arguments.split(' ')).stdout(io::stderr()).status().await
}

fn on_path(program: &str) -> bool {
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|folder| folder.join(program).is_file())
}
