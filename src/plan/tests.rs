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
    let names = Names { schema: &schema, path: &["pg_catalog".into(), "public".into()], temporary: &[] };
    let route = route(&text, names, 100)?;
    shape.scan(0, sql.as_bytes(), true);
    let (literals, arguments) = (&shape.literals, &Default::default());
    let machines =
        route.machines(&Values { sql: sql.as_bytes(), literals, standard_strings: true, arguments, types: &[] }, &map);
    let terms = Terms { trust: Trust::Constants, machines: 4, owned_only: false };
    let way = match () {
        () if machines.len() <= 1 => "direct".to_owned(),
        () if let Some(refusal) = &route.unsplittable => return Err(crate::error::Error::clone(refusal)),
        () if route.as_written => "as written".to_owned(),
        () => match spread(&text, names, &route, terms, 100)? {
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
