//! One table's changes, gathered so that a proxy gets a few statements for them, and not one for each row.
//!
//! Only their net result is written: first the deletions, since a value that one row has given up may be another's now.

use std::collections::BTreeMap;

use bytes::{Bytes, BytesMut};
use futures::stream;

use super::source::ImportedTable;
use crate::backend::Conn;
use crate::error::Result;
use crate::replication::pgoutput::{Datum, Row};
use crate::replication::{Applier, CHUNK, copy_in, keep_up, settle};
use crate::wire::copy::{Dialect, Encoder, Format};
use crate::wire::row::{fields, put_row};

/// For all tables together.
pub const MAX_BYTES: usize = 8 << 20;
/// What holding a row takes besides its values.
const ROW_BYTES: usize = 300;

/// Rows and their identities are held as the bodies of DataRows.
pub struct Pending<'a> {
    pub table: &'a ImportedTable,
    pub applier: Applier,
    gone: Vec<Bytes>,
    /// By identity. A table with no unique key can have several rows with one.
    new: BTreeMap<Bytes, Vec<Bytes>>,
}

fn pack<'r>(data: impl Iterator<Item = Datum<'r>>) -> Bytes {
    let mut body = BytesMut::new();
    put_row(&mut body, data.map(|datum| if let Datum::Text(text) = datum { Some(text) } else { None }));
    body.freeze()
}

fn unpack(body: &[u8]) -> impl Iterator<Item = Datum<'_>> {
    fields(body).map(|field| field.map_or(Datum::Null, Datum::Text))
}

impl<'a> Pending<'a> {
    pub fn new(table: &'a ImportedTable) -> Self {
        Self { table, applier: table.applier(), gone: Vec::new(), new: BTreeMap::new() }
    }

    fn identity(&self, row: &Row<'_>) -> Bytes {
        pack(self.applier.identity(row))
    }

    /// This and the next give the bytes that they take.
    pub fn insert(&mut self, row: &Row<'_>) -> usize {
        let (identity, body) = (self.identity(row), pack(row.iter().copied()));
        let bytes = ROW_BYTES + identity.len() + body.len();
        self.new.entry(identity).or_default().push(body);
        bytes
    }

    pub fn delete(&mut self, row: &Row<'_>) -> usize {
        let identity = self.identity(row);
        if self.new.get_mut(&identity).and_then(Vec::pop).is_some() {
            return 0;
        }
        let bytes = ROW_BYTES + identity.len();
        self.gone.push(identity);
        bytes
    }

    /// The row, if it has yet to be written.
    pub fn find(&self, row: &Row<'_>) -> Option<Bytes> {
        self.new.get(&self.identity(row))?.last().cloned()
    }

    pub fn clear(&mut self) {
        (self.gone, self.new) = Default::default();
    }

    pub async fn write(&mut self, proxy: &mut Conn) -> Result<()> {
        for identities in std::mem::take(&mut self.gone).chunks(self.applier.deleted_together()) {
            self.applier.delete_all(proxy, &identities.iter().map(|own| unpack(own).collect()).collect::<Vec<_>>());
            keep_up(proxy).await?;
        }
        if self.new.is_empty() {
            return Ok(());
        }
        settle(proxy).await?;
        let (encoder, mut line) = (Encoder::new(Dialect::new(Format::Text), Vec::new()), BytesMut::new());
        let lines = std::mem::take(&mut self.new).into_values().flatten().map(|body| {
            encoder.encode(&body, &mut line);
            Ok(line.split().freeze())
        });
        let copy = self.table.copy_sql(&self.table.name, "FROM STDIN");
        copy_in(proxy, &copy, stream::iter(lines), CHUNK, async |_, _| {}).await.map(drop)
    }
}
