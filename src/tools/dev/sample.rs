//! A small shop, created through the proxy as any application would create it.

use anyhow::Result;
use tokio_postgres::{Client, NoTls, SimpleQueryMessage};

pub const QUERIES: &str = "\
The sample shop has countries, products, customers and orders. Try:

    SELECT * FROM orders WHERE customer_id = 42;
    EXPLAIN (ROUTE) SELECT * FROM orders WHERE customer_id = 42;
    SELECT status, count(*), sum(total) FROM orders GROUP BY status ORDER BY status;
    SELECT c.name, o.total FROM customers c JOIN orders o ON o.customer_id = c.id ORDER BY o.total DESC LIMIT 5;
    SELECT * FROM keyway.tables;
";

struct SampleTable {
    name: &'static str,
    /// None for a reference table.
    key: Option<&'static str>,
    columns: &'static str,
    /// A query that gives them.
    rows: &'static str,
}

/// Parents come before their children.
const TABLES: [SampleTable; 4] = [
    SampleTable {
        name: "countries",
        key: None,
        columns: "code text PRIMARY KEY, name text NOT NULL",
        rows: "VALUES ('BR', 'Brazil'), ('DE', 'Germany'), ('IN', 'India'), ('JP', 'Japan'), ('KE', 'Kenya'),
                      ('US', 'United States')",
    },
    SampleTable {
        name: "products",
        key: None,
        columns: "id int PRIMARY KEY, name text NOT NULL, price numeric(10, 2) NOT NULL",
        rows: "VALUES (1, 'Brass key', 4.50), (2, 'Key ring', 1.99), (3, 'Padlock', 12.75), (4, 'Door chain', 8.90),
                      (5, 'Deadbolt', 34.00), (6, 'Cash box', 26.50), (7, 'Wall safe', 189.00)",
    },
    SampleTable {
        name: "customers",
        key: Some("id"),
        columns: "id bigint PRIMARY KEY, name text NOT NULL, country text NOT NULL REFERENCES countries",
        rows: "SELECT id,
                      (ARRAY['Amara', 'Björn', 'Chen', 'Divya', 'Emeka', 'Farah', 'Goro', 'Inês', 'Zoë'])[1 + id % 9]
                      || ' ' || (ARRAY['Alves', 'Becker', 'Iyer', 'Kamau', 'Mori', 'O''Neill', 'Reyes'])[1 + id % 7],
                      (ARRAY['BR', 'DE', 'IN', 'JP', 'KE', 'US'])[1 + id / 4 % 6]
               FROM generate_series(1, 1000) id",
    },
    SampleTable {
        name: "orders",
        key: Some("customer_id"),
        columns: "customer_id bigint REFERENCES customers, number int, product_id int NOT NULL REFERENCES products, \
                  quantity int NOT NULL, total numeric(10, 2) NOT NULL, status text NOT NULL, placed date NOT NULL, \
                  PRIMARY KEY (customer_id, number)",
        rows: "SELECT customer, number, products.id, 1 + n % 11, price * (1 + n % 11),
                      (ARRAY['new', 'paid', 'shipped', 'shipped', 'shipped'])[1 + n / 2 % 5],
                      make_date(2025, number, 1 + n % 28)
               FROM (SELECT customer, number, row_number() OVER (ORDER BY customer, number)::int - 1 AS n
                     FROM generate_series(1, 1000) customer, generate_series(1, 1 + customer % 9) number) numbered
               JOIN products ON products.id = 1 + n % 7
               ORDER BY n",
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
            client.batch_execute(&format!("INSERT INTO {name} {rows}")).await?;
        }
    }
    Ok(())
}

async fn has_rows(client: &Client, query: &str) -> Result<bool> {
    Ok(client.simple_query(query).await?.iter().any(|message| matches!(message, SimpleQueryMessage::Row(_))))
}
