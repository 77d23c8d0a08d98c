use super::*;

const TABLES: &str = "
    rule: SELECT keyway.shard_table('cart', 'owner'), keyway.shard_table('note', 'owner'), keyway.shard_table('pair', 'a, b')
    rule: SELECT keyway.global_index('cart', 'token')
    CREATE TABLE cart (id bigserial PRIMARY KEY, owner bigint, token text UNIQUE, n int)
    CREATE TABLE note (owner bigint, n int); CREATE TABLE pair (a text, b int)
    INSERT INTO cart (owner, token, n) SELECT nullif(g % 9, 0), 't' || g, g FROM generate_series(1, 30) g
    INSERT INTO note VALUES (NULL, 1), (1, 2), (2, 3), (3, 4), (NULL, 5), (NULL, 5)
    INSERT INTO pair VALUES ('x', 1), ('x', NULL), (NULL, 2), (NULL, NULL), ('y', 3)";

#[tokio::test]
async fn rows_with_a_null_key_are_like_any_others() {
    let cluster = Cluster::new().await;
    let script = "
        INSERT INTO cart (n) VALUES (31)
        direct: INSERT INTO cart (owner, n) VALUES (NULL, 32)
        direct: SELECT n FROM cart WHERE owner IS NULL
        direct: SELECT n FROM cart WHERE owner IS NOT DISTINCT FROM NULL
        SELECT n FROM cart WHERE owner = 3 OR owner IS NULL
        SELECT n FROM cart WHERE token = 't9'
        SELECT * FROM pair WHERE a = 'x'
        SELECT * FROM pair WHERE a = 'x' AND b IS NULL
        SELECT a, b, count(*) FROM pair GROUP BY 1, 2
        SELECT owner, count(*), count(DISTINCT owner) FROM cart GROUP BY owner
        SELECT c.n FROM cart c LEFT JOIN note USING (owner) WHERE note.owner IS NULL
        SELECT count(*) FROM cart a JOIN cart b ON a.id = b.id
        SELECT n FROM cart WHERE owner NOT IN (SELECT owner FROM note)
        SELECT n, owner IN (SELECT owner FROM note) FROM cart
        INSERT INTO note SELECT note.owner, 100 + c.n FROM cart c LEFT JOIN note USING (owner) WHERE c.n < 9
        UPDATE note SET n = n + 1000 WHERE n IN (SELECT n FROM cart WHERE n < 6)
        UPDATE cart SET n = (SELECT count(*) FROM note WHERE note.n > cart.n) WHERE n IN (SELECT n - 1000 + 8 FROM note)
        SELECT n FROM cart ORDER BY n DESC LIMIT 5 FOR UPDATE
        UPDATE cart SET owner = 7 WHERE owner IS NULL AND n > 20
        UPDATE cart SET owner = NULL WHERE owner < 4
        MERGE INTO note USING (VALUES (NULL::bigint), (5)) s (owner) ON note.owner = s.owner WHEN NOT MATCHED THEN INSERT VALUES (s.owner, 0)
        SELECT owner, token, n FROM cart
        TABLE note";
    agree(&cluster, &format!("{TABLES}{script}")).await;
    cluster
        .same(Script::new().copy("COPY pair FROM STDIN", ["z\t\\N\n\\N\t7\nz\t7\n"]).query("TABLE pair ORDER BY 1, 2"))
        .await;
    assert_verified(&cluster).await;
}

#[tokio::test]
async fn they_move_with_their_shard() {
    let pauses = Pauses::create();
    let cluster = Cluster::new().await;
    agree(&cluster, TABLES).await;
    pauses.arm("move-following");
    let mut mover = cluster.spawn(&["move", "--shards", "0-9", "--to", "m3"], &[pauses.env()]);
    pauses.reached("move-following").await;
    let changes = "
        INSERT INTO note VALUES (NULL, 6); DELETE FROM note WHERE n = 1; UPDATE note SET n = 7 WHERE n = 5
        UPDATE cart SET n = -n WHERE owner IS NULL; UPDATE pair SET b = NULL WHERE a = 'y'
        SELECT count(*) FROM note";
    agree(&cluster, changes).await;
    pauses.release("move-following");
    assert!(mover.wait().await.success(), "{}", mover.output());
    agree(&cluster, "TABLE note \n TABLE pair \n direct: SELECT n FROM cart WHERE owner IS NULL").await;
    assert_eq!(cluster.on_machines("SELECT count(*) FROM note WHERE owner IS NULL").await, ["0", "0", "3", "0"]);
    assert_verified(&cluster).await;
}
