//! Type OIDs inside binary values. Each machine numbers the user's types for itself; clients see home's.

use bytes::BytesMut;

use crate::catalog::Snapshot;
use crate::placement::MachineId;
use crate::placement::schema::{Holds, Schema, TypeForm};
use crate::wire::nested::{self, Layout, Rewriter};
use crate::wire::request::{Formats, Types, Value};
use crate::wire::{oid, row};

pub fn on_machine(types: &[u32], machine: MachineId, snapshot: &Snapshot) -> Types {
    types.iter().map(|&oid| snapshot.oid_on(machine, oid)).collect()
}

/// Of a type as home knows it.
pub fn layout(type_oid: u32, schema: &Schema) -> Layout {
    match type_oid {
        oid::RECORD => Layout::Composite,
        oid::RECORD_ARRAY => Layout::Array,
        oid::TEXT | oid::VARCHAR | oid::BPCHAR | oid::NAME | oid::JSON | oid::JSONB | oid::JSONPATH => Layout::Text,
        oid::UNKNOWN | oid::CSTRING | oid::REFCURSOR | oid::NODE_TREE => Layout::Text,
        oid::XML | oid::TSVECTOR | oid::TSQUERY => Layout::Unknown,
        _ => match schema.type_of(type_oid).map(|known| (known.form, known.holds)) {
            Some((TypeForm::Array, _)) => Layout::Array,
            Some((TypeForm::Composite, _)) => Layout::Composite,
            Some((_, Some(Holds::Base(base)))) => layout(base, schema),
            Some(_) if type_oid < oid::FIRST_USER => Layout::Fixed,
            Some((_, Some(Holds::Label))) => Layout::Text,
            Some((_, Some(Holds::Bounds(bounds)))) => Layout::Range(bounds),
            Some((_, Some(Holds::Ranges(ranges)))) => Layout::Multirange(ranges),
            _ => Layout::Unknown,
        },
    }
}

/// Whether a type's binary values hold type OIDs that may be a machine's own.
fn holds_oids(type_oid: u32, snapshot: &Snapshot) -> bool {
    (type_oid >= oid::FIRST_USER || matches!(type_oid, oid::RECORD | oid::RECORD_ARRAY))
        && !matches!(layout(type_oid, &snapshot.schema), Layout::Fixed | Layout::Text | Layout::Unknown)
}

struct Renumbering<'a> {
    snapshot: &'a Snapshot,
    machine: MachineId,
    to_home: bool,
}

impl Rewriter for Renumbering<'_> {
    fn layout(&self, type_oid: u32) -> Layout {
        if holds_oids(type_oid, self.snapshot) { layout(type_oid, &self.snapshot.schema) } else { Layout::Fixed }
    }

    fn retype(&self, type_oid: u32) -> (u32, u32) {
        if !self.to_home {
            return (self.snapshot.oid_on(self.machine, type_oid), type_oid);
        }
        let at_home = self.snapshot.oid_at_home(self.machine, type_oid);
        (at_home, at_home)
    }
}

impl Renumbering<'_> {
    /// It is as long as the original. There is none if that is malformed.
    fn copy(&self, value: &[u8], type_oid: u32) -> Option<BytesMut> {
        let mut copy = BytesMut::with_capacity(value.len());
        nested::rewrite(value, type_oid, self, &mut copy).ok().map(|()| copy)
    }
}

/// The columns of a result that need translating, each with its type.
#[derive(Default)]
pub struct Columns {
    types: Vec<(usize, u32)>,
    home: MachineId,
}

impl Columns {
    pub fn of(types: impl Iterator<Item = u32>, formats: Formats<'_>, snapshot: &Snapshot) -> Self {
        let types = types.enumerate().filter(|&(column, oid)| formats.is_binary(column) && holds_oids(oid, snapshot));
        Self { types: types.collect(), home: snapshot.map.home }
    }

    pub fn affect(&self, machine: MachineId) -> bool {
        machine != self.home && !self.types.is_empty()
    }

    pub fn translate(&self, row: &[u8], machine: MachineId, snapshot: &Snapshot) -> BytesMut {
        let mut copy = BytesMut::from(row);
        for &(column, type_oid) in &self.types {
            if let Some(Some(field)) = row::fields(row).nth(column)
                && let Some(new) = (Renumbering { snapshot, machine, to_home: true }).copy(field, type_oid)
            {
                let start = field.as_ptr().addr() - row.as_ptr().addr();
                copy[start..start + field.len()].copy_from_slice(&new);
            }
        }
        copy
    }
}

/// The parameter as the machine needs it, if that differs from what the client sent.
pub fn parameter(value: Value<'_>, type_oid: u32, machine: MachineId, snapshot: &Snapshot) -> Option<Vec<u8>> {
    let bytes =
        value.bytes.filter(|_| value.binary && machine != snapshot.map.home && holds_oids(type_oid, snapshot))?;
    Renumbering { snapshot, machine, to_home: false }.copy(bytes, type_oid).map(Vec::from)
}
