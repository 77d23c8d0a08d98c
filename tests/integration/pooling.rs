//! When a session keeps a connection.
