-- Every machine runs one statement, and the proxy combines the rows.
SELECT * FROM orders WHERE total > 490
SELECT id FROM orders ORDER BY placed_at DESC, id LIMIT 5 OFFSET 10
SELECT email FROM users ORDER BY email LIMIT 5
SELECT count(*), sum(total), avg(total), max(placed_at) FROM orders
SELECT gift, count(*) FROM orders GROUP BY gift ORDER BY 2 DESC
SELECT DISTINCT stars FROM reviews
SELECT user_id, sum(total) FROM orders GROUP BY user_id HAVING count(*) > 4 ORDER BY 2 DESC LIMIT 5
SELECT o.id, p.amount FROM orders o JOIN payments p ON p.user_id = o.user_id AND p.order_id = o.id
SELECT c.region, count(*) FROM users u JOIN countries c ON c.code = u.country GROUP BY c.region
SELECT id FROM users u WHERE NOT EXISTS (SELECT FROM orders o WHERE o.user_id = u.id)
SELECT id, row_number() OVER (PARTITION BY user_id ORDER BY id) FROM orders
