//! The sockets that clients connect to.

use std::fs::{self, Permissions};
use std::future::pending;
use std::io;
use std::net::SocketAddr;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpSocket, UnixListener};
use tokio::sync::mpsc::Sender;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::workers::Arrival;
use crate::config::Config;
use crate::error::{Error, Result, code};
use crate::session::Arrived;

pub const BACKLOG: u32 = 4096;

/// A worker's queue, and its count of clients.
type Door = (Sender<Arrival>, Arc<()>);

pub struct Listeners {
    tcp: TcpListener,
    unix: Option<UnixListener>,
}

fn cannot_listen(place: impl std::fmt::Display, cause: &io::Error) -> Error {
    Error::new(code::CONFIG_FILE, format!("cannot listen on {place}: {cause}"))
}

pub fn listen(address: SocketAddr, config: &Config) -> Result<TcpListener> {
    let listener = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }.and_then(|socket| {
        socket.set_reuseaddr(true)?;
        socket.set_reuseport(config.reuse_port)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    });
    listener.map_err(|cause| cannot_listen(address, &cause))
}

/// Renames its socket into place, so that one that takes over leaves no gap.
fn listen_on_file(path: &Path, takes_over: bool) -> io::Result<UnixListener> {
    let is_other = fs::symlink_metadata(path).is_ok_and(|own| !own.file_type().is_socket());
    if is_other || !takes_over && std::os::unix::net::UnixStream::connect(path).is_ok() {
        return Err(io::ErrorKind::AddrInUse.into());
    }
    let new = path.with_extension(format!("n{:x}", rand::random::<u16>()));
    let listener = UnixListener::bind(&new)?;
    // As for Postgres, the folder's permissions say who may connect.
    fs::set_permissions(&new, Permissions::from_mode(0o777))?;
    fs::rename(&new, path).map(|()| listener)
}

async fn hand_over(arrived: Arrived, doors: &[Door]) {
    if let Some((door, count)) = doors.iter().min_by_key(|(_, count)| Arc::strong_count(count)) {
        let _ = door.send((arrived, Arc::clone(count))).await;
    }
}

impl Listeners {
    pub fn open(config: &Config) -> Result<Self> {
        let tcp = listen(config.listen, config)?;
        let path =
            config.unix_socket_directory.as_ref().map(|own| own.join(format!(".s.PGSQL.{}", config.listen.port())));
        let unix = path
            .map(|own| listen_on_file(&own, config.reuse_port).map_err(|cause| cannot_listen(own.display(), &cause)));
        Ok(Self { tcp, unix: unix.transpose()? })
    }

    async fn next(&self) -> io::Result<Arrived> {
        let local = async { if let Some(unix) = &self.unix { unix.accept().await } else { pending().await } };
        tokio::select! {
            accepted = self.tcp.accept() => accepted?.0.into_std().map(Arrived::Tcp),
            accepted = local => accepted?.0.into_std().map(Arrived::Unix),
        }
    }

    /// Gives each client to the worker that has the fewest.
    pub async fn accept(self, doors: Vec<Door>, draining: CancellationToken) {
        while let Some(next) = draining.run_until_cancelled(self.next()).await {
            match next {
                Ok(arrived) => hand_over(arrived, &doors).await,
                Err(cause) => {
                    // Most likely out of file descriptors, which trying again at once won't change.
                    warn!("cannot accept a connection: {cause}");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
        // Closing the socket would reset those that the kernel has queued.
        let Ok(tcp) = self.tcp.into_std() else { return };
        let queued = Vec::from_iter(tcp.incoming().take(BACKLOG as usize).map_while(io::Result::ok));
        drop((tcp, self.unix));
        for tcp in queued.into_iter().filter(|tcp| tcp.set_nonblocking(true).is_ok()) {
            hand_over(Arrived::Tcp(tcp), &doors).await;
        }
    }
}
