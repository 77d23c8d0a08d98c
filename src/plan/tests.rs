use std::sync::Arc;

use serde_json::json;

use super::*;
use crate::placement::schema::{Objects, Schema};
use crate::placement::{Key, MachineSet, ShardMap};
use crate::sql::constant::Values;
use crate::sql::names::Names;
use crate::sql::shape::Shape;
use crate::sql::text::Text;
use crate::wire::oid::INT8;

/// `customers` and `orders` by customer, `reviews` by product, the reference table `plans`, and the plain `settings`.
fn schema() -> Schema {
    let table = |family: u32, name: &str, placement, columns: [&str; 3]| {
        let columns = columns.map(|name| json!({"name": name, "type_oid": INT8, "key_kind": "integer"}));
        json!({"schema": "public", "name": name, "family": family, "placement": placement, "columns": columns, "primary_key": [0]})
    };
    let by = |key: usize| json!({"sharded": {"key": [key], "scheme": {"kinds": ["integer"]}}});
    let relations = [
        table(1, "customers", by(0), ["id", "plan_id", "age"]),
        table(2, "orders", by(1), ["id", "customer_id", "total"]),
        table(3, "reviews", by(1), ["id", "product_id", "customer_id"]),
        table(4, "plans", json!("reference"), ["id", "price", "seats"]),
        table(5, "settings", json!("plain"), ["id", "low", "high"]),
    ];
    let functions = ["count", "sum"].map(|name| json!({"schema": "pg_catalog", "name": name, "aggregate": true}));
    let objects = |json| serde_json::from_value::<Objects>(json).unwrap();
    Schema::new(objects(json!({"relations": relations})), Arc::new(objects(json!({"functions": functions})).into()))
}

/// The machines, of four with the third as home, and how the statement runs on them.
fn plan(sql: &str) -> crate::error::Result<(MachineSet, String)> {
    let (schema, text, mut shape, mut map) = (schema(), Text::new(sql, true), Shape::default(), ShardMap::even(4)?);
    map.home = 2;
    let names =
        Names { schema: &schema, path: &["pg_catalog".into(), "public".into()], temporary: &[], fired_apart: None };
    let route = route(&text, names, 100)?;
    shape.scan(0, sql.as_bytes(), true);
    let (literals, arguments) = (&shape.literals, &Default::default());
    let machines =
        route.machines(&Values { sql: sql.as_bytes(), literals, standard_strings: true, arguments, types: &[] }, &map);
    let terms = Terms { trust: Trust::Constants, machines: 4, owned_only: false, cut: None };
    let way = match () {
        () if machines.len() <= 1 => "direct".to_owned(),
        () if let Some(refusal) = &route.unsplittable => return Err(crate::error::Error::clone(refusal)),
        () if route.as_written => "as written".to_owned(),
        () => match spread(&text, names, route.needs_home, terms, 100)? {
            Spread { merge: Some(_), .. } => "merge".to_owned(),
            Spread { pipeline, .. } => pipeline?.summary(),
        },
    };
    Ok((machines, way))
}

#[test]
fn a_statement_goes_to_the_owners_of_its_keys() {
    let owners =
        |keys: &[i64]| keys.iter().map(|&key| ShardMap::even(4).unwrap().owner(Key::Integer(key).shard())).collect();
    for (sql, expected) in [
        ("SELECT * FROM orders WHERE customer_id = 42", owners(&[42])),
        ("SELECT FROM orders o JOIN customers c ON c.id = o.customer_id, plans WHERE c.id = '7'", owners(&[7])),
        ("DELETE FROM orders WHERE customer_id IN (1, 2) OR customer_id = 3", owners(&[1, 2, 3])),
        ("INSERT INTO orders VALUES (9, 5, 0)", owners(&[5])),
        ("SELECT * FROM orders WHERE customer_id = 42 OR total = 1", (0..4).collect()),
        ("SELECT * FROM plans", MachineSet::EMPTY),
        ("SELECT * FROM settings", MachineSet::only(2)),
        ("UPDATE plans SET price = 1", MachineSet::only(2)),
    ] {
        assert_eq!(plan(sql).unwrap().0, expected, "{sql}");
    }
}

#[test]
fn a_statement_on_several_machines_takes_the_cheapest_way_that_is_right() {
    for (sql, expected) in [
        ("SELECT customer_id, sum(total) FROM orders GROUP BY 1", "as written"),
        ("SELECT total, count(*) FROM orders GROUP BY 1", "merge"),
        ("SELECT * FROM orders ORDER BY total LIMIT 5", "merge"),
        ("SELECT count(DISTINCT total) FROM orders", "2 steps"),
        ("SELECT o.id FROM orders o JOIN reviews r ON r.customer_id = o.customer_id", "2 steps"),
        ("INSERT INTO orders VALUES (1, 1, 0), (2, 2, 0), (3, 3, 0), (4, 4, 0)", "rows split by key"),
    ] {
        assert_eq!(plan(sql).unwrap().1, expected, "{sql}");
    }
}

#[test]
fn what_cant_be_right_on_several_machines_is_refused() {
    for sql in ["DELETE FROM orders WHERE ctid = '(0,1)'", "SELECT * FROM orders TABLESAMPLE system_rows(5)"] {
        assert_eq!(plan(sql).unwrap_err().code(), "0A000", "{sql}");
    }
}

#[test]
fn a_form_that_cant_be_read_is_refused_with_its_cause() {
    for (sql, cause) in [
        ("SELECT FROM orders, ROWS FROM (abs(1))", "uses syntax that Keyway can't analyze"),
        ("SET x = (SELECT 1 FROM orders)", "a statement other than a query"),
        ("(SELECT * INTO copy FROM orders)", "SELECT INTO is not supported with"),
        (r#"SELECT U&"\0001" FROM orders"#, "a name with a control character"),
        ("SELECT sum(total LIMIT 1) FROM orders", "a clause other than ORDER BY"),
        ("SELECT abs(1 + 1 => 2) FROM orders", "an argument that is named by an expression"),
        ("SELECT (SELECT sum(o.total) FROM plans) FROM orders o", "only the columns of an outer query"),
        ("SELECT ROW(c.*) FROM orders, pg_class c", "ROW(table.*) over columns"),
        ("SELECT sum(total) OVER w FROM orders", "an undefined window"),
        ("SELECT time U&'1' FROM orders", "a type's name before anything but a plain string"),
        ("SELECT total[1:2:3] FROM orders", "an array slice with a step"),
        ("SELECT (total).abs(1) FROM orders", "a dot before anything but a field's name"),
        ("SELECT FROM orders NATURAL JOIN pg_class", "a NATURAL join with unknown columns"),
        ("SELECT FROM orders, (SELECT 1) s (a, b)", "an alias for columns"),
        ("WITH RECURSIVE a AS (TABLE b), b AS (TABLE orders) TABLE a", "a CTE used before it is defined"),
        ("VALUES (1), (2, (SELECT 1 FROM orders))", "rows of different lengths"),
        ("SELECT FROM orders GROUP BY GROUPING SETS (ROLLUP (id))", "ROLLUP or CUBE inside GROUPING SETS"),
        ("SELECT id FROM orders ORDER BY 2", "a position outside the select list"),
        ("SELECT FROM orders FOR UPDATE OF plans", "OF anything but a table in FROM"),
        ("UPDATE (SELECT * FROM orders) o SET total = 1", "a write to anything but a table or view"),
        ("UPDATE orders SET absent = 1", "a column that Keyway doesn't know"),
        ("INSERT INTO orders (id) VALUES (1, 2)", "more or fewer values than columns"),
        ("MERGE INTO orders USING plans ON true WHEN MATCHED THEN UPDATE SET *", "a MERGE action other than"),
        // These are read well enough to be sent as written, but not to be rewritten.
        ("SELECT json_object('a': total) FROM orders ORDER BY 1", "the syntax of json_object"),
        ("SELECT absent FROM orders ORDER BY 1", "the name \"absent\", which Keyway can't resolve"),
        (r#"SELECT id AS "a""""b" FROM orders ORDER BY 1"#, "a name with a double quote after another"),
        ("SELECT * FROM orders, pg_class", "* over columns that Keyway doesn't know"),
        ("SELECT count(j.*) FROM (orders JOIN plans USING (id)) j", "the whole row of a join"),
        ("SELECT s FROM (SELECT id, id FROM orders) s ORDER BY 1", "two columns of one name"),
        ("SELECT (o).count FROM orders o", "the call of \"count\" that is written as a field"),
        ("SELECT ctid FROM orders ORDER BY 1", "ctid, which means something else on each machine"),
        ("UPDATE orders SET total[id] = 1 FROM reviews", "a subscript with a name in it"),
        (
            "WITH a AS (DELETE FROM orders RETURNING WITH (OLD AS o) 1) DELETE FROM reviews RETURNING 1",
            "RETURNING WITH",
        ),
    ] {
        let error = plan(sql).expect_err(sql);
        assert!(error.code() == "0A000" && error.to_string().contains(cause), "{sql}\n{error}");
    }
}
