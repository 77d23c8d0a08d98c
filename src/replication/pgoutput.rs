//! Reading the messages of Postgres's logical replication protocol, version 1.

use crate::error::{Error, Result};
use crate::wire::Reader;

const KEEPALIVE: u8 = b'k';
const RELATION: u8 = b'R';
const INSERT: u8 = b'I';
const UPDATE: u8 = b'U';
const DELETE: u8 = b'D';
const TRUNCATE: u8 = b'T';
const BEGIN: u8 = b'B';
const COMMIT: u8 = b'C';
const LOGICAL_MESSAGE: u8 = b'M';
const NEW_ROW: u8 = b'N';

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Datum<'a> {
    /// Also a column of an old row that is outside the replica identity.
    Null,
    /// A large value that an UPDATE left alone, and that the log therefore lacks.
    Unchanged,
    Text(&'a [u8]),
}

pub type Row<'a> = Vec<Datum<'a>>;

#[derive(Debug, PartialEq, Eq)]
pub enum Change<'a> {
    /// The names of the columns that the table's rows will have.
    Describe {
        table: u32,
        columns: Vec<&'a [u8]>,
    },
    Insert {
        table: u32,
        new: Row<'a>,
    },
    /// Without `old`, the replica identity hasn't changed.
    Update {
        table: u32,
        old: Option<Row<'a>>,
        new: Row<'a>,
    },
    Delete {
        table: u32,
        old: Row<'a>,
    },
    Truncate {
        tables: Vec<u32>,
    },
    /// With the position at which the transaction's commit starts, and then the one at which it ends.
    Begin {
        commit: u64,
    },
    Commit {
        end: u64,
    },
    Marker(&'a [u8]),
    Other,
}

/// The body of one CopyData message.
pub struct Message<'a> {
    /// How far the server has read its log.
    pub position: u64,
    pub wants_reply: bool,
    pub change: Change<'a>,
}

impl<'a> Message<'a> {
    pub fn read(body: &'a [u8]) -> Result<Self> {
        let mut reader = Reader(body);
        let (kind, position) = (reader.u8()?, reader.u64()?);
        reader.bytes(if kind == KEEPALIVE { 8 } else { 16 })?;
        match kind {
            KEEPALIVE => Ok(Self { position, wants_reply: reader.u8()? == 1, change: Change::Other }),
            _ => Ok(Self { position, wants_reply: false, change: change(&mut reader)? }),
        }
    }
}

/// A standby status update.
pub(super) fn feedback(position: u64) -> Vec<u8> {
    [&b"r"[..], &position.to_be_bytes().repeat(3), &[0; 9]].concat()
}

fn change<'a>(reader: &mut Reader<'a>) -> Result<Change<'a>> {
    Ok(match reader.u8()? {
        RELATION => {
            let (table, _schema, _name, _identity) = (reader.u32()?, reader.string()?, reader.string()?, reader.u8()?);
            let count = reader.u16()?;
            let column = |_| {
                let (_flags, name, _type) = (reader.u8()?, reader.string()?, reader.bytes(8)?);
                Ok(name)
            };
            Change::Describe { table, columns: (0..count).map(column).collect::<Result<_>>()? }
        }
        INSERT => Change::Insert { table: reader.u32()?, new: row(reader)? },
        UPDATE => {
            let table = reader.u32()?;
            let old = if reader.0.first() == Some(&NEW_ROW) { None } else { Some(row(reader)?) };
            Change::Update { table, old, new: row(reader)? }
        }
        DELETE => Change::Delete { table: reader.u32()?, old: row(reader)? },
        TRUNCATE => {
            let (count, _options) = (reader.u32()?, reader.u8()?);
            Change::Truncate { tables: (0..count).map(|_| reader.u32()).collect::<Result<_>>()? }
        }
        BEGIN => Change::Begin { commit: reader.u64()? },
        COMMIT => Change::Commit { end: reader.bytes(9).and_then(|_| reader.u64())? },
        LOGICAL_MESSAGE => match (reader.bytes(9)?, reader.string()?, reader.value()?) {
            (_, b"keyway", Some(content)) => Change::Marker(content),
            _ => Change::Other,
        },
        _ => Change::Other,
    })
}

fn row<'a>(reader: &mut Reader<'a>) -> Result<Row<'a>> {
    let (_kind, count) = (reader.u8()?, reader.u16()?);
    let datum = |_| match reader.u8()? {
        b'n' => Ok(Datum::Null),
        b'u' => Ok(Datum::Unchanged),
        b't' => Ok(reader.value()?.map_or(Datum::Null, Datum::Text)),
        _ => Err(Error::protocol("a replicated value is of an unknown kind")),
    };
    (0..count).map(datum).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_update_is_read_whole_or_rejected() {
        let rows = b"U\0\0\0\x07K\0\x02t\0\0\0\x011nN\0\x02t\0\0\0\x012u";
        let body = [&b"w"[..], &[0; 24], rows].concat();
        let (old, new) = (vec![Datum::Text(b"1"), Datum::Null], vec![Datum::Text(b"2"), Datum::Unchanged]);
        assert_eq!(Message::read(&body).unwrap().change, Change::Update { table: 7, old: Some(old), new });
        assert!((0..body.len()).all(|length| Message::read(&body[..length]).is_err()));
    }
}
