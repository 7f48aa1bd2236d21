//! A stopped cluster's store, as its back end holds it.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use base64::prelude::*;
use metasrv_testing::Etcd;
use rusqlite::Connection;
use serde_json::{Value, json};

const SQLITE_FILE: &str = "meta.db";
/// Every key of etcd with its value, as one JSON object.
const ETCD_FILE: &str = "etcd.json";

type Entries = BTreeMap<String, String>;

/// A few values are not UTF-8, so each byte becomes one character.
fn to_text(bytes: &[u8]) -> String {
    bytes.iter().copied().map(char::from).collect()
}

fn to_bytes(text: &str) -> Vec<u8> {
    text.chars().map(|character| u8::try_from(character).unwrap()).collect()
}

fn every_key() -> Value {
    json!({ "key": BASE64_STANDARD.encode([0]), "range_end": BASE64_STANDARD.encode([0]) })
}

fn read(folder: &Path) -> Entries {
    serde_json::from_slice(&fs::read(folder.join(ETCD_FILE)).unwrap()).unwrap()
}

fn write(folder: &Path, entries: &Entries) {
    fs::write(folder.join(ETCD_FILE), serde_json::to_vec_pretty(entries).unwrap()).unwrap();
}

/// Copies etcd's keys into the folder, except the leader's, which would expire with its lease.
pub fn export(etcd: &Etcd, folder: &Path) {
    let decode = |field: &Value| to_text(&BASE64_STANDARD.decode(field.as_str().unwrap_or_default()).unwrap());
    let range = etcd.call("kv/range", &every_key());
    let lasting = range["kvs"].as_array().unwrap().iter().filter(|entry| entry["lease"].is_null());
    write(folder, &lasting.map(|entry| (decode(&entry["key"]), decode(&entry["value"]))).collect());
}

/// Replaces etcd's keys with the folder's.
pub fn import(etcd: &Etcd, folder: &Path) {
    const PUTS_PER_TRANSACTION: usize = 50;
    let encode = |text: &str| BASE64_STANDARD.encode(to_bytes(text));
    let put =
        |(key, value): (&String, &String)| json!({ "request_put": { "key": encode(key), "value": encode(value) } });
    etcd.call("kv/deleterange", &every_key());
    for puts in read(folder).iter().map(put).collect::<Vec<_>>().chunks(PUTS_PER_TRANSACTION) {
        etcd.call("kv/txn", &json!({ "success": puts }));
    }
}

/// Passes each key and value of the folder's store, of either kind, through `change`.
pub fn rewrite(folder: &Path, mut change: impl FnMut(&str, String) -> String) {
    if folder.join(ETCD_FILE).exists() {
        return write(folder, &read(folder).into_iter().map(|(key, old)| (key.clone(), change(&key, old))).collect());
    }
    let mut file = Connection::open(folder.join(SQLITE_FILE)).unwrap();
    let transaction = file.transaction().unwrap();
    let entries: Vec<(Vec<u8>, Vec<u8>)> = {
        let mut query = transaction.prepare("SELECT key, value FROM entry").unwrap();
        query.query_map([], |row| Ok((row.get(0)?, row.get(1)?))).unwrap().map(Result::unwrap).collect()
    };
    for (key, old) in entries {
        let new = to_bytes(&change(&to_text(&key), to_text(&old)));
        transaction.execute("UPDATE entry SET value = ? WHERE key = ?", (new, key)).unwrap();
    }
    transaction.commit().unwrap();
}
