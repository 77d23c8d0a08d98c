//! Every role can call the proxy's functions, and none gains anything by it.

use super::{as_owner, assert_refused, run_each};
use crate::support::{Cluster, rows, run, sqlstate, value};

#[tokio::test]
async fn only_admins_change_rules_and_only_through_the_proxy() {
    let (cluster, owner) = as_owner().await;
    let visitor = cluster.proxy_login().user("visitor").connect().await;
    assert_eq!(sqlstate(&visitor, "SELECT keyway.shard_table('t', 'k')").await, "42501");
    assert_refused(&cluster.machine(0).await, "SELECT keyway.shard_table('t', 'k')").await;
    run(&owner, "SELECT keyway.shard_table('t', 'k')").await;
    assert_eq!(rows(&visitor, "SELECT name, key FROM keyway.tables").await, ["t|k"]);
}

#[tokio::test]
async fn an_ordinary_role_reads_only_the_views() {
    let (cluster, _owner) = as_owner().await;
    let reachable =
        "SELECT relname, has_table_privilege('visitor', oid, 'INSERT, UPDATE, DELETE, TRUNCATE') FROM pg_class
                     WHERE relnamespace = 'keyway'::regnamespace AND relkind IN ('r', 'v')
                       AND has_table_privilege('visitor', oid, 'SELECT, INSERT, UPDATE, DELETE, TRUNCATE') ORDER BY 1";
    let home = cluster.machine(0).await;
    // The views of activity ask for an admin themselves.
    let expected = "clients|f functions|f global_indexes|f hosts|f hot_keys|f machine_load|f machines|f moves|f \
                    pools|f proxies|f ranges|f salts|f shard_load|f shards|f statements|f tables|f";
    assert_eq!(rows(&home, reachable).await.join(" "), expected);
    let unpinned = "SELECT proname FROM pg_proc WHERE pronamespace = 'keyway'::regnamespace AND prosecdef
                    AND concat(proconfig) !~ 'search_path=pg_catalog, (pg_keyway, )?pg_temp'";
    assert_eq!(rows(&home, unpinned).await, [""; 0]);
}

#[tokio::test]
async fn what_home_did_not_seal_is_rejected() {
    let (cluster, _owner) = as_owner().await;
    let home = cluster.machine_login(0).user("visitor").connect().await;
    let other = cluster.machine_login(1).user("visitor").connect().await;
    let sealed = value(&home, "SELECT keyway.reconcile(NULL)").await;
    run(&other, &format!("SELECT keyway.reconcile('{sealed}')")).await;
    for call in [format!("reconcile('{sealed}IA==')"), format!("apply_changes('{sealed}')"), "reconcile(NULL)".into()] {
        assert_eq!(sqlstate(&other, &format!("SELECT keyway.{call}")).await, "42501", "{call}");
    }
}

#[tokio::test]
async fn acting_on_a_table_takes_a_right_to_it() {
    let (cluster, owner) = as_owner().await;
    let statements = [
        "SELECT keyway.shard_table('s', 'id')",
        "SELECT keyway.reference_table('r')",
        "CREATE TABLE s (id int GENERATED ALWAYS AS IDENTITY)",
        "CREATE TABLE r (id int)",
    ];
    run_each(&owner, &statements).await;
    let visitor = cluster.machine_login(0).user("visitor").connect().await;
    let calls = [
        "lift_guard('s')",
        "next_identity('s', 'id')",
        "ship_table('r')",
        "checksum('r')",
        "decide('token', 'k:c:1:1')",
    ];
    for call in calls {
        assert_eq!(sqlstate(&visitor, &format!("SELECT keyway.{call}")).await, "42501", "{call}");
    }
    run(&owner, "GRANT INSERT ON s TO visitor").await;
    assert_eq!(value(&visitor, "SELECT keyway.next_identity('s', 'id')").await, "1");
}

#[tokio::test]
async fn a_tables_own_code_never_runs_as_the_control_role() {
    let (cluster, owner) = as_owner().await;
    let statements = [
        "CREATE FUNCTION humble() RETURNS boolean IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
             ASSERT NOT (SELECT rolsuper FROM pg_roles WHERE rolname = current_user); RETURN true; END $$",
        "CREATE DOMAIN checked AS int CHECK (public.humble())",
        "SELECT keyway.reference_table('r')",
        "CREATE TABLE r (id checked PRIMARY KEY CHECK (humble()))",
        "INSERT INTO r VALUES (1)",
        "UPDATE r SET id = 2",
        "CREATE TABLE s (k int)",
        "CREATE INDEX ON s (k) WHERE humble()",
        "INSERT INTO s VALUES (1)",
        "DELETE FROM s",
        "SELECT keyway.shard_table('s', 'k')",
    ];
    run_each(&owner, &statements).await;
    assert_eq!(cluster.on_machines("SELECT id FROM r").await, ["2"; 4]);
}

#[tokio::test]
async fn a_cascade_does_not_lend_one_owner_to_anothers_trigger() {
    let (cluster, owner) = as_owner().await;
    cluster.reference("r", "id int PRIMARY KEY").await;
    run(&cluster.proxy().await, "GRANT REFERENCES ON r TO steward").await;
    run(&owner, "CREATE TABLE t (id int REFERENCES r ON DELETE CASCADE)").await;
    run(&owner, "CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END'").await;
    assert_refused(&owner, "CREATE TRIGGER f AFTER DELETE ON t EXECUTE FUNCTION f()").await;
}

#[tokio::test]
async fn a_machine_admits_only_its_own_cluster_at_a_current_epoch() {
    let cluster = Cluster::new().await;
    let machine = cluster.machine(1).await;
    let admit = |name: &str, epoch: i64| {
        format!("SELECT keyway.admit(cluster, '{name}', 'p{epoch}', {epoch}) FROM keyway.identity")
    };
    assert_eq!(sqlstate(&machine, &admit("m1", 1)).await, "08004");
    assert_eq!(sqlstate(&machine, &admit("m2", 0)).await, "55000");
    run(&machine, "INSERT INTO keyway.backend VALUES (0, now(), 'p0', 0)").await;
    run_each(&machine, &[&admit("m2", 1), &admit("m2", 2)]).await;
    let labels = "SELECT proxy, epoch FROM keyway.backend WHERE pid IN (0, pg_backend_pid())";
    assert_eq!(rows(&machine, labels).await, ["p1|1"]);
}
