//! An INSERT of many rows is planned from a sample of them. All go to their machines as the client wrote them.

use std::ops::Range;
use std::sync::Arc;

use super::keys::{Keys, key_positions, listed_rows};
use super::routine::resolve_with;
use crate::error::Result;
use crate::placement::Scheme;
use crate::sql::lex::{Kind, Lexer};
use crate::sql::lists::{Constants, Rows, items};
use crate::sql::names::Names;
use crate::sql::print::{Piece, Sql};
use crate::sql::text::Text;
use crate::sql::tree::Tree;
use crate::sql::walk::Node;

/// The tree of an INSERT that lacks some of its rows.
pub struct Sample {
    pub tree: Tree,
    starts: Vec<u32>,
    /// If the table is sharded, all the rows' values for each column of its key.
    keys: Option<(Arc<Scheme>, Vec<Arc<Constants>>)>,
}

#[derive(Clone, Debug)]
pub struct WrittenRows {
    sql: String,
    standard_strings: bool,
    pub spans: Vec<Range<u32>>,
    pub keys: Vec<Arc<Constants>>,
}

/// The tree of a client's statement, with all its rows.
pub fn resolve_whole(text: &Text<'_>, names: Names<'_>, max_depth: usize) -> Result<Tree> {
    resolve_with(text, names, max_depth, Some(&[]))
}

impl Sample {
    /// Absent if the plan may depend on other values than the keys, or if those aren't constants.
    pub fn of(text: &Text<'_>, names: Names<'_>, max_depth: usize) -> Option<Self> {
        let Rows { starts, repeats } = Rows::of(text).filter(|_| !text.mentions("set_config"))?;
        let tree = resolve_with(text, names, max_depth, Some(&repeats)).ok()?;
        let write = tree.query.write().filter(|write| write.target.query().is_none())?;
        let (insert, first) = write.insert().and_then(|insert| Some((insert, listed_rows(insert)?.first()?)))?;
        if Node::Query(&tree.query).any_expr(|expr| expr.subquery().is_some() || expr.is_keyed_call()) {
            return None;
        }
        let Some(key) = write.target.key() else { return Some(Self { tree, starts, keys: None }) };
        let literals_before = text.literals_before();
        let column = |position: Option<usize>| {
            let (at, rows) = (position?, starts.iter());
            let values = rows.map(|&open| items(text, open as usize + 1).nth(at).unwrap_or_default());
            Constants::of(text, &literals_before, values, first.get(at)?.constant()?).map(Arc::new)
        };
        let columns = key_positions(insert, &key).map(column).collect::<Option<_>>()?;
        Some(Self { tree, starts, keys: Some((key.scheme, columns)) })
    }

    /// Of all the rows, if the table is sharded.
    pub fn keys(&self) -> Option<Keys> {
        let (scheme, columns) = self.keys.as_ref()?;
        let listed = scheme.kinds.iter().zip(columns).map(|(&kind, own)| Keys::Listed(kind, Arc::clone(own)));
        Some(Keys::placed(scheme, listed.collect()))
    }

    pub fn into_rows(self, text: &Text<'_>) -> Option<(Tree, WrittenRows)> {
        let span = |&open: &u32| text.tokens[open as usize].start..text.tokens[text.step(open as usize) - 1].end;
        let (keys, spans) = (self.keys?.1, self.starts.iter().map(span).collect());
        Some((
            self.tree,
            WrittenRows { sql: text.sql.to_owned(), standard_strings: text.standard_strings, spans, keys },
        ))
    }
}

impl WrittenRows {
    pub fn row(&self, index: usize) -> Sql {
        let row = &self.sql[self.spans[index].start as usize..self.spans[index].end as usize];
        let tokens = row.contains('$').then(|| Lexer::new(row.as_bytes(), self.standard_strings));
        let (mut sql, mut from) = (Sql::default(), 0);
        for at in tokens.into_iter().flatten().filter(|token| token.kind == Kind::Parameter).map(|token| token.range())
        {
            sql.push(&row[from..at.start]);
            sql.0.push(Piece::Parameter(row[at.start + 1..at.end].parse().unwrap_or(0_usize).wrapping_sub(1)));
            from = at.end;
        }
        sql.push(&row[from..]);
        sql
    }
}
