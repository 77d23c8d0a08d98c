//! Combines the partial rows that machines return for each group.

use std::mem;

use bytes::{BufMut, Bytes, BytesMut};
use foldhash::HashMap;

use super::numeric::{Numeric, Total};
use super::{Comparable, SortKey, encode_key, field, fixed};
use crate::error::{Error, Result, code};
use crate::wire::oid;
use crate::wire::row::put_field;

/// How one output comes from the columns of a group's partial rows.
#[derive(Clone, Debug)]
pub enum Combine {
    /// A copy of any row's field, in whatever format it came.
    First { column: usize },
    /// The sum of binary `int8` counts.
    Count { column: usize },
    /// The sum of binary `int8` or `numeric` values, of the same type. NULL if all are NULL.
    Sum { column: usize, type_oid: u32 },
    /// The `numeric` average, from binary sums and counts.
    Avg { sum: usize, sum_type_oid: u32, count: usize },
    /// A copy of `shown` from the row whose binary `compared` is the least or greatest that isn't NULL.
    Extreme { shown: usize, compared: usize, kind: Comparable, greatest: bool },
}

/// One output of one group so far.
enum State {
    Null,
    /// `rank` is the encoded value that an extreme won with.
    Copied {
        value: Option<Box<[u8]>>,
        rank: Box<[u8]>,
    },
    Added {
        total: Total,
        count: i64,
    },
}

pub struct Groups {
    keys: Vec<SortKey>,
    outputs: Vec<(Combine, bool)>,
    /// Where each group's outputs start in `states`.
    starts: HashMap<Box<[u8]>, usize>,
    states: Vec<State>,
    heap_bytes: usize,
    scratch: Vec<u8>,
}

impl Groups {
    /// Each output says whether its value, if computed here, is wanted in binary.
    pub fn new(keys: Vec<SortKey>, outputs: Vec<(Combine, bool)>) -> Self {
        Self { keys, outputs, starts: HashMap::default(), states: Vec::new(), heap_bytes: 0, scratch: Vec::new() }
    }

    pub fn add(&mut self, row: &[u8]) -> Result<()> {
        self.scratch.clear();
        encode_key(row, &self.keys, &mut self.scratch)?;
        let start = match self.starts.get(self.scratch.as_slice()) {
            Some(&start) => start,
            None => {
                let start = self.states.len();
                self.states.resize_with(start + self.outputs.len(), || State::Null);
                self.starts.insert(self.scratch.as_slice().into(), start);
                self.heap_bytes += self.scratch.len();
                start
            }
        };
        for ((combine, _), state) in self.outputs.iter().zip(&mut self.states[start..]) {
            let before = state.heap_bytes();
            state.add(combine, row, &mut self.scratch)?;
            self.heap_bytes = (self.heap_bytes + state.heap_bytes()).saturating_sub(before);
        }
        Ok(())
    }

    /// Bytes held.
    pub fn size(&self) -> usize {
        self.heap_bytes
            + self.states.capacity() * size_of::<State>()
            + self.starts.capacity() * size_of::<(Box<[u8]>, usize)>()
    }

    /// The body of each group's row. The columns of `order` are positions in the outputs: a copied one must be
    /// binary, and a computed one is sorted rightly in either format. Ties keep the order in which groups appeared.
    pub fn finish(mut self, order: &[SortKey]) -> Result<Vec<Bytes>> {
        let (groups, width) = (mem::take(&mut self.starts).len(), self.outputs.len());
        if order.iter().any(|key| key.column >= width) {
            return Err(Error::internal("groups are sorted by a column that they lack"));
        }
        let (mut bodies, mut sort_keys) = (BytesMut::new(), Vec::new());
        let mut spans = Vec::with_capacity(groups);
        for group in 0..groups {
            let states = &self.states[group * width..][..width];
            let (body_start, key_start) = (bodies.len(), sort_keys.len());
            bodies.put_u16(width as u16);
            for (state, (combine, binary)) in states.iter().zip(&self.outputs) {
                put_field(&mut bodies, state.value(combine, *binary, &mut self.scratch)?);
            }
            for key in order {
                let value = states[key.column].value(&self.outputs[key.column].0, true, &mut self.scratch)?;
                key.encode(value, &mut sort_keys)?;
            }
            spans.push((key_start..sort_keys.len(), body_start..bodies.len()));
        }
        spans.sort_by_key(|(key, _)| &sort_keys[key.clone()]);
        let bodies = bodies.freeze();
        Ok(spans.into_iter().map(|(_, body)| bodies.slice(body)).collect())
    }
}

impl State {
    fn add(&mut self, combine: &Combine, row: &[u8], scratch: &mut Vec<u8>) -> Result<()> {
        match *combine {
            Combine::First { column } => {
                if matches!(self, Self::Null) {
                    *self = Self::Copied { value: field(row, column)?.map(Box::from), rank: Box::default() };
                }
                Ok(())
            }
            Combine::Count { column } => self.add_partial(Some(field(row, column)?.unwrap_or(&[0; 8])), oid::INT8, 0),
            Combine::Sum { column, type_oid } => self.add_partial(field(row, column)?, type_oid, 0),
            Combine::Avg { sum, sum_type_oid, count } => {
                let count = field(row, count)?.map(fixed).transpose()?.map_or(0, i64::from_be_bytes);
                self.add_partial(field(row, sum)?, sum_type_oid, count)
            }
            Combine::Extreme { shown, compared, kind, greatest } => {
                let Some(candidate) = field(row, compared)? else { return Ok(()) };
                scratch.clear();
                SortKey { column: compared, kind, descending: greatest, nulls_first: false }
                    .encode(Some(candidate), scratch)?;
                if !matches!(self, Self::Copied { rank, .. } if **rank <= **scratch) {
                    *self = Self::Copied { value: field(row, shown)?.map(Box::from), rank: scratch.as_slice().into() };
                }
                Ok(())
            }
        }
    }

    fn add_partial(&mut self, sum: Option<&[u8]>, type_oid: u32, rows: i64) -> Result<()> {
        let Some(sum) = sum else { return Ok(()) };
        let (mut total, count) = match mem::replace(self, Self::Null) {
            Self::Added { total, count } => (total, count),
            _ => (Total::default(), 0),
        };
        match type_oid {
            oid::INT8 => total.add_integer(i64::from_be_bytes(fixed(sum)?)),
            oid::NUMERIC => total.add(&Numeric::read(sum)?),
            _ => return Err(Error::internal(format!("partial sums of type {type_oid} can't be added exactly"))),
        }
        *self = Self::Added { total, count: count.checked_add(rows).ok_or_else(bigint_overflow)? };
        Ok(())
    }

    fn value<'a>(&'a self, combine: &Combine, binary: bool, scratch: &'a mut Vec<u8>) -> Result<Option<&'a [u8]>> {
        let (total, count) = match self {
            Self::Null => return Ok(None),
            Self::Copied { value, .. } => return Ok(value.as_deref()),
            Self::Added { total, count } => (total, *count),
        };
        scratch.clear();
        match combine {
            Combine::Avg { .. } if count <= 0 => return Ok(None),
            Combine::Avg { .. } => total.average(count).write(binary, scratch)?,
            Combine::Sum { type_oid: oid::NUMERIC, .. } => total.write(binary, scratch)?,
            _ => match total.to_i64().ok_or_else(bigint_overflow)? {
                sum if binary => scratch.extend_from_slice(&sum.to_be_bytes()),
                sum => scratch.extend_from_slice(itoa::Buffer::new().format(sum).as_bytes()),
            },
        }
        Ok(Some(scratch))
    }

    fn heap_bytes(&self) -> usize {
        match self {
            Self::Null => 0,
            Self::Copied { value, rank } => value.as_deref().map_or(0, <[u8]>::len) + rank.len(),
            Self::Added { total, .. } => total.heap_bytes(),
        }
    }
}

fn bigint_overflow() -> Error {
    Error::new(code::OUT_OF_RANGE, "bigint out of range")
}
