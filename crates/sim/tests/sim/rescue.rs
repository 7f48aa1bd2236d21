//! Every stuck state, and the way out of it.

use std::time::Duration;

use metasrv_catalog::region::RegionErrorKind;
use metasrv_ddl::FindingKind;
use metasrv_kv::WriteBatch;
use metasrv_kv::testing::Fault;
use metasrv_procedure::{Cancellation, State};
use metasrv_sim::{Ask, Cluster, Effect, Mishap, Refusal};

use crate::{ADD_COLUMN, CREATE_T, NODE_1, NODE_2, NODE_3, assert_error_names};

/// Abandons the statement while one of its calls has `fault`.
async fn abandon_at(cluster: &Cluster, sql: &str, effect: Effect, fault: Fault) {
    cluster.set_trap(Some(effect), 0, Mishap::Network(fault));
    let id = cluster.submit(sql).await;
    cluster.until_trap_springs().await;
    cluster.abandon(id).await;
    assert_eq!(cluster.leader().await.procedures().poisons().unwrap()[0].procedure_id, id);
}

async fn findings(cluster: &Cluster) -> Vec<FindingKind> {
    cluster.leader().await.verify().await.unwrap().iter().map(|finding| finding.kind).collect()
}

#[tokio::test(start_paused = true)]
async fn one_region_of_eight_that_fails_poisons_the_table_and_one_repair_converges() {
    let cluster = Cluster::start().await;
    cluster.done("CREATE TABLE t (id int PRIMARY KEY) PARTITION BY HASH (id) PARTITIONS 8").await;
    let route = cluster.table("t").await.unwrap().routes[5];
    cluster.set_refusal(route.node, Some(Refusal { region: Some(route.region), ..Refusal::of(Effect::Apply) }));
    let alter = cluster.run(ADD_COLUMN).await;
    assert_eq!(alter.state, State::Poisoned);

    cluster.fail_over().await;
    let next = cluster.run("ALTER TABLE t ADD c int").await;
    assert_eq!(next.state, State::Failed);
    let region = format!("region {} ", route.region);
    assert_error_names(&next, &[&alter.id.to_string(), &region, "metasrv repair default.public.t"]);
    assert_eq!(cluster.run(Ask::repair("t")).await.state, State::Poisoned);

    cluster.set_refusal(route.node, None);
    cluster.done(Ask::repair("t")).await;
    assert!(cluster.table("t").await.unwrap().column("b").is_some());
    cluster.assert_clean().await;
    cluster.done("ALTER TABLE t ADD c int").await;
}

#[tokio::test(start_paused = true)]
async fn a_bad_row_names_its_region_and_poisons_nothing() {
    let cluster = Cluster::start().await;
    cluster.done(CREATE_T).await;
    let route = cluster.table("t").await.unwrap().routes[1];
    cluster.set_refusal(route.node, Some(Refusal { kind: RegionErrorKind::BadData, ..Refusal::of(Effect::Prepare) }));
    let alter = cluster.run("ALTER TABLE t ALTER a SET NOT NULL").await;
    assert_eq!(alter.state, State::RolledBack);
    assert_error_names(&alter, &[&format!("region {} ", route.region)]);
    cluster.assert_clean().await;
}

#[tokio::test(start_paused = true)]
async fn an_undo_that_is_refused_for_good_stops_visibly_and_the_table_can_still_be_dropped() {
    let cluster = Cluster::start().await;
    cluster.done(CREATE_T).await;
    cluster.set_refusal(NODE_1, Some(Refusal::of(Effect::Undo)));
    cluster.set_refusal(NODE_2, Some(Refusal::of(Effect::Prepare)));
    let id = cluster.submit(ADD_COLUMN).await;
    assert_error_names(&*cluster.until_state(id, State::Paused).await, &["the rollback failed", "node 1"]);

    cluster.abandon(id).await;
    assert_eq!(cluster.run("TRUNCATE t").await.state, State::Failed);
    cluster.done("DROP TABLE t").await;
    cluster.assert_clean().await;
}

#[tokio::test(start_paused = true)]
async fn an_undo_on_a_node_that_never_returns_stops_visibly_and_the_table_can_still_be_dropped() {
    let cluster = Cluster::start().await;
    cluster.done(CREATE_T).await;
    cluster.set_up(NODE_2, false);
    let id = cluster.submit(ADD_COLUMN).await;
    assert_eq!(cluster.leader().await.procedures().cancel(id, "test").await.unwrap(), Cancellation::WillUndo);
    let paused = cluster.until_state(id, State::Paused).await;
    assert!(paused.undoing);
    assert_error_names(&paused, &["node 2"]);

    cluster.abandon(id).await;
    let drop = cluster.submit("DROP TABLE t").await;
    cluster.until_state(drop, State::Paused).await;
    assert!(cluster.table("t").await.is_none());
    cluster.done(Ask::RemoveNodeLosingData(NODE_2)).await;
    assert_eq!(cluster.wait(drop).await.state, State::Done);
    cluster.assert_clean().await;
}

#[tokio::test(start_paused = true)]
async fn repair_removes_what_an_abandoned_create_left() {
    let cluster = Cluster::start().await;
    abandon_at(&cluster, CREATE_T, Effect::Create, Fault::HangAfter).await;
    assert_eq!(findings(&cluster).await, [FindingKind::Orphan; 3]);
    assert_error_names(&*cluster.run(CREATE_T).await, &["abandoned", "metasrv repair"]);

    cluster.done(Ask::repair("t")).await;
    cluster.assert_clean().await;
    cluster.done(CREATE_T).await;
}

#[tokio::test(start_paused = true)]
async fn repair_finishes_an_abandoned_drop() {
    let cluster = Cluster::start().await;
    cluster.done(CREATE_T).await;
    abandon_at(&cluster, "DROP TABLE t", Effect::Drop, Fault::HangBefore).await;
    assert_eq!(findings(&cluster).await, [FindingKind::Orphan]);

    cluster.done(Ask::repair("t")).await;
    assert!(cluster.table("t").await.is_none());
    cluster.assert_clean().await;
}

#[tokio::test(start_paused = true)]
async fn repair_undoes_or_finishes_an_abandoned_alter_by_its_point_of_no_return() {
    for (effect, is_finished) in [(Effect::Prepare, false), (Effect::Apply, true)] {
        let cluster = Cluster::start().await;
        cluster.done(CREATE_T).await;
        abandon_at(&cluster, ADD_COLUMN, effect, Fault::HangBefore).await;

        cluster.done(Ask::repair("t")).await;
        assert_eq!(cluster.table("t").await.unwrap().column("b").is_some(), is_finished);
        cluster.assert_clean().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_prepare_that_arrives_during_a_repair_leaves_no_mark() {
    let cluster = Cluster::start().await;
    cluster.done("CREATE TABLE t (id int)").await;
    abandon_at(&cluster, ADD_COLUMN, Effect::Prepare, Fault::DelayRequest(Duration::from_secs(1))).await;
    cluster.set_trap(Some(Effect::Mend), 0, Mishap::Network(Fault::DelayRequest(Duration::from_secs(2))));
    cluster.done(Ask::repair("t")).await;
    cluster.assert_clean().await;
}

#[tokio::test(start_paused = true)]
async fn a_create_that_arrives_after_its_poison_was_cleared_makes_no_region() {
    let cluster = Cluster::start().await;
    abandon_at(&cluster, "CREATE TABLE t (id int)", Effect::Create, Fault::DelayRequest(Duration::from_secs(2))).await;
    cluster.done(Ask::clear_poison("t", false)).await;
    cluster.assert_clean().await;
}

#[tokio::test(start_paused = true)]
async fn a_file_that_is_abandoned_on_a_poisoned_name_leaves_no_region() {
    let cluster = Cluster::start().await;
    cluster.done("CREATE TABLE t (id int)").await;
    abandon_at(&cluster, ADD_COLUMN, Effect::Prepare, Fault::DelayRequest(Duration::from_secs(1))).await;
    cluster.set_trap(Some(Effect::Create), 0, Mishap::Network(Fault::DelayRequest(Duration::from_secs(1))));
    let id =
        cluster.submit("DROP TABLE t; CREATE TABLE t (id int PRIMARY KEY) PARTITION BY HASH (id) PARTITIONS 3").await;
    cluster.until_trap_springs().await;
    cluster.abandon(id).await;
    cluster.done(Ask::repair("t")).await;
    cluster.assert_clean().await;
}

#[tokio::test(start_paused = true)]
async fn a_poison_clears_without_force_only_if_the_regions_match_the_catalog() {
    let cluster = Cluster::start().await;
    cluster.done("CREATE TABLE t (id int)").await;
    abandon_at(&cluster, ADD_COLUMN, Effect::Prepare, Fault::HangBefore).await;
    cluster.done(Ask::clear_poison("table/default.public.t", false)).await;
    assert_error_names(&*cluster.run(Ask::clear_poison("t", false)).await, &["not poisoned"]);

    abandon_at(&cluster, ADD_COLUMN, Effect::Prepare, Fault::HangAfter).await;
    let refused = cluster.run(Ask::clear_poison("t", false)).await;
    assert_eq!(refused.state, State::Failed);
    assert_error_names(&refused, &["never finished", "metasrv repair", "--force"]);

    let forced = cluster.done(Ask::clear_poison("t", true)).await;
    assert!(forced.warnings[0].contains("cleared by force"), "{:?}", forced.warnings);
    assert_eq!(findings(&cluster).await, [FindingKind::Drifted]);
    cluster.done(ADD_COLUMN).await;
    cluster.assert_clean().await;
}

#[tokio::test(start_paused = true)]
async fn a_poison_clears_by_force_although_a_node_is_down() {
    let cluster = Cluster::start().await;
    cluster.done("CREATE TABLE t (id int)").await;
    abandon_at(&cluster, ADD_COLUMN, Effect::Prepare, Fault::HangBefore).await;
    cluster.set_up(NODE_1, false);
    assert_error_names(&*cluster.run(Ask::clear_poison("t", false)).await, &["node 1", "--force"]);
    cluster.done(Ask::clear_poison("t", true)).await;
    cluster.set_up(NODE_1, true);
    cluster.assert_clean().await;
}

#[tokio::test(start_paused = true)]
async fn only_a_stopped_node_can_be_removed_and_repair_restores_its_regions_empty() {
    let cluster = Cluster::start().await;
    cluster.done(CREATE_T).await;
    assert_error_names(&*cluster.run(Ask::RemoveNodeLosingData(NODE_3)).await, &["is alive", "node drain 3"]);

    cluster.set_up(NODE_3, false);
    assert_error_names(&*cluster.run(Ask::RemoveNode(NODE_3)).await, &["Start it again", "--lose-data"]);
    let removal = cluster.done(Ask::RemoveNodeLosingData(NODE_3)).await;
    assert_eq!(removal.output["lost_regions"], 1);
    assert_eq!(cluster.fail_over().await.nodes().unwrap().len(), 2);
    assert_eq!(findings(&cluster).await, [FindingKind::Missing]);
    assert_error_names(&*cluster.run(ADD_COLUMN).await, &["node 3 was removed"]);

    cluster.replace_node(NODE_3).await;
    let repair = cluster.done(Ask::repair("t")).await;
    assert!(repair.warnings[0].contains("is now empty"), "{:?}", repair.warnings);
    cluster.assert_clean().await;
}

#[tokio::test(start_paused = true)]
async fn a_file_queues_behind_an_alter_that_is_still_applying() {
    let cluster = Cluster::start().await;
    cluster.done(CREATE_T).await;
    cluster.set_trap(Some(Effect::Apply), 0, Mishap::Network(Fault::DelayReply(Duration::from_secs(1))));
    cluster.submit(ADD_COLUMN).await;
    cluster.until_trap_springs().await;
    cluster.done("COMMENT ON TABLE t IS 'one'; COMMENT ON TABLE t IS 'two'").await;
}

#[tokio::test(start_paused = true)]
async fn a_poison_whose_detail_cannot_be_read_is_not_repaired_and_its_table_can_still_be_dropped() {
    let cluster = Cluster::start().await;
    cluster.done(CREATE_T).await;
    abandon_at(&cluster, ADD_COLUMN, Effect::Apply, Fault::HangBefore).await;
    let term = cluster.leader().await.term().clone();
    let (key, value) = term.scan("procedure/poison/").await.unwrap().remove(0);
    let mut batch = WriteBatch::new();
    batch.put(key, str::from_utf8(&value).unwrap().replace(r#""regions":["#, r#""regions":[7,"#));
    term.commit(batch).await.unwrap();
    cluster.fail_over().await;

    for ask in [Ask::repair("t"), Ask::clear_poison("t", false)] {
        assert_error_names(&*cluster.run(ask).await, &["cannot tell what procedure", "--force"]);
    }
    cluster.done("DROP TABLE t").await;
    cluster.assert_clean().await;
}

#[tokio::test(start_paused = true)]
async fn repair_finishes_a_committed_change_whose_poison_was_cleared_by_force() {
    let cluster = Cluster::start().await;
    cluster.done(CREATE_T).await;
    abandon_at(&cluster, ADD_COLUMN, Effect::Apply, Fault::HangBefore).await;
    cluster.done(Ask::clear_poison("t", true)).await;
    cluster.done(Ask::repair("t")).await;
    cluster.assert_clean().await;
}

#[tokio::test(start_paused = true)]
async fn a_short_insert_that_would_fill_memory_is_refused() {
    let cluster = Cluster::start().await;
    cluster.done("CREATE TABLE wide (c char(10485760))").await;
    let refused = cluster.run(format!("INSERT INTO wide VALUES {}", ["('')"; 2_000].join(", ")).as_str()).await;
    assert_eq!(refused.state, State::Failed);
    assert!(refused.error.as_ref().unwrap().contains("passes 24 MiB at row 3"), "{refused:?}");
}
