//! Finding Postgres's programs.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};

use super::install;

const OLDEST: u32 = 15;
const SETTING: &str = "KEYWAY_PG_BIN";

/// Where packages put Postgres: a folder, how the names of its versions start, and the way from one to its programs.
const USUAL_FOLDERS: &[(&str, &str, &str)] = &[
    ("/usr/lib/postgresql", "", "bin"),
    ("/usr", "pgsql-", "bin"),
    ("/usr/lib", "postgresql", "bin"),
    ("/usr/lib64", "postgresql", "bin"),
    ("/usr/libexec", "postgresql", ""),
    ("/usr/local", "pgsql", "bin"),
    ("/opt/homebrew/opt", "postgresql", "bin"),
    ("/usr/local/opt", "postgresql", "bin"),
    ("/home/linuxbrew/.linuxbrew/opt", "postgresql", "bin"),
    ("/opt/local/lib", "postgresql", "bin"),
    ("/Applications/Postgres.app/Contents/Versions", "", "bin"),
    ("/Library/PostgreSQL", "", "bin"),
];

#[derive(Clone)]
pub struct Postgres {
    bin: PathBuf,
    major: u32,
}

impl Postgres {
    /// `needed` is the major version of existing data, which no other version can read.
    pub async fn find_or_install(needed: Option<u32>) -> Result<Self> {
        if let Some(bin) = env::var_os(SETTING).filter(|bin| !bin.is_empty()) {
            let found = Self::at(Path::new(&bin))
                .with_context(|| format!("{SETTING} is {}, which has no working postgres and initdb", bin.display()))?;
            let major = found.major;
            ensure!(major >= OLDEST, "{SETTING} points to Postgres {major}, and Keyway needs {OLDEST} or later");
            if let Some(needed) = needed.filter(|needed| *needed != major) {
                bail!("{SETTING} points to Postgres {major}, but the data was made by Postgres {needed}");
            }
            return Ok(found);
        }
        if let Some(found) = Self::find(needed) {
            return Ok(found);
        }
        let hint = format!("hint: Install it yourself, and if need be set {SETTING} to the folder that holds initdb.");
        if let Some(needed) = needed {
            bail!("the data was made by Postgres {needed}, which was not found\n{hint}");
        }
        if let Err(cause) = install::postgres(OLDEST).await {
            bail!("cannot install Postgres: {cause:#}\n{hint}");
        }
        Self::find(None).with_context(|| format!("this system's packages have no Postgres {OLDEST} or later\n{hint}"))
    }

    /// The nearest version that is installed already.
    pub fn at_least(major: u32) -> Result<Self> {
        let set = env::var_os(SETTING).filter(|bin| !bin.is_empty()).map(PathBuf::from);
        let all = set.into_iter().chain(preferred_folders()).chain(usual_folders()).filter_map(|bin| Self::at(&bin));
        let major = major.max(OLDEST);
        all.filter(|found| found.major >= major).min_by_key(|found| found.major).with_context(|| {
            format!(
                "a scratch copy needs the server of Postgres {major} or later on this computer\n\
                 hint: Install it, and if need be set {SETTING} to the folder that holds initdb."
            )
        })
    }

    pub fn program(&self, name: &str) -> PathBuf {
        self.bin.join(name)
    }

    fn find(needed: Option<u32>) -> Option<Self> {
        let suits = |found: &Self| found.major >= OLDEST && needed.is_none_or(|needed| needed == found.major);
        preferred_folders().find_map(|bin| Self::at(&bin).filter(suits)).or_else(|| {
            usual_folders().filter_map(|bin| Self::at(&bin)).filter(suits).min_by_key(|found| Reverse(found.major))
        })
    }

    fn at(bin: &Path) -> Option<Self> {
        // Following initdb's link finds the folder that has the rest.
        let bin = bin.join("initdb").canonicalize().ok()?.parent()?.to_owned();
        let major = major_version(&output(Command::new(bin.join("postgres")).arg("--version"))?)?;
        Some(Self { bin, major })
    }
}

/// The `pg_dump` of this major version, or else the oldest that is newer. It needs no server beside it.
pub fn find_pg_dump(major: u32) -> Option<PathBuf> {
    let set = env::var_os(SETTING).filter(|bin| !bin.is_empty()).map(PathBuf::from);
    let programs = set.into_iter().chain(usual_folders()).chain(preferred_folders()).map(|bin| bin.join("pg_dump"));
    let versions =
        programs.filter_map(|path| Some((major_version(&output(Command::new(&path).arg("--version"))?)?, path)));
    let mut newer = Vec::new();
    for (version, path) in versions {
        if version == major {
            return Some(path);
        }
        newer.extend((version > major).then_some((version, path)));
    }
    newer.into_iter().min().map(|(_, path)| path)
}

fn preferred_folders() -> impl Iterator<Item = PathBuf> {
    let path: Vec<PathBuf> = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
    let configured = std::iter::once_with(|| output(Command::new("pg_config").arg("--bindir"))).flatten();
    path.into_iter().chain(configured.map(PathBuf::from))
}

fn usual_folders() -> impl Iterator<Item = PathBuf> {
    USUAL_FOLDERS.iter().flat_map(|(parent, prefix, bin)| {
        let entries = fs::read_dir(parent).into_iter().flatten().flatten();
        entries
            .filter(move |entry| entry.file_name().to_string_lossy().starts_with(prefix))
            .map(move |entry| entry.path().join(bin))
    })
}

/// Reads a line such as `postgres (PostgreSQL) 18beta1`.
fn major_version(line: &str) -> Option<u32> {
    line.split(|c: char| !c.is_ascii_digit()).find(|digits| !digits.is_empty())?.parse().ok()
}

/// A locale in which `upper` and `lower` know all of Unicode, or else `C`.
pub fn character_locale() -> &'static str {
    let Some(installed) = output(Command::new("locale").arg("-a")) else { return "C" };
    let spelling = |name: &str| name.to_lowercase().replace('-', "");
    let is_installed = |wanted: &&str| installed.lines().any(|name| spelling(name) == spelling(wanted));
    ["C.UTF-8", "en_US.UTF-8"].into_iter().find(is_installed).unwrap_or("C")
}

fn output(command: &mut Command) -> Option<String> {
    let output = command.output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

#[cfg(test)]
mod tests {
    #[test]
    fn reads_major_versions() {
        for (line, major) in [
            ("postgres (PostgreSQL) 15.18 (Debian 15.18-0+deb12u1)", Some(15)),
            ("postgres (PostgreSQL) 18beta1", Some(18)),
            ("postgres (PostgreSQL) 9.6.24", Some(9)),
            ("postgres", None),
        ] {
            assert_eq!(super::major_version(line), major, "{line}");
        }
    }
}
