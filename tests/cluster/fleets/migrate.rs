//! `migrate`, on a fleet and on a managed database.

use super::Fleet;
use crate::harness::{Cli, texts};

const FILES: [(&str, &str); 6] = [
    ("1_t.up.sql", "CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 1)"),
    ("1_t.down.sql", "DROP TABLE t"),
    ("2_more.up.sql", "UPDATE t SET n = n * 10;\nCOMMIT;\nUPDATE t SET n = n + 1"),
    ("2_more.down.sql", "UPDATE t SET n = 1"),
    ("10_note.up.sql", "ALTER TABLE t ADD note text"),
    ("10_note.down.sql", "ALTER TABLE t DROP note"),
];

fn listed(cli: &Cli) -> Vec<String> {
    let lines = cli.ok(&["migration", "list"]);
    texts(&lines, "version")
        .iter()
        .zip(texts(&lines, "state"))
        .map(|(version, state)| format!("{version} {state}"))
        .collect()
}

/// `n` reads the one row's `n`, from wherever it lies.
fn lives_through_a_folder(fleet: &Fleet, cli: &Cli, n: impl Fn() -> String) {
    let folder = fleet.folder(&FILES);
    assert_eq!(texts(&cli.ok(&["migrate", &folder, "--dry-run"]), "version"), ["1", "2", "10"]);
    assert_eq!(texts(&cli.ok(&["migrate", &folder, "--to", "1"]), "state"), ["done"]);
    let racers = [(); 3].map(|()| cli.spawn(&["migrate", &folder]));
    racers.into_iter().for_each(|racer| _ = racer.finish().expect(0));
    assert_eq!(
        (listed(cli), n()),
        (["1 applied", "2 applied", "10 applied"].map(String::from).into(), "11".to_owned())
    );

    fleet.folder(&[("2_more.up.sql", &FILES[2].1.replace('\n', "\r\n"))]);
    assert!(cli.ok(&["migrate", &folder]).is_empty());
    assert_eq!(
        texts(&cli.ok(&["migrate", &folder, "--down-to", "1"]), "file"),
        ["10_note.down.sql", "2_more.down.sql"]
    );
    assert_eq!((listed(cli), n()), (vec!["1 applied".to_owned()], "1".to_owned()));

    // What has committed of a file stays, and does not run again once the rest is mended.
    fleet.folder(&[("2_more.up.sql", "UPDATE t SET n = n * 10;\nCOMMIT;\nUPDATE t SET n = n / 0")]);
    cli.run(&["migrate", &folder]).expect(1).says("division by zero").says("Not run: the 1 file after it");
    assert_eq!(listed(cli), ["1 applied", "2 partial"]);
    fleet.folder(&[("2_more.up.sql", "UPDATE t SET n = n * 20;\nCOMMIT;\nUPDATE t SET n = n + 1")]);
    cli.run(&["migrate", &folder]).expect(1).says("were edited since");
    fleet.folder(&FILES);
    cli.ok(&["migrate", &folder, "--to", "2"]);
    cli.ok(&["migrate", &folder, "--baseline", "10"]);
    assert_eq!(
        (listed(cli), n()),
        (["1 applied", "2 applied", "10 baseline"].map(String::from).into(), "11".to_owned())
    );
    assert_eq!(cli.one(&["query", "SELECT count(*) AS n FROM migrations"])["n"], 3);
    cli.assert_settles();
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn a_fleet_lives_through_a_folder() {
    let fleet = Fleet::new(2, "");
    lives_through_a_folder(&fleet, &fleet.cli, || fleet.on_shard(1, "SELECT n FROM t"));

    let folder = fleet.folder(&[
        ("11_u.up.sql", "CREATE TABLE u ()"),
        ("11_u.down.sql", "DROP TABLE u"),
        ("12_v.up.sql", "ALTER TABLE u ADD a int"),
    ]);
    assert_eq!(fleet.cli.ok(&["migrate", &folder, "--rehearse"])[1]["state"], "rehearsed");
    let paused = fleet.cli.run(&["migrate", &folder, "--rolling", "--canary", "s1"]).expect(3).last();
    assert_eq!(texts(&fleet.cli.ok(&["query", "SELECT version FROM shards ORDER BY name"]), "version"), ["10", "11"]);
    assert!(fleet.cluster.servers[0].http_get("/api/fleet?name=app").contains(r#""has":[true,true,true,false]"#));
    fleet.cli.run(&["procedure", "cancel", paused["procedure_id"].as_str().unwrap()]);
    fleet.cli.ok(&["migrate", &folder, "--down-to", "10"]);
    fleet.assert_all("SELECT to_regclass('u')", "");
    fleet.cli.ok(&["migrate", &folder, "--no-wait"]);
    fleet.cli.assert_settles();
    fleet.assert_all("SELECT count(a) FROM u", "0");
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn a_managed_database_lives_through_a_folder() {
    let fleet = Fleet::new(0, "");
    let cli = fleet.cluster.cli();
    lives_through_a_folder(&fleet, &cli, || cli.scan("t")[0]["n"].to_string());
    cli.run(&["sql", "--rolling", "DROP TABLE t"]).expect(1).says("only a fleet");
}
