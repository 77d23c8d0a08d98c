//! Transfers between accounts, and appends to lists, through two proxies, while shards move and a nemesis breaks things.
//!
//!     KEYWAY_BANK_SECONDS=600 KEYWAY_BANK_SEED=7 cargo test --test integration bank::money -- --nocapture
//!
//! The seed fixes the transfers and the faults, but not how they interleave. `KEYWAY_BANK_WITHOUT` switches a
//! mechanism off, to show that the checks notice: `gate`, `waiting`, `key-changes` or `giving-way`.

mod audit;
mod clients;
mod lists;
mod mover;
mod nemesis;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use futures::future::join_all;
use rand::SeedableRng;
use rand::rngs::StdRng;

use crate::fixtures::list;
use crate::support::*;
use audit::audit;
use clients::{History, Reading, Transfer};
use nemesis::Nemesis;

/// Many, so that a commit in doubt holds up few others.
const ACCOUNTS: i64 = 400;
const OPENING_BALANCE: i64 = 1000;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

async fn open_bank(builder: Builder) -> Cluster {
    let cluster = builder.start().await;
    cluster.sharded("accounts", "id", "id bigint PRIMARY KEY, balance bigint NOT NULL").await;
    // It has no unique key, so that an entry that was made twice shows.
    cluster.sharded("ledger", "account", "account bigint, transfer bigint, amount bigint").await;
    let accounts = list(1..=ACCOUNTS, |id| format!("({id}, {OPENING_BALANCE})"));
    run(&cluster.proxy().await, &format!("INSERT INTO accounts VALUES {accounts}")).await;
    cluster
}

#[tokio::test]
async fn money_is_never_lost_doubled_or_seen_in_flight() {
    let (seconds, seed) = (setting("KEYWAY_BANK_SECONDS", 15), setting("KEYWAY_BANK_SEED", 1));
    // On a busy computer a transfer can outlast the usual limit, and then no move would ever end.
    let builder = Cluster::builder().config("[moves]\nmax_hold = \"5s\"");
    let mut cluster = open_bank(builder.machines(Machines::private(3).await)).await;
    lists::create(&cluster).await;
    cluster.server.kill().await;
    let mut seeds = StdRng::seed_from_u64(seed);
    let mut nemesis = Nemesis::new(&cluster, StdRng::from_rng(&mut seeds)).await;
    let without = std::env::var("KEYWAY_BANK_WITHOUT").ok();
    without.iter().flat_map(|list| list.split(',')).for_each(|mechanism| nemesis.switch_off(mechanism));
    let (logins, history, open) = (nemesis.logins(), RefCell::new(History::default()), Cell::new(true));

    let tellers = logins.iter().cycle().take(6);
    let tellers = join_all(tellers.map(|login| clients::teller(login, StdRng::from_rng(&mut seeds), &history, &open)));
    let readers =
        logins.iter().flat_map(|login| Reading::ALL.map(|read| clients::reader(login, read, &history, &open)));
    let appends = RefCell::new(lists::History::without(without.as_deref()));
    let appending = Cell::new(true);
    let list_clients = logins.iter().flat_map(|login| [true, true, true, false, false].map(|writes| (login, writes)));
    let list_clients = join_all(
        list_clients
            .map(|(login, writes)| lists::client(login, writes, StdRng::from_rng(&mut seeds), &appends, &appending)),
    );
    let is_enough = || history.borrow().is_enough(seconds) && appends.borrow().count(Told::Committed) >= seconds;
    let moved = Cell::new(0);
    let moves = mover::keep_moving(&cluster, StdRng::from_rng(&mut seeds), &open, &moved);
    let faults = async {
        // A slow computer gets longer, so that the run means as much there.
        let (began, length) = (Instant::now(), Duration::from_secs(seconds));
        while began.elapsed() < length || without.is_none() && !(nemesis.has_done(seconds / 3) && is_enough()) {
            assert!(began.elapsed() < length + 2 * PATIENCE, "too little got through: {}", history.borrow());
            let fault = nemesis.strike_and_mend().await;
            println!("{:>8.1?} {:>7} transfers  {fault}", began.elapsed(), history.borrow().count(Told::Committed));
        }
        // Faults this frequent may have cut every move short, and under the whole load a busy computer finds no brief hold.
        appending.set(false);
        wait_until("a move is done", async || moved.get() > 0 || without.is_some()).await;
        open.set(false);
    };
    tokio::join!(tellers, join_all(readers), list_clients, moves, faults);

    let (history, appends) = (history.into_inner(), appends.into_inner());
    println!("seed {seed}, {seconds} s\n{nemesis}\n{history}\n{appends}\nmoves: {}", mover::outcomes(&cluster).await);
    cluster.wait_until_nothing_is_prepared().await;
    let faults = [lists::anomalies(&cluster, &appends).await, audit(&cluster, &history).await].concat();
    let mut kinds: BTreeMap<&str, usize> = BTreeMap::new();
    faults.iter().for_each(|fault| *kinds.entry(fault.split_once(':').map_or("money", |own| own.0)).or_default() += 1);
    assert!(faults.is_empty(), "{kinds:?}, such as {:#?}", &faults[..faults.len().min(20)]);
    let verified = cluster.command(&["verify"]).await;
    assert!(verified.status.success(), "{}", verified.output());
}

/// Leaves a transfer committed on its first machine and prepared on its second.
async fn half_a_transfer(cluster: &Cluster) -> (Transfer, tokio::task::JoinHandle<Told>) {
    let [_, from, to] = cluster.keys().await;
    let transfer = Transfer { id: 0, legs: vec![(from, -5), (to, 5)] };
    let (client, copy) = (cluster.proxy().await, transfer.clone());
    cluster.server.pauses.switch_off("recovery");
    cluster.server.pauses.arm("commit-decided");
    let told = tokio::spawn(async move { copy.in_a_block(&client).await });
    cluster.server.pauses.reached("commit-decided").await;
    (transfer, told)
}

#[tokio::test]
async fn without_the_gate_every_kind_of_read_is_caught_torn() {
    let cluster = open_bank(Cluster::builder()).await;
    cluster.server.pauses.switch_off("gate");
    cluster.server.pauses.switch_off("waiting");
    let (transfer, told) = half_a_transfer(&cluster).await;
    let mut history = History::default();
    for read in Reading::ALL {
        history.note_read(read, read.total(&cluster.proxy().await).await);
    }
    cluster.server.pauses.release("commit-decided");
    history.transfers.push((transfer, told.await.unwrap()));
    let torn = Reading::ALL.map(|read| format!("a read ({read:?}) was off by -5"));
    assert_eq!(audit(&cluster, &history).await, torn);
}

#[tokio::test]
async fn without_recovery_half_a_transfer_is_caught() {
    let mut cluster = open_bank(Cluster::builder()).await;
    let (transfer, told) = half_a_transfer(&cluster).await;
    cluster.server.restart().await;
    let mut history = History::default();
    history.transfers.push((transfer, told.await.unwrap()));
    let faults = audit(&cluster, &history).await;
    assert!(faults.len() == 2 && faults[0].contains("prepared") && faults[1].contains("half done"), "{faults:?}");

    cluster.server.pauses.switch_on("recovery");
    cluster.wait_until_nothing_is_prepared().await;
    assert_eq!(audit(&cluster, &history).await, [""; 0]);

    history.transfers[0].1 = Told::Failed;
    history.transfers.push((Transfer { id: 1, legs: vec![(1, -1), (2, 1)] }, Told::Committed));
    let faults = audit(&cluster, &history).await;
    assert_eq!(faults, ["transfer 0 failed, but is present", "transfer 1 was acknowledged, but is lost"]);
}
