//! A shape that runs often, as a statement that the machines keep prepared.
//!
//! Only the literals that vary become parameters. The rest stay in the text, where partial indexes and LIKE can use them.

use std::cell::{Cell, RefCell};
use std::fmt::Write;
use std::ops::Range;
use std::rc::Rc;

use smallvec::SmallVec;

use super::eligibility::Eligibility;
use super::{Call, Statement, fixes_the_time};
use crate::pause;
use crate::plan::Route;
use crate::sql::lex::Token;
use crate::sql::lift::liftable;
use crate::sql::names::Names;
use crate::sql::quote;
use crate::sql::text::Text;
use crate::wire::oid;
use crate::wire::request::{Arguments, Types, Value};

pub const MAX_TEXT: usize = 4096;
/// Runs in a row that must fit a pattern, so that a literal which varies and can't be lifted prepares nothing.
const STREAK: u32 = 8;

pub struct HotShape {
    /// By literal, as is the pattern.
    liftable: Vec<bool>,
    pattern: RefCell<Vec<Slot>>,
    streak: Cell<u32>,
    prepared: RefCell<Option<Rc<Statement>>>,
    /// DDL may then change its result type, for which a prepared statement fails.
    pub gives_rows: bool,
    /// It can end in the check that types which a machine has inferred still hold. See `Statement::infers_types`.
    pub may_infer: bool,
    pub eligibility: Eligibility,
}

enum Slot {
    Fixed(Box<[u8]>),
    /// With its type, which for a string is unspecified.
    Lifted(u32),
}

/// The type that Postgres gives a literal. The integer whose type a minus sign would change has none.
fn type_of(literal: &[u8], may_infer: bool) -> Option<u32> {
    if literal.starts_with(b"'") {
        return may_infer.then_some(oid::UNSPECIFIED);
    }
    let digits = str::from_utf8(literal).ok().filter(|_| literal.iter().all(u8::is_ascii_digit))?;
    match digits.parse::<i64>().ok()? {
        ..0x8000_0000 => Some(oid::INT4),
        0x8000_0000 => None,
        _ => Some(oid::INT8),
    }
}

fn is_ending(letter: char) -> bool {
    letter == ';' || letter.is_ascii_whitespace()
}

impl HotShape {
    pub fn of(text: &Text<'_>, names: Names<'_>, route: &Route) -> Option<Self> {
        let is_plain = !route.has_effects() && !route.introspects && !route.effects.conduct.reads_query_text;
        let tables = || route.effects.tables.iter().flat_map(|own| names.schema.relations_named(&own.name));
        let holds_any_integer =
            |name: &str| tables().flat_map(|own| &own.columns).all(|own| own.name != name || own.type_oid == oid::INT8);
        (is_plain && !route.effects.tables.is_empty() && text.sql.len() <= MAX_TEXT).then(|| Self {
            liftable: liftable(text, holds_any_integer),
            pattern: RefCell::default(),
            streak: Cell::new(0),
            prepared: RefCell::default(),
            gives_rows: !text.is_any(0, &["insert", "update", "delete"]) || text.mentions("returning"),
            may_infer: text.is(0, "select")
                && !text.level(0).any(|at| text.is_any(at, &["offset", "fetch", "for", "into"])),
            eligibility: Eligibility::default(),
        })
    }

    /// Learns from this run, and gives what to run in its place. `is_sound` judges a new statement.
    pub fn prepared_form(
        &self,
        call: Call<'_>,
        literals: &[Token],
        standard_strings: bool,
        is_sound: impl FnOnce(&Statement, &Arguments) -> bool,
    ) -> Option<(Rc<Statement>, Arguments)> {
        let (sql, is_forced) = (&call.statement.sql, pause::is_off("prepare-probation"));
        let given = call.arguments.filter(|own| own.count() > 0);
        let (mut pattern, mut prepared) = (self.pattern.borrow_mut(), self.prepared.borrow_mut());
        let mut fits = prepared.as_ref().is_none_or(|own| given.is_none() || own.declared == call.statement.declared);
        for (at, literal) in literals.iter().map(|token| &sql[token.range()]).enumerate() {
            let lifted = || type_of(literal, self.may_infer).filter(|_| self.liftable[at] && given.is_none());
            match pattern.get_mut(at) {
                Some(Slot::Fixed(known)) if **known == *literal => continue,
                Some(Slot::Lifted(known)) if lifted() == Some(*known) => continue,
                Some(slot) => *slot = lifted().map_or_else(|| Slot::Fixed(literal.into()), Slot::Lifted),
                None => pattern
                    .push(lifted().filter(|_| is_forced).map_or_else(|| Slot::Fixed(literal.into()), Slot::Lifted)),
            }
            fits = false;
        }
        self.streak.update(|streak| if fits { streak.saturating_add(1) } else { 0 });
        prepared.take_if(|_| !fits);
        if !is_forced && (self.streak.get() < STREAK || !self.eligibility.is_eligible()) {
            return None;
        }
        let lifted =
            || literals.iter().zip(&*pattern).filter_map(|(token, slot)| Some((token.range(), slot.lifted()?)));
        let arguments = given.cloned().or_else(|| {
            let value = |(range, type_oid): (Range<usize>, u32)| match type_oid {
                oid::UNSPECIFIED => quote::unquote_string(&sql[range], standard_strings),
                _ => Some(sql[range].into()),
            };
            let values: SmallVec<[_; 4]> = lifted().map(value).collect::<Option<_>>()?;
            let values: SmallVec<[_; 4]> = values.iter().map(|own| Value::text(&own[..])).collect();
            Arguments::new(&values, &call.arguments.map(|own| own.results().codes()).unwrap_or_default()).ok()
        })?;
        if prepared.is_none() {
            let (mut text, mut types, mut copied) = (String::new(), Types::new(), 0);
            for (range, type_oid) in lifted() {
                types.push(type_oid);
                let _ = write!(text, "{} ${} ", str::from_utf8(&sql[copied..range.start]).ok()?, types.len());
                copied = range.end;
            }
            text += str::from_utf8(&sql[copied..]).ok()?;
            let types = if given.is_some() { call.statement.declared.clone() } else { types };
            let infers_types = types.len() < arguments.count() || types.contains(&oid::UNSPECIFIED);
            let statement =
                Statement { infers_types, ..Statement::named(text.trim_end_matches(is_ending).as_bytes(), types) };
            if fixes_the_time(sql) || !is_sound(&statement, &arguments) {
                self.eligibility.suspend();
                return None;
            }
            *prepared = Some(Rc::new(statement));
        }
        prepared.clone().zip(Some(arguments))
    }
}

impl Slot {
    fn lifted(&self) -> Option<u32> {
        if let Self::Lifted(type_oid) = self { Some(*type_oid) } else { None }
    }
}
