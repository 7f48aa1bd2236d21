//! What must hold once a cluster has healed. The store and the datanodes make their own checks as it runs.

mod drains;
mod history;
mod jobs;
mod leaks;
mod replay;

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use jobs::job_faults;
pub(crate) use leaks::at_rest;
use metasrv_catalog::Catalog;
use metasrv_ddl::{Leader, TYPE_PREFIX};
use metasrv_procedure::{Filter, ProcedureInfo};
use tokio::time::sleep;

use crate::Cluster;
use crate::workload::History;

/// The watcher may hang up several times in one burst of changes, for up to a second each.
const CATCH_UP_SECONDS: u64 = 30;

fn kind(info: &ProcedureInfo) -> &str {
    info.type_name.trim_start_matches(TYPE_PREFIX)
}

pub(crate) async fn everything(cluster: &Cluster, history: &RefCell<History>) {
    let cached = cluster.catalog().await;
    let ended = ended_in_order(&cluster.leader().await).await;
    at_rest(cluster).await;
    for _ in 0..CATCH_UP_SECONDS {
        sleep(Duration::from_secs(1)).await;
        if is_seen(&history.borrow(), &cached) {
            break;
        }
    }
    let (stored, contents, nodes) = (cluster.catalog().await, cluster.contents().await, cluster.nodes().await);

    let (history, journal) = (history.borrow(), &mut cluster.world.lock().journal);
    for info in &ended {
        journal.note(format_args!("{} {} ended {}: {:?}", info.id, info.summary, info.state, info.error));
        journal.count(format!("{} {}", kind(info), info.state));
    }
    history.cancels.iter().for_each(|(_, answer)| journal.count(format!("cancel {answer:?}")));
    let outcomes = [
        (cached == stored).then_some(()).ok_or_else(|| "the leader's cache differs from the store".to_owned()),
        is_seen(&history, &stored).then_some(()).ok_or_else(|| "the watcher's catalog differs".to_owned()),
        history::answers_hold(&history, &ended),
        history::ran_in_submission_order(&ended),
        drains::drained_nodes_are_empty(&nodes, &ended),
        replay::matches_model(&history, &ended, contents),
    ];
    outcomes.into_iter().filter_map(Result::err).for_each(|failure| journal.violation(failure));
}

/// For a watcher, what is dropped is gone.
fn is_seen(history: &History, catalog: &Catalog) -> bool {
    history.watched.0.objects().eq(catalog.objects().filter(|object| !object.is_dropped()))
}

async fn ended_in_order(leader: &Leader) -> Vec<Arc<ProcedureInfo>> {
    const CALM: &str = "a term lasts when nothing goes wrong";
    let mut newest = Filter::default();
    newest.limit = usize::MAX;
    let count = leader.procedures().list(&newest).await.expect(CALM).len();
    let mut watch = leader.procedures().watch(Some(0)).await.expect(CALM);
    let mut ended = Vec::new();
    while ended.len() < count {
        ended.push(watch.next().await.expect(CALM).procedure);
    }
    ended
}
