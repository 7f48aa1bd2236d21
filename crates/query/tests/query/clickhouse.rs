//! The pool and its processes, with shell scripts for workers so that they hang and crash on demand.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use metasrv_query::{ClickHouse, Pool, Terminal, Worker};
use metasrv_testing::{PATIENCE, until};
use serde_json::json;

use crate::{failure, finish, rows, start};

const ANSWER: &str = r#"printf '["n"]\n["UInt8"]\n[1]\n'"#;

/// Written by another process: a file that this one had open could be busy in a child of another test.
fn program(folder: &Path, name: &str, script: &str) -> PathBuf {
    let path = folder.join(name);
    let write = r#"printf '#!/bin/sh\n%s\n' "$1" >"$0" && chmod +x "$0""#;
    assert!(Command::new("sh").args(["-c", write]).arg(&path).arg(script).status().unwrap().success());
    path
}

fn engine(worker: &Worker, folder: &Path, pool: &str, timeout: Duration) -> ClickHouse {
    ClickHouse::new(worker.clone(), Pool::new(folder.join("pools"), pool, 1).unwrap(), timeout)
}

#[tokio::test]
async fn clickhouse_local_is_preferred_if_it_works() {
    let folder = tempfile::tempdir().unwrap();
    let find = || Worker::find(folder.path().as_os_str());
    assert!(find().await.unwrap_err().to_string().ends_with("Run: pip install chdb"));
    let chdb = program(folder.path(), "chdb", "exit 1");
    program(folder.path(), "clickhouse", "exit 1");
    assert_eq!(find().await.unwrap(), Worker::Chdb(chdb));

    program(folder.path(), "clickhouse", &format!("[ \"$1\" = local ] && {ANSWER}"));
    let engine = engine(&find().await.unwrap(), folder.path(), "pool", PATIENCE);
    let (frames, terminal) = finish(start(&engine, "SELECT 1", 9)).await;
    assert_eq!((&frames[0].rows, terminal), (&rows(json!([[1]])), Terminal::Complete));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_full_pool_makes_runs_wait_and_a_dropped_run_leaves_nothing() {
    let temporary = tempfile::tempdir().unwrap();
    let (folder, started) = (temporary.path(), temporary.path().join("started"));
    let script = format!("echo \"$$ $PWD\" >'{}'; exec sleep 600", started.display());
    let [hanging, answering] =
        [("a", &*script), ("b", ANSWER)].map(|(name, script)| Worker::Chdb(program(folder, name, script)));
    let hung = start(&engine(&hanging, folder, "one", 4 * PATIENCE), "SELECT 1", 9);
    until(PATIENCE, || std::fs::read_to_string(&started).is_ok_and(|line| line.ends_with('\n')));

    let run = |pool, timeout| start(&engine(&answering, folder, pool, timeout), "SELECT 1", 9);
    let waiting = run("one", 4 * PATIENCE);
    assert!(failure(run("one", Duration::from_millis(50))).await.contains("pool one"));
    assert_eq!(finish(run("two", PATIENCE)).await.1, Terminal::Complete);
    drop(hung);
    assert_eq!(finish(waiting).await.1, Terminal::Complete);

    let line = std::fs::read_to_string(&started).unwrap();
    let (pid, tables) = line.trim().split_once(' ').unwrap();
    assert!(!Path::new(tables).exists());
    until(PATIENCE, || std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default().is_empty());
}

#[tokio::test]
async fn a_worker_that_hangs_crashes_or_babbles_fails_its_run() {
    let folder = tempfile::tempdir().unwrap();
    for (script, timeout, expected) in [
        ("exec sleep 600", Duration::from_millis(100), "timed out"),
        (&*format!("{ANSWER}; kill -9 $$"), PATIENCE, "signal: 9"),
        ("echo 'No module named chdb' >&2; exit 1", PATIENCE, "No module named chdb"),
        ("echo 1,2", PATIENCE, "FORMAT"),
    ] {
        let engine = engine(&Worker::Chdb(program(folder.path(), "chdb", script)), folder.path(), "pool", timeout);
        let reason = failure(start(&engine, "SELECT 1", 9)).await;
        assert!(reason.contains(expected), "{reason}");
    }
    assert!(Pool::new(folder.path().into(), "../up", 1).is_err());
}
