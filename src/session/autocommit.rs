//! Recognising an autocommit query (see `exec::autocommit`) whose messages have all come: a Query, or a Bind of the unnamed
//! portal with its usual ending, perhaps after a Parse of the unnamed statement.

use std::rc::Rc;

use super::Session;
use super::extended::Pending;
use crate::error::Result;
use crate::exec::{Autocommit, Query, Statement};
use crate::wire::request::{self, Arguments, Bind, Object, Parse};
use crate::wire::{Frame, Reader, tag};

type AutocommitQuery = (Autocommit, Query);

impl Session {
    /// For the first message after ReadyForQuery. After `None`, `frame` is the next message to answer.
    pub(super) fn autocommit_query(&mut self, frame: &mut Frame) -> Result<Option<AutocommitQuery>> {
        if !self.exec.txn.holds_nothing() || self.exec.client.link.converts() {
            return Ok(None);
        }
        if frame.tag == tag::PARSE
            && self.exec.client.link.next_tag() == Some(tag::BIND)
            && let Ok(Parse { name, sql, types }) = Parse::read(&frame.body)
            && name.is_empty()
            && let Some(bind) = self.exec.client.link.take()?
        {
            self.hold_parse(sql, types);
            *frame = bind;
        }
        Ok(match frame.tag {
            tag::QUERY => self.autocommit_simple(frame),
            tag::BIND => self.autocommit_bind(frame),
            _ => None,
        })
    }

    fn autocommit_simple(&mut self, Frame { body, .. }: &Frame) -> Option<AutocommitQuery> {
        let mut reader = Reader(body);
        let sql = body.slice_ref(reader.string().ok()?);
        reader.end().ok()?;
        let statement = Rc::new(Statement::unnamed(sql, Default::default()));
        let autocommit = self.route_autocommit(&statement, &Arguments::default())?;
        self.unnamed_statement = None;
        Some((autocommit, Query { statement, arguments: None, describe: Some(Object::Portal) }))
    }

    fn autocommit_bind(&mut self, Frame { body, .. }: &Frame) -> Option<AutocommitQuery> {
        let (describe, ending) = request::usual_ending(self.exec.client.link.input())?;
        let Bind { portal, statement, arguments } = Bind::read(body).ok()?;
        // A Parse or Describe of another statement than this Bind's must be answered apart.
        let is_about_unnamed = matches!(self.pending, Pending::Parse) || describe == Some(Object::Statement);
        if !portal.is_empty() || (is_about_unnamed && !statement.is_empty()) {
            return None;
        }
        let statement = self.statement_named(&statement).ok()?;
        let autocommit = self.route_autocommit(&statement, &arguments)?;
        let client = &mut self.exec.client;
        client.link.skip_frames(ending);
        (self.pending, client.owes_bind, client.took_sync) = (Pending::Nothing, true, true);
        Some((autocommit, Query { statement, arguments: Some(arguments), describe }))
    }

    fn route_autocommit(&mut self, statement: &Statement, arguments: &Arguments) -> Option<Autocommit> {
        self.exec.resume_work();
        self.exec.route_autocommit(statement, arguments)
    }

    /// No portal is kept, since the transaction ends with it.
    pub(super) async fn run_autocommit(&mut self, (autocommit, query): AutocommitQuery) -> Result<()> {
        self.exec.start_statement();
        let outcome = self.exec.run_autocommit(autocommit, &query).await?;
        // The machine has committed it, so this only lets the connection go.
        self.exec.end_batch().await?;
        self.complete(outcome);
        Ok(())
    }
}
