-- The stored format of moves, version 1. The first four tables have rows only on home.

-- The proxies that a barrier waits for. Deleting a row evicts that proxy.
CREATE TABLE keyway.proxy (
    name text PRIMARY KEY,
    -- Statements that it routed under an older epoch may not run.
    first_epoch bigint NOT NULL,
    seen_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    -- The current barriers that it has passed.
    passed bigint[] NOT NULL DEFAULT '{}'
);

-- Machines are named too, since a move outlives them.
CREATE TABLE keyway.move (
    id bigint PRIMARY KEY GENERATED ALWAYS AS IDENTITY,
    source_id integer NOT NULL,
    target_id integer NOT NULL,
    source text NOT NULL,
    target text NOT NULL,
    shards integer[] NOT NULL,
    state text NOT NULL DEFAULT 'queued' CHECK (state IN (
        'queued', 'preparing', 'copying', 'following', 'draining', 'holding', 'switching', 'cleaning', 'undoing',
        'done', 'cancelled', 'failed')),
    -- The epochs at which it started, and at which proxies last had to act on it.
    first_epoch bigint,
    barrier bigint,
    hold_until timestamptz,
    -- The process that drives it, until its lease ends. Each attempt has a higher turn.
    mover text NOT NULL,
    lease_until timestamptz NOT NULL,
    turn integer NOT NULL DEFAULT 0,
    -- Bytes a second; null for no limit.
    rate bigint,
    cancelled boolean NOT NULL DEFAULT false,
    reverts bigint,
    error text,
    progress jsonb NOT NULL DEFAULT '{}',
    created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    started_at timestamptz,
    finished_at timestamptz
);
CREATE INDEX move_unfinished ON keyway.move (id) WHERE finished_at IS NULL;

-- The tables that are about to be given other rules. Proxies start no statement on them.
CREATE TABLE keyway.held_table (
    relation regclass PRIMARY KEY,
    barrier bigint NOT NULL,
    since timestamptz NOT NULL DEFAULT clock_timestamp()
);

-- Configuration files may go on naming these.
CREATE TABLE keyway.former_machine (name text PRIMARY KEY);

-- The only turn of each move that may write here.
CREATE TABLE keyway.move_claim (
    move_id bigint PRIMARY KEY,
    turn integer NOT NULL,
    is_open boolean NOT NULL
);

-- Shards of which foreign rows were deleted to make way for a change to a reference row.
CREATE TABLE keyway.spoiled_shard (shard integer NOT NULL);

-- Tables that have REPLICA IDENTITY FULL for a move, and the clause that they had before.
CREATE TABLE keyway.borrowed_identity (
    relation regclass PRIMARY KEY,
    original text NOT NULL
);

-- The tables that are being resharded, with what they were like when their shadows were made.
CREATE TABLE keyway.shadow (
    relation regclass PRIMARY KEY,
    shadow regclass NOT NULL,
    file oid NOT NULL,
    row_shape text NOT NULL,
    type_parts jsonb
);

-- Empty at every commit.
CREATE TABLE keyway.rows_set_aside (are_missing boolean UNIQUE DEFERRABLE INITIALLY DEFERRED);

-- Their rows that have come (1) or gone (-1), and that the shadows are yet to be told of.
CREATE TABLE keyway.row_change (
    relation regclass NOT NULL,
    balance smallint NOT NULL,
    image text COLLATE "C" NOT NULL
) WITH (autovacuum_enabled = off);
