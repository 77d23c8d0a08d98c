//! The login that `keyway import` and `keyway reshard` use on a proxy, where they need the control role's rights.

use sha2::{Digest, Sha256};

use super::{Config, PoolMode, Quota, Secret, User};

/// No role is likely to have this name.
pub const CONTROL_USER: &str = "keyway control";

/// Only the control role can read the cluster's secret, so only who has that role's login can work this out.
pub fn control_password(secret: &[u8]) -> Secret {
    Secret(hex::encode(Sha256::new().chain_update(CONTROL_USER).chain_update(secret).finalize()))
}

impl Config {
    pub fn control_user(&self) -> User {
        User {
            name: CONTROL_USER.to_owned(),
            password: None,
            on_machines: self.control.clone(),
            admin: true,
            pool_size: 4 * self.threads as u32,
            pool_mode: PoolMode::default(),
            fan_out: true,
            consistent_reads: true,
            replica_reads: false,
            quota: Quota::default(),
            key_quota: Quota::default(),
        }
    }
}
