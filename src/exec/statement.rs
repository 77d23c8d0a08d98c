//! A client's statement, and one execution of it.

pub mod batches;
pub mod eligibility;
pub mod hot;
pub mod needs;
pub mod prepared;

use std::cell::RefCell;
use std::hash::{BuildHasher, Hash, RandomState};
use std::rc::Rc;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use smallvec::SmallVec;

use self::needs::Needs;
use super::context::Context;
use crate::catalog::Snapshot;
use crate::error::{Error, Result, code};
use crate::placement::{MachineId, MachineSet};
use crate::plan::Route;
use crate::sql::constant::Values;
use crate::sql::lex::{Kind, Lexer, Token};
use crate::sql::relative::may_be_relative;
use crate::wire::request::{Arguments, Object, Types, Value};
use crate::wire::response::{self, Field};
use crate::wire::{oid, tag};

#[derive(Clone)]
pub struct Statement {
    pub sql: Bytes,
    pub declared: Types,
    /// Set for a named statement, which is prepared on each connection that runs it.
    pub digest: Option<u128>,
    /// The proxy has prepared it, and leaves some parameters' types to the machine. That would keep them after DDL,
    /// so it is sent with a check which fails it when it is next planned.
    pub infers_types: bool,
    /// Each of these is kept with the id of the context that it holds in.
    pub description: RefCell<Option<(u64, Rc<Description>)>>,
    pub routed: RefCell<Option<(u64, Routed)>>,
}

/// With home's type OIDs.
#[derive(Debug, Default)]
pub struct Description {
    pub parameters: Vec<u32>,
    pub fields: Option<Vec<Field>>,
}

#[derive(Clone)]
pub struct Routed {
    pub plan: Rc<(Route, Needs)>,
    pub literals: SmallVec<[Token; 4]>,
}

#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub statement: &'a Statement,
    /// Absent in the simple protocol.
    pub arguments: Option<&'a Arguments>,
    /// What the client wants described. Only a query that came whole has its statement described here, and not apart.
    pub describe: Option<Object>,
    pub fetch: Fetch,
    /// Nothing follows it before the client's implicit transaction ends.
    pub last: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fetch {
    /// Bound, and not yet executed.
    Nothing,
    Rows(u32),
    All,
}

/// A call and all that was worked out about it.
pub struct Job<'a> {
    pub call: Call<'a>,
    pub context: &'a Context,
    pub route: &'a Route,
    pub needs: &'a Needs,
    pub values: Values<'a>,
    /// The machines must leave out the rows that they hold for a move and don't own.
    pub owned_only: bool,
    /// Set if a global index chose the machine, to the machines to ask if that choice can't be checked.
    pub fallback: Option<MachineSet>,
}

impl Job<'_> {
    /// A statement that names its row by a global index, or no sharded table, is no fan-out to its client.
    pub fn check_fan_out(&self, machines: MachineSet) -> Result<()> {
        let is_narrow = self.route.lookup.is_some() || !self.route.effects.touches_sharded();
        if is_narrow { Ok(()) } else { self.context.check_fan_out(machines) }
    }

    /// Whether one machine, sent the client's own bytes, does all of it.
    pub fn is_direct(&self, machines: MachineSet) -> bool {
        machines.len() <= 1 && !self.route.has_effects() && self.call.fetch != Fetch::Nothing
    }

    /// A statement that holds this query at these bytes, with what `keyway.key` has added to the query. Absent if that is nothing.
    pub fn confining(&self, outer: &Statement, query: std::ops::Range<usize>) -> Option<Statement> {
        let parts = [&outer.sql[..query.start], &self.call.statement.sql, &outer.sql[query.end..]];
        self.needs.confinement.as_ref().map(|_| outer.reworded(String::from_utf8_lossy(&parts.concat()).into_owned()))
    }

    /// Whether each machine can run the client's own text.
    pub fn runs_as_written(&self) -> bool {
        self.route.as_written && !self.owned_only
    }
}

/// Whether a literal may get its value when the statement is parsed, so that no other can share it.
pub(super) fn fixes_the_time(sql: &[u8]) -> bool {
    Lexer::new(sql, true).any(|token| token.kind == Kind::String && may_be_relative(&sql[token.range()]))
}

/// Keyed, so that no client can make its statement pass for another's.
pub fn digest_of(value: &impl std::hash::Hash) -> u128 {
    static KEYS: LazyLock<[RandomState; 2]> = LazyLock::new(Default::default);
    let [high, low] = KEYS.each_ref().map(|key| u128::from(key.hash_one(value)));
    high << 64 | low
}

impl Statement {
    pub fn unnamed(sql: Bytes, declared: Types) -> Self {
        let (description, routed) = Default::default();
        Self { sql, declared, digest: None, infers_types: false, description, routed }
    }

    pub fn named(sql: &[u8], declared: Types) -> Self {
        static SALTS: AtomicU64 = AtomicU64::new(1);
        let salt = if fixes_the_time(sql) { SALTS.fetch_add(1, Ordering::Relaxed) } else { 0 };
        Self {
            digest: Some(digest_of(&(sql, &declared, salt))),
            ..Self::unnamed(Bytes::copy_from_slice(sql), declared)
        }
    }

    pub fn size(&self) -> usize {
        let described = self.described().map_or(0, |description| description.size());
        size_of::<Self>() + self.sql.len() + described
    }

    pub fn described(&self) -> Option<Rc<Description>> {
        self.description.borrow().as_ref().map(|(_, description)| Rc::clone(description))
    }

    pub fn keep_description(&self, context: u64, description: Rc<Description>) -> Rc<Description> {
        Rc::clone(&self.description.borrow_mut().insert((context, description)).1)
    }

    pub fn described_in(&self, context: &Context) -> Option<Rc<Description>> {
        self.description.borrow().as_ref().filter(|(id, _)| *id == context.id).map(|(_, known)| Rc::clone(known))
    }

    /// Whether its parameters' types must be Postgres's own for its key to be read.
    pub fn routes_by_description(&self, route: &Route, arguments: &Arguments) -> bool {
        // Untyped, a parameter has the key's type only if it is text and has no other use.
        let is_unclear = |(index, value): (usize, Value<'_>)| {
            (value.binary || route.reuses_parameters)
                && self.declared.get(index).is_none_or(|&oid| oid == oid::UNSPECIFIED)
        };
        self.description.borrow().is_some() || arguments.values().enumerate().any(is_unclear)
    }

    pub fn values<'a>(
        &'a self,
        literals: &'a [Token],
        arguments: &'a Arguments,
        description: Option<&'a Description>,
        context: &Context,
    ) -> Values<'a> {
        let types = description.map_or(&self.declared[..], |known| &known.parameters);
        Values { sql: &self.sql, literals, standard_strings: context.standard_strings, arguments, types }
    }

    /// A statement inside this one, such as an EXPLAIN's.
    pub fn inner(&self, bytes: std::ops::Range<usize>) -> Self {
        let types =
            self.described().map_or_else(|| self.declared.clone(), |known| Types::from_slice(&known.parameters));
        Self::unnamed(self.sql.slice(bytes), types)
    }

    /// Other words for it, with the same parameters and columns.
    pub fn reworded(&self, sql: String) -> Self {
        Self { description: self.description.clone(), ..Self::unnamed(sql.into(), self.declared.clone()) }
    }

    pub fn text_key(&self, context: &Context) -> TextKey {
        TextKey { context: context.id, sql: self.sql.clone(), types: self.declared.clone() }
    }
}

impl TextKey {
    /// A key that doesn't keep the client's read buffer alive.
    pub fn owned(&self) -> Self {
        Self { sql: Bytes::copy_from_slice(&self.sql), ..self.clone() }
    }
}

impl Description {
    /// Takes in one of a machine's replies to a Describe.
    pub fn add(&mut self, tag: u8, body: &[u8], machine: MachineId, snapshot: &Snapshot) -> Result<()> {
        if tag == tag::PARAMETER_DESCRIPTION {
            self.parameters = response::read_parameter_types(body)?;
            self.parameters.iter_mut().for_each(|oid| *oid = snapshot.oid_at_home(machine, *oid));
        } else if tag == tag::ROW_DESCRIPTION {
            for field in self.fields.insert(Field::read_all(body)?).iter_mut().filter(|_| machine != snapshot.map.home)
            {
                field.type_oid = snapshot.oid_at_home(machine, field.type_oid);
                // On home, this machine's OID for the table would name another or none.
                (field.table, field.column) = (0, 0);
            }
        }
        Ok(())
    }

    pub fn size(&self) -> usize {
        self.parameters.len() * 4
            + self.fields.iter().flatten().map(|field| field.name.len() + size_of::<Field>()).sum::<usize>()
    }

    pub fn column_types(&self) -> impl Iterator<Item = u32> {
        self.fields.iter().flatten().map(|field| field.type_oid)
    }

    /// The errors that Postgres gives at Bind.
    pub fn check(&self, arguments: Option<&Arguments>) -> Result<()> {
        let (given, wanted) = (arguments.map_or(0, Arguments::count), self.parameters.len());
        match arguments {
            None if wanted > 0 => Err(Error::new(code::UNDEFINED_PARAMETER, "there is no parameter $1")),
            _ if given != wanted => Err(Error::protocol(format!(
                "bind message supplies {given} parameters, but prepared statement requires {wanted}"
            ))),
            _ => arguments.map_or(Ok(()), |arguments| arguments.results().check(self.column_types().count())),
        }
    }
}

impl Fetch {
    pub fn max_rows(self) -> u32 {
        if let Self::Rows(rows) = self { rows } else { 0 }
    }
}

/// One exact statement in one context.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct TextKey {
    pub context: u64,
    pub sql: Bytes,
    pub types: Types,
}
