//! Reaching a machine: TCP, then TLS as its address asks.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use parking_lot::Mutex;
use pgwire::messages::Message;
use pgwire::messages::startup::SslRequest;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_util::either::Either;

use super::holder::Holders;
use super::passwords::Passwords;
use super::roles::{Lineage, Roles};
use crate::config::{Address, Config, Credentials, SslMode};
use crate::error::{Error, Result, code};
use crate::net::{Cutter, Socket, tls, tune};

pub type Stream = Either<Socket, Box<TlsStream<Socket>>>;

/// Opens streams to one machine, ready for a startup or cancel message.
pub struct Dialer {
    pub name: String,
    pub address: Address,
    pub timeout: Duration,
    pub holders: Holders,
    pub(super) passwords: Passwords,
    tls: Option<TlsConnector>,
    /// Every open stream, with its host's place in the address.
    streams: Mutex<Vec<(usize, Cutter)>>,
    /// The rest is for `failover`.
    pub(super) control: Option<Credentials>,
    pub(super) roles: Mutex<Roles>,
    pub(super) is_watched: AtomicBool,
    pub(super) doubts: Notify,
    pub(super) electing: tokio::sync::Mutex<()>,
    pub(super) surveyed_at: tokio::sync::Mutex<Option<Instant>>,
}

impl Dialer {
    pub fn of_machine(name: &str, address: &Address, config: &Config) -> Result<Arc<Self>> {
        let dialer = Self::new(name, address, config.pool.connect_timeout, Some(config.control.clone()))?;
        // A database that was idle during a failover has no record of it.
        if let Some(&(system, timeline)) = config.timelines.get(name) {
            dialer.learn(Lineage { system, timeline });
        }
        Ok(dialer)
    }

    /// Without the control role it can't watch its host, or choose among several.
    pub fn new(name: &str, address: &Address, timeout: Duration, control: Option<Credentials>) -> Result<Arc<Self>> {
        let tls = tls::towards_machine(address).map_err(|cause| {
            Error::new(code::CONFIG_FILE, format!("cannot set up TLS for machine \"{name}\": {cause}"))
                .hint("Check the files that the machine's URL names.")
        })?;
        Ok(Arc::new(Self {
            name: name.to_owned(),
            address: address.clone(),
            timeout,
            tls: tls.map(|config| TlsConnector::from(Arc::new(config))),
            holders: Holders::default(),
            passwords: Passwords::default(),
            streams: Mutex::default(),
            control,
            roles: Mutex::new(Roles::new(address.hosts.len())),
            is_watched: AtomicBool::new(false),
            doubts: Notify::new(),
            electing: Default::default(),
            surveyed_at: Default::default(),
        }))
    }

    /// To the primary, whose place in the address it also gives.
    pub async fn dial(self: &Arc<Self>) -> Result<(usize, Stream)> {
        let host = self.primary().await?;
        let stream = self.dial_host(host).await?;
        // A switch that came before the stream was listed has not cut it.
        if self.is_primary(host) { Ok((host, stream)) } else { Err(self.unreachable("its primary has changed")) }
    }

    pub(super) async fn dial_host(&self, host: usize) -> Result<Stream> {
        let stream =
            self.in_time(async { self.negotiate(host).await.map_err(|cause| self.unreachable(cause)) }).await?;
        let cutter = match &stream {
            Either::Left(socket) => socket.cutter(),
            Either::Right(encrypted) => encrypted.get_ref().0.cutter(),
        };
        let mut streams = self.streams.lock();
        streams.retain(|(_, cutter)| cutter.is_open());
        streams.push((host, cutter));
        Ok(stream)
    }

    /// Ends the connections to these hosts, on whichever thread they are.
    pub(super) fn cut(&self, is_chosen: impl Fn(usize) -> bool) {
        self.streams.lock().extract_if(.., |(host, _)| is_chosen(*host)).for_each(|(_, cutter)| cutter.cut());
    }

    /// The machine is at another address now.
    pub fn abandon(&self) {
        self.cut(|_| true);
    }

    /// Bounds one stage of connecting.
    pub async fn in_time<T>(&self, stage: impl Future<Output = Result<T>>) -> Result<T> {
        let outcome = tokio::time::timeout(self.timeout, stage).await;
        outcome.unwrap_or_else(|_| Err(self.unreachable(format!("no answer in {:?}", self.timeout))))
    }

    pub fn unreachable(&self, cause: impl std::fmt::Display) -> Error {
        Error::new(code::CANNOT_CONNECT, format!("cannot reach machine \"{}\": {cause}", self.name))
            .hint(format!("Check that Postgres is running at {}.", self.address.host_list()))
    }

    pub fn serves_another_home(&self) -> Error {
        let message =
            format!("machine \"{}\" belongs with another home, or a later state of it, than the one found", self.name);
        Error::new(code::CONFIG_FILE, message).hint(
            "If home was restored, restore the other machines to the same point; on new hosts, list them all and run keyway adopt. \
             If home has only moved, or its later changes are lost for good, run keyway adopt --with-originals.",
        )
    }

    /// An error's message, without the name of the machine that it is about.
    pub fn cause_of(error: &Error) -> &str {
        let names_machine = |(before, _): &(&str, &str)| before.contains("machine \"");
        error.message().split_once("\": ").filter(names_machine).map_or(error.message(), |(_, cause)| cause)
    }

    /// Gives a stream that no `cut` ends.
    pub(super) async fn negotiate(&self, host: usize) -> io::Result<Stream> {
        let host = &self.address.hosts[host];
        let tcp = TcpStream::connect((host.name.as_str(), host.port)).await?;
        tune(&tcp)?;
        let mut tcp = Socket::new(tcp);
        let Some(tls) = &self.tls else { return Ok(Either::Left(tcp)) };
        let mut request = BytesMut::new();
        SslRequest::new().encode(&mut request)?;
        tcp.write_all(&request).await?;
        match tcp.read_u8().await? {
            b'S' => {
                let name = ServerName::try_from(host.name.clone()).map_err(io::Error::other)?;
                Ok(Either::Right(Box::new(tls.connect(name, tcp).await?)))
            }
            b'N' if self.address.ssl_mode == SslMode::Prefer => Ok(Either::Left(tcp)),
            _ => Err(io::Error::other("it doesn't offer TLS, which its sslmode requires")),
        }
    }
}
