SELECT keyway.shard_table('procrastinate_jobs', 'id'), keyway.shard_table('procrastinate_events', 'job_id'),
       keyway.shard_table('procrastinate_periodic_defers', 'job_id');
-- It clears the key of a periodic task's latest row, so a guard refuses to delete that one job.
SELECT keyway.route_function('procrastinate_unlink_periodic_defers_v1', 'NEW');
