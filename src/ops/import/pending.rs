//! One table's changes, gathered so that a proxy gets a few statements for them, and not one for each row.
//!
//! Only their net result is written: first the deletions, since a value that one row has given up may be another's now.

use std::collections::BTreeMap;

use bytes::{Bytes, BytesMut};

use super::source::ImportedTable;
use crate::backend::Conn;
use crate::error::Result;
use crate::replication::pgoutput::{Datum, Row};
use crate::replication::{Applier, keep_up};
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

    /// Not by COPY, which a proxy holds during the last step of resharding.
    pub async fn write(&mut self, proxy: &mut Conn) -> Result<()> {
        let (gone, new) = (std::mem::take(&mut self.gone), std::mem::take(&mut self.new));
        let new: Vec<Bytes> = new.into_values().flatten().collect();
        let [mut gone, mut new] = [&gone, &new].map(|rows| rows.iter().map(|body| unpack(body)));
        while gone.len() + new.len() > 0 {
            match gone.len() {
                0 => self.applier.insert_some(proxy, &mut new),
                _ => self.applier.delete_some(proxy, &mut gone),
            }
            keep_up(proxy).await?;
        }
        Ok(())
    }
}
