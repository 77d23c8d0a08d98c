//! The one pass over a statement that the keyed path makes.

use std::ops::Range;

use super::lex::{Kind, Lexer, Token};

/// A statement with its literals lifted out. Reused between statements, so that it allocates nothing.
#[derive(Debug, Default)]
pub struct Shape {
    /// Equal for statements that differ only in literals, blank space and comments.
    pub key: Vec<u8>,
    pub literals: Vec<Token>,
    /// Whether another statement follows the first.
    pub several: bool,
}

impl Shape {
    /// `context` stands for all else that a plan depends on.
    pub fn scan(&mut self, context: u64, sql: &[u8], standard_strings: bool) {
        self.key.clear();
        self.literals.clear();
        self.several = false;
        self.key.extend_from_slice(&context.to_ne_bytes());
        let mut ended = false;
        for token in Lexer::new(sql, standard_strings) {
            let text = &sql[token.range()];
            if text == b";" {
                ended = self.key.len() > size_of_val(&context);
                continue;
            }
            self.several |= ended;
            // SQL holds no NUL, so it both ends a token and, doubled, marks a literal.
            if token.is_literal() {
                self.literals.push(token);
                self.key.extend_from_slice(&[0, if token.kind == Kind::Number { b'n' } else { b's' }]);
            } else {
                self.key.extend_from_slice(text);
            }
            self.key.push(0);
        }
    }
}

/// Where each statement of a simple query lies, without the empty ones.
pub fn statements(sql: &[u8], standard_strings: bool) -> Vec<Range<usize>> {
    let (mut found, mut current): (Vec<Range<usize>>, Option<Range<usize>>) = (Vec::new(), None);
    // A rule's actions stand in parentheses and a function's body in BEGIN ATOMIC ... END.
    let (mut parentheses, mut blocks, mut previous) = (0_usize, 0_usize, &sql[..0]);
    for token in Lexer::new(sql, standard_strings) {
        let text = &sql[token.range()];
        let is = |word: &str| text.eq_ignore_ascii_case(word.as_bytes());
        let is_label = previous == b"." || previous.eq_ignore_ascii_case(b"as");
        if text == b";" && parentheses + blocks == 0 {
            found.extend(current.take());
            previous = text;
            continue;
        }
        let statement = current.get_or_insert(token.range());
        statement.end = token.range().end;
        let creates = sql[statement.start..].get(..6).is_some_and(|word| word.eq_ignore_ascii_case(b"create"));
        match text {
            b"(" => parentheses += 1,
            b")" => parentheses = parentheses.saturating_sub(1),
            _ if creates && is("atomic") && previous.eq_ignore_ascii_case(b"begin") => blocks += 1,
            _ if blocks > 0 && is("case") && !is_label => blocks += 1,
            _ if blocks > 0 && is("end") && !is_label => blocks -= 1,
            _ => {}
        }
        previous = text;
    }
    found.extend(current);
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(sql: &str) -> Vec<u8> {
        let mut shape = Shape::default();
        shape.scan(0, sql.as_bytes(), true);
        shape.key
    }

    #[test]
    fn a_shape_keeps_all_but_literals_and_comments() {
        assert_eq!(key("SELECT a FROM t WHERE k = 1"), key("SELECT  a /* x */ FROM t WHERE k=22;"));
        assert_ne!(key("SELECT 1"), key("SELECT '1'"));
        assert_ne!(key("SELECT 1"), key("SELECT n"));
        assert_ne!(key("SELECT a b"), key("SELECT ab"));
    }

    #[test]
    fn statements_split_outside_bodies() {
        let sql = "; a ';' ; CREATE FUNCTION f() BEGIN ATOMIC SELECT CASE WHEN x THEN 1 END; END; b (c; d)";
        let parts: Vec<&str> = statements(sql.as_bytes(), true).into_iter().map(|range| &sql[range]).collect();
        assert_eq!(parts, ["a ';'", "CREATE FUNCTION f() BEGIN ATOMIC SELECT CASE WHEN x THEN 1 END; END", "b (c; d)"]);
    }
}
