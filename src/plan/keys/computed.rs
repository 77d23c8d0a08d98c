//! Keys that the session's settings give, such as `current_setting('app.org')::bigint`.
//!
//! A machine works each one out, and the answer serves until a setting changes. It only ever chooses the one machine for a statement
//! that is sent as written, so no other plan depends on it.

use std::cell::RefCell;
use std::collections::HashMap;

use super::Keys;
use crate::placement::KeyKind;
use crate::sql::constant::{Cast, Constant, Origin};
use crate::sql::names::{Effect, Names};
use crate::sql::print::Printer;
use crate::sql::quote;
use crate::sql::text::Text;
use crate::sql::tree::{ColumnRef, Expr, Kind, Query, Rels};
use crate::sql::walk::{Node, NodeMut};

/// Computations stand in a tree as parameters from this one on, which no client can send.
const FIRST: usize = 1 << 20;

/// An expression that reads no table, and the condition under which it is a key. Both are SQL.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Computation {
    pub value: String,
    pub condition: String,
}

/// What a machine made of one.
#[derive(Clone, Debug)]
pub struct Computed {
    /// Of the value, or of an array's elements.
    pub type_oid: u32,
    pub is_array: bool,
    pub text: Option<String>,
}

/// Keys that have computations among their values.
#[derive(Clone, Debug)]
pub struct OpenKeys {
    keys: Keys,
    pub computations: Vec<Computation>,
}

/// What holds of some columns whatever the statement says, by a policy or a default.
#[derive(Default)]
pub struct Givens {
    /// The rows that it can see.
    pub seen: Vec<(ColumnRef, Keys)>,
    /// Those that it can store.
    pub stored: HashMap<ColumnRef, Keys>,
}

/// Those met in one statement, each with the statement's literals that are part of it.
#[derive(Default)]
pub struct Computations(Vec<(Computation, Literals)>);

/// Each with its position in the statement.
type Literals = Vec<(usize, Box<str>)>;

/// Whether this SQL gives the same for as long as the session's settings do.
pub fn is_of_settings(sql: &str, names: Names<'_>) -> bool {
    let effects = names.effects_of_code(sql);
    effects.has(Effect::ReadsSession)
        && !effects.has(Effect::Volatile | Effect::Varies | Effect::Dynamic | Effect::Settings)
        && effects.tables.is_empty()
        && effects.conduct.unread.is_none()
        && !sql.contains("COLLATE")
}

/// An expression's SQL, if it is of the settings alone.
pub fn sql_of_settings(rels: &Rels, expr: &Expr, names: Names<'_>) -> Option<String> {
    let is_foreign = |node: Node<'_>| match node {
        Node::Table(_) => true,
        Node::Query(_) => false,
        Node::Expr(own) => match &own.kind {
            Kind::Column(_) | Kind::WholeRow(_) | Kind::Output(_) | Kind::Default | Kind::Constants(_) => true,
            Kind::Constant(constant) => matches!(constant.origin, Origin::Parameter(_)),
            Kind::Call(call) => call.facts.aggregate || call.facts.returns_set || call.partition.is_some(),
            _ => false,
        },
    };
    let sql =
        (expr.constant().is_none() && !Node::Expr(expr).any(is_foreign)).then(|| Printer::new(rels).expr(expr).take());
    sql.map(|sql| sql.to_string()).filter(|sql| is_of_settings(sql, names))
}

/// A key's column, and whether it is compared as text, as in `org::text = ...`.
pub fn compared_key(rels: &Rels, expr: &Expr) -> Option<(ColumnRef, KeyKind, bool)> {
    if let Some((column, kind)) = rels.key_column(expr) {
        return Some((column, kind, false));
    }
    let is_text = matches!(expr.kind, Kind::Cast(Cast { kind: KeyKind::Text, array: false }, _));
    let (column, kind) = rels.key_column(expr.args.first().filter(|_| is_text)?)?;
    matches!(kind, KeyKind::Integer | KeyKind::Uuid).then_some((column, kind, true))
}

impl Computations {
    pub fn add(&mut self, computation: Computation) -> Constant {
        self.0.push((computation, Vec::new()));
        Constant::new(Origin::Parameter(FIRST + self.0.len() - 1))
    }

    /// Puts a parameter in the place of each expression of the settings.
    pub fn replace_in(&mut self, rels: &Rels, query: &mut Query, names: Names<'_>) {
        NodeMut::Query(query).replace(&mut |expr| {
            let value = sql_of_settings(rels, expr, names)?;
            let origins = Node::Expr(expr).exprs().into_iter().filter_map(|own| match &own.kind {
                Kind::Constant(own) if let Origin::Literal { text, position } = &own.origin => {
                    Some((*position, text.clone()))
                }
                _ => None,
            });
            let literals: Vec<_> = origins.collect();
            // One in an interval or a type has no position, so the plan would be used for its other values too.
            let written = Text::new(&value, true).tokens.iter().filter(|own| own.is_literal()).count();
            (written == literals.len()).then_some(())?;
            let constant = self.add(Computation { value, condition: "true".to_owned() });
            self.0.last_mut()?.1.extend(literals.into_iter().filter_map(|(position, text)| Some((position?, text))));
            Some(Expr::leaf(Kind::Constant(Box::new(constant))))
        });
        NodeMut::Query(query).each(|node| {
            if let NodeMut::Expr(Expr { kind: Kind::Equals, args }) = node
                && let Some(at) = args.iter().position(|own| matches!(own.kind, Kind::Constant(_)))
                && let Ok([value, column]) = args.get_disjoint_mut([at, 1 - at])
                && let Kind::Constant(constant) = &mut value.kind
                && number_of(constant).is_some()
                && let Some((own, kind, true)) = compared_key(rels, column)
            {
                (*column, constant.cast) = (Expr::leaf(Kind::Column(own)), Some(Cast { kind, array: false }));
            }
        });
    }

    /// Keeps those that the keys have, and adds their literals to the ones that the plan holds for.
    pub fn open(&self, keys: &Keys, literals: &mut Literals) -> OpenKeys {
        let computations = RefCell::new(Vec::<Computation>::new());
        let used = RefCell::new(Vec::new());
        let keys = keys.map(&|part| {
            let (mut part, mut all) = (part.clone(), computations.borrow_mut());
            let (Keys::Value(_, constant) | Keys::Elements(_, constant) | Keys::Compared(_, _, constant)) = &mut part
            else {
                return None;
            };
            let (own, literals) = self.0.get(number_of(constant)?)?;
            let at = all.iter().position(|other| other == own).unwrap_or_else(|| {
                all.push(own.clone());
                all.len() - 1
            });
            used.borrow_mut().extend_from_slice(literals);
            constant.origin = Origin::Parameter(FIRST + at);
            Some(part)
        });
        literals.append(&mut used.borrow_mut());
        OpenKeys { keys, computations: computations.into_inner() }
    }
}

fn number_of(constant: &Constant) -> Option<usize> {
    if let Origin::Parameter(at) = constant.origin { at.checked_sub(FIRST) } else { None }
}

impl OpenKeys {
    /// `results` has one for each computation, absent where it failed or its condition didn't hold.
    pub fn given(&self, results: &[Option<Computed>]) -> Keys {
        self.keys.map(&|part| {
            let (mut part, is_array) = (part.clone(), matches!(part, Keys::Elements(..)));
            let (Keys::Value(kind, constant) | Keys::Elements(kind, constant) | Keys::Compared(kind, _, constant)) =
                &mut part
            else {
                return None;
            };
            let is_exact = |own: &&Computed| {
                let own_kind = KeyKind::of_type(own.type_oid);
                own.is_array == is_array
                    && (own_kind == Some(*kind) || own_kind == Some(KeyKind::Text) && constant.cast.is_some())
            };
            *constant = match results.get(number_of(constant)?)?.as_ref().filter(is_exact).map(|own| &own.text) {
                Some(None) => Constant::new(Origin::Null),
                // A `varchar` column would cut such spaces off.
                Some(Some(text)) if !text.ends_with(' ') => Constant::literal(&quote::literal(text)),
                _ => return Some(Keys::All),
            };
            Some(part)
        })
    }
}
