//! An open session keeps the defaults that it logged in with, but Postgres gives every new pooled connection today's.
//! Where no SET can undo that, a statement that could tell the difference is refused.

use crate::error::{Error, Result};
use crate::exec::{Call, StatementRun};
use crate::placement::schema::Event;
use crate::sql::command::{Command, classify, is_query, object_kind};
use crate::sql::names::{Conduct, Names};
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
    let names = Names { schema: &snapshot.schema, path: &[], temporary: &[] };
    let of_code = |code: &str| names.effects_of_code(code).conduct;
    let conduct = match if is_query(&call.statement.sql) { Command::Query } else { classify(&text)? } {
        Command::Show(name) => Conduct { settings_read: [name].into(), ..Conduct::default() },
        Command::Do { code } => of_code(&code),
        Command::Query | Command::Call | Command::Copy(_) | Command::Declare(_) | Command::Explain(_) => {
            of_code(text.sql)
        }
        Command::Home { pins: true } | Command::IndexConcurrently { .. } => of_code(text.sql),
        // It runs expressions for the rows that are there, as a write of them would.
        Command::Define(definition) if definition.fills.is_some() || goes_through_rows(&text) => {
            let mut conduct = of_code(text.sql);
            let target = definition.alters.and_then(|mut name| name.pop());
            let targets: Vec<String> =
                if text.is(0, "refresh") { text.names().collect() } else { Vec::from_iter(target) };
            for table in targets.iter().flat_map(|name| snapshot.schema.relations_named(name)) {
                conduct.settings_read.extend(names.effects_of_write(table, Event::Insert).conduct.settings_read);
            }
            conduct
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
