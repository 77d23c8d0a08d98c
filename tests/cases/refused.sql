-- Valid statements that Keyway refuses, as any plan that it could make would be wrong.
WITH RECURSIVE a AS (SELECT count(*) FROM orders), orders AS (SELECT 1) SELECT * FROM a
SELECT (SELECT max(o.total)) FROM orders o
DO $$ DECLARE k bigint := 42; BEGIN PERFORM 1 FROM orders WHERE user_id = k; EXCEPTION WHEN check_violation THEN NULL; END $$
DO $$ BEGIN IF (SELECT count(*) FROM orders) < 2000 THEN RAISE 'too few'; END IF; EXCEPTION WHEN check_violation THEN NULL; END $$
SELECT id FROM payments p WHERE p.ctid IN (SELECT q.ctid FROM payments q ORDER BY id LIMIT 5)
WITH gone AS (DELETE FROM big_orders RETURNING user_id, id) SELECT count(*) FROM gone JOIN orders USING (user_id, id)
SELECT row_to_json(t) FROM (SELECT u.id, o.id FROM users u JOIN orders o ON o.user_id = u.id ORDER BY o.id LIMIT 1) t
INSERT INTO coupons VALUES ('SAVE1', 1) ON CONFLICT (code) DO UPDATE SET code = 'other'
SELECT (SELECT count(*) AS n FROM coupons), count(*) FROM orders GROUP BY ROLLUP ((SELECT count(*) FROM coupons))
SELECT (SELECT count(*) FROM coupons WHERE random() < 2), count(*) FROM orders GROUP BY ROLLUP ((SELECT count(*) FROM coupons WHERE random() < 2))
DELETE FROM flagged f WHERE user_id IN (SELECT DISTINCT ON ((SELECT count(*)::int8 FROM reviews r WHERE r.user_id = u.id)) id FROM users u WHERE u.referrer < f.user_id ORDER BY (SELECT count(*)::bigint FROM reviews r WHERE r.user_id = u.id), id)
