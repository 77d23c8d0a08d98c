//! A set of logical shards, written as in `0-255,300`.

use std::fmt;
use std::str::FromStr;

pub const SHARDS: usize = 4096;

/// One bit for each shard, in the order of Postgres's `get_bit`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ShardSet(Box<[u8; SHARDS / 8]>);

impl Default for ShardSet {
    fn default() -> Self {
        Self(Box::new([0; SHARDS / 8]))
    }
}

impl ShardSet {
    pub fn contains(&self, shard: usize) -> bool {
        self.0.get(shard / 8).is_some_and(|byte| byte >> (shard % 8) & 1 == 1)
    }

    pub fn iter(&self) -> impl Iterator<Item = usize> {
        (0..SHARDS).filter(|&shard| self.contains(shard))
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|byte| byte.count_ones() as usize).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn numbers(&self) -> Vec<i32> {
        self.iter().map(|shard| shard as i32).collect()
    }

    pub fn bitmap(&self) -> &[u8] {
        &self.0[..]
    }

    /// The bitmap as a `bytea`, in a form that no setting changes.
    pub fn literal(&self) -> String {
        format!("E'\\\\x{}'::pg_catalog.bytea", hex::encode(self.bitmap()))
    }
}

impl FromIterator<usize> for ShardSet {
    fn from_iter<I: IntoIterator<Item = usize>>(shards: I) -> Self {
        let mut set = Self::default();
        shards.into_iter().filter(|&shard| shard < SHARDS).for_each(|shard| set.0[shard / 8] |= 1 << (shard % 8));
        set
    }
}

impl FromStr for ShardSet {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let number = |text: &str| text.trim().parse::<usize>().ok().filter(|&shard| shard < SHARDS);
        let run = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            Some(number(first)?..=number(last)?).filter(|run| !run.is_empty())
        };
        let runs: Option<Vec<_>> = text.split(',').map(run).collect();
        let runs = runs.ok_or("expected shards from 0 to 4095, or rising ranges of them, as in 0-255,300")?;
        Ok(runs.into_iter().flatten().collect())
    }
}

impl fmt::Display for ShardSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shards: Vec<usize> = self.iter().collect();
        let run = |run: &[usize]| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        };
        f.write_str(&shards.chunk_by(|a, b| a + 1 == *b).map(run).collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_is_read_and_printed_in_runs() {
        let set: ShardSet = "300, 0 - 255,4095,254-256".parse().unwrap();
        assert_eq!((set.to_string().as_str(), set.len()), ("0-256,300,4095", 259));
        for bad in ["", "4096", "5-1", "-1", "1,,2", "a", "1-2-3"] {
            assert!(bad.parse::<ShardSet>().is_err(), "{bad}");
        }
    }
}
