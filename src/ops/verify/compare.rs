//! Finding what is wrong in the surveys.

use std::collections::BTreeSet;

use super::report::{Check, Report, counted};
use super::survey::{Contents, Definition, Map, Survey};
use crate::placement::SHARDS;

/// Machines are compared with each other only if they were read `at_one_moment`.
pub fn all(surveys: &[Survey], map: &Map, at_one_moment: bool, report: &mut Report) {
    let home = surveys.first().filter(|survey| survey.is_home && at_one_moment);
    let indexing = surveys.iter().any(|survey| survey.is_indexing);
    for survey in surveys {
        ownership(survey, map, report);
        rows(survey, home, report);
        for (table, fault) in &survey.guard_faults {
            report.add(Check::Guard, &survey.name, table, fault.clone());
        }
        if let Some(home) = home {
            schema(survey, home, indexing, report);
        }
    }
    if indexing {
        report.notes.push("An index is being built or dropped, so indexes were not compared.".into());
    }
    let moving = map.moving.iter().map(|(_, shard)| shard).collect::<BTreeSet<_>>().len();
    if moving > 0 {
        let shards = counted(moving as u64, "shard");
        report.notes.push(format!("A move is running, so the rows of {shards} may be on two machines."));
    }
}

fn ownership(survey: &Survey, map: &Map, report: &mut Report) {
    let claims = |shard: usize| survey.owned.get(shard / 8).is_some_and(|byte| byte >> (shard % 8) & 1 == 1);
    // While a shard changes hands, both its machines may disagree with the map.
    let moving: BTreeSet<usize> = map.moving.iter().map(|&(_, shard)| shard).collect();
    let differs = |shard: &usize| claims(*shard) != (map.owners[*shard] == survey.id) && !moving.contains(shard);
    if let Some(first) = (0..SHARDS).find(differs) {
        let shards = counted((0..SHARDS).filter(differs).count() as u64, "shard");
        let message = format!("keyway.owned_shards() disagrees with the map on {shards}, such as shard {first}");
        report.add(Check::Map, &survey.name, "", message);
    }
}

fn rows(survey: &Survey, home: Option<&Survey>, report: &mut Report) {
    for (table, contents) in &survey.tables {
        let mut add = |check, message| report.add(check, &survey.name, table, message);
        match contents {
            Err(error) => add(Check::Read, format!("cannot read table {table}: {}", error.message())),
            Ok(Contents::Plain(0)) => {}
            Ok(Contents::Plain(rows)) => {
                add(Check::Placement, format!("plain table {table} has {} outside home", counted(*rows, "row")));
            }
            Ok(Contents::Sharded(strays)) => {
                if let Some((key, shard)) = &strays.example {
                    let (rows, example) =
                        (counted(strays.rows, "misplaced row"), key.chars().take(100).collect::<String>());
                    add(
                        Check::Placement,
                        format!("table {table} has {rows}, such as key {example:?} of shard {shard}"),
                    );
                }
                if strays.null_keys > 0 {
                    let rows = counted(strays.null_keys, "row");
                    add(Check::Placement, format!("table {table} has {rows} with a null key"));
                }
            }
            Ok(Contents::Reference(copy)) => {
                if let Some(Ok(Contents::Reference(original))) = home.and_then(|home| home.tables.get(table))
                    && copy != original
                {
                    let how = match copy.rows == original.rows {
                        true => "it has as many rows, with other values".to_owned(),
                        false => format!("it has {}, and home {}", counted(copy.rows, "row"), original.rows),
                    };
                    add(Check::Reference, format!("reference table {table} differs from home's copy: {how}"));
                }
            }
        }
    }
}

fn schema(survey: &Survey, home: &Survey, skip_indexes: bool, report: &mut Report) {
    let same_version = survey.major_version == home.major_version;
    if !same_version {
        report.notes.push(format!(
            "Machine {} runs another version of Postgres than home, so the text of its views, defaults and \
             other expressions was not compared.",
            survey.name
        ));
    }
    // A missing table is named once, without all its parts.
    let is_orphan = |part: &Definition, other: &Survey| {
        part.table.as_ref().is_some_and(|table| {
            ["table", "view"].iter().all(|&kind| !other.schema.contains_key(&(kind.to_owned(), table.clone())))
        })
    };
    for key @ (kind, name) in survey.schema.keys().chain(home.schema.keys()).collect::<BTreeSet<_>>() {
        let how = match (survey.schema.get(key), home.schema.get(key)) {
            _ if skip_indexes && kind == "index" => continue,
            (None, Some(there)) if !is_orphan(there, survey) => "is missing".into(),
            (Some(here), None) if !is_orphan(here, home) => "is not on home".into(),
            (Some(here), Some(there)) if here.facts != there.facts => difference(&here.facts, &there.facts),
            (Some(here), Some(there)) if same_version && here.printed != there.printed => {
                difference(&here.printed, &there.printed)
            }
            _ => continue,
        };
        let check = if kind.contains("rule for") { Check::Rule } else { Check::Schema };
        report.add(check, &survey.name, name, format!("{kind} {name} {how}"));
    }
}

/// Shows both texts, from a little before they part.
fn difference(here: &str, there: &str) -> String {
    let alike = here.chars().zip(there.chars()).take_while(|(a, b)| a == b).count();
    let excerpt = |text: &str| text.chars().skip(alike.saturating_sub(60)).take(140).collect::<String>();
    format!("differs: it has {:?}, and home {:?}", excerpt(here), excerpt(there))
}
