//! Crashes the SQLite engine at every point of an action.
//!
//! Both the manifest and a region's file commit by appending to a log, so a crash leaves a prefix of each log. The
//! tests copy the folder before and after an action, and start a node on each state in between.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use metasrv_catalog::region::RegionErrorKind::{StaleFence, StaleTerm};
use metasrv_catalog::region::{Fence, RegionAction};
use tempfile::TempDir;

use crate::rig::{Leader, Rig, Storage, assert_has};

const LOG_HEADER_BYTES: usize = 32;
const FRAME_BYTES: usize = 24 + 4096;
const MANIFEST_LOG: &str = "manifest.db-wal";

/// The files of a node's folder, by relative path.
pub type Disk = BTreeMap<PathBuf, Vec<u8>>;

/// How many transactions a log holds. The last frame of each gives the database's size.
pub fn commits(log: &[u8]) -> usize {
    log[LOG_HEADER_BYTES..].chunks(FRAME_BYTES).filter(|frame| frame[4..8] != [0; 4]).count()
}

pub fn copy(rig: &Rig) -> Disk {
    let root = rig.folder();
    let paths = [&root, &root.join("regions")].map(fs::read_dir).into_iter().flat_map(Result::unwrap);
    let files = paths.map(|entry| entry.unwrap().path()).filter(|path| path.is_file());
    let durable = files.filter(|path| path.extension().is_some_and(|extension| extension != "db-shm"));
    durable.map(|path| (path.strip_prefix(&root).unwrap().to_owned(), fs::read(&path).unwrap())).collect()
}

/// `base`, with one log at each length that it passes through on its way to `after`, torn frames included.
pub fn growing(base: &Disk, after: &Disk, log: &Path) -> Vec<Disk> {
    let (start, whole) = (base.get(log).map_or(LOG_HEADER_BYTES, Vec::len), &after[log]);
    assert!(whole.len() > start && base.get(log).is_none_or(|old| whole.starts_with(old)));
    let ends = (start..=whole.len()).step_by(FRAME_BYTES).chain([whole.len() - 1]);
    ends.map(|end| with(base, log, &whole[..end])).collect()
}

fn with(disk: &Disk, path: &Path, bytes: &[u8]) -> Disk {
    disk.clone().into_iter().chain([(path.to_owned(), bytes.to_vec())]).collect()
}

/// Every state of an action that commits to the region's file and then to the manifest.
pub fn file_then_manifest(before: &Disk, after: &Disk, log: &Path) -> Vec<Disk> {
    [growing(before, after, log), growing(&with(before, log, &after[log]), after, MANIFEST_LOG.as_ref())].concat()
}

pub fn region_log(rig: &Rig) -> PathBuf {
    format!("regions/{}.db-wal", rig.region()).into()
}

pub async fn recover(disk: &Disk, leader: &Leader) -> Rig {
    let folder = TempDir::new().unwrap();
    fs::create_dir(folder.path().join("regions")).unwrap();
    disk.iter().for_each(|(path, bytes)| fs::write(folder.path().join(path), bytes).unwrap());
    let mut rig = Rig::on(Storage::Sqlite(folder)).await;
    rig.leader = leader.clone();
    rig
}

async fn with_rows() -> Rig {
    let mut rig = Rig::sqlite().await;
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, a int)").await;
    rig.put(&["1|10", "2|20"]).await;
    rig
}

#[tokio::test]
async fn an_apply_happens_once_and_its_fence_with_it() {
    for (sql, rows) in [
        ("ALTER TABLE t ALTER a TYPE text USING a + 1, ADD UNIQUE (a)", &["1|11", "2|21"][..]),
        ("ALTER TABLE t ADD b int DEFAULT 5", &["1|10|5", "2|20|5"]),
        ("INSERT INTO t VALUES (3, 30)", &["1|10", "2|20", "3|30"]),
    ] {
        let mut rig = with_rows().await;
        let planned = rig.plan(sql);
        let prepare = rig.calls(&planned, RegionAction::Prepare);
        rig.send(&prepare).await.unwrap();
        let (before, apply) = (copy(&rig), rig.calls(&planned, RegionAction::Apply));
        rig.send(&apply).await.unwrap();

        let mut outcomes = Vec::new();
        for disk in file_then_manifest(&before, &copy(&rig), &region_log(&rig)) {
            let mut rig = recover(&disk, &rig.leader).await;
            let late = rig.send(&prepare).await.map_err(|error| error.kind);
            let report = rig.inspect().await.remove(0);
            assert!(report.drift.is_empty());
            if report.prepared.is_some() {
                assert_eq!(late.map(drop), Ok(()));
                assert_eq!(rig.rows().await, ["1|10", "2|20"]);
            } else {
                assert_eq!(late, Err(StaleFence));
            }
            outcomes.push(report.prepared.is_some());
            rig.apply(&planned).await.unwrap();
            rig.verify(sql).await;
            assert_eq!(rig.rows().await, rows);
        }
        assert!(outcomes.contains(&true) && outcomes.contains(&false));
    }
}

#[tokio::test]
async fn a_region_checks_writes_exactly_while_it_is_marked_prepared() {
    let mut rig = with_rows().await;
    let (planned, idle) = (rig.plan("ALTER TABLE t ADD UNIQUE (a)"), copy(&rig));
    rig.prepare(&planned).await.unwrap();
    let prepared = copy(&rig);
    rig.undo(&planned).await;
    let log = region_log(&rig);
    for disk in [file_then_manifest(&idle, &prepared, &log), file_then_manifest(&prepared, &copy(&rig), &log)].concat()
    {
        let mut rig = recover(&disk, &rig.leader).await;
        let refused = rig.try_put(&["3|10"]).await.unwrap().is_some();
        assert_eq!(refused, rig.inspect().await[0].prepared.is_some());
        rig.undo(&planned).await;
        rig.verify("undo").await;
    }
}

#[tokio::test]
async fn a_drop_leaves_the_whole_region_or_nothing() {
    let mut rig = with_rows().await;
    let (planned, before) = (rig.plan("DROP TABLE t"), copy(&rig));
    let calls = rig.calls(&planned, RegionAction::Apply);
    rig.send(&calls).await.unwrap();
    let (after, manifest) = (copy(&rig), Path::new(MANIFEST_LOG));
    let file = PathBuf::from(format!("regions/{}.db", rig.region()));
    let first_commit = commits(&before[manifest]) + 1;
    let mut disks = Vec::new();
    for mut disk in growing(&before, &after, manifest) {
        // The file goes between the two commits, and its log after it.
        let done =
            commits(&disk[manifest][..disk[manifest].len() - (disk[manifest].len() - LOG_HEADER_BYTES) % FRAME_BYTES]);
        disks.extend((done <= first_commit).then(|| disk.clone()));
        disk.remove(&file);
        disks.extend((done == first_commit).then(|| disk.clone()));
        disk.remove(&region_log(&rig));
        disks.extend((done >= first_commit).then_some(disk));
    }
    for disk in disks {
        let mut rig = recover(&disk, &rig.leader).await;
        let files = fs::read_dir(rig.folder().join("regions")).unwrap().count();
        if rig.inspect().await.is_empty() {
            assert_eq!(files, 0);
        } else {
            assert_eq!(rig.rows().await, ["1|10", "2|20"]);
        }
        rig.apply(&planned).await.unwrap();
        rig.verify("drop").await;
    }
}

#[tokio::test]
async fn a_first_write_leaves_a_sound_region() {
    let mut rig = Rig::sqlite().await;
    rig.sql("CREATE TABLE t (a int PRIMARY KEY)").await;
    let before = copy(&rig);
    rig.put(&["1", "2"]).await;
    let (after, log) = (copy(&rig), region_log(&rig));
    let file = PathBuf::from(format!("regions/{}.db", rig.region()));
    let made = with(&before, &file, &after[&file]);
    let (with_rows, without): (Vec<_>, Vec<_>) =
        growing(&made, &after, &log).into_iter().partition(|disk| disk[&log] == after[&log]);
    let set_up = without.iter().find(|disk| commits(&disk[&log]) == 1).unwrap();
    let noting = growing(set_up, &after, MANIFEST_LOG.as_ref());
    for disk in [vec![with(&before, &file, &[]), made], without.clone(), noting, with_rows].concat() {
        let rig = recover(&disk, &rig.leader).await;
        rig.verify("a first write").await;
        assert_eq!(rig.rows().await.len(), if disk.get(&log) == after.get(&log) { 2 } else { 0 });
        rig.put(&["1", "2"]).await;
        fs::remove_file(rig.file()).unwrap();
        assert_has(&rig.drift().await[0], "is missing");
    }
}

#[tokio::test]
async fn a_new_term_is_durable_no_later_than_its_first_effect() {
    let mut rig = with_rows().await;
    let stale = rig.plan("DROP TABLE t");
    let (stale, before) = (rig.calls(&stale, RegionAction::Apply), copy(&rig));
    rig.leader.fence = Fence { term: 2, sequence: 0 };
    let planned = rig.plan("CREATE TABLE u (a int)");
    rig.apply(&planned).await.unwrap();
    let mut effects = 0;
    for disk in growing(&before, &copy(&rig), MANIFEST_LOG.as_ref()) {
        let rig = recover(&disk, &rig.leader).await;
        if rig.inspect().await.len() == 2 {
            assert_eq!(rig.send(&stale).await.unwrap_err().kind, StaleTerm);
            effects += 1;
        }
    }
    assert!(effects > 0);
}
