//! From a new socket to a session: TLS, the startup message and SCRAM, by way of pgwire.

mod binding;

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};

use arc_swap::ArcSwap;
use futures::{SinkExt, StreamExt};
use pgwire::api::auth::Password;
use pgwire::api::auth::sasl::scram::{SCRAM_ITERATIONS, ScramServerAuth, gen_salted_password};
use pgwire::api::auth::sasl::{SCRAM_SHA_256_METHOD, SCRAM_SHA_256_PLUS_METHOD};
use pgwire::api::{ClientInfo, PgWireConnectionState};
use pgwire::error::PgWireError;
use pgwire::messages::startup::{Authentication, NegotiateProtocolVersion, PasswordMessageFamily, Startup};
use pgwire::messages::{PgWireBackendMessage as Backend, PgWireFrontendMessage as Frontend, ProtocolVersion};
use pgwire::tokio::server::{MaybeTls, PgWireMessageServerCodec, negotiate_tls};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout_at};
use tokio_rustls::TlsAcceptor;
use tokio_util::codec::Framed;
use tokio_util::either::Either;
use tracing::{debug, warn};

use super::cancel::Cancels;
use super::{Session, startup};
use crate::backend::{self, Settings};
use crate::config::{Config, Tls, User};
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
    cancels: Cancels,
    connections: AtomicUsize,
    sessions: AtomicUsize,
}

/// Who may log in, and how. A reload replaces it whole.
pub struct Logins {
    config: Arc<Config>,
    tls: Option<TlsAcceptor>,
    scram: ScramServerAuth,
    users: HashMap<String, (Arc<User>, Option<Password>)>,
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

fn acceptor(tls: &Tls, scram: &mut ScramServerAuth) -> Result<TlsAcceptor, Box<dyn std::error::Error>> {
    let pem = std::fs::read(&tls.certificate)?;
    let chain: Vec<_> = CertificateDer::pem_slice_iter(&pem).collect::<Result<_, _>>()?;
    let can_bind = chain.first().is_some_and(|certificate| binding::is_possible(certificate));
    let builder =
        rustls::ServerConfig::builder_with_provider(backend::crypto()).with_safe_default_protocol_versions()?;
    let mut config = builder.with_no_client_auth().with_single_cert(chain, PrivateKeyDer::from_pem_file(&tls.key)?)?;
    config.alpn_protocols = vec![b"postgresql".to_vec()];
    if !can_bind {
        warn!("channel binding is off: it isn't supported for this certificate's kind of signature");
    } else if let Err(cause) = scram.configure_certificate(&pem) {
        warn!("channel binding is off for this certificate: {cause}");
    }
    Ok(TlsAcceptor::from(Arc::new(config)))
}

/// Gives an unknown name a steady salt, so that it looks like a known one.
fn salt(name: &str) -> Vec<u8> {
    static SALTS: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    [0, 1].into_iter().flat_map(|half: u8| SALTS.hash_one((half, name)).to_be_bytes()).collect()
}

impl Logins {
    pub fn new(config: &Arc<Config>) -> Result<Self> {
        let mut scram = ScramServerAuth::new();
        let tls = config.tls.as_ref().map(|tls| {
            acceptor(tls, &mut scram).map_err(|cause| {
                let (certificate, key) = (tls.certificate.display(), tls.key.display());
                Error::new(code::CONFIG_FILE, format!("cannot use certificate {certificate} with key {key}: {cause}"))
            })
        });
        let tls = tls.transpose()?;
        let user = |user: &User| {
            let salt = salt(&user.name);
            let salted =
                user.password.as_ref().map(|password| gen_salted_password(password.expose(), &salt, SCRAM_ITERATIONS));
            (user.name.clone(), (Arc::new(user.clone()), salted.map(|salted| Password::new(Some(salt), salted))))
        };
        Ok(Self { config: Arc::clone(config), tls, scram, users: config.users.iter().map(user).collect() })
    }

    async fn authenticate(&self, socket: &mut Socket, name: &str) -> Result<Arc<User>> {
        let (user, password) = match self.users.get(name) {
            Some((user, None)) => return Ok(Arc::clone(user)),
            Some((user, Some(password))) => (Some(user), password.clone()),
            None => (None, Password::new(Some(salt(name)), rand::random::<[u8; 32]>().into())),
        };
        let wrong =
            || Error::new(code::INVALID_PASSWORD, format!("password authentication failed for user \"{name}\""));
        let mut scram = self.scram.clone();
        scram.set_channel_binding_supported(socket.is_secure());
        let bound = scram.supports_channel_binding().then_some(SCRAM_SHA_256_PLUS_METHOD);
        let methods = bound.into_iter().chain([SCRAM_SHA_256_METHOD]);
        socket.set_state(PgWireConnectionState::AuthenticationInProgress);
        let first = exchange(socket, Authentication::SASL(methods.map(str::to_owned).collect())).await?;
        let first = first.into_sasl_initial_response().map_err(broken)?.data.unwrap_or_default();
        let (challenge, scram) = scram.on_client_first_message(&first, password).map_err(broken)?;
        let proof = exchange(socket, Authentication::SASLContinue(challenge.into())).await?;
        let proof = proof.into_sasl_response().map_err(broken)?;
        let signature = scram.on_client_final_message(&proof.data).map_err(|cause| match cause {
            PgWireError::InvalidPassword(_) => wrong(),
            other => broken(other),
        })?;
        socket.send(Backend::Authentication(Authentication::SASLFinal(signature.into()))).await.map_err(broken)?;
        user.cloned().ok_or_else(wrong)
    }
}

impl Entrance {
    pub fn new(logins: Logins) -> Self {
        let (connections, sessions) = Default::default();
        Self { logins: ArcSwap::from_pointee(logins), cancels: Cancels::default(), connections, sessions }
    }

    pub fn replace(&self, logins: Logins) {
        self.logins.store(Arc::new(logins));
    }

    pub(super) async fn admit(
        self: Arc<Self>,
        tcp: TcpStream,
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
        net::tune(&tcp).ok()?;
        let peer = tcp.peer_addr().ok()?;
        let presence = Presence::new(Some(peer)).await;
        let mut socket: Socket = timeout_at(deadline, negotiate_tls(tcp, logins.tls.clone())).await.ok()?.ok()??;
        let login =
            timeout_at(deadline, self.log_in(&logins, &mut socket, &mut seat, enter)).await.ok()?.transpose()?;

        let secret_length = if socket.protocol_version() == ProtocolVersion::PROTOCOL3_0 { 4 } else { 32 };
        let parts = socket.into_parts();
        let io = match parts.io {
            MaybeTls::Plain(tcp) => Either::Left(net::Socket::new(tcp)),
            encrypted => Either::Right(encrypted),
        };
        let mut client = ClientIo::new(Link::new(io, &parts.read_buf, limits.max_message_size), presence);
        let error = match login {
            Ok((worker, user, settings)) => {
                client.send(tag::AUTHENTICATION, &[0; 4]);
                let secret: Vec<u8> = rand::random_iter().take(secret_length).collect();
                let pid =
                    *seat.pid.insert(self.cancels.register(worker.database.clients.pids(), &secret, &client.signal)?);
                client.link.presence.pid.set(pid);
                worker.add_session(&client.link.presence);
                let mut session = Session::new(worker, client, user, settings);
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
        seat: &mut Seat,
        enter: impl AsyncFn(&str) -> Result<Visit>,
    ) -> Result<Option<(Rc<Worker>, Arc<User>, Settings)>> {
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
        if logins.config.tls.as_ref().is_some_and(|tls| tls.require) && !socket.is_secure() {
            return Err(denied("this proxy accepts only TLS connections").hint("Connect with sslmode=require."));
        }
        let name =
            startup.parameters.get("user").ok_or_else(|| denied("no user name was given in the startup message"))?;
        let user = logins.authenticate(socket, name).await?;
        let database = startup.parameters.get("database").filter(|database| !database.is_empty()).unwrap_or(name);
        seat.is_session = true;
        let clients = self.sessions.fetch_add(1, Ordering::Relaxed) + 1;
        metrics::gauge!("keyway_clients").set(clients as f64);
        if clients > logins.config.limits.max_clients {
            return Err(Error::new(code::TOO_MANY_CONNECTIONS, "sorry, too many clients already")
                .hint("Raise limits.max_clients."));
        }
        let (settings, Visit { worker, counted }) = (startup::settings(&startup.parameters)?, enter(database).await?);
        seat.in_database = counted;
        Ok(Some((worker, user, settings)))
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

async fn exchange(socket: &mut Socket, challenge: Authentication) -> Result<PasswordMessageFamily> {
    /// pgwire would buffer any message of up to a gigabyte, for a client that has proved nothing.
    const MAX_ANSWER: u32 = 10_000;
    socket.send(Backend::Authentication(challenge)).await.map_err(broken)?;
    while socket.read_buffer().len() < 5 {
        let byte = tokio::io::AsyncReadExt::read_u8(socket.get_mut()).await.map_err(broken)?;
        socket.read_buffer_mut().extend_from_slice(&[byte]);
    }
    let mut header = crate::wire::Reader(socket.read_buffer());
    if header.u8()? != tag::PASSWORD || header.u32()? > MAX_ANSWER {
        return Err(broken("a password message was expected"));
    }
    match socket.next().await {
        Some(Ok(Frontend::PasswordMessageFamily(answer))) => Ok(answer),
        _ => Err(broken("a password message was expected")),
    }
}
