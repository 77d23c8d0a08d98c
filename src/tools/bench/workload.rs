//! Which operation comes next, and for whom.

use std::fmt;
use std::str::FromStr;

use itertools::Itertools;
use rand::distr::weighted::WeightedIndex;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use rand_distr::Zipf;

use super::Settings;
use crate::config::parse_share;
use crate::error::{Error, Result};

const PRODUCTS: i32 = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    View,
    History,
    Order,
    Checkout,
    Transfer,
    Report,
}

impl Operation {
    pub const ALL: [Self; 6] = [Self::View, Self::History, Self::Order, Self::Checkout, Self::Transfer, Self::Report];

    pub fn name(self) -> &'static str {
        ["view", "history", "order", "checkout", "transfer", "report"][self as usize]
    }

    /// The orders and the payments that it stores.
    pub fn rows(self) -> [u8; 2] {
        match self {
            Self::View | Self::History | Self::Report => [0, 0],
            Self::Order => [1, 0],
            Self::Checkout => [1, 1],
            Self::Transfer => [0, 2],
        }
    }
}

/// A weight for each operation.
#[derive(Clone, Debug)]
pub struct Mix([f64; Operation::ALL.len()]);

impl FromStr for Mix {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut weights = [0.0; Operation::ALL.len()];
        for part in text.split(',') {
            let (name, weight) = part.split_once('=').unwrap_or((part, "1"));
            let operation = Operation::ALL.into_iter().find(|operation| operation.name() == name.trim());
            let names = || Operation::ALL.map(Operation::name).join(", ");
            let operation = operation.ok_or_else(|| format!("the operations are {}", names()))?;
            let weight = weight.trim().parse().ok().filter(|weight| (0.0..=1e9).contains(weight));
            weights[operation as usize] = weight.ok_or("expected weights from 0 up, as in view=90,order=10")?;
        }
        if weights.iter().all(|weight| *weight == 0.0) { Err("every weight is 0".into()) } else { Ok(Self(weights)) }
    }
}

impl fmt::Display for Mix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let used = Operation::ALL.into_iter().zip(self.0).filter(|(_, weight)| *weight > 0.0);
        f.write_str(&used.map(|(operation, weight)| format!("{}={weight}", operation.name())).join(","))
    }
}

/// How requests fall on users. The busiest is user 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Skew {
    Uniform,
    /// With its exponent.
    Zipf(f64),
    /// One user has this part of the requests.
    Hot(f64),
}

impl FromStr for Skew {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.split_once(':').map_or((text, None), |(name, degree)| (name, Some(degree))) {
            ("uniform", None) => Ok(Self::Uniform),
            ("zipf", exponent) => {
                let exponent = exponent.unwrap_or("1").parse().ok().filter(|exponent| (0.0..=10.0).contains(exponent));
                exponent.map(Self::Zipf).ok_or("expected an exponent from 0 to 10, as in zipf:1.2")
            }
            ("hot", share) => parse_share(share.unwrap_or("15%")).map(Self::Hot),
            _ => Err("expected uniform, zipf, zipf:EXPONENT, hot or hot:PERCENT"),
        }
    }
}

impl fmt::Display for Skew {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Uniform => f.write_str("uniform"),
            Self::Zipf(exponent) => write!(f, "zipf:{exponent}"),
            Self::Hot(share) => write!(f, "hot:{}%", (share * 1e4).round() / 100.0),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Request {
    pub operation: Operation,
    pub user: i64,
    /// Whom a transfer pays; never the same user.
    pub other: i64,
    pub product: i32,
    pub cents: i64,
}

/// One client's requests, which the seed fixes.
pub struct Requests {
    random: StdRng,
    operations: WeightedIndex<f64>,
    users: i64,
    skew: Skew,
    zipf: Option<Zipf<f64>>,
}

impl Requests {
    pub fn new(&Settings { users, skew, ref mix, seed, .. }: &Settings, client: u16) -> Result<Self> {
        let zipf = if let Skew::Zipf(exponent) = skew { Zipf::new(users.into(), exponent).ok() } else { None };
        let operations = WeightedIndex::new(mix.0).map_err(|cause| Error::internal(cause.to_string()))?;
        let random = StdRng::seed_from_u64(seed.rotate_left(16) ^ u64::from(client));
        Ok(Self { random, operations, users: users.into(), skew, zipf })
    }

    pub fn next(&mut self) -> Request {
        let (random, users) = (&mut self.random, self.users);
        let user = match (self.skew, self.zipf) {
            (_, Some(zipf)) => random.sample(zipf) as i64,
            (Skew::Hot(share), _) if random.random_bool(share) => 1,
            (Skew::Hot(_), _) => random.random_range(2..=users),
            _ => random.random_range(1..=users),
        };
        Request {
            operation: Operation::ALL[random.sample(&self.operations)],
            user,
            other: (user - 1 + random.random_range(1..users)) % users + 1,
            product: random.random_range(1..=PRODUCTS),
            cents: random.random_range(100..10_000),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn draw(skew: &str, mix: &str, client: u16) -> Vec<Request> {
        let (skew, mix, time) = (skew.parse().unwrap(), mix.parse().unwrap(), Duration::ZERO);
        let settings = Settings {
            targets: Vec::new(),
            users: 1000,
            clients: 1,
            duration: time,
            rate: None,
            skew,
            mix,
            seed: 1,
            timeout: time,
        };
        let mut requests = Requests::new(&settings, client).unwrap();
        (0..20_000).map(|_| requests.next()).collect()
    }

    fn share(requests: &[Request], test: impl Fn(&Request) -> bool) -> f64 {
        requests.iter().filter(|request| test(request)).count() as f64 / requests.len() as f64
    }

    #[test]
    fn the_first_user_gets_the_share_that_the_skew_gives() {
        // With an exponent of 1 that is one over the 1,000th harmonic number.
        for (skew, expected) in [("uniform", 0.001), ("hot", 0.15), ("hot:40%", 0.4), ("zipf", 1.0 / 7.485)] {
            let requests = draw(skew, "view", 0);
            assert!((share(&requests, |request| request.user == 1) - expected).abs() < 0.01, "{skew}");
            let is_valid = |own: &Request| {
                own.user != own.other && [own.user, own.other].map(|id| (1..=1000).contains(&id)) == [true; 2]
            };
            assert!(requests.iter().all(is_valid), "{skew}");
        }
    }

    #[test]
    fn operations_follow_the_mix_and_the_seed() {
        let requests = draw("uniform", "view=3, transfer=1", 0);
        assert!((share(&requests, |request| request.operation == Operation::View) - 0.75).abs() < 0.01);
        assert!(requests.iter().all(|request| matches!(request.operation, Operation::View | Operation::Transfer)));
        assert_eq!(requests, draw("uniform", "view=3, transfer=1", 0));
        assert_ne!(requests, draw("uniform", "view=3, transfer=1", 1));
    }

    #[test]
    fn bad_choices_are_refused() {
        assert!(["", "view=-1", "view=0", "view=NaN", "browse=1"].iter().all(|mix| mix.parse::<Mix>().is_err()));
        assert!(["", "hot:15", "hot:101%", "zipf:-1", "uniform:2"].iter().all(|skew| skew.parse::<Skew>().is_err()));
    }
}
