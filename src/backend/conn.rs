//! One connection to a machine. All changes to its state happen here.
//!
//! It carries one request at a time, and every request ends in ReadyForQuery. A request may start
//! with statements of our own, such as BEGIN, whose replies are dropped. They are sent without a Sync,
//! so if one fails the machine skips the rest instead of running it outside the transaction.
//! It may also be followed by a question of our own, whose ReadyForQuery then counts as the request's.

mod ahead;
mod own;

use std::collections::{BTreeMap, BTreeSet};
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Instant;

use bytes::{BufMut, Bytes, BytesMut};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

pub use self::ahead::Ahead;
pub use self::own::Own;
use super::holder::Holder;
use super::prepared::{Name, Prepared, StatementKey};
use super::{Dialer, Settings, Stream, Timeouts};
use crate::error::{Error, Result, code, field};
use crate::wire::request::{self, Object, Value};
use crate::wire::response::Tag;
use crate::wire::{Frame, Link, Reader, put_body, row, split_frame, tag};

/// The settings that a server reports to its client by itself.
pub type Reported = BTreeMap<String, String>;

const IDLE_BUFFER: usize = 256 * 1024;
const SHORT_RESULT: usize = 4096;
const MAX_SHARED_RESULT: usize = 256 * 1024;
const READY_SIZE: usize = 6;
const FATAL_DETAIL: &str = "The machine's SQLSTATE was ";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Ready,
    /// A request is being put together, and has no Sync or Query yet.
    Composing,
    Working,
    CopyingIn,
    /// The request has failed, and only its ReadyForQuery is still to come.
    Failed,
    Broken,
}

/// How far the question that follows a request has got.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Question {
    None,
    /// With the argument of `Own::Drawn`.
    Wanted(Option<Bytes>),
    /// It is the request's last statement.
    Trailing,
    /// It is a request of its own.
    Sent,
    Answering,
}

pub struct Conn {
    pub link: Link<Stream>,
    pub dialer: Arc<Dialer>,
    /// Its host's place in the machine's address.
    host: usize,
    /// On a replica, that of the map by which the current statement was routed.
    pub(super) replica_epoch: Option<i64>,
    pub opened_at: Instant,
    pub pid: i32,
    pub(super) cancel_key: Bytes,
    /// The backend's start in microseconds, which tells it from a later one with the same pid.
    pub started: i64,
    /// Absent on a replica.
    pub(super) holder: Option<Arc<Holder>>,
    /// Absent when they may have been changed in ways that we can't see.
    pub settings: Option<Arc<Settings>>,
    /// The custom settings that its backend knows.
    pub custom: BTreeSet<String>,
    pub reported: Arc<Reported>,
    pub(super) major_version: u32,
    /// Which of its pool's defaults it logged in with.
    pub(super) generation: u32,
    pub(super) expires_at: Option<std::time::Instant>,
    /// What its role has when it sets none.
    pub default_timeouts: Timeouts,
    phase: Phase,
    in_transaction: bool,
    /// How many of our own statements are still to be answered before the request proper.
    hidden: u32,
    /// One more follows the request proper.
    has_trailer: bool,
    /// Among them is the BEGIN.
    opening: bool,
    /// The request ends in a Query, which a machine skips along with the rest, until it gets a Sync.
    simple: bool,
    /// The tags of the replies to drop after a Query that a Sync follows.
    surplus: &'static [u8],
    /// It may hold something that no other client should meet.
    pub(super) retired: bool,
    prepared: Prepared,
    /// A bit for each `Own` statement that the machine is known to have.
    own: u16,
    /// Portals to close ahead of the next request.
    closing: Vec<Vec<u8>>,
    /// The statement that the request uses, and whether the machine is yet to confirm its Parse.
    in_use: Option<(StatementKey, bool)>,
    /// Those that `precede_prepared` has put in the request.
    preceding: Vec<StatementKey>,
    question: Question,
    answer: Option<Bytes>,
    /// The sequences' values as last reported. Absent while it may hold another client's.
    pub drawn: Option<BTreeMap<String, i64>>,
}

/// All that one of our own statements gave.
#[derive(Default)]
pub struct Reply {
    pub rows: Vec<Bytes>,
    pub tag: Tag,
    pub notices: Vec<Bytes>,
}

impl Reply {
    pub fn add(&mut self, frame: Frame) {
        match frame.tag {
            tag::DATA_ROW => self.rows.push(frame.body),
            tag::COMMAND_COMPLETE => self.tag = Tag(frame.body),
            tag::NOTICE_RESPONSE => self.notices.push(frame.body),
            _ => {}
        }
    }

    pub fn text(&self, row: usize, column: usize) -> Option<&str> {
        str::from_utf8(row::fields(self.rows.get(row)?).nth(column)??).ok()
    }
}

fn is_fatal(error: &[u8]) -> bool {
    error.split(|&byte| byte == 0).any(|field| field == b"VFATAL" || field == b"VPANIC")
}

/// Whether the replies are statements' results and a ReadyForQuery, and no more.
fn is_plain_result(mut rest: &[u8]) -> Poll<bool> {
    loop {
        match split_frame(&mut rest) {
            Some((
                tag::PARSE_COMPLETE
                | tag::BIND_COMPLETE
                | tag::CLOSE_COMPLETE
                | tag::PARAMETER_DESCRIPTION
                | tag::ROW_DESCRIPTION
                | tag::NO_DATA
                | tag::DATA_ROW
                | tag::COMMAND_COMPLETE,
                _,
            )) => {}
            Some((tag::READY_FOR_QUERY, [_])) => return Poll::Ready(rest.is_empty()),
            Some(_) => return Poll::Ready(false),
            None => return Poll::Pending,
        }
    }
}

/// The SQLSTATE with which a machine ended the connection, if that is what the error says.
pub(super) fn fatal_state(error: &Error) -> Option<&str> {
    error.get(field::DETAIL)?.strip_prefix(FATAL_DETAIL)?.strip_suffix('.')
}

impl Conn {
    /// A connection whose startup message is about to be sent.
    pub(super) fn new(link: Link<Stream>, dialer: Arc<Dialer>, host: usize) -> Self {
        Self {
            link,
            dialer,
            host,
            replica_epoch: None,
            opened_at: Instant::now(),
            pid: 0,
            cancel_key: Bytes::new(),
            started: 0,
            holder: None,
            settings: Some(Arc::default()),
            reported: Arc::default(),
            major_version: u32::MAX,
            generation: 0,
            expires_at: None,
            default_timeouts: Timeouts::default(),
            phase: Phase::Working,
            in_transaction: false,
            hidden: 0,
            has_trailer: false,
            opening: false,
            simple: false,
            surplus: b"",
            retired: false,
            prepared: Prepared::default(),
            own: 0,
            closing: Vec::new(),
            in_use: None,
            preceding: Vec::new(),
            question: Question::None,
            answer: None,
            custom: BTreeSet::new(),
            drawn: None,
        }
    }

    pub fn is_broken(&self) -> bool {
        self.phase == Phase::Broken
    }

    /// Whether a ReadyForQuery is still to come.
    pub fn is_busy(&self) -> bool {
        matches!(self.phase, Phase::Working | Phase::CopyingIn | Phase::Failed)
    }

    pub fn is_composing(&self) -> bool {
        self.phase == Phase::Composing
    }

    pub fn is_replica(&self) -> bool {
        self.replica_epoch.is_some()
    }

    pub fn has_failed(&self) -> bool {
        self.phase == Phase::Failed
    }

    /// Whether it has failed in a request whose tag, in Postgres, comes before its commit.
    pub fn has_failed_extended(&self) -> bool {
        self.has_failed() && !self.simple
    }

    pub fn is_working(&self) -> bool {
        matches!(self.phase, Phase::Working | Phase::CopyingIn)
    }

    /// Whether the statements that put it in its transaction have yet to succeed.
    pub fn is_opening(&self) -> bool {
        self.opening
    }

    /// Whether another client could have it.
    pub fn is_clean(&self) -> bool {
        self.phase == Phase::Ready && !self.in_transaction
    }

    /// A machine says nothing to an idle connection, except that it is ending it. No system call is
    /// made unless the socket is known to be readable.
    pub fn is_alive(&mut self) -> bool {
        self.link.unread() == 0 && self.link.poll_fill(&mut Context::from_waker(Waker::noop())).is_pending()
    }

    /// Between requests.
    pub fn check_alive(&mut self) -> Result<()> {
        if self.is_alive() { Ok(()) } else { Err(self.lose("the connection was closed")) }
    }

    /// Takes a client's pid.
    pub fn serve(&self, client: i32) {
        self.holder.iter().for_each(|own| own.set(client));
    }

    pub fn notifier(&self) -> Option<&std::sync::atomic::AtomicI32> {
        self.holder.as_ref().map(|own| &own.notifier)
    }

    pub(super) fn rest(&mut self) {
        self.serve(0);
        self.link.shrink(IDLE_BUFFER);
        (self.question, self.drawn, self.replica_epoch) = (Question::None, None, None);
    }

    /// Has it closed rather than pooled, and assumes nothing more about its statements.
    pub fn retire(&mut self) {
        self.retired = true;
        self.forget_statements();
    }

    pub fn forget_statements(&mut self) {
        self.prepared.clear();
        self.own = 0;
    }

    pub fn abandon(&mut self) {
        self.phase = Phase::Broken;
    }

    /// The buffer for the messages of the next request.
    pub fn request(&mut self) -> &mut BytesMut {
        if self.phase == Phase::Ready {
            self.phase = Phase::Composing;
            self.prepared.close_evicted(&mut self.link.output);
            self.closing.drain(..).for_each(|portal| request::close(&mut self.link.output, Object::Portal, &portal));
            if let Some(epoch) = self.replica_epoch {
                // The check must have the read's own snapshot.
                self.precede("SET transaction_isolation = 'repeatable read'");
                self.precede(&format!("SELECT keyway.check_epoch({epoch})"));
            }
        }
        &mut self.link.output
    }

    /// Puts a statement of our own ahead of the next request.
    pub fn precede(&mut self, sql: &str) {
        self.statement(sql, &[], false);
        self.hidden += 1;
    }

    /// Ends the transaction that it is in, or was about to begin, ahead of the next request.
    pub fn roll_back_first(&mut self) {
        if self.in_transaction || self.opening {
            self.precede("ROLLBACK");
        }
    }

    /// Closes a portal along with the next request.
    pub fn close_portal(&mut self, portal: &[u8]) {
        match self.phase {
            Phase::Composing => request::close(&mut self.link.output, Object::Portal, portal),
            _ => self.closing.push(portal.to_vec()),
        }
    }

    /// Asks what the next request, which must not be a COPY FROM, has drawn from these sequences, or from any.
    pub fn ask_drawn(&mut self, names: Option<Bytes>) {
        self.question = Question::Wanted(names);
    }

    pub fn take_answer(&mut self) -> Option<Bytes> {
        self.answer.take()
    }

    pub fn discard_sequences(&mut self) {
        self.precede_own(Own::DiscardSequences, &[]);
        self.drawn = Some(BTreeMap::new());
    }

    pub fn begin(&mut self, sql: &str) {
        if sql == "BEGIN" {
            self.precede_own(Own::Begin, &[])
        } else {
            self.precede(sql)
        }
        self.opening = true;
    }

    fn statement(&mut self, sql: &str, values: &[Value<'_>], binary: bool) {
        let out = self.request();
        request::parse(out, b"", sql.as_bytes(), &[]);
        request::bind(out, b"", b"", values, &[binary]);
        request::execute(out, b"", 0);
    }

    /// Adds the statement's Parse to the request, unless the machine already has it.
    pub fn prepare(&mut self, key: StatementKey, sql: &[u8], types: impl FnOnce() -> request::Types) -> Name {
        let known = self.prepared.get(key);
        let name = known.unwrap_or_else(|| self.prepared.add(key, sql.len()));
        if known.is_none() {
            request::parse(self.request(), name.as_bytes(), sql, &types());
        }
        self.in_use = Some((key, known.is_none()));
        name
    }

    /// Runs a statement that the machine keeps, before any portal has been bound, and drops its replies.
    pub fn precede_prepared(&mut self, key: StatementKey, sql: &[u8]) {
        let in_use = self.in_use;
        let name = self.prepare(key, sql, Default::default);
        self.in_use = in_use;
        self.preceding.push(key);
        request::bind(self.request(), b"", name.as_bytes(), &[], &[]);
        request::execute(self.request(), b"", 0);
        self.hide_result();
    }

    fn submit(&mut self, simple: bool) {
        if self.phase != Phase::Composing {
            // An earlier request was given up on, and its replies would pass for this one's.
            return self.abandon();
        }
        (self.phase, self.simple, self.answer) = (Phase::Working, simple, None);
        if let Question::Wanted(names) = self.question.clone() {
            self.add_own(Own::Drawn, &[Value { bytes: names.as_deref(), binary: true }]);
            request::sync(&mut self.link.output);
            self.question = Question::Sent;
        }
    }

    pub fn sync(&mut self) {
        request::sync(self.request());
        self.submit(false);
    }

    /// Before the Sync of a request whose one Execute is for all rows, and whose commit draws nothing. The machine
    /// then sends one reply, not two.
    pub fn ask_within(&mut self) {
        if let Question::Wanted(names) = self.question.clone() {
            self.end_with_own(Own::Drawn, &[Value { bytes: names.as_deref(), binary: true }]);
            self.question = Question::Trailing;
        }
    }

    /// Ends a request that only gets a statement ready. The question about that statement waits for the next.
    pub fn sync_early(&mut self) {
        let question = std::mem::replace(&mut self.question, Question::None);
        self.sync();
        self.question = question;
    }

    pub fn query(&mut self, sql: &[u8]) {
        request::query(self.request(), sql);
        // Postgres 18 leaves a Query uncommitted, in the transaction of the statements that precede it. A Sync
        // commits that, but only straight after another message of the extended protocol.
        if self.hidden > 0 && !self.in_transaction && !self.opening && self.major_version >= 18 {
            request::parse(self.request(), b"", b"", &[]);
            request::sync(self.request());
            self.surplus = b"Z1";
        }
        self.submit(true);
    }

    pub fn call(&mut self, sql: &str, values: &[Value<'_>], binary: bool) {
        self.statement(sql, values, binary);
        self.sync();
    }

    /// The next row of a COPY TO; `None` once the request has ended.
    pub async fn next_copy_row(&mut self) -> Result<Option<Bytes>> {
        while self.is_busy() {
            if let Frame { tag: tag::COPY_DATA, body } = poll_fn(|cx| self.poll_reply(cx)).await? {
                return Ok(Some(body));
            }
        }
        Ok(None)
    }

    /// Waits until what has been written for a COPY FROM is sent, or the COPY has failed.
    pub async fn send_copy_data(&mut self) -> Result<()> {
        poll_fn(|cx| {
            while let Poll::Ready(reply) = self.poll_reply(cx) {
                reply?;
            }
            if self.link.output.is_empty() { Poll::Ready(Ok(())) } else { Poll::Pending }
        })
        .await
    }

    /// Ends the data of a COPY, as complete or as abandoned.
    pub fn end_copy(&mut self, complete: bool) {
        if self.phase == Phase::CopyingIn {
            let (tag, body): (u8, &[u8]) =
                if complete { (tag::COPY_DONE, b"") } else { (tag::COPY_FAIL, b"the statement failed\0") };
            put_body(&mut self.link.output, tag, body);
            self.phase = Phase::Working;
        }
    }

    /// The next reply to the request proper. An ErrorResponse comes as an error, and ReadyForQuery last.
    pub fn poll_reply(&mut self, cx: &mut Context<'_>) -> Poll<Result<Frame>> {
        while self.phase != Phase::Broken {
            if let Some(frame) = self.link.take().inspect_err(|_| self.abandon())? {
                match self.accept(frame)? {
                    Some(frame) => return Poll::Ready(Ok(frame)),
                    None => continue,
                }
            }
            // Reading goes on while writing waits, or two full buffers would stop both sides.
            if let Poll::Ready(Err(cause)) = self.link.poll_flush(cx) {
                return Poll::Ready(Err(self.lose(&cause.to_string())));
            }
            ready!(self.link.poll_fill(cx)).map_err(|cause| self.lose(&cause.to_string()))?;
        }
        Poll::Ready(Err(self.lose("it had already failed")))
    }

    /// The rest of the request's replies, less its ReadyForQuery, if they have all come, are short, and are only
    /// a statement's result. It saves taking them one by one.
    pub fn take_result(&mut self) -> Option<Bytes> {
        let is_short = self.is_plain() && self.link.unread() <= SHORT_RESULT;
        (is_short && is_plain_result(self.link.input()) == Poll::Ready(true)).then(|| self.take_plain_result())
    }

    /// The same for a request that several clients share, once they have come. After `None`, `drain` the connection.
    pub fn poll_shared_result(&mut self, cx: &mut Context<'_>) -> Poll<Option<Bytes>> {
        while self.is_plain() {
            match is_plain_result(self.link.input()) {
                Poll::Ready(true) => return Poll::Ready(Some(self.take_plain_result())),
                Poll::Pending if self.link.unread() <= MAX_SHARED_RESULT => {}
                _ => break,
            }
            if matches!(self.link.poll_flush(cx), Poll::Ready(Err(_))) || ready!(self.link.poll_fill(cx)).is_err() {
                self.abandon();
            }
        }
        Poll::Ready(None)
    }

    /// Whether it is working on a request that has nothing of our own.
    fn is_plain(&self) -> bool {
        (self.phase == Phase::Working && self.question == Question::None)
            && (self.hidden == 0 && !self.has_trailer && self.surplus.is_empty())
    }

    fn take_plain_result(&mut self) -> Bytes {
        let result = self.link.take_frames(self.link.unread() - READY_SIZE);
        self.become_ready(&[self.link.input()[READY_SIZE - 1]]);
        self.link.skip_frames(READY_SIZE);
        result
    }

    fn become_ready(&mut self, status: &[u8]) {
        (self.phase, self.hidden, self.has_trailer, self.in_use) = (Phase::Ready, 0, false, None);
        self.preceding.clear();
        self.in_transaction = status != b"I";
        if !matches!(self.question, Question::Wanted(_)) {
            self.question = Question::None;
        }
        if !self.in_transaction {
            self.closing.clear();
        }
    }

    fn accept(&mut self, frame: Frame) -> Result<Option<Frame>> {
        let is_answer = self.question == Question::Answering;
        match frame.tag {
            // The question's failure matters only if it spoils a transaction that was sound.
            tag::ERROR_RESPONSE
                if is_answer && (self.has_failed() || !self.in_transaction) && !is_fatal(&frame.body) =>
            {
                self.own = 0;
                return Ok(None);
            }
            tag::ERROR_RESPONSE => return Err(self.fail(&frame.body)),
            // A cancel has ended a commit's wait, and Postgres is about to report success all the same.
            tag::NOTICE_RESPONSE if Error::from_body(&frame.body).get(field::ROUTINE) == Some("SyncRepWaitForLSN") => {
                return Err(self.lose("its synchronous replica has not confirmed the commit"));
            }
            tag if self.surplus.first() == Some(&tag) => {
                self.surplus = &self.surplus[1..];
                return Ok(None);
            }
            tag::READY_FOR_QUERY if self.question == Question::Sent => {
                (self.question, self.hidden, self.in_use) = (Question::Answering, 0, None);
                self.in_transaction = frame.body != b"I"[..];
                return Ok(None);
            }
            tag::DATA_ROW if is_answer || self.question == Question::Trailing && !self.has_trailer => {
                let value = row::fields(&frame.body).next().flatten().unwrap_or_default();
                self.answer = Some(Bytes::copy_from_slice(value));
                return Ok(None);
            }
            tag::PARSE_COMPLETE | tag::BIND_COMPLETE | tag::COMMAND_COMPLETE | tag::NOTICE_RESPONSE if is_answer => {
                return Ok(None);
            }
            tag::READY_FOR_QUERY => self.become_ready(&frame.body),
            tag::PARAMETER_STATUS => return self.note_setting(&frame.body).map(|()| None),
            tag::CLOSE_COMPLETE | tag::NOTIFICATION_RESPONSE => return Ok(None),
            tag if self.hidden > 0 => {
                self.hidden -= u32::from(matches!(tag, tag::COMMAND_COMPLETE | tag::PORTAL_SUSPENDED));
                self.opening &= self.hidden > 0;
                return Ok(None);
            }
            tag::PARSE_COMPLETE => self.in_use.iter_mut().for_each(|(_, unconfirmed)| *unconfirmed = false),
            tag::COMMAND_COMPLETE => self.hidden = std::mem::take(&mut self.has_trailer).into(),
            tag::COPY_IN_RESPONSE => self.phase = Phase::CopyingIn,
            _ => {}
        }
        Ok(Some(frame))
    }

    #[cold]
    fn note_setting(&mut self, body: &[u8]) -> Result<()> {
        let mut reader = Reader(body);
        let [name, value] = [reader.string()?, reader.string()?].map(|text| String::from_utf8_lossy(text).into_owned());
        if name == "server_version" {
            let digits = value.split(|letter: char| !letter.is_ascii_digit()).next();
            self.major_version = digits.and_then(|digits| digits.parse().ok()).unwrap_or(u32::MAX);
        }
        Arc::make_mut(&mut self.reported).insert(name, value);
        self.settings = None;
        Ok(())
    }

    #[cold]
    fn fail(&mut self, body: &[u8]) -> Error {
        let error = Error::from_body(body);
        if is_fatal(body) {
            return self.lose(error.message()).detail(format!("{FATAL_DETAIL}{}.", error.code()));
        }
        if error.code() == code::READ_ONLY && self.dialer.can_fail_over() {
            self.dialer.doubt();
        }
        if std::mem::take(&mut self.hidden) > 0 {
            // A DISCARD SEQUENCES may be among what was skipped.
            self.drawn = None;
            // The machine skips up to a Sync, and a question brings its own.
            if self.simple
                && std::mem::take(&mut self.surplus).is_empty()
                && std::mem::replace(&mut self.question, Question::None) != Question::Sent
            {
                request::sync(&mut self.link.output);
            }
        }
        // Their Parses may have been skipped.
        self.own = 0;
        self.preceding.drain(..).for_each(|key| self.prepared.remove(key));
        if matches!(self.question, Question::Wanted(_)) {
            self.question = Question::None;
        }
        // Code on the machine has deallocated our statements.
        if self.in_use.is_some() && error.code() == code::UNKNOWN_STATEMENT {
            self.prepared.clear();
        }
        if let Some((key, unconfirmed)) = self.in_use.take()
            && (unconfirmed || error.get(field::ROUTINE) == Some("RevalidateCachedQuery"))
        {
            self.prepared.remove(key);
        }
        self.phase = Phase::Failed;
        error
    }

    #[cold]
    fn lose(&mut self, cause: &str) -> Error {
        self.abandon();
        let cause = if self.dialer.is_silent(self.host) { "it has stopped answering" } else { cause };
        Error::new(
            code::CONNECTION_FAILURE,
            format!("lost the connection to machine \"{}\": {cause}", self.dialer.name),
        )
    }

    /// Reads to the end of the request, even past an error.
    pub async fn finish(&mut self) -> Result<Reply> {
        self.finish_or_cancel(|_| Poll::Pending).await
    }

    /// The same, but passes each cancel on to the machine, whose reply tells what became of the request.
    pub async fn finish_or_cancel(&mut self, poll_cancel: impl Fn(&Context<'_>) -> Poll<()>) -> Result<Reply> {
        let (mut reply, mut failure) = (Reply::default(), None);
        loop {
            let event = poll_fn(|cx| match self.poll_reply(cx) {
                Poll::Pending => poll_cancel(cx).map(|()| None),
                ready => ready.map(Some),
            });
            match event.await {
                Some(Ok(frame)) => reply.add(frame),
                Some(Err(error)) => failure = failure.or(Some(error)),
                None => {
                    Box::pin(self.cancel()).await;
                    continue;
                }
            }
            if !self.is_busy() {
                return failure.map_or(Ok(reply), Err);
            }
        }
    }

    pub async fn run(&mut self, sql: &str) -> Result<Reply> {
        self.query(sql.as_bytes());
        self.finish().await
    }

    /// Throws away the rest of the request's replies.
    pub async fn drain(&mut self) {
        while self.is_busy() {
            self.end_copy(false);
            let _ = poll_fn(|cx| self.poll_reply(cx)).await;
        }
    }

    /// Asks the machine to cancel the request. Postgres signals the backend before it closes the
    /// cancelling connection, so once this returns, the signal can't hit a later request.
    pub async fn cancel(&mut self) {
        let mut message = BytesMut::new();
        message.put_u32(12 + self.cancel_key.len() as u32);
        message.put_u32(80_877_102);
        message.put_i32(self.pid);
        message.put_slice(&self.cancel_key);
        let dialer = &self.dialer;
        let delivery = dialer.in_time(async {
            let mut stream = dialer.dial_host(self.host).await?;
            stream.write_all(&message).await.map_err(|cause| dialer.unreachable(cause))?;
            let _ = stream.flush().await;
            let _ = stream.read_u8().await;
            Ok(())
        });
        if delivery.await.is_err() {
            self.abandon();
        }
    }
}
