//! `keyway rebalance` and `keyway isolate`.

use std::time::Duration;

use anyhow::Result;
use bytesize::ByteSize;
use clap::{Args, Subcommand};
use serde_json::json;
use tracing::{info, warn};

use super::scope::mover;
use super::{Common, say};
use crate::admin::grid;
use crate::config::{Config, Rate, parse_share};
use crate::error::Error;
use crate::ops::moves::Mover;
use crate::ops::moves::balance::{self, Goal, Holding, Measure, Plan};
use crate::placement::ShardSet;

const POLL: Duration = Duration::from_millis(250);

#[derive(Args)]
pub struct Options {
    #[command(subcommand)]
    command: Option<Command>,
    /// What to even out
    #[arg(long, value_enum, default_value = "size")]
    by: Measure,
    /// How far a machine may be from its due before anything moves, such as 5% [default: the file's rebalance.threshold]
    #[arg(long, value_name = "P%", value_parser = parse_share)]
    threshold: Option<f64>,
    #[command(flatten)]
    moving: Moving,
    #[command(flatten)]
    common: Common,
}

#[derive(Args)]
pub struct Isolate {
    /// A sharded table
    table: String,
    /// One of its keys
    #[arg(allow_hyphen_values = true)]
    key: String,
    /// The machine that is to hold that key's shard, and no other
    #[arg(long, value_name = "NAME")]
    to: String,
    #[command(flatten)]
    moving: Moving,
    #[command(flatten)]
    common: Common,
}

/// The options of a command that plans moves.
#[derive(Args)]
pub struct Moving {
    /// Print the plan, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// How fast each move copies, such as 50MiB/s, or unlimited [default: the file's moves.rate]
    #[arg(long)]
    pub rate: Option<Rate>,
}

#[derive(Subcommand)]
enum Command {
    /// Keep shards where they are in every rebalance
    Pin(Shards),
    /// Let them move again
    Unpin(Shards),
}

#[derive(Args)]
struct Shards {
    /// The shards, as in 0-255,300
    #[arg(long, value_name = "LIST", visible_alias = "shard")]
    shards: ShardSet,
}

pub async fn run(Options { command, by, threshold, moving, common }: Options) -> Result<()> {
    anyhow::ensure!(command.is_none() || !moving.dry_run, "pin and unpin have no --dry-run");
    let (shards, pinned) = match command {
        Some(Command::Pin(Shards { shards })) => (shards, true),
        Some(Command::Unpin(Shards { shards })) => (shards, false),
        None => {
            let even_out = async |config: Config| {
                let threshold = threshold.unwrap_or(config.rebalance.threshold);
                moving.run(&*mover(config, moving.rate).await?, Goal::Even { by, threshold }, common.json).await
            };
            return common.scope.each(!common.json, even_out).await;
        }
    };
    pin(&*mover(common.scope.one().await?, None).await?, &shards, pinned, common.json).await
}

pub async fn isolate(Isolate { table, key, to, moving, common }: Isolate) -> Result<()> {
    let mover = mover(common.scope.one().await?, moving.rate).await?;
    let shard = super::moves::shard_of(&mover, &table, &key).await?;
    balance::check_isolable(&mover, &to, &ShardSet::from_iter([shard])).await?;
    moving.run(&mover, Goal::Isolate { shard, machine: &to }, common.json).await
}

async fn pin(mover: &Mover, shards: &ShardSet, pinned: bool, json: bool) -> Result<()> {
    let all: ShardSet = async {
        let home = mover.home().await?;
        home.execute("UPDATE keyway.shard SET pinned = $2 WHERE number = ANY ($1)", &[&shards.numbers(), &pinned])
            .await?;
        let row = home.query_one("SELECT ARRAY(SELECT number FROM keyway.shard WHERE pinned)", &[]).await?;
        Ok::<_, Error>(row.try_get::<_, Vec<i32>>(0)?.into_iter().map(|shard| shard as usize).collect())
    }
    .await?;
    say(&match json {
        true => json!({ "pinned": all.to_string() }).to_string(),
        false if all.is_empty() => "No shard is pinned.".to_owned(),
        false => format!("Pinned shards: {all}"),
    })
}

impl Moving {
    pub async fn run(&self, mover: &Mover, goal: Goal<'_>, json: bool) -> Result<()> {
        let earlier = balance::unfinished(mover).await?;
        if !earlier.is_empty() && self.dry_run {
            warn!("moves are under way, and this plan doesn't count on them");
        } else if !earlier.is_empty() {
            finish(mover, &earlier).await?;
        }
        let plan = balance::plan(mover, goal).await?;
        for stuck in plan.machines.iter().filter(|machine| machine.draining && machine.after.shards > 0) {
            if matches!(goal, Goal::Even { .. }) {
                warn!("machine {} is draining, but keeps {} pinned shards", stuck.name, stuck.after.shards);
            }
        }
        match json {
            true if self.dry_run => say(&serde_json::to_string_pretty(&plan)?)?,
            true => {}
            false => say(&render(&plan))?,
        }
        if self.dry_run {
            return Ok(());
        }
        let Goal::Isolate { shard, machine } = goal else {
            return super::moves::carry_out(mover, &plan.record(mover).await?, json).await;
        };
        balance::adjust(mover, machine, None, None, true).await?;
        let ids = plan.record(mover).await?;
        balance::finish_isolating(mover, machine, &ShardSet::from_iter([shard])).await?;
        super::moves::carry_out(mover, &ids, json).await
    }
}

/// Waits for earlier moves, and drives any whose command was killed.
async fn finish(mover: &Mover, ids: &[i64]) -> Result<()> {
    info!("waiting for the moves that are under way; keyway move list shows them");
    let ended = async {
        while balance::unfinished(mover).await?.iter().any(|id| ids.contains(id)) {
            tokio::time::sleep(POLL).await;
        }
        Ok(())
    };
    tokio::select! {
        ended = ended => ended,
        () = mover.supervise(Some(ids)) => Ok(()),
    }
}

fn render(plan: &Plan) -> String {
    let size = |bytes: u64| ByteSize(bytes).to_string();
    let moves = plan.moves.iter().map(|transfer| {
        let mut list = transfer.set.to_string();
        if let Some(cut) = list.match_indices(',').map(|(at, _)| at).find(|&at| at > 40) {
            list.replace_range(cut.., ",...");
        }
        [transfer.source.clone(), transfer.target.clone(), transfer.shards.to_string(), size(transfer.bytes), list]
    });
    let holding = |held: &Holding| format!("{:.1}% ({}, {} shards)", held.share * 100.0, size(held.bytes), held.shards);
    let machines = plan.machines.iter().map(|machine| {
        let note = match (machine.draining, machine.isolated) {
            (true, _) => " (draining)",
            (_, true) => " (isolated)",
            _ => "",
        };
        let name = format!("{}{note}", machine.name);
        [name, machine.weight.to_string(), holding(&machine.before), holding(&machine.after)]
    });
    let moves = grid(["FROM", "TO", "SHARDS", "SIZE", "LIST"], moves).unwrap_or_else(|| "Nothing to move.".into());
    let [before, after] = if plan.by == Measure::Load { ["LOAD BEFORE", "LOAD AFTER"] } else { ["BEFORE", "AFTER"] };
    format!("{}\n\n{moves}", grid(["MACHINE", "WEIGHT", before, after], machines).unwrap_or_default())
}
