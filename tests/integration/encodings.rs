//! Client encodings, and the settings that change how values are written.

use crate::fixtures::*;
use crate::support::Format::{Binary, Text};
use crate::support::*;

const LATIN1: &[(&str, &str)] = &[("client_encoding", "iso-8859-1")];

fn latin1(text: &str) -> Vec<u8> {
    text.chars().map(|character| u8::try_from(character).unwrap()).collect()
}

fn in_latin1(queries: &[&str]) -> Script {
    queries.iter().fold(Script::new(), |script, sql| script.query_bytes(&latin1(sql)))
}

async fn people() -> Cluster {
    let cluster = Cluster::builder().one_connection().start().await;
    cluster.sharded("people", "name", "name text PRIMARY KEY, \"größe\" text").await;
    cluster
}

#[tokio::test]
async fn keys_land_on_the_same_shard_in_any_encoding() {
    let cluster = people().await;
    let mut script = Script::new().parse("add", "INSERT INTO people VALUES ($1, $2) RETURNING *", &[]).sync();
    for number in 0..8 {
        let name = |way: &str| latin1(&format!("Zoë {way} {number}"));
        script = script
            .query_bytes(&latin1(&format!("INSERT INTO people (name, größe) VALUES ('Zoë {number}', 'ä') RETURNING *")))
            .bind_as("", "add", &[Text], &[Some(&name("text")), None], &[Binary])
            .execute("", 0)
            .bind_as("", "add", &[Binary], &[Some(&name("binary")), Some(b"\xff")], &[Text])
            .describe_portal("")
            .execute("", 0)
            .sync()
            .copy("COPY people FROM STDIN", [name("copy"), b"\t\xe9\n".to_vec()]);
    }
    assert!(lines(&cluster.same_with(LATIN1, script).await, "Error").is_empty());
    let owners = "SELECT array_agg(DISTINCT (hashtextextended(name, 4096) & 4095) / 1024) FROM people";
    assert_eq!(cluster.on_machines(owners).await, ["{0}", "{1}", "{2}", "{3}"]);
    assert_eq!(value(&cluster.proxy().await, "SELECT count(*) FROM people WHERE name LIKE 'Zoë %'").await, "32");

    let reads = in_latin1(&[
        "SELECT * FROM people WHERE name = 'Zoë copy 3'",
        "SELECT * FROM people ORDER BY name COLLATE \"C\"",
        "SELECT größe, max(name), count(*) FROM people GROUP BY 1 ORDER BY 1",
        "SELECT größe, string_agg(DISTINCT left(name, 3), 'ß') FROM people GROUP BY 1 ORDER BY 1",
        "COPY (SELECT * FROM people ORDER BY name) TO STDOUT (FORMAT csv, HEADER)",
        "DO $$ BEGIN RAISE NOTICE 'grüß'; END $$",
        "BEGIN",
    ]);
    let nested = "SELECT name, ARRAY[name, NULL], ROW(name, -1), to_jsonb(name), to_json(name), \
                  name::name, name::char(20), '\\xff'::bytea, -1, $1::text[], $2::int FROM people ORDER BY 1";
    let array = b"\0\0\0\x01\0\0\0\0\0\0\0\x19\0\0\0\x01\0\0\0\x01\0\0\0\x01\xeb";
    let reads = reads
        .parse("", nested, &[])
        .bind_as("rows", "", &[Binary], &[Some(array), Some(b"\xff\xff\xff\xeb")], &[Binary])
        .execute("rows", 5)
        .statement("SELECT min(name) FROM people", &[])
        .execute("rows", 0)
        .sync();
    assert!(lines(&cluster.same_with(LATIN1, reads).await, "Error").is_empty());

    // The second byte of the first character is a backslash.
    let row = b"\x95\x5c\x8e\xa6\xb1\t\x83\x5c\n";
    let mut script = Script::new();
    for cut in 0..row.len() {
        script = script.copy("COPY people FROM STDIN", [&row[..cut], &row[cut..]]);
        script =
            script.query_bytes(b"DELETE FROM people WHERE name = '\x95\x5c\x8e\xa6\xb1' RETURNING name, length(name)");
    }
    let script = script.copy("COPY people FROM STDIN", [b"a\tb\nc\t\x95"]).query_bytes(b"SELECT '\x95'");
    let transcript = cluster.same_with(&[("client_encoding", "SJIS")], script).await;
    assert_eq!((lines(&transcript, "Row").len(), lines(&transcript, "Error")), (row.len(), vec!["22021"; 2]));
}

#[tokio::test]
async fn the_encoding_is_a_setting_like_any_other() {
    let cluster = people().await;
    cluster.both("INSERT INTO people VALUES ('Zoë'), ('Åsa'), ('José'), ('Günter')").await;
    let look = "SHOW client_encoding; SELECT current_setting('client_encoding'), 'UTF8' AS client_encoding; \
                SELECT 'UTF8' AS client_encoding; SELECT name FROM people ORDER BY 1";
    let set = "SET client_encoding = 'win1252'";
    let cases: [&[&str]; 12] = [
        &[set, look, "RESET client_encoding"],
        &["SET NAMES 'LATIN9'", look, "SET NAMES 'SQL_ASCII'", look, set, look, "SET NAMES DEFAULT"],
        &[set, "RESET ALL"],
        &[set, "DISCARD ALL"],
        &["BEGIN", set, look, "ROLLBACK"],
        &["BEGIN", look, set, "SAVEPOINT s", look, "ROLLBACK TO s", look, "COMMIT"],
        &["BEGIN", "SET LOCAL client_encoding = 'UTF8'", look, "COMMIT"],
        &["BEGIN", set, "SET LOCAL client_encoding = 'LATIN9'", look, "COMMIT"],
        &["BEGIN", set, "SELECT 1 / 0", "COMMIT"],
        &["SET LOCAL client_encoding = 'LATIN9'", "SET client_encoding = 'nonsense'"],
        &["SET client_encoding = 'LATIN9'; SELECT name FROM people ORDER BY 1"],
        &["SELECT set_config('client_encoding', 'LATIN9', false)"],
    ];
    for startup in [&[][..], LATIN1] {
        for steps in cases {
            let script = Script::queries([steps, &[look]].concat()).statement("SHOW client_encoding", &[]).sync();
            assert!(lines(&cluster.same_with(startup, script).await, "Row").len() >= 8, "{steps:?}");
        }
    }

    let (login, client) = (cluster.proxy_login(), cluster.proxy().await);
    assert_eq!(login.raw_with(LATIN1).await.parameters, cluster.oracle_login().raw_with(LATIN1).await.parameters);
    for (name, error) in [("nonsense", "22023"), ("GB18030", "0A000")] {
        let transcript = Raw::open(login.port).await.log_in(&login, &[("client_encoding", name)]).await;
        assert_eq!(lines(&transcript, "Error"), [error]);
        assert_eq!(sqlstate(&client, &format!("SET client_encoding = '{name}'")).await, error);
        assert_eq!(value(&client, "SELECT name FROM people WHERE name = 'Zoë'").await, "Zoë");
    }
    assert_eq!(sqlstate(&client, &format!("BEGIN; SAVEPOINT s; {set}")).await, "0A000");
}

#[tokio::test]
async fn what_cannot_be_converted_fails_the_transaction() {
    let cluster = people().await;
    cluster.both("INSERT INTO people VALUES ('a', 'x'), ('b', 'x'), ('c', '中'), ('d', 'x'), ('中', 'x')").await;
    cluster.both("CREATE VIEW odd AS SELECT 1 AS 中").await;
    let (startup, check) = ([("client_encoding", "WIN1252")], "SELECT count(*) FROM people WHERE name < 'e'");
    let delete = "DELETE FROM people WHERE name = 'c' RETURNING *";
    let failures = [
        Script::queries([delete]),
        Script::new().statement(delete, &[]).sync(),
        Script::queries([format!("{delete}; COMMIT")]),
        Script::queries(["SELECT * FROM people ORDER BY name"]),
        Script::queries(["COPY (SELECT * FROM people WHERE name = 'c') TO STDOUT"]),
        Script::queries(["SELECT * FROM odd"]),
        Script::new().parse("", "SELECT * FROM odd", &[]).describe_statement("").sync(),
        Script::queries(["INSERT INTO people VALUES (chr(20013))"]),
        Script::new().query_bytes(b"DELETE FROM people; SELECT '\x81'"),
        Script::new()
            .parse("", "SELECT * FROM people WHERE name = $1", &[])
            .bind_as("", "", &[], &[Some(b"\x81")], &[])
            .execute("", 0)
            .sync(),
        Script::new().copy("COPY people FROM STDIN", [b"aa\tx\nab\tx\nac\t\x81\nad\tx\n"]),
    ];
    let (mut proxy, mut oracle) =
        (cluster.proxy_login().raw_with(&startup).await, cluster.oracle_login().raw_with(&startup).await);
    for (number, failure) in failures.iter().enumerate() {
        for (before, after) in [("", ""), ("BEGIN", "COMMIT")] {
            let mut outcomes = Vec::new();
            for client in [&mut oracle, &mut proxy] {
                client.query(before).await;
                let transcript = client.play(failure).await;
                assert_eq!(lines(&transcript, "Error"), ["22P05"], "case {number}: {:?}", client.last_error);
                let message = client.last_error[&'M'].clone();
                outcomes.push((
                    transcript.last().cloned(),
                    message,
                    client.query(after).await,
                    client.query(check).await,
                ));
            }
            assert_eq!(outcomes[0], outcomes[1], "case {number} after {before:?}");
        }
    }
    assert!(proxy.last_error[&'W'].contains("line 3"), "{:?}", proxy.last_error);

    // A listener waits for its next message in another way.
    proxy.query("LISTEN news").await;
    let described = proxy.play(&Script::new().parse("", "SELECT * FROM odd", &[]).describe_statement("").sync()).await;
    assert_eq!((lines(&described, "Error"), described.last().unwrap().as_str()), (vec!["22P05"], "Ready I"));
    run(&cluster.proxy().await, "NOTIFY news, 'é'").await;
    assert!(proxy.play(&Script::new().until(b'A')).await[0].ends_with(r"news\x00\xe9\x00"));
    let fetched = proxy.query("BEGIN; DECLARE c CURSOR FOR SELECT * FROM people ORDER BY name; FETCH ALL c").await;
    assert_eq!((lines(&fetched, "Error"), fetched.last().unwrap().as_str()), (vec!["22P05"], "Ready E"));
    proxy.query("ROLLBACK").await;

    for refused in [
        Script::queries(["COPY people TO STDOUT (FORMAT binary)"]),
        Script::new().copy("COPY people FROM STDIN (FORMAT binary)", [b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0"]),
        Script::queries(["COPY people TO STDOUT (ENCODING 'UTF8')"]),
        Script::new()
            .parse("", "SELECT chr(233)::tsvector", &[])
            .bind_as("", "", &[], &[], &[Binary])
            .execute("", 0)
            .sync(),
    ] {
        assert_eq!(lines(&proxy.play(&refused).await, "Error"), ["0A000"], "{:?}", proxy.last_error);
    }
}

#[tokio::test]
#[ignore = "slow: run with --ignored"]
async fn every_character_converts_as_in_postgres() {
    let cluster = Cluster::new().await;
    let known = "CREATE FUNCTION known(encoding name, last int) RETURNS SETOF text LANGUAGE plpgsql AS $$ BEGIN
        FOR c IN 128..last LOOP
            BEGIN
                PERFORM convert_from(convert_to(chr(c), encoding), encoding);
                RETURN NEXT chr(c);
            EXCEPTION WHEN OTHERS THEN NULL;
            END;
        END LOOP; END $$";
    run(&cluster.oracle().await, known).await;
    let single =
        "LATIN1 LATIN2 LATIN5 LATIN9 ISO_8859_7 KOI8R KOI8U WIN866 WIN874 WIN1250 WIN1251 WIN1252 WIN1255 WIN1258";
    let encodings =
        single.split(' ').map(|name| (name, 9700)).chain(["EUC_JP", "SJIS", "BIG5"].map(|name| (name, 65535)));
    for (name, last) in encodings {
        let sql = format!(
            "SELECT string_agg(format('\\%s', lpad(to_hex(ascii(c)), 4, '0')), ''), convert_to(string_agg(c, ''), '{name}') \
             FROM known('{name}', {last}) c"
        );
        let found = cluster.oracle().await.query_one(&sql, &[]).await.unwrap();
        let (escapes, bytes): (String, Vec<u8>) = (found.get(0), found.get(1));
        let mut script =
            Script::queries([format!("SELECT U&'{escapes}'")]).parse("", "SELECT convert_to($1, 'UTF8')", &[]);
        script = script.bind_as("", "", &[], &[Some(&bytes)], &[]).execute("", 0).sync();
        for byte in 128..=255 {
            script = script.bind_as("", "", &[], &[Some(&[byte, 0xa1])], &[]).execute("", 0).sync();
        }
        let transcript = cluster.same_with(&[("client_encoding", name)], script).await;
        assert!(bytes.len() > 80 && transcript[1].starts_with("Row"), "{name}");
    }
}

#[tokio::test]
async fn styles_change_how_values_look_and_nothing_else() {
    let cluster = Cluster::new().await;
    let columns = "id bigint PRIMARY KEY, day date, at timestamptz, span interval, ratio float8, blob bytea";
    cluster.sharded("events", "id", &format!("{columns}, stay tstzrange")).await;
    cluster.reference("marks", columns).await;
    let values = "n, date '2021-01-01' + n * 17 % 400, to_timestamp(1635000000 + n % 23 * 200000), \
                  make_interval(months => n % 3 - 1, days => 1 - n % 5, secs => n % 7 * 1000), 1 + n % 9 * 1e-15::float8, int4send(n * 37)";
    cluster.both(&format!("INSERT INTO events SELECT {values} FROM generate_series(1, 60) n")).await;
    cluster.both("UPDATE events SET stay = tstzrange(at, NULL)").await;
    let mut queries = vec![format!("INSERT INTO marks SELECT {values} FROM generate_series(1, 20) n")];
    for column in ["day", "at", "span", "ratio", "blob", "stay"] {
        queries.extend([
            format!("SELECT {column} FROM events ORDER BY {column} DESC, id LIMIT 20"),
            format!("SELECT {column}, count(*) FROM events GROUP BY 1 ORDER BY 1"),
            format!("SELECT id, dense_rank() OVER (ORDER BY {column}), {column} FROM events ORDER BY id"),
            format!("SELECT count(*) FROM events a JOIN events b USING ({column})"),
        ]);
    }
    queries.push("SELECT min(day), max(day), min(at), max(at), min(span), max(span), max(ratio) FROM events".into());
    queries.push("SELECT count(*) FROM events JOIN marks USING (id, day, at, span, ratio, blob)".into());
    queries.push("DELETE FROM marks".into());
    let styles: [&[(&str, &str)]; 4] = [
        &[("DateStyle", "German"), ("TimeZone", "Europe/Berlin"), ("IntervalStyle", "sql_standard")],
        &[("DateStyle", "SQL, MDY"), ("TimeZone", "Asia/Kolkata"), ("IntervalStyle", "iso_8601")],
        &[("DateStyle", "Postgres, DMY"), ("TimeZone", "Asia/Shanghai"), ("IntervalStyle", "postgres_verbose")],
        &[("TimeZone", "Pacific/Chatham"), ("extra_float_digits", "-5"), ("bytea_output", "escape")],
    ];
    let mut wrong = Vec::new();
    for style in styles {
        let (mut proxy, mut oracle) =
            (cluster.proxy_login().raw_with(style).await, cluster.oracle_login().raw_with(style).await);
        for query in &queries {
            let (actual, expected) = (proxy.query(query).await, oracle.query(query).await);
            assert!(lines(&expected, "Error").is_empty(), "{query}");
            if actual != expected {
                wrong.push(format!("{style:?} {query} {:?}", actual.iter().zip(&expected).find(|(a, b)| a != b)));
            }
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");

    cluster.both("ALTER TABLE events ADD times timestamptz[], ADD ratios float8[]").await;
    for (style, column) in [(styles[1], "times"), (styles[3], "ratios")] {
        let query = format!("SELECT rank() OVER (ORDER BY {column}) FROM events");
        assert_eq!(lines(&cluster.proxy_login().raw_with(style).await.query(&query).await, "Error"), ["0A000"]);
    }
}
