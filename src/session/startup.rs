//! The settings in a startup message.

use std::collections::BTreeMap;

use crate::backend::Settings;
use crate::error::{Error, Result, code};

pub(super) fn settings(parameters: &BTreeMap<String, String>) -> Result<Settings> {
    let mut settings = BTreeMap::new();
    let mut words = parameters.get("options").map(|options| split(options)).unwrap_or_default().into_iter();
    while let Some(word) = words.next() {
        let assignment = match word.strip_prefix("--").or(word.strip_prefix("-c")) {
            Some("") => words.next(),
            rest => rest.map(str::to_owned),
        };
        let Some((name, value)) = assignment.as_deref().and_then(|assignment| assignment.split_once('=')) else {
            return Err(Error::new(code::SYNTAX_ERROR, format!("invalid argument in options: {word}"))
                .hint("Use -c name=value."));
        };
        settings.insert(name.replace('-', "_").to_ascii_lowercase(), value.to_owned());
    }
    for (name, value) in parameters {
        match name.as_str() {
            "replication" if !["false", "off", "no", "0", "database"].contains(&value.as_str()) => {
                return Err(Error::refusal(
                    "physical replication connections are not supported",
                    "Connect to a machine, or use replication=database.",
                ));
            }
            "user" | "database" | "options" | "replication" => {}
            _ if name.starts_with("_pq_.") => {}
            _ => drop(settings.insert(name.to_ascii_lowercase(), value.clone())),
        }
    }
    Ok(settings.into())
}

/// At blanks, which a backslash escapes.
fn split(options: &str) -> Vec<String> {
    let (mut words, mut characters) = (vec![String::new()], options.chars());
    while let Some(character) = characters.next() {
        match (character, words.last_mut()) {
            ('\\', Some(word)) => word.extend(characters.next()),
            (character, Some(word)) if !character.is_ascii_whitespace() => word.push(character),
            _ => words.push(String::new()),
        }
    }
    words.retain(|word| !word.is_empty());
    words
}
