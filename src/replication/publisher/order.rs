//! Which parts make up the next transaction of the stream. Each machine's keep their order, a part follows those that its markers
//! name, and otherwise the earliest goes first.
//!
//! Two commits may have ended in opposite orders on two machines, so that no cut lies between them. One is then *begun* with a single
//! part, and all that lies before its other parts joins it in one transaction. `serial` puts those in order.

use super::part::{Commit, Part};

/// What is known of one machine.
pub struct Head<'a> {
    pub machine: i32,
    pub part: Option<&'a Part>,
    /// It has no other part that ends at or before this.
    pub position: u64,
}

impl Head<'_> {
    pub fn is_finished(&self) -> bool {
        self.part.is_none() && self.position == u64::MAX
    }

    /// Where to cut its log for a position that it has passed. Postgres skips a commit when it is started inside one.
    pub fn cut_for(&self, position: u64) -> Option<u64> {
        self.has_passed(position).then(|| self.part.map_or(position, |part| part.start.min(position)))
    }

    fn has_passed(&self, position: u64) -> bool {
        self.part.map_or(self.position >= position, |part| part.end > position)
    }
}

/// The commits that have been begun, each with the machines whose parts are still to come.
#[derive(Default)]
pub struct Begun(Vec<Commit>);

impl Begun {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn has(&self, commit: &Commit) -> bool {
        self.0.iter().any(|own| own.name == commit.name)
    }

    /// The places of the heads to take together. Nothing if more must be read first.
    pub fn take_next(&mut self, heads: &[Head<'_>]) -> Option<Vec<usize>> {
        let chosen = self.choose(heads)?;
        if let Some(commit) =
            heads[chosen[0]].part.and_then(|part| part.commit.as_ref()).filter(|own| own.machines.len() > chosen.len())
        {
            if !self.has(commit) {
                self.0.push(commit.clone());
            }
            let own = self.0.iter_mut().find(|own| own.name == commit.name)?;
            own.machines.retain(|machine| *machine != heads[chosen[0]].machine);
            self.0.retain(|own| !own.machines.is_empty());
        }
        Some(chosen)
    }

    fn choose(&self, heads: &[Head<'_>]) -> Option<Vec<usize>> {
        let place = |machine: i32| heads.iter().position(|head| head.machine == machine);
        let mut at = match self.0.first() {
            Some(commit) => place(commit.machines[0])?,
            None => (0..heads.len())
                .filter(|&at| heads[at].part.is_some())
                .min_by_key(|&at| heads[at].part.map(|part| part.time))?,
        };
        // A machine that has left was read to its end.
        let awaited = |part: &Part| {
            part.after
                .iter()
                .find_map(|&(source, position)| place(source).filter(|&own| !heads[own].has_passed(position)))
        };
        let mut path = Vec::new();
        while !path.contains(&at) {
            path.push(at);
            let part = heads[at].part?;
            if let Some(source) = awaited(part) {
                at = source;
                continue;
            }
            let Some(commit) = part.commit.as_ref().filter(|own| !self.has(own)) else { return Some(vec![at]) };
            let places: Vec<usize> = commit.machines.iter().map(|&machine| place(machine)).collect::<Option<_>>()?;
            let is_ready = |part: &Part| part.commit.as_ref() == Some(commit) && awaited(part).is_none();
            match places.iter().find(|&&own| !heads[own].part.is_some_and(is_ready)) {
                Some(&behind) => at = behind,
                None => return Some(places),
            }
        }
        let may_begin = |own: &usize| heads[*own].part.is_some_and(|part| awaited(part).is_none());
        path.into_iter().skip_while(|own| *own != at).find(may_begin).map(|own| vec![own])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each part is a name, with its machines if it has several. After `>` is the position on the other machine that it follows.
    fn merged(logs: [&str; 2]) -> String {
        let read = |other: i32, text: &str, end: u64| {
            let (name, after) = text.split_once('>').unwrap_or((text, ""));
            let mut part = Part::default();
            (part.end, part.time) = (end, end as i64);
            part.commit =
                name.starts_with(char::is_uppercase).then(|| Commit { name: name.to_owned(), machines: vec![0, 1] });
            part.after.extend(after.parse().map(|position| (other, position)));
            (name.to_owned(), part)
        };
        let logs = [0, 1]
            .map(|at| Vec::from_iter(logs[at].split(' ').zip(1..).map(|(text, end)| read(1 - at as i32, text, end))));
        let (mut taken, mut begun, mut order) = ([0, 0], Begun::default(), String::new());
        loop {
            let head = |at: usize| Head {
                machine: at as i32,
                part: logs[at].get(taken[at]).map(|own| &own.1),
                position: logs[at].len() as u64,
            };
            let Some(chosen) = begun.take_next(&[head(0), head(1)]) else { return order };
            for at in chosen {
                order += &logs[at][taken[at]].0;
                taken[at] += 1;
            }
            order += if begun.is_empty() { " " } else { "+" };
        }
    }

    #[test]
    fn commits_stay_whole_and_each_machine_keeps_its_order() {
        assert_eq!(merged(["A a", "b c A"]), "b c AA a ");
        assert_eq!(merged(["A B a", "B A"]), "A+BB+A a ");
        assert_eq!(merged(["a A", "b"]), "a b ");
    }

    #[test]
    fn no_cut_lies_inside_a_commit() {
        let mut part = Part::default();
        (part.start, part.end) = (100, 150);
        let head = Head { machine: 0, part: Some(&part), position: 200 };
        assert_eq!([90, 100, 120, 150].map(|own| head.cut_for(own)), [Some(90), Some(100), Some(100), None]);
    }

    #[test]
    fn a_part_follows_what_its_marker_names_whatever_the_clocks_say() {
        assert_eq!(merged(["a b c", "d>3 e"]), "a b c d e ");
        assert_eq!(merged(["a", "b>5"]), "a ");
        assert_eq!(merged(["B A", "A>1 B"]), "B+AA+B ");
        assert_eq!(merged(["A>1 B", "B A"]), "B+AA+B ");
        assert_eq!(merged(["A", "b>1 A"]), "A+b+A ");
    }
}
