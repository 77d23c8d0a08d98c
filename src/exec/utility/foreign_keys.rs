//! ALTER TABLE and the foreign keys that span machines.
//!
//! Postgres checks a foreign key against each machine's own rows, so one that spans machines seems violated. It is then
//! added unchecked, and its rows are checked as new ones would be.

use std::ops::Range;

use crate::error::{Error, Result, code, field};
use crate::exec::effects::foreign_keys::finish_referring;
use crate::exec::effects::schema::reconcile;
use crate::exec::{Context, StatementRun};
use crate::placement::schema::{Placement, Relation};
use crate::sql::extent::Extent;
use crate::sql::quote;
use crate::sql::text::Text;
use crate::wire::request::Value;
use crate::wire::response::Tag;

const SAVEPOINT: &str = "SAVEPOINT \"keyway: foreign key\"";

/// An ALTER TABLE in a form that checks no foreign key.
#[derive(Default)]
struct Unchecked {
    actions: Vec<String>,
    /// The constraints that it was to validate.
    validated: Vec<String>,
    adds: bool,
}

impl Unchecked {
    /// Gives nothing if it neither adds nor validates one, or has one that is meant to stay NOT VALID.
    fn of(text: &Text<'_>, start: usize) -> Option<Self> {
        let (mut own, mut start) = (Self::default(), start);
        for end in text.level(start).filter(|&at| text.is(at, ",")).chain([text.len()]) {
            match text.after(start, "validate constraint") {
                Some(name) => own.validated.extend(text.name(name)),
                None => {
                    let unchecked = unchecked_action(text, start..end);
                    own.adds |= unchecked.is_some();
                    own.actions.push(unchecked.unwrap_or_else(|| text.slice(start..end).to_owned()));
                }
            }
            start = end + 1;
        }
        (own.adds || !own.validated.is_empty()).then_some(own).filter(|_| text.find(0, "not valid").is_none())
    }
}

fn unchecked_action(text: &Text<'_>, action: Range<usize>) -> Option<String> {
    let find = |phrase| text.find(action.start, phrase).filter(|at| action.contains(at));
    let references = find("references")?;
    if find("foreign key").is_some() {
        return Some(format!("{} NOT VALID", text.slice(action)));
    }
    // A column's own clause has no NOT VALID, so it becomes the table's.
    let column = text.skip(text.skip(find("add")? + 1, &["column"]), &["if not exists"]);
    let start = references.checked_sub(2).filter(|&at| text.is(at, "constraint")).unwrap_or(references);
    let starts_another = |&at: &usize| {
        text.is_any(at, &["constraint", "check", "unique", "primary", "collate", "generated", "references"])
            || text.is_any(at, &["null", "default"]) && !text.follows(at, &["set"])
            || text.after(at, "not null").is_some()
    };
    let end =
        text.level(references + 2).take_while(|at| action.contains(at)).find(starts_another).unwrap_or(action.end);
    let part = |range: Range<usize>| if range.is_empty() { "" } else { text.slice(range) };
    let (before, name, clause, after) =
        (part(action.start..start), part(start..references), part(references..end), part(end..action.end));
    Some(format!("{before} {after}, ADD {name} FOREIGN KEY ({}) {clause} NOT VALID", text.at(column)))
}

/// Runs any ALTER TABLE on all machines.
pub async fn alter_with_foreign_keys(
    run: &mut StatementRun<'_>,
    text: &Text<'_>,
    name: &[String],
    context: &Context,
) -> Result<Tag> {
    let (all, table) = (context.snapshot.map.machines(), context.names().relation(name));
    if table.is_some_and(|own| !own.remote_references.is_empty()) && text.find(0, "disable trigger all").is_some() {
        return Err(Error::refusal(
            "DISABLE TRIGGER ALL can't turn off a foreign key that spans machines",
            "Use SET session_replication_role = replica.",
        ));
    }
    let head = text
        .qualified_name(text.skip(text.skip(2, &["if exists"]), &["only"]))
        .map_or(0, |(_, end)| text.skip(end, &["*"]));
    let Some(unchecked) = Unchecked::of(text, head) else {
        let reply = run.lead_then_follow(all, text.sql).await;
        return reply
            .map(|own| own.tag)
            .map_err(|error| doubt_violation(error, text, table.map(|own| &**own), context));
    };
    run.follow(all, SAVEPOINT, &[]).await?;
    let violation = match run.lead_then_follow(all, text.sql).await {
        Ok(reply) => return run.follow(all, &format!("RELEASE {SAVEPOINT}"), &[]).await.map(|()| reply.tag),
        Err(error) if error.code() == code::FOREIGN_KEY_VIOLATION => error,
        Err(error) => return Err(error),
    };
    run.txn.quiesce().await;
    run.follow(all, &format!("ROLLBACK TO {SAVEPOINT}"), &[]).await?;
    run.follow(all, &format!("RELEASE {SAVEPOINT}"), &[]).await?;
    let (relation, validated) = (quote::qualified(name), quote::text_array(&unchecked.validated));
    let others = format!(
        "SELECT ARRAY(SELECT pg_catalog.unnest(keyway.unvalidated_references($1)) EXCEPT SELECT pg_catalog.unnest({validated}))"
    );
    let spared = run.ask(run.home(), &others, &[Value::text(&relation)]).await?;
    if !unchecked.actions.is_empty() {
        let sql = format!("{} {}", text.slice(0..head), unchecked.actions.join(", "));
        run.follow(all, &sql, &[])
            .await
            .map_err(|_| doubt_violation(violation, text, table.map(|own| &**own), context))?;
    }
    reconcile(run, &Extent::of(text), context).await?;
    let arguments = [Value::text(&relation), Value::text(spared.text(0, 0).unwrap_or("{}"))];
    run.follow(all, "SELECT keyway.validate_references($1, $2)", &arguments)
        .await
        .map_err(|error| error.without(field::CONTEXT))?;
    run.referring = Some(all);
    finish_referring(run, context).await.map(|()| Tag::new("ALTER TABLE"))
}

/// A violation is real only if the two rows would have been on one machine.
fn doubt_violation(error: Error, text: &Text<'_>, table: Option<&Relation>, context: &Context) -> Error {
    let name = error.get(field::CONSTRAINT).unwrap_or_default();
    let targets = (0..text.len()).filter(|&at| text.is(at, "references"));
    let mut targets = targets.filter_map(|at| context.names().relation(&text.qualified_name(at + 1)?.0));
    let may_span = table.is_none_or(|table| {
        table.remote_references.iter().any(|own| own == name) || targets.any(|target| may_span(text, table, target))
    });
    if error.code() != code::FOREIGN_KEY_VIOLATION || !may_span {
        return error;
    }
    Error::refusal(
        format!("this statement would check foreign key \"{name}\" against each machine's own rows"),
        "Add the foreign key in a statement of its own, after this one. A partitioned table must get it while it is empty.",
    )
    .detail(error.message())
}

fn may_span(text: &Text<'_>, source: &Relation, target: &Relation) -> bool {
    match (source.key(), target.key()) {
        (Some((key, scheme)), Some((_, theirs))) => {
            scheme != theirs || !key.iter().all(|&at| text.names().any(|own| own == source.columns[at].name))
        }
        (None, None) => false,
        _ => target.placement != Placement::Reference,
    }
}
