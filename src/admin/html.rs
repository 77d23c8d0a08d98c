//! The parts that Keyway's pages share. A page is one file, with no script, and all text in it is escaped.

use maud::{DOCTYPE, Markup, PreEscaped, html};

/// A browser loads it again after `refresh` seconds.
pub fn document(title: &str, refresh: Option<u32>, body: &Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                @if let Some(seconds) = refresh { meta http-equiv="refresh" content=(seconds); }
                link rel="icon" href="data:,";
                title { (title) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body { h1 { (title) } (body) }
        }
    };
    page.into_string()
}

pub fn table<const N: usize>(heads: [&str; N], rows: impl Iterator<Item = [String; N]>) -> Markup {
    html! { table { (head(&heads)) @for row in rows { tr { (cells(&row)) } } } }
}

/// A table with a bar beside each row. The greatest value fills its bar.
pub fn bars<const N: usize>(heads: [&str; N], rows: impl Iterator<Item = ([String; N], f64)>) -> Markup {
    let rows: Vec<_> = rows.collect();
    let greatest = rows.iter().map(|(_, value)| *value).fold(0.0, f64::max);
    html! { table { (head(&heads)) @for (row, value) in &rows { tr { (cells(row)) (bar(*value, greatest)) } } } }
}

pub fn bar(value: f64, greatest: f64) -> Markup {
    let percent = if greatest > 0.0 { 100.0 * value / greatest } else { 0.0 };
    html! { td.bar { div style=(format!("width:{percent:.1}%")) {} } }
}

pub fn head(heads: &[&str]) -> Markup {
    html! { tr { @for head in heads { th { (head) } } } }
}

pub fn cells(row: &[String]) -> Markup {
    html! { @for cell in row { td { (cell) } } }
}
