//! Changes made behind the node's back are seen, and mended where no data is lost.

use metasrv_catalog::region::RegionErrorKind::Failed;

use crate::rig::{Rig, assert_has};

async fn fill(rig: &mut Rig) {
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, a int NOT NULL, b text); CREATE INDEX i ON t (a)").await;
    rig.put(&["1|1|~", "2|1|~"]).await;
}

pub async fn sees_and_mends(rig: &mut Rig, sql: &str, difference: &str) {
    let rows = rig.rows().await;
    rig.behind_its_back(sql);
    assert_has(rig.drift().await.join("\n"), difference);
    rig.mend().await.unwrap_or_else(|error| panic!("{sql}: {error}"));
    rig.verify(sql).await;
    assert_eq!(rig.rows().await, rows, "{sql}");
}

on_both_engines!(
    columns_indexes_and_constraints_are_mended,
    a_lost_table_comes_back_empty,
    no_data_is_mended_away,
    a_change_that_failed_halfway_is_finished_after_a_mend,
    data_without_an_entry_is_reported_and_can_be_adopted,
);

async fn columns_indexes_and_constraints_are_mended(mut rig: Rig) {
    fill(&mut rig).await;
    let (index, made) = if rig.is_sqlite() { ("index_2", "index_2") } else { ("metasrv_1.r{id}_i", "r{id}_i") };
    for (sql, difference) in [
        ("ALTER TABLE {t} DROP COLUMN b", "column \"b\" is missing"),
        ("ALTER TABLE {t} ADD COLUMN c int", "column \"c\" is not in the schema"),
        ("ALTER TABLE {t} ALTER COLUMN a DROP NOT NULL", "column \"a\" has lost NOT NULL"),
        ("ALTER TABLE {t} DROP COLUMN b; ALTER TABLE {t} ADD COLUMN b bigint", "column \"b\" has type bigint"),
        ("CREATE INDEX extra ON {t} (b)", "index \"extra\" is not in the schema"),
        ("ALTER TABLE {t} ADD CONSTRAINT extra CHECK (a < 5)", "is not in the schema"),
        (&format!("DROP INDEX {index}"), "index \"i\" is missing"),
        (&format!("DROP INDEX {index}; CREATE INDEX {made} ON {{t}} (b)"), "changed"),
    ] {
        sees_and_mends(&mut rig, sql, difference).await;
    }
    rig.put(&["3|9|x"]).await;
}

async fn a_lost_table_comes_back_empty(mut rig: Rig) {
    fill(&mut rig).await;
    rig.behind_its_back("DROP TABLE {t}");
    assert_has(rig.drift().await.join("\n"), "is missing");
    assert!(rig.try_put(&["3|1|x"]).await.is_err() && rig.pages().await.is_err());
    rig.mend().await.unwrap();
    rig.verify("mend").await;
    rig.put(&["3|1|x"]).await;
    assert_eq!(rig.rows().await, ["3|1|x"]);
}

async fn no_data_is_mended_away(mut rig: Rig) {
    fill(&mut rig).await;
    let drop_key = if rig.is_sqlite() { "DROP INDEX unique_1" } else { "ALTER TABLE {t} DROP CONSTRAINT r{id}_t_pkey" };
    for (damage, reason, fix) in [
        ("ALTER TABLE {t} RENAME COLUMN a TO c", "losing data", "ALTER TABLE {t} RENAME COLUMN c TO a"),
        (
            "ALTER TABLE {t} ADD COLUMN c int DEFAULT 1",
            "\"c\" is not in the schema and holds data",
            "ALTER TABLE {t} DROP COLUMN c",
        ),
        ("ALTER TABLE {t} ALTER COLUMN a DROP NOT NULL; UPDATE {t} SET a = NULL", "NOT NULL", "UPDATE {t} SET a = 1"),
        (&format!("{drop_key}; INSERT INTO {{t}} (id, a) VALUES (1, 5)"), "t_pkey", "DELETE FROM {t} WHERE a = 5"),
    ] {
        rig.behind_its_back(damage);
        let (drift, error) = (rig.drift().await, rig.mend().await.expect_err(damage));
        assert_eq!(error.kind, Failed);
        assert_has(error, reason);
        assert_eq!(rig.drift().await, drift);
        rig.behind_its_back(fix);
        rig.mend().await.unwrap();
        assert_eq!(rig.rows().await, ["1|1|~", "2|1|~"]);
    }
}

async fn a_change_that_failed_halfway_is_finished_after_a_mend(mut rig: Rig) {
    fill(&mut rig).await;
    let planned = rig.plan("ALTER TABLE t ALTER b TYPE int USING a + 1");
    rig.prepare(&planned).await.unwrap();
    rig.behind_its_back("ALTER TABLE {t} DROP COLUMN b");
    assert_eq!(rig.apply(&planned).await.unwrap_err().kind, Failed);
    rig.undo(&planned).await;
    assert_has(rig.prepare(&planned).await.unwrap_err(), "column \"b\" is missing");
    rig.mend().await.unwrap();
    rig.apply(&planned).await.unwrap();
    assert_eq!(rig.rows().await, ["1|1|2", "2|1|2"]);
}

async fn data_without_an_entry_is_reported_and_can_be_adopted(mut rig: Rig) {
    fill(&mut rig).await;
    rig.stop().await;
    if rig.is_sqlite() {
        crate::sqlite::manifest(&rig).execute_batch("DELETE FROM regions").unwrap();
    } else {
        rig.behind_its_back("DELETE FROM metasrv_1.regions");
    }
    rig.restart().await;
    let undo = rig.call("stray", metasrv_catalog::region::RegionAction::Undo, &[rig.region()]);
    rig.send(&[undo]).await.unwrap();
    rig.restart().await;
    let reports = rig.inspect().await;
    assert_eq!((reports.len(), reports[0].region, &reports[0].schema), (1, rig.region(), &None));
    rig.mend().await.unwrap();
    rig.verify("mend").await;
    assert_eq!(rig.rows().await, ["1|1|~", "2|1|~"]);
}
