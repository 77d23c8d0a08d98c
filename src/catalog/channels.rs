//! Notifications, from every machine to this proxy's listeners.
//!
//! While any client listens, the proxy has one more connection to each machine, its *feed*. One task
//! changes the feeds and adds the listeners, so a listener is either told that a feed was lost or was
//! added after it was replaced.
//!
//! A notification comes as soon as its commit is decided. It is held back until that commit has ended on every
//! machine, so that whoever is told of it, on any connection, finds its rows.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot, watch};
use tokio::time::{interval, timeout};
use tokio_postgres::Notification;
use tokio_postgres::types::Type;

use super::control::Link;
use super::members::{Machine, Standing};
use super::{CONTROL_LIMIT, Catalog, Snapshot};
use crate::error::{Error, Result, code};
use crate::pause;
use crate::placement::{MachineId, MachineSet};
use crate::sql::quote;

/// How often the feeds are checked, and channels that have no listener are given up.
const BEAT: Duration = Duration::from_secs(5);
/// How long a statement's reply waits for the notifications that went before it.
const HEARING_LIMIT: Duration = Duration::from_millis(200);
/// What holding a notification costs besides its bytes.
const OVERHEAD: usize = 64;

/// One session's notifications, each as the body of a NotificationResponse.
pub struct Inbox {
    mail: Mutex<Mail>,
    limit: usize,
    pub changed: Notify,
}

#[derive(Default)]
struct Mail {
    /// Each with its number among all that the proxy has received.
    queue: VecDeque<(u64, Bytes)>,
    /// Those up to this number may be delivered.
    released: u64,
    bytes: usize,
    /// Why some have been missed.
    lost: Option<Error>,
}

impl Inbox {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { mail: Mutex::default(), limit, changed: Notify::new() })
    }

    fn put(&self, number: u64, body: &Bytes) {
        let mut mail = self.mail.lock();
        if mail.bytes + body.len() + OVERHEAD > self.limit {
            let error = Error::new(code::LIMIT_EXCEEDED, "this listener has fallen too far behind its notifications")
                .hint("Read them sooner, keep transactions short, or raise limits.max_listener_queue.");
            *mail = Mail { lost: Some(error), ..Mail::default() };
            self.changed.notify_one();
        } else if mail.lost.is_none() {
            mail.bytes += body.len() + OVERHEAD;
            mail.queue.push_back((number, body.clone()));
        }
    }

    fn release(&self, number: u64) {
        self.mail.lock().released = number;
        self.changed.notify_one();
    }

    pub fn waiting(&self) -> usize {
        self.mail.lock().queue.len()
    }

    pub fn take(&self) -> Option<Bytes> {
        let mut mail = self.mail.lock();
        let released = mail.released;
        let (_, body) = mail.queue.pop_front_if(|(number, _)| *number <= released)?;
        mail.bytes -= body.len() + OVERHEAD;
        Some(body)
    }

    /// An error once it has missed some, and has given all that came before those.
    pub fn check(&self) -> Result<()> {
        let mail = self.mail.lock();
        mail.lost.clone().filter(|_| mail.queue.is_empty()).map_or(Ok(()), Err)
    }
}

struct Request {
    inbox: Weak<Inbox>,
    channels: Vec<String>,
    reply: oneshot::Sender<Result<()>>,
}

#[derive(Default)]
pub(super) struct Channels {
    /// Every feed listens on each of these.
    listeners: Mutex<HashMap<String, Vec<Weak<Inbox>>>>,
    feeds: Mutex<HashMap<MachineId, Arc<Link>>>,
    requests: Mutex<Vec<Request>>,
    wake: Notify,
    held: Mutex<Held>,
    arrived: Notify,
    /// The number of the latest notification that may be delivered.
    released: watch::Sender<u64>,
}

/// The notifications whose commits may still be prepared somewhere.
#[derive(Default)]
struct Held {
    latest: u64,
    from: MachineSet,
    /// By address.
    inboxes: HashMap<usize, Weak<Inbox>>,
}

fn for_each(verb: &str, channels: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    channels.into_iter().map(|channel| format!("{verb} {};", quote::name(channel.as_ref()))).collect()
}

impl Channels {
    fn pass_on(&self, machine: MachineId, sender: i32, notification: &Notification) {
        let (channel, payload) = (notification.channel(), notification.payload());
        let pid = sender.to_be_bytes();
        let body = [&pid[..], channel.as_bytes(), &[0], payload.as_bytes(), &[0]].concat().into();
        let (listeners, mut held) = (self.listeners.lock(), self.held.lock());
        (held.latest, held.from) = (held.latest + 1, held.from.union(MachineSet::only(machine)));
        for inbox in listeners.get(channel).into_iter().flatten().filter_map(Weak::upgrade) {
            inbox.put(held.latest, &body);
            held.inboxes.insert(Arc::as_ptr(&inbox).addr(), Arc::downgrade(&inbox));
        }
        self.arrived.notify_one();
    }

    /// Gives the channels that nobody listens on any more.
    fn prune(&self) -> Vec<String> {
        let mut listeners = self.listeners.lock();
        listeners.values_mut().for_each(|inboxes| inboxes.retain(|inbox| inbox.strong_count() > 0));
        listeners.extract_if(|_, inboxes| inboxes.is_empty()).map(|(channel, _)| channel).collect()
    }

    /// Runs `changes` on a machine's feed, or opens one. Postgres sends what it has before it answers.
    async fn tune(self: &Arc<Self>, position: MachineId, machine: &Machine, changes: &str) -> Result<()> {
        let known = self.feeds.lock().get(&position).cloned();
        let tuning = async {
            if let Some(feed) = known {
                return Ok(feed.batch_execute(changes).await?);
            }
            let (feed, channels) = (machine.connect(CONTROL_LIMIT).await?, Arc::downgrade(self));
            feed.close_at(None);
            let dialer = Arc::clone(&machine.dialer);
            feed.hear_with(move |notification| match (channels.upgrade(), notification) {
                (Some(channels), Some(notification)) => {
                    channels.pass_on(position, dialer.holders.notifier_of(notification.process_id()), notification)
                }
                (Some(channels), None) => channels.wake.notify_one(),
                (None, _) => {}
            });
            let all = for_each("LISTEN", self.listeners.lock().keys());
            feed.batch_execute(&all).await?;
            self.feeds.lock().insert(position, Arc::new(feed));
            Ok(())
        };
        let outcome = timeout(CONTROL_LIMIT, tuning).await;
        outcome.unwrap_or_else(|_| Err(Error::internal("it did not answer"))).map_err(|cause: Error| {
            let message = format!("cannot listen on machine \"{}\": {}", machine.dialer.name, cause.message());
            Error::new(code::CONNECTION_FAILURE, message)
        })
    }

    fn end_listeners(&self, cause: &Error) {
        self.feeds.lock().clear();
        let error = cause.clone().hint("Notifications may have been missed. Connect and LISTEN again.");
        for inbox in std::mem::take(&mut *self.listeners.lock()).values().flatten().filter_map(Weak::upgrade) {
            inbox.mail.lock().lost.get_or_insert_with(|| error.clone());
            inbox.changed.notify_one();
        }
    }
}

/// Waits on one machine for the prepared transactions that also used any of `others`. If it can't be reached, its
/// feed ends the listeners.
async fn await_commits(machine: MachineId, others: MachineSet, snapshot: &Snapshot) {
    let ages: HashMap<i32, u8> = others.iter().filter_map(|at| Some((snapshot.machines.get(at)?.id, 0))).collect();
    let request =
        serde_json::json!({ "own": snapshot.machines[machine].id, "limit": BEAT.as_millis() as u64, "ages": ages })
            .to_string();
    let wait = async || -> Result<()> {
        let client = snapshot.machines[machine].control(CONTROL_LIMIT).await?;
        Ok(client.query_typed("SELECT keyway.await_commits($1)", &[(&request, Type::TEXT)]).await.map(drop)?)
    };
    while !ages.is_empty()
        && !pause::is_off("waiting")
        && wait().await.is_err_and(|error| error.code() == code::LOCK_NOT_AVAILABLE)
    {}
}

impl Catalog {
    /// The inbox gets all that commits on these channels after this returns, and nothing from before the call.
    pub async fn add_listener(&self, inbox: &Arc<Inbox>, channels: Vec<String>) -> Result<()> {
        let (reply, answer) = oneshot::channel();
        self.channels.requests.lock().push(Request { inbox: Arc::downgrade(inbox), channels, reply });
        self.channels.wake.notify_one();
        answer.await.unwrap_or_else(|_| Err(Error::internal("the proxy is stopping")))
    }

    /// Also drops what the inbox holds from that channel.
    pub fn remove_listener(&self, inbox: &Arc<Inbox>, channel: &str) {
        if let Some(inboxes) = self.channels.listeners.lock().get_mut(channel) {
            inboxes.retain(|own| own.as_ptr() != Arc::as_ptr(inbox));
        }
        let mut mail = inbox.mail.lock();
        mail.queue.retain(|(_, body)| body[4..].split(|&byte| byte == 0).next() != Some(channel.as_bytes()));
        mail.bytes = mail.queue.iter().map(|(_, body)| body.len() + OVERHEAD).sum();
    }

    pub fn has_listeners(&self) -> bool {
        !self.channels.feeds.lock().is_empty()
    }

    /// Waits a moment for the notifications that have committed on these machines.
    pub async fn hear(&self, machines: MachineSet) {
        let feeds: Vec<_> = machines.iter().filter_map(|at| self.channels.feeds.lock().get(&at).cloned()).collect();
        let hearing = async {
            join_all(feeds.iter().map(|feed| feed.batch_execute(""))).await;
            let latest = self.channels.held.lock().latest;
            let _ = self.channels.released.subscribe().wait_for(|released| *released >= latest).await;
        };
        let _ = timeout(HEARING_LIMIT, hearing).await;
    }

    pub(super) async fn release_notifications(&self) {
        loop {
            self.channels.arrived.notified().await;
            let Held { latest, from, inboxes } = {
                let mut held = self.channels.held.lock();
                let next = Held { latest: held.latest, ..Held::default() };
                std::mem::replace(&mut *held, next)
            };
            let snapshot = self.snapshot();
            let waits =
                snapshot.map.machines().iter().map(|at| await_commits(at, from.minus(MachineSet::only(at)), &snapshot));
            join_all(waits).await;
            inboxes.values().filter_map(Weak::upgrade).for_each(|inbox| inbox.release(latest));
            self.channels.released.send_replace(latest);
        }
    }

    pub(super) async fn feed_listeners(&self) {
        let (channels, mut swaps, mut beat) = (&self.channels, self.changes(), interval(BEAT));
        loop {
            let mut changes = tokio::select! {
                _ = beat.tick() => for_each("UNLISTEN", channels.prune()),
                _ = swaps.changed() => String::new(),
                () = channels.wake.notified() => String::new(),
            };
            let requests = std::mem::take(&mut *channels.requests.lock());
            for channel in requests.iter().flat_map(|request| &request.channels) {
                channels.listeners.lock().entry(channel.clone()).or_default();
                changes += &for_each("LISTEN", [channel]);
            }
            let (snapshot, is_needed) = (self.snapshot(), !channels.listeners.lock().is_empty());
            let machines = snapshot.machines.iter().enumerate();
            let is_fed = |at: usize| is_needed && snapshot.machines[at].standing != Standing::Gone;
            channels.feeds.lock().retain(|&at, _| is_fed(at));
            let tunings = machines.filter(|&(at, _)| is_fed(at)).map(|(at, machine)| {
                // One that is leaving has no rows left, and may be switched off.
                let is_member = machine.standing == Standing::Member;
                channels.tune(at, machine, &changes).map(move |outcome| if is_member { outcome } else { Ok(()) })
            });
            let tunings: Vec<_> = tunings.collect();
            let outcome: Result<()> = join_all(tunings).await.into_iter().collect();
            outcome.as_ref().err().into_iter().for_each(|cause| channels.end_listeners(cause));
            for Request { inbox, channels: wanted, reply } in requests {
                for channel in wanted.into_iter().filter(|_| outcome.is_ok()) {
                    channels.listeners.lock().entry(channel).or_default().push(Weak::clone(&inbox));
                }
                let _ = reply.send(outcome.clone());
            }
        }
    }
}
