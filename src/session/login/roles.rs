//! The roles that have logged in by the database's passwords, with the keys that the proxy passes on for them.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::catalog::Catalog;
use crate::config::{Credentials, PassedKeys, ScramKeys};
use crate::error::Result;

/// Clients that have proved nothing mustn't take all the control connections, which recovery needs.
const LOOKUPS: usize = 2;

struct Known {
    /// A role that is dropped and made again must not lend its keys to the first one's sessions.
    oid: u32,
    keys: PassedKeys,
    /// The salt of the verifier that every machine has been given.
    shared: Option<Vec<u8>>,
}

pub(super) struct Roles {
    catalog: Arc<Catalog>,
    lookups: Semaphore,
    known: Mutex<HashMap<String, Known>>,
}

impl Roles {
    pub fn new(catalog: Arc<Catalog>) -> Self {
        Self { catalog, lookups: Semaphore::new(LOOKUPS), known: Mutex::default() }
    }

    pub async fn look_up(&self, name: &str) -> Result<Option<(u32, String)>> {
        let _turn = self.lookups.acquire().await;
        self.catalog.verifier(name).await
    }

    pub async fn admit(&self, name: &str, oid: u32, keys: ScramKeys) -> Result<Credentials> {
        let salt = Some(keys.salt.clone());
        let is_shared = || self.known.lock().get(name).is_some_and(|own| own.oid == oid && own.shared == salt);
        let is_shared = is_shared() || {
            let _turn = self.lookups.acquire().await;
            is_shared() || self.catalog.share_verifier(name).await?
        };
        let mut known = self.known.lock();
        let kept = known.remove(name).filter(|own| own.oid == oid).map(|own| own.keys);
        let passed = kept.unwrap_or_else(|| PassedKeys(Arc::new(Mutex::new(keys.clone()))));
        *passed.0.lock() = keys;
        known.insert(name.to_owned(), Known { oid, keys: passed.clone(), shared: salt.filter(|_| is_shared) });
        Ok(Credentials { user: name.to_owned(), keys: Some(passed), ..Credentials::default() })
    }
}
