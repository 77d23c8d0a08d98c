//! Finding out whether rows that a statement meant to lock have left for other machines.

use bytes::Bytes;

use super::run::StatementRun;
use crate::backend::Own;
use crate::error::Result;
use crate::pause;
use crate::placement::{MachineId, MachineSet};
use crate::plan::Tables;
use crate::wire::array::ArrayBuilder;
use crate::wire::request::Value;
use crate::wire::{oid, row};

pub struct KeyCheck {
    tables: Bytes,
    snapshots: Vec<(MachineId, Bytes)>,
}

/// The rows that the machines gave for `Own::Mark`.
pub type Marks = Vec<(MachineId, Bytes)>;

impl KeyCheck {
    pub fn new(tables: &Tables, marks: &Marks) -> Self {
        let mut names = ArrayBuilder::new(oid::TEXT);
        tables.locks.iter().for_each(|name| names.push(Some(name.as_bytes())));
        let snapshot =
            |(machine, body): &(MachineId, Bytes)| Some((*machine, Bytes::copy_from_slice(row::fields(body).nth(2)??)));
        Self { tables: names.finish().freeze(), snapshots: marks.iter().filter_map(snapshot).collect() }
    }

    pub fn arguments(&self, machine: MachineId) -> [Value<'_>; 2] {
        let snapshot = self.snapshots.iter().find(|(own, _)| *own == machine).filter(|_| !pause::is_off("key-changes"));
        [Some(&self.tables[..]), snapshot.map(|(_, own)| &own[..])].map(|bytes| Value { bytes, binary: true })
    }
}

/// For a portal that has given its last row. It is too late to start over.
pub async fn check_key_changes(run: &mut StatementRun<'_>, check: &KeyCheck) -> Result<()> {
    let machines: MachineSet = check.snapshots.iter().map(|(machine, _)| *machine).collect();
    for (machine, conn) in run.txn.conns(machines) {
        conn.add_own(Own::CheckKeyChanges, &check.arguments(machine));
        conn.sync();
    }
    run.discard_replies(machines).await
}
