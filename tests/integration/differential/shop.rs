//! The shop of tests/cases/schema.sql, filled with seeded rows.

use std::collections::BTreeSet;
use std::fmt::Display;

use rand::prelude::*;

use super::case::lines;
use crate::support::{Cluster, Login, Machines, Script};

pub const TABLES: [&str; 10] =
    ["countries", "products", "users", "orders", "order_items", "payments", "reviews", "logins", "coupons", "flagged"];

const SCHEMA: &str = include_str!("../../cases/schema.sql");
const NULL: &str = "\\N";
const COUNTRIES: [(&str, &str); 9] = [
    ("JP", "Asia"),
    ("IN", "Asia"),
    ("DE", "Europe"),
    ("FR", "Europe"),
    ("TR", "Europe"),
    ("US", "America"),
    ("BR", "America"),
    ("KE", "Africa"),
    ("AQ", "Polar"),
];

/// User 42 has a tenth of the orders, and Japan half of the users.
#[derive(Clone, Copy)]
pub struct Shop {
    users: u32,
    orders: u32,
    products: u32,
    reviews: u32,
    logins: u32,
    /// Extreme keys, a negative zero and numerics of mixed scale.
    oddities: bool,
    /// Statements that change the rules while the tables are empty, one a line.
    pub rules: &'static str,
}

/// Rows for each of `TABLES`, as lines of COPY text.
#[derive(Default)]
struct Rows([Vec<String>; 10]);

impl Rows {
    fn add(&mut self, table: &str, fields: &[&dyn Display]) {
        let line = fields.iter().map(ToString::to_string).collect::<Vec<_>>().join("\t");
        self.0[TABLES.iter().position(|name| *name == table).unwrap()].push(line + "\n");
    }
}

struct Dice(StdRng);

impl Dice {
    fn roll(&mut self, sides: u32) -> u32 {
        self.0.random_range(1..=sides)
    }

    /// One of the choices, which bars separate.
    fn pick(&mut self, choices: &'static str) -> &'static str {
        choices.split('|').choose(&mut self.0).unwrap()
    }

    fn sometimes_null(&mut self, make: impl FnOnce(&mut Self) -> String) -> String {
        if self.roll(15) == 1 { NULL.into() } else { make(self) }
    }

    fn price(&mut self, most: u32) -> String {
        format!("{}.{:02}", self.roll(most) - 1, self.roll(99))
    }

    fn time_in_january(&mut self) -> String {
        format!("2026-01-{:02} {:02}:{:02}", self.roll(30), self.roll(24) - 1, self.roll(60) - 1)
    }
}

impl Shop {
    pub const FULL: Self =
        Self { users: 1000, orders: 2000, products: 60, reviews: 800, logins: 300, oddities: true, rules: "" };
    pub const SMALL: Self =
        Self { users: 42, orders: 80, products: 12, reviews: 32, logins: 25, oddities: false, rules: "" };

    pub fn with_rules(self, rules: &'static str) -> Self {
        Self { rules, ..self }
    }

    /// Returns the proxy's login and the oracle's.
    pub async fn load(self, cluster: &Cluster) -> [Login; 2] {
        let logins = [cluster.proxy_login(), cluster.oracle_login()];
        tokio::join!(self.rows().load(&logins[0], Some(self.rules)), self.rows().load(&logins[1], None));
        logins
    }

    /// Two plain databases with the same rows, which they store in different orders and plan differently for.
    /// A statement that they answer differently has no one right answer.
    pub async fn load_twins(self, name: &str) -> [Login; 2] {
        const PLANNER_OFF: [&str; 4] = ["enable_hashagg", "enable_hashjoin", "enable_indexscan", "enable_bitmapscan"];
        let server = Machines::oracle().await.login(0);
        let logins = ["shuffled", "plain"].map(|twin| server.clone().database(&format!("{name}_{twin}")));
        let create = logins.iter().map(|login| format!("CREATE DATABASE {} TEMPLATE template0", login.database));
        // Disabled plans look costly enough to be compiled, which takes far longer than running them.
        let settings = PLANNER_OFF.iter().chain(&["jit"]);
        let alter = settings.map(|setting| format!("ALTER DATABASE {} SET {setting} = off", logins[0].database));
        play(&server, Script::queries(create.chain(alter))).await;

        let mut shuffled = self.rows();
        shuffled.0.iter_mut().for_each(|rows| rows.shuffle(&mut StdRng::seed_from_u64(1)));
        tokio::join!(shuffled.load(&logins[0], None), self.rows().load(&logins[1], None));
        logins
    }

    fn rows(self) -> Rows {
        let (mut rows, mut dice) = (Rows::default(), Dice(StdRng::seed_from_u64(4096)));
        for (code, region) in COUNTRIES {
            rows.add("countries", &[&code, &format!("Country {code}"), &region]);
        }
        for id in 1..=self.products {
            let tags = format!("{{{},{}}}", dice.pick("a|b|e"), dice.pick("a|c|d"));
            rows.add("products", &[&id, &format!("Product {id}"), &dice.price(200), &tags]);
        }
        self.add_users(&mut rows, &mut dice);
        self.add_orders(&mut rows, &mut dice);
        let reviewed: BTreeSet<_> =
            (0..self.reviews).map(|_| (dice.roll(self.products), dice.roll(self.users))).collect();
        for (product, user) in reviewed {
            rows.add("reviews", &[&product, &user, &dice.roll(5), &dice.pick("fine|\\N")]);
        }
        for n in 0..self.logins {
            let token = if n < 20 { n.into() } else { dice.0.random::<u128>() };
            rows.add("logins", &[&format!("{token:032x}"), &dice.roll(self.users), &dice.time_in_january()]);
        }
        for code in (0..30).map(|n| format!("SAVE{n}")).chain(["O'Brien".into(), "Zoë".into()]) {
            rows.add("coupons", &[&code, &dice.roll(40)]);
        }
        for user in (2..=self.users).step_by(if self.oddities { 40 } else { 5 }) {
            rows.add("flagged", &[&user, &dice.pick("fraud|spam")]);
        }
        rows
    }

    fn add_users(self, rows: &mut Rows, dice: &mut Dice) {
        let extremes = [-7, (1 << 53) + 1].into_iter().filter(|_| self.oddities);
        for id in (1..=i64::from(self.users)).chain(extremes) {
            let email = format!("{}{id}@example.com", dice.pick("a|B|c|_|Z|9"));
            let name = dice.pick("alice|Alice|Álvaro|bob|Bob|Émile|eve|Zoë|zed|Öz|de la Cruz|O'Neil|_x|田中");
            let name = format!("{name}{}", dice.pick("| a| B"));
            let country = dice.sometimes_null(|dice| dice.pick("JP|JP|JP|JP|JP|JP|JP|IN|DE|FR|TR|US|BR|KE").into());
            let joined = format!("{}-{:02}-{:02}", 2023 + dice.roll(2), dice.roll(12), dice.roll(28));
            let referrer = u32::try_from(id).ok().filter(|&id| id > 1).map(|id| dice.roll(id - 1).to_string());
            let prefs = dice.sometimes_null(|dice| {
                format!(r#"{{"theme": "{}", "n": {}}}"#, dice.pick("dark|light"), dice.roll(30))
            });
            rows.add("users", &[&id, &email, &name, &country, &joined, &referrer.unwrap_or(NULL.into()), &prefs]);
        }
    }

    fn add_orders(self, rows: &mut Rows, dice: &mut Dice) {
        for id in 1..=self.orders {
            let user = match id {
                // The low keys that cases name must have orders.
                101..=220 => id % 30 + 1,
                _ if dice.roll(10) == 1 => 42,
                9..=32 => id % 8 + 1,
                _ => dice.roll(self.users),
            };
            let status = dice.pick("placed|paid|shipped|delivered|cancelled");
            let total = dice.sometimes_null(|dice| dice.price(500));
            let weight = match id {
                5..=7 => ["NaN", "Infinity", "-Infinity"][id as usize - 5].into(),
                8 if self.oddities => "-0".into(),
                // Eighths add up exactly, in any order.
                _ => dice.sometimes_null(|dice| (f64::from(dice.roll(4000)) / 8.0).to_string()),
            };
            let placed_at = dice.time_in_january() + "+00";
            let lead_time = dice.pick("1 mon|29 days|31 days|36 hours|1 day 2 hours|-3 days|\\N");
            let gift = dice.sometimes_null(|dice| dice.pick("t|f|f|f").into());
            let note = dice.pick(r#"|leave at door|tab\there|two\nlines|say "hi", ok|back\\slash|\\N|\N"#);
            rows.add("orders", &[&user, &id, &status, &total, &weight, &placed_at, &lead_time, &gift, &note]);
            for line in 1..=dice.roll(3) {
                rows.add("order_items", &[&user, &id, &line, &dice.roll(self.products * 11 / 12), &dice.roll(5)]);
            }
            if total != NULL && dice.roll(10) <= 7 {
                let amount = if self.oddities { total.trim_end_matches('0') } else { &total };
                rows.add("payments", &[&user, &(5000 + id), &id, &amount, &dice.pick("card|cash|wire")]);
            }
        }
    }
}

impl Rows {
    async fn load(self, login: &Login, rules: Option<&str>) {
        let schema = lines(SCHEMA).filter(|sql| rules.is_some() || !sql.contains("keyway."));
        let mut script = Script::queries(schema.chain(lines(rules.unwrap_or_default())));
        for (table, rows) in TABLES.iter().zip(self.0) {
            script =
                script.copy(&format!("COPY {table} FROM STDIN"), [rows.concat()]).query(&format!("ANALYZE {table}"));
        }
        play(login, script).await;
    }
}

async fn play(login: &Login, script: Script) {
    let mut raw = login.raw().await;
    let transcript = raw.play(&script).await;
    let last = transcript.last().unwrap();
    assert!(
        raw.last_error.is_empty() && last == "Ready I",
        "cannot set up the shop: {:?}\n{transcript:?}",
        raw.last_error
    );
}
