-- One query on each line. All must succeed, with the same answers as on one Postgres.
INSERT INTO units (name) VALUES ('kg'), ('m'); INSERT INTO orders (tenant, note, unit) SELECT n, 'n' || n, 1 + n % 2 FROM generate_series(1, 40) n
CREATE EXTENSION pg_trgm; CREATE INDEX ON orders USING gin (note gin_trgm_ops); SELECT note FROM orders ORDER BY note <-> 'n12', note LIMIT 2
CREATE TYPE state AS ENUM ('open')
ALTER TYPE state ADD VALUE 'paid'
ALTER TABLE orders ADD state state; UPDATE orders SET state = 'paid' WHERE tenant > 9; ALTER TABLE orders ALTER tenant TYPE int; SELECT state::text, count(*) FROM orders GROUP BY 1 ORDER BY 1
BEGIN ISOLATION LEVEL REPEATABLE READ; ALTER TABLE orders ALTER note TYPE varchar(50), ADD type text; COMMIT
BEGIN; SAVEPOINT before; ALTER TABLE orders ADD undone int; ROLLBACK TO before; SELECT to_json(orders.*)::text ~ 'undone' FROM orders WHERE tenant = 1; COMMIT
DO $$ BEGIN IF NOT EXISTS (SELECT FROM pg_constraint WHERE conname = 'sane') THEN ALTER TABLE orders ADD CONSTRAINT sane CHECK (tenant > 0) NOT VALID; END IF; END $$
ALTER TABLE orders VALIDATE CONSTRAINT sane
CREATE UNIQUE INDEX CONCURRENTLY one_note ON orders (tenant, note)
REINDEX INDEX CONCURRENTLY one_note
ALTER TABLE orders ADD UNIQUE USING INDEX one_note
CREATE FUNCTION shout() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.note := upper(NEW.note); RETURN NEW; END'
CREATE TRIGGER shout BEFORE UPDATE ON orders FOR EACH ROW EXECUTE FUNCTION shout(); UPDATE orders SET unit = 1 WHERE tenant < 9
CREATE VIEW by_unit AS SELECT unit, min(note COLLATE "C") FROM orders GROUP BY 1; SELECT * FROM by_unit ORDER BY 1
CREATE MATERIALIZED VIEW names AS SELECT * FROM units; CREATE UNIQUE INDEX ON names (id); UPDATE units SET name = 'g' WHERE id = 1
REFRESH MATERIALIZED VIEW CONCURRENTLY names; SELECT name, count(*) FROM names JOIN orders ON unit = names.id GROUP BY 1 ORDER BY 1
CREATE TABLE events (tenant int8, size int) PARTITION BY RANGE (size); CREATE TABLE small PARTITION OF events FOR VALUES FROM (0) TO (20)
CREATE TABLE large (LIKE events); ALTER TABLE events ATTACH PARTITION large FOR VALUES FROM (20) TO (99)
INSERT INTO events SELECT tenant, tenant FROM orders; UPDATE events SET size = size + 5
ALTER TABLE events DETACH PARTITION small CONCURRENTLY
SELECT (SELECT count(*) FROM small), count(*) FROM events
CREATE ROLE $role; GRANT SELECT ON ALL TABLES IN SCHEMA public TO $role; ALTER TABLE units OWNER TO $role
BEGIN; SET LOCAL ROLE $role; INSERT INTO units (name) VALUES ('s'); SELECT count(*) FROM orders; COMMIT
REASSIGN OWNED BY $role TO CURRENT_USER; DROP OWNED BY $role; DROP ROLE $role
