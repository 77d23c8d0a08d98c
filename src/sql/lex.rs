//! Splits SQL into tokens where Postgres's scanner would. It never fails: what is malformed becomes
//! a token of its own, and Postgres reports it.

use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Word,
    QuotedName,
    Number,
    /// A plain, escape or dollar-quoted string.
    String,
    /// A bit, national or Unicode string.
    OtherString,
    Parameter,
    Operator,
    Punctuation,
    Unterminated,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Token {
    pub kind: Kind,
    pub start: u32,
    pub end: u32,
}

impl Token {
    pub fn range(self) -> Range<usize> {
        self.start as usize..self.end as usize
    }

    /// Whether a statement's shape leaves it out.
    pub fn is_literal(self) -> bool {
        matches!(self.kind, Kind::Number | Kind::String)
    }
}

pub struct Lexer<'a> {
    sql: &'a [u8],
    at: usize,
    standard_strings: bool,
}

const fn starts_word(byte: u8) -> bool {
    byte.is_ascii_alphabetic() || byte == b'_' || byte >= 0x80
}

/// Most of a statement's bytes are tested by this, so it is a table.
fn continues_word(byte: u8) -> bool {
    static TABLE: [bool; 256] = {
        let (mut table, mut at) = ([false; 256], 0);
        while at < table.len() {
            table[at] = starts_word(at as u8) || matches!(at as u8, b'0'..=b'9' | b'$');
            at += 1;
        }
        table
    };
    TABLE[usize::from(byte)]
}

fn is_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t'..=b'\r')
}

fn is_operator(byte: u8) -> bool {
    matches!(byte, b'+' | b'-' | b'*' | b'/' | b'<' | b'>' | b'=') || is_rare_operator(byte)
}

fn is_rare_operator(byte: u8) -> bool {
    matches!(byte, b'~' | b'!' | b'@' | b'#' | b'%' | b'^' | b'&' | b'|' | b'`' | b'?')
}

impl<'a> Lexer<'a> {
    pub fn new(sql: &'a [u8], standard_strings: bool) -> Self {
        Self { sql, at: 0, standard_strings }
    }

    fn peek(&self, ahead: usize) -> u8 {
        self.sql.get(self.at + ahead).copied().unwrap_or(0)
    }

    fn skip_while(&mut self, wanted: impl Fn(u8) -> bool) {
        let mut at = self.at;
        while self.sql.get(at).is_some_and(|&byte| wanted(byte)) {
            at += 1;
        }
        self.at = at;
    }

    fn skip_spaces_and_line_comments(&mut self) {
        self.skip_while(is_space);
        while self.peek(0) == b'-' && self.peek(1) == b'-' {
            self.skip_while(|byte| byte != b'\n' && byte != b'\r');
            self.skip_while(is_space);
        }
    }

    fn unterminated(&mut self) -> Kind {
        self.at = self.sql.len();
        Kind::Unterminated
    }

    fn skip_block_comment(&mut self) -> bool {
        let mut depth = 0_usize;
        while self.at < self.sql.len() {
            match [self.peek(0), self.peek(1)] {
                [b'/', b'*'] => (depth, self.at) = (depth + 1, self.at + 2),
                [b'*', b'/'] => (depth, self.at) = (depth - 1, self.at + 2),
                _ => self.at += 1,
            }
            if depth == 0 {
                return true;
            }
        }
        false
    }

    /// From an opening quote, `prefix` bytes on, to its closing one.
    fn quoted(&mut self, prefix: usize, backslashes: bool, kind: Kind) -> Kind {
        let quote = self.peek(prefix);
        self.at += prefix + 1;
        loop {
            let rest = self.sql.get(self.at..).unwrap_or_default();
            let Some(found) = memchr::memchr2(quote, if backslashes { b'\\' } else { quote }, rest) else {
                return self.unterminated();
            };
            self.at += found + 1;
            if rest[found] == b'\\' || self.peek(0) == quote {
                self.at += 1;
            } else if quote == b'"' || !self.string_continues() {
                return kind;
            }
        }
    }

    /// Two strings with only blank space between them, and a newline in it, are one.
    fn string_continues(&mut self) -> bool {
        let end = self.at;
        self.skip_spaces_and_line_comments();
        let continues = self.peek(0) == b'\'' && memchr::memchr2(b'\n', b'\r', &self.sql[end..self.at]).is_some();
        self.at = if continues { self.at + 1 } else { end };
        continues
    }

    fn dollar(&mut self) -> Kind {
        let start = self.at;
        self.at += 1;
        if self.peek(0).is_ascii_digit() {
            self.skip_while(|byte| byte.is_ascii_digit());
            return Kind::Parameter;
        }
        self.skip_while(|byte| byte != b'$' && continues_word(byte));
        if self.peek(0) != b'$' {
            self.at = start + 1;
            return Kind::Punctuation;
        }
        self.at += 1;
        let delimiter = &self.sql[start..self.at];
        let Some(found) = memchr::memmem::find(&self.sql[self.at..], delimiter) else { return self.unterminated() };
        self.at += found + delimiter.len();
        Kind::String
    }

    fn number(&mut self) -> Kind {
        let digit = |byte: u8| byte.is_ascii_digit() || byte == b'_';
        self.skip_while(digit);
        if self.peek(0) == b'.' && self.peek(1) != b'.' {
            self.at += 1;
            self.skip_while(digit);
        }
        if matches!([self.peek(0), self.peek(1), self.peek(2)], [b'e' | b'E', b'+' | b'-', b'0'..=b'9']) {
            self.at += 2;
        }
        // Exponents, other radixes, and junk that Postgres rejects.
        self.skip_while(|byte| byte != b'$' && continues_word(byte));
        Kind::Number
    }

    fn operator(&mut self) -> Kind {
        let start = self.at;
        self.at += 1;
        while is_operator(self.peek(0)) && !matches!(&[self.peek(0), self.peek(1)], b"--" | b"/*") {
            self.at += 1;
        }
        // `=-1` is `=` and `-1`, but `@-` is one operator.
        if !self.sql[start..self.at].iter().any(|&byte| is_rare_operator(byte)) {
            while self.at > start + 1 && matches!(self.sql[self.at - 1], b'+' | b'-') {
                self.at -= 1;
            }
        }
        Kind::Operator
    }

    fn token(&mut self, first: u8) -> Kind {
        match (first, self.peek(1)) {
            (b'e' | b'E', b'\'') => self.quoted(1, true, Kind::String),
            (b'n' | b'N', b'\'') => self.quoted(1, !self.standard_strings, Kind::OtherString),
            (b'b' | b'B' | b'x' | b'X', b'\'') => self.quoted(1, false, Kind::OtherString),
            (b'u' | b'U', b'&') if self.peek(2) == b'\'' => self.quoted(2, false, Kind::OtherString),
            (b'u' | b'U', b'&') if self.peek(2) == b'"' => self.quoted(2, false, Kind::QuotedName),
            _ if starts_word(first) => {
                self.skip_while(continues_word);
                Kind::Word
            }
            (b'0'..=b'9', _) | (b'.', b'0'..=b'9') => self.number(),
            (b'\'', _) => self.quoted(0, !self.standard_strings, Kind::String),
            (b'"', _) => self.quoted(0, false, Kind::QuotedName),
            (b'$', _) => self.dollar(),
            _ if is_operator(first) => self.operator(),
            (b':', b':' | b'=') | (b'.', b'.') => {
                self.at += 2;
                Kind::Punctuation
            }
            _ => {
                self.at += 1;
                Kind::Punctuation
            }
        }
    }
}

impl Iterator for Lexer<'_> {
    type Item = Token;

    fn next(&mut self) -> Option<Token> {
        loop {
            self.skip_spaces_and_line_comments();
            let (start, first) = (self.at, *self.sql.get(self.at)?);
            let kind = match (first, self.peek(1)) {
                (b'/', b'*') if self.skip_block_comment() => continue,
                _ if self.at > start => self.unterminated(),
                _ => self.token(first),
            };
            return Some(Token { kind, start: start as u32, end: self.at as u32 });
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    fn split(sql: &str, standard: bool) -> Vec<&str> {
        Lexer::new(sql.as_bytes(), standard).map(|token| &sql[token.range()]).collect()
    }

    #[test]
    fn tokens_end_where_postgres_ends_them() {
        assert_eq!(
            split("a=-1 /* x /* y */ */ b@-c --d\n$1::t", true),
            ["a", "=", "-", "1", "b", "@-", "c", "$1", "::", "t"]
        );
        assert_eq!(
            split(r"'a\' E'b\'c' $q$ $$; $q$ a$b$ 1.e+5", true),
            [r"'a\'", r"E'b\'c'", "$q$ $$; $q$", "a$b$", "1.e+5"]
        );
        assert_eq!(split(r"'a\'' x", false), [r"'a\''", "x"]);
        assert_eq!(split("'a' -- c\n 'b' 'c' \"d\"\"e\"", true), ["'a' -- c\n 'b'", "'c'", "\"d\"\"e\""]);
        assert_eq!(split("a /* b", true), ["a", "/* b"]);
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(4096), failure_persistence: None, ..Config::with_cases(2000) })]

        #[test]
        fn any_text_splits_into_ordered_tokens(sql in r#"[-'"$\\/*eEuU&1.+é\n ;:]{0,24}"#, standard: bool) {
            let mut end = 0;
            for token in Lexer::new(sql.as_bytes(), standard) {
                prop_assert!(end <= token.start && token.start < token.end);
                prop_assert!(sql.get(token.range()).is_some());
                end = token.end;
            }
        }
    }
}
