//! What may happen to a source table behind a job's back. The job copies it again, or stops with a fix that works.

use metasrv_types::DataType;

use super::rig::Rig;

const MANY_TYPES: &str = "
    CREATE TYPE mood AS ENUM ('ok', 'sad'); CREATE DOMAIN moods AS mood[]; CREATE TYPE pair AS (a int, b int);
    CREATE TABLE other ();
    CREATE TABLE t (id int PRIMARY KEY, n bigint, spare bigint, note varchar(9), m mood, ms moods, p pair, r regclass);
    INSERT INTO t SELECT i, i, -i, 'long note', 'ok', '{sad}', (1, 2)::pair, 'other' FROM generate_series(1, 30) i";

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_change_that_the_log_does_not_carry_is_mended_by_a_snapshot() {
    let mut rig = Rig::new(MANY_TYPES).await;
    rig.replace(|rig| rig.table.columns.retain(|column| column.name != "spare"));
    let publication = |action: &str| format!("ALTER PUBLICATION metasrv_test {action};");
    let hidden = "DELETE FROM t WHERE id = (SELECT min(id) FROM t); UPDATE t SET n = n + 1;";
    let swap = "ALTER TABLE t RENAME n TO x; ALTER TABLE t RENAME spare TO n; ALTER TABLE t RENAME x TO spare;";
    for change in [
        // The first comes between the making of the slot and the reader's first start.
        "UPDATE t SET n = 7; ALTER TYPE mood RENAME VALUE 'ok' TO 'fine'",
        "ALTER TABLE t ALTER n TYPE bigint USING n * 100",
        "ALTER TABLE t ALTER note TYPE varchar(4) USING left(note, 4)",
        "ALTER TABLE t ALTER n TYPE int USING n + 1",
        "ALTER TABLE t DROP n, ADD n bigint DEFAULT 7",
        "ALTER TABLE t ALTER n TYPE text USING 'x'; UPDATE t SET n = 'y'; ALTER TABLE t ALTER n TYPE bigint USING 8",
        "ALTER TYPE mood RENAME VALUE 'sad' TO 'x'; UPDATE t SET n = 9; ALTER TYPE mood RENAME VALUE 'x' TO 'sad'",
        "ALTER TYPE pair ADD ATTRIBUTE c int",
        "ALTER TABLE other RENAME TO another",
        &format!("{swap} UPDATE t SET n = n - 1; {swap}"),
        &format!("ALTER TABLE t REPLICA IDENTITY DEFAULT; {hidden} ALTER TABLE t REPLICA IDENTITY FULL"),
        "ALTER TABLE t DROP CONSTRAINT t_pkey; INSERT INTO t (id, n) VALUES (30, -99); DELETE FROM t WHERE n = -99;
         ALTER TABLE t ADD PRIMARY KEY (id)",
        &format!("{} {hidden} {}", publication("DROP TABLE t"), publication("ADD TABLE t")),
        &format!(
            "{} {hidden} {}",
            publication("SET (publish = 'insert')"),
            publication("SET (publish = 'insert, update, delete, truncate')")
        ),
        &format!("{} {hidden} ALTER PUBLICATION away RENAME TO metasrv_test", publication("RENAME TO away")),
    ] {
        eprintln!("{change}");
        rig.sql(change).await;
        rig.sql("INSERT INTO t (id, n) SELECT max(id) + 1, 0 FROM t").await;
        rig.run().await.stop().await;
    }
    let running = rig.run().await;
    rig.sql("ALTER TYPE mood RENAME VALUE 'fine' TO 'good'").await;
    rig.until_equal(&running).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_change_that_cannot_affect_the_rows_starts_no_snapshot() {
    let rig = Rig::three_rows().await;
    rig.run().await.stop().await;
    // A snapshot would sweep this row away.
    rig.regions.put(rig.table.routes[0].region, vec![vec![Some("0".into()), None]]);
    for change in [
        "CREATE INDEX ON t (n); COMMENT ON TABLE t IS 'x'; COMMENT ON COLUMN t.n IS 'x'; GRANT SELECT ON t TO PUBLIC",
        "ALTER TABLE t ADD more float DEFAULT random(), ADD CHECK (n > 0), SET (fillfactor = 50); ALTER TABLE t DROP more",
        "VACUUM FULL t",
        "CLUSTER t USING t_pkey",
        "REINDEX TABLE CONCURRENTLY t",
        "ANALYZE t; INSERT INTO t VALUES (4, 4)",
    ] {
        rig.sql(change).await;
    }
    let running = rig.start();
    running.until(|status| status.state == metasrv_catalog::job::ActorState::Running && rig.rows().len() == 5).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_widened_column_stops_the_job_before_a_value_is_rounded_even_for_a_snapshot() {
    let mut rig = Rig::new(
        "CREATE TABLE t (id int PRIMARY KEY, a numeric(8, 1), b date, c real); INSERT INTO t VALUES (1, 5.5, '2020-01-01', 1)",
    )
    .await;
    let (running, before) = (rig.run().await, rig.rows());
    rig.sql(
        "ALTER TABLE t ALTER a TYPE numeric, ALTER b TYPE timestamp, ALTER c TYPE float8;
         INSERT INTO t VALUES (2, 9.876, '2020-01-01 12:00', 0.123456789012)",
    )
    .await;
    let error = running.until_stopped_by("is numeric, which numeric(8,1) cannot hold").await;
    let actions = "ALTER a TYPE numeric, DROP COLUMN b, ADD COLUMN b timestamp without time zone, \
                   DROP COLUMN c, ADD COLUMN c double precision;";
    assert!(error.fix.ends_with(actions), "{error:?}");
    drop(running);
    rig.order_snapshot();
    rig.start().until_stopped_by("cannot hold").await;
    assert_eq!(rig.rows(), before);

    rig.replace(|rig| {
        rig.table.columns.truncate(1);
        let columns = [("a", DataType::Numeric(None)), ("b", DataType::Timestamp(None)), ("c", DataType::Double)];
        columns.into_iter().for_each(|(name, data_type)| rig.add_column(name, data_type));
    });
    rig.run().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_snapshot_gets_past_a_row_that_is_bad_only_in_the_log() {
    let mut rig = Rig::empty().await;
    let create = "CREATE DATABASE bytes OWNER app TEMPLATE template0 ENCODING 'SQL_ASCII' LOCALE 'C'";
    rig.server.admin_sql("postgres", create);
    rig.source.connection.url = rig.server.url("bytes");
    rig.reconnect().await;
    rig.define("CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'a')").await;
    rig.replace(|rig| rig.table.columns[1].not_null = true);
    rig.provision().await.unwrap();
    rig.run().await.stop().await;
    for (bad, cause) in [("convert_from('\\xe9', 'SQL_ASCII')", "cannot send its log"), ("NULL", "does not fit")] {
        rig.sql(&format!("TRUNCATE t; INSERT INTO t VALUES (2, {bad}); UPDATE t SET v = 'mended'")).await;
        assert!(rig.start().until_stopped_by(cause).await.fix.contains("metasrv job snapshot"));
        rig.order_snapshot();
        rig.run().await.stop().await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn an_idle_job_notices_a_change_and_goes_on_once_it_is_undone() {
    let mut rig = Rig::three_rows().await;
    let running = rig.run().await;
    for (change, cause, undo) in [
        ("ALTER TABLE t REPLICA IDENTITY DEFAULT", "whole old rows", "ALTER TABLE t REPLICA IDENTITY FULL"),
        ("ALTER TABLE t RENAME TO u", "table public.t does not exist", "ALTER TABLE u RENAME TO t"),
        (
            "ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (id, n)",
            "is (id, n), not (id)",
            "ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (id)",
        ),
    ] {
        rig.sql(change).await;
        running.until_stopped_by(cause).await;
        rig.sql(undo).await;
        rig.sql("UPDATE t SET n = n + 1").await;
        rig.until_equal(&running).await;
    }
    drop(running);
    for (change, cause) in [
        (
            "DROP TABLE t; CREATE TABLE t (id int PRIMARY KEY, n int); ALTER TABLE t REPLICA IDENTITY FULL",
            "does not send",
        ),
        ("DROP PUBLICATION metasrv_test", "is missing"),
    ] {
        rig.sql(&format!("{change}; INSERT INTO t SELECT count(*), 9 FROM t")).await;
        assert!(rig.start().until_stopped_by(cause).await.fix.contains("metasrv job snapshot"));
        rig.order_snapshot();
        rig.run().await.stop().await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_dropped_column_stops_the_job_until_it_is_dropped_here_too() {
    let mut rig = Rig::three_rows().await;
    let running = rig.run().await;
    let before = rig.rows();
    rig.sql("ALTER TABLE t DROP n; INSERT INTO t VALUES (4)").await;
    let error = running.until_stopped_by("column n of source table public.t does not exist").await;
    assert!(error.fix.contains("DROP COLUMN n;"));
    // The new row may pass before the drop is noticed, with no value for the column.
    let late = vec![Some("4".to_owned()), None];
    assert_eq!(Vec::from_iter(rig.rows().into_iter().filter(|row| *row != late)), before);
    drop(running);
    rig.replace(|rig| rig.table.columns.truncate(1));
    rig.run().await;
}
