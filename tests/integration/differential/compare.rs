//! Runs a case on two servers, and judges the first by the second.

use std::panic::AssertUnwindSafe;

use futures::FutureExt;

use super::case::Case;
use super::shop::TABLES;
use crate::support::{Format, Login, Raw, Script, value};

const FIRST_USER_OID: u32 = 16384;
const RECORD: u32 = 2249;

pub enum Verdict {
    /// With the SQLSTATE and message, if both failed.
    Same(Option<String>),
    Refused(String),
    Wrong(String),
}

/// The transcript of a success, with its rows in a canonical order unless theirs matters; or SQLSTATE and message.
type Answer = Result<Vec<String>, (String, String)>;

pub struct Side {
    login: Login,
    raw: Raw,
    /// The OIDs of the shop's enum, as they appear inside binary arrays and records. A price or a time can have the
    /// same bytes, so each side hides the other's too.
    enum_oids: Vec<String>,
}

impl Side {
    pub async fn connect(login: &Login) -> Self {
        let oid = value(&login.connect().await, "SELECT 'order_status'::regtype::oid").await;
        let enum_oid = oid.parse::<u32>().unwrap().to_be_bytes().escape_ascii().to_string();
        Self { login: login.clone(), raw: login.raw().await, enum_oids: vec![enum_oid] }
    }

    pub async fn ask(&mut self, script: &Script, ordered: bool) -> Answer {
        // A server that hangs or hangs up costs one case, not the whole report.
        let played = AssertUnwindSafe(self.raw.play(script)).catch_unwind().await;
        let Some(mut transcript) = played.ok().filter(|lines| lines.last().is_some_and(|last| last != "Closed")) else {
            self.raw = self.login.raw().await;
            return Err(("lost".into(), "no reply, or the connection was closed".into()));
        };
        if let Some(code) = transcript.iter().find_map(|line| line.strip_prefix("Error ")) {
            return Err((code.into(), self.raw.last_error[&'M'].clone()));
        }
        let mut embeds_oids = false;
        for line in &mut transcript {
            if let Some(columns) = line.strip_prefix("Columns ") {
                let columns: Vec<_> =
                    columns.split('|').map(|column| hide_user_type(column, &mut embeds_oids)).collect();
                *line = format!("Columns {}", columns.join("|"));
            } else if embeds_oids {
                self.enum_oids.iter().for_each(|oid| *line = line.replace(oid, "<enum>"));
            }
        }
        if !ordered {
            transcript.chunk_by_mut(|a, b| a.starts_with("Row ") && b.starts_with("Row ")).for_each(<[String]>::sort);
        }
        Ok(transcript)
    }

    /// The statement's answer. A write is rolled back, after the tables that it names have been read.
    async fn run(&mut self, case: &Case<'_>, format: Format) -> Vec<(&'static str, Answer)> {
        let script = case.script("", format);
        if !case.writes() {
            return vec![("result", self.ask(&script, case.is_ordered()).await)];
        }
        let mut answers = vec![("BEGIN", self.query("BEGIN").await)];
        answers.push(("result", self.ask(&script, case.is_ordered()).await));
        if answers[1].1.is_ok() {
            for table in TABLES.into_iter().filter(|table| case.sql.contains(table)) {
                answers.push((table, self.query(&format!("SELECT * FROM {table}")).await));
            }
        }
        answers.push(("ROLLBACK", self.query("ROLLBACK").await));
        answers
    }

    pub async fn query(&mut self, sql: &str) -> Answer {
        self.ask(&Script::new().query(sql), false).await
    }
}

/// Servers number their own types differently.
fn hide_user_type(column: &str, embeds_oids: &mut bool) -> String {
    let mut parts: Vec<_> = column.rsplitn(4, ':').collect();
    let oid: u32 = parts.get(2).map_or(0, |oid| oid.parse().unwrap());
    *embeds_oids |= oid == RECORD || oid >= FIRST_USER_OID;
    if oid >= FIRST_USER_OID {
        parts[2] = "user";
    }
    parts.reverse();
    parts.join(":")
}

pub struct Pair {
    pub tested: Side,
    pub oracle: Side,
}

impl Pair {
    pub async fn connect([tested, oracle]: &[Login; 2]) -> Self {
        let (mut tested, mut oracle) = (Side::connect(tested).await, Side::connect(oracle).await);
        tested.enum_oids.append(&mut oracle.enum_oids);
        oracle.enum_oids.clone_from(&tested.enum_oids);
        Self { tested, oracle }
    }

    pub async fn judge(&mut self, case: &Case<'_>, format: Format) -> Verdict {
        let (actual, expected) = tokio::join!(self.tested.run(case, format), self.oracle.run(case, format));
        let mut shared_error = None;
        for ((step, actual), (_, expected)) in actual.into_iter().zip(expected) {
            let difference = match (actual, expected) {
                (Ok(actual), Ok(expected)) if actual == expected => continue,
                (Err((actual, _)), Err((code, message))) if actual == code => {
                    shared_error = Some(format!("{code} {message}"));
                    continue;
                }
                (Err((code, message)), _) if code == "0A000" => return Verdict::Refused(message),
                (Err((code, message)), Ok(_)) => format!("{code} {message}"),
                (Err((code, message)), Err((expected, _))) => format!("{code} {message}, not {expected}"),
                (Ok(_), Err((code, message))) => format!("succeeded, but Postgres says {code} {message}"),
                (Ok(actual), Ok(expected)) => first_difference(&actual, &expected),
            };
            let format = if matches!(format, Format::Text) { "text" } else { "binary" };
            return Verdict::Wrong(format!("{step}, in {format}: {difference}"));
        }
        Verdict::Same(shared_error)
    }
}

fn first_difference(actual: &[String], expected: &[String]) -> String {
    let rows = |lines: &[String]| lines.iter().filter(|line| line.starts_with("Row ")).count();
    let (a, b) = actual.iter().zip(expected).find(|(a, b)| a != b).expect("only the last line is ReadyForQuery");
    format!("[{a:.160}], not [{b:.160}] ({} rows; Postgres has {})", rows(actual), rows(expected))
}
