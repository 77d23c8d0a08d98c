//! `keyway verify`.

use crate::config::Config;
use crate::error::{Error, Result};

/// Returns whether all is well.
pub async fn print(_: &Config, _json: bool) -> Result<bool> {
    Err(Error::internal("not implemented"))
}
