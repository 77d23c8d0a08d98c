//! Measuring, for all the benchmarks. The figures for a process come from Linux's /proc.

mod bouncer;
mod reader;

use std::fs;
use std::time::Duration;

pub use bouncer::PgBouncer;
pub use reader::{KeyReader, find_keys};

/// A whole number from the environment.
pub fn setting(name: &str, default: usize) -> usize {
    let parse = |text: String| text.parse().ok().filter(|number| *number > 0);
    std::env::var(name).map_or(Some(default), parse).unwrap_or_else(|| panic!("{name} must be a number above zero"))
}

pub fn median(samples: impl IntoIterator<Item = f64>) -> f64 {
    let mut samples: Vec<f64> = samples.into_iter().collect();
    samples.sort_by(f64::total_cmp);
    (samples[samples.len() / 2] + samples[(samples.len() - 1) / 2]) / 2.0
}

/// Each side's median of `rounds` samples. The sides take turns, in an order that rotates, so that drift
/// falls on all alike. A first round warms them up, and isn't counted.
pub async fn interleaved<const SIDES: usize, const FIGURES: usize>(
    rounds: usize,
    mut sample: impl AsyncFnMut(usize) -> [f64; FIGURES],
) -> [[f64; FIGURES]; SIDES] {
    let mut samples: [Vec<[f64; FIGURES]>; SIDES] = std::array::from_fn(|_| Vec::new());
    for side in (0..=rounds).flat_map(|round| (0..SIDES).map(move |turn| (round + turn) % SIDES)) {
        samples[side].push(sample(side).await);
    }
    samples.map(|own| std::array::from_fn(|figure| median(own[1..].iter().map(|sample| sample[figure]))))
}

/// Whether the command line names this part of the benchmark, or names none.
pub fn is_wanted(part: &str) -> bool {
    let named: Vec<String> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    named.is_empty() || named.iter().any(|name| name == part)
}

/// User and kernel time, over all its threads.
pub fn cpu_time(pid: u32) -> Duration {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap();
    let stats = threads.filter_map(|thread| fs::read_to_string(thread.ok()?.path().join("schedstat")).ok());
    Duration::from_nanos(stats.map(|stat| stat.split(' ').next().unwrap().parse::<u64>().unwrap()).sum())
}

/// A line of /proc/PID/status, such as `VmRSS`, in MiB.
pub fn memory(pid: u32, name: &str) -> f64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap();
    line.trim_end_matches("kB").trim().parse::<f64>().unwrap() / 1024.0
}

pub fn print_hardware() {
    let processors = fs::read_to_string("/proc/cpuinfo").unwrap();
    let model = processors.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    let cores = std::thread::available_parallelism().unwrap();
    println!("{cores} cores,{}", model.map_or(" model unknown", |(_, model)| model));
}

/// The number that follows a label in pgbench's report.
pub fn figure(report: &str, label: &str) -> f64 {
    let rest = report.split_once(label).unwrap_or_else(|| panic!("no {label:?} in:\n{report}")).1;
    rest.split([' ', '/', '\n']).next().unwrap().parse().unwrap()
}

/// Config sections that shard pgbench's tables.
pub fn pgbench_rules() -> String {
    let keys = [("accounts", "aid"), ("history", "aid"), ("tellers", "tid"), ("branches", "bid")];
    keys.map(|(table, key)| format!("[[tables]]\nname = \"pgbench_{table}\"\nkey = \"{key}\"\n")).concat()
}
