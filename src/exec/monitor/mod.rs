//! Gathering the facts that `sql::monitor` puts into a statement.

mod activity;
pub mod signals;
mod totals;

use std::collections::HashMap;

use itertools::Itertools;
use serde_json::Value as Json;

use self::activity::Activity;
use super::effects::schema::others;
use super::{Context, StatementRun};
use crate::error::Result;
use crate::plan::Access;
use crate::replication::publisher::survey;
use crate::sql::monitor::{Monitoring, Topic, counted_key, resets_counters};
use crate::sql::quote;
use crate::sql::session::Replacement;
use crate::sql::text::Text;

/// The rows of the two views that only the session can give.
#[derive(Default)]
pub struct SessionLists {
    pub prepared_statements: Json,
    pub cursors: Json,
}

pub async fn show_cluster(run: &mut StatementRun<'_>, text: &Text<'_>, context: &Context) -> Result<Vec<Replacement>> {
    if resets_counters(text) {
        run.open_transaction();
        run.enlist(others(context), Access::Reads, context).await?;
        run.ask_each(others(context), text.sql, &[]).await?;
    }
    let (monitoring, mut facts, mut activity) = (Monitoring::of(text, context.names()), HashMap::new(), None);
    if monitoring.topics().any(|own| matches!(own, Topic::Activity | Topic::Locks | Topic::Blockers | Topic::Signals)) {
        activity = Some(Activity::gather(run, monitoring.topics().contains(&Topic::Locks), context).await?);
    }
    for topic in monitoring.topics().unique() {
        let lists = run.session_lists.as_deref();
        let own = match (topic, &activity) {
            (Topic::Activity, Some(activity)) => activity.rows(),
            (Topic::Locks, Some(activity)) => activity.locks(),
            (Topic::Blockers, Some(activity)) => activity.blockers(),
            (Topic::Signals, Some(activity)) => signals::offer(run, activity),
            (Topic::OwnPid, _) => run.client.link.presence.pid.get().into(),
            (Topic::PreparedStatements, _) => lists.map(|own| own.prepared_statements.clone()).unwrap_or_default(),
            (Topic::Cursors, _) => lists.map(|own| own.cursors.clone()).unwrap_or_default(),
            (Topic::Slots, _) => run.client.wait(survey::rows(&run.worker.database.catalog)).await?,
            (Topic::SlotsToDrop, _) => signals::offer_slots(run).await?,
            (Topic::Sizes, _) => {
                let names = monitoring.sized().map_or("NULL".to_owned(), |names| quote::text_array(&names));
                totals::by_home_oid(totals::ask(run, &format!("keyway.sharded_sizes({names})"), context).await?)
            }
            (Topic::DatabaseSize, _) => totals::by_home_oid(totals::ask(run, "keyway.database_size()", context).await?),
            (Topic::Counters(view), _) => {
                let call = format!("keyway.sharded_counters('{view}', '{}')", counted_key(view));
                totals::by_home_oid(totals::ask(run, &call, context).await?)
            }
            (Topic::Statements(view), _) => {
                let call = format!("keyway.statement_counters({})", quote::literal(view));
                totals::summed(totals::ask(run, &call, context).await?).into_iter().map(Json::Object).collect()
            }
            (_, None) => Json::Null,
        };
        facts.insert(topic, if own.is_null() { "[]".to_owned() } else { own.to_string() });
    }
    Ok(monitoring.replacements(|topic| facts.get(topic).cloned().unwrap_or_default()))
}
