"""A chat: a pool, binary values of user types, COPY, cursors and notifications."""

import asyncio
import io
import os
from uuid import UUID

import asyncpg

ROOMS = [UUID(int=n) for n in range(16)]
INSERT = "INSERT INTO messages (room, number, body, moods, author) VALUES ($1, $2, $3, $4, $5)"


async def post(pool: asyncpg.Pool, room: UUID) -> int:
    async with pool.acquire() as conn, conn.transaction():
        await conn.execute("SELECT pg_advisory_xact_lock($1)", room.int)
        number = await conn.fetchval("SELECT max(number) + 1 FROM messages WHERE room = $1", room)
        await conn.execute(INSERT, room, number, "hello", ["glad"], ("Zoë", "sad"))
        return int(number)


async def read(conn: asyncpg.Connection) -> None:
    latest = await conn.prepare("SELECT * FROM messages WHERE room = $1 ORDER BY number DESC")
    print([kind.name for kind in latest.get_parameters()], [column.type.name for column in latest.get_attributes()])
    for room in ROOMS[:6]:
        print(await latest.fetchrow(room))
    print(await conn.fetch("SELECT moods, count(*) FROM messages WHERE room = ANY ($1) GROUP BY 1 ORDER BY 1", ROOMS))
    async with conn.transaction(isolation="repeatable_read", readonly=True):
        query = "SELECT room, number FROM messages WHERE number >= $1 ORDER BY number, room"
        print(len([row async for row in conn.cursor(query, 3, prefetch=25)]))
        cursor = await conn.cursor(query, 0)
        print(await cursor.fetch(2), await cursor.fetchrow())
        print(await cursor.forward(40), await cursor.fetchrow())
    out = io.BytesIO()
    await conn.copy_from_query("SELECT * FROM messages ORDER BY 2 DESC, 1 LIMIT $1", 2, output=out, format="csv")
    print(out.getvalue())


async def fail(conn: asyncpg.Connection) -> None:
    async with conn.transaction():
        try:
            async with conn.transaction():
                await conn.executemany(INSERT, [(room, 99, "lost", None, None) for room in ROOMS + ROOMS[:1]])
        except asyncpg.UniqueViolationError as error:
            print(error.constraint_name)
        print(await conn.execute("DELETE FROM messages WHERE number = ANY ($1::int[])", [1, 99]))
    try:
        await conn.fetch("SELECT pg_sleep(30) FROM messages", timeout=0.2)
    except TimeoutError:
        print("timed out")
    # The driver prepares its cached statement again when the result's shape has changed.
    query = "SELECT * FROM messages WHERE room = $1 AND number = 0"
    print(len(await conn.fetchrow(query, ROOMS[1])))
    await conn.execute("ALTER TABLE messages ADD seen bool DEFAULT false")
    print(len(await conn.fetchrow(query, ROOMS[1])))


async def main() -> None:
    async with asyncpg.create_pool(os.environ["DATABASE_URL"]) as pool:
        await pool.execute("""
            CREATE TYPE mood AS ENUM ('sad', 'glad');
            CREATE TYPE person AS (name text, mood mood);
            CREATE TABLE messages (room uuid, number int, body text, moods mood[], author person, UNIQUE (room, number))
        """)
        records = [
            (room, n, f"line {n}", ["sad", "glad"][: n % 3], ("Al", "glad")) for room in ROOMS for n in range(20)
        ]
        print(await pool.copy_records_to_table("messages", records=records))
        print(sorted(await asyncio.gather(*(post(pool, room) for room in ROOMS * 2))))
        async with pool.acquire() as conn:
            await read(conn)
            await fail(conn)
            heard: asyncio.Queue[str] = asyncio.Queue()

            def hear(_conn: object, _pid: int, _channel: str, payload: str) -> None:
                heard.put_nowait(payload)

            await conn.add_listener("chat", hear)
            await pool.execute("NOTIFY chat, 'bye'")
            print(await asyncio.wait_for(heard.get(), 20))
            await conn.remove_listener("chat", hear)


asyncio.run(main())
