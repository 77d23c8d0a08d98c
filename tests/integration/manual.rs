//! The manual against the product: its tutorial, its list of refusals, and its links.

use std::fs;
use std::path::{Path, PathBuf};

use crate::dev::{Dev, printed};
use crate::support::*;

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn files_under(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

/// A `text` block is the output of the last statement before it, and a row may leave out its last columns.
#[tokio::test]
async fn the_tutorial_runs_as_written() {
    let page = fs::read_to_string(root().join("docs/tutorial.md")).unwrap();
    let blocks: Vec<(&str, &str)> =
        page.split("```").skip(1).step_by(2).filter_map(|own| own.split_once('\n')).collect();
    let dev = Dev::new().await;
    let process = dev.start("").await;
    let client = printed(&process)[0].connect().await;
    for (at, &(language, code)) in blocks.iter().enumerate() {
        let shown = blocks.get(at + 1).filter(|next| next.0 == "text").map(|next| next.1);
        match (language, shown) {
            ("sh", _) => {
                let mut shell = std::process::Command::new("sh");
                shell.args(["-ec", &code.replace("keyway ", "\"$0\" ")]).arg(current()).current_dir(dev.folder.path());
                let mut command = Process::spawn(&mut shell);
                assert!(command.wait().await.success(), "{code}{}", command.output());
            }
            ("sql", Some(shown)) if shown.starts_with("ERROR:") => {
                assert_eq!(format!("ERROR:  {}\n", failure(&client, code).await.message()), shown);
            }
            ("sql", shown) => {
                let mut last = Vec::new();
                for statement in code.split_terminator(";\n") {
                    last = rows(&client, statement).await;
                }
                for (row, line) in shown.into_iter().flat_map(str::lines).enumerate() {
                    let wanted = line.split('|').map(str::trim).collect::<Vec<_>>().join("|");
                    assert!(last.get(row).is_some_and(|own| own.starts_with(&wanted)), "{code}gave {last:?}");
                }
            }
            _ => assert_eq!(language, "text"),
        }
    }
    assert!(blocks.len() > 10);
}

/// The first string of each call of `Error::refusal`, or else the `cause` that it is given.
fn messages_in_rust(source: &str) -> Vec<&str> {
    let message = |(at, call): (usize, &str)| {
        let is_named = source[at + call.len()..].starts_with("cause");
        let start = if is_named { source[..at].rfind("let cause =").unwrap() } else { at };
        let text = source[start..].split_once('"').unwrap().1;
        &text[..text.match_indices('"').find(|(end, _)| !text[..*end].ends_with('\\')).unwrap().0]
    };
    source.match_indices("Error::refusal(").map(message).collect()
}

/// The first string of each call of `keyway.refuse` that names no other SQLSTATE.
fn messages_in_sql(source: &str) -> Vec<String> {
    let source = source.replace("\'\'", "\0");
    let message = |call: &str| {
        let parts: Vec<&str> = call.split('\'').collect();
        let end = (0..parts.len()).step_by(2).find(|&at| parts[at].contains(';')).unwrap();
        let is_state = |text: &&str| text.len() == 5 && text.starts_with(|first: char| first.is_ascii_digit());
        (!parts[..end].iter().any(is_state)).then(|| parts[1].replace('\0', "'"))
    };
    source.split("PERFORM keyway.refuse(").skip(1).filter_map(message).collect()
}

#[test]
fn every_refusal_is_listed_by_words_of_its_message() {
    let page = fs::read_to_string(root().join("docs/refusals.md")).unwrap();
    let quoted: Vec<&str> = page.split('“').skip(1).map(|rest| rest.split_once('”').unwrap().0).collect();
    let (mut messages, mut sources) = (Vec::new(), String::new());
    for path in files_under(&root().join("src")) {
        let Ok(source) = fs::read_to_string(&path) else { continue };
        messages.extend(messages_in_rust(&source).into_iter().map(str::to_owned).chain(messages_in_sql(&source)));
        sources += &source.replace("\'\'", "'");
    }
    assert!(messages.len() > 100);
    // This one is put together from its callers' words.
    messages.retain(|message| !message.starts_with("{cause}") && !quoted.iter().any(|words| message.contains(words)));
    assert_eq!(messages, [""; 0], "docs/refusals.md lacks these");
    let stale: Vec<_> = quoted.into_iter().filter(|words| !sources.contains(words)).collect();
    assert_eq!(stale, [""; 0], "no message has these words");
}

#[test]
fn every_link_leads_to_a_page_and_a_heading() {
    let mut pages = files_under(&root().join("docs"));
    pages.extend(["README.md", "CHANGELOG.md"].map(|name| root().join(name)));
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.replace(|own: char| !own.is_alphanumeric() && !"-_".contains(own), "")
    };
    let mut broken = Vec::new();
    for page in pages.iter().filter(|own| own.extension().is_some_and(|ending| ending == "md")) {
        for link in fs::read_to_string(page).unwrap().split("](").skip(1).filter_map(|rest| rest.split(')').next()) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_heading = |text: String| text.lines().any(|line| line.starts_with('#') && anchor(line) == heading);
            let exists = target.exists() && (heading.is_empty() || has_heading(fs::read_to_string(&target).unwrap()));
            broken.extend((!exists && !link.contains("://")).then(|| format!("{}: {link}", page.display())));
        }
    }
    assert_eq!(broken, [""; 0]);
}
