use super::*;

#[tokio::test]
async fn a_function_that_is_one_query_reads_every_key() {
    let cluster = Cluster::builder().user("clerk", "").start().await;
    let script = "
        rule: SELECT keyway.shard_table('loan', 'member')
        CREATE TABLE loan (member int, copy int, state text); CREATE TABLE wanted (copy int)
        INSERT INTO loan SELECT g % 12, g + 100, (ARRAY['open', 'done'])[g % 2 + 1] FROM generate_series(1, 30) g; INSERT INTO wanted VALUES (103), (5), (NULL)
        CREATE FUNCTION on_loan(c int) RETURNS boolean LANGUAGE sql STABLE AS 'SELECT EXISTS (SELECT FROM loan WHERE copy = c)'
        CREATE FUNCTION holder(int) RETURNS bigint LANGUAGE sql STRICT RETURN (SELECT coalesce(max(member), -1) FROM loan WHERE copy = $1)
        CREATE FUNCTION loans_in(state text) RETURNS SETOF loan STABLE LANGUAGE sql AS 'SELECT * FROM loan WHERE state = loans_in.state ORDER BY copy;'
        CREATE FUNCTION totals(least_copy int) RETURNS TABLE (s text, n int) LANGUAGE sql BEGIN ATOMIC SELECT state, count(*) FROM loan WHERE copy >= least_copy GROUP BY 1; END
        CREATE FUNCTION held(who int) RETURNS bigint LANGUAGE sql STABLE AS 'SELECT count(*) FROM loan WHERE member = who'
        CREATE FUNCTION last_free() RETURNS int LANGUAGE sql STABLE AS 'SELECT copy FROM wanted WHERE NOT on_loan(copy) ORDER BY 1'
        SELECT on_loan(103), on_loan(c => 7), holder(104), holder(NULL), holder(1), last_free()
        SELECT copy, on_loan(copy), holder(copy) FROM wanted
        SELECT copy FROM loans_in('open') ORDER BY 1
        SELECT l.member, s, n, pg_typeof(n) FROM totals(110) JOIN loans_in('done') l ON l.state = s
        SELECT * FROM holder(1) h, on_loan(103)
        SELECT held(1), held(2), held(3), held(4), held(1 + 4)
        SELECT held(copy - 100) FROM wanted
        direct: SELECT held(3)
        UPDATE wanted SET copy = 0 WHERE on_loan(copy) RETURNING *
        refused: UPDATE wanted SET copy = holder(copy)
        CREATE FUNCTION guarded() RETURNS bigint LANGUAGE sql SECURITY DEFINER AS 'SELECT count(*) FROM loan'
        refused: SELECT guarded()
        GRANT SELECT ON loan TO clerk; REVOKE ALL ON FUNCTION on_loan FROM PUBLIC";
    agree(&cluster, script).await;
    let clerk = cluster.proxy_login().user("clerk").connect().await;
    assert_eq!(sqlstate(&clerk, "SELECT on_loan(103)").await, "42501");
    assert_eq!(clerk.query_one("SELECT holder($1)", &[&104]).await.unwrap().get::<_, i64>(0), 4);
}

#[tokio::test]
async fn a_routine_keeps_to_the_keys_that_it_is_given() {
    let cluster = Cluster::new().await;
    let [a, b] = cluster.keys().await;
    let script = format!(
        "rule: SELECT keyway.shard_table('purses', 'branch')
        CREATE TABLE purses (branch bigint, holder int, balance int)
        INSERT INTO purses VALUES ({a}, 1, 100), ({b}, 2, 100), ({b}, 3, 100)
        CREATE PROCEDURE pay(here bigint, giver int, there bigint, taker int) LANGUAGE plpgsql AS 'BEGIN UPDATE purses SET balance = balance - 5 WHERE branch = here AND holder = giver; UPDATE purses SET balance = balance + 5 WHERE branch = there AND holder = taker; END'
        CREATE FUNCTION either(bigint, bigint) RETURNS int LANGUAGE plpgsql AS 'BEGIN RETURN (SELECT sum(balance) FROM purses WHERE branch IN ($1, $2)); END'
        CALL pay({b}, 2, {b}, 3)
        refused: CALL pay({a}, 1, {b}, 3)
        direct: SELECT either({b}, {b})
        refused: SELECT either({a}, {b})
        SELECT either(branch, branch) FROM purses
        CREATE FUNCTION least_of(bigint, int) RETURNS int LANGUAGE plpgsql AS 'DECLARE place ALIAS FOR $1; answer ALIAS FOR $2; BEGIN /* by search_path */ SELECT min(balance) INTO answer FROM purses WHERE branch = place; RETURN answer; END'
        direct: SELECT least_of({b}, 0)
        CREATE FUNCTION next_to(bigint) RETURNS int LANGUAGE plpgsql AS 'DECLARE place ALIAS FOR $1; BEGIN place := place + 1; RETURN (SELECT min(balance) FROM purses WHERE branch = $1); END'
        refused: SELECT next_to({b})
        CREATE FUNCTION named(own bigint) RETURNS int LANGUAGE plpgsql AS 'DECLARE place ALIAS FOR own; BEGIN place := 3; RETURN (SELECT min(balance) FROM purses WHERE branch = own); END'
        refused: SELECT named({b})
        TABLE purses"
    );
    agree(&cluster, &script).await;
}
