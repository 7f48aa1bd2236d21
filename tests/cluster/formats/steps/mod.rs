//! Clusters that a release left with every type of procedure stopped at every step, and with every kind of poison.
//!
//! [`cases`] lists them. Each fixture is an archive of:
//!
//! | File | Holds |
//! |---|---|
//! | `meta.db` or `etcd.json` | the store |
//! | `node1/`, `node2/`... or `shards.sql` | the datanodes |
//! | `sinks/` | the files of sinks |
//! | `source.sql` | a script that makes the PostgreSQL source again |
//! | `expected.json` | how it must all end: [`Expected`] |

mod cases;
mod recorder;
pub mod relay;
mod store;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::Instant;

use metasrv_testing::{Etcd, PATIENCE, Postgres, until};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::unfinished;
use crate::harness::{Cli, Cluster, Engine, Kind, Outcome, is_recording, text, texts};

/// Stands for the source's address in a fixture. A large value is stored with its length, so the two are as long.
const SOURCE_ADDRESS: &str = "db.invalid:5432";
/// With all its procedures starting at once, a server on a busy machine would miss a short lease.
const FLAGS: [&str; 2] = ["--lease-ttl", "30s"];
/// The datanodes that a fixture holds.
const NODES: u64 = 4;
/// The rows that this build writes to each table, one for each region.
const LATE_IDS: [u64; 2] = [3, 8];

#[derive(Default, Serialize, Deserialize)]
struct Expected {
    procedures: Vec<Ending>,
    /// The tables that are poisoned. Repairing the first of a group repairs the group.
    poisoned: Vec<Vec<String>>,
    /// Every table that is left, with its rows as [`rows_of`] gives them, the late ones included.
    tables: BTreeMap<String, Option<String>>,
    /// Text that `dump` holds.
    dumped: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct Ending {
    case: String,
    id: String,
    state: String,
    /// An operator paused it, so it waits to be resumed.
    is_paused: bool,
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn every_step_that_a_release_left_on_sqlite_is_finished() {
    finishes("steps-sqlite.tar.gz", None, Kind::Sqlite);
}

#[test]
#[cfg(feature = "etcd")]
#[ignore = "needs etcd and PostgreSQL: run scripts/test"]
fn every_step_that_a_release_left_on_etcd_and_postgres_is_finished() {
    finishes("steps-etcd-postgres.tar.gz", Some(&Etcd::start()), Kind::Postgres);
}

fn finishes(fixture: &str, etcd: Option<&Etcd>, kind: Kind) {
    let archive = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(fixture);
    if is_recording() {
        recorder::record(&archive, etcd, kind);
    }
    let databases = Databases::start(kind);
    let mut cluster = unpack(&archive, etcd, &databases);
    let expected: Expected =
        serde_json::from_slice(&fs::read(cluster.folder().join("expected.json")).unwrap()).unwrap();
    cluster.await_nodes();
    let cli = cluster.cli();

    assert_procedures_end(&cli, &expected.procedures);
    let keys = BTreeSet::from_iter(texts(&cli.ok(&["poison", "list"]), "key"));
    let key = |table: &String| format!("table/default.public.{table}");
    assert_eq!(keys, expected.poisoned.iter().flatten().map(key).collect());
    for tables in &expected.poisoned {
        cli.ok(&["repair", &tables[0]]);
    }
    cli.assert_settles();

    let listed = BTreeSet::from_iter(cli.ok(&["table", "list"]).iter().map(short_name));
    assert_eq!(listed, expected.tables.keys().cloned().collect());
    let dump = text(&cli.one(&["dump"]), "sql");
    for needle in &expected.dumped {
        assert!(dump.contains(needle), "no {needle:?} in:\n{dump}");
    }
    assert_rows_flow(&cli, &expected);
    assert_jobs_left_nothing(&cluster, &databases);
}

struct Databases {
    /// The source has a server of its own, since its object ids and log positions must be those of the recording.
    postgres: Postgres,
    source: String,
    /// The database that PostgreSQL datanodes share, and its server.
    shards: Option<(String, Arc<Postgres>)>,
}

impl Databases {
    fn start(kind: Kind) -> Self {
        let postgres = Postgres::start();
        let source = postgres.create_database();
        let shards = (kind == Kind::Postgres).then(Postgres::shared).map(|server| (server.create_database(), server));
        Self { postgres, source, shards }
    }

    fn engine(&self) -> Engine {
        self.shards.as_ref().map_or(Engine::Sqlite, |(shards, server)| Engine::Postgres(server.url(shards)))
    }

    #[track_caller]
    fn at_source(&self, sql: &str) -> String {
        self.postgres.sql(&self.source, sql)
    }
}

fn tar(folder: &Path, words: &[&str], archive: &Path, members: &[&str]) {
    let mut tar = Command::new("tar");
    tar.current_dir(folder).args(words).arg(archive).args(members);
    Outcome::of(tar).expect(0);
}

/// Starts this build on the fixture's store and storage. The source has had writes since the release stopped.
fn unpack(archive: &Path, etcd: Option<&Etcd>, databases: &Databases) -> Cluster {
    let mut cluster = Cluster::builder().nodes(0).stores(etcd.map(Etcd::url)).server_flags(&FLAGS).spawn();
    cluster.servers[0].kill();
    let (folder, postgres) = (cluster.folder().to_owned(), &databases.postgres);
    for suffix in ["-wal", "-shm"] {
        let _ = fs::remove_file(folder.join(format!("meta.db{suffix}")));
    }
    tar(&folder, &["--no-same-owner", "-xzf"], archive, &[]);
    let script = |name: &str| fs::read_to_string(folder.join(name)).unwrap();
    postgres.admin_sql(&databases.source, &script("source.sql"));
    if let Some((shards, server)) = &databases.shards {
        server.sql(shards, &script("shards.sql"));
    }
    let rows = LATE_IDS.map(|id| format!("({id})")).join(", ");
    databases.at_source(&format!(
        r"SELECT format('INSERT INTO %I VALUES {rows}', tablename) FROM pg_tables WHERE schemaname = 'public' \gexec"
    ));

    for _ in 0..NODES {
        cluster.add_node(&databases.engine());
    }
    assert_eq!(postgres.address().len(), SOURCE_ADDRESS.len());
    store::rewrite(&folder, |key, value| {
        let Some((_, id)) = key.split_once("data/ddl/node/") else {
            return value.replace(SOURCE_ADDRESS, postgres.address());
        };
        // The ports of the recording may be anyone's by now.
        let mut record: Value = serde_json::from_str(&value).unwrap();
        let node = cluster.nodes.get(id.parse::<usize>().unwrap() - 1);
        record["address"] = json!(node.map_or_else(metasrv_testing::free_address, |node| node.address.clone()));
        // A new table must not land on the node that another case is removing.
        record["alive"] = json!(node.is_some());
        record.to_string()
    });
    etcd.inspect(|etcd| store::import(etcd, &folder));
    cluster.servers[0].restart();
    cluster
}

fn assert_procedures_end(cli: &Cli, endings: &[Ending]) {
    for ending in endings.iter().filter(|ending| ending.is_paused) {
        cli.ok(&["procedure", "resume", &ending.id]);
    }
    let deadline = Instant::now() + 3 * PATIENCE;
    while let live @ [.., oldest] = &unfinished(cli)[..] {
        assert!(Instant::now() < deadline, "procedures do not end: {live:#?}");
        cli.run(&["procedure", "wait", &text(oldest, "id"), "--timeout", "20s"]);
    }
    let ended = cli.ok(&["procedure", "list"]);
    let describe_if_wrong = |Ending { case, id, state, .. }: &Ending| {
        let found = ended.iter().find(|procedure| procedure["id"] == *id).unwrap_or(&Value::Null);
        (found["state"] != *state).then(|| format!("{case}: expected {state}, found {found}"))
    };
    let wrong: Vec<_> = endings.iter().filter_map(describe_if_wrong).collect();
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

fn short_name(object: &Value) -> String {
    ["database", "schema", "name"].map(|part| text(object, part)).join(".").replace("default.public.", "")
}

/// The columns in the order of their names, and then the rows: `id,v 1,10 3,`. NULL is empty.
fn rows_of(cli: &Cli, table: &str) -> String {
    let rows: Vec<BTreeMap<String, Value>> = serde_json::from_value(cli.scan(table).into()).unwrap();
    let cell = |value: &Value| if value.is_null() { String::new() } else { value.to_string().replace('"', "") };
    let mut lines: Vec<_> = rows.iter().map(|row| row.values().map(cell).collect::<Vec<_>>().join(",")).collect();
    lines.sort();
    lines.splice(..0, rows.first().map(|row| row.keys().cloned().collect::<Vec<_>>().join(",")));
    lines.join(" ")
}

/// No region is left sealed or prepared, and every job runs: each table has its old rows, and takes new ones.
fn assert_rows_flow(cli: &Cli, expected: &Expected) {
    let jobs = cli.ok(&["job", "list"]);
    let streamed: Vec<_> = jobs.iter().filter(|job| job["kind"] == "table").map(short_name).collect();
    let tables = expected.tables.iter().filter_map(|(table, rows)| Some((table, rows.as_ref()?)));
    for (table, _) in tables.clone().filter(|(table, _)| !streamed.contains(table) && !table.ends_with("_copy")) {
        cli.put(table, LATE_IDS.map(|id| json!({ "id": id })));
    }
    let deadline = Instant::now() + PATIENCE;
    for (table, rows) in tables {
        until(2 * PATIENCE, || {
            let found = rows_of(cli, table);
            let job = || cli.run(&["job", "show", table]);
            assert!(found == *rows || Instant::now() < deadline, "{table}: expected {rows}, found {found}\n{}", job());
            found == *rows
        });
    }
}

fn assert_jobs_left_nothing(cluster: &Cluster, databases: &Databases) {
    let mut jobs = Vec::new();
    until(PATIENCE, || {
        jobs = cluster.cli().ok(&["job", "list"]);
        jobs.iter().all(|job| job["state"] == "running" && job["error"].is_null())
    });
    let readers = jobs.iter().filter(|job| job["kind"] == "table").count();
    let counts = "SELECT (SELECT count(*) FROM pg_replication_slots), (SELECT count(*) FROM pg_publication)";
    assert_eq!(databases.at_source(counts), format!("{readers}|{readers}"));

    let sinks = fs::read_dir(cluster.folder().join("sinks")).unwrap().map(|entry| entry.unwrap().path());
    let files: Vec<_> = sinks.filter(|path| path.extension().is_some_and(|extension| extension == "jsonl")).collect();
    assert!(!files.is_empty());
    for file in files {
        let inserted = || {
            let events = fs::read_to_string(&file).unwrap();
            let events = events.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
            let mut ids: Vec<_> = events.filter_map(|event| event["data"]["id"].as_u64()).collect();
            ids.sort_unstable();
            ids
        };
        until(PATIENCE, || LATE_IDS.iter().all(|id| inserted().contains(id)));
        assert_eq!(inserted(), [1, 2, 3, 7, 8], "{}", file.display());
    }
    cluster.cli().assert_settles();
}
