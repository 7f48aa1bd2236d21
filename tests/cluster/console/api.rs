//! What the console's pages are made from, without a browser.

use serde_json::{Value, json};

use crate::harness::{Cluster, Member, texts};

pub fn page(server: &Member, target: &str) -> Value {
    let response = server.http_get(&format!("/api/{target}"));
    assert!(response.starts_with("HTTP/1.0 200"), "{target}: {response}");
    serde_json::from_str::<Value>(response.split_once("\r\n\r\n").unwrap().1).unwrap()["answer"]["page"].take()
}

fn column(list: &Value, field: &str) -> Vec<String> {
    texts(list["rows"].as_array().unwrap(), field)
}

#[test]
fn pages_carry_a_strict_policy_and_refuse_bad_parameters_by_name() {
    let cluster = Cluster::builder().nodes(0).start();
    let server = &cluster.servers[0];
    for path in ["/", "/console/main.js", "/api/overview"] {
        let response = server.http_get(path);
        assert!(response.contains("content-security-policy: default-src 'none'; script-src 'self';"), "{response}");
    }
    assert_eq!(page(server, "overview")["groups"][1]["shown"][0]["label"], "empty");
    for (target, code, cause) in [
        ("procedures?state=stuck", 400, "use one of queued"),
        ("table?name=a.b.c.d", 400, "name: invalid name"),
        ("procedure", 400, "needs the parameter id"),
        ("procedure?id=0193b1f0-0000-7000-8000-000000000000", 404, "0193b1f0"),
        ("tables?offset=-1", 400, "offset: "),
        ("table?name=gone", 404, "does not exist"),
        ("job?name=gone", 404, "does not exist"),
        ("nothing", 404, "no page"),
    ] {
        let response = server.http_get(&format!("/api/{target}"));
        assert!(response.starts_with(&format!("HTTP/1.0 {code}")) && response.contains(cause), "{target}: {response}");
    }
}

#[test]
fn lists_page_and_filter_without_gaps() {
    let mut cluster = Cluster::builder().nodes(2).start();
    let (cli, server) = (cluster.cli(), &cluster.servers[0]);
    let script = cli.sql(&(100..160).map(|n| format!("CREATE TABLE t{n} (id int); COMMIT;")).collect::<String>());
    cli.sql(r#"CREATE TABLE "Übersicht" (id int)"#);

    let first = page(server, "procedures");
    let second = page(server, &format!("procedures?before={}", first["next"]));
    assert_eq!([column(&first, "id"), column(&second, "id")].concat(), texts(&cli.ok(&["procedure", "list"]), "id"));
    assert_eq!((&first["kept"], &second["next"]), (&json!(62), &Value::Null));
    assert_eq!(column(&page(server, "procedures?state=live"), "id").len(), 0);
    assert_eq!(column(&page(server, "procedures?state=Done&table=%22%C3%9Cbersicht%22"), "id").len(), 1);
    let id = script["procedure_id"].as_str().unwrap();
    assert_eq!(column(&page(server, &format!("procedure?id={id}&children=50"))["children"], "id").len(), 10);

    let names = |query: &str| column(&page(server, &format!("tables?{query}"))["tables"], "name");
    assert_eq!((names("").len(), names("offset=50").len(), names("search=PUBLIC.T15").len()), (50, 11, 10));
    assert_eq!(names("search=%C3%BCber"), [r#"default.public."Übersicht""#]);
    assert_eq!(names("node=1").len() + names("node=2").len(), 61);

    // The chart is rebuilt from history, so a new leader has it too.
    cluster.servers[0].restart();
    cli.ok(&["procedure", "list"]);
    let periods = page(&cluster.servers[0], "overview")["periods"].take();
    assert_eq!(periods.as_array().unwrap().iter().map(|period| period[0].as_u64().unwrap()).sum::<u64>(), 62);
}
