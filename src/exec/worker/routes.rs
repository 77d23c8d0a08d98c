//! Finding a statement's route: in the statement itself, by its text, by its shape, or by planning it.

use std::hash::Hash;
use std::rc::Rc;

use quick_cache::Equivalent;

use super::Worker;
use crate::error::{Error, Result, code};
use crate::exec::context::Context;
use crate::exec::statement::needs::Needs;
use crate::exec::statement::{Routed, Statement};
use crate::plan;
use crate::sql::text::Text;

/// A borrowed key of `Worker::texts`.
#[derive(Hash)]
struct TextIn<'a>(u64, &'a [u8]);

impl Equivalent<(u64, Box<[u8]>)> for TextIn<'_> {
    fn equivalent(&self, (context, sql): &(u64, Box<[u8]>)) -> bool {
        self.0 == *context && *self.1 == **sql
    }
}

pub fn several_commands() -> Error {
    Error::new(code::SYNTAX_ERROR, "cannot insert multiple commands into a prepared statement")
}

const MAX_KEPT_TEXT: usize = 4096;

impl Worker {
    pub fn route(&self, statement: &Statement, has_arguments: bool, context: &Context) -> Result<Routed> {
        if let Some((_, routed)) = statement.routed.borrow().as_ref().filter(|(id, _)| *id == context.id) {
            return Ok(routed.clone());
        }
        // With its values in parameters, the same text is likely to come again.
        let (sql, is_kept) = (&statement.sql, has_arguments && statement.sql.len() <= MAX_KEPT_TEXT);
        if is_kept
            && statement.digest.is_none()
            && let Some(routed) = self.texts.get(&TextIn(context.id, sql))
        {
            return Ok(statement.routed.borrow_mut().insert((context.id, Routed::clone(&routed))).1.clone());
        }
        let mut shape = self.shape.borrow_mut();
        shape.scan(context.id, sql, context.standard_strings);
        if shape.several {
            return Err(several_commands());
        }
        let literals = shape.literals.iter().copied().collect();
        let agrees = |(position, text): &(usize, Box<str>)| sql[shape.literals[*position].range()] == *text.as_bytes();
        let cached = self.routes.get(&shape.key[..]);
        let plan = match cached.filter(|plan| plan.0.structural_literals.iter().all(agrees)) {
            Some(plan) => plan,
            None => self.route_afresh(sql, &shape.key, context)?,
        };
        shape.shrink();
        let routed = Routed { plan, literals };
        *statement.routed.borrow_mut() = Some((context.id, routed.clone()));
        if is_kept && statement.digest.is_none() {
            // It keeps its plan alive after the cache of routes has dropped that.
            let size = sql.len() + size_of_val(&routed.literals[..]) + routed.plan.1.size;
            self.texts.insert((context.id, sql[..].into()), routed.clone(), size);
        }
        Ok(routed)
    }

    #[cold]
    fn route_afresh(&self, sql: &[u8], key: &[u8], context: &Context) -> Result<Rc<(plan::Route, Needs)>> {
        let text = Text::from_bytes(sql, context.standard_strings)?;
        let route = plan::route(&text, context.names(), self.config().limits.max_nesting_depth)?;
        let needs = Needs::of(&text, context.names(), &route);
        let size = needs.size;
        self.counters.plan_misses.increment(1);
        Ok(self.routes.insert(key.into(), (route, needs), size))
    }
}
