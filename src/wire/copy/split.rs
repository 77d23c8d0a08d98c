//! Cuts a stream of COPY data into rows, wherever the client's messages happen to end.

use std::mem;

use super::binary::{TupleScanner, scan_header};
use super::lines::{LOOKAHEAD, LineScanner};
use super::{Dialect, Format, Found, KeyField, bad_format};
use crate::error::{Error, Result, code};

#[derive(Debug)]
pub enum Piece<'a> {
    /// The header line or the binary header, which every machine needs.
    Preamble(&'a [u8]),
    Row(Row<'a>),
}

#[derive(Debug)]
pub struct Row<'a> {
    /// The client's own bytes, with the line ending. Only the last row can lack one.
    pub bytes: &'a [u8],
    /// How many of them come before that ending.
    pub content: usize,
    /// Without escapes or quotes. `None` if it is NULL or the row is too short.
    pub key: Option<&'a [u8]>,
    /// Postgres's number for the row's first line.
    pub line: u64,
    /// How far the row advances that counter. Postgres reports a bad row at its last line.
    pub lines: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Header,
    Rows,
    /// After the binary trailer, more input is an error.
    Closed,
    /// After `\.`, more input is ignored.
    Ended,
}

/// After an error it must not be fed again.
pub struct Splitter {
    dialect: Dialect,
    key: KeyField,
    max_row_bytes: usize,
    stage: Stage,
    lines: LineScanner,
    tuples: TupleScanner,
    /// The number of the current row's first line.
    first_line: u64,
    /// The start of a row whose end has not arrived.
    pending: Vec<u8>,
    decoded_key: Vec<u8>,
}

impl Splitter {
    pub fn new(dialect: Dialect, key: KeyField, max_row_bytes: usize) -> Self {
        let binary = dialect.format == Format::Binary;
        Self {
            key,
            max_row_bytes,
            stage: if binary || dialect.header { Stage::Header } else { Stage::Rows },
            lines: LineScanner::new(&dialect),
            tuples: TupleScanner::default(),
            first_line: u64::from(!binary),
            pending: Vec::new(),
            decoded_key: Vec::new(),
            dialect,
        }
    }

    /// Reads `\.` as this major version of Postgres does. The default is the rule of 15 to 17.
    pub fn for_version(mut self, major: u32) -> Self {
        self.lines.strict_marker = major >= 18;
        self
    }

    /// After an error, the line that Postgres would name. It is 0 in a binary header.
    pub fn line(&self) -> u64 {
        self.first_line + u64::from(self.lines.quoted_lines)
    }

    pub fn feed(&mut self, chunk: &[u8], sink: &mut impl FnMut(Piece<'_>) -> Result<()>) -> Result<()> {
        if self.pending.is_empty() {
            let rest = self.split(chunk, false, sink)?;
            self.pending.extend_from_slice(rest);
        } else {
            let mut input = mem::take(&mut self.pending);
            input.extend_from_slice(chunk);
            let used = input.len() - self.split(&input, false, sink)?.len();
            input.drain(..used);
            self.pending = input;
        }
        Ok(())
    }

    /// The input is over: passes on a last row that has no line ending.
    pub fn finish(&mut self, sink: &mut impl FnMut(Piece<'_>) -> Result<()>) -> Result<()> {
        let input = mem::take(&mut self.pending);
        self.split(&input, true, sink).map(drop)
    }

    /// Passes on every whole piece, and returns the rest.
    fn split<'a>(
        &mut self,
        mut input: &'a [u8],
        last: bool,
        sink: &mut impl FnMut(Piece<'_>) -> Result<()>,
    ) -> Result<&'a [u8]> {
        loop {
            let found = match (self.stage, self.dialect.format) {
                (Stage::Closed, _) if !input.is_empty() => {
                    return Err(bad_format("received copy data after EOF marker"));
                }
                (Stage::Closed | Stage::Ended, _) => return Ok(&[]),
                (Stage::Header, Format::Binary) => scan_header(input, last)?,
                (Stage::Rows, Format::Binary) => self.tuples.scan(input, last)?,
                (_, Format::Text | Format::Csv) => self.lines.scan(input, last)?,
            };
            match found {
                Found::Incomplete => {
                    self.check_size(input.len().saturating_sub(LOOKAHEAD))?;
                    return Ok(input);
                }
                Found::Record { content, length } => {
                    self.emit(&input[..length], content, sink)?;
                    input = &input[length..];
                }
                Found::End { content } => {
                    if content > 0 {
                        self.emit(&input[..content], content, sink)?;
                    }
                    self.stage = Stage::Ended;
                }
                Found::Trailer => {
                    input = &input[2..];
                    self.stage = Stage::Closed;
                }
            }
        }
    }

    fn emit(&mut self, bytes: &[u8], content: usize, sink: &mut impl FnMut(Piece<'_>) -> Result<()>) -> Result<()> {
        self.check_size(bytes.len())?;
        let lines = self.lines.quoted_lines.saturating_add(1);
        if self.stage == Stage::Header {
            sink(Piece::Preamble(bytes))?;
        } else {
            let key = self.key.read(&self.dialect, &bytes[..content], &mut self.decoded_key)?;
            sink(Piece::Row(Row { bytes, content, key, line: self.first_line, lines }))?;
        }
        self.stage = Stage::Rows;
        self.first_line += u64::from(lines);
        self.lines.quoted_lines = 0;
        Ok(())
    }

    fn check_size(&self, bytes: usize) -> Result<()> {
        if bytes <= self.max_row_bytes {
            return Ok(());
        }
        Err(Error::new(code::LIMIT_EXCEEDED, format!("a row of COPY data is longer than {} bytes", self.max_row_bytes))
            .hint("Look for a quote that is never closed, or raise the limit on message size."))
    }
}
