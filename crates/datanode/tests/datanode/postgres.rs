//! What is particular to the PostgreSQL engine.

mod connections;
mod direct_writes;
mod locales;
mod scans;

use metasrv_catalog::region::{RegionAction, RegionCall, RegionErrorKind};
use metasrv_datanode::Datanode;
use metasrv_testing::{PATIENCE, free_address, until_async};
use metasrv_types::NodeId;

use crate::drift::sees_and_mends;
use crate::rig::{CLUSTER, NODE, Rig, Storage, assert_has};

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn an_open_transaction_is_named_while_reads_keep_flowing() {
    let mut rig = Rig::postgres().await;
    rig.sql("CREATE TABLE t (a int); INSERT INTO t VALUES (1); CREATE TABLE u (a int)").await;
    let planned = rig.plan("ALTER TABLE t ADD b int");
    let (holder, connection) = tokio_postgres::connect(&rig.storage.engine(), tokio_postgres::NoTls).await.unwrap();
    tokio::spawn(connection);
    holder.batch_execute(&format!("BEGIN; SELECT * FROM metasrv_1.r{}", rig.region())).await.unwrap();
    let pid: i32 = holder.query_one("SELECT pg_backend_pid()", &[]).await.unwrap().get(0);
    for phase in [RegionAction::Prepare, RegionAction::Apply] {
        let calls = rig.calls(&planned, phase);
        let (result, rows) = tokio::join!(rig.send(&calls), rig.rows());
        let error = result.unwrap_err();
        assert_eq!((error.kind, rows), (RegionErrorKind::Busy, vec!["1".to_owned()]));
        assert_has(&error, &format!("region {}: ", rig.region()));
        assert_has(&error, &format!("pid {pid} (idle in transaction)"));
    }
    rig.sql("ALTER TABLE u ADD b int").await;
    holder.batch_execute("COMMIT").await.unwrap();
    rig.apply(&planned).await.unwrap();
    assert_eq!(rig.rows().await, ["1|~"]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn checks_and_every_kind_of_index_are_real() {
    let mut rig = Rig::postgres().await;
    rig.sql(
        "CREATE TABLE t (a int CHECK (a > 0), b varchar(9), j jsonb, UNIQUE (a) INCLUDE (b)) WITH (skip_wal = true);
         CREATE UNIQUE INDEX lowered ON t (lower(b)) WHERE a < 10;
         CREATE INDEX ON t USING gin (j jsonb_path_ops);
         CREATE INDEX ON t (b COLLATE \"C\" text_pattern_ops DESC NULLS LAST, a NULLS LAST)",
    )
    .await;
    assert_eq!(rig.behind_its_back("SELECT relpersistence FROM pg_class WHERE oid = '{t}'::regclass"), "u");
    rig.put(&["1|x|{}", "10|X|{}"]).await;
    assert_eq!(rig.refused(&["2|y|{}", "0|z|{}"]).await, "1 a: a row violates check constraint \"t_a_check\"");
    assert_has(rig.refused(&["2|X|{}"]).await, "unique constraint \"lowered\"");

    assert_has(rig.refusal("ALTER TABLE t ADD CONSTRAINT small CHECK (a < 5)").await, "check constraint \"small\"");
    assert_has(rig.refusal("ALTER TABLE t ALTER a TYPE int USING a - 1").await, "check constraint \"t_a_check\"");
    assert_has(rig.refusal("ALTER TABLE t ADD CHECK (no_such_function(a))").await, "does not exist");
    assert_has(rig.refusal("CREATE INDEX inverse ON t ((1 / (a - 1)))").await, "index \"inverse\": division by zero");

    let planned = rig.plan("ALTER TABLE t ADD CONSTRAINT small CHECK (a < 5) NOT VALID");
    rig.prepare(&planned).await.unwrap();
    rig.put(&["7|y|{}"]).await;
    rig.apply(&planned).await.unwrap();
    assert_has(rig.refused(&["8|z|{}"]).await, "\"small\"");
    assert_has(rig.refusal("ALTER TABLE t VALIDATE CONSTRAINT small").await, "\"small\"");
    rig.sql("ALTER TABLE t ALTER b TYPE text, ALTER a TYPE numeric; ALTER TABLE t RENAME a TO c").await;
    assert_eq!(rig.rows().await, ["10|X|{}", "1|x|{}", "7|y|{}"]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn finer_drift_is_seen_and_mended() {
    let mut rig = Rig::postgres().await;
    rig.sql("CREATE TYPE e AS ENUM ('x'); CREATE TABLE t (a int CONSTRAINT c CHECK (a > 0), b e, d varchar(2))").await;
    rig.put(&["1|x|ab"]).await;
    let enum_type = rig.behind_its_back("SELECT pg_typeof(b) FROM {t}");
    for (sql, difference) in [
        ("ALTER TABLE {t} DROP CONSTRAINT c", "constraint \"c\" is missing"),
        ("ALTER TABLE {t} DROP CONSTRAINT c, ADD CONSTRAINT c CHECK (a > -1)", "constraint \"c\" has changed"),
        ("ALTER TABLE {t} ALTER a TYPE numeric", "column \"a\" has type numeric, not integer"),
        ("ALTER TABLE {t} ALTER d TYPE varchar(2) COLLATE \"POSIX\"", "COLLATE"),
        ("ALTER TABLE {t} ALTER a SET DEFAULT 1", "the default of column \"a\""),
        ("ALTER TABLE {t} SET UNLOGGED", "UNLOGGED"),
        (&format!("ALTER TYPE {enum_type} RENAME VALUE 'x' TO 'y'"), "has the labels [\"y\"]"),
    ] {
        sees_and_mends(&mut rig, sql, difference).await;
    }
    rig.behind_its_back("ALTER TABLE {t} ALTER d TYPE text; UPDATE {t} SET d = 'long'");
    assert_has(rig.mend().await.unwrap_err(), "without losing data");
    assert_eq!(rig.rows().await, ["1|x|long"]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_column_keeps_its_collation() {
    let mut rig = Rig::postgres().await;
    rig.sql(r#"CREATE TABLE t (a text COLLATE "C" UNIQUE CHECK (a < 'a')); INSERT INTO t VALUES ('Z')"#).await;
    sees_and_mends(&mut rig, "ALTER TABLE {t} ALTER a TYPE text COLLATE ucs_basic", "not text COLLATE \"C\"").await;
    rig.sql(r#"ALTER TABLE t ALTER a TYPE text COLLATE "POSIX", ADD b text COLLATE "C""#).await;
    assert_eq!(rig.behind_its_back("SELECT collation for (a), collation for (b) FROM {t}"), r#""POSIX"|"C""#);
    assert_has(rig.refusal("ALTER TABLE t ADD c text COLLATE klingon").await, "klingon");
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn two_nodes_share_a_database() {
    let mut rig = Rig::postgres().await;
    let other = Datanode::open(NodeId(2), &rig.storage.engine()).await.unwrap();
    other.join(CLUSTER).await.unwrap();
    rig.sql("CREATE TABLE t (a int PRIMARY KEY); INSERT INTO t VALUES (1)").await;
    assert_eq!(other.inspect(CLUSTER, NodeId(2), None).await, Ok(Vec::new()));
    for action in [RegionAction::Create(rig.table().region_schema().into()), RegionAction::Drop] {
        let call = RegionCall { node: NodeId(2), ..rig.call("other", action, &[rig.region()]) };
        other.execute(call).await.unwrap().remove(0).result.unwrap();
    }
    assert_eq!(rig.rows().await, ["1"]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn the_node_outlives_its_connections() {
    let mut rig = Rig::postgres().await;
    rig.sql("CREATE TABLE t (a int); INSERT INTO t VALUES (1)").await;
    rig.stop().await;
    let Storage::Postgres { server, database, url } = &rig.storage else { unreachable!() };
    let node = Datanode::open(NODE, url).await.unwrap();
    assert_eq!(node.inspect(CLUSTER, NODE, None).await.unwrap().len(), 1);
    let allow = |allowed: bool| format!("ALTER DATABASE {database} ALLOW_CONNECTIONS {allowed};");
    let cut = format!("SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE datname = '{database}'");
    server.admin_sql("postgres", &(allow(false) + &cut));
    assert_eq!(node.inspect(CLUSTER, NODE, Some(&[])).await.unwrap_err().kind, RegionErrorKind::Unavailable);
    server.admin_sql("postgres", &allow(true));
    until_async(PATIENCE, async || node.inspect(CLUSTER, NODE, None).await.is_ok()).await;
    let beat = until_async(PATIENCE, async || !node.is_healthy().await);
    tokio::select! {
        twin = Datanode::open(NODE, url) => assert_has(twin.err().unwrap(), "another datanode"),
        () = beat => panic!("the node has lost its lock"),
    }
}

#[tokio::test]
async fn no_error_shows_the_password() {
    let address = free_address();
    for (engine, is_usage) in [
        (format!("postgres://app:hunter2@{address}/db"), false),
        (format!("postgres://app:x@hunter2@{address}/db"), true),
        (format!("postgres://app@{address}/db?hunter2=1"), true),
        (format!("postgres://app:hunter2@{address}/db?sslmode=require"), false),
        (format!("postgres://app@{address}/db?sslmode=hunter2"), true),
        (format!("mysql://app:hunter2@{address}/db"), true),
    ] {
        let error = Datanode::open(NODE, &engine).await.err().unwrap();
        assert!(!format!("{error} {error:?}").contains("hunter2"), "{error}");
        assert_eq!(error.is_usage(), is_usage, "{error}");
    }
}
