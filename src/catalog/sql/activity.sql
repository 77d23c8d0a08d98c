-- What the proxies have published of themselves, summed. It holds users' keys, so only admins may read it.

CREATE OR REPLACE FUNCTION keyway.reports() RETURNS SETOF keyway.activity
LANGUAGE plpgsql STABLE SECURITY DEFINER ROWS 4 SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT keyway.is_admin() THEN
        PERFORM keyway.refuse('permission denied to see the cluster''s activity',
                              'Connect as a user that has admin = true in Keyway''s configuration.', '42501');
    END IF;
    RETURN QUERY SELECT * FROM keyway.activity WHERE expires_at > clock_timestamp();
END $$;

CREATE OR REPLACE FUNCTION keyway.publish(publisher text, valid_seconds float8, new_report jsonb, new_rates real[])
RETURNS void LANGUAGE sql AS $$
    DELETE FROM keyway.activity WHERE proxy IN (
        SELECT proxy FROM keyway.activity WHERE expires_at < now() AND proxy <> publisher FOR UPDATE SKIP LOCKED);
    INSERT INTO keyway.activity VALUES (publisher, now(), now() + make_interval(secs => valid_seconds), new_report, new_rates)
    ON CONFLICT (proxy) DO UPDATE
    SET (published_at, expires_at, report, shard_rates) = (now(), excluded.expires_at, new_report, new_rates);
$$;

CREATE OR REPLACE VIEW keyway.proxies AS
SELECT proxy AS name, r.host, r.listen, r.version, r.threads, r.clients, r.epoch,
       published_at - make_interval(secs => r.uptime_seconds) AS started_at, published_at AS seen_at
FROM keyway.reports(), jsonb_to_record(report) r (
    host text, listen text, version text, threads integer, clients integer, epoch bigint, uptime_seconds float8);

CREATE OR REPLACE VIEW keyway.clients AS
SELECT proxy, c."user" AS user_name, c.application, c.address, c.state,
       published_at - make_interval(secs => c.connected_seconds) AS connected_at,
       published_at - make_interval(secs => c.statement_seconds) AS statement_started_at, c.statement
FROM keyway.reports(), jsonb_array_elements(report -> 'workers') worker, jsonb_to_recordset(worker -> 'clients') c (
    "user" text, application text, address text, state text, connected_seconds float8, statement_seconds float8,
    statement text);

CREATE OR REPLACE VIEW keyway.pools AS
SELECT proxy, p."user" AS user_name, p.machine, p.replica,
       sum(p.size)::integer AS size, sum(p.busy)::integer AS busy, sum(p.waiting)::integer AS waiting
FROM keyway.reports(), jsonb_array_elements(report -> 'workers') worker, jsonb_to_recordset(worker -> 'pools') p (
    "user" text, machine text, replica text, size integer, busy integer, waiting integer)
GROUP BY 1, 2, 3, 4;

CREATE OR REPLACE VIEW keyway.hosts AS
SELECT proxy, m.key AS machine, h.host, h.role, h.lag_seconds
FROM keyway.reports(), jsonb_each(report -> 'hosts') m, jsonb_to_recordset(m.value) h (host text, role text, lag_seconds float8);

CREATE OR REPLACE VIEW keyway.statements AS
SELECT s.statement, s.strategy, sum(s.calls)::bigint AS calls, sum(s.errors)::bigint AS errors,
       1000 * sum(s.seconds) AS total_ms, 1000 * sum(s.seconds) / sum(s.calls)::float8 AS mean_ms,
       1000 * max(s.max_seconds) AS max_ms, (sum(s.machines) / sum(s.calls))::float8 AS machines
FROM keyway.reports(), jsonb_to_recordset(report -> 'statements') s (
    statement text, strategy text, calls bigint, errors bigint, seconds float8, max_seconds float8, machines bigint)
GROUP BY 1, 2 ORDER BY total_ms DESC;

-- A few dozen requests more than the others have are chance, not heat.
CREATE OR REPLACE VIEW keyway.shard_load AS
WITH counted AS (
    SELECT place::integer - 1 AS shard, sum(rate::float8) AS rate, sum(rate * (report ->> 'seconds')::float8) AS requests
    FROM keyway.reports(), unnest(shard_rates) WITH ORDINALITY r (rate, place) GROUP BY 1
), loads AS (
    SELECT shard, machine, coalesce(rate, 0) AS rate, coalesce(requests, 0) AS requests
    FROM keyway.shards LEFT JOIN counted USING (shard))
SELECT shard, machine, rate AS requests_per_second,
       rate > 2 * (SELECT percentile_cont(0.5) WITHIN GROUP (ORDER BY rate) FROM loads) AND requests >= 60 AS hot
FROM loads;

-- A shard's requests count for the machine that owns it now. Of two middle values the lower is the median,
-- or neither of two machines could be hot.
CREATE OR REPLACE VIEW keyway.machine_load AS
WITH loads AS (
    SELECT machine, sum(rate) AS rate FROM (
        SELECT machine, requests_per_second AS rate FROM keyway.shard_load
        UNION ALL SELECT key, value::float8 FROM keyway.reports(), jsonb_each_text(report -> 'unkeyed_rates')
        UNION ALL SELECT name, 0 FROM keyway.machine) parts
    WHERE machine IN (SELECT name FROM keyway.machine) GROUP BY machine)
SELECT machine, rate AS requests_per_second, coalesce(rate / nullif(sum(rate) OVER (), 0), 0) AS share,
       rate >= 1 AND rate > 2 * (SELECT percentile_disc(0.5) WITHIN GROUP (ORDER BY rate) FROM loads
                                 WHERE machine IN (SELECT machine FROM keyway.shards)) AS hot
FROM loads ORDER BY machine;

CREATE OR REPLACE VIEW keyway.hot_keys AS
SELECT k.key, min(k."table") AS table_name, k.shard, min(s.machine) AS machine, sum(k.rate) AS requests_per_second,
       sum(k.rate) / (SELECT nullif(sum(rate::float8), 0) FROM keyway.reports(), unnest(shard_rates) rate) AS share
FROM keyway.reports(), jsonb_to_recordset(report -> 'keys') k (key text, "table" text, shard integer, rate float8)
JOIN keyway.shards s USING (shard)
GROUP BY k.key, k.shard ORDER BY requests_per_second DESC, k.key LIMIT 20;
