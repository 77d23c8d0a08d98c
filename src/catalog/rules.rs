//! Applying the table rules of the settings file.

use futures::future::try_join_all;

use super::INSTALL_LIMIT;
use super::control::Link;
use super::members::Machine;
use crate::config::TableRule;
use crate::error::{Error, Result, field};

/// A name with no schema means a table in `public`.
const ARGUMENTS: &str = "$1, '{public}', CASE WHEN $2::text IS NULL THEN 'reference' ELSE 'sharded' END, $2";

/// Needs only home if the rules are all in force already.
pub async fn apply(rules: &[TableRule], machines: &[Machine]) -> Result<()> {
    let Some(home) = machines.first() else { return Ok(()) };
    let mut missing = Vec::new();
    let client = home.control(INSTALL_LIMIT).await?;
    for rule in rules {
        let row = client.query_one(&format!("SELECT keyway.has_rule({ARGUMENTS})"), &[&rule.name, &rule.key]).await;
        if !row.map_err(|error| in_rule(rule, error))?.try_get::<_, bool>(0)? {
            missing.push(rule);
        }
    }
    if missing.is_empty() {
        return Ok(());
    }
    let announce = "UPDATE keyway.cluster SET revision = revision + 1; NOTIFY keyway_catalog";
    let change = async {
        let mut links = try_join_all(machines.iter().map(|machine| machine.connect(INSTALL_LIMIT))).await?;
        change_everywhere(&mut links, &missing, announce).await
    };
    change.await.map_err(|error| prefixed("cannot apply the configuration's table rules", error))
}

/// Declares the rules and reconciles on every machine, then runs `finish` on home.
///
/// Nothing commits until every machine has agreed, and home commits last. So if the commits are cut
/// short, home still lacks the change, and the next start makes it again.
pub async fn change_everywhere(links: &mut [Link], rules: &[&TableRule], finish: &str) -> Result<()> {
    let mut transactions = Vec::new();
    let mut from_home: Option<String> = None;
    for link in links {
        let transaction = link.transaction().await?;
        transaction.batch_execute("SET LOCAL keyway.everywhere = on; SET LOCAL synchronous_commit = on").await?;
        for rule in rules {
            let declare = format!("SELECT keyway.set_rule({ARGUMENTS})");
            transaction.execute(&declare, &[&rule.name, &rule.key]).await.map_err(|error| in_rule(rule, error))?;
        }
        let row = transaction.query_one("SELECT keyway.reconcile($1)", &[&from_home]).await?;
        if transactions.is_empty() {
            from_home = row.try_get(0)?;
            transaction.batch_execute(finish).await?;
        }
        transactions.push(transaction);
    }
    for transaction in transactions.into_iter().rev() {
        transaction.commit().await?;
    }
    Ok(())
}

fn in_rule(rule: &TableRule, error: tokio_postgres::Error) -> Error {
    prefixed(&format!("in the rule for table {}", rule.name), error.into())
}

fn prefixed(prefix: &str, error: Error) -> Error {
    let message = format!("{prefix}: {}", error.message());
    error.with(field::MESSAGE, message)
}
