//! Throwaway stand-ins for `server::Server` and `admin::status`.

use crate::config::Config;
use crate::error::{Error, Result};

pub struct Server;

impl Server {
    pub async fn start(_: Config) -> Result<Self> {
        Err(Error::internal("the proxy is not built yet"))
    }

    pub async fn stop(self) {}
}

pub mod status {
    use super::*;

    pub async fn print(_: &Config, _json: bool) -> Result<bool> {
        Err(Error::internal("status is not built yet"))
    }
}
