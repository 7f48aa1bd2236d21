//! The clients. Each owns a few tables and one column of a shared ledger, so it knows what they must hold, and it notes
//! every answer that it gets.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use fastrand::Rng;
use metasrv_testing::PATIENCE;
use serde_json::json;

use crate::harness::{Cli, text};

pub const LEDGER: &str = "ledger";
/// Without a key, so that an insert that ran twice shows.
pub const CREATE_LEDGER: &str = "CREATE TABLE ledger (request text)";
const TABLES_EACH: usize = 3;
/// Shorter than a failover, so that many outcomes are unknown at first.
const FIRST_TIMEOUT: &str = "1s";
const LATER_TIMEOUT: &str = "5s";

/// What the workers share with whoever makes the faults.
#[derive(Default)]
pub struct Progress {
    changes: AtomicUsize,
    stopped: AtomicBool,
}

impl Progress {
    pub fn changes(&self) -> usize {
        self.changes.load(Relaxed)
    }

    pub fn stop(&self) {
        self.stopped.store(true, Relaxed);
    }
}

/// What a table must hold. Column `cN` has the default N, and no row gives it another value.
#[derive(Default)]
pub struct Table {
    pub columns: BTreeSet<u64>,
    pub ids: BTreeSet<u64>,
}

/// What a client was told of one request, over all its attempts.
#[derive(Debug, Default)]
pub struct Told {
    pub procedure: Option<String>,
    /// The state that it ended in. `None` while the outcome is unknown.
    pub state: Option<String>,
    pub was_unknown: bool,
    pub is_ledger_entry: bool,
}

pub struct Worker {
    cli: Cli,
    random: Rng,
    pub name: String,
    pub tables: BTreeMap<String, Table>,
    /// Whether the ledger has a column with this worker's name.
    pub has_ledger_column: bool,
    /// By request id.
    pub requests: BTreeMap<String, Told>,
}

impl Worker {
    pub fn new(cli: Cli, number: u64, random: Rng) -> Self {
        let (tables, requests) = Default::default();
        Self { cli, random, name: format!("w{number}"), tables, has_ledger_column: false, requests }
    }

    pub fn run(mut self, progress: &Progress) -> Self {
        for number in (1..).take_while(|_| !progress.stopped.load(Relaxed)) {
            let request = format!("{}-{number}", self.name);
            let changed = match self.random.u8(..10) {
                0..2 => self.enter_in_ledger(&request),
                2 => self.alter_ledger(&request),
                _ => self.change_a_table(&request, number),
            };
            progress.changes.fetch_add(changed.into(), Relaxed);
            std::thread::sleep(Duration::from_millis(self.random.u64(..50)));
        }
        self
    }

    /// Half of the entries are sent once, whatever comes of it, and only history tells whether they ran.
    fn enter_in_ledger(&mut self, request: &str) -> bool {
        let sql = format!("INSERT INTO {LEDGER} (request) VALUES ('{request}')");
        self.requests.entry(request.to_owned()).or_default().is_ledger_entry = true;
        if self.random.bool() {
            self.change(request, &sql)
        } else {
            self.send(request, &sql, FIRST_TIMEOUT) == Some(true)
        }
    }

    fn alter_ledger(&mut self, request: &str) -> bool {
        let action =
            if self.has_ledger_column { format!("DROP {}", self.name) } else { format!("ADD {} int", self.name) };
        let done = self.change(request, &format!("ALTER TABLE {LEDGER} {action}"));
        self.has_ledger_column ^= done;
        done
    }

    fn change_a_table(&mut self, request: &str, number: u64) -> bool {
        let name = format!("{}_t{}", self.name, self.random.usize(..TABLES_EACH));
        let Some(mut table) = self.tables.remove(&name) else {
            let regions = self.random.u8(1..6);
            let sql = format!("CREATE TABLE {name} (id int PRIMARY KEY) PARTITION BY HASH (id) PARTITIONS {regions}");
            let done = self.change(request, &sql);
            self.tables.extend(done.then(|| (name, Table::default())));
            return done;
        };
        let done = match (self.random.u8(..8), table.columns.first().copied()) {
            (0, _) if self.change(request, &format!("DROP TABLE {name}")) => return true,
            (0, _) => false,
            (1, Some(column)) => {
                self.change(request, &format!("ALTER TABLE {name} DROP c{column}")) && table.columns.remove(&column)
            }
            (1..4, _) => {
                let sql = format!("ALTER TABLE {name} ADD c{number} int NOT NULL DEFAULT {number}");
                self.change(request, &sql) && table.columns.insert(number)
            }
            _ => {
                let ids = number * 4..number * 4 + 4;
                self.put(&name, ids.clone());
                table.ids.extend(ids);
                false
            }
        };
        self.tables.insert(name, table);
        done
    }

    /// Rows with a key are safe to write again.
    fn put(&self, table: &str, ids: impl Iterator<Item = u64>) {
        let cli = self.cli.stdin(ids.map(|id| format!("{}\n", json!({ "id": id }))).collect::<String>());
        let deadline = Instant::now() + 3 * PATIENCE;
        loop {
            let outcome = cli.run(&["rows", "put", table, "--timeout", LATER_TIMEOUT]);
            if outcome.code == Some(0) {
                return;
            }
            assert!(Instant::now() < deadline, "the rows are never written: {outcome}");
        }
    }

    /// Sends a statement until its outcome is known, and sometimes once more. Returns whether it was done.
    fn change(&mut self, request: &str, sql: &str) -> bool {
        let deadline = Instant::now() + 3 * PATIENCE;
        let mut timeout = FIRST_TIMEOUT;
        loop {
            if let Some(done) = self.send(request, sql, timeout)
                && self.random.u8(..8) > 0
            {
                return done;
            }
            assert!(Instant::now() < deadline, "{request} ({sql}) never resolves: {:?}", self.requests[request]);
            timeout = LATER_TIMEOUT;
        }
    }

    /// One attempt. Returns whether the statement was done, if that is known.
    fn send(&mut self, request: &str, sql: &str, timeout: &str) -> Option<bool> {
        let outcome = self.cli.run(&["sql", sql, "--request-id", request, "--timeout", timeout]);
        let told = self.requests.entry(request.to_owned()).or_default();
        let Some(summary) = outcome.lines().pop() else {
            assert!(outcome.code == Some(1) && outcome.stderr.contains("leader"), "{outcome}");
            return None;
        };
        if let Some(id) = summary["procedure_id"].as_str() {
            assert_eq!(told.procedure.get_or_insert_with(|| id.to_owned()), id, "a second procedure: {outcome}");
        }
        if outcome.code == Some(3) {
            told.was_unknown = true;
            return None;
        }
        let state = text(&summary, "state");
        assert_eq!(*told.state.get_or_insert_with(|| state.clone()), state, "the result changed: {outcome}");
        // Any other refusal, such as "already exists", means that a change was lost or ran twice.
        let lacks_a_node = outcome.code == Some(1) && state == "failed" && outcome.stderr.contains("no datanode");
        assert!((outcome.code == Some(0) && state == "done") || lacks_a_node, "{outcome}");
        Some(state == "done")
    }
}
