//! The little that must be read from DDL's text before it runs.

use crate::error::{Error, Result};
use crate::exec::context::Context;
use crate::placement::schema::Placement;
use crate::sql::command::subject_table;
use crate::sql::lex::Kind;
use crate::sql::names::Effect;
use crate::sql::text::Text;

/// Whether the value of an option such as INCREMENT starts here.
pub fn gives_number(text: &Text<'_>, at: usize) -> bool {
    text.kind(text.skip(text.skip(at, &["by"]), &["-", "+"])) == Some(Kind::Number)
}

/// For a statement that fills a temporary table or a materialized view, on home alone.
pub fn check_no_settings(text: &Text<'_>, context: &Context) -> Result<()> {
    let conduct = context.names().effects(text).conduct;
    if conduct.settings.is_empty() && conduct.sets_unnamed.is_none() {
        return Ok(());
    }
    Err(Error::refusal(
        "this statement's query changes a setting, which DDL would do on one machine alone",
        "Change the setting in a statement of its own.",
    ))
}

/// A function in DDL runs on each machine by itself, at once or whenever a policy or check is tested.
pub fn check_calls(text: &Text<'_>, context: &Context) -> Result<()> {
    let names = context.names();
    let refuse = |function: &str, cause: &str| {
        Err(Error::refusal(
            format!("function \"{function}\" {cause}, and here would see only one machine's rows"),
            "Let it read only reference tables, or fill a column with UPDATE. If in a policy or check it keeps to \
             its row's key, declare so with keyway.route_function.",
        ))
    };
    if text.after(0, "create materialized view").is_some() {
        return check_no_settings(text, context);
    }
    if let Some(at) = text.after(0, "create cast").and_then(|_| text.find(0, "with function")) {
        let functions = text.qualified_name(at + 2).map(|(name, _)| names.functions(&name)).unwrap_or_default();
        return match functions.into_iter().find(|own| names.effects_of_function(own).touches_sharded()) {
            Some(function) => Err(Error::refusal(
                format!("function \"{}\" may use sharded tables, and a cast runs it on any machine", function.name),
                "Let it read only reference tables.",
            )),
            None => Ok(()),
        };
    }
    let table = subject_table(text).and_then(|name| names.relation(&name));
    let is_spread = table.is_some_and(|table| matches!(table.placement, Placement::Sharded { .. }));
    // A default for later rows is checked with each write.
    let calls = (0..text.len())
        .filter(|&at| !text.follows(at, &[".", "references"]) && text.after(at.max(2) - 2, "set default") != Some(at));
    for (name, _) in calls.filter_map(|at| text.qualified_name(at)).filter(|(_, end)| text.is(*end, "(")) {
        for function in names.functions(&name).into_iter().filter(|own| own.source.is_some() || own.unread.is_some()) {
            let effects = names.effects_of_function(function);
            // A policy's code is observed whenever it runs, but not what DDL runs itself.
            let may_read_any =
                (effects.conduct.may_read_any.is_some() || function.reach.is_some()) && !text.is(1, "policy");
            if (effects.touches_sharded() || may_read_any) && !(is_spread && function.routine.rule.is_some()) {
                return refuse(&function.name, "may use sharded tables");
            }
            let sets = effects.conduct.sets_unnamed.is_some() || !effects.conduct.settings.is_empty();
            if sets && !text.is(1, "policy") {
                return Err(Error::refusal(
                    format!(
                        "function \"{}\" changes a setting, which DDL would do on each machine by itself",
                        function.name
                    ),
                    "Give the function a SET clause, or fill the column with UPDATE.",
                ));
            }
            if is_spread && effects.has(Effect::Plain) {
                return refuse(&function.name, "uses a plain table");
            }
        }
    }
    Ok(())
}
