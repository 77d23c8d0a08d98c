//! One client from login to goodbye: the messages that it sends, and the statements and portals
//! that it believes a server holds for it.

mod autocommit;
mod cancel;
pub mod command;
pub mod cursors;
pub mod encoding;
mod extended;
mod idle;
pub mod listen;
mod login;
pub mod prepared;
pub mod settings;
mod simple;
mod startup;

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use tokio::net::TcpStream;

use self::extended::{Pending, Portal};
use crate::cold::cold;
use crate::error::{Error, Result, code};
use crate::exec::{Executor, Order, Outcome, Statement, Worker};
use crate::txn::State;
use crate::wire::response::Severity;
use crate::wire::{Frame, tag};
pub use login::{Gate, Logins};

struct Session {
    exec: Executor,
    unnamed_statement: Option<Rc<Statement>>,
    unnamed_portal: Option<Portal>,
    portals: HashMap<Bytes, Portal>,
    portal_bytes: usize,
    pending: Pending,
    /// After an error in the extended protocol, messages are dropped up to the next Sync.
    skipping: bool,
}

/// `_counted` is kept until the client has left.
pub async fn serve(tcp: TcpStream, gate: Arc<Gate>, worker: Rc<Worker>, _counted: Arc<()>) {
    // On the heap, with what it gives, so that no session keeps room for either.
    let logging_in = cold(|| async { gate.admit(tcp, worker).await.map(|(exec, seat)| (Session::new(exec), seat)) });
    let Some((mut session, _seat)) = logging_in.await else { return };
    let ending = session.run().await;
    cold(|| session.close(ending.err())).await;
}

/// Whether the message is answered by ReadyForQuery.
fn ends_batch(tag: u8) -> bool {
    matches!(tag, tag::QUERY | tag::SYNC | tag::FUNCTION_CALL)
}

impl Session {
    fn new(exec: Executor) -> Box<Self> {
        Box::new(Self {
            exec,
            unnamed_statement: None,
            unnamed_portal: None,
            portals: HashMap::new(),
            portal_bytes: 0,
            pending: Pending::Nothing,
            skipping: false,
        })
    }

    /// An error here ends the session.
    async fn run(&mut self) -> Result<()> {
        self.ready();
        let mut is_ready = true;
        loop {
            let message = match self.exec.minds_idling(is_ready) {
                true => cold(|| self.exec.idle(is_ready)).await?,
                false => self.exec.client.next_message().await?,
            };
            let mut frame = match message {
                None | Some(Frame { tag: tag::TERMINATE, .. }) => return Ok(()),
                Some(frame) => frame,
            };
            // Both ways are boxed, so that an idle session doesn't carry the state of a statement.
            if is_ready && let Some(query) = self.autocommit_query(&mut frame)? {
                let outcome = Box::pin(self.run_autocommit(query)).await;
                self.conclude(frame.tag, outcome, &mut is_ready).await?;
                continue;
            }
            Box::pin(self.answer_run(frame, &mut is_ready)).await?;
        }
    }

    /// The messages of one statement mostly come together, and then share one box.
    async fn answer_run(&mut self, mut frame: Frame, is_ready: &mut bool) -> Result<()> {
        loop {
            self.answer(frame, is_ready).await?;
            match if *is_ready { None } else { self.exec.client.next_step()? } {
                Some(next) => frame = next,
                None => return Ok(()),
            }
        }
    }

    async fn answer(&mut self, Frame { tag, body }: Frame, is_ready: &mut bool) -> Result<()> {
        // What is left of a COPY that has already failed.
        if matches!(tag, tag::COPY_DATA | tag::COPY_DONE | tag::COPY_FAIL) {
            return Ok(());
        }
        self.exec.resume_work();
        let is_extended =
            matches!(tag, tag::PARSE | tag::BIND | tag::DESCRIBE | tag::EXECUTE | tag::CLOSE | tag::FLUSH);
        if !is_extended && !ends_batch(tag) {
            return Err(Error::protocol(format!("invalid frontend message type {tag}")));
        }
        let outcome = match tag {
            tag::SYNC => self.sync().await,
            _ if self.skipping => return Ok(()),
            tag::QUERY => self.query(body).await,
            _ if is_extended => self.extended(tag, body).await,
            _ => Err(Error::refusal("the fast-path function call is not supported", "Call the function in SQL.")),
        };
        self.conclude(tag, outcome, is_ready).await
    }

    /// Reports a message's error, and sends ReadyForQuery if it is due.
    async fn conclude(&mut self, tag: u8, outcome: Result<()>, is_ready: &mut bool) -> Result<()> {
        if let Err(error) = outcome {
            cold(|| self.fail(error)).await?;
            self.skipping = !ends_batch(tag);
        }
        *is_ready = std::mem::take(&mut self.exec.client.took_sync) || ends_batch(tag);
        if *is_ready {
            if self.exec.txn.may_unpin() {
                cold(|| self.exec.unpin_if_unused()).await;
            }
            self.exec.check_alive()?;
            if self.exec.listens() {
                cold(|| self.exec.send_notifications()).await?;
            }
            self.skipping = false;
            self.ready();
        }
        Ok(())
    }

    async fn fail(&mut self, error: Error) -> Result<()> {
        if self.exec.client.owes_parse {
            self.unnamed_statement = None;
        }
        self.pending = Pending::Nothing;
        let error = self.exec.fail(error).await;
        if error.code() == code::TRANSACTION_TIMEOUT || self.exec.client.link.presence.order() == Order::End {
            return Err(error);
        }
        self.exec.client.report(Severity::Error, &error);
        Ok(())
    }

    fn ready(&mut self) {
        let status = match self.exec.txn.state() {
            State::Idle | State::Implicit => b'I',
            State::Block => b'T',
            State::Failed => b'E',
        };
        if status == b'I' {
            self.drop_portals();
        }
        self.exec.become_ready();
        self.exec.report_settings();
        self.exec.client.send(tag::READY_FOR_QUERY, &[status]);
    }

    /// Sends the reply that ends a statement. Gives back a portal that has more rows.
    fn complete(&mut self, outcome: Outcome) -> Option<Box<crate::exec::Cursor>> {
        if let Some(end) = self.exec.savepoint_end.take() {
            self.follow_savepoint(end);
        }
        let client = &mut self.exec.client;
        client.acknowledge();
        match outcome {
            Outcome::Done(tag) => client.send(tag::COMMAND_COMPLETE, &tag.0),
            Outcome::Empty => client.send(tag::EMPTY_QUERY_RESPONSE, &[]),
            Outcome::Deferred => {}
            Outcome::Suspended(cursor) => return Some(cursor),
        }
        None
    }

    async fn close(&mut self, error: Option<Error>) {
        self.exec.txn.quiesce().await;
        self.exec.txn.roll_back().await;
        self.exec.txn.unpin().await;
        let dismissal = (self.exec.client.link.presence.order() != Order::None).then(|| {
            Error::new(
                code::SHUTTING_DOWN,
                "terminating connection because the proxy is stopping, or the client has stalled",
            )
        });
        // A client must be told of a commit in doubt, whatever else has happened.
        let is_in_doubt = error.as_ref().is_some_and(|error| error.code() == code::OUTCOME_UNKNOWN);
        if let Some(error) = dismissal.filter(|_| !is_in_doubt).or(error) {
            self.exec.client.report(Severity::Fatal, &error);
        }
        let limit = self.exec.worker.config().limits.login_timeout;
        let _ = tokio::time::timeout(limit, self.exec.client.flush()).await;
    }
}
