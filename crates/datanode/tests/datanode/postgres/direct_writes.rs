//! Only the datanode writes to a region's table.

use crate::drift::sees_and_mends;
use crate::rig::{Rig, Storage, assert_has};

#[track_caller]
fn assert_guarded(rig: &Rig) {
    let Storage::Postgres { server, database, .. } = &rig.storage else { unreachable!() };
    for write in [
        "INSERT INTO {t} VALUES (9)",
        "UPDATE {t} SET id = 9",
        "DELETE FROM {t}",
        "TRUNCATE {t}",
        "COPY {t} (id) FROM STDIN;\n9\n\\.",
        "WITH gone AS (DELETE FROM {t} RETURNING id) TABLE gone",
    ] {
        let write = write.replace("{t}", &format!("metasrv_1.r{}", rig.region()));
        assert_has(server.try_sql(database, &write).unwrap_err(), "only its metasrv datanode may write to");
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_direct_write_is_refused_before_during_and_after_a_change() {
    let mut rig = Rig::postgres().await;
    rig.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)").await;
    assert_guarded(&rig);
    for sql in ["INSERT INTO t VALUES (9)", "ALTER TABLE t ALTER id TYPE bigint"] {
        let planned = rig.plan(sql);
        rig.prepare(&planned).await.unwrap();
        assert_guarded(&rig);
        rig.apply(&planned).await.unwrap();
    }
    assert_guarded(&rig);
    assert_eq!(rig.rows().await, ["1", "9"]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_guard_that_is_missing_is_drift_and_comes_back_with_a_repair_or_a_start() {
    let mut rig = Rig::postgres().await;
    rig.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)").await;
    let as_released = "DROP FUNCTION metasrv_1.refuse_direct_write CASCADE";
    for sql in ["ALTER TABLE {t} DISABLE TRIGGER USER", as_released] {
        sees_and_mends(&mut rig, sql, "which refuses direct writes, is missing or disabled").await;
        assert_guarded(&rig);
    }
    rig.behind_its_back(as_released);
    rig.restart().await;
    assert_guarded(&rig);
}
