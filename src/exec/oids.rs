//! Type OIDs inside binary values. Each machine numbers the user's types for itself; clients see home's.

use bytes::BytesMut;

use crate::catalog::Snapshot;
use crate::placement::schema::TypeForm;
use crate::placement::{HOME, MachineId};
use crate::wire::request::{Formats, Types, Value};
use crate::wire::{Reader, oid};

const MAX_NESTING: usize = 32;

pub(super) fn on_machine(types: &[u32], machine: MachineId, snapshot: &Snapshot) -> Types {
    types.iter().map(|&oid| snapshot.oid_on(machine, oid)).collect()
}

/// The form of a type whose binary values hold type OIDs that may be a machine's own.
fn container(type_oid: u32, snapshot: &Snapshot) -> Option<TypeForm> {
    match type_oid {
        oid::RECORD => Some(TypeForm::Composite),
        oid::RECORD_ARRAY => Some(TypeForm::Array),
        ..oid::FIRST_USER => None,
        _ => snapshot
            .schema
            .type_of(type_oid)
            .map(|known| known.form)
            .filter(|form| matches!(form, TypeForm::Array | TypeForm::Composite)),
    }
}

/// Rewrites the OIDs in a value whose type, as home knows it, is `type_oid`. Stops at what is malformed.
fn translate(value: &mut [u8], type_oid: u32, way: Way, snapshot: &Snapshot, depth: usize) -> Option<()> {
    let form = container(type_oid, snapshot).filter(|_| depth < MAX_NESTING)?;
    let word = |value: &[u8], at: usize| Reader(value.get(at..)?).u32().ok();
    let swap = |value: &mut [u8], at: usize| {
        let old = word(value, at)?;
        let (new, home) = match way {
            Way::ToHome(machine) => (snapshot.oid_at_home(machine, old), snapshot.oid_at_home(machine, old)),
            Way::FromHome(machine) => (snapshot.oid_on(machine, old), old),
        };
        value[at..at + 4].copy_from_slice(&new.to_be_bytes());
        Some(home)
    };
    let (element, mut at) = match form {
        TypeForm::Array => (Some(swap(value, 8)?), 12 + 8 * word(value, 0)? as usize),
        _ => (None, 4),
    };
    while at < value.len() {
        let member = element.or_else(|| swap(value, at).inspect(|_| at += 4))?;
        let length = Some(word(value, at)?).filter(|&length| length != u32::MAX).unwrap_or(0) as usize;
        translate(value.get_mut(at + 4..at + 4 + length)?, member, way, snapshot, depth + 1);
        at += 4 + length;
    }
    Some(())
}

#[derive(Clone, Copy)]
enum Way {
    ToHome(MachineId),
    FromHome(MachineId),
}

/// The columns of a result that need translating, each with its type.
#[derive(Default)]
pub struct Columns(Vec<(usize, u32)>);

impl Columns {
    pub fn of(types: impl Iterator<Item = u32>, formats: Formats<'_>, snapshot: &Snapshot) -> Self {
        let holds_oids =
            |&(column, oid): &(usize, u32)| formats.is_binary(column) && container(oid, snapshot).is_some();
        Self(types.enumerate().filter(holds_oids).collect())
    }

    pub fn affect(&self, machine: MachineId) -> bool {
        machine != HOME && !self.0.is_empty()
    }

    pub fn translate(&self, row: &[u8], machine: MachineId, snapshot: &Snapshot) -> BytesMut {
        let mut copy = BytesMut::from(row);
        for &(column, type_oid) in &self.0 {
            if let Some(Some(field)) = crate::wire::row::fields(row).nth(column) {
                let start = field.as_ptr().addr() - row.as_ptr().addr();
                translate(&mut copy[start..start + field.len()], type_oid, Way::ToHome(machine), snapshot, 0);
            }
        }
        copy
    }
}

/// The parameter as the machine needs it, if that differs from what the client sent.
pub(super) fn parameter(value: Value<'_>, type_oid: u32, machine: MachineId, snapshot: &Snapshot) -> Option<Vec<u8>> {
    container(type_oid, snapshot).filter(|_| value.binary && machine != HOME)?;
    let mut copy = value.bytes?.to_vec();
    translate(&mut copy, type_oid, Way::FromHome(machine), snapshot, 0);
    Some(copy)
}
