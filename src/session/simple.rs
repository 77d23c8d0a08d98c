//! The simple protocol: a Query of one or several statements, which commit or fail together.

use bytes::Bytes;

use super::Session;
use super::command::check_syntax;
use crate::cold::cold;
use crate::error::{Error, Result, field};
use crate::exec::{Call, Fetch, Outcome, Statement, StatementRun};
use crate::sql::shape;
use crate::txn::State;
use crate::wire::Reader;
use crate::wire::request::Object;

/// Makes an error's position count from the start of the whole query.
fn shifted(error: Error, before: &[u8]) -> Error {
    let Some(position) = error.get(field::POSITION).and_then(|position| position.parse::<usize>().ok()) else {
        return error;
    };
    error.with(field::POSITION, (position + String::from_utf8_lossy(before).chars().count()).to_string())
}

impl Session {
    pub(super) async fn query(&mut self, body: Bytes) -> Result<()> {
        self.start_clock();
        self.settle().await?;
        self.unnamed_statement = None;
        self.close_portal(b"");
        let mut reader = Reader(&body);
        let sql = body.slice_ref(reader.string()?);
        reader.end()?;
        if self.walsender.is_some() && cold(|| self.replication_command(&sql)).await? {
            return Ok(());
        }
        let trimmed = sql.trim_ascii_end();
        if memchr::memchr(b';', trimmed).is_none_or(|at| at + 1 == trimmed.len()) {
            return self.statement(sql, true).await;
        }
        cold(|| self.statements(sql)).await
    }

    async fn replication_command(&mut self, sql: &[u8]) -> Result<bool> {
        let Some(walsender) = &mut self.walsender else { return Ok(false) };
        walsender
            .answer(&mut StatementRun::new(&self.worker, &mut self.client, &mut self.env, &mut self.txn), sql)
            .await
    }

    async fn statements(&mut self, sql: Bytes) -> Result<()> {
        let standard_strings = self.state.settings.standard_strings();
        let ranges = shape::statements(&sql, standard_strings);
        if ranges.len() <= 1 {
            return self.statement(sql, true).await;
        }
        check_syntax(&mut self.run().0, &sql, &ranges, standard_strings).await?;
        for (index, range) in ranges.iter().enumerate() {
            // Postgres would have read all of the query's strings before it ran any statement.
            if self.state.settings.standard_strings() != standard_strings && sql[range.clone()].contains(&b'\\') {
                return Err(Error::refusal(
                    "this query changes standard_conforming_strings, and then has a backslash",
                    "Change the setting in a query of its own.",
                ));
            }
            if self.txn.state() == State::Idle {
                self.txn.open(State::Implicit);
            }
            self.start_clock();
            let outcome = self.statement(sql.slice(range.clone()), index + 1 == ranges.len()).await;
            outcome.map_err(|error| shifted(error, &sql[..range.start]))?;
            if self.client.is_congested() {
                self.client.flush().await?;
            }
        }
        Ok(())
    }

    async fn statement(&mut self, sql: Bytes, last: bool) -> Result<()> {
        let statement = Statement::unnamed(sql, Default::default());
        let moved = if self.portals.is_empty() { None } else { cold(|| self.move_portal(&statement.sql)).await? };
        let call =
            Call { statement: &statement, arguments: None, describe: Some(Object::Portal), fetch: Fetch::All, last };
        let outcome = match moved {
            Some(tag) => Outcome::Done(tag),
            None => self.execute_call(call).await?,
        };
        // The tag is the acknowledgement, so it follows the commit.
        if last {
            self.end_batch().await?;
        }
        self.complete(outcome);
        Ok(())
    }
}
