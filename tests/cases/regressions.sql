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
