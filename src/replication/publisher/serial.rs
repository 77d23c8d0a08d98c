//! The order of the commits that make up one transaction of the stream.
//!
//! A commit across machines holds all its locks from its marker to its end, so nothing that ends in between conflicts with it, and it
//! may pass those parts. That always leaves a commit that can go next, whole: the one that was decided first.

use std::collections::VecDeque;

use super::part::Part;

/// One machine's parts that are still to be sent: those that end at or before `bound`.
pub struct Queue<'a> {
    pub machine: i32,
    pub parts: &'a VecDeque<Part>,
    pub bound: u64,
}

impl Queue<'_> {
    fn iter(&self) -> impl Iterator<Item = &Part> {
        self.parts.iter().take_while(|part| part.end <= self.bound)
    }

    pub fn is_empty(&self) -> bool {
        self.has_passed(u64::MAX)
    }

    fn has_passed(&self, position: u64) -> bool {
        self.iter().next().is_none_or(|part| part.end > position)
    }
}

/// Each of its parts, as its queue and its place there.
pub fn next_commit(queues: &[Queue<'_>]) -> Option<Vec<(usize, usize)>> {
    let queue_of = |machine: i32| queues.iter().position(|queue| queue.machine == machine);
    let is_ready = |&(at, place): &(usize, usize)| {
        let part = &queues[at].parts[place];
        queues[at].has_passed(part.locked_at)
            && part
                .after
                .iter()
                .all(|&(source, position)| queue_of(source).is_none_or(|own| queues[own].has_passed(position)))
    };
    let whole = |at: usize, head: &Part| {
        let Some(commit) = &head.commit else { return Some(vec![(at, 0)]) };
        let find = |&machine: &i32| {
            let own = queue_of(machine)?;
            Some((own, queues[own].iter().position(|part| part.commit == head.commit)?))
        };
        commit.machines.iter().map(find).collect()
    };
    let heads = queues.iter().enumerate().filter_map(|(at, queue)| Some((at, queue.iter().next()?)));
    let ready =
        heads.filter_map(|(at, head)| Some((head.time, whole(at, head).filter(|own| own.iter().all(is_ready))?)));
    ready.min_by_key(|own| own.0).map(|own| own.1)
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::seq::IndexedRandom;
    use rand::{Rng, SeedableRng};

    use super::super::order::{Begun, Head};
    use super::super::part::Commit;
    use super::*;

    const MACHINES: usize = 3;

    /// Transactions that lock rows and then end on their machines one by one, under clocks that say anything. Gives the logs, in which
    /// `changes` numbers each part's transaction, and the pairs of transactions that must keep their order.
    fn history(random: &mut StdRng) -> ([VecDeque<Part>; MACHINES], Vec<(u64, u64)>) {
        let (mut logs, mut order): ([VecDeque<Part>; MACHINES], Vec<_>) = Default::default();
        let (mut holders, mut open) = ([[None; 4]; MACHINES], Vec::<(usize, Part)>::new());
        for now in (1..).take_while(|now| *now < 200) {
            if now < 150 && open.len() < 8 && random.random_bool(0.5) {
                let count = random.random_range(1..=MACHINES);
                let machines: Vec<i32> = [0, 1, 2].choose_multiple(random, count).copied().collect();
                let rows: Vec<(usize, usize)> =
                    machines.iter().map(|&at| (at as usize, random.random_range(0..4))).collect();
                if rows
                    .iter()
                    .any(|&(at, row)| open.iter().any(|own| own.0 == at && Some(own.1.changes) == holders[at][row]))
                {
                    continue;
                }
                let read = random.random_range(0..MACHINES);
                let is_reading = !machines.contains(&(read as i32));
                order.extend(logs[read].iter().filter(|_| is_reading).map(|part| (part.changes, now)));
                for (at, row) in rows {
                    order.extend(holders[at][row].replace(now).map(|earlier| (earlier, now)));
                    let mut part = Part::default();
                    part.commit = (count > 1).then(|| Commit { name: now.to_string(), machines: machines.clone() });
                    (part.changes, part.locked_at, part.time) = (now, if count > 1 { now } else { 0 }, random.random());
                    part.after.extend(is_reading.then_some((read as i32, now)));
                    open.push((at, part));
                }
            } else if !open.is_empty() {
                let (at, mut part) = open.swap_remove(random.random_range(0..open.len()));
                part.end = now;
                logs[at].push_back(part);
            }
        }
        (logs, order)
    }

    #[test]
    fn any_history_comes_in_whole_commits_and_keeps_the_order_of_its_conflicts() {
        for seed in 0..300 {
            let ((mut logs, order), mut sent) = (history(&mut StdRng::seed_from_u64(seed)), Vec::new());
            while logs.iter().any(|log| !log.is_empty()) {
                let (mut taken, mut bounds, mut begun) = ([0; MACHINES], [0; MACHINES], Begun::default());
                while taken == [0; MACHINES] || !begun.is_empty() {
                    let head =
                        |at: usize| Head { machine: at as i32, part: logs[at].get(taken[at]), position: u64::MAX };
                    for at in begun.take_next(&[0, 1, 2].map(head)).unwrap() {
                        (bounds[at], taken[at]) = (logs[at][taken[at]].end, taken[at] + 1);
                    }
                }
                while let Some(commit) =
                    next_commit(&[0, 1, 2].map(|at| Queue { machine: at as i32, parts: &logs[at], bound: bounds[at] }))
                {
                    sent.push(logs[commit[0].0][commit[0].1].changes);
                    for (at, place) in commit {
                        assert_eq!(logs[at].remove(place).map(|part| part.changes).as_ref(), sent.last());
                        taken[at] -= 1;
                    }
                }
                assert_eq!(taken, [0; MACHINES], "seed {seed}");
            }
            let place = |number| sent.iter().position(|own| *own == number).unwrap();
            assert!(order.iter().all(|&(earlier, later)| place(earlier) < place(later)), "seed {seed}");
        }
    }
}
