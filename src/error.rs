//! The one error type: what a client sees in an ErrorResponse.

use std::fmt;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The detail of the error that ends a session between its transactions.
pub const ENDED_IDLE: &str = "The session was idle, and nothing that it has sent since was run.";

/// The SQLSTATEs that Keyway raises or reacts to.
pub mod code {
    pub const CANNOT_CONNECT: &str = "08001";
    pub const CONNECTION_FAILURE: &str = "08006";
    pub const OUTCOME_UNKNOWN: &str = "08007";
    pub const PROTOCOL_VIOLATION: &str = "08P01";
    pub const NOT_SUPPORTED: &str = "0A000";
    pub const CARDINALITY_VIOLATION: &str = "21000";
    pub const OUT_OF_RANGE: &str = "22003";
    pub const NULL_NOT_ALLOWED: &str = "22004";
    pub const BAD_TIME: &str = "22007";
    pub const INVALID_ENCODING: &str = "22021";
    pub const INVALID_PARAMETER: &str = "22023";
    pub const BAD_COPY_FORMAT: &str = "22P04";
    pub const NOT_NULL_VIOLATION: &str = "23502";
    pub const UNIQUE_VIOLATION: &str = "23505";
    pub const FOREIGN_KEY_VIOLATION: &str = "23503";
    pub const ACTIVE_TRANSACTION: &str = "25001";
    pub const READ_ONLY: &str = "25006";
    pub const NO_TRANSACTION: &str = "25P01";
    pub const FAILED_TRANSACTION: &str = "25P02";
    pub const IDLE_IN_TRANSACTION_TIMEOUT: &str = "25P03";
    pub const TRANSACTION_TIMEOUT: &str = "25P04";
    pub const UNKNOWN_STATEMENT: &str = "26000";
    pub const INVALID_AUTHORIZATION: &str = "28000";
    pub const INVALID_PASSWORD: &str = "28P01";
    pub const INVALID_TERMINATION: &str = "2D000";
    pub const NO_RETURN: &str = "2F005";
    pub const UNKNOWN_PORTAL: &str = "34000";
    pub const UNKNOWN_SAVEPOINT: &str = "3B001";
    pub const UNKNOWN_DATABASE: &str = "3D000";
    pub const TRANSACTION_ROLLBACK: &str = "40000";
    pub const SERIALIZATION_FAILURE: &str = "40001";
    pub const DEADLOCK: &str = "40P01";
    pub const UNDEFINED_COLUMN: &str = "42703";
    pub const DATATYPE_MISMATCH: &str = "42804";
    pub const UNDEFINED_TABLE: &str = "42P01";
    pub const UNDEFINED_FUNCTION: &str = "42883";
    pub const UNDEFINED_PARAMETER: &str = "42P02";
    pub const NO_PRIVILEGE: &str = "42501";
    pub const SYNTAX_ERROR: &str = "42601";
    pub const WRONG_OBJECT_TYPE: &str = "42809";
    pub const DUPLICATE_PORTAL: &str = "42P03";
    pub const DUPLICATE_DATABASE: &str = "42P04";
    pub const DUPLICATE_STATEMENT: &str = "42P05";
    pub const TOO_MANY_CONNECTIONS: &str = "53300";
    pub const OVER_QUOTA: &str = "53400";
    pub const LIMIT_EXCEEDED: &str = "54000";
    pub const TOO_COMPLEX: &str = "54001";
    pub const WRONG_STATE: &str = "55000";
    pub const OBJECT_IN_USE: &str = "55006";
    pub const LOCK_NOT_AVAILABLE: &str = "55P03";
    pub const CANCELED: &str = "57014";
    pub const SHUTTING_DOWN: &str = "57P01";
    pub const IDLE_SESSION_TIMEOUT: &str = "57P05";
    pub const CONFIG_FILE: &str = "F0000";
    pub const NO_DATA_FOUND: &str = "P0002";
    pub const TOO_MANY_ROWS: &str = "P0003";
    pub const INTERNAL: &str = "XX000";
}

/// Field tags of an ErrorResponse.
pub mod field {
    pub const CODE: u8 = b'C';
    pub const MESSAGE: u8 = b'M';
    pub const DETAIL: u8 = b'D';
    pub const HINT: u8 = b'H';
    pub const POSITION: u8 = b'P';
    pub const CONTEXT: u8 = b'W';
    pub const CONSTRAINT: u8 = b'n';
    pub const ROUTINE: u8 = b'R';
}

/// An error as tagged fields, so that a machine's error reaches the client whole.
/// Severity is not stored: what is fatal to a machine's connection is not fatal to the client's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    fields: Vec<(u8, String)>,
}

impl Error {
    #[cold]
    #[inline(never)]
    pub fn new(code: &str, message: impl Into<String>) -> Self {
        Self { fields: vec![(field::CODE, code.to_owned()), (field::MESSAGE, message.into())] }
    }

    /// A valid statement that Keyway can't answer as Postgres would.
    pub fn refusal(cause: impl Into<String>, hint: impl Into<String>) -> Self {
        Self::new(code::NOT_SUPPORTED, cause).hint(hint)
    }

    pub fn cancelled() -> Self {
        Self::new(code::CANCELED, "canceling statement due to user request")
    }

    pub fn protocol(message: impl Into<String>) -> Self {
        Self::new(code::PROTOCOL_VIOLATION, message)
    }

    pub fn internal(message: impl Into<String>) -> Self {
        Self::new(code::INTERNAL, message)
    }

    /// Reads the body of an ErrorResponse.
    #[cold]
    pub fn from_body(body: &[u8]) -> Self {
        let fields = body
            .split(|&byte| byte == 0)
            .filter_map(<[u8]>::split_first)
            .filter(|(tag, _)| !matches!(tag, b'S' | b'V'))
            .map(|(&tag, text)| (tag, String::from_utf8_lossy(text).into_owned()));
        Self { fields: fields.collect() }
    }

    pub fn hint(self, hint: impl Into<String>) -> Self {
        self.with(field::HINT, hint)
    }

    pub fn detail(self, detail: impl Into<String>) -> Self {
        self.with(field::DETAIL, detail)
    }

    /// Adds a line to the context, as each of Postgres's own layers does.
    pub fn context(self, line: &str) -> Self {
        let context = match self.get(field::CONTEXT) {
            Some(inner) => format!("{inner}\n{line}"),
            None => line.to_owned(),
        };
        self.with(field::CONTEXT, context)
    }

    pub fn with(self, tag: u8, text: impl Into<String>) -> Self {
        let mut error = self.without(tag);
        error.fields.push((tag, text.into()));
        error
    }

    pub fn without(mut self, tag: u8) -> Self {
        self.fields.retain(|(other, _)| *other != tag);
        self
    }

    pub fn get(&self, tag: u8) -> Option<&str> {
        self.fields().find(|(other, _)| *other == tag).map(|(_, text)| text)
    }

    pub fn fields(&self) -> impl Iterator<Item = (u8, &str)> {
        self.fields.iter().map(|(tag, text)| (*tag, text.as_str()))
    }

    pub fn code(&self) -> &str {
        self.get(field::CODE).unwrap_or(code::INTERNAL)
    }

    pub fn message(&self) -> &str {
        self.get(field::MESSAGE).unwrap_or_default()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.message())?;
        for (label, tag) in [("detail", field::DETAIL), ("hint", field::HINT)] {
            if let Some(text) = self.get(tag) {
                write!(f, "\n{label}: {text}")?;
            }
        }
        Ok(())
    }
}

impl std::error::Error for Error {}

impl From<serde_json::Error> for Error {
    fn from(cause: serde_json::Error) -> Self {
        Self::internal(cause.to_string())
    }
}
