//! Keeps a statement from the foreign rows that a machine holds while shards move.
//!
//! Plans are made as usual, and only the SQL that the machines get is changed: each scan of a sharded
//! table gains a condition on its key's shard. The table keeps its place in FROM, so its primary key,
//! row type, system columns, privileges and policies mean what they did.

use std::collections::HashMap;

use super::keys::target_key;
use super::locality::shown_key;
use crate::error::{Error, Result};
use crate::placement::{KeyKind, Scheme};
use crate::sql::print::OWNED_SHARDS;
use crate::sql::tree::{
    Action, Body, Expr, From, Join, JoinKind, Kind, Query, RelId, Rels, Select, ShardKey, Source, Table, When, Write,
};
use crate::sql::walk::{Node, NodeMut};

pub(super) struct Restricted {
    pub query: Query,
    /// A view was taken apart, so Postgres won't check that the role may read it.
    pub opens_view: bool,
}

/// The query without foreign rows. Its SQL then holds [`OWNED_SHARDS`].
pub(super) fn restricted(rels: &mut Rels, query: &Query) -> Result<Restricted> {
    let mut restriction = Restriction { rels, one_rows: HashMap::new(), opens_view: false, secured_view: None };
    let mut query = query.clone();
    NodeMut::Query(&mut query).walk(&mut |node| match node {
        NodeMut::Query(query) => {
            match &mut query.body {
                Body::Select(select) => restriction.core(None, &mut select.from, &mut select.filter),
                Body::Write(write) => restriction.write(write),
                Body::Set { .. } | Body::Values(_) => {}
            }
            true
        }
        // The body of a view that is still one is never printed.
        NodeMut::Table(table) => table.named().is_none_or(|named| named.view.is_none()),
        NodeMut::Expr(_) => true,
    });
    match restriction.secured_view {
        None => Ok(Restricted { query, opens_view: restriction.opens_view }),
        Some(view) => Err(Error::refusal(
            format!(
                "while shards move, view \"{view}\" can't be read across machines: it hides the shard key of a table with row-level security"
            ),
            "Add the key to the view, set security_invoker on it, or try again after the move.",
        )),
    }
}

fn rel_of(key: &ShardKey) -> RelId {
    key.columns[0].rel
}

fn parts_of(key: &ShardKey) -> Vec<Expr> {
    key.columns.iter().map(|&column| Expr::leaf(Kind::Column(column))).collect()
}

fn is_owned(key: &ShardKey) -> Expr {
    is_owned_key(&key.scheme, &parts_of(key))
}

/// Whether the machine owns the key with these parts.
pub(super) fn is_owned_key(scheme: &Scheme, parts: &[Expr]) -> Expr {
    over_parts(parts, |column| scheme.test(OWNED_SHARDS, column))
}

pub(super) fn shard_of(key: &ShardKey) -> Expr {
    over_parts(&parts_of(key), |column| key.scheme.shard_sql(column))
}

fn over_parts(parts: &[Expr], sql: impl FnOnce(&mut dyn FnMut(usize) -> String) -> String) -> Expr {
    let mut operands = Vec::new();
    let pattern = sql(&mut |part| {
        operands.push(parts[part].clone());
        "?".to_owned()
    });
    Expr::template(&pattern, operands)
}

/// A sharded table's key, or the columns of a view that show one.
pub(super) fn shown_key_of(rels: &Rels, table: &Table) -> Option<ShardKey> {
    let Some(view) = &table.named()?.view else { return table.key() };
    shown_key(rels, view).map(|(columns, scheme)| ShardKey::new(table.rel, &columns, &scheme))
}

struct Restriction<'a> {
    rels: &'a mut Rels,
    /// The empty row that a scan was joined to, so that copies of a subquery stay alike.
    one_rows: HashMap<RelId, RelId>,
    opens_view: bool,
    secured_view: Option<String>,
}

impl Restriction<'_> {
    fn write(&mut self, write: &mut Write) {
        let target = target_key(&write.target);
        match &mut write.action {
            Action::Insert(_) => {}
            Action::Update(_) | Action::Delete => self.core(target, &mut write.from, &mut write.filter),
            // A row that fails ON is not left out, but unmatched.
            Action::Merge(clauses) => {
                write.from.iter_mut().for_each(|source| self.enclose(source));
                restrict(&mut write.filter, target.as_slice());
                for clause in clauses.iter_mut().filter(|clause| clause.when == When::NotMatchedBySource) {
                    restrict(&mut clause.condition, target.as_slice());
                }
            }
        }
    }

    fn core(&mut self, target: Option<ShardKey>, from: &mut [From], filter: &mut Vec<Expr>) {
        let scans: Vec<ShardKey> = from.iter_mut().flat_map(|from| self.from(from)).chain(target).collect();
        restrict(filter, &scans);
    }

    /// Gives the scans that are left for the conditions above. No outer join pads those.
    fn from(&mut self, from: &mut From) -> Vec<ShardKey> {
        let join = match from {
            From::Table(table) => return self.table(table).into_iter().collect(),
            From::Join(join) => &mut **join,
        };
        if join.kind == JoinKind::Full {
            [&mut join.left, &mut join.right].into_iter().for_each(|side| self.enclose(side));
            return Vec::new();
        }
        let (left, right) = (self.from(&mut join.left), self.from(&mut join.right));
        let (kept, padded) = match join.kind {
            JoinKind::Left => (left, right),
            JoinKind::Right => (right, left),
            _ => ([left, right].concat(), Vec::new()),
        };
        restrict(&mut join.on, &padded);
        kept
    }

    /// Where no condition discards its rows, a join to one empty row brings one that does.
    fn enclose(&mut self, from: &mut From) {
        let scans = self.from(from);
        if let Some(first) = scans.first() {
            let rel = *self.one_rows.entry(rel_of(first)).or_insert_with(|| self.rels.add("owned", Vec::new()));
            let right = From::Table(Table::derived(rel, Select::default().into_query()));
            let on = scans.iter().map(is_owned).collect();
            *from = From::Join(Box::new(Join { kind: JoinKind::Inner, left: from.clone(), right, on }));
        }
    }

    fn table(&mut self, table: &mut Table) -> Option<ShardKey> {
        if let Some(key) = shown_key_of(self.rels, table) {
            return Some(key);
        }
        let (relation, view) = (table.relation()?, table.query().filter(|view| Node::Query(view).has_sharded())?);
        if table.hides_row_security() {
            self.secured_view = Some(relation.name.clone());
        }
        self.opens_view = true;
        table.source = Source::Derived { query: Box::new(view.clone()), lateral: false };
        None
    }
}

/// Postgres tests the cheapest condition first, so one that may fail or have an effect is made to wait.
fn restrict(conjuncts: &mut Vec<Expr>, scans: &[ShardKey]) {
    for conjunct in conjuncts.iter_mut() {
        let node = Node::Expr(conjunct);
        let used = node.free_rels();
        let is_alone = |scan: &&ShardKey| used.iter().all(|rel| *rel == rel_of(scan));
        if let Some(scan) = scans.iter().find(is_alone)
            && !node.any_expr(|part| part.subquery().is_some())
            && (node.is_volatile() || node.any_expr(|part| may_fail(part, rel_of(scan))))
        {
            *conjunct = Expr::template("CASE WHEN ? THEN ? END", [is_owned(scan), conjunct.clone()]);
        }
    }
    conjuncts.extend(scans.iter().map(is_owned));
}

/// Divisions and casts of a row's values, which unlike most conditions seldom have an index to lose.
fn may_fail(expr: &Expr, rel: RelId) -> bool {
    let is_risky = match &expr.kind {
        Kind::Template(parts) => parts.iter().any(|part| matches!(part.trim(), "/" | "%") || part == "CAST("),
        Kind::Cast(cast, _) => cast.kind != KeyKind::Text,
        _ => false,
    };
    is_risky && Node::Expr(expr).free_rels().contains(&rel)
}
