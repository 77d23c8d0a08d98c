// To-do lists: a pool, named statements, transactions, row limits and notifications.
'use strict';
const { once } = require('events');
const { Client, Pool } = require('pg');

const connectionString = process.env.DATABASE_URL;
const owners = ['ada', 'bo', 'cy', 'Zoë', "o'neil", 'fay', 'gus', 'hal'];
const show = (value) => console.log(JSON.stringify(value));

async function handOver(pool, from, to) {
  const client = await pool.connect();
  try {
    await client.query('BEGIN');
    const { rowCount } = await client.query('UPDATE todos SET owner = $2 WHERE owner = $1 AND rank > 7', [from, to]);
    await client.query('COMMIT');
    return rowCount;
  } catch (error) {
    await client.query('ROLLBACK');
    return error.code;
  } finally {
    client.release();
  }
}

async function main() {
  const pool = new Pool({ connectionString });
  await pool.query(`CREATE TABLE todos (
    id serial PRIMARY KEY, owner text NOT NULL, rank int, tags text[], extra jsonb, due timestamptz, file bytea,
    UNIQUE (owner, rank))`);
  const text = 'INSERT INTO todos (owner, rank, tags, extra, due, file) VALUES ($1, $2, $3, $4, $5, $6) RETURNING rank';
  const add = (owner, rank) =>
    pool.query({ name: 'add', text, values: [owner, rank, ['a', `t${rank % 3}`], { rank }, new Date(rank * 1e9), Buffer.from([rank])] });
  const added = await Promise.all(owners.flatMap((owner) => [...Array(10).keys()].map((rank) => add(owner, rank))));
  show(added.length);

  show([await handOver(pool, 'ada', 'ivy'), await handOver(pool, 'bo', 'cy')]);
  const upsert = `INSERT INTO todos (owner, rank) SELECT * FROM unnest($1::text[], $2::int[])
                  ON CONFLICT (owner, rank) DO UPDATE SET tags = '{again}'`;
  show((await pool.query(upsert, [owners, owners.map((_, at) => at + 6)])).rowCount);
  show((await pool.query('SELECT owner, tags, extra, due, file FROM todos WHERE rank = $1 ORDER BY owner', [8])).rows);
  const tally = 'SELECT tag, count(*) FROM todos, unnest(tags) tag WHERE owner = ANY ($1) GROUP BY 1 ORDER BY 1';
  show((await pool.query({ text: tally, values: [owners], rowMode: 'array' })).rows);
  const paged = await pool.query({ text: 'SELECT owner, rank FROM todos ORDER BY rank, owner OFFSET $1', values: [60], rows: 7 });
  show(paged.rows);
  const several = await pool.query("DELETE FROM todos WHERE rank = 0; SELECT count(*) FROM todos WHERE owner = 'bo'");
  show(several.map(({ command, rowCount, rows }) => [command, rowCount, rows]));

  const listener = new Client({ connectionString });
  await listener.connect();
  await listener.query('LISTEN todos');
  const [[{ payload }]] = await Promise.all([once(listener, 'notification'), pool.query("NOTIFY todos, 'done'")]);
  show(payload);
  await Promise.all([listener.end(), pool.end()]);
}

main().catch((error) => {
  console.error(error);
  process.exit(1);
});
