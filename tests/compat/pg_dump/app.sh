#!/usr/bin/env bash
# Restores a plain database's dump into DATABASE_URL, and dumps that back into a plain database, in each format.
set -euo pipefail

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
spare=${SCRATCH_URL%/*}/spare
export PGOPTIONS='-c client_min_messages=warning'

sql() { psql -XAtq -v ON_ERROR_STOP=1 "$@"; }
empty_spare() { sql "$SCRATCH_URL" -c 'DROP DATABASE IF EXISTS spare' -c 'CREATE DATABASE spare'; }
empty_target() { sql "$DATABASE_URL" -c 'DROP SCHEMA public CASCADE' -c 'CREATE SCHEMA public'; }
# Rows come in no fixed order, sequences have gaps, and each dump has a random key for psql.
digest() { pg_dump --schema public "$1" | grep -vE '^\\(un)?restrict|^--|^$|SCHEMA public|setval' | sort | cksum; }

empty_spare
sql "$spare" -f shop.sql
original=$(digest "$spare")
pg_dump "$spare" >"$work/shop.sql"
pg_dump --format custom "$spare" >"$work/shop.dump"

for restore in "psql -Xq -v ON_ERROR_STOP=1 -f $work/shop.sql" "psql -Xq1 -v ON_ERROR_STOP=1 -f $work/shop.sql" \
    "pg_restore --single-transaction $work/shop.dump" "pg_restore --exit-on-error $work/shop.dump"; do
    empty_target
    $restore --dbname "$DATABASE_URL" >/dev/null
    [[ $(digest "$DATABASE_URL") == "$original" ]]
    echo "restored with ${restore%% /*}"
done
pg_restore --clean --exit-on-error --dbname "$DATABASE_URL" "$work/shop.dump"
pg_dump --schema-only "$DATABASE_URL" | grep -vE '^\\(un)?restrict|^--|^$'

# New rows must get unused ids, here and wherever a dump is restored.
grow() {
    sql "$1" -c "INSERT INTO customers (name) SELECT 'new' FROM generate_series(1, 9)" \
        -c 'INSERT INTO orders (customer_id, total) SELECT id, 1 FROM customers' \
        -c "INSERT INTO countries (name) VALUES ('land $2')" -c 'INSERT INTO notes DEFAULT VALUES' \
        -c 'SELECT count(*), count(DISTINCT id), sum(tax), count(DISTINCT customer_id) FROM orders' \
        -c 'SELECT count(*), (TABLE note_count), (SELECT count(*) FROM visits_new) FROM countries'
}
grow "$DATABASE_URL" 1
for options in --format=plain --inserts --format=custom; do
    empty_spare
    if [[ $options == *custom ]]; then
        pg_dump $options "$DATABASE_URL" | pg_restore --exit-on-error --dbname "$spare"
    else
        pg_dump $options "$DATABASE_URL" | sql "$spare" >/dev/null
    fi
    [[ $(digest "$spare") == "$(digest "$DATABASE_URL")" ]]
    echo "dumped with $options"
    grow "$spare" 2
done
