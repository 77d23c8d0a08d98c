//! Reading snapshots, and noticing when a new one is due.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use futures::future::join_all;
use tokio::time::{sleep, timeout};
use tokio_postgres::types::Type;
use tokio_postgres::{Client, Row};
use tracing::{debug, info, warn};

use super::awaited::AWAITED;
use super::control::{Lease, Link};
use super::members::{ENTRIES, Machine, Members, Standing, share_home_marks};
use super::moving::{MOVES, Moves, Stored};
use super::peers::naming_sql;
use super::snapshot::{Layout, Snapshot, Stamp, UserTypes};
use super::{CONTROL_LIMIT, Catalog, migrations, parse, roles};
use crate::error::{Error, Result, code};
use crate::placement::schema::{Objects, Schema};
use crate::placement::{SHARDS, ShardMap};
use crate::sql::quote;

const POLL: Duration = Duration::from_secs(1);

/// The pause after a notification before looking again at machines that had yet to commit.
const CATCH_UP: Duration = Duration::from_millis(20);

/// How long a machine other than home may hold up a refresh.
const TYPES_LIMIT: Duration = Duration::from_secs(2);

/// In place of the version while the schema has changed and can't be read. No snapshot has it.
const OUTDATED: u64 = 0;

const STAMP: &str = "epoch, revision, keyway.schema_version()";

impl Catalog {
    /// Makes the current snapshot at least as new as all that had committed before the call.
    pub async fn refresh(&self) -> Result<()> {
        self.refresh_as_needed(false).await
    }

    /// Also notices what has changed about the roles without any DDL through a proxy.
    pub(super) async fn refresh_with_roles(&self) -> Result<()> {
        self.refresh_as_needed(true).await
    }

    async fn refresh_as_needed(&self, reads_roles: bool) -> Result<()> {
        let _turn = self.refreshing.lock().await;
        let current = self.snapshot();
        let (home, row) = match read_home(current.home()).await {
            Err(error) => read_home(&self.members.next_home(current.home()).await?.ok_or(error)?).await?,
            read => read?,
        };
        let stamp = read_stamp(&row)?;
        self.awaited.replace(parse(row.try_get(3)?)?);
        // A new epoch may be a hold, which must not wait for a machine that is down.
        let types_moved = stamp == current.stamp && join_all(lagging(&current).map(has_moved)).await.contains(&true);
        let roles_changed =
            reads_roles && stamp == current.stamp && roles::read(&self.members, &home).await? != *current.roles;
        if stamp == current.stamp && !types_moved && !roles_changed {
            return Ok(());
        }
        let snapshot = match stamp.has_same_schema(&current.stamp) && !types_moved && !roles_changed {
            true => match layout(&self.members, &self.proxy, &home, Some(&current), "NULL").await?.0 {
                layout
                    if layout.stamp.has_same_schema(&current.stamp)
                        && layout.machines.len() == current.machines.len() =>
                {
                    current.with_layout(layout)
                }
                _ => load(&self.members, &self.proxy, &home, Some(&current), reads_roles).await?,
            },
            false => load(&self.members, &self.proxy, &home, Some(&current), reads_roles).await.inspect_err(|_| {
                if !stamp.has_same_schema(&current.stamp) {
                    self.version.store(OUTDATED, Ordering::Release);
                }
            })?,
        };
        if snapshot.moves.first_epoch != current.moves.first_epoch {
            warn!("this proxy was silent during a move or DDL, and has been cut off; its older statements will fail");
            self.evicted_at.store(snapshot.version, Ordering::Release);
        }
        let (version, holds_all) = (snapshot.version, snapshot.moves.hold_all());
        // In this order, whoever sees the new version gets the new snapshot, and no session slips past a hold.
        self.is_held.fetch_or(holds_all, Ordering::AcqRel);
        self.current.store(Arc::new(snapshot));
        self.version.store(version, Ordering::Release);
        self.is_held.store(holds_all, Ordering::Release);
        self.swapped.send_replace(());
        self.news.notify_one();
        Ok(())
    }

    /// The current snapshot, unless that is known to be of an earlier schema for longer than `patience`.
    pub async fn usable_snapshot(&self, patience: Duration) -> Result<Arc<Snapshot>> {
        if self.version() == OUTDATED
            && timeout(patience, self.changes().wait_for(|()| self.version() != OUTDATED)).await.is_err()
        {
            return Err(Error::new(
                code::LOCK_NOT_AVAILABLE,
                "the schema has changed, and this proxy can't read it yet",
            )
            .hint("Look on home for a long exclusive lock on a table that a view reads."));
        }
        Ok(self.snapshot())
    }

    /// A newer epoch than one which a machine has refused; else its refusal.
    pub async fn epoch_after(&self, refused: i64, refusal: Error) -> Result<i64> {
        if self.snapshot().epoch <= refused {
            let _ = timeout(TYPES_LIMIT, self.refresh()).await;
        }
        Some(self.snapshot().epoch).filter(|&epoch| epoch > refused).ok_or(refusal)
    }

    /// Gives the work of keeping the snapshot current for ever. While home is down the last one stays in
    /// use. Once this returns, the other proxies' changes to the schema wait for this one.
    pub async fn watch(self: Arc<Self>) -> Result<impl Future<Output = ()>> {
        let listener = self.listen().await?;
        self.refresh().await?;
        let machines: Vec<Machine> = self.snapshot().present().cloned().collect();
        Ok(async move {
            tokio::join!(
                self.follow_home(listener),
                self.sync_latecomers(),
                join_all(machines.iter().map(renew_guards)),
                self.report_for_ever(),
                self.feed_listeners(),
                self.release_notifications(),
                super::health::watch_machines(&self)
            );
        })
    }

    async fn follow_home(&self, listener: Link) {
        let (mut listener, mut name) = (Some(listener), String::new());
        let (mut failing, mut shared, mut followed) = (false, OUTDATED, self.snapshot().home().id);
        let (mut pause, mut roles_read_at) = (POLL, Instant::now());
        loop {
            let home = self.snapshot().home().id;
            if std::mem::replace(&mut followed, home) != home || listener.as_ref().is_none_or(|link| link.is_closed()) {
                (listener, name) = (self.listen().await.ok(), String::new());
                // Home may have restarted.
                shared = OUTDATED;
            }
            let before = self.version();
            let reads_roles = roles_read_at.elapsed() >= POLL / 2;
            if reads_roles {
                roles_read_at = Instant::now();
            }
            let outcome = self.refresh_as_needed(reads_roles).await;
            match &outcome {
                Err(error) if !failing => warn!("cannot read the catalog; keeping the last copy: {}", error.message()),
                Ok(()) if failing => info!("the catalog can be read again"),
                _ => {}
            }
            failing = outcome.is_err();
            let snapshot = self.snapshot();
            if !failing && std::mem::replace(&mut shared, snapshot.version) != snapshot.version {
                tokio::spawn(async move { share_home_marks(snapshot.home(), &snapshot.machines).await });
            }
            if let Some(link) = listener.as_ref().filter(|_| name != naming_sql(self)) {
                name = naming_sql(self);
                link.close_at(Some(tokio::time::Instant::now() + CONTROL_LIMIT));
                let _ = link.batch_execute(&name).await;
                link.close_at(None);
            }
            let catching_up = self.version() != before && lagging(&self.snapshot()).next().is_some();
            if self.snapshot().home().id != followed {
                continue;
            }
            pause = if catching_up || self.is_held() { CATCH_UP } else { POLL.min(pause * 2) };
            match &listener {
                Some(link) => {
                    if timeout(pause, link.wake.notified()).await.is_ok() {
                        self.notified.send_replace(());
                    }
                }
                None => sleep(pause).await,
            }
        }
    }

    async fn listen(&self) -> Result<Link> {
        let link = self.snapshot().home().connect(CONTROL_LIMIT).await?;
        link.batch_execute(&format!("LISTEN keyway_catalog; {}", naming_sql(self))).await?;
        link.close_at(None);
        Ok(link)
    }

    async fn sync_latecomers(&self) {
        let mut waiting = std::mem::take(&mut *self.unsynced.lock());
        while !waiting.is_empty() {
            sleep(POLL).await;
            let admins = self.admins.lock().clone();
            let mut outcomes =
                join_all(waiting.iter().map(|machine| super::sync_latecomer(machine, &admins))).await.into_iter();
            waiting.retain(|machine| {
                let failure = outcomes.next().and_then(Result::err);
                match &failure {
                    Some(error) if super::is_outage(error) => {}
                    Some(error) => warn!(machine = machine.dialer.name, "cannot use a machine: {error}"),
                    None => info!(machine = machine.dialer.name, "a machine is back"),
                }
                failure.is_some()
            });
        }
    }
}

async fn read_home(home: &Machine) -> Result<(Lease, Row)> {
    let client = home.control(CONTROL_LIMIT).await?;
    let row = client.query_typed_one(&format!("SELECT {STAMP}, {AWAITED} FROM keyway.cluster"), &[]).await?;
    Ok((client, row))
}

/// The machines whose types were read before they had committed all that home had.
fn lagging(snapshot: &Snapshot) -> impl Iterator<Item = (&Machine, Option<i64>)> {
    snapshot.type_versions().filter(|(_, seen)| *seen < Some(snapshot.stamp.schema_version))
}

async fn has_moved((machine, seen): (&Machine, Option<i64>)) -> bool {
    let Ok(client) = machine.control(TYPES_LIMIT).await else { return false };
    let row = client.query_typed_one("SELECT keyway.schema_version()", &[]).await;
    row.and_then(|row| row.try_get(0)).is_ok_and(|version| Some(version) != seen)
}

fn read_stamp(row: &Row) -> Result<Stamp> {
    Ok(Stamp { epoch: row.try_get(0)?, revision: row.try_get(1)?, schema_version: row.try_get(2)? })
}

pub(super) async fn load(
    members: &Members,
    proxy: &str,
    home: &Client,
    previous: Option<&Snapshot>,
    reads_roles: bool,
) -> Result<Snapshot> {
    // A new home has other OIDs, and may be of another version.
    let home_id: i32 = home.query_typed_one("SELECT machine_id FROM keyway.identity", &[]).await?.try_get(0)?;
    let (known, describe) = match previous.filter(|own| own.home().id == home_id) {
        // Marks don't count revisions.
        Some(Snapshot { schema, stamp, .. }) => {
            let mark = format!("CASE revision WHEN {} THEN {} END", stamp.revision, quote::literal(&schema.mark));
            (Arc::clone(schema), format!("keyway.describe({mark}, '{}')", schema.partition_samples()))
        }
        None => {
            let row = home.query_typed_one("SELECT keyway.describe_builtin()", &[]).await?;
            let builtin = Arc::new(parse::<Objects>(row.try_get(0)?)?.into());
            (Arc::new(Schema::new(Objects::default(), builtin)), "keyway.describe()".to_owned())
        }
    };
    let (layout, described) = layout(members, proxy, home, previous, &describe).await?;
    let objects: Objects = parse(&described.unwrap_or_default())?;
    // A change to a role has no scope.
    let same_roles = previous.filter(|_| objects.scope.is_some() && !reads_roles).map(|own| Arc::clone(&own.roles));
    let schema = known.updated(objects);

    // Home's OIDs need no translation.
    let types_of = async |(at, machine)| {
        if at == layout.map.home { Arc::default() } else { latest_types(machine, previous).await }
    };
    let types = join_all(layout.machines.iter().enumerate().map(types_of)).await;
    let roles = match same_roles {
        Some(roles) => roles,
        None => Arc::new(roles::read(members, home).await?),
    };
    Ok(Snapshot::new(layout, schema, types, roles))
}

/// Also gives the value of `extra`. It is one statement, so nothing in it is older than the stamp,
/// and a proxy can't learn the epoch of its eviction without learning of the eviction.
async fn layout(
    members: &Members,
    proxy: &str,
    home: &Client,
    previous: Option<&Snapshot>,
    extra: &str,
) -> Result<(Layout, Option<String>)> {
    let query = format!(
        "SELECT {STAMP}, ({ENTRIES}), ARRAY(SELECT machine_id FROM keyway.shard ORDER BY number), {MOVES}, {extra}::text,
                (SELECT id FROM keyway.machine WHERE is_home) FROM keyway.cluster"
    );
    let (row, stored) = loop {
        let row = home.query_typed_one(&query, &[(&proxy, Type::TEXT)]).await?;
        let stored: Stored = parse(row.try_get(5)?)?;
        if stored.first_epoch.is_some() {
            break (row, stored);
        }
        // Registered before it reads, a proxy either sees a barrier or is waited for by it.
        home.query_typed("SELECT keyway.register_proxy($1)", &[(&proxy, Type::TEXT)]).await?;
    };
    let machines = members.resolve(parse(row.try_get(3)?)?)?;
    let position = |id: i32| machines.iter().position(|machine| machine.id == id);
    let map = ShardMap::new(row.try_get::<_, Vec<i32>>(4)?.into_iter().map_while(position), machines.len())?;
    let mut map = map.without((0..machines.len()).filter(|&at| machines[at].standing != Standing::Member).collect());
    map.home = position(row.try_get(7)?).ok_or_else(|| Error::internal("the catalog lists no home"))?;
    let stamp = read_stamp(&row)?;
    let flipped_at = match previous {
        Some(previous) => (previous.map.owners().zip(map.owners()).zip(&*previous.moves.flipped_at))
            .map(|((before, now), &earlier)| if before == now { earlier } else { stamp.epoch })
            .collect(),
        None => [0; SHARDS].into(),
    };
    let moves = Moves::new(stored, &machines, flipped_at)?;
    Ok((Layout { stamp, map, moves, machines }, row.try_get(6)?))
}

async fn latest_types(machine: &Machine, previous: Option<&Snapshot>) -> Arc<UserTypes> {
    if machine.standing == Standing::Gone {
        return Arc::default();
    }
    let mut all = previous.into_iter().flat_map(|previous| previous.machines.iter().zip(&previous.types));
    let known = all.find(|(other, _)| other.id == machine.id).map(|(_, types)| Arc::clone(types)).unwrap_or_default();
    read_types(machine, &known).await.map(Arc::new).unwrap_or_else(|error| {
        debug!(machine = machine.dialer.name, "keeping a machine's last known types: {}", error.message());
        known
    })
}

async fn read_types(machine: &Machine, known: &UserTypes) -> Result<UserTypes> {
    let client = machine.control(TYPES_LIMIT).await?;
    let query = "SELECT keyway.schema_version(), keyway.user_types($1)";
    let row = client.query_typed_one(query, &[(&known.mark, Type::TEXT)]).await?;
    known.updated(row.try_get(1)?, Some(row.try_get(0)?))
}

/// Finishes what an upgrade had to leave while the user's tables were locked.
async fn renew_guards(machine: &Machine) {
    let attempt = async || -> Result<bool> {
        let client = machine.control(CONTROL_LIMIT).await?;
        Ok(client.query_typed_one("SELECT keyway.try_renewing_guards()", &[]).await?.try_get(0)?)
    };
    while !attempt().await.unwrap_or(false) {
        sleep(migrations::RETRY_AFTER).await;
    }
}
