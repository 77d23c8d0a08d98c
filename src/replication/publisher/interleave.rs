//! The order of the messages in a commit's parts, which is that of their statements. Within one, a primary key leaves a machine
//! before it comes to another. A TRUNCATE, which several machines have, is sent once, after all that came before it on any.

use std::collections::HashMap;

use bytes::Bytes;

use super::part::{Message, Messages, Part};
use crate::error::Result;
use crate::placement::hash;
use crate::wire::Reader;

/// Keys share so many claims, which bounds the memory that a part needs for them.
const CLAIMS: u64 = 1 << 16;
const TRUNCATE: u32 = 1 << 31;

/// The primary keys that a message gives up and begins to use, as hashes. Zero is none.
#[derive(Clone, Copy, Default)]
pub struct Claim {
    pub frees: u32,
    pub takes: u32,
}

impl Claim {
    pub fn of_truncate(tables: &[u8]) -> Self {
        Self { frees: hash::bytes(tables, 0) as u32 | TRUNCATE, takes: 0 }
    }

    /// The rows of a table with no key all have one claim.
    pub fn of_row(kind: u8, table: u32, key: &[bool], mut tuples: Reader<'_>) -> Result<Self> {
        if kind == b'U' && tuples.0.first() != Some(&b'K') {
            return Ok(Self::default());
        }
        let mut next = || -> Result<u32> {
            let mut sum = u64::from(table);
            for column in 0..usize::from(tuples.u8().and_then(|_| tuples.u16())?) {
                let value = if tuples.u8()? == b't' { tuples.value()? } else { None };
                sum = value.filter(|_| key.get(column) == Some(&true)).map_or(sum, |own| hash::bytes(own, sum));
            }
            Ok((sum % CLAIMS) as u32 + 1)
        };
        Ok(Self { frees: if kind == b'I' { 0 } else { next()? }, takes: if kind == b'D' { 0 } else { next()? } })
    }

    fn is_truncate(self) -> bool {
        self.frees & TRUNCATE != 0
    }
}

struct Lane {
    head: Option<Message>,
    rest: Messages,
    frees: HashMap<u32, u32>,
}

impl Lane {
    fn will_free(&self, claim: u32) -> bool {
        self.frees.get(&claim).is_some_and(|count| *count > 0)
    }

    fn is_at(&self, truncate: Claim) -> bool {
        self.head.as_ref().is_some_and(|own| own.claim.frees == truncate.frees)
    }

    fn pop(&mut self) -> Result<Option<Bytes>> {
        let head = std::mem::replace(&mut self.head, self.rest.take()?);
        head.iter().for_each(|own| self.frees.get_mut(&own.claim.frees).into_iter().for_each(|count| *count -= 1));
        Ok(head.map(|head| head.bytes))
    }
}

pub struct Interleaving {
    lanes: Vec<Lane>,
    at: usize,
}

impl Interleaving {
    pub fn new(parts: Vec<Part>) -> Result<Self> {
        let lane = |mut part: Part| {
            let (frees, mut rest) = (std::mem::take(&mut part.frees), part.into_messages()?);
            Ok(Lane { head: rest.take()?, rest, frees })
        };
        Ok(Self { lanes: parts.into_iter().map(lane).collect::<Result<_>>()?, at: 0 })
    }

    pub fn take(&mut self) -> Result<Option<Bytes>> {
        let heads =
            (self.at..self.lanes.len()).chain(0..self.at).filter_map(|at| Some((at, self.lanes[at].head.as_ref()?)));
        let is_held = |at: usize, &Message { claim, statement, .. }: &Message| {
            let holds_up = |lane: &Lane| match claim.is_truncate() {
                true => lane.will_free(claim.frees) && !lane.is_at(claim),
                false => {
                    lane.head.as_ref().is_some_and(|own| own.statement == statement) && lane.will_free(claim.takes)
                }
            };
            self.lanes.iter().enumerate().any(|(own, lane)| own != at && holds_up(lane))
        };
        // Each may wait for another if a key came and went on both, and then either order leaves the same rows.
        let chosen = heads.min_by_key(|&(at, head)| {
            let is_held = is_held(at, head);
            (is_held && head.claim.is_truncate(), head.statement, is_held)
        });
        let Some((at, &Message { claim, .. })) = chosen else { return Ok(None) };
        self.at = at;
        for (_, lane) in self
            .lanes
            .iter_mut()
            .enumerate()
            .filter(|(own, lane)| *own != at && claim.is_truncate() && lane.is_at(claim))
        {
            lane.pop()?;
        }
        self.lanes[at].pop()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn interleaved(parts: [&str; 2]) -> String {
        let part = |text: &str| {
            let mut part = Part::default();
            for word in text.split(' ').map(str::as_bytes) {
                if word[0].is_ascii_digit() {
                    part.statement = u32::from(word[0] - b'0');
                    continue;
                }
                let claim = match word[0] {
                    b'T' => Claim::of_truncate(word),
                    kind => Claim::of_row(kind, 1, &[true], Reader(&[b'N', 0, 1, b't', 0, 0, 0, 1, word[1]])).unwrap(),
                };
                part.push(claim, &[word, b" "]).unwrap();
            }
            part
        };
        let mut own = Interleaving::new(parts.map(part).into()).unwrap();
        String::from_utf8(std::iter::from_fn(|| own.take().unwrap()).flatten().collect()).unwrap()
    }

    #[test]
    fn statements_keep_their_order() {
        assert_eq!(interleaved(["Ia 2 Da 4 Ic", "1 Ib 3 Ia Da"]), "Ia Ib Da Ia Da Ic ");
        assert_eq!(interleaved(["Ia Ts 3 Id", "1 Ib Ts 2 Ic"]), "Ia Ib Ts Ic Id ");
    }

    #[test]
    fn a_key_is_freed_before_it_is_taken_and_a_truncate_comes_once() {
        assert_eq!(interleaved(["Ia Db", "Ic Da"]), "Ic Da Ia Db ");
        assert_eq!(interleaved(["Ia Da Ia", "Ia Da"]), "Ia Da Ia Da Ia ");
        assert_eq!(interleaved(["Ia Ts Ib", "Tp Ic Ts Id"]), "Ia Tp Ic Ts Id Ib ");
    }
}
