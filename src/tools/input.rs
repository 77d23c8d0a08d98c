//! Reading the files that a user gives a command.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use flate2::bufread::MultiGzDecoder;

use crate::error::{Error, Result, code, field};
use crate::ops::import::Rules;

const MAX_BYTES: u64 = 1 << 30;
const GZIP: &[u8] = b"\x1f\x8b";
/// Each with the bytes that mark it, and where they stand.
const OTHER_FORMATS: &[(&str, usize, &[u8])] = &[
    ("zstd", 0, b"\x28\xb5\x2f\xfd"),
    ("xz", 0, b"\xfd7zXZ"),
    ("bzip2", 4, b"1AY&SY"),
    ("zip", 0, b"PK\x03\x04"),
    ("tar", 257, b"ustar\0"),
    ("tar", 257, b"ustar  \0"),
];

pub fn fault(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::new(code::INVALID_PARAMETER, format!("{}: {cause}", path.display()))
}

/// Unpacked if it is gzipped, and with Unix's line ends.
pub fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    let read = File::open(path).map(BufReader::new).and_then(|mut file| match file.fill_buf()?.starts_with(GZIP) {
        true => MultiGzDecoder::new(file).take(MAX_BYTES + 1).read_to_end(&mut bytes),
        false => file.take(MAX_BYTES + 1).read_to_end(&mut bytes),
    });
    read.map_err(|cause| match cause.kind() {
        io::ErrorKind::UnexpectedEof | io::ErrorKind::InvalidInput | io::ErrorKind::InvalidData => {
            fault(path, format!("the gzip file is cut off or damaged: {cause}"))
                .hint("Copy it again, or give the part that zcat can unpack.")
        }
        _ => fault(path, cause),
    })?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(fault(path, "it holds more than 1 GiB").hint("Give a part of it, such as a busy hour."));
    }
    let is_marked = |at: usize, mark| bytes.get(at..).is_some_and(|rest| rest.starts_with(mark));
    if let Some((format, ..)) = OTHER_FORMATS.iter().find(|(_, at, mark)| is_marked(*at, mark)) {
        return Err(fault(path, format!("it is a {format} file")).hint("Unpack it first. Only gzip is read as it is."));
    }
    // Files that were joined keep their byte-order marks, and a log that was truncated while open starts with zeros.
    let text = encoding_rs::UTF_8.decode(&bytes).0.replace(['\u{feff}', '\0'], "");
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

pub fn read_rules(path: &Path) -> Result<Rules> {
    Rules::of_file(&read_text(path)?).map_err(|error| {
        let message = fault(path, error.message());
        error.with(field::MESSAGE, message.message())
    })
}
