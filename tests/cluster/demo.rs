//! `demo`.

use std::path::Path;

use metasrv_testing::{PATIENCE, Signal, until};

use crate::harness::{Outcome, Running, metasrv};

fn start(temporary: &Path, words: &[&str], stdin: &str) -> Running {
    let mut command = metasrv();
    command.arg("demo").args(words).env("TMPDIR", temporary).env("METASRV_ADVERTISE", "not for the demo");
    Running::start(command, stdin.as_bytes())
}

/// Every process that the demo named has ended. One that nobody has reaped yet is a zombie.
fn assert_no_process_is_left(outcome: &Outcome) {
    let pids: Vec<&str> =
        outcome.stdout.split("pid ").skip(1).filter_map(|rest| rest.split([' ', ')']).next()).collect();
    assert!(pids.len() >= 4, "{outcome}");
    for pid in pids {
        let pid = rustix::process::Pid::from_raw(pid.parse().unwrap()).unwrap();
        let is_zombie = || std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| stat.contains(") Z "));
        until(PATIENCE, || rustix::process::test_kill_process(pid).is_err() || is_zombie());
    }
}

#[test]
fn the_demo_is_killed_midway_recovers_and_leaves_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let outcome = start(folder.path(), &[], "").finish().expect(0);
    let outcome =
        outcome.prints("at step DatanodeCreateRegions").prints("step UpdateMetadata").prints("4 tables and 11 regions");
    assert_no_process_is_left(&outcome);
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn the_demo_takes_a_schema_of_the_users_own() {
    let folder = tempfile::tempdir().unwrap();
    let outcome = start(folder.path(), &["-f", "-"], "CREATE TABLE mine (id int)").finish().expect(0);
    outcome.prints("at step DatanodeCreateRegions").prints("1 table and 1 region");
    start(folder.path(), &["-f", "-"], "\nCREATE TABLE mine (id nope)").finish().expect(1).says("<stdin>:2:");
}

#[test]
fn an_interrupted_demo_leaves_no_process() {
    for signal in [Signal::INT, Signal::KILL] {
        let folder = tempfile::tempdir().unwrap();
        let mut demo = start(folder.path(), &[], "");
        demo.await_output("frozen");
        demo.signal(signal);
        assert_no_process_is_left(&demo.finish());
        assert!(signal == Signal::KILL || folder.path().read_dir().unwrap().count() == 0);
    }
}
