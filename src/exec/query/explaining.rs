//! Collecting the machines' own plans, for EXPLAIN.

use bytes::{Bytes, BytesMut};

use crate::backend::Reply;
use crate::exec::context::Context;
use crate::placement::MachineSet;
use crate::wire::row;

pub struct Explaining {
    /// The statement up to the one that it explains.
    pub prefix: String,
    pub analyze: bool,
    pub headings: bool,
    pub rows: Vec<Bytes>,
}

pub fn row_of<'a>(fields: impl IntoIterator<Item = &'a [u8]>) -> Bytes {
    let mut body = BytesMut::new();
    row::put_row(&mut body, fields.into_iter().map(Some));
    body.freeze()
}

pub fn machine_names(machines: MachineSet, context: &Context) -> String {
    let names: Vec<&str> =
        machines.iter().map(|machine| context.snapshot.machines[machine].dialer.name.as_str()).collect();
    if names.is_empty() { "any machine".to_owned() } else { names.join(", ") }
}

impl Explaining {
    pub fn add(&mut self, step: usize, machines: MachineSet, replies: Vec<Reply>, context: &Context) {
        for (machine, reply) in machines.iter().zip(replies) {
            if !self.headings {
                self.rows.extend(reply.rows);
                continue;
            }
            let heading = format!("Step {} on {}", step + 1, context.snapshot.machines[machine].dialer.name);
            self.rows.push(row_of([heading.as_bytes()]));
            let lines = (0..reply.rows.len()).filter_map(|row| reply.text(row, 0));
            self.rows.extend(lines.map(|line| row_of([format!("  {line}").as_bytes()])));
        }
    }
}
