//! An operator's night, in Chromium and by keyboard alone.

use std::process::Command;

use metasrv_testing::Etcd;
use serde_json::json;

use super::browser::Browser;
use crate::harness::{Cluster, Engine, Outcome};
use crate::streams::shop::{CREATE_ORDERS, Engines, Shop};

const SCRIPT: &str = r#"default.public."<script>""#;
const MARKUP: &str = "<img src=x onerror=alert(1)>";

/// Node 4 is dead. It holds the poisoned table `<script>`, and `t`, for which one ALTER blocks another.
struct Night {
    shop: Shop,
    paused: String,
    blocked: String,
}

impl Night {
    fn fall() -> Self {
        let mut shop = Shop::open(Cluster::builder().server_flags(&["--max-attempts", "3"]), Engines::Sqlite);
        let cli = shop.cli.clone();
        cli.sql(CREATE_ORDERS);
        shop.create_sinks();
        shop.cluster.add_node(&Engine::Sqlite);
        shop.cluster.await_nodes();
        cli.sql("CREATE TABLE t (id int)");
        cli.sql(&format!("CREATE TABLE {SCRIPT} (id int); COMMIT; COMMENT ON TABLE t IS 'second'"));
        assert_eq!([SCRIPT, "t"].map(|table| cli.one(&["region", "list", table])["node"].take()), [4, 4]);
        shop.cluster.node(4).kill();
        let abandoned = cli.submit(&format!("ALTER TABLE {SCRIPT} ADD a int"));
        let (paused, blocked) = (cli.submit("ALTER TABLE t ADD a int"), cli.submit("ALTER TABLE t ADD b int"));
        cli.await_state(&abandoned, "paused");
        cli.ok(&["procedure", "abandon", &abandoned, "--reason", MARKUP]);
        Self { shop, paused, blocked }
    }
}

#[test]
#[ignore = "needs Chromium and PostgreSQL: run scripts/test"]
fn the_console_shows_what_is_stuck_why_and_what_to_type() {
    let mut night = Night::fall();
    let mut browser = Browser::open(&format!("http://{}/", night.shop.cluster.servers[0].http));
    let resume = format!("procedure resume {}", night.paused);
    browser.sees(".concern", &["paused", "ALTER TABLE default.public.t", "node 4", "holds up 1 procedure", &resume]);
    browser.sees(".concern", &["poisoned", SCRIPT, MARKUP]);
    browser.sees(".concern", &["Node 4", "Start it again"]);
    browser.sees("main", &["3 things need attention", "4 of 4 running"]);
    assert_eq!(browser.eval("document.querySelectorAll('main script, main img').length"), 0);
    browser.screenshot("overview");
    an_update_leaves_the_reader_in_place(&mut browser, &night);
    the_other_pages_tell_the_rest(&mut browser, &night);
    browser.activate("nav a", "Overview");
    browser.sees(".concern", &["paused"]);
    fits_a_phone_in_either_theme(&mut browser);

    browser.activate("nav a", "Poisons");
    browser.sees("h1", &["Poisons"]);
    browser.activate("button", " repair ");
    browser.sees("#toast", &["Copied"]);
    let copied = browser.eval("navigator.clipboard.readText()");
    night.shop.cluster.heal();
    let mut shell = Command::new("sh");
    let script = format!(r#"metasrv() {{ "$0" "$@"; }}; {}"#, copied.as_str().unwrap());
    shell.args(["-c", &script, env!("CARGO_BIN_EXE_metasrv")]).current_dir(night.shop.cluster.folder()).env_clear();
    Outcome::of(shell).expect(0);
    browser.sees("main", &["Nothing is poisoned"]);
    browser.activate("nav a", "Overview");
    browser.sees("h1", &["All is well"]);
}

fn fits_a_phone_in_either_theme(browser: &mut Browser) {
    browser.resize(360, 640);
    browser.until("innerWidth === 360 && document.documentElement.scrollWidth <= 360");
    browser.resize(1280, 500);
    let is_bright = "parseInt(getComputedStyle(document.body).backgroundColor.slice(4)) > 128";
    for (from, bright) in [("auto", true), ("light", false)] {
        browser.activate("#theme", from);
        browser.until(&format!("({is_bright}) === {bright}"));
    }
}

fn an_update_leaves_the_reader_in_place(browser: &mut Browser, night: &Night) {
    let place = "[scrollY, String(getSelection()), document.activeElement.ariaLabel]";
    browser.eval(
        "document.querySelector('[data-copy]').focus();
         getSelection().selectAllChildren(document.querySelector('.cause'));
         scrollTo(0, 40)",
    );
    let before = browser.eval(place);
    assert!(before[0] == 40 && before[1] != "" && before[2].is_string(), "{before}");
    night.shop.cli.submit("ALTER TABLE t ADD c int");
    browser.sees(".concern", &["holds up 2 procedures"]);
    assert_eq!(browser.eval(place), before);
}

fn the_other_pages_tell_the_rest(browser: &mut Browser, night: &Night) {
    browser.activate("nav a", "Waits");
    browser.sees(".box", &["node 4", "does not answer"]);
    assert_eq!(browser.eval("document.querySelectorAll('.edges path').length"), 3);
    browser.screenshot("waits");
    browser.activate(".box", "waits for table/default.public.t");
    browser.sees("main", &[&night.blocked, "Waiting for its locks", "Blocked by"]);
    browser.activate(".cause a", "ALTER TABLE");
    browser.sees(".timeline", &["Submitted", "DatanodePrepareRegions failed", "Paused"]);
    browser.sees(".card", &["Regions", "default.public.t", "node 4, down"]);
    browser.sees("details", &["Dump", "\"routes\""]);
    browser.screenshot("procedure");

    browser.activate("nav a", "Procedures");
    browser.sees("tbody", &["CREATE SOURCE"]);
    browser.screenshot("procedures");
    browser.press("/", "/", 191);
    browser.call("Input.insertText", json!({ "text": "\"<script>\"" }));
    browser.until("!document.querySelector('tbody').textContent.includes('CREATE SOURCE')");
    browser.activate("tbody a", "CREATE TABLE");
    browser.activate(".facts a", "…");
    browser.sees(".card", &["Children", "2 of 2 done", SCRIPT]);

    browser.activate("nav a", "Tables");
    browser.sees("tr", &[SCRIPT, "poisoned", "node 4, down"]);
    browser.activate("tbody a", "default.public.orders");
    browser.sees("main", &["PARTITION BY HASH (id) PARTITIONS 4", "node 3", "bigint"]);
    browser.screenshot("table");
    browser.activate(".facts a", "default.public.orders");
    browser.sees(".box", &["source", "lag ", "through slot"]);
    browser.sees(".box", &["project", "feed", "WHERE"]);
    browser.screenshot("job");
    browser.activate("nav a", "Jobs");
    browser.sees("tr", &["running", "default.public.audit", "audit.jsonl"]);
}

#[test]
#[ignore = "needs Chromium and etcd: run scripts/test"]
fn a_followers_console_rides_through_a_failover_and_says_when_it_is_stale() {
    let mut etcd = Etcd::start();
    let mut cluster = Cluster::builder().etcd(&etcd.url(), 2).nodes(1).start();
    let leader = cluster.leader().address.clone();
    cluster.servers.sort_by_key(|server| server.address != leader);
    let (cli, follower) = (cluster.cli(), cluster.servers[1].address.clone());
    let mut browser = Browser::open(&format!("http://{}/", cluster.servers[1].http));
    browser.sees(".facts", &[&format!("{leader} in term"), &format!("{follower} follows")]);
    browser.activate("nav a", "Tables");
    browser.sees("main", &["No tables"]);
    cli.sql("CREATE TABLE before (id int)");
    browser.sees("tbody", &["before"]);

    // With the store frozen, the gap between two leaders lasts for as long as the test needs.
    etcd.member(0).freeze();
    cluster.servers[0].kill();
    browser.sees("body", &["Stale", "This is how things stood at", "default.public.before"]);
    etcd.member(0).thaw();
    cluster.await_nodes();
    cli.sql("CREATE TABLE after (id int)");
    browser.sees("body", &["Live", "default.public.after"]);
    assert_eq!(browser.text("#notice"), "");

    cluster.servers[1].kill();
    browser.sees("#notice", &["This server does not answer"]);
}
