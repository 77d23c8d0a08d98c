-- Valid in Postgres, and refused by Keyway. plans.rs adds the function, triggers and constraint that some need.
SELECT order_count()
DO $$ BEGIN DELETE FROM orders; EXCEPTION WHEN check_violation THEN NULL; END $$
SELECT * FROM ROWS FROM (generate_series(1, 2), generate_series(1, 3)) g, orders
SELECT status, count(*) FROM orders GROUP BY GROUPING SETS (ROLLUP (status), ())
SELECT (SELECT max(o.total) FROM countries LIMIT 1) FROM orders o
WITH c AS (SELECT ROW(id, total) r FROM orders) SELECT count(*) FROM c a, c b
SELECT u.id FROM users u JOIN reviews r ON r.user_id = u.id FOR UPDATE
SELECT set_config(code, 'x', true) FROM coupons
UPDATE users u SET id = id + 5000 WHERE NOT EXISTS (SELECT FROM orders WHERE user_id = u.id)
UPDATE logins SET seen = seen
INSERT INTO coupons VALUES ('SAVE1', 1) ON CONFLICT (code) DO UPDATE SET code = coupons.code || '!'
MERGE INTO coupons c USING countries k ON c.code = k.code WHEN MATCHED THEN UPDATE SET code = k.name
MERGE INTO coupons c USING products p ON c.percent = p.id WHEN NOT MATCHED THEN INSERT VALUES (p.name, p.id)
WITH gone AS (DELETE FROM coupons RETURNING code) SELECT count(*) FROM gone JOIN coupons USING (code)
EXPLAIN ANALYZE UPDATE coupons SET code = lower(code)
BEGIN ISOLATION LEVEL SERIALIZABLE; SELECT count(*) FROM orders
BEGIN; DECLARE every_order CURSOR FOR SELECT * FROM orders; FETCH LAST every_order
BEGIN; PREPARE TRANSACTION 'mine'
BEGIN; SET LOCAL keyway.fan_out = off; SELECT count(*) FROM orders
SET client_encoding = 'GB18030'
ALTER DATABASE another RENAME TO other
CREATE TEMP VIEW kept AS SELECT * FROM orders
COPY orders TO PROGRAM 'true'
ALTER TABLE users ADD EXCLUDE (email WITH =)
ALTER TABLE countries ADD ruler bigint REFERENCES users
