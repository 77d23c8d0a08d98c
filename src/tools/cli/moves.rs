//! `keyway move`, and the waiting that every command which moves shards shares.

use std::time::Duration;

use anyhow::{Result, bail};
use clap::{ArgGroup, Args, Subcommand};

use super::progress::{Display, Move};
use super::scope::mover;
use super::{Common, say, stop_signal};
use crate::admin::grid;
use crate::config::Rate;
use crate::error::Error;
use crate::ops::moves::Mover;
use crate::placement::ShardSet;

const POLL: Duration = Duration::from_millis(100);

#[derive(Args)]
#[command(subcommand_negates_reqs = true, group = ArgGroup::new("what").required(true).args(["shards", "key"]))]
pub struct Options {
    #[command(subcommand)]
    command: Option<Command>,
    /// The shards, as in 0-255,300
    #[arg(long, value_name = "LIST", visible_alias = "shard")]
    shards: Option<ShardSet>,
    /// Move the shard that holds this key
    #[arg(long, requires = "table", allow_hyphen_values = true)]
    key: Option<String>,
    /// The sharded table that --key is a key of
    #[arg(long, requires = "key")]
    table: Option<String>,
    /// The machine that is to own them
    #[arg(long, value_name = "NAME", required = true)]
    to: Option<String>,
    /// How fast to copy, such as 50MiB/s, or unlimited [default: the file's moves.rate]
    #[arg(long, global = true)]
    rate: Option<Rate>,
    #[command(flatten)]
    common: Common,
}

#[derive(Subcommand)]
enum Command {
    /// Show all moves
    List,
    /// Stop a move that has not yet handed its shards over, and delete what it copied
    Cancel { id: i64 },
    /// Move a finished move's shards back, with all that was written since
    Revert { id: i64 },
}

pub async fn run(options: Options) -> Result<()> {
    let (mover, json) = (mover(options.common.scope.one().await?, options.rate).await?, options.common.json);
    match options.command {
        Some(Command::List) => print(&read(&mover, None).await?, json),
        Some(Command::Cancel { id }) => {
            mover.home().await?.query("SELECT keyway.cancel_move($1)", &[&id]).await.map_err(Error::from)?;
            let moves = follow(&mover, &[id], json).await?;
            if json { print(&moves, json) } else { Ok(()) }
        }
        Some(Command::Revert { id }) => carry_out(&mover, &mover.revert(id).await?, json).await,
        None => {
            let shards = match options.table.zip(options.key) {
                Some((table, key)) => ShardSet::from_iter([shard_of(&mover, &table, &key).await?]),
                None => options.shards.unwrap_or_default(),
            };
            let target = options.to.unwrap_or_default();
            let ids = mover.record(&[(shards, &target)]).await?;
            if ids.is_empty() && !json {
                return say(&format!("Nothing to move: machine {target} already owns those shards."));
            }
            carry_out(&mover, &ids, json).await
        }
    }
}

/// A name with no schema means a table in `public`, as in the config file.
pub async fn shard_of(mover: &Mover, table: &str, key: &str) -> Result<usize, Error> {
    let row = mover.home().await?.query_one("SELECT keyway.shard_on_path($1, '{public}', $2)", &[&table, &key]).await?;
    Ok(row.try_get::<_, i32>(0)? as usize)
}

async fn read(mover: &Mover, ids: Option<&[i64]>) -> Result<Vec<Move>, Error> {
    let query =
        "SELECT coalesce(json_agg(m ORDER BY id), '[]')::text FROM keyway.moves m WHERE coalesce(id = ANY ($1), true)";
    let row = mover.home().await?.query_one(query, &[&ids]).await?;
    Ok(serde_json::from_str(row.try_get(0)?)?)
}

/// Drives the moves until all have ended, and fails unless all are done.
pub async fn carry_out(mover: &Mover, ids: &[i64], json: bool) -> Result<()> {
    let moves = follow(mover, ids, json).await?;
    if json {
        print(&moves, json)?;
    }
    verdict(&moves)
}

/// The same, for a command that has a report of its own.
pub async fn complete(mover: &Mover, ids: &[i64], quiet: bool) -> Result<()> {
    verdict(&follow(mover, ids, quiet).await?)
}

fn verdict(moves: &[Move]) -> Result<()> {
    match moves.iter().find(|ended| ended.state != "done") {
        Some(Move { id, error: Some(error), .. }) => bail!("move {id} failed and was rolled back: {error}"),
        Some(Move { id, .. }) => bail!("move {id} was cancelled"),
        None => Ok(()),
    }
}

async fn follow(mover: &Mover, ids: &[i64], quiet: bool) -> Result<Vec<Move>> {
    let watching = async {
        let mut display = Display::default();
        loop {
            // The moves go on when home is back.
            if let Some(moves) = read(mover, Some(ids)).await.ok().filter(|moves| moves.len() == ids.len()) {
                moves.iter().filter(|current| !quiet && current.state != "queued").for_each(|own| display.show(own));
                if moves.iter().all(|current| current.finished_at.is_some()) {
                    return moves;
                }
            }
            tokio::time::sleep(POLL).await;
        }
    };
    tokio::select! {
        moves = watching => Ok(moves),
        () = mover.supervise(Some(ids)) => bail!("the moves have no driver"),
        () = stop_signal()? => bail!(
            "interrupted; a running proxy will carry on\nhint: keyway move list shows the moves, and keyway move cancel ID stops one."
        ),
    }
}

fn print(moves: &[Move], json: bool) -> Result<()> {
    if json {
        return say(&serde_json::to_string_pretty(moves)?);
    }
    let row = |shown: &Move| {
        let list =
            if shown.shard_list.len() > 24 { format!("{} of them", shown.shards) } else { shown.shard_list.clone() };
        let error = shown.error.as_deref().and_then(|error| error.lines().next()).unwrap_or_default();
        let Move { id, state, source, target, rows_copied, .. } = shown;
        [id.to_string(), state.clone(), source.clone(), target.clone(), list, rows_copied.to_string(), error.to_owned()]
    };
    let header = ["ID", "STATE", "FROM", "TO", "SHARDS", "ROWS", "ERROR"];
    say(&grid(header, moves.iter().map(row)).unwrap_or_else(|| "No moves.".to_owned()))
}
