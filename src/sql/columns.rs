//! Which columns an INSERT, UPDATE or MERGE gives values, read from its tokens.

use super::text::Text;
use crate::placement::schema::Relation;

/// An INSERT, or the INSERT action of a MERGE, from where its list of columns is or would be.
pub struct Insertion {
    pub list: usize,
    pub is_listed: bool,
    /// Its VALUES, DEFAULT VALUES or query.
    pub source: usize,
    /// The parenthesis that opens each row, if the source is a list of rows.
    pub rows: Option<Vec<usize>>,
    /// Absent if a query fills the table's first columns, and only its width tells how many.
    pub columns: Option<Vec<String>>,
    /// Each DEFAULT in the rows: its place in its row, and its token.
    defaults: Vec<(usize, usize)>,
}

/// The tokens of the statement that starts here, without those in parentheses.
pub fn statement<'t>(text: &'t Text<'_>, start: usize) -> impl Iterator<Item = usize> + 't {
    text.level(start).take_while(|&at| !text.is(at, ";"))
}

/// Where each item starts in the list that follows this token, such as an opening parenthesis.
pub fn items<'t>(text: &'t Text<'_>, before: usize) -> impl Iterator<Item = usize> + 't {
    text.level(before + 1).filter(move |&at| at == before + 1 || text.follows(at, &[","]))
}

impl Insertion {
    /// Those of the write whose target starts here.
    pub fn all(text: &Text<'_>, target: usize, table: &Relation) -> Vec<Self> {
        if text.after(target.max(2) - 2, "insert into") == Some(target) {
            let end = text.qualified_name(target).map_or(target, |(_, end)| end);
            return vec![Self::at(text, if text.is(end, "as") { end + 2 } else { end }, table)];
        }
        let actions = statement(text, target).filter_map(|at| text.after(at, "then insert"));
        actions.map(|list| Self::at(text, list, table)).collect()
    }

    fn at(text: &Text<'_>, list: usize, table: &Relation) -> Self {
        let is_listed = text.is(list, "(") && !text.is_any(list + 1, &["select", "with", "values", "table", "("]);
        let source = if is_listed { text.step(list) } else { list };
        let source = text.skip(source, &["overriding system value", "overriding user value"]);
        let rows = std::iter::successors(Some(source + 1), |&row| text.after(text.step(row), ","));
        let rows: Vec<usize> = rows.take_while(|&row| text.is(source, "values") && text.is(row, "(")).collect();
        let continues = |&row: &usize| text.is_any(text.step(row), &["union", "intersect", "except"]);
        let expands = |&row: &usize| text.level(row + 1).any(|at| text.after(at, ". *").is_some());
        let rows = Some(rows).filter(|rows| !rows.is_empty() && !rows.iter().any(|row| continues(row) || expands(row)));
        let columns = match &rows {
            _ if is_listed => Some(items(text, list).filter_map(|at| text.name(at)).collect()),
            Some(rows) => {
                Some(table.columns.iter().zip(items(text, rows[0])).map(|(own, _)| own.name.clone()).collect())
            }
            None => text.is(source, "default").then(Vec::new),
        };
        let values = rows.iter().flatten().flat_map(|&row| items(text, row).enumerate());
        let defaults = values.filter(|&(_, at)| text.is(at, "default")).collect();
        Self { list, is_listed, source, rows, columns, defaults }
    }

    /// Each DEFAULT in its rows, with its column.
    pub fn written_defaults(&self) -> Vec<(usize, &String)> {
        self.defaults.iter().filter_map(|&(place, at)| Some((at, self.columns.as_ref()?.get(place)?))).collect()
    }

    /// Whether some row may get the column's default, and whether some row may get another value.
    pub fn fills(&self, text: &Text<'_>, column: &str) -> (bool, bool) {
        let Some(columns) = &self.columns else { return (!text.at(self.source).is_empty(), true) };
        if !columns.iter().any(|own| own == column) {
            return (true, false);
        }
        let defaults = self.written_defaults().into_iter().filter(|(_, own)| *own == column).count();
        let is_overridden = text.after(self.source.max(2) - 2, "user value") == Some(self.source);
        (defaults > 0 || is_overridden, self.rows.as_ref().is_none_or(|rows| defaults < rows.len()))
    }
}

/// The columns in the SET lists of an UPDATE, a MERGE or an ON CONFLICT, each with where its value starts.
pub fn assignments(text: &Text<'_>, target: usize) -> Vec<(String, usize)> {
    let (mut found, mut is_in_list) = (Vec::new(), false);
    for at in statement(text, target) {
        if is_in_list && text.follows(at, &["set", ","]) {
            let value = text.skip(text.step(at) + 1, &["row"]);
            if text.is(at, "(") {
                let values = items(text, value).filter(|_| text.is(value, "(")).chain(std::iter::repeat(value));
                found.extend(items(text, at).filter_map(|own| text.name(own)).zip(values));
            } else {
                found.extend(text.name(at).map(|name| (name, value)));
            }
        }
        // Other words that end a list also occur within values, so it may seem longer than it is, but never shorter.
        is_in_list = text.is(at, "set") || is_in_list && !text.is_any(at, &["where", "returning"]);
    }
    found
}
