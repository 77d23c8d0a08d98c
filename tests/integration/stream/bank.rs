//! Transfers between accounts, followed while shards move, machines come and go, and the consumers' proxy is killed.

use std::cell::Cell;
use std::path::Path;
use std::process::Command;

use bytes::Buf;
use nix::sys::signal::Signal;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::*;

#[tokio::test]
async fn a_subscriber_and_pg_recvlogical_get_each_transfer_whole_once_and_in_order() {
    follow_through_changes(async |login, file| {
        let mut tool = login.tool("pg_recvlogical").await.into_std();
        let options = "--start --slot ledger -s 1 -F 1 -o proto_version=1 -o publication_names=ledger";
        tool.args(options.split(' ')).args(["--dbname", &login.url(), "--file"]).arg(file);
        tool
    })
    .await;
}

#[tokio::test]
#[ignore = "needs Java and its Postgres driver"]
async fn so_does_the_jdbc_driver() {
    follow_through_changes(async |login, file| {
        let mut java = Command::new("java");
        java.args(["-cp", "/usr/share/java/postgresql.jar", "tests/compat/jdbc/Receiver.java", &login.url()]).arg(file);
        java
    })
    .await;
}

/// Checks each whole transaction in a file of messages. Gives the sum of the versions, and how many updates left theirs alone.
fn replay(mut file: &[u8]) -> (i64, usize) {
    let (mut accounts, mut updates, mut position, mut others) = ([(100, 0); 100], Vec::new(), 0, 0);
    while let Some((kind, numbers)) = next_message(&mut file) {
        match kind {
            b'B' => updates.clear(),
            b'U' => updates.push(numbers),
            // As from Postgres, what was not confirmed comes again after a break.
            b'C' if numbers[0] > position => {
                position = numbers[0];
                for update in &updates {
                    let (known, new) = (&mut accounts[update[0] as usize - 1], (update[1], update[2]));
                    assert!(new.1 == known.1 + 1 || new == *known, "{update:?} came after {known:?}");
                    others += usize::from(new == std::mem::replace(known, new));
                }
                assert_eq!(accounts.iter().map(|own| own.0).sum::<i64>(), 10_000);
            }
            kind => assert!(b"RC".contains(&kind), "{}", char::from(kind)),
        }
    }
    (accounts.iter().map(|own| own.1).sum(), others)
}

/// Its kind, and an update's values or a commit's position. A newline follows each.
fn next_message(file: &mut &[u8]) -> Option<(u8, Vec<i64>)> {
    let (kind, mut numbers) = (file.try_get_u8().ok()?, Vec::new());
    let rest = match kind {
        b'B' => 20,
        b'C' => {
            numbers.push(file.split_off(..9)?[1..].as_ref().get_i64());
            16
        }
        b'R' => file.windows(8).position(|own| own == b"version\0")? + 16,
        b'U' => {
            file.split_off(..7)?;
            for _ in 0..3 {
                let length = file.split_off(..5)?[1..].as_ref().get_u32() as usize;
                numbers.push(str::from_utf8(file.split_off(..length)?).unwrap().parse().unwrap());
            }
            0
        }
        _ => 0,
    };
    file.split_off(..=rest).map(|_| (kind, numbers))
}

async fn assert_level(proxy: &Client, subscriber: &Client) {
    for table in ["kinds", "accounts", "notes"] {
        let digest = format!("SELECT concat(count(*), ' ', md5(string_agg(t::text, ' ' ORDER BY id))) FROM {table} t");
        eventually(subscriber, &digest, &value(proxy, &digest).await).await;
    }
}

/// Beside a subscriber, `receiver` writes the stream of slot `ledger` to a file.
async fn follow_through_changes(receiver: impl AsyncFn(Login, &Path) -> Command) {
    let (cluster, spare, is_over) = (bank(3).await, Machines::private(1).await, Cell::new(false));
    let mut feeder = cluster.another_proxy(&[]).await;
    run(&cluster.proxy().await, "CREATE PUBLICATION ledger FOR TABLE accounts (id, balance, version)").await;
    let mut session = feeder.login().raw_with(&REPLICATION).await;
    session.play(&Script::queries(["CREATE_REPLICATION_SLOT ledger LOGICAL pgoutput NOEXPORT_SNAPSHOT"])).await;
    let folder = Scratch::create();
    let file = folder.path().join("ledger");
    let mut receiver = Process::spawn(&mut receiver(feeder.login(), &file).await);
    let transfer = async |seed: u64| {
        let (client, mut random) = (cluster.proxy().await, StdRng::seed_from_u64(seed));
        for turn in (0..).take_while(|_| !is_over.get()) {
            let (low, high, id) = (random.random_range(1..=50), random.random_range(51..=100), seed * 1_000_000 + turn);
            let sql = format!(
                "BEGIN; UPDATE accounts SET balance = balance - 1, version = version + 1 WHERE id = {low};
                 UPDATE accounts SET balance = balance + 1, version = version + 1 WHERE id = {high}; {} COMMIT",
                if turn % 3 == 0 { format!("INSERT INTO notes VALUES ({id}, 'x');") } else { String::new() }
            );
            // A change of home ends the sessions that know its types.
            if client.batch_execute(&sql).await.is_err() {
                return false;
            }
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
        true
    };
    let keep_transferring = async |seed: u64| {
        for attempt in 0.. {
            if transfer(10 * seed + attempt).await {
                break;
            }
        }
    };
    let change = async {
        let subscriber = subscribe(&cluster, &feeder.login(), "books").await;
        let audit = async {
            while !is_over.get() {
                assert_eq!(
                    value(&subscriber, "SELECT sum(balance) || ' ' || count(*) FROM accounts").await,
                    "10000 100"
                );
                tokio::time::sleep(std::time::Duration::from_millis(5)).await;
            }
        };
        let steps = async {
            cluster.succeed(&["move", "--shards", "0-999", "--to", "m2"]).await;
            feeder.restart().await;
            run(
                &cluster.proxy().await,
                "LOCK accounts; INSERT INTO kinds VALUES (3, 'c'); DELETE FROM kinds WHERE id = 1",
            )
            .await;
            cluster.succeed(&["machine", "add", "m4", &spare.login(0).database("shop").url()]).await;
            cluster.succeed(&["machine", "home", "m4"]).await;
            cluster.succeed(&["machine", "drain", "m1"]).await;
            feeder.restart().await;
            cluster.succeed(&["machine", "remove", "m1"]).await;
            is_over.set(true);
        };
        tokio::join!(audit, steps);
        subscriber
    };
    let (subscriber, ..) = tokio::join!(change, keep_transferring(1), keep_transferring(2), keep_transferring(3));
    cluster.machines.restart(1).await;
    let client = cluster.proxy().await;
    let versions: i64 = value(&client, "SELECT sum(version) FROM accounts").await.parse().unwrap();
    wait_until("the file has every transfer", async || replay(&std::fs::read(&file).unwrap()) == (versions, 50)).await;
    receiver.stop(Signal::SIGKILL).await;
    cluster
        .proxy_login()
        .raw_with(&REPLICATION)
        .await
        .play(&Script::queries(["DROP_REPLICATION_SLOT ledger WAIT"]))
        .await;
    run(&client, "UPDATE accounts SET id = id + 1000 WHERE id = 7; UPDATE kinds SET name = 'z'").await;
    assert_level(&client, &subscriber).await;
    assert_eq!(
        value(&client, "SELECT slot_name, active, wal_status FROM pg_replication_slots").await,
        "sink|t|reserved"
    );
    run(&subscriber, "DROP SUBSCRIPTION sink").await;
    assert_eq!(cluster.on_machines("SELECT count(*) FROM pg_replication_slots").await, ["0"; 3]);
}
