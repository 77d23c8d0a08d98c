//! `CREATE DATABASE` and `DROP DATABASE`. They are written anew for the machines, so all of each must be understood.

use crate::error::{Error, Result, code};
use crate::sql::lex::Kind;
use crate::sql::quote;
use crate::sql::text::Text;

#[derive(Clone, Debug)]
pub enum Database {
    Create(CreateDatabase),
    Drop(DropDatabase),
}

#[derive(Clone, Debug)]
pub struct CreateDatabase {
    pub name: String,
    pub template: String,
    /// As SQL. The template is among them.
    pub options: String,
    /// As SQL. It must wait until the database has its catalog.
    pub allows_connections: Option<String>,
}

#[derive(Clone, Debug)]
pub struct DropDatabase {
    pub name: String,
    pub if_exists: bool,
    pub forces: bool,
}

fn syntax_error(text: &Text<'_>, at: usize) -> Error {
    match text.at(at) {
        "" => Error::new(code::SYNTAX_ERROR, "syntax error at end of input"),
        token => Error::new(code::SYNTAX_ERROR, format!("syntax error at or near \"{token}\"")),
    }
}

fn name_at(text: &Text<'_>, at: usize) -> Result<String> {
    text.name(at).filter(|name| !name.is_empty() && !name.contains('\0')).ok_or_else(|| syntax_error(text, at))
}

impl Database {
    pub(super) fn read(text: &Text<'_>) -> Result<Self> {
        if text.is(0, "create") { read_create(text).map(Self::Create) } else { read_drop(text).map(Self::Drop) }
    }

    pub fn tag(&self) -> &'static str {
        if matches!(self, Self::Create(_)) { "CREATE DATABASE" } else { "DROP DATABASE" }
    }
}

fn read_create(text: &Text<'_>) -> Result<CreateDatabase> {
    let (name, template) = (name_at(text, 2)?, "template1".to_owned());
    let mut create = CreateDatabase { name, template, options: String::new(), allows_connections: None };
    let mut at = text.skip(3, &["with"]);
    while at < text.len() {
        let (option, end) = match text.after(at, "connection limit") {
            Some(end) => ("connection_limit".to_owned(), end),
            None => (name_at(text, at)?, at + 1),
        };
        let start = text.skip(end, &["="]);
        let last = text.skip(start, &["-", "+"]);
        let word = text.name(start).or_else(|| text.string(start)).filter(|_| !text.is(start, "default"));
        let value = match &word {
            Some(word) => quote::literal(word),
            None if text.kind(last) == Some(Kind::Number) || text.is(start, "default") => {
                (start..=last).map(|at| text.at(at)).collect()
            }
            None => return Err(syntax_error(text, start)),
        };
        match option.as_str() {
            "oid" => return Err(Error::refusal("Keyway chooses a new database's OID", "Leave the option out.")),
            "allow_connections" => create.allows_connections = Some(value),
            _ => create.options += &format!(" {} = {value}", quote::name(&option)),
        }
        if option == "template" && !text.is(start, "default") {
            create.template = quote::truncate_name(word.ok_or_else(|| syntax_error(text, start))?);
        }
        at = last + 1;
    }
    Ok(create)
}

fn read_drop(text: &Text<'_>) -> Result<DropDatabase> {
    let at = text.skip(2, &["if exists"]);
    let (name, end) = (name_at(text, at)?, text.skip(at + 1, &["with ( force )", "( force )"]));
    if end < text.len() {
        return Err(syntax_error(text, end));
    }
    Ok(DropDatabase { name, if_exists: at > 2, forces: end > at + 1 })
}
