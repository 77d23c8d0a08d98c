//! Text between UTF-8 and a client's encoding, by tables that hold what Postgres itself does.

use bytes::{BufMut, BytesMut};
use foldhash::HashMap;

use crate::error::{Error, Result, code};

pub const UNTRANSLATABLE: &str = "22P05";

/// How the first byte of a character, if it isn't ASCII, tells its length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Width {
    One,
    Two,
    ShiftJis,
    EucJp,
}

impl Width {
    /// By Postgres's name for an encoding. The others have longer or combined characters.
    pub fn of(encoding: &str) -> Option<Self> {
        match encoding {
            "SJIS" => Some(Self::ShiftJis),
            "EUC_JP" => Some(Self::EucJp),
            "GBK" | "BIG5" | "UHC" | "EUC_KR" | "EUC_CN" => Some(Self::Two),
            _ => ["LATIN", "WIN", "KOI8", "ISO_8859_"].iter().any(|kin| encoding.starts_with(kin)).then_some(Self::One),
        }
    }

    fn length(self, first: u8) -> usize {
        match (self, first) {
            (Self::One, _) | (Self::ShiftJis, 0xa1..=0xdf) => 1,
            (Self::EucJp, 0x8f) => 3,
            _ => 2,
        }
    }
}

/// A character's *code* is its bytes in the encoding, read as one number.
pub struct Charset {
    pub name: String,
    pub width: Width,
    /// Every valid code that isn't ASCII. Some stand for no character.
    pub characters: HashMap<u32, Option<char>>,
    pub codes: HashMap<char, u32>,
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("0x{byte:02x}")).collect::<Vec<_>>().join(" ")
}

fn invalid(bytes: &[u8], encoding: &str) -> Error {
    Error::new(code::INVALID_ENCODING, format!("invalid byte sequence for encoding \"{encoding}\": {}", hex(bytes)))
}

fn untranslatable(bytes: &[u8], from: &str, to: &str) -> Error {
    let bytes = hex(bytes);
    let message =
        format!("character with byte sequence {bytes} in encoding \"{from}\" has no equivalent in encoding \"{to}\"");
    Error::new(UNTRANSLATABLE, message)
}

impl Charset {
    /// Appends UTF-8, and gives back the start of a character that is cut off at the end. After an
    /// error, all that came before the bad character has been appended.
    pub fn decode_part<'a>(&self, mut text: &'a [u8], out: &mut BytesMut) -> Result<&'a [u8]> {
        loop {
            let (ascii, rest) = text.split_at(text.iter().position(|byte| !byte.is_ascii()).unwrap_or(text.len()));
            out.put_slice(ascii);
            let Some((bytes, rest)) = rest.first().and_then(|&first| rest.split_at_checked(self.width.length(first)))
            else {
                return Ok(rest);
            };
            match self.characters.get(&bytes.iter().fold(0, |code, &byte| code << 8 | u32::from(byte))) {
                Some(Some(character)) => out.put_slice(character.encode_utf8(&mut [0; 4]).as_bytes()),
                Some(None) => return Err(untranslatable(bytes, &self.name, "UTF8")),
                None => return Err(invalid(bytes, &self.name)),
            }
            text = rest;
        }
    }

    pub fn decode(&self, text: &[u8], out: &mut BytesMut) -> Result<()> {
        match self.decode_part(text, out)? {
            [] => Ok(()),
            cut => Err(invalid(cut, &self.name)),
        }
    }

    pub fn encode(&self, text: &[u8], out: &mut BytesMut) -> Result<()> {
        if text.is_ascii() {
            out.put_slice(text);
            return Ok(());
        }
        let text = str::from_utf8(text).map_err(|cause| invalid(&text[cause.valid_up_to()..][..1], "UTF8"))?;
        text.chars().try_for_each(|character| self.put(character, out))
    }

    /// Writes `?` for what the encoding lacks.
    pub fn encode_roughly(&self, text: &[u8], out: &mut BytesMut) {
        for character in String::from_utf8_lossy(text).chars() {
            self.put(character, out).unwrap_or_else(|_| out.put_u8(b'?'));
        }
    }

    /// A character that would turn into ASCII, as the yen sign turns into a backslash in SJIS.
    pub fn lookalike(&self, text: &[u8]) -> Option<char> {
        let turns =
            |character: &char| !character.is_ascii() && self.codes.get(character).is_some_and(|&code| code < 0x80);
        str::from_utf8(text).ok().filter(|_| self.width != Width::One)?.chars().find(turns)
    }

    fn put(&self, character: char, out: &mut BytesMut) -> Result<()> {
        let code = if character.is_ascii() { Some(character.into()) } else { self.codes.get(&character).copied() };
        let code: u32 =
            code.ok_or_else(|| untranslatable(character.encode_utf8(&mut [0; 4]).as_bytes(), "UTF8", &self.name))?;
        out.put_slice(&code.to_be_bytes()[(code.leading_zeros() as usize / 8).min(3)..]);
        Ok(())
    }
}
