//! Choosing victims from who waits for whom.

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};

/// One transaction on one machine. Its start tells it from later ones on the same connection.
#[derive(Clone, Copy, Debug, Deserialize, Serialize, PartialEq, Eq, Hash)]
pub struct Backend {
    pub machine: i32,
    pub pid: i32,
    pub transaction_start: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Wait {
    pub waiter: Backend,
    pub statement_start: i64,
    pub holder: Backend,
}

/// The backends of one client's transaction.
#[derive(Debug, Deserialize, Serialize)]
pub struct Group {
    pub proxy: String,
    pub number: u64,
    /// Its statement would start over, and its client would not notice. It then counts as the youngest.
    pub yields: bool,
    pub backends: Vec<Backend>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Node {
    /// By age, oldest first.
    Group(usize),
    Alone(Backend),
}

/// The youngest group of each cycle that spans machines and that an earlier victim doesn't break.
/// A cycle within one machine is left to Postgres, which can often end it by reordering its queues.
pub fn victims<'a>(groups: &'a [Group], waits: &[Wait]) -> Vec<&'a Group> {
    let mut groups: Vec<&Group> = groups.iter().collect();
    groups.sort_by_key(|group| {
        (group.yields, group.backends.iter().map(|backend| backend.transaction_start).min(), &group.proxy, group.number)
    });
    let ranks: HashMap<Backend, usize> = (groups.iter().enumerate())
        .flat_map(|(rank, group)| group.backends.iter().map(move |&backend| (backend, rank)))
        .collect();
    let node = |backend: Backend| ranks.get(&backend).map_or(Node::Alone(backend), |&rank| Node::Group(rank));
    let mut edges: HashMap<Node, Vec<(Node, i32)>> = HashMap::new();
    for wait in waits {
        edges.entry(node(wait.waiter)).or_default().push((node(wait.holder), wait.waiter.machine));
    }

    let mut victims = Vec::new();
    for (rank, group) in groups.into_iter().enumerate() {
        if closes_cycle(&edges, rank) {
            edges.remove(&Node::Group(rank));
            victims.push(group);
        }
    }
    victims
}

/// Whether waits on more than one machine lead from this group back to it through no younger group.
fn closes_cycle(edges: &HashMap<Node, Vec<(Node, i32)>>, rank: usize) -> bool {
    let from = |node: Node| edges.get(&node).into_iter().flatten();
    // Each step carries the one machine that its path has stayed on, if it has.
    let mut steps: Vec<(Node, Option<i32>)> = from(Node::Group(rank)).map(|&(next, on)| (next, Some(on))).collect();
    let mut seen = HashSet::new();
    while let Some((node, only)) = steps.pop() {
        match node {
            Node::Group(other) if other == rank && only.is_none() => return true,
            Node::Group(other) if other >= rank => {}
            _ if seen.insert((node, only)) => {
                steps.extend(from(node).map(|&(next, on)| (next, only.filter(|&machine| machine == on))));
            }
            _ => {}
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    fn backend(machine: i32, client: i32) -> Backend {
        Backend { machine, pid: client, transaction_start: client.into() }
    }

    /// Clients 0 to 3 span both machines, a higher number is younger, and 0 yields. Each wait is a machine, a
    /// waiter and a holder.
    fn losers(waits: &[(i32, i32, i32)]) -> Vec<u64> {
        let group = |client: i32| Group {
            proxy: String::new(),
            number: client as u64,
            yields: client == 0,
            backends: vec![backend(1, client), backend(2, client)],
        };
        let wait = |&(on, waiter, holder): &(i32, i32, i32)| Wait {
            waiter: backend(on, waiter),
            statement_start: 0,
            holder: backend(on, holder),
        };
        let waits: Vec<Wait> = waits.iter().map(wait).collect();
        victims(&[3, 1, 0, 2].map(group), &waits).iter().map(|group| group.number).collect()
    }

    #[test]
    fn a_cycle_loses_its_youngest() {
        assert_eq!(losers(&[(1, 1, 2), (2, 2, 1)]), [2]);
        assert_eq!(losers(&[(1, 1, 3), (1, 3, 2), (2, 2, 1)]), [3]);
    }

    #[test]
    fn a_cycle_may_pass_through_a_transaction_on_one_machine() {
        assert_eq!(losers(&[(1, 1, 9), (1, 9, 2), (2, 2, 1)]), [2]);
    }

    #[test]
    fn a_statement_that_yields_is_cancelled_first() {
        assert_eq!(losers(&[(1, 0, 2), (2, 2, 0)]), [0]);
    }

    #[test]
    fn those_who_only_wait_are_spared() {
        assert!(losers(&[(1, 1, 2), (2, 2, 3)]).is_empty());
        assert_eq!(losers(&[(1, 1, 2), (2, 2, 1), (1, 3, 2)]), [2]);
    }

    #[test]
    fn one_victim_can_break_two_cycles() {
        assert_eq!(losers(&[(1, 1, 2), (2, 2, 1), (1, 3, 2), (2, 2, 3)]), [2]);
    }

    #[test]
    fn a_cycle_on_one_machine_is_left_to_postgres() {
        assert!(losers(&[(1, 1, 2), (1, 2, 1)]).is_empty());
    }
}
