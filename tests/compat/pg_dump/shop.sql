CREATE EXTENSION citext;
CREATE TYPE status AS ENUM ('open', 'paid');
CREATE TABLE countries (id serial PRIMARY KEY, name citext UNIQUE);
CREATE TABLE customers (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, name text, country int REFERENCES countries);
CREATE TABLE orders (
    id bigserial PRIMARY KEY, customer_id bigint NOT NULL REFERENCES customers ON DELETE CASCADE, status status,
    total numeric(10, 2) CHECK (total > 0), tax numeric GENERATED ALWAYS AS (total / 5) STORED, extra jsonb, scan bytea);
CREATE TABLE visits (customer_id bigint, day date) PARTITION BY RANGE (day);
CREATE TABLE visits_old PARTITION OF visits FOR VALUES FROM (MINVALUE) TO ('2024-02-01');
CREATE TABLE visits_new PARTITION OF visits DEFAULT;
CREATE TABLE notes (id serial PRIMARY KEY, body text);
CREATE SEQUENCE tickets INCREMENT 10 START 100;
CREATE INDEX ON orders (customer_id, status);
CREATE INDEX ON visits (day);
CREATE VIEW spending AS SELECT customer_id, sum(total) FROM orders GROUP BY 1;
CREATE FUNCTION tidy() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.name := trim(NEW.name); RETURN NEW; END';
CREATE TRIGGER tidy BEFORE INSERT ON customers FOR EACH ROW EXECUTE FUNCTION tidy();
ALTER TABLE orders ENABLE ROW LEVEL SECURITY;
CREATE POLICY own ON orders USING (customer_id = current_setting('app.customer')::bigint);
COMMENT ON TABLE orders IS 'what''s been sold';
GRANT SELECT ON spending TO PUBLIC;

INSERT INTO countries (name) VALUES ('Perú'), ('日本');
INSERT INTO customers OVERRIDING SYSTEM VALUE SELECT n, E'tab\t' || n, 1 + n % 2 FROM generate_series(1, 50) n;
SELECT FROM setval('customers_id_seq', 50);
INSERT INTO orders (customer_id, status, total, extra, scan)
SELECT 1 + n % 50, 'open', n * 1.25, jsonb_build_object('n', n), int4send(n) FROM generate_series(1, 300) n;
INSERT INTO visits SELECT 1 + n % 50, date '2024-01-01' + n FROM generate_series(1, 60) n;
INSERT INTO notes (body) VALUES (E'two\nlines'), (NULL);
CREATE MATERIALIZED VIEW note_count AS SELECT count(*) FROM notes;
