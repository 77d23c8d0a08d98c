//! Runs sqlparser on one statement, within limits that keep its recursion on the stack.

use sqlparser::ast::{Ident, Statement};
use sqlparser::dialect::PostgreSqlDialect;
use sqlparser::parser::Parser;
use sqlparser::tokenizer::{Location, Token, TokenWithSpan};

use super::hide::{self, Abridged};
use super::lex::Kind;
use super::text::Text;
use crate::error::{Error, Result, code};

/// A chain of operators, joins or set operations is a tree as deep as the chain is long. Postgres's
/// own stack gives out at a few thousand.
const MAX_CHAIN: usize = 5_000;
/// Chains of AND and OR are flattened without recursion, and so cost less.
const CONNECTIVES_PER_LINK: usize = 20;

pub fn parse(text: &Text<'_>, max_depth: usize, abridged: Abridged<'_>) -> Result<Statement> {
    check_depth(text, max_depth)?;
    let dialect = PostgreSqlDialect {};
    let tokens = hide::tokens(text, abridged).into_iter().map(|(token, at)| {
        let location = Location::new(at as u64 + 1, 1);
        TokenWithSpan::at(token, location, location)
    });
    let mut parser =
        Parser::new(&dialect).with_recursion_limit(max_depth * 4 + 50).with_tokens_with_locations(tokens.collect());
    match parser.parse_statement() {
        Ok(statement) if parser.peek_token_ref().token == Token::EOF => Ok(statement),
        _ => Err(Error::refusal(
            "this statement names a sharded or reference table, and uses syntax that Keyway can't analyze",
            "Write it in a more common form; the manual's page of refusals lists the forms that are not read.",
        )),
    }
}

/// Which of the statement's tokens a name is. The parser is told that as its line.
pub fn position(name: &Ident) -> Option<usize> {
    usize::try_from(name.span.start.line).ok()?.checked_sub(1)
}

fn check_depth(text: &Text<'_>, max_depth: usize) -> Result<()> {
    /// The longest chain so far at one level of nesting, with the longest of those nested in it.
    #[derive(Default)]
    struct Chains {
        statement: usize,
        condition: usize,
        expression: usize,
        longest: usize,
        nested: usize,
    }
    let (mut level, mut enclosing) = (Chains::default(), Vec::new());
    for at in 0..text.len() {
        let is_word = text.kind(at) == Some(Kind::Word);
        match text.at(at) {
            word if word == "(" || word == "[" || text.is(at, "case") => enclosing.push(std::mem::take(&mut level)),
            word if word == ")" || word == "]" || text.is(at, "end") => {
                if let Some(outer) = enclosing.pop() {
                    level = Chains { nested: outer.nested.max(level.longest + level.nested), ..outer };
                    level.expression += 1;
                }
            }
            "," => (level.condition, level.expression) = (0, 0),
            _ if is_word && text.is_any(at, &["and", "or"]) => {
                (level.condition, level.expression) = (level.condition + 1, 0);
            }
            _ if is_word && text.is_any(at, &["when", "then"]) => level.expression = 0,
            _ if is_word && text.is_any(at, &["union", "intersect", "except", "join"]) => {
                (level.statement, level.expression) = (level.statement + 1, 0);
            }
            _ if text.tokens[at].is_literal() => {}
            _ => level.expression += 1,
        }
        level.longest = level.longest.max(level.statement + level.condition / CONNECTIVES_PER_LINK + level.expression);
        if enclosing.len() > max_depth {
            return Err(Error::new(
                code::TOO_COMPLEX,
                format!("the statement nests more than {max_depth} levels deep"),
            )
            .hint("Flatten it, or raise limits.max_nesting_depth."));
        }
        if level.longest + level.nested > MAX_CHAIN {
            return Err(Error::new(code::TOO_COMPLEX, "the statement chains too many operators")
                .hint("Use IN, ANY or VALUES for long lists."));
        }
    }
    Ok(())
}
