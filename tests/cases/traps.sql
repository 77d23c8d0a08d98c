-- Statements that a router or a merge easily gets wrong.

-- Names that look like the key, but aren't.
SELECT * FROM (SELECT id AS user_id, user_id AS id FROM orders) orders WHERE orders.user_id = 42
SELECT * FROM orders o(id, user_id) WHERE o.user_id = 42
SELECT * FROM orders o(buyer) WHERE buyer = 42
SELECT id FROM orders users WHERE users.id = 42
SELECT orders.id FROM users orders JOIN orders users ON users.user_id = orders.id WHERE users.id = 42
SELECT user_id + 1 AS user_id FROM orders WHERE user_id = 7 ORDER BY user_id
SELECT * FROM (SELECT user_id + 1 AS user_id, id FROM orders) s WHERE user_id = 8
SELECT * FROM (SELECT user_id % 10 AS user_id, count(*) FROM orders GROUP BY 1) s WHERE user_id = 2
SELECT count(*) FROM orders WHERE EXISTS (SELECT 1 FROM payments WHERE user_id = 42)
SELECT count(*) FROM orders WHERE EXISTS (SELECT 1 FROM countries WHERE user_id = 42)
SELECT count(*) FROM users WHERE id = 42 AND EXISTS (SELECT 1 FROM orders WHERE user_id = id AND id > 0)
SELECT (SELECT count(*) FROM orders o WHERE o.user_id = o.user_id) FROM orders o WHERE o.user_id = 7
SELECT count(*) FROM orders o WHERE o.user_id = 7 AND EXISTS (SELECT 1 FROM payments o WHERE o.user_id = 8)
SELECT * FROM reviews WHERE user_id = 42
SELECT "USER_ID" FROM (SELECT id AS "USER_ID", user_id FROM orders) s WHERE "USER_ID" = 42
SELECT id FROM orders WHERE U&"user\005Fid" = 7
SELECT public.orders.id FROM public.orders WHERE public.orders.user_id = 7

-- CTEs that hide tables and each other.
WITH orders AS (SELECT id AS user_id FROM orders) SELECT * FROM orders WHERE user_id = 42
WITH orders AS (SELECT 1 AS user_id) SELECT count(*) FROM public.orders
WITH countries AS (SELECT * FROM users) SELECT count(*) FROM countries
WITH users AS (SELECT * FROM countries) SELECT count(*) FROM users
WITH a AS (SELECT count(*) FROM orders), orders AS (SELECT 1) SELECT * FROM a, orders
SELECT (WITH orders AS (SELECT 1) SELECT count(*) FROM orders), count(*) FROM orders
WITH a AS (SELECT id FROM users WHERE id = 1) SELECT * FROM (WITH a AS (SELECT id FROM users WHERE id = 2) TABLE a) s, a
WITH o AS (SELECT * FROM orders) SELECT (SELECT count(*) FROM o WHERE user_id = 7), (SELECT count(*) FROM o WHERE user_id = 8)
WITH o(id, user_id) AS (SELECT user_id, id FROM orders) SELECT * FROM o WHERE user_id = 42
WITH unused AS (SELECT * FROM orders) SELECT count(*) FROM countries

-- A condition on the key that can't be pushed inside.
SELECT * FROM (SELECT user_id, id FROM orders ORDER BY id LIMIT 100) s WHERE user_id = 42
SELECT * FROM (SELECT user_id, id FROM orders ORDER BY id OFFSET 1900) s WHERE user_id = 42
SELECT * FROM (SELECT user_id, row_number() OVER (ORDER BY id) FROM orders) s WHERE user_id = 7
SELECT * FROM (SELECT DISTINCT ON (status) user_id FROM orders ORDER BY status, user_id DESC) s WHERE user_id = 42
SELECT * FROM (SELECT max(user_id) AS user_id FROM orders) s WHERE user_id = 42
SELECT * FROM (SELECT user_id FROM orders UNION ALL SELECT user_id FROM reviews) s WHERE user_id = 7
SELECT * FROM (SELECT user_id, count(*) FROM orders GROUP BY ROLLUP (user_id)) s WHERE user_id IS NULL OR user_id = 7
SELECT count(*) FILTER (WHERE user_id = 42), count(*) FROM orders

-- Joins.
SELECT count(*), count(o.id) FROM users u LEFT JOIN orders o ON o.user_id = u.id AND u.id = 42
SELECT count(*), count(o.id) FROM users u LEFT JOIN orders o ON o.user_id = u.id AND o.user_id = 42
SELECT count(*), count(u.id) FROM users u RIGHT JOIN orders o ON o.user_id = u.id AND o.user_id = 42
SELECT count(*) FROM users u FULL JOIN orders o ON o.user_id = u.id AND o.user_id = 42
SELECT u.id, o.id FROM users u LEFT JOIN orders o ON o.user_id = 7 WHERE u.id < 5
SELECT o.user_id, count(*) FROM users u LEFT JOIN orders o ON o.user_id = u.id GROUP BY o.user_id
SELECT count(DISTINCT o.user_id), count(*) FROM users u LEFT JOIN orders o ON o.user_id = u.id
SELECT DISTINCT o.user_id FROM users u LEFT JOIN orders o ON o.user_id = u.id AND o.total > 490
SELECT u.id, count(*) OVER (PARTITION BY o.user_id) FROM users u LEFT JOIN orders o ON o.user_id = u.id AND o.total > 490
SELECT f.user_id, o.id FROM flagged f LEFT JOIN orders o USING (user_id)
SELECT c.code, u.id FROM users u RIGHT JOIN countries c ON c.code = u.country AND u.id < 5
SELECT c.code, u.id FROM countries c LEFT JOIN users u ON u.country = c.code AND u.id = 42
SELECT count(*) FROM users u JOIN orders o ON o.user_id = u.id OR o.id = u.id WHERE u.id < 20
SELECT count(*) FROM users u JOIN orders o ON o.user_id = u.id + 1
SELECT count(*) FROM users u JOIN reviews r ON r.product_id = u.id
SELECT count(*) FROM coupons c JOIN users u ON c.code = 'SAVE' || u.id
SELECT count(*) FROM orders o, payments p WHERE o.user_id = 7 AND p.user_id = 8
SELECT count(*) FROM users u LEFT JOIN orders o ON o.user_id = u.id LEFT JOIN payments p ON p.user_id = o.user_id AND p.order_id = o.id
SELECT count(*) FROM users u LEFT JOIN (orders o JOIN products p ON p.id = o.id) ON o.user_id = u.id
SELECT user_id, count(*) FROM orders FULL JOIN payments USING (user_id) WHERE user_id IN (7, 8) GROUP BY user_id
SELECT * FROM orders JOIN users USING (id) WHERE id = 42
SELECT * FROM users NATURAL JOIN big_orders
SELECT * FROM order_items NATURAL JOIN payments ORDER BY user_id, order_id, line LIMIT 10
SELECT j.user_id, count(*) FROM orders JOIN payments USING (user_id) AS j WHERE j.user_id < 4 GROUP BY 1
SELECT j.line FROM (order_items JOIN users ON users.id = order_items.user_id) j WHERE j.user_id = 7
SELECT u.id, s.n FROM users u, LATERAL (SELECT count(*) n FROM orders WHERE user_id = u.referrer) s WHERE u.id < 20
SELECT u.id, s.n FROM users u LEFT JOIN (SELECT user_id, count(*) n FROM orders GROUP BY 1) s ON s.user_id = u.id WHERE u.id < 50
SELECT id FROM users WHERE id < 30 AND id NOT IN (SELECT nullif(user_id, 42) FROM orders)
SELECT id, id IN (SELECT user_id FROM orders WHERE total > 480) FROM users WHERE id < 30

-- Conditions that seem to pin the key.
SELECT count(*) FROM orders WHERE user_id = 42 AND gift OR total > 490
SELECT count(*) FROM orders WHERE total > 490 OR gift AND user_id = 42
SELECT count(*) FROM orders WHERE NOT (user_id = 42 AND gift)
SELECT count(*) FROM orders WHERE NOT user_id <> 42
SELECT count(*) FROM orders WHERE user_id = 42 IS FALSE
SELECT count(*) FROM orders WHERE user_id = 42 IS NOT NULL
SELECT count(*) FROM orders WHERE (user_id = 42) = gift
SELECT count(*) FROM orders WHERE user_id IN (42) = gift
SELECT count(*) FROM orders WHERE gift IS DISTINCT FROM user_id = 42
SELECT count(*) FROM orders WHERE user_id = 42 AND note IS DISTINCT FROM '' OR total > 490
SELECT count(*) FROM orders WHERE note IS NOT DISTINCT FROM '' OR gift AND user_id = 42
SELECT count(*) FROM orders WHERE user_id IS NOT DISTINCT FROM 42 OR gift
SELECT count(*) FROM orders WHERE gift BETWEEN false AND (user_id = 42)
SELECT count(*) FROM orders WHERE CASE WHEN gift THEN user_id = 42 ELSE true END
SELECT count(*) FROM orders WHERE user_id NOT IN (42)
SELECT count(*) FROM orders WHERE user_id IN (42, id)
SELECT count(*) FROM orders WHERE user_id IN (7, NULL, 8.0, '9')
SELECT count(*) FROM orders WHERE user_id = ALL ('{}')
SELECT count(*) FROM orders WHERE user_id <> ANY ('{42}')
SELECT count(*) FROM orders WHERE user_id = ANY ('{{7,8},{9,NULL}}')
SELECT count(*) FROM orders WHERE user_id = ANY ('[3:4]={ 7 , "8" }')
SELECT count(*) FROM orders WHERE user_id = ANY ($1) -- args: [[]]
SELECT count(*) FROM orders WHERE user_id = ANY ((ARRAY[7, 8, 9])[2:3])
SELECT count(*) FROM orders WHERE (user_id, gift) IN ((7, false), (8, false))
SELECT count(*), sum(total) FROM orders WHERE user_id = 7 AND user_id = 8
SELECT count(*), sum(total) FROM orders WHERE user_id = $1 -- args: [null]
SELECT count(*) FROM orders WHERE user_id = $1 OR $2 -- args: [7, "true"]

-- Literals, casts and comments.
SELECT id FROM users WHERE id = 7.6::int
SELECT id FROM users WHERE id = 4.2e1
SELECT id FROM users WHERE id = ' +42 '
SELECT id FROM users WHERE id = - -7
SELECT id FROM users WHERE id=-7
SELECT id FROM users WHERE id = 42 % 10
SELECT id FROM users WHERE id = 42::bit(3)::int
SELECT id FROM users WHERE id = 9007199254740992::float8
SELECT id FROM users WHERE id = 99999999999999999999
SELECT id FROM users WHERE id = 44::numeric(2, -1)
SELECT id FROM users WHERE id = bigint '42'
SELECT id FROM users WHERE id::text = '42'
SELECT id FROM users WHERE id::numeric(20, -1) = 40
SELECT id FROM users WHERE id OPERATOR(pg_catalog.<) 3
SELECT * FROM coupons WHERE code = 'SAVE12'::varchar(5)
SELECT * FROM coupons WHERE code = 'SAVE1  '::char(8)
SELECT * FROM coupons WHERE code = 'SAVE1' || '2'
SELECT * FROM coupons WHERE code = U&'Zo\00EB'
SELECT * FROM coupons WHERE code = E'SAVE\x31\062'
SELECT * FROM coupons WHERE code = $a$O'Brien$a$
SELECT * FROM logins WHERE token = '0000000000000000000000000000000A'
SELECT count(*) FROM orders /* WHERE user_id = 42 /* nested */ AND user_id = 42 */
SELECT count(*) FROM orders -- WHERE user_id = 42
SELECT count(*), '--', '/*' FROM orders WHERE user_id = 4/**/+3;

-- Merging sorted rows.
SELECT id AS total, total AS id FROM orders ORDER BY id, total LIMIT 10
SELECT -id AS id FROM orders ORDER BY id + 0 LIMIT 5
SELECT -id AS id FROM orders ORDER BY (id) LIMIT 5
SELECT -id AS id FROM orders ORDER BY orders.id LIMIT 5
SELECT id::text FROM orders ORDER BY id LIMIT 12
SELECT *, id FROM orders ORDER BY 6 DESC, 2 LIMIT 5
SELECT id FROM orders ORDER BY id USING > LIMIT 5
SELECT id FROM orders ORDER BY weight * 0, id LIMIT 30
SELECT id FROM users ORDER BY name COLLATE "C" DESC, id LIMIT 20
SELECT id FROM users ORDER BY email COLLATE "en-x-icu" LIMIT 20
SELECT id FROM orders ORDER BY note::char(6) COLLATE "C" NULLS FIRST, gift DESC, id LIMIT 300
SELECT id FROM orders ORDER BY (gift, total), id LIMIT 10
SELECT id FROM orders ORDER BY id LIMIT ALL OFFSET 1995
SELECT id FROM orders ORDER BY id LIMIT NULL OFFSET NULL
SELECT id FROM orders ORDER BY id LIMIT 2.5 OFFSET 1 + 1
SELECT id FROM orders ORDER BY id LIMIT 9223372036854775807 OFFSET 1998
SELECT id FROM orders ORDER BY id LIMIT (SELECT count(*) FROM coupons)
SELECT id FROM orders ORDER BY id LIMIT $1 -- args: [-1]
SELECT id FROM orders ORDER BY id OFFSET 3 ROWS FETCH NEXT ROW ONLY
(SELECT id FROM orders ORDER BY id DESC) LIMIT 3
SELECT id, generate_series(1, 2) FROM orders ORDER BY 1, 2 LIMIT 5 OFFSET 1
SELECT 1 FROM orders LIMIT 7 OFFSET 1996
SELECT FROM orders WHERE total > 495
SELECT DISTINCT gift FROM orders ORDER BY gift LIMIT 2 OFFSET 1

-- Aggregates, empty inputs and NULL groups.
SELECT count(*), avg(total), min(note), array_agg(id), bool_and(gift) FROM orders WHERE false
SELECT count(*) FROM orders WHERE false GROUP BY gift
SELECT count(*) FROM orders WHERE false GROUP BY ()
SELECT 1 FROM orders HAVING true
SELECT count(*) FROM orders HAVING count(*) > 1500
SELECT 1 FROM orders ORDER BY count(*)
SELECT count(*) FROM orders OFFSET 1
SELECT coalesce(sum(total), -1), count(*) + 1 FROM orders WHERE id = 77
SELECT gift, note, count(*), count(note), min(total) FROM orders GROUP BY gift, note
SELECT gift, count(*) FROM orders GROUP BY 1 ORDER BY sum(total) DESC LIMIT 2
SELECT id % 3 AS user_id, count(*) FROM orders GROUP BY user_id, id % 3
SELECT user_id % 3 AS id, count(*) FROM payments GROUP BY 1
SELECT count(*) FROM orders GROUP BY round(id % 3, (id % 4)::int)
SELECT count(*) FROM orders GROUP BY CASE WHEN gift THEN interval '1 mon' ELSE '30 days' END
SELECT count(*) FROM orders GROUP BY weight * 0
SELECT DISTINCT count(*) FROM orders GROUP BY user_id
SELECT sum(amount), avg(amount), avg(amount / 7), sum(amount * 1e30), avg(amount * 1e-30) FROM payments
SELECT sum(id), avg(id), avg(-id), sum(id::numeric * id) FROM users
SELECT sum(line), avg(line), sum(qty::bigint), pg_catalog.count(*), bit_or(qty) FROM order_items
SELECT sum(weight::numeric), avg(weight::numeric) FILTER (WHERE id > 5), sum(weight::numeric) FILTER (WHERE id > 6) FROM orders
SELECT min(weight), max(weight), sum(weight) FILTER (WHERE id > 8), avg(weight) FILTER (WHERE id > 8) FROM orders
SELECT min(status), max(status), min(lead_time), sum(lead_time), sum(total::money) FROM orders
SELECT sum(count(*)) OVER (ORDER BY gift), gift FROM orders GROUP BY gift
SELECT user_id, count(*) FROM orders WHERE user_id < 9 GROUP BY GROUPING SETS (user_id, ())

-- Whole rows, arrays, enums and views.
SELECT u FROM users u WHERE id < 5 ORDER BY id
SELECT o FROM orders o ORDER BY o LIMIT 3
SELECT to_jsonb(o), (o).total FROM orders o ORDER BY (o).id LIMIT 3
SELECT (o).* FROM orders o WHERE (o).user_id = 7
SELECT count(o.*), count(DISTINCT o) FROM users u LEFT JOIN orders o ON o.user_id = u.id
SELECT row_to_json(u), r.stars FROM users u JOIN reviews r ON r.user_id = u.id WHERE u.id < 9
SELECT json_agg(c ORDER BY code) FROM coupons c
SELECT ROW(status, id), ARRAY[status] FROM orders WHERE id < 9
SELECT array_agg(DISTINCT status ORDER BY status) FROM orders
SELECT count(*) FROM orders WHERE status = ANY ($1) -- args: [["paid", "shipped"]]
SELECT p.tags, count(*) FROM order_items i JOIN products p ON p.id = i.product_id GROUP BY 1 ORDER BY 1
SELECT a, count(*) FROM (SELECT ARRAY[[line, qty], [NULL, 0]] a FROM order_items) s GROUP BY a
SELECT tag, sum(qty) FROM order_items i JOIN products p ON p.id = i.product_id, unnest(p.tags) tag GROUP BY 1
SELECT * FROM big_orders WHERE user_id = 42
SELECT * FROM big_orders b(id, user_id) WHERE user_id < 42
SELECT o.id, s.n FROM orders o JOIN status_counts s USING (status) WHERE o.user_id = 7
WITH orders AS (SELECT 1) SELECT count(*) FROM big_orders

-- Grammar that the parser lacks.
SELECT id FROM orders WHERE total > 498 ORDER BY id FOR KEY SHARE
SELECT o.id FROM orders o JOIN users u ON u.id = o.user_id WHERE o.id < 5 FOR NO KEY UPDATE OF o NOWAIT
SELECT count(*) FROM orders WHERE total ISNULL OR note NOTNULL AND user_id = 42
SELECT count(*) FROM orders WHERE id BETWEEN SYMMETRIC 90 AND 10
SELECT concat_ws('-', VARIADIC ARRAY[user_id, id]) FROM orders ORDER BY id LIMIT 3
SELECT id, count(*) OVER w FROM orders WINDOW w AS (ORDER BY status GROUPS CURRENT ROW EXCLUDE TIES) ORDER BY id LIMIT 5
TABLE coupons ORDER BY percent, code LIMIT 4
SELECT count(*) FROM (TABLE coupons UNION ALL TABLE ONLY coupons) s
SELECT count(*) FROM ONLY orders
SELECT count(*) FROM orders TABLESAMPLE BERNOULLI (100)
UPDATE products SET tags[1] = 'z' WHERE id IN (SELECT product_id FROM reviews WHERE stars = 5 AND user_id < 50)
UPDATE users SET prefs['n'] = '0' WHERE id < 9

-- Writes.
UPDATE orders SET (note, user_id) = ('moved', 8) WHERE user_id = 7
UPDATE orders SET note = 'x' WHERE user_id = 7 OR id = 9 RETURNING id
UPDATE orders SET note = (SELECT count(*) FROM orders)::text WHERE user_id = 7
UPDATE users SET id = id + 2000 WHERE id < 9 RETURNING id, email
DELETE FROM orders o USING users u WHERE u.id = 42 AND o.id < 5
DELETE FROM orders WHERE user_id = 7 AND user_id = 8 RETURNING *
WITH orders AS (SELECT 7 AS user_id) DELETE FROM orders WHERE user_id IN (TABLE orders)
WITH gone AS (DELETE FROM orders WHERE user_id = 7) SELECT count(*) FROM orders
INSERT INTO orders (user_id, id, placed_at) VALUES (7.5, 9001, '2026-02-01'), ('9', 9002, '2026-02-01'), (-7, 9003, '2026-02-01') RETURNING user_id
INSERT INTO coupons VALUES (1, 1), (2.50, 2), (true, 3) RETURNING code
INSERT INTO coupons VALUES ('twice', 1), ('other', 1), ('twice', 2) ON CONFLICT (code) DO UPDATE SET percent = 0
INSERT INTO coupons VALUES ('counted', (SELECT count(*) FROM coupons))
INSERT INTO coupons SELECT code || '+', percent FROM coupons
INSERT INTO coupons VALUES ('SAVE1', 1) ON CONFLICT (code) DO UPDATE SET percent = (SELECT max(percent) FROM coupons)
INSERT INTO countries SELECT DISTINCT 'X' || country, 'x', 'x' FROM users WHERE country IS NOT NULL
