//! Passwords that a command gives, such as a cloud's tokens.

use std::collections::HashMap;
use std::process::Stdio;
use std::time::{Duration, Instant};

use tokio::io::AsyncReadExt;
use tokio::process::Command;
use tokio::sync::Mutex;

use super::Dialer;
use crate::config::{Credentials, Secret};
use crate::error::Result;

/// Such tokens last a quarter of an hour or more.
const KEPT_FOR: Duration = Duration::from_secs(60);
const MAX_BYTES: u64 = 1 << 16;

/// By role and host. The lock is held while a command runs, so that a pool that fills runs it once.
#[derive(Default)]
pub(super) struct Passwords(Mutex<HashMap<(String, usize), (Instant, Secret)>>);

impl Dialer {
    /// For one of its hosts, by its place in the address.
    pub async fn password(&self, role: &Credentials, host: usize) -> Result<Option<Secret>> {
        let Some(command) = &role.command else { return Ok(role.password.clone()) };
        let (mut known, key) = (self.passwords.0.lock().await, (role.user.clone(), host));
        known.retain(|_, (at, _)| at.elapsed() < KEPT_FOR);
        if !known.contains_key(&key) {
            let password = self.ask(command, &role.user, host).await.map_err(|cause| {
                self.unreachable(format!("the password command for role \"{}\" failed: {cause}", role.user))
            })?;
            known.insert(key.clone(), (Instant::now(), password));
        }
        Ok(known.get(&key).map(|(_, password)| password.clone()))
    }

    async fn ask(&self, line: &Secret, role: &str, host: usize) -> std::io::Result<Secret> {
        let (host, mut command, mut text) = (&self.address.hosts[host], Command::new("sh"), String::new());
        command.args(["-c", line.expose()]).stdin(Stdio::null()).stdout(Stdio::piped()).kill_on_drop(true);
        let mut child =
            command.env("PGHOST", &host.name).env("PGPORT", host.port.to_string()).env("PGUSER", role).spawn()?;
        if let Some(output) = child.stdout.take() {
            output.take(MAX_BYTES).read_to_string(&mut text).await?;
        }
        match (child.wait().await?, text.trim_end_matches(['\r', '\n'])) {
            (status, _) if !status.success() => Err(std::io::Error::other(status.to_string())),
            (_, "") => Err(std::io::Error::other("it printed nothing")),
            (_, password) => Ok(password.into()),
        }
    }
}
