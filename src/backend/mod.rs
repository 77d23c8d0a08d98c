//! Connections to the machines.

mod cleartext;
mod conn;
mod crowding;
mod dial;
mod failover;
mod holder;
mod login;
mod passwords;
mod permits;
mod pool;
mod prepared;
mod probe;
mod roles;
pub mod scram;
mod settings;
mod target;

pub use cleartext::Guarded;
pub use conn::{Ahead, Conn, Own, Reply, Reported};
pub use dial::{Dialer, Stream};
pub use failover::HostStatus;
pub use login::{Admission, HomeMarks, connect_unadmitted, salt_of};
pub use permits::Permit;
pub use pool::{Lease, Pools, Slots, Wanted};
pub use prepared::StatementKey;
pub use roles::Lineage;
pub use settings::{IDLE_TIMEOUTS, Settings, Timeouts, duration, is_custom, stand_in};
pub use target::{Connection, Target};
