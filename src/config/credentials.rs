//! What a role proves itself to the machines with.

use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;

/// A password. It has no `Display`, and its `Debug` hides it.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(pub(super) String);

impl Secret {
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl From<&str> for Secret {
    fn from(text: &str) -> Self {
        Self(text.to_owned())
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}

/// It has one of the three kinds of proof, or none.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Credentials {
    pub user: String,
    pub password: Option<Secret>,
    /// A shell command that prints a password, which may soon expire.
    pub command: Option<Secret>,
    pub keys: Option<PassedKeys>,
}

/// What a client's SCRAM login leaves the proxy with. It opens any server that has the same verifier.
#[derive(Clone)]
pub struct ScramKeys {
    pub salt: Vec<u8>,
    pub client_key: Vec<u8>,
    pub server_key: Vec<u8>,
}

/// One role's, from its latest login. Its sessions share them, so that all follow a new password.
#[derive(Clone)]
pub struct PassedKeys(pub Arc<Mutex<ScramKeys>>);

impl PartialEq for PassedKeys {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for PassedKeys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}
