//! COPY, and COPY TO in particular.

use bytes::Bytes;

use crate::error::{Error, Result};
use crate::exec::context::Context;
use crate::exec::run::watch::Watched;
use crate::exec::statement::{Call, Fetch, Job, Outcome};
use crate::exec::{Executor, oids};
use crate::placement::schema::{Generated, Relation, Trait};
use crate::placement::{HOME, MachineId, MachineSet, ShardSet};
use crate::plan::{self, Access};
use crate::sql::copy::{Copy, Subject};
use crate::sql::quote;
use crate::wire::copy::{Encoder, Format};
use crate::wire::request::Arguments;
use crate::wire::response::Tag;
use crate::wire::tag;

/// Postgres sends the signature, flags and an empty extension along with the first row.
const BINARY_HEADER: usize = 19;
pub const BINARY_TRAILER: &[u8] = &[0xff, 0xff];

fn needs_client() -> Error {
    Error::refusal(
        "COPY with a file or program on the server would see one machine's rows",
        "Use STDIN or STDOUT, as psql's \\copy does.",
    )
}

/// A COPY of a sharded table, for a machine that holds other shards' rows too.
fn own_rows(copy: &Copy, table: &Relation, owned: &ShardSet) -> String {
    let stored = table.columns.iter().filter(|column| column.generated != Some(Generated::Expression));
    let columns: Vec<String> = match copy.columns.is_empty() {
        true => stored.map(|column| quote::name(&column.name)).collect(),
        false => copy.columns.iter().map(|name| quote::name(name)).collect(),
    };
    let test = table
        .key()
        .map(|(key, scheme)| scheme.test(&owned.literal(), |part| quote::name(&table.columns[key[part]].name)));
    let only = if table.has(Trait::Inherited) { "ONLY " } else { "" };
    let (name, test) = (quote::qualified(&[&table.schema, &table.name]), test.unwrap_or_default());
    format!("COPY (SELECT {} FROM {only}{name} WHERE {test}) {}", columns.join(", "), copy.tail)
}

fn column_types(copy: &Copy, table: &Relation) -> Vec<u32> {
    let stored = table.columns.iter().filter(|column| column.generated != Some(Generated::Expression));
    let named = |name: &String| table.columns.iter().find(|column| column.name == *name);
    match copy.columns.is_empty() {
        true => stored.map(|column| column.type_oid).collect(),
        false => copy.columns.iter().filter_map(named).map(|column| column.type_oid).collect(),
    }
}

impl Executor {
    pub async fn copy(&mut self, call: Call<'_>, copy: &Copy) -> Result<Outcome> {
        self.promise_no_rows(call);
        // It has no parameters, so the machines get it in the simple protocol.
        let call = Call { arguments: None, describe: None, fetch: Fetch::All, ..call };
        let name = match &copy.subject {
            Subject::Table(name) => name,
            Subject::Query(query) => {
                let inner = call.statement.inner(query.clone());
                let inner = Call { statement: &inner, ..call };
                return self
                    .with_job(inner, async |executor, job, machines| {
                        executor.copy_query(call, copy, job, job.fallback.unwrap_or(machines)).await
                    })
                    .await;
            }
        };
        let context = self.enter_everywhere().await?;
        let table = context.names().relation(name).cloned();
        let is_sharded = table.as_ref().is_some_and(|table| table.key().is_some());
        if is_sharded && !copy.with_client {
            return Err(needs_client());
        }
        if copy.inward {
            let columns: Vec<String> = copy.columns.iter().map(|column| quote::name(column)).collect();
            let list = if columns.is_empty() { String::new() } else { format!("({})", columns.join(", ")) };
            let insert = format!("INSERT INTO {} {list}", quote::qualified(name));
            let effects = context.names().effects_of_code(&insert);
            let (nextvals, all) = (&effects.conduct.nextvals, context.snapshot.map.machines());
            plan::check_functions(&effects)?;
            self.interleave_sequences(nextvals, if is_sharded { all } else { MachineSet::EMPTY }, &context).await?;
            self.watch_copy(nextvals, &context).await;
            self.begin_checks(call, &effects)?;
            let tag = self.copy_in(call, copy, table.as_deref(), &context).await;
            self.confine(&effects.conduct, MachineSet::EMPTY);
            let tag = tag?;
            self.ask_after_copy(nextvals).await?;
            self.finish_observing(call, &context).await?;
            self.finish_probing(&context).await?;
            // A trigger's SET must not reach the next client.
            if effects.settings {
                self.txn.distrust_settings();
            }
            if effects.sets_sequence {
                self.align_sequences(&context).await?;
            }
            return Ok(Outcome::Done(tag));
        }
        if let Some(table) = table.filter(|_| is_sharded) {
            let owned_only = self.may_meet_foreign_rows(&context);
            let sql = |machine| match owned_only {
                true => own_rows(copy, &table, &context.snapshot.map.shards_of(machine)).into(),
                false => call.statement.sql.clone(),
            };
            return self.copy_table(sql, copy, &table, &context).await.map(Outcome::Done);
        }
        self.enlist(MachineSet::only(HOME), Access::Reads, &context).await?;
        self.direct(call, HOME, &context).await
    }

    /// Each row comes in a message of its own, so the machines' can be interleaved. All but the first
    /// machine's header is dropped.
    async fn copy_table(
        &mut self,
        sql: impl Fn(MachineId) -> Bytes,
        copy: &Copy,
        table: &Relation,
        context: &Context,
    ) -> Result<Tag> {
        let (all, dialect) = (context.snapshot.map.machines(), copy.dialect()?);
        let binary = matches!(dialect.format, Format::Binary);
        let formats = Arguments::default().with_results(binary);
        let translated = oids::Columns::of(column_types(copy, table).into_iter(), formats.results(), &context.snapshot);
        context.check_fan_out(all)?;
        self.open_transaction();
        self.enlist(all, Access::Reads, context).await?;
        // It can't be bound ahead, and reading a table in vain would take long.
        let mut tries = self.tries();
        tries.is_careful = true;
        loop {
            let is_together = all.len() > 1 && self.wants_statement_snapshot(context);
            let pass = if is_together { Some(self.pass(all, &mut tries, context).await?) } else { None };
            self.txn.conns(all).for_each(|(machine, conn)| conn.query(&sql(machine)));
            let Some(pass) = pass else { break };
            if self.read_ahead(all, Some(Watched { pass, tries: &mut tries, starts_at_once: false })).await? {
                break;
            }
            self.discard_replies(all).await?;
        }
        let (mut busy, mut begun, mut responded, mut tag) = (all, MachineSet::EMPTY, false, Tag::default());
        while !busy.is_empty() {
            let (machine, frame) = self.next(busy).await?;
            match frame.tag {
                tag::COPY_OUT_RESPONSE if !std::mem::replace(&mut responded, true) => {
                    self.client.send(tag::COPY_OUT_RESPONSE, &frame.body)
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
                        self.client.send(tag::COPY_DATA, &[&frame.body[skipped..header], &row].concat());
                    } else if skipped < end {
                        self.client.send(tag::COPY_DATA, &frame.body[skipped..end]);
                    }
                }
                tag::COMMAND_COMPLETE => tag = tag.plus(&Tag(frame.body)),
                tag::READY_FOR_QUERY => busy = busy.minus(MachineSet::only(machine)),
                _ => {}
            }
        }
        self.end_copy_out(binary);
        Ok(tag)
    }

    fn end_copy_out(&mut self, binary: bool) {
        if binary {
            self.client.send(tag::COPY_DATA, BINARY_TRAILER);
        }
        self.client.send(tag::COPY_DONE, &[]);
    }

    /// The query runs as any other, and the proxy writes its rows in COPY's format.
    async fn copy_query(
        &mut self,
        call: Call<'_>,
        copy: &Copy,
        job: &Job<'_>,
        machines: MachineSet,
    ) -> Result<Outcome> {
        // Only home's binary rows have the type OIDs that the client knows.
        let renumbers = copy.with_client
            && machines.first().is_some_and(|machine| machine != HOME)
            && copy.dialect().is_ok_and(|dialect| dialect.format == Format::Binary);
        if machines.len() <= 1 && !renumbers {
            let replaced = self.with_stand_ins(call.statement, job, machines, false).await?;
            let call = Call { statement: replaced.as_ref().unwrap_or(call.statement), ..call };
            return self.indirect(&Job { call, ..*job }, machines).await;
        }
        if !copy.with_client {
            return Err(needs_client());
        }
        let (dialect, description) = (copy.dialect()?, self.description(job.call.statement, job.context).await?);
        let Some(fields) = &description.fields else {
            return Err(Error::refusal("COPY query must have a RETURNING clause", "Add one."));
        };
        let names: Vec<String> = fields.iter().map(|field| String::from_utf8_lossy(&field.name).into_owned()).collect();
        // A machine checks the options and writes the header, for a query of no rows.
        let columns: Vec<String> = names.iter().map(|name| format!("NULL AS {}", quote::name(name))).collect();
        let (machine, binary) = (self.join_any(job.context).await?, matches!(dialect.format, Format::Binary));
        self.txn
            .conn(machine)?
            .query(format!("COPY (SELECT {} WHERE false) {}", columns.join(", "), copy.tail).as_bytes());
        loop {
            let (_, frame) = self
                .next(MachineSet::only(machine))
                .await
                .map_err(|error| error.without(crate::error::field::POSITION))?;
            match frame.tag {
                tag::COPY_DATA if binary => {
                    self.client.send(tag::COPY_DATA, frame.body.strip_suffix(BINARY_TRAILER).unwrap_or(&frame.body))
                }
                tag::COPY_OUT_RESPONSE | tag::COPY_DATA => self.client.send(frame.tag, &frame.body),
                tag::READY_FOR_QUERY => break,
                _ => {}
            }
        }
        let quoted = names.iter().map(|name| copy.forces("force_quote", name)).collect();
        self.client.copy_encoder = Some(Box::new(Encoder::new(dialect, quoted)));
        let arguments = Arguments::default().with_results(binary);
        let values = crate::sql::constant::Values { arguments: &arguments, ..job.values };
        let outcome = self
            .run_for_session(&Job { call: Call { arguments: Some(&arguments), ..job.call }, values, ..*job }, machines)
            .await?;
        self.client.copy_encoder = None;
        self.end_copy_out(binary);
        Ok(if let Outcome::Done(tag) = outcome { Outcome::Done(Tag::counted("COPY", tag.rows())) } else { outcome })
    }
}
