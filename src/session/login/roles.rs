//! The roles that have logged in by the database's passwords, with the keys that the proxy passes on for them.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::catalog::Catalog;
use crate::config::{Credentials, PassedKeys, ScramKeys, Secret, control_password};
use crate::error::Result;

/// Clients that have proved nothing mustn't take all the control connections, which recovery needs.
const LOOKUPS: usize = 2;

#[derive(Clone)]
struct Known {
    /// A role that is dropped and made again must not lend its keys to the first one's sessions.
    oid: u32,
    keys: PassedKeys,
    /// The salt of the verifier that every machine has been given.
    shared: Arc<tokio::sync::Mutex<Vec<u8>>>,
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

    pub fn control_password(&self) -> Secret {
        control_password(&self.catalog.secret)
    }

    pub async fn look_up(&self, name: &str) -> Result<Option<(u32, String)>> {
        let _turn = self.lookups.acquire().await;
        self.catalog.verifier(name).await
    }

    pub async fn admit(&self, name: &str, oid: u32, keys: ScramKeys) -> Result<Credentials> {
        let own = {
            let mut known = self.known.lock();
            let new = || Known { oid, keys: PassedKeys(Arc::new(Mutex::new(keys.clone()))), shared: Arc::default() };
            let own = known.remove(name).filter(|own| own.oid == oid).unwrap_or_else(new);
            known.insert(name.to_owned(), own.clone());
            own
        };
        let mut shared = own.shared.lock().await;
        if *shared != keys.salt && self.catalog.share_verifier(name).await? {
            shared.clone_from(&keys.salt);
        }
        *own.keys.0.lock() = keys;
        Ok(Credentials { user: name.to_owned(), keys: Some(own.keys.clone()), ..Credentials::default() })
    }
}
