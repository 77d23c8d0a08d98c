-- Hardly any foreign keys, as many applications have it.
CREATE TABLE companies (id int PRIMARY KEY, name text CONSTRAINT one_name UNIQUE);
CREATE TABLE plans (id int PRIMARY KEY, price int);
CREATE TABLE events (id bigserial, company_id int, plan int, day date NOT NULL, note text) PARTITION BY RANGE (day);
CREATE TABLE old_events PARTITION OF events FOR VALUES FROM (MINVALUE) TO ('2020-01-01');
CREATE TABLE new_events PARTITION OF events DEFAULT;
CREATE TABLE "Users" (id serial PRIMARY KEY, "companyId" int NOT NULL);
CREATE TABLE notes (company_id int NOT NULL, author int REFERENCES "Users");
CREATE TABLE shares (company_id int NOT NULL, reader int CONSTRAINT shared_with REFERENCES "Users");
CREATE TABLE invoices (payer int NOT NULL, cents int);
CREATE TABLE paid_invoices (day date) INHERITS (invoices);
CREATE TABLE jobs (id serial PRIMARY KEY, day date);
CREATE VIEW busy AS SELECT company_id, count(*) FROM events GROUP BY 1;

INSERT INTO companies SELECT n, 'c' || n FROM generate_series(1, 500) n;
INSERT INTO plans VALUES (1, 10), (2, 20);
INSERT INTO events (company_id, plan, day, note)
SELECT nullif(n % 501, 0), 1 + n % 2, date '2019-01-01' + n % 700, repeat('x', 50) FROM generate_series(1, 2004) n;
INSERT INTO "Users" ("companyId") SELECT id FROM companies;
INSERT INTO notes SELECT "companyId", id FROM "Users";
INSERT INTO shares SELECT 501 - "companyId", id FROM "Users" WHERE id < 8;
INSERT INTO paid_invoices SELECT id, id, '2020-01-01' FROM companies;
