//! The triggers, defaults and checks that a write sets off.

use super::Scan;
use super::conduct::assigns_column;
use crate::placement::schema::{CheckKind, Evaluated, Event, Generated, Placement, Relation, Trigger};
use crate::sql::columns::{self, Insertion};
use crate::sql::names::{Effect, Effects};
use crate::sql::text::Text;

/// What one write does to its table's columns.
pub(super) struct GivenColumns<'t> {
    text: &'t Text<'t>,
    insertions: Vec<Insertion>,
    assignments: Vec<(String, usize)>,
}

impl<'t> GivenColumns<'t> {
    pub fn of(text: &'t Text<'t>, target: usize, table: &Relation) -> Self {
        Self { text, insertions: Insertion::all(text, target, table), assignments: columns::assignments(text, target) }
    }

    /// Whether a row may get a unique value from a default. A view's table isn't known here.
    pub fn may_draw(&self, table: &Relation) -> bool {
        table.probed.iter().flat_map(|index| &index.drawn).any(|column| self.defaults(column))
            || matches!(table.placement, Placement::View { .. }) && !self.insertions.is_empty()
    }

    /// Whether the write may cause this event in a way that a constraint would notice.
    pub fn may_set_off(&self, table: &Relation, target: usize, event: Event) -> bool {
        let is_assigned = |at: usize| self.assignments.iter().any(|(own, _)| *own == table.columns[at].name);
        let matters = |at: usize| table.columns[at].is_checked || table.columns[at].is_referenced;
        match event {
            // A row that changes its key is inserted anew.
            Event::Insert if table.key().is_some_and(|(key, _)| key.iter().copied().any(is_assigned)) => true,
            Event::Update if table.rewritten_to.is_empty() && !matches!(table.placement, Placement::View { .. }) => {
                let is_computed = |at: usize| table.columns[at].generated == Some(Generated::Expression);
                may_cause(self.text, target, event)
                    && (0..table.columns.len()).any(|at| matters(at) && (is_assigned(at) || is_computed(at)))
            }
            _ => may_cause(self.text, target, event),
        }
    }

    /// Whether a row may get the column's default.
    pub fn defaults(&self, column: &str) -> bool {
        self.insertions.iter().any(|own| own.fills(self.text, column).0)
            || self.assignments.iter().any(|(own, value)| own == column && self.text.is(*value, "default"))
    }
}

impl Scan<'_> {
    /// Notes whether the write may give a unique value in place of a default that never repeats.
    pub(super) fn note_supplies(&mut self, given: &GivenColumns<'_>, table: &Relation) {
        let overrides = if let Placement::View { definition } = &table.placement {
            let effects = Scan::new(self.schema).whole(|scan| scan.names(&Text::new(definition, true), None));
            let mut tables = effects.tables.iter().flat_map(|own| self.schema.relations_named(&own.name));
            let stores = !given.insertions.is_empty() || !given.assignments.is_empty();
            stores && tables.any(|own| !own.probed.is_empty())
        } else {
            table.probed.iter().filter(|index| !index.drawn.is_empty()).any(|index| {
                given.assignments.iter().any(|(column, _)| index.columns.contains(column))
                    || given
                        .insertions
                        .iter()
                        .any(|own| index.drawn.iter().all(|column| own.fills(given.text, column).1))
            })
        };
        self.effects.add_if(Effect::Supplies | Effect::OverridesDefault, overrides);
    }

    /// Notes the other checks across machines. A machine refuses a write that needs one which was missed here.
    pub(super) fn note_checks(&mut self, table: &Relation, may_be: impl Fn(Event) -> bool) {
        for check in table.sets_off.iter().filter(|own| may_be(own.on)) {
            self.effects.flags |= match check.kind {
                CheckKind::Unique => Effect::Supplies.into(),
                CheckKind::Reference => Effect::Refers.into(),
                CheckKind::Action => Effect::Refers | Effect::Cascades,
            };
            self.effects.conduct.cascades_to.extend((check.kind == CheckKind::Action).then_some(check.family));
        }
    }

    /// For the columns that a trigger may assign.
    fn note_assignments(&mut self, table: &Relation, assigns: impl Fn(&str) -> bool) {
        let mut drawn = table.probed.iter().filter(|index| !index.drawn.is_empty()).flat_map(|index| &index.columns);
        self.effects.add_if(Effect::Supplies | Effect::OverridesDefault, drawn.any(|name| assigns(name)));
        if table.columns.iter().any(|own| own.is_checked && assigns(&own.name)) {
            self.note_checks(table, |event| event == Event::Update);
        }
    }

    /// Scans, and then goes through the sharded tables' triggers that were met, and those that they fire.
    pub fn whole(mut self, scan: impl FnOnce(&mut Self)) -> Effects {
        scan(&mut self);
        let mut next = 0;
        while let Some(trigger) = self.fired.get(next).cloned() {
            next += 1;
            let source = self.schema.trigger_function(&trigger).and_then(|own| own.source.as_deref());
            let table = self.schema.relation(&trigger.table.schema, &trigger.table.name);
            self.effects.add_if(
                Effect::ChangesKeys,
                source.zip(table).is_none_or(|(source, table)| may_change_key(source, table)),
            );
            let Some(source) = source else {
                self.unread_trigger(&trigger);
                if let Some(table) = table.filter(|_| self.effects.conduct.unread.is_some()) {
                    self.note_assignments(table, |_| true);
                }
                continue;
            };
            table.into_iter().for_each(|table| self.note_assignments(table, |name| assigns_column(source, name)));
            self.seen.clear();
            self.note_late_settings(&trigger);
            let own = self.apart(|scan| scan.body(&trigger.function.name, &Text::new(source, true)));
            let effects = &mut self.effects;
            if own.has(Effect::Plain) || own.confined_by.is_some() {
                effects.confined_by = Some(format!(
                    "a trigger of \"{}\" locks a reference row or uses a plain table",
                    trigger.table.name
                ));
                effects.conduct.confined_by_statement |= trigger.is_statement;
            }
            effects.add_if(Effect::Indexed, own.has(Effect::Indexed));
            if own.has(Effect::Supplies) && trigger.is_deferrable {
                effects.supplies_late = Some(trigger.function.name.clone());
            }
            effects.triggers.extend((own.touches_sharded() || own.has(Effect::Dynamic)).then_some(trigger));
        }
        self.implicit_casts();
        self.effects
    }

    /// All that a write sets off, given the kinds of write that it may be and the columns that may get their defaults.
    pub fn written(&mut self, table: &Relation, may_be: impl Fn(Event) -> bool, defaults: impl Fn(&str) -> bool) {
        self.note_use(table, true);
        let nextvals = &mut self.effects.conduct.nextvals;
        let is_view = matches!(table.placement, Placement::View { .. });
        nextvals.unknown |= may_be(Event::Insert) && (is_view || !table.rewritten_to.is_empty());
        let before = (nextvals.anywhere.clone(), nextvals.computed);
        self.set_off(table, may_be, defaults);
        if matches!(table.placement, Placement::Plain | Placement::Reference) {
            let nextvals = &mut self.effects.conduct.nextvals;
            nextvals.unknown |= nextvals.computed;
            (nextvals.anywhere, nextvals.computed) = before;
        }
    }

    fn set_off(&mut self, table: &Relation, may_be: impl Fn(Event) -> bool, defaults: impl Fn(&str) -> bool) {
        let fired_apart = self.fired_apart.take();
        for trigger in table.triggers_on_machines(fired_apart).filter(|own| may_be(own.on)) {
            let owner = self.schema.relation(&trigger.table.schema, &trigger.table.name);
            if trigger.on == Event::Truncate || owner.is_some_and(|owner| owner.key().is_none()) {
                self.keyless_trigger(trigger);
            } else if !self.fired.iter().any(|own| {
                (&own.table, &own.function, own.is_statement)
                    == (&trigger.table, &trigger.function, trigger.is_statement)
            }) {
                self.fired.push(trigger.clone());
            }
        }
        for column in table.columns.iter().filter(|column| defaults(&column.name)) {
            column.sequence.iter().for_each(|sequence| self.effects.conduct.nextvals.add_sequence(sequence));
            if let Some(default) = column.default.as_deref().filter(|own| self.seen.insert(own.as_ptr().addr())) {
                let own = self.apart(|scan| scan.names(&Text::new(default, true), None));
                self.evaluated(table, own, table.key().is_some(), false);
            }
        }
        for item in table.evaluates.iter().filter(|own| may_be(own.on)) {
            self.evaluate(table, item);
        }
    }

    pub(super) fn evaluate(&mut self, table: &Relation, item: &Evaluated) {
        if !self.seen.insert(std::ptr::from_ref(item).addr()) {
            return;
        }
        let (text, nextvals) = (Text::new(&item.code, true), self.effects.conduct.nextvals.clone());
        let own = self.apart(|scan| scan.names(&text, None));
        self.effects
            .add_if(Effect::FunctionWritesReference, own.has(Effect::FunctionWritesReference) && !item.is_sharded);
        // These include the defaults, which an UPDATE uses only where it says so.
        if item.on != Event::Insert {
            self.effects.conduct.nextvals = nextvals;
        }
        // As in a keyless trigger, EXECUTE counts only for the tables that it names.
        if item.is_sharded || !own.key_kinds.is_empty() || own.unseen_function.is_some() {
            let name = text.name(0).unwrap_or_default();
            let is_declared = self.schema.functions_named(&name).any(|function| function.routine.rule.is_some());
            self.evaluated(table, own, item.is_sharded, item.is_sharded && is_declared);
        }
    }

    /// `own` has the effects of an expression that runs wherever its row is.
    fn evaluated(&mut self, table: &Relation, own: Effects, is_sharded: bool, keeps_to_key: bool) {
        if is_sharded && own.has(Effect::Plain) {
            self.effects.confined_by =
                Some(format!("a default, check, policy or condition of \"{}\" uses a plain table", table.name));
        }
        if own.touches_sharded() && !keeps_to_key {
            self.unseen(own.opaque_function.unwrap_or_else(|| format!("rule on {}", table.name)));
        }
    }

    fn unread_trigger(&mut self, trigger: &Trigger) {
        self.schema.trigger_function(trigger).into_iter().for_each(|function| self.unread_function(function));
    }

    /// One that has no row with a key, and so no machine on which it could use sharded tables.
    fn keyless_trigger(&mut self, trigger: &Trigger) {
        self.unread_trigger(trigger);
        self.note_late_settings(trigger);
        let Some(function) = self.schema.trigger_function(trigger) else { return };
        // Nothing observes a TRUNCATE.
        if trigger.on == Event::Truncate && self.effects.conduct.may_read_any.as_ref() == Some(&function.name) {
            self.unseen(function.name.clone());
        }
        let Some(source) = function.source.as_deref().filter(|source| self.seen.insert(source.as_ptr().addr())) else {
            return;
        };
        if let Some(table) = self.schema.relation(&trigger.table.schema, &trigger.table.name) {
            self.note_assignments(table, |name| assigns_column(source, name));
        }
        let own = self.apart(|scan| scan.body(&function.name, &Text::new(source, true)));
        self.effects.add_if(
            Effect::FunctionWritesReference,
            own.has(Effect::FunctionWritesReference) || own.conduct.unread.is_some() && self.schema.has_reference_table,
        );
        let is_declared = trigger.on == Event::Truncate && function.routine.rule.is_some();
        // At the commit it would be too late to see what it does.
        let escapes = trigger.is_deferrable && own.conduct.unread.is_some();
        if escapes || own.unseen_function.is_some() || (!own.key_kinds.is_empty() && !is_declared) {
            self.unseen(function.name.clone());
        }
    }
}

/// Whether the write whose target starts here may be of this kind.
pub(super) fn may_cause(text: &Text<'_>, target: usize, event: Event) -> bool {
    let in_statement = |word| text.level(target).take_while(|&at| !text.is(at, ";")).any(|at| text.is(at, word));
    let is_into = text.follows(target, &["into"]);
    match event {
        Event::Insert => is_into,
        Event::Update => text.follows(target, &["update"]) || (is_into && in_statement("update")),
        Event::Delete => text.follows(target, &["from"]) || (is_into && in_statement("delete")),
        Event::Truncate | Event::Use => false,
    }
}

/// Whether a trigger names its row's key, or does more with the whole row than return it.
fn may_change_key(source: &str, table: &Relation) -> bool {
    let (text, key) = (Text::new(source, true), table.key().map_or(&[][..], |(key, _)| key));
    let is_key = |name: String| key.iter().any(|&column| table.columns[column].name == name);
    (0..text.len()).any(|at| {
        text.name(at).is_some_and(is_key)
            || (text.is(at, "new") && !text.is(at + 1, ".") && !text.follows(at, &["return"]))
    })
}
