//! Describing a client's statement. The session itself knows the columns of those that no machine would.

use std::rc::Rc;

use super::state::SessionState;
use crate::error::Result;
use crate::exec::{
    Description, Statement, StatementRun, describe_afresh, failed_transaction, route_fields, several_commands, validate,
};
use crate::sql::command::{Command, is_query};
use crate::sql::shape;
use crate::sql::text::Text;
use crate::txn::State;

/// Checks the statement, as a client's Parse does, and keeps its description.
pub async fn describe_statement(
    run: &mut StatementRun<'_>,
    state: &mut SessionState,
    statement: &Statement,
) -> Result<Rc<Description>> {
    if is_query(&statement.sql) {
        return validate(run, statement).await;
    }
    let command = classify(&Text::from_bytes(&statement.sql, state.settings.standard_strings())?)?;
    if run.txn.state() == State::Failed && !command.ends_failure() {
        return Err(failed_transaction());
    }
    let fields = match command {
        // Asking a machine would take its snapshot, ahead of SET TRANSACTION.
        Command::Empty
        | Command::Transaction(_)
        | Command::Set(_)
        | Command::ImportSnapshot(_)
        | Command::Lock
        | Command::DiscardAll
        | Command::Listen(_)
        | Command::Prepare(_)
        | Command::Close(_)
        | Command::Fetch { moves: true, .. }
        | Command::Deallocate(_) => None,
        Command::Execute(execute) => {
            let known = state.statements.get(execute.name.as_bytes()).ok().and_then(|named| named.described());
            known.and_then(|known| known.fields.clone())
        }
        Command::Fetch { name, .. } => state.cursors.description(run, &name).await?.fields,
        Command::Explain(explain) if explain.route => {
            let (id, inner) = describe_afresh(run, &statement.sql[explain.statement], &statement.declared).await?;
            return Ok(statement.keep_description(id, Description { fields: Some(route_fields()), ..inner }.into()));
        }
        _ => return validate(run, statement).await,
    };
    Ok(statement.keep_description(0, Description { parameters: statement.declared.to_vec(), fields }.into()))
}

pub fn classify(text: &Text<'_>) -> Result<Command> {
    if text.mentions(";") && shape::statements(text.sql.as_bytes(), text.standard_strings).len() > 1 {
        return Err(several_commands());
    }
    crate::sql::command::classify(text)
}
