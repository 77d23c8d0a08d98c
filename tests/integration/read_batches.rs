//! Keyed reads that are ready together share a request. No client may be able to tell.

use futures::future::join_all;
use tokio_postgres::Client;

use crate::fixtures::*;
use crate::support::*;

const OPEN: &str = "read-batch-open";
const SHARED: &str = "keyway_pipelined_reads_total";
const BROKEN: &str = "keyway_pipelines_broken_total";
const DIVIDE: &str = "SELECT id, 12 / $2::int FROM items WHERE id = $1";
const BLOCKED: &str = "SELECT count(*) FROM pg_locks WHERE NOT granted \
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";

/// Clients of a proxy in which any read that may be batched is, however slow the computer is.
struct Readers {
    cluster: Cluster,
    clients: Vec<Raw>,
    bystander: Raw,
    /// One that the second machine owns.
    key: i64,
}

impl Readers {
    async fn of(count: usize, config: &str) -> Self {
        let (cluster, [_, key, ..]) = items(Cluster::builder().setting("threads = 1").config(config)).await;
        cluster.server.pauses.switch_off("read-batch-eligibility");
        cluster.server.pauses.switch_off("read-batch-patience");
        let clients = join_all((0..count).map(async |_| cluster.proxy_login().raw().await)).await;
        Self { bystander: cluster.proxy_login().raw().await, cluster, clients, key }
    }

    /// Returns once the proxy has read all that was sent to it, since it has one thread.
    async fn catch_up(&mut self) {
        self.bystander.query("").await;
    }

    /// Has each client send its request while the first is held, and so leads.
    async fn enqueue(&mut self, requests: &[Script]) {
        for client in &mut self.clients {
            // After a change to the schema, a session's first statement takes the general way.
            client.query("SELECT 1").await;
        }
        self.cluster.server.pauses.arm(OPEN);
        for (client, request) in self.clients.iter_mut().zip(requests) {
            client.play(request).await;
            self.cluster.server.pauses.reached(OPEN).await;
        }
        self.catch_up().await;
    }

    fn release(&self) {
        self.cluster.server.pauses.release(OPEN);
    }

    async fn reply(&mut self, client: usize) -> Vec<String> {
        self.clients[client].play(&Script::new().until_ready()).await
    }

    /// Gives the replies, which are the oracle's, one after another.
    async fn same(&mut self, requests: &[Script]) -> Vec<String> {
        self.enqueue(requests).await;
        self.release();
        let mut all = Vec::new();
        for (client, request) in requests.iter().enumerate() {
            let expected = self.cluster.oracle_login().raw().await.play(&request.clone().until_ready()).await;
            assert_eq!(self.reply(client).await, expected, "client {client}");
            all.extend(expected);
        }
        all
    }

    /// The reads that have been shared, and the batches that were abandoned.
    async fn counts(&self) -> [f64; 2] {
        [self.cluster.server.metric(SHARED).await, self.cluster.server.metric(BROKEN).await]
    }

    fn divide(&self, divisors: &[i32]) -> Vec<Script> {
        divisors.iter().map(|by| Script::new().statement(DIVIDE, &[&self.key, by]).send_sync()).collect()
    }

    /// For the start of a keyed statement, while `OPEN` is armed.
    async fn assert_runs_alone(&mut self, start: &str) {
        let sql = format!("{start} WHERE id = {}", self.key);
        tokio::select! {
            reply = self.bystander.query(&sql) => assert_eq!(lines(&reply, "Error"), [""; 0], "{sql}"),
            () = self.cluster.server.pauses.reached(OPEN) => panic!("it would be batched: {sql}"),
        }
    }

    async fn lock_items(&self) -> Client {
        let machine = self.cluster.machine(1).await;
        run(&machine, "BEGIN; LOCK items").await;
        machine
    }
}

#[tokio::test]
async fn each_client_gets_its_own_result_in_its_own_protocol() {
    let mut readers = Readers::of(20, "").await;
    readers.cluster.both("CREATE TYPE mood AS ENUM ('calm')").await;
    let (key, sql) = (readers.key, "SELECT n, note FROM items, generate_series(1, $2::int) n WHERE id = $1");
    let simple = |rows: usize| {
        Script::new().send_query(&format!(
            "SELECT n, '{rows}' FROM items, generate_series(1, {rows}) n WHERE id = {key}{}",
            ["", ";", " -- ;"][rows % 3]
        ))
    };
    let extended = |rows: usize| match rows % 3 {
        0 => Script::new().statement(sql, &[&key, &rows]).send_sync(),
        1 => Script::new().parse("", sql, &[]).call("", &[&key, &rows]).send_sync(),
        _ => {
            let values = [key.to_string(), rows.to_string()];
            let values = values.each_ref().map(|value| Some(value.as_bytes()));
            let bound = Script::new().parse("", sql, &[20, 23]).bind_as("", "", &[], &values, &[Format::Binary]);
            bound.describe_portal("").execute("", 0).send_sync()
        }
    };
    for requests in [Vec::from_iter((0..20).map(simple)), Vec::from_iter((0..20).map(extended))] {
        assert_eq!(lines(&readers.same(&requests).await, "Row").len(), 190);
    }
    assert_eq!(readers.counts().await, [40.0, 0.0]);

    // The machine has its own OID for the type, which is in the description and inside a binary array.
    let sql = "SELECT ARRAY['calm'::mood] FROM items WHERE id = $1";
    let bound = Script::new().parse("", sql, &[]);
    let bound = bound.bind_as("", "", &[], &[Some(key.to_string().as_bytes())], &[Format::Binary]);
    let request = bound.describe_portal("").execute("", 0).send_sync();
    let alone = readers.bystander.play(&request.clone().until_ready()).await;
    readers.enqueue(&[request.clone(), request]).await;
    readers.release();
    assert_eq!([readers.reply(0).await, readers.reply(1).await], [alone.clone(), alone]);
    assert_eq!(readers.counts().await, [42.0, 0.0]);
}

/// As `query_typed` of tokio-postgres asks.
#[tokio::test]
async fn a_statement_that_is_described_after_its_bind_takes_one_request() {
    const MOODS: &str = "SELECT ARRAY[$2::mood], note FROM items WHERE id = $1";
    let mut readers = Readers::of(2, "").await;
    let key = readers.key.to_string();
    let bound = |name: &str, sql: &str, types: &[u32], value: &str| {
        let values = [Some(key.as_bytes()), Some(value.as_bytes())];
        Script::new().parse(name, sql, types).bind_as("", name, &[], &values, &[Format::Binary])
    };
    let ended = |script: Script| script.describe_statement("").execute("", 0).send_sync();
    let divide = |types, by| ended(bound("", DIVIDE, types, by));
    let replies = readers.same(&[divide(&[20, 21], "4"), divide(&[], "3")]).await;
    assert_eq!(lines(&replies, "Parameters").len(), 2);
    assert_eq!(readers.counts().await, [2.0, 0.0]);

    let change = "UPDATE items SET note = $2 WHERE id = $1";
    for request in [
        divide(&[], "0"),
        divide(&[], "no number"),
        ended(bound("", change, &[], "changed")),
        ended(bound("", &format!("{change} RETURNING note"), &[20, 1043], "again")),
        ended(bound("named", DIVIDE, &[], "2")),
        ended(Script::new().parse("", "SELECT 'other'", &[]).parse("named", DIVIDE, &[]).sync().bind(
            "",
            "named",
            &[&key, &2],
        )),
    ] {
        readers.cluster.same(request.until_ready()).await;
    }

    // The machine has its own OID for the type.
    run(&readers.cluster.proxy().await, "CREATE TYPE mood AS ENUM ('calm')").await;
    let oid = value(&readers.cluster.machine(0).await, "SELECT 'mood'::regtype::oid").await;
    readers.bystander.query("SELECT 1").await;
    let request = ended(bound("", "SELECT $2::mood FROM items WHERE id = $1", &[], "calm"));
    let reply = readers.bystander.play(&request.until_ready()).await;
    assert!(lines(&reply, "Parameters")[0].ends_with(&oid), "{oid} in {reply:?}");

    // A client that binds it again reads the rows by the description that it has.
    let first = readers.bystander.play(&ended(bound("", MOODS, &[], "calm")).until_ready()).await;
    let values = [Some(key.as_bytes()), Some(&b"calm"[..])];
    let again = Script::new().bind_as("", "", &[], &values, &[Format::Binary]).execute("", 0).sync();
    assert_eq!(lines(&readers.bystander.play(&again).await, "Row"), lines(&first, "Row"));
    run(&readers.cluster.proxy().await, "ALTER TABLE items ALTER note TYPE int USING 1").await;
    let reply = readers.bystander.play(&again).await;
    assert!(lines(&reply, "Error")[0].contains("0A000"), "{reply:?}");
}

#[tokio::test]
async fn an_error_or_a_long_result_is_only_its_own_clients() {
    let mut readers = Readers::of(3, "[pool]\nsize = 1").await;
    for divisors in [[0, 2, 3], [1, 0, 3], [1, 2, 0]] {
        let replies = readers.same(&readers.divide(&divisors)).await;
        assert_eq!((lines(&replies, "Error").len(), lines(&replies, "Row").len()), (1, 2));
    }
    let sql = "SELECT note FROM items, generate_series(1, $2::int) WHERE id = $1";
    let requests = [1, 50_000, 2].map(|rows| Script::new().statement(sql, &[&readers.key, &rows]).send_sync());
    assert_eq!(lines(&readers.same(&requests).await, "Row").len(), 50_003);
    readers.same(&readers.divide(&[1, 2, 3])).await;
    assert_eq!(readers.counts().await, [15.0, 4.0]);
}

#[tokio::test]
async fn a_named_statement_that_an_error_kept_from_being_prepared_works_later() {
    let mut readers = Readers::of(3, "[pool]\nsize = 1").await;
    let key = readers.key;
    for (client, types) in readers.clients.iter_mut().zip([[20, 23], [20, 21], [20, 21]]) {
        client.play(&Script::new().parse("s", DIVIDE, &types).sync()).await;
    }
    for (divisors, first) in [([0, 2, 3], "Error 22012".to_owned()), ([1, 2, 3], format!("Row {key}|12"))] {
        readers.enqueue(&divisors.map(|by| Script::new().call("s", &[&key, &by]).send_sync())).await;
        readers.release();
        for (client, expected) in [first, format!("Row {key}|6"), format!("Row {key}|4")].iter().enumerate() {
            let reply = readers.reply(client).await;
            assert!(reply.contains(expected), "{reply:?}");
        }
    }
    assert_eq!(readers.counts().await, [6.0, 1.0]);
}

#[tokio::test]
async fn a_cancel_a_timeout_or_a_hang_up_ends_no_other_read() {
    let mut readers = Readers::of(4, "").await;
    let machine = readers.lock_items().await;
    readers.enqueue(&readers.divide(&[1, 2, 3, 4])).await;
    readers.release();
    eventually(&machine, BLOCKED, "1").await;
    readers.clients[1].cancel().await;
    assert_eq!(readers.reply(1).await, ["Error 57014", "Ready I"]);
    readers.clients[2].hang_up().await;
    readers.catch_up().await;
    assert_eq!(readers.counts().await, [4.0, 0.0]);
    readers.clients[0].cancel().await;
    assert_eq!(readers.reply(0).await, ["Error 57014", "Ready I"]);
    run(&machine, "COMMIT").await;
    assert_eq!(lines(&readers.reply(3).await, "Row"), [format!("{}|3", readers.key)]);

    readers.clients.truncate(2);
    for client in &mut readers.clients {
        client.query("SET statement_timeout = '2s'").await;
    }
    let _machine = readers.lock_items().await;
    readers.enqueue(&readers.divide(&[1, 2])).await;
    readers.release();
    for client in 0..2 {
        assert_eq!(lines(&readers.reply(client).await, "Error"), ["57014"]);
        assert!(readers.clients[client].last_error[&'M'].contains("statement timeout"));
    }
}

#[tokio::test]
async fn a_batch_that_waits_is_abandoned_and_leaves_nothing_running() {
    let mut readers = Readers::of(3, "").await;
    readers.cluster.server.pauses.switch_on("read-batch-patience");
    let machine = readers.lock_items().await;
    readers.enqueue(&readers.divide(&[1, 2, 3])).await;
    readers.release();
    wait_until("it breaks up", async || readers.counts().await == [3.0, 1.0]).await;

    eventually(&machine, BLOCKED, "3").await;
    for client in 0..3 {
        readers.clients[client].cancel().await;
        assert_eq!(lines(&readers.reply(client).await, "Error"), ["57014"]);
    }
    eventually(&machine, BLOCKED, "0").await;
}

#[tokio::test]
async fn reads_outlive_the_connection_that_they_shared() {
    let mut readers = Readers::of(2, "").await;
    let machine = readers.lock_items().await;
    readers.enqueue(&readers.divide(&[1, 2])).await;
    readers.release();
    eventually(&machine, BLOCKED, "1").await;
    run(&machine, &format!("{}; COMMIT", BLOCKED.replace("*", "pg_terminate_backend(pid, 60000)"))).await;
    for (client, quotient) in [12, 6].into_iter().enumerate() {
        assert_eq!(lines(&readers.reply(client).await, "Row"), [format!("{}|{quotient}", readers.key)]);
    }
}

#[tokio::test]
async fn followers_wait_for_the_pool_by_its_own_rules() {
    let mut readers = Readers::of(3, "[pool]\nsize = 1\nwait_timeout = \"2s\"").await;
    readers.same(&readers.divide(&[1, 2, 3])).await;
    readers.bystander.query(&format!("BEGIN; SELECT FROM items WHERE id = {}", readers.key)).await;
    for (client, request) in readers.divide(&[1, 2, 3]).iter().enumerate() {
        readers.clients[client].play(request).await;
    }
    for client in 0..3 {
        assert_eq!(lines(&readers.reply(client).await, "Error"), ["53300"]);
    }
    assert_eq!(readers.cluster.server.metric("keyway_pool_timeouts_total").await, 3.0);
}

#[tokio::test]
async fn sessions_with_other_settings_or_roles_are_batched_apart() {
    let mut readers = Readers::of(4, "").await;
    readers.cluster.both("GRANT SELECT ON items TO pg_monitor").await;
    readers.clients[1].query("SET app.tenant = 'one'").await;
    readers.clients[2].query("SET ROLE pg_monitor").await;
    let sql = "SELECT current_user, coalesce(current_setting('app.tenant', true), '') FROM items WHERE id = $1";
    readers.enqueue(&vec![Script::new().statement(sql, &[&readers.key]).send_sync(); 4]).await;
    readers.release();
    let usual = format!("{SUPERUSER}|");
    for (client, expected) in [&usual, &format!("{SUPERUSER}|one"), "pg_monitor|", &usual].into_iter().enumerate() {
        assert_eq!(lines(&readers.reply(client).await, "Row"), [expected]);
    }
    assert_eq!(readers.counts().await, [2.0, 0.0]);
}

#[tokio::test]
async fn no_read_is_batched_while_code_that_needs_no_name_may_act() {
    let mut readers = Readers::of(2, "").await;
    readers.cluster.reference("others", "id int8").await;
    let harmless = "CREATE TYPE tag AS (id int8); CREATE DOMAIN positive AS int8 CHECK (abs(VALUE) > 0); \
        CREATE POLICY tenant ON others USING (id::text = current_setting('app.tenant')); \
        CREATE VIEW chance AS SELECT random(); \
        CREATE FUNCTION tag_of(int8) RETURNS tag LANGUAGE sql AS 'SELECT $1'; \
        CREATE FUNCTION pose(int8, text) RETURNS bool LANGUAGE sql STABLE AS 'SELECT tag_of($1) IS NULL'";
    let client = readers.cluster.proxy().await;
    run(&client, harmless).await;
    readers.cluster.server.pauses.arm(OPEN);
    for (object, definition) in [
        ("CAST (int8 AS tag)", "CAST (int8 AS tag) WITH FUNCTION tag_of(int8) AS IMPLICIT"),
        ("OPERATOR ~~ (int8, text)", "OPERATOR ~~ (LEFTARG = int8, RIGHTARG = text, FUNCTION = pose)"),
        ("OPERATOR !! (NONE, int8)", "OPERATOR !! (RIGHTARG = int8, FUNCTION = pg_try_advisory_xact_lock)"),
        ("DOMAIN d", "DOMAIN d AS int8 CHECK (pg_try_advisory_xact_lock(VALUE))"),
        ("POLICY p ON items", "POLICY p ON items USING (random() < 2)"),
        ("POLICY p ON items", "POLICY p ON items USING (EXISTS (TABLE chance))"),
        ("POLICY p ON items", "POLICY p ON items USING (EXISTS (SELECT FROM others FOR SHARE))"),
    ] {
        run(&client, &format!("CREATE {definition}")).await;
        for _ in 0..2 {
            readers.assert_runs_alone("SELECT FROM items").await;
        }
        run(&client, &format!("DROP {object}")).await;
    }
    readers.release();
    readers.same(&readers.divide(&[1, 2])).await;
    assert_eq!(readers.counts().await, [2.0, 0.0]);
}

#[tokio::test]
async fn no_read_is_batched_while_a_policy_reads_a_table_whose_own_may_act() {
    let mut readers = Readers::of(0, "").await;
    readers.cluster.reference("members", "id int8").await;
    let code = "CREATE FUNCTION pose(int8) RETURNS bool LANGUAGE sql STABLE AS 'SELECT random() < 2'; \
        CREATE POLICY p ON members USING (pose(id)); CREATE POLICY p ON items USING (id IN (TABLE members))";
    readers.cluster.both(code).await;
    readers.cluster.server.pauses.arm(OPEN);
    for _ in 0..2 {
        readers.assert_runs_alone("SELECT FROM items").await;
    }
}

/// The cast's function claims to be immutable, so nothing in the schema shows that the read writes. Its notice
/// has the batch abandoned.
#[tokio::test]
async fn a_hidden_write_is_made_once_though_its_batch_is_abandoned() {
    let mut readers = Readers::of(2, "").await;
    readers.cluster.sharded("visits", "id", "id int8").await;
    let code = "CREATE FUNCTION visit(int8) RETURNS int8 LANGUAGE sql AS 'SELECT $1'; \
        CREATE FUNCTION ring(int8) RETURNS circle LANGUAGE plpgsql IMMUTABLE \
            AS $$ BEGIN RAISE NOTICE 'seen'; RETURN circle('(0,0)', visit($1)); END $$; \
        CREATE CAST (int8 AS circle) WITH FUNCTION ring(int8) AS IMPLICIT; \
        CREATE EXTENSION tablefunc; ALTER EXTENSION tablefunc ADD FUNCTION ring(int8); \
        CREATE OR REPLACE FUNCTION visit(int8) RETURNS int8 LANGUAGE sql AS 'INSERT INTO visits VALUES ($1) RETURNING id'";
    readers.cluster.both(code).await;
    let sql = format!("SELECT radius(id) FROM items WHERE id = {}", readers.key);
    readers.same(&vec![Script::new().send_query(&sql); 2]).await;
    assert_eq!(readers.counts().await, [2.0, 1.0]);
    assert_eq!(lines(&readers.cluster.same(Script::queries(["SELECT count(*) FROM visits"])).await, "Row"), ["2"]);
}

#[tokio::test]
async fn what_might_show_if_it_ran_twice_or_in_company_is_never_batched() {
    let mut readers = Readers::of(0, "").await;
    let code = "CREATE FUNCTION act(int8) RETURNS bool LANGUAGE sql AS 'SELECT random() < 2'; \
        CREATE FUNCTION pose(int8) RETURNS bool LANGUAGE sql STABLE AS 'SELECT act($1)'; \
        CREATE VIEW posed AS SELECT id FROM items WHERE pose(id)";
    readers.cluster.both(code).await;
    readers.cluster.sharded("guarded", "id", "id int8").await;
    readers.cluster.both("CREATE POLICY p ON guarded USING (pose(id))").await;
    readers.cluster.server.pauses.arm(OPEN);
    for start in [
        "UPDATE items SET note = 'x'",
        "SELECT FROM (SELECT * FROM items FOR SHARE) locked",
        "SELECT random() FROM items",
        "SELECT pose(id) FROM items",
        "SELECT (id::int8).pg_try_advisory_xact_lock FROM items",
        "SELECT now() = statement_timestamp() FROM items",
        "SELECT txid_current() FROM items",
        "SELECT pg_current_xact_id() FROM items",
        "SELECT FROM posed",
        "SELECT FROM guarded",
    ] {
        for _ in 0..2 {
            readers.assert_runs_alone(start).await;
        }
    }
    let config = std::fs::read_to_string(readers.cluster.config_path()).unwrap();
    readers.cluster.reload(&format!("pipeline_reads = false\n{config}")).await;
    // A login has its thread take on the new settings.
    readers.cluster.proxy().await;
    for _ in 0..2 {
        readers.assert_runs_alone("SELECT FROM items").await;
    }
}

/// With no pause and no switch. Each client owns a row, and a few of its reads fail.
#[tokio::test]
async fn busy_clients_come_to_share_requests_and_read_their_own_writes() {
    let cluster = Cluster::builder().setting("threads = 1").start().await;
    cluster.sharded("counts", "id", "id int PRIMARY KEY, n int").await;
    cluster.both("INSERT INTO counts SELECT generate_series(0, 15), 0").await;
    let clients = join_all((0..16).map(|_| cluster.proxy())).await;
    let mut round = 0;
    let count = async |id: usize, client: &Client, round: usize| {
        run(client, &format!("UPDATE counts SET n = {round} WHERE id = {id}")).await;
        let read = |by: usize| format!("SELECT id, n / {by} FROM counts WHERE id = {id}");
        for _ in 0..20 {
            assert_eq!(rows(client, &read(1)).await, [format!("{id}|{round}")]);
        }
        if round % 16 == id {
            assert_eq!(sqlstate(client, &read(0)).await, "22012");
        }
    };
    wait_until("reads are shared", async || {
        round += 1;
        join_all(clients.iter().enumerate().map(|(id, client)| count(id, client, round))).await;
        cluster.server.metric(SHARED).await > 300.0
    })
    .await;
}
