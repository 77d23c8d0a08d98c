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
