//! The extended protocol.
//!
//! Which machine a statement needs is known only at Bind, so the usual run of Parse, Bind, Describe,
//! Execute and Sync is held until it is whole, and goes to that machine as one request. Any other
//! message first *settles* what is held, so that replies and errors keep their order.

use std::rc::Rc;

use bytes::Bytes;

use super::Session;
use super::command::execute;
use super::describe::describe_statement;
use super::state::SavepointEnd;
use crate::cold::cold;
use crate::error::{Error, Result, code};
use crate::exec::{Call, Cursor, Description, Fetch, Outcome, Output, Statement, close_portal, resume};
use crate::sql::command::{self, Command, Motion};
use crate::sql::text::Text;
use crate::txn::State;
use crate::wire::request::{Arguments, Bind, Object, Parse, Types};
use crate::wire::response::{self, Tag};
use crate::wire::{Reader, tag};

pub(super) enum Pending {
    Nothing,
    /// The unnamed statement, which no machine has seen.
    Parse,
    /// A portal, and perhaps the unnamed statement before it.
    Bind {
        portal: Bytes,
        describe: bool,
    },
}

pub(super) struct Portal {
    statement: Rc<Statement>,
    arguments: Arguments,
    /// It ends with this transaction.
    transaction: u64,
    /// How many savepoints it lies within.
    depth: usize,
    progress: Progress,
}

enum Progress {
    Unstarted,
    Open(Box<Cursor>),
    Done(Tag),
}

impl Portal {
    fn size(&self, name: &[u8]) -> usize {
        size_of::<Self>() + name.len() + self.arguments.size() + self.statement.sql.len()
    }

    fn call(&self, describe: Option<Object>, fetch: Fetch, last: bool) -> Call<'_> {
        Call { statement: &self.statement, arguments: Some(&self.arguments), describe, fetch, last }
    }
}

fn quoted(name: &[u8]) -> String {
    format!("\"{}\"", String::from_utf8_lossy(name))
}

impl Session {
    pub(super) async fn extended(&mut self, tag: u8, body: Bytes) -> Result<()> {
        self.start_clock();
        match tag {
            tag::PARSE => self.parse(body).await,
            tag::BIND => self.bind(body).await,
            tag::EXECUTE => self.execute(body).await,
            tag::DESCRIBE => match (Object::read(&body), &mut self.pending) {
                (Ok((Object::Portal, name)), Pending::Bind { portal, describe: describe @ false })
                    if portal == name =>
                {
                    *describe = true;
                    Ok(())
                }
                _ => cold(|| self.describe(body)).await,
            },
            tag::CLOSE => cold(|| self.close_object(&body)).await,
            _ => self.settle().await,
        }
    }

    pub(super) async fn sync(&mut self) -> Result<()> {
        self.start_clock();
        self.settle().await?;
        self.end_batch().await
    }

    pub(super) async fn settle(&mut self) -> Result<()> {
        match std::mem::replace(&mut self.pending, Pending::Nothing) {
            Pending::Nothing => {}
            Pending::Parse => {
                let statement = self.statement_named(b"")?;
                cold(|| self.validate(&statement)).await?;
                self.client.acknowledge();
            }
            Pending::Bind { portal, describe } => {
                cold(|| self.run_portal(&portal, describe, Fetch::Nothing, false)).await?
            }
        }
        Ok(())
    }

    async fn validate(&mut self, statement: &Statement) -> Result<Rc<Description>> {
        let (run, state) = &mut self.run();
        describe_statement(run, state, statement).await
    }

    async fn description_of(&mut self, statement: &Statement) -> Result<Rc<Description>> {
        if let Some(description) = statement.described() { Ok(description) } else { self.validate(statement).await }
    }

    pub(super) fn statement_named(&self, name: &[u8]) -> Result<Rc<Statement>> {
        if !name.is_empty() {
            return self.state.statements.get(name);
        }
        let missing = || Error::new(code::UNKNOWN_STATEMENT, "unnamed prepared statement does not exist");
        self.unnamed_statement.clone().ok_or_else(missing)
    }

    pub(super) fn drop_portals(&mut self) {
        (self.unnamed_portal, self.portal_bytes) = (None, 0);
        if !self.portals.is_empty() {
            self.portals = Default::default();
        }
    }

    /// The machines have closed their own portals.
    #[cold]
    pub(super) fn follow_savepoint(&mut self, end: SavepointEnd) {
        match end {
            SavepointEnd::Released(left) => {
                let portals = self.portals.values_mut().chain(&mut self.unnamed_portal);
                portals.for_each(|portal| portal.depth = portal.depth.min(left));
            }
            SavepointEnd::Undone(left) => {
                self.unnamed_portal.take_if(|portal| portal.depth >= left);
                let undone = self.portals.extract_if(|_, portal| portal.depth >= left);
                self.portal_bytes -= undone.map(|(name, portal)| portal.size(&name)).sum::<usize>();
            }
        }
    }

    fn has_named_portal(&self, name: &[u8]) -> bool {
        self.portals.get(name).is_some_and(|portal| portal.transaction == self.txn.serial)
    }

    fn take_portal(&mut self, name: &[u8]) -> Result<Portal> {
        let portal = match name {
            [] => self.unnamed_portal.take(),
            _ => self.portals.remove(name).inspect(|portal| self.portal_bytes -= portal.size(name)),
        };
        let current = portal.filter(|portal| portal.transaction == self.txn.serial);
        current.ok_or_else(|| Error::new(code::UNKNOWN_PORTAL, format!("portal {} does not exist", quoted(name))))
    }

    fn keep_portal(&mut self, name: &[u8], portal: Portal) {
        if name.is_empty() {
            self.unnamed_portal = Some(portal);
        } else {
            self.portal_bytes += portal.size(name);
            self.portals.insert(Bytes::copy_from_slice(name), portal);
        }
    }

    pub(super) fn close_portal(&mut self, name: &[u8]) {
        let exists = if name.is_empty() { self.unnamed_portal.is_some() } else { self.portals.contains_key(name) };
        if exists && let Ok(Portal { progress: Progress::Open(cursor), .. }) = self.take_portal(name) {
            close_portal(&mut self.txn, &cursor);
        }
    }

    async fn parse(&mut self, body: Bytes) -> Result<()> {
        self.settle().await?;
        let Parse { name, sql, types } = Parse::read(&body)?;
        if name.is_empty() {
            self.hold_parse(sql, types);
            return Ok(());
        }
        let statement = Statement::named(&sql, types);
        cold(|| self.validate(&statement)).await?;
        let (portal_bytes, (run, state)) = (self.portal_bytes, &mut self.run());
        state.statements.add(run, &name, statement, portal_bytes)?;
        run.client.send(tag::PARSE_COMPLETE, &[]);
        Ok(())
    }

    pub(super) fn hold_parse(&mut self, sql: Bytes, types: Types) {
        self.unnamed_statement = Some(Rc::new(Statement::unnamed(sql, types)));
        (self.pending, self.client.owes_parse) = (Pending::Parse, true);
    }

    async fn bind(&mut self, body: Bytes) -> Result<()> {
        let bind = Bind::read(&body);
        if !(matches!(self.pending, Pending::Parse)
            && bind.as_ref().is_ok_and(|bind| bind.statement.is_empty() && bind.portal.is_empty()))
        {
            self.settle().await?;
        }
        let Bind { portal: name, statement, mut arguments } = bind?;
        let statement = self.statement_named(&statement)?;
        if !name.is_empty() {
            if self.has_named_portal(&name) || self.state.cursors.contains(&name) {
                return Err(Error::new(code::DUPLICATE_PORTAL, format!("cursor {} already exists", quoted(&name))));
            }
            let bytes = self.state.statements.bytes + self.portal_bytes + body.len() + statement.sql.len();
            self.run().0.check_session_size(bytes)?;
            // A slice would keep the whole read buffer alive for as long as the portal lives.
            arguments = arguments.owned();
        }
        self.close_portal(&name);
        let (transaction, depth) = (self.txn.serial, self.txn.depth());
        self.keep_portal(&name, Portal { statement, arguments, transaction, depth, progress: Progress::Unstarted });
        (self.pending, self.client.owes_bind) = (Pending::Bind { portal: name, describe: false }, true);
        Ok(())
    }

    async fn describe(&mut self, body: Bytes) -> Result<()> {
        self.settle().await?;
        let (object, name) = Object::read(&body)?;
        let (statement, arguments) = match object {
            Object::Statement => (self.statement_named(name)?, None),
            Object::Portal => {
                let portal = match self.take_portal(name) {
                    Ok(portal) => portal,
                    Err(missing) => {
                        let (run, state) = &mut self.run();
                        return state.cursors.describe(run, name).await?.then_some(()).ok_or(missing);
                    }
                };
                let found = (Rc::clone(&portal.statement), Some(portal.arguments.clone()));
                self.keep_portal(name, portal);
                found
            }
        };
        let description = self.description_of(&statement).await?;
        if object == Object::Statement {
            response::parameter_description(&mut self.client.link.output, &description.parameters);
        }
        let formats = arguments.as_ref().map(Arguments::results).unwrap_or_default();
        self.client.owe_description(description.fields.as_deref(), formats);
        self.client.acknowledge();
        Ok(())
    }

    async fn close_object(&mut self, body: &[u8]) -> Result<()> {
        self.settle().await?;
        match Object::read(body)? {
            (Object::Statement, []) => self.unnamed_statement = None,
            (Object::Statement, name) => self.state.statements.remove(name),
            (Object::Portal, name) if self.state.cursors.contains(name) && self.txn.state() != State::Failed => {
                let (run, state) = &mut self.run();
                state.cursors.close(run, &String::from_utf8_lossy(name)).await?;
            }
            (Object::Portal, name) => self.close_portal(name),
        }
        self.client.send(tag::CLOSE_COMPLETE, &[]);
        Ok(())
    }

    async fn execute(&mut self, body: Bytes) -> Result<()> {
        let mut reader = Reader(&body);
        let request = reader.string().and_then(|name| Ok((name, reader.u32()? as i32)));
        let describe = match (&self.pending, &request) {
            (Pending::Bind { portal, describe }, Ok((name, _))) if portal == name => *describe,
            _ => self.settle().await.map(|()| false)?,
        };
        let (name, max_rows) = request?;
        self.pending = Pending::Nothing;
        let fetch = if max_rows > 0 { Fetch::Rows(max_rows as u32) } else { Fetch::All };
        let last = self.client.take_sync().await?;
        self.run_portal(name, describe, fetch, last).await
    }

    /// SQL can name a portal as a cursor, as asyncpg does to skip rows. Gives `None` for any other statement.
    pub(super) async fn move_portal(&mut self, sql: &[u8]) -> Result<Option<Tag>> {
        let text = (!command::is_query(sql)).then(|| Text::from_bytes(sql, self.state.settings.standard_strings()));
        let Some(Ok(Command::Fetch { name, motion, moves })) = text.map(|text| command::classify(&text?)) else {
            return Ok(None);
        };
        if !self.has_named_portal(name.as_bytes()) {
            return Ok(None);
        }
        let (Motion::Rows(rows @ 1..), true) = (motion, moves) else {
            return Err(Error::refusal("SQL can only MOVE a driver's portal forward", "Use DECLARE, or a row limit."));
        };
        let fetch = i32::try_from(rows).map_or(Fetch::All, |rows| Fetch::Rows(rows as u32));
        let mut portal = self.take_portal(name.as_bytes())?;
        let outcome = {
            let (run, state) = &mut self.run();
            run.output = Output::Nowhere;
            match std::mem::replace(&mut portal.progress, Progress::Unstarted) {
                Progress::Unstarted => execute(run, state, portal.call(None, fetch, false)).await,
                Progress::Open(cursor) => resume(run, cursor, fetch).await,
                Progress::Done(_) => Ok(Outcome::Empty),
            }
        };
        let count;
        (count, portal.progress) = match outcome? {
            Outcome::Suspended(cursor) => (rows as u64, Progress::Open(cursor)),
            Outcome::Done(tag) => (tag.rows(), Progress::Done(tag)),
            Outcome::Empty | Outcome::Deferred => (0, Progress::Done(Tag::counted("SELECT", 0))),
        };
        self.keep_portal(name.as_bytes(), portal);
        Ok(Some(Tag::counted("MOVE", count)))
    }

    /// Postgres runs a finished portal again, for no more rows, if it is of a kind that gives any.
    async fn run_again(&mut self, name: &[u8], statement: &Statement, tag: &Tag) -> Result<Tag> {
        let description = self.description_of(statement).await?;
        match tag.split() {
            _ if description.fields.is_none() => {
                Err(Error::new(code::WRONG_STATE, format!("portal {} cannot be run", quoted(name))))
            }
            Some((verb, _)) => Ok(Tag::counted(verb, 0)),
            None => Ok(tag.clone()),
        }
    }

    async fn run_portal(&mut self, name: &[u8], describe: bool, fetch: Fetch, last: bool) -> Result<()> {
        let mut portal = self.take_portal(name)?;
        let outcome = match std::mem::replace(&mut portal.progress, Progress::Unstarted) {
            Progress::Unstarted => {
                self.execute_call(portal.call(describe.then_some(Object::Portal), fetch, last)).await?
            }
            Progress::Open(cursor) => cold(|| async { resume(&mut self.run().0, cursor, fetch).await }).await?,
            Progress::Done(tag) => Outcome::Done(cold(|| self.run_again(name, &portal.statement, &tag)).await?),
        };
        if let Outcome::Done(tag) = &outcome {
            portal.progress = Progress::Done(tag.clone());
        }
        if let Some(cursor) = self.complete(outcome) {
            portal.progress = Progress::Open(cursor);
            if fetch != Fetch::Nothing {
                self.client.send(tag::PORTAL_SUSPENDED, &[]);
            }
        }
        self.keep_portal(name, portal);
        // A COPY that reads data ignores the Sync before it. Here ReadyForQuery acknowledges the commit.
        if self.client.took_sync { self.end_batch().await } else { Ok(()) }
    }
}
