//! Deadlocks that span machines, which no one Postgres can see.
//!
//! Each proxy knows which backends make up its own transactions, and shares the waiting ones through
//! home. Joined with every machine's lock waits, they give all proxies the same graph and the same
//! victims, and each cancels only its own.

mod graph;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use futures::future::join_all;
use parking_lot::Mutex;
use smallvec::SmallVec;
use tracing::{debug, info};

use crate::catalog::{Catalog, Machine};
use crate::error::{Error, Result};
use crate::placement::MachineId;
use graph::{Backend, Group, Wait};

const LOOK_EVERY: Duration = Duration::from_millis(250);
const SUSPECT_AFTER: Duration = Duration::from_millis(500);
/// Machines are read at different moments, so one look can show a cycle that never existed. Waits that two looks share
/// all held at once, between them.
const LOOKS_TO_YIELD: u32 = 2;
/// By one more, every proxy has shared those of the cycle's transactions that would yield.
const LOOKS_TO_FAIL: u32 = 3;
const STEP_LIMIT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Deadlocks {
    watched: Mutex<foldhash::HashMap<u64, Arc<Watched>>>,
    next_number: AtomicU64,
}

struct Watched {
    number: u64,
    since: Instant,
    backends: Mutex<SmallVec<[(MachineId, i32); 4]>>,
    victim: AtomicBool,
    yields: AtomicBool,
}

/// Keeps one transaction under watch. Drop it before its connections go back to their pools.
pub struct Watch {
    deadlocks: Arc<Deadlocks>,
    watched: Arc<Watched>,
}

impl Watch {
    /// To be called for each of the transaction's connections, the first one too.
    pub fn joined(&self, machine: MachineId, pid: i32) {
        self.watched.backends.lock().push((machine, pid));
    }

    pub fn offer_to_yield(&self, yields: bool) {
        self.watched.yields.store(yields, Ordering::SeqCst);
    }

    /// Whether the detector has cancelled a statement since the last call.
    pub fn is_victim(&self) -> bool {
        self.watched.victim.swap(false, Ordering::SeqCst)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.deadlocks.watched.lock().remove(&self.watched.number);
    }
}

/// What one machine's backends were doing.
#[derive(Default)]
struct Activity {
    by_pid: HashMap<i32, Backend>,
    waits: Vec<Wait>,
}

impl Deadlocks {
    pub fn new() -> Arc<Self> {
        Arc::default()
    }

    pub fn watch(self: &Arc<Self>, since: Instant) -> Watch {
        let number = self.next_number.fetch_add(1, Ordering::Relaxed);
        let (backends, victim, yields) = Default::default();
        let watched = Arc::new(Watched { number, since, backends, victim, yields });
        self.watched.lock().insert(number, Arc::clone(&watched));
        Watch { deadlocks: Arc::clone(self), watched }
    }

    pub async fn run(self: Arc<Self>, catalog: Arc<Catalog>) {
        let mut earlier = HashMap::new();
        loop {
            tokio::time::sleep(LOOK_EVERY).await;
            earlier = self.check(&catalog, &earlier).await;
        }
    }

    /// Returns the waits that it saw, each with how many looks in a row have shown it.
    async fn check(&self, catalog: &Catalog, earlier: &HashMap<Wait, u32>) -> HashMap<Wait, u32> {
        let suspects = self.suspects();
        if suspects.is_empty() {
            return HashMap::new();
        }
        let snapshot = catalog.snapshot();
        let looks = join_all(snapshot.machines.iter().map(look)).await;
        let activity: Vec<Activity> = looks.into_iter().map(Result::unwrap_or_default).collect();
        let seen = activity.iter().flat_map(|machine| &machine.waits);
        let waits: HashMap<Wait, u32> =
            seen.map(|wait| (*wait, earlier.get(wait).map_or(1, |looks| looks + 1))).collect();
        let waiting: HashSet<Backend> = waits.keys().map(|wait| wait.waiter).collect();

        // A transaction that is still watched had these connections all through the look.
        let own: Vec<Group> = suspects
            .into_iter()
            .filter_map(|(number, pids)| {
                let yields = self.watched.lock().get(&number)?.yields.load(Ordering::SeqCst);
                let backend = |&(machine, pid): &(MachineId, i32)| activity.get(machine)?.by_pid.get(&pid).copied();
                let backends = pids.iter().filter_map(backend).collect();
                Some(Group { proxy: catalog.proxy.clone(), number, yields, backends })
            })
            .filter(|group| group.backends.iter().any(|backend| waiting.contains(backend)))
            .collect();
        if own.is_empty() {
            return waits;
        }
        let mut groups = exchange(snapshot.home(), &catalog.proxy, &own).await.unwrap_or_else(|error| {
            debug!("looking for deadlocks in this proxy only: {}", error.message());
            Vec::new()
        });
        groups.extend(own);

        let lasting =
            |least: u32| -> Vec<Wait> { waits.keys().filter(|&wait| waits[wait] >= least).copied().collect() };
        let (recent, old) = (lasting(LOOKS_TO_YIELD), lasting(LOOKS_TO_FAIL));
        let yielding = graph::victims(&groups, &recent).into_iter().filter(|group| group.yields);
        let failing = graph::victims(&groups, &old).into_iter().filter(|group| !group.yields);
        for victim in yielding.chain(failing).filter(|group| group.proxy == catalog.proxy) {
            self.cancel(&snapshot.machines, victim, &recent).await;
        }
        waits
    }

    fn suspects(&self) -> Vec<(u64, Vec<(MachineId, i32)>)> {
        let watched = self.watched.lock();
        let old = watched.values().filter(|watched| watched.since.elapsed() >= SUSPECT_AFTER);
        old.map(|watched| (watched.number, watched.backends.lock().to_vec())).collect()
    }

    async fn cancel(&self, machines: &[Machine], victim: &Group, waits: &[Wait]) {
        let Some(watched) = self.watched.lock().get(&victim.number).cloned() else { return };
        // Set first: the session may get its error before this task gets its reply.
        let already = watched.victim.swap(true, Ordering::SeqCst);
        let stuck: HashSet<(Backend, i64)> = waits
            .iter()
            .filter(|wait| victim.backends.contains(&wait.waiter))
            .map(|wait| (wait.waiter, wait.statement_start))
            .collect();
        let outcomes = join_all(stuck.into_iter().map(|(backend, start)| interrupt(machines, backend, start))).await;
        if outcomes.contains(&Ok(true)) {
            info!("cancelled a statement to end a deadlock between machines");
            metrics::counter!("keyway_deadlocks_total").increment(1);
        } else if !already && outcomes.iter().all(Result::is_ok) {
            watched.victim.store(false, Ordering::SeqCst);
        }
    }
}

async fn look(machine: &Machine) -> Result<Activity> {
    let query = "SELECT pid, keyway.microseconds(xact_start), keyway.microseconds(coalesce(query_start, xact_start)),
                        CASE wait_event_type WHEN 'Lock' THEN pg_blocking_pids(pid) ELSE '{}' END
                 FROM pg_stat_activity WHERE datname = current_database() AND xact_start IS NOT NULL";
    let rows = machine.control(STEP_LIMIT).await?.query_typed(query, &[]).await?;
    let mut activity = Activity::default();
    let mut blocked = Vec::new();
    for row in rows {
        let backend = Backend { machine: machine.id, pid: row.try_get(0)?, transaction_start: row.try_get(1)? };
        activity.by_pid.insert(backend.pid, backend);
        blocked.push((backend, row.try_get(2)?, row.try_get::<_, Vec<i32>>(3)?));
    }
    for (waiter, statement_start, holders) in blocked {
        let holders = holders.iter().filter_map(|pid| activity.by_pid.get(pid));
        activity.waits.extend(holders.map(|&holder| Wait { waiter, statement_start, holder }));
    }
    Ok(activity)
}

/// Publishes this proxy's groups and returns the others'. A stale group does no harm, as it names
/// transactions that have ended.
async fn exchange(home: &Machine, proxy: &str, own: &[Group]) -> Result<Vec<Group>> {
    let own = serde_json::to_string(own).map_err(|cause| Error::internal(cause.to_string()))?;
    let rows = home.control(STEP_LIMIT).await?.query("SELECT keyway.share_waiting($1, $2)", &[&proxy, &own]).await?;
    let lists = rows.iter().filter_map(|row| serde_json::from_str::<Vec<Group>>(row.try_get(0).ok()?).ok());
    Ok(lists.flatten().collect())
}

/// Cancels a statement only if it is the same one, and still waiting.
async fn interrupt(machines: &[Machine], backend: Backend, statement_start: i64) -> Result<bool> {
    let Some(machine) = machines.iter().find(|machine| machine.id == backend.machine) else { return Ok(false) };
    let cancel = "SELECT keyway.signal(pid, false) FROM pg_stat_get_activity($1) WHERE wait_event_type = 'Lock'
                  AND keyway.microseconds(xact_start) = $2 AND keyway.microseconds(query_start) = $3";
    let client = machine.control(STEP_LIMIT).await?;
    Ok(!client.query(cancel, &[&backend.pid, &backend.transaction_start, &statement_start]).await?.is_empty())
}
