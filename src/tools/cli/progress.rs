//! Showing moves as they run: bars on a terminal, and plain lines elsewhere.

use std::collections::HashMap;
use std::io::{IsTerminal, Write, stdout};
use std::time::{Duration, Instant};

use indicatif::{HumanCount, HumanDuration, MultiProgress, ProgressBar, ProgressDrawTarget, ProgressStyle};
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

const LINE_EVERY: Duration = Duration::from_secs(2);
const BAR: &str = "{prefix} {bar:24} {wide_msg}";

/// A row of `keyway.moves`.
#[derive(Deserialize, Serialize)]
pub struct Move {
    pub id: i64,
    pub state: String,
    pub source: String,
    pub target: String,
    pub shards: usize,
    pub shard_list: String,
    pub rows_expected: u64,
    pub rows_copied: u64,
    pub copy_seconds: f64,
    pub longest_hold_ms: f64,
    pub error: Option<String>,
    pub finished_at: Option<String>,
    #[serde(flatten)]
    rest: HashMap<String, serde_json::Value>,
}

#[derive(SmartDefault)]
pub struct Display {
    #[default(stdout().is_terminal().then(|| MultiProgress::with_draw_target(ProgressDrawTarget::stdout())))]
    terminal: Option<MultiProgress>,
    bars: HashMap<i64, ProgressBar>,
    /// The state on each move's last line, and when that was written.
    lines: HashMap<i64, (String, Instant)>,
}

impl Display {
    pub fn show(&mut self, current: &Move) {
        let Move { id, shards, source, target, .. } = current;
        let plural = if *shards == 1 { "" } else { "s" };
        let title = format!("move {id}, {shards} shard{plural} from {source} to {target}:");
        let has_ended = current.finished_at.is_some();
        let Some(terminal) = &self.terminal else {
            let last = self.lines.get(id);
            if last.is_none_or(|(state, at)| *state != current.state || (!has_ended && at.elapsed() >= LINE_EVERY)) {
                let _ = writeln!(stdout(), "{title} {}", status(current));
                self.lines.insert(*id, (current.state.clone(), Instant::now()));
            }
            return;
        };
        let bar = self.bars.entry(*id).or_insert_with(|| {
            let style = ProgressStyle::with_template(BAR).unwrap_or(ProgressStyle::default_bar());
            terminal.add(ProgressBar::new(1).with_style(style).with_prefix(title))
        });
        if !bar.is_finished() {
            bar.set_length(current.rows_expected.max(current.rows_copied).max(1));
            bar.set_position(current.rows_copied);
            bar.set_message(status(current));
            if has_ended {
                bar.abandon();
            }
        }
    }
}

fn status(current: &Move) -> String {
    let (rows, rate) = (HumanCount(current.rows_copied), current.rows_copied as f64 / current.copy_seconds);
    let text = match current.state.as_str() {
        "preparing" => "preparing; waiting for older statements and transactions".to_owned(),
        "copying" if rate.is_normal() => {
            let left = current.rows_expected.saturating_sub(current.rows_copied) as f64 / rate;
            let left = HumanDuration(Duration::try_from_secs_f64(left).unwrap_or_default());
            let expected = HumanCount(current.rows_expected.max(current.rows_copied));
            format!("copying, {rows} of about {expected} rows, {} rows/s, {left} left", HumanCount(rate as u64))
        }
        "following" => "catching up with changes".to_owned(),
        "draining" => "waiting for the transactions that use the shards".to_owned(),
        "holding" | "switching" => "handing over".to_owned(),
        "cleaning" => "handed over; deleting the source's copy".to_owned(),
        "undoing" => "rolling back".to_owned(),
        "done" => format!("done, {rows} rows, longest hold {:.0} ms", current.longest_hold_ms),
        other => other.to_owned(),
    };
    match current.error.as_deref().and_then(|error| error.lines().next()) {
        Some(error) => format!("{text} ({error})"),
        None => text,
    }
}
