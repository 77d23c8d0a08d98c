//! DDL that stores a query's rows: CREATE ... AS, SELECT INTO and REFRESH.
//!
//! A table is made empty and then filled by an INSERT, which reads all machines and puts each row where its rule says.
//! A materialized view has its rows on home, and takes no INSERT. So those of a query on sharded tables go into a temporary table,
//! which Postgres then refreshes the view from.

use crate::error::{Error, Result};
use crate::exec::effects::observe::filling_on_home;
use crate::exec::effects::schema::{others, reconcile, repeat_call};
use crate::exec::{Call, Context, Fetch, Outcome, Statement, StatementRun, execute_query};
use crate::placement::MachineSet;
use crate::plan::Access;
use crate::sql::command::Fill;
use crate::sql::extent::Extent;
use crate::sql::quote;
use crate::sql::text::Text;
use crate::wire::request::Value;
use crate::wire::response::Tag;

/// `keyway.refresh` knows it by this name.
const STAGE: &str = "pg_temp.keyway_rows";

/// Runs other words for the client's statement, which has no rows to give.
async fn run_in_place(
    run: &mut StatementRun<'_>,
    call: Call<'_>,
    sql: String,
    machines: MachineSet,
    context: &Context,
) -> Result<()> {
    let statement = Statement::unnamed(sql.into(), call.statement.declared.clone());
    repeat_call(run, Call { statement: &statement, ..call }, machines, context).await
}

async fn insert(run: &mut StatementRun<'_>, call: Call<'_>, table: &str, query: &str) -> Result<Tag> {
    let statement = Statement::unnamed(format!("INSERT INTO {table} {query}").into(), call.statement.declared.clone());
    match Box::pin(execute_query(run, Call { statement: &statement, describe: None, fetch: Fetch::All, ..call }))
        .await?
    {
        Outcome::Done(inserted) => Ok(Tag::counted("SELECT", inserted.rows())),
        _ => Err(Error::internal("an INSERT was left unfinished")),
    }
}

fn is_skipped(text: &Text<'_>, name: &[String], context: &Context) -> bool {
    context.names().relation(name).is_some() && text.find(0, "if not exists").is_some()
}

/// For a lasting table or view, once all machines have joined.
pub async fn fill(
    run: &mut StatementRun<'_>,
    call: Call<'_>,
    text: &Text<'_>,
    what: &Fill,
    context: &Context,
) -> Result<Tag> {
    let (all, empty) =
        (context.snapshot.map.machines(), format!("{} WITH NO DATA", &text.sql[what.definition.clone()]));
    let (name, is_view) = (quote::qualified(&what.name), what.is_view);
    let query = match &what.query {
        Some(query) => text.sql[query.clone()].to_owned(),
        None => definition_of(run, &name).await?,
    };
    if is_view && !context.names().effects_of_code(&query).touches_sharded() {
        let work = async |run: &mut StatementRun<'_>| run.ask(run.home(), text.sql, &[]).await;
        let (reply, verdict) = filling_on_home(run, work).await?;
        verdict?;
        if what.query.is_some() {
            run.follow(others(context), &empty, &[]).await?;
            reconcile(run, &Extent::of(text), context).await?;
        }
        return Ok(reply.tag);
    }
    if what.query.is_none() {
        refresh(run, call, &name, text.mentions("concurrently"), context).await?;
        return Ok(Tag::new("REFRESH MATERIALIZED VIEW"));
    }
    if is_skipped(text, &what.name, context) {
        return Ok(run.lead_then_follow(all, &empty).await?.tag);
    }
    run_in_place(run, call, empty.clone(), run.only_home(), context).await?;
    run_in_place(run, call, empty, others(context), context).await?;
    reconcile(run, &Extent::of(text), context).await?;
    if is_view { refresh(run, call, &name, false, context).await } else { insert(run, call, &name, &query).await }
}

/// For a temporary table, whose query uses sharded ones.
pub async fn fill_temporary(
    run: &mut StatementRun<'_>,
    call: Call<'_>,
    text: &Text<'_>,
    what: &Fill,
    context: &Context,
) -> Result<Tag> {
    let own = ["pg_temp".to_owned(), what.name.last().cloned().unwrap_or_default()];
    let empty = format!("{} WITH NO DATA", &text.sql[what.definition.clone()]);
    run.client.promise_no_rows(call);
    run.open_transaction();
    run.txn.pin();
    run.enlist(run.only_home(), Access::MayWrite, context).await?;
    run.env.change_context();
    let Some(query) = what.query.clone().filter(|_| !is_skipped(text, &own, context)) else {
        return Ok(run.ask(run.home(), &empty, &[]).await?.tag);
    };
    // The new table would hide a lasting one from its own query.
    if (0..text.len()).filter(|&at| !text.follows(at, &["."]) && text.name(at).as_ref() == own.last()).count() > 1
        && context.names().relation(&own[1..]).is_some()
    {
        return Err(Error::refusal(
            "a temporary table can't take the name of a sharded query's own table",
            "Give the query's table its schema.",
        ));
    }
    run_in_place(run, call, empty, run.only_home(), context).await?;
    insert(run, call, &quote::qualified(&own), &text.sql[query]).await
}

/// Empty if there is no such view, which Postgres will then say.
async fn definition_of(run: &mut StatementRun<'_>, view: &str) -> Result<String> {
    let sql = "SELECT keyway.view_query($1)";
    Ok(run
        .ask(run.home(), sql, &[Value::text(view)])
        .await?
        .text(0, 0)
        .unwrap_or_default()
        .trim_end_matches(';')
        .to_owned())
}

async fn refresh(
    run: &mut StatementRun<'_>,
    call: Call<'_>,
    view: &str,
    is_concurrent: bool,
    context: &Context,
) -> Result<Tag> {
    let (home, query) = (run.home(), definition_of(run, view).await?);
    run.txn.note_access(run.only_home(), Access::Writes);
    run.txn.pin();
    let is_replaced = run.ask(home, "SELECT keyway.begin_refresh($1, CURRENT_USER)", &[Value::text(view)]).await?;
    if is_replaced.text(0, 0) == Some("t") {
        reconcile(run, &Extent::All, context).await?;
    }
    run.ask(home, &format!("CREATE TABLE {STAGE} AS TABLE {view} WITH NO DATA"), &[]).await?;
    run.env.change_context();
    let tag = insert(run, Call { arguments: None, ..call }, STAGE, &query).await?;
    run.ask(home, &format!("SELECT keyway.refresh($1, {is_concurrent})"), &[Value::text(view)]).await?;
    run.env.change_context();
    Ok(tag)
}
