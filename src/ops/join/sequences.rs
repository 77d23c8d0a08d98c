//! The newcomer's share of the interleaved sequences.
//!
//! Dealing all shares anew would need every sequence locked on every machine at once. Instead one member's
//! share is halved, a sequence at a time. The spare half is safe to use beyond the members' positions.

use tokio_postgres::Client;

use super::{locks, text, texts};
use crate::catalog::{INSTALL_LIMIT, Link, Machine};
use crate::config::{Config, HOME};
use crate::error::{Error, Result};
use crate::pause;
use crate::sql::quote;

const POSITIONS: &str = "SELECT keyway.sequence_positions()::text";

/// The values that are `slot` modulo `slots`.
pub struct Share {
    pub slot: i32,
    pub slots: i32,
}

impl Share {
    pub async fn assign(&self, home: &Client, machine: i32) -> Result<()> {
        let take =
            "UPDATE keyway.sequence_share SET machine_id = $1 WHERE (slot, slots) = ($2, $3) AND machine_id IS NULL";
        match home.execute(take, &[&machine, &self.slot, &self.slots]).await? {
            1 => Ok(()),
            _ => Err(Error::internal("the spare share of the sequences is gone")),
        }
    }
}

/// Home records the halving first. Every member is then brought into line, which also finishes the
/// work of an attempt that was cut short.
pub async fn free_a_share(home: &Client, machines: &[Machine], members: &[Link]) -> Result<Share> {
    members[HOME].batch_execute("SET synchronous_commit = on").await?;
    let spare = members[HOME].query_one("SELECT slot, slots FROM keyway.spare_share()", &[]).await?;
    for (machine, member) in machines.iter().zip(members) {
        let share = "SELECT slots FROM keyway.sequence_share WHERE machine_id = $1";
        let slots: i32 = home.query_one(share, &[&machine.id]).await?.try_get(0)?;
        member.batch_execute("SET synchronous_commit = on").await?;
        member.execute("UPDATE keyway.identity SET sequence_slots = $1 WHERE sequence_slots < $1", &[&slots]).await?;
        for sequence in texts(member, "SELECT keyway.wide_sequences()::text").await? {
            let narrow = format!("SELECT keyway.narrow_sequence({})", quote::literal(&sequence));
            let what = format!("sequence {sequence} on machine \"{}\"", machine.dialer.name);
            member.batch_execute("BEGIN").await?;
            locks::in_short_tries(home, member, &narrow, &what).await?;
            member.batch_execute("COMMIT").await?;
            pause::at("join-narrowing").await;
        }
    }
    Ok(Share { slot: spare.try_get(0)?, slots: spare.try_get(1)? })
}

pub async fn start_beyond(members: &[Link], newcomer: &Client) -> Result<()> {
    for positions in futures::future::try_join_all(members.iter().map(|member| text(member, POSITIONS))).await? {
        newcomer.execute("SELECT keyway.raise_sequences($1::text::jsonb)", &[&positions]).await?;
    }
    Ok(())
}

/// A `setval` just before the newcomer became a member did not reach it.
pub async fn catch_up(home: &Client, member: &Client) -> Result<()> {
    raise(home, member, &text(home, POSITIONS).await?).await
}

/// One sequence at a time, so that traffic never waits behind more than one lock.
async fn raise(home: &Client, member: &Client, positions: &str) -> Result<()> {
    let each = "SELECT key, jsonb_build_object(key, value)::text FROM jsonb_each($1::text::jsonb)";
    for row in member.query(each, &[&positions]).await? {
        let raise = format!("SELECT keyway.raise_sequences({})", quote::literal(row.try_get(1)?));
        member.batch_execute("BEGIN; SET LOCAL session_replication_role = replica").await?;
        locks::in_short_tries(home, member, &raise, &format!("sequence {}", row.try_get::<_, &str>(0)?)).await?;
        member.batch_execute("COMMIT").await?;
    }
    Ok(())
}

/// Makes the share of a machine that was just removed spare, by moving home beyond all that it gave.
/// If this fails, the share is never used again.
pub async fn reclaim_share(config: &Config, home: &Machine, removed: &Machine) -> Result<()> {
    let (home, raising) = (home.connect(INSTALL_LIMIT).await?, home.connect(INSTALL_LIMIT).await?);
    let former = Link::open(&removed.dialer, &config.control, INSTALL_LIMIT).await?;
    home.batch_execute("BEGIN; SELECT keyway.lock_rules()").await?;
    // After DDL, its sequences might no longer be home's by name.
    let version = "SELECT cluster || ' ' || keyway.schema_version() FROM keyway.identity";
    let id = text(&former, "SELECT machine_id::text FROM keyway.identity").await?;
    if id != removed.id.to_string() || text(&former, version).await? != text(&home, version).await? {
        return Err(Error::internal("its schema is no longer the cluster's"));
    }
    raise(&home, &raising, &text(&former, POSITIONS).await?).await?;
    let release = "UPDATE keyway.sequence_share SET machine_id = NULL
                   WHERE machine_id = $1 AND machine_id NOT IN (SELECT id FROM keyway.machine)";
    home.execute(release, &[&removed.id]).await?;
    Ok(home.batch_execute("COMMIT").await?)
}
