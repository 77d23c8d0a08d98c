//! A client's statement, one execution of it, and what Postgres says of its types.

pub mod batches;

use std::cell::{Cell, RefCell};
use std::hash::{BuildHasher, RandomState};
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use smallvec::SmallVec;

use super::context::Context;
use super::query::read_batch::ReadBatches;
use super::stream::Cursor;
use super::utility::explain::route_fields;
use super::worker::TextKey;
use super::{Executor, failed_transaction, oids};
use crate::activity::Shape;
use crate::catalog::Snapshot;
use crate::cold::cold;
use crate::error::{Error, Result, code, field};
use crate::placement::schema::Trait;
use crate::placement::{HOME, MachineId, MachineSet};
use crate::plan::Route;
use crate::session::listen::channel_lists;
use crate::sql::command::{self, Command};
use crate::sql::constant::Values;
use crate::sql::lex::{Kind, Lexer, Token};
use crate::sql::names::Names;
use crate::sql::redact::redact;
use crate::sql::text::Text;
use crate::sql::{clocks, session};
use crate::txn::State;
use crate::wire::request::{self, Arguments, Object, Types, Value};
use crate::wire::response::{self, Field, Tag};
use crate::wire::{oid, tag};

pub struct Statement {
    pub sql: Bytes,
    pub declared: Types,
    /// Set for a named statement, which is prepared on each connection that runs it.
    pub digest: Option<u128>,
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

/// What a statement needs of its session. It is cached with the route.
pub struct Needs {
    pub shape: Arc<Shape>,
    pub reads_clock: bool,
    /// A default or a view of its does.
    pub hides_clock: bool,
    /// It calls `currval` or `lastval`, and none of the code that it runs does.
    pub recalls: bool,
    pub lists_channels: bool,
    pub names_unlogged: bool,
    pub names_a_write: bool,
    pub reads_no_setting: bool,
    /// Its latest run took long.
    pub is_slow: Cell<bool>,
    /// The query for what it drew, if it may draw.
    pub question: Option<Arc<str>>,
    /// Absent if it may not share a request.
    pub batches: Option<ReadBatches>,
    /// Roughly, with its route.
    pub size: usize,
}

impl Needs {
    pub fn of(text: &Text<'_>, names: Names<'_>, route: &Route) -> Self {
        let nextvals = &route.effects.conduct.nextvals;
        let shape = Shape::new(redact(text.sql.as_bytes(), text.standard_strings), route.effects.sharded.clone());
        Self {
            size: text.sql.len() + 64 * text.len() + shape.text.len(),
            shape,
            reads_clock: !session::clock_calls(text, names).is_empty(),
            hides_clock: !matches!(clocks::shown(text, names), Ok(None)),
            recalls: !nextvals.read_in_code && !session::last_value_calls(text, names).is_empty(),
            lists_channels: channel_lists(text).next().is_some(),
            names_unlogged: (0..text.len())
                .filter_map(|at| text.name(at))
                .any(|name| names.schema.relations_named(&name).iter().any(|table| table.has(Trait::Unlogged))),
            names_a_write: ["insert", "update", "delete", "merge"].into_iter().any(|verb| text.mentions(verb)),
            reads_no_setting: route.effects.tables.is_empty()
                && !route.effects.may_lock
                && !text.mentions("current_setting"),
            is_slow: Cell::new(false),
            question: (!nextvals.is_empty()).then(|| nextvals.query().into()),
            batches: ReadBatches::of(route, names.schema),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub statement: &'a Statement,
    /// Absent in the simple protocol.
    pub arguments: Option<&'a Arguments>,
    /// What the client wants described. Only an autocommit query has its statement described here, and not apart.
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

/// The session sends the tag, after any commit that the statement's success depends on.
pub enum Outcome {
    Done(Tag),
    Empty,
    Suspended(Box<Cursor>),
    /// Bound, with nothing started on any machine.
    Deferred,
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
    /// If a global index chose its machine, those to ask where it could not be noticed that the row has left.
    pub fallback: Option<MachineSet>,
}

impl Job<'_> {
    /// A statement that names its row by a global index, or no sharded table, is no fan-out to its client.
    pub fn check_fan_out(&self, machines: MachineSet) -> Result<()> {
        let is_narrow = self.route.lookup.is_some() || !self.route.effects.touches_sharded();
        if is_narrow { Ok(()) } else { self.context.check_fan_out(machines) }
    }

    /// Whether each machine can run the client's own text.
    pub fn runs_as_written(&self) -> bool {
        self.route.as_written && !self.owned_only
    }
}

/// Whether a literal may get its value when the statement is parsed, so that no other can share it.
fn fixes_the_time(sql: &[u8]) -> bool {
    let is_relative = |word: &[u8]| {
        ["now", "today", "tomorrow", "yesterday"].iter().any(|own| word.eq_ignore_ascii_case(own.as_bytes()))
    };
    let mut strings = Lexer::new(sql, true).filter(|token| token.kind == Kind::String);
    strings.any(|token| sql[token.range()].split(|byte| !byte.is_ascii_alphabetic()).any(is_relative))
}

impl Statement {
    pub fn unnamed(sql: Bytes, declared: Types) -> Self {
        Self { sql, declared, digest: None, description: RefCell::default(), routed: RefCell::default() }
    }

    pub fn named(sql: &[u8], declared: Types) -> Self {
        // Keyed, so that no client can make its statement pass for another's.
        static KEYS: LazyLock<[RandomState; 2]> = LazyLock::new(Default::default);
        static SALTS: AtomicU64 = AtomicU64::new(1);
        let salt = if fixes_the_time(sql) { SALTS.fetch_add(1, Ordering::Relaxed) } else { 0 };
        let [high, low] = KEYS.each_ref().map(|key| u128::from(key.hash_one((sql, &declared, salt))));
        Self { digest: Some(high << 64 | low), ..Self::unnamed(Bytes::copy_from_slice(sql), declared) }
    }

    pub fn size(&self) -> usize {
        let described = self.described().map_or(0, |description| description.size());
        size_of::<Self>() + self.sql.len() + described
    }

    pub fn described(&self) -> Option<Rc<Description>> {
        self.description.borrow().as_ref().map(|(_, description)| Rc::clone(description))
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
            for field in self.fields.insert(Field::read_all(body)?).iter_mut().filter(|_| machine != HOME) {
                field.type_oid = snapshot.oid_at_home(machine, field.type_oid);
                // On home, this machine's OID for the table would name another or none.
                (field.table, field.column) = (0, 0);
            }
        }
        Ok(())
    }

    fn size(&self) -> usize {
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

impl Executor {
    /// Has a machine check the statement, as a client's Parse does, and keeps what it says.
    pub async fn validate(&mut self, statement: &Statement) -> Result<Rc<Description>> {
        let (id, description) = self.describe_afresh(statement).await?;
        let description = Rc::new(description);
        *statement.description.borrow_mut() = Some((id, Rc::clone(&description)));
        Ok(description)
    }

    async fn describe_afresh(&mut self, statement: &Statement) -> Result<(u64, Description)> {
        let mut command = Command::Query;
        if !command::is_query(&statement.sql) {
            command = self.classify(&Text::from_bytes(&statement.sql, self.standard_strings())?)?;
        }
        if self.txn.state() == State::Failed && !command.ends_failure() {
            return Err(failed_transaction());
        }
        // Asking a machine would take its snapshot, ahead of SET TRANSACTION.
        if let Command::Empty
        | Command::Transaction(_)
        | Command::Set(_)
        | Command::Lock
        | Command::DiscardAll
        | Command::Listen(_)
        | Command::Prepare(_)
        | Command::Close(_)
        | Command::Fetch { moves: true, .. }
        | Command::Deallocate(_) = command
        {
            return Ok((0, Description { parameters: statement.declared.to_vec(), fields: None }));
        }
        let declared = || statement.declared.to_vec();
        let sql = match &command {
            Command::Execute(execute) => {
                let known = self.statements.get(execute.name.as_bytes()).ok().and_then(|named| named.described());
                let fields = known.and_then(|known| known.fields.clone());
                return Ok((0, Description { parameters: declared(), fields }));
            }
            Command::Fetch { name, .. } => {
                return Ok((0, Description { parameters: declared(), ..self.cursor_description(name).await? }));
            }
            Command::Explain(explain) if explain.route => &statement.sql[explain.statement.clone()],
            _ => &statement.sql[..],
        };
        let context = self.context().await?;
        self.take_due_snapshot().await?;
        let machine = self.join_any(&context).await?;
        let mut description = self.describe_on(machine, sql, &statement.declared, &context).await?;
        if matches!(command, Command::Explain(explain) if explain.route) {
            description.fields = Some(route_fields());
        }
        if self.txn.state() == State::Idle {
            self.txn.release();
        }
        Ok((context.id, description))
    }

    pub async fn describe_on(
        &mut self,
        machine: MachineId,
        sql: &[u8],
        types: &[u32],
        context: &Context,
    ) -> Result<Description> {
        let snapshot = &context.snapshot;
        let conn = self.txn.conn(machine)?;
        request::parse(conn.request(), b"", sql, &oids::on_machine(types, machine, snapshot));
        request::describe(conn.request(), Object::Statement, b"");
        conn.sync();
        self.read_description(machine, context).await
    }

    /// The reply to a Describe of a statement.
    pub async fn read_description(&mut self, machine: MachineId, context: &Context) -> Result<Description> {
        let mut description = Description::default();
        loop {
            let (_, frame) = self.next(MachineSet::only(machine)).await?;
            if frame.tag == tag::READY_FOR_QUERY {
                return Ok(description);
            }
            description.add(frame.tag, &frame.body, machine, &context.snapshot)?;
        }
    }

    /// The statement's description in this context, from a machine only if none is at hand.
    pub async fn description(&mut self, statement: &Statement, context: &Context) -> Result<Rc<Description>> {
        if let Some(description) = statement.described_in(context) {
            return Ok(description);
        }
        cold(|| self.describe_in(statement, context)).await
    }

    async fn describe_in(&mut self, statement: &Statement, context: &Context) -> Result<Rc<Description>> {
        let earlier = statement.described();
        // Once described, its parameters keep their types.
        let fixed = statement.inner(0..statement.sql.len());
        let key = fixed.text_key(context);
        let description = match self.worker.descriptions.get(&key) {
            Some(description) => description,
            None => {
                let (_, description) = cold(|| self.describe_afresh(&fixed)).await?;
                let size = key.sql.len() + description.size();
                self.worker.descriptions.insert(key.owned(), description, size)
            }
        };
        // The client would decode the new rows by the old description.
        if earlier.is_some_and(|earlier| !earlier.column_types().eq(description.column_types())) {
            let error = Error::new(code::NOT_SUPPORTED, "cached plan must not change result type");
            return Err(error.with(field::ROUTINE, "RevalidateCachedQuery"));
        }
        *statement.description.borrow_mut() = Some((context.id, Rc::clone(&description)));
        Ok(description)
    }
}
