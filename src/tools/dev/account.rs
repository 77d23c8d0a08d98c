//! Whom the servers run as. Postgres refuses to run as root.

use std::ffi::OsStr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, lchown};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::{fs, io};

use anyhow::{Context, Result, bail};
use nix::fcntl::{OFlag, open};
use nix::sys::stat::Mode;
use nix::unistd::{Uid, User};
use tokio::process::Command;

#[derive(Clone, Copy)]
pub enum Account {
    Own,
    Other { uid: u32, gid: u32 },
}

/// A path by which the account's processes can reach a folder, for as long as this lives.
pub struct Entrance {
    pub path: PathBuf,
    _descriptor: Option<OwnedFd>,
}

impl Account {
    /// Root runs the servers as whoever owns `data`, else as `postgres`, else as `nobody`.
    pub fn choose(data: &Path) -> Result<Self> {
        if !Uid::effective().is_root() {
            return Ok(Self::Own);
        }
        if let Some(existing) = fs::metadata(data).ok().filter(|existing| existing.uid() != 0) {
            return Ok(Self::Other { uid: existing.uid(), gid: existing.gid() });
        }
        let user = ["postgres", "nobody"].into_iter().find_map(|name| User::from_name(name).ok().flatten()).context(
            "Postgres can't run as root, and there is no user `postgres` or `nobody`\nhint: Run as an ordinary user.",
        )?;
        Ok(Self::Other { uid: user.uid.as_raw(), gid: user.gid.as_raw() })
    }

    pub fn command(self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        // A group of its own keeps Ctrl-C from the servers, so that we can stop the proxy before them.
        command.current_dir("/").stdin(Stdio::null()).process_group(0);
        if let Self::Other { uid, gid } = self {
            command.uid(uid).gid(gid);
        }
        command
    }

    pub fn give(self, path: &Path) -> io::Result<()> {
        match self {
            Self::Own => Ok(()),
            Self::Other { uid, gid } => lchown(path, Some(uid), Some(gid)),
        }
    }

    /// The account's own folder may lie under one that it can't pass through, such as /root. Its processes
    /// then inherit the folder already open, and Linux resolves /proc/self/fd/N without walking the parents.
    /// That takes no capability and changes no permission.
    pub async fn entrance(self, folder: &Path) -> Result<Entrance> {
        if matches!(self, Self::Own) || self.can_enter(folder).await? {
            return Ok(Entrance { path: folder.to_owned(), _descriptor: None });
        }
        let descriptor = open(folder, OFlag::O_RDONLY | OFlag::O_DIRECTORY, Mode::empty())?;
        let path = PathBuf::from(format!("/proc/self/fd/{}", descriptor.as_raw_fd()));
        if !self.can_enter(&path).await? {
            bail!(
                "the servers can't run as root, and their user can't reach {}\n\
                 hint: Run as an ordinary user, or choose a --dir under /var/tmp.",
                folder.display()
            );
        }
        Ok(Entrance { path, _descriptor: Some(descriptor) })
    }

    async fn can_enter(self, folder: &Path) -> Result<bool> {
        let probe = self.command("/bin/sh").args(["-c", "test -x \"$0\"/."]).arg(folder).status().await;
        Ok(probe.context("cannot run a program as the servers' user")?.success())
    }
}
