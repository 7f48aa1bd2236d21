//! Between `Prepare` and `Apply`, a region takes just the writes that the change can carry.

use tonic::Code;

use crate::rig::{Rig, assert_has};

on_both_engines!(
    writes_must_suit_both_schemas_even_after_a_restart,
    a_region_prepared_while_empty_checks_its_first_write,
    an_undo_takes_back_its_own_change_and_no_other,
    a_pending_insert_reserves_its_keys_and_shows_no_row,
    a_serial_fill_counts_the_rows_and_holds_writes_back,
);

async fn writes_must_suit_both_schemas_even_after_a_restart(mut rig: Rig) {
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, a text, b int)").await;
    rig.put(&["1|1|0"]).await;
    let planned = rig.plan("ALTER TABLE t ALTER a TYPE int USING a::int, ADD UNIQUE (a), ALTER b SET NOT NULL");
    rig.prepare(&planned).await.unwrap();
    rig.restart().await;
    assert_eq!(rig.inspect().await[0].prepared.as_ref(), Some(&planned.id));
    for (row, refusal) in [
        ("3|x|0", "1 a: invalid input syntax for type integer"),
        ("3|3|~", "1 b: null value violates NOT NULL"),
        ("3|01|0", "1 a: duplicate key value violates unique constraint \"t_a_key\""),
        ("3| 2|0", "1 a: duplicate key value violates unique constraint \"t_a_key\""),
    ] {
        let refusal = format!("{refusal}, under a change of the table that is in progress");
        assert_eq!(rig.refused(&["2|2|0", row]).await, refusal);
    }
    rig.put(&["1|01|0", "1|5|0", "2|1|0", "3|~|0", "4|~|0"]).await;
    rig.apply(&planned).await.unwrap();
    rig.verify("apply").await;
    assert_eq!(rig.rows().await, ["1|5|0", "2|1|0", "3|~|0", "4|~|0"]);
}

async fn a_region_prepared_while_empty_checks_its_first_write(mut rig: Rig) {
    rig.sql("CREATE TABLE t (a int)").await;
    let planned = rig.plan("ALTER TABLE t ADD PRIMARY KEY (a)");
    rig.prepare(&planned).await.unwrap();
    assert_has(rig.refused(&["1", "1"]).await, "1 a: duplicate");
    rig.put(&["1"]).await;
    rig.apply(&planned).await.unwrap();
    assert_eq!(rig.rows().await, ["1"]);
}

async fn an_undo_takes_back_its_own_change_and_no_other(mut rig: Rig) {
    rig.sql("CREATE TABLE t (a int); INSERT INTO t VALUES (1)").await;
    let (planned, other) = (rig.plan("ALTER TABLE t ADD UNIQUE (a)"), rig.plan("ALTER TABLE t ADD b int"));
    rig.prepare(&planned).await.unwrap();
    rig.undo(&other).await;
    rig.mend().await.unwrap();
    assert_has(rig.refused(&["1"]).await, "duplicate");
    rig.undo(&planned).await;
    rig.put(&["1"]).await;
    rig.verify("undo").await;
}

async fn a_pending_insert_reserves_its_keys_and_shows_no_row(mut rig: Rig) {
    rig.sql("CREATE TABLE t (a int PRIMARY KEY)").await;
    let (undone, applied) = (rig.plan("INSERT INTO t VALUES (1)"), rig.plan("INSERT INTO t VALUES (2)"));
    rig.prepare(&undone).await.unwrap();
    rig.undo(&undone).await;
    rig.prepare(&applied).await.unwrap();
    assert!(rig.rows().await.is_empty());
    assert_has(rig.refused(&["3", "2", "4"]).await, "1 a: duplicate");
    rig.put(&["3"]).await;
    rig.apply(&applied).await.unwrap();
    assert_eq!(rig.rows().await, ["2", "3"]);
}

async fn a_serial_fill_counts_the_rows_and_holds_writes_back(mut rig: Rig) {
    rig.sql("CREATE TABLE t (a int); INSERT INTO t VALUES (7), (8)").await;
    let planned = rig.plan("ALTER TABLE t ADD n int GENERATED ALWAYS AS IDENTITY (INCREMENT 10)");
    for _attempt in 0..2 {
        assert_eq!(rig.prepare(&planned).await, Ok(2));
    }
    assert_eq!(rig.try_put(&["9"]).await.unwrap_err().code(), Code::Aborted);
    rig.apply(&planned).await.unwrap();
    assert_eq!(rig.rows().await, ["7|1", "8|11"]);
}
