//! Calls of functions, aggregates and window functions.

use std::ops::Range;

use sqlparser::ast;

use super::{Binder, ident, object_name, unsupported};
use crate::error::Result;
use crate::sql::names::Given;
use crate::sql::quote;
use crate::sql::text::Text;
use crate::sql::tree::{Call, Expr, Keyed, Kind, Template};
use crate::sql::walk::Node;
use crate::wire::oid::FIRST_USER;

fn label(arg: &ast::FunctionArg) -> Option<String> {
    match arg {
        ast::FunctionArg::Named { name, .. }
        | ast::FunctionArg::ExprNamed { name: ast::Expr::Identifier(name), .. } => Some(ident(name)),
        _ => None,
    }
}

impl Binder<'_> {
    /// A call in FROM.
    pub(super) fn plain_call(&mut self, name: &ast::ObjectName, args: &[ast::FunctionArg]) -> Result<Expr> {
        let (mut call, mut template) = self.open_call(name, false, args)?;
        template.text(")");
        // Here its rows are a table's, not extra rows of a select list.
        call.facts.returns_set = false;
        Ok(template.finish_call(call))
    }

    pub(super) fn call(&mut self, function: &ast::Function) -> Result<Expr> {
        let list = match &function.args {
            ast::FunctionArguments::List(list) => list,
            ast::FunctionArguments::Subquery(query) if object_name(&function.name) == ["array"] => {
                return Ok(Expr::template("ARRAY?", [Expr::leaf(Kind::Subquery(self.subquery(query)?))]));
            }
            _ => return Err(unsupported("a subquery as a call's whole argument list")),
        };
        let distinct = list.duplicate_treatment == Some(ast::DuplicateTreatment::Distinct);
        let (mut call, mut template) = self.open_call(&function.name, distinct, &list.args)?;
        for clause in &list.clauses {
            let ast::FunctionArgumentClause::OrderBy(keys) = clause else {
                return Err(unsupported("a clause other than ORDER BY among a call's arguments"));
            };
            self.order_by(&mut template, keys)?;
        }
        template.text(")");
        if !function.within_group.is_empty() {
            self.order_by(template.text(" WITHIN GROUP ("), &function.within_group)?;
            template.text(")");
        }
        call.ordered = !list.clauses.is_empty() || !function.within_group.is_empty();
        if let Some(filter) = &function.filter {
            call.filter = Some(template.args.len());
            template.text(" FILTER (WHERE ").arg(self.expr(filter)?).text(")");
        }
        if let Some(window) = &function.over {
            call.partition = Some(self.window(&mut template, window)?);
        }
        let has_clauses = call.distinct || call.ordered || call.filter.is_some() || call.partition.is_some();
        if call.facts.is_ambiguous && !has_clauses {
            self.unprintable(&format!("a call of \"{}\" that may or may not be an aggregate's", call.name));
        }
        let expr = template.finish_call(call);
        if let Some(bound) = self.inlined(&expr, false).filter(|_| !has_clauses) {
            return Ok(Expr::leaf(Kind::Subquery(Box::new(bound.query))));
        }
        if expr.is_aggregate() {
            // Such an aggregate groups the query that its columns come from.
            let (used, own) = (Node::Expr(&expr).free_rels(), self.scopes.last().map_or(&[][..], |scope| &scope.rels));
            if !used.is_empty() && !own.iter().any(|rel| used.contains(rel)) {
                return Err(unsupported("an aggregate over only the columns of an outer query"));
            }
        }
        Ok(expr)
    }

    /// `value.name`, where the value has no such field. Postgres reads it as `name(value)`, even for an aggregate.
    pub(super) fn as_field_call(&mut self, name: String, template: Template) -> Expr {
        let facts = self.names.facts(std::slice::from_ref(&name), &[Given::Unknown]);
        if !facts.aggregate && !facts.returns_set {
            return template.finish();
        }
        self.unprintable(&format!("the call of \"{name}\" that is written as a field"));
        template.finish_call(Call { name, facts, ..Call::default() })
    }

    /// A call up to the end of its arguments.
    fn open_call(
        &mut self,
        name: &ast::ObjectName,
        distinct: bool,
        args: &[ast::FunctionArg],
    ) -> Result<(Call, Template)> {
        let mut parts = object_name(name);
        let mut template = Template::default();
        for (index, part) in name.0.iter().filter_map(ast::ObjectNamePart::as_ident).enumerate() {
            let spelled = if part.quote_style.is_some() { quote::name(&part.value) } else { ident(part) };
            template.text(if index == 0 { "" } else { "." }).text(&spelled);
        }
        template.text(if distinct { "(DISTINCT " } else { "(" });
        for (index, arg) in args.iter().enumerate() {
            self.argument(template.text(if index == 0 { "" } else { ", " }), arg, parts == ["row"])?;
        }
        // Named arguments may come in any order.
        let is_plain = args.iter().all(|own| label(own).is_none());
        let is_overloaded = self.names.functions(&parts).iter().any(|own| own.schema != "pg_catalog");
        let given = |arg| if is_plain && is_overloaded { self.given(arg) } else { Given::Unknown };
        let facts = self.names.facts(&parts, &template.args.iter().map(given).collect::<Vec<_>>());
        let keyed =
            || Box::new(Keyed { name: parts.clone(), labels: args.iter().map(label).collect(), keys: Vec::new() });
        let (keyed, name) = (facts.sharded.then(keyed), parts.pop().unwrap_or_default());
        Ok((Call { name, facts, arguments: template.args.len(), distinct, keyed, ..Call::default() }, template))
    }

    fn given(&self, argument: &Expr) -> Given {
        let type_of = |column| self.shared.rels.column(column).type_oid;
        if let Kind::Column(column) = argument.kind {
            return type_of(column).map_or(Given::Unknown, Given::Exactly);
        }
        let is_user_type = |name: String| {
            let mut types = self.names.schema.user_types().filter_map(|own| own.name.split_once('.'));
            types.any(|(_, own)| quote::unquote_name(own) == name)
        };
        let may_be_users = Node::Expr(argument).any_expr(|part| match &part.kind {
            Kind::Column(column) => type_of(*column).is_none_or(|oid| oid >= FIRST_USER),
            Kind::Call(call) => !call.facts.builtin,
            Kind::Template(parts) => parts.iter().any(|sql| Text::new(sql, true).names().any(is_user_type)),
            Kind::WholeRow(_) | Kind::Subquery(_) => true,
            _ => false,
        });
        if may_be_users { Given::Unknown } else { Given::Builtin }
    }

    fn argument(&mut self, template: &mut Template, arg: &ast::FunctionArg, in_row: bool) -> Result<()> {
        use ast::{FunctionArg, FunctionArgExpr};
        let value = match arg {
            FunctionArg::Unnamed(value) => value,
            FunctionArg::Named { name, arg, .. }
            | FunctionArg::ExprNamed { name: ast::Expr::Identifier(name), arg, .. } => {
                template.text(&quote::name(&ident(name))).text(" => ");
                arg
            }
            FunctionArg::ExprNamed { .. } => return Err(unsupported("an argument that is named by an expression")),
        };
        match value {
            FunctionArgExpr::Expr(expr) => template.arg(self.expr(expr)?),
            FunctionArgExpr::Wildcard => template.text("*"),
            FunctionArgExpr::QualifiedWildcard(name) if in_row => {
                let unknown = || unsupported("ROW(table.*) over columns that Keyway doesn't know");
                template.list(self.all_columns(name).ok_or_else(unknown)?)
            }
            FunctionArgExpr::QualifiedWildcard(name) => template.arg(self.whole_row(name)),
            FunctionArgExpr::WildcardWithOptions(_) => return Err(unsupported("a * argument with options")),
        };
        Ok(())
    }

    fn order_by(&mut self, template: &mut Template, keys: &[ast::OrderByExpr]) -> Result<()> {
        for (index, key) in keys.iter().enumerate() {
            let sort = self.expr(&key.expr).map(|expr| self.sort(expr, &key.options))?;
            let suffix = sort.suffix();
            template.text(if index == 0 { " ORDER BY " } else { ", " }).arg(sort.expr).text(&suffix);
        }
        Ok(())
    }

    /// Writes the window out in full, and gives the operands that it partitions by.
    fn window(&mut self, template: &mut Template, window: &ast::WindowType) -> Result<Range<usize>> {
        let spec = self.whole_window(window)?;
        let (start, keys) = (template.args.len(), self.exprs(&spec.partition_by)?);
        template.text(if keys.is_empty() { " OVER (" } else { " OVER (PARTITION BY " }).list(keys);
        let partition = start..template.args.len();
        self.order_by(template, &spec.order_by)?;
        match spec.window_frame {
            Some(ast::WindowFrame { start_bound: ast::WindowFrameBound::Preceding(Some(hidden)), .. }) => {
                template.text(" ").arg(self.expr(&hidden)?);
            }
            Some(_) => return Err(unsupported("a ROWS, RANGE or GROUPS frame with a subquery in it")),
            None => {}
        }
        template.text(")");
        Ok(partition)
    }

    fn whole_window(&self, window: &ast::WindowType) -> Result<ast::WindowSpec> {
        let named = |name: &ast::Ident| ast::WindowSpec {
            window_name: Some(name.clone()),
            partition_by: Vec::new(),
            order_by: Vec::new(),
            window_frame: None,
        };
        let mut spec = match window {
            ast::WindowType::WindowSpec(spec) => spec.clone(),
            ast::WindowType::NamedWindow(name) => named(name),
        };
        // A definition can only build on earlier ones.
        for ast::NamedWindowDefinition(name, base) in self.scopes.last().iter().flat_map(|scope| &scope.windows).rev() {
            if spec.window_name.as_ref().is_some_and(|wanted| ident(wanted) == ident(name)) {
                let base = match base {
                    ast::NamedWindowExpr::WindowSpec(base) => base.clone(),
                    ast::NamedWindowExpr::NamedWindow(name) => named(name),
                };
                spec.window_name = base.window_name;
                spec.partition_by.extend(base.partition_by);
                spec.order_by.extend(base.order_by);
                spec.window_frame = spec.window_frame.or(base.window_frame);
            }
        }
        if spec.window_name.is_some() { Err(unsupported("an undefined window")) } else { Ok(spec) }
    }
}
