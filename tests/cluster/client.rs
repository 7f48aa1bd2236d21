//! The Rust client against real processes: lost replies, failovers and stale schemas.

use std::time::Duration;

use metasrv_client::v1::{ExecuteSqlRequest, Name, ProcedureState, SubmitOptions};
use metasrv_client::{Client, Error, RowOutcome, Rows};
use metasrv_testing::{PATIENCE, until};
use serde_json::json;
use tokio::runtime::Runtime;

use crate::formats::steps::relay::{Relay, hold};
use crate::harness::{Cluster, Engine};

fn connect(cluster: &Cluster) -> (Runtime, Client) {
    let (runtime, client) = (Runtime::new().unwrap(), Client::new([cluster.addresses()]).unwrap());
    runtime.block_on(client.leader()).unwrap();
    (runtime, client)
}

fn request(sql: &str, request_id: &str) -> ExecuteSqlRequest {
    let options = SubmitOptions { wait: true, request_id: request_id.into(), ..Default::default() };
    ExecuteSqlRequest { sql: sql.into(), options: Some(options), ..Default::default() }
}

fn open(runtime: &Runtime, client: &Client, table: &str) -> Rows {
    runtime.block_on(client.rows(Name { name: table.into(), ..Default::default() })).unwrap()
}

#[test]
fn a_lost_reply_is_an_unknown_outcome_that_its_request_id_resolves() {
    let cluster = Cluster::builder().nodes(0).proxied().start();
    let (runtime, client) = connect(&cluster);
    let proxy = cluster.servers[0].proxy();
    proxy.hold_replies();
    let impatient = client.clone().with_timeout(Duration::from_millis(200));
    let error = runtime.block_on(impatient.execute_sql(request("CREATE SCHEMA s", ""))).unwrap_err();
    let Error::OutcomeUnknown { request_id: Some(request_id), .. } = error else { panic!("{error:?}") };
    let unsent = runtime.block_on(impatient.execute_sql(request("CREATE SCHEMA other", "")));
    assert!(matches!(unsent, Err(Error::Unreachable { .. })), "{unsent:?}");

    proxy.heal();
    let again = runtime.block_on(client.execute_sql(request("CREATE SCHEMA s", &request_id))).unwrap();
    assert_eq!(again.procedure.unwrap().state(), ProcedureState::Done);
    assert_eq!(cluster.cli().ok(&["procedure", "list"]).len(), 1);
    let refused = runtime.block_on(client.execute_sql(request("CREATE SCHEMA s", "")));
    assert!(matches!(refused, Err(Error::Refused { .. })), "{refused:?}");
}

#[test]
fn a_catalog_watch_misses_nothing_across_a_crash() {
    let mut cluster = Cluster::builder().nodes(0).start();
    let (runtime, client) = connect(&cluster);
    let (mut watch, mut catalog) = (client.watch_catalog(None), Vec::new());
    let mut follow_until = |objects: usize| {
        while catalog.len() < objects {
            let change =
                runtime.block_on(async { tokio::time::timeout(PATIENCE, watch.next()).await }).unwrap().unwrap();
            if change.reset {
                catalog.clear();
            }
            catalog.extend(change.edits);
        }
        assert_eq!(catalog.len(), objects);
    };
    follow_until(2);
    cluster.cli().sql("CREATE SCHEMA a");
    follow_until(3);
    cluster.servers[0].restart();
    cluster.cli().sql("CREATE SCHEMA b; CREATE SCHEMA c");
    follow_until(5);
}

#[test]
fn rows_follow_a_schema_that_changed_after_the_table_was_opened() {
    let cluster = Cluster::builder().nodes(1).start();
    let (cli, (runtime, client)) = (cluster.cli(), connect(&cluster));
    cli.sql("CREATE TABLE t (id int PRIMARY KEY)");
    let (mut writer, mut reader) = (open(&runtime, &client, "t"), open(&runtime, &client, "t"));
    cli.sql("ALTER TABLE t ADD a int DEFAULT 5");
    runtime.block_on(writer.put(&[r#"{"id": 1}"#])).unwrap();
    cli.sql("ALTER TABLE t ADD b int");
    runtime.block_on(writer.put(&[r#"{"id": 2, "a": 6, "b": 6}"#])).unwrap();
    assert_eq!(cli.scan("t"), [json!({ "id": 1, "a": 5, "b": null }), json!({ "id": 2, "a": 6, "b": 6 })]);
    assert!(runtime.block_on(reader.scan().next()).unwrap().unwrap().iter().all(|row| row.contains("\"b\"")));
}

#[test]
fn a_put_follows_a_default_whose_sequence_was_dropped_or_renamed() {
    let cluster = Cluster::builder().nodes(1).start();
    let (cli, (runtime, client)) = (cluster.cli(), connect(&cluster));
    cli.sql("CREATE TABLE t (id int PRIMARY KEY, gone serial, n serial)");
    let mut writer = open(&runtime, &client, "t");
    let changes = [
        "ALTER TABLE t DROP gone",
        "ALTER SEQUENCE t_n_seq RENAME TO numbers",
        "ALTER TABLE t ALTER n SET DEFAULT 0; DROP SEQUENCE numbers",
    ];
    for (id, change) in changes.into_iter().enumerate() {
        cli.sql(change);
        runtime.block_on(writer.put(&[json!({ "id": id }).to_string()])).unwrap();
    }
    assert_eq!(cli.scan("t"), [(0, 1), (1, 2), (2, 0)].map(|(id, n)| json!({ "id": id, "n": n })));
}

const TWO_REGIONS: &str = "CREATE TABLE t (id int PRIMARY KEY, n int) PARTITION ON COLUMNS (id) (id < 10, id >= 10);
                           INSERT INTO t VALUES (1, 0), (11, 0)";

#[test]
fn puts_and_scans_wait_for_a_region_that_is_behind_the_catalog() {
    let (relay, mut cluster) = (Relay::new(), Cluster::builder().nodes(1).start());
    cluster.add_node_behind(&Engine::Sqlite, |listen| relay.serve(2, listen));
    cluster.await_nodes();
    let (cli, (runtime, client)) = (cluster.cli(), connect(&cluster));
    cli.sql(TWO_REGIONS);
    let id = relay.catch(hold("Apply").on(2), || cli.submit("UPDATE t SET n = n + 1"));

    let impatient = client.clone().with_timeout(Duration::from_millis(500));
    let mut reader = open(&runtime, &impatient, "t");
    let mut scan = reader.scan();
    let pages: Vec<_> = std::iter::repeat_with(|| runtime.block_on(scan.next())).take(2).collect();
    assert!(pages[1].as_ref().is_err_and(|error| error.to_string().contains("schema version")), "{pages:?}");

    let scanning = cli.spawn(&["rows", "scan", "t"]);
    let putting = cli.stdin(r#"{"id": 12, "n": 1}"#).spawn(&["rows", "put", "t"]);
    std::thread::sleep(Duration::from_millis(500));
    // This gives up the call that is held, and makes it again.
    cli.ok(&["procedure", "pause", &id]);
    cli.ok(&["procedure", "resume", &id]);
    putting.finish().expect(0);
    let scanned = scanning.finish().expect(0).lines();
    assert!(scanned.len() >= 2 && scanned.iter().all(|row| row["n"] == 1), "{scanned:?}");
    assert_eq!(cli.scan("t"), [1, 11, 12].map(|id| json!({ "id": id, "n": 1 })));
}

#[test]
fn a_scan_fails_rather_than_return_half_of_a_transaction() {
    let cluster = Cluster::builder().nodes(2).start();
    let (cli, (runtime, client)) = (cluster.cli(), connect(&cluster));
    cli.sql(TWO_REGIONS);
    for change in ["UPDATE t SET n = n + 1", "INSERT INTO t VALUES (2, 0), (12, 0)", "TRUNCATE t"] {
        let mut reader = open(&runtime, &client, "t");
        let mut scan = reader.scan();
        runtime.block_on(scan.next()).unwrap();
        cli.sql(change);
        let error = runtime.block_on(scan.next()).unwrap_err();
        assert!(error.to_string().contains("changed during the scan"), "{change}: {error}");
        assert!(runtime.block_on(scan.next()).is_err());
    }
}

#[test]
fn after_a_lost_reply_an_upsert_is_sent_again_and_an_append_is_not() {
    let cluster = Cluster::builder().nodes(1).proxied().start();
    let (cli, (runtime, client)) = (cluster.cli(), connect(&cluster));
    cli.sql("CREATE TABLE keyed (id serial PRIMARY KEY); CREATE TABLE log (id serial)");
    let proxy = cluster.nodes[0].proxy();
    let put_losing_the_reply = |table: &str| {
        let (mut rows, location) =
            (open(&runtime, &client, table), cli.one(&["region", "list", table])["location"].clone());
        runtime.block_on(rows.scan().next()).unwrap();
        proxy.hold_replies();
        let putting = runtime.spawn(async move { rows.put(&["{}"]).await });
        // A SQLite region gets its file at its first write.
        until(PATIENCE, || std::path::Path::new(location.as_str().unwrap()).exists());
        proxy.cut();
        proxy.heal();
        let result = runtime.block_on(putting).unwrap().err();
        until(PATIENCE, || !cli.scan(table).is_empty());
        assert_eq!(cli.scan(table), [json!({ "id": 1 })]);
        result
    };
    assert!(put_losing_the_reply("keyed").is_none());
    let failure = put_losing_the_reply("log").unwrap();
    assert!(
        matches!(failure.error, Error::OutcomeUnknown { .. }) && failure.outcomes == [RowOutcome::Unknown],
        "{failure:?}"
    );
}

#[cfg(feature = "etcd")]
#[test]
#[ignore = "needs etcd: run scripts/test"]
fn a_client_given_one_follower_finds_the_leader_and_outlasts_its_freeze() {
    let etcd = metasrv_testing::Etcd::start();
    let mut cluster = Cluster::builder().etcd(&etcd.url(), 2).nodes(1).start();
    let leader = cluster.leader().address.clone();
    let follower = cluster.servers.iter().find(|server| server.address != leader).unwrap().address.clone();
    let (runtime, client) = (Runtime::new().unwrap(), Client::new([&follower]).unwrap());
    assert_eq!(runtime.block_on(client.leader()).unwrap().address, leader);

    cluster.leader().freeze();
    let response = runtime.block_on(client.execute_sql(request("CREATE TABLE t (id int)", ""))).unwrap();
    assert_eq!(response.procedure.unwrap().state(), ProcedureState::Done);
    assert_eq!(runtime.block_on(client.leader()).unwrap().address, follower);
}
