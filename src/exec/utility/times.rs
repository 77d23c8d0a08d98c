//! DDL that stores the time, which must be the transaction's on every machine.

use itertools::Itertools;

use crate::error::Result;
use crate::exec::effects::schema::join_all;
use crate::exec::query::relative::absolute_literals;
use crate::exec::query::stand_ins::share_time;
use crate::exec::{Context, StatementRun};
use crate::placement::schema::Relation;
use crate::sql::command::{object_kind, subject_table};
use crate::sql::quote;
use crate::sql::session::{clock_calls, replace};
use crate::sql::text::Text;

const WITH_EXPRESSIONS: &[&str] = &["table", "view", "recursive", "domain", "policy", "index", "trigger", "rule"];
const ENDS_DEFAULT: &[&str] =
    &["not", "null", "check", "unique", "primary", "references", "constraint", "generated", "collate", ","];

/// The statement with `'now'` and its kin written out, if it has any.
pub async fn with_absolute_times(
    run: &mut StatementRun<'_>,
    text: &Text<'_>,
    context: &Context,
) -> Result<Option<String>> {
    if !text.is_any(0, &["create", "alter"]) || !text.is_any(object_kind(text), WITH_EXPRESSIONS) {
        return Ok(None);
    }
    absolute_literals(run, text, None, run.only_home(), context).await
}

/// For an ALTER TABLE that fills or checks a column by the clock: one that does so with the stand-ins, and one that then gives
/// each new column its own default.
pub async fn filling_with_one_time(
    run: &mut StatementRun<'_>,
    text: &Text<'_>,
    table: &Relation,
    context: &Context,
) -> Result<Option<(String, Option<String>)>> {
    let (calls, mut filling, mut defaults) = (clock_calls(text, context.names()), Vec::new(), Vec::new());
    let mut column = None;
    for at in text.level(0) {
        if text.is(at, "add") {
            column = Some(text.skip(text.skip(at + 1, &["column"]), &["if not exists"]));
        }
        if text.is(at, "check") {
            let checked = calls.iter().filter(|(tokens, _)| (at..text.step(at + 1)).contains(&tokens.start));
            // In the form that the catalogs can show as it was given.
            filling.extend(checked.filter(|(_, call)| !call.starts_with("CAST")).cloned());
        }
        let is_new = |&own: &usize| text.name(own).is_some_and(|name| table.columns.iter().all(|own| own.name != name));
        let added =
            column.filter(|_| text.is(at, "default") && !text.follows(at, &["set", "by", "drop"])).filter(is_new);
        if added.is_none() && !(text.is(at, "using") && text.mentions("type")) {
            continue;
        }
        let ends = |&own: &usize| if added.is_some() { text.is_any(own, ENDS_DEFAULT) } else { text.is(own, ",") };
        let mut open_cases = 0;
        let is_outside_case = |&own: &usize| {
            open_cases += i32::from(text.is(own, "case")) - i32::from(text.is(own, "end"));
            open_cases == 0
        };
        let value = at + 1..text.level(at + 1).filter(is_outside_case).find(ends).unwrap_or(text.len());
        let before = filling.len();
        filling.extend(calls.iter().filter(|(tokens, _)| value.contains(&tokens.start)).cloned());
        let reset = added.map(|own| format!("ALTER {} SET DEFAULT {}", text.at(own), text.slice(value)));
        defaults.extend(reset.filter(|_| filling.len() > before));
    }
    if filling.is_empty() {
        return Ok(None);
    }
    share_time(run, run.only_home(), text.sql.as_bytes(), context).await?;
    let name = quote::qualified(&[&table.schema, &table.name]);
    let reset = (!defaults.is_empty()).then(|| format!("ALTER TABLE {name} {}", defaults.join(", ")));
    Ok(Some((replace(text, filling), reset)))
}

/// The same for each ALTER TABLE in a DO block. Gives the new statement, once all machines have the time.
pub async fn block_with_one_time(
    run: &mut StatementRun<'_>,
    text: &Text<'_>,
    code: &str,
    context: &Context,
) -> Result<Option<String>> {
    let (body, mut replacements) = (Text::new(code, text.standard_strings), Vec::new());
    for start in (0..body.len()).filter(|&at| body.after(at, "alter table").is_some()) {
        let tokens = start..(start..body.len()).find(|&at| body.is(at, ";")).unwrap_or(body.len());
        let own = Text::new(body.slice(tokens.clone()), text.standard_strings);
        if let Some(table) = subject_table(&own).and_then(|name| context.names().relation(&name))
            && let Some((filling, reset)) = filling_with_one_time(run, &own, table, context).await?
        {
            replacements.push((tokens, [filling].into_iter().chain(reset).join("; ")));
        }
    }
    let written = (0..text.len()).find(|&at| text.string(at).is_some_and(|own| own == code));
    let Some(at) = written.filter(|_| !replacements.is_empty()) else { return Ok(None) };
    let all = join_all(run, context).await?;
    run.send_time(all);
    Ok(Some(replace(text, vec![(at..at + 1, quote::literal(&replace(&body, replacements)))])))
}
