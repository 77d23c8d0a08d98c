//! The triggers, defaults and checks that a write sets off.

use super::Scan;
use super::conduct::assigns_unique;
use crate::placement::schema::{Event, Relation, Trigger};
use crate::sql::names::Reach;
use crate::sql::text::Text;

impl Scan<'_> {
    /// Scans, and then goes through the sharded tables' triggers that were met, and those that they fire.
    pub fn whole(mut self, scan: impl FnOnce(&mut Self)) -> Reach {
        scan(&mut self);
        let mut next = 0;
        while let Some(trigger) = self.fired.get(next).cloned() {
            next += 1;
            let source = self.schema.trigger_function(&trigger).and_then(|own| own.source.as_deref());
            let table = self.schema.relation(&trigger.table.schema, &trigger.table.name);
            self.reach.changes_keys |= source.zip(table).is_none_or(|(source, table)| may_change_key(source, table));
            let Some(source) = source else {
                self.unread_trigger(&trigger);
                self.reach.supplies |=
                    table.is_some_and(|table| !table.probed.is_empty()) && self.reach.conduct.unread.is_some();
                continue;
            };
            self.reach.supplies |= table.is_some_and(|table| assigns_unique(source, table));
            self.seen.clear();
            let own = self.apart(|scan| scan.body(&trigger.function.name, source));
            let reach = &mut self.reach;
            if own.plain || own.confined_by.is_some() {
                reach.confined_by = Some(format!(
                    "a trigger of \"{}\" locks a reference row or uses a plain table",
                    trigger.table.name
                ));
            }
            reach.indexed |= own.indexed;
            reach.triggers.extend((own.touches_sharded() || own.dynamic).then_some(trigger));
        }
        self.reach
    }

    /// All that a write sets off, given the kinds of write that it may be.
    pub fn written(&mut self, table: &Relation, may_be: impl Fn(Event) -> bool) {
        self.note_use(table, true);
        for trigger in table.fires.iter().filter(|own| may_be(own.on)) {
            let owner = self.schema.relation(&trigger.table.schema, &trigger.table.name);
            if trigger.on == Event::Truncate || owner.is_some_and(|owner| owner.key().is_none()) {
                self.keyless_trigger(trigger);
            } else if !self.fired.iter().any(|own| own.table == trigger.table && own.function == trigger.function) {
                self.fired.push(trigger.clone());
            }
        }
        // Tables and views have different addresses from their lists of columns.
        if self.seen.insert(table.columns.as_ptr().addr()) {
            let defaults = table.columns.iter().filter_map(|column| column.default.as_deref());
            let own = self.apart(|scan| defaults.for_each(|default| scan.names(&Text::new(default, true), None)));
            self.evaluated(table, own, table.key().is_some(), false);
        }
        for item in table.evaluates.iter().filter(|own| may_be(own.on)) {
            if self.seen.insert(std::ptr::from_ref(item).addr()) {
                let text = Text::new(&item.code, true);
                let own = self.apart(|scan| scan.names(&text, None));
                // As in a keyless trigger, EXECUTE counts only for the tables that it names.
                if !item.is_sharded && own.key_kinds.is_empty() && own.unseen_function.is_none() {
                    continue;
                }
                let name = text.name(0).unwrap_or_default();
                let is_declared = self.schema.functions_named(&name).any(|function| function.routine.rule.is_some());
                self.evaluated(table, own, item.is_sharded, item.is_sharded && is_declared);
            }
        }
    }

    /// `own` is the reach of an expression that runs wherever its row is.
    fn evaluated(&mut self, table: &Relation, own: Reach, is_sharded: bool, keeps_to_key: bool) {
        if is_sharded && own.plain {
            self.reach.confined_by =
                Some(format!("a default, check or condition of \"{}\" uses a plain table", table.name));
        }
        if own.touches_sharded() && !keeps_to_key {
            self.unseen(own.opaque_function.unwrap_or_else(|| format!("rule on {}", table.name)));
        }
    }

    fn unread_trigger(&mut self, trigger: &Trigger) {
        if self.schema.trigger_function(trigger).is_some_and(|function| function.unread.is_some()) {
            self.reach.conduct.unread.get_or_insert_with(|| trigger.function.name.clone());
        }
    }

    /// One that has no row with a key, and so no machine on which it could use sharded tables.
    fn keyless_trigger(&mut self, trigger: &Trigger) {
        self.unread_trigger(trigger);
        let Some(function) = self.schema.trigger_function(trigger) else { return };
        let Some(source) = function.source.as_deref().filter(|source| self.seen.insert(source.as_ptr().addr())) else {
            return;
        };
        let own = self.apart(|scan| scan.body(&function.name, source));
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
