//! Applying the source's changes to the target's copy.
//!
//! The publication has no row filter: one on a key outside the replica identity would make the
//! application's updates fail. Changes are filtered here, and where the log doesn't say which shard an
//! old row had, the target deletes it only if it is one of the move's.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use super::drive::{AGAIN, Turn};
use super::tables::{Column, MovedTable};
use crate::backend::{Conn, StatementKey};
use crate::error::{Error, Result, field};
use crate::placement::{KeyValue, ShardSet};
use crate::replication::pgoutput::{Change, Datum, Message, Row};
use crate::replication::stream;
use crate::sql::quote;
use crate::wire::request::{self, Value};

const BATCH_BYTES: usize = 1 << 20;
const BATCH_TIME: Duration = Duration::from_millis(20);
/// The hint of the error for a row that can't be rebuilt from the log; its message is the table's name.
const LACKS_VALUES: &str = "A row changed its key, and the log lacks some of its values.";

/// The table that needs whole rows in the log, if that is what the error says.
pub fn lacked_values(error: &Error) -> Option<&str> {
    (error.get(field::HINT) == Some(LACKS_VALUES)).then(|| error.message())
}

/// Markers are numbered from 1 within a turn.
pub struct Markers {
    /// The latest one before which all changes have been applied.
    pub applied: watch::Sender<u64>,
    /// Nothing behind this one is applied, for as long as it is set.
    pub last: watch::Sender<Option<u64>>,
    /// What each one's text starts with. No client can guess it.
    pub prefix: String,
}

impl Markers {
    pub fn new() -> Self {
        let prefix = format!("{:016x} ", rand::random::<u64>());
        Self { applied: watch::Sender::new(0), last: watch::Sender::new(None), prefix }
    }
}

/// One table's statements. Their values are text, in the order of `MovedTable::columns`.
struct Applier<'a> {
    table: &'a MovedTable,
    shards: &'a ShardSet,
    /// Where each column is in a replicated row.
    places: Vec<usize>,
    key: Vec<usize>,
    /// The columns that a row is found by.
    lookup: Vec<usize>,
    insert: String,
    delete: String,
    /// The condition for one row, with `lookup` as the first parameters.
    same_row: String,
}

fn parameter(column: &Column, number: usize) -> String {
    format!("CAST(${number} AS {})", column.type_name)
}

impl<'a> Applier<'a> {
    fn new(table: &'a MovedTable, names: &[&[u8]], shards: &'a ShardSet) -> Option<Self> {
        let MovedTable { name, columns, .. } = table;
        let place = |column: &Column| names.iter().position(|name| *name == column.name.as_bytes());
        let key = table.key.iter().map(|name| columns.iter().position(|own| own.name == *name));
        let (places, key): (_, Vec<usize>) =
            (columns.iter().map(place).collect::<Option<_>>()?, key.collect::<Option<_>>()?);
        let is_unique = columns.iter().any(|column| column.equals.is_some());
        let lookup: Vec<usize> = (0..columns.len()).filter(|&at| !is_unique || columns[at].equals.is_some()).collect();
        let equality = |(number, &at): (usize, &usize)| {
            let own = quote::name(&columns[at].name);
            match (&columns[at].equals, key.iter().position(|&own| own == at)) {
                (Some(equals), _) => {
                    let base = &columns[at].base_type;
                    format!("CAST({own} AS {base}) {equals} CAST({} AS {base})", parameter(&columns[at], number))
                }
                (None, Some(part)) => format!("{own} = CAST(${number} AS {})", table.scheme.kinds[part].type_name()),
                // Not every type has an equality, and some equalities ignore differences. Both sides are read
                // and printed, which changes an xml value.
                (None, None) => {
                    let old = parameter(&columns[at], number);
                    format!(
                        "num_nulls({own}) = num_nulls({old}) AND format('%s', {own}) = format('%s', {old}) COLLATE \"C\""
                    )
                }
            }
        };
        let equal = (1..).zip(&lookup).map(equality).collect::<Vec<_>>().join(" AND ");
        let same_row = match is_unique {
            true if key.iter().all(|own| lookup.contains(own)) => equal,
            true => format!("{equal} AND {}", table.in_shards(shards)),
            false => format!("ctid = (SELECT ctid FROM ONLY {name} WHERE {equal} LIMIT 1)"),
        };
        let values = columns.iter().zip(1..).map(|(column, number)| parameter(column, number)).collect::<Vec<_>>();
        let insert = format!(
            "INSERT INTO {name} ({}) OVERRIDING SYSTEM VALUE VALUES ({})",
            table.column_list(),
            values.join(", ")
        );
        let delete = format!("DELETE FROM ONLY {name} WHERE {same_row}");
        Some(Self { table, shards, places, key, lookup, insert, delete, same_row })
    }

    fn arrange<'r>(&self, row: &Row<'r>) -> Row<'r> {
        self.places.iter().map(|&place| row.get(place).copied().unwrap_or(Datum::Null)).collect()
    }

    /// `None` if the log doesn't have the row's key.
    fn is_moving(&self, row: &Row<'_>) -> Option<bool> {
        let scheme = &self.table.scheme;
        let parts = self.key.iter().zip(&scheme.kinds).map(|(&at, kind)| match row[at] {
            Datum::Text(text) => kind.read_text(text),
            Datum::Null | Datum::Unchanged => KeyValue::Unknown,
        });
        Some(self.shards.contains(scheme.shard_of_row(parts)?.number()))
    }

    fn send<'r>(&self, target: &mut Conn, sql: &str, kind: u64, data: impl Iterator<Item = Datum<'r>>) {
        let name = target.prepare(
            StatementKey { digest: self.table.oid.into(), context: kind },
            sql.as_bytes(),
            Default::default,
        );
        request::bind(target.request(), b"", name.as_bytes(), &values(data), &[]);
        request::execute(target.request(), b"", 0);
    }

    fn insert(&self, target: &mut Conn, new: &Row<'_>) {
        if self.is_moving(new) == Some(true) {
            self.send(target, &self.insert, 0, new.iter().copied());
        }
    }

    fn delete(&self, target: &mut Conn, old: &Row<'_>) {
        if self.is_moving(old) != Some(false) {
            self.send(target, &self.delete, 1, self.lookup.iter().map(|&at| old[at]));
        }
    }

    /// A delete and an insert also serve for a row that enters or leaves the moving shards.
    fn update<'r>(&self, target: &mut Conn, old: Option<Row<'r>>, mut new: Row<'r>) {
        let identity = |at: usize| if self.lookup.contains(&at) { new[at] } else { Datum::Null };
        let old = old.unwrap_or_else(|| (0..new.len()).map(identity).collect());
        for (new, &old) in
            new.iter_mut().zip(&old).filter(|(new, old)| **new == Datum::Unchanged && **old != Datum::Null)
        {
            *new = old;
        }
        if new.contains(&Datum::Unchanged) && self.is_moving(&new) != Some(false) {
            return self.update_in_place(target, &old, &new);
        }
        self.delete(target, &old);
        self.insert(target, &new);
    }

    /// For a row with values that only the target's own copy of it has.
    fn update_in_place(&self, target: &mut Conn, old: &Row<'_>, new: &Row<'_>) {
        let known = || self.table.columns.iter().zip(new).filter(|(_, datum)| **datum != Datum::Unchanged);
        let (mut set, mut condition) = (Vec::new(), vec![self.same_row.clone()]);
        for ((column, _), number) in known().zip(self.lookup.len() + 1..) {
            let assignment = format!("{} = {}", quote::name(&column.name), parameter(column, number));
            if column.is_fixed { &mut condition } else { &mut set }.push(assignment);
        }
        let (name, condition) = (&self.table.name, condition.join(" AND "));
        let hit = match set.is_empty() {
            true => format!("SELECT FROM ONLY {name} WHERE {condition}"),
            false => format!("UPDATE ONLY {name} SET {} WHERE {condition} RETURNING 1", set.join(", ")),
        };
        let complaint = [name, LACKS_VALUES, AGAIN].map(quote::literal).join(", ");
        let must_hit = self.is_moving(new).is_some();
        let sql = format!(
            "WITH hit AS ({hit}) SELECT keyway.refuse({complaint}) WHERE {must_hit} AND NOT EXISTS (TABLE hit)"
        );
        let data = self.lookup.iter().map(|&at| old[at]).chain(known().map(|(_, datum)| *datum));
        request::parse(target.request(), b"", sql.as_bytes(), &[]);
        request::bind(target.request(), b"", b"", &values(data), &[]);
        request::execute(target.request(), b"", 0);
    }
}

fn values<'r>(data: impl Iterator<Item = Datum<'r>>) -> Vec<Value<'r>> {
    data.map(|datum| if let Datum::Text(text) = datum { Value::text(text) } else { Value::NULL }).collect()
}

/// Streams from the slot that `source` made, until something fails. A batch need not end with one of
/// the source's transactions, since nobody reads the target's copy before a marker has been applied.
pub async fn run(turn: &Turn<'_>, tables: &[MovedTable], source: &mut Conn, markers: &Markers) -> Result<Infallible> {
    let mut target = turn.connect(&turn.target, false).await?;
    stream::start(source, &turn.slot(), &turn.publication());
    let (mut appliers, mut position) = (HashMap::new(), 0);
    loop {
        target.precede(&turn.check_sql());
        let (mut marker, mut deadline) = (None, None);
        while marker.is_none() && target.link.output.len() < BATCH_BYTES {
            let next = timeout_at(deadline.unwrap_or(Instant::now() + 100 * BATCH_TIME), stream::next(source, AGAIN));
            let Some(body) = next.await.ok().transpose()? else { break };
            let Message { position: read, wants_reply, change } = Message::read(&body)?;
            position = position.max(read);
            let unknown = || Error::new(AGAIN, "a table has changed its definition");
            let applier = |table: u32| appliers.get(&table).ok_or_else(unknown);
            match change {
                Change::Describe { table: oid, columns } => {
                    let table = tables.iter().find(|table| table.oid == oid);
                    // A partition's root is described along with it.
                    if let Some(table) = table {
                        appliers.insert(oid, Applier::new(table, &columns, &turn.shards).ok_or_else(unknown)?);
                    }
                }
                Change::Insert { table, new } => {
                    applier(table).map(|own| own.insert(&mut target, &own.arrange(&new)))?
                }
                Change::Delete { table, old } => {
                    applier(table).map(|own| own.delete(&mut target, &own.arrange(&old)))?
                }
                Change::Update { table, old, new } => {
                    let own = applier(table)?;
                    own.update(&mut target, old.map(|old| own.arrange(&old)), own.arrange(&new));
                }
                Change::Truncate { .. } => return Err(Error::new(AGAIN, "a table was truncated on the source")),
                Change::Marker(text) => {
                    marker =
                        str::from_utf8(text).ok().and_then(|text| text.strip_prefix(&markers.prefix)?.parse().ok());
                }
                Change::Begin { .. } | Change::Commit { .. } | Change::Other => {}
            }
            if wants_reply || *deadline.get_or_insert_with(|| Instant::now() + BATCH_TIME) <= Instant::now() {
                break;
            }
        }
        stream::confirm(source, position);
        // The commit before a switch waits for the disk on behalf of all earlier ones.
        if marker.is_some() && marker == *markers.last.borrow() {
            target.precede("SELECT set_config('synchronous_commit', 'on', true)");
        }
        target.sync();
        target.finish().await?;
        if let Some(marker) = marker {
            markers.applied.send_replace(marker);
            let _ = markers.last.subscribe().wait_for(|last| *last != Some(marker)).await;
        }
    }
}
