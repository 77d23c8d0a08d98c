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
SELECT id FROM orders ORDER BY id FETCH NEXT (1 + 2) ROWS ONLY
SELECT id, theme FROM users, jsonb_to_record(prefs) AS (theme character varying(9), n int) ORDER BY id LIMIT 5
WITH c (code) AS (TABLE coupons) SELECT count(*) FROM c
-- Each kind of scan, which must skip the foreign rows of a move.
SELECT * FROM gift_totals
SELECT count(*), sum(total) FROM gift_totals
SELECT to_jsonb(g) FROM gift_totals g ORDER BY id LIMIT 5
SELECT * FROM user_spend
SELECT c.code, count(s.id) FROM countries c LEFT JOIN users u ON u.country = c.code LEFT JOIN user_spend s ON s.id = u.id GROUP BY 1
SELECT * FROM paid_or_not
SELECT o.id, l.id FROM orders o JOIN latest_of_42 l USING (id)
SELECT u.id, o.id FROM (SELECT id FROM users WHERE country = 'JP') u FULL JOIN orders o ON o.user_id = u.id
SELECT u.id, o.id FROM orders o RIGHT JOIN users u ON o.user_id = u.id AND o.gift
SELECT u, ROW(u.id, u.email), tableoid::regclass::text, ctid IS NULL FROM ONLY users u
SELECT u.*, count(o.id) FROM users u JOIN orders o ON o.user_id = u.id GROUP BY u.id
SELECT id FROM users TABLESAMPLE BERNOULLI (100) WHERE 100 / (id % 7 + 8) > 9 AND random() < 2 FOR UPDATE
WITH big AS (SELECT user_id, id FROM orders WHERE gift) SELECT a.id, b.id FROM big a JOIN big b USING (user_id)
SELECT FROM coupons
SELECT token FROM logins WHERE user_id::text < '2'
UPDATE big_orders SET total = total + 1 RETURNING id
DELETE FROM ONLY orders o USING users u WHERE u.id = o.user_id AND u.country = 'DE' RETURNING o.id, u
MERGE INTO users u USING (SELECT DISTINCT user_id FROM orders) o ON o.user_id = u.id WHEN MATCHED THEN UPDATE SET referrer = 0
MERGE INTO payments p USING orders o ON p.user_id = o.user_id AND p.order_id = o.id WHEN MATCHED THEN DELETE WHEN NOT MATCHED THEN INSERT VALUES (o.user_id, o.id, o.id, 0, 'none')
SELECT (u).*, o.id FROM ONLY users u TABLESAMPLE SYSTEM (100) LEFT JOIN public.orders AS o ON o.user_id = u.id WHERE u.country = $1 -- args: ["DE"]
SELECT * FROM big_orders, jsonb_populate_record(NULL::countries, '{"code": "XX"}')
UPDATE users SET referrer = 1 WHERE country = 'DE' OR country = 'FR' RETURNING (users).*
DELETE FROM orders o USING users WHERE users.id = o.user_id RETURNING (o).*
DELETE FROM coupons RETURNING (coupons).*
SELECT code, percent, string_agg(code, ',') FROM coupons GROUP BY code, ROLLUP (percent)
SELECT id, country, name, max(DISTINCT joined) FROM users WHERE id < 9 GROUP BY id, GROUPING SETS ((country), ())
SELECT id, upper(country), country, count(*) FROM users WHERE id < 9 GROUP BY id, ROLLUP (upper(country))

-- Subqueries that a query repeats, and that Postgres must still find equal.
SELECT (SELECT name FROM users u WHERE u.id = o.user_id), count(*) FROM orders o GROUP BY (SELECT name FROM users u WHERE u.id = o.user_id)
SELECT (SELECT count(*) FROM reviews r WHERE r.user_id = o.user_id), count(*) FROM orders o GROUP BY (SELECT count(*) FROM reviews r WHERE r.user_id = o.user_id)
SELECT 1 + (SELECT count(*) FROM reviews r WHERE r.user_id = o.user_id), count(*) FROM orders o GROUP BY (SELECT count(*) FROM reviews r WHERE r.user_id = o.user_id)
SELECT EXISTS (SELECT 1 FROM payments p WHERE p.order_id = o.id), count(*) FROM orders o GROUP BY EXISTS (SELECT 1 FROM payments p WHERE p.order_id = o.id)
SELECT count(*) FROM orders o GROUP BY EXISTS (SELECT 1 FROM payments p WHERE p.order_id = o.id) ORDER BY EXISTS (SELECT 1 FROM payments p WHERE p.order_id = o.id)
SELECT count(*) FROM orders o GROUP BY EXISTS (SELECT 1 FROM payments p WHERE p.order_id = o.id) HAVING EXISTS (SELECT 1 FROM payments p WHERE p.order_id = o.id)
SELECT DISTINCT (SELECT name FROM users u WHERE u.id = o.user_id) FROM orders o ORDER BY (SELECT name FROM users u WHERE u.id = o.user_id) LIMIT 5
SELECT DISTINCT total > (SELECT avg(total) FROM orders) FROM orders o ORDER BY total > (SELECT avg(total) FROM orders)
SELECT total > (SELECT avg(total) FROM orders), count(*) FROM orders o GROUP BY total > (SELECT avg(total) FROM orders)
SELECT DISTINCT ON (total > (SELECT avg(total) FROM orders)) id FROM orders o ORDER BY total > (SELECT avg(total) FROM orders), id
SELECT DISTINCT ON ((SELECT count(*) FROM reviews r WHERE r.user_id = o.user_id)) id FROM orders o ORDER BY (SELECT count(*) FROM reviews r WHERE r.user_id = o.user_id), id
SELECT array_agg(DISTINCT total > (SELECT avg(total) FROM orders) ORDER BY total > (SELECT avg(total) FROM orders)) FROM orders
SELECT id IN (SELECT referrer FROM users), count(*) FROM users GROUP BY id IN (SELECT referrer FROM users)
SELECT (SELECT name FROM countries c WHERE c.code = u.country), count(*) FROM users u GROUP BY (SELECT name FROM countries c WHERE c.code = u.country)
SELECT (SELECT count(*) FROM (SELECT product_id FROM reviews ORDER BY 1 LIMIT 50) r WHERE r.product_id = o.user_id), count(*) FROM orders o GROUP BY (SELECT count(*) FROM (SELECT product_id FROM reviews ORDER BY 1 LIMIT 50) r WHERE r.product_id = o.user_id)
SELECT (WITH w AS MATERIALIZED (SELECT * FROM reviews WHERE stars > 3) SELECT count(*) FROM w WHERE w.user_id = u.id), count(*) FROM users u GROUP BY (WITH w AS MATERIALIZED (SELECT * FROM reviews WHERE stars > 3) SELECT count(*) FROM w WHERE w.user_id = u.id)
SELECT (SELECT count(*) FROM reviews r WHERE r.user_id = u.id AND stars = 5), sum((SELECT count(*) FROM reviews r WHERE r.user_id = u.id AND stars = 5)) FROM users u GROUP BY (SELECT count(*) FROM reviews r WHERE r.user_id = u.id AND stars = 5)
SELECT (SELECT count(*) FROM reviews r WHERE r.user_id = u.id AND stars = 4), id FROM users u ORDER BY (SELECT count(*) FROM reviews r WHERE r.user_id = u.id AND stars = 5), id LIMIT 9
SELECT DISTINCT (SELECT count(*) FROM orders o FULL JOIN payments p ON p.user_id = o.user_id AND p.order_id = o.id WHERE o.user_id = u.id) + 1 FROM users u GROUP BY (SELECT count(*) FROM orders o FULL JOIN payments p ON p.user_id = o.user_id AND p.order_id = o.id WHERE o.user_id = u.id)
SELECT bool_and(x >= before) FROM (SELECT x, lag(x) OVER () AS before FROM (SELECT (SELECT random() FROM countries c WHERE c.code = u.country) AS x FROM users u ORDER BY (SELECT random() FROM countries c WHERE c.code = u.country)) s) t
SELECT (SELECT count(*) FROM reviews r WHERE r.user_id = u.id AND stars = $1), count(*) FROM users u GROUP BY (SELECT count(*) FROM reviews r WHERE r.user_id = u.id AND stars = $1) -- args: [5]
DELETE FROM flagged WHERE user_id IN (SELECT DISTINCT ON ((SELECT count(*) FROM reviews r WHERE r.user_id = u.id)) id FROM users u ORDER BY (SELECT count(*) FROM reviews r WHERE r.user_id = u.id), id) RETURNING user_id
SELECT (SELECT count(*) FROM reviews r WHERE r.user_id = o.user_id), count(*) FROM orders o GROUP BY ROLLUP (1)
SELECT count(*) FROM orders o GROUP BY ROLLUP ((SELECT count(*) FROM reviews r WHERE r.user_id = o.user_id))
SELECT (SELECT to_jsonb(s) FROM (SELECT 1 AS a) s) FROM users ORDER BY (SELECT to_jsonb(s) FROM (SELECT 1 AS b) s)::text LIMIT 1
SELECT id, (SELECT count(*) FROM orders WHERE user_id = u.id) FROM users u ORDER BY (SELECT count(*) FROM orders TABLESAMPLE system(0) WHERE user_id = u.id) DESC, 1 LIMIT 2

-- Parentheses that sqlparser would take for something else.
SELECT (user_id + 1) * 2, count(*) FROM orders GROUP BY ROLLUP ((user_id + 1) * 2)
SELECT (user_id % 2)::text, gift, count(*) FROM orders GROUP BY CUBE (gift, (user_id % 2)::text)
SELECT (user_id % 2) + 1, gift, status, count(*) FROM orders GROUP BY GROUPING SETS ((user_id % 2) + 1, (gift, status), gift, ())
SELECT count(*) FROM users WHERE id <> ALL ((SELECT user_id FROM flagged) UNION SELECT user_id FROM reviews WHERE stars = 5)
SELECT count(*) FROM users WHERE id = ANY ((SELECT user_id FROM flagged) UNION (SELECT user_id FROM reviews WHERE stars = 5))
SELECT count(*) FROM users WHERE id IN ((SELECT user_id FROM flagged) EXCEPT (SELECT user_id FROM reviews WHERE stars = 5))
SELECT ((SELECT max(id) FROM users) UNION (SELECT max(id) FROM orders) ORDER BY 1 LIMIT 1), ((SELECT min(id) FROM users) LIMIT 1)
SELECT ARRAY((SELECT max(id) FROM users) UNION (SELECT max(id) FROM orders) ORDER BY 1)
SELECT EXISTS ((SELECT id FROM users) INTERSECT (SELECT id FROM orders))
SELECT * FROM ((SELECT id FROM users) INTERSECT (SELECT id FROM orders)) s
SELECT * FROM (((SELECT id FROM users) INTERSECT (SELECT id FROM orders)) UNION SELECT 0) s
SELECT * FROM ((SELECT id FROM users) INTERSECT (SELECT id FROM orders)) s JOIN LATERAL ((SELECT s.id) UNION (SELECT referrer FROM users WHERE id = s.id)) t ON true
WITH w AS ((SELECT id FROM users) INTERSECT (SELECT id FROM orders)) SELECT count(*) FROM w
WITH RECURSIVE w AS ((SELECT id, referrer FROM users WHERE id = 40) UNION (SELECT u.id, u.referrer FROM users u JOIN w ON w.referrer = u.id)) SELECT * FROM w
((SELECT id FROM users) UNION (SELECT id FROM orders)) ORDER BY 1 LIMIT 3
INSERT INTO flagged ((SELECT 9001, $$a$$) UNION (SELECT id + 9000, $$a$$ FROM users WHERE id < 5))
SELECT count(*) FROM users GROUP BY ROLLUP (ARRAY[id, (id)], (prefs) ?| ARRAY['n', 'b'])
SELECT coalesce(((SELECT min(id) FROM users) UNION (SELECT min(id) FROM users)), 0)
SELECT name FROM users WHERE id = ((SELECT user_id FROM orders) ORDER BY 1 LIMIT 1)
SELECT array_agg((SELECT u.id) ORDER BY u.id DESC) FROM users u WHERE id < 5
INSERT INTO flagged AS zone (((SELECT 9001, $$a$$) UNION (SELECT id + 9000, $$a$$ FROM users WHERE id < 5)))
INSERT INTO flagged AS sets (SELECT id + 9000, (id + 1)::text FROM users WHERE id = 1)
