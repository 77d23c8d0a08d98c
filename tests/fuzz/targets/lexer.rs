//! Any bytes split into ordered tokens, and a statement's shape and redaction don't depend on its strings.

#![no_main]

use keyway_fuzz::sql::lex::{Kind, Lexer};
use keyway_fuzz::sql::redact::{MAX_BYTES, redact};
use keyway_fuzz::sql::shape::{Shape, statements};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((&flags, sql)) = data.split_first() else { return };
    // A message's text ends at its first zero.
    let (standard, sql) = (flags & 1 == 1, sql.split(|&byte| byte == 0).next().unwrap_or_default());
    let (mut end, mut masked) = (0, sql.to_vec());
    for token in Lexer::new(sql, standard) {
        assert!(end <= token.start && token.start < token.end && token.range().end <= sql.len());
        end = token.end;
        if token.kind == Kind::String && sql[token.range()].starts_with(b"'") {
            masked[token.range()].iter_mut().filter(|byte| byte.is_ascii_alphanumeric()).for_each(|byte| *byte = b'z');
        }
    }
    assert!(statements(sql, standard).is_sorted_by(|earlier, later| earlier.end <= later.start));
    let [shape, masked_shape] = [sql, &masked].map(|sql| {
        let mut shape = Shape::default();
        shape.scan(0, sql, standard);
        (shape.key, shape.literals, redact(sql, standard))
    });
    assert_eq!(shape, masked_shape);
    assert!(shape.2.len() <= MAX_BYTES + 3 && !shape.2.contains(char::is_control));
});
