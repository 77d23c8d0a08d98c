//! Which keys a statement needs, in terms of its literals and parameters, and the machines that hold them.

mod bounds;
pub(super) mod computed;
mod flows;
mod target;

use std::sync::Arc;

use itertools::Itertools;
use smallvec::{SmallVec, smallvec};

pub use computed::{Computation, Computed, OpenKeys};
pub use flows::{demand, demand_given, lookup, single_row, values_of};
pub use target::{base_table, key_changes, key_positions, listed_rows, target_key};

use crate::placement::{Comparison, Key, KeyKind, KeyValue, MachineSet, Scheme, Shard, ShardMap, Span, Spans};
use crate::sql::constant::{Constant, Origin, Values};
use crate::sql::lists::Constants;
use crate::sql::quote;

/// A set of keys. Outside `Placed`, each is that of a table which is sharded by the hash of one column.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Keys {
    #[default]
    All,
    Value(KeyKind, Constant),
    /// The elements of an array.
    Elements(KeyKind, Constant),
    Listed(KeyKind, Arc<Constants>),
    /// The values that compare so with the constant.
    Compared(KeyKind, Comparison, Constant),
    /// This column of the key that a global index will give.
    Found(KeyKind, usize),
    Union(Vec<Keys>),
    Intersection(Vec<Keys>),
    /// The keys of a scheme that have one of these values in each column.
    Placed(Arc<Scheme>, Vec<Keys>),
}

/// A row of a table's family, by its primary key.
#[derive(Clone, Debug)]
pub struct SingleRow {
    pub family: u32,
    pub kind: KeyKind,
    pub value: Constant,
}

/// A statement's one value for a column with a global index, and the keys that it needs once that has been looked up.
#[derive(Clone, Debug)]
pub struct Lookup {
    index: u32,
    kind: KeyKind,
    value: Constant,
    keys: Keys,
    /// The statement gives or writes no row unless it finds that one, so a stale answer can be noticed.
    pub shows_a_miss: bool,
}

impl Lookup {
    /// As the catalog's `entry_sql` writes it.
    pub fn entry(&self, values: &Values<'_>) -> Option<String> {
        Some(format!("{}:{}", self.index, self.value.key(self.kind, values).known()?))
    }

    /// `key` has the text of each column, and is empty if no row has the value.
    pub fn keys(&self, key: &[&str]) -> Keys {
        self.keys.map(&|keys| match (keys, key) {
            (Keys::Found(..), []) => Some(Keys::NONE),
            (&Keys::Found(kind, part), _) => Some(
                key.get(part).map_or(Keys::All, |text| Keys::Value(kind, Constant::literal(&quote::literal(text)))),
            ),
            _ => None,
        })
    }
}

impl Keys {
    pub const NONE: Self = Self::Union(Vec::new());

    pub(super) fn union(parts: impl IntoIterator<Item = Self>) -> Self {
        let mut parts: Vec<Self> = parts.into_iter().collect();
        parts.dedup_by(|a, b| a.is_same(b));
        match parts.len() {
            _ if parts.contains(&Self::All) => Self::All,
            1 => parts.remove(0),
            _ => Self::Union(parts),
        }
    }

    pub(super) fn intersection(parts: impl IntoIterator<Item = Self>) -> Self {
        let mut parts: Vec<Self> = parts.into_iter().filter(|part| *part != Self::All).collect();
        if parts.len() > 1 { Self::Intersection(parts) } else { parts.pop().unwrap_or(Self::All) }
    }

    pub(super) fn placed(scheme: &Arc<Scheme>, mut columns: Vec<Self>) -> Self {
        if !scheme.has_order() {
            columns = columns.into_iter().map(Self::unordered).collect();
        }
        match &columns[..] {
            [Self::All, ..] => Self::All,
            [_] if scheme.hashed().is_some() => columns.remove(0),
            _ => Self::Placed(Arc::clone(scheme), columns),
        }
    }

    /// Without the comparisons, which say nothing of a hash.
    fn unordered(self) -> Self {
        match self {
            Self::Value(..) => self,
            _ => self.map(&|part| matches!(part, Self::Compared(..)).then_some(Self::All)),
        }
    }

    /// With each outermost part replaced that `replacement` has another for.
    fn map(&self, replacement: &impl Fn(&Self) -> Option<Self>) -> Self {
        let each = |parts: &[Self]| parts.iter().map(|part| part.map(replacement)).collect::<Vec<_>>();
        replacement(self).unwrap_or_else(|| match self {
            Self::Union(parts) => Self::union(each(parts)),
            Self::Intersection(parts) => Self::intersection(each(parts)),
            Self::Placed(scheme, columns) => Self::Placed(Arc::clone(scheme), each(columns)),
            _ => self.clone(),
        })
    }

    /// Whether they agree in every statement of this shape, and not only in this one.
    fn is_same(&self, other: &Self) -> bool {
        matches!((self, other), (Self::Value(_, a), Self::Value(_, b)) if self == other && a.position() == b.position())
    }

    /// The machines that may hold them.
    pub fn machines(&self, values: &Values<'_>, map: &ShardMap) -> MachineSet {
        let owner = |value: KeyValue<'_>| match value {
            KeyValue::Key(key) => MachineSet::only(map.owner(key.shard())),
            KeyValue::Null => MachineSet::only(map.owner(Shard::OF_NULLS)),
            KeyValue::Unknown => map.owning(),
        };
        let each = |part: &Self| part.machines(values, map);
        match self {
            Self::Value(kind, constant) => owner(constant.key(*kind, values)),
            Self::All | Self::Compared(..) | Self::Found(..) => map.owning(),
            Self::Placed(scheme, columns) => {
                let machines =
                    scheme.machines(&columns.iter().map(|column| column.spans(values)).collect::<Vec<_>>(), map);
                let has_null = scheme.takes_nulls() && columns.iter().any(|column| column.has_null(values));
                if has_null { machines.union(owner(KeyValue::Null)) } else { machines }
            }
            Self::Elements(kind, constant) => {
                let mut machines = MachineSet::EMPTY;
                let read = constant.elements(*kind, values, |element| machines = machines.union(owner(element)));
                read.map_or(map.owning(), |()| machines)
            }
            Self::Listed(kind, list) => {
                let (mut machines, all) = (MachineSet::EMPTY, map.owning());
                list.keys(*kind, values).any(|key| {
                    machines = machines.union(owner(key));
                    machines == all
                });
                machines
            }
            Self::Union(parts) => parts.iter().map(each).fold(MachineSet::EMPTY, MachineSet::union),
            Self::Intersection(parts) => parts.iter().map(each).fold(map.owning(), MachineSet::intersection),
        }
    }

    /// As the values of one column: whether they are all this one, if that can be told.
    pub fn are_only(&self, text: &str, values: &Values<'_>) -> Option<bool> {
        let is_it = |kind: KeyKind, own: KeyValue<'_>| {
            (own != KeyValue::Unknown).then(|| own == kind.read_text(text.as_bytes()))
        };
        match self {
            Self::Value(kind, constant) => is_it(*kind, constant.key(*kind, values)),
            Self::Listed(kind, list) => {
                list.keys(*kind, values).try_fold(true, |all, own| Some(is_it(*kind, own)? && all))
            }
            Self::Union(parts) => parts.iter().try_fold(true, |all, part| Some(part.are_only(text, values)? && all)),
            Self::Intersection(parts) => parts.iter().map(|part| part.are_only(text, values)).max()?,
            _ => None,
        }
    }

    /// Whether a null is named among the values of one column.
    fn has_null(&self, values: &Values<'_>) -> bool {
        match self {
            Self::Value(kind, constant) => constant.key(*kind, values) == KeyValue::Null,
            Self::Listed(kind, list) => list.keys(*kind, values).any(|key| key == KeyValue::Null),
            Self::Union(parts) | Self::Intersection(parts) => parts.iter().any(|part| part.has_null(values)),
            _ => false,
        }
    }

    /// As the values of one column.
    fn spans<'a>(&'a self, values: &Values<'a>) -> Spans<'a> {
        match self {
            Self::Value(kind, constant) => constant.spans(Comparison::Equal, *kind, values),
            Self::Compared(kind, comparison, constant) => constant.spans(*comparison, *kind, values),
            Self::Elements(kind, constant) => {
                let mut points = Vec::new();
                constant.elements(*kind, values, |element| points.push(element.known().map(Key::into_owned)))?;
                points.into_iter().map(|point| point.map(Span::Point)).collect()
            }
            Self::Listed(kind, list) => {
                let keys = list.keys(*kind, values).filter(|key| *key != KeyValue::Null).dedup();
                keys.map(|key| key.known().map(Span::Point)).collect()
            }
            Self::Union(parts) => {
                parts.iter().map(|part| part.spans(values)).collect::<Option<Vec<_>>>().map(|all| all.concat())
            }
            Self::Intersection(parts) => parts.iter().map(|part| part.spans(values)).fold(None, Span::common),
            Self::All | Self::Found(..) | Self::Placed(..) => None,
        }
    }

    /// The constant that they all equal in this very statement, if there is one.
    pub fn single(&self) -> Option<(KeyKind, &Constant)> {
        self.only(&|_, _| true)
    }

    /// The same for every statement of this shape, as a route needs it.
    fn always_single(&self) -> Option<(KeyKind, &Constant)> {
        self.only(&|one, other| one.position() == other.position())
    }

    fn only(&self, stay_equal: &impl Fn(&Constant, &Constant) -> bool) -> Option<(KeyKind, &Constant)> {
        match self {
            Self::Value(kind, constant) => Some((*kind, constant)),
            Self::Intersection(parts) => parts.iter().find_map(|part| part.only(stay_equal)),
            Self::Union(parts) => parts.first()?.only(stay_equal).filter(|first| {
                let agrees = |own: (KeyKind, &Constant)| own == *first && stay_equal(own.1, first.1);
                parts[1..].iter().all(|part| part.only(stay_equal).is_some_and(agrees))
            }),
            _ => None,
        }
    }

    /// Parameters among whose values they all are, if there are any such.
    pub(super) fn parameters(&self) -> Option<Vec<(usize, KeyKind)>> {
        match self {
            Self::Value(kind, constant) => match constant.origin {
                Origin::Parameter(at) if *constant == Constant::new(Origin::Parameter(at)) => Some(vec![(at, *kind)]),
                _ => None,
            },
            Self::Union(parts) => {
                parts.iter().map(Self::parameters).collect::<Option<Vec<_>>>().map(|all| all.concat())
            }
            Self::Intersection(parts) => parts.iter().filter_map(Self::parameters).min_by_key(Vec::len),
            _ => None,
        }
    }

    /// Without the values of any parameter but these.
    pub(super) fn among(&self, parameters: &[(usize, KeyKind)]) -> Self {
        self.map(&|part| match part {
            Self::Value(..) => part.parameters().is_none_or(|own| !parameters.contains(&own[0])).then_some(Self::All),
            _ => None,
        })
    }

    /// The one key that they name, or as many of its first columns as decide its shard.
    pub fn named<'a>(&'a self, values: &Values<'a>) -> Option<(SmallVec<[Key<'a>; 1]>, Shard)> {
        match self {
            Self::Value(kind, constant) => {
                let key = constant.key(*kind, values).known()?;
                let shard = key.shard();
                Some((smallvec![key], shard))
            }
            Self::Listed(kind, list) => {
                let key = list.keys(*kind, values).all_equal_value().ok()?.known()?;
                let shard = key.shard();
                Some((smallvec![key], shard))
            }
            Self::Placed(scheme, columns) => {
                let known = |column: &'a Self| {
                    column.always_single().and_then(|(kind, constant)| constant.key(kind, values).known())
                };
                let parts: Vec<_> = columns.iter().map_while(known).collect();
                (1..=parts.len()).find_map(|length| Some((parts[..length].into(), scheme.shard(&parts[..length])?)))
            }
            Self::Intersection(parts) => parts.iter().find_map(|part| part.named(values)),
            Self::Union(parts) => {
                let first = parts.first()?.named(values)?;
                parts[1..].iter().all(|part| part.named(values).as_ref() == Some(&first)).then_some(first)
            }
            _ => None,
        }
    }
}
