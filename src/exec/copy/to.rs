//! COPY TO.

use bytes::Bytes;

use super::{listed_columns, needs_client};
use crate::error::{Error, Result, field};
use crate::exec::query::launch::pass_gates;
use crate::exec::query::spread::run_indirect;
use crate::exec::run::watch::{Watched, read_ahead};
use crate::exec::{
    Call, ClientIo, Context, Job, Outcome, Output, StatementRun, description_in, oids, run_for_session, with_stand_ins,
};
use crate::placement::schema::{Relation, Trait};
use crate::placement::{MachineId, MachineSet, ShardSet};
use crate::plan::Access;
use crate::sql::constant::Values;
use crate::sql::copy::Copy;
use crate::sql::quote;
use crate::wire::copy::{Encoder, Format};
use crate::wire::request::Arguments;
use crate::wire::response::Tag;
use crate::wire::tag;

/// Postgres sends the signature, flags and an empty extension along with the first row.
const BINARY_HEADER: usize = 19;
const BINARY_TRAILER: &[u8] = &[0xff, 0xff];

/// A COPY of a sharded table, for a machine that holds other shards' rows too.
pub fn own_rows(copy: &Copy, table: &Relation, owned: &ShardSet) -> String {
    let columns: Vec<String> = listed_columns(copy, table).iter().map(|name| quote::name(name)).collect();
    let test = table
        .key()
        .map(|(key, scheme)| scheme.test(&owned.literal(), |part| quote::name(&table.columns[key[part]].name)));
    let only = if table.has(Trait::Inherited) { "ONLY " } else { "" };
    let (name, test) = (quote::qualified(&[&table.schema, &table.name]), test.unwrap_or_default());
    format!("COPY (SELECT {} FROM {only}{name} WHERE {test}) {}", columns.join(", "), copy.tail)
}

/// Each row comes in a message of its own, so the machines' can be interleaved. All but the first
/// machine's header is dropped.
pub async fn copy_table(
    run: &mut StatementRun<'_>,
    sql: impl Fn(MachineId) -> Bytes,
    copy: &Copy,
    table: &Relation,
    context: &Context,
) -> Result<Tag> {
    let (all, dialect) = (context.snapshot.map.owning(), copy.dialect()?);
    let binary = matches!(dialect.format, Format::Binary);
    let formats = Arguments::default().with_results(binary);
    let type_of = |name: &String| Some(table.columns.iter().find(|column| column.name == *name)?.type_oid);
    let types = listed_columns(copy, table).into_iter().filter_map(type_of);
    let translated = oids::Columns::of(types, formats.results(), &context.snapshot);
    context.check_fan_out(all)?;
    run.open_transaction();
    run.enlist(all, Access::Reads, context).await?;
    // It can't be bound ahead, and reading a table in vain would take long.
    let mut tries = run.tries();
    tries.is_careful = true;
    loop {
        let is_together = all.len() > 1 && run.wants_statement_snapshot(context);
        let pass = if is_together { Some(pass_gates(run, all, &mut tries, context).await?) } else { None };
        run.txn.conns(all).for_each(|(machine, conn)| conn.query(&sql(machine)));
        let Some(pass) = pass else { break };
        if read_ahead(run, all, Some(Watched { pass, tries: &mut tries, starts_at_once: false })).await? {
            break;
        }
        run.discard_replies(all).await?;
    }
    let (mut busy, mut begun, mut responded, mut tag) = (all, MachineSet::EMPTY, false, Tag::default());
    while !busy.is_empty() {
        let (machine, frame) = run.next(busy).await?;
        match frame.tag {
            tag::COPY_OUT_RESPONSE if !std::mem::replace(&mut responded, true) => {
                run.client.send(tag::COPY_OUT_RESPONSE, &frame.body)
            }
            tag::COPY_DATA => {
                let header = match () {
                    () if begun.contains(machine) => 0,
                    () if binary => BINARY_HEADER.min(frame.body.len()),
                    () => usize::from(dialect.header) * frame.body.len(),
                };
                let (skipped, rest) = (if begun.is_empty() { 0 } else { header }, &frame.body[header..]);
                let end = if binary && rest == BINARY_TRAILER { header } else { frame.body.len() };
                begun = begun.union(MachineSet::only(machine));
                if header < end && translated.affect(machine) {
                    let row = translated.translate(rest, machine, &context.snapshot);
                    run.client.send(tag::COPY_DATA, &[&frame.body[skipped..header], &row].concat());
                } else if skipped < end {
                    run.client.send(tag::COPY_DATA, &frame.body[skipped..end]);
                }
            }
            tag::COMMAND_COMPLETE => tag = tag.plus(&Tag(frame.body)),
            tag::READY_FOR_QUERY => busy = busy.minus(MachineSet::only(machine)),
            _ => {}
        }
    }
    end_copy_out(run.client, binary);
    Ok(tag)
}

fn end_copy_out(client: &mut ClientIo, binary: bool) {
    if binary {
        client.send(tag::COPY_DATA, BINARY_TRAILER);
    }
    client.send(tag::COPY_DONE, &[]);
}

/// The query runs as any other, and the proxy writes its rows in COPY's format.
pub async fn copy_query(
    run: &mut StatementRun<'_>,
    call: Call<'_>,
    copy: &Copy,
    job: &Job<'_>,
    machines: MachineSet,
) -> Result<Outcome> {
    // Only home's binary rows have the type OIDs that the client knows.
    let renumbers = copy.with_client
        && machines.first().is_some_and(|machine| machine != run.home())
        && copy.dialect().is_ok_and(|dialect| dialect.format == Format::Binary);
    if machines.len() <= 1 && !renumbers {
        let replaced = with_stand_ins(run, call.statement, job, machines, false).await?;
        let call = Call { statement: replaced.as_ref().unwrap_or(call.statement), ..call };
        return run_indirect(run, &Job { call, ..*job }, machines).await;
    }
    if !copy.with_client {
        return Err(needs_client());
    }
    let (dialect, description) = (copy.dialect()?, description_in(run, job.call.statement, job.context).await?);
    let Some(fields) = &description.fields else {
        return Err(Error::refusal("COPY query must have a RETURNING clause", "Add one."));
    };
    let names: Vec<String> = fields.iter().map(|field| String::from_utf8_lossy(&field.name).into_owned()).collect();
    // A machine checks the options and writes the header, for a query of no rows.
    let columns: Vec<String> = names.iter().map(|name| format!("NULL AS {}", quote::name(name))).collect();
    let (machine, binary) = (run.join_any(job.context).await?, matches!(dialect.format, Format::Binary));
    run.txn.conn(machine)?.query(format!("COPY (SELECT {} WHERE false) {}", columns.join(", "), copy.tail).as_bytes());
    loop {
        let (_, frame) = run.next(MachineSet::only(machine)).await.map_err(|error| error.without(field::POSITION))?;
        match frame.tag {
            tag::COPY_DATA if binary => {
                run.client.send(tag::COPY_DATA, frame.body.strip_suffix(BINARY_TRAILER).unwrap_or(&frame.body))
            }
            tag::COPY_OUT_RESPONSE | tag::COPY_DATA => run.client.send(frame.tag, &frame.body),
            tag::READY_FOR_QUERY => break,
            _ => {}
        }
    }
    let quoted = names.iter().map(|name| copy.forces("force_quote", name)).collect();
    run.output = Output::Copy(Box::new(Encoder::new(dialect, quoted)));
    let arguments = Arguments::default().with_results(binary);
    let values = Values { arguments: &arguments, ..job.values };
    let outcome =
        run_for_session(run, &Job { call: Call { arguments: Some(&arguments), ..job.call }, values, ..*job }, machines)
            .await?;
    end_copy_out(run.client, binary);
    Ok(if let Outcome::Done(tag) = outcome { Outcome::Done(Tag::counted("COPY", tag.rows())) } else { outcome })
}
