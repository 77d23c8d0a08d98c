//! Keeping a machine's functions, views and admins as this proxy has them.

use tokio_postgres::Transaction;
use tokio_postgres::error::SqlState;

use crate::error::Result;
use crate::sql::shape;
use crate::sql::text::Text;

/// Rises in each release that changes the routines. They must still serve the proxies of the release before.
pub const VERSION: i32 = 1;

/// In order of dependence.
const ROUTINES: &str = concat!(
    include_str!("sql/common.sql"),
    include_str!("sql/rights.sql"),
    include_str!("sql/scope.sql"),
    include_str!("sql/seal.sql"),
    include_str!("sql/membership.sql"),
    include_str!("sql/scheme.sql"),
    include_str!("sql/rules.sql"),
    include_str!("sql/references.sql"),
    include_str!("sql/guards.sql"),
    include_str!("sql/muting.sql"),
    include_str!("sql/checks.sql"),
    include_str!("sql/bind.sql"),
    include_str!("sql/layouts.sql"),
    include_str!("sql/ids.sql"),
    include_str!("sql/indexes.sql"),
    include_str!("sql/sequences.sql"),
    include_str!("sql/rising.sql"),
    include_str!("sql/supplied.sql"),
    include_str!("sql/probes.sql"),
    include_str!("sql/constraints.sql"),
    include_str!("sql/large.sql"),
    include_str!("sql/referring.sql"),
    include_str!("sql/capture.sql"),
    include_str!("sql/apply.sql"),
    include_str!("sql/reconcile.sql"),
    include_str!("sql/commit.sql"),
    include_str!("sql/visibility.sql"),
    include_str!("sql/code.sql"),
    include_str!("sql/describe.sql"),
    include_str!("sql/inspect.sql"),
    include_str!("sql/moves.sql"),
    include_str!("sql/holds.sql"),
    include_str!("sql/stream.sql"),
    include_str!("sql/shadows.sql"),
    include_str!("sql/views.sql"),
    include_str!("sql/replace.sql"),
    include_str!("sql/foreign.sql"),
    include_str!("sql/activity.sql"),
    include_str!("sql/firing.sql"),
    include_str!("sql/home.sql"),
    include_str!("sql/access.sql"),
    include_str!("sql/clocks.sql"),
    include_str!("sql/session.sql"),
    include_str!("sql/functions.sql"),
    include_str!("sql/roles.sql"),
    include_str!("sql/join.sql"),
    include_str!("sql/verify.sql"),
    include_str!("sql/observe.sql"),
    include_str!("sql/interpreter.sql"),
    include_str!("sql/monitor.sql"),
    include_str!("sql/notifications.sql"),
);

/// The statements that drop a routine, after the routines that use it. With no CASCADE, a user's view or a guard
/// that depends on one fails the upgrade, and is not lost.
const DROPS: &str = "WITH RECURSIVE doomed (class, id, depth) AS (
        SELECT tableoid, oid, 0 FROM pg_proc WHERE $1 = 'FUNCTION' AND pronamespace = 'keyway'::regnamespace AND proname = $2::text
        UNION SELECT tableoid, oid, 0 FROM pg_class WHERE $1 = 'VIEW' AND relnamespace = 'keyway'::regnamespace AND relname = $2::text
        UNION SELECT CASE WHEN ev_class IS NULL THEN classid ELSE 'pg_class'::regclass END, coalesce(ev_class, objid), depth + 1
        FROM doomed JOIN pg_depend ON (refclassid, refobjid, deptype) = (class, id, 'n')
        LEFT JOIN pg_rewrite r ON (r.tableoid, r.oid) = (classid, objid) WHERE coalesce(ev_class, objid) <> id)
    SELECT format('DROP %s %s', type, identity) FROM doomed, pg_identify_object(class, id, 0)
    WHERE schema = 'keyway' AND type IN ('function', 'view') GROUP BY type, identity ORDER BY max(depth) DESC";

/// Replaces the functions and views, unless the machine has these or a later release's. The caller has locked
/// the identity row, or has just made it.
pub async fn sync(transaction: &Transaction<'_>) -> Result<()> {
    let stamp = "UPDATE keyway.identity SET routines = sha256($1), routines_version = $2
                 WHERE routines_version <= $2 AND routines IS DISTINCT FROM sha256($1)";
    if transaction.execute(stamp, &[&ROUTINES.as_bytes(), &VERSION]).await? == 0 {
        return Ok(());
    }
    let mut dropped = Vec::new();
    while let Some((kind, name)) = replace(transaction, &dropped).await? {
        for row in transaction.query(DROPS, &[&kind, &name]).await? {
            transaction.batch_execute(row.try_get(0)?).await?;
        }
        dropped.push(name);
    }
    Ok(())
}

/// Changes nothing, and gives the routine's kind and name, if one must be dropped first: Postgres replaces none
/// that is to have another result type or other columns.
async fn replace(transaction: &Transaction<'_>, dropped: &[String]) -> Result<Option<(String, String)>> {
    let needs_drop = [SqlState::INVALID_FUNCTION_DEFINITION, SqlState::INVALID_TABLE_DEFINITION];
    transaction.batch_execute("SAVEPOINT routines").await?;
    for range in shape::statements(ROUTINES.as_bytes(), true) {
        let Err(error) = transaction.batch_execute(&ROUTINES[range.clone()]).await else { continue };
        let text = Text::new(&ROUTINES[range], true);
        let name = text.after(0, "create or replace").and_then(|at| text.qualified_name(at + 1)?.0.pop());
        let name =
            name.filter(|name| !dropped.contains(name) && error.code().is_some_and(|own| needs_drop.contains(own)));
        let name = name.ok_or(error)?;
        transaction.batch_execute("ROLLBACK TO routines").await?;
        return Ok(Some((text.at(3).to_owned(), name)));
    }
    Ok(None)
}

pub async fn sync_admins(transaction: &Transaction<'_>, admins: &[String]) -> Result<()> {
    let replace = "WITH dropped AS (DELETE FROM keyway.admin WHERE role_name <> ALL ($1::text[]::name[]))
                   INSERT INTO keyway.admin SELECT unnest($1) ON CONFLICT DO NOTHING";
    transaction.execute(replace, &[&admins]).await?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use sha2::{Digest, Sha256};

    use super::*;

    #[test]
    fn the_version_rises_with_the_routines() {
        let digest = hex::encode(&Sha256::digest(ROUTINES)[..8]);
        assert_eq!(
            (VERSION, &*digest),
            (1, "9d01b7b604eb9d5e"),
            "raise VERSION if it has been released, and put the new pair here"
        );
    }
}
