//! Checks each transaction as it applies: its term is the newest, and no two procedures act under conflicting locks.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use metasrv_kv::Bytes;
use metasrv_kv::backend::Transaction;
use serde::Deserialize;

use super::Journal;

pub(super) const LIVE: &str = "data/procedure/live/";
const FINISHED: &str = "data/procedure/finished/";

#[derive(Default)]
pub(crate) struct Ledger {
    /// The term of the last election.
    pub(crate) last_term: u64,
    /// All that the store holds, under the back end's keys.
    pub(crate) copy: BTreeMap<String, Bytes>,
    /// The last transaction of each term, to tell a resend.
    sequences: BTreeMap<u64, u64>,
    /// The live procedures whose stored records say that they hold their locks.
    holders: BTreeMap<String, Header>,
}

/// The first line of a stored procedure.
#[derive(Deserialize)]
struct Header {
    locks: BTreeMap<String, String>,
    holds_locks: bool,
    family: Option<Family>,
}

#[derive(Deserialize)]
struct Family {
    lock_scope: Option<String>,
}

impl Header {
    /// `None` if a script has damaged the record.
    fn of(record: &str) -> Option<Self> {
        #[derive(Deserialize)]
        struct Stamped {
            value: Header,
        }
        serde_json::from_str::<Stamped>(record.lines().next()?).ok().map(|stamped| stamped.value)
    }

    fn scope(&self) -> Option<&String> {
        self.family.as_ref()?.lock_scope.as_ref()
    }

    fn conflict(&self, other: &Self) -> Option<&String> {
        let clashes = |key, mode| other.locks.get(key).is_some_and(|theirs| mode != "shared" || theirs != "shared");
        self.locks.iter().find(|(key, mode)| self.scope() == other.scope() && clashes(*key, *mode)).map(|(key, _)| key)
    }
}

impl Ledger {
    pub(super) fn record(&mut self, term: u64, transaction: &Transaction, journal: &mut Journal) {
        let last = self.sequences.entry(term).or_default();
        if transaction.sequence <= *last {
            return;
        }
        *last = transaction.sequence;
        if journal.trace.is_some() {
            journal.note(format_args!("term {term} commits {}", describe(transaction)));
        }
        if term < self.last_term {
            journal.violation(format!("stale term {term} wrote to the store in term {}", self.last_term));
        }
        for (key, value) in &transaction.ops {
            self.follow_locks(key, value.as_deref().and_then(|bytes| str::from_utf8(bytes).ok()), journal);
            match value {
                Some(value) => self.copy.insert(key.clone(), value.clone()),
                None => self.copy.remove(key),
            };
        }
    }

    /// A lock is freed only after its holder's end has applied, so the order within a transaction does not matter.
    fn follow_locks(&mut self, key: &str, record: Option<&str>, journal: &mut Journal) {
        let Some(id) = key.strip_prefix(LIVE).or_else(|| key.strip_prefix(FINISHED)) else { return };
        self.holders.remove(id);
        let Some((record, header)) = record.and_then(|record| Some((record, Header::of(record)?))) else { return };
        // One that ends in its first step is never stored as a holder.
        if header.holds_locks || record.contains(r#""end":{"state":"done""#) {
            for (other, key) in self.holders.iter().filter_map(|(other, held)| Some((other, header.conflict(held)?))) {
                journal.violation(format!("procedures {id} and {other} overlapped on {key}"));
            }
        }
        if header.holds_locks {
            self.holders.insert(id.to_owned(), header);
        }
    }
}

/// The keys, and a digest that makes two traces differ if a single stored byte does.
fn describe(transaction: &Transaction) -> String {
    let mut digest = DefaultHasher::new();
    transaction.ops.hash(&mut digest);
    let keys = transaction
        .ops
        .iter()
        .map(|(key, value)| format!("{}{}", if value.is_some() { "+" } else { "-" }, key.trim_start_matches("data/")));
    format!("{} ({:016x})", keys.collect::<Vec<_>>().join(" "), digest.finish())
}
