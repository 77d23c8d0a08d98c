//! Constraints are accepted only where one machine's rows are enough to enforce them.

use super::{as_owner, assert_refused, run_each};
use crate::support::{run, sqlstate};

#[tokio::test]
async fn a_constraint_needs_the_key_if_it_cant_be_probed() {
    let (_cluster, owner) = as_owner().await;
    let table = "CREATE TABLE t (k int, id bigserial PRIMARY KEY, token uuid UNIQUE DEFAULT gen_random_uuid(),
                                 n int GENERATED ALWAYS AS IDENTITY UNIQUE, email text, UNIQUE (email, k))";
    run_each(&owner, &["SELECT keyway.shard_table('t', 'k')", table]).await;
    run_each(&owner, &["CREATE UNIQUE INDEX ON t (k, lower(email))", "ALTER TABLE t ADD EXCLUDE (k WITH =)"]).await;
    let fold = "CREATE FUNCTION fold(text) RETURNS text LANGUAGE sql IMMUTABLE RETURN lower($1)";
    run_each(&owner, &[fold, "CREATE UNIQUE INDEX ON t (email) INCLUDE (k)", "ALTER TABLE t ALTER token DROP DEFAULT"])
        .await;
    for ddl in ["CREATE UNIQUE INDEX ON t (fold(email))", "ALTER TABLE t ADD EXCLUDE (email WITH =)"] {
        assert_refused(&owner, ddl).await;
    }
}

#[tokio::test]
async fn a_foreign_key_cant_lead_from_a_reference_table_to_another_kind() {
    let (_cluster, owner) = as_owner().await;
    let statements = [
        "SELECT keyway.shard_table('users', 'id')",
        "SELECT keyway.shard_table('orders', 'buyer')",
        "SELECT keyway.reference_table('countries')",
        "CREATE TABLE countries (code text PRIMARY KEY)",
        "CREATE TABLE settings (id int PRIMARY KEY, country text REFERENCES countries)",
        "CREATE TABLE users (id int8 PRIMARY KEY, country text REFERENCES countries)",
        "CREATE TABLE orders (buyer int4 REFERENCES users, seller int8 REFERENCES users, setting int REFERENCES settings)",
        "CREATE TABLE days (day int PRIMARY KEY) PARTITION BY LIST (day)",
    ];
    run_each(&owner, &statements).await;
    for ddl in [
        "ALTER TABLE orders ADD day int REFERENCES days",
        "ALTER TABLE countries ADD ruler int8 REFERENCES users",
        "ALTER TABLE countries ADD setting int REFERENCES settings",
    ] {
        assert_refused(&owner, ddl).await;
    }
}

#[tokio::test]
async fn a_foreign_key_follows_its_table_when_that_gets_a_rule() {
    let (_cluster, owner) = as_owner().await;
    let statements = [
        "SELECT keyway.shard_table('users', 'id')",
        "CREATE TABLE users (id int PRIMARY KEY)",
        "CREATE TABLE orders (buyer int REFERENCES users ON DELETE CASCADE)",
        "INSERT INTO users VALUES (1)",
        "INSERT INTO users VALUES (42)",
        "DELETE FROM users WHERE id = 1",
    ];
    run_each(&owner, &statements).await;
    assert_eq!(sqlstate(&owner, "INSERT INTO orders VALUES (1)").await, "23503");
    run_each(&owner, &["SELECT keyway.shard_table('orders', 'buyer')", "INSERT INTO orders VALUES (42)"]).await;
    assert_eq!(sqlstate(&owner, "INSERT INTO orders VALUES (1)").await, "23503");
}

#[tokio::test]
async fn policies_may_not_read_rows_that_are_elsewhere() {
    let (_cluster, owner) = as_owner().await;
    let statements = [
        "SELECT keyway.shard_table('t', 'k')",
        "SELECT keyway.reference_table('tenants')",
        "CREATE TABLE t (k int)",
        "CREATE TABLE tenants (k int)",
        "CREATE TABLE grants (k int)",
        "CREATE VIEW over_t AS SELECT k FROM t",
        "CREATE VIEW over_grants AS SELECT k FROM grants",
    ];
    run_each(&owner, &statements).await;
    run(&owner, "CREATE POLICY known ON t USING (k IN (SELECT k FROM tenants))").await;
    assert_refused(&owner, "CREATE POLICY granted ON t USING (k IN (SELECT k FROM over_grants))").await;
    assert_refused(&owner, "CREATE POLICY used ON grants USING (k IN (SELECT k FROM over_t))").await;
}
