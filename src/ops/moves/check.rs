//! What must hold before a move changes anything.

use std::collections::BTreeSet;

use super::CONTROL_LIMIT;
use super::tables::MovedTable;
use crate::catalog::Machine;
use crate::error::{Error, Result, code};

/// Gives the source's tables.
pub async fn pair(source: &Machine, target: &Machine) -> Result<Vec<MovedTable>> {
    can_send_changes(source).await?;
    let (ours, theirs) = tokio::try_join!(MovedTable::list(source), MovedTable::list(target))?;
    for (machine, table) in ours.iter().map(|table| (source, table)).chain(theirs.iter().map(|table| (target, table))) {
        if let Some((obstacle, hint)) = &table.obstacle {
            let message = format!("table {} on machine \"{}\" {obstacle}", table.name, machine.dialer.name);
            return Err(Error::new(code::WRONG_STATE, message).hint(hint));
        }
    }
    let [here, there] = [&ours, &theirs].map(|tables| tables.iter().flat_map(facts).collect::<BTreeSet<String>>());
    let Some(odd) = here.symmetric_difference(&there).next() else { return Ok(ours) };
    let [has, lacks] = if here.contains(odd) { [source, target] } else { [target, source] }.map(|own| &own.dialer.name);
    Err(Error::new(code::WRONG_STATE, format!("machine \"{has}\" has {odd}, and machine \"{lacks}\" does not"))
        .hint("Make their schemas agree; keyway verify lists all that differs."))
}

fn facts(table: &MovedTable) -> impl Iterator<Item = String> {
    let columns = table
        .columns
        .iter()
        .map(|own| format!("column \"{}\" {}", own.name, own.type_name.as_deref().unwrap_or_default()));
    let parts =
        columns.chain(table.definitions.iter().cloned()).map(|part| format!("table {} with {part}", table.name));
    parts.chain([format!("table {} sharded by \"{}\"", table.name, table.key.join(", "))])
}

async fn can_send_changes(source: &Machine) -> Result<()> {
    let checks = [
        (
            "current_setting('wal_level') = 'logical'",
            "does not have wal_level = logical",
            "Set wal_level = logical in its postgresql.conf, and restart it.",
        ),
        (
            "(SELECT count(*) FROM pg_replication_slots WHERE NOT (temporary AND slot_name LIKE 'keyway%'))
                < current_setting('max_replication_slots')::int",
            "has no free replication slot",
            "Drop one that is unused, or raise max_replication_slots and restart it.",
        ),
        (
            "(SELECT count(*) FROM pg_stat_replication WHERE application_name NOT LIKE 'keyway%')
                < current_setting('max_wal_senders')::int",
            "has no free WAL sender",
            "Raise max_wal_senders, and restart it.",
        ),
    ];
    let client = source.control(CONTROL_LIMIT).await?;
    for (condition, problem, hint) in checks {
        if client.query_typed(&format!("SELECT WHERE {condition}"), &[]).await?.is_empty() {
            return Err(
                Error::new(code::WRONG_STATE, format!("machine \"{}\" {problem}", source.dialer.name)).hint(hint)
            );
        }
    }
    Ok(())
}
