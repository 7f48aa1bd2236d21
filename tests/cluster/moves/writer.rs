//! Writes to `keyed` and `log` through the Rust client without a pause, and remembers what it was told.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::JoinHandle;

use metasrv_client::v1::Name;
use metasrv_client::{Client, RowOutcome};
use metasrv_testing::{PATIENCE, until};
use serde_json::json;
use tokio::runtime::Runtime;

use crate::harness::Cli;

/// The row of `keyed` that every round updates.
const HOT_ROW: u64 = 0;

/// Its thread ends when it is dropped.
pub struct Writer {
    rounds: Arc<AtomicU64>,
    thread: JoinHandle<Account>,
}

#[derive(Default)]
pub struct Account {
    rounds: u64,
    /// How often `log` may hold each round's row.
    appended: BTreeMap<u64, RangeInclusive<usize>>,
    pub failures: Vec<String>,
}

impl Writer {
    pub fn start(servers: &str) -> Self {
        let (client, rounds) = (Client::new([servers]).unwrap().with_timeout(PATIENCE), Arc::new(AtomicU64::new(0)));
        let counter = Arc::downgrade(&rounds);
        let write = async move {
            let open = async |name: &str| client.rows(Name { name: name.into(), ..Default::default() }).await.unwrap();
            let (mut keyed, mut log, mut account) = (open("keyed").await, open("log").await, Account::default());
            while let Some(round) = counter.upgrade().map(|rounds| rounds.fetch_add(1, Ordering::Relaxed) + 1) {
                let rows = [json!({ "id": round, "n": round }), json!({ "id": HOT_ROW, "n": -round.cast_signed() })];
                keyed.put(&rows.map(|row| row.to_string())).await.unwrap();
                let failure = log.put(&[json!({ "id": round }).to_string()]).await.err();
                let copies = match failure.as_ref().map(|failure| failure.outcomes[0]) {
                    None => 1..=1,
                    Some(RowOutcome::Unknown) => 0..=1,
                    Some(_) => panic!("an append was given up: {failure:?}"),
                };
                account.failures.extend(failure.map(|failure| failure.to_string()));
                account.appended.insert(round, copies);
                account.rounds = round;
            }
            account
        };
        Self { rounds, thread: std::thread::spawn(move || Runtime::new().unwrap().block_on(write)) }
    }

    pub fn await_more(&self) {
        let target = self.rounds.load(Ordering::Relaxed) + 5;
        until(PATIENCE, || self.rounds.load(Ordering::Relaxed) >= target || self.thread.is_finished());
        assert!(!self.thread.is_finished(), "the writer has failed");
    }

    pub fn stop(self) -> Account {
        drop(self.rounds);
        self.thread.join().unwrap()
    }
}

impl Account {
    pub fn check(&self, cli: &Cli) {
        let number = |row: &serde_json::Value, field: &str| row[field].as_i64().unwrap();
        let keyed: BTreeMap<_, _> = cli.scan("keyed").iter().map(|row| (number(row, "id"), number(row, "n"))).collect();
        let last = self.rounds.cast_signed();
        assert_eq!(keyed, (1..=last).map(|id| (id, id)).chain([(HOT_ROW.cast_signed(), -last)]).collect());

        let mut copies = BTreeMap::<u64, usize>::new();
        cli.scan("log").iter().for_each(|row| *copies.entry(number(row, "id").cast_unsigned()).or_default() += 1);
        for (round, expected) in &self.appended {
            let found = copies.remove(round).unwrap_or(0);
            assert!(expected.contains(&found), "log has row {round} {found} times, not {expected:?}");
        }
        assert_eq!(copies, BTreeMap::new());
    }
}
