//! What the control role does as another role, where being its member is not enough.

use tokio_postgres::Client;

use crate::sql::quote;

/// A superuser that the control role has been made a member of, if it isn't one itself.
pub const KNOWN_SUPERUSER: &str = "SELECT rolname FROM pg_roles WHERE rolsuper AND current_setting('is_superuser') = 'off'
    AND pg_has_role(oid, CASE WHEN current_setting('server_version_num')::int < 160000 THEN 'MEMBER' ELSE 'SET' END) ORDER BY 1 LIMIT 1";

/// Runs a statement that can't be in a transaction as the role that a query gives, if any. All is sent at once, so the
/// role is reset even if the caller stops waiting.
pub async fn run_as(client: &Client, role: &str, statement: &str) -> Result<(), tokio_postgres::Error> {
    let assume = format!("SELECT set_config('role', name, false) FROM ({role}) own (name) WHERE name IS NOT NULL");
    let (assumed, outcome, reset) = futures::join!(
        client.batch_execute(&assume),
        client.batch_execute(statement),
        client.batch_execute("RESET ROLE")
    );
    assumed.and(outcome).and(reset)
}

/// Only a superuser, or the role that prepared a transaction, may finish it.
pub async fn finish_prepared(client: &Client, name: &str, commits: bool) -> Result<(), tokio_postgres::Error> {
    let (name, verb) = (quote::literal(name), if commits { "COMMIT" } else { "ROLLBACK" });
    let role = format!(
        "SELECT coalesce(({KNOWN_SUPERUSER}), owner) FROM pg_prepared_xacts WHERE gid = {name} AND current_setting('is_superuser') = 'off'"
    );
    run_as(client, &role, &format!("{verb} PREPARED {name}")).await
}
