//! Finds where a row of text or CSV ends.

use memchr::memchr3;

use super::{Dialect, Format, Found, bad_format};
use crate::error::{Error, Result};

/// The most bytes that must follow a row before its end is certain: `\.` and CRLF.
pub const LOOKAHEAD: usize = 4;

/// The first line settles how all of them end.
#[derive(Clone, Copy, PartialEq)]
enum Ending {
    Lf,
    Cr,
    CrLf,
}

pub struct LineScanner {
    csv: bool,
    quote: u8,
    escape: u8,
    ending: Option<Ending>,
    /// Postgres 18's rule: `\.` is data in CSV, and must be alone on its line in text.
    pub strict_marker: bool,
    /// Line breaks inside quotes that Postgres has counted since the owner last took them.
    pub quoted_lines: u32,
    at: usize,
    in_quotes: bool,
}

impl LineScanner {
    pub fn new(dialect: &Dialect) -> Self {
        Self {
            csv: dialect.format == Format::Csv,
            quote: dialect.quote,
            escape: dialect.escape,
            ending: None,
            strict_marker: false,
            quoted_lines: 0,
            at: 0,
            in_quotes: false,
        }
    }

    /// `input` starts at the row's first byte. With `last`, nothing follows it.
    pub fn scan(&mut self, input: &[u8], last: bool) -> Result<Found> {
        let may_be_csv_marker = self.csv && !self.strict_marker && self.at == 0 && input.starts_with(b"\\");
        if may_be_csv_marker && let Some(found) = self.marker(input, last)? {
            return Ok(found);
        }
        while let Some(byte) = self.seek(input) {
            let next = input.get(self.at + 1).copied();
            let undecided = next.is_none() && !last;
            if self.in_quotes {
                if byte == self.escape && byte != self.quote {
                    if undecided {
                        return Ok(Found::Incomplete);
                    }
                    self.at += usize::from(next == Some(self.quote) || next == Some(self.escape));
                } else if byte == self.quote {
                    self.in_quotes = false;
                } else {
                    self.quoted_lines = self.quoted_lines.saturating_add(1);
                }
            } else if byte == b'\n' {
                return self.end_line(Ending::Lf, byte);
            } else if byte == b'\r' {
                return match self.ending {
                    None | Some(Ending::CrLf) if undecided => Ok(Found::Incomplete),
                    None | Some(Ending::CrLf) if next == Some(b'\n') => self.end_line(Ending::CrLf, byte),
                    _ => self.end_line(Ending::Cr, byte),
                };
            } else if self.csv {
                self.in_quotes = true;
            } else if let Some(found) = self.marker(input, last)? {
                return Ok(found);
            } else {
                // A backslash makes data of any byte, a line break included.
                self.at += usize::from(next.is_some());
            }
            self.at += 1;
        }
        Ok(if last { Found::End { content: input.len() } } else { Found::Incomplete })
    }

    /// Moves to the next byte that has a meaning.
    fn seek(&mut self, input: &[u8]) -> Option<u8> {
        let rest = &input[self.at..];
        let offset = if self.in_quotes {
            let counted = if self.ending == Some(Ending::Lf) { b'\n' } else { b'\r' };
            memchr3(self.quote, self.escape, counted, rest)
        } else {
            memchr3(b'\n', b'\r', if self.csv { self.quote } else { b'\\' }, rest)
        };
        self.at += offset.unwrap_or(rest.len());
        input.get(self.at).copied()
    }

    fn end_line(&mut self, ending: Ending, byte: u8) -> Result<Found> {
        if *self.ending.get_or_insert(ending) != ending {
            return Err(self.stray(byte));
        }
        let content = std::mem::take(&mut self.at);
        Ok(Found::Record { content, length: content + 1 + usize::from(ending == Ending::CrLf) })
    }

    fn stray(&self, byte: u8) -> Error {
        let (name, escaped) = if byte == b'\n' { ("newline", "\\n") } else { ("carriage return", "\\r") };
        if self.csv {
            bad_format(format!("unquoted {name} found in data"))
                .hint(format!("Use quoted CSV field to represent {name}."))
        } else {
            bad_format(format!("literal {name} found in data")).hint(format!("Use \"{escaped}\" to represent {name}."))
        }
    }

    /// At a backslash: `None` if it is not the start of the end marker.
    fn marker(&self, input: &[u8], last: bool) -> Result<Option<Found>> {
        const MISMATCH: &str = "end-of-copy marker does not match previous newline style";
        const NOT_ALONE: &str = "end-of-copy marker is not alone on its line";
        let corrupt = if self.strict_marker { NOT_ALONE } else { "end-of-copy marker corrupt" };
        // What would be a bad marker in text is data in CSV.
        let reject = |message| if self.csv { Ok(None) } else { Err(bad_format(message)) };

        let after = match &input[self.at + 1..] {
            [] if !last => return Ok(Some(Found::Incomplete)),
            [b'.', after @ ..] => after,
            _ => return Ok(None),
        };
        let after = match (self.ending, after) {
            (Some(Ending::CrLf), [b'\r', after @ ..]) => after,
            (Some(Ending::CrLf), [b'\n', ..]) => return reject(MISMATCH),
            _ => after,
        };
        match (self.ending, after.first()) {
            (_, None) if !last => Ok(Some(Found::Incomplete)),
            (Some(Ending::Lf | Ending::CrLf), Some(b'\r')) | (Some(Ending::Cr), Some(b'\n')) => {
                Err(bad_format(MISMATCH))
            }
            (_, Some(b'\r' | b'\n')) if self.strict_marker && self.at > 0 => reject(NOT_ALONE),
            (_, Some(b'\r' | b'\n')) => Ok(Some(Found::End { content: self.at })),
            _ => reject(corrupt),
        }
    }
}
