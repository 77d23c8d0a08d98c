//! Seeded random writes under constraints that span machines. `KEYWAY_RANDOM_QUERIES` and `KEYWAY_RANDOM_SEED` choose the run.

use rand::prelude::*;

use super::*;
use crate::random::setting;

const SCHEMA: &str = "
    rule: SELECT keyway.shard_table('person', 'org'), keyway.shard_table('post', 'id'), keyway.shard_table('note', 'org')
    CREATE TABLE firm (id int PRIMARY KEY)
    CREATE TABLE person (org int, id int PRIMARY KEY, email text, active bool, firm int REFERENCES firm ON DELETE SET NULL)
    CREATE UNIQUE INDEX ON person (lower(email)) WHERE active
    CREATE TABLE post (id int PRIMARY KEY, author int REFERENCES person ON DELETE CASCADE ON UPDATE CASCADE, slug int, UNIQUE (author, slug))
    CREATE TABLE note (org int, post int REFERENCES post ON DELETE SET NULL)
    CREATE TABLE pin (post int REFERENCES post INITIALLY DEFERRED)";
const CONTENTS: &str = "SELECT f::text FROM firm f UNION ALL SELECT p::text FROM person p UNION ALL SELECT p::text FROM post p \
                        UNION ALL SELECT n::text FROM note n UNION ALL SELECT 'pin' || p::text FROM pin p";

/// Each `#` is a small number, `~` one or a null, and `@` an address. No outcome depends on the order of rows.
const WRITES: &[&str] = &[
    "INSERT INTO firm VALUES (#), (#) ON CONFLICT DO NOTHING",
    "INSERT INTO person VALUES (~, #, @, # > 3, NULL)",
    "INSERT INTO person VALUES (~, #, @, true, ~), (#, #, @, false, NULL)",
    "INSERT INTO person VALUES (~, #, @, true, NULL) ON CONFLICT DO NOTHING",
    "INSERT INTO person VALUES (#, #, @, true, ~) ON CONFLICT (id) DO UPDATE SET email = excluded.email RETURNING *",
    "INSERT INTO person VALUES (#, #, @, true) ON CONFLICT (lower(email)) WHERE active DO UPDATE SET firm = ~ RETURNING *",
    "INSERT INTO post VALUES (#, ~, # % 2)",
    "INSERT INTO post SELECT #, id, 0 FROM person WHERE id = #",
    "INSERT INTO post VALUES (#, #, 1) ON CONFLICT (author, slug) DO NOTHING",
    "INSERT INTO note SELECT ~, id FROM post WHERE id % 3 = # % 3",
    "INSERT INTO pin VALUES (#)",
    "UPDATE person SET email = @, active = # > 2 WHERE id = #",
    "UPDATE person SET id = # WHERE id = #",
    "UPDATE person SET firm = ~ WHERE org > #",
    "UPDATE post SET author = ~ WHERE id = #",
    "UPDATE note SET org = ~ WHERE post = #",
    "DELETE FROM firm WHERE id = #",
    "DELETE FROM person WHERE org = # RETURNING id",
    "DELETE FROM post WHERE author = #",
    "DELETE FROM note WHERE post IS NULL",
    "DELETE FROM pin WHERE post > #",
];

/// One to three statements, which are one transaction.
fn transaction(random: &mut StdRng) -> String {
    let writes: Vec<&str> =
        (0..random.random_range(1..=3)).map(|_| WRITES[random.random_range(..WRITES.len())]).collect();
    let fill = |own: char| match (own, random.random_range(0..10)) {
        ('~', 0..3) => "NULL::int".to_owned(),
        ('#' | '~', number) => number.to_string(),
        ('@', number) => format!("'{}{}'", ["a", "A"][number % 2], number / 2),
        _ => own.to_string(),
    };
    writes.join("; ").chars().map(fill).collect()
}

/// Holds a move, whose target has copies of the rows that must not count.
async fn hold_a_move(cluster: &Cluster, pauses: &Pauses) -> Process {
    pauses.arm("move-following");
    let mover = cluster.spawn(&["move", "--shards", "1024-2047", "--to", "m3"], &[pauses.env()]);
    pauses.reached("move-following").await;
    mover
}

#[tokio::test]
async fn they_end_as_on_one_postgres() {
    let (cluster, pauses) = (Cluster::new().await, Pauses::create());
    agree(&cluster, SCHEMA).await;
    let (proxy, oracle) = (cluster.proxy().await, cluster.oracle().await);
    let (mut random, count) =
        (StdRng::seed_from_u64(setting("KEYWAY_RANDOM_SEED", 1)), setting("KEYWAY_RANDOM_QUERIES", 150));
    let (mut refused, mut mover) = (Vec::new(), None);
    for number in 0..count {
        if number == count / 2 {
            mover = Some(hold_a_move(&cluster, &pauses).await);
        }
        let sql = transaction(&mut random);
        // A statement may break several constraints, and either may be met first.
        let class = |state: String| state[..2].to_owned();
        match answer(&proxy, &sql).await.map_err(class) {
            Err(state) if state == "0A" => refused.push(sql.clone()),
            got => assert_eq!(got, answer(&oracle, &sql).await.map_err(class), "{sql}"),
        }
        assert_eq!(answer(&proxy, CONTENTS).await, answer(&oracle, CONTENTS).await, "after {sql}");
    }
    assert!(refused.len() as u64 * 20 < count, "{refused:#?}");
    pauses.release("move-following");
    assert!(mover.unwrap().wait().await.success());
    assert_eq!(answer(&proxy, CONTENTS).await, answer(&oracle, CONTENTS).await);
    assert_verified(&cluster).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn racing_ones_break_no_constraint_while_shards_move() {
    const BROKEN: &str = "
        SELECT 'id' FROM person GROUP BY id HAVING count(*) > 1
        UNION ALL SELECT 'email' FROM person WHERE active GROUP BY lower(email) HAVING count(*) > 1
        UNION ALL SELECT 'slug' FROM post WHERE author IS NOT NULL GROUP BY author, slug HAVING count(*) > 1
        UNION ALL SELECT 'firm' FROM person WHERE firm NOT IN (SELECT id FROM firm) AND firm IS NOT NULL
        UNION ALL SELECT 'author' FROM post WHERE author NOT IN (SELECT id FROM person) AND author IS NOT NULL
        UNION ALL SELECT 'post' FROM (SELECT post FROM note UNION ALL SELECT post FROM pin) own
                  WHERE post NOT IN (SELECT id FROM post) AND post IS NOT NULL";
    let (cluster, pauses) = (Cluster::new().await, Pauses::create());
    agree(&cluster, SCHEMA).await;
    let (mut mover, count) = (hold_a_move(&cluster, &pauses).await, setting("KEYWAY_RANDOM_QUERIES", 150) / 3);
    let write = async |client: u64| {
        let proxy = cluster.proxy().await;
        let (mut random, mut committed) = (StdRng::seed_from_u64(setting("KEYWAY_RANDOM_SEED", 1) * 4 + client), 0);
        for number in 0..count {
            if (client, number) == (0, count / 2) {
                pauses.release("move-following");
            }
            let sql = transaction(&mut random);
            match answer(&proxy, &sql).await {
                Ok(_) => committed += 1,
                Err(state) => assert!(["23", "40", "0A"].contains(&&state[..2]), "{sql} gave {state}"),
            }
            assert_eq!(rows(&proxy, BROKEN).await, [""; 0], "after {sql}");
        }
        assert!(committed * 4 > count, "only {committed} have committed");
    };
    futures::future::join_all((0..4).map(write)).await;
    assert!(mover.wait().await.success(), "{}", mover.output());
    assert_verified(&cluster).await;
}
