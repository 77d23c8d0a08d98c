//! Naming the tenant once, in a setting.

use super::*;

const DOCS: &str = "
    rule: SELECT keyway.shard_table(t, 'org') FROM unnest('{doc,seat}'::text[]) t; SELECT keyway.shard_table('log', 'n')
    CREATE FUNCTION tenant() RETURNS int LANGUAGE plpgsql STABLE AS $$ BEGIN RETURN nullif(current_setting('app.org', true), ''); END $$
    CREATE TABLE doc (id int PRIMARY KEY, org int DEFAULT tenant(), body text); CREATE TABLE seat (org int, login name); CREATE TABLE log (n int)
    INSERT INTO doc SELECT g, g % 20, 'b' || g FROM generate_series(1, 80) g; INSERT INTO log SELECT generate_series(1, 30)
    INSERT INTO seat SELECT g, 'clerk' FROM generate_series(1, 20, 2) g; GRANT ALL ON doc, seat, log TO clerk
    CREATE VIEW shown AS SELECT org AS firm, body FROM doc; CREATE VIEW total AS SELECT count(*) FROM doc; GRANT ALL ON shown, total TO clerk";

fn for_each_tenant(script: &str) -> String {
    (1..7).map(|org| script.replace("ORG", &org.to_string())).collect()
}

#[tokio::test]
async fn a_key_that_a_setting_gives_needs_one_machine() {
    let script = for_each_tenant(
        r#"
        SET app.org = ORG; SET app.claims = '{"orgs": "ORG"}'
        direct: SELECT body FROM doc WHERE org = current_setting('app.org')::int
        direct: SELECT count(*) FROM doc JOIN seat USING (org) WHERE seat.org::text = (SELECT current_setting('app.org'))
        direct: UPDATE doc SET body = 'x' WHERE org = ANY (string_to_array(current_setting('app.claims')::json ->> 'orgs', ',')::int[])
        direct: INSERT INTO doc (id) VALUES (100 + ORG) RETURNING org
        BEGIN; SAVEPOINT a; SELECT set_config('app.org', '1' || ORG, true)
        direct: SELECT body FROM doc WHERE org = tenant()
        ROLLBACK TO a
        direct: SELECT body FROM doc WHERE org = tenant()
        SET LOCAL app.org = 9; SELECT body FROM doc WHERE org = tenant(); COMMIT
        direct: SELECT body FROM doc WHERE org = tenant()
        SELECT body FROM doc WHERE org = tenant() + 7 OR org = tenant() + ORG"#,
    );
    let rest = "\nRESET app.org \n SELECT body FROM doc WHERE org = tenant() \n 22P02: SELECT FROM doc WHERE org = current_setting('app.org')::int";
    agree(&Cluster::builder().user("clerk", "").start().await, &format!("{DOCS}{script}{rest}")).await;
}

#[tokio::test]
async fn a_policy_routes_for_the_roles_that_it_binds() {
    let policies = "
        ALTER TABLE doc ENABLE ROW LEVEL SECURITY; ALTER TABLE seat ENABLE ROW LEVEL SECURITY
        CREATE POLICY own ON doc USING (org = tenant() OR current_setting('app.any_org', true) = 'on'); CREATE POLICY own ON seat USING (true)
        CREATE POLICY member ON doc AS RESTRICTIVE USING (org IN (SELECT org FROM seat WHERE login = current_user))
        refused: CREATE POLICY wide ON doc USING (EXISTS (SELECT FROM seat WHERE login = current_user))
        refused: CREATE POLICY wide ON doc USING (org IN (SELECT n FROM log WHERE n > (SELECT avg(n) FROM log)))";
    let script = for_each_tenant(
        "
        SET app.org = ORG; SELECT count(*) FROM doc
        SET ROLE clerk
        direct: SELECT count(*) FROM doc LEFT JOIN seat USING (org)
        direct: UPDATE doc SET body = body || '!'
        SELECT count(*), count(body) FROM seat LEFT JOIN doc USING (org)
        SELECT count(*) FROM shown
        42501: INSERT INTO doc VALUES (0, 17)
        BEGIN ISOLATION LEVEL SERIALIZABLE; DELETE FROM doc WHERE id > 60; SELECT count(*) FROM doc; COMMIT
        SET app.any_org = on; SELECT count(*) FROM doc; SET app.any_org = off; RESET ROLE",
    );
    let wider = "\nCREATE POLICY wide ON doc FOR SELECT TO clerk USING (id < 30); SET ROLE clerk \n TABLE doc";
    agree(&Cluster::builder().user("clerk", "").start().await, &format!("{DOCS}{policies}{script}{wider}")).await;
}

/// The oracle has the policy that the setting stands for.
#[tokio::test]
async fn keyway_key_acts_as_a_policy() {
    let cluster = Cluster::builder().user("clerk", "").start().await;
    agree(&cluster, DOCS).await;
    let (proxy, oracle) = (cluster.proxy().await, cluster.oracle().await);
    for table in ["doc", "seat"] {
        let policy = "USING (org = substr(current_setting('keyway.key'), 5)::int)";
        run(&oracle, &format!("ALTER TABLE {table} ENABLE ROW LEVEL SECURITY; CREATE POLICY own ON {table} {policy}"))
            .await;
    }
    run(&oracle, "ALTER VIEW shown SET (security_invoker)").await;
    let script = for_each_tenant(
        "
        SET ROLE clerk; SET keyway.key = 'org=ORG'
        direct: SELECT count(*) FROM doc d FULL JOIN seat ON d.id = seat.org -- all
        direct: SELECT * FROM shown WHERE firm > 0 OR true
        direct: WITH gone AS (DELETE FROM doc WHERE id > 60 OR id < 0 RETURNING id) SELECT max(id) FROM gone
        direct: UPDATE doc SET body = 'new', org = ORG;
        SELECT count(*) FROM log LEFT JOIN doc ON n = id WHERE body IS NULL
        INSERT INTO doc SELECT id + 100, org FROM doc RETURNING *
        42501: INSERT INTO doc VALUES (0, 17)
        42501: UPDATE doc SET org = 17
        42501: INSERT INTO doc VALUES (19, ORG) ON CONFLICT (id) DO UPDATE SET body = 'taken'
        INSERT INTO doc VALUES (ORG, ORG) ON CONFLICT (id) DO UPDATE SET body = 'own' WHERE doc.id > 0 RETURNING body
        BEGIN ISOLATION LEVEL SERIALIZABLE; SELECT set_config('keyway.key', 'org=1ORG', true); DECLARE c CURSOR FOR SELECT id FROM doc; FETCH ALL c; COMMIT",
    );
    let refused = "
        refused: SELECT * FROM total
        refused: COPY doc TO STDOUT
        refused: DO $$ BEGIN DELETE FROM doc WHERE org = 9; END $$
        refused: INSERT INTO doc SELECT 200 + n, n FROM log";
    agree_on(&proxy, &oracle, &format!("{script}{refused}")).await;
    run(&proxy, "EXPLAIN ANALYZE DELETE FROM doc").await;
    run(&oracle, "DELETE FROM doc").await;
    agree(&cluster, "TABLE doc").await;
    assert_eq!(sqlstate(&proxy, "SET keyway.key = 42").await, "22023");
    assert_eq!(sqlstate(&proxy, "SET keyway.key = 'ogr=1'; SELECT FROM doc").await, "22023");
}
