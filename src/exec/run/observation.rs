//! How a statement's unread code is being watched. `effects::observe` judges it.

use crate::placement::MachineSet;
use crate::sql::names::{Conduct, Effects};
use crate::sql::quote;

pub struct Observation {
    pub conduct: Conduct,
    /// A call of `keyway.footprint`.
    pub footprint: String,
    /// Those that have noted how things stood before it.
    pub machines: MachineSet,
    /// It uses no sharded table by itself, so that it may be run again on the other machines.
    pub is_repeatable: bool,
}

impl Observation {
    pub fn of(effects: &Effects) -> Option<Box<Self>> {
        let conduct = Some(&effects.conduct).filter(|own| own.needs_watching())?;
        // Code that is known to keep to a key may use any table's rows for that key.
        let spared = match effects.opaque_function.is_none() && effects.triggers.is_empty() {
            true => quote::text_array(effects.tables.iter().map(|table| &table.name)),
            false => "NULL".to_owned(),
        };
        let (names, writes) =
            (quote::text_array(conduct.settings.keys()), effects.tables.iter().any(|table| table.is_written));
        let footprint = format!("keyway.footprint({names}, {}, {spared}, {writes})", conduct.unread.is_some());
        let is_repeatable = effects.sharded.is_none() && effects.opaque_function.is_none() && !conduct.keeps_state;
        Some(Box::new(Self { conduct: conduct.clone(), footprint, machines: MachineSet::EMPTY, is_repeatable }))
    }
}
