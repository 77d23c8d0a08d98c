//! The client's own bytes to a machine, and the machine's own bytes back.

use bytes::Bytes;

use super::statement::{Call, Fetch, Outcome};
use super::stream::Cursor;
use super::{Context, Executor, oids};
use crate::activity::Strategy;
use crate::backend::StatementKey;
use crate::catalog::Snapshot;
use crate::error::{Error, Result};
use crate::placement::{HOME, MachineId, MachineSet};
use crate::plan::Access;
use crate::txn::State;
use crate::wire::request::{self, Formats, Object, Value};
use crate::wire::response::{self, Field, Tag};
use crate::wire::{oid, put_body, split_frame};

impl Executor {
    /// Runs the call on a machine that has joined.
    pub(super) async fn direct(&mut self, call: Call<'_>, machine: MachineId, context: &Context) -> Result<Outcome> {
        self.runs_as(Strategy::Direct);
        let portal = self.portal_for(call);
        match call.arguments {
            None => self.txn.conn(machine)?.query(&call.statement.sql),
            Some(_) => self.send_as_written(call, machine, &portal, call.fetch, context)?,
        }
        let formats = call.arguments.map(|arguments| arguments.results()).unwrap_or_default();
        let mut columns = oids::Columns::default();
        if let Some(known) = call.statement.described().filter(|_| machine != HOME && formats.any_binary()) {
            columns = oids::Columns::of(known.column_types(), formats, &context.snapshot);
        }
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
        let (statement, snapshot, conn) = (call.statement, &*context.snapshot, self.txn.conn(machine)?);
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
        conn.sync();
        Ok(())
    }

    /// Passes on a machine's replies up to its ReadyForQuery. Gives `None` if the portal has more rows.
    pub(super) async fn relay(
        &mut self,
        machine: MachineId,
        columns: &mut oids::Columns,
        formats: Formats<'_>,
        snapshot: &Snapshot,
    ) -> Result<Option<Outcome>> {
        let mut outcome = None;
        loop {
            let frame = match self.next(MachineSet::only(machine)).await {
                Ok((_, frame)) => frame,
                Err(error) => {
                    // The statement ran, and its commit failed at the Sync.
                    if let Some(Outcome::Done(tag)) = outcome
                        && self.txn.conn(machine)?.has_failed_extended()
                        && !self.tag_awaits_commit
                    {
                        self.client.send(b'C', &tag.0);
                    }
                    return Err(error);
                }
            };
            let mut pass_on = |executor: &mut Self, tag: u8, body: &[u8], buffer: &Bytes| {
                match tag {
                    b'1' => executor.client.acknowledge_parse(),
                    _ => executor.client.acknowledge(),
                }
                match tag {
                    b'D' if columns.affect(machine) => {
                        executor.emit(&columns.translate(body, machine, snapshot), None)?
                    }
                    b'D' => executor.emit(body, None)?,
                    b'T' => executor.relay_description(body, machine, columns, formats, snapshot)?,
                    b'C' => outcome = Some(Outcome::Done(Tag(buffer.slice_ref(body)))),
                    b'I' => outcome = Some(Outcome::Empty),
                    b'1' | b'2' | b's' | b'Z' => {}
                    tag => executor.client.send(tag, body),
                }
                Ok::<_, Error>(())
            };
            pass_on(self, frame.tag, &frame.body, &frame.body)?;
            if frame.tag == b'Z' {
                return Ok(outcome);
            }
            // After each row of a long result, it would look through the same rows again.
            if frame.tag != b'D'
                && let Some(result) = self.take_result(machine)
            {
                let mut rest = &result[..];
                while let Some((tag, body)) = split_frame(&mut rest) {
                    pass_on(self, tag, body, &result)?;
                }
                self.client.acknowledge();
                return Ok(outcome);
            }
            if frame.tag == b'D' && !columns.affect(machine) {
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
