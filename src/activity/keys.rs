//! The most requested keys, in bounded memory, by the method of Misra and Gries.

use std::fmt;
use std::sync::Arc;

use itertools::Itertools;
use smallvec::SmallVec;

use super::{Shape, faded};
use crate::placement::{Key, Shard};

/// A count falls short by at most 2 in this many requests.
const COUNTERS: usize = 2048;
/// Longer keys are told apart by their start and their shard.
const MAX_TEXT: usize = 96;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum KeyName {
    Integer(i64, Shard),
    Uuid([u8; 16], Shard),
    Text(SmallVec<[u8; 16]>, Shard),
}

impl KeyName {
    pub fn new(parts: &[Key<'_>], shard: Shard) -> Self {
        let text = |text: &[u8]| Self::Text(text[..text.len().min(MAX_TEXT)].into(), shard);
        match parts {
            [Key::Integer(value)] => Self::Integer(*value, shard),
            [Key::Uuid(uuid)] => Self::Uuid(*uuid, shard),
            [Key::Text(own)] => text(own),
            _ => text(parts.iter().join(", ").as_bytes()),
        }
    }

    pub(super) fn shard(&self) -> usize {
        let (Self::Integer(_, shard) | Self::Uuid(_, shard) | Self::Text(_, shard)) = self;
        shard.number()
    }
}

impl fmt::Display for KeyName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Integer(value, _) => write!(f, "{value}"),
            Self::Uuid(uuid, _) => {
                let digits = Key::Uuid(*uuid).to_string();
                f.write_str(&[0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &digits[part]).join("-"))
            }
            Self::Text(text, _) => {
                let shown = String::from_utf8_lossy(text).replace(char::is_control, "\u{fffd}");
                write!(f, "{shown}{}", if text.len() == MAX_TEXT { "..." } else { "" })
            }
        }
    }
}

/// Each count is kept with the first statement that used the key.
#[derive(Default)]
pub(super) struct TopKeys(foldhash::HashMap<KeyName, (f32, Arc<Shape>)>);

impl TopKeys {
    pub fn add(&mut self, key: KeyName, shape: &Arc<Shape>) {
        if self.0.len() >= COUNTERS {
            let mut counts: Vec<f32> = self.0.values().map(|(count, _)| *count).collect();
            let (_, &mut median, _) = counts.select_nth_unstable_by(COUNTERS / 2, f32::total_cmp);
            self.change(|count| count - median);
        }
        self.0.entry(key).or_insert_with(|| (0.0, Arc::clone(shape))).0 += 1.0;
    }

    pub fn fade(&mut self, factor: f32) {
        self.change(|count| faded(count, factor));
    }

    fn change(&mut self, new: impl Fn(f32) -> f32) {
        self.0.retain(|_, (count, _)| {
            *count = new(*count);
            *count > 0.0
        });
    }

    pub fn top(&self, count: usize) -> impl Iterator<Item = (&KeyName, f32, &Shape)> {
        let all = self.0.iter().map(|(key, (count, shape))| (key, *count, &**shape));
        all.sorted_by(|a, b| b.1.total_cmp(&a.1)).take(count)
    }
}
