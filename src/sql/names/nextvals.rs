//! Which sequences a statement may draw from. Naming too many costs only time.

use std::collections::BTreeSet;

use bytes::Bytes;

use super::Names;
use crate::sql::text::Text;
use crate::wire::array::ArrayBuilder;
use crate::wire::oid;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Nextvals {
    /// As the machines name them.
    pub sequences: BTreeSet<String>,
    /// Those of them that it may draw from wherever it runs, as opposed to for a row on home.
    pub anywhere: BTreeSet<String>,
    /// Those of the statement's literals that name one. Statements of one shape differ in them.
    pub literals: Vec<usize>,
    /// The same for its parameters.
    pub parameters: Vec<usize>,
    /// It may draw from one that isn't known here, such as a temporary table's.
    pub(super) unknown: bool,
    /// It may draw from one whose name is worked out at run time.
    pub computed: bool,
    /// Code that it runs calls `currval` or `lastval`.
    pub read_in_code: bool,
}

impl Nextvals {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Adds every sequence that the argument of a `nextval` may mean.
    pub fn add_named(&mut self, argument: Option<&str>, names: Names<'_>) {
        let name = argument.and_then(|argument| Text::new(argument, true).qualified_name(0)?.0.pop());
        let Some(name) = name else { return self.computed = true };
        let found = names.schema.relations_named(&name);
        self.unknown |= found.is_empty() || names.temporary.iter().any(|relation| relation.name == name);
        found.iter().filter_map(|own| own.sequence.as_ref()).for_each(|sequence| self.add_sequence(sequence));
    }

    pub(super) fn add_sequence(&mut self, name: &str) {
        self.sequences.insert(name.to_owned());
        self.anywhere.insert(name.to_owned());
    }

    pub(super) fn add(&mut self, other: &Self) {
        self.sequences.extend(other.sequences.iter().cloned());
        self.anywhere.extend(other.anywhere.iter().cloned());
        self.unknown |= other.unknown;
        self.computed |= other.computed;
        self.read_in_code |= other.read_in_code;
    }

    /// All that it may draw from, as an array in binary form, unless that isn't known.
    pub fn array(&self) -> Option<Bytes> {
        let mut names = ArrayBuilder::new(oid::TEXT);
        self.sequences.iter().for_each(|name| names.push(Some(name.as_bytes())));
        (!self.unknown && !self.computed).then(|| names.finish().freeze())
    }
}
