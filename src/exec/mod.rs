//! Carries out a client's statements on the machines.
//!
//! State is kept by how long it lives: a `Database` for the process, with a `Worker` for each thread; a `ClientIo` and an
//! `Environment` for a connection; a `Transaction`; and a `StatementRun`, which borrows the others.
//!
//! A statement starts in `query`, `utility` or `copy`. Any error may simply be returned: the session then ends whatever
//! is under way on the machines.

mod aside;
mod attempts;
mod budget;
mod client;
mod clients;
mod context;
mod copy;
mod database;
mod describe;
mod direct;
mod effects;
mod environment;
mod interpreter;
mod key_check;
mod monitor;
pub mod oids;
mod placement;
mod presence;
mod query;
mod quota;
mod rising;
mod run;
mod sequences;
mod statement;
mod stream;
mod utility;
mod worker;

pub use self::aside::PLANNING_STACK;
pub use self::client::edge::{Edge, Transcode};
pub use self::client::{CancelSignal, ClientIo, ClientSocket, client_gone};
pub use self::context::{CONSISTENT_READS, Context, check_own_setting, has_standard_strings};
pub use self::database::{Database, WorkerReport};
pub use self::describe::{defer, describe_afresh, describe_on, description_in, read_description, validate};
pub use self::direct::run_direct;
pub use self::effects::foreign_keys::{check_deferred, set_constraints};
pub use self::effects::interleave::finish_interleaving;
pub use self::effects::notifications::{gather_notifications, settle_notifications};
pub use self::effects::observe::check_arguments;
pub use self::effects::realign_sequences;
pub use self::environment::Environment;
pub use self::interpreter::{interpret, needs_interpreter};
pub use self::monitor::SessionLists;
pub use self::presence::{Doing, Order, Presence, timestamp};
pub use self::query::admit::with_job;
pub use self::query::stand_ins::with_stand_ins;
pub use self::query::{execute_query, run_for_session};
pub use self::run::draws::with_literals;
pub use self::run::output::{Buffered, Output};
pub use self::run::{ChangedSetting, StatementRun, failed_transaction};
pub use self::statement::{Call, Description, Fetch, Job, Statement};
pub use self::stream::deliver::{close_portal, deliver, deliver_rows, resume};
pub use self::stream::{Cursor, Outcome, Source, Stream};
pub use self::utility::code::run_code_on;
pub use self::utility::execute_utility;
pub use self::utility::explain::route_fields;
pub use self::worker::Worker;
pub use self::worker::record::count_error;
pub use self::worker::routes::several_commands;
