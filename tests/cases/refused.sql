-- Valid statements that Keyway refuses, as any plan that it could make would be wrong.
WITH RECURSIVE a AS (SELECT count(*) FROM orders), orders AS (SELECT 1) SELECT * FROM a
SELECT (SELECT max(o.total)) FROM orders o
DO $$ DECLARE k bigint := 42; BEGIN PERFORM 1 FROM orders WHERE user_id = k; END $$
DO $$ BEGIN IF (SELECT count(*) FROM orders) < 2000 THEN RAISE 'too few'; END IF; END $$
