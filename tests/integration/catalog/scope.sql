-- One transaction, or a part of one, on each line. Those marked `+` need the whole pass, and no other may take it.
+ CREATE FUNCTION pass() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END'; CREATE FUNCTION fine(int8) RETURNS bool IMMUTABLE RETURN true
SELECT keyway.shard_table('shops', 'k'), keyway.shard_table('carts', 'k'), keyway.shard_table('lines', 'k'), keyway.reference_table('hues')
CREATE TABLE hues (id int PRIMARY KEY); CREATE TABLE shops (k int8 PRIMARY KEY, code serial, UNIQUE (k, code))
CREATE TABLE carts (k int8, code int, hue int REFERENCES hues ON DELETE CASCADE, UNIQUE (k, code), CONSTRAINT up FOREIGN KEY (k, code) REFERENCES shops (k, code) ON DELETE CASCADE)
CREATE TABLE lines (k int8, code int, id int8 GENERATED ALWAYS AS IDENTITY UNIQUE, FOREIGN KEY (k, code) REFERENCES carts (k, code) ON UPDATE CASCADE)
CREATE VIEW low AS SELECT k, code FROM carts; CREATE VIEW high AS TABLE low
CREATE UNIQUE INDEX one_code ON shops (code)
ALTER INDEX one_code RENAME TO single_code
REINDEX INDEX single_code; COMMENT ON TABLE shops IS 'x'
CREATE TRIGGER pass BEFORE UPDATE ON lines FOR EACH ROW WHEN (fine(NEW.k)) EXECUTE FUNCTION pass()
ALTER TABLE lines ADD CHECK (fine(id)), ADD n bigserial
ALTER TABLE lines RENAME TO parts; ALTER TABLE carts RENAME code TO number
ALTER SEQUENCE lines_id_seq RENAME TO part_ids; ALTER SEQUENCE shops_code_seq RENAME TO codes
DROP INDEX single_code
CREATE UNIQUE INDEX CONCURRENTLY one_code ON shops (code)
+ REINDEX INDEX CONCURRENTLY one_code
BEGIN; ALTER TABLE shops ADD a int; ALTER TABLE carts ADD a int; SAVEPOINT s; DROP TABLE parts; ALTER TABLE hues RENAME TO tints
ROLLBACK TO s; ALTER TABLE carts DROP CONSTRAINT up; ALTER TABLE parts DISABLE TRIGGER ALL
COMMIT
SELECT keyway.shard_table('days', 'k'); CREATE TABLE days (k int8, d int, id serial, UNIQUE (id, d)) PARTITION BY LIST (d); CREATE VIEW recent AS TABLE days
CREATE TABLE day1 PARTITION OF days FOR VALUES IN (1); CREATE TABLE day2 (LIKE days INCLUDING DEFAULTS) PARTITION BY HASH (id); CREATE TABLE half PARTITION OF day2 FOR VALUES WITH (MODULUS 1, REMAINDER 0)
ALTER TABLE days ATTACH PARTITION day2 FOR VALUES IN (2)
CREATE TRIGGER pass BEFORE INSERT ON half FOR EACH ROW EXECUTE FUNCTION pass(); ALTER TABLE day1 ADD FOREIGN KEY (d) REFERENCES hues
ALTER TABLE days RENAME k TO key
ALTER TABLE days DETACH PARTITION day2
DROP TABLE day1
SELECT keyway.colocate_references('parts'); ALTER TABLE parts ADD CONSTRAINT keyless FOREIGN KEY (code) REFERENCES shops (code)
ALTER TABLE shops RENAME TO stores
ALTER TABLE parts DROP CONSTRAINT keyless
CREATE TABLE notes (id serial, cart carts, hue int REFERENCES hues); CREATE TABLE memos () INHERITS (notes); CREATE TABLE drafts (LIKE notes)
CREATE TRIGGER pass AFTER DELETE ON memos EXECUTE FUNCTION pass(); CREATE TRIGGER pass AFTER DELETE ON drafts EXECUTE FUNCTION pass()
ALTER TABLE drafts INHERIT notes
+ ALTER TABLE memos NO INHERIT notes
DROP TABLE drafts
CREATE RULE copy AS ON INSERT TO memos DO ALSO DELETE FROM hues
CREATE POLICY own ON carts USING (hue IN (TABLE hues) AND current_setting('my.shop') = k::text AND random() < 2); ALTER TABLE carts ENABLE ROW LEVEL SECURITY
CREATE TRIGGER pass BEFORE INSERT ON hues FOR EACH ROW EXECUTE FUNCTION pass(); ALTER TABLE hues RENAME TO tints
DROP RULE copy ON memos; ALTER POLICY own ON carts USING (true); CREATE OR REPLACE VIEW low AS SELECT k, code FROM parts
CREATE SEQUENCE tickets; CREATE TABLE tags (k int8, n int8 DEFAULT nextval('tickets'), name text)
SELECT keyway.shard_table('tags', 'k')
+ SELECT keyway.global_index('tags', 'name'); ALTER TABLE tags ADD UNIQUE (name); CREATE SCHEMA old; GRANT SELECT (k) ON tags TO PUBLIC
ALTER TABLE tags SET SCHEMA old; ALTER SEQUENCE tickets CACHE 5; ALTER TABLE old.tags ALTER k TYPE int
DROP TABLE old.tags; SELECT keyway.plain_table('days')
CREATE TABLE totals AS SELECT 1 AS n; CREATE MATERIALIZED VIEW kept AS TABLE totals; ALTER TABLE totals SET UNLOGGED
+ CREATE TABLE _totals ()
+ CREATE FUNCTION every_part() RETURNS SETOF parts LANGUAGE sql AS 'TABLE parts'
+ ALTER TABLE parts ADD extra int
+ DROP TABLE parts CASCADE
+ BEGIN ISOLATION LEVEL REPEATABLE READ; ALTER TABLE totals ADD m int; COMMIT
SELECT keyway.shard_table('weeks', 'k'), keyway.reference_table('kinds'); CREATE TABLE kinds (id int PRIMARY KEY)
CREATE TABLE weeks (k int8, w int, kind int REFERENCES kinds ON DELETE CASCADE) PARTITION BY LIST (w); CREATE VIEW lately AS TABLE weeks
CREATE TABLE week1 PARTITION OF weeks FOR VALUES IN (1); CREATE TABLE week2 PARTITION OF weeks FOR VALUES IN (2); CREATE TABLE week3 PARTITION OF weeks FOR VALUES IN (3)
CREATE TABLE week4 PARTITION OF weeks FOR VALUES IN (4); CREATE TABLE week5 PARTITION OF weeks FOR VALUES IN (5); CREATE TABLE week6 PARTITION OF weeks FOR VALUES IN (6)
CREATE TRIGGER pass BEFORE DELETE ON week3 FOR EACH ROW EXECUTE FUNCTION pass()
ALTER TABLE week2 ADD CHECK (fine(k)); ALTER TABLE week4 ADD CHECK (fine(k)); ALTER TABLE week5 ADD CHECK (fine(k))
CREATE TABLE week7 PARTITION OF weeks FOR VALUES IN (7)
DROP TABLE week2, week5
DROP TABLE week1
DROP TABLE week4
ALTER TABLE weeks DETACH PARTITION week3
