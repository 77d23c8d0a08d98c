//! The custom settings that a session has defined. One reads NULL until it is first set, and no error undoes that.

use std::sync::Arc;

use tokio::time::timeout;

use super::{CLEAN_UP_LIMIT, State, Transaction};
use crate::backend::is_custom;
use crate::placement::MachineSet;
use crate::sql::names::ANY_CUSTOM;
use crate::sql::quote;

/// Those of the names that are custom, and that the session lacks.
pub fn new_among(txn: &Transaction, names: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<String> {
    let is_new = |name: &str| is_custom(name) && !txn.settings.custom.contains(name) && !txn.pools.has_default(name);
    names.into_iter().filter(|name| is_new(name.as_ref())).map(|name| name.as_ref().to_owned()).collect()
}

/// For settings that every member has defined, or is about to.
pub fn note(txn: &mut Transaction, names: impl IntoIterator<Item = impl AsRef<str>>) {
    for name in new_among(txn, names) {
        for (_, conn) in txn.conns(txn.machines()) {
            conn.custom.insert(name.clone());
            conn.settings = None;
        }
        Arc::make_mut(&mut txn.settings).custom.insert(name);
    }
}

/// For settings that the transaction's code may define. The members are asked after each statement, and at its end.
pub fn doubt(txn: &mut Transaction, names: impl IntoIterator<Item = impl AsRef<str>>) {
    for name in new_among(txn, names) {
        if name == ANY_CUSTOM {
            note(txn, [name]);
        } else {
            txn.current.doubtful_custom.insert(name);
        }
    }
}

/// Asks the members which of those they have defined. With `leaving`, only these are asked, and are rolled back first.
pub async fn settle(txn: &mut Transaction, leaving: Option<MachineSet>) {
    let (names, mut settings) = (quote::text_array(&txn.current.doubtful_custom), Arc::clone(&txn.settings));
    let rollback = if leaving.is_some() { "ROLLBACK; " } else { "" };
    let sql = format!(
        "{rollback}SELECT name FROM pg_catalog.unnest({names}) name WHERE pg_catalog.current_setting(name, true) IS NOT NULL"
    );
    for (_, conn) in txn.conns(txn.used().intersection(leaving.unwrap_or(txn.used()))) {
        let Ok(Ok(reply)) = timeout(CLEAN_UP_LIMIT, conn.run(&sql)).await else {
            conn.retire();
            continue;
        };
        for name in (0..reply.rows.len()).filter_map(|row| reply.text(row, 0)) {
            conn.custom.insert(name.to_owned());
            conn.settings = None;
            Arc::make_mut(&mut settings).custom.insert(name.to_owned());
        }
    }
    if settings != txn.settings {
        for (_, conn) in txn.conns(txn.machines().minus(leaving.unwrap_or_default())) {
            conn.learn_custom(&settings).await;
            conn.settings = None;
        }
    }
    let is_over = txn.state() == State::Idle;
    txn.current.doubtful_custom.retain(|name| !is_over && !settings.custom.contains(name));
    txn.settings = settings;
}
