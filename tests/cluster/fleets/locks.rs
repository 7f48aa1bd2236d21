//! The application keeps running.

use std::process::Command;

use metasrv_testing::{PATIENCE, Postgres, until};

use super::Fleet;
use crate::harness::Running;

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn a_long_transaction_delays_the_change_and_no_reader() {
    let fleet = Fleet::new(2, "CREATE TABLE t (a int); INSERT INTO t VALUES (1)");
    let mut psql = Command::new(Postgres::program("psql"));
    psql.args(["-X", &fleet.postgres.url(&fleet.databases[1]), "-c", "SELECT pg_sleep(300) FROM t"]);
    let _holder = Running::start(psql, b"");
    let find = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'";
    until(PATIENCE, || !fleet.on_shard(1, find).is_empty());
    let pid = fleet.on_shard(1, find);

    // Neither a file's own time-out nor a handler for every error keeps it waiting, or lets it skip the statement.
    let sql = "SET lock_timeout = 0; DO $$ BEGIN ALTER TABLE t ADD b int; EXCEPTION WHEN OTHERS THEN END $$";
    let (cancelled, id) = (fleet.cli.submit(sql), fleet.cli.submit(sql));
    let names_blocker = |shown: String| shown.contains(&format!("pid {pid}")) && shown.contains("s1");
    until(PATIENCE, || names_blocker(fleet.cli.plain().run(&["procedure", "show", &cancelled]).stdout));
    until(PATIENCE, || names_blocker(fleet.cluster.servers[0].http_get(&format!("/api/procedure?id={cancelled}"))));
    fleet.assert_all("TABLE t", "1");
    fleet.cli.ok(&["procedure", "cancel", &cancelled]);
    fleet.cli.await_state(&cancelled, "rolled_back");

    until(PATIENCE, || fleet.cli.procedure(&id)["shards"].to_string().contains("blocked"));
    fleet.cli.ok(&["procedure", "pause", &id]);
    fleet.assert_all("SELECT count(*) FROM pg_locks WHERE relation = 't'::regclass AND mode = 'AccessExclusiveLock' AND pid IN (SELECT pid FROM pg_stat_activity WHERE datname = current_database())", "0");
    fleet.cli.ok(&["procedure", "resume", &id]);
    fleet.on_shard(1, &format!("SELECT pg_terminate_backend({pid})"));
    fleet.cli.await_state(&id, "done");
    fleet.assert_all("TABLE t", "1|");
}
