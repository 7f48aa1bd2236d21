//! The SQLite engine on a disk that is full: a change is refused while it can be, and whatever follows succeeds.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use metasrv_catalog::region::RegionErrorKind::Failed;
use tempfile::TempDir;

use crate::rig::{Rig, Storage, assert_has};

const DISK: &str = "METASRV_TEST_SMALL_DISK";

/// Runs a test again, in a mount namespace of its own. Only that run gets a folder, which is a disk of 48 MiB.
fn small_disk(test: &str) -> Option<PathBuf> {
    if let Some(disk) = env::var_os(DISK) {
        return Some(disk.into());
    }
    let (folder, mut command) = (TempDir::new().unwrap(), Command::new("unshare"));
    let script = format!("mount -t tmpfs -o size=48m tmpfs \"${DISK}\" && exec \"$@\"");
    command.args(["--map-root-user", "--mount", "sh", "-c", &script, "sh"]).arg(env::current_exe().unwrap());
    command.args(["--exact", &format!("full_disk::{test}"), "--include-ignored"]).env(DISK, folder.path());
    let output = command.output().unwrap();
    assert_has(str::from_utf8(&[output.stdout, output.stderr].concat()).unwrap(), "1 passed");
    None
}

/// Table `t` has 8 MB of rows, and its file is closed.
async fn with_rows(disk: &Path) -> Rig {
    let mut rig = Rig::on(Storage::Sqlite(TempDir::new_in(disk).unwrap())).await;
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, v text, k int)").await;
    for batch in 0..4 {
        rig.put(&(0..500).map(|id| format!("{}|{}|1", batch * 500 + id, "x".repeat(4000))).collect::<Vec<_>>()).await;
    }
    rig.restart().await;
    rig
}

fn free_bytes(disk: &Path) -> u64 {
    let status = rustix::fs::statvfs(disk).unwrap();
    status.f_bavail * status.f_frsize
}

fn fill(disk: &Path, leaving: u64) {
    let mut ballast = fs::File::options().create(true).append(true).open(disk.join("ballast")).unwrap();
    ballast.write_all(&vec![1; (free_bytes(disk) - leaving) as usize]).unwrap();
}

#[tokio::test]
#[ignore = "needs user namespaces: run scripts/test"]
async fn a_change_that_will_not_fit_is_refused_before_it_fills_the_disk() {
    let Some(disk) = small_disk("a_change_that_will_not_fit_is_refused_before_it_fills_the_disk") else { return };
    let mut rig = with_rows(&disk).await;
    fill(&disk, 7 << 20);
    let planned = rig.plan("ALTER TABLE t ALTER k TYPE text");
    let error = rig.prepare(&planned).await.unwrap_err();
    assert_eq!(error.kind, Failed);
    assert_has(error, "disk");
    rig.undo(&planned).await;
    rig.verify("undo").await;
    rig.put(&["-1|y|1"]).await;
    rig.sql("ALTER TABLE t ADD b int NOT NULL DEFAULT 0, DROP k").await;
}

#[tokio::test]
#[ignore = "needs user namespaces: run scripts/test"]
async fn apply_undo_and_drop_succeed_without_a_free_byte() {
    let Some(disk) = small_disk("apply_undo_and_drop_succeed_without_a_free_byte") else { return };
    let rows: Vec<_> = (5000..5600).map(|id| format!("({id}, '{}', 1)", "y".repeat(4000))).collect();
    let insert = format!("INSERT INTO t VALUES {}", rows.join(", "));
    for (sql, applies, rows) in
        [("ALTER TABLE t ALTER k TYPE text", true, 2000), (&insert, true, 2600), ("CREATE INDEX ON t (v)", false, 2000)]
    {
        let mut rig = with_rows(&disk).await;
        let planned = rig.plan(sql);
        rig.prepare(&planned).await.unwrap();
        rig.restart().await;
        fill(&disk, 0);
        rig.leader.fence.term += 1;
        if applies {
            rig.apply(&planned).await.unwrap();
        } else {
            rig.undo(&planned).await;
        }
        rig.verify("a full disk").await;
        assert_eq!(rig.rows().await.len(), rows);
        let drop = rig.plan("DROP TABLE t");
        rig.apply(&drop).await.unwrap();
        assert!(free_bytes(&disk) > 8 << 20);
        rig.sql("CREATE TABLE t (a int); INSERT INTO t VALUES (1)").await;
        rig.stop().await;
        fs::remove_file(disk.join("ballast")).unwrap();
    }
}

#[tokio::test]
#[ignore = "needs user namespaces: run scripts/test"]
async fn a_full_disk_refuses_new_work_and_writes_do_not_use_up_the_reserve() {
    let Some(disk) = small_disk("a_full_disk_refuses_new_work_and_writes_do_not_use_up_the_reserve") else { return };
    let mut rig = with_rows(&disk).await;
    fill(&disk, 0);
    for sql in ["CREATE TABLE u (a int)", "ALTER TABLE t ADD b int"] {
        let planned = rig.plan(sql);
        let error = rig.prepare(&planned).await.unwrap_err();
        assert_eq!(error.kind, Failed);
        assert_has(error, "disk is full");
        rig.undo(&planned).await;
    }
    assert_has(rig.try_put(&["-1|y|1"]).await.unwrap_err().message(), "disk is full");
    rig.sql("DROP TABLE t; CREATE TABLE t (a int); INSERT INTO t VALUES (1)").await;
}
