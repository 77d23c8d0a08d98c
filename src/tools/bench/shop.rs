//! The shop's tables, in a schema of their own, and the statements of each operation.

use std::fmt::Write;
use std::pin::pin;

use bytes::Bytes;
use futures::SinkExt;
use futures::future::try_join_all;
use tokio_postgres::types::ToSql;
use tokio_postgres::{Client, Statement};
use tracing::info;

use super::workload::{Operation, Request};
use crate::backend::{Connection, Target};
use crate::error::Result;

const KEYS: [(&str, &str); 3] = [("users", "id"), ("orders", "user_id"), ("payments", "user_id")];

/// Nothing makes `run` and `id` unique, so that a write that was made twice shows.
const TABLES: &str = "CREATE SCHEMA IF NOT EXISTS keyway_bench;
    CREATE TABLE IF NOT EXISTS keyway_bench.users (id bigint PRIMARY KEY, name text NOT NULL, balance bigint NOT NULL);
    CREATE TABLE IF NOT EXISTS keyway_bench.orders (
        user_id bigint NOT NULL REFERENCES keyway_bench.users, run bigint NOT NULL, id bigint NOT NULL,
        product integer NOT NULL, cents bigint NOT NULL, status text NOT NULL,
        placed_at timestamptz NOT NULL DEFAULT now());
    CREATE TABLE IF NOT EXISTS keyway_bench.payments (
        user_id bigint NOT NULL REFERENCES keyway_bench.users, run bigint NOT NULL, id bigint NOT NULL,
        cents bigint NOT NULL, paid_at timestamptz NOT NULL DEFAULT now());
    CREATE INDEX IF NOT EXISTS orders_by_user ON keyway_bench.orders (user_id, placed_at);
    CREATE INDEX IF NOT EXISTS orders_by_product ON keyway_bench.orders (product);
    CREATE INDEX IF NOT EXISTS payments_by_user ON keyway_bench.payments (user_id)";

const STATEMENTS: [&str; 6] = [
    "SELECT name, balance FROM keyway_bench.users WHERE id = $1",
    "SELECT product, cents, status FROM keyway_bench.orders WHERE user_id = $1 ORDER BY placed_at DESC LIMIT 10",
    "INSERT INTO keyway_bench.orders (user_id, run, id, product, cents, status) VALUES ($1, $2, $3, $4, $5, $6)",
    "INSERT INTO keyway_bench.payments (user_id, run, id, cents) VALUES ($1, $2, $3, $4)",
    "UPDATE keyway_bench.users SET balance = balance - $2 WHERE id = $1",
    "SELECT status, count(*), sum(cents) FROM keyway_bench.orders WHERE product = $1 GROUP BY status",
];

async fn is_keyway(client: &Client) -> Result<bool> {
    Ok(client.query_one("SELECT to_regclass('keyway.shards') IS NOT NULL", &[]).await?.try_get(0)?)
}

/// Creates what is missing of a shop with so many users. Gives whether it is in a cluster.
pub async fn set_up(target: &Target, users: u32) -> Result<bool> {
    let client = &target.connect().await?;
    let is_sharded = is_keyway(client).await?;
    let exists = "SELECT to_regclass('keyway_bench.payments_by_user') IS NOT NULL";
    if !client.query_one(exists, &[]).await?.try_get::<_, bool>(0)? {
        for (table, key) in KEYS.into_iter().filter(|_| is_sharded) {
            client.batch_execute(&format!("SELECT keyway.shard_table('keyway_bench.{table}', '{key}')")).await?;
        }
        client.batch_execute(TABLES).await?;
    }
    let last: i64 = client.query_one("SELECT coalesce(max(id), 0) FROM keyway_bench.users", &[]).await?.try_get(0)?;
    if last < i64::from(users) {
        info!("adding {} users to the shop", i64::from(users) - last);
        add_users(client, last + 1, users.into()).await?;
    }
    Ok(is_sharded)
}

async fn add_users(client: &Client, first: i64, last: i64) -> Result<()> {
    const BATCH: i64 = 2000;
    let mut copy = pin!(client.copy_in("COPY keyway_bench.users FROM STDIN").await?);
    for start in (first..=last).step_by(BATCH as usize) {
        let mut rows = String::new();
        (start..=last.min(start + BATCH - 1)).for_each(|id| _ = writeln!(rows, "{id}\tCustomer {id}\t0"));
        copy.send(Bytes::from(rows)).await?;
    }
    copy.finish().await?;
    Ok(client.batch_execute("ANALYZE keyway_bench.users").await?)
}

/// Leaves the schema if anything else has been put in it.
pub async fn remove(target: &Target) -> Result<()> {
    let client = &target.connect().await?;
    client.batch_execute("DROP TABLE IF EXISTS keyway_bench.payments, keyway_bench.orders, keyway_bench.users").await?;
    if is_keyway(client).await? {
        let rules = "SELECT keyway.plain_table('keyway_bench.' || name) FROM keyway.tables
                     WHERE schema = 'keyway_bench' AND name IN ('users', 'orders', 'payments')";
        client.batch_execute(rules).await?;
    }
    Ok(client.batch_execute("DROP SCHEMA IF EXISTS keyway_bench").await?)
}

/// One connection, with the statements prepared.
pub struct Shopper {
    pub connection: Connection,
    statements: Vec<Statement>,
    /// The running operation has sent what may commit it.
    pub may_have_committed: bool,
}

impl Shopper {
    pub async fn open(target: &Target) -> Result<Self> {
        let connection = target.connect().await?;
        let statements = try_join_all(STATEMENTS.map(|sql| connection.prepare(sql))).await?;
        Ok(Self { connection, statements, may_have_committed: false })
    }

    async fn run(&self, statement: usize, values: &[&(dyn ToSql + Sync)]) -> Result<()> {
        Ok(self.connection.query(&self.statements[statement], values).await.map(drop)?)
    }

    /// The rows that it stores carry `run` and `id`. After an error the caller must roll back.
    pub async fn perform(&mut self, request: Request, run: i64, id: i64) -> Result<()> {
        let [view, history, order, payment, debit, report] = std::array::from_fn(|statement| statement);
        let Request { operation, user, other, product, cents } = request;
        self.may_have_committed = operation == Operation::Order;
        let payers = match operation {
            Operation::View => return self.run(view, &[&user]).await,
            Operation::History => return self.run(history, &[&user]).await,
            Operation::Report => return self.run(report, &[&product]).await,
            Operation::Order => return self.run(order, &[&user, &run, &id, &product, &cents, &"placed"]).await,
            Operation::Checkout => &[(user, cents)][..],
            // Locking in one order, as a careful application does, leaves no room for deadlocks.
            Operation::Transfer if user < other => &[(user, cents), (other, -cents)],
            Operation::Transfer => &[(other, -cents), (user, cents)],
        };
        self.connection.batch_execute("BEGIN").await?;
        if operation == Operation::Checkout {
            self.run(order, &[&user, &run, &id, &product, &cents, &"paid"]).await?;
        }
        for (payer, cents) in payers {
            self.run(payment, &[payer, &run, &id, cents]).await?;
            self.run(debit, &[payer, cents]).await?;
        }
        self.may_have_committed = true;
        Ok(self.connection.batch_execute("COMMIT").await?)
    }
}
