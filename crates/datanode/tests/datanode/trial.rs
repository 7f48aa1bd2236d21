//! What a node does before it has joined a cluster.

use std::sync::Arc;

use metasrv_catalog::region::RegionErrorKind::{StaleTerm, WrongNode};
use metasrv_catalog::region::{Fence, RegionAction, RegionCall, RegionSchema};
use metasrv_datanode::Datanode;
use metasrv_proto::limits::FIRST_TRIAL_REGION;
use metasrv_types::{NodeId, RegionId, TableId};

use crate::rig::{CLUSTER, Rig, Storage};

const NEW_NODE: NodeId = NodeId(2);

on_both_engines!(joining_forgets_the_regions_and_the_term_of_an_interrupted_test);

fn create(cluster_id: &str, term: u64) -> RegionCall {
    let fence = Fence { term, sequence: 1 };
    RegionCall {
        cluster_id: cluster_id.to_owned(),
        node: NEW_NODE,
        fence,
        floor: fence,
        change_id: String::new(),
        action: RegionAction::Create(Arc::new(RegionSchema::new(TableId(1), 1, Vec::new()))),
        regions: vec![RegionId(FIRST_TRIAL_REGION).into()],
        in_slices: false,
    }
}

async fn joining_forgets_the_regions_and_the_term_of_an_interrupted_test(rig: Rig) {
    let engine = if rig.is_sqlite() { &Storage::Sqlite(tempfile::tempdir().unwrap()) } else { &rig.storage };
    let node = Datanode::open(NEW_NODE, &engine.engine()).await.unwrap();
    node.execute(create("", 9)).await.unwrap().remove(0).result.unwrap();
    node.join(CLUSTER).await.unwrap();
    assert_eq!(node.inspect(CLUSTER, NEW_NODE, None).await, Ok(Vec::new()));
    assert_eq!(node.execute(create("", 9)).await.unwrap_err().kind, WrongNode);
    node.execute(create(CLUSTER, 2)).await.unwrap().remove(0).result.unwrap();
    node.close().await;

    let node = Datanode::open(NEW_NODE, &engine.engine()).await.unwrap();
    assert_eq!(node.execute(create(CLUSTER, 1)).await.unwrap_err().kind, StaleTerm);
    node.execute(create(CLUSTER, 2)).await.unwrap().remove(0).result.unwrap();
    node.close().await;
}
