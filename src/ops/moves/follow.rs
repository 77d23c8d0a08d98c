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

use super::tables::MovedTable;
use super::turn::{AGAIN, Turn};
use crate::backend::Conn;
use crate::error::{Error, Result, field};
use crate::placement::{KeyValue, ShardSet};
use crate::replication::pgoutput::{Change, Datum, Message, Row};
use crate::replication::{Applier, Column, queue, settle, stream};
use crate::sql::quote;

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

/// Applies those of one table's changes that are to the moving shards.
struct Filter<'a> {
    table: &'a MovedTable,
    shards: &'a ShardSet,
    /// Where each column is in a replicated row.
    places: Vec<usize>,
    applier: Applier,
}

impl<'a> Filter<'a> {
    fn new(table: &'a MovedTable, names: &[&[u8]], shards: &'a ShardSet) -> Option<Self> {
        let place = |column: &Column| names.iter().position(|name| *name == column.name.as_bytes());
        let applier = Applier::new(table.oid, &table.name, &table.columns, &table.key, Some(table.in_shards(shards)));
        let places = table.columns.iter().map(place).collect::<Option<_>>()?;
        (applier.key.len() == table.key.len()).then_some(Self { table, shards, places, applier })
    }

    fn arrange<'r>(&self, row: &Row<'r>) -> Row<'r> {
        self.places.iter().map(|&place| row.get(place).copied().unwrap_or(Datum::Null)).collect()
    }

    /// `None` if the log doesn't have the row's key. In an old row, a null may stand for a column that it left out.
    fn is_moving(&self, row: &Row<'_>, is_new: bool) -> Option<bool> {
        let Some(scheme) = &self.table.scheme else { return Some(true) };
        let parts = self.applier.key.iter().zip(&scheme.kinds).map(|(&at, kind)| match row[at] {
            Datum::Text(text) => kind.read_text(text),
            Datum::Null if is_new => KeyValue::Null,
            Datum::Null | Datum::Unchanged => KeyValue::Unknown,
        });
        Some(self.shards.contains(scheme.shard_of_row(parts)?.number()))
    }

    fn insert(&self, target: &mut Conn, new: &Row<'_>) {
        if self.is_moving(new, true) == Some(true) {
            self.applier.insert(target, new);
        }
    }

    fn delete(&self, target: &mut Conn, old: &Row<'_>) {
        if self.is_moving(old, false) != Some(false) {
            self.applier.delete(target, old);
        }
    }

    /// The row may enter or leave the moving shards.
    fn update<'r>(&self, target: &mut Conn, old: Option<Row<'r>>, mut new: Row<'r>) {
        let identity = |at: usize| if self.applier.lookup.contains(&at) { new[at] } else { Datum::Null };
        let old = old.unwrap_or_else(|| (0..new.len()).map(identity).collect());
        for (new, &old) in
            new.iter_mut().zip(&old).filter(|(new, old)| **new == Datum::Unchanged && **old != Datum::Null)
        {
            *new = old;
        }
        if new.contains(&Datum::Unchanged) && self.is_moving(&new, true) != Some(false) {
            return self.update_in_place(target, &old, &new);
        }
        self.delete(target, &old);
        self.insert(target, &new);
    }

    /// For a row with values that only the target's own copy of it has.
    fn update_in_place(&self, target: &mut Conn, old: &Row<'_>, new: &Row<'_>) {
        let known = || self.table.columns.iter().zip(new).filter(|(_, datum)| **datum != Datum::Unchanged);
        let (mut set, mut condition) = (Vec::new(), vec![self.applier.same_row.clone()]);
        for ((column, _), number) in known().zip(self.applier.lookup.len() + 1..) {
            let assignment = format!("{} = {}", quote::name(&column.name), column.parameter(number));
            if column.is_fixed { &mut condition } else { &mut set }.push(assignment);
        }
        let (name, condition) = (&self.table.name, condition.join(" AND "));
        let hit = match set.is_empty() {
            true => format!("SELECT FROM ONLY {name} WHERE {condition}"),
            false => format!("UPDATE ONLY {name} SET {} WHERE {condition} RETURNING 1", set.join(", ")),
        };
        let complaint = [name, LACKS_VALUES, AGAIN].map(quote::literal).join(", ");
        let must_hit = self.is_moving(new, true).is_some();
        let sql = format!(
            "WITH hit AS ({hit}) SELECT keyway.refuse({complaint}) WHERE {must_hit} AND NOT EXISTS (TABLE hit)"
        );
        let data = self.applier.identity(old).chain(known().map(|(_, datum)| *datum));
        queue(target, None, &sql, data);
    }
}

/// Streams from the slot that `source` made, until something fails. A batch need not end with one of
/// the source's transactions, since nobody reads the target's copy before a marker has been applied.
pub async fn run(turn: &Turn<'_>, tables: &[MovedTable], source: &mut Conn, markers: &Markers) -> Result<Infallible> {
    let mut target = turn.connect(&turn.target, false).await?;
    stream::start(source, &turn.slot(), &turn.publication());
    let (mut filters, mut position) = (HashMap::new(), 0);
    loop {
        target.precede(&turn.check_sql());
        let (mut marker, mut deadline) = (None, None);
        while marker.is_none() && target.link.output.len() < BATCH_BYTES {
            let next = timeout_at(deadline.unwrap_or(Instant::now() + 100 * BATCH_TIME), stream::next(source, AGAIN));
            let Some(body) = next.await.ok().transpose()? else { break };
            let Message { position: read, wants_reply, change } = Message::read(&body)?;
            position = position.max(read);
            let unknown = || Error::new(AGAIN, "a table has changed its definition");
            let filter = |table: u32| filters.get(&table).ok_or_else(unknown);
            match change {
                Change::Describe { table: oid, columns } => {
                    let table = tables.iter().find(|table| table.oid == oid);
                    // A partition's root is described along with it.
                    if let Some(table) = table {
                        filters.insert(oid, Filter::new(table, &columns, &turn.shards).ok_or_else(unknown)?);
                    }
                }
                Change::Insert { table, new } => {
                    filter(table).map(|own| own.insert(&mut target, &own.arrange(&new)))?
                }
                Change::Delete { table, old } => {
                    filter(table).map(|own| own.delete(&mut target, &own.arrange(&old)))?
                }
                Change::Update { table, old, new } => {
                    let own = filter(table)?;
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
        settle(&mut target).await?;
        if let Some(marker) = marker {
            markers.applied.send_replace(marker);
            let _ = markers.last.subscribe().wait_for(|last| *last != Some(marker)).await;
        }
    }
}
