//! Users' types in binary, which hold OIDs that differ from machine to machine.

use tokio_postgres::types::{FromSql, Type};

use crate::fixtures::*;
use crate::support::Format::Binary;
use crate::support::*;

const TYPES: &str = "CREATE TYPE mood AS ENUM ('sad', 'glad');
    CREATE DOMAIN score AS int CHECK (VALUE >= 0);
    CREATE TYPE moods AS RANGE (subtype = mood);
    CREATE TYPE entry AS (mood mood, score score, others mood[], span moods);
    CREATE TYPE diary AS (first entry, rest entry[]);
    CREATE DOMAIN note AS entry;
    CREATE TYPE entries AS RANGE (subtype = entry)";

const ENTRY: &str = "ROW('glad', 7, '{sad,NULL}', '[sad,glad]')::entry";

/// Each column's type and value.
fn columns() -> Vec<(&'static str, String)> {
    vec![
        ("mood", "'glad'".into()),
        ("mood[]", "'{{sad,glad},{NULL,sad}}'".into()),
        ("score", "3".into()),
        ("score[]", "'{1,2}'".into()),
        ("moods", "'[sad,glad)'".into()),
        ("moods[]", "ARRAY['[sad,glad)'::moods, 'empty']".into()),
        ("moods_multirange", "'{[sad,glad)}'".into()),
        ("entry", ENTRY.into()),
        ("note[]", format!("ARRAY[{ENTRY}::note]")),
        ("entries", format!("entries({ENTRY}, NULL)")),
        ("entries_multirange", format!("entries_multirange(entries({ENTRY}, NULL))")),
        ("diary[]", format!("ARRAY[ROW({ENTRY}, ARRAY[{ENTRY}, NULL])::diary]")),
    ]
}

struct Bytes(Vec<u8>);

impl FromSql<'_> for Bytes {
    fn from_sql(_: &Type, raw: &[u8]) -> Result<Self, Box<dyn std::error::Error + Sync + Send>> {
        Ok(Self(raw.to_vec()))
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}

async fn cluster_of_different_oids() -> Cluster {
    let cluster = Cluster::new().await;
    // Other tests use up OIDs on these servers too, so each is put well ahead of home.
    let at_home = value(&cluster.machine(0).await, "SELECT lo_create(0)").await;
    for index in 1..4 {
        let burn = format!("DO $$ BEGIN WHILE lo_create(0)::int8 < {at_home} + {index}000 LOOP END LOOP; END $$");
        run(&cluster.machine(index).await, &burn).await;
    }
    run(&cluster.proxy().await, "SELECT keyway.shard_table('things', 'id')").await;
    cluster
}

fn create_things() -> String {
    let definitions = list(columns().iter().enumerate(), |(index, (name, _))| format!("c{index} {name}"));
    let values = list(columns(), |(name, value)| format!("CAST({value} AS {name})"));
    format!(
        "{TYPES}; CREATE TABLE things (id bigint PRIMARY KEY, {definitions}); \
         INSERT INTO things SELECT id, {values} FROM generate_series(1, 24) id"
    )
}

fn in_binary(sql: &str, values: &[Option<&[u8]>]) -> Script {
    Script::new()
        .parse("", sql, &[])
        .bind_as("", "", &[Binary], values, &[Binary])
        .describe_portal("")
        .execute("", 0)
        .sync()
}

/// Every row in every plan must have the types and bytes that home gives for the same value.
async fn check_results(client: &mut Raw, key: i64) {
    let selected = (0..columns().len()).map(|index| format!("c{index}"));
    let constants = columns().into_iter().map(|(name, value)| format!("CAST({value} AS {name})"));
    let record = ("ROW(c0, c7)".to_owned(), format!("ROW('glad'::mood, {ENTRY})"));
    for (column, constant) in selected.zip(constants).chain([record]) {
        let at_home = client.play(&in_binary(&format!("SELECT {constant} AS c FROM pg_class LIMIT 1"), &[])).await;
        for rest in [&format!("WHERE id = {key}"), "", "ORDER BY id LIMIT 9", "ORDER BY rank() OVER (ORDER BY id)"] {
            let sql = format!("SELECT {column} AS c FROM things {rest}");
            let transcript = client.play(&in_binary(&sql, &[])).await;
            assert_eq!(lines(&transcript, "Columns"), lines(&at_home, "Columns"), "{sql}: {:?}", client.last_error);
            let mut rows = lines(&transcript, "Row");
            rows.dedup();
            assert!(rows.len() == 1 && rows == lines(&at_home, "Row"), "{sql}: {transcript:?}\n{at_home:?}");
        }
    }
}

#[tokio::test]
async fn binary_values_have_homes_oids() {
    let cluster = cluster_of_different_oids().await;
    let [_, _, key, _] = cluster.keys().await;
    let (mut client, home) = (cluster.proxy_login().raw().await, cluster.machine(0).await);
    assert!(
        lines(&client.query(&format!("BEGIN; {}", create_things())).await, "Error").is_empty(),
        "{:?}",
        client.last_error
    );
    check_results(&mut client, key).await;
    client.query("COMMIT").await;
    let oids = cluster.on_machines("SELECT 'mood'::regtype::oid").await;
    assert!(oids[1..].iter().all(|oid| *oid != oids[0]), "{oids:?}");
    check_results(&mut client, key).await;

    let mut tuple = Vec::new();
    for (index, (name, value)) in columns().into_iter().enumerate() {
        let Bytes(bytes) = home.query_one(&format!("SELECT CAST({value} AS {name})"), &[]).await.unwrap().get(0);
        for (rest, count) in [(&*format!("AND id = {key}"), 1), ("ORDER BY id", 24), ("ORDER BY rank() OVER ()", 24)] {
            let sql = format!("SELECT id FROM things WHERE c{index} = $1::{name} {rest}");
            let transcript = client.play(&in_binary(&sql, &[Some(&bytes)])).await;
            assert_eq!(lines(&transcript, "Row").len(), count, "{sql}: {:?}", client.last_error);
        }
        tuple.extend([&(bytes.len() as u32).to_be_bytes(), &bytes[..]].concat());
    }

    let row = |id: i64| [&[0, 1 + columns().len() as u8, 0, 0, 0, 8], &id.to_be_bytes()[..], &tuple].concat();
    let data = [b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0".to_vec()].into_iter().chain((25..=48).map(row));
    let copied = client.play(&Script::new().copy("COPY things FROM STDIN (FORMAT binary)", data)).await;
    assert_eq!(lines(&copied, "Complete"), ["COPY 24"], "{:?}", client.last_error);
    assert_placed(&cluster, "things", "id").await;
    check_results(&mut client, key).await;

    let copied = client.query("COPY (SELECT * FROM things ORDER BY id) TO STDOUT (FORMAT binary)").await;
    let expected: Vec<String> = (1..=48).map(|id| row(id).escape_ascii().to_string()).collect();
    assert_eq!(lines(&copied, "CopyData")[1..=48], expected);
    let copied = client.query("COPY things TO STDOUT (FORMAT binary)").await;
    assert!(expected.iter().all(|row| copied.iter().any(|line| line.ends_with(row))), "{copied:?}");
    let copied = client.query(&format!("COPY (SELECT * FROM things WHERE id = {key}) TO STDOUT (FORMAT binary)")).await;
    assert!(copied.iter().any(|line| line.ends_with(&expected[key as usize - 1])), "{copied:?}");
    assert_eq!(lines(&copied, "Complete"), ["COPY 1"]);

    run(&cluster.proxy().await, "ALTER TYPE mood ADD VALUE 'müde'").await;
    client.query("SET client_encoding = 'LATIN1'").await;
    let sql = format!("SELECT $1::mood FROM things WHERE id = {key}");
    assert_eq!(lines(&client.play(&in_binary(&sql, &[Some(b"m\xfcde")])).await, "Row"), [r"m\xfcde"]);
}
