//! Restoring backups to a restore point.

use super::*;
use crate::fixtures::*;

#[tokio::test]
async fn backups_restored_to_a_point_hold_each_commit_whole_or_not_at_all() {
    for is_named in [true, false] {
        restore_to_a_point(is_named).await;
    }
}

/// Only a superuser may name a point. Any other control role gets a time.
async fn restore_to_a_point(is_named: bool) {
    let builder = Cluster::builder().machines(Machines::private(2).await);
    let cluster = if is_named { builder.superuser_control() } else { builder }.start().await;
    cluster.sharded("items", "id", "id bigint, note text").await;
    let mut backups = [Replica::copy(&cluster.machines, 0).await, Replica::copy(&cluster.machines, 1).await];
    let ([a, b], client, pauses) = (cluster.keys().await, cluster.proxy().await, Pauses::create());
    let pair = |note: &str| format!("INSERT INTO items VALUES {}", list([a, b], |id| format!("({id}, '{note}')")));

    // One commit is half done when the point is asked for, and another starts while it is being made.
    cluster.server.pauses.switch_off("recovery");
    cluster.server.pauses.arm("commit-decided");
    ["restore-point-blocked", "restore-point-gated"].into_iter().for_each(|point| pauses.arm(point));
    let (earlier, later) = (pair("earlier"), pair("later"));
    let asking = async {
        cluster.server.pauses.reached("commit-decided").await;
        let point = cluster.spawn(&["restore-point", "before-upgrade"], &[pauses.env()]);
        pauses.reached("restore-point-blocked").await;
        cluster.server.pauses.release("commit-decided");
        point
    };
    let ((), mut point) = tokio::join!(run(&client, &earlier), asking);
    pauses.release("restore-point-blocked");
    pauses.reached("restore-point-gated").await;
    tokio::join!(run(&client, &later), async {
        let queued = "SELECT count(*) FROM pg_locks WHERE relation = 'keyway.gate'::regclass AND NOT granted";
        eventually(&cluster.machine(0).await, queued, "1").await;
        pauses.release("restore-point-gated");
    });
    assert!(point.wait().await.success(), "{}", point.output());

    let output = point.output();
    let target = output.split_once("Restore every machine with ").unwrap().1.split('\'').collect::<Vec<_>>();
    assert_eq!(target[0], if is_named { "recovery_target_name = " } else { "recovery_target_time = " });
    let target = format!("{}={}", target[0].trim_end_matches(" = "), target[1].replace(' ', "T"));
    for backup in &mut backups {
        backup.start(&[&target, "recovery_target_action=promote"]).await;
        let restored = backup.login().database(&cluster.database).connect().await;
        eventually(&restored, "SELECT pg_is_in_recovery()", "f").await;
        assert_eq!(
            [value(&restored, "SELECT note FROM items").await, value(&restored, COUNT_PREPARED).await],
            ["earlier", "0"]
        );
    }
}

#[tokio::test]
async fn a_point_is_made_during_a_move() {
    let ((cluster, _), pauses) = (items(Cluster::builder()).await, Pauses::create());
    pauses.arm("move-copied");
    let mut moving = cluster.spawn(&["move", "--shards", "0-9", "--to", "m2"], &[pauses.env()]);
    pauses.reached("move-copied").await;
    assert!(cluster.succeed(&["restore-point", "--json"]).await.json()["time"].as_str().unwrap().ends_with("+00"));
    pauses.release("move-copied");
    assert!(moving.wait().await.success());
    cluster.succeed(&["verify"]).await;
}
