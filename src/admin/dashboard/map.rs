//! The 4,096 shards as 64 rows of 64, shard 0 at the top left.

use bytesize::ByteSize;
use maud::{Markup, html};

use crate::admin::overview::{MachineStatus, ShardLoad};

const SIDE: usize = 64;
/// The first eight are Okabe and Ito's, which the colour-blind can tell apart.
const COLOURS: [&str; 8] = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442", "#555555"];

pub enum Colouring {
    Owner,
    /// With each shard's bytes.
    Size(Vec<u64>),
    Load,
}

pub fn colour_of(machine: usize) -> String {
    COLOURS.get(machine).map_or_else(|| format!("hsl({} 55% 55%)", machine * 137 % 360), |&colour| colour.to_owned())
}

/// From 0 to 1, with the median at a third, so that one huge shard doesn't wash out the rest.
fn depth(value: f64, median: f64, greatest: f64) -> f64 {
    if value == 0.0 {
        return 0.0;
    }
    let span = (greatest.min(4.0 * median).max(greatest / 100.0) - median).max(median);
    let thirds = if value <= median { value / median } else { 1.0 + 2.0 * (value - median) / span };
    (thirds / 3.0).min(1.0)
}

fn shade(depth: f64) -> String {
    format!("hsl(212 65% {:.0}%)", 96.0 - 74.0 * depth)
}

pub fn draw(machines: &[MachineStatus], shards: &[ShardLoad], colouring: &Colouring) -> Markup {
    let (name, values): (&str, Vec<f64>) = match colouring {
        Colouring::Owner => ("owner", shards.iter().map(|own| own.requests_per_second).collect()),
        Colouring::Load => ("load", shards.iter().map(|own| own.requests_per_second).collect()),
        Colouring::Size(bytes) => ("size", bytes.iter().map(|&bytes| bytes as f64).collect()),
    };
    let amount = |value: f64| match colouring {
        Colouring::Size(_) => ByteSize(value as u64).to_string(),
        _ => format!("{value:.2} requests/s"),
    };
    let mut sorted = values.clone();
    sorted.sort_by(f64::total_cmp);
    let [median, greatest] = [sorted.get(sorted.len() / 2), sorted.last()].map(|own| own.copied().unwrap_or(0.0));
    let fill = |own: &ShardLoad, value: f64| match colouring {
        Colouring::Owner => colour_of(machines.iter().position(|machine| machine.name == own.machine).unwrap_or(0)),
        _ => shade(depth(value, median, greatest)),
    };
    let place = |own: &ShardLoad| [own.shard % SIDE, own.shard / SIDE].map(|at| at * 10);
    html! {
        nav {
            h2 { "Shards by" }
            @for choice in ["owner", "size", "load"] { a.chosen[choice == name] href={ "?by=" (choice) } { (choice) } }
        }
        svg viewBox="-3 -3 645 645" role="img" aria-label={ "The shards by " (name) } {
            @for (own, &value) in shards.iter().zip(&values) {
                @let [x, y] = place(own);
                rect x=(x) y=(y) width="9" height="9" fill=(fill(own, value)) {
                    title { "shard " (own.shard) " on " (own.machine) ": " (amount(value)) }
                }
            }
            @for [x, y] in shards.iter().filter(|own| own.hot).map(place) { circle.hot cx=(x as f32 + 4.5) cy=(y as f32 + 4.5) r="7" {} }
        }
        p.legend {
            @if !matches!(colouring, Colouring::Owner) {
                @for (label, value) in [("median ", median), ("greatest ", greatest)] {
                    span.swatch style={ "background:" (shade(depth(value, median, greatest))) } {} (label) (amount(value)) ". "
                }
            }
            "A red ring marks a shard with over twice the median load."
        }
    }
}
