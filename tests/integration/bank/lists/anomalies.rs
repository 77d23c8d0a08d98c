//! Checking a history against the lists as the machines finally have them.

use std::collections::{BTreeMap, HashMap};

use super::{Event, History, LISTS};
use crate::support::{Cluster, Told};

type Lists = BTreeMap<i64, Vec<i64>>;

/// Each starts with its kind, and a colon.
pub async fn anomalies(cluster: &Cluster, history: &History) -> Vec<String> {
    let (mut lists, mut found) = (Lists::new(), Vec::new());
    for index in 0..cluster.machines.count {
        for row in cluster.machine(index).await.query("SELECT name, items FROM lists", &[]).await.unwrap() {
            found
                .extend(lists.insert(row.get(0), row.get(1)).map(|_| format!("doubled row: {}", row.get::<_, i64>(0))));
        }
    }
    found.extend((0..LISTS).filter(|name| !lists.contains_key(name)).map(|name| format!("lost row: {name}")));
    found.extend(check(history, &lists));
    found
}

fn check(history: &History, lists: &Lists) -> Vec<String> {
    let mut found = Vec::new();
    // By append: each list that has it, and that list's length once it did.
    let mut places: HashMap<i64, Vec<(i64, usize)>> = HashMap::new();
    for (&name, items) in lists {
        items.iter().zip(1..).for_each(|(&id, length)| places.entry(id).or_default().push((name, length)));
    }
    for ((names, told), id) in history.appends.iter().zip(0..) {
        let present: Vec<i64> = places.entry(id).or_default().iter().map(|(name, _)| *name).collect();
        match told {
            Told::Failed | Told::Unknown if present.is_empty() => {}
            Told::Committed | Told::Unknown if present == *names => {}
            Told::Failed => found.push(format!("failed append kept: {id} is in lists {present:?}")),
            _ => found.push(format!("lost update: {id} ({told:?}) went to lists {names:?}, and is in {present:?}")),
        }
    }
    for (number, events) in history.sessions.iter().enumerate() {
        let mut session = Seen { lists, places: &places, least: HashMap::new() };
        let own = events.iter().filter_map(|event| session.follow(event).err());
        found.extend(own.map(|anomaly| format!("{anomaly}, in session {number}")));
    }
    found
}

/// What one session has seen.
struct Seen<'a> {
    lists: &'a Lists,
    places: &'a HashMap<i64, Vec<(i64, usize)>>,
    /// By list: the length that it must have from now on.
    least: HashMap<i64, usize>,
}

impl Seen<'_> {
    fn see(&mut self, id: i64) {
        for &(name, length) in self.places.get(&id).into_iter().flatten() {
            let least = self.least.entry(name).or_default();
            *least = length.max(*least);
        }
    }

    fn too_short(&self, rows: &[(i64, Vec<i64>)]) -> Option<String> {
        rows.iter().find_map(|(name, items)| {
            let least = self.least.get(name).filter(|least| items.len() < **least)?;
            Some(format!("list {name} lacked append {}", self.lists[name][least - 1]))
        })
    }

    fn follow(&mut self, event: &Event) -> Result<(), String> {
        let (asked, rows) = match event {
            Event::Read { asked, rows } => (asked, rows),
            Event::Deadlock => return Err("false deadlock: an append got 40P01".to_owned()),
            Event::Committed(id) => {
                self.see(*id);
                return Ok(());
            }
        };
        let given: Vec<i64> = rows.iter().map(|(name, _)| *name).collect();
        if given.len() != asked.len() || !asked.iter().all(|name| given.contains(name)) {
            return Err(format!("row missed or seen twice: asked for {asked:?}, and got {given:?}"));
        }
        let is_prefix =
            |(name, items): &&(i64, Vec<i64>)| self.lists.get(name).is_some_and(|all| all.starts_with(items));
        if let Some((name, items)) = rows.iter().find(|row| !is_prefix(row)) {
            return Err(format!("overwritten read: list {name} was read as {items:?}"));
        }
        let stale = self.too_short(rows);
        rows.iter().flat_map(|(_, items)| items).for_each(|&id| self.see(id));
        match (stale, self.too_short(rows)) {
            (Some(stale), _) => Err(format!("non-monotonic read: {stale}")),
            (_, Some(torn)) => Err(format!("torn read: {torn}")),
            _ => Ok(()),
        }
    }
}

#[test]
fn each_kind_of_anomaly_is_named() {
    let read = |rows: &[(i64, &[i64])]| Event::Read {
        asked: rows.iter().map(|(name, _)| *name).collect(),
        rows: rows.iter().map(|(name, items)| (*name, items.to_vec())).collect(),
    };
    let kinds = |told: [Told; 3], events: Vec<Event>| -> Vec<String> {
        let history =
            History { appends: told.map(|told| (vec![1, 2], told)).into(), sessions: vec![events], only: None };
        let found = check(&history, &Lists::from([(1, vec![0, 1]), (2, vec![0, 1])]));
        found.iter().map(|anomaly| anomaly.split(':').next().unwrap().to_owned()).collect()
    };
    let right = [Told::Committed, Told::Unknown, Told::Failed];
    assert_eq!(kinds(right, vec![read(&[(1, &[0])]), read(&[(2, &[0, 1]), (1, &[0, 1])])]), [""; 0]);
    assert_eq!(kinds([Told::Committed; 3], vec![]), ["lost update"]);
    assert_eq!(kinds([Told::Committed, Told::Failed, Told::Unknown], vec![]), ["failed append kept"]);
    assert_eq!(kinds(right, vec![read(&[(1, &[0, 1])]), read(&[(2, &[0])])]), ["non-monotonic read"]);
    assert_eq!(kinds(right, vec![Event::Committed(0), read(&[(2, &[])])]), ["non-monotonic read"]);
    assert_eq!(kinds(right, vec![read(&[(1, &[0]), (2, &[0, 1])])]), ["torn read"]);
    assert_eq!(kinds(right, vec![read(&[(1, &[0, 2])])]), ["overwritten read"]);
    assert_eq!(kinds(right, vec![Event::Read { asked: vec![1], rows: vec![] }]), ["row missed or seen twice"]);
}
