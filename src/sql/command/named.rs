//! Commands on what a session knows by name: prepared statements, cursors and channels.

use std::ops::Range;

use crate::sql::text::Text;

#[derive(Clone, Debug)]
pub struct Prepare {
    pub name: String,
    /// Its bytes.
    pub query: Range<usize>,
}

#[derive(Clone, Debug)]
pub struct Execute {
    pub name: String,
    /// The tokens of each.
    pub arguments: Vec<Range<usize>>,
}

#[derive(Clone, Debug)]
pub struct Declare {
    pub name: String,
    pub binary: bool,
    /// Absent where it says neither SCROLL nor NO SCROLL.
    pub scroll: Option<bool>,
    pub hold: bool,
    /// Its bytes.
    pub query: Range<usize>,
}

/// Where a FETCH or MOVE goes. Negative numbers count backwards.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Motion {
    /// Over so many rows, giving each.
    Rows(i64),
    /// These two give only the row that they reach.
    Absolute(i64),
    Relative(i64),
}

#[derive(Clone, Debug)]
pub enum Listen {
    On(String),
    /// One channel, or all.
    Off(Option<String>),
}

impl Listen {
    pub(super) fn read(text: &Text<'_>) -> Option<Self> {
        let channel = text.name(1).filter(|name| !name.is_empty() && !name.contains('\0'));
        match () {
            () if text.len() != 2 => None,
            () if text.is(0, "listen") => channel.map(Self::On),
            () if text.is(1, "*") => Some(Self::Off(None)),
            () => channel.map(|channel| Self::Off(Some(channel))),
        }
    }
}

impl Prepare {
    pub(super) fn read(text: &Text<'_>) -> Option<Self> {
        let start = text.after(text.skip_parentheses(2), "as")?;
        Some(Self { name: text.name(1)?, query: text.span(start..text.len()) })
    }
}

impl Execute {
    pub(super) fn read(text: &Text<'_>, at: usize) -> Option<Self> {
        let (name, open) = (text.name(text.after(at, "execute")?)?, at + 2);
        let mut arguments = Vec::new();
        if open < text.len() {
            let close = text.len() - 1;
            (text.is(open, "(") && text.is(close, ")") && text.step(open) == text.len()).then_some(())?;
            let mut start = open + 1;
            for end in text.level(start).filter(|&at| text.is(at, ",")).chain([close]) {
                arguments.push(Some(start..end).filter(|tokens| !tokens.is_empty())?);
                start = end + 1;
            }
        }
        Some(Self { name, arguments })
    }
}

impl Declare {
    pub(super) fn read(text: &Text<'_>) -> Option<Self> {
        let end = text.find(2, "for")?;
        let says = |phrase| (2..end).any(|at| text.after(at, phrase).is_some());
        Some(Self {
            name: text.name(1)?,
            binary: says("binary"),
            scroll: says("scroll").then(|| !says("no scroll")),
            hold: says("with hold"),
            query: text.span(end + 1..text.len()),
        })
    }
}

impl Motion {
    pub(super) fn read(text: &Text<'_>) -> Option<Self> {
        let name = text.len() - 1;
        let end = if text.follows(name, &["from", "in"]) { name - 1 } else { name };
        let number = |at: usize| {
            let digits = text.skip(at, &["-", "+"]);
            let value: i32 = text.at(digits).replace('_', "").parse().ok().filter(|_| digits + 1 == end)?;
            Some(i64::from(if text.is(at, "-") { -value } else { value }))
        };
        let count = |at: usize| match () {
            () if at == end => Some(1),
            () if at + 1 == end && text.is(at, "all") => Some(i64::MAX),
            () => number(at),
        };
        match text.at(1).to_ascii_lowercase().as_str() {
            _ if end == 1 => Some(Self::Rows(1)),
            "next" if end == 2 => Some(Self::Rows(1)),
            "prior" if end == 2 => Some(Self::Rows(-1)),
            "first" if end == 2 => Some(Self::Absolute(1)),
            "last" if end == 2 => Some(Self::Absolute(-1)),
            "absolute" => number(2).map(Self::Absolute),
            "relative" => number(2).map(Self::Relative),
            "forward" => count(2).map(Self::Rows),
            "backward" => count(2).map(|rows| Self::Rows(-rows)),
            _ => count(1).map(Self::Rows),
        }
    }
}
