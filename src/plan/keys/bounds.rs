//! What a condition says of a column's values.

use std::sync::Arc;

use super::Keys;
use crate::placement::Comparison::{self, Above, AtLeast, AtMost, Below, Equal, Like};
use crate::placement::KeyKind;
use crate::sql::constant::Origin;
use crate::sql::tree::{ColumnRef, Expr, Kind, RelId, Rels};

/// The values that columns must have for the condition to be true. Only in `unpadded` is a null a stored one.
pub(super) fn direct_bounds(rels: &Rels, condition: &Expr, unpadded: &[RelId]) -> Vec<(ColumnRef, Keys)> {
    match (&condition.kind, &condition.args[..]) {
        (Kind::And, parts) => parts.iter().flat_map(|part| direct_bounds(rels, part, unpadded)).collect(),
        (Kind::Or, branches) => either(branches.iter().map(|branch| direct_bounds(rels, branch, unpadded))),
        (Kind::Equals, [left, right]) => [equal(rels, left, right), equal(rels, right, left)].concat(),
        (Kind::In, [subject, list @ ..]) => either(list.iter().map(|member| equal(rels, subject, member))),
        (Kind::EqualsAny, [subject, array]) => {
            let Some((column, kind)) = rels.key_column(subject) else { return Vec::new() };
            let listed = match &array.kind {
                Kind::Cast(cast, _) if cast.kind == kind => &array.args[0],
                _ => array,
            };
            // Its members take one type among themselves, and a date's would drop an untyped one's time of day.
            let is_time = matches!(kind, KeyKind::Timestamp | KeyKind::Timestamptz);
            let keeps_kind = |member: &Expr| match &member.kind {
                Kind::Cast(cast, _) => cast.kind == kind,
                Kind::Constants(list) => list.like.cast.is_some_and(|cast| cast.kind == kind),
                _ => false,
            };
            let is_exact = !is_time || keeps_kind(array) || listed.args.iter().all(keeps_kind);
            match array.constant() {
                Some(constant) => vec![(column, Keys::Elements(kind, constant))],
                None if listed.kind == Kind::Array && is_exact => {
                    either(listed.args.iter().map(|member| equal(rels, subject, member)))
                }
                None => Vec::new(),
            }
        }
        (Kind::Template(parts), operands) => {
            let mut bounds = null_or_equal(rels, parts, operands);
            bounds.retain(|(column, _)| unpadded.contains(&column.rel));
            if bounds.is_empty() { ordered(rels, parts, operands) } else { bounds }
        }
        _ => Vec::new(),
    }
}

fn words(parts: &[String]) -> Vec<&str> {
    parts.iter().map(|part| part.trim_matches([' ', '(', ')'])).collect()
}

fn null_or_equal(rels: &Rels, parts: &[String], operands: &[Expr]) -> Vec<(ColumnRef, Keys)> {
    match (&words(parts)[..], operands) {
        (["", "IS NULL"], [subject]) => equal(rels, subject, &Expr::of(Origin::Null)),
        (["", "IS NOT DISTINCT FROM", ""], [left, right]) => {
            [equal(rels, left, right), equal(rels, right, left)].concat()
        }
        _ => Vec::new(),
    }
}

fn ordered(rels: &Rels, parts: &[String], operands: &[Expr]) -> Vec<(ColumnRef, Keys)> {
    // Each comparison comes with the one that holds when its operands are swapped.
    let (comparison, mirrored, left, right) = match (&words(parts)[..], operands) {
        // SYMMETRIC would be a part of the first end.
        (["", "BETWEEN", "AND", ""], [subject, least, most]) if least.constant().is_some() => {
            let ends = [(AtLeast, least), (AtMost, most)];
            return ends.into_iter().filter_map(|(comparison, end)| compared(rels, subject, comparison, end)).collect();
        }
        (["", "<", ""], [left, right]) => (Below, Above, left, right),
        (["", "<=", ""], [left, right]) => (AtMost, AtLeast, left, right),
        (["", ">=", ""], [left, right]) => (AtLeast, AtMost, left, right),
        (["", ">", ""], [left, right]) => (Above, Below, left, right),
        (["", "LIKE" | "~~", ""], [left, right]) => return Vec::from_iter(compared(rels, left, Like, right)),
        _ => return Vec::new(),
    };
    compared(rels, left, comparison, right).into_iter().chain(compared(rels, right, mirrored, left)).collect()
}

fn compared(rels: &Rels, subject: &Expr, comparison: Comparison, value: &Expr) -> Option<(ColumnRef, Keys)> {
    if subject.kind == Kind::Row && value.kind == Kind::Row {
        // Rows whose first columns are equal may compare either way.
        let loose = match comparison {
            Below | AtMost => AtMost,
            Above | AtLeast => AtLeast,
            Equal | Like => return None,
        };
        let first = subject.args.first().filter(|first| first.kind != Kind::Row)?;
        return compared(rels, first, loose, value.args.first()?);
    }
    let (column, kind) = rels.key_column(subject).filter(|_| comparison == Like || rels.is_sortable(subject))?;
    Some((column, Keys::Compared(kind, comparison, value.constant()?)))
}

fn equal(rels: &Rels, subject: &Expr, value: &Expr) -> Vec<(ColumnRef, Keys)> {
    if subject.kind == Kind::Row && value.kind == Kind::Row {
        return subject.args.iter().zip(&value.args).flat_map(|(subject, value)| equal(rels, subject, value)).collect();
    }
    if let (Some((column, kind)), Kind::Constants(list)) = (rels.key_column(subject), &value.kind) {
        return vec![(column, Keys::Listed(kind, Arc::clone(list)))];
    }
    let pair = rels.key_column(subject).zip(value.constant());
    pair.map(|((column, kind), constant)| (column, Keys::Value(kind, constant))).into_iter().collect()
}

/// The bounds that hold when any one of the branches does.
fn either(branches: impl Iterator<Item = Vec<(ColumnRef, Keys)>>) -> Vec<(ColumnRef, Keys)> {
    let branches: Vec<_> = branches.collect();
    let mut columns: Vec<ColumnRef> = branches.first().into_iter().flatten().map(|(column, _)| *column).collect();
    columns.dedup();
    let within = |branch: &Vec<(ColumnRef, Keys)>, column: ColumnRef| {
        Keys::intersection(branch.iter().filter(|(own, _)| *own == column).map(|(_, keys)| keys.clone()))
    };
    columns
        .into_iter()
        .map(|column| (column, Keys::union(branches.iter().map(|branch| within(branch, column)))))
        .collect()
}
