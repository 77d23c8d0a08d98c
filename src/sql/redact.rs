//! A statement as logs and views show it: on one line, with no values and no comments.

use super::lex::{Kind, Lexer};

pub const MAX_BYTES: usize = 1000;

/// A list of values, or of rows of values, is cut to its first, so that its length makes no new shape.
pub fn redact(sql: &[u8], standard_strings: bool) -> String {
    let (mut shown, mut end) = (String::new(), 0);
    for token in Lexer::new(sql, standard_strings) {
        if token.start > end && !shown.is_empty() {
            shown.push(' ');
        }
        end = token.end;
        match token.kind {
            Kind::Number | Kind::String | Kind::OtherString | Kind::Parameter | Kind::Unterminated => shown.push('?'),
            _ => {
                let text = &sql[token.range()];
                let text = String::from_utf8_lossy(&text[..text.len().min(MAX_BYTES)]);
                shown.extend(text.chars().map(|letter| if letter.is_control() { ' ' } else { letter }));
            }
        }
        if shown.ends_with(['?', ')']) {
            fold(&mut shown);
        }
        if shown.len() > MAX_BYTES {
            shown.truncate(shown.floor_char_boundary(MAX_BYTES));
            return shown + "...";
        }
    }
    shown.truncate(shown.trim_end_matches([';', ' ']).len());
    shown
}

/// Drops a last item that repeats the one before it.
fn fold(shown: &mut String) {
    const MORE: &str = ", ...";
    let item = match shown.rfind('(') {
        Some(open) if shown.ends_with(')') && shown[open..].contains('?') => &shown[open..],
        _ if shown.ends_with('?') => "?",
        _ => return,
    };
    let Some(before) = shown[..shown.len() - item.len()].trim_end().strip_suffix(',') else { return };
    let before = before.strip_suffix(MORE).unwrap_or(before);
    if before.ends_with(item) {
        shown.truncate(before.len());
        shown.push_str(MORE);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_value_or_comment_is_left() {
        for (sql, expected) in [
            (
                "SELECT a\n  FROM t /* x */ WHERE k = 42 AND n = E'it\\'s'; -- y",
                "SELECT a FROM t WHERE k = ? AND n = ?",
            ),
            ("SELECT U&'a', x'1f', $q$ b $q$ || 'never closed", "SELECT ?, ... || ?"),
            ("DELETE FROM t WHERE k IN ($1,$2, $3) OR k IN (4)", "DELETE FROM t WHERE k IN (?, ...) OR k IN (?)"),
            ("INSERT INTO t VALUES (1, 'a'), (2, 'b'), (3, 'c')", "INSERT INTO t VALUES (?, ...), ..."),
            ("ALTER ROLE \"a\nb\" PASSWORD 'hunter2'", "ALTER ROLE \"a b\" PASSWORD ?"),
        ] {
            assert_eq!(redact(sql.as_bytes(), true), expected);
        }
        assert_eq!(redact("é ".repeat(5000).as_bytes(), true).len(), MAX_BYTES + 2);
    }
}
