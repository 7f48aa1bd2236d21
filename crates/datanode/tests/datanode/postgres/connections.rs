//! Servers that are configured oddly or take no writes, poolers, and processes that vanish.

use std::sync::Arc;

use metasrv_catalog::region::RegionErrorKind::Unavailable;
use metasrv_datanode::Datanode;
use metasrv_testing::{PATIENCE, PgBouncer, Postgres, Proxy, until_async};

use crate::rig::{CLUSTER, NODE, Rig, Storage, assert_has};

async fn becomes_unready(node: &Datanode, cause: &str) {
    until_async(PATIENCE, async || node.readiness().await.is_err_and(|error| error.contains(cause))).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn the_settings_of_a_shard_change_no_value_and_refuse_none() {
    let server = Postgres::shared();
    let database = server.create_database();
    let settings = ["array_nulls = off", "xmloption = document", "transform_null_equals = on", "search_path = ''"];
    server.sql(&database, &settings.map(|setting| format!("ALTER DATABASE {database} SET {setting};")).concat());
    let mut rig = Rig::on(Storage::Postgres { url: server.url(&database), server, database }).await;
    rig.sql("CREATE TABLE t (a text[], x xml, n int)").await;
    rig.put(&["{a,NULL,\"NULL\"}|some <b/> text|~"]).await;
    rig.sql("UPDATE t SET n = 1 WHERE n = NULL; ALTER TABLE t ALTER n TYPE bigint").await;
    assert_eq!(rig.rows().await, ["{a,NULL,\"NULL\"}|some <b/> text|~"]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_node_is_down_while_its_server_takes_no_writes() {
    let server = Postgres::start();
    let database = server.create_database();
    let url = server.url(&database);
    let mut rig = Rig::on(Storage::Postgres { url: url.clone(), server: Arc::new(server), database }).await;
    let Storage::Postgres { server, database, .. } = &mut rig.storage else { unreachable!() };

    server.admin_sql("postgres", "ALTER SYSTEM SET default_transaction_read_only = on; SELECT pg_reload_conf()");
    becomes_unready(&rig.node, "the database is read-only").await;
    server.admin_sql("postgres", "ALTER SYSTEM RESET default_transaction_read_only; SELECT pg_reload_conf()");
    until_async(PATIENCE, async || rig.node.is_healthy().await).await;

    // This reaches only new sessions. The node's lock is held by the oldest.
    let sessions = format!("FROM pg_stat_activity WHERE datname = '{database}' ORDER BY backend_start OFFSET 1");
    let script = format!(
        "ALTER DATABASE {database} SET default_transaction_read_only = on;
         SELECT pg_terminate_backend(pid, 60000) FROM (SELECT pid {sessions}) pooled"
    );
    server.admin_sql("postgres", &script);
    until_async(PATIENCE, async || {
        rig.node.inspect(CLUSTER, NODE, None).await.is_err() && !rig.node.is_healthy().await
    })
    .await;
    server.admin_sql("postgres", &format!("ALTER DATABASE {database} RESET default_transaction_read_only"));
    until_async(PATIENCE, async || rig.node.is_healthy().await).await;

    Arc::get_mut(server).unwrap().restart_as_standby();
    becomes_unready(&rig.node, "read-only standby").await;
    rig.stop().await;
    assert_has(Datanode::open(NODE, &url).await.err().unwrap(), "read-only standby");
}

#[tokio::test]
#[ignore = "needs PostgreSQL and PgBouncer: run scripts/test"]
async fn a_pooler_serves_only_in_session_mode() {
    let server = Postgres::shared();
    let database = server.create_database();
    let sharing = PgBouncer::start(&server, "pool_mode = transaction");
    assert_has(Datanode::open(NODE, &sharing.url(&database)).await.err().unwrap(), "transaction mode");

    let pooler = PgBouncer::start(&server, "pool_mode = session");
    let mut rig = Rig::on(Storage::Postgres { url: pooler.url(&database), server, database }).await;
    rig.sql("CREATE TABLE t (a int); INSERT INTO t VALUES (1)").await;
    rig.restart().await;
    assert_eq!(rig.rows().await, ["1"]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_replacement_takes_over_from_a_process_that_vanished_and_shuts_it_out() {
    let mut rig = Rig::postgres().await;
    rig.sql("CREATE TABLE t (a int); INSERT INTO t VALUES (1)").await;
    rig.stop().await;
    let Storage::Postgres { server, url, .. } = &rig.storage else { unreachable!() };
    // The proxy keeps the server's sockets open and answers its keepalives.
    let network = Proxy::start(server.address());
    let vanished = Datanode::open(NODE, &url.replace(server.address(), network.address())).await.unwrap();
    vanished.inspect(CLUSTER, NODE, None).await.unwrap();
    network.black_hole();

    rig.restart().await;
    rig.sql("ALTER TABLE t ADD b int").await;
    network.heal();
    let late = [rig.call("late", metasrv_catalog::region::RegionAction::Drop, &[rig.region()])];
    for _ in 0..2 {
        let outcome = vanished.execute(late[0].clone()).await.and_then(|mut outcomes| outcomes.remove(0).result);
        assert_eq!(outcome.unwrap_err().kind, Unavailable);
    }
    becomes_unready(&vanished, "another datanode").await;
    assert_eq!(rig.rows().await, ["1|~"]);
}
