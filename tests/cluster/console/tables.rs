//! Finding a table and its history, in Chromium.

use serde_json::json;

use super::browser::Browser;
use crate::dropped::keeping;

fn filter(browser: &mut Browser, text: &str) {
    browser.eval("document.querySelector('input').select()");
    browser.call("Input.insertText", json!({ "text": text }));
}

#[test]
#[ignore = "needs Chromium: run scripts/test"]
fn tables_and_their_history_are_shown_whole_and_back_returns_to_the_same_place() {
    let mut cluster = keeping("1h").nodes(1).start();
    let (cli, long) = (cluster.cli(), "word ".repeat(80));
    cli.sql(&format!(
        "CREATE TABLE first (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, description text DEFAULT '{long}', n int CHECK (n > 0));
         CREATE INDEX by_n ON first (n DESC); COMMENT ON COLUMN first.n IS 'how many'"
    ));
    cli.sql("ALTER TABLE first RENAME TO orders");
    cli.sql(&String::from_iter((0..40).map(|number| format!("CREATE TABLE a{number} (id int);"))));
    cli.sql("DROP TABLE a0");
    cli.sql("INSERT INTO a1 VALUES (NULL)");
    cli.run(&["sql", "ALTER TABLE a1 ALTER id SET NOT NULL"]).expect(1);
    let mut browser = Browser::open(&format!("http://{}/", cluster.servers[0].http));
    browser.sees(".servers", &[&cluster.servers[0].address, "leader", env!("CARGO_PKG_VERSION")]);
    browser.sees(".nodes", &["Node 1", "iB"]);
    browser.activate(".facts a", "1 dropped");
    browser.sees(".concern", &["default.public.a0", "kept for", "UNDROP TABLE", "PURGE TABLE"]);
    browser.screenshot("dropped");

    browser.activate("nav a", "Tables");
    browser.activate("tbody a", "orders");
    browser.sees("main", &["generated always as identity", "how many", "CHECK (n > 0)", "by_n", "(n DESC)"]);
    let lines = "(() => { const range = new Range();
        range.selectNodeContents(document.querySelector('[data-key=description] td')); return range.getClientRects().length })()";
    assert_eq!(browser.eval(lines), 1);
    browser.screenshot("table-in-full");
    browser.eval("history.back()");
    browser.until("scrollY > 500 && document.title.startsWith('Tables')");

    browser.activate("nav a", "Procedures");
    browser.sees("tbody", &["DROP TABLE"]);
    filter(&mut browser, "RDER");
    browser.until("document.querySelectorAll('tbody tr').length === 2");
    browser.sees("tbody", &["CREATE TABLE first"]);
    filter(&mut browser, "a.\"b");
    browser.sees("main", &["None matches"]);
    browser.call("Page.reload", json!({}));
    browser.until("document.querySelector('input')?.value === 'a.\"b'");
    browser.eval("location.hash = '#/procedures?state=unsuccessful'");
    browser.until("document.querySelectorAll('tbody tr').length === 1");
    browser.sees("tbody", &["SET NOT NULL"]);
    browser.eval("document.querySelector('input').focus(); history.back()");
    browser.until("document.querySelector('input').value === 'a.\"b'");

    cluster.node(1).freeze();
    let id = cli.submit("CREATE TABLE never (id int)");
    cli.await_state(&id, "running");
    cli.ok(&["procedure", "abandon", &id, "--reason", "it hangs"]);
    cluster.node(1).thaw();
    browser.activate("nav a", "Poisons");
    browser.sees(".concern h2 strong", &["default.public.never"]);
    cli.run(&["sql", "CREATE TABLE never (id int)"]).expect(1).says(&id);
    browser.activate("nav a", "Procedures");
    browser.sees(".note a", &[&id]);
    cli.ok(&["freeze", "--reason", "the sale is on"]);
    browser.activate("nav a", "Overview");
    browser.sees(".concern", &["frozen", "the sale is on", "unfreeze"]);
}
