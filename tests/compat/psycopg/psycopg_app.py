"""A sensor log: pipelines, COPY, server cursors and prepared statements."""

import logging
import os
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from enum import Enum

import psycopg
from psycopg.rows import dict_row
from psycopg.types.enum import EnumInfo, register_enum
from psycopg.types.json import Jsonb

URL = os.environ["DATABASE_URL"]
START = datetime(2024, 1, 1, tzinfo=UTC)
INSERT = "INSERT INTO readings (sensor, at, value) VALUES (%s, %s, %s)"
TOTALS = "SELECT count(*), sum(value), max(at) FROM readings"
Level = Enum("Level", ["low", "high"])
# Whether psycopg warns of a failed pipeline depends on how soon the error arrives, with any server.
logging.getLogger("psycopg").setLevel(logging.ERROR)


def load(conn: psycopg.Connection) -> None:
    with conn.cursor() as cur:
        with cur.copy("COPY readings (sensor, at, value, level, extra) FROM STDIN") as copy:
            for n in range(2000):
                copy.write_row((n % 50, START + timedelta(minutes=n), Decimal(n) / 8, Level.low, Jsonb({"n": n})))
        print(cur.rowcount)
        with cur.copy("COPY readings (sensor, at, level) FROM STDIN (FORMAT binary)") as copy:
            copy.set_types(["int4", "timestamptz", "level"])
            for n in range(50):
                copy.write_row((n, START - timedelta(days=1), Level.high))
        cur.executemany(INSERT + " RETURNING sensor", [(n, START - timedelta(days=2), n) for n in range(20)])
        print(cur.rowcount)
    conn.commit()


def pipeline(conn: psycopg.Connection) -> None:
    with conn.pipeline():
        cursors = [conn.execute("SELECT sum(value) FROM readings WHERE sensor = %s", [n]) for n in range(12)]
        print([cur.fetchone() for cur in cursors])
    try:
        with conn.pipeline(), conn.transaction():
            for sensor in [101, 102, 103, 101, 104]:
                conn.execute(INSERT, [sensor, START, 1])
    except psycopg.errors.UniqueViolation as error:
        print(error.diag.constraint_name)
    print(conn.execute(TOTALS).fetchone())
    conn.commit()


def read(conn: psycopg.Connection) -> None:
    for binary in (False, True):
        for sensor in range(8):
            query = "SELECT level, ARRAY[level], extra FROM readings WHERE sensor = %s AND level = %s ORDER BY at"
            print(conn.execute(query, [sensor, Level.low], binary=binary).fetchone())
    with conn.cursor(row_factory=dict_row) as cur:
        cur.execute(
            "SELECT sensor, avg(value) FROM readings WHERE sensor = ANY (%s) GROUP BY 1 ORDER BY 1", [[1, 2, 3]]
        )
        print(cur.fetchall())
        print(sum(row["sensor"] for row in cur.stream("SELECT sensor FROM readings")))
    with conn.cursor("recent") as named:
        named.execute("SELECT sensor, value FROM readings WHERE value > %s ORDER BY at DESC, sensor", [10])
        print(named.fetchmany(3))
        named.scroll(100)
        print(named.fetchone(), sum(1 for _ in named))
    with conn.cursor("kept", withhold=True) as named:
        named.execute("SELECT sensor, count(*) FROM readings GROUP BY 1 ORDER BY 1")
        conn.commit()
        print(named.fetchmany(2), len(named.fetchall()))
    with conn.cursor().copy(
        "COPY (SELECT sensor, value FROM readings ORDER BY at, sensor LIMIT %s) TO STDOUT", [3]
    ) as out:
        print(list(out.rows()))
    conn.commit()


def notify(conn: psycopg.Connection) -> None:
    with psycopg.connect(URL, autocommit=True) as listener:
        listener.execute("LISTEN alarms")
        conn.execute("UPDATE readings SET level = 'high' WHERE value > 240")
        conn.execute("SELECT pg_notify('alarms', %s)", ["too hot"])
        conn.commit()
        print([(note.channel, note.payload) for note in listener.notifies(timeout=20, stop_after=1)])


with psycopg.connect(URL) as connection:
    connection.execute("CREATE TYPE level AS ENUM ('low', 'high')")
    connection.execute(
        "CREATE TABLE readings (sensor int, at timestamptz, value numeric, level level, extra jsonb,"
        " UNIQUE (sensor, at))"
    )
    info = EnumInfo.fetch(connection, "level")
    assert info
    register_enum(info, connection, Level)
    for part in (load, pipeline, read, notify):
        part(connection)
