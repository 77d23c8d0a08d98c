//! Expressions.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use sqlparser::ast::{self, VisitMut};

use super::{Binder, bare, hidden, ident, object_name, unsupported};
use crate::error::Result;
use crate::placement::KeyKind;
use crate::sql::constant::{Cast, Constant, Origin};
use crate::sql::hide::{self, MARK};
use crate::sql::lex::Kind as Lexed;
use crate::sql::lists::{Constants, items, long_list};
use crate::sql::quote;
use crate::sql::tree::{Expr, Kind, Query, Template};
use crate::wire::oid;

/// Stands around an operand's number in a printed expression.
pub(super) const HOLE: char = '\u{2}';

/// Swaps an expression's direct operands for holes.
#[derive(Default)]
struct Operands {
    depth: usize,
    taken: Vec<ast::Expr>,
}

impl ast::VisitorMut for Operands {
    type Break = ();

    fn pre_visit_expr(&mut self, expr: &mut ast::Expr) -> ControlFlow<()> {
        self.depth += 1;
        if self.depth == 2 {
            let hole = ast::Expr::Identifier(ast::Ident::new(format!("{HOLE}{}{HOLE}", self.taken.len())));
            self.taken.push(std::mem::replace(expr, hole));
        }
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, _: &mut ast::Expr) -> ControlFlow<()> {
        self.depth -= 1;
        ControlFlow::Continue(())
    }
}

fn last_field(chain: &[ast::AccessExpr]) -> Option<&ast::Expr> {
    chain.iter().rev().find_map(|access| if let ast::AccessExpr::Dot(field) = access { Some(field) } else { None })
}

/// Whether it is `(value).*`.
pub(super) fn expands_fields(expr: &ast::Expr) -> bool {
    let ast::Expr::CompoundFieldAccess { access_chain, .. } = expr else { return false };
    matches!(last_field(access_chain), Some(ast::Expr::Identifier(name)) if name.value == "*" && name.quote_style.is_none())
}

fn negated_if(negated: bool, expr: Expr) -> Expr {
    if negated { Expr::template("(NOT ?)", [expr]) } else { expr }
}

/// The name that Postgres gives a column that is only a cast.
fn canonical_type_name(name: &str, varying: bool, zoned: bool) -> &str {
    match name {
        "character" | "char" | "nchar" | "national" if varying => "varchar",
        "character" | "char" | "nchar" | "national" => "bpchar",
        "bit" if varying => "varbit",
        "timestamp" if zoned => "timestamptz",
        "time" if zoned => "timetz",
        "int" | "integer" => "int4",
        "bigint" => "int8",
        "smallint" => "int2",
        "boolean" => "bool",
        "decimal" => "numeric",
        "real" => "float4",
        "double" | "float" => "float8",
        other => other,
    }
}

impl Binder<'_> {
    pub(super) fn optional(&mut self, expr: Option<&ast::Expr>) -> Result<Option<Expr>> {
        expr.map(|expr| self.expr(expr)).transpose()
    }

    pub(super) fn exprs(&mut self, exprs: &[ast::Expr]) -> Result<Vec<Expr>> {
        exprs.iter().map(|expr| self.expr(expr)).collect()
    }

    pub(super) fn conjuncts(&mut self, condition: Option<&ast::Expr>) -> Result<Vec<Expr>> {
        Ok(self.optional(condition)?.map(Expr::into_conjuncts).unwrap_or_default())
    }

    pub(super) fn subquery(&mut self, query: &ast::Query) -> Result<Box<Query>> {
        let bound = self.query(query)?;
        self.shared.subquery_name = bound.columns.into_iter().next().map(|column| column.name);
        Ok(Box::new(bound.query))
    }

    pub(super) fn expr(&mut self, expr: &ast::Expr) -> Result<Expr> {
        use ast::{BinaryOperator as Operator, Expr as E};
        Ok(match bare(expr) {
            E::Identifier(name) => self.column(&[ident(name)]),
            E::CompoundIdentifier(parts) => self.column(&parts.iter().map(ident).collect::<Vec<_>>()),
            E::CompoundFieldAccess { root, access_chain } => self.access(root, access_chain)?,
            E::QualifiedWildcard(name, _) => self.whole_row(name),
            E::Value(value) => self.value(&value.value),
            chain @ E::BinaryOp { op: op @ (Operator::And | Operator::Or), .. } => self.connective(chain, op)?,
            E::BinaryOp { left, op: Operator::Eq, right } => {
                let sides = vec![self.expr(left)?, self.expr(right)?];
                // Under `transform_null_equals` this is IS NULL.
                match sides.contains(&Expr::of(Origin::Null)) {
                    true => Expr::template("(? = ?)", sides),
                    false => Expr::new(Kind::Equals, sides),
                }
            }
            E::BinaryOp { left, op, right } => self.binary(left, op, right)?,
            E::UnaryOp { op, expr: operand } => self.unary(*op, operand)?,
            E::In { expr, target: ast::InTarget::List(list), negated, .. } => {
                let args = std::iter::once(&**expr).chain(list).map(|expr| self.expr(expr)).collect::<Result<_>>()?;
                negated_if(*negated, Expr::new(Kind::In, args))
            }
            E::In { expr, target: ast::InTarget::Subquery(query), negated, .. } => {
                negated_if(*negated, Expr::new(Kind::InQuery(self.subquery(query)?), vec![self.expr(expr)?]))
            }
            E::AnyOp { left, compare_op: Operator::Eq, right, .. } => match bare(right) {
                E::Subquery(query) => Expr::new(Kind::InQuery(self.subquery(query)?), vec![self.expr(left)?]),
                _ => Expr::new(Kind::EqualsAny, vec![self.expr(left)?, self.expr(right)?]),
            },
            E::Exists { subquery, negated } => negated_if(*negated, Expr::leaf(Kind::Exists(self.subquery(subquery)?))),
            E::Subquery(query) => Expr::leaf(Kind::Subquery(self.subquery(query)?)),
            E::Tuple(members) if members.len() > 1 => Expr::new(Kind::Row, self.exprs(members)?),
            E::Array(array) => Expr::new(Kind::Array, self.exprs(&array.elem)?),
            E::Cast { expr, data_type, .. } => {
                let operand = self.expr(expr)?;
                self.cast(operand, self.type_tokens(data_type)?)
            }
            E::Function(function) => self.call(function)?,
            E::In { .. } => return Err(unsupported("IN without a list or a subquery")),
            E::Wildcard(_) => return Err(unsupported("* as an operand")),
            E::Lambda(_) => return Err(unsupported("a lambda with ->")),
            E::Interval(_) => return Err(unsupported("INTERVAL before anything but a plain string")),
            E::TypedString(_) => return Err(unsupported("a type's name before anything but a plain string")),
            E::JsonAccess { .. } => return Err(unsupported("a JSON path after a colon")),
            other => self.generic(other)?,
        })
    }

    pub(super) fn whole_row(&mut self, name: &ast::ObjectName) -> Expr {
        let rel = self.visible_table(&object_name(name)).and_then(|table| table.rel);
        rel.map(|rel| self.row_of(rel)).unwrap_or_else(|| {
            self.unprintable("the whole row of a join");
            Expr::sql("*")
        })
    }

    /// Walks down the chain in a loop: generated conditions can be very long.
    fn connective(&mut self, mut chain: &ast::Expr, wanted: &ast::BinaryOperator) -> Result<Expr> {
        let mut operands = Vec::new();
        while let ast::Expr::BinaryOp { left, op, right } = bare(chain)
            && op == wanted
        {
            operands.push(&**right);
            chain = left;
        }
        operands.push(chain);
        let args = operands.into_iter().rev().map(|operand| self.expr(operand)).collect::<Result<_>>()?;
        Ok(Expr::new(if *wanted == ast::BinaryOperator::And { Kind::And } else { Kind::Or }, args))
    }

    /// Adds an operand to a template, in parentheses if the client wrote them.
    pub(super) fn operand(&mut self, template: &mut Template, operand: &ast::Expr) -> Result<()> {
        let [open, close] = if matches!(operand, ast::Expr::Nested(_)) { ["(", ")"] } else { ["", ""] };
        template.text(open).arg(self.expr(operand)?).text(close);
        Ok(())
    }

    fn binary(&mut self, left: &ast::Expr, op: &ast::BinaryOperator, right: &ast::Expr) -> Result<Expr> {
        let mut template = Template::default();
        self.operand(&mut template, left)?;
        self.restore(template.text(" "), &op.to_string());
        self.operand(template.text(" "), right)?;
        Ok(template.finish())
    }

    fn unary(&mut self, op: ast::UnaryOperator, operand: &ast::Expr) -> Result<Expr> {
        use ast::UnaryOperator::{Minus, Plus};
        let mut template = Template::default();
        // sqlparser reads `-a ^ b` as `-(a ^ b)`, and Postgres as `(-a) ^ b`.
        if let (Minus | Plus, ast::Expr::BinaryOp { left, op: power, right }) = (op, operand)
            && power.to_string() == "^"
        {
            template.arg(self.unary(op, left)?).text(" ^ ");
            self.operand(&mut template, right)?;
            return Ok(template.finish());
        }
        self.operand(template.text(&format!("{op} ")), operand)?;
        let negates_constant = op == Minus && template.args[0].constant().is_some();
        Ok(if negates_constant { Expr::new(Kind::Negate, template.args) } else { template.finish() })
    }

    /// Any other expression, by way of sqlparser's printer, which sees none of its operands.
    fn generic(&mut self, expr: &ast::Expr) -> Result<Expr> {
        let (mut shell, mut operands) = (expr.clone(), Operands::default());
        let _ = shell.visit(&mut operands);
        let mut template = Template::default();
        for (index, part) in shell.to_string().split(HOLE).enumerate() {
            match part.parse().ok().and_then(|hole: usize| operands.taken.get(hole)) {
                Some(operand) if index % 2 == 1 => self.operand(&mut template, operand)?,
                _ => self.restore(&mut template, part),
            }
        }
        Ok(template.finish())
    }

    /// Adds printed text, with the client's own in place of each marker.
    fn restore(&self, template: &mut Template, printed: &str) {
        for (index, part) in printed.split(MARK).enumerate() {
            match hide::hidden_range(&format!("{MARK}{part}{MARK}")) {
                Some(tokens) if index % 2 == 1 => template.verbatim(self.text, tokens),
                _ => _ = template.text(part),
            }
        }
    }

    fn access(&mut self, root: &ast::Expr, mut chain: &[ast::AccessExpr]) -> Result<Expr> {
        use ast::{AccessExpr, Subscript};
        let mut parts: Vec<String> = match root {
            ast::Expr::Identifier(name) => vec![ident(name)],
            ast::Expr::CompoundIdentifier(names) => names.iter().map(ident).collect(),
            _ => Vec::new(),
        };
        while let ([_, ..], [AccessExpr::Dot(ast::Expr::Identifier(name)), rest @ ..]) = (&parts[..], chain) {
            parts.push(ident(name));
            chain = rest;
        }
        let mut template = Template::default();
        template.text("(").arg(if parts.is_empty() { self.expr(root)? } else { self.column(&parts) }).text(")");
        for access in chain {
            match access {
                AccessExpr::Dot(ast::Expr::Identifier(name)) => {
                    template.text(".").text(&quote::name(&ident(name)));
                }
                AccessExpr::Subscript(Subscript::Index { index }) => {
                    template.text("[").arg(self.expr(index)?).text("]");
                }
                AccessExpr::Subscript(Subscript::Slice { lower_bound, upper_bound, stride: None }) => {
                    for (before, bound) in [("[", lower_bound), (":", upper_bound)] {
                        template.text(before);
                        bound.iter().try_for_each(|bound| self.operand(&mut template, bound))?;
                    }
                    template.text("]");
                }
                AccessExpr::Subscript(_) => return Err(unsupported("an array slice with a step")),
                AccessExpr::Dot(_) => return Err(unsupported("a dot before anything but a field's name")),
            }
        }
        let has_no_field = |name: &str| match template.args[0].kind {
            Kind::WholeRow(rel) => self.shared.rels.0[rel].columns.iter().all(|own| own.name != name),
            Kind::Column(own) => self.shared.rels.column(own).type_oid.is_some_and(|oid| oid < oid::FIRST_USER),
            _ => false,
        };
        match chain {
            [AccessExpr::Dot(ast::Expr::Identifier(name))] if has_no_field(&ident(name)) => {
                Ok(self.as_field_call(ident(name), template))
            }
            _ => Ok(template.finish()),
        }
    }

    fn value(&mut self, value: &ast::Value) -> Expr {
        let tokens = match value {
            ast::Value::Null => return Expr::of(Origin::Null),
            ast::Value::Placeholder(marker) => hide::hidden_range(marker).unwrap_or_default(),
            other => return Expr::sql(other.to_string()),
        };
        let (text, first, last) = (self.text, tokens.start, tokens.end.saturating_sub(1));
        if tokens.len() > 3
            && let Some((_, cast)) = long_list(text, first).filter(|(list, _)| *list == tokens)
        {
            return self.constants(tokens, cast);
        }
        if tokens.len() > 2 && text.is_any(first, hide::SPECIAL_FORMS) && text.is(last, ")") {
            self.unprintable(&format!("the syntax of {}", text.at(first)));
        }
        match (tokens.len(), text.kind(first)) {
            (1, Some(Lexed::Number | Lexed::String)) => self.literal(first),
            (1, Some(Lexed::Parameter)) => Expr::verbatim(text, tokens).args.remove(0),
            (1, _) if text.is(first, "default") => Expr::leaf(Kind::Default),
            (2.., _) if text.kind(last) == Some(Lexed::String) && self.key_type(first..last).is_some() => {
                self.cast(self.literal(last), first..last)
            }
            _ => Expr::verbatim(text, tokens),
        }
    }

    fn constants(&self, tokens: Range<usize>, type_token: Option<usize>) -> Expr {
        let like =
            Constant { cast: type_token.and_then(|at| self.key_type(at..at + 1)), ..Constant::new(Origin::Null) };
        let may_be_keys = like.cast.is_some() == type_token.is_some();
        let members = Constants::of(self.text, &self.literals_before, items(self.text, tokens.start), like);
        let written = Expr::verbatim(self.text, tokens);
        match members.filter(|_| may_be_keys) {
            Some(members) => Expr::new(Kind::Constants(Arc::new(members)), vec![written]),
            None => written,
        }
    }

    fn literal(&self, at: usize) -> Expr {
        let position = (self.view_depth == 0).then(|| self.literals_before[at] as usize);
        // A view's strings must read the same under the session's own rules for backslashes.
        let requoted = self.text.string(at).filter(|_| position.is_none()).map(|string| quote::literal(&string));
        Expr::of(Origin::Literal { text: requoted.as_deref().unwrap_or(self.text.at(at)).into(), position })
    }

    pub(super) fn type_tokens(&self, data_type: &ast::DataType) -> Result<Range<usize>> {
        let tokens = if let ast::DataType::Custom(name, _) = data_type { hidden(name) } else { None };
        tokens.ok_or_else(|| unsupported("a type that isn't written as a name with modifiers and brackets"))
    }

    /// A type with a length is not one: a cast to it can change the value.
    fn key_type(&self, tokens: Range<usize>) -> Option<Cast> {
        let text = self.text;
        let start = text.skip(tokens.start, &["pg_catalog ."]);
        let kinds: [(&[&str], KeyKind); 6] = [
            (&["smallint", "int", "integer", "bigint", "int2", "int4", "int8"], KeyKind::Integer),
            (&["text", "varchar", "character varying"], KeyKind::Text),
            (&["uuid"], KeyKind::Uuid),
            (&["date"], KeyKind::Date),
            (&["timestamptz", "timestamp with time zone"], KeyKind::Timestamptz),
            (&["timestamp without time zone", "timestamp"], KeyKind::Timestamp),
        ];
        let (end, kind) = kinds.into_iter().find_map(|(names, kind)| Some((text.after_any(start, names)?, kind)))?;
        let array = end < tokens.end;
        (!array || text.after(end, "[ ]") == Some(tokens.end)).then_some(Cast { kind, array })
    }

    fn cast(&self, operand: Expr, type_tokens: Range<usize>) -> Expr {
        let mut type_name = Template::default();
        type_name.verbatim(self.text, type_tokens.clone());
        let type_name = type_name.parts.concat();
        let kind = match self.key_type(type_tokens) {
            Some(cast) => Kind::Cast(cast, type_name),
            None => Kind::Template(vec!["CAST(".to_owned(), format!(" AS {type_name})")]),
        };
        Expr::new(kind, vec![operand])
    }

    /// The name that Postgres gives a select-list item with no alias, which has just been bound.
    pub(super) fn output_name(&self, expr: &ast::Expr) -> String {
        use ast::Expr as E;
        self.strong_name(expr).unwrap_or_else(|| match bare(expr) {
            E::Case { .. } => "case".to_owned(),
            E::Cast { data_type, .. } => {
                let tokens = self.type_tokens(data_type).unwrap_or_default();
                let name = self.text.qualified_name(tokens.start).and_then(|(mut parts, _)| parts.pop());
                let has = |word: &str| tokens.clone().any(|at| self.text.is(at, word));
                canonical_type_name(&name.unwrap_or_default(), has("varying"), has("with")).to_owned()
            }
            _ => "?column?".to_owned(),
        })
    }

    fn strong_name(&self, expr: &ast::Expr) -> Option<String> {
        use ast::Expr as E;
        let fixed = |name: &str| Some(name.to_owned());
        match bare(expr) {
            E::Identifier(name) => Some(ident(name)),
            E::CompoundIdentifier(parts) => parts.last().map(ident),
            E::CompoundFieldAccess { root, access_chain } => self.strong_name(last_field(access_chain).unwrap_or(root)),
            E::Function(function) => object_name(&function.name).pop(),
            E::Cast { expr, .. } | E::Collate { expr, .. } | E::Case { else_result: Some(expr), .. } => {
                self.strong_name(expr)
            }
            E::Subquery(_) => self.shared.subquery_name.clone(),
            E::Value(ast::ValueWithSpan { value: ast::Value::Placeholder(marker), .. }) => {
                self.text.name(hide::hidden_range(marker)?.next()?)
            }
            E::Exists { negated: false, .. } => fixed("exists"),
            E::Array(_) => fixed("array"),
            E::Tuple(_) => fixed("row"),
            E::Extract { .. } => fixed("extract"),
            E::Substring { .. } => fixed("substring"),
            E::Position { .. } => fixed("position"),
            E::Overlay { .. } => fixed("overlay"),
            E::AtTimeZone { .. } => fixed("timezone"),
            E::Trim { trim_where: Some(ast::TrimWhereField::Leading), .. } => fixed("ltrim"),
            E::Trim { trim_where: Some(ast::TrimWhereField::Trailing), .. } => fixed("rtrim"),
            E::Trim { .. } => fixed("btrim"),
            _ => None,
        }
    }
}
