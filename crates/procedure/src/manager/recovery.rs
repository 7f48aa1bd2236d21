//! Building a term's manager from the store.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use metasrv_kv::Term;
use parking_lot::Mutex;
use tokio::sync::broadcast;
use tokio_util::sync::CancellationToken;

use super::commit::CommitOrder;
use super::{Manager, ManagerState, Shared};
use crate::limits::WATCH_BUFFER_UPDATES;
use crate::live::Live;
use crate::poison::{PoisonLists, PoisonTable};
use crate::record::Record;
use crate::runner::Runner;
use crate::stored::{self, Counters, id_in};
use crate::{Error, Options, Registry, Result};

impl Manager {
    /// Resumes the live procedures in the store, each with the locks that it held, and returns the manager of `term`.
    ///
    /// It reads no history first. A record that cannot be loaded shows as paused and keeps its locks.
    pub async fn start(term: Term, registry: Registry, options: Options) -> Result<Self> {
        let (counters, poisons, records) =
            futures::future::try_join3(term.get(stored::COUNTERS), term.scan(stored::POISONS), term.scan(stored::LIVE))
                .await?;
        let counters: Counters =
            counters.map(|bytes| stored::decode(stored::COUNTERS, &bytes)).transpose()?.unwrap_or_default();
        // Going on without a poison could spread the damage that it marks, so an unreadable one stops the start.
        let lists = poisons.iter().map(|(key, bytes)| Ok((id_in(key)?, stored::decode(key, bytes)?)));
        let mut poisons = PoisonTable::default();
        poisons.apply(&lists.collect::<Result<PoisonLists>>()?);

        let state = ManagerState { poisons: poisons.clone(), last_finished: counters.finished, ..Default::default() };
        let seed = options.seed ^ term.number().wrapping_mul(0x9E37_79B9_7F4A_7C15);
        let shared = Arc::new(Shared {
            term,
            options,
            registry,
            state: Mutex::new(state),
            fences: Mutex::default(),
            live_index: Mutex::default(),
            random: Mutex::new(fastrand::Rng::with_seed(seed)),
            last_ticket: AtomicU64::new(counters.submitted),
            order: Mutex::new(CommitOrder { finished: counters.finished, poisons }),
            updates: broadcast::Sender::new(WATCH_BUFFER_UPDATES),
            history_ready: CancellationToken::new(),
        });
        let records = records.iter().map(|(key, bytes)| shared.read_live(key, bytes)).collect::<Result<_>>()?;
        shared.resume(records);
        shared.start_history(counters.finished);
        Ok(Self { shared })
    }
}

/// A stored record, and why it is only a stand-in if it is.
type Recovered = (Record, Option<Error>);

impl Shared {
    fn read_live(&self, key: &str, bytes: &[u8]) -> Result<Recovered> {
        match Record::decode(key, bytes) {
            Ok(record) => Ok((record, None)),
            Err(error) => {
                let mut record = Record::of_unreadable(id_in(key)?, bytes, self.now_ms());
                if record.header.ticket == 0 {
                    record.header.ticket = self.last_ticket.fetch_add(1, Ordering::Relaxed) + 1;
                }
                Ok((record, Some(error)))
            }
        }
    }

    fn resume(self: &Arc<Self>, mut records: Vec<Recovered>) {
        // Holders come first: a waiter submitted earlier must not take what a later one already acted under.
        records.sort_by_key(|(record, _)| (!record.header.holds_locks, record.header.ticket));
        let term = format!("in term {}", self.term.number());
        let mut state = self.state.lock();
        let mut runners = Vec::with_capacity(records.len());
        for (mut record, unreadable) in records {
            let (header, scope) = (&record.header, record.lock_scope());
            if header.holds_locks {
                state.locks.restore(header.ticket, header.id, scope, &header.locks);
            } else {
                state.locks.request(header.ticket, header.id, scope, &header.locks);
            }
            record.log(self.now_ms(), "recovered", &term);
            let (live, mailbox) = Live::new(record, true);
            state.insert(&live);
            let runner = Runner::new(self.clone(), live, mailbox);
            runners.push(match unreadable {
                Some(error) => runner.unreadable(&error),
                None => runner,
            });
        }
        drop(state);
        runners.into_iter().for_each(Runner::spawn);
    }
}
