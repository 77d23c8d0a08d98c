//! Reading one machine's slot into parts, without the rows that Keyway itself has copied or deleted.

use std::collections::{HashMap, HashSet, VecDeque};
use std::ops::Range;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use itertools::Itertools;

use super::interleave::Claim;
use super::order::Head;
use super::part::{Commit, Part};
use super::slots::Slot;
use crate::backend::{self, Conn};
use crate::catalog::{Catalog, Machine};
use crate::config::Credentials;
use crate::error::{Error, Result, code};
use crate::placement::{MachineId, hash};
use crate::replication::{self, stream};
use crate::wire::{Reader, tag};

/// It reads no further ahead, unless nothing can be sent without more.
const READ_AHEAD: usize = 4 << 20;
const SETTINGS: &[(&str, &str)] = &[("replication", "database"), ("wal_sender_timeout", "0")];

struct Relation {
    home_oid: u32,
    is_keyways: bool,
    /// For each column, whether it is part of the key.
    key: Vec<bool>,
    /// The messages for its columns' types, and then its own.
    description: Vec<Bytes>,
}

/// The transaction that is being read.
#[derive(Default)]
struct Open {
    part: Part,
    xid: u32,
    described: Vec<u32>,
    /// Rows are left out while this is above zero.
    hiding: u32,
    copies: HashSet<u32>,
}

pub struct Feed {
    pub machine: Machine,
    place: MachineId,
    conn: Conn,
    /// Every commit that ends at or before this has been read.
    pub position: u64,
    pub parts: VecDeque<Part>,
    bytes: usize,
    limit: usize,
    open: Option<Open>,
    relations: HashMap<u32, Relation>,
    types: Vec<Bytes>,
    wants_messages: bool,
}

/// What a consumer has asked of `pgoutput`.
#[derive(Clone)]
pub struct Options {
    /// Its pid.
    pub consumer: i32,
    /// For each machine.
    pub passed_on: String,
    pub wants_messages: bool,
}

impl Feed {
    pub async fn open(
        catalog: &Catalog,
        control: &Credentials,
        (place, machine): (MachineId, &Machine),
        slot: &Slot,
        start: u64,
        options: &Options,
    ) -> Result<Self> {
        // `survey` reads the pid from this.
        let (name, label) =
            (slot.name_on(&catalog.cluster, machine.id), format!("keyway {} {}", options.consumer, slot.name));
        let settings = [replication::SETTINGS, SETTINGS, &[("application_name", &label)]].concat();
        // That checks whose database this is.
        machine.control(crate::catalog::CONTROL_LIMIT).await?;
        let mut conn = backend::connect_unadmitted(&machine.dialer, control, &settings, 1 << 30).await?;
        // Postgres would skip to where the slot is, or wait for a position that its log has lost.
        let start_text = super::journal::show(start);
        let check = format!(
            "SELECT active FROM pg_catalog.pg_replication_slots WHERE slot_name = '{name}' AND wal_status <> 'lost'
             AND (active OR '{start_text}' BETWEEN confirmed_flush_lsn AND pg_catalog.pg_current_wal_insert_lsn())"
        );
        let found = conn.run(&check).await?;
        if found.text(0, 0) == Some("t") {
            return Err(slot.in_use());
        } else if found.rows.is_empty() {
            let message = format!(
                "machine \"{}\" no longer has the changes of replication slot \"{}\"",
                machine.dialer.name, slot.name
            );
            return Err(Error::new(code::WRONG_STATE, message)
                .detail("Its part of the slot was lost in a failover or to max_slot_wal_keep_size, or was used or dropped there.")
                .hint("Drop the slot, make a new one, and copy the tables afresh."));
        }
        let start_sql = format!(
            "START_REPLICATION SLOT {name} LOGICAL {start_text} (proto_version '1', messages 'true', {})",
            options.passed_on
        );
        conn.query(start_sql.as_bytes());
        let started = std::future::poll_fn(|cx| conn.poll_reply(cx)).await;
        started.map_err(|error| if error.code() == code::OBJECT_IN_USE { slot.in_use() } else { error })?;
        let (parts, relations, types, wants_messages) =
            (VecDeque::new(), HashMap::new(), Vec::new(), options.wants_messages);
        Ok(Self {
            machine: machine.clone(),
            place,
            conn,
            position: start,
            parts,
            bytes: 0,
            limit: READ_AHEAD,
            open: None,
            relations,
            types,
            wants_messages,
        })
    }

    /// What comes after so many parts, as if its log ended at `limit`.
    pub fn head(&self, taken: usize, limit: u64) -> Head<'_> {
        let part = self.parts.get(taken).filter(|part| part.end <= limit);
        Head { machine: self.machine.id, part, position: if self.position < limit { self.position } else { u64::MAX } }
    }

    pub fn is_full(&self) -> bool {
        self.bytes >= self.limit
    }

    /// Until a part is taken.
    pub fn make_room(&mut self) {
        self.limit = self.bytes + READ_AHEAD;
    }

    pub fn take(&mut self, place: usize) -> Option<Part> {
        self.limit = READ_AHEAD;
        self.parts.remove(place).inspect(|part| self.bytes -= part.size())
    }

    /// Lets the machine forget its log up to here.
    pub fn confirm(&mut self, position: u64) {
        stream::confirm(&mut self.conn, position);
    }

    /// Ready when it has another part, or has got further. It is cancel-safe.
    pub fn poll_read(&mut self, catalog: &Catalog, cx: &mut Context<'_>) -> Poll<Result<()>> {
        if self.is_full() {
            let _ = self.conn.link.poll_flush(cx);
            return Poll::Pending;
        }
        let before = self.position;
        while self.position == before {
            let frame = ready!(self.conn.poll_reply(cx))?;
            match frame.tag {
                tag::COPY_DATA => self.take_in(catalog, &frame.body)?,
                // From Postgres 18, that is all it does about a missing publication.
                tag::NOTICE_RESPONSE if frame.body.windows(11).any(|own| own == b"publication") => {
                    let message = format!(
                        "a publication does not exist on machine \"{}\" at this point of its log",
                        self.machine.dialer.name
                    );
                    return Poll::Ready(Err(
                        Error::new(super::slots::UNDEFINED, message).hint("Create publications before the slot.")
                    ));
                }
                tag::COPY_DONE | tag::COMMAND_COMPLETE | tag::READY_FOR_QUERY => {
                    return Poll::Ready(Err(self.machine.dialer.unreachable("it has ended its stream of changes")));
                }
                _ => {}
            }
        }
        Poll::Ready(Ok(()))
    }

    fn take_in(&mut self, catalog: &Catalog, body: &[u8]) -> Result<()> {
        let mut reader = Reader(body);
        let (kind, position) = (reader.u8()?, reader.u64()?);
        if kind == b'k' {
            self.position = if self.open.is_none() { self.position.max(position) } else { self.position };
            return Ok(());
        }
        reader.bytes(16)?;
        let message = reader.0;
        match reader.u8()? {
            b'B' => self.open = Some(Open { xid: reader.bytes(16).and_then(|_| reader.u32())?, ..Open::default() }),
            b'C' => {
                let (_flags, start, end, time) = (reader.u8()?, reader.u64()?, reader.u64()?, reader.u64()? as i64);
                let part = self.open.take().unwrap_or_default().part;
                self.close(part, start..end, time);
            }
            b'Y' => {
                let oid = catalog.snapshot().oid_at_home(self.place, reader.u32()?);
                self.types.push([b"Y", &oid.to_be_bytes()[..], reader.0].concat().into());
            }
            b'R' => self.describe(catalog, reader)?,
            kind @ (b'I' | b'U' | b'D') => {
                let (oid, open) = (reader.u32()?, self.open.as_mut().ok_or_else(out_of_place)?);
                let relation = self.relations.get(&oid).ok_or_else(out_of_place)?;
                if open.hiding == 0 && !open.copies.contains(&oid) && !relation.is_keyways {
                    let home_oid = open.introduce(oid, &self.relations)?;
                    let claim = Claim::of_row(kind, home_oid, &relation.key, Reader(reader.0))?;
                    open.part.push(claim, &[&[kind], &home_oid.to_be_bytes(), reader.0])?;
                }
            }
            b'T' => {
                let (flags, open) =
                    (reader.bytes(4).and_then(|_| reader.u8())?, self.open.as_mut().ok_or_else(out_of_place)?);
                let mut oids = Vec::new();
                while let Ok(oid) = reader.u32() {
                    if self.relations.get(&oid).is_some_and(|own| !own.is_keyways) {
                        oids.push(open.introduce(oid, &self.relations)?.to_be_bytes());
                    }
                }
                if !oids.is_empty() {
                    oids.sort_unstable();
                    open.part.push(
                        Claim::of_truncate(oids.as_flattened()),
                        &[b"T", &(oids.len() as u32).to_be_bytes(), &[flags], oids.as_flattened()],
                    )?;
                }
            }
            b'M' => {
                let (_flags, at, prefix, content) = (reader.u8()?, reader.u64()?, reader.string()?, reader.value()?);
                match &mut self.open {
                    Some(open) if prefix == b"keyway" => {
                        let text = str::from_utf8(content.unwrap_or_default()).unwrap_or_default();
                        let (marker, token) = text.rsplit_once(' ').unwrap_or_default();
                        let vouches = |subject: &str| token == catalog.commit_token(self.machine.id, subject);
                        if let Some(first) = marker.strip_prefix("statement ") {
                            open.note_first_statement(first);
                            open.part.statement = token.parse().unwrap_or_default();
                        } else if vouches(&open.xid.to_string()) || marker.starts_with("after ") && vouches(marker) {
                            open.heed(marker, at);
                        }
                    }
                    _ if prefix == b"keyway" || !self.wants_messages => {}
                    Some(open) => open.part.push(Claim::default(), &[message])?,
                    // It gets a transaction of its own, and so a position.
                    None => {
                        let mut part = Part::default();
                        part.push(Claim::default(), &[b"M\x01", &message[2..]])?;
                        self.close(part, self.position..at, 0);
                    }
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn close(&mut self, mut part: Part, Range { start, end }: Range<u64>, time: i64) {
        if end > self.position {
            (part.start, part.end, part.time, self.position) = (start, end, time, end);
            self.bytes += part.size();
            self.parts.push_back(part);
        }
    }

    fn describe(&mut self, catalog: &Catalog, mut reader: Reader<'_>) -> Result<()> {
        let (snapshot, oid, rest) = (catalog.snapshot(), reader.u32()?, reader.0);
        let [schema, name] = [reader.string()?, reader.string()?].map(String::from_utf8_lossy);
        // One that has been renamed or dropped since still needs the same number from every machine.
        let made_up = || hash::bytes(format!("{schema} {name}").as_bytes(), 0) as u32 | 1 << 31;
        let home_oid = snapshot.schema.relation(&schema, &name).map_or_else(made_up, |own| own.oid);
        let mut own = [b"R", &home_oid.to_be_bytes()[..], rest].concat();
        // Under REPLICA IDENTITY FULL, every column is flagged.
        let (has_key, mut key) = (reader.u8()? != b'f', Vec::new());
        for _ in 0..reader.u16()? {
            key.push(reader.u8()? & 1 != 0 && has_key);
            reader.string()?;
            let at = own.len() - reader.0.len();
            let type_oid = snapshot.oid_at_home(self.place, reader.u32()?);
            own[at..at + 4].copy_from_slice(&type_oid.to_be_bytes());
            reader.u32()?;
        }
        let description = self.types.drain(..).chain([own.into()]).collect();
        self.relations.insert(
            oid,
            Relation { home_oid, is_keyways: ["keyway", "keyway_reshard"].contains(&&*schema), key, description },
        );
        self.open.iter_mut().for_each(|open| open.described.retain(|known| *known != oid));
        Ok(())
    }
}

fn out_of_place() -> Error {
    Error::protocol("a machine has sent a change out of place")
}

impl Open {
    /// Each part describes its own tables, since another machine's may come between two of them. Gives home's OID.
    fn introduce(&mut self, oid: u32, relations: &HashMap<u32, Relation>) -> Result<u32> {
        let relation = relations.get(&oid).ok_or_else(out_of_place)?;
        if !self.described.contains(&oid) {
            self.described.push(oid);
            relation.description.iter().try_for_each(|message| self.part.push(Claim::default(), &[message]))?;
        }
        Ok(relation.home_oid)
    }

    /// After RESET ALL, the markers give zero.
    fn note_first_statement(&mut self, number: &str) {
        self.part.first_statement = self.part.first_statement.max(number.parse().unwrap_or_default());
    }

    /// `stream.sql` lists the markers.
    fn heed(&mut self, marker: &str, position: u64) {
        let mut words = marker.split_whitespace();
        match words.next().unwrap_or_default() {
            "commit" => {
                self.note_first_statement(words.next().unwrap_or_default());
                let name = words.next().unwrap_or_default().to_owned();
                self.part.locked_at = position;
                self.part.commit = Some(Commit { name, machines: words.filter_map(|id| id.parse().ok()).collect() });
            }
            "after" => {
                let read = |(id, position): (&str, &str)| Some((id.parse().ok()?, position.parse().ok()?));
                self.part.after.extend(words.tuples().filter_map(read));
            }
            "move" | "hide" => self.hiding += 1,
            "show" => self.hiding = self.hiding.saturating_sub(1),
            "copy" => self.copies.extend(words.filter_map(|oid| oid.parse::<u32>().ok())),
            _ => {}
        }
    }
}
