//! A partitioned source table is streamed as one table.

use super::rig::Rig;

/// The last partition has its columns in another order, and is itself partitioned.
const PARTITIONED: &str = "
    CREATE TABLE t (id int PRIMARY KEY, n int, big text) PARTITION BY RANGE (id);
    CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (100);
    CREATE TABLE high (big text, n int, id int NOT NULL) PARTITION BY HASH (id);
    CREATE TABLE even PARTITION OF high FOR VALUES WITH (MODULUS 2, REMAINDER 0);
    CREATE TABLE odd PARTITION OF high FOR VALUES WITH (MODULUS 2, REMAINDER 1);
    ALTER TABLE t ATTACH PARTITION high FOR VALUES FROM (100) TO (1000);
    INSERT INTO t SELECT generate_series(0, 600, 2), 0";

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn rows_that_come_and_go_with_partitions_are_followed() {
    let rig = Rig::new(PARTITIONED).await;
    let running = rig.run().await;
    rig.sql("UPDATE t SET id = id + 51 WHERE id < 150; UPDATE t SET n = id; DELETE FROM t WHERE id % 7 = 0").await;
    rig.until_equal(&running).await;
    running.stop().await;
    for change in [
        "CREATE TABLE next (LIKE t); INSERT INTO next VALUES (1000); ALTER TABLE t ATTACH PARTITION next DEFAULT",
        "TRUNCATE odd",
        "DROP TABLE next",
        "CREATE TABLE brief PARTITION OF t DEFAULT; INSERT INTO t VALUES (2000); DROP TABLE brief",
        "ALTER TABLE t DETACH PARTITION low; UPDATE low SET n = -1; ALTER TABLE t ATTACH PARTITION low DEFAULT",
        "ALTER TABLE low ALTER n SET NOT NULL; UPDATE low SET n = id; CREATE UNIQUE INDEX by_n ON low (n);
         ALTER TABLE low REPLICA IDENTITY USING INDEX by_n; UPDATE low SET id = -id; DELETE FROM low WHERE id < -90;
         ALTER TABLE low REPLICA IDENTITY DEFAULT",
        "TRUNCATE t; INSERT INTO t VALUES (1, 1)",
    ] {
        eprintln!("{change}");
        rig.sql(change).await;
        rig.sql("INSERT INTO t SELECT max(id) + 1 FROM t WHERE id < 1000 HAVING count(*) > 1").await;
        rig.run().await.stop().await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_partition_with_large_values_must_log_whole_old_rows() {
    let rig = Rig::new(&format!("{PARTITIONED}; ALTER TABLE low ALTER big SET STORAGE EXTERNAL")).await;
    let running = rig.run().await;
    rig.sql("UPDATE t SET big = repeat('x', 9000) WHERE id < 4").await;
    rig.until_equal(&running).await;
    let before = rig.rows();
    rig.sql("UPDATE t SET id = 1 WHERE id = 2").await;
    let error = running.until_stopped_by("has large values").await;
    assert_eq!(rig.rows(), before);
    rig.sql(error.fix.strip_prefix("Run at the source: ").unwrap()).await;
    rig.sql("UPDATE t SET n = 5 WHERE id < 4").await;
    rig.until_equal(&running).await;
}
