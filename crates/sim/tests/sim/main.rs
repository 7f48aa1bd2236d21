//! Seeded simulations, and scripted scenarios on the same simulated cluster.

mod drain;
mod every_step;
mod jobs;
mod large;
mod leadership;
mod moves;
mod rescue;
mod runner;
mod schemas;
mod seeds;
mod storage;
mod transactions;

use metasrv_procedure::ProcedureInfo;
use metasrv_types::NodeId;

// The system's allocator would take a quarter of the time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const NODE_1: NodeId = NodeId(1);
const NODE_2: NodeId = NodeId(2);
const NODE_3: NodeId = NodeId(3);
/// A table with one region on each node.
const CREATE_T: &str = "CREATE TABLE t (id int PRIMARY KEY, a int) PARTITION BY HASH (id) PARTITIONS 3";
const ADD_COLUMN: &str = "ALTER TABLE t ADD b int";

#[track_caller]
fn assert_error_names(info: &ProcedureInfo, parts: &[&str]) {
    let error = info.error.as_deref().unwrap_or_default();
    assert!(parts.iter().all(|part| error.contains(part)), "{error:?} should name {parts:?}");
}

/// Whether to run the big versions.
fn long() -> bool {
    std::env::var("METASRV_TEST_LONG").is_ok_and(|value| value == "1")
}
