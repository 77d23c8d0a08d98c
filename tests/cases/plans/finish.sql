-- The machines do what they can, and one Postgres does the rest.
SELECT name FROM users ORDER BY name, id LIMIT 5
SELECT status, avg(total) FROM orders GROUP BY status ORDER BY status
SELECT country, count(*) FROM users GROUP BY country HAVING count(*) > 70
SELECT count(DISTINCT product_id) FROM order_items
SELECT count(DISTINCT user_id) FROM orders
SELECT stddev(total) FROM orders
SELECT percentile_cont(0.5) WITHIN GROUP (ORDER BY total) FROM orders WHERE gift
SELECT status, gift, count(*) FROM orders GROUP BY ROLLUP (status, gift)
SELECT DISTINCT ON (country) country, id FROM users ORDER BY country, joined DESC, id
SELECT id, rank() OVER (ORDER BY total DESC) FROM orders ORDER BY 2 LIMIT 10
SELECT status, sum(count(*)) OVER (ORDER BY status) FROM orders GROUP BY status
SELECT count(*) FROM orders WHERE total > (SELECT avg(total) FROM orders)
SELECT EXISTS (SELECT FROM orders WHERE id = 77)
SELECT r.stars, u.name FROM reviews r JOIN users u ON u.id = r.user_id WHERE r.product_id = 7
SELECT o.id, r.stars FROM orders o JOIN reviews r ON r.user_id = o.user_id WHERE o.user_id = 42
SELECT u.country, avg(r.stars) FROM reviews r JOIN users u ON u.id = r.user_id GROUP BY 1
SELECT c.code, count(u.id) FROM countries c LEFT JOIN users u ON u.country = c.code GROUP BY 1
SELECT id FROM products p WHERE NOT EXISTS (SELECT FROM order_items i WHERE i.product_id = p.id)
SELECT f.reason, count(*) FROM flagged f JOIN orders o USING (user_id) GROUP BY 1
SELECT user_id FROM reviews INTERSECT SELECT user_id FROM logins
WITH top AS (SELECT user_id FROM orders GROUP BY 1 ORDER BY count(*) DESC LIMIT 5) SELECT u.name FROM top JOIN users u ON u.id = top.user_id
WITH RECURSIVE chain AS (SELECT id, referrer FROM users WHERE id = 900 UNION ALL SELECT u.id, u.referrer FROM users u JOIN chain c ON u.id = c.referrer) SELECT * FROM chain
SELECT count(*) FROM users u, reviews r WHERE (r.user_id = u.id AND u.country = 'FR' AND r.stars > 3) OR (r.user_id = u.id AND u.country = 'DE' AND r.stars = 1)
SELECT id FROM products p WHERE NOT EXISTS (SELECT * FROM order_items i WHERE i.product_id = p.id)
SELECT id FROM products p WHERE price < (SELECT sum(qty) FROM order_items i WHERE i.product_id = p.id)
SELECT k, count(*) FROM (SELECT u.id % 3 AS k FROM users u JOIN reviews r ON r.user_id = u.id) t GROUP BY k
WITH s AS (SELECT status, gift, count(*) AS n FROM orders GROUP BY 1, 2) SELECT a.n - b.n FROM s a JOIN s b USING (status) WHERE a.gift AND NOT b.gift
