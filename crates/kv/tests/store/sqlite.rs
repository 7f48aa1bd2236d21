//! The embedded store's file.

use std::fs;
use std::path::Path;

use metasrv_kv::{Result, Store};
use metasrv_testing::{PATIENCE, until_async};

use crate::support::*;

pub async fn open(path: &Path) -> Result<Store> {
    Store::open(format!("sqlite:{}", path.display())).await
}

async fn refusal(path: &Path) -> String {
    open(path).await.unwrap_err().to_string()
}

#[tokio::test]
async fn a_restarted_server_leads_at_once_with_its_data() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("new folder/it's?.db");
    let term = lead(&open(&path).await.unwrap()).await;
    term.commit(put("k", "v")).await.unwrap();
    term.end();
    drop(term);

    until_async(PATIENCE, async || open(&path).await.is_ok()).await;
    let term = lead(&open(&path).await.unwrap()).await;
    assert_eq!(term.number(), 2);
    assert_eq!(term.get("k").await.unwrap().unwrap(), "v");
}

#[tokio::test]
async fn a_second_server_is_refused_under_any_name_for_the_file() {
    let folder = tempfile::tempdir().unwrap();
    let (path, link) = (folder.path().join("meta.db"), folder.path().join("link.db"));
    let term = lead(&open(&path).await.unwrap()).await;
    std::os::unix::fs::symlink(&path, &link).unwrap();
    let message = refusal(&link).await;
    assert!(message.contains(&format!("in use by another server (process {})", std::process::id())), "{message}");
    term.commit(put("k", "v")).await.unwrap();
}

#[tokio::test]
async fn other_files_are_refused_and_left_as_they_are() {
    let folder = tempfile::tempdir().unwrap();
    let database = |name, sql| {
        let path = folder.path().join(name);
        rusqlite::Connection::open(&path).unwrap().execute_batch(sql).unwrap();
        path
    };
    let text = folder.path().join("notes.txt");
    fs::write(&text, "These are somebody's notes.").unwrap();
    for (path, reason) in [
        (text, "not a metasrv store"),
        (database("shop.db", "CREATE TABLE orders (id)"), "not a metasrv store"),
        (database("newer.db", "PRAGMA application_id = 0x6d736b76; PRAGMA user_version = 2"), "Upgrade metasrv"),
    ] {
        let before = fs::read(&path).unwrap();
        let message = refusal(&path).await;
        assert!(message.contains(reason), "{message}");
        assert!(fs::read(&path).unwrap() == before);
    }
    assert!(refusal(folder.path()).await.contains("it is a folder"));
    assert!(refusal(Path::new("")).await.contains("names no file"));
}

#[tokio::test]
async fn a_missing_part_is_reported_by_key() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("meta.db");
    let term = lead(&open(&path).await.unwrap()).await;
    term.commit(put("wide", pattern(0, 100_000))).await.unwrap();
    let damage = "DELETE FROM entry WHERE CAST(key AS TEXT) LIKE 'part/%'";
    rusqlite::Connection::open(&path).unwrap().execute_batch(damage).unwrap();
    let message = term.get("wide").await.unwrap_err().to_string();
    assert!(message.contains("\"wide\" is damaged"), "{message}");
}
