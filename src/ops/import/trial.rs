//! Trying rules on a schema, through a proxy, to learn all that they would refuse or make costly.
//!
//! Nothing here knows what Keyway accepts. Each statement is run, and what fails is noted.

use std::path::PathBuf;

use itertools::{Itertools, chain};
use serde::Serialize;

use super::rules::Rules;
use super::{SETTINGS, schema};
use crate::backend::{Conn, Target};
use crate::error::{Error, Result, code, field};
use crate::ops::join::dump;
use crate::ops::queries::{json, text, texts};
use crate::replication;
use crate::sql::lex::Kind;
use crate::sql::redact::redact;
use crate::sql::text::Text;
use crate::sql::{quote, shape};

/// Of a statement that names an object which is not there.
const UNDEFINED: &[&str] = &["42P01", "42703", "42704", "42830", "42883", "3F000"];
/// These need something of the server, which a scratch one may lack.
const OF_THE_SERVER: &[&str] = &["CREATE EXTENSION", "CREATE COLLATION", "SET "];
/// What a schema's dump leaves out, and takes for granted.
const ROLES: &str = "WITH own AS (SELECT * FROM pg_catalog.pg_roles WHERE rolname !~ '^pg_' AND rolname <> 'postgres')
    SELECT concat('CREATE ROLE ', quote_ident(rolname), CASE WHEN rolsuper THEN ' SUPERUSER' END) FROM own
    UNION ALL
    SELECT format('GRANT %I TO %I', a.rolname, b.rolname) FROM pg_catalog.pg_auth_members JOIN own a ON a.oid = roleid JOIN own b ON b.oid = member";
const RULE_TABLES: &[&str] = &["rule", "index_rule", "function_rule", "trusted_column"];

#[derive(Serialize)]
pub struct Finding {
    /// A statement with no values, or an object's name.
    pub subject: String,
    pub cause: String,
    pub hint: Option<String>,
}

#[derive(Default, Serialize)]
pub struct Findings {
    /// These would stop the command.
    pub obstacles: Vec<Finding>,
    /// Statements that would be refused afterwards.
    pub refused: Vec<Finding>,
    pub costs: Vec<Finding>,
    pub untried: Vec<Finding>,
    /// The tables whose rows break `colocate_references`.
    #[serde(skip)]
    pub straying: Vec<String>,
}

impl Finding {
    pub fn new(subject: &str, cause: impl Into<String>) -> Self {
        Self { subject: subject.to_owned(), cause: cause.into(), hint: None }
    }

    fn of(sql: &str, error: &Error) -> Self {
        let (subject, hint) = (redact(sql.as_bytes(), true), error.get(field::HINT).map(str::to_owned));
        Self { subject: format!("{subject:.160}"), cause: error.message().to_owned(), hint }
    }
}

impl Findings {
    pub fn is_clear(&self) -> bool {
        self.obstacles.is_empty() && self.refused.is_empty()
    }

    /// How a dry run ends.
    pub fn verdict(&self) -> Result<()> {
        match self.obstacles.len() + self.refused.len() {
            0 => Ok(()),
            1 => Err(Error::new(code::WRONG_STATE, "the dry run found 1 problem")),
            count => Err(Error::new(code::WRONG_STATE, format!("the dry run found {count} problems"))),
        }
    }

    pub fn render(&self) -> String {
        let lines = |Finding { subject, cause, hint }: &Finding| {
            let hint = hint.as_ref().map(|hint| format!("\n      hint: {hint}")).unwrap_or_default();
            format!("    {subject}\n      {cause}{hint}")
        };
        let sections = [
            ("These stand in the way:", &self.obstacles),
            ("These statements would be refused:", &self.refused),
            ("These work, at a cost:", &self.costs),
            ("These were not tried:", &self.untried),
        ];
        let sections = sections.iter().filter(|(_, list)| !list.is_empty());
        let sections = sections.map(|(title, list)| format!("{title}\n\n{}", list.iter().map(lines).join("\n")));
        chain(self.is_clear().then(|| "Nothing that was tried is refused.".to_owned()), sections).join("\n\n")
    }

    /// Declares the rules and creates the schema, in the cluster's open transaction. It goes on past what fails.
    pub(super) async fn load(&mut self, cluster: &mut Conn, rules: &Rules, script: &str) -> Result<()> {
        let restorer = cluster.run(dump::RESTORER).await?;
        let is_superuser = restorer.text(0, 1) == Some("t");
        for owner in dump::owners(script).iter().filter(|_| !is_superuser) {
            // If it can't be had, the statement that needs it says so.
            if attempt(cluster, &format!("SELECT pg_has_role({}, 'USAGE')", quote::literal(owner)))
                .await?
                .is_ok_and(|has| has == "f")
            {
                attempt(cluster, &format!("GRANT {} TO CURRENT_USER", quote::name(owner))).await?.ok();
            }
        }
        let statements = dump::statements(script, restorer.text(0, 0).unwrap_or_default(), is_superuser);
        let statements = statements.iter().map(|own| &**own);
        let (declarations, mut dependents) = (rules.declarations(), 0);
        let reset = ["RESET search_path; RESET check_function_bodies"];
        for sql in
            chain!(declarations.iter().map(|own| &**own), statements, reset, rules.after.iter().map(|own| &**own))
        {
            let Some(error) = attempt(cluster, sql).await?.err() else { continue };
            let error = match error.code() {
                "42704" if error.message().starts_with("role ") => {
                    error.hint("Create the source's roles through the proxy first.")
                }
                "42P07" => error.hint("Import into a cluster that has none of the tables."),
                code if UNDEFINED.contains(&code) && !self.obstacles.is_empty() => {
                    dependents += 1;
                    continue;
                }
                _ => error,
            };
            if self.obstacles.iter().all(|known| known.cause != error.message()) {
                self.obstacles.push(Finding::of(sql, &error));
            }
        }
        if dependents > 0 {
            self.untried.push(Finding::new(
                &format!("{dependents} more statements"),
                "They need an object that could not be created.",
            ));
        }
        for table in rules.tables() {
            let find = format!("SELECT keyway.find_table({}, '{{public}}') IS NULL", quote::literal(&table));
            // A rule waits for its table, so a misspelt one would do nothing.
            if dependents == 0 && attempt(cluster, &find).await?.is_ok_and(|is_missing| is_missing == "t") {
                self.obstacles.push(Finding::new(&table, "The rules name this table, and there is none."));
            }
        }
        Ok(())
    }

    /// After `load`: plans statements on the cluster's empty tables, and checks the source's rows against their rules.
    pub(super) async fn examine(&mut self, cluster: &mut Conn, source: &mut Conn, workload: &[String]) -> Result<()> {
        #[derive(serde::Deserialize)]
        struct Questions {
            statements: Vec<String>,
            costs: Vec<(String, String)>,
            untried: Vec<(String, String)>,
            /// A table, a query that counts some of its rows, what is true of those, and whether that is allowed.
            rows: Vec<(String, String, String, String)>,
        }
        let path = text(cluster, "SELECT current_setting('search_path')").await?;
        let questions = format!("SET LOCAL search_path = pg_catalog; {}", include_str!("trial.sql"));
        let Questions { statements, costs, untried, rows } = json(cluster, &questions).await?;
        cluster.run(&format!("SELECT set_config('search_path', {}, true)", quote::literal(&path))).await?;
        self.costs.extend(costs.iter().map(|(subject, cause)| Finding::new(subject, cause)));
        self.untried.extend(untried.iter().map(|(subject, cause)| Finding::new(subject, cause)));
        for sql in chain(&statements, workload) {
            // Any other error is the statement's own, or comes of a made-up argument.
            if let Err(error) = attempt(cluster, &format!("EXPLAIN (ROUTE) {}", without_parameters(sql))).await?
                && error.code() == code::NOT_SUPPORTED
            {
                self.refused.push(Finding::of(sql, &error));
            }
        }
        for (table, count, fact, kind) in rows {
            match text(source, &count).await {
                Ok(count) if count == "0" => {}
                Ok(count) => {
                    let list = if kind == "cost" { &mut self.costs } else { &mut self.obstacles };
                    list.push(Finding::new(&table, format!("{count} of its rows {fact}.")));
                    self.straying.extend((kind == "stray").then_some(table));
                }
                Err(error) => {
                    self.untried.push(Finding::new(&table, format!("Whether its rows {fact}: {}", error.message())));
                }
            }
        }
        Ok(())
    }
}

/// Gives the statement's last value or its error, and leaves the transaction usable.
async fn attempt(conn: &mut Conn, sql: &str) -> Result<Result<String>> {
    conn.run("SAVEPOINT attempt").await?;
    let outcome = text(conn, sql).await;
    conn.run(if outcome.is_ok() { "RELEASE attempt" } else { "ROLLBACK TO attempt; RELEASE attempt" }).await?;
    Ok(outcome)
}

/// A null takes its type from its place, as a parameter does.
fn without_parameters(sql: &str) -> String {
    let (text, mut sql) = (Text::new(sql, true), sql.to_owned());
    for at in (0..text.len()).rev().filter(|&at| text.kind(at) == Some(Kind::Parameter)) {
        sql.replace_range(text.span(at..at + 1), " NULL ");
    }
    sql
}

/// A database, or a cluster, whose schema is to be tried on a scratch cluster. It is only read.
pub struct Original {
    conn: Conn,
    pub major: u32,
    script: String,
    /// Statements that create its roles.
    pub roles: String,
    /// Those that put its rules in a catalog, if it is a cluster.
    rules: String,
}

impl Original {
    pub async fn read(target: &Target, find_pg_dump: fn(u32) -> Option<PathBuf>) -> Result<Self> {
        let own = [("search_path", "pg_catalog"), ("default_transaction_read_only", "on")];
        let mut conn = target.open(&[replication::SETTINGS, SETTINGS, &own].concat()).await?;
        let (major, script) = schema::dump(&mut conn, target, find_pg_dump).await?;
        let (roles, mut rules) = (texts(&mut conn, ROLES).await?.join(";"), String::new());
        if text(&mut conn, "SELECT to_regclass('keyway.rule') IS NOT NULL").await? == "t" {
            for table in RULE_TABLES {
                let rows =
                    text(&mut conn, &format!("SELECT coalesce(json_agg(r), '[]') FROM keyway.{table} r")).await?;
                let rows = format!("json_populate_recordset(NULL::keyway.{table}, {})", quote::literal(&rows));
                rules += &format!("INSERT INTO keyway.{table} SELECT * FROM {rows};");
            }
        }
        // A dump that is taken straight from a machine has its guards.
        let is_guard = |text: Text<'_>| {
            let is_ours = |at| {
                text.name(at).is_some_and(|name| {
                    name.to_lowercase().starts_with("keyway_")
                        || name.ends_with("keyway_control")
                        || name.contains("_ConstraintTrigger_")
                })
            };
            text.level(0).any(|at| text.follows(at, &["trigger", "policy"]) && is_ours(at))
        };
        let statements = shape::statements(script.as_bytes(), true).into_iter().map(|range| &script[range]);
        let script = statements.filter(|sql| !is_guard(Text::new(sql, true))).join("\n;\n");
        Ok(Self { conn, major, script, roles, rules })
    }

    /// For each of the scratch machines.
    pub fn setup(&self) -> String {
        format!("{}; {}", self.roles, self.rules)
    }

    /// Leaves the scratch cluster as it was. `path` is the workload's search path.
    pub async fn try_on(
        &mut self,
        scratch: &Target,
        rules: &Rules,
        workload: &[String],
        path: &str,
    ) -> Result<Findings> {
        let (mut cluster, mut findings) = (open(scratch).await?, Findings::default());
        cluster.run("BEGIN").await?;
        findings.load(&mut cluster, rules, &self.script).await?;
        let is_of_server = |own: &mut Finding| OF_THE_SERVER.iter().any(|start| own.subject.starts_with(start));
        findings.untried.splice(..0, findings.obstacles.extract_if(.., is_of_server));
        cluster.run(&format!("SELECT set_config('search_path', {}, true)", quote::literal(path))).await?;
        findings.examine(&mut cluster, &mut self.conn, workload).await?;
        cluster.run("ROLLBACK").await.map(|_| findings)
    }

    /// Has the scratch cluster work out the schema that these statements would leave. It is of no further use then.
    pub async fn alter_on(
        &mut self,
        scratch: &Target,
        statements: &[String],
        find_pg_dump: fn(u32) -> Option<PathBuf>,
    ) -> Result<()> {
        let mut cluster = open(scratch).await?;
        for sql in chain([&self.script, &"RESET search_path".to_owned()], statements) {
            cluster.run(sql).await?;
        }
        self.script = schema::dump(&mut cluster, scratch, find_pg_dump).await?.1;
        Ok(())
    }

    /// What would keep `keyway reshard` from emptying these tables, and those that point to them.
    pub async fn published(&mut self, tables: &[String]) -> Result<Vec<Finding>> {
        let names = tables.iter().map(|name| quote::literal(name)).join(", ");
        let query = format!(
            "SELECT relation::regclass FROM keyway.held_with(ARRAY(SELECT keyway.find_table(unnest(ARRAY[{names}]), '{{public}}'))) relation
             WHERE relation IN (SELECT format('%I.%I', schemaname, tablename)::regclass FROM pg_publication_tables)"
        );
        let cause = "It is in a publication, whose subscribers would see it emptied.";
        Ok(texts(&mut self.conn, &query).await?.iter().map(|table| Finding::new(table, cause)).collect())
    }
}

async fn open(scratch: &Target) -> Result<Conn> {
    scratch.open(&[replication::SETTINGS, SETTINGS].concat()).await
}
