//! Choosing where each shard should be. No sockets and no clock.
//!
//! What a plan costs is the bytes that it moves and the pairs of machines that it moves them between. So data
//! goes only from machines above their due to machines below it, in runs of neighbouring shards. Passes repeat
//! until one changes nothing, which is why a second plan is empty. They end, since each shard that moves lowers
//! the fuller of its two machines.

use std::cmp::Reverse;

/// With less data than this, sizes say nothing about what is to come, and shards are counted instead.
const LITTLE_DATA: u64 = 256 << 10;

/// A shard this many times smaller than the mean counts as empty. All such hold under 1% of the data.
const NEGLIGIBLE: u64 = 100;

/// A shard with more than this part of the data is placed by itself when its machine is drained.
const LUMP: f64 = 1.0 / 512.0;

#[derive(Clone, Copy, Debug)]
pub struct Machine {
    pub weight: f64,
    pub draining: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Shard {
    /// A position among the machines.
    pub owner: usize,
    pub bytes: u64,
    pub pinned: bool,
}

/// Each shard's new owner. `threshold` is how far a machine may be from its due, as a part of that due.
pub fn owners(machines: &[Machine], shards: &[Shard], threshold: f64) -> Vec<usize> {
    let total: u64 = shards.iter().map(|shard| shard.bytes).sum();
    let negligible = total / NEGLIGIBLE / shards.len().max(1) as u64;
    let size = |shard: &Shard| match shard.bytes {
        _ if total < LITTLE_DATA => 1.0,
        bytes if bytes <= negligible => 0.0,
        bytes => bytes as f64,
    };
    let mut layout = Layout::new(machines, shards, shards.iter().map(size).collect(), threshold);
    if !layout.active.is_empty() {
        layout.evacuate();
        while layout.even_out() || layout.move_lump() {}
        layout.spread_empty_shards();
    }
    layout.owners
}

struct Layout<'a> {
    machines: &'a [Machine],
    /// As they were at the start.
    shards: &'a [Shard],
    threshold: f64,
    /// The machines that aren't draining.
    active: Vec<usize>,
    /// By shard, as is the next.
    sizes: Vec<f64>,
    owners: Vec<usize>,
    /// By machine. Sizes are whole numbers, so these sums are exact.
    loads: Vec<f64>,
}

impl<'a> Layout<'a> {
    fn new(machines: &'a [Machine], shards: &'a [Shard], sizes: Vec<f64>, threshold: f64) -> Self {
        let active = (0..machines.len()).filter(|&machine| !machines[machine].draining).collect();
        let owners = shards.iter().map(|shard| shard.owner).collect();
        let mut layout = Self { machines, shards, threshold, active, sizes, owners, loads: Vec::new() };
        layout.loads = layout.sum(|shard| layout.sizes[shard]);
        layout
    }

    fn sum(&self, measure: impl Fn(usize) -> f64) -> Vec<f64> {
        let mut sums = vec![0.0; self.machines.len()];
        self.owners.iter().enumerate().for_each(|(shard, &owner)| sums[owner] += measure(shard));
        sums
    }

    fn give(&mut self, shard: usize, target: usize) {
        self.loads[self.owners[shard]] -= self.sizes[shard];
        self.loads[target] += self.sizes[shard];
        self.owners[shard] = target;
    }

    /// A machine's shards that may move, from the highest down.
    fn movable(&self, machine: usize) -> Vec<usize> {
        (0..self.owners.len())
            .rev()
            .filter(|&shard| self.owners[shard] == machine && !self.shards[shard].pinned)
            .collect()
    }

    fn level(&self, machine: usize, change: f64) -> f64 {
        (self.loads[machine] + change) / self.machines[machine].weight
    }

    /// The machine that would be least full with `size` more.
    fn roomiest(&self, size: f64) -> usize {
        let lowest = self.active.iter().min_by(|&&a, &&b| self.level(a, size).total_cmp(&self.level(b, size)));
        lowest.copied().unwrap_or_default()
    }

    /// Shares the sum of `loads` by weight. No machine's due is below its floor, and that is all that a
    /// draining one gets.
    fn dues(&self, loads: &[f64], floors: &[f64]) -> Vec<f64> {
        let (mut dues, mut open) = (floors.to_vec(), self.active.clone());
        loop {
            let rest =
                loads.iter().sum::<f64>() - floors.iter().sum::<f64>() + open.iter().map(|&m| floors[m]).sum::<f64>();
            let level = rest / open.iter().map(|&machine| self.machines[machine].weight).sum::<f64>();
            let share = |machine: usize| level * self.machines[machine].weight;
            if open.extract_if(.., |machine| floors[*machine] > share(*machine)).count() == 0 {
                open.iter().for_each(|&machine| dues[machine] = share(machine));
                return dues;
            }
        }
    }

    fn pinned_loads(&self) -> Vec<f64> {
        self.sum(|shard| if self.shards[shard].pinned { self.sizes[shard] } else { 0.0 })
    }

    fn is_off(&self, machine: usize, dues: &[f64], threshold: f64) -> bool {
        (self.loads[machine] - dues[machine]).abs() > threshold * dues[machine]
    }

    /// Moves what fits in `amount`. It doesn't prefer large shards: those of a sample are mostly lucky ones.
    fn transfer(&mut self, source: usize, target: usize, mut amount: f64) -> bool {
        let before = self.loads[target];
        for shard in self.movable(source) {
            if self.sizes[shard] > 0.0 && self.sizes[shard] <= amount {
                amount -= self.sizes[shard];
                self.give(shard, target);
            }
        }
        self.loads[target] > before
    }

    fn evacuate(&mut self) {
        let draining: Vec<usize> =
            (0..self.machines.len()).filter(|&machine| self.machines[machine].draining).collect();
        self.scatter(&draining, self.loads.iter().sum::<f64>() * LUMP);
        let mut floors = self.pinned_loads();
        self.active.iter().for_each(|&machine| floors[machine] = self.loads[machine]);
        let dues = self.dues(&self.loads, &floors);
        for &source in &draining {
            for target in self.active.clone() {
                self.transfer(source, target, dues[target] - self.loads[target]);
            }
        }
        self.scatter(&draining, 0.0);
    }

    /// Places each shard of `sources` that is larger than `least`, the largest first.
    fn scatter(&mut self, sources: &[usize], least: f64) {
        let mut shards: Vec<usize> = sources.iter().flat_map(|&source| self.movable(source)).collect();
        shards.retain(|&shard| self.sizes[shard] > least);
        shards.sort_by_key(|&shard| Reverse(self.sizes[shard] as u64));
        for shard in shards {
            self.give(shard, self.roomiest(self.sizes[shard]));
        }
    }

    /// One pass from the machines above their due to those below. A shard can't be split, so a
    /// machine's due is at least its largest.
    fn even_out(&mut self) -> bool {
        let mut floors = self.pinned_loads();
        for (&owner, &size) in self.owners.iter().zip(&self.sizes).filter(|(owner, _)| !self.machines[**owner].draining)
        {
            floors[owner] = floors[owner].max(size);
        }
        let dues = self.dues(&self.loads, &floors);
        let was_off: Vec<bool> = (0..dues.len()).map(|machine| self.is_off(machine, &dues, self.threshold)).collect();
        let mut order = self.active.clone();
        order.sort_by(|&a, &b| (self.loads[b] - dues[b]).total_cmp(&(self.loads[a] - dues[a])));

        let mut changed = false;
        for &source in &order {
            for &target in order.iter().rev() {
                // A machine that was off is brought well within the threshold, so that it stays there.
                let needs = |machine: usize| was_off[machine] && self.is_off(machine, &dues, self.threshold / 4.0);
                let amount = (self.loads[source] - dues[source]).min(dues[target] - self.loads[target]);
                if amount >= 1.0 && (needs(source) || needs(target)) {
                    changed |= self.transfer(source, target, amount);
                }
            }
        }
        changed
    }

    /// Moves one shard that is too large for `even_out`, if that makes a real difference.
    fn move_lump(&mut self) -> bool {
        let dues = self.dues(&self.loads, &self.pinned_loads());
        let mut sources = self.active.clone();
        sources.sort_by(|&a, &b| self.level(b, 0.0).total_cmp(&self.level(a, 0.0)));
        for source in sources {
            let goal = self.level(source, 0.0) * (1.0 - (self.threshold / 2.0).max(1e-3));
            let option = |shard: usize| {
                let size = self.sizes[shard];
                let target = (self.level(source, -size) < goal).then(|| self.roomiest(size))?;
                let fuller = self.level(source, -size).max(self.level(target, size));
                let is_needed = [source, target].iter().any(|&machine| self.is_off(machine, &dues, self.threshold));
                (is_needed && fuller < goal).then_some((fuller, size, shard, target))
            };
            let options = self.movable(source).into_iter().filter_map(option);
            if let Some((.., shard, target)) = options.min_by(|a, b| a.0.total_cmp(&b.0).then(a.1.total_cmp(&b.1))) {
                self.give(shard, target);
                return true;
            }
        }
        false
    }

    /// Empty shards are where new keys will land, so they even out the counts. They cause a move of their own
    /// only off a draining machine, or to one that is short of both data and shards.
    fn spread_empty_shards(&mut self) {
        let mut counts = self.sum(|_| 1.0);
        let fixed = self.sum(|shard| f64::from(self.shards[shard].pinned || self.sizes[shard] > 0.0));
        let (count_dues, dues) = (self.dues(&counts, &fixed), self.dues(&self.loads, &self.pinned_loads()));
        let is_short = |have: f64, due: f64| have < due * (1.0 - self.threshold);
        let needy: Vec<bool> =
            (0..dues.len()).map(|m| is_short(self.loads[m], dues[m]) && is_short(counts[m], count_dues[m])).collect();
        let mut paired = vec![vec![false; dues.len()]; dues.len()];
        self.shards.iter().zip(&self.owners).for_each(|(shard, &owner)| paired[shard.owner][owner] = true);

        // Draining machines go first, since they may overfill others.
        let mut sources: Vec<usize> = (0..dues.len()).collect();
        sources.sort_by_key(|&source| !self.machines[source].draining);
        for source in sources {
            let draining = self.machines[source].draining;
            let mut empty =
                self.movable(source).into_iter().filter(|&shard| self.sizes[shard] == 0.0).collect::<Vec<_>>();
            for target in self.active.clone().into_iter().filter(|&to| draining || needy[to] || paired[source][to]) {
                let amount = (counts[source] - count_dues[source]).min(count_dues[target] - counts[target]);
                let amount = if draining { amount.ceil() } else { amount };
                for shard in empty.drain(..empty.len().min(amount as usize)) {
                    self.give(shard, target);
                    counts[source] -= 1.0;
                    counts[target] += 1.0;
                }
            }
            // What the others' counts have no room for.
            let last = self.roomiest(0.0);
            for shard in empty.into_iter().filter(|_| draining) {
                self.give(shard, last);
                counts[last] += 1.0;
            }
        }
    }
}
