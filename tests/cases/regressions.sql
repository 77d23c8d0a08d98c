-- Statements that once got a wrong answer. Paste a line from the report of the random test, and shorten it if you can.
SELECT count(DISTINCT (status, gift)) FROM orders
SELECT ROW(status, gift), id FROM orders WHERE id < 9
DO $$ DECLARE n int; BEGIN SELECT count(*) INTO STRICT n FROM orders WHERE user_id = 42; IF n < 9 OR NOT EXISTS (SELECT FROM users WHERE id = 42) THEN RAISE 'too few'; END IF; END $$
SELECT DISTINCT ON (every(gift)) min(DISTINCT o.id) FROM orders o GROUP BY status ORDER BY every(gift), 1
INSERT INTO countries SELECT 'X' || country, max(name), 'New' FROM (SELECT * FROM users WHERE id = 42 LIMIT 1) s GROUP BY country RETURNING *
WITH RECURSIVE w(n) AS (SELECT min(id) FROM orders UNION SELECT n + 1 FROM w WHERE n < 9) INSERT INTO coupons SELECT 'R' || n, n FROM w
WITH RECURSIVE endless(n) AS (SELECT min(id) FROM orders UNION ALL SELECT n + 1 FROM endless) SELECT * FROM endless LIMIT 3
SELECT c.region, count(u.id), count(DISTINCT u.name), max(u.joined), avg(u.referrer) FROM countries c LEFT JOIN users u ON u.country = c.code AND u.id < 40 WHERE c.code <> 'FR' GROUP BY 1
SELECT c.code, count(*), count(u.id) FROM countries c LEFT JOIN users u ON u.country = c.code GROUP BY 1
SELECT c.code, count(*) FILTER (WHERE u.id IS NULL) FROM countries c LEFT JOIN users u ON u.country = c.code GROUP BY 1
SELECT count(*) FROM orders WHERE user_id IN (SELECT user_id FROM coupons WHERE code = 'SAVE1')
SELECT unnest(ARRAY[1, 1]), user_id FROM orders WHERE id < 9 GROUP BY 1, 2
SELECT s.varchar, s.timestamptz FROM (SELECT 'a'::character varying, '2026-01-01'::timestamp with time zone, id FROM orders ORDER BY id LIMIT 1) s
SELECT extract('dow' FROM placed_at) FROM orders ORDER BY id LIMIT 3
SELECT o.id FROM users u LEFT JOIN orders o ON o.user_id = u.id WHERE o.user_id = 42
INSERT INTO coupons SELECT * FROM unnest('{q,a,b,c,z,y}'::text[], '{1,2,3,4,5,6}'::int[]) RETURNING *
UPDATE orders SET user_id = CASE WHEN id % 2 = 0 THEN user_id ELSE user_id + 1 END, gift = true WHERE id < 40 RETURNING id, user_id, gift
WITH moved AS (UPDATE orders SET user_id = 42 WHERE id < 300 RETURNING id) SELECT count(*), sum(id) FROM moved
WITH gone AS (DELETE FROM coupons WHERE percent < 20 RETURNING *) INSERT INTO coupons SELECT 'old' || code, percent FROM gone
MERGE INTO coupons c USING (VALUES ('SAVE1', 1), ('M1', 2)) v(code, percent) ON c.code = v.code WHEN MATCHED THEN UPDATE SET code = v.code, percent = v.percent
