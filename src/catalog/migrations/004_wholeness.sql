-- Format 4: what keeps a statement or an operator from acting on a part of the database.

ALTER TABLE keyway.identity ALTER oldest_format SET DEFAULT 4;
UPDATE keyway.identity SET oldest_format = 4;

-- The home that this machine serves: the addresses at which proxies have reached it, and its latest runs.
CREATE TABLE keyway.known_home (
    cluster text,
    mark text,
    noted_at timestamptz NOT NULL DEFAULT pg_catalog.now(),
    -- How far its catalog is known to have come.
    progress bigint NOT NULL,
    PRIMARY KEY (cluster, mark)
);

-- One column or expression of an index. All but `name`, which an expression lacks, is SQL.
CREATE TYPE keyway.index_key AS (name name, expression text, type text, collating text, equals text, is_hashable boolean, is_array boolean);

-- The unique indexes without the shard key whose supplied values are looked for on the other machines.
CREATE TABLE keyway.probed_index (
    -- Qualified, and so the same on every machine.
    name text PRIMARY KEY,
    index_id oid NOT NULL,
    relation regclass NOT NULL,
    -- All that its entries depend on.
    columns name[] NOT NULL,
    -- Null if its values can't be probed for.
    keys keyway.index_key[],
    predicate text NOT NULL,
    has_equal_nulls boolean NOT NULL,
    -- Those of its columns whose defaults never repeat, and the sequence behind the first, if any.
    drawn name[] NOT NULL,
    source regclass
);

-- One column of a foreign key, in the table that points and in its target. The last four are SQL.
CREATE TYPE keyway.column_pair AS (source name, target name, source_type text, target_type text, collating text, equals text);

-- The foreign keys whose two rows may be on different machines. Guards take the place of their own triggers.
CREATE TABLE keyway.remote_reference (
    foreign_key oid PRIMARY KEY,
    name name NOT NULL,
    source regclass NOT NULL,
    target regclass NOT NULL,
    pairs keyway.column_pair[] NOT NULL,
    -- These five are as in pg_constraint.
    on_delete "char" NOT NULL,
    on_update "char" NOT NULL,
    match_type "char" NOT NULL,
    is_deferrable boolean NOT NULL,
    is_deferred boolean NOT NULL,
    -- What ON DELETE SET NULL and SET DEFAULT assign.
    cleared name[] NOT NULL
);
CREATE INDEX remote_reference_source ON keyway.remote_reference (source);
CREATE INDEX remote_reference_target ON keyway.remote_reference (target);

-- What those guards have left for the proxy to carry out. `references.sql` has the kinds.
CREATE UNLOGGED TABLE keyway.reference_change (
    transaction xid8 NOT NULL DEFAULT pg_current_xact_id(),
    foreign_key oid NOT NULL,
    kind text NOT NULL,
    -- For an update, the old values and then the new.
    parts text[] NOT NULL
);
CREATE INDEX reference_change_transaction ON keyway.reference_change (transaction, foreign_key, kind);

-- Notifications that their transactions have yet to send.
CREATE UNLOGGED TABLE keyway.notification (
    transaction xid8 DEFAULT pg_current_xact_id(),
    place bigint GENERATED ALWAYS AS IDENTITY,
    channel text NOT NULL,
    payload text,
    PRIMARY KEY (transaction, place)
);

-- A statement whose statement-level triggers are held back has a row with no item, and then the rows for their transition tables.
CREATE UNLOGGED TABLE keyway.transition (transaction xid8 NOT NULL DEFAULT pg_current_xact_id(), operation text, is_old boolean, item text);
CREATE INDEX transition_transaction ON keyway.transition (transaction);
ALTER TABLE keyway.transition ENABLE ROW LEVEL SECURITY;

-- What one proxy has asked another about its clients. Only home has rows.
CREATE UNLOGGED TABLE keyway.question (
    id bigint,
    proxy text,
    asked_at timestamptz NOT NULL DEFAULT pg_catalog.now(),
    question text NOT NULL,
    answer text,
    PRIMARY KEY (id, proxy)
);
ALTER TABLE keyway.question ENABLE ROW LEVEL SECURITY;

-- Each proxy draws one as it starts, which gives its clients their range of pids.
CREATE SEQUENCE keyway.proxy_number AS integer CYCLE;

-- The columns whose supplied values are taken on trust. The same on every machine.
CREATE TABLE keyway.trusted_column (
    schema_name name,
    table_name name,
    column_name name,
    PRIMARY KEY (schema_name, table_name, column_name)
);

-- A statement's supplied values, on their way to the other machines. Each of `columns` is an array as text.
CREATE UNLOGGED TABLE keyway.supplied (
    transaction xid8 NOT NULL DEFAULT pg_current_xact_id(),
    index_name text NOT NULL,
    values_given integer NOT NULL,
    -- The least and the greatest for the index's sequence, if it has one.
    extremes bigint[],
    columns text[] NOT NULL
);
ALTER TABLE keyway.supplied ALTER columns SET STORAGE EXTERNAL;
CREATE INDEX supplied_transaction ON keyway.supplied (transaction);

-- Whoever supplies a value locks its row here, on home. It stays while an older snapshot could miss the value.
CREATE UNLOGGED TABLE keyway.claimed_value (hash bigint PRIMARY KEY);

-- Held by whoever may have stored unique values without claiming them: in ACCESS SHARE mode for drawing them, and in ROW SHARE
-- mode for supplying many at once.
CREATE VIEW keyway.unclaimed_lock AS SELECT;

-- Held for a moment by whoever sets a sequence far ahead.
CREATE VIEW keyway.lift_lock AS SELECT;

-- What a change concerns, as `scope.sql` has it; `touched` is null for everything. A row whose `changes` is 0 is a note that
-- its `transaction` has yet to announce. Any other `follows` the rows that it took the place of.
ALTER TABLE keyway.schema_change ADD transaction xid8, ADD altered oid[], ADD touched oid[], ADD follows text;

CREATE INDEX probed_index_relation ON keyway.probed_index (relation);
CREATE INDEX probed_index_source ON keyway.probed_index (source);
CREATE INDEX local_reference_source ON keyway.local_reference (source);
CREATE INDEX local_reference_target ON keyway.local_reference (target);
CREATE INDEX binding_name ON keyway.binding (schema_name, table_name);

-- These take a scope now.
DROP FUNCTION IF EXISTS keyway.reconcile, keyway.follow_renames, keyway.bind_rules, keyway.check_inheritance,
    keyway.check_unique_constraints, keyway.check_foreign_keys, keyway.check_hidden_reads, keyway.check_reference_tables,
    keyway.check_cascades, keyway.note_local_references, keyway.note_probed_indexes, keyway.install_guards,
    keyway.log_shared_relations, keyway.forget_dropped_sequences, keyway.lead_sequences, keyway.describe, keyway.user_types,
    keyway.describe_relations, keyway.describe_types, keyway.identifying_columns, keyway.relations_reaching_reference,
    keyway.triggers_fired, keyway.code_evaluated, keyway.description, keyway.reach_of_writes, keyway.check_plan;
-- These take one more argument.
DROP FUNCTION IF EXISTS keyway.drawn(text[]), keyway.function_code(pg_catalog.pg_proc), keyway.role_statements(text[]);

DROP FUNCTION IF EXISTS keyway.take_files, keyway.spoiling_sql, keyway.suspend_checks;

-- The entries that the running statements have added (1) and removed (-1), in batches, on their way to their machines.
DROP TABLE keyway.index_change;
DROP FUNCTION IF EXISTS keyway.take_index_changes(boolean);
CREATE UNLOGGED TABLE keyway.index_change (
    transaction xid8 NOT NULL DEFAULT pg_current_xact_id(),
    index_id integer NOT NULL,
    balance integer NOT NULL,
    -- No other batch undoes any of its entries.
    is_netted boolean NOT NULL,
    entries text[] COLLATE "C" NOT NULL,
    -- Each is an array as text.
    keys text[] COLLATE "C" NOT NULL
);
ALTER TABLE keyway.index_change ALTER entries SET STORAGE EXTERNAL, ALTER keys SET STORAGE EXTERNAL, ENABLE ROW LEVEL SECURITY;
CREATE INDEX index_change_transaction ON keyway.index_change (transaction, balance);

-- The large values of changed reference rows, which have tokens in their place. Whole on home, and in pieces elsewhere.
CREATE UNLOGGED TABLE keyway.large_value (
    transaction xid8 NOT NULL DEFAULT pg_current_xact_id(),
    token text COLLATE "C" NOT NULL,
    place integer NOT NULL DEFAULT 1,
    string text,
    bytes bytea,
    PRIMARY KEY (transaction, token, place)
);
ALTER TABLE keyway.large_value ALTER string SET STORAGE EXTERNAL, ALTER bytes SET STORAGE EXTERNAL, ENABLE ROW LEVEL SECURITY;

DO $$
DECLARE
    target regclass;
BEGIN
    -- An unlogged sequence can be unreadable on a replica that has been promoted.
    FOR target IN SELECT oid FROM pg_catalog.pg_class WHERE relnamespace = 'keyway'::regnamespace AND (relkind, relpersistence) = ('S', 'u') LOOP
        EXECUTE pg_catalog.format('ALTER SEQUENCE %s SET LOGGED', target);
    END LOOP;
    -- Under a publication of all tables, Postgres changes no row of a table that has no replica identity.
    FOR target IN
        SELECT oid FROM pg_catalog.pg_class c WHERE relnamespace = 'keyway'::regnamespace AND relkind = 'r'
          AND NOT EXISTS (SELECT FROM pg_catalog.pg_index WHERE indrelid = c.oid AND indisprimary) AND relname <> 'gate'
    LOOP
        EXECUTE pg_catalog.format('ALTER TABLE %s REPLICA IDENTITY FULL', target);
    END LOOP;
END $$;

-- The other databases on these machines, each with a catalog of its own. Only the first database's home has rows.
CREATE TABLE keyway.database (
    name text PRIMARY KEY,
    -- Its OID while it is being created. A later database of the same name has another.
    id oid NOT NULL,
    state text NOT NULL CHECK (state IN ('creating', 'ready', 'dropping')),
    -- A DROP or a copy is waiting: proxies close it unless they have clients in it, and logins wait.
    is_held boolean NOT NULL DEFAULT false,
    -- Keyway has turned ALLOW_CONNECTIONS off, and has yet to turn it on again on every machine.
    is_barred boolean NOT NULL DEFAULT false
);

-- A constant of this type shows that the control role wrote the expression that it is in.
CREATE DOMAIN keyway.pass AS boolean CHECK (pg_catalog.has_schema_privilege('keyway', 'CREATE'));
REVOKE ALL ON TYPE keyway.pass FROM PUBLIC;

-- The SCRAM verifiers that were set through a proxy, for a control role that can't read pg_authid. Only home has rows.
CREATE TABLE keyway.verifier (
    role_id oid,
    verifier text,
    set_at timestamptz NOT NULL DEFAULT pg_catalog.clock_timestamp(),
    PRIMARY KEY (role_id, verifier)
);
ALTER TABLE keyway.verifier ENABLE ROW LEVEL SECURITY;

-- Until this time, in microseconds, no value that is drawn here may be stored on another machine.
CREATE SEQUENCE keyway.still_until;

ALTER TABLE keyway.machine
    -- Proxies start nothing on it.
    ADD is_paused boolean NOT NULL DEFAULT false,
    -- Where it was before `keyway machine set --url`. A configuration file that still names one of these is overruled.
    ADD former_addresses text[] NOT NULL DEFAULT '{}';

-- Where home is, once it or its address has changed, for whoever knows only of this machine.
CREATE TABLE keyway.signpost (
    singleton boolean PRIMARY KEY DEFAULT true CHECK (singleton),
    epoch bigint NOT NULL,
    -- In the form of `catalog::members::Entry`.
    home jsonb NOT NULL,
    -- On the former home: all that the new one must be given.
    estate jsonb
);
ALTER TABLE keyway.signpost ENABLE ROW LEVEL SECURITY;

DROP FUNCTION IF EXISTS keyway.moved_tables();

-- The cluster's replication slots, each of which has one on every machine. Only home has rows, here and in the next.
CREATE TABLE keyway.slot (
    name name PRIMARY KEY,
    id text NOT NULL,
    -- The position of the last cut that its consumer has confirmed. Null until it has been made.
    confirmed bigint
);

-- The order of the change stream, in runs of cuts. A cut is how far each machine's log has been taken. See `publisher::journal`.
CREATE TABLE keyway.cut (
    -- The positions that the run takes.
    first bigint PRIMARY KEY,
    last bigint NOT NULL,
    -- A hash of the publications. Empty for a slot's beginning, which has no steps.
    selection text COLLATE "C" NOT NULL,
    -- The cut that it follows: its position, and its place in each machine's log.
    previous bigint NOT NULL,
    base text NOT NULL,
    -- For each transaction: how many changes it has, and the places that it changes.
    steps text NOT NULL,
    UNIQUE (selection, previous)
);

-- Where the slots of a machine that has joined since they were made begin.
ALTER TABLE keyway.machine ADD stream_start bigint NOT NULL DEFAULT 0;
-- No session begins anything meanwhile.
ALTER TABLE keyway.cluster ADD hold_until timestamptz;
