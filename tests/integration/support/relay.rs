//! A stretch of network that a test can break, and that counts round trips.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};

#[derive(Clone, Copy, PartialEq)]
enum Flow {
    Open,
    RequestsOnly,
    Stalled,
    Refused,
}

/// How many there have been.
#[derive(Clone, Copy, Default)]
struct Cuts {
    all: usize,
    pooled: usize,
}

struct Shared {
    flow: watch::Sender<Flow>,
    cuts: watch::Sender<Cuts>,
    round_trips: AtomicUsize,
}

/// Passes connections on to a port of this computer, until dropped.
pub struct Relay {
    pub port: u16,
    shared: Arc<Shared>,
    accepting: JoinHandle<()>,
}

impl Relay {
    pub async fn to(target: u16) -> Self {
        let listener = TcpListener::bind(("127.0.0.1", 0)).await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let (flow, cuts) = (watch::Sender::new(Flow::Open), watch::Sender::default());
        let shared = Arc::new(Shared { flow, cuts, round_trips: AtomicUsize::new(0) });
        Self { port, accepting: tokio::spawn(accept(listener, target, shared.clone())), shared }
    }

    /// Closes the present connections at both ends, and loses what was held back.
    pub fn cut(&self) {
        self.shared.cuts.send_modify(|cuts| cuts.all += 1);
    }

    /// The same, but spares a proxy's control connections.
    pub fn cut_pooled(&self) {
        self.shared.cuts.send_modify(|cuts| cuts.pooled += 1);
    }

    /// Cuts, and closes each new connection too.
    pub fn refuse(&self) {
        self.shared.flow.send_replace(Flow::Refused);
        self.cut();
    }

    /// Holds back everything in both directions, even the news that an end has closed.
    pub fn black_hole(&self) {
        self.shared.flow.send_replace(Flow::Stalled);
    }

    /// Requests arrive, but replies are held back.
    pub fn hold_replies(&self) {
        self.shared.flow.send_replace(Flow::RequestsOnly);
    }

    /// Delivers what was held back, and all that follows.
    pub fn heal(&self) {
        self.shared.flow.send_replace(Flow::Open);
    }

    /// How often a reply has followed a request. A proxy's control connections don't count.
    pub fn round_trips(&self) -> usize {
        self.shared.round_trips.load(Ordering::Relaxed)
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.accepting.abort();
    }
}

async fn accept(listener: TcpListener, target: u16, shared: Arc<Shared>) {
    let mut connections = JoinSet::new();
    while let Ok((client, _)) = listener.accept().await {
        while connections.try_join_next().is_some() {}
        if *shared.flow.borrow() != Flow::Refused {
            connections.spawn(carry(client, target, *shared.cuts.borrow(), shared.clone()));
        }
    }
}

async fn carry(mut client: TcpStream, target: u16, before: Cuts, shared: Arc<Shared>) {
    let Ok(mut server) = TcpStream::connect(("127.0.0.1", target)).await else { return };
    let _ = (client.set_nodelay(true), server.set_nodelay(true));
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    let (asked, is_control) = (AtomicBool::new(false), AtomicBool::new(false));
    let on_request = |bytes: &[u8]| {
        let is_named = |name: &&[u8]| memchr::memmem::find(bytes, name).is_some();
        is_control.fetch_or([&b"\0keyway control\0"[..], b"\0keyway probe\0"].iter().any(is_named), Ordering::Relaxed);
        asked.store(!is_control.load(Ordering::Relaxed), Ordering::Relaxed);
    };
    let on_reply = |_: &[u8]| {
        shared.round_trips.fetch_add(asked.swap(false, Ordering::Relaxed).into(), Ordering::Relaxed);
    };
    let is_cut =
        |now: &Cuts| now.all > before.all || (now.pooled > before.pooled && !is_control.load(Ordering::Relaxed));
    let mut cuts = shared.cuts.subscribe();
    tokio::select! {
        biased;
        _ = cuts.wait_for(is_cut) => {}
        () = pump(from_client, to_server, &shared, &[Flow::Open, Flow::RequestsOnly], on_request) => {}
        () = pump(from_server, to_client, &shared, &[Flow::Open], on_reply) => {}
    }
}

async fn pump(mut from: ReadHalf<'_>, mut to: WriteHalf<'_>, shared: &Shared, passing: &[Flow], note: impl Fn(&[u8])) {
    let (mut flow, mut buffer) = (shared.flow.subscribe(), vec![0; 16 << 10]);
    loop {
        let length = from.read(&mut buffer).await.unwrap_or(0);
        let _ = flow.wait_for(|flow| passing.contains(flow)).await;
        if length == 0 {
            return;
        }
        note(&buffer[..length]);
        if to.write_all(&buffer[..length]).await.is_err() {
            return;
        }
    }
}
