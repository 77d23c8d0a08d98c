//! Expressions.

use std::ops::Range;
use std::sync::Arc;

use super::{ColumnRef, Query, RelId};
use crate::placement::KeyKind;
use crate::sql::constant::{Cast, Constant, Origin};
use crate::sql::lex::Kind as Lexed;
use crate::sql::lists::Constants;
use crate::sql::names::Facts;
use crate::sql::text::Text;

#[derive(Clone, Debug, PartialEq)]
pub struct Expr {
    pub kind: Kind,
    pub args: Vec<Expr>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    Column(ColumnRef),
    WholeRow(RelId),
    /// An item of the select list, in ORDER BY, GROUP BY or DISTINCT ON.
    Output(usize),
    Constant(Box<Constant>),
    /// All the members of a long list in IN or ARRAY. The operand is their text.
    Constants(Arc<Constants>),
    Default,
    /// In RETURNING, the operand, which is a column of the target, as it was before the write or is after it.
    Version {
        is_old: bool,
    },
    And,
    Or,
    Equals,
    /// The first operand is among the others.
    In,
    /// `= ANY (array)`.
    EqualsAny,
    Row,
    Array,
    /// A cast to a type that a key may have.
    Cast(Cast, String),
    Negate,
    /// The first operand in the type common to both, which are keys of one kind: a column of USING.
    Common,
    Call(Box<Call>),
    Subquery(Box<Query>),
    Exists(Box<Query>),
    /// The operand is among the query's rows.
    InQuery(Box<Query>),
    /// ROLLUP, CUBE or GROUPING SETS, as a template.
    Sets(Vec<String>),
    /// Text before, between and after the operands.
    Template(Vec<String>),
    /// The operand, cast to the type that a step gives one of its columns.
    CastLike {
        step: usize,
        column: usize,
    },
}

/// A function call. Its operands are its arguments, then all the expressions in its clauses.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Call {
    pub name: String,
    pub facts: Facts,
    pub template: Vec<String>,
    pub arguments: usize,
    pub distinct: bool,
    /// It has ORDER BY or WITHIN GROUP.
    pub ordered: bool,
    pub filter: Option<usize>,
    /// With OVER, the operands that it partitions by.
    pub partition: Option<Range<usize>>,
    /// Set when the function may use sharded tables.
    pub keyed: Option<Box<Keyed>>,
}

/// A call that must run on the machine of the keys among its arguments.
#[derive(Clone, Debug, PartialEq)]
pub struct Keyed {
    pub name: Vec<String>,
    /// For each argument, its name if it is passed by one.
    pub labels: Vec<Option<String>>,
    /// Which of them are keys. The planner finds that out, and until then the call can run nowhere.
    pub keys: Vec<(usize, KeyKind)>,
}

impl Expr {
    pub fn new(kind: Kind, args: Vec<Expr>) -> Self {
        Self { kind, args }
    }

    pub fn leaf(kind: Kind) -> Self {
        Self::new(kind, Vec::new())
    }

    pub fn column(rel: RelId, index: usize) -> Self {
        Self::leaf(Kind::Column(ColumnRef { rel, index }))
    }

    pub fn columns(rel: RelId, indexes: impl IntoIterator<Item = usize>) -> Vec<Self> {
        indexes.into_iter().map(|index| Self::column(rel, index)).collect()
    }

    pub fn equals(left: Self, right: Self) -> Self {
        Self::new(Kind::Equals, vec![left, right])
    }

    pub fn of(origin: Origin) -> Self {
        Self::leaf(Kind::Constant(Box::new(Constant::new(origin))))
    }

    pub fn sql(text: impl Into<String>) -> Self {
        Self::leaf(Kind::Template(vec![text.into()]))
    }

    /// An expression from our own SQL, with a `?` for each operand.
    pub fn template(pattern: &str, args: impl Into<Vec<Expr>>) -> Self {
        Self::new(Kind::Template(pattern.split('?').map(str::to_owned).collect()), args.into())
    }

    /// The client's own text for some tokens, with its parameters as operands.
    pub(in crate::sql) fn verbatim(text: &Text<'_>, tokens: Range<usize>) -> Self {
        let mut template = Template::default();
        template.verbatim(text, tokens);
        template.finish()
    }

    pub fn is_column(&self) -> bool {
        matches!(self.kind, Kind::Column(_))
    }

    /// The rel of a column or a whole row.
    pub fn rel(&self) -> Option<RelId> {
        if let Kind::Column(ColumnRef { rel, .. }) | Kind::WholeRow(rel) = self.kind { Some(rel) } else { None }
    }

    pub fn call(&self) -> Option<&Call> {
        if let Kind::Call(call) = &self.kind { Some(call) } else { None }
    }

    pub fn is_keyed_call(&self) -> bool {
        self.call().is_some_and(|call| call.keyed.is_some())
    }

    /// The arguments that say where a call must run.
    pub fn keys_of_call(&self) -> Vec<(&Expr, KeyKind)> {
        let keys = self.call().and_then(|call| call.keyed.as_ref()).into_iter().flat_map(|keyed| &keyed.keys);
        keys.filter_map(|&(operand, kind)| Some((self.args.get(operand)?, kind))).collect()
    }

    pub fn is_anonymous_row(&self) -> bool {
        self.kind == Kind::Row || self.call().is_some_and(|call| call.name == "row")
    }

    /// The two sides of an equality, both ways round.
    pub fn equated(&self) -> Vec<(&Expr, &Expr)> {
        match (&self.kind, &self.args[..]) {
            (Kind::Equals, [left, right]) => vec![(left, right), (right, left)],
            _ => Vec::new(),
        }
    }

    pub fn is_aggregate(&self) -> bool {
        self.call().is_some_and(|call| call.facts.aggregate && call.partition.is_none())
    }

    pub fn subquery(&self) -> Option<&Query> {
        match &self.kind {
            Kind::Subquery(query) | Kind::Exists(query) | Kind::InQuery(query) => Some(query),
            _ => None,
        }
    }

    pub fn subquery_mut(&mut self) -> Option<&mut Query> {
        match &mut self.kind {
            Kind::Subquery(query) | Kind::Exists(query) | Kind::InQuery(query) => Some(query),
            _ => None,
        }
    }

    /// A literal or parameter with its casts and sign folded in.
    pub fn constant(&self) -> Option<Constant> {
        match &self.kind {
            Kind::Constant(constant) => Some((**constant).clone()),
            Kind::Negate => self.args[0].constant().map(|inner| Constant { negated: !inner.negated, ..inner }),
            Kind::Cast(cast, _) => {
                let inner = self.args[0].constant().filter(|inner| inner.cast.is_none_or(|own| own == *cast))?;
                Some(Constant { cast: Some(*cast), ..inner })
            }
            _ => None,
        }
    }

    /// The same for a LIMIT, which FETCH FIRST ROW ONLY leaves unwritten.
    pub fn constant_count(&self) -> Option<Constant> {
        if *self == Self::sql("1") { Some(Constant::literal("1")) } else { self.constant() }
    }

    /// Splits a condition at its ANDs, and an equality of rows into its columns'.
    pub fn into_conjuncts(self) -> Vec<Expr> {
        let is_row_of_plain = |side: &Expr| {
            side.kind == Kind::Row
                && side.args.iter().all(|arg| matches!(arg.kind, Kind::Column(_) | Kind::Constant(_)))
        };
        match self.kind {
            Kind::And => self.args.into_iter().flat_map(Expr::into_conjuncts).collect(),
            Kind::Equals
                if self.args.iter().all(is_row_of_plain) && self.args[0].args.len() == self.args[1].args.len() =>
            {
                let pairs = self.args[0].args.iter().zip(&self.args[1].args);
                pairs.map(|(left, right)| Expr::equals(left.clone(), right.clone())).collect()
            }
            _ => vec![self],
        }
    }
}

/// Builds a template from left to right.
pub struct Template {
    pub parts: Vec<String>,
    pub args: Vec<Expr>,
}

impl Default for Template {
    fn default() -> Self {
        Self { parts: vec![String::new()], args: Vec::new() }
    }
}

impl Template {
    pub fn text(&mut self, text: &str) -> &mut Self {
        if let Some(last) = self.parts.last_mut() {
            last.push_str(text);
        }
        self
    }

    pub fn arg(&mut self, arg: Expr) -> &mut Self {
        self.args.push(arg);
        self.parts.push(String::new());
        self
    }

    /// Operands with commas between them.
    pub fn list(&mut self, args: impl IntoIterator<Item = Expr>) -> &mut Self {
        for (index, arg) in args.into_iter().enumerate() {
            self.text(if index == 0 { "" } else { ", " }).arg(arg);
        }
        self
    }

    /// Comments and spacing are dropped, so that equal expressions compare equal.
    pub(in crate::sql) fn verbatim(&mut self, text: &Text<'_>, tokens: Range<usize>) {
        for at in tokens.clone() {
            if at > tokens.start {
                self.text(" ");
            }
            match text.kind(at) {
                Some(Lexed::Parameter) => {
                    let index = text.at(at)[1..].parse().map_or(usize::MAX, |number: usize| number.wrapping_sub(1));
                    self.arg(Expr::of(Origin::Parameter(index)))
                }
                Some(Lexed::Word) => self.text(&text.at(at).to_ascii_lowercase()),
                _ => self.text(text.at(at)),
            };
        }
    }

    pub fn finish(self) -> Expr {
        Expr::new(Kind::Template(self.parts), self.args)
    }

    pub fn finish_call(self, call: Call) -> Expr {
        Expr::new(Kind::Call(Box::new(Call { template: self.parts, ..call })), self.args)
    }
}
