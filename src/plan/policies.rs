//! What row-level security says of a statement's keys, and whether each machine can evaluate it.

use itertools::Itertools;

use super::keys::Keys;
use super::keys::computed::{Computation, Computations, Givens, compared_key, sql_of_settings};
use super::locality::is_spread;
use super::routine::resolve;
use crate::error::{Error, Result};
use crate::placement::KeyKind;
use crate::placement::schema::{Policy, PolicyCommand, Relation, Trait};
use crate::sql::constant::Cast;
use crate::sql::names::Names;
use crate::sql::quote;
use crate::sql::text::Text;
use crate::sql::tree::{Action, Expr, Kind, Query, Rels, Table, Tree};
use crate::sql::walk::Node;

/// How a condition ties one column to the settings.
#[derive(Clone, PartialEq)]
struct Tie {
    value: String,
    form: Form,
    /// Other branches of it, which let any row through, such as a test for an admin.
    unless: Vec<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Form {
    Equal,
    EqualAsText,
    Among,
}

fn rows_meeting(table: &Relation, condition: &str, names: Names<'_>, max_depth: usize) -> Result<Tree> {
    let sql = format!("SELECT FROM {} WHERE {condition}", quote::qualified(&[&table.schema, &table.name]));
    resolve(&Text::new(&sql, true), names, max_depth)
}

/// Refuses a table whose policy reads sharded rows that may be on another machine than the row at hand.
pub fn check_policies(table: &Relation, names: Names<'_>, max_depth: usize) -> Result<()> {
    for policy in table.policies.iter().filter(|own| own.reads_sharded) {
        let is_local = |condition: &String| {
            rows_meeting(table, condition, names, max_depth).is_ok_and(|tree| is_spread(&tree.rels, &tree.query))
        };
        if !policy.using.iter().chain(&policy.check).all(is_local) {
            return Err(Error::refusal(
                format!(
                    "policy \"{}\" on table \"{}\" reads rows that may be on another machine",
                    policy.name, table.name
                ),
                "Tie each sharded table in it to the row's own shard key, or make that table a reference table.",
            ));
        }
    }
    Ok(())
}

fn tie(rels: &Rels, condition: &Expr, column: &dyn Fn(&Expr) -> Option<bool>, names: Names<'_>) -> Option<Tie> {
    let of = |subject: &Expr, value: &Expr, is_array: bool| {
        let form = match (column(subject)?, is_array) {
            (false, false) => Form::Equal,
            (true, false) => Form::EqualAsText,
            (false, true) => Form::Among,
            (true, true) => return None,
        };
        Some(Tie { value: sql_of_settings(rels, value, names)?, form, unless: Vec::new() })
    };
    match (&condition.kind, &condition.args[..]) {
        (Kind::Equals, [left, right]) => of(left, right, false).or_else(|| of(right, left, false)),
        (Kind::EqualsAny, [subject, array]) => of(subject, array, true),
        (Kind::And, parts) => parts.iter().find_map(|part| tie(rels, part, column, names)),
        (Kind::Or, branches) => {
            let (unless, rest): (Vec<String>, Vec<&Expr>) =
                branches.iter().map(|own| sql_of_settings(rels, own, names).ok_or(own)).partition_result();
            let own = rest.into_iter().map(|own| tie(rels, own, column, names)).all_equal_value().ok()??;
            Some(Tie { unless: [own.unless, unless].concat(), ..own })
        }
        _ => None,
    }
}

fn applies(policy: &Policy) -> String {
    let is_member = |role: &String| format!("pg_catalog.pg_has_role({}, 'USAGE')", quote::literal(role));
    if policy.roles.is_empty() {
        "true".to_owned()
    } else {
        format!("({})", policy.roles.iter().map(is_member).join(" OR "))
    }
}

pub struct Policies<'a> {
    pub names: Names<'a>,
    pub max_depth: usize,
    pub computations: &'a mut Computations,
}

impl Policies<'_> {
    /// A view's tables have its owner's policies, and are left out.
    pub fn givens(&mut self, query: &Query) -> Givens {
        let (mut givens, mut tables) = (Givens::default(), Vec::<&Table>::new());
        Node::Query(query).walk(&mut |node| {
            let Node::Table(table) = node else { return true };
            tables.extend((table.is_sharded() && table.has(Trait::RowSecurity)).then_some(table));
            table.named().is_none() || table.has(Trait::SecurityInvoker)
        });
        for table in tables {
            let Some((relation, key)) = table.relation().zip(table.key()) else { continue };
            let command = match query.writes().find(|write| write.target.rel == table.rel).map(|write| &write.action) {
                None => PolicyCommand::Select,
                Some(Action::Insert(_)) => PolicyCommand::Insert,
                Some(Action::Update(_)) => PolicyCommand::Update,
                Some(Action::Delete) => PolicyCommand::Delete,
                Some(Action::Merge(_)) => continue,
            };
            for (column, kind) in key.parts() {
                let mut keys = |is_stored| self.keys(relation, column.index, kind, command, is_stored);
                if command != PolicyCommand::Insert {
                    givens.seen.extend(keys(false).map(|keys| (column, keys)));
                }
                if matches!(command, PolicyCommand::Insert | PolicyCommand::Update) {
                    givens.stored.extend(keys(true).map(|keys| (column, keys)));
                }
            }
        }
        givens
    }

    /// A row must pass every restrictive policy, and one of the permissive ones. Only a machine knows which apply to the role.
    fn keys(
        &mut self,
        table: &Relation,
        index: usize,
        kind: KeyKind,
        command: PolicyCommand,
        is_stored: bool,
    ) -> Option<Keys> {
        let tie_of = |policy: &Policy| {
            let condition = policy.check.as_ref().filter(|_| is_stored).or(policy.using.as_ref())?;
            let Tree { query, rels, .. } = rows_meeting(table, condition, self.names, self.max_depth).ok()?;
            let rel = query.tables().next()?.rel;
            let column = |expr: &Expr| {
                compared_key(&rels, expr)
                    .filter(|(own, ..)| (own.rel, own.index) == (rel, index))
                    .map(|(.., as_text)| as_text)
            };
            query.filter().iter().find_map(|conjunct| tie(&rels, conjunct, &column, self.names))
        };
        let policies = table.policies.iter().filter(|own| [PolicyCommand::All, command].contains(&own.command));
        let policies: Vec<(&Policy, Option<Tie>)> = policies.map(|own| (own, tie_of(own))).collect();
        let name = quote::literal(&quote::qualified(&[&table.schema, &table.name]));
        let keys = policies.iter().filter_map(|(policy, tie)| {
            let (tie, mut conditions) = (tie.as_ref()?, vec![format!("pg_catalog.row_security_active({name})")]);
            let others = policies.iter().filter(|(other, own)| other.is_permissive && own.as_ref() != Some(tie));
            match policy.is_permissive {
                true => conditions.extend(others.map(|(other, _)| format!("NOT {}", applies(other)))),
                false => conditions.push(applies(policy)),
            }
            conditions.extend(tie.unless.iter().map(|own| format!("({own}) IS NOT TRUE")));
            let mut constant =
                self.computations.add(Computation { value: tie.value.clone(), condition: conditions.join(" AND ") });
            constant.cast = (tie.form == Form::EqualAsText).then_some(Cast { kind, array: false });
            Some(if tie.form == Form::Among { Keys::Elements(kind, constant) } else { Keys::Value(kind, constant) })
        });
        Some(Keys::intersection(keys)).filter(|keys| *keys != Keys::All)
    }
}
