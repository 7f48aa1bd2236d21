//! The last act of a seed: some storage goes back in time, or gets a twin, and an operator follows the runbook.
//!
//! It comes after the storm, since the model of the storm loses no change. Leaders still crash, and the store still
//! loses calls.

use std::collections::BTreeSet;
use std::time::Duration;

use metasrv_catalog::Route;
use metasrv_ddl::{Finding, FindingKind};
use metasrv_procedure::State;
use metasrv_types::QualifiedName;
use tokio::time::sleep;

use crate::simulation::LONGEST_DELAY;
use crate::world::{Counter, Weather};
use crate::{Ask, Cluster, check};

const DATABASE: &str = "storage";
const TABLE: &str = "storage.public.t";
const TRUNCATE: &str = "TRUNCATE t";
const CHANGES: [&str; 5] =
    ["ALTER TABLE t ADD b int", "UPDATE t SET a = 1", TRUNCATE, "CREATE INDEX ON t (a)", "ALTER TABLE t DROP z"];
/// In this time the leader has stored how far each node has come.
const MARKS_STORED: Duration = Duration::from_secs(3);

type Outcome = Result<(), String>;

pub(crate) async fn befall(cluster: &Cluster) -> Outcome {
    for node in cluster.drained().await {
        cluster.done(Ask::Undrain(node)).await;
    }
    cluster.done(format!("CREATE DATABASE {DATABASE}").as_str()).await;
    let table = "CREATE TABLE t (id int PRIMARY KEY, a int, z int) PARTITION BY HASH (id) PARTITIONS 3";
    sql(cluster, &format!("{table}; CREATE SEQUENCE s")).await;
    sql(cluster, "INSERT INTO t (id) VALUES (1), (2), (3), (4), (5), (6)").await;
    let route = cluster.table(TABLE).await.expect("it was created").routes[0];
    let fault = cluster.world.lock().random.u32(..4);
    let (name, outcome) = match fault {
        0 => ("store put back", store_goes_back(cluster).await),
        1 => ("node put back", node_goes_back(cluster, route).await),
        2 => ("region put back", region_goes_back(cluster, route).await),
        _ => ("twin", twin_starts(cluster, route).await),
    };
    cluster.world.lock().journal.count(name);
    outcome.map_err(|failure| format!("{name}: {failure}"))?;
    calm(cluster).await;
    expect_findings(cluster, &[]).await?;
    cluster.until_jobs_run().await;
    check::at_rest(cluster).await;
    Ok(())
}

async fn store_goes_back(cluster: &Cluster) -> Outcome {
    take_values(cluster).await?;
    let copy = cluster.copy_store().await;
    take_values(cluster).await?;
    change_table(cluster).await;
    sql(cluster, "CREATE TABLE lost (id int)").await;
    let (lost, keys) = (cluster.table("storage.public.lost").await.expect("it was created"), cluster.keys(TABLE).await);
    cluster.put_back_store(copy).await;
    storm(cluster);
    let is_restored = async || take_values(cluster).await.ok();
    cluster.until("the sequence to serve", is_restored).await;
    sql(cluster, "CREATE TABLE later (id int)").await;
    let later = cluster.table("storage.public.later").await.expect("it was created");
    require(later.id > lost.id && later.routes[0].region > lost.routes[0].region, "an id was served twice")?;

    calm(cluster).await;
    expect_findings(cluster, &[FindingKind::StoreBehind, FindingKind::Orphan, FindingKind::Drifted]).await?;
    cluster.done(Ask::Adopt(name(TABLE))).await;
    cluster.done(Ask::DropRegions(vec![lost.routes[0].region])).await;
    for job in cluster.catalog().await.jobs().filter(|job| job.actor().is_some()) {
        cluster.done(Ask::ResumeJob(job.name.clone())).await;
    }
    expect_findings(cluster, &[FindingKind::StoreBehind]).await?;
    cluster.done(Ask::Accept(None)).await;
    require(cluster.keys(TABLE).await == keys, "rows were lost")
}

async fn node_goes_back(cluster: &Cluster, Route { node, .. }: Route) -> Outcome {
    let copy = cluster.copy_node(node);
    let is_truncated = change_table(cluster).await;
    if cluster.world.lock().random.bool() {
        cluster.restart_node(node).await;
    }
    let keys: Vec<_> = (10..30).map(|key| format!("({key})")).collect();
    sql(cluster, &format!("INSERT INTO t (id) VALUES {}", keys.join(", "))).await;
    sleep(MARKS_STORED).await;
    let (later, mut keys) = (cluster.copy_node(node), cluster.keys(TABLE).await);
    for route in cluster.table(TABLE).await.expect("it exists").routes.iter().filter(|route| route.node == node) {
        let was_copied = |key: &i64| !is_truncated && copy.rows.get(&route.region).is_some_and(|it| it.contains(key));
        keys.retain(|key| was_copied(key) || !later.rows[&route.region].contains(key));
    }
    cluster.put_back_node(&copy);
    storm(cluster);
    cluster.until_kept_out(node).await;
    expect_findings(cluster, &[FindingKind::NodeBehind]).await?;
    cluster.done(Ask::Accept(Some(node))).await;
    cluster.restart_node(node).await;
    expect_findings(cluster, &[FindingKind::Outdated]).await?;
    cluster.done(Ask::repair(TABLE)).await;
    require(cluster.keys(TABLE).await == keys, "the rows are not those that were left")
}

async fn region_goes_back(cluster: &Cluster, Route { region, node }: Route) -> Outcome {
    let copy = cluster.copy_node(node);
    change_table(cluster).await;
    let keys = cluster.keys(TABLE).await;
    cluster.put_back_region(&copy, region);
    storm(cluster);
    expect_findings(cluster, &[FindingKind::Damaged]).await?;
    cluster.done(Ask::repair(TABLE)).await;
    require(cluster.keys(TABLE).await == keys, "the region did not come level")
}

async fn twin_starts(cluster: &Cluster, Route { node, .. }: Route) -> Outcome {
    let copy = cluster.copy_node(node);
    if cluster.world.lock().random.bool() {
        cluster.restart_node(node).await;
    }
    storm(cluster);
    require(cluster.start_twin(&copy).await.is_err(), "it was let in")?;
    require(cluster.nodes().await.iter().all(|node| node.address != "twin"), "it took the node's place")
}

/// Makes at least one change, and returns whether the table was truncated.
async fn change_table(cluster: &Cluster) -> bool {
    let mut changes = CHANGES.to_vec();
    cluster.world.lock().random.shuffle(&mut changes);
    changes.truncate(cluster.world.lock().random.usize(1..=CHANGES.len()));
    for change in &changes {
        sql(cluster, change).await;
    }
    changes.contains(&TRUNCATE)
}

async fn take_values(cluster: &Cluster) -> Outcome {
    let sequence = name("storage.public.s");
    let values = cluster.ask(async |leader| leader.reserve_values(&sequence, 3).await).await;
    let (values, taker) = (values.map_err(|error| error.to_string())?, cluster.new_request_id());
    let counter = Counter::Sequence(cluster.catalog().await.sequence(&sequence).expect("it was created").id);
    values.into_iter().for_each(|value| cluster.world.lock().journal.serve(counter, value, &taker));
    Ok(())
}

async fn expect_findings(cluster: &Cluster, kinds: &[FindingKind]) -> Outcome {
    let findings = cluster.verify().await;
    let found: BTreeSet<_> = findings.iter().map(|finding: &Finding| finding.kind).collect();
    require(found == kinds.iter().copied().collect(), &format!("verify should find {kinds:?}, and finds {findings:?}"))
}

fn storm(cluster: &Cluster) {
    let state = &mut *cluster.world.lock();
    state.weather = Weather { datanode_faults: 0, freezes: 0, ..Weather::random(&mut state.random) };
}

async fn calm(cluster: &Cluster) {
    cluster.set_latency(0);
    sleep(LONGEST_DELAY).await;
}

/// In a storm, a new leader may have heard from no datanode yet.
async fn sql(cluster: &Cluster, text: &str) {
    let send = async || {
        let info = cluster.run(Ask::Sql { database: DATABASE.into(), text: text.into() }).await;
        Some(info).filter(|info| !info.error.as_ref().is_some_and(|error| error.contains("no datanode")))
    };
    let info = cluster.until("a datanode", send).await;
    assert_eq!(info.state, State::Done, "{text}: {:?}", info.error);
}

fn name(text: &str) -> QualifiedName {
    text.parse().expect("the name is valid")
}

fn require(holds: bool, failure: &str) -> Outcome {
    if holds { Ok(()) } else { Err(failure.to_owned()) }
}
