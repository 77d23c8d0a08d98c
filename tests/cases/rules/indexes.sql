SELECT keyway.range_table('users', 'joined', '{2024-05-01,2025-01-01,2025-07-01}'), keyway.global_index('users', 'id')
SELECT keyway.range_table('logins', 'seen', '{2026-01-08,2026-01-15 12:00,2026-01-22}'), keyway.global_index('logins', 'token')
SELECT keyway.shard_table('coupons', 'percent'), keyway.global_index('coupons', 'code')
