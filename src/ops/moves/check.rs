//! What must hold before a move changes anything.

use std::collections::BTreeSet;

use super::CONTROL_LIMIT;
use super::tables::MovedTable;
use crate::catalog::{Machine, preflight};
use crate::error::{Error, Result, code};

/// Gives the source's tables.
pub async fn pair(source: &Machine, target: &Machine, is_of_home: bool) -> Result<Vec<MovedTable>> {
    preflight::check_replication(&source.dialer.name, &*source.control(CONTROL_LIMIT).await?).await?;
    let (ours, theirs) = tokio::try_join!(MovedTable::list(source, is_of_home), MovedTable::list(target, is_of_home))?;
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

pub async fn warn_of_consumers(machines: [&Machine; 2]) -> Result<()> {
    let slots = "SELECT slot_name::text FROM pg_replication_slots WHERE database = current_database() AND slot_name !~ '^keyway_'";
    for machine in machines {
        for slot in machine.control(CONTROL_LIMIT).await?.query_scalar::<String, _>(slots, &[]).await? {
            tracing::warn!(
                machine = machine.dialer.name,
                slot,
                "this slot will get the moved rows as inserts or deletes, in transactions with a message \"move\" of prefix \"keyway\""
            );
        }
    }
    Ok(())
}

fn facts(table: &MovedTable) -> impl Iterator<Item = String> {
    let columns = table
        .columns
        .iter()
        .map(|own| format!("column \"{}\" {}", own.name, own.type_name.as_deref().unwrap_or_default()));
    let parts =
        columns.chain(table.definitions.iter().cloned()).map(|part| format!("table {} with {part}", table.name));
    parts.chain([match table.scheme {
        Some(_) => format!("table {} sharded by \"{}\"", table.name, table.key.join(", ")),
        None => format!("plain table {}", table.name),
    }])
}
