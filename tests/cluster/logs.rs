//! The logs of real processes: their formats, their silence, and the procedure id that joins them.

use metasrv_testing::{PATIENCE, Process, free_address, until};
use serde_json::{Value, json};

use crate::harness::{Cluster, Outcome, metasrv, text};

/// Every line of the log must be JSON. The last may be unfinished.
fn lines(process: &Process) -> Vec<Value> {
    let log = process.log();
    let whole = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    whole.map(|line| serde_json::from_str(line).unwrap_or_else(|_| panic!("not JSON: {line}"))).collect()
}

/// Waits for a line that has all these fields.
#[track_caller]
fn await_line(process: &Process, wanted: Value) -> Value {
    let fits = |line: &Value| wanted.as_object().unwrap().iter().all(|(name, value)| line[name] == *value);
    until(PATIENCE, || lines(process).iter().any(fits));
    lines(process).into_iter().find(fits).unwrap()
}

/// A datanode whose format comes from a file, and whose filter from a variable.
fn start_node(cluster: &Cluster, filter: &str) -> Process {
    let (folder, mut command) = (cluster.folder(), metasrv());
    command.args(["datanode", "--json", "--id", "1", "--server", &cluster.addresses(), "--listen", &free_address()]);
    command.args(["--config", &cluster.file("node.toml", "log_format = 'JSON'\n")]).env("METASRV_LOG", filter);
    command.arg(format!("--engine=sqlite:{}", folder.join("node").display())).arg("--sink-dir").arg(folder);
    let node = Process::spawn(command, folder.join("node.log"));
    until(PATIENCE, || cluster.cli().ok(&["node", "list"]).len() == 1);
    node
}

#[test]
fn a_procedures_id_follows_it_from_the_server_to_the_datanode() {
    let flags = ["--json", "--log-format", "json", "--log-filter", "info,metasrv_procedure=debug"];
    let cluster = Cluster::builder().nodes(0).server_flags(&flags).start();
    let (cli, node) = (cluster.cli(), start_node(&cluster, "info,metasrv_datanode=debug"));
    for (sql, action) in [
        ("CREATE TABLE t (id int PRIMARY KEY)", "create"),
        ("ALTER TABLE t ADD a int", "prepare"),
        ("CREATE SINK s FROM t WITH (connector = 'jsonl', path = 's.jsonl')", "job_start"),
    ] {
        let id = text(&cli.sql(sql), "procedure_id");
        let ended = await_line(&cluster.servers[0], json!({ "procedure_id": id, "message": "done", "level": "debug" }));
        assert!(text(&ended, "time").ends_with('Z') && sql.starts_with(&text(&ended, "summary")[..10]), "{ended}");
        await_line(&node, json!({ "procedure_id": id, "action": action, "node": 1 }));
    }
}

#[test]
fn by_default_only_trouble_is_logged_and_a_users_text_stays_on_its_line() {
    let cluster = Cluster::builder().nodes(0).server_flags(&["--max-attempts", "3", "--log-filter", ""]).start();
    let (cli, server, mut node) = (cluster.cli(), &cluster.servers[0], start_node(&cluster, ""));
    let table = "\"two\nlines\"";
    let created = text(&cli.sql(&format!("CREATE TABLE {table} (id int, a int)")), "procedure_id");
    cli.put(table, [json!({ "id": 1 })]);
    let refused = cli.submit(&format!("ALTER TABLE {table} ALTER a SET NOT NULL"));
    cli.await_state(&refused, "rolled_back");
    let refusal = await_line(&node, json!({ "procedure_id": refused, "message": "a call was refused" }));
    assert_eq!(refusal["region"], cli.one(&["region", "list", table])["id"]);

    node.kill();
    let stuck = cli.submit(&format!("ALTER TABLE {table} ADD b int"));
    cli.await_state(&stuck, "paused");
    let log = server.log();
    let about = |id: &str| log.lines().filter(|line| line.contains(&format!("procedure_id={id}"))).collect::<Vec<_>>();
    assert_eq!((about(&created).len(), about(&refused).len()), (0, 2), "{log}");
    let [retry, paused] = about(&stuck)[..] else { panic!("one retry and the pause: {log}") };
    assert!(retry.contains("WARN") && retry.contains("retry") && retry.contains(r"two\nlines"), "{retry}");
    assert!(paused.contains("paused") && paused.contains("node 1 did not answer"), "{paused}");
}

#[test]
fn a_service_that_logs_json_also_fails_in_json() {
    let run = |name, value| {
        let mut command = metasrv();
        command.args(["server", "--store", "nonsense", "--listen", "127.0.0.1:0", "--http", "127.0.0.1:0"]);
        command.env(name, value);
        Outcome::of(command).expect(2)
    };
    let line: Value = serde_json::from_str(&run("METASRV_LOG_FORMAT", "json").stderr).unwrap();
    assert!(line["level"] == "error" && text(&line, "message").contains("sqlite:"), "{line}");
    run("METASRV_LOG_FORMAT", "xml").says("text, json");
    run("METASRV_LOG", "metasrv=loud").says("--log-filter");
}
