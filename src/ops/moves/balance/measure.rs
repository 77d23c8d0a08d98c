//! How many bytes each shard holds, and how many requests it gets.

use std::time::Duration;

use tokio_postgres::Client;
use tokio_postgres::error::SqlState;

use crate::catalog::Machine;
use crate::error::Result;
use crate::placement::SHARDS;

const LIMIT: Duration = Duration::from_secs(120);

const FEWEST_REQUESTS: f64 = 1000.0;

/// A larger table is sampled, so that about this much of it is read.
const SAMPLE_BYTES: i64 = 256 << 20;

/// For each sharded table, a query for its bytes by shard. Rows are measured rather than files, which
/// don't shrink when shards leave. A value's stored size is known without fetching it.
const QUERIES: &str = "
    SELECT format('SELECT (%s)::int, (sum(28::int8 %s) * 100.0 / %s)::int8 FROM ONLY %s AS new %s GROUP BY 1',
                  keyway.shard_sql(scheme, key_columns),
                  (SELECT string_agg(format('+ coalesce(pg_column_size(%I), 0)', attname), ' ') FROM pg_attribute
                   WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND attgenerated <> 'v'),
                  percent, b.relation, CASE WHEN percent < 100 THEN format('TABLESAMPLE SYSTEM (%s) REPEATABLE (0)', percent) END)
    FROM keyway.placed b
    JOIN pg_class c ON c.oid = b.relation AND c.relkind = 'r',
    LATERAL (SELECT least(100, 100.0 * $1::int8 / greatest(pg_relation_size(c.oid), 1))) s (percent)
    WHERE pg_relation_size(c.oid) > 0";

/// By shard, for all the rows on the machine, whether or not it owns them.
pub async fn shard_bytes(machine: &Machine) -> Result<Vec<u64>> {
    let mut bytes = vec![0; SHARDS];
    let queries = machine.control(LIMIT).await?.query(QUERIES, &[&SAMPLE_BYTES]).await?;
    for query in queries {
        let rows = match machine.control(LIMIT).await?.query_typed(query.try_get(0)?, &[]).await {
            Err(dropped) if dropped.code() == Some(&SqlState::UNDEFINED_TABLE) => continue,
            rows => rows?,
        };
        for row in rows {
            if let Some(shard) = row.try_get::<_, Option<i32>>(0)?.and_then(|shard| bytes.get_mut(shard as usize)) {
                *shard += row.try_get::<_, i64>(1)?.unsigned_abs();
            }
        }
    }
    Ok(bytes)
}

/// Each shard's part of the keyed requests, in trillionths. `None` if there have been too few to go by.
pub async fn shard_loads(home: &Client) -> Result<Option<Vec<u64>>> {
    let query = "SELECT ARRAY(SELECT (1e12 * requests_per_second / nullif(sum(requests_per_second) OVER (), 0))::int8
                              FROM keyway.shard_load ORDER BY shard)
                 FROM keyway.reports(), unnest(shard_rates) rate HAVING sum(rate * (report ->> 'seconds')::float8) >= $1";
    let loads: Option<Vec<i64>> = home.query_opt_scalar(query, &[&FEWEST_REQUESTS]).await?;
    Ok(loads.map(|loads| loads.into_iter().map(i64::unsigned_abs).collect()))
}
