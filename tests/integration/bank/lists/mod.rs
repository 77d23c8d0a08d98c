//! Transactions that append their ids to lists, and sessions that read the lists. Since a list records the order
//! of its writers, each read shows exactly which of them the session has seen.

mod anomalies;

use std::cell::{Cell, RefCell};
use std::fmt;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};
use tokio::time::sleep;
use tokio_postgres::{Client, Error};

pub use self::anomalies::anomalies;
use super::clients::{RETRY_AFTER, answered};
use crate::fixtures::list;
use crate::support::{Cluster, Login, Told, rows, run, wait_until};

/// Lists are used in groups, each in one way and only for a while, so that they stay short and much contended.
const GROUPS: i64 = 600;
const GROUP_SIZE: i64 = 3;
const LISTS: i64 = GROUPS * GROUP_SIZE;
const APPENDS_PER_ROUND: i64 = 150;

/// The ways to append that are safe on one Postgres.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Habit {
    /// These three read each list, and write it back longer.
    UnderRowLock,
    UnderAdvisoryLock,
    AtRepeatableRead,
    SortedUpsert,
    /// The row gets another key each time, and is found by its name.
    ChangingKey,
}

const HABITS: [Habit; 5] =
    [Habit::UnderRowLock, Habit::UnderAdvisoryLock, Habit::AtRepeatableRead, Habit::SortedUpsert, Habit::ChangingKey];

#[derive(Clone, Copy)]
struct Group(i64);

/// What a session was told, in order.
pub enum Event {
    /// Lists that must be of one moment: each name with its items.
    Read {
        asked: Vec<i64>,
        rows: Vec<(i64, Vec<i64>)>,
    },
    Committed(i64),
    Deadlock,
}

#[derive(Default)]
pub struct History {
    /// By id: the lists that it appends to, and how it ended.
    pub appends: Vec<(Vec<i64>, Told)>,
    pub sessions: Vec<Vec<Event>>,
    /// All clients keep to this one.
    only: Option<Habit>,
}

impl History {
    /// A run without a mechanism is short, so it crowds all clients into a habit that needs it.
    pub fn without(mechanism: Option<&str>) -> Self {
        let only = mechanism.map(|mechanism| match mechanism {
            _ if mechanism.starts_with("key-changes") => Habit::ChangingKey,
            "giving-way" => Habit::SortedUpsert,
            _ => Habit::UnderRowLock,
        });
        Self { only, ..Self::default() }
    }

    pub fn count(&self, wanted: Told) -> u64 {
        self.appends.iter().filter(|(_, told)| *told == wanted).count() as u64
    }

    fn group(&self, random: &mut StdRng) -> Group {
        let per_round = if self.only.is_some() { APPENDS_PER_ROUND / 10 } else { APPENDS_PER_ROUND };
        let (round, width) = (self.appends.len() as i64 / per_round, HABITS.len() as i64);
        Group((round * width + self.only.map_or_else(|| random.random_range(0..width), |habit| habit as i64)) % GROUPS)
    }
}

impl fmt::Display for History {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [committed, failed, unknown] = [Told::Committed, Told::Failed, Told::Unknown].map(|told| self.count(told));
        let reads = self.sessions.iter().flatten().filter(|event| matches!(event, Event::Read { .. })).count();
        write!(f, "appends: {committed} acknowledged, {failed} failed, {unknown} unknown; {reads} reads of lists")
    }
}

impl Group {
    fn habit(self) -> Habit {
        HABITS[self.0 as usize % HABITS.len()]
    }

    fn names(self) -> Vec<i64> {
        (self.0 * GROUP_SIZE..).take(GROUP_SIZE as usize).collect()
    }

    fn condition(self, names: &[i64]) -> String {
        let column = if self.habit() == Habit::ChangingKey { "name" } else { "key" };
        format!("{column} IN ({})", list(names, i64::to_string))
    }
}

pub async fn create(cluster: &Cluster) {
    cluster.sharded("lists", "key", "key bigint PRIMARY KEY, name bigint, items bigint[]").await;
    cluster.sharded("guards", "id", "id bigint PRIMARY KEY").await;
    let fill = format!(
        "CREATE INDEX ON lists (name);
         INSERT INTO lists SELECT n, n, '{{}}' FROM generate_series(0, {LISTS} - 1) n;
         INSERT INTO guards SELECT generate_series(0, {GROUPS} - 1)"
    );
    run(&cluster.proxy().await, &fill).await;
}

struct Session<'a> {
    client: Client,
    history: &'a RefCell<History>,
    number: usize,
}

impl<'a> Session<'a> {
    fn open(client: Client, history: &'a RefCell<History>) -> Self {
        history.borrow_mut().sessions.push(Vec::new());
        Self { client, history, number: history.borrow().sessions.len() - 1 }
    }

    fn note(&self, event: Event) {
        self.history.borrow_mut().sessions[self.number].push(event);
    }

    async fn rows(&self, sql: &str) -> Result<Vec<(i64, Vec<i64>)>, Error> {
        Ok(self.client.query_typed(sql, &[]).await?.iter().map(|row| (row.get(0), row.get(1))).collect())
    }

    async fn lists(&self, group: Group, names: &[i64]) -> Result<Vec<(i64, Vec<i64>)>, Error> {
        self.rows(&format!("SELECT name, items FROM lists WHERE {}", group.condition(names))).await
    }

    /// Does all but commit.
    async fn append(&self, id: i64, group: Group, names: &[i64], random: &mut StdRng) -> Result<(), Error> {
        let begin = match group.habit() {
            Habit::UnderRowLock => format!("BEGIN; SELECT FROM guards WHERE id = {} FOR UPDATE", group.0),
            Habit::UnderAdvisoryLock => format!("BEGIN; SELECT pg_advisory_xact_lock({})", group.0),
            Habit::AtRepeatableRead => "BEGIN ISOLATION LEVEL REPEATABLE READ".to_owned(),
            Habit::ChangingKey => "BEGIN".to_owned(),
            Habit::SortedUpsert => format!(
                "BEGIN; INSERT INTO lists VALUES {} ON CONFLICT (key) DO UPDATE SET items = lists.items || excluded.items",
                list(names, |name| format!("({name}, {name}, '{{{id}}}')"))
            ),
        };
        self.client.batch_execute(&begin).await?;
        for &name in names.iter().filter(|_| group.habit() != Habit::SortedUpsert) {
            let change = if self.history.borrow().only == Some(Habit::ChangingKey) && random.random() {
                format!("items = items || {id}::bigint")
            } else if group.habit() == Habit::ChangingKey {
                format!("items = items || {id}::bigint, key = {}", name + LISTS * random.random_range(0..1000))
            } else {
                let rows = self.lists(group, &[name]).await?;
                let items = list(rows.iter().flat_map(|(_, items)| items).chain([&id]), i64::to_string);
                self.note(Event::Read { asked: vec![name], rows });
                format!("items = '{{{items}}}'")
            };
            self.client.batch_execute(&format!("UPDATE lists SET {change} WHERE {}", group.condition(&[name]))).await?;
        }
        Ok(())
    }

    async fn write(&self, random: &mut StdRng) -> bool {
        let group = self.history.borrow().group(random);
        let mut names = group.names();
        if random.random() {
            names.remove(random.random_range(0..names.len()));
        }
        self.write_to(group, names, random).await
    }

    async fn write_to(&self, group: Group, names: Vec<i64>, random: &mut StdRng) -> bool {
        let id = self.history.borrow().appends.len();
        self.history.borrow_mut().appends.push((names.clone(), Told::Unknown));
        let told = match self.append(id as i64, group, &names, random).await {
            Ok(()) => Told::by(&self.client.batch_execute("COMMIT").await),
            Err(error) => {
                if error.code().is_some_and(|state| state.code() == "40P01") {
                    self.note(Event::Deadlock);
                }
                let _ = self.client.batch_execute("ROLLBACK").await;
                Told::Failed
            }
        };
        self.history.borrow_mut().appends[id].1 = told;
        if told == Told::Committed {
            self.note(Event::Committed(id as i64));
        }
        told == Told::Committed
    }

    async fn read(&self, random: &mut StdRng) -> Result<(), Error> {
        let group = self.history.borrow().group(random);
        let mut asked = group.names();
        asked.shuffle(random);
        let (first, rest) = (group.condition(&asked[..1]), group.condition(&asked[1..]));
        // A LIMIT on one side has the two sides read in separate steps.
        let in_steps = format!(
            "SELECT name, items FROM lists WHERE {first} UNION (SELECT name, items FROM lists WHERE {rest} LIMIT 9)"
        );
        let rows = match *["one by one", "at once", "in steps", "in steps in a block", "in a snapshot"]
            .choose(random)
            .unwrap()
        {
            "one by one" => {
                for name in asked {
                    self.note(Event::Read { asked: vec![name], rows: self.lists(group, &[name]).await? });
                }
                return Ok(());
            }
            "at once" => self.lists(group, &asked).await?,
            "in steps" => self.rows(&in_steps).await?,
            "in steps in a block" => {
                self.client.batch_execute("BEGIN").await?;
                self.rows(&in_steps).await?
            }
            _ => {
                self.client.batch_execute("BEGIN ISOLATION LEVEL REPEATABLE READ").await?;
                [self.lists(group, &asked[..1]).await?, self.lists(group, &asked[1..]).await?].concat()
            }
        };
        self.note(Event::Read { asked, rows });
        Ok(())
    }
}

pub async fn client(login: &Login, writes: bool, mut random: StdRng, history: &RefCell<History>, open: &Cell<bool>) {
    while open.get() {
        if let Ok(client) = answered("a login", login.try_connect()).await {
            let session = Session::open(client, history);
            while open.get() && !session.client.is_closed() {
                let has_worked = if writes {
                    answered("an append", session.write(&mut random)).await
                } else {
                    let outcome = answered("a read of lists", session.read(&mut random)).await;
                    let _ = session.client.batch_execute("ROLLBACK").await;
                    outcome.is_ok()
                };
                sleep(if has_worked { Duration::from_millis(10) } else { RETRY_AFTER }).await;
            }
        }
        sleep(RETRY_AFTER).await;
    }
}

/// The first of two appends loses its lock in the middle of its commit. Random faults seldom hit that moment.
async fn lose_a_lock(cluster: &Cluster) -> Vec<String> {
    create(cluster).await;
    let (history, other, home) =
        (RefCell::<History>::default(), cluster.another_proxy(&[]).await, cluster.machine(0).await);
    let at_home = rows(&home, "SELECT name FROM lists").await;
    let is_away = |group: &Group| !group.names().iter().any(|name| at_home.contains(&name.to_string()));
    let group = (0..GROUPS).map(Group).find(|own| own.habit() == Habit::UnderAdvisoryLock && is_away(own)).unwrap();
    let append = async |client: Client| {
        let session = Session::open(client, &history);
        session.write_to(group, group.names(), &mut StdRng::seed_from_u64(1)).await
    };
    let pauses = &cluster.server.pauses;
    pauses.arm("commit-begun");
    let overtake = async {
        pauses.reached("commit-begun").await;
        let holders = "FROM pg_locks JOIN pg_database d ON d.oid = database AND datname = current_database() \
            WHERE locktype = 'advisory'";
        run(&home, &format!("SELECT pg_terminate_backend(pid, 10000) {holders}")).await;
        let release = async {
            wait_until("the second has read", async || {
                history.borrow().sessions.get(1).is_some_and(|own| !own.is_empty())
            })
            .await;
            pauses.release("commit-begun");
        };
        tokio::join!(append(other.login().connect().await), release);
    };
    tokio::join!(append(cluster.proxy().await), overtake);
    anomalies(cluster, &history.into_inner()).await
}

#[tokio::test]
async fn without_lock_holders_in_the_commit_a_lost_update_is_caught() {
    assert_eq!(lose_a_lock(&Cluster::new().await).await, [""; 0]);
    let cluster = Cluster::new().await;
    cluster.server.pauses.switch_off("lock-holders");
    let found = lose_a_lock(&cluster).await;
    assert!(found.iter().any(|anomaly| anomaly.starts_with("lost update")), "{found:?}");
}
