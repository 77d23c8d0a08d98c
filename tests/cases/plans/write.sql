-- Each kind of write.
INSERT INTO coupons VALUES ('NEW', 5)
INSERT INTO coupons VALUES ('a', 1), ('b', 2), ('c', 3), ('d', 4) RETURNING code
INSERT INTO coupons VALUES (upper('abc'), 3)
INSERT INTO coupons SELECT 'G' || g, g FROM generate_series(1, 50) g
INSERT INTO payments SELECT user_id, id, id, total, 'auto' FROM orders WHERE total > 450
INSERT INTO reviews SELECT DISTINCT product_id, user_id, 3 FROM order_items ON CONFLICT DO NOTHING
INSERT INTO flagged SELECT user_id, 'big' FROM orders GROUP BY 1 HAVING sum(total) > 1500
INSERT INTO countries VALUES ('NZ', 'New Zealand', 'Oceania')
UPDATE orders SET status = 'paid' WHERE user_id = 42
UPDATE orders SET gift = true WHERE total > 480
UPDATE orders SET note = 'above' WHERE total > (SELECT avg(total) FROM orders)
UPDATE coupons SET code = 'SAVE99' WHERE code = 'SAVE9'
UPDATE coupons SET code = lower(code) RETURNING code
DELETE FROM orders WHERE user_id IN (SELECT user_id FROM flagged)
DELETE FROM reviews r USING users u WHERE u.id = r.user_id AND u.country = 'DE'
WITH gone AS (DELETE FROM orders WHERE status = 'cancelled' RETURNING total) SELECT sum(total) FROM gone
MERGE INTO coupons c USING (VALUES ('SAVE1', 1), ('M1', 2)) v (code, percent) ON c.code = v.code WHEN MATCHED THEN UPDATE SET percent = v.percent WHEN NOT MATCHED THEN INSERT VALUES (v.code, v.percent)
