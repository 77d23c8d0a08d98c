//! `keyway bench`: the traffic of an online shop, aimed at a cluster or at plain Postgres.
//!
//! `shop` has the tables and the operations, and `load` runs them from many clients. Each client keeps a
//! ledger of what it was told about its writes, which `audit` compares with the rows at the end.

mod audit;
mod load;
mod page;
mod report;
mod shop;
mod workload;

use std::time::Duration;

pub use page::page;
pub use report::Report;
pub use workload::{Mix, Skew};

use crate::backend::Target;
use crate::error::Result;

pub struct Settings {
    /// Clients are dealt out among these, and one that loses its connection tries the next.
    pub targets: Vec<Target>,
    pub users: u32,
    pub clients: u16,
    pub duration: Duration,
    /// Operations a second. Without it, each client starts its next operation when its last has ended.
    pub rate: Option<u32>,
    pub skew: Skew,
    pub mix: Mix,
    pub seed: u64,
    /// How long one operation may take.
    pub timeout: Duration,
}

/// `stop` ends the load early. The writes are checked all the same.
pub async fn run(settings: Settings, stop: impl Future<Output = ()>) -> Result<Report> {
    let (settings, mut stop) = (std::sync::Arc::new(settings), std::pin::pin!(stop));
    let interrupted = || crate::error::Error::new(crate::error::code::CANCELED, "stopped before the load began");
    let setting_up = async { shop::set_up(&*settings.targets[0].connect().await?, settings.users).await };
    let is_sharded = tokio::select! {
        is_sharded = setting_up => is_sharded?,
        () = &mut stop => return Err(interrupted()),
    };
    let run = load::run(&settings, is_sharded, stop).await?;
    let audit = audit::check(&settings.targets, run.id, &run.ledgers).await;
    Ok(Report::new(&settings, &run, audit))
}

pub async fn drop_shop(target: &Target) -> Result<()> {
    shop::remove(&*target.connect().await?).await
}
