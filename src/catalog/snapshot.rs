//! The cluster at one moment: its machines, its map and its schema. Never changed, only replaced.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use itertools::Itertools;
use serde::Deserialize;

use super::members::{Machine, Standing};
use super::moving::Moves;
use super::parse;
use super::roles::Roles;
use crate::error::Result;
use crate::placement::schema::{Schema, TypeForm};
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
    translations: Arc<[OnceLock<Translation>]>,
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
    /// As in `Schema`.
    pub mark: Option<String>,
    by_name: foldhash::HashMap<Arc<str>, TypeOids>,
}

/// A type's OID, that of the array over it, and that of its relation.
type TypeOids = [u32; 3];

impl UserTypes {
    pub fn updated(&self, json: &str, schema_version: Option<i64>) -> Result<Self> {
        #[derive(Deserialize)]
        struct News {
            mark: String,
            scope: Option<foldhash::HashSet<u32>>,
            types: HashMap<String, TypeOids>,
        }
        let News { mark, scope, types } = parse(json)?;
        let mut by_name = self.by_name.clone();
        by_name.retain(|_, [.., relation]| scope.as_ref().is_some_and(|scope| !scope.contains(relation)));
        by_name.extend(types.into_iter().map(|(name, oids)| (name.into(), oids)));
        Ok(Self { schema_version, mark: Some(mark), by_name })
    }
}

#[derive(Default)]
struct Translation {
    to_home: foldhash::HashMap<u32, u32>,
    from_home: foldhash::HashMap<u32, u32>,
}

impl Snapshot {
    pub(super) fn new(layout: Layout, schema: Schema, types: Vec<Arc<UserTypes>>, roles: Arc<Roles>) -> Self {
        let Layout { stamp, map, moves, machines } = layout;
        let translations = types.iter().map(|_| OnceLock::new()).collect();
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

    pub fn home_first(&self) -> Vec<Machine> {
        self.present().cloned().sorted_by_key(|machine| machine.id != self.home().id).collect()
    }

    /// The OID by which clients know a type that has `oid` on `machine`.
    pub fn oid_at_home(&self, machine: MachineId, oid: u32) -> u32 {
        self.translation(machine, oid).and_then(|known| known.to_home.get(&oid)).copied().unwrap_or(oid)
    }

    pub fn oid_on(&self, machine: MachineId, home_oid: u32) -> u32 {
        self.translation(machine, home_oid)
            .and_then(|known| known.from_home.get(&home_oid))
            .copied()
            .unwrap_or(home_oid)
    }

    /// Whether a machine numbers the user's types as home does. Drivers seldom keep the types of tables' rows.
    pub fn has_same_type_oids(&self, machine: MachineId) -> bool {
        let mut own = self.schema.user_types().filter(|own| own.relation == 0 && !own.name.starts_with("keyway."));
        own.all(|own| {
            self.types[machine].by_name.get(&*own.name).is_some_and(|there| there[0] == own.oid)
                || own.form == TypeForm::Array
        })
    }

    /// None for one of Postgres's own types, so that most snapshots never need one.
    fn translation(&self, machine: MachineId, oid: u32) -> Option<&Translation> {
        let known = self.translations.get(machine).filter(|_| oid >= FIRST_USER)?;
        Some(known.get_or_init(|| Translation::new(&self.schema, &self.types[machine])))
    }

    /// The argument that has `keyway.user_types` give only what is new.
    pub fn types_mark(&self, machine: MachineId) -> Option<&str> {
        self.types.get(machine)?.mark.as_deref()
    }

    /// The view from inside a transaction that has changed the schema, given what `keyway.describe`
    /// says in it on home and `keyway.user_types` on the other machines.
    pub fn with_uncommitted(&self, describe_json: &str, user_types_json: &[(MachineId, String)]) -> Result<Self> {
        let schema = self.schema.updated(parse(describe_json)?);
        let mut types = self.types.clone();
        for (machine, json) in user_types_json {
            if let Some(known) = types.get_mut(*machine) {
                *known = Arc::new(known.updated(json, None)?);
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

impl Translation {
    fn new(home: &Schema, machine: &UserTypes) -> Self {
        let mut translation = Self::default();
        for known in home.user_types() {
            let Some(&there) = machine.by_name.get(&*known.name) else { continue };
            for (home_oid, oid) in [known.oid, known.array].into_iter().zip(there) {
                translation.to_home.insert(oid, home_oid);
                translation.from_home.insert(home_oid, oid);
            }
        }
        translation
    }
}
