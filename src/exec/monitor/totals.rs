//! Adding up the machines' sizes and counters.

use std::collections::HashMap;

use serde_json::{Map, Value as Json};

use crate::error::Result;
use crate::exec::{Context, StatementRun};
use crate::plan::Access;

/// One machine's counters for the object that its `name` stands for on all machines.
pub type Row = Map<String, Json>;

/// Every machine's rows, home's first. A sum that lacked a machine would be wrong, so all must be up.
pub async fn ask(run: &mut StatementRun<'_>, call: &str, context: &Context) -> Result<Vec<Row>> {
    let (all, mut rows) = (context.snapshot.map.machines(), Vec::new());
    run.open_transaction();
    run.enlist(all, Access::Reads, context).await?;
    let mut replies: Vec<_> = all.iter().zip(run.ask_each(all, &format!("SELECT {call}"), &[]).await?).collect();
    replies.sort_by_key(|(machine, _)| *machine != run.home());
    for (_, reply) in replies {
        rows.extend(serde_json::from_str::<Vec<Row>>(reply.text(0, 0).unwrap_or("[]"))?);
    }
    Ok(rows)
}

/// One row for each name, with the identifiers of the first.
pub fn summed(rows: Vec<Row>) -> Vec<Row> {
    let (mut totals, mut places) = (Vec::new(), HashMap::new());
    for row in rows {
        match places.get(&row["name"]) {
            Some(&at) => add(&mut totals[at], &row),
            None => {
                places.insert(row["name"].clone(), totals.len());
                totals.push(row);
            }
        }
    }
    totals
}

pub fn by_home_oid(rows: Vec<Row>) -> Json {
    let keyed = |mut row: Row| Some((row.remove("oid")?.as_str()?.to_owned(), Json::Object(row)));
    Json::Object(summed(rows).into_iter().filter_map(keyed).collect())
}

fn add(total: &mut Row, other: &Row) {
    let before = total.clone();
    let number = |row: &Row, key: &str| row.get(key).and_then(Json::as_f64).unwrap_or_default();
    // The mean and the mean square of the times of planning or of execution, over both rows.
    let moments = |kind: &str| {
        let count = if kind == "plan_time" { "plans" } else { "calls" };
        let parts = [&before, other].map(|row| {
            (number(row, count), number(row, &format!("mean_{kind}")), number(row, &format!("stddev_{kind}")))
        });
        let all = (parts[0].0 + parts[1].0).max(1.0);
        let mean = parts.iter().map(|(count, mean, _)| count * mean).sum::<f64>() / all;
        (
            mean,
            parts.iter().map(|(count, mean, deviation)| count * (mean * mean + deviation * deviation)).sum::<f64>()
                / all,
        )
    };
    for (key, own) in total.iter_mut().filter(|(key, _)| *key != "queryid") {
        let Some(theirs) = other.get(key).filter(|theirs| !theirs.is_null()) else { continue };
        let (Some(a), Some(b)) = (own.as_f64(), theirs.as_f64()) else {
            if own.is_null() || key.starts_with("last_") && theirs.as_str() > own.as_str() {
                own.clone_from(theirs);
            }
            continue;
        };
        *own = match (key.split_once('_'), own.as_i64().zip(theirs.as_i64())) {
            (Some(("min", _)), _) => a.min(b).into(),
            (Some(("max", _)), _) => a.max(b).into(),
            (Some(("mean", kind)), _) => moments(kind).0.into(),
            (Some(("stddev", kind)), _) => (moments(kind).1 - moments(kind).0.powi(2)).max(0.0).sqrt().into(),
            // A table that was never analyzed has -1 rows.
            _ if key == "reltuples" && a.min(b) < 0.0 => a.max(b).into(),
            (_, Some((a, b))) => a.saturating_add(b).into(),
            _ => (a + b).into(),
        };
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_kind_of_counter_is_combined_in_its_own_way() {
        let rows = json!([
            { "name": "q", "queryid": 7, "calls": 1, "min_exec_time": 1.0, "mean_exec_time": 1.0, "stddev_exec_time": 0.0, "last_vacuum": null, "reltuples": -1 },
            { "name": "q", "queryid": 8, "calls": 1, "min_exec_time": 3.0, "mean_exec_time": 3.0, "stddev_exec_time": 0.0, "last_vacuum": "2020", "reltuples": 5.0 },
        ]);
        let total = json!({
            "name": "q", "queryid": 7, "calls": 2, "min_exec_time": 1.0, "mean_exec_time": 2.0, "stddev_exec_time": 1.0, "last_vacuum": "2020", "reltuples": 5.0
        });
        assert_eq!(
            summed(serde_json::from_value(rows).unwrap()).into_iter().map(Json::Object).collect::<Vec<_>>(),
            [total]
        );
    }
}
