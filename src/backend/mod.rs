//! Connections to the machines.

mod conn;
mod dial;
mod login;
mod pool;
mod prepared;
mod settings;

pub use conn::{Conn, Reply, Reported};
pub use dial::{Dialer, Stream, crypto};
pub use login::connect_unadmitted;
pub use pool::{Admission, Lease, Pools};
pub use prepared::StatementKey;
pub use settings::{IDLE_TIMEOUTS, Settings, Timeouts, stand_in};
