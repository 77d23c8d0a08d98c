//! The machines that a step needs, and that own the rows which it stores.

use bytes::Bytes;

use super::steps::{InsertRows, Place, Step, StepSql};
use crate::placement::{KeyKind, KeyValue, MachineId, MachineSet, Scheme, ShardMap};
use crate::sql::constant::Values;
use crate::wire::row;

/// A row whose key can't be read goes to home, which rejects it.
pub fn owner_of<'a>(key: impl IntoIterator<Item = KeyValue<'a>>, scheme: &Scheme, map: &ShardMap) -> MachineId {
    scheme.shard_of_row(key).map_or(map.home, |shard| map.owner(shard))
}

pub fn key_in(body: &[u8], column: usize, kind: KeyKind) -> KeyValue<'_> {
    row::fields(body).nth(column).flatten().map_or(KeyValue::Null, |bytes| kind.read_binary(bytes))
}

/// The machines that a step may need, before its inputs narrow them.
pub fn machines_of_step(step: &Step, values: &Values<'_>, map: &ShardMap) -> MachineSet {
    match (&step.place, &step.sql) {
        (_, StepSql::Rows { rows, scheme, computed_by, .. }) if computed_by.iter().all(Option::is_none) => {
            row_keys(rows, scheme, values, Vec::new()).map(|key| owner_of(key, scheme, map)).collect()
        }
        (Place::Owners(keys), _) => keys.machines(values, map),
        (Place::Home, _) => MachineSet::only(map.home),
        (Place::Anywhere, _) => MachineSet::EMPTY,
    }
}

/// `computed` has the values for each column of the key.
pub fn row_keys<'a>(
    rows: &'a InsertRows,
    scheme: &Scheme,
    values: &Values<'a>,
    mut computed: Vec<&'a [Bytes]>,
) -> impl Iterator<Item = Vec<KeyValue<'a>>> {
    (0..rows.count()).map(move |row| {
        let parts = scheme.kinds.iter().enumerate().map(|(part, &kind)| match rows.key(row, part, kind, values) {
            Some(key) => key,
            None => {
                let next = computed.get_mut(part).and_then(|rest| rest.split_off_first());
                next.map_or(KeyValue::Null, |body| key_in(body, 0, kind))
            }
        });
        parts.collect()
    })
}
