//! Measuring, for all the benchmarks. The figures for a process come from Linux's /proc.

use std::fs;
use std::time::Duration;

use nix::unistd::{SysconfVar, sysconf};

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

/// User and kernel time, over all its threads.
pub fn cpu_time(pid: u32) -> Duration {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let after_name = stat.rsplit_once(')').unwrap().1;
    let ticks: f64 = after_name.split_whitespace().skip(11).take(2).map(|ticks| ticks.parse::<f64>().unwrap()).sum();
    Duration::from_secs_f64(ticks / sysconf(SysconfVar::CLK_TCK).unwrap().unwrap() as f64)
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
    rest.split_whitespace().next().unwrap().parse().unwrap()
}
