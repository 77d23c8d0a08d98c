//! The client's own bytes to a machine, and the machine's own bytes back.

use bytes::Bytes;

use super::statement::{Call, Fetch, Outcome};
use super::stream::Cursor;
use super::{Context, Executor, oids};
use crate::activity::Strategy;
use crate::backend::{Conn, StatementKey};
use crate::catalog::Snapshot;
use crate::error::{Error, Result};
use crate::placement::{HOME, MachineId, MachineSet};
use crate::plan::Access;
use crate::txn::State;
use crate::wire::request::{self, Formats, Object, Value};
use crate::wire::response::{self, Field, Tag};
use crate::wire::{oid, put_body, split_frame};

/// Adds the call to the connection's request, in the extended protocol.
pub(super) fn add_call(conn: &mut Conn, call: Call<'_>, machine: MachineId, portal: &[u8], context: &Context) {
    let (statement, snapshot, fetch) = (call.statement, &*context.snapshot, call.fetch);
    let description = statement.described();
    let types = description.as_ref().map_or(&statement.declared[..], |known| &known.parameters);
    let local_types = || oids::on_machine(types, machine, snapshot);
    let name = statement
        .digest
        .map(|digest| conn.prepare(StatementKey { digest, context: context.id }, &statement.sql, local_types));
    let (name, out) = (name.as_ref().map_or(&[][..], |name| name.as_bytes()), conn.request());
    if name.is_empty() {
        request::parse(out, b"", &statement.sql, &local_types());
    }
    match call.arguments {
        Some(arguments) if machine != HOME && types.iter().any(|&oid| oid >= oid::FIRST_USER) => {
            let typed = arguments.values().zip(types.iter().chain(std::iter::repeat(&0)));
            let changed: Vec<_> =
                typed.map(|(value, &oid)| (value, oids::parameter(value, oid, machine, snapshot))).collect();
            let values: Vec<Value<'_>> =
                changed.iter().map(|(own, new)| Value { bytes: new.as_deref().or(own.bytes), ..*own }).collect();
            request::bind(out, portal, name, &values, &arguments.results().codes());
        }
        Some(arguments) => request::rebind(out, portal, name, arguments),
        None => request::bind(out, portal, name, &[], &[]),
    }
    if call.describe {
        request::describe(out, Object::Portal, portal);
    }
    if fetch != Fetch::Nothing {
        request::execute(out, portal, fetch.max_rows());
    }
}

/// The formats of the call's result, and the columns that are known to need translating.
fn result_of<'a>(call: Call<'a>, machine: MachineId, snapshot: &Snapshot) -> (Formats<'a>, oids::Columns) {
    let formats = call.arguments.map(|arguments| arguments.results()).unwrap_or_default();
    let known = call.statement.described().filter(|_| machine != HOME && formats.any_binary());
    (formats, known.map(|known| oids::Columns::of(known.column_types(), formats, snapshot)).unwrap_or_default())
}

/// One machine's replies on their way to the client.
struct Relay<'a> {
    machine: MachineId,
    columns: &'a mut oids::Columns,
    formats: Formats<'a>,
    snapshot: &'a Snapshot,
    outcome: Option<Outcome>,
}

impl Relay<'_> {
    /// `body` lies in `buffer`.
    fn pass(&mut self, executor: &mut Executor, tag: u8, body: &[u8], buffer: &Bytes) -> Result<()> {
        let &mut Self { machine, formats, snapshot, .. } = self;
        match tag {
            b'1' => executor.client.acknowledge_parse(),
            _ => executor.client.acknowledge(),
        }
        match tag {
            b'D' if self.columns.affect(machine) => {
                executor.emit(&self.columns.translate(body, machine, snapshot), None)?
            }
            b'D' => executor.emit(body, None)?,
            b'T' => executor.relay_description(body, machine, self.columns, formats, snapshot)?,
            b'C' => self.outcome = Some(Outcome::Done(Tag(buffer.slice_ref(body)))),
            b'I' => self.outcome = Some(Outcome::Empty),
            b'1' | b'2' | b'3' | b's' | b'Z' => {}
            tag => executor.client.send(tag, body),
        }
        Ok(())
    }

    fn pass_all(&mut self, executor: &mut Executor, frames: &Bytes) -> Result<()> {
        let mut rest = &frames[..];
        while let Some((tag, body)) = split_frame(&mut rest) {
            self.pass(executor, tag, body, frames)?;
        }
        executor.client.acknowledge();
        Ok(())
    }
}

impl Executor {
    /// Runs the call on a machine that has joined.
    pub(super) async fn direct(&mut self, call: Call<'_>, machine: MachineId, context: &Context) -> Result<Outcome> {
        self.runs_as(Strategy::Direct);
        let portal = self.portal_for(call);
        match call.arguments {
            None => self.txn.conn(machine)?.query(&call.statement.sql),
            Some(_) => self.send_as_written(call, machine, &portal, call.fetch, context)?,
        }
        let (formats, mut columns) = result_of(call, machine, &context.snapshot);
        Ok(match self.relay(machine, &mut columns, formats, &context.snapshot).await? {
            Some(outcome) => outcome,
            None => {
                // A member that seems unused may be dismissed, and the portal with it.
                self.txn.note_access(MachineSet::only(machine), Access::Reads);
                Outcome::Suspended(Box::new(Cursor::Direct { machine, portal, columns }))
            }
        })
    }

    /// A name for the machines' portal. It needs one only if it may outlive the next statement.
    pub(super) fn portal_for(&mut self, call: Call<'_>) -> Vec<u8> {
        if call.fetch == Fetch::All || self.txn.state() == State::Idle {
            return Vec::new();
        }
        (self.portals_opened, self.changes.portals) = (self.portals_opened + 1, true);
        format!("kw_portal_{}", self.portals_opened).into_bytes()
    }

    /// Sends the client's statement and arguments as one request of the extended protocol.
    pub(super) fn send_as_written(
        &mut self,
        call: Call<'_>,
        machine: MachineId,
        portal: &[u8],
        fetch: Fetch,
        context: &Context,
    ) -> Result<()> {
        let conn = self.txn.conn(machine)?;
        add_call(conn, Call { fetch, ..call }, machine, portal, context);
        conn.sync();
        Ok(())
    }

    /// Passes on the whole result of a call that another session has sent.
    pub(super) fn relay_result(
        &mut self,
        result: &Bytes,
        call: Call<'_>,
        machine: MachineId,
        snapshot: &Snapshot,
    ) -> Result<Outcome> {
        self.runs_as(Strategy::Direct);
        let (formats, columns) = &mut result_of(call, machine, snapshot);
        let mut relay = Relay { machine, columns, formats: *formats, snapshot, outcome: None };
        relay.pass_all(self, result)?;
        relay.outcome.ok_or_else(|| Error::internal("a machine's result had no end"))
    }

    /// Passes on a machine's replies up to its ReadyForQuery. Gives `None` if the portal has more rows.
    pub(super) async fn relay(
        &mut self,
        machine: MachineId,
        columns: &mut oids::Columns,
        formats: Formats<'_>,
        snapshot: &Snapshot,
    ) -> Result<Option<Outcome>> {
        let mut relay = Relay { machine, columns, formats, snapshot, outcome: None };
        loop {
            let frame = match self.next(MachineSet::only(machine)).await {
                Ok((_, frame)) => frame,
                Err(error) => {
                    // The statement ran, and its commit failed at the Sync.
                    if let Some(Outcome::Done(tag)) = relay.outcome
                        && self.txn.conn(machine)?.has_failed_extended()
                        && !self.tag_awaits_commit
                    {
                        self.client.send(b'C', &tag.0);
                    }
                    return Err(error);
                }
            };
            relay.pass(self, frame.tag, &frame.body, &frame.body)?;
            if frame.tag == b'Z' {
                return Ok(relay.outcome);
            }
            // After each row of a long result, it would look through the same rows again.
            if frame.tag != b'D'
                && let Some(result) = self.take_result(machine)
            {
                return relay.pass_all(self, &result).map(|()| relay.outcome);
            }
            if frame.tag == b'D' && !relay.columns.affect(machine) {
                self.pass_rows(machine)?;
            }
        }
    }

    /// Passes on a RowDescription, and notes the columns whose values will need translating.
    pub(super) fn relay_description(
        &mut self,
        body: &[u8],
        machine: MachineId,
        columns: &mut oids::Columns,
        formats: Formats<'_>,
        snapshot: &Snapshot,
    ) -> Result<()> {
        let at_home = |oid| snapshot.oid_at_home(machine, oid);
        if formats.any_binary() {
            let types = Field::read_all(body)?.into_iter().map(|field| at_home(field.type_oid));
            *columns = oids::Columns::of(types, formats, snapshot);
        }
        if machine == HOME {
            put_body(&mut self.client.link.output, b'T', body);
            return Ok(());
        }
        response::retyped_row_description(&mut self.client.link.output, body, at_home)
    }
}
