//! Tokens, as people use them: roles on the command line, history, rotation and mistakes.

use metasrv_client::{Client, v1};
use metasrv_testing::{PATIENCE, free_address, until};
use serde_json::json;

use super::secured;
use crate::harness::{Cli, Keys, Outcome, Running, metasrv, text};

#[test]
fn a_lesser_token_does_only_its_part_and_a_wrong_one_is_refused_at_once() {
    let (cluster, keys) = secured(1);
    cluster.cli().sql("CREATE TABLE t (id int PRIMARY KEY)");
    cluster.cli().put("t", [json!({"id": 1})]);

    let anonymous = Cli::new(&cluster.addresses()).flags(keys.tls_flags());
    let rita = anonymous.flags(["--token", &Keys::token("rita")]);
    assert_eq!(rita.scan("t"), [json!({"id": 1})]);
    rita.assert_settles();
    rita.run(&["sql", "DROP TABLE t"]).expect(1).says("rita has the role read-only").says("needs the role admin");
    rita.stdin("{\"id\": 2}").run(&["rows", "put", "t"]).expect(1).says("needs the role read-write");

    let will = anonymous.flags(["--token", &Keys::token("will")]);
    cluster.cli().sql("CREATE TABLE u (id serial PRIMARY KEY)");
    will.put("u", [json!({})]);
    assert_eq!(will.scan("u"), [json!({"id": 1})]);
    will.run(&["sql", "TRUNCATE u"]).expect(1).says("needs the role admin");

    // With the longest time-out, only a refusal ends these. A member that is down does not hide it.
    let patient = Cli::new(&format!("{},{}", free_address(), cluster.addresses())).flags(keys.tls_flags());
    let patient = patient.flags(["--timeout", "1h"]);
    patient.run(&["table", "list"]).expect(1).says("a token is needed");
    let refused = patient.run(&["sql", "DROP TABLE t", "--token", &Keys::token("x")]).expect(1).says("--auth-file");
    assert!(!refused.stderr.contains(Keys::SECRET));

    let mut node = metasrv();
    node.args(["datanode", "--id", "9", "--listen", "0", "--server", &cluster.addresses(), "--engine"]);
    node.arg(format!("sqlite:{}/node9", cluster.folder().display())).args(keys.service_flags("rita"));
    Outcome::of(node).expect(1).says("needs the role node");
}

#[tokio::test]
async fn history_names_the_token_whatever_the_client_claims() {
    let (mut cluster, keys) = secured(1);
    let cli = cluster.cli();
    cli.sql("CREATE TABLE t (id int)");
    cluster.node(1).kill();

    let client = Client::new([cluster.addresses()]).unwrap().with_connector(keys.connector(Some("ann")));
    let client = client.with_requester("somebody else");
    assert!(!format!("{client:?}").contains(Keys::SECRET));
    let request = v1::ExecuteSqlRequest { sql: "ALTER TABLE t ADD n int".into(), ..Default::default() };
    let procedure = client.execute_sql(request).await.unwrap().procedure.unwrap();
    assert_eq!(procedure.requester, "ann");

    let (id, operator) = (procedure.id.as_str(), Cli::new(&cluster.addresses()).flags(keys.client_flags("meta")));
    for words in [&["pause", id][..], &["resume", id], &["cancel", id], &["abandon", id, "--reason", "gone"]] {
        operator.run(&[&["procedure", "--timeout", "1ms"], words].concat());
    }
    let events = cli.await_state(id, "abandoned")["events"].to_string();
    assert!(events.matches("by meta").count() >= 4, "{events}");
    assert_eq!(text(&cli.procedure(&text(&operator.sql("CREATE SCHEMA s"), "procedure_id")), "requester"), "meta");
}

#[test]
fn tokens_rotate_without_a_restart_and_never_reach_a_log() {
    let (cluster, keys) = secured(1);
    let old = Cli::new(&cluster.addresses()).flags(keys.tls_flags()).flags(["--token", &Keys::token("ann")]);
    let cli = cluster.cli();
    let holders = [("ann", "admin"), ("meta", "admin"), ("nodes", "node")];
    let new_lines = holders.map(|(name, role)| format!("{name} {role} {}-2\n", Keys::token(name))).concat();

    keys.write("auth", &format!("ann {}\n", Keys::token("ann")));
    until(PATIENCE, || {
        cli.ok(&["table", "list"]);
        cluster.servers[0].log().contains("line 1")
    });

    let old_lines = holders.map(|(name, role)| format!("{name} {role} {}\n", Keys::token(name))).concat();
    keys.write("auth", &(old_lines + &new_lines));
    for (name, _) in holders {
        keys.write(name, &format!("{}-2", Keys::token(name)));
    }
    let mut tables = 0..;
    let mut create = || cli.sql(&format!("CREATE TABLE t{} (id int)", tables.next().unwrap()));
    until(PATIENCE, || {
        create();
        [&cluster.servers[0], &cluster.nodes[0]].iter().all(|member| member.log().contains("reloaded --token-file"))
    });
    old.ok(&["table", "list"]);

    keys.write("auth", &new_lines);
    until(PATIENCE, || old.run(&["table", "list"]).code == Some(1));
    create();
    for log in [cluster.servers[0].log(), cluster.nodes[0].log()] {
        assert!(!log.contains(Keys::SECRET) && !log.contains("no heartbeat: 127."), "{log}");
    }
}

#[test]
fn dev_takes_its_settings_from_a_file_and_shows_no_token() {
    let (keys, folder) = (Keys::generate(), tempfile::tempdir().unwrap());
    let (ca, identity, address) = (&keys.authority.ca, &keys.identity, free_address());
    let config = format!(
        "server = '{address}'\ntls-ca = '{ca}'\ntls_cert = '{}'\ntls-key = '{}'\ntls-client-ca = '{ca}'\n\
         auth-file = '{}'\ntoken = '{}'\ninsecure = false",
        identity.cert,
        identity.key,
        keys.path("auth"),
        Keys::token("rita"),
    );
    let config = keys.write("metasrv.toml", &config);
    let command = |words: &[&str]| {
        let mut command = metasrv();
        command.current_dir(folder.path()).env("METASRV_LOG", "trace").args(["--config", &config]).args(words);
        command
    };
    let mut dev = Running::start(command(&["dev", "--datanodes", "1", "--listen", &address, "--http", "0"]), b"");
    dev.await_output("--token-file FILE sql");

    let create = ["sql", "CREATE TABLE t (id int)"];
    let refused = Outcome::of(command(&create)).expect(1).says("read-only");
    let mut as_admin = command(&create);
    as_admin.env("METASRV_TOKEN_FILE", keys.path("ann"));
    let done = Outcome::of(as_admin).expect(0);
    let mut help = command(&["dev", "--help"]);
    help.env("METASRV_TOKEN", Keys::token("ann"));
    let help = Outcome::of(help).expect(0).prints("--auth-file");
    for output in [refused.stderr, done.stderr, help.stdout, dev.stdout(), dev.stderr()] {
        assert!(!output.contains(Keys::SECRET));
    }
}

#[test]
fn a_listener_off_loopback_refuses_to_start_without_authentication_and_tls() {
    // No machine has this address, so nothing can listen on it.
    const ELSEWHERE: &str = "192.0.2.1:3002";
    let (keys, folder, unused) = (Keys::generate(), tempfile::tempdir().unwrap(), free_address());
    let services: [&[&str]; 3] =
        [&["server", "--store", "sqlite:meta.db"], &["datanode", "--id", "1", "--engine", "sqlite:n"], &["dev"]];
    for service in services {
        let start = |flags: &[&str]| {
            let mut command = metasrv();
            command.current_dir(folder.path()).args(service).args(["--server", &unused]).args(flags);
            Outcome::of(command)
        };
        start(&["--listen", "0", "--http", ELSEWHERE]).expect(2).says("--http").says("--insecure");
        let exposed = |more: &[&str]| start(&[&["--listen", ELSEWHERE, "--http", "0"], more].concat());
        exposed(&[]).expect(2).says("--listen").says("--auth-file");
        exposed(&["--insecure"]).expect(1).says("warning").says("cannot listen");
        let own = ["--token-file", &keys.path("meta")];
        let auth = keys.path("auth");
        let in_clear = [own, ["--auth-file", &auth]].concat();
        exposed(&in_clear).expect(2).says("in clear text").says("--tls-cert").says("--insecure");
        exposed(&[&in_clear[..], &["--insecure"]].concat()).expect(1).says("cannot listen");
        let secured = keys.service_flags("meta");
        exposed(&secured.iter().map(String::as_str).collect::<Vec<_>>()).expect(1).says("cannot listen");
        exposed(&[own, ["--auth-file", &keys.path("ann")]].concat()).expect(2).says("--auth-file").says("line 1");
    }
}

/// 192.0.2.1 is then an address of the loopback device, in a network that has no other.
#[test]
#[ignore = "needs unshare and ip: run scripts/test"]
fn a_token_leaves_loopback_in_clear_text_only_with_insecure() {
    let (keys, folder) = (Keys::generate(), tempfile::tempdir().unwrap());
    let script = r#"
        ip link set lo up && ip address add 192.0.2.1/32 dev lo || exit 9
        m() { timeout 60 "$0" --token-file "$KEYS/ann" "$@" 2>&1; echo "exit $?"; }
        timeout 60 "$0" server --store sqlite:m --listen 0.0.0.0:3002 --advertise 127.0.0.1:3002 --http 0 --insecure \
            --auth-file "$KEYS/auth" --token-file "$KEYS/meta" >server.log 2>&1 &
        trap "kill $!" EXIT
        m --server localhost:3002 --timeout 30 node list
        m --server 192.0.2.1:3002 --timeout 1h node list
        m --server 192.0.2.1:3002 --insecure node list
        m --server 192.0.2.1:3002 datanode --id 1 --engine sqlite:n --listen 0
    "#;
    let mut command = std::process::Command::new("unshare");
    command.args(["--map-root-user", "--net", "sh", "-c", script, env!("CARGO_BIN_EXE_metasrv")]);
    command.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").env("KEYS", keys.path(""));
    command.current_dir(folder.path());
    let printed = Outcome::of(command).expect(0).stdout;
    let ends = printed.split_inclusive("exit ").zip(printed.split("exit ").skip(1));
    let ends: Vec<_> = ends.map(|(said, code)| (&code[..1], said.contains("not sending a token"))).collect();
    assert_eq!(ends, [("0", false), ("1", true), ("0", false), ("1", true)], "{printed}");
}
