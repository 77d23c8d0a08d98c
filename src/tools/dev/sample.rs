//! A small shop, created through the proxy as any application would create it.

use std::pin::pin;

use anyhow::Result;
use bytes::Bytes;
use futures::SinkExt;
use tokio_postgres::{Client, NoTls, SimpleQueryMessage};

pub const QUERIES: &str = "\
The sample shop has countries, products, customers and orders. Try:

    SELECT * FROM orders WHERE customer_id = 42;
    EXPLAIN (ROUTE) SELECT * FROM orders WHERE customer_id = 42;
    SELECT status, count(*), sum(total) FROM orders GROUP BY status ORDER BY status;
    SELECT c.name, o.total FROM customers c JOIN orders o ON o.customer_id = c.id ORDER BY o.total DESC LIMIT 5;
    SELECT * FROM keyway.tables;
";

const CUSTOMERS: usize = 1000;
const COUNTRIES: [(&str, &str); 6] =
    [("BR", "Brazil"), ("DE", "Germany"), ("IN", "India"), ("JP", "Japan"), ("KE", "Kenya"), ("US", "United States")];
/// Names, and prices in cents.
const PRODUCTS: [(&str, usize); 7] = [
    ("Brass key", 450),
    ("Key ring", 199),
    ("Padlock", 1275),
    ("Door chain", 890),
    ("Deadbolt", 3400),
    ("Cash box", 2650),
    ("Wall safe", 18900),
];
const GIVEN_NAMES: [&str; 9] = ["Amara", "Björn", "Chen", "Divya", "Emeka", "Farah", "Goro", "Inês", "Zoë"];
const FAMILY_NAMES: [&str; 7] = ["Alves", "Becker", "Iyer", "Kamau", "Mori", "O'Neill", "Reyes"];
const STATUSES: [&str; 5] = ["new", "paid", "shipped", "shipped", "shipped"];

struct SampleTable {
    name: &'static str,
    /// None for a reference table.
    key: Option<&'static str>,
    columns: &'static str,
    /// As lines of CSV.
    rows: fn() -> String,
}

/// Parents come before their children.
const TABLES: [SampleTable; 4] = [
    SampleTable { name: "countries", key: None, columns: "code text PRIMARY KEY, name text NOT NULL", rows: countries },
    SampleTable {
        name: "products",
        key: None,
        columns: "id int PRIMARY KEY, name text NOT NULL, price numeric(10, 2) NOT NULL",
        rows: products,
    },
    SampleTable {
        name: "customers",
        key: Some("id"),
        columns: "id bigint PRIMARY KEY, name text NOT NULL, country text NOT NULL REFERENCES countries",
        rows: customers,
    },
    SampleTable {
        name: "orders",
        key: Some("customer_id"),
        columns: "customer_id bigint REFERENCES customers, number int, product_id int NOT NULL REFERENCES products, \
                  quantity int NOT NULL, total numeric(10, 2) NOT NULL, status text NOT NULL, placed date NOT NULL, \
                  PRIMARY KEY (customer_id, number)",
        rows: orders,
    },
];

/// Each step is atomic and is skipped once done, so a run finishes an interrupted one and keeps the user's changes.
pub async fn load(url: &str) -> Result<()> {
    let (client, connection) = tokio_postgres::connect(url, NoTls).await?;
    tokio::spawn(connection);
    for SampleTable { name, key, columns, rows } in TABLES {
        if !has_rows(&client, &format!("SELECT 1 WHERE to_regclass('{name}') IS NOT NULL")).await? {
            let rule = match key {
                Some(key) => format!("SELECT keyway.shard_table('{name}', '{key}')"),
                None => format!("SELECT keyway.reference_table('{name}')"),
            };
            client.batch_execute(&rule).await?;
            client.batch_execute(&format!("CREATE TABLE {name} ({columns})")).await?;
        }
        if !has_rows(&client, &format!("SELECT 1 FROM {name} LIMIT 1")).await? {
            let mut copy = pin!(client.copy_in(&format!("COPY {name} FROM STDIN (FORMAT csv)")).await?);
            copy.send(Bytes::from(rows())).await?;
            copy.finish().await?;
        }
    }
    Ok(())
}

async fn has_rows(client: &Client, query: &str) -> Result<bool> {
    Ok(client.simple_query(query).await?.iter().any(|message| matches!(message, SimpleQueryMessage::Row(_))))
}

fn countries() -> String {
    COUNTRIES.iter().map(|(code, name)| format!("{code},{name}\n")).collect()
}

fn products() -> String {
    PRODUCTS.iter().zip(1..).map(|((name, cents), id)| format!("{id},{name},{}\n", money(*cents))).collect()
}

fn customers() -> String {
    let row =
        |id| format!("{id},{} {},{}\n", pick(&GIVEN_NAMES, id), pick(&FAMILY_NAMES, id), pick(&COUNTRIES, id / 4).0);
    (1..=CUSTOMERS).map(row).collect()
}

fn orders() -> String {
    let orders = (1..=CUSTOMERS).flat_map(|customer| (1..=1 + customer % 9).map(move |number| (customer, number)));
    let row = |(n, (customer, number)): (usize, _)| {
        let (product, quantity) = (n % PRODUCTS.len(), 1 + n % 11);
        let (total, status, day) = (money(PRODUCTS[product].1 * quantity), pick(&STATUSES, n / 2), 1 + n % 28);
        format!("{customer},{number},{},{quantity},{total},{status},2025-{number:02}-{day:02}\n", product + 1)
    };
    orders.enumerate().map(row).collect()
}

fn pick<T: Copy>(choices: &[T], n: usize) -> T {
    choices[n % choices.len()]
}

fn money(cents: usize) -> String {
    format!("{}.{:02}", cents / 100, cents % 100)
}
