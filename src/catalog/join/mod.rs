//! Adding a machine to a running cluster.
