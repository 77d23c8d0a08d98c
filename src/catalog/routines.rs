//! Keeping a machine's functions, views and admins as this proxy has them.

use tokio_postgres::Transaction;

use crate::error::Result;

/// In order of dependence.
const ROUTINES: &str = concat!(
    include_str!("sql/common.sql"),
    include_str!("sql/seal.sql"),
    include_str!("sql/membership.sql"),
    include_str!("sql/scheme.sql"),
    include_str!("sql/rules.sql"),
    include_str!("sql/guards.sql"),
    include_str!("sql/bind.sql"),
    include_str!("sql/layouts.sql"),
    include_str!("sql/ids.sql"),
    include_str!("sql/indexes.sql"),
    include_str!("sql/constraints.sql"),
    include_str!("sql/sequences.sql"),
    include_str!("sql/capture.sql"),
    include_str!("sql/apply.sql"),
    include_str!("sql/reconcile.sql"),
    include_str!("sql/commit.sql"),
    include_str!("sql/code.sql"),
    include_str!("sql/describe.sql"),
    include_str!("sql/inspect.sql"),
    include_str!("sql/moves.sql"),
    include_str!("sql/holds.sql"),
    include_str!("sql/shadows.sql"),
    include_str!("sql/foreign.sql"),
    include_str!("sql/activity.sql"),
    include_str!("sql/access.sql"),
    include_str!("sql/session.sql"),
    include_str!("sql/functions.sql"),
    include_str!("sql/join.sql"),
    include_str!("sql/verify.sql"),
);

/// Replaces the functions and views if their text has changed. The lock on the identity row keeps
/// two proxies from doing so at once.
pub async fn sync(transaction: &Transaction<'_>) -> Result<()> {
    let stamp = "UPDATE keyway.identity SET routines = sha256($1) WHERE routines IS DISTINCT FROM sha256($1)";
    if transaction.execute(stamp, &[&ROUTINES.as_bytes()]).await? > 0 {
        transaction.batch_execute(ROUTINES).await?;
    }
    Ok(())
}

pub async fn sync_admins(transaction: &Transaction<'_>, admins: &[String]) -> Result<()> {
    let replace = "WITH dropped AS (DELETE FROM keyway.admin WHERE role_name <> ALL ($1::text[]::name[]))
                   INSERT INTO keyway.admin SELECT unnest($1) ON CONFLICT DO NOTHING";
    transaction.execute(replace, &[&admins]).await?;
    Ok(())
}
