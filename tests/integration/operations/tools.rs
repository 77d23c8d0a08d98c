//! Checks by other programs, which must be installed. `.ci/run` installs them.
//!
//!     cargo test --test integration operations::tools -- --ignored
//!
//! With `KEYWAY_SCREENSHOTS` set to a folder, the dashboard's pictures are kept there.

use std::path::PathBuf;
use std::process::Command;

use super::*;

async fn output_of(program: &str, arguments: &[&str]) -> String {
    let mut command = Command::new(program);
    command.args(arguments).current_dir(env!("CARGO_MANIFEST_DIR"));
    let finished = Finished::run(command).await;
    assert!(finished.status.success(), "{program} {arguments:?}: {}", finished.output());
    finished.stdout
}

#[tokio::test]
#[ignore = "needs promtool"]
async fn the_alerts_fire_and_name_real_metrics() {
    output_of("promtool", &["check", "rules", "config/alerts.yml"]).await;
    output_of("promtool", &["test", "rules", "tests/alerts/cases.yml"]).await;
    let manual = include_str!("../../../docs/operations.md");
    let sources = output_of("grep", &["-rhoE", "\"keyway_[a-z_]+\"", "src"]).await;
    for name in output_of("grep", &["-ohE", "keyway_[a-z_]+", "config/alerts.yml"]).await.lines() {
        let name = name.trim_end_matches("_bucket");
        assert!(sources.contains(&format!("\"{name}\"")) && manual.contains(&format!("`{name}`")), "{name}");
    }
}

#[tokio::test]
#[ignore = "needs chromium"]
async fn a_browser_shows_the_dashboard() {
    let (cluster, pauses, folder) =
        (Cluster::builder().config(QUICK_REPORTS).start().await, Pauses::create(), Scratch::create());
    let urls = [cluster.proxy_login().url()];
    bench(&cluster, &urls, "--users 20000 --duration 5s --skew hot:25%").await;
    // Counts fade, and a browser can be slow to start.
    let steady = "--users 20000 --duration 1h --rate 100 --clients 2 --skew hot:25%".split(' ');
    let _load = cluster.spawn(&["bench", "--url", &urls[0]].into_iter().chain(steady).collect::<Vec<_>>(), &[]);
    cluster.succeed(&["move", "--shards", "1200-1390,3300-3420", "--to", "m1", "--rate", "unlimited"]).await;
    pauses.arm("move-copying");
    let _moving = cluster.spawn(&["move", "--shards", "2600-2900", "--to", "m2"], &[pauses.env()]);
    pauses.reached("move-copying").await;
    run(
        &cluster.proxy().await,
        "SELECT product, count(DISTINCT user_id) FROM keyway_bench.orders GROUP BY 1 ORDER BY 2 DESC LIMIT 5",
    )
    .await;

    let pictures = std::env::var_os("KEYWAY_SCREENSHOTS").map_or(folder.path().to_owned(), PathBuf::from);
    for by in ["owner", "size", "load"] {
        let picture = pictures.join(format!("{by}.png"));
        let options = [
            format!("--user-data-dir={}", folder.path().join("profile").display()),
            format!("--screenshot={}", picture.display()),
            format!("http://{SUPERUSER}:{PASSWORD}@127.0.0.1:{}/?by={by}", cluster.server.http_port()),
        ];
        let browser = "--headless --no-sandbox --disable-gpu --disable-background-networking --hide-scrollbars \
                       --window-size=1240,1060 --dump-dom";
        let page =
            output_of("chromium", &browser.split(' ').chain(options.iter().map(String::as_str)).collect::<Vec<_>>())
                .await;
        let section = |id: &str| {
            page.split(&format!("<section id=\"{id}\""))
                .nth(1)
                .unwrap_or_else(|| panic!("{page:.500}"))
                .split("</section>")
                .next()
                .unwrap()
        };
        assert_eq!(section("shards").matches("<rect ").count(), 4096);
        assert!(section("shards").contains("<circle class=\"hot\"") && section("machines").contains("m4"));
        assert!(section("moves").contains("copying") && section("keys").contains("<td>1</td><td>"));
        assert!(section("fan-outs").contains("GROUP BY status") && picture.metadata().unwrap().len() > 20_000);
    }
}
