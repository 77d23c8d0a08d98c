//! Which machines' next parts go next. Each machine's keep their order, and otherwise the earliest goes first.
//!
//! Two commits may have ended in opposite orders on two machines. One is then *begun* with a single part, and all that lies
//! before its other parts joins it in one transaction.

use super::part::{Commit, Part};

/// What is known of one machine.
pub struct Head<'a> {
    pub machine: i32,
    pub part: Option<&'a Part>,
    /// It has no other part that ends at or before this.
    pub position: u64,
}

impl Head<'_> {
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
            part.after.and_then(|(source, position)| place(source).filter(|&own| !heads[own].has_passed(position)))
        };
        let mut path = Vec::new();
        while !path.contains(&at) {
            path.push(at);
            let part = heads[at].part?;
            let Some(commit) = part.commit.as_ref().filter(|own| !self.has(own)) else {
                let Some(source) = awaited(part) else { return Some(vec![at]) };
                at = source;
                continue;
            };
            let places: Vec<usize> = commit.machines.iter().map(|&machine| place(machine)).collect::<Option<_>>()?;
            match places.iter().find(|&&own| heads[own].part.and_then(|part| part.commit.as_ref()) != Some(commit)) {
                Some(&behind) => at = behind,
                None => return Some(places),
            }
        }
        // The parts of a TRUNCATE must be sent together.
        let may_begin = |own: &usize| heads[*own].part.is_some_and(|part| part.commit.is_some() && !part.has_truncate);
        path.into_iter().skip_while(|own| *own != at).find(may_begin).map(|own| vec![own])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each part is a name, with its machines if it has several, or `>` and the position on machine 0 that it follows.
    fn merged(logs: [&str; 2]) -> String {
        let read = |(text, end): (&str, u64)| {
            let mut part = Part::default();
            (part.end, part.time) = (end, end as i64);
            part.commit =
                text.starts_with(char::is_uppercase).then(|| Commit { name: text.to_owned(), machines: vec![0, 1] });
            part.after = text.strip_prefix('>').map(|position| (0, position.parse().unwrap()));
            (text.to_owned(), part)
        };
        let logs = logs.map(|log| log.split(' ').zip(1..).map(read).collect::<Vec<_>>());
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
        assert_eq!(merged(["a b c", ">3 d"]), "a b c >3 d ");
        assert_eq!(merged(["a A", "b"]), "a b ");
        assert_eq!(merged(["a", ">5 b"]), "a ");
    }
}
