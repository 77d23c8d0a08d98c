//! The words that Postgres reads as times, such as `'now'` and `'tomorrow 10:00'`. Each machine would read them by
//! its own clock.

use std::collections::BTreeMap;
use std::ops::Range;

use super::columns::items;
use super::lex::Kind;
use super::text::Text;

pub const RELATIVE_TIMES: [&str; 4] = ["now", "today", "tomorrow", "yesterday"];
/// A time, or a range of two, has no more words than this.
const MAX_WORDS: usize = 8;

/// Where the first such word is in a value that may be a time, and which it is.
fn find(value: &[u8]) -> Option<(Range<usize>, usize)> {
    let mut words = value.split(|byte| !byte.is_ascii_alphabetic()).filter(|word| !word.is_empty()).take(MAX_WORDS);
    words.find_map(|word| {
        let which = RELATIVE_TIMES.iter().position(|own| word.eq_ignore_ascii_case(own.as_bytes()))?;
        let start = word.as_ptr().addr() - value.as_ptr().addr();
        Some((start..start + word.len(), which))
    })
}

pub fn may_be_relative(value: &[u8]) -> bool {
    find(value).is_some()
}

/// The value with each such word replaced by the one of `times` in its place.
pub fn absolute(mut value: &str, times: &[String; 4]) -> String {
    let mut done = String::new();
    while let Some((word, which)) = find(value.as_bytes()) {
        done.extend([&value[..word.start], &times[which]]);
        value = &value[word.end..];
    }
    done + value
}

/// The strings that have such a word, in groups that Postgres gives one type.
pub fn strings(text: &Text<'_>) -> Vec<Vec<usize>> {
    let has_word = |&at: &usize| text.kind(at) == Some(Kind::String) && may_be_relative(text.at(at).as_bytes());
    let mut groups: BTreeMap<usize, (usize, usize)> =
        (0..text.len()).filter(has_word).map(|at| (at, (at, 0))).collect();
    for list in (0..text.len()).filter(|&at| text.after(at, "values (").is_some()) {
        let rows = std::iter::successors(Some(list + 1), |&row| text.after(text.step(row), ","));
        for (column, at) in rows.take_while(|&row| text.is(row, "(")).flat_map(|row| items(text, row).enumerate()) {
            groups
                .get_mut(&at)
                .filter(|_| text.is_any(at + 1, &[",", ")"]))
                .into_iter()
                .for_each(|own| *own = (list, column));
        }
    }
    let mut members: BTreeMap<(usize, usize), Vec<usize>> = BTreeMap::new();
    groups.into_iter().for_each(|(at, group)| members.entry(group).or_default().push(at));
    members.into_values().collect()
}

/// Whether the string is text that is then cast to a time, as in the defaults of old dumps.
pub fn is_cast_from_text(text: &Text<'_>, at: usize) -> bool {
    let cast = text.after(at + 1, ":: text").and_then(|end| text.after(text.skip(end, &[")"]), "::"));
    cast.is_some_and(|at| text.is_any(at, &["timestamp", "timestamptz", "date", "time", "timetz"]))
}
