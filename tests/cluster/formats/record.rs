//! Makes the fixtures, with real processes. scripts/record-fixtures runs this.

use std::fs;
use std::path::Path;
use std::process::Command;

use metasrv_testing::{PATIENCE, Postgres, until};
use serde_json::json;

use super::{copy_folder, edit, replace_in_store};
use crate::backup::{await_ddl, back_up, hold_manifest, new_store, restore_into, stall_migration};
use crate::harness::{Cluster, Engine, Outcome, text};

/// Nodes that are stopped still count as alive, so procedures wait for them where they are.
const FLAGS: [&str; 4] = ["--node-timeout", "1h", "--max-attempts", "1000"];
const ON_BOTH_NODES: &str = "PARTITION ON COLUMNS (id) (id < 5, id >= 5)";
const FEED: &str = "CREATE TABLE copies (id int PRIMARY KEY); CREATE SINK feed INTO copies AS SELECT id FROM";

/// It stalls at its first statement, with a child of each remaining type yet to start.
const SCRIPT: &str = "
    ALTER TABLE scripted ADD a int; COMMENT ON TABLE scripted IS 'scripted';
    CREATE INDEX i ON scripted (a); ALTER INDEX i RENAME TO j; DROP INDEX j;
    CREATE DATABASE d; DROP DATABASE d; CREATE SCHEMA s;
    CREATE SEQUENCE q; ALTER SEQUENCE q INCREMENT 2; DROP SEQUENCE q;
    CREATE TYPE e AS ENUM ('a'); ALTER TYPE e ADD VALUE 'b'; DROP TYPE e;
    DROP SINK spare";

/// A store that was once restored, three datanodes and a sink's files, with procedures in flight.
pub(super) fn sqlite(out: &Path) {
    let mut cluster = Cluster::builder().nodes(2).start();
    let cli = cluster.cli();
    let create = |name: &str| cli.sql(&format!("CREATE TABLE {name} (id serial PRIMARY KEY) {ON_BOTH_NODES}"));
    create("changed");
    let file = back_up(&cluster);
    cli.sql("ALTER TABLE changed ADD a int; INSERT INTO changed (a) VALUES (1)");
    create("orphan");
    let orphans: Vec<_> = cli.ok(&["region", "list", "orphan"]).iter().map(|region| region["id"].to_string()).collect();
    let store = new_store(&cluster);
    restore_into(&mut cluster, &file, &store, &FLAGS);
    await_ddl(&mut cluster);

    cli.sql("CREATE SCHEMA doomed");
    for table in ["events", "moved", "scripted", "emptied", "filled", "indexed", "dropped", "mended", "doomed.t"] {
        create(table);
    }
    cli.sql(&format!("{FEED} events; CREATE SINK audit FROM events WITH (connector = 'jsonl', path = 'audit.jsonl')"));
    cli.sql("CREATE SINK spare FROM events WITH (connector = 'jsonl', path = 'spare.jsonl')");
    cli.put("events", [json!({ "id": 1 }), json!({ "id": 10 })]);
    cli.put("moved", [json!({ "id": 10 })]);
    let audit = cluster.folder().join("sinks/audit.jsonl");
    until(PATIENCE, || cli.scan("copies").len() == 2 && fs::read_to_string(&audit).unwrap().lines().count() == 2);
    assert_eq!(cli.one(&["job", "show", "audit"])["node"], 1);

    let hold = hold_manifest(&cluster, 2);
    stall_migration(&cli, &cli.one(&["region", "list", "moved"]), 1);
    cluster.node(1).kill();
    drop(hold);
    // With the sink's node down, this stays in the outbox.
    cli.put("events", [json!({ "id": 30 })]);
    let stalled = [
        "CREATE TABLE created (id int) PARTITION BY HASH (id) PARTITIONS 6",
        "ALTER TABLE events ADD note text",
        "TRUNCATE emptied",
        "INSERT INTO filled VALUES (1), (10)",
        "CREATE INDEX ON indexed (id DESC)",
        "DROP TABLE dropped",
    ];
    for sql in stalled {
        cli.await_error(&cli.submit(sql), "node 1");
    }
    let start = |words: &[&str]| text(&cli.one(&[words, &["--no-wait"]].concat()), "procedure_id");
    start(&["sql", SCRIPT]);
    start(&["sql", "DROP SCHEMA doomed CASCADE"]);
    start(&["repair", "mended"]);
    start(&["repair", "changed", "--adopt"]);
    start(&["poison", "clear", "changed"]);
    start(&["region", "drop", &orphans[0], &orphans[1]]);
    start(&["job", "resume", "audit"]);
    start(&["job", "snapshot", "audit"]);
    cli.sql("CREATE TYPE mood AS ENUM ('sad', 'glad')");

    let await_node = |id: u64| until(PATIENCE, || cli.ok(&["node", "list"]).iter().any(|node| node["id"] == id));
    await_node(cluster.add_node(&Engine::Sqlite));
    cli.sql(
        "CREATE TABLE drained (id int, feel mood); CREATE TABLE logical (id int) WITH (on_physical_table = 'drained')",
    );
    cli.sql("INSERT INTO logical VALUES (1); CREATE TABLE watched (id int PRIMARY KEY); CREATE TABLE target (id int PRIMARY KEY)");
    cli.sql("CREATE TABLE tapped (id int PRIMARY KEY)");
    cluster.node(3).kill();
    cli.await_error(
        &cli.submit("CREATE SINK tap FROM tapped WITH (connector = 'jsonl', path = 'tap.jsonl')"),
        "node 3",
    );
    cli.await_error(&cli.submit("CREATE SINK late INTO target AS SELECT id FROM watched"), "node 3");
    start(&["node", "drain", "3"]);
    await_node(cluster.add_node(&Engine::Sqlite));
    cluster.node(4).freeze();
    start(&["node", "remove", "4"]);

    pack(&mut cluster, Path::new(store.strip_prefix("sqlite:").unwrap()), &["node1", "node2", "node3", "sinks"], out);
}

/// Kills a cluster on SQLite, and copies its store and these of its folders.
pub(super) fn pack(cluster: &mut Cluster, store: &Path, folders: &[&str], out: &Path) {
    cluster.servers.iter_mut().chain(&mut cluster.nodes).for_each(|member| member.kill());
    for name in folders {
        copy_folder(&cluster.folder().join(name), &out.join(name));
    }
    edit(store, "VACUUM");
    fs::copy(store, out.join("meta.db")).unwrap();
    replace_in_store(out, "ddl/node/%", &format!("'{}'", cluster.folder().display()), "/var/lib/metasrv");
    tidy(out);
}

/// Folds each SQLite log into its file, and removes the locks.
pub(super) fn tidy(folder: &Path) {
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            tidy(&path);
        } else if path.extension().is_some_and(|extension| extension == "db") {
            edit(&path, "VACUUM");
        } else if path.ends_with("lock") {
            fs::remove_file(path).unwrap();
        }
    }
}

/// A backup with an ALTER in flight, and its one datanode as SQL.
pub(super) fn postgres(out: &Path) {
    let postgres = Postgres::shared();
    let url = postgres.url(&postgres.create_database());
    let mut cluster = Cluster::builder().engines([Engine::Postgres(url.clone())]).server_flags(&FLAGS).start();
    let cli = cluster.cli();
    cli.sql("CREATE TYPE mood AS ENUM ('sad', 'glad'); CREATE TABLE orders (id serial PRIMARY KEY, feel mood)");
    cli.sql(&format!("{FEED} orders"));
    cli.put("orders", [json!({ "feel": "glad" })]);
    until(PATIENCE, || cli.scan("copies").len() == 1);
    cluster.node(1).terminate();
    cli.await_error(&cli.submit("ALTER TABLE orders ADD note text DEFAULT 'none'"), "node 1");
    fs::copy(back_up(&cluster), out.join("meta.backup")).unwrap();
    fs::write(out.join("node1.sql"), dump_database(&url)).unwrap();
}

/// A database as SQL that other versions of PostgreSQL load too.
pub(super) fn dump_database(url: &str) -> String {
    let mut dump = Command::new(Postgres::program("pg_dump"));
    dump.args(["--no-owner", "--no-privileges", "--inserts", "--dbname", url]);
    let sql = Outcome::of(dump).expect(0).stdout;
    let is_kept = |line: &&str| !line.is_empty() && !["--", "\\", "SET "].iter().any(|start| line.starts_with(start));
    sql.lines().filter(is_kept).map(|line| format!("{line}\n")).collect()
}
