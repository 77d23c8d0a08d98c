-- Writes that need no rows from another machine. Each runs in a transaction; the tables are compared, then it is rolled back.
INSERT INTO coupons VALUES ('NEW', 5)
INSERT INTO orders (id, placed_at, user_id) VALUES (9001, '2026-02-01', 5) RETURNING *
INSERT INTO coupons (percent, code) VALUES ($1, $2) RETURNING code -- args: [9, "bound"]
INSERT INTO coupons VALUES ('a', 1), ('b', 2), ('c', 3), ('d', 4), ('e''''', 5), ('f', 6) RETURNING code
INSERT INTO flagged VALUES (999, 'new')
INSERT INTO coupons VALUES ($1, $2), ($3, $4), ($5, $6) -- args: ["p", 1, "q", 2, "r", 3]
INSERT INTO coupons VALUES ('SAVE1', 50), ('SAVE2', 50), ('fresh', 50) ON CONFLICT (code) DO UPDATE SET percent = coupons.percent + excluded.percent
INSERT INTO coupons VALUES ('ok1', 1), ('ok2', 1), ('SAVE3', 1), ('ok3', 1)
INSERT INTO coupons VALUES (NULL, 1)
INSERT INTO order_items VALUES (1, 1, 9, 1, 0)
UPDATE orders SET status = 'paid', note = 'it''s paid' WHERE user_id = 42 AND total > 300 RETURNING id
UPDATE orders SET total = total + $1 WHERE user_id = $2 -- args: [1, 7]
UPDATE orders SET gift = true WHERE total > 480
UPDATE users SET id = 42, name = 'Same key' WHERE id = 42
UPDATE orders o SET status = 'paid' FROM payments p WHERE p.user_id = o.user_id AND p.order_id = o.id AND p.method = 'cash'
UPDATE products SET price = price * 2 WHERE id < 10
DELETE FROM orders WHERE user_id = 42
DELETE FROM logins WHERE seen < '2026-01-05' RETURNING user_id
DELETE FROM countries WHERE code = 'AQ'
INSERT INTO countries VALUES ('NZ', 'New Zealand', 'Oceania') RETURNING name
TRUNCATE reviews
