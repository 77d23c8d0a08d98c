//! The databases of one set of machines.
//!
//! The *first* is the one in the configuration. Each other is a database of one name on every server, with a whole
//! catalog of its own: its rules, map, moves and commits are known to no other. The first's home lists them.

mod create;
mod drop;
mod hold;
mod turn;

use std::collections::BTreeMap;

use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;
use tokio_postgres::{Client, Row};

pub use self::create::{create, set_up_maintenance};
pub use self::drop::drop;
pub use self::turn::Turn;
use super::{CONTROL_LIMIT, Machine, Members};
use crate::config::{self, Address, Config, HOME};
use crate::error::{Error, Result, code};

/// Where clients go to list, create and drop the others. It is set up at its first login.
pub const MAINTENANCE: &str = "postgres";

const ENTRIES: &str = "SELECT name, id, state, is_held, is_barred FROM keyway.database";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    Creating,
    Ready,
    Dropping,
}

/// A row of `keyway.database`.
#[derive(Clone)]
pub struct Entry {
    pub name: String,
    pub id: u32,
    pub state: State,
    pub is_held: bool,
    is_barred: bool,
}

impl Entry {
    fn read(row: &Row) -> Result<Self> {
        let state = match row.try_get(2)? {
            "creating" => State::Creating,
            "dropping" => State::Dropping,
            _ => State::Ready,
        };
        let (is_held, is_barred) = (row.try_get(3)?, row.try_get(4)?);
        Ok(Self { name: row.try_get(0)?, id: row.try_get(1)?, state, is_held, is_barred })
    }

    /// False while a CREATE or DROP is at work on it, and after one was cut short.
    pub fn is_settled(&self) -> bool {
        self.state == State::Ready && !self.is_held && !self.is_barred
    }
}

/// A catalog that has yet to be upgraded lists none.
fn entries(rows: Result<Vec<Row>, tokio_postgres::Error>) -> Result<Vec<Entry>> {
    match rows {
        Err(error) if error.code() == Some(&SqlState::UNDEFINED_TABLE) => Ok(Vec::new()),
        rows => rows?.iter().map(Entry::read).collect(),
    }
}

pub async fn list(home: &Client) -> Result<Vec<Entry>> {
    entries(home.query_typed(&format!("{ENTRIES} ORDER BY name"), &[]).await)
}

pub async fn find(home: &Client, name: &str) -> Result<Option<Entry>> {
    Ok(entries(home.query_typed(&format!("{ENTRIES} WHERE name = $1"), &[(&name, Type::TEXT)]).await)?.pop())
}

pub fn unknown(name: &str) -> Error {
    Error::new(code::UNKNOWN_DATABASE, format!("database \"{name}\" does not exist"))
}

/// It answers to its name on home too, since that is the one in `pg_database`.
pub fn is_first(first: &Config, name: &str) -> bool {
    name == first.database || first.machines.first().is_some_and(|home| home.address.database == name)
}

/// The settings of another database, from those of the first and its machines.
pub fn config_of<'a>(first: &Config, machines: impl IntoIterator<Item = &'a Machine>, name: &str) -> Config {
    let (mut own, mut timelines) = (Vec::new(), BTreeMap::new());
    for Machine { dialer, .. } in machines {
        let address = Address { database: name.to_owned(), ..dialer.address.clone() };
        if own.iter().all(|other: &config::Machine| !other.address.overlaps(&address)) {
            own.push(config::Machine { name: dialer.name.clone(), address });
        }
        timelines.extend(dialer.newest().map(|newest| (dialer.name.clone(), (newest.system, newest.timeline))));
    }
    Config { database: name.to_owned(), is_first: false, machines: own, timelines, tables: Vec::new(), ..first.clone() }
}

/// The settings of each database but the first.
pub async fn others(first: &Config) -> Result<Vec<Config>> {
    let (_, machines) = Members::inspect(first).await?;
    let entries = list(&*machines[HOME].control(CONTROL_LIMIT).await?).await?;
    let ready = entries.iter().filter(|entry| entry.state == State::Ready);
    Ok(ready.map(|entry| config_of(first, &machines, &entry.name)).collect())
}
