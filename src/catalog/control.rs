//! Connections as the control role.
//!
//! Each has a deadline, at which it is closed. That bounds every query on it, even to a machine that
//! has stopped answering, and no caller has to abandon a query halfway.

use std::future::poll_fn;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::Duration;

use bb8::PooledConnection;
use futures::future::OptionFuture;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep_until, timeout_at};
use tokio_postgres::{AsyncMessage, Client, Connection, NoTls, Notification, tls::NoTlsStream};

use crate::backend::{Dialer, Guarded, Slots};
use crate::config::Credentials;
use crate::error::{Error, Result, code, field};

pub const CONTROL_POOL_SIZE: usize = 4;
/// Each lease has a shorter limit of its own.
const LONGEST_WAIT: Duration = Duration::from_secs(24 * 3600);

/// Overrides whatever the server, database or role sets. A server doesn't otherwise notice that a connection was closed while
/// its query waits. They are set after the login, so that the connection can still tell what the server's own are.
const SETTINGS: &str = "SET default_transaction_isolation = 'read committed'; SET default_transaction_read_only = off;
    SET lock_timeout = 0; SET idle_session_timeout = 0; SET jit = off; SET idle_in_transaction_session_timeout = '120s';
    SET statement_timeout = '120s'; SET standard_conforming_strings = on; SET client_connection_check_interval = '1s';
    SET row_security = on";
/// Marks a statement as Keyway's own work, from which no policy hides a row.
pub const OWN_PATH: &str = "SET search_path = pg_catalog, pg_keyway, pg_temp";

/// A socket is served by the runtime that opened it. These are shared between threads, so they get
/// a runtime that is never busy with clients and never stops.
static RUNTIME: LazyLock<std::io::Result<Runtime>> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(1).thread_name("keyway-control").enable_all().build());

type Hearer = OnceLock<Box<dyn Fn(Option<&Notification>) + Send + Sync>>;

pub struct Link {
    client: Client,
    deadline: watch::Sender<Option<Instant>>,
    /// Signalled by each notification, and when the connection ends.
    pub(super) wake: Arc<Notify>,
    hearer: Arc<Hearer>,
}

impl Link {
    pub async fn open(dialer: &Arc<Dialer>, credentials: &Credentials, limit: Duration) -> Result<Self> {
        let mut config = tokio_postgres::Config::new();
        config.user(&credentials.user).dbname(&dialer.address.database).application_name("keyway control");
        // The dialer has already negotiated TLS.
        config.ssl_mode(tokio_postgres::config::SslMode::Disable);
        let runtime = RUNTIME.as_ref().map_err(|cause| Error::internal(format!("cannot start a thread: {cause}")))?;
        let (dialer, credentials) = (Arc::clone(dialer), credentials.clone());
        let opening = runtime.spawn(async move {
            let (host, stream) = dialer.dial().await?;
            let login = async {
                dialer.password(&credentials, host).await?.inspect(|own| _ = config.password(own.expose()));
                config.connect_raw(dialer.guard(stream), NoTls).await.map_err(|cause| login_error(&dialer, cause))
            };
            let (client, connection) = dialer.in_time(login).await?;
            let has_transaction_timeout = connection.parameter("server_version").is_some_and(|own| own >= "17");
            let (deadline, expiry) = watch::channel(Some(Instant::now() + limit));
            let (wake, hearer) = (Arc::new(Notify::new()), Arc::default());
            tokio::spawn(drive(connection, expiry, Arc::clone(&wake), Arc::clone(&hearer)));
            let unlimited = if has_transaction_timeout { "SET transaction_timeout = 0" } else { "" };
            client.batch_execute(&format!("{OWN_PATH}; {SETTINGS}; {unlimited}")).await?;
            Ok(Self { client, deadline, wake, hearer })
        });
        opening.await.map_err(|cause| Error::internal(cause.to_string()))?
    }

    /// Has `hear` called with each notification, before any later reply is seen, and with `None` at the end.
    pub(super) fn hear_with(&self, hear: impl Fn(Option<&Notification>) + Send + Sync + 'static) {
        let _ = self.hearer.set(Box::new(hear));
    }

    pub fn close_at(&self, deadline: Option<Instant>) {
        self.deadline.send_replace(deadline);
    }
}

impl Deref for Link {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl DerefMut for Link {
    fn deref_mut(&mut self) -> &mut Client {
        &mut self.client
    }
}

fn login_error(dialer: &Dialer, cause: tokio_postgres::Error) -> Error {
    let error = Error::from(cause);
    let message = format!("cannot log in to machine \"{}\" as the control role: {}", dialer.name, error.message());
    error.with(field::MESSAGE, message)
}

async fn drive(
    mut connection: Connection<Guarded, NoTlsStream>,
    mut expiry: watch::Receiver<Option<Instant>>,
    wake: Arc<Notify>,
    hearer: Arc<Hearer>,
) {
    let tell = |notification: Option<&Notification>| match hearer.get() {
        Some(hear) => hear(notification),
        None => wake.notify_one(),
    };
    let mut owned = true;
    loop {
        // Once its link is dropped, a connection gets a moment to say goodbye.
        let deadline = if owned { *expiry.borrow_and_update() } else { Some(Instant::now() + Duration::from_secs(1)) };
        tokio::select! {
            biased;
            changed = expiry.changed(), if owned => owned = changed.is_ok(),
            Some(()) = OptionFuture::from(deadline.map(sleep_until)) => break,
            message = poll_fn(|context| connection.poll_message(context)) => match message {
                Some(Ok(AsyncMessage::Notification(notification))) => tell(Some(&notification)),
                Some(Ok(_)) => {}
                Some(Err(_)) | None => break,
            },
        }
    }
    drop(connection);
    tell(None);
}

/// A few connections to one machine.
#[derive(Clone)]
pub(super) struct Pool(bb8::Pool<Slots<Link>>);

impl Pool {
    pub fn new() -> Self {
        Self(Slots::pool(CONTROL_POOL_SIZE as u32, None, LONGEST_WAIT))
    }

    /// Gives nothing if `limit` passes first.
    pub async fn lease(&self, limit: Duration, connect: impl Future<Output = Result<Link>>) -> Option<Result<Lease>> {
        let deadline = Instant::now() + limit;
        let mut slot = timeout_at(deadline, self.0.get_owned()).await.ok()?.ok()?;
        let link = match slot.take().filter(|link| !link.is_closed()) {
            Some(link) => Ok(link),
            None => timeout_at(deadline, connect).await.ok()?,
        };
        Some(link.map(|link| {
            slot.insert(link).close_at(Some(deadline));
            Lease(slot)
        }))
    }
}

/// A pooled connection, returned when dropped.
pub struct Lease(PooledConnection<'static, Slots<Link>>);

impl Deref for Lease {
    type Target = Client;

    fn deref(&self) -> &Client {
        self.0.as_ref().expect("a lease's slot has a link")
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.iter().for_each(|link| link.close_at(None));
    }
}

impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Self {
        let Some(reported) = error.as_db_error() else {
            let cause = std::error::Error::source(&error);
            let message = cause.map_or_else(|| error.to_string(), |cause| format!("{error}: {cause}"));
            let lost = error.is_closed() || cause.is_some_and(|cause| cause.is::<std::io::Error>());
            return Self::new(if lost { code::CONNECTION_FAILURE } else { code::INTERNAL }, message);
        };
        [(field::DETAIL, reported.detail()), (field::HINT, reported.hint())]
            .into_iter()
            .filter_map(|(tag, text)| Some((tag, text?)))
            .fold(Self::new(reported.code().code(), reported.message()), |error, (tag, text)| error.with(tag, text))
    }
}
