//! COPY data gives the same rows, keys, lines and error however it is cut, and the rows are the input's own bytes.

#![no_main]

use keyway_fuzz::error::Error;
use keyway_fuzz::wire::copy::{Dialect, Format, KeyField, Piece, Splitter};

const BINARY_HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0";

#[derive(Debug, Default, PartialEq)]
struct Outcome {
    bytes: Vec<u8>,
    rows: Vec<(Option<Vec<u8>>, u64, u32)>,
    error: Option<(Error, u64)>,
}

fn split(mut splitter: Splitter, input: &[u8], chunk: usize) -> Outcome {
    let mut outcome = Outcome::default();
    let mut sink = |piece: Piece<'_>| {
        match piece {
            Piece::Preamble(bytes) => outcome.bytes.extend(bytes),
            Piece::Row(row) => {
                outcome.bytes.extend(row.bytes);
                outcome.rows.push((row.key.map(<[u8]>::to_vec), row.line, row.lines));
            }
        }
        Ok(())
    };
    let fed = input.chunks(chunk).try_for_each(|chunk| splitter.feed(chunk, &mut sink));
    outcome.error = fed.and_then(|()| splitter.finish(&mut sink)).err().map(|error| (error, splitter.line()));
    outcome
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((&[kind, flags, chunk], input)) = data.split_first_chunk() else { return };
    let (format, flag) =
        ([Format::Text, Format::Csv, Format::Binary][usize::from(kind % 3)], |bit: u8| flags >> bit & 1 == 1);
    let escape = if flag(1) { b'\\' } else { b'"' };
    let dialect = Dialect { header: flag(0) && format != Format::Binary, escape, ..Dialect::new(format) };
    let key = KeyField { position: usize::from(flags >> 6), force_not_null: flag(2), force_null: flag(3) };
    let splitter = || Splitter::new(dialect.clone(), key, 1 << 20).for_version(if flag(4) { 18 } else { 15 });
    let input = if format == Format::Binary && flag(5) { [BINARY_HEADER, input].concat() } else { input.to_vec() };
    let whole = split(splitter(), &input, usize::MAX);
    assert!(input.starts_with(&whole.bytes));
    assert_eq!(split(splitter(), &input, usize::from(chunk) + 1), whole);
});
