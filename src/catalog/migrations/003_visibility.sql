-- Format 3: what keeps readers from seeing a part of a commit.

ALTER TABLE keyway.identity ALTER oldest_format SET DEFAULT 3;
UPDATE keyway.identity SET oldest_format = 3;

-- Earlier proxies call this before they prepare anything, so without it their commits fail cleanly.
DROP FUNCTION IF EXISTS keyway.decide(text);

-- The transaction id of the latest commit across machines to enter the gate here. A sequence, since it must
-- show at once, and through any snapshot.
CREATE SEQUENCE keyway.last_commit;
SELECT setval('keyway.last_commit', 1);

-- The transactions that have moved rows of these tables to other machines, by changing their keys.
CREATE UNLOGGED TABLE keyway.key_change (
    transaction xid8 NOT NULL DEFAULT pg_current_xact_id(),
    tables name[] NOT NULL,
    -- A time at which it had committed.
    ended_by timestamptz
);
CREATE INDEX key_change_transaction ON keyway.key_change (transaction);

-- The tables that DDL is waiting to lock, which transactions may not begin to use. Only home has rows.
CREATE UNLOGGED TABLE keyway.awaited_table (
    name name PRIMARY KEY,
    until timestamptz NOT NULL
);

-- Only their locks matter. Any role could take an advisory lock, and VACUUM passes over a view.
CREATE VIEW keyway.schema_lock AS SELECT;
CREATE VIEW keyway.replica_identity_lock AS SELECT;
CREATE VIEW keyway.ownership_lock AS SELECT;
CREATE VIEW keyway.id_lock AS SELECT;

-- Until this time, in microseconds, the machine has promised to prepare nothing. An unlogged sequence can be
-- unreadable on a replica that has been promoted.
CREATE SEQUENCE keyway.quiet_until;
