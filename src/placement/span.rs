//! The values that a statement allows for one column of a key.

use super::time::DAY;
use super::{Key, KeyKind, KeyValue};

/// Past the sortable bytes of any key.
pub(super) const BEYOND: &[u8] = &[0xff; 129];
/// A session's time zone is less than this from UTC.
const WIDEST_ZONE: i64 = 7 * DAY + DAY / 24;
/// Longer lists aren't compared, as that takes their product.
const MAX_PAIRS: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Comparison {
    Below,
    AtMost,
    Equal,
    AtLeast,
    Above,
    Like,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Span<'a> {
    Point(Key<'a>),
    /// In sortable bytes, without the end.
    Between(Vec<u8>, Vec<u8>),
}

/// `None` allows every value.
pub type Spans<'a> = Option<Vec<Span<'a>>>;

/// The first bytes of this length that sort after all which start with these.
fn after(mut bytes: Vec<u8>) -> Vec<u8> {
    let Some(last) = bytes.iter().rposition(|&byte| byte < 0xff) else { return BEYOND.into() };
    bytes[last] += 1;
    bytes[last + 1..].fill(0);
    bytes
}

impl Comparison {
    /// The values that compare so with this one.
    pub fn spans(self, value: KeyValue<'_>) -> Spans<'_> {
        match (self, value) {
            (_, KeyValue::Null) => Some(Vec::new()),
            (Self::Equal, KeyValue::Key(key)) => Some(vec![Span::Point(key)]),
            (_, KeyValue::Key(key)) => self.between(&key, &key),
            (_, KeyValue::Unknown) => None,
        }
    }

    /// The same for a date or a clock's time, which a `timestamptz` takes in the session's zone.
    pub fn spans_near(self, kind: KeyKind, local: i64) -> Spans<'static> {
        let zone = match kind {
            KeyKind::Timestamp => 0,
            KeyKind::Timestamptz => WIDEST_ZONE,
            _ => return None,
        };
        self.between(&Key::Timestamp(local.saturating_sub(zone)), &Key::Timestamp(local.saturating_add(zone)))
    }

    /// For a value that lies somewhere from `least` to `most`.
    fn between(self, least: &Key<'_>, most: &Key<'_>) -> Spans<'static> {
        let (start, end) = match self {
            Self::Below => (Vec::new(), most.sortable()),
            Self::AtMost => (Vec::new(), after(most.sortable())),
            Self::Equal => (least.sortable(), after(most.sortable())),
            Self::AtLeast => (least.sortable(), BEYOND.into()),
            Self::Above => (after(least.sortable()), BEYOND.into()),
            Self::Like => {
                let Key::Text(pattern) = least else { return None };
                let fixed: Vec<u8> = pattern.iter().copied().take_while(|byte| !b"%_\\".contains(byte)).collect();
                (fixed.clone(), after(fixed))
            }
        };
        Some(Vec::from_iter((start < end).then_some(Span::Between(start, end))))
    }
}

impl<'a> Span<'a> {
    pub fn common(first: Spans<'a>, second: Spans<'a>) -> Spans<'a> {
        match (first, second) {
            (Some(first), Some(second)) if first.len() * second.len() > MAX_PAIRS => {
                Some(if first.len() < second.len() { first } else { second })
            }
            (Some(first), Some(second)) => {
                Some(first.iter().flat_map(|own| second.iter().filter_map(|other| own.overlap(other))).collect())
            }
            (first, second) => first.or(second),
        }
    }

    fn overlap(&self, other: &Self) -> Option<Self> {
        match (self, other) {
            (Self::Point(own), Self::Point(other)) => (own == other).then(|| self.clone()),
            (Self::Point(key), Self::Between(start, end)) => {
                (start..end).contains(&&key.sortable()).then(|| self.clone())
            }
            (Self::Between(..), Self::Point(_)) => other.overlap(self),
            (Self::Between(start, end), Self::Between(other_start, other_end)) => {
                let (start, end) = (start.max(other_start), end.min(other_end));
                (start < end).then(|| Self::Between(start.clone(), end.clone()))
            }
        }
    }
}
