//! Making a cluster of its own out of restored machines.

use sha2::{Digest, Sha512};

use super::control::Link;
use super::members::Identity;
use super::{INSTALL_LIMIT, migrations};
use crate::backend::Dialer;
use crate::config::{Config, HOME};
use crate::error::{Error, Result, code};
use crate::pause;

/// A proxy's connections, or a command's.
const IS_IN_USE: &str = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()
    AND (application_name = 'keyway control' OR (pid, backend_start) IN (SELECT pid, started FROM keyway.backend))";

fn refusal(message: String, hint: &str) -> Error {
    Error::new(code::WRONG_STATE, message).hint(hint)
}

/// Gives the machines that the configuration lists its addresses, and a new identity, which it returns.
/// `may_have_stayed` lets some be at their old addresses.
pub async fn adopt(config: &Config, may_have_stayed: bool) -> Result<String> {
    let mut links = Vec::new();
    for machine in &config.machines {
        let dialer = Dialer::of_machine(&machine.name, &machine.address, config)?;
        let link = Link::open(&dialer, &config.control, INSTALL_LIMIT).await?;
        let identity = Identity::read(&machine.name, &link).await?;
        let identity = identity.ok_or_else(|| {
            refusal(format!("machine \"{}\" has no Keyway catalog", machine.name), "Restore it from its backup first.")
        })?;
        if identity.machine_name != machine.name || identity.is_home != links.is_empty() {
            return Err(identity.mismatch(&machine.name).hint("Give each machine its own name, and list home first."));
        }
        links.push((link, identity));
    }
    let (home, old) =
        links.first().map(|(link, own)| (link, own.cluster.clone())).ok_or_else(|| Error::internal("no machine"))?;
    // A run that is cut short has yet to change home, so the next comes to the same identity.
    let secret: Vec<u8> = home.query_one("SELECT key FROM keyway.secret", &[]).await?.try_get(0)?;
    let secret = Sha512::new_with_prefix(secret).chain_update(config.machines[HOME].address.to_string()).finalize();
    let new = hex::encode(&Sha512::digest(secret)[..8]);

    for row in home.query("SELECT name, address FROM keyway.machine", &[]).await? {
        let (name, address): (&str, &str) = (row.try_get(0)?, row.try_get(1)?);
        let Some(at) = config.machines.iter().position(|machine| machine.name == name) else {
            return Err(refusal(
                format!("the configuration has no machine \"{name}\""),
                "List every machine of the cluster.",
            ));
        };
        let ((link, identity), given) = (&links[at], &config.machines[at].address);
        if ![&old, &new].contains(&&identity.cluster) {
            return Err(identity.mismatch(name));
        }
        if !may_have_stayed && address.parse().is_ok_and(|listed| given.overlaps(&listed)) {
            return Err(refusal(
                format!("machine \"{name}\" is at its old address, so it may be the original"),
                "Give the address of its copy. If the original is meant, and is to leave its cluster, add --with-originals.",
            ));
        }
        if !link.query(IS_IN_USE, &[]).await?.is_empty() {
            return Err(refusal(
                format!("a proxy is using machine \"{name}\""),
                "Check that it is the copy, and stop that proxy.",
            ));
        }
    }
    finish_commits(&links, &old).await?;

    for ((link, _), machine) in links.iter_mut().zip(&config.machines).rev() {
        migrations::upgrade(&machine.name, link).await?;
        let transaction = link.transaction().await?;
        transaction
            .batch_execute("SET LOCAL synchronous_commit = on; DELETE FROM keyway.proxy; DELETE FROM keyway.signpost")
            .await?;
        transaction.execute("UPDATE keyway.identity SET cluster = $1", &[&new]).await?;
        transaction.execute("UPDATE keyway.secret SET key = $1", &[&&secret[..]]).await?;
        for own in &config.machines {
            let moved = "UPDATE keyway.machine SET address = $2, system = NULL, timeline = NULL, former_addresses = '{}', is_paused = false WHERE name = $1";
            transaction.execute(moved, &[&own.name, &own.address.to_string()]).await?;
        }
        pause::at(&format!("adopt-committing-{}", machine.name)).await;
        transaction.commit().await?;
    }
    Ok(new)
}

/// Recovery knows a prepared transaction by its cluster's name, so none may outlast that.
async fn finish_commits(links: &[(Link, Identity)], cluster: &str) -> Result<()> {
    let prepared = "SELECT gid, regexp_replace(gid, ':[0-9]+$', '') FROM pg_prepared_xacts
                    WHERE database = current_database() AND starts_with(gid, 'keyway:' || $1 || ':')";
    for (link, _) in links {
        for row in link.query(prepared, &[&cluster]).await? {
            let (name, decision): (&str, &str) = (row.try_get(0)?, row.try_get(1)?);
            let mut commits = false;
            for (decider, _) in links {
                if !decider
                    .query("SELECT FROM keyway.decision WHERE id = $1 AND committed", &[&decision])
                    .await?
                    .is_empty()
                {
                    commits = true;
                }
            }
            super::rights::finish_prepared(link, name, commits).await?;
        }
    }
    Ok(())
}
