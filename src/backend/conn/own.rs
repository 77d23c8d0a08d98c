//! Keyway's own statements that go along with many of the clients', and so are kept prepared.

use super::Conn;
use crate::wire::request::{self, Object, Value};

#[derive(Clone, Copy)]
pub enum Own {
    Begin,
    /// Takes what `txn::seen` writes. With nothing prepared on the machine it calls nothing.
    AwaitCommits,
    /// Gives a `txn::gate::Mark`, and the snapshot.
    Mark,
    /// Gives a mark too, after checking that no row of tables `$1` has left the machine since snapshot `$2`.
    CheckKeyChanges,
    /// Each row that is fetched opens a cursor under its snapshot. See `keyway.open_step`.
    KeepSnapshot,
    /// Takes what `exec::rising::Lift` writes. Most often the client's own role can do it, with a draw or two.
    Lift,
    DiscardSequences,
    /// Gives what the connection has drawn from the sequences `$1`, as JSON.
    Drawn,
    MarkStatement,
    /// These are the steps of `txn::commit`.
    NoTimeout,
    CheckConstraints,
    /// Gives the transaction's id, if it has one. With `$1` it gets one, unless it is read-only.
    TransactionId,
    MarkAfter,
    Decide,
    EnterGate,
}

impl Own {
    fn name_and_sql(self) -> (&'static [u8], &'static str) {
        match self {
            Self::Begin => (b"kw_begin", "BEGIN"),
            Self::AwaitCommits => {
                (b"kw_await", "SELECT keyway.await_commits($1) FROM (SELECT pg_catalog.pg_prepared_xact() LIMIT 1) p")
            }
            Self::Mark => (
                b"kw_mark",
                "SELECT pg_catalog.pg_sequence_last_value('keyway.last_commit'), pg_catalog.clock_timestamp(), \
                 pg_catalog.pg_current_snapshot()",
            ),
            Self::CheckKeyChanges => (
                b"kw_key_changes",
                "SELECT pg_catalog.pg_sequence_last_value('keyway.last_commit'), pg_catalog.clock_timestamp(), \
                 keyway.check_key_changes($1, $2)",
            ),
            Self::KeepSnapshot => {
                (b"kw_snapshot", "SELECT keyway.open_step() FROM (SELECT pg_catalog.generate_series(1, 10000)) steps")
            }
            Self::Lift => (
                b"kw_lift",
                "SELECT pg_catalog.nextval($1::pg_catalog.oid) FROM (SELECT pg_catalog.generate_series(1, coalesce(\
                     CASE WHEN pg_catalog.has_sequence_privilege($1::pg_catalog.oid, 'USAGE') \
                           AND pg_catalog.current_setting('transaction_read_only') = 'off' \
                     THEN nullif(pg_catalog.int8smaller(($2 - pg_catalog.pg_sequence_last_value($1::pg_catalog.oid)) \
                                                        / $3::pg_catalog.int8, 1000), 1000) END, \
                     keyway.lift_named($4, $2, $5)))) draws",
            ),
            Self::DiscardSequences => (b"kw_discard", "DISCARD SEQUENCES"),
            Self::Drawn => (b"kw_drawn", "SELECT keyway.drawn($1)"),
            Self::MarkStatement => (b"kw_statement", "SELECT keyway.mark_statement($1)"),
            Self::NoTimeout => (b"kw_no_timeout", "SET LOCAL statement_timeout = 0"),
            Self::CheckConstraints => (b"kw_check", "SET CONSTRAINTS ALL IMMEDIATE"),
            Self::TransactionId => (
                b"kw_transaction",
                "SELECT CASE WHEN $1 AND pg_catalog.current_setting('transaction_read_only') = 'off' \
                 THEN pg_catalog.pg_current_xact_id() ELSE pg_catalog.pg_current_xact_id_if_assigned() \
                 END::pg_catalog.xid::pg_catalog.text",
            ),
            Self::MarkAfter => (b"kw_after", "SELECT keyway.mark_after($1, $2)"),
            Self::Decide => (b"kw_decide", "SELECT keyway.decide($1, $2, $3)"),
            Self::EnterGate => (b"kw_gate", "SELECT keyway.enter_gate($1, $2, $3, $4)"),
        }
    }

    /// Of its statement, and of its portal.
    pub fn name(self) -> &'static [u8] {
        self.name_and_sql().0
    }
}

impl Conn {
    /// Adds it to the request as a portal that is left open. Its results are binary.
    pub fn bind_own(&mut self, own: Own, values: &[Value<'_>]) {
        self.bind_own_as(own, own.name(), values);
    }

    fn bind_own_as(&mut self, own: Own, portal: &[u8], values: &[Value<'_>]) {
        let ((name, sql), bit) = (own.name_and_sql(), 1 << own as u8);
        if self.own & bit == 0 {
            self.own |= bit;
            request::close(self.request(), Object::Statement, name);
            request::parse(self.request(), name, sql.as_bytes(), &[]);
        }
        request::bind(self.request(), portal, name, values, &[true]);
    }

    /// Runs it at this point of the request, leaving the unnamed portal alone. The caller reads its replies.
    pub fn add_own(&mut self, own: Own, values: &[Value<'_>]) {
        self.bind_own(own, values);
        request::execute(self.request(), own.name(), 0);
        request::close(self.request(), Object::Portal, own.name());
    }

    /// The same before any portal has been bound, which costs the machine less.
    pub fn start_with_own(&mut self, own: Own, values: &[Value<'_>]) {
        self.bind_own_as(own, b"", values);
        request::execute(self.request(), b"", 0);
    }

    /// The same, and its replies are dropped.
    pub fn precede_own(&mut self, own: Own, values: &[Value<'_>]) {
        self.start_with_own(own, values);
        self.hide_result();
    }

    /// Drops the replies to all that the request has so far, of which one more statement has been executed.
    pub fn hide_result(&mut self) {
        self.hidden += 1;
    }

    /// Runs it after the request's one Execute, which must be for all rows. Only `poll_ahead` sees its replies.
    pub fn end_with_own(&mut self, own: Own, values: &[Value<'_>]) {
        self.add_own(own, values);
        self.has_trailer = true;
    }
}
