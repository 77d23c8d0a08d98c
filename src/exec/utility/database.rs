//! A client's `CREATE DATABASE` or `DROP DATABASE`.

use std::sync::Arc;

use crate::catalog::databases::{self, Turn};
use crate::error::{Error, Result, code};
use crate::exec::StatementRun;
use crate::sql::command::Database;
use crate::txn::State;
use crate::wire::response::{Severity, Tag};

pub async fn change_databases(run: &mut StatementRun<'_>, command: &Database) -> Result<Tag> {
    let tag = command.tag();
    if run.txn.state() != State::Idle {
        return Err(Error::new(code::ACTIVE_TRANSACTION, format!("{tag} cannot run inside a transaction block")));
    }
    let context = run.context().await?;
    let home = run.join_one(run.home(), &context).await?;
    let session =
        run.ask(home, "SELECT current_user, pg_catalog.current_setting('transaction_read_only')", &[]).await?;
    if session.text(0, 1) == Some("on") {
        return Err(Error::new(code::READ_ONLY, format!("cannot execute {tag} in a read-only transaction")));
    }
    let role = session.text(0, 0).ok_or_else(|| Error::internal("the session has no role"))?;
    let (first, config) = (Arc::clone(&run.worker.database.first_config.borrow()), run.worker.config());
    // Only this wait can be cancelled. After it, the client must learn the outcome.
    let turn = run.client.wait(Turn::take(&first)).await?;
    match command {
        Database::Create(request) => databases::create(&turn, role, &config.database, request).await?,
        Database::Drop(request) => match databases::drop(&turn, role, &config.database, request).await? {
            true => {}
            false if request.if_exists => {
                let notice = format!("database \"{}\" does not exist, skipping", request.name);
                run.client.report(Severity::Notice, &Error::new("00000", notice));
            }
            false => return Err(databases::unknown(&request.name)),
        },
    }
    Ok(Tag::new(tag))
}
