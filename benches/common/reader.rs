//! One client that reads pgbench's accounts by key. Unlike pgbench, it can choose each key's machine itself.

use std::time::Instant;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tokio_postgres::types::Type;
use tokio_postgres::{Client, Statement};

use crate::support::*;

const READ: &str = "SELECT abalance FROM pgbench_accounts WHERE aid =";

/// Each key, and its machine.
pub type Keys = Vec<(i32, usize)>;

pub async fn find_keys(machines: &[Login]) -> Keys {
    let mut keys = Keys::new();
    for (machine, login) in machines.iter().enumerate() {
        let own = login.connect().await.query("SELECT aid FROM pgbench_accounts", &[]).await.unwrap();
        keys.extend(own.iter().map(|row| (row.get(0), machine)));
    }
    keys
}

pub struct KeyReader {
    connections: Vec<(Client, Option<Statement>)>,
    is_simple: bool,
    random: StdRng,
}

impl KeyReader {
    /// With a login for each machine, or one for all. `mode` is one of pgbench's.
    pub async fn connect(logins: &[Login], mode: &str) -> Self {
        let mut connections = Vec::new();
        for login in logins {
            let client = login.connect().await;
            let prepared = match mode {
                "prepared" => Some(client.prepare(&format!("{READ} $1")).await.unwrap()),
                _ => None,
            };
            connections.push((client, prepared));
        }
        Self { connections, is_simple: mode == "simple", random: StdRng::from_os_rng() }
    }

    /// Gives reads a second.
    pub async fn read(&mut self, keys: &Keys, count: usize) -> f64 {
        let start = Instant::now();
        for _ in 0..count {
            let (key, machine) = keys[self.random.random_range(..keys.len())];
            let found = match &self.connections[machine % self.connections.len()] {
                (client, Some(prepared)) => client.query(prepared, &[&key]).await.unwrap().len(),
                (client, None) if self.is_simple => rows(client, &format!("{READ} {key}")).await.len(),
                (client, None) => client.query_typed(&format!("{READ} $1"), &[(&key, Type::INT4)]).await.unwrap().len(),
            };
            assert_eq!(found, 1, "key {key}");
        }
        count as f64 / start.elapsed().as_secs_f64()
    }
}
