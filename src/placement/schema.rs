//! The database's objects as the planner sees them. Read from home's `pg_catalog` as JSON.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};

use serde::Deserialize;

use super::samples::{Partition, samples};
use super::{KeyKind, Scheme};

#[derive(Debug, Default)]
pub struct Schema {
    /// Tells `keyway.describe` which changes this has.
    pub mark: String,
    /// By bare name; those of one name differ in schema.
    relations: HashMap<String, Vec<Arc<Relation>>>,
    column_names: OnceLock<HashSet<String>>,
    /// No cast, operator, domain or policy may have a side effect.
    pub acts_only_by_name: bool,
    pub has_probed_index: bool,
    pub has_reference_table: bool,
    /// The sequences that no table owns, and that only home has drawn from so far.
    pub free_sequences: Vec<String>,
    /// The sequences that soon start over.
    pub cycling_sequences: Vec<String>,
    /// The interleaved sequences of which a connection keeps several values.
    pub cached_sequences: Vec<String>,
    user: Definitions,
    builtin: Arc<Definitions>,
}

/// The JSON form of a set of objects.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Objects {
    pub mark: String,
    /// If given, these are only the relations with these OIDs, and their types. All else is as it was.
    pub scope: Option<foldhash::HashSet<u32>>,
    pub relations: Vec<Relation>,
    pub functions: Vec<Function>,
    pub operators: Vec<Function>,
    pub acts_only_by_name: Option<bool>,
    pub types: Vec<Type>,
    pub collations: Vec<Collation>,
}

/// Functions, types and collations, indexed. Postgres's own are loaded once and shared.
#[derive(Clone, Debug, Default)]
pub struct Definitions {
    functions: Arc<HashMap<String, Vec<Function>>>,
    types: HashMap<u32, Arc<Type>>,
    collations: Arc<HashMap<String, Collation>>,
}

#[derive(Debug, Deserialize)]
pub struct Relation {
    #[serde(default)]
    pub oid: u32,
    pub schema: String,
    pub name: String,
    pub placement: Placement,
    /// In `SELECT *` order.
    pub columns: Vec<Column>,
    /// Positions in `columns`.
    #[serde(default)]
    pub primary_key: Vec<usize>,
    /// Home's estimate of its own rows; negative when never analyzed.
    #[serde(default)]
    pub rows: f64,
    /// Features that a rewritten statement would treat differently.
    #[serde(default)]
    pub traits: Vec<Trait>,
    /// The same for a table and its partitions or children.
    #[serde(default)]
    pub family: u32,
    pub partition: Option<Partition>,
    /// For a reference table, the families of the sharded tables whose foreign keys point to it.
    #[serde(default)]
    pub sharded_children: Vec<u32>,
    /// The names of its triggers' functions.
    #[serde(default)]
    pub triggers: Vec<String>,
    /// The triggers that a write to it may fire, its own among them.
    #[serde(default)]
    pub fires: Vec<Trigger>,
    #[serde(default)]
    pub evaluates: Vec<Evaluated>,
    /// The names of the other tables in its rewrite rules.
    #[serde(default)]
    pub rewritten_to: Vec<String>,
    /// Rows that clash under these may be on different machines.
    #[serde(default)]
    pub unique_without_key: Vec<UniqueIndex>,
    /// The column whose values end in their rows' shards.
    pub id_column: Option<usize>,
    #[serde(default)]
    pub global_indexes: Vec<GlobalIndex>,
    /// Its own and its children's.
    #[serde(default)]
    pub probed: Vec<ProbedIndex>,
    #[serde(default)]
    pub sets_off: Vec<RemoteCheck>,
    /// The names of the foreign keys from it and to it whose two rows may be on different machines.
    #[serde(default)]
    pub remote_references: Vec<String>,
    /// Of a sharded table.
    #[serde(default)]
    pub policies: Vec<Policy>,
    /// For a sequence, the name that the machines report it by.
    pub sequence: Option<String>,
}

/// A unique index without the shard key. Values that no default has drawn are looked for on the other machines.
#[derive(Debug, Deserialize)]
pub struct ProbedIndex {
    /// All that its entries depend on.
    pub columns: Vec<String>,
    /// Those whose defaults never repeat.
    pub drawn: Vec<String>,
}

#[derive(Debug, Deserialize)]
pub struct Policy {
    pub name: String,
    pub command: PolicyCommand,
    pub is_permissive: bool,
    /// Empty for PUBLIC.
    pub roles: Vec<String>,
    /// Both are SQL.
    pub using: Option<String>,
    pub check: Option<String>,
    pub reads_sharded: bool,
}

/// As in `pg_policy`.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
pub enum PolicyCommand {
    #[serde(rename = "*")]
    All,
    #[serde(rename = "r")]
    Select,
    #[serde(rename = "a")]
    Insert,
    #[serde(rename = "w")]
    Update,
    #[serde(rename = "d")]
    Delete,
}

/// Work on other machines that a write may need, for its own table or for one that it leads to.
#[derive(Debug, Deserialize)]
pub struct RemoteCheck {
    pub on: Event,
    pub kind: CheckKind,
    /// Of the table that an action changes.
    pub family: u32,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum CheckKind {
    Unique,
    Reference,
    /// A foreign key's, such as CASCADE.
    Action,
}

#[derive(Debug, Deserialize)]
pub struct GlobalIndex {
    pub id: u32,
    pub column: usize,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Trigger {
    /// The write that sets it off, which may be to another table.
    pub on: Event,
    pub table: QualifiedName,
    pub function: QualifiedName,
    #[serde(default)]
    pub is_deferrable: bool,
    /// It is a sharded table's, and fires once for a statement other than TRUNCATE.
    #[serde(default)]
    pub is_statement: bool,
}

/// What a write may run besides triggers, such as a check's function, on its own table or on another.
#[derive(Debug, Deserialize)]
pub struct Evaluated {
    pub on: Event,
    /// Enough SQL to name it.
    pub code: String,
    /// Of the table that it belongs to.
    pub is_sharded: bool,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum Event {
    Insert,
    Update,
    Delete,
    Truncate,
    /// A read too.
    Use,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Eq)]
pub struct QualifiedName {
    pub schema: String,
    pub name: String,
}

#[derive(Debug, Deserialize)]
pub struct UniqueIndex {
    pub name: String,
    /// Without its expressions.
    pub columns: Vec<usize>,
    /// A duplicate on another machine would be noticed.
    pub is_exact: bool,
}

#[derive(Debug, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Placement {
    /// Also materialized views, sequences and foreign tables.
    Plain,
    Reference,
    /// The key is positions in `columns`.
    Sharded {
        key: Vec<usize>,
        scheme: Arc<Scheme>,
    },
    /// The query, with every name outside `pg_catalog` qualified.
    View {
        definition: String,
    },
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum Trait {
    RowSecurity,
    /// The user's own, as are the next; on the table or any partition of it.
    RowTriggers,
    /// It has a foreign key to its own rows.
    PointsToItself,
    /// It has a foreign key that is NOT VALID.
    MayHaveOrphans,
    /// Rewrite rules other than a view's own.
    Rules,
    /// Another table's foreign key points at it.
    Referenced,
    /// One of those foreign keys has an action that changes rows.
    Cascades,
    /// It has children that are not partitions.
    Inherited,
    /// A view, a rule or a foreign key's action may carry a write on to a reference table.
    ReachesReference,
    /// It has a global index, or a foreign key's action may carry a write on to a table that has.
    ReachesIndex,
    SecurityInvoker,
    SecurityBarrier,
    CheckOption,
    /// It is about to get another rule.
    Held,
    /// Some role has rights to only some of its columns.
    ColumnGrants,
    /// It configures an extension whose functions read each machine's own copy.
    Configuration,
    /// No replica has its rows.
    Unlogged,
    /// These three are as in `Schema`'s lists of sequences.
    Free,
    Cycles,
    Cached,
}

#[derive(Debug, Deserialize)]
pub struct Column {
    pub name: String,
    pub type_oid: u32,
    /// Set when equality on this column is equality of keys: an integer, a uuid, a date, a timestamp,
    /// or text with a deterministic collation, or a domain over one.
    pub key_kind: Option<KeyKind>,
    /// Of such text, for `Schema::collation`.
    pub collation: Option<String>,
    /// Of such text, if it is `varchar(n)`.
    pub max_length: Option<u32>,
    /// SQL for the value that an INSERT gives the column when it is left out; its domain's if it
    /// has none of its own.
    pub default: Option<String>,
    pub generated: Option<Generated>,
    /// An identity column's, as in `Relation::sequence`.
    pub sequence: Option<String>,
    /// A foreign key points at it.
    #[serde(default)]
    pub is_referenced: bool,
    /// A change to it needs a check on other machines.
    #[serde(default)]
    pub is_checked: bool,
    #[serde(default)]
    pub is_nullable: bool,
    /// Sharded rows with one value in columns that agree in this have one key.
    pub identifies: Option<String>,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum Generated {
    IdentityAlways,
    IdentityByDefault,
    Expression,
}

/// One overload. The planner assumes the worst of those that it can't rule out.
#[derive(Debug, Deserialize)]
pub struct Function {
    pub schema: String,
    pub name: String,
    #[serde(default)]
    pub aggregate: bool,
    #[serde(default)]
    pub volatile: bool,
    #[serde(default)]
    pub returns_set: bool,
    /// Names of the columns that it gives in FROM: its OUT parameters or its result type's
    /// attributes. Empty for an unnamed scalar; absent when they depend on the call.
    pub columns: Option<Vec<String>>,
    /// The code that a call may run, outside extensions and C.
    pub source: Option<String>,
    #[serde(default)]
    pub routine: Routine,
    /// The types of its arguments, if every call passes just these.
    pub takes: Option<Vec<u32>>,
    pub unread: Option<Unread>,
    pub reach: Option<Reach>,
    /// The body of such a function, unless it is in C. It shows what the function may do, and proves nothing.
    pub unread_source: Option<String>,
}

/// What a function in C or of an extension may do.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum Unread {
    /// Whatever SQL can.
    Acts,
    /// It may also leave something in its backend's memory.
    KeepsState,
}

/// Which of the user's tables such a function in C could use.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum Reach {
    /// Those in the text that it is passed.
    NamedTables,
    AnyTable,
}

/// What routing a call takes. Empty for a function with no source, unless it is a trigger's.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Routine {
    /// Those that a call passes.
    pub arguments: Vec<Argument>,
    /// The fewest and the most that it may pass.
    pub arity: (usize, usize),
    /// The table whose row is its first argument.
    pub row_type: Option<String>,
    /// It is in SQL or PL/pgSQL.
    pub is_sql: bool,
    /// From its SET clause.
    pub search_path: Option<String>,
    pub custom_settings: Vec<String>,
    /// The argument that it is declared to keep to, by name or as `$n`; `new` for a trigger's row.
    pub rule: Option<String>,
    pub query: Option<SqlQuery>,
}

/// The body of a function in SQL that runs with its caller's rights and settings. Types are given by their names.
#[derive(Debug, Deserialize)]
pub struct SqlQuery {
    pub body: String,
    pub arguments: Vec<String>,
    pub results: Vec<String>,
    /// Its result is of a row type.
    pub gives_rows: bool,
    pub is_strict: bool,
}

#[derive(Debug, Deserialize)]
pub struct Argument {
    /// Empty if it has none.
    pub name: String,
    /// Its `$n` in the body.
    pub number: Option<usize>,
    pub key_kind: Option<KeyKind>,
}

#[derive(Debug, Deserialize)]
pub struct Type {
    pub oid: u32,
    /// Qualified and quoted, as in `pg_catalog.int4` or `public."Mood"`.
    pub name: String,
    /// The OID of the array type over it, or 0.
    #[serde(default)]
    pub array: u32,
    /// The relation whose row it is, or an array of them; else 0.
    #[serde(default)]
    pub relation: u32,
    pub form: TypeForm,
    /// Of a composite type that is no relation's.
    #[serde(default)]
    pub fields: Vec<String>,
    #[serde(default)]
    pub collatable: bool,
    pub holds: Option<Holds>,
}

/// What a value of an enum, a domain, a range or a multirange is made of, and of which type.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum Holds {
    Label,
    Base(u32),
    Bounds(u32),
    Ranges(u32),
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum TypeForm {
    /// A base, enum or built-in range type with binary send and receive functions, whose binary
    /// form means the same on every machine (so not `regclass` and its kin).
    Scalar,
    Array,
    Composite,
    Pseudo,
    Other,
}

#[derive(Debug, Deserialize)]
pub struct Collation {
    /// Qualified and quoted.
    pub name: String,
    /// Whether it orders UTF-8 text as its bytes.
    #[serde(default)]
    pub bytewise: bool,
    #[serde(default)]
    pub deterministic: bool,
}

impl From<Objects> for Definitions {
    fn from(objects: Objects) -> Self {
        let mut functions: HashMap<String, Vec<Function>> = HashMap::new();
        for function in objects.functions.into_iter().chain(objects.operators) {
            functions.entry(function.name.clone()).or_default().push(function);
        }
        Self {
            functions: Arc::new(functions),
            types: objects.types.into_iter().map(|item| (item.oid, Arc::new(item))).collect(),
            collations: Arc::new(objects.collations.into_iter().map(|item| (item.name.clone(), item)).collect()),
        }
    }
}

impl Schema {
    pub fn new(user: Objects, builtin: Arc<Definitions>) -> Self {
        Self { builtin, ..Self::default() }.updated(user)
    }

    /// With these objects in place of those in their scope.
    pub fn updated(&self, mut objects: Objects) -> Self {
        let mut all: Vec<_> = std::mem::take(&mut objects.relations).into_iter().map(Arc::new).collect();
        let mark = std::mem::take(&mut objects.mark);
        let acts_only_by_name = objects.acts_only_by_name.unwrap_or(self.acts_only_by_name);
        let user = match objects.scope.take() {
            None => objects.into(),
            Some(scope) => {
                all.extend(self.relations().filter(|own| !scope.contains(&own.oid)).cloned());
                let mut user = self.user.clone();
                user.types.retain(|_, own| !scope.contains(&own.relation));
                user.types.extend(Definitions::from(objects).types);
                user
            }
        };
        let sequences =
            |wanted| all.iter().filter(|own| own.has(wanted)).flat_map(|own| own.sequence.clone()).collect();
        let mut schema = Self {
            mark,
            relations: HashMap::with_capacity(all.len()),
            column_names: OnceLock::new(),
            acts_only_by_name,
            has_probed_index: all.iter().any(|own| !own.probed.is_empty()),
            has_reference_table: all.iter().any(|own| own.placement == Placement::Reference),
            free_sequences: sequences(Trait::Free),
            cycling_sequences: sequences(Trait::Cycles),
            cached_sequences: sequences(Trait::Cached),
            user,
            builtin: Arc::clone(&self.builtin),
        };
        for relation in all {
            schema.relations.entry(relation.name.clone()).or_default().push(relation);
        }
        schema
    }

    pub fn relations(&self) -> impl Iterator<Item = &Arc<Relation>> {
        self.relations.values().flatten()
    }

    /// Tells `keyway.describe` which partitions can stand for their siblings.
    pub fn partition_samples(&self) -> String {
        samples(self.relations().filter_map(|own| Some((own.oid, own.partition?))))
    }

    /// The relations of this name, in any schema.
    pub fn relations_named(&self, name: &str) -> &[Arc<Relation>] {
        self.relations.get(name).map_or(&[], Vec::as_slice)
    }

    pub fn has_held_table(&self) -> bool {
        self.relations().any(|relation| relation.has(Trait::Held))
    }

    pub fn has_column(&self, name: &str) -> bool {
        let names = || self.relations().flat_map(|own| &own.columns).map(|column| column.name.clone()).collect();
        self.column_names.get_or_init(names).contains(name)
    }

    pub fn relation(&self, schema: &str, name: &str) -> Option<&Arc<Relation>> {
        self.relations_named(name).iter().find(|relation| relation.schema == schema)
    }

    pub fn functions_named<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a Function> + use<'a> {
        [&self.user, &*self.builtin].map(|known| known.functions.get(name)).into_iter().flatten().flatten()
    }

    pub fn trigger_function(&self, trigger: &Trigger) -> Option<&Function> {
        let QualifiedName { schema, name } = &trigger.function;
        self.functions_named(name).find(|function| function.schema == *schema && function.routine.arguments.is_empty())
    }

    pub fn type_of(&self, oid: u32) -> Option<&Type> {
        self.builtin.types.get(&oid).or_else(|| self.user.types.get(&oid)).map(Arc::as_ref)
    }

    pub fn user_types(&self) -> impl Iterator<Item = &Type> {
        self.user.types.values().map(Arc::as_ref)
    }

    /// By the name that `pg_collation_for` gives. A user's own is found only if that is qualified.
    pub fn collation(&self, name: &str) -> Option<&Collation> {
        self.builtin.collations.get(&format!("pg_catalog.{name}")).or_else(|| self.user.collations.get(name))
    }
}

impl Relation {
    pub fn has(&self, wanted: Trait) -> bool {
        self.traits.contains(&wanted)
    }

    /// The positions of the shard key's columns.
    pub fn key(&self) -> Option<(&[usize], &Arc<Scheme>)> {
        if let Placement::Sharded { key, scheme } = &self.placement { Some((key, scheme)) } else { None }
    }

    /// The position and kind of a shard key that is one hashed column. Only such a key can route a function.
    pub fn hashed_key(&self) -> Option<(usize, KeyKind)> {
        self.key().and_then(|(key, scheme)| Some((*key.first()?, scheme.hashed()?)))
    }

    /// All that a write to it may fire, but its own statement-level ones if they are `fired_apart`.
    pub fn triggers_on_machines(&self, fired_apart: Option<u32>) -> impl Iterator<Item = &Trigger> {
        let is_own =
            |own: &Trigger| own.is_statement && (&own.table.schema, &own.table.name) == (&self.schema, &self.name);
        self.fires.iter().filter(move |own| !(fired_apart == Some(self.oid) && is_own(own)))
    }

    pub fn has_null_keys(&self) -> bool {
        self.key()
            .is_some_and(|(key, scheme)| scheme.takes_nulls() && key.iter().any(|&at| self.columns[at].is_nullable))
    }

    /// Which part of its shard key the column of this name is.
    pub fn key_part(&self, name: &str) -> Option<usize> {
        self.key()?.0.iter().position(|&at| self.columns[at].name == name)
    }

    /// The columns that its guards read.
    pub fn guarded_columns(&self) -> impl Iterator<Item = usize> {
        let key = self.key().into_iter().flat_map(|(key, _)| key).copied();
        key.chain(self.id_column).chain(self.global_indexes.iter().map(|index| index.column))
    }
}
