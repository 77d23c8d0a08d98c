//! What a move of home does besides moving the plain tables' rows. `home.sql` has the switch itself.

use futures::future::try_join_all;
use serde_json::json;

use super::turn::{AGAIN, Turn};
use super::work::Work;
use super::{CONTROL_LIMIT, Mover, check, named};
use crate::catalog::{Machine, Standing, post_signs, read_marks};
use crate::config::HOME;
use crate::error::{Error, Result, code};
use crate::ops::queries::{text, texts};
use crate::pause;
use crate::replication::{CHUNK, copy_in, copy_out};
use crate::sql::quote;

/// That of `databases::Turn`, and of an import.
const TAKE_TURN: &str = "SELECT pg_try_advisory_lock(1801812343, 102)";

impl Mover {
    /// Queues the move that makes this machine home. Gives the one that is under way, if a command was cut short.
    pub async fn record_home(&self, name: &str) -> Result<Vec<i64>> {
        let machines = self.machines().await?;
        let (source, target) = (&machines[HOME], named(&machines, name)?);
        let begun = "SELECT id FROM keyway.move WHERE finished_at IS NULL AND shards = '{}' AND target_id = $1";
        let begun: Vec<i64> = self.home().await?.query_scalar(begun, &[&target.id]).await?;
        if !begun.is_empty() || source.id == target.id {
            return Ok(begun);
        }
        check::pair(source, target, true).await?;
        check_estate(source, target).await?;
        target.control(CONTROL_LIMIT).await?.batch_execute("SELECT keyway.check_heir()").await?;
        self.submit(&[json!({"source_id": source.id, "target_id": target.id, "shards": []})], None).await
    }
}

async fn check_estate(source: &Machine, target: &Machine) -> Result<()> {
    let read = async |machine: &Machine, sql| -> Result<Vec<String>> {
        Ok(machine.control(CONTROL_LIMIT).await?.query_scalar(sql, &[]).await?)
    };
    let (here, there) = tokio::try_join!(
        read(source, "SELECT keyway.extension_rows()"),
        read(target, "SELECT keyway.extension_rows()")
    )?;
    source.control(CONTROL_LIMIT).await?.batch_execute("SELECT keyway.check_estate()").await?;
    let differing = here.iter().chain(&there).find(|own| !(here.contains(own) && there.contains(own)));
    differing.and_then(|own| own.rsplit_once(' ')).map_or(Ok(()), |(table, _)| {
        let message =
            format!("an extension's table {table} has other rows on machine \"{}\" than on home", target.dialer.name);
        Err(Error::new(code::WRONG_STATE, message).hint("Copy them there, straight to the machine."))
    })
}

fn members<'a>(turn: &'a Turn<'_>) -> impl Iterator<Item = &'a Machine> {
    turn.machines.iter().filter(|machine| machine.standing == Standing::Member)
}

/// Has every machine serve either home, and copies the materialized views, which no REFRESH changes during a move.
pub async fn prepare(turn: &Turn<'_>, source: &mut Work<'_>, target: &mut Work<'_>) -> Result<()> {
    let mut marks = Vec::new();
    for machine in [&turn.source, &turn.target] {
        marks.extend(read_marks(&*machine.control(CONTROL_LIMIT).await?, &machine.dialer).await?.marks);
    }
    let expect = async |machine: &Machine| {
        Ok::<_, Error>(machine.control(CONTROL_LIMIT).await?.execute("SELECT keyway.expect_home($1)", &[&marks]).await?)
    };
    try_join_all(members(turn).map(expect)).await?;
    for view in texts(&mut source.conn, "SELECT keyway.filled_views()").await? {
        let write = format!(
            "{}; CREATE TEMPORARY TABLE keyway_rows (LIKE {view}); COPY pg_temp.keyway_rows FROM STDIN; SELECT keyway.fill_view({})",
            turn.check_sql(),
            quote::literal(&view)
        );
        let rows = copy_out(&mut source.conn, &format!("COPY (TABLE {view}) TO STDOUT"));
        copy_in(&mut target.conn, &write, rows, CHUNK, async |_, _| {}).await?;
    }
    Ok(())
}

/// Whether something that came through no proxy has a table locked on either machine, so that a hold would be in vain.
pub async fn is_read_directly(turn: &Turn<'_>) -> Result<bool> {
    let query = "SELECT EXISTS (SELECT FROM pg_locks l JOIN keyway.user_relation USING (relation) JOIN pg_stat_activity a USING (pid)
        WHERE l.database = a.datid AND datname = current_database() AND relkind IN ('r', 'p') AND relation NOT IN (SELECT relation FROM keyway.placed)
          AND backend_type = 'client backend' AND xact_start < now() - interval '1 s' AND application_name !~ '^keyway'
          AND pid NOT IN (SELECT pid FROM keyway.backend))";
    let ask = async |machine: &Machine| {
        Ok::<bool, Error>(machine.control(CONTROL_LIMIT).await?.query_one_scalar(query, &[]).await?)
    };
    Ok(ask(&turn.source).await? || ask(&turn.target).await?)
}

pub async fn may_lock_tables(source: &mut Work<'_>, target: &mut Work<'_>) -> Result<bool> {
    let ask = "SELECT keyway.may_lock_tables()";
    Ok(tokio::try_join!(text(&mut source.conn, ask), text(&mut target.conn, ask))? == ("t".to_owned(), "t".to_owned()))
}

/// During the last hold.
pub async fn confirm(turn: &Turn<'_>, source: &mut Work<'_>) -> Result<()> {
    if text(&mut source.conn, TAKE_TURN).await? != "t" {
        return Err(Error::new(AGAIN, "an import, or a change to the databases or machines, is under way"));
    }
    check_estate(&turn.source, &turn.target).await
}

pub async fn switch(turn: &Turn<'_>, source: Option<&mut Work<'_>>) -> Result<()> {
    let resign = format!("SET LOCAL synchronous_commit = on; SELECT keyway.resign({}, {})", turn.id, turn.number);
    match source {
        Some(source) => source.write(&resign).await?,
        None => Work::claim(turn, &turn.source).await?.write(&resign).await?,
    };
    pause::at("home-resigned").await;
    // Finding the new home has it take over.
    match turn.mover.machines().await?[HOME].id == turn.target.id {
        true => Ok(()),
        false => Err(super::turn::superseded()),
    }
}

/// On whichever of the two is not home now.
pub async fn clean_up(turn: &Turn<'_>, other: &mut Work<'_>) -> Result<()> {
    other.write_gently("SELECT keyway.empty_views()").await?;
    let machines = turn.mover.machines().await?;
    let members: Vec<Machine> = machines.iter().filter(|own| own.standing == Standing::Member).cloned().collect();
    post_signs(&machines[HOME], &members).await
}
