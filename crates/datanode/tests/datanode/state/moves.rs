//! Regions that move between two nodes, as the leader's procedure drives them.
//!
//! Both nodes have the same id, which neither minds, so that either rig can stand for the owner.

use futures::TryStreamExt;
use metasrv_proto::v1;
use metasrv_proto::v1::region_move_service_client::RegionMoveServiceClient;
use tonic::Code;

use super::*;
use crate::rig::assert_has;

/// Runs each named `async fn(Pair)` between two SQLite nodes, and from a PostgreSQL node to one on the given engine.
macro_rules! between_engines {
    ($($name:ident to $target:ident),* $(,)?) => {$(
        mod $name {
            use super::{Pair, Rig};

            #[tokio::test]
            async fn sqlite() {
                super::$name(Pair::new(Rig::sqlite().await, Rig::sqlite().await)).await;
            }

            #[tokio::test]
            #[ignore = "needs PostgreSQL: run scripts/test"]
            async fn postgres() {
                super::$name(Pair::new(Rig::postgres().await, Rig::$target().await)).await;
            }
        }
    )*};
}

between_engines!(
    every_kind_of_table_moves_and_moves_back_with_the_writes_made_meanwhile to sqlite,
    an_outbox_keeps_its_offsets_and_an_input_its_position_and_marks to sqlite,
    at_most_one_node_serves_at_each_step_and_across_restarts to postgres,
    a_copy_that_is_lost_starts_over to postgres,
    late_calls_undo_nothing to postgres,
);

struct Pair {
    source: Rig,
    target: Rig,
    moves: u64,
}

impl Pair {
    fn new(source: Rig, target: Rig) -> Self {
        Self { source, target, moves: 0 }
    }

    fn regions(&self) -> (Vec<RegionId>, Vec<Arc<RegionSchema>>) {
        (vec![self.source.region()], vec![self.source.table().region_schema().into()])
    }

    fn call(&mut self, action: MoveAction) -> MoveCall {
        self.source.leader.fence.sequence += 1;
        self.target.leader = self.source.leader.clone();
        let (fence, floor, move_id) = (self.source.leader.fence, Fence::default(), format!("move {}", self.moves));
        MoveCall { cluster_id: CLUSTER.into(), node: NODE, fence, floor, move_id, regions: self.regions().0, action }
    }

    fn copying(&self) -> MoveAction {
        MoveAction::Copy(MoveSource { node: NODE, address: self.source.address.clone(), schemas: self.regions().1 })
    }

    async fn send(&self, call: &MoveCall) -> Result<MoveProgress, RegionError> {
        let is_for_source = matches!(call.action, MoveAction::Capture | MoveAction::Seal | MoveAction::Release);
        let address = if is_for_source { &self.source.address } else { &self.target.address };
        let mut service = RegionMoveServiceClient::connect(format!("http://{address}")).await.unwrap();
        service.execute(v1::MoveCall::from(call)).await.unwrap().into_inner().into()
    }

    async fn run(&mut self, action: MoveAction) -> Result<MoveProgress, RegionError> {
        let call = self.call(action);
        self.send(&call).await
    }

    async fn copy(&mut self) -> Result<MoveProgress, RegionError> {
        self.run(MoveAction::Capture).await?;
        loop {
            let progress = self.run(self.copying()).await?;
            if progress.caught_up {
                return Ok(progress);
            }
        }
    }

    async fn seal_and_finish(&mut self) -> bool {
        self.run(MoveAction::Seal).await.unwrap();
        self.run(MoveAction::Finish).await.unwrap().caught_up
    }

    fn dropping(&mut self) -> RegionCall {
        let call = self.source.call("drop", RegionAction::Drop, &self.regions().0);
        self.target.leader = self.source.leader.clone();
        call
    }

    /// Ends a move that has caught up. The new owner is then the source of the next.
    async fn switch(&mut self) {
        assert!(self.seal_and_finish().await);
        self.run(MoveAction::Activate).await.unwrap();
        let drop = self.dropping();
        self.source.send(&[drop]).await.unwrap();
        assert_eq!(self.source.inspect().await, []);
        self.target.verify("the move").await;
        std::mem::swap(&mut self.source, &mut self.target);
        self.moves += 1;
    }

    async fn undo(&mut self) {
        self.run(MoveAction::Release).await.unwrap();
        let drop = self.dropping();
        self.target.send(&[drop]).await.unwrap();
        assert_eq!(self.target.inspect().await, []);
        self.source.verify("the undo").await;
        self.moves += 1;
    }

    /// Whether the source and the target take reads and writes.
    async fn serving(&self) -> [bool; 2] {
        let serves = async |rig: &Rig| {
            let codes = [rig.try_put(&["0|probe"]).await.err(), rig.pages().await.err()].map(|it| Some(it?.code()));
            assert!(codes == [None; 2] || codes == [Some(Code::FailedPrecondition); 2], "{codes:?}");
            codes[0].is_none()
        };
        [serves(&self.source).await, serves(&self.target).await]
    }
}

fn numbered(ids: std::ops::Range<u32>, rest: &str) -> Vec<String> {
    ids.map(|id| format!("{id}|{}", rest.replace('#', &id.to_string()))).collect()
}

async fn every_kind_of_table_moves_and_moves_back_with_the_writes_made_meanwhile(mut pair: Pair) {
    pair.source.sql("CREATE TYPE mood AS ENUM ('sad', 'it''s ok')").await;
    let odd = "it's ok|{sad,NULL}|-0|1.50|\\x00ff|{\"a\": [1, 2.0]}|2024-02-29 01:02:03.5+00";
    let odd_types = "m mood, ms mood[], f float8, n numeric, b bytea, j jsonb, at timestamptz";
    let cases = [
        (format!("(id int PRIMARY KEY, {odd_types})"), 3, odd, vec!["1|~|~|NaN|~|~|~|~"]),
        ("(id int PRIMARY KEY, a text, b text, c text)".into(), 3, "|\\N|\t\r\n\\.\n", vec!["1||\\|~"]),
        ("(id int, a text)".into(), 1100, "twice", vec!["1|twice", "1|twice", "~|~"]),
        ("(id int PRIMARY KEY, a int UNIQUE)".into(), 3, "#", vec!["1|-1", "2|1", "1|2", "2|-2"]),
        ("(id int PRIMARY KEY, a text) WITH (skip_wal = true)".into(), 3, "x", vec!["1|y", "-1|z"]),
    ];
    for (definition, count, rest, later) in cases {
        pair.source.sql(&format!("CREATE TABLE t {definition}")).await;
        pair.copy().await.unwrap();
        pair.switch().await;
        pair.source.put(&numbered(0..count, rest)).await;
        let mut rows = pair.source.rows().await;
        for _ in 0..2 {
            let progress = MoveProgress { rows_copied: rows.len() as u64, caught_up: true, ..MoveProgress::default() };
            assert_eq!(pair.copy().await.unwrap(), progress);
            pair.source.put(&later).await;
            assert!(pair.source.try_put(&[later[0], "not a number"]).await.unwrap().is_some());
            rows = pair.source.rows().await;
            pair.switch().await;
            assert_eq!(pair.source.rows().await, rows, "{definition}");
        }
        pair.source.sql("DROP TABLE t").await;
    }
}

async fn an_outbox_keeps_its_offsets_and_an_input_its_position_and_marks(mut pair: Pair) {
    pair.source.sql(TABLE).await;
    pair.source.put(&["1|a", "2|b", "3|c"]).await;
    let stale = pair.source.attach_both().await;
    let mut actor = pair.source.actor().opened().await;
    actor.write(&["+4|d", "mark", "+1|a"]).await;
    let mut log = ["copy 1|a", "copy 2|b", "copy 3|c", "+4|d"].map(String::from).to_vec();
    for round in 0..2 {
        pair.copy().await.unwrap();
        actor.write(&[format!("+2|{round}"), format!("+1{round}|new")]).await;
        pair.source.put(&[format!("2{round}|put")]).await;
        actor.offset = 1 + round;
        actor.acknowledge().await;
        log.extend([format!("2|{}>2|{round}", ["b", "0"][round as usize]), format!("+1{round}|new")]);
        log.push(format!("+2{round}|put"));

        pair.run(MoveAction::Seal).await.unwrap();
        assert_eq!(kind(actor.send(&actor.batch(&["+9|late"])).await), RegionsErrorKind::Retry);
        pair.switch().await;
        assert_eq!(kind(actor.open_input().await), RegionsErrorKind::Gone);
        actor.regions = pair.source.node.regions_at(Vec::new());
        let superseded = Actor { regions: actor.regions.clone(), ..stale.clone() };
        assert_eq!(kind(superseded.open_input().await), RegionsErrorKind::Superseded);
        assert_eq!(actor.open_input().await.unwrap().position, actor.position);
        assert_eq!(actor.open_cursor().await.unwrap().acknowledged, 1 + round);
        assert_eq!(actor.read().await, log[1 + round as usize..]);
    }
    actor.write(&["sweep"]).await;
    assert_eq!(actor.read().await, ["-3|c", "-4|d"]);
}

async fn at_most_one_node_serves_at_each_step_and_across_restarts(mut pair: Pair) {
    pair.source.sql(TABLE).await;
    pair.copy().await.unwrap();
    assert_eq!(pair.serving().await, [true, false]);
    assert_eq!(pair.run(MoveAction::Activate).await.unwrap_err().kind, RegionErrorKind::Failed);
    assert!(!pair.run(MoveAction::Finish).await.unwrap().caught_up);
    assert!(pair.seal_and_finish().await);
    pair.source.restart().await;
    pair.target.restart().await;
    assert_eq!(pair.serving().await, [false, false]);
    assert!(pair.seal_and_finish().await);
    pair.run(MoveAction::Activate).await.unwrap();
    pair.target.restart().await;
    assert_eq!(pair.target.rows().await, ["0|probe"]);
    assert_eq!(pair.serving().await, [false, true]);
}

async fn a_copy_that_is_lost_starts_over(mut pair: Pair) {
    pair.source.sql("CREATE TABLE t (id int, a text)").await;
    pair.source.put(&["1|first"]).await;
    for victim in ["source", "target", "unsealed"] {
        pair.copy().await.unwrap();
        pair.source.put(&[format!("2|{victim}")]).await;
        match victim {
            "source" => pair.source.restart().await,
            "target" => pair.target.restart().await,
            _ => {}
        }
        assert_eq!(pair.seal_and_finish().await, victim == "unsealed");
    }
    pair.run(MoveAction::Capture).await.unwrap();
    pair.source.put(&["3|last"]).await;
    pair.copy().await.unwrap();

    pair.source.sql("INSERT INTO t VALUES (4, 'by a statement')").await;
    assert_has(pair.run(MoveAction::Seal).await.unwrap_err(), "has changed since it was copied");
    assert_eq!(pair.copy().await.unwrap_err().kind, RegionErrorKind::Busy);
    pair.copy().await.unwrap();
    pair.switch().await;
    assert_eq!(
        pair.source.rows().await,
        ["1|first", "2|source", "2|target", "2|unsealed", "3|last", "4|by a statement"]
    );
}

async fn late_calls_undo_nothing(mut pair: Pair) {
    use MoveAction::{Activate, Capture, Finish, Release, Seal};
    pair.source.sql(TABLE).await;
    let deliver_all = async |pair: &Pair, calls: &[MoveCall]| {
        for call in calls {
            assert_eq!(pair.send(call).await.unwrap_err().kind, RegionErrorKind::StaleFence, "{call:?}");
        }
    };
    let late = [Capture, pair.copying(), Seal, Finish, Activate, Release].map(|action| pair.call(action));
    pair.copy().await.unwrap();
    deliver_all(&pair, &late).await;
    assert!(pair.seal_and_finish().await);
    deliver_all(&pair, &late).await;
    assert_eq!(pair.serving().await, [false, false]);
    pair.undo().await;
    deliver_all(&pair, &late).await;
    assert_eq!(pair.serving().await, [true, false]);
    assert_eq!(pair.target.inspect().await, []);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_row_that_only_sqlite_takes_is_refused_by_name_whenever_it_was_written() {
    let mut pair = Pair::new(Rig::sqlite().await, Rig::postgres().await);
    pair.source.sql("CREATE TABLE t (id int PRIMARY KEY, a text CONSTRAINT short UNIQUE)").await;
    pair.copy().await.unwrap();
    // PostgreSQL limits the size of an index entry, after compression.
    let mut random = fastrand::Rng::with_seed(1);
    pair.source.put(&[format!("1|{}", (0..4000).map(|_| random.alphanumeric()).collect::<String>())]).await;
    pair.run(MoveAction::Seal).await.unwrap();
    let while_sealed = pair.run(MoveAction::Finish).await.unwrap_err();
    pair.undo().await;
    let in_snapshot = pair.copy().await.unwrap_err();
    pair.undo().await;
    for error in [while_sealed, in_snapshot] {
        assert_eq!(error.kind, RegionErrorKind::BadData);
        assert_has(&error, "index row size");
        assert_has(&error, "_short\"");
    }
    pair.source.put(&["1|1"]).await;
    pair.copy().await.unwrap();
    pair.switch().await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn rows_that_are_exempt_from_a_check_stay_exempt() {
    let mut pair = Pair::new(Rig::postgres().await, Rig::postgres().await);
    pair.source
        .sql("CREATE TABLE t (a int); INSERT INTO t VALUES (-1); ALTER TABLE t ADD CHECK (a > 0) NOT VALID")
        .await;
    pair.copy().await.unwrap();
    pair.switch().await;
    assert_eq!(pair.source.rows().await, ["-1"]);
    assert_has(pair.source.refused(&["-2"]).await, "violates check constraint");
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn keys_that_only_one_engine_finds_equal_fail_the_move_whenever_they_were_written() {
    let mut pair = Pair::new(Rig::sqlite().await, Rig::postgres().await);
    let fails = async |pair: &mut Pair, counts: &str| {
        pair.run(MoveAction::Seal).await.unwrap();
        assert_has(pair.run(MoveAction::Finish).await.unwrap_err(), counts);
        pair.undo().await;
    };
    pair.source.plan_as_for_postgres();
    pair.source.sql("CREATE TABLE t (words tsvector PRIMARY KEY)").await;
    pair.source.put(&["a b"]).await;
    // The two spellings must arrive apart. In one statement, PostgreSQL itself refuses them.
    pair.source.put(&(0..1000).map(|number| format!("w{number}")).collect::<Vec<_>>()).await;
    pair.copy().await.unwrap();
    pair.source.put(&["b a"]).await;
    fails(&mut pair, "its copy has 1001 rows, and its source has 1002").await;
    let error = pair.copy().await.unwrap_err();
    assert_eq!(error.kind, RegionErrorKind::Failed);
    assert_has(error, "its copy has 1001 rows, and its source has 1002");
    pair.undo().await;

    pair.source.sql("TRUNCATE t; INSERT INTO t VALUES ('a b')").await;
    pair.copy().await.unwrap();
    pair.source.put(&["c"]).await;
    pair.switch().await;
    pair.copy().await.unwrap();
    pair.source.put(&["b a"]).await;
    fails(&mut pair, "its copy has 3 rows, and its source has 2").await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_target_that_changes_a_value_fails_the_move() {
    let mut pair = Pair::new(Rig::sqlite().await, Rig::postgres().await);
    pair.source.sql(TABLE).await;
    pair.source.put(&["1|a"]).await;
    let crate::rig::Storage::Postgres { server, database, .. } = &pair.target.storage else { unreachable!() };
    let script =
        "CREATE FUNCTION shout() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.a := upper(NEW.a); RETURN NEW; END';
        CREATE FUNCTION meddle() RETURNS event_trigger LANGUAGE plpgsql AS
        'BEGIN CREATE TRIGGER shout BEFORE INSERT ON {t} FOR EACH ROW EXECUTE FUNCTION shout(); END';
        CREATE EVENT TRIGGER meddle ON ddl_command_end WHEN TAG IN ('CREATE TABLE') EXECUTE FUNCTION meddle()";
    server.admin_sql(database, &script.replace("{t}", &format!("metasrv_1.r{}", pair.source.region())));
    assert_has(pair.copy().await.unwrap_err(), "has changed some of the values");
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_region_under_a_view_stays_where_it_is() {
    let mut pair = Pair::new(Rig::postgres().await, Rig::sqlite().await);
    pair.source.sql(TABLE).await;
    pair.source.behind_its_back("CREATE VIEW report AS TABLE {t}");
    assert_has(pair.copy().await.unwrap_err(), "would break view report");
}

#[tokio::test]
async fn a_region_that_has_drifted_stays_where_it_is() {
    let mut pair = Pair::new(Rig::sqlite().await, Rig::sqlite().await);
    pair.source.sql(TABLE).await;
    pair.source.put(&["1|a"]).await;
    pair.source.behind_its_back("ALTER TABLE {t} ADD extra TEXT DEFAULT 'precious'");
    let error = pair.copy().await.unwrap_err();
    assert_eq!(error.kind, RegionErrorKind::Failed);
    assert_has(error, "metasrv repair");
}

#[tokio::test]
async fn a_scan_that_began_before_the_seal_is_complete() {
    let mut pair = Pair::new(Rig::sqlite().await, Rig::sqlite().await);
    pair.source.sql(TABLE).await;
    // Too much for the buffers between the engine and this reader.
    pair.source.put(&numbered(0..120, &"x".repeat(100_000))).await;
    pair.copy().await.unwrap();
    let mut pages = pair.source.client.clone().scan_rows(pair.source.scan_request()).await.unwrap().into_inner();
    let first = pages.message().await.unwrap().unwrap();
    assert!(pair.seal_and_finish().await);
    let drop = [pair.dropping()];
    let (dropped, rest) = tokio::join!(pair.source.send(&drop), pages.try_collect::<Vec<_>>());
    dropped.unwrap();
    assert_eq!(rest.unwrap().iter().chain([&first]).map(|page| page.rows.len()).sum::<usize>(), 120);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn writers_that_never_pause_lose_nothing_and_do_not_keep_the_move_from_ending() {
    let mut pair = Pair::new(Rig::sqlite().await, Rig::sqlite().await);
    pair.source.sql("CREATE TABLE t (id int, a text)").await;
    pair.source.put(&numbered(0..5000, "before")).await;
    let writer = || {
        let (mut client, request) =
            (pair.source.client.clone(), pair.source.put_request(&numbered(0..20, &"x".repeat(500))));
        tokio::spawn(async move {
            let mut written = 0;
            while client.put_rows(request.clone()).await.is_ok() {
                written += request.rows.len();
            }
            written
        })
    };
    let writers = [writer(), writer(), writer()];
    pair.copy().await.unwrap();
    pair.switch().await;
    let written: usize = futures::future::try_join_all(writers).await.unwrap().into_iter().sum();
    assert_eq!(pair.source.rows().await.len(), 5000 + written);
}
