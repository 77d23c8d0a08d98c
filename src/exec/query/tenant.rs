//! Asking a machine for the keys that the session's settings give. See `plan::tenant`.

use std::sync::Arc;

use crate::error::{Error, Result, code};
use crate::exec::environment::ComputedKeys;
use crate::exec::{Context, StatementRun};
use crate::plan::{Computation, Computed, Confinement, KEY_VALUE, Keys, OpenKeys, cannot_confine};
use crate::sql::constant::Values;
use crate::wire::request::Value;

/// The most that a session remembers.
const MAX_BYTES: usize = 16 << 10;

async fn compute(run: &mut StatementRun<'_>, wanted: &Computation, context: &Context) -> Result<Option<Computed>> {
    run.env
        .computed
        .take_if(|known| known.version != context.version || !Arc::ptr_eq(&known.settings, &run.txn.settings));
    if let Some((_, result)) = run.env.computed.iter().flat_map(|known| &known.results).find(|(own, _)| own == wanted) {
        return Ok(result.clone());
    }
    run.take_due_snapshot().await?;
    let machine = run.join_any(context).await?;
    let arguments = [&wanted.value, &wanted.condition].map(Value::text);
    run.muted = run.txn.machines();
    let reply = run.ask(machine, "SELECT * FROM keyway.compute($1, $2)", &arguments).await;
    run.muted = Default::default();
    let reply = reply?;
    let (is_array, text) = (reply.text(0, 1) == Some("t"), reply.text(0, 2).map(str::to_owned));
    let result =
        reply.text(0, 0).and_then(|own| own.parse().ok()).map(|type_oid| Computed { type_oid, is_array, text });
    let (version, settings) = (context.version, Arc::clone(&run.txn.settings));
    let known = &mut run
        .env
        .computed
        .get_or_insert_with(|| Box::new(ComputedKeys { version, settings, results: Vec::new() }))
        .results;
    known.push((wanted.clone(), result.clone()));
    let size = |(own, result): &(Computation, Option<Computed>)| {
        own.value.len() + own.condition.len() + result.iter().flat_map(|own| &own.text).map(String::len).sum::<usize>()
    };
    if known.iter().map(size).sum::<usize>() > MAX_BYTES {
        known.clear();
    }
    Ok(result)
}

pub async fn keys_by_settings(run: &mut StatementRun<'_>, keys: &OpenKeys, context: &Context) -> Result<Keys> {
    let mut results = Vec::new();
    for computation in &keys.computations {
        results.push(compute(run, computation, context).await?);
    }
    Ok(keys.given(&results))
}

/// For a statement that has had the conditions of `keyway.key` added.
pub async fn check_confined(
    run: &mut StatementRun<'_>,
    own: &Confinement,
    values: &Values<'_>,
    context: &Context,
) -> Result<()> {
    let key = compute(run, &Computation { value: KEY_VALUE.to_owned(), condition: "true".to_owned() }, context).await?;
    let key = key.and_then(|own| own.text).unwrap_or_default();
    if keys_by_settings(run, &own.used, context).await?.are_only(&key, values) != Some(true) {
        return Err(cannot_confine("this statement's views or functions")
            .hint("Give the key a value of its column's type. A view must show that column, and a function must be given the same key."));
    }
    match keys_by_settings(run, &own.stored, context).await?.are_only(&key, values) {
        Some(true) => Ok(()),
        Some(false) => Err(Error::new(code::NO_PRIVILEGE, "new row has another key than keyway.key names")),
        None => Err(cannot_confine("these new rows").hint("Give their key as a literal or a parameter.")),
    }
}
