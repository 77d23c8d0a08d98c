//! `keyway reshard`: giving tables that have rows other rules, by importing them into shadows.
//!
//! The tables are held twice. The first time, the rules are tried out, and the shadows are made as the tables
//! would then be. `fill` copies the rows and applies what changes, while the tables are in use. The second time,
//! one transaction changes the rules and puts the shadows in the tables' places. Until it commits, the tables have
//! all of their rows, so a failure has only the shadows to remove.

mod fill;

use std::time::{Duration, Instant};

use futures::future::try_join_all;
use serde_json::Value;
use tokio::time::sleep;

use self::fill::Filler;
use super::{Rules, SETTINGS, check_references};
use crate::backend::{Conn, Target};
use crate::error::{Error, Result, code};
use crate::ops::moves::Mover;
use crate::ops::moves::hold::Hold;
use crate::ops::queries::{json, text, texts};
use crate::sql::quote;
use crate::txn::cluster_snapshot::Reader;
use crate::{pause, replication};

const ONLY_ONE: &str = "SET lock_timeout = '3s'; SELECT pg_advisory_lock(1801812343, 103); RESET lock_timeout";
/// A hold would wait for these, and the tables' statements with it.
const OLD_TRANSACTIONS: &str = "SELECT FROM pg_stat_activity WHERE datname = current_database()
    AND backend_type = 'client backend' AND xact_start < clock_timestamp() - interval '1 s'";
const LEFT_BEHIND: &str = "SELECT count(*) + num_nonnulls(to_regnamespace('keyway_reshard')) FROM keyway.shadow";
/// By name, since it is made anew with its table.
const FOREIGN_KEY: &str =
    "pg_catalog.pg_describe_object('pg_catalog.pg_constraint'::pg_catalog.regclass, foreign_key, 0)";
const LOOK_EVERY: Duration = Duration::from_millis(100);
const BETWEEN_HOLDS: Duration = Duration::from_secs(10);

pub struct Request {
    pub proxy: Target,
    pub tables: Vec<String>,
    pub rules: Rules,
    pub say: fn(&str),
}

impl Request {
    /// As a replica, so that none of the user's triggers learns that a table is emptied.
    async fn open(&self) -> Result<Conn> {
        let mut conn =
            self.proxy.open(&[replication::SETTINGS, SETTINGS, &[("search_path", "public")]].concat()).await?;
        conn.run(replication::AS_REPLICA).await.map(|_| conn)
    }
}

/// Shuts out any other run, until it is dropped.
async fn take_turn(mover: &Mover) -> Result<Reader> {
    let home = Reader::open(&mover.machines().await?[0]).await?;
    home.batch_execute(ONLY_ONE).await.map_err(|error| match Error::from(error) {
        error if error.code() != code::LOCK_NOT_AVAILABLE => error,
        _ => Error::new(code::WRONG_STATE, "keyway reshard is running already").hint("Wait for it, or stop it."),
    })?;
    Ok(home)
}

async fn readers(mover: &Mover) -> Result<Vec<Reader>> {
    try_join_all(mover.machines().await?.iter().map(Reader::open)).await
}

pub async fn abort(mover: &Mover, request: &Request) -> Result<()> {
    let _turn = take_turn(mover).await?;
    clean_up(mover, request).await?;
    (request.say)("No table is being resharded now.");
    Ok(())
}

pub async fn run(mover: &Mover, request: &Request) -> Result<()> {
    let _turn = take_turn(mover).await?;
    drop_shadows(mover, request).await?;
    let work =
        async { Reshard { mover, request, readers: &readers(mover).await?, conn: request.open().await? }.run().await };
    match (unless_interrupted(work).await, unless_interrupted(clean_up(mover, request)).await) {
        (Err(error), Err(_)) => Err(error.hint("Shadows may be left. Run this again, or keyway reshard --abort.")),
        (outcome, cleaned) => outcome.and(cleaned),
    }
}

async fn unless_interrupted(work: impl Future<Output = Result<()>>) -> Result<()> {
    tokio::select! {
        outcome = work => outcome,
        Ok(()) = tokio::signal::ctrl_c() => Err(Error::new(code::CANCELED, "interrupted")),
    }
}

async fn clean_up(mover: &Mover, request: &Request) -> Result<()> {
    drop_shadows(mover, request).await?;
    let readers = readers(mover).await?;
    try_join_all(readers.iter().map(|reader| reader.batch_execute("SELECT keyway.sweep_indexes()"))).await?;
    Ok(())
}

async fn drop_shadows(mover: &Mover, request: &Request) -> Result<()> {
    Hold::release(mover).await?;
    let (mut conn, mut pause) = (request.open().await?, LOOK_EVERY);
    while text(&mut conn, LEFT_BEHIND).await? != "0" {
        // The tables' statements queue behind its locks.
        match conn.run("BEGIN; SET LOCAL lock_timeout = '200ms'; SELECT keyway.drop_shadows(); COMMIT").await {
            Err(error) if error.code() == code::LOCK_NOT_AVAILABLE => conn.run("ROLLBACK").await?,
            outcome => return outcome.map(drop),
        };
        sleep(pause).await;
        pause = (2 * pause).min(BETWEEN_HOLDS);
    }
    Ok(())
}

struct Reshard<'a> {
    mover: &'a Mover,
    request: &'a Request,
    /// Home first.
    readers: &'a [Reader],
    conn: Conn,
}

impl Reshard<'_> {
    async fn run(mut self) -> Result<()> {
        let say = self.request.say;
        let (plans, first) = loop {
            self.await_quiet(None).await?;
            let start = Instant::now();
            match self.create_shadows().await {
                Ok(plans) => break (plans, start.elapsed()),
                Err(error) => self.bear(error).await?,
            }
        };
        let mut filler = Filler::open(self.request, self.readers, &plans).await?;
        filler.copy().await?;
        pause::at("reshard-copied").await;
        filler.compare().await?;
        let (tables, second) = loop {
            filler.catch_up().await?;
            self.await_quiet(Some(&mut filler)).await?;
            pause::at("reshard-caught-up").await;
            let start = Instant::now();
            match self.switch(&mut filler, &plans).await {
                Ok(tables) => break (tables, start.elapsed()),
                Err(error) => self.bear(error).await?,
            }
            filler.abandon_step(self.request).await?;
        };
        let [first, second] = [first, second].map(|held| held.as_millis());
        say(&format!(
            "Done. Statements on these tables waited for up to {first} ms at the start and {second} ms at the end."
        ));
        self.conn.run(&format!("ANALYZE {}", tables.join(", "))).await.map(drop)
    }

    async fn await_quiet(&self, mut filler: Option<&mut Filler<'_>>) -> Result<()> {
        let (start, mut has_said) = (Instant::now(), false);
        loop {
            let old = try_join_all(self.readers.iter().map(|reader| reader.query(OLD_TRANSACTIONS, &[]))).await?;
            if old.iter().all(Vec::is_empty) {
                return Ok(());
            }
            if start.elapsed() > Duration::from_secs(2) && !std::mem::replace(&mut has_said, true) {
                (self.request.say)(
                    "Waiting until no transaction is older than a second. The view keyway.clients shows them.",
                );
            }
            sleep(LOOK_EVERY).await;
            if let Some(filler) = &mut filler {
                filler.catch_up().await?;
            }
        }
    }

    /// Ends a hold that has failed. It is tried again if a transaction was all that stood in its way.
    async fn bear(&mut self, error: Error) -> Result<()> {
        self.conn.drain().await;
        let _ = (self.conn.run("ROLLBACK").await, Hold::release(self.mover).await);
        if error.code() != code::LOCK_NOT_AVAILABLE {
            return Err(error);
        }
        (self.request.say)(&format!("Will try again: {}.", error.message()));
        sleep(BETWEEN_HOLDS).await;
        Ok(())
    }

    /// Begins the transaction that ends the hold. The lock is for writes that no proxy sees, such as cascades.
    async fn hold(&mut self) -> Result<Vec<String>> {
        let Hold { barrier, tables } = Hold::take(self.mover, &self.request.tables).await?;
        let take = format!("SELECT keyway.take_hold({barrier}, {})", tables.len());
        let lock = format!("LOCK {} IN EXCLUSIVE MODE", tables.join(", "));
        self.conn.run(&format!("BEGIN; SET LOCAL lock_timeout = '5s'; {take}; {lock}")).await.map(|_| tables)
    }

    /// Gives what the shadows must be like.
    async fn change_rules(&mut self, tables: &[String]) -> Result<Vec<Value>> {
        let tables = array(tables);
        self.conn.run(&format!("SELECT keyway.empty_tables({tables}); {}", self.request.rules.script())).await?;
        let plans = format!(
            "SELECT coalesce(json_agg(plan ORDER BY plan ->> 'name'), '[]') FROM keyway.shadow_plan WHERE relation = ANY ({tables}::pg_catalog.oid[])"
        );
        let mut plans: Vec<Value> = json(&mut self.conn, &plans).await?;
        for (number, plan) in (1..).zip(&mut plans) {
            // Errors about a row name its shadow, which should bring the table to mind.
            let own = plan["name"].as_str().and_then(|name| name.rsplit('.').next()).unwrap_or_default();
            let own: String =
                own.chars().filter(|letter| letter.is_ascii_alphanumeric() || *letter == '_').take(40).collect();
            plan["shadow"] = format!("{own}_{number}").into();
        }
        Ok(plans)
    }

    async fn refusal_of(&mut self, statement: &str) -> Result<Option<Error>> {
        let outcome = self.conn.run(&format!("SAVEPOINT probe; EXPLAIN (ROUTE) {statement}")).await;
        self.conn.run("ROLLBACK TO probe; RELEASE probe").await?;
        Ok(outcome.err().filter(|error| error.code() == code::NOT_SUPPORTED))
    }

    async fn create_shadows(&mut self) -> Result<Vec<Value>> {
        let tables = self.hold().await?;
        self.conn.run("SAVEPOINT trial").await?;
        let plans = self.change_rules(&tables).await?;
        let mut refused = Vec::new();
        for probe in texts(&mut self.conn, "TABLE keyway.trigger_probe").await? {
            refused.extend(self.refusal_of(&probe).await?.map(|refusal| (probe, refusal)));
        }
        self.conn.run("ROLLBACK TO trial; RELEASE trial").await?;
        for (probe, refusal) in refused {
            if self.refusal_of(&probe).await?.is_none() {
                return Err(refusal.detail(format!("Under the new rules, this would be refused: {probe}")));
            }
        }
        let create = format!("SELECT keyway.create_shadows({})", quote::literal(&Value::from(&plans[..]).to_string()));
        self.conn.run(&format!("{create}; COMMIT")).await.map(|_| plans)
    }

    async fn switch(&mut self, filler: &mut Filler<'_>, plans: &[Value]) -> Result<Vec<String>> {
        let tables = self.hold().await?;
        pause::at("reshard-held").await;
        filler.apply_changes().await?;
        let valid =
            format!("SELECT coalesce(array_agg({FOREIGN_KEY}), '{{}}') FROM keyway.reference_check WHERE is_valid");
        let valid = quote::literal(&text(&mut self.conn, &valid).await?);
        if self.change_rules(&tables).await? != plans {
            return Err(Error::new(
                code::WRONG_STATE,
                "the tables' indexes, constraints or rules have changed meanwhile",
            )
            .hint("Run the command again. The tables keep their old rules."));
        }
        self.conn.run("SELECT keyway.adopt_shadows()").await?;
        // These were checked when the tables were empty.
        let unchecked = format!("(is_local OR is_valid AND {FOREIGN_KEY} <> ALL ({valid}))");
        check_references(&mut self.conn, &format!("source = ANY ({}) AND {unchecked}", array(&tables))).await?;
        pause::at("reshard-committing").await;
        self.conn.run("COMMIT").await.map(|_| tables)
    }
}

fn array(tables: &[String]) -> String {
    let names: Vec<String> = tables.iter().map(|name| quote::literal(name)).collect();
    format!("ARRAY[{}]::pg_catalog.regclass[]", names.join(", "))
}
