//! The client's own bytes to a machine, and the machine's own bytes back.

use bytes::Bytes;
use smallvec::SmallVec;

use super::{Call, ClientIo, Context, Cursor, Description, Environment, Fetch, Outcome, Statement, StatementRun, oids};
use crate::activity::Strategy;
use crate::backend::{Conn, StatementKey};
use crate::catalog::Snapshot;
use crate::error::{Error, Result};
use crate::placement::{MachineId, MachineSet};
use crate::plan::Access;
use crate::txn::{State, Transaction};
use crate::wire::request::{self, Formats, Object, Value};
use crate::wire::response::{self, Field, Tag};
use crate::wire::{oid, put_body, split_frame, tag};

/// Adds the call to the connection's request, in the extended protocol.
pub fn add_call(conn: &mut Conn, call: Call<'_>, machine: MachineId, portal: &[u8], context: &Context) {
    let (statement, snapshot, fetch) = (call.statement, &*context.snapshot, call.fetch);
    let description = statement.described();
    let types = description.as_ref().map_or(&statement.declared[..], |known| &known.parameters);
    let local_types = || oids::on_machine(types, machine, snapshot);
    let name = statement.digest.map(|digest| {
        if !statement.infers_types {
            return conn.prepare(StatementKey { digest, context: context.id }, &statement.sql, local_types);
        }
        let check = format!(" OFFSET keyway.zero_until_ddl({})", snapshot.schema_version_on(machine));
        let key = StatementKey { digest: digest ^ 1, context: context.id };
        conn.prepare(key, &[&statement.sql, check.as_bytes()].concat(), local_types)
    });
    let (name, out) = (name.as_ref().map_or(&[][..], |name| name.as_bytes()), conn.request());
    if name.is_empty() {
        request::parse(out, b"", &statement.sql, &local_types());
    }
    match call.arguments {
        Some(arguments) if machine != context.snapshot.map.home && types.iter().any(|&oid| oid >= oid::FIRST_USER) => {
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
    if let Some(object) = call.describe {
        request::describe(out, object, if object == Object::Portal { portal } else { name });
    }
    if fetch != Fetch::Nothing {
        request::execute(out, portal, fetch.max_rows());
    }
}

fn result_formats(call: Call<'_>) -> Formats<'_> {
    call.arguments.map(|arguments| arguments.results()).unwrap_or_default()
}

/// The columns of the call's result that are known to need translating.
fn translated_columns(call: Call<'_>, machine: MachineId, snapshot: &Snapshot) -> oids::Columns {
    let formats = result_formats(call);
    let known = call.statement.described().filter(|_| machine != snapshot.map.home && formats.any_binary());
    known.map(|known| oids::Columns::of(known.column_types(), formats, snapshot)).unwrap_or_default()
}

/// One machine's replies on their way to the client.
pub struct Relay<'a> {
    machine: MachineId,
    columns: &'a mut oids::Columns,
    formats: Formats<'a>,
    context: &'a Context,
    /// A statement whose description is among the replies, and as much of that as has come.
    describing: Option<Box<(&'a Statement, Description)>>,
    /// Those that came while the machine was only a guess.
    held: SmallVec<[(u8, Bytes); 4]>,
    outcome: Option<Outcome>,
}

impl<'a> Relay<'a> {
    pub fn new(machine: MachineId, columns: &'a mut oids::Columns, formats: Formats<'a>, context: &'a Context) -> Self {
        Self { machine, columns, formats, context, describing: None, held: SmallVec::new(), outcome: None }
    }

    fn of(call: Call<'a>, machine: MachineId, columns: &'a mut oids::Columns, context: &'a Context) -> Self {
        let describing =
            (call.describe == Some(Object::Statement)).then(|| Box::new((call.statement, Description::default())));
        Self { describing, ..Self::new(machine, columns, result_formats(call), context) }
    }

    /// The statement keeps its description, since the client may bind it again and will read the rows by this one.
    fn note_description(&mut self, run: &mut StatementRun<'_>, tag: u8, body: &[u8]) -> Result<()> {
        let Some((statement, description)) = self.describing.as_deref_mut() else { return Ok(()) };
        description.add(tag, body, self.machine, &self.context.snapshot)?;
        match tag {
            tag::PARAMETER_DESCRIPTION => {
                response::parameter_description(&mut run.client.link.output, &description.parameters)
            }
            _ => drop(statement.keep_description(self.context.id, std::mem::take(description).into())),
        }
        Ok(())
    }

    /// The guess was right, or has failed the statement.
    fn stop_holding(&mut self, run: &mut StatementRun<'_>) -> Result<()> {
        run.is_guessing = false;
        std::mem::take(&mut self.held).iter().try_for_each(|(tag, body)| self.pass(run, *tag, body, body))
    }

    /// `body` lies in `buffer`.
    fn pass(&mut self, run: &mut StatementRun<'_>, tag: u8, body: &[u8], buffer: &Bytes) -> Result<()> {
        if run.is_guessing {
            let body = buffer.slice_ref(body);
            if tag != tag::DATA_ROW && (tag != tag::COMMAND_COMPLETE || Tag(body.clone()).rows() == 0) {
                self.held.push((tag, body));
                self.outcome = Some(Outcome::Empty);
                return Ok(());
            }
            self.outcome = None;
            self.stop_holding(run)?;
        }
        let (machine, formats, snapshot) = (self.machine, self.formats, &*self.context.snapshot);
        match tag {
            tag::PARSE_COMPLETE => run.client.acknowledge_parse(),
            _ => {
                run.client.acknowledge();
                run.has_answered = true;
            }
        }
        if self.describing.is_some() && matches!(tag, tag::PARAMETER_DESCRIPTION | tag::ROW_DESCRIPTION | tag::NO_DATA)
        {
            self.note_description(run, tag, body)?;
        }
        match tag {
            tag::DATA_ROW if self.columns.affect(machine) => {
                run.emit(&self.columns.translate(body, machine, snapshot), None)?
            }
            tag::DATA_ROW => run.emit(body, None)?,
            tag::NO_DATA if run.speaks_simple => {}
            tag::ROW_DESCRIPTION => relay_description(run.client, body, machine, self.columns, formats, snapshot)?,
            tag::COMMAND_COMPLETE => self.outcome = Some(Outcome::Done(Tag(buffer.slice_ref(body)))),
            tag::EMPTY_QUERY_RESPONSE => self.outcome = Some(Outcome::Empty),
            tag::PARSE_COMPLETE
            | tag::BIND_COMPLETE
            | tag::CLOSE_COMPLETE
            | tag::PORTAL_SUSPENDED
            | tag::PARAMETER_DESCRIPTION
            | tag::READY_FOR_QUERY => {}
            tag => run.client.send(tag, body),
        }
        Ok(())
    }

    fn pass_all(&mut self, run: &mut StatementRun<'_>, frames: &Bytes) -> Result<()> {
        let mut rest = &frames[..];
        while let Some((tag, body)) = split_frame(&mut rest) {
            self.pass(run, tag, body, frames)?;
        }
        Ok(())
    }
}

/// Runs the call on a machine that has joined.
pub async fn run_direct(
    run: &mut StatementRun<'_>,
    call: Call<'_>,
    machine: MachineId,
    context: &Context,
) -> Result<Outcome> {
    run.runs_as(Strategy::Direct);
    let portal = portal_for(run.env, run.txn, call);
    let conn = run.txn.conn(machine)?;
    if call.arguments.is_none() {
        conn.query(&call.statement.sql);
    } else {
        add_call(conn, call, machine, &portal, context);
        if call.fetch == Fetch::All && run.draws.as_ref().is_some_and(|draws| draws.end_with_rows()) {
            conn.ask_within();
        }
        conn.sync();
    }
    let mut columns = translated_columns(call, machine, &context.snapshot);
    Ok(match relay_replies(run, Relay::of(call, machine, &mut columns, context)).await? {
        Some(outcome) => {
            // The client's Close will find no cursor, and an open portal keeps DDL from its tables.
            if !portal.is_empty() {
                run.txn.conn(machine)?.close_portal(&portal);
            }
            outcome
        }
        None => {
            // A member that seems unused may be dismissed, and the portal with it.
            run.txn.note_access(MachineSet::only(machine), Access::Reads);
            Outcome::Suspended(Box::new(Cursor::Direct { machine, portal, columns }))
        }
    })
}

/// A name for the machines' portal. It needs one only if it may outlive the next statement.
pub fn portal_for(env: &mut Environment, txn: &mut Transaction, call: Call<'_>) -> Vec<u8> {
    if call.fetch == Fetch::All || txn.state() == State::Idle {
        return Vec::new();
    }
    env.changes.portals = true;
    env.new_name("portal").into_bytes()
}

/// Sends the client's statement and arguments as one request of the extended protocol.
pub fn send_as_written(
    txn: &mut Transaction,
    call: Call<'_>,
    machine: MachineId,
    portal: &[u8],
    fetch: Fetch,
    context: &Context,
) -> Result<()> {
    let conn = txn.conn(machine)?;
    add_call(conn, Call { fetch, ..call }, machine, portal, context);
    conn.sync();
    Ok(())
}

/// Passes on the whole result of a call that another session has sent.
pub fn relay_result(
    run: &mut StatementRun<'_>,
    result: &Bytes,
    call: Call<'_>,
    machine: MachineId,
    context: &Context,
) -> Result<Outcome> {
    run.runs_as(Strategy::Direct);
    let mut columns = translated_columns(call, machine, &context.snapshot);
    let mut relay = Relay::of(call, machine, &mut columns, context);
    relay.pass_all(run, result)?;
    relay.outcome.ok_or_else(|| Error::internal("a machine's result had no end"))
}

/// Passes on a machine's replies up to its ReadyForQuery. Gives `None` if the portal has more rows.
pub async fn relay_replies(run: &mut StatementRun<'_>, mut relay: Relay<'_>) -> Result<Option<Outcome>> {
    let machine = relay.machine;
    loop {
        let frame = match run.next(MachineSet::only(machine)).await {
            Ok((_, frame)) => frame,
            Err(error) => {
                relay.stop_holding(run)?;
                // The statement ran, and its commit failed at the Sync.
                if let Some(Outcome::Done(tag)) = relay.outcome
                    && run.txn.conn(machine)?.has_failed_extended()
                    && !run.speaks_simple
                {
                    run.client.send(tag::COMMAND_COMPLETE, &tag.0);
                }
                return Err(error);
            }
        };
        relay.pass(run, frame.tag, &frame.body, &frame.body)?;
        if frame.tag == tag::READY_FOR_QUERY {
            return Ok(relay.outcome);
        }
        // After each row of a long result, it would look through the same rows again.
        if frame.tag != tag::DATA_ROW
            && let Some(result) = run.take_result(machine)
        {
            return relay.pass_all(run, &result).map(|()| relay.outcome);
        }
        if frame.tag == tag::DATA_ROW && !relay.columns.affect(machine) {
            run.pass_rows(machine)?;
        }
    }
}

/// Passes on a RowDescription, and notes the columns whose values will need translating.
pub fn relay_description(
    client: &mut ClientIo,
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
    if machine == snapshot.map.home {
        put_body(&mut client.link.output, tag::ROW_DESCRIPTION, body);
        return Ok(());
    }
    response::retyped_row_description(&mut client.link.output, body, at_home)
}
