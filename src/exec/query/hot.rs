//! Running a client's unprepared query as a statement that the machines keep prepared, which saves parsing and planning it.

use std::rc::Rc;

use memchr::memmem;

use crate::error::{Error, code, field};
use crate::exec::aside::LONG_STATEMENT;
use crate::exec::statement::Routed;
use crate::exec::statement::needs::Needs;
use crate::exec::{Call, Fetch, Statement, StatementRun};
use crate::plan::Route;
use crate::sql::command::Level;
use crate::txn::View;
use crate::wire::oid;
use crate::wire::request::{Arguments, Object};

/// One run of a shape that is being watched.
pub struct HotRun {
    /// Of the client's own statement.
    pub plan: Rc<(Route, Needs)>,
    pub prepared: Option<(Rc<Statement>, Arguments)>,
    /// Its transaction has done nothing yet, so it can be undone unnoticed.
    pub may_start_over: bool,
}

pub fn hot_run(run: &StatementRun<'_>, call: Call<'_>) -> Option<HotRun> {
    let Call { statement, arguments, describe, fetch, .. } = call;
    let count = arguments.map_or(0, Arguments::count);
    let is_whole = statement.digest.is_none() && fetch == Fetch::All && describe != Some(Object::Statement);
    if !(run.worker.auto_prepares.get()
        && is_whole
        && statement.declared.len() <= count
        && statement.described().is_none())
    {
        return None;
    }
    (statement.sql.len() <= LONG_STATEMENT).then_some(())?;
    let context = run.env.context.as_ref().filter(|own| run.is_current(own) && !own.private)?;
    let Routed { plan, literals } = run.worker.route(statement, count > 0, context).ok()?;
    let hot = plan.1.hot.as_ref()?;
    let may_start_over = run.txn.used().is_empty() && run.txn.current.view == View::Separate;
    // A comment is there to be seen on the machine, and a `$` may be a parameter that wasn't given.
    let has = |mark: &[u8]| memmem::find(&statement.sql, mark).is_some();
    let is_marked = memchr::memchr3(b'/', b'-', b'$', &statement.sql).is_some()
        && (has(b"/*") || has(b"--") || count == 0 && has(b"$"));
    let has_types = statement.declared.len() == count && !statement.declared.contains(&oid::UNSPECIFIED);
    if is_marked || hot.gives_rows && !may_start_over || !has_types && !hot.may_infer {
        return None;
    }
    let machines = |statement: &Statement, arguments: &Arguments| {
        let Routed { plan, literals } = run.worker.route(statement, false, context).ok()?;
        Some(plan.0.machines(&statement.values(&literals, arguments, None, context), &context.snapshot.map))
    };
    let routes_alike = |new: &Statement, lifted: &Arguments| {
        machines(new, lifted) == machines(statement, arguments.unwrap_or(&Arguments::default()))
    };
    let prepared = hot.prepared_form(call, &literals, context.standard_strings, routes_alike);
    // An older snapshot would hide DDL from the check of its types.
    let prepared = prepared.filter(|(own, _)| !own.infers_types || run.level(context) < Level::RepeatableRead);
    Some(HotRun { plan, prepared, may_start_over })
}

/// Whether the client's own text might fare otherwise, or would have the error point to another place.
pub fn may_come_from_preparing(error: &Error) -> bool {
    error.get(field::ROUTINE) == Some("RevalidateCachedQuery")
        || error.code() == code::UNKNOWN_STATEMENT
        || error.get(field::POSITION).is_some()
        // A string that its type rejects.
        || error.code().starts_with("22") && error.get(field::CONTEXT).is_some()
}
