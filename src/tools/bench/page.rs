//! A run's results as one HTML page, which needs no other file.

use maud::{Markup, PreEscaped, html};
use plotters::prelude::*;

use super::load::Moment;
use super::report::{ERROR_HEADS, MACHINE_HEADS, OPERATION_HEADS, Report};
use crate::admin::html::{bars, document, table};

const GOOD: RGBColor = RGBColor(0x2b, 0x6c, 0xb0);
const BAD: RGBColor = RGBColor(0xc5, 0x30, 0x30);

/// A name, a colour, and the value at each moment.
type Line = (&'static str, RGBColor, fn(&Moment) -> f64);

pub fn page(report: &Report) -> String {
    let rates: [Line; 2] = [("completed", GOOD, |own| own.per_second), ("errors", BAD, |own| own.errors_per_second)];
    let latencies: [Line; 2] = [("p50", GOOD, |own| own.p50_ms), ("p99", BAD, |own| own.p99_ms)];
    let body = html! {
        p { (report.summary()) " The mix is " (report.mix.replace(',', ", ")) "." }
        p class=(if report.check.has_passed() { "good" } else { "bad" }) { (report.verdict()) }
        div.columns {
            section { h2 { "Operations a second" } (plot(&report.timeline, rates)) }
            section { h2 { "Latency, ms" } (plot(&report.timeline, latencies)) }
        }
        section { h2 { "By operation" } (table(OPERATION_HEADS, report.operation_rows())) }
        @if !report.machines.is_empty() {
            section {
                h2 { "By machine" }
                (bars(MACHINE_HEADS, report.machine_rows().zip(report.machines.iter().map(|own| own.share))))
            }
        }
        @if !report.errors.is_empty() {
            section { h2 { "Errors" } (table(ERROR_HEADS, report.error_rows())) }
        }
    };
    document("keyway bench", None, &body)
}

/// Only numbers and this file's own labels go into the drawing.
fn plot(timeline: &[Moment], lines: [Line; 2]) -> Markup {
    let end = timeline.last().map_or(1.0, |last| last.second);
    let top = lines.iter().flat_map(|(_, _, value)| timeline.iter().map(value)).fold(1.0, f64::max);
    let mut svg = String::new();
    let mut draw = || -> Result<(), Box<dyn std::error::Error>> {
        let area = SVGBackend::with_string(&mut svg, (540, 280)).into_drawing_area();
        let mut chart = ChartBuilder::on(&area);
        let chart = chart.margin(10).x_label_area_size(36).y_label_area_size(52);
        let mut chart = chart.build_cartesian_2d(0.0..end, 0.0..top * 1.25)?;
        let (font, label) = (("sans-serif", 14), |value: &f64| format!("{}", (value * 100.0).round() / 100.0));
        let mut mesh = chart.configure_mesh();
        mesh.max_light_lines(0).bold_line_style(BLACK.mix(0.08)).label_style(font).x_desc("seconds");
        mesh.x_label_formatter(&label).y_label_formatter(&label).draw()?;
        for (name, colour, value) in lines {
            let (points, style) = (timeline.iter().map(|own| (own.second, value(own))), colour.stroke_width(2));
            let series = chart.draw_series(LineSeries::new(points, style))?;
            series.label(name).legend(move |(x, y)| PathElement::new([(x, y), (x + 16, y)], style));
        }
        chart.configure_series_labels().position(SeriesLabelPosition::UpperRight).label_font(font).draw()?;
        Ok(area.present()?)
    };
    match draw().map_err(|cause| cause.to_string()) {
        Ok(()) => PreEscaped(svg),
        Err(cause) => html! { p.bad { "The plot could not be drawn: " (cause) } },
    }
}
