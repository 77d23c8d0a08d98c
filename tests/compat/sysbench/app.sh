#!/usr/bin/env bash
# One thread, so that no transaction is run twice after a deadlock and the counts are exact.
set -euo pipefail

[[ $DATABASE_URL =~ //(.*):(.*)@(.*):(.*)/(.*) ]]
options=(--db-driver=pgsql --pgsql-user="${BASH_REMATCH[1]}" --pgsql-password="${BASH_REMATCH[2]}"
    --pgsql-host="${BASH_REMATCH[3]}" --pgsql-port="${BASH_REMATCH[4]}" --pgsql-db="${BASH_REMATCH[5]}"
    --tables=2 --table-size=2000)

sysbench oltp_read_write "${options[@]}" prepare
psql -XAt "$DATABASE_URL" -c 'SELECT count(*), count(DISTINCT id) FROM sbtest1'
sysbench oltp_read_write "${options[@]}" --events=200 --time=0 run |
    grep -E 'FATAL|read:|total:|transactions:|ignored errors:|reconnects:' | sed 's/ *(.*//'
