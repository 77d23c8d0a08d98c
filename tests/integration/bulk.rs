//! Long statements and large values.

use crate::fixtures::*;
use crate::support::*;

#[tokio::test]
async fn long_lists_mean_what_they_do_in_postgres() {
    let cluster = Cluster::new().await;
    cluster.sharded("long", "id", "id int PRIMARY KEY, note text DEFAULT 'none', at timestamptz DEFAULT now()").await;
    run(&cluster.proxy().await, "SELECT keyway.shard_table('pairs', 'name, n')").await;
    cluster.both("CREATE TABLE pairs (name varchar(4), n int)").await;
    cluster.reference("kinds", "id int PRIMARY KEY").await;
    let [a, b, ..] = cluster.keys::<4>().await;
    let notes = ["'it''s $1, (a)'", "NULL", "DEFAULT", "upper('x') -- ),\n", "$$a$$ || 2", "E'\\''::text"];
    let insert = |first: i64, rest: &str| {
        let rows = list(first..first + 1200, |id| format!("({}, {id})", notes[id.unsigned_abs() as usize / 7 % 6]));
        format!("INSERT INTO long (note, id) VALUES {rows}{rest}")
    };
    let (same, ids) = (list(0..150, |_| a.to_string()), list(-50..150, |id| id.to_string()));
    let script = Script::queries([
        insert(-600, " RETURNING id, note"),
        insert(0, " ON CONFLICT (id) DO NOTHING RETURNING id"),
        insert(2000, ", ('duplicate', 5)"),
        insert(2000, ", ('no key', NULL)"),
        insert(2000, ", ('unreadable', 'x')"),
        insert(2000, ", ('short')"),
        insert(2000, ", ('rounded', 9000.7)"),
        insert(4000, ", ('computed', 9000 + 2)"),
        insert(6000, ", ((SELECT max(note) FROM long WHERE id = 7), 9003)"),
        format!("INSERT INTO long VALUES {} LIMIT 70", list(10000..10100, |id| format!("({id})"))),
        format!("INSERT INTO pairs VALUES {}", list(0..200, |n| format!("('{n}     ', {n}::int8)"))),
        format!("INSERT INTO kinds VALUES {}", list(0..200, |n| format!("({n})"))),
        // The second of each pair has the first's route.
        format!("INSERT INTO pairs VALUES {}, ('a', {a})", list(0..99, |_| format!("('a', {a})"))),
        format!("INSERT INTO pairs VALUES {}, ('zz', 77)", list(0..99, |_| format!("('a', {a})"))),
        format!("SELECT id FROM long WHERE id IN ({same}, {a}) ORDER BY id"),
        format!("SELECT id FROM long WHERE id IN ({same}, {b}) ORDER BY id"),
        format!("SELECT count(*) FROM long WHERE id IN ({same}, NULL, -{a}, '{b}')"),
        format!("SELECT count(*) FROM long WHERE id IN ({same}, 1.0, 2.5, 1e1)"),
        format!("SELECT count(DISTINCT note) FROM long WHERE id NOT IN ({ids})"),
        format!("SELECT id IN ({ids}), count(*) FROM long GROUP BY id IN ({ids}) ORDER BY 1"),
        format!("SELECT sum(id) FROM long WHERE id = ANY (ARRAY[{}])", list(0..99, |id| format!("'{id}'::int8"))),
        format!("SELECT count(*) FROM pairs JOIN kinds ON n = id WHERE name = 'a' AND n IN ({same})"),
        format!(
            "UPDATE long SET note = n FROM (VALUES {}, (-3, NULL)) v (k, n) WHERE id = k",
            list(0..2000, |k| format!("({k}, 'v{k}')"))
        ),
        format!(
            "SELECT sum(column2), min(column3) FROM long JOIN (VALUES {}) v ON id = column1",
            list(0..2000, |k| format!("({k}::int8, {k}.5, NULL)"))
        ),
        format!(
            "SELECT count(*) FROM long JOIN (VALUES (1), {}, (2 + 1)) v (k) ON id = k",
            list(0..4000, |k| format!("({k})"))
        ),
        format!("DELETE FROM long WHERE id = ANY (ARRAY[{ids}]::int[])"),
    ]);
    let numbers = Vec::from_iter(20000..20200);
    let values: Vec<&dyn ToString> = numbers.iter().map(|own| own as &dyn ToString).collect();
    let rows = list(1..=100, |n| format!("(${}, '$1' || ${n})", 201 - n));
    let script = script
        .statement(&format!("INSERT INTO long VALUES {rows} RETURNING id, note"), &values)
        .statement(&format!("SELECT sum(id) FROM long WHERE id IN ({})", list(1..=200, |n| format!("${n}"))), &values)
        .sync()
        .query("SELECT id, note FROM long ORDER BY id; SELECT * FROM pairs ORDER BY n, name COLLATE \"C\"")
        .query("SELECT count(DISTINCT at) FROM long");
    assert_eq!(lines(&cluster.same(script).await, "Error"), ["23505", "23502", "22P02", "42601"]);
    assert_placed(&cluster, "long", "id").await;
}

#[tokio::test]
async fn others_are_served_while_a_long_statement_is_planned() {
    let (cluster, _) = items(Cluster::builder().setting("threads = 1")).await;
    let (mut client, pauses) = (cluster.proxy_login().raw().await, &cluster.server.pauses);
    let sql = format!("INSERT INTO items VALUES {}", list(1000..4000, |id| format!("({id}, '')")));
    pauses.arm("planning-aside");
    client.play(&Script::new().send_query(&sql)).await;
    pauses.reached("planning-aside").await;
    assert_eq!(value(&cluster.proxy().await, "SELECT count(*) FROM items").await, "100");
    client.cancel().await;
    assert_eq!(client.play(&Script::new().until_ready()).await, ["Error 57014", "Ready I"]);
    pauses.release("planning-aside");
    client.query(&sql).await;
    assert_eq!(value(&cluster.proxy().await, "SELECT count(*) FROM items").await, "3100");
}

#[tokio::test]
async fn large_values_reach_every_copy_of_a_reference_table() {
    let cluster = Cluster::new().await;
    cluster.reference("files", "id int PRIMARY KEY, gone int, note text, body bytea, detail jsonb, n int").await;
    cluster.reference("keyless", "note varchar(100000)").await;
    let text = |count: usize| format!("(SELECT string_agg(md5(n::text), 'é\"') FROM generate_series(1, {count}) n)");
    let (long, short) = (text(16000), text(2000));
    for sql in [
        "ALTER TABLE files DROP gone; CREATE FUNCTION again() RETURNS trigger LANGUAGE plpgsql
         AS 'BEGIN UPDATE files SET n = 1 WHERE id = NEW.id; RETURN NULL; END';
         CREATE TRIGGER again AFTER INSERT ON files FOR EACH ROW WHEN (NEW.id = 3) EXECUTE FUNCTION again()",
        &format!(
            "INSERT INTO files VALUES (1, {long}, convert_to({short}, 'UTF8') || '\\x00ff', to_jsonb({short})), (2, '', '', '1')"
        ),
        &format!("INSERT INTO files VALUES (3, {short}), (4, {short}); UPDATE files SET n = 2, id = -id WHERE id < 3"),
        &format!("DELETE FROM files WHERE id = 4; INSERT INTO keyless VALUES ({short}), ({short} || 'b')"),
        "UPDATE keyless SET note = note || 'c' WHERE note LIKE '%b'",
    ] {
        cluster.both(sql).await;
    }
    let digest = "SELECT md5(string_agg(own, '' ORDER BY md5(own))) FROM (SELECT f::text FROM files f UNION ALL TABLE keyless) t (own)";
    assert_eq!(cluster.on_machines(digest).await, [value(&cluster.oracle().await, digest).await.as_str(); 4]);
    assert_empty(&cluster, "keyway.large_value").await;
}
