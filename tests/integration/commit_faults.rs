//! Each fault at each step of a commit with three writers.
//!
//! One proxy holds a commit at every pause point, so a single fault hits them all. Its own recovery is
//! off meanwhile, so that it doesn't settle them first.

use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use tokio::task::JoinHandle;

use crate::support::*;

/// The first of each decides.
const WRITERS: [[usize; 3]; 2] = [[0, 1, 2], [1, 2, 3]];

/// A machine ends a decider that has waited this long, which on a slow computer it may.
const DECIDER_IDLE_LIMIT: Duration = Duration::from_secs(8);

struct Stage {
    cluster: Cluster,
    keys: [i64; 4],
}

struct Commit {
    mark: String,
    point: &'static str,
    writers: Vec<usize>,
    began: Instant,
    answer: JoinHandle<Result<(), tokio_postgres::Error>>,
}

impl Commit {
    fn is_decided(&self) -> bool {
        ["commit-decided", "commit-finished"].contains(&self.point)
    }

    async fn told(&mut self) -> Told {
        let answer = tokio::time::timeout(PATIENCE, &mut self.answer).await;
        Told::by(&answer.unwrap_or_else(|_| panic!("{}: no answer", self.mark)).unwrap())
    }

    async fn assert_told(&mut self, expected: Told) {
        assert_eq!(self.told().await, expected, "{}", self.mark);
    }
}

impl Stage {
    async fn new(builder: Builder) -> Self {
        let cluster = builder.setting("threads = 1").config("[pool]\nsize = 12").start().await;
        cluster.sharded("marks", "key", "key bigint, mark text").await;
        cluster.server.pauses.switch_off("recovery");
        Self { keys: cluster.keys().await, cluster }
    }

    async fn commit(&self, proxy: &Proxy, case: &str, point: &'static str, writers: &[usize]) -> Commit {
        let mark = format!("{case}, at {point}, writers {writers:?}");
        let client = proxy.login().connect().await;
        // It would otherwise wait for the commits that are held already.
        run(&client, "BEGIN; SET LOCAL keyway.consistent_reads = off").await;
        for &writer in writers {
            run(&client, &format!("INSERT INTO marks VALUES ({}, '{mark}')", self.keys[writer])).await;
        }
        proxy.pauses.arm(point);
        let began = Instant::now();
        let answer = tokio::spawn(async move { client.batch_execute("COMMIT").await });
        proxy.pauses.reached(point).await;
        Commit { mark, point, writers: writers.to_vec(), began, answer }
    }

    /// The last point is filled first, so that each commit passes those before its own.
    async fn commit_at_every_point(&self, proxy: &Proxy, case: &str) -> Vec<Commit> {
        let mut commits = Vec::new();
        for point in COMMIT_POINTS.into_iter().rev() {
            for writers in WRITERS {
                commits.push(self.commit(proxy, case, point, &writers).await);
            }
        }
        commits
    }

    /// Each commit, and whether its rows must exist.
    async fn assert_settled(&self, expected: &[(Commit, bool)]) {
        self.cluster.wait_until_nothing_is_prepared().await;
        for index in 0..4 {
            let present = expected.iter().filter(|(commit, present)| *present && commit.writers.contains(&index));
            let mut marks: Vec<&str> = present.map(|(commit, _)| commit.mark.as_str()).collect();
            marks.sort_unstable();
            let query = "SELECT mark FROM marks ORDER BY mark COLLATE \"C\"";
            assert_eq!(rows(&self.cluster.machine(index).await, query).await, marks, "on machine {index}");
        }
    }
}

fn release_all(proxy: &Proxy) {
    COMMIT_POINTS.into_iter().for_each(|point| proxy.pauses.release(point));
}

#[tokio::test]
async fn a_killed_proxy_leaves_all_or_nothing() {
    let mut stage = Stage::new(Cluster::builder()).await;
    let commits = stage.commit_at_every_point(&stage.cluster.server, "killed").await;
    stage.cluster.server.kill().await;
    let mut expected = Vec::new();
    for mut commit in commits {
        commit.assert_told(Told::Unknown).await;
        let present = commit.is_decided();
        expected.push((commit, present));
    }

    // Two commits at each of two points have prepared on all their writers but the first.
    let status = stage.cluster.command(&["status", "--json"]).await.json();
    let in_doubt = status["in_doubt"].as_array().unwrap();
    let machines: Vec<&str> = in_doubt.iter().map(|prepared| prepared["machine"].as_str().unwrap()).collect();
    assert_eq!(machines, ["m2", "m2", "m3", "m3", "m3", "m3", "m4", "m4"]);
    let text = stage.cluster.command(&["status"]).await.stdout;
    assert!(text.contains("IN DOUBT") && text.contains(in_doubt[0]["name"].as_str().unwrap()), "{text}");

    let _other = stage.cluster.another_proxy(&[]).await;
    stage.assert_settled(&expected).await;
    assert!(stage.cluster.command(&["status"]).await.stdout.contains("No transactions in doubt"));
}

#[tokio::test]
async fn a_paused_proxy_wakes_to_what_another_has_settled() {
    let mut stage = Stage::new(Cluster::builder()).await;
    let commits = stage.commit_at_every_point(&stage.cluster.server, "paused").await;
    stage.cluster.server.process.signal(Signal::SIGSTOP);
    let _other = stage.cluster.another_proxy(&[]).await;
    stage.cluster.wait_until_nothing_is_prepared().await;
    release_all(&stage.cluster.server);
    stage.cluster.server.process.signal(Signal::SIGCONT);
    let mut expected = Vec::new();
    for mut commit in commits {
        let told = commit.told().await;
        match commit.point {
            _ if commit.is_decided() => assert_eq!(told, Told::Committed, "{}", commit.mark),
            "commit-prepared" => assert_ne!(told, Told::Committed, "{}", commit.mark),
            // Nothing was prepared, so it may go on.
            _ => assert_ne!(told, Told::Unknown, "{}", commit.mark),
        }
        expected.push((commit, told == Told::Committed));
    }
    stage.assert_settled(&expected).await;
}

#[tokio::test]
async fn a_crashed_participant_leaves_all_or_nothing() {
    let stage = Stage::new(Cluster::builder().machines(Machines::private(4).await)).await;
    // One proxy goes on while the machine is down, the other once it is back.
    let (hasty, patient) = (&stage.cluster.server, &stage.cluster.another_proxy(&[]).await);
    patient.pauses.switch_off("recovery");
    let mut expected = Vec::new();
    for victim in 0..4 {
        let (down, back) = (format!("{victim} down"), format!("{victim} back"));
        let (while_down, once_back) =
            tokio::join!(stage.commit_at_every_point(hasty, &down), stage.commit_at_every_point(patient, &back));
        stage.cluster.machines.crash(victim).await;
        for (proxy, commits, is_down) in [(hasty, while_down, true), (patient, once_back, false)] {
            if !is_down {
                stage.cluster.machines.start(victim).await;
            }
            release_all(proxy);
            for mut commit in commits {
                let (told, is_decider) = (commit.told().await, victim == commit.writers[0]);
                let is_spared = !commit.writers.contains(&victim) || (commit.point == "commit-prepared" && !is_decider);
                let allowed: &[Told] = match is_spared {
                    _ if commit.is_decided() => &[Told::Committed],
                    true if commit.began.elapsed() < DECIDER_IDLE_LIMIT => &[Told::Committed],
                    true => &[Told::Committed, Told::Failed],
                    false if is_decider && is_down => &[Told::Failed, Told::Unknown],
                    false => &[Told::Failed],
                };
                assert!(allowed.contains(&told), "{}: {told:?}", commit.mark);
                expected.push((commit, told == Told::Committed));
            }
        }
    }
    hasty.pauses.switch_on("recovery");
    patient.pauses.switch_on("recovery");
    stage.assert_settled(&expected).await;
}

#[tokio::test]
async fn a_client_hears_what_can_be_known_of_a_commit_whose_reply_was_lost() {
    let stage = Stage::new(Cluster::builder()).await;
    let (proxy, relays) = stage.cluster.relayed_proxy().await;
    proxy.pauses.switch_off("recovery");
    let (relay, decider) = (&relays[1], stage.cluster.machine(1).await);
    let arrived = async |mark: &str| {
        eventually(&decider, &format!("SELECT count(*) FROM marks WHERE mark = '{mark}'"), "1").await;
    };
    let mut expected = Vec::new();
    for (case, told) in [("reachable", Told::Committed), ("unreachable", Told::Unknown)] {
        let mut commit = stage.commit(&proxy, case, "commit-prepared", &WRITERS[1]).await;
        relay.hold_replies();
        proxy.pauses.release(commit.point);
        arrived(&commit.mark).await;
        if told == Told::Unknown {
            relay.refuse();
        } else {
            relay.cut_pooled();
            relay.heal();
        }
        commit.assert_told(told).await;
        relay.heal();
        expected.push((commit, true));
    }
    proxy.pauses.switch_on("recovery");
    stage.assert_settled(&expected).await;

    // On one machine there is no decision to ask for.
    let client = proxy.login().connect().await;
    let insert = |mark: &str| format!("INSERT INTO marks VALUES ({}, '{mark}')", stage.keys[1]);
    for (mark, first, last) in
        [("block", format!("BEGIN; {}", insert("block")), "COMMIT".into()), ("alone", insert("warm"), insert("alone"))]
    {
        run(&client, &first).await;
        relay.hold_replies();
        let cut = async {
            arrived(mark).await;
            relay.cut();
            relay.heal();
        };
        assert_eq!(tokio::join!(sqlstate(&client, &last), cut).0, "08007", "{mark}");
    }
}

#[tokio::test]
async fn a_transaction_on_one_machine_makes_no_more_round_trips_than_without_the_proxy() {
    let Stage { cluster, keys } = Stage::new(Cluster::builder()).await;
    let (proxy, relays) = cluster.relayed_proxy().await;
    let insert = format!("INSERT INTO marks VALUES ({}, 'x')", keys[2]);
    let select = format!("SELECT count(*), now() FROM marks WHERE key = {}", keys[2]);
    for statements in [
        &[&*insert][..],
        &["BEGIN", &insert, &select, "COMMIT"],
        &["BEGIN", &select, "COMMIT"],
        &["BEGIN", &insert, "SAVEPOINT s", &insert, "ROLLBACK TO s", "ROLLBACK"],
        &["BEGIN ISOLATION LEVEL SERIALIZABLE", &select, &insert, "COMMIT"],
    ] {
        let (direct, proxied) = cluster.round_trips(&proxy, &relays, statements).await;
        assert_eq!(direct, statements.len());
        assert!((1..=direct).contains(&proxied), "{statements:?} made {proxied} round trips");
    }
}
