//! An open session keeps the defaults that it logged in with, but Postgres gives every new pooled connection today's.
//! Where no SET can undo that, a statement that could tell the difference is refused.

use crate::error::{Error, Result};
use crate::exec::{Call, StatementRun};
use crate::sql::command::{Command, classify, is_query, object_kind};
use crate::sql::copy::{Copy, Subject};
use crate::sql::names::{Conduct, Names};
use crate::sql::quote;
use crate::sql::text::Text;

/// These change what any statement does.
const PERVASIVE: [&str; 2] = ["session_replication_role", "lo_compat_privileges"];

fn goes_through_rows(text: &Text<'_>) -> bool {
    let kind = object_kind(text);
    text.is(0, "create") && text.is(kind, "index")
        || text.is(0, "alter")
            && text.is_any(kind, &["table", "domain"])
            && ["add", "type", "expression", "validate", "attach"].iter().any(|word| text.mentions(word))
}

pub fn check_defaults(run: &mut StatementRun<'_>, call: Call<'_>, standard_strings: bool) -> Result<()> {
    let snapshot = run.snapshot();
    run.env.follow_role(run.txn, &snapshot);
    if run.env.newer_defaults.is_empty() {
        return Ok(());
    }
    let text = Text::from_bytes(&call.statement.sql, standard_strings)?;
    // With no path, a name stands for all that have it.
    let names = Names { schema: &snapshot.schema, path: &[], temporary: &[], fired_apart: None };
    let of_code = |code: &str| names.effects_of_code(code).conduct;
    // Such a statement runs all that an INSERT into these tables would.
    let of_rows = |tables: &[String]| {
        let inserts = tables.iter().map(|name| format!("; INSERT INTO {}", quote::name(name)));
        of_code(&format!("{}\n{}", text.sql, inserts.collect::<String>()))
    };
    let own_name = |name: &[String]| Vec::from_iter(name.last().cloned());
    let conduct = match if is_query(&call.statement.sql) { Command::Query } else { classify(&text)? } {
        Command::Show(name) => Conduct { settings_read: [name].into(), ..Conduct::default() },
        Command::Do { code } => of_code(&code),
        Command::Copy(Copy { subject: Subject::Table(name), inward: true, .. }) => of_rows(&own_name(&name)),
        Command::Query | Command::Call | Command::Copy(_) | Command::Declare(_) | Command::Explain(_) => {
            of_code(text.sql)
        }
        Command::Home { pins: true } | Command::IndexConcurrently { .. } => of_code(text.sql),
        Command::Define(_) if text.is(0, "refresh") => of_rows(&Vec::from_iter(text.names())),
        Command::Define(definition) if definition.fills.is_some() || goes_through_rows(&text) => {
            of_rows(&own_name(&definition.alters.unwrap_or_default()))
        }
        _ => return Ok(()),
    };
    let is_read = |name: &&String| {
        let is_own = run.txn.settings.values.contains_key(*name)
            || conduct.settings.contains_key(*name)
            || conduct.custom.contains(*name);
        let reads = |own: &String| own == *name || own == "*" || own == "all" && !name.contains('.');
        !is_own && (PERVASIVE.contains(&name.as_str()) || conduct.settings_read.iter().any(reads))
    };
    run.env.newer_defaults.iter().find(is_read).map_or(Ok(()), |name| {
        Err(Error::refusal(
            format!(
                "setting \"{name}\" has had a new default since this session began, and Keyway can't keep the old one"
            ),
            "Connect again, or SET it in this session.",
        ))
    })
}
