use super::*;

#[tokio::test]
async fn less_common_forms_of_writes() {
    let script = "
        rule: SELECT keyway.shard_table('wallets', 'id'), keyway.shard_table('gifts', 'wallet')
        CREATE TABLE wallets (id int PRIMARY KEY, owner text, cents int DEFAULT 5)
        CREATE TABLE gifts (wallet int, kind int); CREATE TABLE kinds (kind int, worth int)
        INSERT INTO wallets VALUES (unnest('{1,2,3,4,5,6}'::int[]), unnest('{a,b}'::text[]), DEFAULT) RETURNING *
        INSERT INTO wallets (owner, id, cents) VALUES ('z', generate_series(7, 20), '9')
        INSERT INTO gifts SELECT g, g % 3 FROM generate_series(15, 25) g; INSERT INTO kinds VALUES (1, 50), (2, 70)
        CREATE VIEW by_owner AS SELECT * FROM wallets ORDER BY owner; CREATE VIEW rich AS SELECT * FROM by_owner WHERE cents > 6 ORDER BY id
        UPDATE by_owner SET cents = cents + 1
        DELETE FROM rich WHERE id % 7 = 0 RETURNING id
        MERGE INTO wallets w USING gifts g JOIN kinds k ON k.kind = g.kind ON w.id = g.wallet WHEN MATCHED THEN UPDATE SET cents = k.worth WHEN NOT MATCHED THEN INSERT VALUES (g.wallet, to_json(k)::text)
        MERGE INTO wallets USING gifts LEFT JOIN kinds USING (kind) ON id = wallet WHEN MATCHED AND worth IS NULL THEN DELETE
        direct: INSERT INTO wallets VALUES (1, 'x', 2) ON CONFLICT (id) DO UPDATE SET (id, owner, cents) = ROW(excluded.*)
        INSERT INTO wallets VALUES (2, 'x', 2), (3, 'y', 3) ON CONFLICT (id) DO UPDATE SET (id, owner, cents) = ROW(excluded.*)
        TABLE wallets";
    agree(&Cluster::new().await, script).await;
}

#[tokio::test]
async fn rows_by_ctid_and_partitions_by_name() {
    let script = "
        rule: SELECT keyway.shard_table('visits', 'site'), keyway.shard_table('readings', 'meter')
        CREATE TABLE visits (site bigint, age int)
        INSERT INTO visits SELECT nullif(g, 7), g % 8 FROM generate_series(1, 80) g
        DELETE FROM visits WHERE ctid IN (SELECT ctid FROM visits WHERE age = 7 LIMIT 100) RETURNING *
        DELETE FROM visits WHERE ctid = ANY (ARRAY(SELECT ctid FROM visits WHERE age = 1 ORDER BY site LIMIT 3))
        WITH batch AS (SELECT ctid FROM visits WHERE age = 2 ORDER BY site LIMIT 4 FOR UPDATE SKIP LOCKED) UPDATE visits v SET age = 20 FROM batch WHERE v.ctid = batch.ctid
        DELETE FROM visits WHERE ctid = (SELECT ctid FROM visits ORDER BY site DESC LIMIT 1)
        TABLE visits
        DELETE FROM visits WHERE ctid NOT IN (SELECT min(ctid) FROM visits GROUP BY age)
        SELECT age FROM visits
        refused: SELECT ctid FROM visits ORDER BY site
        refused: DELETE FROM visits WHERE ctid IN (SELECT '(0,1)'::tid FROM visits LIMIT 1)
        CREATE TABLE readings (meter int, yr int) PARTITION BY LIST (yr)
        CREATE TABLE old PARTITION OF readings FOR VALUES IN (1); CREATE TABLE new PARTITION OF readings DEFAULT
        INSERT INTO readings SELECT g, g % 2 FROM generate_series(1, 20) g
        SELECT tableoid::regclass, meter FROM readings ORDER BY meter
        SELECT tableoid::regclass::text, count(*) FROM readings GROUP BY 1 ORDER BY 1
        SELECT tableoid::regclass, count(*) FROM readings GROUP BY 1
        refused: SELECT tableoid FROM readings ORDER BY meter";
    agree(&Cluster::new().await, script).await;
}

#[tokio::test]
async fn an_api_servers_upsert_and_calls_with_a_grammar_of_their_own() {
    let upsert = |rows: &str| {
        format!(
            "WITH done AS (INSERT INTO papers SELECT * FROM json_to_recordset('[{rows}]') r (firm int, id int, title text) \
             WHERE set_config('api.added', '1', true) <> '0' ON CONFLICT (firm, id) DO UPDATE SET title = excluded.title \
             WHERE set_config('api.added', '0', true) <> '' RETURNING 1) SELECT count(*), current_setting('api.added') FROM done"
        )
    };
    let row = |firm: i32| format!(r#"{{"firm": {}, "id": 1, "title": "t{firm}"}}"#, firm % 6);
    let each: Vec<String> = (0..9).map(|firm| upsert(&row(firm))).collect();
    let script = format!(
        "rule: SELECT keyway.shard_table('papers', 'firm')
        CREATE TABLE papers (firm int, id int, title text, PRIMARY KEY (firm, id))
        {}
        refused: {}
        direct: SELECT xmlelement(NAME p, xmlattributes(upper(title) AS t), xmlforest(id AS n)), COLLATION FOR (title) FROM papers WHERE firm = 1
        SELECT substring(title SIMILAR 't#\"_#\"' ESCAPE '#'), title IS NOT NFC NORMALIZED FROM papers
        SELECT x.n FROM papers, XMLTABLE('/p' PASSING xmlparse(DOCUMENT '<p>' || id || '</p>') COLUMNS n int PATH '.') x WHERE firm = 2
        refused: SELECT xmlelement(NAME total, count(*)) FROM papers
        refused: SELECT xmlforest(rank() OVER (ORDER BY title) AS place) FROM papers",
        each.join("\n"),
        upsert(&(0..6).map(row).collect::<Vec<_>>().join(",")),
    );
    agree(&Cluster::new().await, &script).await;
}
