use bytes::BytesMut;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::wire::row::put_row;

const BINARY_HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";
const SECOND: KeyField = KeyField { position: 1, force_not_null: false, force_null: false };

#[derive(Debug, Default, PartialEq)]
struct Outcome {
    preamble: Vec<u8>,
    rows: Vec<Vec<u8>>,
    keys: Vec<Option<Vec<u8>>>,
    lines: Vec<(u64, u32)>,
    error: Option<(Error, u64)>,
}

fn run<'a>(mut splitter: Splitter, chunks: impl IntoIterator<Item = &'a [u8]>) -> Outcome {
    let mut outcome = Outcome::default();
    let mut sink = |piece: Piece<'_>| {
        match piece {
            Piece::Preamble(bytes) => outcome.preamble.extend(bytes),
            Piece::Row(row) => {
                outcome.rows.push(row.bytes.to_vec());
                outcome.keys.push(row.key.map(<[u8]>::to_vec));
                outcome.lines.push((row.line, row.lines));
            }
        }
        Ok(())
    };
    let fed = chunks.into_iter().try_for_each(|chunk| splitter.feed(chunk, &mut sink));
    outcome.error = fed.and_then(|()| splitter.finish(&mut sink)).err().map(|error| (error, splitter.line()));
    outcome
}

/// Splits `input`, and checks that no way of cutting it into messages changes the outcome.
fn split_with(splitter: impl Fn() -> Splitter, input: &[u8]) -> Outcome {
    let whole = run(splitter(), [input]);
    assert_eq!(run(splitter(), input.chunks(1)), whole, "byte by byte");
    for at in 0..=input.len() {
        assert_eq!(run(splitter(), [&input[..at], &input[at..]]), whole, "cut at {at}");
    }
    whole
}

fn split(dialect: &Dialect, input: &[u8]) -> Outcome {
    split_with(|| Splitter::new(dialect.clone(), SECOND, 1000), input)
}

fn keys(outcome: &Outcome) -> Vec<String> {
    assert_eq!(outcome.error, None);
    outcome.keys.iter().map(|key| String::from_utf8_lossy(key.as_deref().unwrap_or(b"NULL")).into()).collect()
}

fn failure(format: Format, input: &[u8]) -> String {
    let (error, line) = split(&Dialect::new(format), input).error.expect("an error");
    assert_eq!(error.code(), code::BAD_COPY_FORMAT);
    format!("{line}: {}", error.message())
}

#[test]
fn decodes_text_keys_and_keeps_the_rows_bytes() {
    let input = "a\tZoë\tz\n\\\t\\\\\t\\N\nshort\n\t\\\\N\n\t\\101\\x42\\xg\\n\\q\\\tx\na\\\nb\t\n\tlast\\".as_bytes();
    let outcome = split(&Dialect::new(Format::Text), input);
    assert_eq!(keys(&outcome), ["Zoë", "NULL", "NULL", "\\N", "ABxg\nq\tx", "", "last"]);
    assert_eq!(outcome.rows.concat(), input);
    assert_eq!(outcome.lines.last(), Some(&(7, 1)));
}

#[test]
fn decodes_csv_keys_and_counts_quoted_lines() {
    for ending in ["\n", "\r\n", "\r"] {
        let input = "x,key\n\"a,\nb\",k\n,\"q\"\"\"\n,\n,\"\"\n,a\",\"b\n\\.,\\.\nshort".replace('\n', ending);
        let outcome = split(&Dialect { header: true, ..Dialect::new(Format::Csv) }, input.as_bytes());
        assert_eq!(keys(&outcome), ["k", "q\"", "NULL", "", "a,b", "\\.", "NULL"]);
        assert_eq!(outcome.preamble, format!("x,key{ending}").as_bytes());
        assert_eq!([outcome.preamble, outcome.rows.concat()].concat(), input.as_bytes());
        assert_eq!(outcome.lines[..2], [(2, 2), (4, 1)]);
    }
}

#[test]
fn follows_csv_options() {
    let dialect =
        Dialect { delimiter: b';', quote: b'\'', escape: b'\\', null: "-".into(), ..Dialect::new(Format::Csv) };
    let read = |force_not_null, force_null| {
        let key = KeyField { force_not_null, force_null, ..SECOND };
        keys(&split_with(|| Splitter::new(dialect.clone(), key, 1000), b";-\n;'-'\n'\\\\';'\\'\n\\x'\n"))
    };
    assert_eq!(read(false, false), ["NULL", "-", "'\n\\x"]);
    assert_eq!(read(true, false)[..2], ["-", "-"]);
    assert_eq!(read(false, true)[..2], ["NULL", "NULL"]);
    assert_eq!(read(true, true)[..2], ["-", "NULL"]);
}

#[test]
fn ignores_what_follows_the_end_marker() {
    for format in [Format::Text, Format::Csv] {
        for ending in ["\n", "\r\n", "\r"] {
            let outcome = split(&Dialect::new(format), format!("a{ending}\\.{ending}b\r\r\n\n").as_bytes());
            assert_eq!((outcome.rows, outcome.error), (vec![format!("a{ending}").into_bytes()], None));
        }
    }
    assert_eq!(split(&Dialect::new(Format::Text), b"a\tb\\.\nc\n").rows, [b"a\tb"]);
}

#[test]
fn reads_the_end_marker_as_postgres_18_does() {
    let split = |format, input| split_with(|| Splitter::new(Dialect::new(format), SECOND, 99).for_version(18), input);
    assert_eq!(split(Format::Csv, b"a\n\\.\nb\n").rows.len(), 3);
    assert_eq!(split(Format::Text, b"a\n\\.\nb\n").rows.len(), 1);
    let (error, _) = split(Format::Text, b"a\\.\n").error.unwrap();
    assert_eq!(error.message(), "end-of-copy marker is not alone on its line");
}

#[test]
fn rejects_bad_lines() {
    assert_eq!(failure(Format::Text, b"a\nb\r\n"), "2: literal carriage return found in data");
    assert_eq!(failure(Format::Text, b"a\r\nb\r"), "2: literal carriage return found in data");
    assert_eq!(failure(Format::Text, b"a\rb\r\n"), "3: literal newline found in data");
    assert_eq!(failure(Format::Csv, b"a\r\n\"\r\n\"\n"), "3: unquoted newline found in data");
    assert_eq!(failure(Format::Csv, b"a\nb,\"c\n"), "3: unterminated CSV quoted field");
    assert_eq!(failure(Format::Text, b"a\n\\.x\n"), "2: end-of-copy marker corrupt");
    assert_eq!(failure(Format::Text, b"a\r\n\\.\n"), "2: end-of-copy marker does not match previous newline style");
}

#[test]
fn splits_binary_rows() {
    let header = b"PGCOPY\n\xff\r\n\0\0\0\0\x01\0\0\0\x02xy";
    let mut rows = BytesMut::new();
    put_row(&mut rows, [None, Some(&b"key"[..])]);
    put_row(&mut rows, [Some(&b"\xff\xff\n"[..]), None]);
    for trailer in [&b"\xff\xff"[..], b"\xff", b""] {
        let outcome = split(&Dialect::new(Format::Binary), &[header, &rows[..], trailer].concat());
        assert_eq!(keys(&outcome), ["key", "NULL"]);
        assert_eq!((outcome.preamble, outcome.rows.concat()), (header.to_vec(), rows.to_vec()));
        assert_eq!(outcome.lines, [(1, 1), (2, 1)]);
    }
}

#[test]
fn rejects_bad_binary_data() {
    let after = |kept, rest: &[u8]| failure(Format::Binary, &[&BINARY_HEADER[..kept], rest].concat());
    assert_eq!(after(0, b""), "0: COPY file signature not recognized");
    assert_eq!(after(10, b"x"), "0: COPY file signature not recognized");
    assert_eq!(after(12, b""), "0: invalid COPY file header (missing flags)");
    assert_eq!(after(11, b"\0\x01\0\0"), "0: invalid COPY file header (WITH OIDS)");
    assert_eq!(after(11, b"\x80\0\0\0"), "0: unrecognized critical flags in COPY file header");
    assert_eq!(after(15, b"\xff\0\0\0"), "0: invalid COPY file header (missing length)");
    assert_eq!(after(18, b"\x01"), "0: invalid COPY file header (wrong length)");
    assert_eq!(after(19, b"\0\x01\xff\xff\xff\xfe"), "1: invalid field size");
    assert_eq!(after(19, b"\0\x01\0\0\0\x02a"), "1: unexpected EOF in COPY data");
    assert_eq!(after(19, b"\xff\xffx"), "1: received copy data after EOF marker");
}

#[test]
fn bounds_a_row_before_it_ends() {
    let splitter = || Splitter::new(Dialect::new(Format::Text), SECOND, 4);
    assert_eq!(split_with(splitter, b"abc\nabcd\\.\n").error, None);
    assert_eq!(split_with(splitter, b"abcd\n").error.unwrap().0.code(), code::LIMIT_EXCEEDED);
    assert_eq!(splitter().feed(&[b'a'; 20], &mut |_| Ok(())).unwrap_err().code(), code::LIMIT_EXCEEDED);
}

#[test]
fn appends_a_field_before_the_line_ending() {
    let append = |dialect: &Dialect, row: &str, value: &str| {
        let mut out = BytesMut::new();
        append_field(dialect, row.as_bytes(), value.as_bytes(), &mut out);
        String::from_utf8(out.to_vec()).unwrap()
    };
    let (text, csv) = (Dialect::new(Format::Text), Dialect::new(Format::Csv));
    assert_eq!(append(&text, "a\r\n", "x\ty"), "a\tx\\ty\r\n");
    assert_eq!(append(&text, "a\\\r\n", "1"), "a\\\r\t1\n");
    assert_eq!(append(&text, "a\\\n", "1"), "a\\\n\t1");
    assert_eq!(append(&text, "a\\", "1"), "a\t1");
    assert_eq!(append(&Dialect { null: "10".into(), ..text }, "a\n", "10"), "a\t\\0610\n");
    assert_eq!(append(&csv, "a\\\r", ""), "a\\,\"\"\r");
    assert_eq!(append(&Dialect::new(Format::Binary), "\0\x01\0\0\0\0", "k"), "\0\x02\0\0\0\0\0\0\0\x01k");
}

#[test]
fn encodes_rows() {
    let encode = |format, force_quote: &[bool], row: &[Option<&str>]| {
        let (mut body, mut out) = (BytesMut::new(), BytesMut::new());
        put_row(&mut body, row.iter().map(|field| field.map(str::as_bytes)));
        Encoder::new(Dialect::new(format), force_quote.to_vec()).encode(&body, &mut out);
        out
    };
    let row = [None, Some("1"), Some(""), Some("\\."), Some("\"\t\n\x01")];
    assert_eq!(encode(Format::Text, &[], &row), "\\N\t1\t\t\\\\.\t\"\\t\\n\x01\n");
    assert_eq!(encode(Format::Csv, &[true, true], &row), ",\"1\",\"\",\\.,\"\"\"\t\n\x01\"\n");
    assert_eq!(encode(Format::Csv, &[], &[Some("\\.")]), "\"\\.\"\n");
}

fn dialects() -> impl Strategy<Value = Dialect> {
    let csv = Dialect::new(Format::Csv);
    prop::sample::select(vec![Dialect::new(Format::Text), Dialect { escape: b'\\', ..csv.clone() }, csv])
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn reads_back_what_it_encodes(
        dialect in dialects(),
        rows in prop::collection::vec(prop::array::uniform3(prop::option::of("[aN.,\"\\\\\t\r\n]{0,4}")), 0..4),
    ) {
        let mut data = BytesMut::new();
        for row in &rows {
            let mut body = BytesMut::new();
            put_row(&mut body, row.iter().map(|field| field.as_deref().map(str::as_bytes)));
            Encoder::new(dialect.clone(), Vec::new()).encode(&body, &mut data);
        }
        let expected: Vec<_> = rows.iter().map(|row| row[1].as_deref().unwrap_or("NULL")).collect();
        prop_assert_eq!(keys(&split(&dialect, &data)), expected);
    }

    #[test]
    fn passes_on_only_the_clients_bytes(dialect in dialects(), input in "[a.,\"\\\\\t\r\n]{0,16}") {
        prop_assert!(input.as_bytes().starts_with(&split(&dialect, input.as_bytes()).rows.concat()));
    }
}
