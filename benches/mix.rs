//! An application's statements: straight to one Postgres, through PgBouncer to that one, and through Keyway to four.
//! With every core busy, throughput shows the CPU that the client, the proxy and Postgres spend together.
//!
//!     cargo bench --bench mix [-- read join write save by-id transfer fan-out]
//!
//! `BENCH_ROUNDS`, `BENCH_SECONDS` and `BENCH_MODES` change the run. The last side is Keyway without `auto_prepare`, or
//! else the program that `BENCH_OTHER` names.

pub mod common;
#[path = "../tests/integration/support/mod.rs"]
pub mod support;

use common::*;
use support::*;

const RULES: &str = "SELECT keyway.reference_table('products'), keyway.shard_table('tenants', 'id'),
    keyway.shard_table('orders', 'tenant'), keyway.shard_table('lines', 'tenant')";
const LOAD: &[&str] = &[
    "CREATE TABLE products (id int PRIMARY KEY, name text NOT NULL, price numeric(10, 2) NOT NULL)",
    "CREATE TABLE tenants (id bigint PRIMARY KEY, name text NOT NULL, balance bigint NOT NULL DEFAULT 0)",
    "CREATE TABLE orders (id bigserial PRIMARY KEY, tenant bigint NOT NULL, status text NOT NULL,
                          created_at timestamptz NOT NULL DEFAULT now())",
    "CREATE TABLE lines (tenant bigint, order_id bigint, n int, product int NOT NULL, qty int NOT NULL,
                         PRIMARY KEY (tenant, order_id, n))",
    "CREATE INDEX ON orders (tenant, id)",
    "INSERT INTO products SELECT p, 'product ' || p, p + 0.5 FROM generate_series(1, 1000) p",
    "INSERT INTO tenants SELECT t, 'tenant ' || t FROM generate_series(1, 2000) t",
    "INSERT INTO orders SELECT o, 1 + o % 2000, 'new' FROM generate_series(1, 200000) o",
    "INSERT INTO lines SELECT 1 + o % 2000, o, n, 1 + o * n % 1000, n FROM generate_series(1, 200000) o, generate_series(1, 2) n",
    "SELECT setval('orders_id_seq', 200000)",
    "VACUUM ANALYZE",
];
/// An order, its tenant, and another tenant.
const PICK: &str = "\\set o random(1, 200000)\n\\set t 1 + :o % 2000\n\\set u 1 + (:t + random(0, 1998)) % 2000\n";
const WORK: [(&str, &str); 7] = [
    ("read", "SELECT * FROM orders WHERE tenant = :t AND id = :o;"),
    (
        "join",
        "SELECT o.id, o.status, l.qty, p.name, p.price FROM orders o JOIN lines l ON l.tenant = o.tenant AND l.order_id = o.id
         JOIN products p ON p.id = l.product WHERE o.tenant = :t AND o.id = :o ORDER BY l.n;",
    ),
    (
        "write",
        "BEGIN;\nSELECT balance FROM tenants WHERE id = :t FOR UPDATE;\nINSERT INTO orders (tenant, status) VALUES (:t, 'new');
         UPDATE tenants SET balance = balance + 1 WHERE id = :t;\nCOMMIT;",
    ),
    (
        "save",
        "BEGIN;\nSELECT * FROM orders WHERE tenant = :t AND id = :o;\nUPDATE orders SET status = 'paid' WHERE id = :o;\nCOMMIT;",
    ),
    ("by-id", "SELECT * FROM orders WHERE id = :o;"),
    (
        "transfer",
        "\\set a least(:t, :u)\n\\set b greatest(:t, :u)\nBEGIN;\nUPDATE tenants SET balance = balance - 1 WHERE id = :a;
         UPDATE tenants SET balance = balance + 1 WHERE id = :b;\nCOMMIT;",
    ),
    ("fan-out", "SELECT sum(balance) FROM tenants WHERE id BETWEEN :t AND :t + 20;"),
];

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let (rounds, seconds) = (setting("BENCH_ROUNDS", 3), setting("BENCH_SECONDS", 2));
    let modes = std::env::var("BENCH_MODES").unwrap_or_else(|_| "simple extended prepared".to_owned());
    let one_thread = || Cluster::builder().setting("threads = 1");
    let other = match std::env::var_os("BENCH_OTHER") {
        Some(program) => one_thread().program(program.into()),
        None => one_thread().setting("auto_prepare = false"),
    };
    let (cluster, other) = (one_thread().start().await, other.start().await);
    for (login, rules) in [(cluster.oracle_login(), ""), (cluster.proxy_login(), RULES), (other.proxy_login(), RULES)] {
        let client = login.connect().await;
        for sql in [rules].iter().chain(LOAD) {
            run(&client, sql).await;
        }
    }
    let (bouncer, scripts) = (PgBouncer::start(&[cluster.oracle_login()]).await, Scratch::create());
    print_hardware();
    println!("{}, 16 clients, medians of {rounds} rounds of {seconds} s, as shares of the first", bouncer.version);
    println!("work      mode      straight, tps  PgBouncer  Keyway   other");
    for (name, sql) in WORK.into_iter().filter(|(name, _)| is_wanted(name)) {
        let script = scripts.write(name, format!("{PICK}{sql}\n"));
        for mode in modes.split(' ') {
            let pooled = bouncer.login(0, if mode == "prepared" { "session" } else { "transaction" });
            let sides = [cluster.oracle_login(), pooled, cluster.proxy_login(), other.proxy_login()];
            let options = format!("-n -c 16 -M {mode} -T {seconds} -f {}", script.display());
            let rate = async |side: usize| [figure(&sides[side].pgbench(&options).await, "tps = ")];
            let [[straight], others @ ..] = interleaved::<4, 1>(rounds, rate).await;
            let [pooled, keyway, other] = others.map(|[rate]| rate / straight);
            println!("{name:<10}{mode:<10}{straight:>13.0}{pooled:>11.2}{keyway:>8.2}{other:>8.2}");
        }
    }
}
