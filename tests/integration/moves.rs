//! Moving shards.
