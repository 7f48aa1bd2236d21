use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::os::unix::fs::symlink;
use std::time::Duration;

use metasrv_catalog::job::*;
use metasrv_stream::regions::WriteOp;
use metasrv_types::*;

use super::rig::{Rig, add_column, row, total_over};

#[tokio::test]
async fn existing_rows_come_first_and_are_marked() {
    let rig = Rig::new();
    rig.put("1|10").await;
    rig.create(&rig.file_job("audit.jsonl", false)).await;
    rig.put("1|11").await;
    rig.delete(1).await;
    assert_eq!(rig.has_lines(3).await, ["insert 1|10 (snapshot)", "update 1|10 1|11", "delete 1|11"]);
    let update = &rig.events()[1];
    assert_eq!((update.lsn, update.key_columns()), (Lsn(5), Some(&["id".to_owned()][..])));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn each_change_is_written_once_wherever_the_sink_crashes() {
    let rig = Rig::new();
    let job = rig.file_job("audit.jsonl", false);
    rig.create(&job).await;
    let (mut random, mut model, mut expected) = (fastrand::Rng::with_seed(1), BTreeMap::new(), Vec::new());
    let mut truncates = 0;
    for number in 1..if metasrv_testing::long() { 10_000 } else { 600 } {
        expected.push((truncates, rig.change_at_random(&mut model, &mut random, number).await));
        if number % 150 == 0 {
            rig.truncate(&[0, 1, 2], number).await;
            model.clear();
            truncates += 1;
        }
        if random.u8(0..8) == 0 {
            tokio::time::sleep(Duration::from_millis(random.u64(0..20))).await;
            rig.stop(&job).await;
            // As a kill in the middle of an append leaves it.
            let mut file = fs::File::options().append(true).open(rig.path()).unwrap();
            file.lock().unwrap();
            file.write_all(br#"{"event_type":"insert","sch"#).unwrap();
            drop(file);
            rig.start(&job).await;
        }
    }
    rig.drained().await;

    let lines = rig.lines();
    let stretches = lines.split(|line| line == "truncate public.orders").zip(0..);
    let mut found: Vec<_> = stretches.flat_map(|(lines, n)| lines.iter().map(move |line| (n, line.clone()))).collect();
    // Only the changes of one key have an order.
    let key = |(stretch, line): &(i32, String)| (*stretch, line.split([' ', '|']).nth(1).unwrap().to_owned());
    found.sort_by_key(key);
    expected.sort_by_key(key);
    assert_eq!(found, expected);
}

#[tokio::test]
async fn whole_lines_that_were_not_committed_are_not_doubled() {
    let rig = Rig::new();
    let job = rig.file_job("audit.jsonl", false);
    rig.create(&job).await;
    rig.put("1|10").await;
    rig.drained().await;
    rig.stop(&job).await;
    fs::write(rig.path(), fs::read_to_string(rig.path()).unwrap().repeat(3)).unwrap();

    rig.put("1|11").await;
    rig.start(&job).await;
    rig.drained().await;
    assert_eq!(rig.lines(), ["insert 1|10", "update 1|10 1|11"]);
}

#[tokio::test]
async fn an_update_that_crosses_the_filter_is_an_insert_or_a_delete() {
    let rig = Rig::new();
    let outputs = vec![Expr::column("id"), Expr::binary(Expr::column("total"), "*", Expr::integer(2))];
    let sink = SinkFragment::Jsonl { path: "audit.jsonl".into(), schema: rig.schema(false) };
    rig.create(&rig.job(Some(ProjectFragment { filter: Some(total_over(100)), outputs }), sink)).await;
    for row in ["1|", "1|50", "1|150", "1|160", "1|60"] {
        rig.put(row).await;
    }
    rig.drained().await;
    assert_eq!(rig.lines(), ["insert 1|300", "update 1|300 1|320", "delete 1|320"]);

    rig.put("1|2000000000").await;
    rig.reports(ActorState::Stopped, "in the row with key (1)").await;
}

#[tokio::test]
async fn a_backfill_of_a_column_that_the_sink_lacks_writes_nothing() {
    let mut rig = Rig::new();
    let mut job = rig.file_job("audit.jsonl", false);
    rig.create(&job).await;
    rig.put("1|10").await;
    rig.alter(&mut job, |table| add_column(table, "note", DataType::Text));
    rig.write(1, WriteOp::Upsert(row("1|10|filled")), true).await;
    rig.put("1|11|filled").await;
    rig.start(&job).await;
    rig.drained().await;
    assert_eq!(rig.lines(), ["insert 1|10", "update 1|10 1|11"]);
}

#[tokio::test]
async fn a_relation_event_gives_the_types_as_postgresql_numbers_them() {
    let mut rig = Rig::new();
    let mut job = rig.file_job("audit.jsonl", true);
    rig.prepare(&job).await;
    rig.alter(&mut job, |table| {
        add_column(table, "code", DataType::Char(Some(3)));
        add_column(table, "prices", DataType::Numeric(Some((10, 2))).array());
        add_column(table, "at", DataType::TimestampTz(None));
    });
    rig.start(&job).await;
    rig.has_lines(1).await;
    let EventType::Relation { columns, .. } = &rig.events()[0].event_type else { panic!("{:?}", rig.lines()) };
    let types: Vec<_> = columns.iter().map(|column| (column.type_oid, column.type_modifier)).collect();
    assert_eq!(types, [(20, -1), (23, -1), (1042, 7), (1231, 655_366), (1184, -1)]);
}

#[tokio::test]
async fn a_path_stays_inside_the_sink_folder() {
    let (rig, outside) = (Rig::new(), tempfile::tempdir().unwrap());
    let target = outside.path().join("file");
    symlink(outside.path(), rig.folder.path().join("folder")).unwrap();
    symlink(&target, rig.folder.path().join("link")).unwrap();
    for path in
        ["../file", target.to_str().unwrap(), "folder/file", "link", "", ".", "a\0b", ".a.cursor", "folder/new/file"]
    {
        let job = rig.file_job(path, false);
        assert!(rig.refusal(StreamAction::Provision, &job).await.starts_with("sink path"), "{path}");
        rig.undo(&job).await;
    }
    assert_eq!(fs::read_dir(outside.path()).unwrap().count(), 0);
    assert_eq!(rig.files(), ["folder", "link"]);
}

#[tokio::test]
async fn a_file_that_is_not_the_jobs_is_neither_overwritten_nor_undone() {
    let rig = Rig::new();
    let job = rig.file_job("audit.jsonl", false);
    fs::write(rig.path(), "mine\n").unwrap();
    assert!(rig.refusal(StreamAction::Provision, &job).await.contains("already exists"));
    rig.undo(&job).await;
    assert_eq!(fs::read_to_string(rig.path()).unwrap(), "mine\n");

    fs::remove_file(rig.path()).unwrap();
    rig.prepare(&job).await;
    let rival = Job { id: JobId(8), ..job.clone() };
    assert!(rig.refusal(StreamAction::Provision, &rival).await.contains("belongs to another sink"));
    rig.undo(&rival).await;
    assert_eq!(rig.files(), [".audit.jsonl.cursor", "audit.jsonl"]);
    rig.undo(&job).await;
    assert_eq!(rig.files(), [""; 0]);
}

#[tokio::test]
async fn missing_folders_are_made_and_undone() {
    let rig = Rig::new();
    let job = rig.file_job("mine/new/newer/audit.jsonl", false);
    let mine = rig.folder.path().join("mine");
    fs::create_dir(&mine).unwrap();
    rig.prepare(&job).await;
    assert!(mine.join("new/newer/audit.jsonl").is_file());
    rig.undo(&job).await;
    assert_eq!(fs::read_dir(mine).unwrap().count(), 0);
}

#[tokio::test]
async fn a_dropped_sink_leaves_its_file() {
    let rig = Rig::new();
    let job = rig.file_job("audit.jsonl", false);
    rig.create(&job).await;
    rig.put("1|10").await;
    rig.drained().await;
    rig.release(&job).await;
    assert_eq!((rig.files(), rig.lines()), (vec!["audit.jsonl".to_owned()], vec!["insert 1|10".to_owned()]));
    assert_eq!(rig.host.actors(), []);
}

#[tokio::test]
async fn a_file_that_is_meddled_with_stops_the_sink_until_it_is_put_back() {
    let rig = Rig::new();
    rig.create(&rig.file_job("audit.jsonl", false)).await;
    rig.put("1|10").await;
    rig.drained().await;
    let (good, other) = (fs::read(rig.path()).unwrap(), "another file\n".repeat(100));

    fs::write(rig.path(), &good[..10]).unwrap();
    rig.put("1|11").await;
    rig.reports(ActorState::Stopped, "has been shortened").await;
    fs::remove_file(rig.path()).unwrap();
    rig.reports(ActorState::Stopped, "has been removed").await;
    fs::write(rig.path(), &other).unwrap();
    rig.reports(ActorState::Stopped, "changed by something else").await;
    assert_eq!(fs::read_to_string(rig.path()).unwrap(), other);
    assert!(rig.status().lag_bytes > 0);

    fs::write(rig.path(), good).unwrap();
    assert_eq!(rig.has_lines(2).await, ["insert 1|10", "update 1|10 1|11"]);
}
