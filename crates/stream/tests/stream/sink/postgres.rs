use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use metasrv_catalog::job::*;
use metasrv_stream::regions::WriteOp;
use metasrv_stream::{Folders, Host};
use metasrv_testing::{PATIENCE, Postgres, until_async};
use metasrv_types::*;

use super::merge::alter_three_times;
use super::rig::{CURSOR, Rig, row, table};

const COPY: &str = r#""the ""copy""""#;

struct Server(Arc<Postgres>, String);

impl Server {
    fn new() -> Self {
        let postgres = Postgres::shared();
        let database = postgres.create_database();
        Self(postgres, database)
    }

    fn job(&self, rig: &Rig, refreshes: bool) -> Job {
        let connection = Connection { url: self.0.url(&self.1), password_secret: None };
        let table = ExternalName { schema: "public".into(), name: "the \"copy\"".into() };
        rig.job(None, SinkFragment::Postgres { connection, table, schema: rig.schema(refreshes) })
    }

    fn sql(&self, script: &str) -> Vec<String> {
        self.0.sql(&self.1, &script.replace("{copy}", COPY)).lines().map(str::to_owned).collect()
    }

    fn rows(&self) -> Vec<String> {
        self.sql("SELECT * FROM {copy} ORDER BY id")
    }

    fn tables(&self) -> Vec<String> {
        self.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'public' ORDER BY 1")
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn the_copy_equals_the_table_across_crashes() {
    let (rig, server) = (Rig::new(), Server::new());
    let job = server.job(&rig, false);
    rig.put("50|1").await;
    rig.create(&job).await;
    let (mut random, mut model) = (fastrand::Rng::with_seed(4), BTreeMap::from([(50, 1)]));
    for number in 1..300 {
        rig.change_at_random(&mut model, &mut random, number).await;
        if number == 280 {
            rig.truncate(&[0, 1, 2], 1).await;
            model.clear();
        }
        if number % 15 == 0 {
            tokio::time::sleep(Duration::from_millis(random.u64(0..100))).await;
            rig.start(&job).await;
        }
    }
    rig.drained().await;
    assert_eq!(server.rows(), model.iter().map(|(id, total)| format!("{id}|{total}")).collect::<Vec<_>>());

    rig.release(&job).await;
    assert_eq!(server.tables(), ["the \"copy\""]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn rows_without_a_key_are_appended_once_though_the_sink_moves_between_nodes() {
    let mut orders = Rig::new().orders;
    orders.constraints.clear();
    let (mut rig, server, mut left_running) = (Rig::over(orders), Server::new(), Vec::new());
    let job = server.job(&rig, false);
    rig.create(&job).await;
    for id in 0..100 {
        rig.put(&format!("{id}|1")).await;
        tokio::time::sleep(Duration::from_millis(5)).await;
        if id % 10 == 9 {
            let next = Host::new(Arc::new(rig.regions.clone()), Folders::default());
            left_running.push(std::mem::replace(&mut rig.host, next));
            rig.start(&job).await;
        }
    }
    rig.drained().await;
    assert_eq!(server.rows(), (0..100).map(|id| format!("{id}|1")).collect::<Vec<_>>());
    until_async(PATIENCE, async || left_running.iter().all(|host| host.actors().is_empty())).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_predecessor_that_the_regions_still_serve_commits_nothing() {
    let (old, new, server) = (Rig::new(), Rig::new(), Server::new());
    let job = server.job(&old, false);
    old.create(&job).await;
    old.put("1|10").await;
    old.drained().await;

    (0..3).for_each(|region| new.regions.attach(RegionId(region), CURSOR, StateTableKind::Cursor));
    new.put("1|10").await;
    new.put("2|20").await;
    new.host.execute(&super::rig::call(100, StreamAction::Start(Arc::new(job)))).await.unwrap();
    new.drained().await;

    old.put("1|11").await;
    until_async(PATIENCE, async || old.host.actors().is_empty()).await;
    assert_eq!(server.rows(), ["1|10", "2|20"]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_copy_that_lags_by_several_barriers_is_altered_at_each() {
    let (mut rig, server) = (Rig::new(), Server::new());
    let mut job = server.job(&rig, true);
    rig.prepare(&job).await;
    alter_three_times(&mut rig, &mut job).await;
    rig.start(&job).await;
    let columns = "SELECT attname || ' ' || format_type(atttypid, atttypmod) FROM pg_attribute
        WHERE attrelid = '{copy}'::regclass AND attnum > 0 AND NOT attisdropped ORDER BY attnum";
    rig.drained().await;
    assert_eq!(server.sql(columns), ["id bigint", "amount bigint", "note boolean"]);
    assert_eq!(server.rows(), ["0|1|", "1|2|", "2|3|", "3|5000000000|t"]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn values_arrive_as_they_are_whatever_the_settings_of_the_database() {
    let name = QualifiedName::new("default", "public", "mood");
    let mood = DataType::Enum(Arc::new(EnumRef { id: EnumId(1), name, labels: vec!["calm".into()] }));
    let cells = [
        ("id", DataType::BigInt, "1"),
        ("select", DataType::Text, "'); DROP TABLE x; -- \\ {\"é\"}"),
        ("code", DataType::Char(Some(3)), "abc"),
        ("bits", DataType::Bit(Some(3)), "101"),
        ("price", DataType::Numeric(Some((6, 2))), "1.50"),
        ("grid", DataType::Integer.array(), "{{1,2},{3,NULL}}"),
        ("bytes", DataType::Bytea, "\\x00ff"),
        ("document", DataType::Json, "{\"a\":  1}"),
        ("moods", mood.array(), "{calm}"),
        ("words", DataType::Text.array(), "{a,NULL,\"NULL\"}"),
        ("markup", DataType::Opaque(OpaqueType::Xml), "some <b/> text"),
    ];
    let rig = Rig::over(table("orders", &cells.clone().map(|(name, data_type, _)| (name, data_type)), 0..3));
    let (server, row) = (Server::new(), cells.map(|cell| cell.2).join("|"));
    for setting in ["array_nulls = off", "xmloption = document"] {
        server.sql(&format!("ALTER DATABASE {} SET {setting}", server.1));
    }
    rig.create(&server.job(&rig, false)).await;
    rig.put(&row).await;
    rig.drained().await;
    assert_eq!(server.rows(), [row]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn an_existing_table_is_checked_and_an_undo_removes_only_what_was_made() {
    let (rig, server) = (Rig::new(), Server::new());
    let job = server.job(&rig, false);
    for (columns, cause) in [
        ("id bigint PRIMARY KEY", "has no column total"),
        ("id bigint, total integer", "has no key on (id)"),
        ("id bigint PRIMARY KEY, total date", "is of type date"),
        ("id bigint PRIMARY KEY, total integer, note text NOT NULL", "requires column note"),
    ] {
        server.sql(&format!("CREATE TABLE {COPY} ({columns})"));
        let message = rig.refusal(StreamAction::Provision, &job).await;
        assert!(message.contains(cause), "{message}");
        rig.undo(&job).await;
        server.sql("DROP TABLE {copy}");
    }
    rig.prepare(&job).await;
    let rival = Job { id: JobId(8), ..job.clone() };
    assert!(rig.refusal(StreamAction::Provision, &rival).await.contains("is written by sink"));
    rig.undo(&rival).await;
    assert_eq!(server.tables(), ["metasrv_sink_cursors", "the \"copy\""]);
    rig.undo(&job).await;
    assert_eq!(server.tables(), [""; 0]);

    server.sql("CREATE TABLE {copy} (id bigint PRIMARY KEY, total numeric)");
    rig.prepare(&job).await;
    rig.undo(&job).await;
    assert_eq!(server.tables(), ["the \"copy\""]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_truncate_spares_rows_that_were_there_before_the_sink() {
    let (rig, server) = (Rig::new(), Server::new());
    server.sql("CREATE TABLE {copy} (id bigint PRIMARY KEY, total integer); INSERT INTO {copy} VALUES (9, 9)");
    rig.create(&server.job(&rig, false)).await;
    rig.truncate(&[0, 1, 2], 1).await;
    rig.put("1|10").await;
    rig.reports(ActorState::Stopped, "had rows before the sink").await;
    assert_eq!(server.rows(), ["9|9"]);

    server.sql("TRUNCATE {copy}");
    until_async(PATIENCE, async || server.rows() == ["1|10"]).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_sink_whose_target_is_gone_says_so_and_can_be_dropped() {
    let (rig, server) = (Rig::new(), Server::new());
    let job = server.job(&rig, false);
    rig.create(&job).await;
    rig.put("1|10").await;
    rig.drained().await;
    server.sql("DROP TABLE {copy}");
    rig.put("1|11").await;
    rig.reports(ActorState::Stopped, "is gone").await;

    rig.release(&job).await;
    assert_eq!(server.tables(), [""; 0]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn rows_that_trade_a_unique_value_are_written_in_their_order() {
    let (rig, server) = (Rig::new(), Server::new());
    server.sql("CREATE TABLE {copy} (id bigint PRIMARY KEY, total int UNIQUE)");
    let job = server.job(&rig, false);
    rig.prepare(&job).await;
    for row in ["3|10", "6|20", "3|0", "6|10", "3|20"] {
        rig.put(row).await;
    }
    rig.delete(6).await;
    rig.put("0|10").await;
    rig.start(&job).await;
    rig.drained().await;
    assert_eq!(server.rows(), ["0|10", "3|20"]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_table_that_would_round_a_value_or_merge_two_keys_stops_the_sink() {
    let orders = table("orders", &[("id", DataType::Text), ("total", DataType::Numeric(None))], 0..3);
    let (rig, server) = (Rig::over(orders), Server::new());
    server.sql("CREATE EXTENSION citext; CREATE TABLE {copy} (id citext PRIMARY KEY, total numeric)");
    let put = async |text| rig.write(0, WriteOp::Upsert(row(text)), false).await;
    rig.create(&server.job(&rig, false)).await;
    put("a|1.5").await;
    rig.drained().await;

    server.sql("ALTER TABLE {copy} ALTER total TYPE numeric(8, 1)");
    put("a|1.55").await;
    rig.reports(ActorState::Stopped, "would round or cut").await;
    assert_eq!(server.rows(), ["a|1.5"]);
    server.sql(rig.status().error.unwrap().fix.strip_prefix("In PostgreSQL, run: ").unwrap());
    until_async(PATIENCE, async || server.rows() == ["a|1.55"]).await;

    put("A|2").await;
    rig.reports(ActorState::Stopped, "two different keys").await;
    assert_eq!(server.rows(), ["a|1.55"]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_region_that_went_back_stops_the_sink_until_a_snapshot_even_if_its_outbox_has_grown_again() {
    let (rig, server) = (Rig::new(), Server::new());
    let mut job = server.job(&rig, false);
    rig.create(&job).await;
    rig.put("0|1").await;
    rig.drained().await;
    let older = rig.regions.copy(RegionId(0));
    rig.put("3|1").await;
    rig.drained().await;
    rig.stop(&job).await;

    rig.regions.put_back(RegionId(0), older);
    for row in ["6|2", "9|2"] {
        rig.put(row).await;
        rig.start(&job).await;
        rig.reports(ActorState::Stopped, "has gone back in time").await;
    }
    assert_eq!(server.rows(), ["0|1", "3|1"]);
    rig.snapshot(&mut job).await;
    until_async(PATIENCE, async || server.rows() == ["0|1", "6|2", "9|2"]).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_sink_with_nothing_to_write_notices_that_its_target_was_restored() {
    let (rig, server) = (Rig::new(), Server::new());
    rig.create(&server.job(&rig, false)).await;
    rig.put("0|1").await;
    rig.drained().await;
    server.sql("CREATE TABLE backup AS TABLE metasrv_sink_cursors");
    rig.put("3|1").await;
    rig.drained().await;
    server.sql(
        "UPDATE metasrv_sink_cursors SET state = (SELECT state FROM backup);
         SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()",
    );
    rig.reports(ActorState::Stopped, "output has gone back").await;
}
