//! The faults. To add one, name it in `Fault` and `FAULTS`, and say how to strike and mend.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use nix::sys::signal::Signal;
use rand::Rng;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use tokio::time::{sleep, timeout};

use crate::support::{COMMIT_POINTS, Cluster, Login, Proxy, Relay, run};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    KillProxy,
    PauseProxy,
    CrashMachine,
    CutConnections,
    BlackHole,
    LoseReplies,
    EndBackends,
}

const FAULTS: &[Fault] = &[
    Fault::KillProxy,
    Fault::PauseProxy,
    Fault::CrashMachine,
    Fault::CutConnections,
    Fault::BlackHole,
    Fault::LoseReplies,
    Fault::EndBackends,
];

/// Longer than recovery waits before it ends a decider.
const LONG_FAULT: Duration = Duration::from_secs(8);

#[derive(Clone, Copy, Debug)]
struct Target {
    proxy: usize,
    machine: usize,
}

pub struct Nemesis<'a> {
    cluster: &'a Cluster,
    proxies: [(Proxy, Vec<Relay>); 2],
    random: StdRng,
    /// Faults are dealt from a shuffled deck, so that even a short run has each.
    deck: Vec<Fault>,
    done: BTreeMap<Fault, u64>,
}

impl<'a> Nemesis<'a> {
    pub async fn new(cluster: &'a Cluster, random: StdRng) -> Self {
        let proxies = [cluster.relayed_proxy().await, cluster.relayed_proxy().await];
        Self { cluster, proxies, random, deck: Vec::new(), done: BTreeMap::new() }
    }

    pub fn logins(&self) -> [Login; 2] {
        self.proxies.each_ref().map(|(proxy, _)| proxy.login())
    }

    pub fn switch_off(&self, mechanism: &str) {
        self.proxies.iter().for_each(|(proxy, _)| proxy.pauses.switch_off(mechanism));
    }

    /// Whether it has struck this often, and in every way.
    pub fn has_done(&self, count: u64) -> bool {
        self.done.len() == FAULTS.len() && self.done.values().sum::<u64>() >= count
    }

    /// Says what it did.
    pub async fn strike_and_mend(&mut self) -> String {
        let random = &mut self.random;
        if self.deck.is_empty() {
            self.deck = FAULTS.to_vec();
            self.deck.shuffle(random);
        }
        let fault = self.deck.pop().unwrap();
        let target =
            Target { proxy: random.random_range(0..2), machine: random.random_range(0..self.cluster.machines.count) };
        let calm = Duration::from_millis(random.random_range(300..2000));
        let length = Duration::from_millis(random.random_range(20..600));
        let length = if random.random_ratio(1, 25) { LONG_FAULT } else { length };
        // A commit's steps are too brief to hit often by chance, so half the faults wait for one.
        let aim = COMMIT_POINTS.choose(random).filter(|_| random.random());

        sleep(calm).await;
        if let Some(point) = aim {
            let pauses = &self.proxies[target.proxy].0.pauses;
            pauses.arm(point);
            let _ = timeout(Duration::from_millis(300), pauses.reached(point)).await;
        }
        self.strike(fault, target).await;
        if let Some(point) = aim {
            self.proxies[target.proxy].0.pauses.release(point);
        }
        sleep(length).await;
        self.mend(fault, target).await;
        *self.done.entry(fault).or_default() += 1;
        format!("{fault:?} for {length:?}, {target:?}, at {}", aim.unwrap_or(&"any time"))
    }

    async fn strike(&mut self, fault: Fault, Target { proxy, machine }: Target) {
        let (proxy, relays) = &mut self.proxies[proxy];
        match fault {
            Fault::KillProxy => _ = proxy.kill().await,
            Fault::PauseProxy => proxy.process.signal(Signal::SIGSTOP),
            Fault::CrashMachine => self.cluster.machines.crash(machine).await,
            Fault::CutConnections => relays[machine].refuse(),
            Fault::BlackHole => relays[machine].black_hole(),
            Fault::LoseReplies => relays[machine].hold_replies(),
            Fault::EndBackends => {
                let end = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
                           WHERE datname = current_database() AND pid <> pg_backend_pid()";
                run(&self.cluster.machine(machine).await, end).await;
            }
        }
    }

    async fn mend(&mut self, fault: Fault, Target { proxy, machine }: Target) {
        let (proxy, relays) = &mut self.proxies[proxy];
        match fault {
            Fault::KillProxy => proxy.restart().await,
            Fault::PauseProxy => proxy.process.signal(Signal::SIGCONT),
            Fault::CrashMachine => self.cluster.machines.start(machine).await,
            Fault::CutConnections | Fault::BlackHole => relays[machine].heal(),
            Fault::LoseReplies => {
                relays[machine].cut();
                relays[machine].heal();
            }
            Fault::EndBackends => {}
        }
    }
}

impl fmt::Display for Nemesis<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} faults: {:?}", self.done.values().sum::<u64>(), self.done)
    }
}
