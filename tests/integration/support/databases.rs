//! One test's databases.

use futures::future::join_all;

use super::login::VERIFIER;
use super::{CONTROL, Login, PATIENCE, run};

pub(super) const EMPTY: &str = "template0";
/// On the shared machines, a cluster that was set up once. Copying it takes a fraction of that time.
pub(super) const FOUNDED: &str = "founded";

/// A database of one name on several servers. Each takes megabytes, so they go when their test ends.
pub(super) struct Databases {
    servers: Vec<Login>,
    name: String,
}

impl Databases {
    /// Each server comes with the database that its own is a copy of.
    pub async fn create(servers: Vec<(Login, &str)>, name: &str, roles: &[String]) -> Self {
        let create = async |(server, template): &(Login, &str)| {
            let client = server.connect().await;
            run(&client, &format!("CREATE DATABASE {name} OWNER {CONTROL} TEMPLATE {template} STRATEGY file_copy"))
                .await;
            if *template == FOUNDED {
                // Prepared transactions and slots are the whole server's, and go by their cluster's name.
                let own = format!(
                    "UPDATE keyway.identity SET cluster = left(md5('{name}'), 16); DELETE FROM keyway.proxy;
                     UPDATE keyway.machine SET address = replace(address, '{FOUNDED}', '{name}')"
                );
                run(&server.clone().database(name).connect().await, &own).await;
            }
            for role in roles {
                let create = format!("CREATE ROLE {role} LOGIN PASSWORD '{VERIFIER}'");
                let tolerate = "EXCEPTION WHEN duplicate_object OR unique_violation THEN NULL";
                run(&client, &format!("DO $$ BEGIN {create}; {tolerate}; END $$")).await;
            }
        };
        join_all(servers.iter().map(create)).await;
        Self { servers: servers.into_iter().map(|(server, _)| server).collect(), name: name.into() }
    }

    async fn remove(&self, server: &Login) -> Result<(), tokio_postgres::Error> {
        let inside = server.clone().database(&self.name).try_connect().await?;
        let prepared = "SELECT format('ROLLBACK PREPARED %L', gid) FROM pg_prepared_xacts WHERE database = $1";
        for rollback in inside.query(prepared, &[&self.name]).await? {
            inside.batch_execute(rollback.get(0)).await?;
        }
        drop(inside);
        server.try_connect().await?.batch_execute(&format!("DROP DATABASE {} WITH (FORCE)", self.name)).await
    }
}

impl Drop for Databases {
    fn drop(&mut self) {
        // Failures are ignored, since a test may have crashed its machines.
        let remove = async || {
            tokio::time::timeout(PATIENCE, join_all(self.servers.iter().map(|server| self.remove(server)))).await.ok()
        };
        let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        std::thread::scope(|scope| drop(scope.spawn(|| runtime().block_on(remove()))));
    }
}
