//! Finding a statement's route: in the statement itself, by its text, by its shape, or by planning it.

use std::hash::Hash;
use std::rc::Rc;

use quick_cache::Equivalent;

use super::Worker;
use crate::error::{Error, Result, code};
use crate::exec::aside::aside;
use crate::exec::context::Context;
use crate::exec::statement::batches::ReadBatches;
use crate::exec::statement::hot::HotShape;
use crate::exec::statement::needs::{Findings, Needs};
use crate::exec::statement::{Routed, Statement};
use crate::plan::{self, Route};
use crate::sql::lex::Lexer;
use crate::sql::shape::Shape;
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
/// Planning a text takes at least this many times as long as finding its shape.
const SHAPES_PER_PLAN: usize = 16;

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
        let plan = match self.cached_route(&shape, sql) {
            Some(plan) => plan,
            None => self.route_afresh(sql, &shape.key, context)?,
        };
        let routed = Routed { plan, literals };
        *statement.routed.borrow_mut() = Some((context.id, routed.clone()));
        if is_kept && statement.digest.is_none() {
            // It keeps its plan alive after the cache of routes has dropped that.
            let size = sql.len() + size_of_val(&routed.literals[..]) + routed.plan.1.size;
            self.texts.insert((context.id, sql[..].into()), routed.clone(), size);
        }
        Ok(routed)
    }

    /// The same for a long statement, while the thread serves others. Only one that `may_recur` keeps a copy.
    pub async fn route_long(&self, statement: &Statement, may_recur: bool, context: &Context) -> Result<Routed> {
        if let Some((_, routed)) = statement.routed.borrow().as_ref().filter(|(id, _)| *id == context.id) {
            return Ok(routed.clone());
        }
        let (sql, id, standard_strings) = (statement.sql.clone(), context.id, context.standard_strings);
        let shape = aside(sql.len() / SHAPES_PER_PLAN, move || {
            let literals = Lexer::new(&sql, standard_strings).filter(|token| token.is_literal()).count();
            let mut shape = Shape { literals: Vec::with_capacity(literals), ..Shape::default() };
            shape.scan(id, &sql, standard_strings);
            if shape.several { Err(several_commands()) } else { Ok(shape) }
        });
        let shape = shape.await?;
        let plan = match self.cached_route(&shape, &statement.sql) {
            Some(plan) => plan,
            None => {
                let (sql, own, depth) =
                    (statement.sql.clone(), context.clone(), self.config().limits.max_nesting_depth);
                let planned =
                    aside(sql.len(), move || plan_route(&Text::from_bytes(&sql, standard_strings)?, &own, depth));
                self.keep_route(shape.key.into(), planned.await?, None, context)
            }
        };
        let routed = Routed { plan, literals: shape.literals.into() };
        *statement.routed.borrow_mut() = may_recur.then(|| (context.id, routed.clone()));
        Ok(routed)
    }

    #[inline]
    fn cached_route(&self, shape: &Shape, sql: &[u8]) -> Option<Rc<(Route, Needs)>> {
        let agrees = |(position, text): &(usize, Box<str>)| sql[shape.literals[*position].range()] == *text.as_bytes();
        self.routes.get(&shape.key[..]).filter(|plan| plan.0.structural_literals.iter().all(agrees))
    }

    #[cold]
    fn route_afresh(&self, sql: &[u8], key: &[u8], context: &Context) -> Result<Rc<(Route, Needs)>> {
        let text = Text::from_bytes(sql, context.standard_strings)?;
        let planned = plan_route(&text, context, self.config().limits.max_nesting_depth)?;
        let hot = HotShape::of(&text, context.names(), &planned.0).filter(|_| planned.1.confinement.is_none());
        Ok(self.keep_route(key.into(), planned, hot, context))
    }

    fn keep_route(
        &self,
        key: Box<[u8]>,
        (route, findings): (Route, Findings),
        hot: Option<HotShape>,
        context: &Context,
    ) -> Rc<(Route, Needs)> {
        let (size, batches) = (findings.size, ReadBatches::of(&route, &context.snapshot.schema));
        self.counters.plan_misses.increment(1);
        self.routes.insert(key, (route, Needs { findings, batches, hot }), size)
    }
}

fn plan_route(text: &Text<'_>, context: &Context, max_depth: usize) -> Result<(Route, Findings)> {
    let mut route = plan::route(text, context.names(), max_depth)?;
    let mut findings = Findings::of(text, context.names(), &route);
    if let Some(column) = context.key_column.as_ref().filter(|_| route.effects.touches_sharded()) {
        let confinement =
            plan::confine(text, column, &route.effects, context.names(), max_depth, &mut route.structural_literals)?;
        findings.confinement = confinement.map(Box::new);
    }
    Ok((route, findings))
}
