//! Quoting and unquoting of names and strings.

use std::borrow::Cow;

const MAX_NAME_BYTES: usize = 63;

pub fn name(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

pub fn qualified(parts: &[impl AsRef<str>]) -> String {
    parts.iter().map(|part| name(part.as_ref())).collect::<Vec<_>>().join(".")
}

/// Reads the same under either setting of `standard_conforming_strings`.
pub fn literal(text: &str) -> String {
    let prefix = if text.contains('\\') { "E" } else { "" };
    format!("{prefix}'{}'", text.replace('\\', "\\\\").replace('\'', "''"))
}

/// The name that a word or quoted name stands for.
pub fn unquote_name(token: &str) -> String {
    let name = match token.strip_suffix('"').and_then(|open| open.split_once('"')) {
        None => token.to_ascii_lowercase(),
        Some(("", inner)) => inner.replace("\"\"", "\""),
        Some((_unicode, inner)) => unescape_unicode(&inner.replace("\"\"", "\"")),
    };
    truncate_name(name)
}

pub fn text_array<'a>(items: impl IntoIterator<Item = &'a String>) -> String {
    format!("ARRAY[{}]::pg_catalog.text[]", items.into_iter().map(|item| literal(item)).collect::<Vec<_>>().join(", "))
}

pub fn truncate_name(mut name: String) -> String {
    name.truncate(name.floor_char_boundary(MAX_NAME_BYTES));
    name
}

fn unescape_unicode(mut rest: &str) -> String {
    let mut units: Vec<u16> = Vec::new();
    while let Some((before, after)) = rest.split_once('\\') {
        units.extend(before.encode_utf16());
        let (skip, digits) = if after.starts_with('+') { (1, 6) } else { (0, 4) };
        match after.get(skip..skip + digits).and_then(|hex| u32::from_str_radix(hex, 16).ok()) {
            Some(point) => {
                match char::from_u32(point) {
                    Some(character) => units.extend(character.encode_utf16(&mut [0; 2]).iter()),
                    None => units.push(point as u16),
                }
                rest = &after[skip + digits..];
            }
            None => {
                units.push(b'\\'.into());
                rest = after.strip_prefix('\\').unwrap_or(after);
            }
        }
    }
    units.extend(rest.encode_utf16());
    String::from_utf16_lossy(&units)
}

/// The value of a string token. Gives up on numeric escapes and continued strings.
pub fn unquote_string(token: &[u8], standard_strings: bool) -> Option<Cow<'_, [u8]>> {
    let (inner, backslashes) = match token {
        [b'\'', inner @ .., b'\''] => (inner, !standard_strings),
        [b'e' | b'E', b'\'', inner @ .., b'\''] => (inner, true),
        [b'$', rest @ ..] => {
            let delimiter = memchr::memchr(b'$', rest)? + 2;
            return token.get(delimiter..token.len() - delimiter).map(Cow::Borrowed);
        }
        _ => return None,
    };
    if memchr::memchr2(b'\'', b'\\', inner).is_none() {
        return Some(inner.into());
    }
    let (mut value, mut bytes) = (Vec::with_capacity(inner.len()), inner.iter().copied());
    while let Some(byte) = bytes.next() {
        value.push(match byte {
            b'\'' => bytes.next().filter(|&next| next == b'\'')?,
            b'\\' if backslashes => match bytes.next()? {
                b'b' => 8,
                b'f' => 12,
                b'n' => b'\n',
                b'r' => b'\r',
                b't' => b'\t',
                b'0'..=b'7' | b'x' | b'u' | b'U' | b'v' => return None,
                other => other,
            },
            other => other,
        });
    }
    Some(value.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn strings_survive_quoting() {
        for text in ["", "x''y", r"a\'b", "Zoë\n"] {
            for standard in [true, false] {
                assert_eq!(unquote_string(literal(text).as_bytes(), standard).as_deref(), Some(text.as_bytes()));
            }
        }
        assert_eq!(unquote_string(b"$q$a$$b$q$", true).as_deref(), Some(&b"a$$b"[..]));
        assert_eq!(unquote_string(b"'a'\n'b'", true), None);
    }

    #[test]
    fn names_fold_unquote_and_truncate() {
        assert_eq!(unquote_name("ORDERS"), "orders");
        assert_eq!(unquote_name(r#""A""b""#), "A\"b");
        assert_eq!(unquote_name(r#"U&"\006Frder\+000073""#), "orders");
        assert_eq!(unquote_name(&"é".repeat(40)).len(), 62);
    }
}
