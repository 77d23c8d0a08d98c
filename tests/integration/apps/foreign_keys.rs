use super::*;

const INVOICES: &str = "
    rule: SELECT keyway.shard_table('invoice', 'org'), keyway.shard_table('item', 'invoice'), keyway.shard_table('payment', 'id')
    CREATE TABLE region (code text PRIMARY KEY); INSERT INTO region VALUES ('n'), ('s'), ('e')
    CREATE TABLE invoice (id bigint PRIMARY KEY, org int NOT NULL, region varchar(3) REFERENCES region ON UPDATE CASCADE ON DELETE CASCADE)
    CREATE TABLE item (id int, invoice int NOT NULL REFERENCES invoice ON DELETE CASCADE)
    CREATE TABLE payment (id int PRIMARY KEY, invoice bigint REFERENCES invoice DEFERRABLE)
    CREATE TABLE remark (id int, invoice bigint DEFAULT 1 REFERENCES invoice ON DELETE SET NULL, payment int DEFAULT 1 REFERENCES payment ON DELETE SET DEFAULT)
    INSERT INTO invoice SELECT g, g % 7, CASE WHEN g > 15 THEN 's' ELSE 'n' END FROM generate_series(1, 20) g
    INSERT INTO item SELECT g, 1 + g % 20 FROM generate_series(1, 40) g
    INSERT INTO payment SELECT g, nullif(g, 4) FROM generate_series(1, 4) g
    INSERT INTO remark SELECT g, g, 1 + g % 4 FROM generate_series(1, 20) g";
const CONTENTS: &str = "\nTABLE invoice \n TABLE item \n TABLE payment \n TABLE remark";

#[tokio::test]
async fn they_check_and_cascade_between_any_tables() {
    let cluster = Cluster::new().await;
    let script = "
        23503: INSERT INTO item VALUES (0, 21)
        23503: INSERT INTO invoice VALUES (21, 1, 'w')
        23503: UPDATE remark SET invoice = 21 WHERE id = 1
        23503: UPDATE item SET invoice = invoice + 1
        UPDATE item SET invoice = invoice + 1 WHERE invoice < 9
        23503: DELETE FROM invoice WHERE id = 2
        23503: UPDATE invoice SET id = 99 WHERE id = 9
        DELETE FROM invoice WHERE org = 5
        UPDATE region SET code = 'w' WHERE code = 's'
        DELETE FROM payment WHERE id IN (3, 4)
        23503: DELETE FROM payment
        23503: DELETE FROM region
        DELETE FROM region WHERE code = 'w'
        SELECT count(*) FROM item JOIN invoice ON invoice.id = item.invoice
        SELECT count(*) FROM item JOIN payment USING (invoice)
        WITH new AS (INSERT INTO invoice VALUES (30, 2) RETURNING id) INSERT INTO item SELECT 0, id FROM new
        0A000: TRUNCATE invoice
        SET session_replication_role = replica; INSERT INTO item VALUES (0, 77); RESET session_replication_role
        refused: ALTER TABLE item DISABLE TRIGGER ALL
        refused: BEGIN ISOLATION LEVEL REPEATABLE READ; DELETE FROM invoice WHERE org = 6
        ROLLBACK";
    agree(&cluster, &format!("{INVOICES}{script}{CONTENTS}")).await;
    let copy = |rows| Script::new().copy("COPY item FROM STDIN", [rows]);
    cluster.same(copy("1\t1\n2\t2\n3\t55\n")).await;
    cluster.same(copy("1\t1\n2\t2\n").query("DELETE FROM invoice WHERE id = 1")).await;
    assert_eq!(sqlstate(&cluster.machine(0).await, "INSERT INTO remark VALUES (1, 1)").await, "0A000");
    assert_verified(&cluster).await;
}

#[tokio::test]
async fn deferred_ones_wait_for_the_commit_or_for_set_constraints() {
    let script = "
        BEGIN; SET CONSTRAINTS ALL DEFERRED; INSERT INTO payment VALUES (5, 50), (6, 60), (7, 70)
        INSERT INTO invoice VALUES (50, 1), (60, 2); DELETE FROM payment WHERE id = 7
        SAVEPOINT a; SET CONSTRAINTS payment_invoice_fkey IMMEDIATE
        23503: INSERT INTO payment VALUES (8, 80)
        ROLLBACK TO a; INSERT INTO payment VALUES (8, 80)
        23503: SET CONSTRAINTS ALL IMMEDIATE
        ROLLBACK TO a; COMMIT
        ALTER TABLE payment ALTER CONSTRAINT payment_invoice_fkey INITIALLY DEFERRED
        23503: INSERT INTO payment VALUES (9, 90)
        BEGIN; DELETE FROM invoice WHERE id = 50; INSERT INTO invoice VALUES (50, 4); COMMIT
        BEGIN; DELETE FROM invoice WHERE id = 60
        23503: COMMIT
        BEGIN; INSERT INTO payment VALUES (9, 90); SAVEPOINT a
        55006: ALTER TABLE payment DROP CONSTRAINT payment_invoice_fkey
        ROLLBACK TO a
        55006: TRUNCATE payment CASCADE
        ROLLBACK TO a; CREATE SCHEMA other; CREATE TABLE other.t (n int CONSTRAINT payment_invoice_fkey UNIQUE DEFERRABLE)
        SET CONSTRAINTS other.payment_invoice_fkey IMMEDIATE
        SET LOCAL search_path = other, public; SET CONSTRAINTS payment_invoice_fkey IMMEDIATE
        23503: SET CONSTRAINTS public.payment_invoice_fkey IMMEDIATE
        ROLLBACK
        CREATE FUNCTION hurry() RETURNS void LANGUAGE plpgsql AS 'BEGIN SET CONSTRAINTS ALL IMMEDIATE; END'; SELECT hurry()
        refused: BEGIN; SELECT hurry(); INSERT INTO payment VALUES (9, 90)
        ROLLBACK
        refused: BEGIN; INSERT INTO payment VALUES (9, 90); SELECT hurry()
        ROLLBACK";
    agree(&Cluster::new().await, &format!("{INVOICES}{script}{CONTENTS}")).await;
}

#[tokio::test]
async fn they_are_added_over_rows_and_follow_changes_to_their_tables() {
    let cluster = Cluster::builder().user("clerk", "").start().await;
    let script = "
        ALTER TABLE item DROP CONSTRAINT item_invoice_fkey; INSERT INTO item VALUES (0, 21)
        23503: ALTER TABLE item ADD FOREIGN KEY (invoice) REFERENCES invoice
        ALTER TABLE item ADD CONSTRAINT late FOREIGN KEY (invoice) REFERENCES invoice ON DELETE RESTRICT NOT VALID
        23503: ALTER TABLE item VALIDATE CONSTRAINT late
        refused: UPDATE item SET invoice = 1 + invoice % 20 WHERE id > 0
        DELETE FROM item WHERE id = 0; ALTER TABLE item VALIDATE CONSTRAINT late
        ALTER TABLE item ADD other bigint DEFAULT 7 REFERENCES invoice ON DELETE SET NULL NOT NULL, ADD n int
        SELECT conname, convalidated FROM pg_constraint WHERE conrelid = 'item'::regclass
        refused: ALTER TABLE item ALTER other TYPE int
        ALTER TABLE item DROP other; ALTER TABLE invoice RENAME id TO number; ALTER TABLE remark RENAME TO note
        23503: INSERT INTO note VALUES (0, 21)
        ALTER TABLE note DROP invoice; DROP TABLE payment CASCADE; ALTER TABLE item DROP CONSTRAINT late
        rule: SELECT keyway.shard_table('day', 'k')
        CREATE TABLE day (k int, d int, invoice bigint REFERENCES invoice ON DELETE CASCADE) PARTITION BY LIST (d)
        CREATE TABLE day1 PARTITION OF day FOR VALUES IN (1); CREATE TABLE day2 PARTITION OF day DEFAULT
        INSERT INTO day SELECT g, g % 2, g FROM generate_series(1, 20) g; UPDATE day SET d = 1 WHERE k < 9
        23503: INSERT INTO day1 VALUES (1, 1, 21)
        CREATE FUNCTION who() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN ASSERT current_user = 'clerk'; RETURN OLD; END $$
        CREATE TRIGGER who BEFORE DELETE ON day FOR EACH ROW EXECUTE FUNCTION who(); ALTER TABLE day OWNER TO clerk
        DELETE FROM invoice WHERE org < 4
        TABLE day
        DROP TABLE day";
    agree(&cluster, &format!("{INVOICES}{script}")).await;
    assert_eq!(cluster.on_machines("SELECT count(*) FROM pg_proc WHERE proname ~ '^actor_'").await, ["1"; 4]);
    assert_verified(&cluster).await;
}

#[tokio::test]
async fn a_removal_waits_for_a_new_row_even_between_its_machines_commits() {
    let cluster = Cluster::new().await;
    agree(&cluster, INVOICES).await;
    let (one, other, pauses) = (cluster.proxy().await, cluster.proxy().await, &cluster.server.pauses);
    let apart = "SELECT g FROM generate_series(10, 99) g WHERE keyway.shard_of('payment', g) / 1024 <> keyway.shard_of('invoice', 6) / 1024 ORDER BY 1 LIMIT 2";
    let ids = rows(&one, apart).await;
    pauses.arm("commit-decided");
    let remove = async {
        pauses.reached("commit-decided").await;
        let release = async {
            await_lock_wait(&cluster).await;
            pauses.release("commit-decided");
        };
        tokio::join!(sqlstate(&other, "DELETE FROM invoice WHERE org = 6 AND id = 6"), release).0
    };
    let insert = format!("INSERT INTO payment VALUES ({}, 6)", ids[0]);
    assert_eq!(tokio::join!(run(&one, &insert), remove).1, "23503");

    run(&other, "BEGIN; DELETE FROM invoice WHERE org = 6 AND id = 13").await;
    let commit = async {
        await_lock_wait(&cluster).await;
        run(&other, "COMMIT").await
    };
    let insert = format!("INSERT INTO payment VALUES ({}, 13)", ids[1]);
    assert_eq!(tokio::join!(sqlstate(&one, &insert), commit).0, "23503");
}

#[tokio::test]
async fn constraints_hold_while_shards_move() {
    let (cluster, pauses) = (Cluster::new().await, Pauses::create());
    agree(&cluster, &format!("{INVOICES}\nALTER TABLE item ADD UNIQUE (id)")).await;
    pauses.arm("move-following");
    let mut mover = cluster.spawn(&["move", "--shards", "1024-2047", "--to", "m3"], &[pauses.env()]);
    pauses.reached("move-following").await;
    let changes = "
        DELETE FROM invoice WHERE id > 10
        23503: INSERT INTO item SELECT 100 + g, g FROM generate_series(11, 20) g
        INSERT INTO item SELECT g, 1 + g % 7 FROM generate_series(10, 19) g
        INSERT INTO payment SELECT g, g FROM generate_series(5, 9) g";
    let each = (11..21).map(|id| format!("\n23503: INSERT INTO remark VALUES (0, {id})"));
    agree(&cluster, &format!("{changes}{}", each.collect::<String>())).await;
    pauses.release("move-following");
    assert!(mover.wait().await.success(), "{}", mover.output());
    agree(&cluster, CONTENTS).await;
    assert_verified(&cluster).await;
}
