//! Arrays in their binary and text forms.

use std::borrow::Cow;

use bytes::{BufMut, BytesMut};

use super::Reader;
use super::row::put_field;

/// Builds the binary form of a one-dimensional array.
pub struct ArrayBuilder {
    bytes: BytesMut,
    length: u32,
}

impl ArrayBuilder {
    pub fn new(element_oid: u32) -> Self {
        let mut bytes = BytesMut::new();
        // Dimensions, "may hold NULLs", element type, length, lower bound.
        [1, 1, element_oid, 0, 1].into_iter().for_each(|word| bytes.put_u32(word));
        Self { bytes, length: 0 }
    }

    pub fn push(&mut self, element: Option<&[u8]>) {
        put_field(&mut self.bytes, element);
        self.length += 1;
    }

    pub fn finish(mut self) -> BytesMut {
        self.bytes[12..16].copy_from_slice(&self.length.to_be_bytes());
        self.bytes
    }
}

/// The element type and the non-null elements of a binary array of any dimensions.
pub fn binary_elements(array: &[u8]) -> Option<(u32, Vec<&[u8]>)> {
    let mut reader = Reader(array);
    let (dimensions, _flags, element_oid) = (reader.u32().ok()?, reader.u32().ok()?, reader.u32().ok()?);
    reader.bytes(dimensions as usize * 8).ok()?;
    let mut elements = Vec::new();
    while !reader.0.is_empty() {
        elements.extend(reader.value().ok()?);
    }
    Some((element_oid, elements))
}

/// The elements of an array's text form; an unquoted NULL comes as that word, which it is under
/// `array_nulls = off`. Gives up on the rarer spellings.
pub fn text_elements(array: &[u8]) -> Option<Vec<Cow<'_, [u8]>>> {
    let mut rest = array.trim_ascii().strip_prefix(b"{")?.strip_suffix(b"}")?.trim_ascii();
    let mut elements = Vec::new();
    while !rest.is_empty() {
        if let Some(quoted) = rest.strip_prefix(b"\"") {
            let (mut element, mut bytes) = (Vec::new(), quoted.iter());
            loop {
                match *bytes.next()? {
                    b'"' => break,
                    b'\\' => element.push(*bytes.next()?),
                    byte => element.push(byte),
                }
            }
            elements.push(element.into());
            rest = bytes.as_slice().trim_ascii();
        } else {
            let element = rest.split_off(..memchr::memchr(b',', rest).unwrap_or(rest.len()))?.trim_ascii();
            if element.iter().any(|byte| b"{}\"\\\x0b".contains(byte)) {
                return None;
            }
            elements.push(element.into());
        }
        if !rest.is_empty() {
            rest = rest.strip_prefix(b",")?.trim_ascii();
        }
    }
    Some(elements)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_arrays_are_read_or_given_up_on() {
        let elements = text_elements(br#" { a b , "c,\"d" ,""} "#).unwrap();
        assert_eq!(elements, [&b"a b"[..], b"c,\"d", b""]);
        assert!(text_elements(b"{}").unwrap().is_empty());
        for rare in ["{{1},{2}}", "[0:1]={1,2}", r"{a\,b}", r#"{"a"b}"#, r#"{"a}"#] {
            assert_eq!(text_elements(rare.as_bytes()), None, "{rare}");
        }
    }

    #[test]
    fn binary_arrays_round_trip() {
        let mut builder = ArrayBuilder::new(25);
        [Some(&b"a"[..]), None, Some(b"")].into_iter().for_each(|element| builder.push(element));
        assert_eq!(binary_elements(&builder.finish()), Some((25, vec![&b"a"[..], b""])));
    }
}
