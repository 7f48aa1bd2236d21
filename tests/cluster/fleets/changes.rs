//! What a file does on a fleet.

use super::Fleet;
use crate::harness::text;

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 1), (2, 2)";

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn a_file_has_the_effect_that_it_has_under_psql() {
    let (fleet, file) = (Fleet::new(2, TABLE), include_str!("everything.sql"));
    fleet.cli.ok(&["sql", "-f", &fleet.cluster.file("all.sql", file)]);
    let reference = fleet.postgres.create_database();
    fleet.postgres.sql(&reference, &format!("{TABLE};\n{file}"));
    assert_eq!(fleet.dump(&fleet.databases[1]), fleet.dump(&reference));
    let rows = "SELECT string_agg(concat_ws(' ', id, n, note), ',' ORDER BY id) FROM t";
    fleet.assert_all(rows, &fleet.postgres.sql(&reference, rows));

    // What the file has set lasts no further.
    fleet.cli.sql(
        "CREATE TABLE later AS SELECT current_setting('search_path') AS path, current_setting('TimeZone') AS zone",
    );
    fleet.assert_all(
        "TABLE public.later",
        &fleet.on_shard(0, "SELECT current_setting('search_path'), current_setting('TimeZone')"),
    );
    fleet.cli.assert_settles();
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn a_failure_on_one_shard_undoes_all_and_names_its_place() {
    let fleet = Fleet::new(3, TABLE);
    fleet.on_shard(1, "INSERT INTO t VALUES (3, 2)");
    let file =
        fleet.cluster.file("bad.sql", "BEGIN;\nALTER TABLE t DROP id;\nALTER TABLE t\n ADD UNIQUE (n);\nCOMMIT;");
    let failed = fleet
        .cli
        .run(&["sql", "-f", &file])
        .expect(1)
        .says("shard s1: ")
        .says("bad.sql:3: could not create unique index");
    assert_eq!(failed.says("SQLSTATE 23505").last()["state"], "rolled_back");
    for (sql, cause) in [
        ("UPDATE t SET n = 0;\nSELECT 1,\n nope", "line 3: column \"nope\" does not exist"),
        ("ALTER TABLE t ADD FOREIGN KEY (n) REFERENCES t DEFERRABLE INITIALLY DEFERRED; UPDATE t SET n = 9", "23503"),
        ("UPDATE t SET n = 0; ROLLBACK", "--rehearse"),
        ("UPDATE t SET n = 0; DELETE FROM metasrv.shards", "schema metasrv"),
        ("UPDATE t SET n = 0; LOCK metasrv.fences", "schema metasrv"),
        ("DROP INDEX CONCURRENTLY nope", "does not exist"),
        ("CREATE UNIQUE INDEX CONCURRENTLY IF NOT EXISTS one ON t (n)", "shard s1: line 1"),
        ("CREATE UNIQUE INDEX CONCURRENTLY ON public.t (n)", "23505"),
    ] {
        let state = fleet.cli.run(&["sql", sql]).expect(1).says(cause).last()["state"].clone();
        assert!(state == "rolled_back" || state == "failed", "{sql}: {state}");
    }
    fleet.assert_all(
        "SELECT sum(n) FILTER (WHERE id < 3), (SELECT count(*) FROM pg_indexes WHERE tablename = 't') FROM t",
        "3|1",
    );
    fleet.cli.assert_settles();
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn a_password_in_the_text_reaches_no_log_or_listing() {
    let fleet = Fleet::new(1, TABLE);
    let blocker = fleet.cli.submit("SELECT pg_sleep(30)");
    let texts = [
        "CREATE ROLE x PASWORD 'hunter2'",
        "ALTER TABLE t ADD PASSWORD 'hunter2'",
        "DO $$ BEGIN PERFORM 1 FROM t WHERE password = 'hunter2' 'x'; END $$",
        "SELECT 'postgres://a:hunter2@b/c'::int",
    ];
    let (ids, mut shown) = (texts.map(|sql| fleet.cli.submit(sql)), String::new());
    ids.iter().for_each(|id| shown += &fleet.cli.procedure(id).to_string());
    fleet.cli.ok(&["procedure", "cancel", &blocker]);
    for id in &ids {
        shown += &fleet.cli.await_state(id, "rolled_back").to_string();
        shown += &fleet.cluster.servers[0].http_get(&format!("/api/procedure?id={id}"));
    }
    shown.extend(fleet.cluster.servers.iter().chain(&fleet.cluster.nodes).map(|member| member.log()));
    assert!(shown.contains("SQLSTATE") && !shown.contains("hunter2"), "{shown}");
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn a_rehearsal_reports_locks_and_rewrites_and_changes_nothing() {
    let fleet = Fleet::new(2, &format!("{TABLE}; CREATE TABLE u (a int)"));
    let sql = "ALTER TABLE t ALTER n TYPE bigint; ALTER TABLE t RENAME TO v; CREATE INDEX ON u (a); CREATE TABLE w ()";
    let lines = fleet.cli.ok(&["sql", "--rehearse", sql]);
    for (line, shard) in lines.iter().zip(["s0", "s1"]) {
        let found = ["blocks_reads", "blocks_writes", "rewrites"].map(|field| line[field].to_string());
        assert_eq!(
            (text(line, "shard").as_str(), found),
            (shard, [r#"["public.t"]"#, r#"["public.t","public.u"]"#, r#"["public.t"]"#].map(String::from))
        );
    }
    fleet.assert_all("SELECT pg_typeof(n) FROM t LIMIT 1", "integer");
    fleet.cli.run(&["sql", "--rehearse", "ALTER TABLE t ADD CHECK (n > 1)"]).expect(1).says("23514");
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn a_rollout_pauses_after_its_canary_stops_at_a_failure_and_goes_on_when_repeated() {
    let fleet = Fleet::new(3, TABLE);
    let rollout = ["sql", "--rolling", "--canary", "s1", "UPDATE t SET n = n + 10; ALTER TABLE t ADD CHECK (n < 50)"];
    fleet.on_shard(2, "UPDATE t SET n = 70 WHERE id = 2");
    assert_eq!(fleet.cli.run(&rollout).expect(3).says("the canary s1").last()["state"], "paused");
    assert_eq!(fleet.states(), ["behind", "current", "behind"]);
    assert_eq!(fleet.cli.run(&rollout).expect(1).says("shard s2").last()["state"], "partial");
    assert_eq!(fleet.on_each("SELECT min(n) FROM t"), ["11", "11", "1"]);
    fleet.cli.run(&["sql", "CREATE TABLE u ()"]).expect(1).says("has reached only some shards");
    fleet.on_shard(2, "UPDATE t SET n = 2 WHERE id = 2");
    fleet.cli.ok(&rollout);
    fleet.assert_all("SELECT min(n) FROM t", "11");

    // A rollout that no shard has taken leaves nothing behind.
    assert_eq!(fleet.cli.run(&["sql", "--rolling", "SELECT nope"]).expect(1).last()["state"], "rolled_back");
    fleet.cli.ok(&["sql", "--rolling", "--wave", "2", "CREATE TABLE u (); DO $$ BEGIN COMMIT; END $$; VACUUM u"]);

    // One that is undone by hand is taken back.
    let id = text(
        &fleet.cli.run(&["sql", "--rolling", "--canary", "s0", "CREATE TABLE v ()"]).expect(3).last(),
        "procedure_id",
    );
    fleet.cli.run(&["procedure", "cancel", &id]);
    fleet.cli.await_state(&id, "partial");
    fleet.cli.run(&["repair", "--adopt"]).expect(1).says("table v is missing");
    fleet.on_shard(0, "DROP TABLE v");
    fleet.cli.ok(&["repair", "--adopt"]);
    fleet.cli.sql("CREATE TABLE v (a int)");
    fleet.cli.assert_settles();
}
