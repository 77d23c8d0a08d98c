//! One machine's part of a transaction, as `pgoutput` messages with home's OIDs.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufReader, Read, Seek, Write};

use bytes::{Buf, BufMut, Bytes, BytesMut};

use super::interleave::Claim;
use crate::error::{Error, Result};

/// Beyond this, its messages go to a temporary file.
const IN_MEMORY: usize = 1 << 20;

/// Which commit across machines a part belongs to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Commit {
    pub name: String,
    pub machines: Vec<i32>,
}

#[derive(Default)]
pub struct Part {
    /// Where its commit starts and ends in its machine's log.
    pub start: u64,
    pub end: u64,
    /// In microseconds since 2000.
    pub time: i64,
    pub commit: Option<Commit>,
    /// With `commit`: it has held all its locks from this position to its end.
    pub locked_at: u64,
    /// The numbers of the statements that made its first message, and its latest.
    pub first_statement: u32,
    pub statement: u32,
    /// It comes after these positions of other machines' logs.
    pub after: Vec<(i32, u64)>,
    /// Its messages, but for the descriptions of tables and types.
    pub changes: u64,
    /// How many of its messages free each claim.
    pub frees: HashMap<u32, u32>,
    /// Each with its length, its claim and its statement before it.
    messages: BytesMut,
    earlier: Option<File>,
}

fn cannot_spill(cause: std::io::Error) -> Error {
    Error::new("58030", format!("cannot keep a large transaction in a temporary file: {cause}"))
        .hint("Make room in the proxy's TMPDIR.")
}

impl Part {
    /// The message is given in pieces.
    pub fn push(&mut self, claim: Claim, pieces: &[&[u8]]) -> Result<()> {
        let length = size_of::<(Claim, u32)>() + pieces.iter().map(|piece| piece.len()).sum::<usize>();
        [length as u32, claim.frees, claim.takes, self.statement]
            .into_iter()
            .for_each(|number| self.messages.put_u32(number));
        self.changes += u64::from(!matches!(pieces[0][0], b'R' | b'Y'));
        if claim.frees != 0 {
            *self.frees.entry(claim.frees).or_default() += 1;
        }
        pieces.iter().for_each(|piece| self.messages.extend_from_slice(piece));
        if self.messages.len() > IN_MEMORY {
            let mut file = self.earlier.take().map_or_else(tempfile::tempfile, Ok).map_err(cannot_spill)?;
            file.write_all(&std::mem::take(&mut self.messages)).map_err(cannot_spill)?;
            self.earlier = Some(file);
        }
        Ok(())
    }

    /// What it costs to keep. A file counts as full, so that few are open.
    pub fn size(&self) -> usize {
        size_of::<Self>()
            + self.messages.capacity()
            + 9 * self.frees.capacity()
            + if self.earlier.is_some() { IN_MEMORY } else { 0 }
    }

    pub fn into_messages(self) -> Result<Messages> {
        let earlier = self
            .earlier
            .map(|mut file| file.rewind().map(|()| BufReader::new(file)))
            .transpose()
            .map_err(cannot_spill)?;
        Ok(Messages { earlier, rest: self.messages.freeze(), first_statement: self.first_statement })
    }
}

pub struct Messages {
    earlier: Option<BufReader<File>>,
    rest: Bytes,
    first_statement: u32,
}

pub struct Message {
    pub claim: Claim,
    pub statement: u32,
    pub bytes: Bytes,
}

impl Messages {
    pub fn take(&mut self) -> Result<Option<Message>> {
        Ok(self.take_entry()?.map(|mut bytes| {
            let claim = Claim { frees: bytes.get_u32(), takes: bytes.get_u32() };
            Message { claim, statement: bytes.get_u32().max(self.first_statement), bytes }
        }))
    }

    fn take_entry(&mut self) -> Result<Option<Bytes>> {
        let mut length = [0; 4];
        if let Some(file) = &mut self.earlier {
            match file.read_exact(&mut length) {
                Err(cause) if cause.kind() == std::io::ErrorKind::UnexpectedEof => self.earlier = None,
                outcome => {
                    let mut message = vec![0; u32::from_be_bytes(length) as usize];
                    return outcome
                        .and_then(|()| file.read_exact(&mut message))
                        .map(|()| Some(message.into()))
                        .map_err(cannot_spill);
                }
            }
        }
        Ok(self.rest.try_get_u32().ok().map(|length| self.rest.split_to(length as usize)))
    }
}
