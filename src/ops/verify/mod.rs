//! `keyway verify`: whether the machines hold what the catalog says. It changes nothing and needs no proxy.
//!
//! A pass reads every machine at one moment, surveys each (`survey`), and compares the
//! surveys with home's (`compare`), and the global indexes with their tables (`indexes`).

mod compare;
mod duplicates;
mod indexes;
mod report;
mod survey;

use std::collections::HashSet;

use futures::future::join_all;

pub use self::report::Report;
use self::report::{Check, Problem};
use crate::catalog::Members;
use crate::config::Config;
use crate::error::Result;
use crate::txn::cluster_snapshot::{self, Obstacle, Reader};
use survey::{Map, Survey};

const MAX_PASSES: usize = 6;

/// DDL, TRUNCATE and moves show through a snapshot. So a difference counts once it is seen again in
/// a pass that none of them disturbed, or else in every pass.
pub async fn verify(config: &Config) -> Result<Report> {
    let mut sound_tables = HashSet::new();
    let mut earlier: Vec<Vec<Problem>> = Vec::new();
    loop {
        let mut report = Report::default();
        let disturbed = pass(config, &mut sound_tables, &mut report).await?;
        let is_certain = |problem: &Problem| matches!(problem.check, Check::Machine | Check::Commit);
        let was_in = |seen: &Vec<Problem>, problem: &Problem| seen.iter().any(|old| old.is_like(problem));
        let is_repeated = |problem| !disturbed && earlier.last().is_some_and(|seen| was_in(seen, problem));
        let mut done = report.problems.iter().all(|problem| is_certain(problem) || is_repeated(problem));
        if !done && earlier.len() + 1 == MAX_PASSES {
            let lasts = |problem: &Problem| earlier.iter().all(|seen| was_in(seen, problem));
            report.problems.retain(|problem| is_certain(problem) || lasts(problem));
            report.notes.push("The schema or the map kept changing, so what changed was not compared.".into());
            done = true;
        }
        if done {
            report.ok = report.problems.is_empty();
            report.tables += sound_tables.len();
            return Ok(report);
        }
        earlier.push(report.problems);
    }
}

/// Begins a snapshot on each reader, and drops those that fail. False if the gate stayed shut, so
/// that the snapshots are not of one moment.
async fn begin(readers: &mut Vec<Reader>, report: &mut Report) -> bool {
    let mut gated = true;
    loop {
        match cluster_snapshot::begin(readers, gated).await {
            Ok(()) => return gated,
            Err(Obstacle::Failed(index, error)) => report.down(&readers.remove(index).name, &error),
            Err(Obstacle::CommitInDoubt(index)) => {
                let message = "a commit is in doubt here, so copies and schemas were not compared; \
                               see keyway status, and check that a proxy is running";
                report.add(Check::Commit, &readers[index].name, "", message.into());
                gated = false;
            }
        }
    }
}

/// Skips the rows of `sound_tables`, and adds those that it finds sound on every machine. Gives whether the schema, a
/// table's file or the map changed meanwhile.
async fn pass(config: &Config, sound_tables: &mut HashSet<String>, report: &mut Report) -> Result<bool> {
    let machines = match Members::inspect(config).await {
        Ok((_, machines)) => machines,
        Err(error) if error.code().starts_with("08") || error.code().starts_with("57P") => {
            report.down(config.machines.first().map_or("", |home| &home.name), &error);
            return Ok(false);
        }
        Err(error) => return Err(error),
    };
    let mut readers = Vec::new();
    for (machine, opened) in machines.iter().zip(join_all(machines.iter().map(Reader::open)).await) {
        match opened {
            Ok(reader) => readers.push(reader),
            Err(error) => report.down(&machine.dialer.name, &error),
        }
    }
    let at_one_moment = begin(&mut readers, report).await;
    let Some(home) = readers.first().filter(|reader| reader.id == machines[0].id) else {
        return Ok(false);
    };
    let map = Map::read(home).await?;
    readers.retain(|reader| !map.leaving.contains(&reader.id));

    let mut surveys = Vec::new();
    let taken = join_all(readers.iter().map(|reader| Survey::take(reader, &map, sound_tables))).await;
    for (reader, survey) in readers.iter().zip(taken) {
        match survey {
            Ok(survey) => surveys.push(survey),
            Err(error) if reader.is_closed() => report.down(&reader.name, &error),
            Err(error) => report.unreadable(&reader.name, "read its schema", &error),
        }
    }
    if report.problems.is_empty() {
        if let Err(error) = indexes::compare(&readers, &map, sound_tables, report).await {
            report.unreadable(&readers[0].name, "read the global indexes", &error);
        }
        if let Err(error) = duplicates::find(&readers, &map, sound_tables, report).await {
            report.unreadable(&readers[0].name, "look for duplicates", &error);
        }
    }
    let is_whole = report.problems.iter().all(|problem| problem.check == Check::Index);
    compare::all(&surveys, &map, at_one_moment, report);

    let tables: HashSet<&String> = surveys.iter().flat_map(|survey| survey.tables.keys()).collect();
    for table in tables {
        if is_whole && report.problems.iter().all(|problem| problem.object != *table) {
            sound_tables.insert(table.clone());
        } else {
            report.tables += 1;
        }
    }
    report.machines = surveys.len();
    Ok(join_all(readers.iter().map(Reader::end)).await.contains(&true))
}
