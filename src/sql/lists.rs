//! Long lists, which are read from their tokens. As trees, they would take over a hundred times their size.
//!
//! What is left out of a tree depends only on the statement's shape, as a route must.

use std::ops::Range;

use itertools::Itertools;

use super::constant::{Constant, Origin, Values};
use super::lex::Kind;
use super::session::replace;
use super::text::Text;
use crate::placement::{KeyKind, KeyValue};

/// In tokens.
pub const LONG: usize = 200;

/// Literals, parameters and NULLs that are all cast alike, if at all.
#[derive(Debug)]
pub struct Constants {
    /// Has what they share.
    pub like: Constant,
    members: Vec<Member>,
    written: String,
}

#[derive(Clone, Copy, Debug)]
enum Member {
    Null,
    Literal { position: u32, negated: bool },
    Parameter(u32),
}

/// By value, as for one constant.
impl PartialEq for Constants {
    fn eq(&self, other: &Self) -> bool {
        (&self.like, &self.written) == (&other.like, &other.written)
    }
}

/// The items of the list that starts here.
pub fn items(text: &Text<'_>, start: usize) -> impl Iterator<Item = Range<usize>> {
    let item = |start: usize| {
        start..text.level(start).take_while(|&at| !text.is(at, ",")).last().map_or(start, |last| text.step(last))
    };
    std::iter::successors(Some(item(start)), move |last| text.is(last.end, ",").then(|| item(last.end + 1)))
}

/// If the item is a constant, where its value is, and the type that it is cast to or an empty string.
fn constant<'a>(text: &Text<'a>, item: Range<usize>) -> Option<(usize, &'a str)> {
    let at = item.start + usize::from(text.is(item.start, "-") && text.kind(item.start + 1) == Some(Kind::Number));
    let is_value = matches!(text.kind(at)?, Kind::Number | Kind::String | Kind::Parameter) || text.is(at, "null");
    let is_cast = item.end == at + 3 && text.is(at + 1, "::") && text.kind(at + 2) == Some(Kind::Word);
    (is_value && (is_cast || item.end == at + 1)).then(|| (at, if is_cast { text.at(at + 2) } else { "" }))
}

/// If a long list of constants starts here, within IN or ARRAY: its tokens, and the type's if they are cast.
pub fn long_list(text: &Text<'_>, start: usize) -> Option<(Range<usize>, Option<usize>)> {
    let is_list = text.follows(start, &["(", "["]) && text.follows(start - 1, &["in", "array"]);
    let end = is_list.then(|| text.step(start - 1) - 1).filter(|&end| end > start + LONG)?;
    let (first, cast) = constant(text, items(text, start).next()?)?;
    let is_alike = |item| constant(text, item).is_some_and(|(_, own)| own == cast);
    (text.is_any(end, &[")", "]"]) && items(text, start).all(is_alike))
        .then(|| (start..end, (!cast.is_empty()).then_some(first + 2)))
}

impl Constants {
    pub fn of(
        text: &Text<'_>,
        literals_before: &[u32],
        items: impl Iterator<Item = Range<usize>>,
        like: Constant,
    ) -> Option<Self> {
        let (mut members, mut written, mut shared) = (Vec::new(), String::new(), None);
        for item in items {
            let (at, _) = constant(text, item.clone()).filter(|(_, cast)| shared.get_or_insert(*cast) == cast)?;
            members.push(match text.kind(at)? {
                Kind::Parameter => Member::Parameter(text.at(at)[1..].parse::<u32>().ok()?.checked_sub(1)?),
                Kind::Word => Member::Null,
                _ => Member::Literal { position: literals_before[at], negated: at > item.start },
            });
            written.extend([if at > item.start { ",-" } else { "," }, text.at(at)]);
        }
        Some(Self { like, members, written })
    }

    pub fn key(&self, index: usize, kind: KeyKind, values: &Values<'_>) -> KeyValue<'static> {
        let (origin, negated) = match self.members[index] {
            Member::Null => (Origin::Null, false),
            Member::Literal { position, negated } => {
                (Origin::Literal { text: Box::default(), position: Some(position as usize) }, negated)
            }
            Member::Parameter(index) => (Origin::Parameter(index as usize), false),
        };
        match (Constant { origin, negated, cast: self.like.cast, max_length: self.like.max_length }).key(kind, values) {
            KeyValue::Key(key) => KeyValue::Key(key.into_owned()),
            KeyValue::Null => KeyValue::Null,
            KeyValue::Unknown => KeyValue::Unknown,
        }
    }

    pub fn keys(&self, kind: KeyKind, values: &Values<'_>) -> impl Iterator<Item = KeyValue<'static>> {
        (0..self.members.len()).map(move |index| self.key(index, kind, values))
    }
}

/// The statement with each long `(VALUES ...)` of literals in FROM as an array for each column, if it has one. Postgres gives
/// those the same types.
pub fn with_columns(text: &Text<'_>, is_builtin: impl Fn(&str) -> bool) -> Option<String> {
    let columnar = |open: usize| {
        let close = text.after(open, "( values (").map(|_| text.step(open) - 1).filter(|&close| close > open + LONG)?;
        let mut columns: Vec<(String, &str)> = Vec::new();
        for (index, row) in items(text, open + 2).enumerate() {
            let mut width = 0;
            for item in items(text, row.start + 1) {
                let (_, cast) =
                    constant(text, item.clone()).filter(|(at, _)| text.kind(*at) != Some(Kind::Parameter))?;
                if index == 0 {
                    columns.push((String::new(), (cast.is_empty() || is_builtin(cast)).then_some(cast)?));
                }
                let (list, _) = columns.get_mut(width).filter(|(_, own)| *own == cast)?;
                list.extend([if index == 0 { "" } else { "," }, text.slice(item)]);
                width += 1;
            }
            (text.is(row.start, "(") && text.step(row.start) == row.end && width == columns.len()).then_some(())?;
        }
        let arrays = columns.iter().format_with(", ", |(list, _), add| add(&format_args!("ARRAY[{list}]")));
        Some((
            open + 1..close,
            format!("SELECT * FROM unnest({arrays}) own (column{})", (1..=columns.len()).format(", column")),
        ))
    };
    let opens = (0..text.len())
        .filter(|&at| text.follows(at, &["from", "join", "using"]) && !text.follows(at - 1, &["distinct"]));
    Some(opens.filter_map(columnar).collect_vec()).filter(|own| !own.is_empty()).map(|own| replace(text, own))
}

/// The rows of an INSERT with many.
pub struct Rows {
    /// Where each one's parenthesis opens.
    pub starts: Vec<u32>,
    /// The tokens of those that show nothing new: each of their values has the shape of an earlier one in its column.
    pub repeats: Vec<Range<usize>>,
}

impl Rows {
    pub fn of(text: &Text<'_>) -> Option<Self> {
        let first = (text.len() > LONG && text.is(0, "insert")).then(|| text.find(0, "values ("))?? + 1;
        let next = |&open: &usize| text.after(text.step(open), ", (").map(|inside| inside - 1);
        let (mut rows, width) = (Self { starts: Vec::new(), repeats: Vec::new() }, items(text, first + 1).count());
        let (mut seen, mut shape) = (vec![foldhash::HashSet::<String>::default(); width], String::new());
        for open in std::iter::successors(Some(first), next) {
            // Some checks tell one row from several.
            let (mut is_new, mut columns) = (rows.starts.len() < 2, seen.iter_mut());
            for value in items(text, open + 1) {
                shape.clear();
                for at in value {
                    let is_value = text.tokens[at].is_literal() || text.kind(at) == Some(Kind::Parameter);
                    let class = if text.kind(at) == Some(Kind::String) { "'" } else { "0" };
                    shape.extend([if is_value { class } else { text.at(at) }, "\0"]);
                }
                let seen = columns.next()?;
                is_new |= !seen.contains(&shape) && seen.insert(shape.clone());
            }
            (columns.len() == 0 && text.is(text.step(open) - 1, ")")).then_some(())?;
            rows.starts.push(open as u32);
            match rows.repeats.last_mut() {
                _ if is_new => {}
                Some(last) if last.end == open - 1 => last.end = text.step(open),
                _ => rows.repeats.push(open - 1..text.step(open)),
            }
        }
        (!rows.repeats.is_empty()).then_some(rows)
    }
}
