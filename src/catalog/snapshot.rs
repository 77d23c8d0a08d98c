//! The cluster at one moment: its machines, its map and its schema. Never changed, only replaced.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use super::members::{Machine, Standing};
use super::moving::Moves;
use super::parse;
use super::roles::Roles;
use crate::error::Result;
use crate::placement::schema::Schema;
use crate::placement::{MachineId, ShardMap};
use crate::wire::oid::FIRST_USER;

#[derive(Clone)]
pub struct Snapshot {
    /// Unique in the process.
    pub version: u64,
    /// All that it shows had been committed by then.
    pub read_at: Instant,
    pub epoch: i64,
    pub map: ShardMap,
    pub moves: Moves,
    pub schema: Arc<Schema>,
    /// The same for snapshots that differ only in their maps and moves.
    pub schema_id: u64,
    pub machines: Vec<Machine>,
    pub roles: Arc<Roles>,
    pub(super) stamp: Stamp,
    /// By machine, as are the next.
    pub(super) types: Vec<Arc<UserTypes>>,
    translations: Arc<[Translation]>,
}

/// The part of a snapshot that moves change.
pub(super) struct Layout {
    pub stamp: Stamp,
    pub map: ShardMap,
    pub moves: Moves,
    pub machines: Vec<Machine>,
}

/// Home's counters, one of which moves with every change to the catalog or the schema.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Stamp {
    pub epoch: i64,
    pub revision: i64,
    pub schema_version: i64,
}

impl Stamp {
    pub fn has_same_schema(&self, other: &Self) -> bool {
        (self.revision, self.schema_version) == (other.revision, other.schema_version)
    }
}

/// One machine's types, as `keyway.user_types` gives them.
#[derive(Default)]
pub(super) struct UserTypes {
    /// The machine's own when these were read; none if it has never answered.
    pub schema_version: Option<i64>,
    /// A type's OID, and that of the array over it.
    pub by_name: HashMap<String, [u32; 2]>,
}

#[derive(Default)]
struct Translation {
    to_home: foldhash::HashMap<u32, u32>,
    from_home: foldhash::HashMap<u32, u32>,
}

impl Snapshot {
    pub(super) fn new(layout: Layout, schema: Schema, types: Vec<Arc<UserTypes>>, roles: Arc<Roles>) -> Self {
        let Layout { stamp, map, moves, machines } = layout;
        let translations = types.iter().map(|types| Translation::new(&schema, types)).collect();
        let (version, schema, epoch) = (next_version(), Arc::new(schema), stamp.epoch);
        let read_at = Instant::now();
        Self {
            version,
            read_at,
            epoch,
            map,
            moves,
            schema,
            schema_id: version,
            machines,
            roles,
            stamp,
            types,
            translations,
        }
    }

    pub(super) fn with_layout(&self, layout: Layout) -> Self {
        let Layout { stamp, map, moves, machines } = layout;
        Self {
            version: next_version(),
            read_at: Instant::now(),
            epoch: stamp.epoch,
            map,
            moves,
            machines,
            stamp,
            ..self.clone()
        }
    }

    pub fn home(&self) -> &Machine {
        &self.machines[self.map.home]
    }

    /// The members besides home, each with the version of the schema at which its types were read.
    pub(super) fn type_versions(&self) -> impl Iterator<Item = (&Machine, Option<i64>)> {
        let all = self.machines.iter().zip(self.types.iter().map(|types| types.schema_version));
        all.filter(|(machine, _)| machine.standing == Standing::Member && machine.id != self.home().id)
    }

    /// What `keyway.schema_version` gave there.
    pub fn schema_version_on(&self, machine: MachineId) -> i64 {
        self.types.get(machine).and_then(|own| own.schema_version).unwrap_or(self.stamp.schema_version)
    }

    /// The machines that may have transactions of this cluster.
    pub fn present(&self) -> impl Iterator<Item = &Machine> {
        self.machines.iter().filter(|machine| machine.standing != Standing::Gone)
    }

    /// The OID by which clients know a type that has `oid` on `machine`.
    pub fn oid_at_home(&self, machine: MachineId, oid: u32) -> u32 {
        translate(self.translations.get(machine).map(|known| &known.to_home), oid)
    }

    pub fn oid_on(&self, machine: MachineId, home_oid: u32) -> u32 {
        translate(self.translations.get(machine).map(|known| &known.from_home), home_oid)
    }

    /// The view from inside a transaction that has changed the schema, given what `keyway.describe`
    /// says in it on home and `keyway.user_types` on the other machines.
    pub fn with_uncommitted(&self, describe_json: &str, user_types_json: &[(MachineId, String)]) -> Result<Self> {
        let schema = Schema::new(parse(describe_json)?, Arc::clone(self.schema.builtin()));
        let mut types = self.types.clone();
        for (machine, json) in user_types_json {
            if let Some(known) = types.get_mut(*machine) {
                *known = Arc::new(UserTypes { schema_version: None, by_name: parse(json)? });
            }
        }
        let Self { stamp, map, moves, machines, roles, .. } = self.clone();
        Ok(Self::new(Layout { stamp, map, moves, machines }, schema, types, roles))
    }
}

fn next_version() -> u64 {
    static NEXT_VERSION: AtomicU64 = AtomicU64::new(1);
    NEXT_VERSION.fetch_add(1, Ordering::Relaxed)
}

fn translate(table: Option<&foldhash::HashMap<u32, u32>>, oid: u32) -> u32 {
    table.filter(|_| oid >= FIRST_USER).and_then(|table| table.get(&oid)).copied().unwrap_or(oid)
}

impl Translation {
    fn new(home: &Schema, machine: &UserTypes) -> Self {
        let mut translation = Self::default();
        for known in home.user_types() {
            let Some(&there) = machine.by_name.get(&known.name) else { continue };
            for (home_oid, oid) in [known.oid, known.array].into_iter().zip(there) {
                translation.to_home.insert(oid, home_oid);
                translation.from_home.insert(home_oid, oid);
            }
        }
        translation
    }
}
