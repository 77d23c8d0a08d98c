//! One client from login to goodbye: the messages that it sends, and the statements and portals
//! that it believes a server holds for it.

mod cancel;
mod command;
mod cursors;
mod describe;
mod encoding;
mod extended;
mod home;
mod idle;
mod listen;
mod login;
mod prepared;
mod settings;
mod simple;
mod startup;
mod state;
mod transaction;
mod walsender;
mod whole_query;

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;

use self::command::execute;
use self::extended::{Pending, Portal};
use self::state::{SessionState, lost_session};
use self::transaction::{commit, fail};
use crate::backend::Settings;
use crate::cold::cold;
use crate::config::User;
use crate::error::{Error, Result, code};
use crate::exec::{Call, ClientIo, Cursor, Doing, Environment, Order, Outcome, Statement, StatementRun, Worker};
use crate::txn::{State, Transaction};
use crate::wire::response::Severity;
use crate::wire::{Frame, tag};
pub use login::{Arrived, Entrance, Logins, Visit};

struct Session {
    worker: Rc<Worker>,
    client: ClientIo,
    env: Environment,
    txn: Transaction,
    state: SessionState,
    unnamed_statement: Option<Rc<Statement>>,
    unnamed_portal: Option<Portal>,
    portals: HashMap<Bytes, Portal>,
    portal_bytes: usize,
    pending: Pending,
    /// After an error in the extended protocol, messages are dropped up to the next Sync.
    skipping: bool,
    /// It has logged in for logical replication.
    walsender: Option<Box<walsender::Walsender>>,
    /// The catalog's version at which it last looked whether home has moved.
    home_checked_at: u64,
}

/// `enter` finds a database by its name. `_counted` is kept until the client has left.
pub async fn serve(
    arrived: Arrived,
    entrance: Arc<Entrance>,
    enter: impl AsyncFn(&str) -> Result<Visit>,
    _counted: Arc<()>,
) {
    // On the heap, with what it gives, so that no session keeps room for either.
    let logging_in = cold(|| entrance.admit(arrived, enter));
    let Some((mut session, _seat)) = logging_in.await else { return };
    let ending = session.answer_all().await;
    cold(|| session.close(ending.err())).await;
}

/// Whether the message is answered by ReadyForQuery.
fn ends_batch(tag: u8) -> bool {
    matches!(tag, tag::QUERY | tag::SYNC | tag::FUNCTION_CALL)
}

impl Session {
    fn new(worker: Rc<Worker>, client: ClientIo, user: Arc<User>, settings: Settings) -> Box<Self> {
        let (env, mut txn) = Environment::new(&worker, user, settings);
        txn.client_pid = client.link.presence.pid.get();
        let role = worker.database.catalog.snapshot().roles.get(&env.user.on_machines.user).cloned();
        client.link.presence.role_oid.set(role.and_then(|own| own.oid));
        client.link.presence.home.set(worker.database.catalog.snapshot().map.home);
        client.link.presence.role.replace(env.user.on_machines.user.as_str().into());
        Box::new(Self {
            worker,
            client,
            env,
            txn,
            state: SessionState::default(),
            unnamed_statement: None,
            unnamed_portal: None,
            portals: HashMap::new(),
            portal_bytes: 0,
            pending: Pending::Nothing,
            skipping: false,
            walsender: None,
            home_checked_at: 0,
        })
    }

    /// Starts a statement.
    fn run(&mut self) -> (StatementRun<'_>, &mut SessionState) {
        (StatementRun::new(&self.worker, &mut self.client, &mut self.env, &mut self.txn), &mut self.state)
    }

    async fn execute_call(&mut self, call: Call<'_>) -> Result<Outcome> {
        let (run, state) = &mut self.run();
        execute(run, state, call).await
    }

    /// Ends the client's implicit transaction, if that is all it has.
    async fn end_batch(&mut self) -> Result<()> {
        match self.txn.state() {
            State::Idle if !self.state.settings.changes.any && !self.env.changes.context => {
                self.state.listens.note_machines_used(&mut self.txn);
                self.txn.end();
            }
            State::Idle | State::Implicit => {
                cold(|| async {
                    let (run, state) = &mut self.run();
                    commit(run, state).await
                })
                .await?
            }
            State::Block | State::Failed => {}
        }
        Ok(())
    }

    fn start_clock(&mut self) {
        let timeouts = self.state.settings.timeouts(&mut self.client, &mut self.txn);
        self.client.clock.start_statement(timeouts, &self.txn);
    }

    /// At a client's message.
    fn resume_work(&mut self) {
        if self.client.link.presence.doing.replace(Doing::Working) == Doing::Idle {
            self.env.follow_config(&self.worker, &mut self.txn);
        }
    }

    /// An error here ends the session.
    async fn answer_all(&mut self) -> Result<()> {
        self.ready();
        let mut is_ready = true;
        loop {
            let message = match self.minds_idling(is_ready) {
                true => cold(|| self.idle(is_ready)).await?,
                false => self.client.next_message().await?,
            };
            let mut frame = match message {
                None | Some(Frame { tag: tag::TERMINATE, .. }) => return Ok(()),
                Some(frame) => frame,
            };
            let begins_nothing = matches!(frame.tag, tag::COPY_DATA | tag::COPY_DONE | tag::COPY_FAIL | tag::FLUSH);
            if self.env.footprint.borrow().began_at.is_none() && !begins_nothing {
                if self.worker.database.catalog.is_held() {
                    cold(|| self.await_new_home()).await?;
                }
                self.begin_work()?;
            }
            // Both ways are boxed, so that an idle session doesn't carry the state of a statement.
            if is_ready && let Some(query) = self.take_whole_query(&mut frame)? {
                let outcome = Box::pin(self.run_whole_query(query)).await;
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
            match if *is_ready { None } else { self.client.next_step()? } {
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
        self.resume_work();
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
        *is_ready = std::mem::take(&mut self.client.took_sync) || ends_batch(tag);
        if *is_ready {
            if self.txn.may_unpin() && cold(|| self.txn.unpin_if_unused()).await {
                self.env.context = None;
            }
            // A session that has lost state which the client relies on must end, as a lost backend would.
            if self.txn.lost_session_state() {
                return Err(lost_session());
            }
            self.state.fatal.take().map_or(Ok(()), Err)?;
            if self.state.listens.inbox().is_some() {
                cold(|| async {
                    let (run, state) = &mut self.run();
                    state.listens.send_notifications(run).await
                })
                .await?;
            }
            self.skipping = false;
            self.ready();
        }
        Ok(())
    }

    async fn fail(&mut self, error: Error) -> Result<()> {
        if self.client.owes_parse {
            self.unnamed_statement = None;
        }
        self.pending = Pending::Nothing;
        let error = {
            let (run, state) = &mut self.run();
            fail(run, state, error).await
        };
        if error.code() == code::TRANSACTION_TIMEOUT || self.client.link.presence.order() >= Order::End {
            return Err(error);
        }
        self.client.report(Severity::Error, &error);
        Ok(())
    }

    fn ready(&mut self) {
        let status = match self.txn.state() {
            State::Idle | State::Implicit => b'I',
            State::Block => b'T',
            State::Failed => b'E',
        };
        if status == b'I' {
            self.drop_portals();
            self.env.turn = None;
        }
        self.env.footprint.borrow_mut().rest(self.txn.machines());
        self.client.link.presence.is_pinned.set(self.txn.is_pinned());
        self.client.link.presence.rest(self.txn.state());
        self.state.settings.report(&mut self.client);
        self.client.send(tag::READY_FOR_QUERY, &[status]);
    }

    /// Sends the reply that ends a statement. Gives back a portal that has more rows.
    fn complete(&mut self, outcome: Outcome) -> Option<Box<Cursor>> {
        if let Some(end) = self.state.savepoint_end.take() {
            self.follow_savepoint(end);
        }
        let client = &mut self.client;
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
        self.txn.quiesce().await;
        self.txn.roll_back().await;
        self.txn.unpin().await;
        let cause = match self.client.link.presence.order() {
            Order::None => None,
            Order::Leave | Order::End => {
                Some("because the proxy is stopping, home has moved, or the client has stalled")
            }
            Order::Terminate => Some("due to administrator command"),
        };
        let dismissal = cause.map(|cause| Error::new(code::SHUTTING_DOWN, format!("terminating connection {cause}")));
        let presence = &self.client.link.presence;
        let was_idle = presence.order() == Order::Leave && presence.doing.get() == Doing::Idle;
        let dismissal = dismissal.map(|error| if was_idle { error.detail(crate::error::ENDED_IDLE) } else { error });
        // A client must be told of a commit in doubt, whatever else has happened.
        let is_in_doubt = error.as_ref().is_some_and(|error| error.code() == code::OUTCOME_UNKNOWN);
        if let Some(error) = dismissal.filter(|_| !is_in_doubt).or(error) {
            self.client.report(Severity::Fatal, &error);
        }
        let limit = self.worker.config().limits.login_timeout;
        let _ = tokio::time::timeout(limit, self.client.flush()).await;
    }
}
