CREATE TYPE side AS ENUM ('debit', 'credit');
CREATE DOMAIN cents AS bigint CHECK (VALUE >= 0);
CREATE TABLE currencies (code char(3) PRIMARY KEY, name text NOT NULL);
CREATE TABLE accounts (id int PRIMARY KEY, owner text NOT NULL, currency char(3) REFERENCES currencies, changed bool);
CREATE TABLE entries (id bigserial PRIMARY KEY, account_id int REFERENCES accounts, side side, amount cents);
CREATE INDEX ON entries (account_id) WHERE side = 'debit';
CREATE VIEW balances AS SELECT account_id, sum(amount) AS total FROM entries GROUP BY 1;
CREATE FUNCTION mark() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.changed := true; RETURN NEW; END';
CREATE TRIGGER mark BEFORE UPDATE ON accounts FOR EACH ROW EXECUTE FUNCTION mark();
COMMENT ON COLUMN accounts.owner IS 'as on the passport';
GRANT SELECT ON accounts TO PUBLIC;

\copy currencies FROM stdin CSV HEADER
code,name
EUR,euro
JPY,"yen, 円"
\.
\copy accounts (id, owner) FROM PROGRAM 'seq 40 | sed "s/.*/&,owner &/"' CSV
INSERT INTO entries (account_id, side, amount) SELECT 1 + n % 40, (enum_range(NULL::side))[1 + n % 2], n FROM generate_series(1, 500) n;
UPDATE accounts SET currency = 'EUR' WHERE id % 3 = 0;

\d
\d accounts
\d+ entries
\d currencies
\d+ balances
\d entries_id_seq
\d entries_pkey
\dt
\di
\ds
\dv
\dn
\df
\dT
\dD
\dp
\dx
\sf mark
\sv balances

\copy (SELECT a.*, total FROM accounts a JOIN balances ON account_id = id ORDER BY id LIMIT 7) TO stdout CSV HEADER
\copy accounts TO PROGRAM 'sort -n | tail -n 3'
SELECT max(id) AS last FROM accounts \gset
SELECT * FROM accounts WHERE id = :last \gx
SELECT side, sum(amount) FROM entries GROUP BY 1 \gdesc
SELECT format('SELECT count(*) AS %s FROM %1$s', tablename) FROM pg_tables WHERE schemaname !~ '^(pg_|information)' ORDER BY 1 \gexec
SELECT account_id % 3 AS bucket, side, count(*) FROM entries GROUP BY 1, 2 ORDER BY 1, 2 \crosstabview

\set FETCH_COUNT 4
SELECT id, owner FROM accounts ORDER BY id DESC LIMIT 10;
\unset FETCH_COUNT

\set ON_ERROR_STOP off
\set ON_ERROR_ROLLBACK on
\set VERBOSITY sqlstate
BEGIN;
DELETE FROM entries WHERE amount > 400;
DELETE FROM accounts;
COMMIT;
SELECT count(*) FROM entries;
