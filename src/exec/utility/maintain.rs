//! LOCK, VACUUM, CREATE INDEX CONCURRENTLY and the like, which need not be in a transaction.

use std::collections::BTreeSet;

use super::ddl::{lock_everywhere, on_home_alone};
use super::temporary::is_temporary;
use crate::backend::Reply;
use crate::error::{Error, Result};
use crate::exec::attempts::with_attempts;
use crate::exec::effects::schema::{begin_change, join_all, join_all_as_they_are, others, reconcile, rough_context};
use crate::exec::run::attempt::Locks;
use crate::exec::run::replies::name_machine;
use crate::exec::{Context, StatementRun};
use crate::placement::{MachineId, MachineSet};
use crate::sql::extent::Extent;
use crate::sql::quote;
use crate::sql::text::Text;
use crate::txn::State;
use crate::wire::request::Value;
use crate::wire::response::Tag;

/// No transaction is opened, so Postgres decides whether one is needed.
pub async fn maintain(run: &mut StatementRun<'_>, text: &Text<'_>) -> Result<Tag> {
    let (is_first, context) = (!run.txn.may_have_written(), rough_context(run, false).await?);
    if run.txn.is_pinned() && is_temporary(text, &context)? {
        return on_home_alone(run, text, &context).await;
    }
    let context = if text.is_any(0, &["drop", "alter"]) { begin_change(run, false).await? } else { context };
    let all = match text.is(0, "lock") && run.defers_snapshot(&context).await {
        true => join_all_as_they_are(run, &context).await?,
        false => join_all(run, &context).await?,
    };
    // Home goes last, so that a drop that fails midway can be run again with IF EXISTS.
    if text.is_any(0, &["drop", "alter"]) && run.txn.state() == State::Idle {
        run.follow(others(&context), text.sql, &[]).await?;
        let tag = run.ask(run.home(), text.sql, &[]).await?.tag;
        return reconcile_alone(run, &Extent::All, &context).await.map(|()| tag);
    }
    // These shut others out, and lose nothing by starting over.
    let is_exclusive = text.is(0, "cluster") || text.is(0, "reindex") && !text.mentions("concurrently");
    let tag = match run.txn.state() {
        State::Idle if is_exclusive || text.is(0, "vacuum") && text.mentions("full") => {
            let work = async |run: &mut StatementRun<'_>| {
                join_all(run, &context).await?;
                run.lead_then_follow(all, text.sql).await
            };
            with_attempts(run, Locks::Tables, true, work).await?.tag
        }
        State::Idle => run.lead_then_follow(all, text.sql).await?.tag,
        _ => lock_everywhere(run, all, is_first, text.sql).await?,
    };
    // The new indexes have other OIDs than those that the catalog knows.
    if text.is(0, "reindex") && !is_exclusive && run.txn.state() == State::Idle {
        reconcile_alone(run, &Extent::All, &context).await?;
    }
    // The planner orders joins by home's row counts.
    if (text.mentions("analyze") || text.mentions("analyse")) && run.txn.state() == State::Idle {
        run.open_transaction();
        join_all(run, &context).await?;
        run.env.changes.schema = true;
    }
    Ok(tag)
}

async fn reconcile_alone(run: &mut StatementRun<'_>, extent: &Extent, context: &Context) -> Result<()> {
    run.open_transaction();
    reconcile(run, extent, context).await
}

/// Each machine's indexes on the table, with whether they are valid.
async fn list_indexes(
    run: &mut StatementRun<'_>,
    table: &str,
    machines: MachineSet,
) -> Result<Vec<BTreeSet<(String, bool)>>> {
    let sql = "SELECT indexrelid::pg_catalog.regclass::text, indisvalid FROM pg_catalog.pg_index \
               WHERE indrelid = pg_catalog.to_regclass($1)";
    let replies = run.ask_each(machines, sql, &[Value::text(table)]).await?;
    let index = |reply: &Reply, row| Some((reply.text(row, 0)?.to_owned(), reply.text(row, 1)? == "t"));
    Ok(replies.iter().map(|reply| (0..reply.rows.len()).filter_map(|row| index(reply, row)).collect()).collect())
}

async fn drop_index(run: &mut StatementRun<'_>, machine: MachineId, index: &str) -> Result<()> {
    run.follow(MachineSet::only(machine), &format!("DROP INDEX CONCURRENTLY IF EXISTS {index}"), &[]).await
}

/// It can't be rolled back, so a failure drops what was built, and a rerun drops what that missed.
pub async fn index_concurrently(
    run: &mut StatementRun<'_>,
    text: &Text<'_>,
    table: &[String],
    name: Option<&str>,
) -> Result<Tag> {
    let context = run.context().await?;
    if run.txn.state() != State::Idle || (run.txn.is_pinned() && is_temporary(text, &context)?) {
        return on_home_alone(run, text, &context).await;
    }
    let context = begin_change(run, true).await?;
    let extent = Extent::Unlocked(table.to_vec());
    let (all, table) = (context.snapshot.map.machines(), quote::qualified(table));
    let mut before = list_indexes(run, &table, all).await?;
    let is_named = |index: &str| {
        name.is_some()
            && Text::new(index, true).qualified_name(0).and_then(|(mut parts, _)| parts.pop()).as_deref() == name
    };
    if !before.iter().all(|own| own.iter().any(|(index, valid)| *valid && is_named(index))) {
        for (machine, own) in all.iter().zip(&mut before) {
            for (index, _) in own.extract_if(.., |(index, _)| is_named(index)).collect::<Vec<_>>() {
                drop_index(run, machine, &index).await?;
            }
        }
    }
    let built = async {
        let home = context.snapshot.home().dialer.name.as_str();
        let blame = |error: Error| if error.code().starts_with("42") { error } else { name_machine(error, home) };
        run.ask(run.home(), text.sql, &[]).await.map_err(blame)?;
        run.follow(others(&context), text.sql, &[]).await?;
        reconcile_alone(run, &extent, &context).await
    };
    let Err(error) = built.await else { return Ok(Tag::new("CREATE INDEX")) };
    run.txn.quiesce().await;
    run.txn.roll_back().await;
    run.env.end_transaction();
    for (machine, before) in all.iter().zip(before) {
        let undone = async {
            run.join_one(machine, &context).await?;
            let now = list_indexes(run, &table, MachineSet::only(machine)).await?.pop().unwrap_or_default();
            for (index, _) in now.iter().filter(|(index, _)| before.iter().all(|(old, _)| old != index)) {
                drop_index(run, machine, index).await?;
            }
            Ok::<(), Error>(())
        };
        if undone.await.is_err() {
            run.txn.quiesce().await;
        }
    }
    Err(error)
}
