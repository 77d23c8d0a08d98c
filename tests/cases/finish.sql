-- Running these on each machine and joining the outputs end to end gives a wrong answer.
SELECT name FROM users ORDER BY name, id LIMIT 40
SELECT min(name), max(name) FROM users
SELECT id FROM orders ORDER BY status DESC, id LIMIT 15
SELECT id FROM orders ORDER BY lead_time, id LIMIT 15
SELECT id FROM users ORDER BY prefs DESC NULLS LAST, id LIMIT 15
SELECT status, count(*) FROM orders GROUP BY status ORDER BY status
SELECT count(DISTINCT product_id), avg(DISTINCT qty) FROM order_items
SELECT country, count(*) FROM users GROUP BY country HAVING count(*) > 70 ORDER BY 2, 1
SELECT round(100.0 * sum(total) FILTER (WHERE gift) / sum(total), 3) FROM orders
SELECT date_trunc('week', placed_at), sum(total), avg(lead_time) FROM orders GROUP BY 1 ORDER BY 1
SELECT stddev(total), var_pop(total), round(corr(id, total)::numeric, 9) FROM orders
SELECT percentile_cont(0.5) WITHIN GROUP (ORDER BY total), mode() WITHIN GROUP (ORDER BY status) FROM orders
SELECT string_agg(code, ',' ORDER BY percent, code) FROM coupons
SELECT country, array_agg(id ORDER BY id) FROM users WHERE id < 60 GROUP BY country
SELECT jsonb_object_agg(code, percent) FROM coupons
SELECT status, gift, count(*) FROM orders GROUP BY ROLLUP (status, gift)
SELECT DISTINCT ON (country) country, id FROM users ORDER BY country, joined DESC, id
SELECT id, rank() OVER (ORDER BY total DESC NULLS LAST) FROM orders ORDER BY 2, 1 LIMIT 10
SELECT id, sum(total) OVER (ORDER BY id ROWS BETWEEN 2 PRECEDING AND CURRENT ROW EXCLUDE CURRENT ROW) FROM orders ORDER BY id LIMIT 10
SELECT id, count(*) OVER () FROM orders ORDER BY id LIMIT 3
SELECT stars FROM reviews ORDER BY stars DESC FETCH FIRST 1 ROW WITH TIES
SELECT id FROM orders WHERE user_id = 42 AND total > (SELECT avg(total) FROM orders) ORDER BY id
SELECT (SELECT count(*) FROM users), (SELECT count(*) FROM orders)
SELECT count(*) FROM (SELECT id FROM orders ORDER BY id LIMIT 17) s
SELECT max(n) FROM (SELECT count(*) n FROM users GROUP BY country) s
SELECT EXISTS (SELECT 1 FROM orders WHERE id = 77)
WITH top AS (SELECT user_id FROM orders GROUP BY 1 ORDER BY count(*) DESC, 1 LIMIT 5) SELECT u.id, u.name FROM top JOIN users u ON u.id = top.user_id
WITH RECURSIVE chain AS (SELECT id, referrer, 0 depth FROM users WHERE id = 900 UNION ALL SELECT u.id, u.referrer, depth + 1 FROM users u JOIN chain c ON u.id = c.referrer) SELECT * FROM chain ORDER BY depth
SELECT u.country, avg(r.stars) FROM reviews r JOIN users u ON u.id = r.user_id GROUP BY 1
SELECT a.id, b.name FROM users a JOIN users b ON b.id = a.referrer WHERE a.id = 500
SELECT o.id, p.id FROM orders o JOIN payments p ON p.order_id = o.id WHERE o.user_id = 42
SELECT c.code, count(u.id) FROM countries c LEFT JOIN users u ON u.country = c.code GROUP BY 1
SELECT c.code, u.id FROM countries c FULL JOIN (SELECT * FROM users WHERE id < 10) u ON u.country = c.code
SELECT p.id FROM products p WHERE NOT EXISTS (SELECT 1 FROM order_items i WHERE i.product_id = p.id)
SELECT p.id, x.order_id FROM products p, LATERAL (SELECT order_id FROM order_items WHERE product_id = p.id ORDER BY order_id DESC LIMIT 1) x WHERE p.id < 6
SELECT f.reason, count(*) FROM flagged f JOIN orders o USING (user_id) GROUP BY 1
SELECT id FROM users WHERE id NOT IN (SELECT user_id FROM reviews) AND id < 100
SELECT code FROM countries WHERE code NOT IN (SELECT country FROM users)
SELECT country FROM users WHERE id = 1 UNION SELECT country FROM users WHERE id = 2 UNION SELECT 'XX'
SELECT user_id FROM reviews INTERSECT SELECT user_id FROM logins
SELECT product_id FROM order_items EXCEPT ALL SELECT product_id FROM reviews
SELECT d::date, count(o.id) FROM generate_series('2026-01-01'::date, '2026-02-05', '1 day') d LEFT JOIN orders o ON o.placed_at::date = d::date GROUP BY 1 ORDER BY 1
SELECT u.id, u.name, count(*) FROM users u JOIN reviews r ON r.user_id = u.id GROUP BY u.id ORDER BY 3 DESC, 1 LIMIT 5
SELECT * FROM big_orders ORDER BY total DESC, id LIMIT 5
SELECT * FROM status_counts ORDER BY n, status
SELECT status, avg(total) FROM orders WHERE total > $1 GROUP BY 1 HAVING count(*) > $2 ORDER BY 1 -- args: [100, 10]
TABLE coupons
-- What an OR implies for each table.
SELECT count(*) FROM users u, reviews r WHERE (r.user_id = u.id AND u.country = 'FR' AND r.stars > 3) OR (r.user_id = u.id AND u.referrer IS NULL AND r.stars = 1)
SELECT count(*) FROM users u, reviews r WHERE r.user_id = u.id OR (r.user_id = u.id AND u.country = 'FR')
SELECT count(*) FROM users u JOIN reviews r ON r.user_id = u.id WHERE (u.id < 50 AND r.stars = 2) OR r.stars = 5
SELECT count(*), count(r.stars) FROM users u LEFT JOIN reviews r ON r.user_id = u.id WHERE (r.body IS NULL AND u.id < 500) OR (r.stars = 5 AND u.id > 900)
SELECT count(*), count(r.stars), count(u.id) FROM users u FULL JOIN reviews r ON (r.user_id = u.id AND r.stars = 1 AND u.id < 300) OR (r.user_id = u.id AND r.stars = 2 AND u.id > 700)
SELECT count(*), count(r.stars) FROM users u LEFT JOIN reviews r ON (r.user_id = u.id AND r.stars = 1 AND u.id < 300) OR (r.user_id = u.id AND r.stars = 2 AND u.id > 700)
SELECT count(*) FROM users u JOIN reviews r ON r.user_id = u.id WHERE NOT ((u.referrer < 50 AND r.stars = 2) OR (u.referrer < 50 AND r.stars = 5))
-- Filters that pass along joins.
SELECT count(*) FROM logins l, users u, countries c, countries d WHERE l.user_id = u.id AND u.country = c.code AND c.region = d.region AND d.code = 'FR'
SELECT count(*), count(d.code) FROM logins l JOIN users u ON l.user_id = u.id JOIN countries c ON u.country = c.code LEFT JOIN countries d ON c.region = d.region AND d.code = 'FR'
SELECT p.id FROM products p, products q WHERE p.id = q.id + 1 AND q.price > 50 AND p.price < 150 AND p.id IN (SELECT product_id FROM order_items WHERE qty > 2 AND user_id IN (SELECT user_id FROM logins))
SELECT c.code FROM countries c WHERE c.code > 'D' AND c.code NOT IN (SELECT country FROM users)
SELECT count(*), count(r.stars) FROM logins l JOIN orders o ON o.user_id = l.user_id LEFT JOIN reviews r ON r.user_id = o.user_id WHERE l.seen < '2026-01-09'
SELECT count(*), count(l.seen) FROM orders o JOIN reviews r ON r.user_id = o.user_id LEFT JOIN logins l ON o.user_id = l.user_id AND l.seen < '2026-01-09'
-- EXISTS needs only its keys.
SELECT id FROM products p WHERE NOT EXISTS (SELECT * FROM order_items i WHERE i.product_id = p.id AND i.user_id < 20)
SELECT id FROM products p WHERE EXISTS (SELECT * FROM order_items i WHERE i.product_id = p.id AND i.user_id < 200 OFFSET 12)
SELECT id FROM products p WHERE EXISTS (SELECT DISTINCT i.line FROM order_items i WHERE i.product_id = p.id AND i.user_id < 50 OFFSET 2)
SELECT id FROM products p WHERE EXISTS (SELECT 1 AS one, p.id FROM order_items i WHERE i.product_id = p.id HAVING count(*) > 70)
-- Correlated aggregates over gathered rows.
SELECT p.id, (SELECT count(*) FROM order_items i WHERE i.product_id = p.id AND i.user_id < 9), (SELECT coalesce(sum(qty), -1) + count(qty) FROM order_items i WHERE p.id = i.product_id AND i.user_id < 0) FROM products p
SELECT u.id FROM users u WHERE u.id < 60 AND (SELECT avg(stars) FROM reviews r WHERE r.user_id = u.referrer) IS NULL
SELECT c.code, p.id, (SELECT max(name) FROM users u WHERE u.country = c.code) < 'b', (SELECT min(qty) FROM order_items i WHERE i.product_id = p.id) FROM countries c LEFT JOIN products p ON p.id < 3 AND c.code < 'E'
SELECT f.user_id, (SELECT count(DISTINCT stars) FROM reviews r WHERE r.user_id = f.user_id), (SELECT sum(stars + f.user_id) FROM reviews r WHERE r.user_id = f.user_id), (SELECT count(*) FROM reviews r WHERE r.user_id = f.user_id HAVING count(*) > 0) FROM flagged f
SELECT id FROM products p WHERE p.id NOT IN (SELECT q.id FROM products q WHERE 2 < (SELECT count(*) FILTER (WHERE qty > 1) FROM order_items i WHERE i.product_id = q.id AND i.line = q.id))
SELECT DISTINCT (SELECT count(*) FROM order_items i WHERE i.product_id = p.id) / 10 FROM products p ORDER BY (SELECT count(*) FROM order_items i WHERE i.product_id = p.id) / 10
SELECT id, (SELECT count(*) FROM order_items i WHERE i.product_id = p.id AND random() < 2), (SELECT count(*) FROM order_items i WHERE i.qty = p.price) FROM products p
-- Aggregates over a subquery in FROM.
SELECT k, count(*), sum(2 * v), count(s) FROM (SELECT u.id % 3 AS k, coalesce(r.stars, 0) + 1 AS v, r.stars AS s, u.name FROM users u LEFT JOIN reviews r ON r.user_id = u.id) t WHERE v <> 3 GROUP BY k ORDER BY k
SELECT a, b, count(*) FROM (SELECT r.stars AS a, r.stars AS b FROM users u JOIN reviews r ON r.user_id = u.id) t GROUP BY ROLLUP (a, b)
SELECT one, count(*) FILTER (WHERE mine < name) FROM (SELECT 2 AS one, u.email COLLATE "default" AS mine, u.name FROM users u JOIN reviews r ON r.user_id = u.id) t GROUP BY one
SELECT count(*) FILTER (WHERE a = b) FROM (SELECT x AS a, x AS b FROM (SELECT random() + u.id AS x FROM users u JOIN reviews r ON r.user_id = u.id) s) t
-- Gathered rows that are thinned again.
WITH s AS (SELECT status, user_id % 7 AS k, sum(total) AS n FROM orders GROUP BY 1, 2) SELECT a.k, a.n - b.n, c.n FROM s a JOIN s b USING (k) LEFT JOIN s c ON c.k = a.k AND c.status = 'shipped' AND c.k > 2 WHERE a.status = 'paid' AND b.status = 'placed'
WITH s AS (SELECT product_id, count(*) AS n FROM order_items GROUP BY 1) SELECT a.id, b FROM (SELECT id, n FROM s, products WHERE id = product_id AND price < 99) a FULL JOIN (SELECT id, n FROM s, products WHERE id = product_id AND price > 50) b ON a.id = b.id + 1
-- Rewrites that would run an expression for more rows, or have Postgres read it otherwise.
SELECT id, CASE WHEN id = 3 THEN (SELECT sum(100 / (product_id - 4)) FROM order_items i WHERE i.product_id = p.id) END FROM products p
SELECT count(*) FILTER (WHERE x IN (y)) FROM (SELECT ROW(u.referrer, 'a')::flagged AS x, ROW(u.referrer, 'a')::flagged AS y FROM users u JOIN reviews r ON r.user_id = u.id) t
SELECT max(x::int[]) FROM (SELECT ARRAY[r.stars, 2.5, 0::float8] AS x FROM users u JOIN reviews r ON r.user_id = u.id) t
SELECT x, array_length(array_agg(q), 1) FROM (SELECT stars > 1 AND user_id > 1 AS x, stars AS q FROM reviews) t GROUP BY x HAVING x AND count(*) > 1
SELECT count(*) FROM users a, reviews r, users b WHERE a.email = r.body AND r.body = b.name
