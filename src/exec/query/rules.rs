//! Queries that change table rules.

use crate::error::{Error, Result, code};
use crate::exec::attempts::with_attempts;
use crate::exec::direct::send_as_written;
use crate::exec::effects::schema::{begin_change, others, reconcile, repeat_call};
use crate::exec::run::attempt::Locks;
use crate::exec::{Call, Fetch, Job, Outcome, StatementRun, deliver_rows, description_in};
use crate::sql::extent::Extent;
use crate::sql::names::Effect;
use crate::sql::text::Text;

/// A query that calls `keyway.shard_table` or its kin runs on every machine.
pub async fn change_rules(run: &mut StatementRun<'_>, job: &Job<'_>) -> Result<Outcome> {
    let call = Call { fetch: Fetch::All, ..job.call };
    if !run.env.user.admin {
        return Err(Error::new(code::NO_PRIVILEGE, "only an admin may change table rules")
            .hint("Set admin = true for the user."));
    }
    if job.route.effects.sharded.is_some() && job.route.keys != crate::plan::Keys::NONE {
        return Err(Error::refusal(
            "a statement that changes rules can't also read sharded tables",
            "Use a statement for each.",
        ));
    }
    let (is_first, context) = (!run.txn.may_have_written(), &*begin_change(run, true).await?);
    let (all, description) = (context.snapshot.map.machines(), description_in(run, call.statement, context).await?);
    run.client.describe(call, &description)?;
    run.client.acknowledge();
    let text = Text::from_bytes(&call.statement.sql, context.standard_strings)?;
    let change = async |run: &mut StatementRun<'_>| {
        run.txn.conns(all).for_each(|(_, conn)| conn.precede("SET LOCAL keyway.everywhere = on"));
        send_as_written(run.txn, Call { describe: None, ..call }, run.home(), b"", Fetch::All, context)?;
        let reply = run.replies(run.only_home()).await?.pop().unwrap_or_default();
        repeat_call(run, call, others(context), context).await?;
        run.txn.conns(all).for_each(|(_, conn)| conn.precede("SET LOCAL keyway.everywhere = off"));
        reconcile(run, &Extent::of(&text), context).await.map(|()| reply)
    };
    // Starting over would have such a function wait for good.
    let reply = match job.route.effects.has(Effect::LocksBriefly) {
        true => Box::pin(change(run)).await?,
        false => Box::pin(with_attempts(run, Locks::Tables, is_first, change)).await?,
    };
    deliver_rows(run, reply.rows, reply.tag, Fetch::All).await
}
