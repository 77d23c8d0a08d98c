//! From a new socket to a session: TLS, the startup message and SCRAM, by way of pgwire.

mod authenticate;
mod binding;
mod roles;

use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use arc_swap::ArcSwap;
use futures::{SinkExt, StreamExt};
use pgwire::api::{ClientInfo, DefaultClient, PgWireConnectionState};
use pgwire::messages::startup::{NegotiateProtocolVersion, Startup};
use pgwire::messages::{PgWireBackendMessage as Backend, PgWireFrontendMessage as Frontend, ProtocolVersion};
use pgwire::tokio::server::{MaybeTls, PgWireMessageServerCodec, negotiate_tls};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::{Instant, timeout_at};
use tokio_rustls::TlsAcceptor;
use tokio_util::codec::Framed;
use tokio_util::either::Either;
use tracing::{debug, warn};

pub use self::authenticate::Logins;
use self::roles::Roles;
use super::cancel::Cancels;
use super::{Session, startup};
use crate::backend::Settings;
use crate::catalog::{Catalog, databases};
use crate::config::{Applicant, CONTROL_USER, HOME, User};
use crate::error::{Error, Result, code};
use crate::exec::{ClientIo, Presence, Worker};
use crate::net;
use crate::wire::response::Severity;
use crate::wire::{Link, tag};

type Socket = Framed<MaybeTls, PgWireMessageServerCodec<()>>;

/// Connections beyond `max_clients` that may still say what they want: cancel requests must get through.
const DOORWAY: usize = 1000;

/// Lets clients in. Shared by all threads.
pub struct Entrance {
    logins: ArcSwap<Logins>,
    roles: Roles,
    cancels: Cancels,
    connections: AtomicUsize,
    sessions: AtomicUsize,
}

/// The database that a client has asked for.
pub struct Visit {
    pub worker: Rc<Worker>,
    /// A share in its count of clients, which keeps it open.
    pub counted: Option<Arc<()>>,
}

/// A connection's place in the counts, given up when it is dropped.
pub(super) struct Seat {
    entrance: Arc<Entrance>,
    is_session: bool,
    pid: Option<i32>,
    in_database: Option<Arc<()>>,
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.entrance.connections.fetch_sub(1, Ordering::Relaxed);
        self.pid.iter().for_each(|&pid| self.entrance.cancels.forget(pid));
        if self.is_session {
            metrics::gauge!("keyway_clients").set((self.entrance.sessions.fetch_sub(1, Ordering::Relaxed) - 1) as f64);
        }
    }
}

fn broken(cause: impl std::fmt::Display) -> Error {
    Error::protocol(format!("invalid login: {cause}"))
}

/// A client's socket, as it was accepted.
pub enum Arrived {
    Tcp(std::net::TcpStream),
    Unix(std::os::unix::net::UnixStream),
}

impl Arrived {
    fn address(&self) -> std::io::Result<Option<SocketAddr>> {
        if let Self::Tcp(tcp) = self { tcp.peer_addr().map(Some) } else { Ok(None) }
    }

    async fn open(self, tls: Option<TlsAcceptor>) -> Option<Socket> {
        match self {
            Self::Tcp(tcp) => {
                let tcp = TcpStream::from_std(tcp).ok()?;
                net::tune(&tcp).ok()?;
                negotiate_tls(tcp, tls).await.ok()?
            }
            Self::Unix(unix) => {
                let codec = PgWireMessageServerCodec::new(DefaultClient::new(([127, 0, 0, 1], 0).into(), false));
                let mut socket = Framed::new(MaybeTls::Unix(UnixStream::from_std(unix).ok()?), codec);
                socket.set_state(PgWireConnectionState::AwaitingStartup);
                Some(socket)
            }
        }
    }
}

impl Entrance {
    pub fn new(logins: Logins, first: Arc<Catalog>) -> Self {
        let (connections, sessions) = Default::default();
        Self {
            logins: ArcSwap::from_pointee(logins),
            roles: Roles::new(first),
            cancels: Cancels::default(),
            connections,
            sessions,
        }
    }

    pub fn replace(&self, logins: Logins) {
        self.logins.store(Arc::new(logins));
    }

    pub fn has_logins_under_way(&self) -> bool {
        self.connections.load(Ordering::Relaxed) > self.sessions.load(Ordering::Relaxed)
    }

    pub(super) async fn admit(
        self: Arc<Self>,
        arrived: Arrived,
        enter: impl AsyncFn(&str) -> Result<Visit>,
    ) -> Option<(Box<Session>, Seat)> {
        let logins = self.logins.load_full();
        let limits = &logins.config.limits;
        let others = self.connections.fetch_add(1, Ordering::Relaxed);
        let mut seat = Seat { entrance: Arc::clone(&self), is_session: false, pid: None, in_database: None };
        if others >= limits.max_clients + DOORWAY {
            return None;
        }
        let deadline = Instant::now() + limits.login_timeout;
        let address = arrived.address().ok()?;
        let presence = Presence::new(address).await;
        let mut socket = timeout_at(deadline, arrived.open(logins.tls.clone())).await.ok()??;
        let logging_in = self.log_in(&logins, &mut socket, address, &mut seat, enter);
        let login = timeout_at(deadline, logging_in).await.ok()?.transpose()?;

        let secret_length = if socket.protocol_version() == ProtocolVersion::PROTOCOL3_0 { 4 } else { 32 };
        let parts = socket.into_parts();
        let io = match parts.io {
            MaybeTls::Plain(tcp) => Either::Left(net::Socket::new(tcp)),
            other => Either::Right(other),
        };
        let mut client = ClientIo::new(Link::new(io, &parts.read_buf, limits.max_message_size), presence);
        let error = match login {
            Ok((worker, user, settings, replicates)) => {
                client.send(tag::AUTHENTICATION, &[0; 4]);
                let secret: Vec<u8> = rand::random_iter().take(secret_length).collect();
                let pid =
                    *seat.pid.insert(self.cancels.register(worker.database.clients.pids(), &secret, &client.signal)?);
                client.link.presence.pid.set(pid);
                worker.add_session(&client.link.presence);
                let mut session = Session::new(worker, client, user, settings);
                session.walsender = replicates.then(Box::default);
                let started = {
                    let (run, state) = &mut session.run();
                    state.settings.start(run).await
                };
                let Err(error) = started else {
                    session.state.settings.report(&mut session.client);
                    session.client.send(tag::BACKEND_KEY_DATA, &[&pid.to_be_bytes(), &secret[..]].concat());
                    return Some((session, seat));
                };
                client = session.client;
                error
            }
            Err(error) => error,
        };
        let peer = address.map_or_else(|| "local".to_owned(), |address| address.to_string());
        match error.code().starts_with("28") || error.code() == code::NO_PRIVILEGE {
            true => warn!(client = %peer, code = error.code(), "refused a login: {:?}", error.message()),
            false => debug!(client = %peer, code = error.code(), "refused a login: {:?}", error.message()),
        }
        client.report(Severity::Fatal, &error);
        let _ = timeout_at(deadline.max(Instant::now() + limits.login_timeout), client.flush()).await;
        None
    }

    /// Gives `None` for a connection that isn't after a session.
    async fn log_in(
        &self,
        logins: &Logins,
        socket: &mut Socket,
        address: Option<SocketAddr>,
        seat: &mut Seat,
        enter: impl AsyncFn(&str) -> Result<Visit>,
    ) -> Result<Option<(Rc<Worker>, Arc<User>, Settings, bool)>> {
        let startup: Startup = match socket.next().await.transpose().map_err(broken)? {
            Some(Frontend::Startup(startup)) => startup,
            Some(Frontend::CancelRequest(request)) => {
                self.cancels.raise(request.pid, &request.secret_key.to_bytes());
                return Ok(None);
            }
            _ => return Ok(None),
        };
        negotiate_version(socket, &startup).await?;
        let denied = |message: &str| Error::new(code::INVALID_AUTHORIZATION, message);
        if logins.config.tls.as_ref().is_some_and(|tls| tls.require) && !socket.is_secure() && address.is_some() {
            return Err(denied("this proxy accepts only TLS connections").hint("Connect with sslmode=require."));
        }
        let name =
            startup.parameters.get("user").ok_or_else(|| denied("no user name was given in the startup message"))?;
        let database = startup.parameters.get("database").filter(|database| !database.is_empty()).unwrap_or(name);
        let (address, is_encrypted) = (address.map(|own| own.ip()), socket.is_secure());
        let config = &logins.config;
        let of_first = [&*config.database, &config.machines[HOME].address.database];
        let aliases = if databases::is_first(config, database) { of_first.into() } else { Vec::new() };
        let applicant = Applicant { address, user: name, database, aliases, is_encrypted };
        let user = logins.authenticate(socket, &applicant, &self.roles).await?;
        seat.is_session = true;
        let clients = self.sessions.fetch_add(1, Ordering::Relaxed) + 1;
        metrics::gauge!("keyway_clients").set(clients as f64);
        if clients > logins.config.limits.max_clients {
            return Err(Error::new(code::TOO_MANY_CONNECTIONS, "sorry, too many clients already")
                .hint("Raise limits.max_clients."));
        }
        let (settings, Visit { worker, counted }) = (startup::settings(&startup.parameters)?, enter(database).await?);
        seat.in_database = counted;
        if user.on_machines.keys.is_some() || name == CONTROL_USER {
            worker.database.catalog.follow_role(&user.on_machines.user).await?;
        }
        Ok(Some((worker, user, settings, startup.parameters.get("replication").is_some_and(|own| own == "database"))))
    }
}

/// Settles on the client's minor version or our newest, whichever is lower, and declines every option.
async fn negotiate_version(socket: &mut Socket, startup: &Startup) -> Result<()> {
    const NEWEST_MINOR: u16 = 2;
    let (major, asked) = (startup.protocol_number_major, startup.protocol_number_minor);
    if major != 3 {
        return Err(Error::refusal(format!("unsupported frontend protocol {major}.{asked}"), "Use 3.0 to 3.2."));
    }
    let minor = asked.min(NEWEST_MINOR);
    socket.set_protocol_version(match minor {
        NEWEST_MINOR => ProtocolVersion::PROTOCOL3_2,
        _ => ProtocolVersion::PROTOCOL3_0,
    });
    let options: Vec<String> = startup.parameters.keys().filter(|name| name.starts_with("_pq_.")).cloned().collect();
    if minor < asked || !options.is_empty() {
        let answer = NegotiateProtocolVersion::new(3 << 16 | i32::from(minor), options);
        socket.send(Backend::NegotiateProtocolVersion(answer)).await.map_err(broken)?;
    }
    Ok(())
}
