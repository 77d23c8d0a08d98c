//! The tables that DDL is waiting to lock.
//!
//! On one server, a transaction that doesn't have a table yet queues behind such DDL, and one that has it goes on.
//! A machine can't tell the two apart, so the proxies hold the newcomers back.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio_postgres::types::Type;

use super::Catalog;
use crate::error::Result;

/// Home's list as JSON: each name, with the milliseconds that it has left.
pub(super) const AWAITED: &str =
    "(SELECT coalesce(json_object_agg(name, ceil(extract(epoch FROM until - now()) * 1000)), '{}')::text
    FROM keyway.awaited_table WHERE until > now())";

#[derive(Default)]
pub struct AwaitedTables {
    has_any: AtomicBool,
    until: Mutex<HashMap<String, Instant>>,
}

impl AwaitedTables {
    pub(super) fn replace(&self, milliseconds: HashMap<String, u32>) {
        let (now, mut until) = (Instant::now(), self.until.lock());
        *until =
            milliseconds.into_iter().map(|(name, left)| (name, now + Duration::from_millis(left.into()))).collect();
        self.has_any.store(!until.is_empty(), Ordering::Relaxed);
    }

    pub fn has_any(&self) -> bool {
        self.has_any.load(Ordering::Relaxed)
    }

    pub fn contains(&self, name: &str) -> bool {
        self.until.lock().get(name).is_some_and(|until| *until > Instant::now())
    }
}

/// Has all proxies keep newcomers from these tables for so long, or with zero, no longer.
pub async fn await_tables(catalog: &Catalog, names: &[String], time: Duration) -> Result<()> {
    let arguments = [(&names as _, Type::TEXT_ARRAY), (&(time.as_millis() as i32) as _, Type::INT4)];
    catalog.home().await?.query_typed("SELECT keyway.await_tables($1, $2)", &arguments).await?;
    Ok(())
}
