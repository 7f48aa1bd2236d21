//! The seeded simulation, and the proof that it replays and that its checks can fail.

use metasrv_sim::Sabotage;

use crate::runner::{Scenario, chosen_seeds, number_in, run, run_all, run_on_fleet};

/// What the default seeds must reach, or the workload has gone soft.
const REACHED: &[&str] = &[
    "AlterEnum done",
    "AlterSequence done",
    "AlterTable abandoned",
    "AlterTable done",
    "AlterTable poisoned",
    "AlterTable rolled_back",
    "ClearPoison failed",
    "Comment done",
    "CreateDatabase done",
    "CreateEnum done",
    "CreateIndex done",
    "CreateSchema done",
    "CreateSequence done",
    "CreateStreamJob done",
    "CreateTable abandoned",
    "CreateTable done",
    "CreateTable rolled_back",
    "DrainNode done",
    "DrainNode partial",
    "DropDatabase done",
    "DropEnum done",
    "DropIndex done",
    "DropSchema done",
    "DropSequence done",
    "DropSink done",
    "DropTable abandoned",
    "DropTable done",
    "Insert done",
    "MigrateRegion abandoned",
    "MigrateRegion done",
    "MigrateRegion rolled_back",
    "PurgeTable done",
    "Rebalance done",
    "RecoverJob done",
    "RemoveNode done",
    "RenameIndex done",
    "Repair done",
    "RepartitionTable abandoned",
    "RepartitionTable done",
    "RepartitionTable rolled_back",
    "ReplaceStreamJob done",
    "ReplaceStreamJob rolled_back",
    "Script done",
    "Script partial",
    "Transaction abandoned",
    "Transaction done",
    "Transaction failed",
    "Transaction rolled_back",
    "Truncate done",
    "UndrainNode done",
    "UndropTable done",
    "Update done",
    "cancel TooLate",
    "cancel WillUndo",
    "commit fenced",
    "datanode BadData",
    "datanode StaleFence",
    "datanode StaleTerm",
    "datanode WrongNode",
    "node put back",
    "region put back",
    "store put back",
    "twin",
    "values reserved",
    "wrong suspicion",
];

#[test]
fn every_seed_passes() {
    assert_pass("every_seed_passes", run, 200, REACHED);
}

#[test]
fn every_seed_on_a_fleet_passes() {
    let states = ["done", "failed", "rolled_back", "partial", "abandoned"].map(|state| format!("FleetChange {state}"));
    assert_pass("every_seed_on_a_fleet_passes", run_on_fleet, 60, &states.each_ref().map(String::as_str));
}

fn assert_pass(test: &str, run: Scenario, quick_seeds: u64, reached: &[&str]) {
    if let Some(seed) = number_in("METASRV_SIM_SEED") {
        let report = run(seed, None, true);
        report.trace.iter().for_each(|line| println!("{line}"));
        return assert!(report.violations.is_empty(), "seed {seed}: {}", report.violations.join("\n"));
    }
    let seeds = chosen_seeds().unwrap_or(if crate::long() { 0..10_000 } else { 0..quick_seeds });
    let summary = run_all(run, seeds.clone());
    println!("seeds {seeds:?} reached {:#?}", summary.coverage);
    for (seed, violation) in summary.failures.iter().take(20) {
        println!("seed {seed}: {violation}");
        println!("  replay: METASRV_SIM_SEED={seed} cargo test -p metasrv-sim {test} -- --nocapture");
    }
    assert!(summary.failures.is_empty(), "these seeds fail: {:?}", summary.failures.keys());
    if chosen_seeds().is_none() {
        let missed: Vec<_> = reached.iter().filter(|what| !summary.coverage.contains_key(**what)).collect();
        assert!(missed.is_empty(), "no seed reached {missed:?}");
    }
}

#[test]
fn a_sequence_that_is_dropped_while_a_client_waits_for_it_serves_nothing() {
    for seed in [454, 4307] {
        assert_eq!(run(seed, None, false).violations, Vec::<String>::new(), "seed {seed}");
    }
}

#[test]
fn a_repartition_does_not_copy_what_an_abandoned_job_left_behind() {
    assert_eq!(run(8395, None, false).violations, Vec::<String>::new());
}

#[test]
fn a_shard_that_is_restored_during_a_change_is_brought_forward() {
    for seed in [294, 426, 495, 1780] {
        assert_eq!(run_on_fleet(seed, None, false).violations, Vec::<String>::new(), "seed {seed}");
    }
}

#[test]
fn a_seed_replays_to_an_identical_trace() {
    let mut traces = Vec::new();
    for seed in 0..4 {
        let trace = run(seed, None, true).trace;
        let again = std::thread::spawn(move || run(seed, None, true).trace).join().unwrap();
        assert!(trace.len() > 100 && !traces.contains(&trace), "seed {seed} did too little of its own");
        assert_eq!(trace.iter().zip(&again).find(|(first, second)| first != second), None, "seed {seed}");
        assert_eq!(trace.len(), again.len(), "seed {seed}");
        traces.push(trace);
    }
}

/// Finds a seed that passes as it is, and shows `symptom` under the sabotage. The search starts at `first`, which was
/// such a seed, since it may otherwise take minutes.
fn assert_caught(run: Scenario, sabotage: Sabotage, first: u64, symptom: &str) {
    let catch =
        |seed| Some((seed, run(seed, Some(sabotage), false).violations.into_iter().find(|it| it.contains(symptom))?));
    let (seed, violation) = chosen_seeds().unwrap_or(first..first + 2_000).find_map(catch).expect("some seed notices");
    println!("{sabotage:?} is caught by seed {seed}: {violation}");
    assert_eq!(run(seed, None, false).violations, Vec::<String>::new(), "seed {seed}");
}

#[test]
fn a_store_without_its_fence_is_caught() {
    assert_caught(run, Sabotage::NoStoreFence, 4, "stale term");
}

#[test]
fn datanodes_without_tombstones_are_caught() {
    assert_caught(run, Sabotage::NoTombstones, 76, "a late");
}

#[test]
fn a_leader_that_does_not_restore_locks_is_caught() {
    assert_caught(run, Sabotage::NoLockRestoration, 154, "overlapped");
}

#[test]
fn a_commit_that_leaves_out_one_edit_is_caught() {
    assert_caught(run, Sabotage::IncompleteCommit, 0, "version");
}

#[test]
fn a_site_without_its_fence_is_caught() {
    assert_caught(run_on_fleet, Sabotage::NoSiteFence, 0, "a late order");
}

#[test]
fn a_read_that_is_not_confirmed_is_caught() {
    assert_caught(run, Sabotage::NoConfirmation, 12, "a stale read");
}
