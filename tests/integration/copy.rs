//! COPY in and out.

use bytes::BufMut;

use crate::fixtures::*;
use crate::support::*;

const ALL_PEOPLE: &str = "SELECT * FROM people ORDER BY name COLLATE \"C\"";

/// A text key, so that a key that is decoded wrongly goes to the wrong machine and meets its guard.
async fn people() -> Cluster {
    let cluster = Cluster::new().await;
    cluster.sharded("people", "name", "note text, name text, age int").await;
    cluster
}

/// Loads and reads back, and leaves the table empty.
fn trial<C: AsRef<[u8]>>(script: Script, options: &str, chunks: impl IntoIterator<Item = C>) -> Script {
    script.query("BEGIN").copy(&format!("COPY people {options}"), chunks).query(ALL_PEOPLE).query("ROLLBACK")
}

fn binary(names: &[&str]) -> Vec<u8> {
    let mut data = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\x02ex".to_vec();
    for name in names {
        data.put_i16(3);
        data.put_i32(-1);
        for field in [name.as_bytes(), &7_i32.to_be_bytes()] {
            data.put_i32(field.len() as i32);
            data.put_slice(field);
        }
    }
    data.put_i16(-1);
    data
}

#[tokio::test]
async fn the_input_may_be_split_anywhere() {
    let cluster = people().await;
    for (options, data) in [
        ("FROM STDIN", "a\\\tb\tZoë\t1\r\n\\N\t日本\\n\\101\t2\r\n\tacme\t\\N\r\n\\.\r\n".into()),
        ("FROM STDIN (FORMAT csv, HEADER)", "n,\"m\",a\r\n\"x\r\n,\",\"Zo\"\"ë\",1\r\n,日本,2\r\n\"\",acme,".into()),
        ("FROM STDIN (FORMAT binary)", binary(&["Zoë", "日本", "acme"])),
    ] {
        let data: Vec<u8> = data;
        let halves = (0..=data.len()).map(|at| [&data[..at], &data[at..]]);
        let script = halves.fold(Script::new(), |script, halves| trial(script, options, halves));
        let transcript = cluster.same(trial(script, options, data.chunks(1))).await;
        assert_eq!(lines(&transcript, "Row").len(), 3 * (data.len() + 2), "{options}");
    }
}

#[tokio::test]
async fn options_are_read_as_postgres_reads_them() {
    let cluster = people().await;
    // Each line is repeated with `#` replaced by a number, so that the rows reach every machine.
    for (options, header, line) in [
        ("FROM STDIN", "", "x\tk\\x41\\102\\t\\\\\\q#\t1\n"),
        ("FROM STDIN", "", "x\t k# \t1\r"),
        ("FROM STDIN (DELIMITER '|', NULL 'nil', HEADER)", "any thing\n", "nil|\\|k#|nil\n"),
        ("(age, name) FROM STDIN", "", "1\tk#\n"),
        ("(\"name\") FROM STDIN WITH (FORMAT 'csv')", "", "k\\n#\n"),
        ("FROM STDIN (FORMAT csv, HEADER match)", "note,name,age\n", "\"a\nb\",\"k,\"\"#\",1\n"),
        ("FROM STDIN (FORMAT csv, HEADER false)", "", "x, \"k\"#\"\" ,1\r\n"),
        ("FROM STDIN (FORMAT csv, DELIMITER ';', NULL 'NA')", "x;\"NA\";1\nx;;1\n", "NA;k,#;NA\n"),
        ("FROM STDIN (FORMAT csv, QUOTE '''', ESCAPE '\\')", "", "'a\\',','k\\'\\\\\\#\"',1\n"),
        ("FROM STDIN (FORMAT csv, FORCE_NOT_NULL (name))", "x,,1\n", ",k#,\n"),
        ("FROM STDIN WITH DELIMITER AS E'\\t' NULL AS '-' CSV HEADER QUOTE AS '$'", "h\n", "-\t$k\t#$\t-\n"),
        ("FROM STDIN WHERE age > 0", "x\tskipped\t0\n", "x\tk#\t1\n"),
    ] {
        let data: String = (1..=20).map(|n| line.replace('#', &n.to_string())).collect();
        let transcript = cluster.same(trial(Script::new(), options, [header, &data])).await;
        assert!(lines(&transcript, "Row").len() >= 20, "{options}: {transcript:?}");
    }
}

#[tokio::test]
async fn integer_keys_are_read_as_postgres_reads_them() {
    let (cluster, _) = empty_items(Cluster::builder()).await;
    let data: String = (1..=20).map(|n| format!(" +0{n} ,a\n\"-{n}\",b\n")).collect();
    let script = Script::new().copy("COPY items FROM STDIN CSV", [data]).copy("COPY items FROM STDIN", [""]);
    assert_eq!(lines(&cluster.same(script.query(ALL_ITEMS)).await, "Complete"), ["COPY 40", "COPY 0", "SELECT 40"]);
    assert_placed(&cluster, "items", "id").await;
}

#[tokio::test]
async fn a_bad_row_is_named_by_its_line_and_nothing_stays() {
    let cluster = Cluster::new().await;
    cluster.sharded("readings", "id", "id int, amount int CHECK (amount >= 0), note text").await;
    for (options, good, bad, code) in [
        ("", "#\t1\tx\n", "7\tmany\tx\n", "22P02"),
        ("", "#\t1\tx\n", "seven\t1\tx\n", "22P02"),
        ("", "#\t1\tx\n", "7\t1\n", "22P04"),
        ("(FORMAT csv, HEADER)", "#,1,x\n", "7,-1,x\n", "23514"),
        ("(FORMAT csv)", "#,1,\"two\nlines\"\n", "7,1,x,extra\n", "22P04"),
    ] {
        let good = |count| (1..=count).map(|id: i32| good.replace('#', &id.to_string())).collect::<String>();
        let script =
            Script::new().copy(&format!("COPY readings FROM STDIN {options}"), [&good(20_000), bad, &good(500)]);
        let mut places = Vec::new();
        for login in [cluster.oracle_login(), cluster.proxy_login()] {
            let mut client = login.raw().await;
            assert_eq!(lines(&client.play(&script).await, "Error"), [code], "{bad}");
            let line = client.last_error[&'W'].split_once("COPY readings, line ").unwrap().1;
            places.push(line.split(|c: char| !c.is_ascii_digit()).next().unwrap().to_owned());
            assert_eq!(lines(&client.query("SELECT count(*) FROM readings").await, "Row"), ["0"]);
        }
        assert_eq!(places[0], places[1], "{bad}");
    }
}

#[tokio::test]
async fn malformed_input_fails_as_in_postgres() {
    let cluster = people().await;
    let whole = binary(&["a", "b"]);
    for (options, data) in [
        ("FROM STDIN", &b"x\ta\t1\n\n"[..]),
        ("FROM STDIN", b"x\ta\t1\nx\tb\t1\r\n"),
        ("FROM STDIN", b"x\t\xff\t1\n"),
        ("FROM STDIN CSV", b"x,a,1\nx,\"open,1\n"),
        ("FROM STDIN (FORMAT csv, HEADER match)", b"note,age,name\n"),
        ("FROM STDIN (FORMAT binary)", b"not the signature at all"),
        ("FROM STDIN (FORMAT binary)", &whole[..whole.len() - 4]),
    ] {
        assert_eq!(lines(&cluster.same(trial(Script::new(), options, [data])).await, "Error").len(), 2, "{options}");
    }
    let refused = ["COPY people (missing) FROM STDIN", "COPY missing FROM STDIN", "COPY people FROM STDIN (FORMAT x)"];
    assert_eq!(lines(&cluster.same(Script::queries(refused)).await, "Error"), ["42703", "42P01", "22023"]);
}

#[tokio::test]
async fn copy_can_be_abandoned_or_sent_by_the_extended_protocol() {
    let (cluster, _) = empty_items(Cluster::builder().one_connection()).await;
    let data: String = (1..=50).map(|id| format!("{id}\tx\n")).collect();
    let copy = "COPY items FROM STDIN";
    let script = Script::new().copy_start(copy).copy_data(&data).copy_fail("changed my mind").until_ready();
    // A driver sends Sync with Execute, before it knows that this is a COPY; that one is ignored.
    let extended = |script: Script| script.statement(copy, &[]).send_sync().until(b'G').copy_data(&data).flush();
    let script = extended(script).copy_fail("again").sync();
    let script = extended(script).copy_done().sync();
    let script = script.copy(&format!("DELETE FROM items WHERE id > 9; {copy}; SELECT 1 / 0"), ["77\tx\n"]);
    let transcript = cluster.same(script.query("SELECT count(*) FROM items")).await;
    assert_eq!((lines(&transcript, "Error"), lines(&transcript, "Row")), (vec!["57014", "57014", "22012"], vec!["50"]));
}

#[tokio::test]
async fn copy_out_gives_every_row_and_one_header() {
    let (cluster, [_, b, ..]) = items(Cluster::builder()).await;
    cluster.reference("units", "name text PRIMARY KEY").await;
    cluster.both("INSERT INTO units VALUES ('kg')").await;
    let keyed = format!("COPY (SELECT * FROM items WHERE id = {b}) TO STDOUT CSV");
    cluster.same(Script::queries([&keyed, "COPY units TO STDOUT"])).await;
    for (sql, header_lines) in [("COPY items TO STDOUT", 0), ("COPY items (note) TO STDOUT (FORMAT csv, HEADER)", 1)] {
        let mut outputs = Vec::new();
        for login in [cluster.oracle_login(), cluster.proxy_login()] {
            let mut transcript = login.raw().await.query(sql).await;
            transcript[1 + header_lines..][..100].sort();
            outputs.push(transcript);
        }
        assert_eq!(outputs[0], outputs[1], "{sql}");
    }
}

#[tokio::test]
async fn binary_output_loads_into_postgres() {
    use futures::{SinkExt, TryStreamExt};

    let (cluster, _) = items(Cluster::builder()).await;
    let (proxy, oracle) = (cluster.proxy().await, cluster.oracle().await);
    let chunks: Vec<_> = proxy.copy_out("COPY items TO STDOUT BINARY").await.unwrap().try_collect().await.unwrap();
    run(&oracle, "TRUNCATE items").await;
    let mut sink = std::pin::pin!(oracle.copy_in("COPY items FROM STDIN BINARY").await.unwrap());
    sink.send(bytes::Bytes::from(chunks.concat())).await.unwrap();
    assert_eq!(sink.finish().await.unwrap(), 100);
    cluster.same(Script::queries([ALL_ITEMS])).await;
}
