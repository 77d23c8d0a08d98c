//! What the machines say of themselves while home, and so the catalog, is out of reach.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use serde::Serialize;

use super::overview::OwnReport;
use crate::backend::Dialer;
use crate::catalog::Link;
use crate::config::Credentials;
use crate::error::Error;

const LIMIT: Duration = Duration::from_secs(5);

#[derive(Serialize)]
pub struct Remainder {
    pub error: String,
    machines: Vec<Asked>,
}

#[derive(Serialize)]
struct Asked {
    name: String,
    #[serde(flatten)]
    own: OwnReport,
}

impl Remainder {
    pub const HEADS: [&str; 6] = ["MACHINE", "STATE", "POSTGRES", "SIZE", "ROWS", "ADDRESS"];

    pub async fn gather(cause: &Error, dialers: &[Arc<Dialer>], control: &Credentials) -> Self {
        let ask = async |dialer: &Arc<Dialer>| {
            let read = async { OwnReport::read(&*Link::open(dialer, control, LIMIT).await?).await };
            Asked { name: dialer.name.clone(), own: OwnReport::of(dialer, read.await) }
        };
        Self { error: cause.message().to_owned(), machines: join_all(dialers.iter().map(ask)).await }
    }

    pub fn rows(&self) -> impl Iterator<Item = [String; 6]> {
        self.machines.iter().map(|Asked { name, own }| {
            let [version, size, rows] = own.cells();
            [name.clone(), own.state.to_owned(), version, size, rows, own.address.clone()]
        })
    }
}
