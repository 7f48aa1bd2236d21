//! Regions that were changed behind metasrv's back: `verify`, poison and `repair`.

use serde_json::{Value, json};

use crate::harness::{Cli, Kind, Region, Shards, on_both_engines, text, texts};

on_both_engines!(
    a_region_that_fails_past_the_point_of_no_return_poisons_until_one_repair,
    verify_sees_each_change_and_repair_mends_it,
    repair_leaves_what_it_cannot_mend_without_losing_data,
);

/// Eight regions on two nodes, each with rows. `spare` holds no data.
fn filled(kind: Kind) -> (Shards, Cli, Vec<Region>) {
    let shards = Shards::start(&[kind; 2]);
    let cli = shards.cluster.cli();
    cli.sql(
        "CREATE TABLE t (id int PRIMARY KEY, n int NOT NULL, spare int) PARTITION BY HASH (id) PARTITIONS 8;
         CREATE INDEX by_n ON t (n)",
    );
    cli.put("t", (0..100).map(|id| json!({ "id": id, "n": id })));
    let regions = shards.regions("t");
    (shards, cli, regions)
}

/// The one line that `verify` prints, which must be about `region`.
#[track_caller]
fn only_finding(cli: &Cli, region: &Region) -> Value {
    let findings = cli.run(&["verify"]).expect(1).says("repair").lines();
    assert_eq!(findings.iter().map(|finding| &finding["region"]).collect::<Vec<_>>(), [region.id], "{findings:?}");
    findings[0].clone()
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn a_view_on_a_shard_refuses_a_drop_before_any_effect() {
    let (shards, cli, regions) = filled(Kind::Postgres);
    shards.tamper(&regions[5], "CREATE VIEW report AS TABLE $table");
    for sql in ["DROP TABLE t", "CREATE TABLE u (id int); DROP SCHEMA public CASCADE"] {
        cli.run(&["sql", sql]).expect(1).says(&format!("region {}", regions[5].id)).says("would break view report");
    }
    assert_eq!(cli.scan("t").len(), 100);
    shards.tamper(&regions[5], "DROP VIEW report");
    cli.sql("DROP TABLE t");
    cli.assert_settles();
}

fn a_region_that_fails_past_the_point_of_no_return_poisons_until_one_repair(kind: Kind) {
    let (mut shards, cli, regions) = filled(kind);
    let victim = regions.iter().find(|region| region.node == 1).unwrap();

    // While the change waits for node 2, node 1 has prepared, and loses a column unnoticed.
    shards.cluster.node(2).kill();
    let id = cli.submit("ALTER TABLE t ALTER spare TYPE text USING n::text");
    cli.await_error(&id, "node 2");
    shards.tamper(victim, "ALTER TABLE $table DROP COLUMN spare");
    shards.cluster.heal();
    cli.await_state(&id, "poisoned");

    assert_eq!(texts(&cli.ok(&["poison", "list"]), "procedure_id"), [id.as_str()]);
    for sql in ["ALTER TABLE t ADD later int", "CREATE INDEX ON t (id)", "TRUNCATE t"] {
        cli.run(&["sql", sql]).expect(1).says(&id).says(&format!("region {}", victim.id)).says("repair");
    }
    cli.sql("CREATE TABLE other (id int)");

    assert_eq!(cli.one(&["repair", "t"])["state"], "done");
    let rows = cli.scan("t");
    assert!(
        rows.len() == 100 && rows.iter().all(|row| row["spare"].as_str() == Some(&row["n"].to_string())),
        "{rows:?}"
    );
    cli.sql("ALTER TABLE t ADD later int");
    cli.assert_settles();
}

fn verify_sees_each_change_and_repair_mends_it(kind: Kind) {
    let (shards, cli, regions) = filled(kind);
    let rows = cli.scan("t");
    let drop_index = match kind {
        Kind::Sqlite => "DROP INDEX index_2",
        Kind::Postgres => "DROP INDEX $table_by_n",
    };
    let changes = [
        (drop_index, "index \"by_n\" is missing"),
        ("CREATE INDEX extra ON $table (spare)", "index \"extra\" is not in the schema"),
        ("ALTER TABLE $table DROP COLUMN spare", "column \"spare\" is missing"),
        ("ALTER TABLE $table ADD COLUMN extra int", "column \"extra\" is not in the schema"),
        ("ALTER TABLE $table ALTER COLUMN n DROP NOT NULL", "column \"n\" has lost NOT NULL"),
    ];
    for (region, (sql, difference)) in regions.iter().zip(changes) {
        shards.tamper(region, sql);
        let finding = only_finding(&cli, region);
        assert!(finding["kind"] == "drifted" && text(&finding, "detail").contains(difference), "{sql}: {finding}");
        assert_eq!(cli.one(&["repair", "t"])["state"], "done");
        cli.assert_settles();
        assert_eq!(cli.scan("t"), rows, "{sql}");
    }

    // The rows went with the table, and the operator is told so.
    shards.tamper(&regions[7], "DROP TABLE $table");
    only_finding(&cli, &regions[7]);
    cli.run(&["repair", "t"]).expect(0).says(&format!("region {}", regions[7].id)).says("its rows with it");
    cli.assert_settles();
}

fn repair_leaves_what_it_cannot_mend_without_losing_data(kind: Kind) {
    let (shards, cli, regions) = filled(kind);
    let (rows, region) = (cli.scan("t"), &regions[3]);
    shards.tamper(region, "ALTER TABLE $table RENAME COLUMN n TO m");
    let findings = cli.run(&["verify"]).expect(1).lines();
    cli.run(&["repair", "t"]).expect(1).says(&format!("region {}", region.id)).says("without losing data");
    assert_eq!(cli.run(&["verify"]).expect(1).lines(), findings);

    let refused = cli.run(&["sql", "ALTER TABLE t DROP spare"]).expect(1).says("verify");
    assert_eq!(refused.last()["state"], "rolled_back");
    shards.tamper(region, "ALTER TABLE $table RENAME COLUMN m TO n");
    cli.assert_settles();
    assert_eq!(cli.scan("t"), rows);
}
