//! From a table's key to a shard. `scheme.sql` of the catalog does the same on the machines.

use std::collections::HashMap;

use serde::Deserialize;
use smallvec::SmallVec;

use super::key::SEED;
use super::span::BEYOND;
use super::{Key, KeyKind, KeyValue, MachineSet, SHARDS, Shard, ShardMap, Span, Spans};

/// Tables whose schemes are equal are co-located.
#[derive(Debug, Default, Deserialize, PartialEq, Eq)]
pub struct Scheme {
    /// One for each column of the key.
    pub kinds: Vec<KeyKind>,
    #[serde(default)]
    method: Method,
    /// It gives the shard, with `%1$s` for the first column.
    #[serde(default)]
    sql: String,
}

#[derive(Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
enum Method {
    /// Each column's hash seeds the next.
    #[default]
    Hash,
    /// In order. The first start is empty.
    Ranges { starts: Vec<Sortable>, shards: Vec<u16> },
    /// By the hash of the first column. For these keys, the hash of the second picks a shard.
    Salts(HashMap<Sortable, Vec<u16>>),
    /// An id's own last bits.
    Carried,
}

#[derive(Debug, Deserialize, PartialEq, Eq, Hash)]
struct Sortable(#[serde(with = "hex")] Vec<u8>);

fn numbered(shard: &u16) -> Shard {
    Shard::from_hash((*shard).into())
}

fn sortable(parts: &[Key<'_>]) -> Vec<u8> {
    parts.iter().flat_map(Key::sortable).collect()
}

impl Scheme {
    /// That of an id column.
    pub fn of_ids() -> Self {
        Self { kinds: vec![KeyKind::Integer], method: Method::Carried, sql: String::new() }
    }

    /// The kind of a key that is one hashed column.
    pub fn hashed(&self) -> Option<KeyKind> {
        if let (Method::Hash, &[kind]) = (&self.method, &self.kinds[..]) { Some(kind) } else { None }
    }

    /// Whether a key may have a null, which puts it in `Shard::OF_NULLS`. It can't where its first columns may decide its shard.
    pub fn takes_nulls(&self) -> bool {
        self.method == Method::Hash || self.has_order() && self.kinds.len() == 1
    }

    /// Whether a span of values can be on fewer machines than all.
    pub fn has_order(&self) -> bool {
        matches!(self.method, Method::Ranges { .. })
    }

    /// The shard of all keys that start with these columns, if they have one.
    pub fn shard(&self, parts: &[Key<'_>]) -> Option<Shard> {
        let is_whole = parts.len() == self.kinds.len();
        match (&self.method, parts) {
            (Method::Hash, _) if is_whole => {
                Some(Shard::from_hash(parts.iter().fold(SEED, |seed, part| part.hash(seed))))
            }
            (Method::Ranges { starts, shards }, _) if is_whole => {
                let key = sortable(parts);
                shards.get(starts.partition_point(|start| start.0 <= key).checked_sub(1)?).map(numbered)
            }
            (Method::Salts(salts), [key, rest @ ..]) => match salts.get(&Sortable(key.sortable())) {
                Some(shards) => shards.get(rest.first()?.shard().number().checked_rem(shards.len())?).map(numbered),
                None => Some(key.shard()),
            },
            (Method::Carried, [Key::Integer(id)]) => Some(Shard::from_hash(id.cast_unsigned())),
            _ => None,
        }
    }

    /// The shard of a row, if all of its key is known.
    pub fn shard_of_row<'a>(&self, key: impl IntoIterator<Item = KeyValue<'a>>) -> Option<Shard> {
        let mut parts = SmallVec::<[Key<'a>; 1]>::new();
        for part in key {
            match part {
                KeyValue::Null if self.takes_nulls() => return Some(Shard::OF_NULLS),
                part => parts.push(part.known()?),
            }
        }
        self.shard(&parts)
    }

    /// The machines of the keys that have one of these values in each column.
    pub fn machines(&self, columns: &[Spans<'_>], map: &ShardMap) -> MachineSet {
        if columns.iter().flatten().any(Vec::is_empty) {
            return MachineSet::EMPTY;
        }
        // Past as many keys as there are shards, the later columns are taken to allow anything.
        let keys = |used: usize| columns[..used].iter().flatten().map(Vec::len).fold(1, usize::saturating_mul);
        let used = (1..=columns.len()).rfind(|&used| used == 1 || keys(used) <= SHARDS).unwrap_or(0);
        self.machines_after(&mut Vec::new(), &columns[..used], map)
    }

    fn machines_after<'a>(&self, parts: &mut Vec<Key<'a>>, rest: &[Spans<'a>], map: &ShardMap) -> MachineSet {
        if let Some(shard) = self.shard(parts) {
            return MachineSet::only(map.owner(shard));
        }
        let [Some(spans), rest @ ..] = rest else { return self.machines_between(parts, &[], BEYOND, map) };
        let of_span = |span: &Span<'a>| match span {
            Span::Between(start, end) => self.machines_between(parts, start, end, map),
            Span::Point(key) => {
                parts.push(key.clone());
                let machines = self.machines_after(parts, rest, map);
                parts.pop();
                machines
            }
        };
        spans.iter().map(of_span).fold(MachineSet::EMPTY, MachineSet::union)
    }

    /// For the keys that start with `parts`, and whose next column lies in a span.
    fn machines_between(&self, parts: &[Key<'_>], start: &[u8], end: &[u8], map: &ShardMap) -> MachineSet {
        let prefix = sortable(parts);
        let shards = match &self.method {
            Method::Ranges { starts, shards } => {
                let (start, end) = ([&prefix, start].concat(), [&prefix, end].concat());
                let first = starts.partition_point(|own| own.0 <= start).saturating_sub(1);
                shards.get(first..starts.partition_point(|own| own.0 < end))
            }
            Method::Salts(salts) => salts.get(&Sortable(prefix)).map(Vec::as_slice),
            Method::Hash | Method::Carried => None,
        };
        shards.map_or(map.machines(), |shards| shards.iter().map(|shard| map.owner(numbered(shard))).collect())
    }

    /// SQL that is true of the rows of the shards in a bitmap. Postgres expects `<>` to pass most rows, as it does.
    pub fn test(&self, bitmap: &str, column: impl FnMut(usize) -> String) -> String {
        format!("pg_catalog.get_bit({bitmap}, {}) <> 0", self.shard_sql(column))
    }

    /// `column` writes each column of the key, by position.
    pub fn shard_sql(&self, mut column: impl FnMut(usize) -> String) -> String {
        let mut pieces = self.sql.split('%');
        let mut shard = pieces.next().unwrap_or_default().to_owned();
        for (number, text) in pieces.filter_map(|piece| piece.split_once("$s")) {
            shard += &column(number.parse::<usize>().map_or(0, |number| number.saturating_sub(1)));
            shard += text;
        }
        if self.takes_nulls() { format!("COALESCE({shard}, 0)") } else { shard }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::placement::Comparison;

    #[test]
    fn the_shard_of_a_compound_key_never_changes() {
        let scheme: Scheme = serde_json::from_str(r#"{"kinds": ["text", "integer"]}"#).unwrap();
        let key = [Key::Text(b"central".into()), Key::Integer(7)];
        assert_eq!(scheme.shard(&key).map(Shard::number), Some(3000));
        assert_eq!(scheme.shard(&key[..1]), None);
    }

    #[test]
    fn a_span_reaches_just_the_ranges_that_it_overlaps() {
        let ranges = r#"{"starts": ["", "8000000000000100", "8000000000000200"], "shards": [0, 1024, 2048]}"#;
        let scheme = format!(r#"{{"kinds": ["integer"], "method": {{"ranges": {ranges}}}}}"#);
        let (scheme, map): (Scheme, _) = (serde_json::from_str(&scheme).unwrap(), ShardMap::even(4).unwrap());
        for (comparison, value, expected) in [
            (Comparison::Below, 256, vec![0]),
            (Comparison::AtMost, 256, vec![0, 1]),
            (Comparison::AtMost, 255, vec![0]),
            (Comparison::Above, 255, vec![1, 2]),
            (Comparison::AtLeast, -1, vec![0, 1, 2]),
            (Comparison::Above, i64::MAX, vec![]),
            (Comparison::Equal, 512, vec![2]),
        ] {
            let machines = scheme.machines(&[comparison.spans(KeyValue::Key(Key::Integer(value)))], &map);
            assert_eq!(Vec::from_iter(machines.iter()), expected, "{comparison:?} {value}");
        }
    }
}
