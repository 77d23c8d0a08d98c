-- Forms of a key that lead to one machine, or to a few, and forms that don't.
SELECT * FROM orders WHERE user_id = 42
SELECT * FROM orders WHERE '42' = user_id AND total > 100
SELECT * FROM orders WHERE user_id = CAST(42 AS int)
SELECT * FROM orders WHERE user_id = 42.0
SELECT * FROM users WHERE id = -7
SELECT * FROM coupons WHERE code = 'Zoë'
SELECT * FROM logins WHERE token = '00000000-0000-0000-0000-000000000001'
SELECT * FROM orders WHERE user_id IN (42, -7)
SELECT * FROM orders WHERE user_id = ANY ('{42, -7}')
SELECT * FROM orders WHERE user_id = 42 OR user_id = -7
SELECT * FROM orders WHERE user_id = 40 + 2
SELECT * FROM orders WHERE user_id BETWEEN 41 AND 42
SELECT count(*) FROM users u JOIN orders o ON o.user_id = u.id WHERE u.id = 42
SELECT p.name FROM order_items i JOIN products p ON p.id = i.product_id WHERE i.user_id = 42
SELECT * FROM big_orders WHERE user_id = 42
SELECT * FROM countries
SELECT * FROM flagged
SELECT 1
