//! Storage that goes back in time, is doubled or is damaged: each is noticed, and has a way out that keeps what is left.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use metasrv_testing::{PATIENCE, Postgres, Process, free_address, until};
use serde_json::{Value, json};

use crate::harness::{Cli, Cluster, Engine, Outcome, metasrv, text, texts};

fn copy(from: impl AsRef<Path>, to: impl AsRef<Path>) {
    fs::remove_dir_all(&to).ok();
    assert!(Command::new("cp").arg("-a").args([from.as_ref(), to.as_ref()]).status().unwrap().success());
}

fn rows(ids: std::ops::Range<u64>) -> impl Iterator<Item = Value> {
    ids.map(|id| json!({ "id": id, "v": format!("{id:0100}") }))
}

/// Each kind of finding and its table, once.
fn findings(cli: &Cli) -> Vec<String> {
    let describe = |line: &Value| format!("{} {}", text(line, "kind"), line["table"].as_str().unwrap_or("-"));
    let kinds: std::collections::BTreeSet<_> = cli.run(&["verify"]).lines().iter().map(describe).collect();
    kinds.into_iter().map(|kind| kind.replace("default.public.", "")).collect()
}

/// Requires that `node list` and the console name the state of node 1.
#[track_caller]
fn assert_shown(cluster: &Cluster, state: &str) {
    until(PATIENCE, || cluster.cli().ok(&["node", "list"])[0]["condition"] == state);
    let page = cluster.servers[0].http_get("/api/overview");
    assert!(page.contains(&format!(r#""label":"{state}""#)), "{page}");
}

fn file_of(cli: &Cli, table: &str) -> PathBuf {
    text(&cli.one(&["region", "list", table]), "location").into()
}

fn store_files(cluster: &Cluster) -> Vec<PathBuf> {
    let files = fs::read_dir(cluster.folder()).unwrap().map(|file| file.unwrap().path());
    files.filter(|file| file.file_name().unwrap().to_string_lossy().starts_with("meta.db")).collect()
}

#[track_caller]
fn assert_turned_away(cluster: &mut Cluster, reason: &str) {
    assert!(!cluster.node(1).wait().success());
    assert!(cluster.node(1).log().contains(reason), "{}", cluster.node(1).log());
}

#[test]
fn an_older_copy_of_the_store_serves_no_id_or_sequence_value_twice() {
    let mut cluster = Cluster::builder().nodes(1).start();
    let cli = cluster.cli();
    cli.sql("CREATE TABLE a (id serial PRIMARY KEY, v text)");
    cli.put("a", [json!({ "v": "first" })]);
    cluster.servers[0].terminate();
    let older: Vec<_> = store_files(&cluster).into_iter().map(|file| (fs::read(&file).unwrap(), file)).collect();
    cluster.servers[0].restart();
    cli.sql("CREATE TABLE salaries (id int PRIMARY KEY, v text)");
    cli.put("salaries", rows(0..1));
    // The second value is in no row afterwards, so only the node's mark tells of it.
    cli.put("a", [json!({ "v": "second" })]);
    cli.sql("TRUNCATE a");
    cluster.servers[0].kill();
    cluster.node(1).kill();
    store_files(&cluster).iter().for_each(|file| fs::remove_file(file).unwrap());
    older.iter().for_each(|(bytes, file)| fs::write(file, bytes).unwrap());
    cluster.heal();

    assert_shown(&cluster, "store_behind");
    cli.sql("CREATE TABLE comments (id int PRIMARY KEY, body text)");
    assert_eq!(cli.scan("comments"), Vec::<Value>::new());
    assert_eq!(findings(&cli), ["drifted a", "orphan -", "store_behind -"]);
    for table in ["a", "salaries"] {
        cli.ok(&["repair", table, "--adopt"]);
    }
    cli.put("a", [json!({ "v": "third" })]);
    assert_eq!((cli.scan("a"), cli.scan("salaries").len()), (vec![json!({ "id": 3, "v": "third" })], 1));
    assert_eq!(findings(&cli), ["store_behind -"]);
    cli.ok(&["store", "accept"]);
    cli.assert_settles();
}

#[test]
fn a_wiped_store_is_reported_for_as_long_as_its_nodes_have_not_joined() {
    let mut cluster = Cluster::builder().nodes(1).start();
    let cli = cluster.cli();
    cli.sql("CREATE TABLE t (id int)");
    cluster.servers[0].kill();
    store_files(&cluster).iter().for_each(|file| fs::remove_file(file).unwrap());
    cluster.servers[0].restart();
    until(PATIENCE, || findings(&cli) == ["foreign -"]);
    assert_shown(&cluster, "foreign");
    cli.run(&["verify"]).expect(1).prints("metasrv restore");
}

#[test]
fn an_older_copy_of_a_node_is_kept_out_and_then_repeats_the_changes_that_it_missed() {
    let mut cluster = Cluster::builder().nodes(1).start();
    let (cli, folder, older) = (cluster.cli(), cluster.folder().join("node1"), cluster.folder().join("older"));
    for table in ["truncated", "altered", "misfit"] {
        cli.sql(&format!("CREATE TABLE {table} (id int PRIMARY KEY, v text)"));
        cli.put(table, [json!({ "id": 1, "v": "7" }), json!({ "id": 2 })]);
    }
    cluster.node(1).kill();
    copy(&folder, &older);
    cluster.heal();
    cli.sql("TRUNCATE truncated; INSERT INTO truncated VALUES (3)");
    cli.sql("ALTER TABLE altered ALTER v TYPE int USING v::int * 2, ADD n serial");
    cli.sql("ALTER TABLE altered RENAME TO renamed");
    cli.sql("UPDATE renamed SET v = -1 WHERE v IS NULL");
    cli.sql("ALTER TABLE renamed RENAME TO altered");
    cli.put("misfit", [json!({ "id": 2, "v": "filled" })]);
    cli.sql("ALTER TABLE misfit ALTER v SET NOT NULL");
    let altered = cli.scan("altered");
    cluster.node(1).kill();
    copy(&older, &folder);
    Process::restart(cluster.node(1));

    assert_turned_away(&mut cluster, "metasrv node accept 1");
    assert_shown(&cluster, "node_behind");
    assert_eq!(findings(&cli), ["node_behind -", "node_behind altered", "node_behind misfit", "node_behind truncated"]);
    cli.ok(&["node", "accept", "1"]);
    cluster.heal();
    assert_shown(&cluster, "outdated");
    assert_eq!(findings(&cli), ["outdated altered", "outdated misfit", "outdated truncated"]);
    cli.ok(&["repair", "truncated"]);
    cli.ok(&["repair", "altered"]);
    assert_eq!((cli.scan("truncated"), cli.scan("altered")), (vec![], altered));
    cli.run(&["repair", "misfit"]).expect(1).says("--lose-data");
    cli.ok(&["repair", "misfit", "--lose-data"]);
    assert_eq!((cli.scan("misfit"), &cli.one(&["node", "list"])["condition"]), (vec![], &Value::Null));
    cli.assert_settles();
}

#[test]
fn a_twin_is_turned_away_and_the_node_serves_on() {
    let mut cluster = Cluster::builder().nodes(1).start();
    let (cli, twin) = (cluster.cli(), cluster.folder().join("twin"));
    cli.sql("CREATE TABLE t (id int PRIMARY KEY, v text)");
    // As a snapshot of its disk would be, the copy is of a node that runs, and lacks nothing.
    cluster.node(1).freeze();
    copy(cluster.folder().join("node1"), &twin);
    cluster.node(1).thaw();
    let mut command = metasrv();
    command.args(["datanode", "--id", "1", "--server", &cluster.addresses()]);
    command.args(["--listen", &free_address(), "--http", &free_address(), "--engine"]);
    command.arg(format!("sqlite:{}", twin.display()));
    Outcome::of(command).expect(1).says("twin").says(&cluster.nodes[0].address);
    cli.put("t", rows(0..5));
    assert_eq!(cli.scan("t").len(), 5);
    cli.assert_settles();
}

#[test]
fn a_damaged_or_older_region_file_is_refused_and_repair_keeps_what_is_left() {
    let mut cluster = Cluster::builder().nodes(1).start();
    let cli = cluster.cli();
    for (table, count) in [("zeroed", 3_000), ("lacks_rows", 3), ("lacks_changes", 3)] {
        cli.sql(&format!("CREATE TABLE {table} (id int PRIMARY KEY, v text)"));
        cli.put(table, rows(0..count));
    }
    let [zeroed, lacks_rows, lacks_changes] = ["zeroed", "lacks_rows", "lacks_changes"].map(|it| file_of(&cli, it));
    cluster.node(1).terminate();
    let older = [&lacks_rows, &lacks_changes].map(|file| (file, fs::read(file).unwrap()));
    cluster.heal();
    cli.put("lacks_rows", rows(3..6));
    cli.sql("ALTER TABLE lacks_changes DROP v");
    cli.sql("ALTER TABLE lacks_changes ADD v text DEFAULT 'new'");
    cluster.node(1).terminate();
    older.iter().for_each(|(file, bytes)| fs::write(file, bytes).unwrap());
    let file = fs::File::options().write(true).open(&zeroed).unwrap();
    file.write_all_at(&[0; 3 * 4096], file.metadata().unwrap().len() / 8192 * 4096).unwrap();
    cluster.heal();

    cli.run(&["rows", "scan", "lacks_rows"]).expect(1).says("older copy");
    assert_eq!(findings(&cli), ["damaged lacks_changes", "damaged lacks_rows", "damaged zeroed"]);
    cluster.servers[0].restart();
    assert_shown(&cluster, "damaged");
    for table in ["zeroed", "lacks_rows", "lacks_changes"] {
        cli.ok(&["repair", table]);
    }
    assert_eq!(cli.scan("lacks_rows"), Vec::from_iter(rows(0..3)));
    assert_eq!(texts(&cli.scan("lacks_changes"), "v"), ["new"; 3]);
    // A page holds fewer than 40 of these rows.
    let (left, written) = (cli.scan("zeroed"), Vec::from_iter(rows(0..3_000)));
    assert!((3_000 - 3 * 40..3_000).contains(&left.len()), "{} rows are left", left.len());
    assert!(left.iter().all(|row| *row == written[row["id"].as_u64().unwrap() as usize]));
    let set_aside = zeroed.with_extension("db.damaged");
    assert!(set_aside.exists());
    cli.assert_settles();
    cli.sql("DROP TABLE zeroed");
    assert!(!set_aside.exists());
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn a_promoted_replica_is_not_served_until_it_is_accepted_and_a_damaged_page_is_reported() {
    let mut postgres = Postgres::start();
    let database = postgres.create_database();
    let mut cluster = Cluster::builder().engines([Engine::Postgres(postgres.url(&database))]).start();
    let cli = cluster.cli();
    cli.sql("CREATE TABLE t (id int PRIMARY KEY, v text)");
    cli.put("t", rows(0..3));
    postgres.restart();
    cli.put("t", rows(3..4));
    let data = PathBuf::from(postgres.admin_sql(&database, "SHOW data_directory"));
    let replica = data.with_file_name("replica");
    postgres.stop();
    copy(&data, &replica);
    postgres.restart();
    cli.sql("ALTER TABLE t ADD n int DEFAULT 5");
    cli.put("t", rows(4..6));
    postgres.stop();
    copy(&replica, &data);
    fs::write(data.join("standby.signal"), "").unwrap();
    postgres.restart();
    postgres.admin_sql(&database, "SELECT pg_promote()");

    assert_turned_away(&mut cluster, "timeline 2");
    assert_shown(&cluster, "node_behind");
    cli.ok(&["node", "accept", "1"]);
    cluster.heal();
    cli.ok(&["repair", "t"]);
    assert_eq!(Vec::from_iter(cli.scan("t").iter().map(|row| row["n"].clone())), [5, 5, 5, 5]);
    cli.assert_settles();

    let table = file_of(&cli, "t");
    let file =
        postgres.admin_sql(&database, &format!("CHECKPOINT; SELECT pg_relation_filepath('{}')", table.display()));
    postgres.stop();
    fs::File::options().write(true).open(data.join(file)).unwrap().write_all_at(&[0xff; 24], 0).unwrap();
    postgres.restart();
    until(PATIENCE, || findings(&cli) == ["damaged t"]);
    cli.run(&["repair", "t"]).expect(1).says("Mend it in PostgreSQL");
    assert_shown(&cluster, "damaged");
}

#[test]
fn a_node_that_is_merely_down_is_removed_only_on_request_and_can_be_taken_back() {
    let mut cluster = Cluster::builder().nodes(1).start();
    let cli = cluster.cli();
    cli.sql("CREATE TABLE t (id int PRIMARY KEY, v text)");
    cli.put("t", rows(0..3));
    cluster.node(1).kill();
    cli.run(&["node", "remove", "1"]).expect(1).says("Start it again").says("--lose-data");
    cli.ok(&["node", "remove", "1", "--lose-data"]);
    assert_eq!(findings(&cli), ["missing t"]);
    assert!(cluster.servers[0].http_get("/api/overview").contains("node accept 1"));
    Process::restart(cluster.node(1));
    assert_turned_away(&mut cluster, "metasrv node accept 1");
    cli.ok(&["node", "accept", "1"]);
    cluster.heal();
    assert_eq!(cli.scan("t").len(), 3);
    cli.assert_settles();
}
