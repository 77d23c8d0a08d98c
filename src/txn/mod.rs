//! Transactions that span machines: which take part, and what a late joiner must catch up on.

pub mod cluster_snapshot;
mod commit;
pub mod custom;
pub mod deadlock;
pub mod gate;
pub mod id;
mod modes;
mod own;
pub mod recovery;
mod savepoints;
mod seen;
mod view;

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::{join_all, try_join_all};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;

pub use self::commit::{commit, in_doubt};
use self::deadlock::{Deadlocks, Watch};
use self::gate::Gates;
pub use self::own::NAMING;
use self::own::{KeptConnection, Pin};
use self::savepoints::STATEMENT_SAVEPOINT;
use self::seen::Seen;
pub use self::seen::{Wait, add_wait};
pub use self::view::{Tries, View};
use crate::backend::{Admission, Conn, Lease, Own, Permit, Pools, Settings, Wanted};
use crate::catalog::{Catalog, ROUTINES_VERSION, Snapshot};
use crate::cold::cold;
use crate::config::PoolMode;
use crate::error::{Error, Result, code};
use crate::placement::{MachineId, MachineSet};
use crate::plan::Access;
use crate::sql::command::Modes;
use crate::sql::quote;
use crate::wire::request::Value;

/// Most abandoned requests end sooner by themselves than a cancel could end them.
const GRACE: Duration = Duration::from_millis(20);
const CANCEL_ATTEMPTS: u32 = 5;
const CANCEL_WAIT: Duration = Duration::from_secs(1);
/// For a step whose outcome no longer matters to the client.
const CLEAN_UP_LIMIT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    /// Machines that take part each commit their own statement.
    #[default]
    Idle,
    /// Opened by the proxy, for statements that must succeed or fail together.
    Implicit,
    Block,
    Failed,
}

/// What a statement asks of the connections that join for it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Leasing {
    Usual,
    /// It is an autocommit read, and may use replicas that have all that was committed before this.
    Replicas(Instant),
    /// It is a SET, which reads no setting.
    ForSet,
}

struct Member {
    pub machine: MachineId,
    pub lease: Lease,
    /// Absent while it has run none of the client's queries.
    pub access: Option<Access>,
    /// It has run a part of the current statement.
    pub has_spoken: bool,
    /// Set if its request for the current statement waits for commits.
    pub waiting_since: Option<Instant>,
    /// It has run only SET, and may know custom settings that the session doesn't.
    pub is_provisional: bool,
    /// Of a map that is no newer than its snapshot.
    pub epoch: i64,
    /// For this machine alone. It comes after `lease`, so that the connection is free before the permit is.
    pub permit: Option<OwnedSemaphorePermit>,
}

impl Member {
    fn new(machine: MachineId, lease: Lease, snapshot: &Snapshot, client: i32) -> Self {
        lease.conn.serve(client);
        Self {
            machine,
            lease,
            access: None,
            has_spoken: false,
            waiting_since: None,
            is_provisional: false,
            epoch: snapshot.epoch,
            permit: None,
        }
    }
}

enum Entry {
    Savepoint(String),
    Statement(String),
}

impl Entry {
    pub fn savepoint(&self) -> Option<&str> {
        if let Self::Savepoint(name) = self { Some(name) } else { None }
    }

    pub fn is_read_only(&self) -> bool {
        matches!(self, Self::Statement(sql) if sql == modes::READ_ONLY)
    }

    pub fn replay(&self, conn: &mut Conn) {
        match self {
            Self::Savepoint(name) => conn.precede(&format!("SAVEPOINT {}", quote::name(name))),
            Self::Statement(sql) => conn.precede(sql),
        }
    }
}

/// What ends with a transaction, besides its members.
#[derive(Default)]
pub struct Current {
    state: State,
    pub modes: Modes,
    /// The members that have a savepoint from before it became READ ONLY.
    kept_writable: MachineSet,
    pub view: View,
    /// The member that it used first, whose `now()` is the transaction's.
    pub timekeeper: Option<MachineId>,
    /// Once others need that time, the statement that gives it to them.
    pub time: Option<String>,
    log: Vec<Entry>,
    /// When it first had several members. A statement that starts over may let them all go.
    spread_at: Option<Instant>,
    /// The members that Postgres may refuse to prepare, as after NOTIFY or the use of a temporary table.
    unpreparable: MachineSet,
    /// The members whose past its writes rest on: their sequences gave it values, or they no longer had rows that would stand in its way.
    relied_on: MachineSet,
    /// The number that `number_statement` last gave, and the machines that have it.
    numbered: (u32, MachineSet),
    /// It has run something that can take an advisory or table lock, or write to a foreign table.
    pub may_hold_more_than_rows: bool,
    /// The custom settings that its latest SET is to define, and those that its code may have defined.
    pub coming_custom: Vec<String>,
    pub doubtful_custom: BTreeSet<String>,
    /// The members have a savepoint from before the running statement.
    has_statement_savepoint: bool,
    /// The machines may disagree on which savepoint a name stands for.
    savepoints_in_doubt: bool,
}

/// A session's transactions, one after another.
pub struct Transaction {
    catalog: Arc<Catalog>,
    pub pools: Rc<Pools>,
    pub client_pid: i32,
    /// As the session's latest snapshot has it.
    pub home: MachineId,
    deadlocks: Arc<Deadlocks>,
    gates: Arc<Gates>,
    /// The session's.
    pub seen: Seen,
    /// The session's, as of the transaction's start.
    pub settings: Arc<Settings>,
    pub current: Current,
    /// Counts the transactions that have ended.
    pub serial: u64,
    /// In machine order.
    members: Vec<Member>,
    /// For all machines.
    permit: Option<OwnedSemaphorePermit>,
    watch: Option<Watch>,
    pin: Pin,
    pool_mode: PoolMode,
    /// The connections that stay with the session, while they are no members. They are never held
    /// elsewhere across an await, where an interruption would drop them.
    own: Vec<KeptConnection>,
    /// The session may hold an advisory lock that outlasts transactions.
    pub has_session_locks: bool,
    /// The settings that the members had when they joined, unless a failed commit has left others.
    joined_with: Option<Arc<Settings>>,
    /// When a transaction that may have written last ended.
    pub wrote_at: Instant,
}

pub fn cut_off() -> Error {
    Error::new(code::SERIALIZATION_FAILURE, "the cluster may have changed while this proxy was cut off")
        .hint("Run the transaction again.")
}

impl Transaction {
    pub fn new(
        catalog: Arc<Catalog>,
        pools: Rc<Pools>,
        deadlocks: Arc<Deadlocks>,
        gates: Arc<Gates>,
        settings: Arc<Settings>,
        pool_mode: PoolMode,
    ) -> Self {
        Self {
            home: catalog.snapshot().map.home,
            catalog,
            pools,
            client_pid: 0,
            deadlocks,
            gates,
            seen: Seen::default(),
            settings,
            current: Current::default(),
            serial: 0,
            members: Vec::new(),
            permit: None,
            watch: None,
            pin: Pin::None,
            pool_mode,
            own: Vec::new(),
            has_session_locks: false,
            joined_with: None,
            // What the client wrote in an earlier session counts too.
            wrote_at: Instant::now(),
        }
    }

    pub fn state(&self) -> State {
        self.current.state
    }

    pub fn machines(&self) -> MachineSet {
        self.members.iter().map(|member| member.machine).collect()
    }

    /// Those that have run the client's queries.
    pub fn used(&self) -> MachineSet {
        self.members.iter().filter(|member| member.access.is_some()).map(|member| member.machine).collect()
    }

    pub fn has_only_written_on_one_machine(&self) -> bool {
        self.current.state != State::Idle && matches!(&self.members[..], [only] if only.access == Some(Access::Writes))
    }

    pub fn joined_before(&self, epoch: i64) -> MachineSet {
        self.members.iter().filter(|member| member.epoch < epoch).map(|member| member.machine).collect()
    }

    /// For members that take a new snapshot for each statement.
    pub fn note_epoch(&mut self, epoch: i64) {
        self.members.iter_mut().for_each(|member| member.epoch = epoch);
    }

    /// Those on which it may have written.
    pub fn writers(&self) -> MachineSet {
        self.members.iter().filter(|member| member.access > Some(Access::Reads)).map(|member| member.machine).collect()
    }

    pub fn may_have_written(&self) -> bool {
        !self.writers().is_empty()
    }

    pub fn conn(&mut self, machine: MachineId) -> Result<&mut Conn> {
        let member = self.members.iter_mut().find(|member| member.machine == machine);
        member
            .map(|member| &mut *member.lease.conn)
            .ok_or_else(|| Error::new(code::UNKNOWN_PORTAL, "the portal's transaction has ended"))
    }

    pub fn conns(&mut self, machines: MachineSet) -> impl Iterator<Item = (MachineId, &mut Conn)> {
        let chosen = self.members.iter_mut().filter(move |member| machines.contains(member.machine));
        chosen.map(|member| (member.machine, &mut *member.lease.conn))
    }

    pub fn note_access(&mut self, machines: MachineSet, access: Access) {
        if access == Access::MayWrite && machines.contains(self.home) {
            self.doubt_pin();
        }
        for member in self.members.iter_mut().filter(|member| machines.contains(member.machine)) {
            (member.access, member.has_spoken) = (member.access.max(Some(access)), true);
        }
    }

    /// Before a statement that may write on these machines, and before that is noted. The change stream sends the rows of a transaction
    /// across machines in the order of these numbers.
    pub fn number_statement(&mut self, machines: MachineSet) {
        let (writers, (number, last)) = (self.writers(), self.current.numbered);
        if writers.is_empty() || machines.len() == 1 && (writers == machines || last == machines) {
            return;
        }
        self.current.numbered = (number.saturating_add(1).min(i32::MAX as u32), machines);
        let number = self.current.numbered.0.to_string();
        self.conns(machines).for_each(|(_, conn)| conn.precede_own(Own::MarkStatement, &[Value::text(&number)]));
    }

    /// Has the members' connections take on their next user's settings afresh.
    pub fn distrust_settings(&mut self) {
        self.members.iter_mut().for_each(|member| member.lease.conn.settings = None);
    }

    /// Before anything but SET: lets go of the members that would show another client's custom settings.
    pub async fn confirm_members(&mut self, leasing: Leasing) {
        if leasing != Leasing::ForSet && self.members.iter().any(|member| member.is_provisional) {
            let custom = &self.settings.custom;
            self.members.iter_mut().for_each(|member| member.is_provisional &= member.lease.conn.custom != *custom);
            cold(|| self.dismiss(|member| member.is_provisional)).await;
        }
    }

    /// Whether the detector has cancelled a statement since the last call.
    pub fn is_deadlock_victim(&self) -> bool {
        self.watch.as_ref().is_some_and(Watch::is_victim)
    }

    /// Says whether the running statement would start over, so that the detector should cancel it first.
    pub fn offer_to_yield(&self, yields: bool) {
        self.watch.iter().for_each(|watch| watch.offer_to_yield(yields));
    }

    /// Once a statement is undone, whether or not the detector has cancelled it meanwhile.
    pub fn end_yielding(&self) {
        self.offer_to_yield(false);
        self.is_deadlock_victim();
    }

    pub fn open(&mut self, state: State) {
        if self.current.state == State::Idle {
            self.release();
        }
        if self.current.state != State::Block {
            self.current.state = state;
        }
    }

    /// Whether it is idle, and no connection is the session's.
    pub fn holds_nothing(&self) -> bool {
        self.current.state == State::Idle && self.members.is_empty() && self.own.is_empty() && !self.owns(self.home)
    }

    /// `join`, if that takes no wait.
    pub fn join_at_once(&mut self, machines: MachineSet, snapshot: &Snapshot, leasing: Leasing) -> bool {
        if !self.holds_nothing() {
            let members = self.machines();
            let has_all = if self.current.state == State::Idle {
                members == machines
            } else {
                machines.minus(members).is_empty()
            };
            return has_all && !self.members.iter().any(|member| member.is_provisional);
        }
        let Some(machine) = machines.first().filter(|_| machines.len() == 1 && leasing == Leasing::Usual) else {
            return false;
        };
        if snapshot.moves.paused.contains(machine) {
            return false;
        }
        let Some(lease) = self.pools.lease_at_once(machine, &self.settings) else { return false };
        if self.is_cut_off(snapshot) {
            lease.release();
            return false;
        }
        self.members.push(Member::new(machine, lease, snapshot, self.client_pid));
        true
    }

    /// Hands the members of an idle transaction to another, which can end their requests in its own time.
    pub fn split_off(&mut self) -> Self {
        let (catalog, pools, settings) =
            (Arc::clone(&self.catalog), Rc::clone(&self.pools), Arc::clone(&self.settings));
        let other =
            Self::new(catalog, pools, Arc::clone(&self.deadlocks), Arc::clone(&self.gates), settings, self.pool_mode);
        Self { members: std::mem::take(&mut self.members), ..other }
    }

    /// Ask once the connection is at hand, as it may have been admitted under the newest epoch.
    fn is_cut_off(&self, snapshot: &Snapshot) -> bool {
        self.catalog.version() != snapshot.version && snapshot.epoch < self.catalog.snapshot().moves.first_epoch
    }

    /// Has the machines take part. Their BEGIN goes out with their first request.
    pub async fn join(&mut self, machines: MachineSet, snapshot: &Snapshot, leasing: Leasing) -> Result<()> {
        if self.current.state == State::Idle && self.machines() != machines {
            self.release();
        }
        self.confirm_members(leasing).await;
        let missing = machines.minus(self.machines());
        let Some(first) = missing.first() else { return Ok(()) };
        if !missing.intersection(snapshot.moves.paused).is_empty() {
            cold(|| self.await_resume(missing)).await;
        }
        if self.current.state == State::Idle && missing.len() == 1 && !self.owns(first) {
            let lease = self.lease(first, snapshot, leasing).await?;
            self.members.push(Member::new(first, lease, snapshot, self.client_pid));
            return Ok(());
        }
        cold(|| self.grow(machines, missing, snapshot, leasing)).await
    }

    pub async fn await_resume(&self, machines: MachineSet) {
        metrics::counter!("keyway_held_statements_total").increment(1);
        self.catalog.await_snapshot(|now| machines.intersection(now.moves.paused).is_empty()).await;
    }

    async fn lease(&self, machine: MachineId, snapshot: &Snapshot, leasing: Leasing) -> Result<Lease> {
        let Catalog { cluster, proxy, .. } = &*self.catalog;
        let home_marks = &snapshot.machines[machine].home_marks();
        let mut admission = Admission { cluster, proxy, epoch: snapshot.epoch, routines: ROUTINES_VERSION, home_marks };
        // It may have been paused, or been given another address, since the statement was routed.
        let latest = match self.catalog.version() == snapshot.version {
            true => None,
            false => Some(cold(|| self.catalog.unpaused(machine)).await),
        };
        let dialer = &latest.as_deref().unwrap_or(snapshot).machines[machine].dialer;
        if let (Leasing::Replicas(since), State::Idle) = (leasing, self.current.state)
            && let Some(lease) =
                cold(|| self.pools.lease_replica(machine, dialer, (since, snapshot.epoch), &self.settings)).await
        {
            return Ok(lease);
        }
        let may_know_more = leasing == Leasing::ForSet && self.current.state != State::Idle && !self.owns(machine);
        let wanted = Wanted { settings: &self.settings, coming: may_know_more.then_some(&self.current.coming_custom) };
        let lease = loop {
            match self.pools.lease(machine, dialer, &admission, wanted).await {
                // The machine has fenced some proxy since the statement was routed.
                Err(error) if error.code() == code::WRONG_STATE => {
                    admission.epoch = cold(|| self.catalog.epoch_after(admission.epoch, error)).await?;
                }
                lease => break lease?,
            }
        };
        if self.is_cut_off(snapshot) {
            lease.release();
            return Err(cut_off());
        }
        Ok(lease)
    }

    async fn grow(
        &mut self,
        wanted: MachineSet,
        mut missing: MachineSet,
        snapshot: &Snapshot,
        leasing: Leasing,
    ) -> Result<()> {
        // All that an unused member did is in the log, and keeping it would make two machines of one.
        self.dismiss(|member| member.access.is_none() && !wanted.contains(member.machine)).await;
        let mut permit = self.permit_for(missing).await?;
        let rejoining = missing;
        for own in self.own.iter_mut().filter(|own| rejoining.contains(own.machine)) {
            own.update_settings(&self.settings).await?;
            missing = missing.minus(MachineSet::only(own.machine));
        }
        let fresh = try_join_all(missing.iter().map(|machine| self.lease(machine, snapshot, leasing))).await?;
        let own: Vec<KeptConnection> = self.own.extract_if(.., |own| rejoining.contains(own.machine)).collect();
        for (machine, lease) in own.into_iter().map(|own| (own.machine, own.lease)).chain(missing.iter().zip(fresh)) {
            self.watch.iter().for_each(|watch| watch.joined(machine, lease.conn.pid));
            let permit = permit.take_if(|_| !self.owns(machine));
            let is_provisional = !lease.conn.custom.is_subset(&self.settings.custom) && !self.owns(machine);
            self.members.push(Member {
                permit,
                is_provisional,
                ..Member::new(machine, lease, snapshot, self.client_pid)
            });
            self.catch_up(self.members.len() - 1);
        }
        self.members.sort_by_key(|member| member.machine);
        self.watch_for_deadlocks();
        self.joined_with = (self.pool_mode == PoolMode::Session).then(|| Arc::clone(&self.settings));
        self.detach_pinned();
        Ok(())
    }

    /// Gets the right to these machines' connections. Gives a permit that is for the one pooled machine among them.
    async fn permit_for(&mut self, missing: MachineSet) -> Result<Option<OwnedSemaphorePermit>> {
        let pooled: MachineSet = missing.iter().filter(|&machine| !self.owns(machine)).collect();
        if self.permit.is_some() || pooled.is_empty() {
            return Ok(None);
        }
        match self.pools.permit(pooled, self.is_pinned() || !self.members.is_empty()).await? {
            Permit::OneMachine(permit) => Ok(Some(permit)),
            Permit::AllMachines(permit) => {
                self.permit = Some(permit);
                self.members.iter_mut().for_each(|member| member.permit = None);
                Ok(None)
            }
        }
    }

    fn watch_for_deadlocks(&mut self) {
        if self.members.len() > 1 && self.watch.is_none() {
            let since = *self.current.spread_at.get_or_insert_with(Instant::now);
            let watch = self.watch.insert(self.deadlocks.watch(since));
            self.members.iter().for_each(|member| watch.joined(member.machine, member.lease.conn.pid));
        }
    }

    /// Puts the member at this position into the transaction, ahead of its next request.
    fn catch_up(&mut self, at: usize) {
        let conn = &mut self.members[at].lease.conn;
        if self.current.state != State::Idle && self.current.view != View::Starting {
            conn.begin(&format!("BEGIN{}", self.current.modes));
            self.current.log.iter().for_each(|entry| entry.replay(conn));
            if self.current.has_statement_savepoint {
                conn.precede(&format!("SAVEPOINT {STATEMENT_SAVEPOINT}"));
            }
        }
    }

    pub async fn dismiss_unused(&mut self) {
        self.dismiss(|member| member.access.is_none()).await;
    }

    /// Rolls these members back and lets them go.
    async fn dismiss(&mut self, chosen: impl Fn(&Member) -> bool) {
        let chosen: MachineSet = self.members.iter().filter(|own| chosen(own)).map(|member| member.machine).collect();
        if !self.current.doubtful_custom.is_empty() {
            cold(|| custom::settle(self, Some(chosen))).await;
        }
        let mut leaving: Vec<Member> = self.members.extract_if(.., |member| chosen.contains(member.machine)).collect();
        if !leaving.is_empty() {
            // A watch can't forget a backend, and this one is about to serve someone else.
            self.watch = None;
        }
        self.current.kept_writable = self.current.kept_writable.intersection(self.machines());
        self.current.numbered.1 = self.current.numbered.1.intersection(self.machines());
        self.current.timekeeper.take_if(|keeper| leaving.iter().any(|member| member.machine == *keeper));
        self.watch_for_deadlocks();
        let own: MachineSet = leaving.iter().filter(|member| self.keeps(member)).map(|member| member.machine).collect();
        leaving.extract_if(.., |member| own.contains(member.machine)).for_each(|member| self.let_go(member));
        let kept = self.own.iter_mut().filter(|kept| own.contains(kept.machine)).map(|kept| &mut kept.lease);
        let leases = leaving.iter_mut().map(|member| &mut member.lease).chain(kept);
        let open = leases.map(|lease| &mut lease.conn).filter(|conn| !conn.is_clean());
        let _ = timeout(CLEAN_UP_LIMIT, join_all(open.map(|conn| conn.run("ROLLBACK")))).await;
        leaving.into_iter().for_each(|member| self.let_go(member));
    }

    fn keeps(&self, member: &Member) -> bool {
        self.owns(member.machine) && !member.is_provisional
    }

    fn let_go(&mut self, member: Member) {
        if member.access > Some(Access::Reads) || self.current.state != State::Idle {
            self.wrote_at = Instant::now();
        }
        if self.keeps(&member) { self.keep(member) } else { member.lease.release() }
    }

    /// Lets the members go. A connection that is still in a transaction is closed.
    pub fn release(&mut self) {
        (self.watch, self.current.timekeeper) = (None, None);
        while let Some(member) = self.members.pop() {
            self.let_go(member);
        }
        self.permit = None;
    }

    pub fn end(&mut self) {
        self.release();
        // An idle session keeps no room for members.
        (self.members, self.current, self.serial) = (Vec::new(), Current::default(), self.serial + 1);
    }

    pub async fn roll_back(&mut self) {
        self.dismiss(|_| true).await;
        self.end();
    }

    /// Has machines that join later run the statement too.
    pub fn record(&mut self, sql: String) {
        if self.current.state != State::Idle {
            self.current.log.push(Entry::Statement(sql));
        }
    }

    pub fn log_size(&self) -> usize {
        self.current
            .log
            .iter()
            .map(|(Entry::Savepoint(text) | Entry::Statement(text))| text.len() + size_of::<Entry>())
            .sum()
    }

    pub async fn cancel(&mut self) {
        let working = self.members.iter_mut().map(|member| &mut member.lease.conn).filter(|conn| conn.is_working());
        join_all(working.map(|conn| conn.cancel())).await;
    }

    /// Ends every request that is under way.
    pub async fn quiesce(&mut self) {
        // They run only short statements of our own, and a cancelled ROLLBACK would spoil them.
        for KeptConnection { lease, .. } in self.own.iter_mut().filter(|own| own.lease.conn.is_busy()) {
            if timeout(CLEAN_UP_LIMIT, lease.conn.drain()).await.is_err() {
                lease.conn.abandon();
            }
        }
        for attempt in 0..=CANCEL_ATTEMPTS {
            let drained = join_all(self.members.iter_mut().map(|member| member.lease.conn.drain()));
            if timeout(if attempt == 0 { GRACE } else { CANCEL_WAIT }, drained).await.is_ok() {
                return;
            }
            // A backend ignores a cancel that comes before it has read the request, so it is repeated.
            self.cancel().await;
        }
        self.abandon_busy();
    }

    fn abandon_busy(&mut self) {
        let busy = self.members.iter_mut().map(|member| &mut member.lease.conn).filter(|conn| conn.is_busy());
        busy.for_each(|conn| conn.abandon());
    }

    /// After an error. As in Postgres, what can no longer commit gives up its locks at once.
    pub async fn fail(&mut self) {
        self.quiesce().await;
        self.note_seen(false);
        self.current.has_statement_savepoint = false;
        if matches!(self.current.state, State::Idle | State::Implicit) {
            return self.roll_back().await;
        }
        self.current.state = State::Failed;
        self.abandon_start().await;
        self.dismiss(|member| member.lease.conn.is_opening()).await;
        let savepoint = self.current.log.iter().rev().find_map(Entry::savepoint).map(str::to_owned);
        if let Some(name) = savepoint.filter(|_| !self.current.savepoints_in_doubt)
            && let Ok(Ok(())) = timeout(CLEAN_UP_LIMIT, self.on_all("ROLLBACK TO SAVEPOINT", &name)).await
        {
            return;
        }
        self.abandon_busy();
        // With a machine's part lost, no savepoint can bring the transaction back.
        self.dismiss(|_| true).await;
        self.release();
        self.current.log.clear();
    }

    /// The detector ends its victim's wait with a cancel.
    pub fn blame_deadlock(&self, error: Error) -> Error {
        if error.code() != code::CANCELED || !self.is_deadlock_victim() {
            return error;
        }
        Error::new(code::DEADLOCK, "deadlock detected")
            .detail("Transactions on several machines were waiting for each other.")
    }

    pub fn unpreparable(&self) -> MachineSet {
        self.current.unpreparable
    }

    pub fn note_unpreparable(&mut self, machines: MachineSet) {
        self.current.unpreparable = self.current.unpreparable.union(machines);
    }

    pub fn rely_on(&mut self, machines: MachineSet) {
        self.current.relied_on = self.current.relied_on.union(machines);
    }
}
