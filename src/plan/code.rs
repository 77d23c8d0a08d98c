//! Where a DO block can run. Its SQL statements are routed one by one, and a variable is never taken
//! for a key, so it stays within one machine only if its own literals say so.

use super::body;
use super::route::{Route, route};
use crate::placement::{MachineSet, ShardMap};
use crate::sql::constant::Values;
use crate::sql::names::{Effect, Names};
use crate::sql::text::Text;
use crate::wire::request::Arguments;

/// The machines that the code's statements need; `None` if some use of a table can't be followed.
pub fn machines_of_code(code: &str, names: Names<'_>, map: &ShardMap, max_depth: usize) -> Option<MachineSet> {
    let mut machines = MachineSet::EMPTY;
    for body::Statement { sql, is_query } in body::read(code)?.statements {
        let statement = Text::new(&sql, true);
        let effects = names.effects(&statement);
        if !is_query && !effects.touches_sharded() && !effects.has(Effect::Reference) {
            continue;
        }
        // Global indexes, constraints across machines and unread code are seen to once, after the whole block.
        let mut route = Route { indexes: false, ..route(&statement, names, max_depth).ok()? };
        route.effects.flags.remove(Effect::Supplies | Effect::Refers);
        route.effects.conduct = Default::default();
        if route.has_effects() && !route.needs_home {
            return None;
        }
        let literals: Vec<_> = statement.tokens.iter().copied().filter(|token| token.is_literal()).collect();
        let arguments = &Arguments::default();
        let values = Values { sql: sql.as_bytes(), literals: &literals, standard_strings: true, arguments, types: &[] };
        machines = machines.union(route.machines(&values, map));
    }
    Some(machines)
}
