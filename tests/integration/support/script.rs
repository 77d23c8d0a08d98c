//! What a raw client sends, and where it waits for replies.

use bytes::BufMut;

#[derive(Clone, Copy)]
pub enum Format {
    Text = 0,
    Binary = 1,
}

#[derive(Clone)]
pub(super) enum Step {
    Send(Vec<u8>),
    /// Read up to a message with this tag.
    Until(u8),
}

/// Frames between two waits go out in one write.
#[derive(Clone, Default)]
pub struct Script {
    pub(super) steps: Vec<Step>,
}

impl Script {
    pub fn new() -> Self {
        Self::default()
    }

    /// Each as a Query of its own.
    pub fn queries<S: AsRef<str>>(queries: impl IntoIterator<Item = S>) -> Self {
        queries.into_iter().fold(Self::new(), |script, sql| script.query(sql.as_ref()))
    }

    pub fn bytes(mut self, bytes: &[u8]) -> Self {
        match self.steps.last_mut() {
            Some(Step::Send(pending)) => pending.extend(bytes),
            _ => self.steps.push(Step::Send(bytes.to_vec())),
        }
        self
    }

    pub fn frame(self, tag: u8, body: &[u8]) -> Self {
        self.bytes(&[tag]).bytes(&(body.len() as u32 + 4).to_be_bytes()).bytes(body)
    }

    /// Waits for a message with this tag. Unless the tag is ReadyForQuery's, an error ends the wait too.
    pub fn until(mut self, tag: u8) -> Self {
        self.steps.push(Step::Until(tag));
        self
    }

    pub fn until_ready(self) -> Self {
        self.until(b'Z')
    }

    pub fn send_query(self, sql: &str) -> Self {
        self.frame(b'Q', &strings(&[sql]))
    }

    /// Sends a Query and waits for ReadyForQuery.
    pub fn query(self, sql: &str) -> Self {
        self.send_query(sql).until_ready()
    }

    /// The same for a text that may not be UTF-8.
    pub fn query_bytes(self, sql: &[u8]) -> Self {
        self.frame(b'Q', &[sql, &[0]].concat()).until_ready()
    }

    pub fn send_sync(self) -> Self {
        self.frame(b'S', &[])
    }

    /// Sends Sync and waits for ReadyForQuery.
    pub fn sync(self) -> Self {
        self.send_sync().until_ready()
    }

    pub fn flush(self) -> Self {
        self.frame(b'H', &[])
    }

    pub fn parse(self, statement: &str, sql: &str, types: &[u32]) -> Self {
        let mut body = strings(&[statement, sql]);
        body.put_u16(types.len() as u16);
        types.iter().for_each(|oid| body.put_u32(*oid));
        self.frame(b'P', &body)
    }

    /// With parameters and results in text.
    pub fn bind(self, portal: &str, statement: &str, values: &[&dyn ToString]) -> Self {
        let values: Vec<String> = values.iter().map(|value| value.to_string()).collect();
        let values: Vec<_> = values.iter().map(|value| Some(value.as_bytes())).collect();
        self.bind_as(portal, statement, &[], &values, &[])
    }

    pub fn bind_as(
        self,
        portal: &str,
        statement: &str,
        formats: &[Format],
        values: &[Option<&[u8]>],
        results: &[Format],
    ) -> Self {
        let put_formats = |body: &mut Vec<u8>, formats: &[Format]| {
            body.put_u16(formats.len() as u16);
            formats.iter().for_each(|format| body.put_u16(*format as u16));
        };
        let mut body = strings(&[portal, statement]);
        put_formats(&mut body, formats);
        body.put_u16(values.len() as u16);
        for value in values {
            body.put_i32(value.map_or(-1, |value| value.len() as i32));
            body.put_slice(value.unwrap_or_default());
        }
        put_formats(&mut body, results);
        self.frame(b'B', &body)
    }

    /// A limit of 0 means every row.
    pub fn execute(self, portal: &str, limit: u32) -> Self {
        self.frame(b'E', &[&strings(&[portal])[..], &limit.to_be_bytes()].concat())
    }

    /// Binds the unnamed portal and executes it.
    pub fn call(self, statement: &str, values: &[&dyn ToString]) -> Self {
        self.bind("", statement, values).execute("", 0)
    }

    /// Parse, Bind, Describe and Execute, all unnamed, as libpq sends them.
    pub fn statement(self, sql: &str, values: &[&dyn ToString]) -> Self {
        self.parse("", sql, &[]).bind("", "", values).describe_portal("").execute("", 0)
    }

    pub fn describe_statement(self, name: &str) -> Self {
        self.frame(b'D', &strings(&[&format!("S{name}")]))
    }

    pub fn describe_portal(self, name: &str) -> Self {
        self.frame(b'D', &strings(&[&format!("P{name}")]))
    }

    pub fn close_statement(self, name: &str) -> Self {
        self.frame(b'C', &strings(&[&format!("S{name}")]))
    }

    pub fn close_portal(self, name: &str) -> Self {
        self.frame(b'C', &strings(&[&format!("P{name}")]))
    }

    /// Sends a `COPY ... FROM STDIN` and waits to be asked for the data.
    pub fn copy_start(self, sql: &str) -> Self {
        self.send_query(sql).until(b'G')
    }

    pub fn copy_data(self, data: impl AsRef<[u8]>) -> Self {
        self.frame(b'd', data.as_ref())
    }

    pub fn copy_done(self) -> Self {
        self.frame(b'c', &[])
    }

    pub fn copy_fail(self, reason: &str) -> Self {
        self.frame(b'f', &strings(&[reason]))
    }

    /// A whole `COPY ... FROM STDIN`, with one CopyData for each chunk.
    pub fn copy<C: AsRef<[u8]>>(self, sql: &str, chunks: impl IntoIterator<Item = C>) -> Self {
        chunks.into_iter().fold(self.copy_start(sql), Self::copy_data).copy_done().until_ready()
    }
}

pub(super) fn strings(texts: &[&str]) -> Vec<u8> {
    texts.iter().flat_map(|text| text.bytes().chain([0])).collect()
}
