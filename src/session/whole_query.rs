//! Recognising a query whose messages have all come, outside a transaction: a Bind of the unnamed portal with its usual
//! ending, perhaps after a Parse of the unnamed statement. They are answered together, and no portal is kept.

use std::rc::Rc;

use super::Session;
use super::extended::Pending;
use crate::error::Result;
use crate::exec::{Call, Fetch, Statement};
use crate::sql::command::is_query;
use crate::txn::State;
use crate::wire::request::{self, Arguments, Bind, Object, Parse};
use crate::wire::{Frame, tag};

pub(super) struct WholeQuery {
    statement: Rc<Statement>,
    arguments: Arguments,
    describe: Option<Object>,
}

impl Session {
    /// For the first message after ReadyForQuery. After `None`, `frame` is the next message to answer.
    pub(super) fn take_whole_query(&mut self, frame: &mut Frame) -> Result<Option<WholeQuery>> {
        if self.txn.state() != State::Idle || self.client.link.converts() {
            return Ok(None);
        }
        if frame.tag == tag::PARSE
            && self.client.link.next_tag() == Some(tag::BIND)
            && let Ok(Parse { name, sql, types }) = Parse::read(&frame.body)
            && name.is_empty()
            && let Some(bind) = self.client.link.take(false)?
        {
            self.hold_parse(sql, types);
            *frame = bind;
        }
        Ok(if frame.tag == tag::BIND { self.take_from_bind(frame) } else { None })
    }

    fn take_from_bind(&mut self, Frame { body, .. }: &Frame) -> Option<WholeQuery> {
        let (describe, ending) = request::usual_ending(self.client.link.input())?;
        let Bind { portal, statement, arguments } = Bind::read(body).ok()?;
        // A Parse or Describe of another statement than this Bind's must be answered apart.
        let is_about_unnamed = matches!(self.pending, Pending::Parse) || describe == Some(Object::Statement);
        if !portal.is_empty() || (is_about_unnamed && !statement.is_empty()) {
            return None;
        }
        let statement = self.statement_named(&statement).ok().filter(|own| is_query(&own.sql))?;
        self.client.link.skip_frames(ending);
        (self.pending, self.client.owes_bind, self.client.took_sync) = (Pending::Nothing, true, true);
        Some(WholeQuery { statement, arguments, describe })
    }

    pub(super) async fn run_whole_query(
        &mut self,
        WholeQuery { statement, arguments, describe }: WholeQuery,
    ) -> Result<()> {
        self.resume_work();
        self.start_clock();
        let call = Call { statement: &statement, arguments: Some(&arguments), describe, fetch: Fetch::All, last: true };
        let outcome = self.execute_call(call).await?;
        self.complete(outcome);
        self.end_batch().await
    }
}
