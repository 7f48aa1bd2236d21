//! This build opens what an earlier one stored, in tests/fixtures, and refuses a newer version of each format.

mod actors;
mod constraints;
mod record;
pub mod steps;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use metasrv_testing::{PATIENCE, Postgres, Process, free_address, until};
use rusqlite::Connection;
use serde_json::{Value, json};

use crate::backup::{await_ddl, new_store, restore_into};
use crate::harness::{Cli, Cluster, Engine, LIVE_STATES, Outcome, is_recording, metasrv, text};

/// The live procedures in the store, and the children that its script has yet to start.
const TYPES: &str = "AdoptTable AlterEnum AlterSequence AlterTable ClearPoison Comment CreateDatabase CreateEnum \
    CreateIndex CreateSchema CreateSequence CreateStreamJob CreateTable DrainNode DropDatabase DropEnum DropIndex \
    DropRegions DropSchema DropSequence DropSink DropTable Insert MigrateRegion RecoverJob RemoveNode RenameIndex Repair \
    ReplaceStreamJob Script SnapshotJob Truncate";
/// They wait behind others, and then find nothing to do.
const REFUSED: [&str; 1] = ["ClearPoison"];

/// The folder of a fixture. Under scripts/record-fixtures, `record` first fills it anew.
fn fixture(name: &str, record: fn(&Path)) -> PathBuf {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name);
    if is_recording() {
        let _ = fs::remove_dir_all(&folder);
        fs::create_dir_all(&folder).unwrap();
        record(&folder);
    }
    folder
}

fn copy_folder(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        match entry.path().is_dir() {
            true => copy_folder(&entry.path(), &to.join(entry.file_name())),
            false => drop(fs::copy(entry.path(), to.join(entry.file_name())).unwrap()),
        }
    }
}

fn edit(file: &Path, sql: &str) {
    let connection = Connection::open(file).unwrap();
    connection.busy_timeout(PATIENCE).unwrap();
    connection.execute_batch(sql).unwrap();
}

/// Replaces text in the values of the store's keys that match a pattern.
fn replace_in_store(folder: &Path, keys: &str, old: &str, new: &str) {
    let value = format!("CAST(replace(CAST(value AS TEXT), {old}, '{new}') AS BLOB)");
    edit(
        &folder.join("meta.db"),
        &format!("UPDATE entry SET value = {value} WHERE CAST(key AS TEXT) LIKE 'data/{keys}'"),
    );
}

/// A cluster with no datanodes yet, whose stopped server has the fixture's files around it.
fn unpack(fixture: &Path) -> Cluster {
    let mut cluster = Cluster::builder().nodes(0).start();
    cluster.servers[0].kill();
    for suffix in ["-wal", "-shm"] {
        let _ = fs::remove_file(cluster.folder().join(format!("meta.db{suffix}")));
    }
    copy_folder(fixture, cluster.folder());
    // The ports of the recording may be anyone's by now.
    replace_in_store(cluster.folder(), "ddl/node/%", "CAST(value AS TEXT) ->> 'address'", &free_address());
    cluster
}

/// How many finished procedures hold the rows of an INSERT.
fn inserts_in_history(cluster: &Cluster) -> i64 {
    let query = r#"SELECT count(*) FROM entry
                    WHERE CAST(key AS TEXT) LIKE 'data/procedure/finished/%' AND instr(CAST(value AS TEXT), '[[{"integer":')"#;
    Connection::open(cluster.folder().join("meta.db")).unwrap().query_row(query, [], |row| row.get(0)).unwrap()
}

fn kind(procedure: &Value) -> String {
    text(procedure, "type").replace("metasrv-procedure::", "")
}

fn unfinished(cli: &Cli) -> Vec<Value> {
    let is_live = |it: &Value| LIVE_STATES.iter().any(|state| it["state"] == *state);
    cli.ok(&["procedure", "list"]).into_iter().filter(is_live).collect()
}

#[test]
fn a_sqlite_cluster_is_opened_and_newer_formats_of_it_are_refused() {
    let fixture = fixture("sqlite", record::sqlite);
    finishes_what_was_in_flight(&fixture);
    refuses_a_newer_store_and_manifest(&fixture);
    refuses_newer_records_regions_and_cursors(&fixture);
}

fn finishes_what_was_in_flight(fixture: &Path) {
    let mut cluster = unpack(fixture);
    let query = "SELECT substr(CAST(key AS TEXT), -36) FROM entry WHERE CAST(key AS TEXT) LIKE 'data/procedure/live/%'";
    let store = Connection::open(cluster.folder().join("meta.db")).unwrap();
    let in_flight: Vec<String> =
        store.prepare(query).unwrap().query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect();
    drop(store);
    assert_ne!(inserts_in_history(&cluster), 0);
    cluster.servers[0].restart();
    for _ in 0..3 {
        cluster.add_node(&Engine::Sqlite);
    }

    let (cli, mut types) = (cluster.cli(), BTreeSet::new());
    for id in in_flight {
        cli.run(&["procedure", "wait", &id, "--timeout", "60s"]);
        let ended = cli.procedure(&id);
        assert_eq!(
            ended["state"],
            if REFUSED.contains(&kind(&ended).as_str()) { "failed" } else { "done" },
            "{ended:#}"
        );
        types.extend(ended["children"].as_array().unwrap().iter().chain([&ended]).map(kind));
    }
    let missing: Vec<_> = TYPES.split_whitespace().filter(|kind| !types.contains(*kind)).collect();
    assert!(missing.is_empty(), "not in flight: {missing:?}");
    cli.assert_settles();
    assert_eq!(inserts_in_history(&cluster), 0);

    cli.put("events", [json!({ "id": 20 })]);
    let ids = |rows: Vec<Value>| rows.iter().filter_map(|row| row["id"].as_u64()).collect::<BTreeSet<_>>();
    let lines = || fs::read_to_string(cluster.folder().join("sinks/audit.jsonl")).unwrap();
    // The SnapshotJob that was in flight has made the sink start over.
    let times = |id: u64| lines().rsplit("truncate").next().unwrap().matches(&format!(r#""id":{id}"#)).count();
    until(PATIENCE, || ids(cli.scan("copies")) == BTreeSet::from([1, 10, 20, 30]) && times(20) > 0);
    assert_eq!([20, 30].map(times), [1, 1], "{}", lines());
    cli.put("changed", [json!({})]);
    assert_eq!(ids(cli.scan("changed")), BTreeSet::from([1, 2]));
    assert_eq!(cli.scan("moved").len(), 1);
}

fn refuses_a_newer_store_and_manifest(fixture: &Path) {
    let cluster = unpack(fixture);
    let (folder, store) = (cluster.folder(), cluster.folder().join("meta.db"));
    let refused = |words: &[&str], needle: &str| {
        let mut command = metasrv();
        command.args(words).args(["--listen", &free_address(), "--http", &free_address()]);
        Outcome::of(command).expect(1).says(needle);
    };
    let server = ["server", "--store", &format!("sqlite:{}", store.display())];
    replace_in_store(folder, "ddl/cluster", r#"'"format":1'"#, r#""format":99"#);
    refused(&server, "the catalog has format 99");
    edit(&store, "PRAGMA user_version = 99");
    refused(&server, "it has format 99");
    edit(&folder.join("node1/manifest.db"), "PRAGMA user_version = 99");
    let engine = format!("sqlite:{}", folder.join("node1").display());
    refused(&["datanode", "--id", "1", "--server", &cluster.addresses(), "--engine", &engine], "format is version 99");
}

fn refuses_newer_records_regions_and_cursors(fixture: &Path) {
    let mut cluster = unpack(fixture);
    let (cli, folder) = (cluster.cli(), cluster.folder().to_owned());
    replace_in_store(&folder, "procedure/live/%", r#"'"dump":{"version":1'"#, r#""dump":{"version":99"#);
    cluster.servers[0].restart();
    let is_refused =
        |needle: &str| unfinished(&cli).iter().all(|it| it["error"].as_str().is_some_and(|e| e.contains(needle)));
    until(PATIENCE, || is_refused("its dump has version 99"));
    cluster.servers[0].kill();
    replace_in_store(&folder, "procedure/live/%", r#"'{"format":1'"#, r#"{"format":99"#);
    cluster.servers[0].restart();
    until(PATIENCE, || is_refused("it has format 99"));
    assert!(unfinished(&cli).len() > 10);

    // Without procedures, which hold the jobs' locks.
    cluster.servers[0].kill();
    edit(&folder.join("meta.db"), "DELETE FROM entry WHERE CAST(key AS TEXT) LIKE 'data/procedure/live/%'");
    cluster.servers[0].restart();
    let file_of = |table: &str| {
        let region = cli.one(&["region", "list", table]);
        folder.join(format!("node{}/regions/{}.db", region["node"], region["id"]))
    };
    edit(&file_of("moved"), "PRAGMA user_version = 99");
    edit(&file_of("copies"), r#"UPDATE _metasrv_ledger SET ledger = replace(ledger, '"format":1', '"format":99')"#);
    let cursor = folder.join("sinks/.audit.jsonl.cursor");
    fs::write(&cursor, fs::read_to_string(&cursor).unwrap().replace(r#""format":1"#, r#""format":99"#)).unwrap();
    for _ in 0..2 {
        cluster.add_node(&Engine::Sqlite);
    }
    for (job, needle) in [("audit", ".cursor has format 99"), ("feed", "stream state has format 99")] {
        until(PATIENCE, || {
            cli.one(&["job", "show", job])["error"].as_str().is_some_and(|error| error.contains(needle))
        });
    }
    cli.run(&["rows", "scan", "moved"]).expect(1).says("format is version 99");
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn a_backup_and_its_postgres_datanode_are_opened_and_a_newer_datanode_is_refused() {
    let (fixture, postgres) = (fixture("postgres", record::postgres), Postgres::shared());
    let database = postgres.create_database();
    postgres.sql(&database, &fs::read_to_string(fixture.join("node1.sql")).unwrap());
    let mut cluster = Cluster::builder().nodes(0).start();
    let (cli, store) = (cluster.cli(), new_store(&cluster));
    restore_into(&mut cluster, &fixture.join("meta.backup").display().to_string(), &store, &[]);
    cluster.add_node(&Engine::Postgres(postgres.url(&database)));
    await_ddl(&mut cluster);

    let alter = text(&cli.one(&["procedure", "list", "--state", "paused"]), "id");
    cli.ok(&["procedure", "resume", &alter]);
    cli.ok(&["procedure", "wait", &alter]);
    cli.ok(&["job", "resume", "feed"]);
    cli.put("orders", [json!({})]);
    let rows = [json!({ "id": 1, "feel": "glad", "note": "none" }), json!({ "id": 2, "feel": null, "note": "none" })];
    assert_eq!(
        BTreeSet::from_iter(cli.scan("orders").iter().map(Value::to_string)),
        rows.map(|row| row.to_string()).into()
    );
    until(PATIENCE, || cli.scan("copies").len() == 2);
    cli.assert_settles();

    cluster.node(1).terminate();
    postgres.sql(&database, "UPDATE metasrv_1.node SET format = 99");
    Process::restart(cluster.node(1));
    assert!(!cluster.node(1).wait().success() && cluster.node(1).log().contains("format is version 99"));
}
