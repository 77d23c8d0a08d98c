//! Tells what kind of statement a text is, from its tokens alone.

mod database;
mod named;

use std::ops::Range;

pub use self::database::{CreateDatabase, Database, DropDatabase};
pub use self::named::{Declare, Execute, Listen, Motion, Prepare};
use super::copy::Copy;
use super::lex::{Kind, Lexer};
pub use super::modes::{Level, Modes};
use super::text::Text;
use crate::error::{Error, Result};

#[derive(Clone, Debug)]
pub enum Command {
    Empty,
    /// SELECT, INSERT and the rest of what the planner routes.
    Query,
    Transaction(Control),
    Set(Set),
    /// SET TRANSACTION SNAPSHOT, with one that a replication slot has exported.
    ImportSnapshot(ExportedSnapshot),
    DiscardAll,
    Listen(Listen),
    /// SHOW of one setting.
    Show(String),
    Prepare(Prepare),
    Execute(Execute),
    /// One prepared statement, or all.
    Deallocate(Option<String>),
    /// DDL. It runs on every machine in one transaction.
    Define(Definition),
    /// CREATE or DROP DATABASE.
    Database(Database),
    /// It runs on every machine and changes no definition.
    Lock,
    /// The same, but it may be unable to run in a transaction.
    Maintain,
    IndexConcurrently {
        table: Vec<String>,
        name: Option<String>,
    },
    /// It runs on home alone. `pins` says that it leaves state in that connection.
    Home {
        pins: bool,
    },
    /// Any machine would give the same answer.
    Anywhere,
    Do {
        code: String,
    },
    Call,
    Copy(Copy),
    Explain(Explain),
    Declare(Declare),
    /// FETCH, or with `moves`, MOVE.
    Fetch {
        name: String,
        motion: Motion,
        moves: bool,
    },
    /// One cursor, or all.
    Close(Option<String>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Control {
    Begin { modes: Modes, tag: &'static str },
    Commit { chain: bool },
    Rollback { chain: bool },
    Savepoint(String),
    Release(String),
    RollbackTo(String),
}

/// One snapshot on each machine. Its name says all of this, so any proxy can import it.
#[derive(Clone, Debug, Default)]
pub struct ExportedSnapshot {
    /// Of a map that is no newer than it.
    pub epoch: i64,
    /// By machine id.
    pub parts: Vec<(i32, String)>,
}

impl ExportedSnapshot {
    pub fn name(&self) -> String {
        self.parts.iter().fold(self.epoch.to_string(), |name, (machine, part)| format!("{name}/{machine}:{part}"))
    }

    fn read(name: &str) -> Option<Self> {
        let (epoch, parts) = name.split_once('/')?;
        let part =
            |text: &str| text.split_once(':').and_then(|(machine, own)| Some((machine.parse().ok()?, own.to_owned())));
        Some(Self { epoch: epoch.parse().ok()?, parts: parts.split('/').map(part).collect::<Option<_>>()? })
    }
}

/// One name's part in a SET CONSTRAINTS.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConstraintMode {
    /// Absent for ALL.
    pub name: Option<String>,
    /// Where to look for it. Empty for the search path.
    pub schemas: Vec<String>,
    pub defers: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Set {
    /// SET or RESET. `resets` says that they return to their values at login.
    Settings {
        names: Vec<String>,
        local: bool,
        resets: bool,
    },
    ResetAll,
    /// With no modes where it sets one by its parameter's name.
    Transaction(Modes),
    Constraints(Vec<ConstraintMode>),
}

#[derive(Clone, Debug, Default)]
pub struct Definition {
    /// The table of an ALTER TABLE.
    pub alters: Option<Vec<String>>,
    pub fills: Option<Fill>,
    /// A plain TRUNCATE leaves definitions as they are.
    pub truncates_only: bool,
}

/// CREATE ... AS or REFRESH, with data.
#[derive(Clone, Debug)]
pub struct Fill {
    /// The statement's bytes, without WITH DATA.
    pub definition: Range<usize>,
    pub name: Vec<String>,
    pub is_view: bool,
    /// Its bytes. A REFRESH has none.
    pub query: Option<Range<usize>>,
}

impl Fill {
    pub fn read(text: &Text<'_>) -> Option<Self> {
        let object = text.skip(text.skip(object_kind(text), &["temp", "temporary"]), &["unlogged"]);
        let at = text
            .after_any(object, &["table", "materialized view"])
            .filter(|_| text.is_any(0, &["create", "refresh"]))?;
        let (name, _) = text.qualified_name(text.skip(at, &["if not exists", "concurrently"]))?;
        let end = text.len() - if text.after(text.len().max(2) - 2, "with data").is_some() { 2 } else { 0 };
        let query = if text.is(0, "create") { Some(text.span(text.find(object, "as")? + 1..end)) } else { None };
        let has_no_data = text.after(text.len().max(3) - 3, "with no data").is_some();
        (!has_no_data).then(|| Self { definition: text.span(0..end), name, is_view: !text.is(object, "table"), query })
    }
}

/// A SELECT INTO as the CREATE TABLE that it stands for.
pub fn select_into(text: &Text<'_>) -> Option<String> {
    let into = text.level(0).find(|&at| text.is(at, "into") && !text.follows(at, &["insert", "merge", "as", "."]))?;
    let kind = text.skip(text.skip(into + 1, &["local", "global"]), &["temp", "temporary", "unlogged"]);
    let start = text.skip(kind, &["table"]);
    let (_, end) = text.qualified_name(start)?;
    let part = |tokens: Range<usize>| if tokens.is_empty() { "" } else { text.slice(tokens) };
    Some(format!(
        "CREATE {} TABLE {} AS {} {}",
        part(into + 1..kind),
        part(start..end),
        part(0..into),
        part(end..text.len())
    ))
}

impl Command {
    /// Whether it may run in a transaction that has failed.
    pub fn ends_failure(&self) -> bool {
        use Control::{Commit, Rollback, RollbackTo};
        matches!(self, Self::Empty | Self::Transaction(Commit { .. } | Rollback { .. } | RollbackTo(_)))
    }
}

#[derive(Clone, Debug)]
pub struct Explain {
    pub route: bool,
    pub analyze: bool,
    /// Its output is plain text, so headings can go between the machines' plans.
    pub plain_text: bool,
    pub statement: Range<usize>,
    pub execute: Option<Execute>,
}

const QUERY_STARTS: &[&str] = &["select", "insert", "update", "delete", "with", "values", "merge", "table", "("];

/// Whether the planner routes it. Looks at the first token only.
pub fn is_query(sql: &[u8]) -> bool {
    let first = Lexer::new(sql, true).map(|token| &sql[token.range()]).find(|text| *text != b";");
    first.is_some_and(|first| QUERY_STARTS.iter().any(|start| first.eq_ignore_ascii_case(start.as_bytes())))
}

/// What is malformed is classed `Anywhere`, for Postgres to report.
pub fn classify(text: &Text<'_>) -> Result<Command> {
    let refuse = |what: &str, hint: &str| Err(Error::refusal(format!("{what} is not supported through Keyway"), hint));
    if text.is_any(0, QUERY_STARTS) {
        return Ok(Command::Query);
    }
    if text.after_any(0, &["prepare transaction", "commit prepared", "rollback prepared"]).is_some() {
        return refuse("a client's own two-phase commit", "Use COMMIT; it is atomic across machines.");
    }
    let command = match text.at(0).to_ascii_lowercase().as_str() {
        "" => Some(Command::Empty),
        "begin" | "start" | "commit" | "end" | "rollback" | "abort" | "savepoint" | "release" => {
            control(text).map(Command::Transaction)
        }
        "set" if text.after(1, "transaction snapshot").is_some() => {
            let Some(exported) =
                text.string(3).filter(|_| text.len() == 4).and_then(|name| ExportedSnapshot::read(&name))
            else {
                return refuse(
                    "a snapshot that no replication slot has exported",
                    "It belongs to one machine. Use one connection.",
                );
            };
            Some(Command::ImportSnapshot(exported))
        }
        "set" | "reset" => setting(text).map(Command::Set),
        "discard" if text.is(1, "all") && text.len() == 2 => Some(Command::DiscardAll),
        "deallocate" => match text.len() - 1 {
            last if last != text.skip(1, &["prepare"]).min(last) || last == 0 => None,
            last if text.is(last, "all") => Some(Command::Deallocate(None)),
            last => text.name(last).map(|name| Command::Deallocate(Some(name))),
        },
        "prepare" => Prepare::read(text).map(Command::Prepare),
        "execute" => Execute::read(text, 0).map(Command::Execute),
        "create" if text.find(1, "as execute").is_some() && text.find(1, "table").is_some() => {
            return refuse("CREATE TABLE ... AS EXECUTE", "Write the query in its place.");
        }
        "listen" | "unlisten" => Listen::read(text).map(Command::Listen),
        "show" => text
            .qualified_name(1)
            .filter(|(_, end)| *end == text.len())
            .map(|(name, _)| Command::Show(name.join(".").to_ascii_lowercase())),
        "create" | "drop" if text.is(1, "database") => Some(Command::Database(Database::read(text)?)),
        "alter" if text.is(1, "database") && text.is(3, "rename") => {
            return refuse("renaming a database", "Create a copy with TEMPLATE, and drop the original.");
        }
        "create" | "alter" | "drop" if on_whole_server(text) => {
            return refuse(&text.slice(0..2).to_ascii_uppercase(), "Run it on each machine.");
        }
        "create" | "alter" | "drop" | "comment" | "grant" | "revoke" | "truncate" | "security" | "reassign"
        | "import" | "refresh" => Some(definition(text)),
        "lock" => Some(Command::Lock),
        "vacuum" | "analyze" | "analyse" | "cluster" | "reindex" | "checkpoint" => Some(Command::Maintain),
        "notify" | "discard" => Some(Command::Home { pins: false }),
        "load" => Some(Command::Home { pins: true }),
        "do" => {
            let body =
                (1..text.len()).find(|&at| text.kind(at) == Some(Kind::String) && !text.follows(at, &["language"]));
            match body.and_then(|at| text.string(at)) {
                Some(code) => Some(Command::Do { code }),
                None => return refuse("this DO block", "Put its code in dollar quotes."),
            }
        }
        "call" => Some(Command::Call),
        "copy" => match Copy::read(text) {
            Some(copy) => Some(Command::Copy(copy)),
            None => return refuse("this form of COPY", "Use COPY table FROM STDIN (options) or COPY table TO STDOUT."),
        },
        "explain" => Some(Command::Explain(explain(text))),
        "declare" => Declare::read(text).map(Command::Declare),
        "close" if text.len() != 2 => None,
        "close" if text.is(1, "all") => Some(Command::Close(None)),
        "close" => text.name(1).map(|name| Command::Close(Some(name))),
        verb @ ("fetch" | "move") => (text.name(text.len() - 1).zip(Motion::read(text)))
            .map(|(name, motion)| Command::Fetch { name, motion, moves: verb == "move" }),
        _ => None,
    };
    Ok(command.unwrap_or(Command::Anywhere))
}

fn on_whole_server(text: &Text<'_>) -> bool {
    text.is_any(1, &["system", "subscription"]) || (!text.is(0, "alter") && text.is(1, "tablespace"))
}

fn control(text: &Text<'_>) -> Option<Control> {
    let last_name = |at: usize| {
        text.name(text.skip(at, &["savepoint"]).min(text.len() - 1).max(at))
            .filter(|_| text.len() <= text.skip(at, &["savepoint"]) + 1)
    };
    let rest = text.skip(1, &["work", "transaction"]);
    let ending = || {
        let end = text.skip(rest, &["and chain", "and no chain"]);
        (end == text.len()).then_some(end == rest + 2)
    };
    Some(match text.at(0).to_ascii_lowercase().as_str() {
        "begin" => Control::Begin { modes: Modes::read(text, rest)?, tag: "BEGIN" },
        "start" => {
            Control::Begin { modes: Modes::read(text, text.after(1, "transaction")?)?, tag: "START TRANSACTION" }
        }
        "commit" | "end" => Control::Commit { chain: ending()? },
        "rollback" if text.is(rest, "to") => Control::RollbackTo(last_name(rest + 1)?),
        "rollback" | "abort" => Control::Rollback { chain: ending()? },
        "savepoint" => Control::Savepoint(text.name(1).filter(|_| text.len() == 2)?),
        _ => Control::Release(last_name(1)?),
    })
}

fn setting(text: &Text<'_>) -> Option<Set> {
    const PHRASES: &[(&str, &[&str])] = &[
        ("time zone", &["timezone"]),
        ("session authorization", &["session_authorization", "role"]),
        ("xml option", &["xmloption"]),
        (
            "session characteristics",
            &["default_transaction_isolation", "default_transaction_read_only", "default_transaction_deferrable"],
        ),
    ];
    let phrase = |at: usize| PHRASES.iter().find(|(phrase, _)| text.after(at, phrase).is_some());
    let has_scope = text.is_any(1, &["local", "session"]) && phrase(1).is_none() && !text.is(2, ".");
    let at = 1 + usize::from(has_scope);
    let names: Vec<String> = match phrase(at) {
        Some((_, names)) => names.iter().map(|&name| name.to_owned()).collect(),
        None => vec![text.qualified_name(at)?.0.join(".").to_ascii_lowercase()],
    };
    let last = text.len() - 1;
    let names = match names[0].as_str() {
        "all" => return Some(Set::ResetAll),
        "constraints" => {
            let ends = (at + 1..last).filter(|&own| own + 1 == last || text.is(own + 1, ","));
            let mode = |own| ConstraintMode {
                name: text.name(own).filter(|_| !text.is(own, "all")),
                schemas: text.follows(own, &["."]).then(|| text.name(own - 2)).flatten().into_iter().collect(),
                defers: text.is(last, "deferred"),
            };
            return Some(Set::Constraints(ends.map(mode).collect()));
        }
        "transaction" => return Some(Set::Transaction(Modes::read(text, at + 1).unwrap_or_default())),
        "transaction_isolation" | "transaction_read_only" | "transaction_deferrable" => {
            return Some(Set::Transaction(Modes::default()));
        }
        "names" => vec!["client_encoding".to_owned()],
        "schema" => vec!["search_path".to_owned()],
        "session_authorization" => vec!["session_authorization".to_owned(), "role".to_owned()],
        _ => names,
    };
    let resets = text.is(0, "reset") || text.is(last, "default") || text.after(last.max(1) - 1, "zone local").is_some();
    Some(Set::Settings { names, local: has_scope && text.is(1, "local"), resets })
}

/// The position of the word that says what a CREATE or ALTER is about, such as TABLE or INDEX.
pub fn object_kind(text: &Text<'_>) -> usize {
    const MODIFIERS: &[&str] = &["or replace", "global", "local", "unique", "unlogged", "constraint", "foreign"];
    text.skip(text.skip(1, MODIFIERS), MODIFIERS)
}

/// The table of an ALTER TABLE, or the one that an index, policy, rule or trigger is on.
pub fn subject_table(text: &Text<'_>) -> Option<Vec<String>> {
    let kind = object_kind(text);
    let start = match text.at(kind).to_ascii_lowercase().as_str() {
        "table" => text.skip(text.after(0, "alter table")?, &["if exists"]),
        "index" | "policy" | "trigger" => text.find(kind, "on")? + 1,
        "rule" => text.find(kind, "to")? + 1,
        _ => return None,
    };
    text.qualified_name(text.skip(start, &["only"])).map(|(name, _)| name)
}

fn definition(text: &Text<'_>) -> Command {
    let (creates, object) = (text.is(0, "create"), object_kind(text));
    // A lasting function may well have it in its `search_path`.
    let is_temporary_schema = |at| {
        text.name(at).is_some_and(|name| name == "pg_temp") && (text.is(at + 1, ".") || text.follows(at, &["schema"]))
    };
    if creates && (text.is_any(object, &["temp", "temporary"]) || (0..text.len()).any(is_temporary_schema)) {
        return Command::Home { pins: true };
    }
    if creates && text.after(object, "index concurrently").is_some() {
        let name = Some(text.skip(object + 2, &["if not exists"]))
            .filter(|&at| !text.is(at, "on"))
            .and_then(|at| text.name(at));
        return subject_table(text).map_or(Command::Anywhere, |table| Command::IndexConcurrently { table, name });
    }
    let detaches = text.is(0, "alter") && text.is(text.len() - 1, "concurrently");
    if text.after(0, "drop index concurrently").is_some() || detaches {
        return Command::Maintain;
    }
    Command::Define(Definition {
        alters: text.after(0, "alter table").and_then(|_| subject_table(text)),
        fills: Fill::read(text),
        truncates_only: text.is(0, "truncate") && !text.mentions("restart"),
    })
}

fn explain(text: &Text<'_>) -> Explain {
    let listed = text.is(1, "(") && !text.is_any(2, QUERY_STARTS);
    let start = if listed { text.step(1) } else { text.skip(text.skip(1, &["analyze", "analyse"]), &["verbose"]) };
    let is_on = |words: &[&str]| {
        (1..start).any(|at| text.is_any(at, words) && !text.is_any(at + 1, &["false", "off", "0", "'false'", "'off'"]))
    };
    Explain {
        route: is_on(&["route"]),
        analyze: is_on(&["analyze", "analyse", "\"analyze\""]),
        plain_text: !(1..start).any(|at| text.is(at, "format") && !text.is_any(at + 1, &["text", "'text'"])),
        statement: text.span(start..text.len()),
        execute: Execute::read(text, start),
    }
}
