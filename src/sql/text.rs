//! One statement's tokens, with the look-ups that reading them takes.

use std::ops::Range;

use super::lex::{Kind, Lexer, Token};
use super::quote;
use crate::error::{Error, Result, code};

pub struct Text<'a> {
    pub sql: &'a str,
    pub tokens: Vec<Token>,
    pub standard_strings: bool,
    /// For each opening parenthesis or bracket, the position of its partner.
    partners: Vec<u32>,
}

impl<'a> Text<'a> {
    pub fn from_bytes(sql: &'a [u8], standard_strings: bool) -> Result<Self> {
        let invalid = |_| Error::new(code::INVALID_ENCODING, "invalid byte sequence for encoding \"UTF8\"");
        Ok(Self::new(str::from_utf8(sql).map_err(invalid)?, standard_strings))
    }

    /// Semicolons around the statement are left out.
    pub fn new(sql: &'a str, standard_strings: bool) -> Self {
        let is_semicolon = |token: &Token| &sql[token.range()] == ";";
        let lex = || Lexer::new(sql.as_bytes(), standard_strings).skip_while(is_semicolon);
        // Growing a long list would leave as much again behind.
        let mut tokens = Vec::with_capacity(if sql.len() > 1 << 16 { lex().count() } else { 0 });
        tokens.extend(lex());
        while tokens.pop_if(|token| is_semicolon(token)).is_some() {}
        let (mut partners, mut open) = (vec![tokens.len() as u32; tokens.len()], Vec::new());
        for (at, token) in tokens.iter().enumerate() {
            match &sql[token.range()] {
                "(" | "[" => open.push(at),
                ")" | "]" => open.pop().into_iter().for_each(|opening| partners[opening] = at as u32),
                _ => {}
            }
        }
        Self { sql, tokens, standard_strings, partners }
    }

    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    /// The token's text; empty past the end, as are the answers below.
    pub fn at(&self, at: usize) -> &'a str {
        self.tokens.get(at).map_or("", |token| &self.sql[token.range()])
    }

    pub fn kind(&self, at: usize) -> Option<Kind> {
        self.tokens.get(at).map(|token| token.kind)
    }

    /// Whether the token is this keyword or punctuation.
    pub fn is(&self, at: usize, word: &str) -> bool {
        self.at(at).eq_ignore_ascii_case(word)
    }

    pub fn is_any(&self, at: usize, words: &[&str]) -> bool {
        words.iter().any(|word| self.is(at, word))
    }

    pub fn follows(&self, at: usize, words: &[&str]) -> bool {
        at > 0 && self.is_any(at - 1, words)
    }

    /// The position after a phrase of space-separated words that starts here.
    pub fn after(&self, at: usize, phrase: &str) -> Option<usize> {
        phrase.split(' ').try_fold(at, |at, word| self.is(at, word).then_some(at + 1))
    }

    pub fn after_any(&self, at: usize, phrases: &[&str]) -> Option<usize> {
        phrases.iter().find_map(|phrase| self.after(at, phrase))
    }

    /// The position after the first of the phrases that starts here; here if none does.
    pub fn skip(&self, at: usize, phrases: &[&str]) -> usize {
        self.after_any(at, phrases).unwrap_or(at)
    }

    /// The position after this token, or after the group that it opens.
    pub fn step(&self, at: usize) -> usize {
        if self.is_any(at, &["(", "["]) { (self.partners[at] as usize + 1).min(self.len()) } else { at + 1 }
    }

    pub fn skip_parentheses(&self, at: usize) -> usize {
        if self.is(at, "(") { self.step(at) } else { at }
    }

    /// Positions from here to the end of the enclosing group, stepping over inner groups.
    pub fn level(&self, from: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(from), |&at| Some(self.step(at)))
            .take_while(|&at| at < self.len() && !self.is_any(at, &[")", "]"]))
    }

    /// Where a phrase next starts at this level.
    pub fn find(&self, from: usize, phrase: &str) -> Option<usize> {
        self.level(from).find(|&at| self.after(at, phrase).is_some())
    }

    /// Whether a word occurs at any level.
    pub fn mentions(&self, word: &str) -> bool {
        (0..self.len()).any(|at| self.is(at, word))
    }

    pub fn name(&self, at: usize) -> Option<String> {
        matches!(self.kind(at)?, Kind::Word | Kind::QuotedName).then(|| quote::unquote_name(self.at(at)))
    }

    /// Every word and quoted name.
    pub fn names(&self) -> impl Iterator<Item = String> {
        (0..self.len()).filter_map(|at| self.name(at))
    }

    /// A dotted name's parts, and the position after it.
    pub fn qualified_name(&self, mut at: usize) -> Option<(Vec<String>, usize)> {
        let mut parts = vec![self.name(at)?];
        while self.is(at + 1, ".") {
            at += 2;
            parts.push(self.name(at)?);
        }
        Some((parts, at + 1))
    }

    /// The names in the parentheses that open here.
    pub fn name_list(&self, open: usize) -> Vec<String> {
        self.level(open + 1).filter_map(|at| self.name(at)).collect()
    }

    pub fn string(&self, at: usize) -> Option<String> {
        String::from_utf8(quote::unquote_string(self.at(at).as_bytes(), self.standard_strings)?.into_owned()).ok()
    }

    /// For each token, how many literals come before it.
    pub fn literals_before(&self) -> Vec<u32> {
        let mut seen = 0;
        let count = |token: &Token| {
            seen += u32::from(token.is_literal());
            seen - u32::from(token.is_literal())
        };
        self.tokens.iter().map(count).collect()
    }

    /// The bytes that these tokens span.
    pub fn span(&self, tokens: Range<usize>) -> Range<usize> {
        match self.tokens.get(tokens) {
            Some([first, .., last] | [first @ last]) => first.range().start..last.range().end,
            _ => 0..0,
        }
    }

    pub fn slice(&self, tokens: Range<usize>) -> &'a str {
        &self.sql[self.span(tokens)]
    }
}
