//! The manager: one term's procedures, from submission to history.

mod commit;
mod control;
mod inspect;
mod lead;
mod recovery;
mod scan;
mod stats;
mod submit;
mod trim;
mod watch;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

pub(crate) use commit::{Ending, Staged};
pub use control::Cancellation;
pub use inspect::Filter;
use metasrv_kv::Term;
use parking_lot::Mutex;
pub use scan::Scan;
pub use stats::{LiveCount, Stats};
pub use submit::Submission;
use tokio::sync::broadcast;
use tokio_util::sync::CancellationToken;
pub use watch::{Update, Watch};

use crate::fence::Fences;
use crate::history::History;
use crate::live::Live;
use crate::locks::{LockTable, Ticket};
use crate::poison::PoisonTable;
use crate::runner::Signal;
use crate::{Error, Options, ProcedureId, Registry, Result};

/// Runs procedures for as long as its [`Term`] lasts. A cheap handle: clone it freely.
///
/// When the term ends, every procedure stops where it is, as in a crash, and each call fails with
/// [`Error::TermEnded`]. The next term's manager carries on from the store.
#[derive(Clone)]
pub struct Manager {
    pub(crate) shared: Arc<Shared>,
}

pub(crate) struct Shared {
    pub(crate) term: Term,
    pub(crate) options: Options,
    pub(crate) registry: Registry,
    pub(crate) state: Mutex<ManagerState>,
    pub(crate) fences: Mutex<Fences>,
    pub(crate) live_index: Mutex<stats::LiveIndex>,
    random: Mutex<fastrand::Rng>,
    last_ticket: AtomicU64,
    order: Mutex<commit::CommitOrder>,
    updates: broadcast::Sender<Update>,
    history_ready: CancellationToken,
}

/// Poisons, history and the release of locks change here only once their commit has applied.
#[derive(Default)]
pub(crate) struct ManagerState {
    pub(crate) live: HashMap<ProcedureId, Arc<Live>>,
    by_ticket: BTreeMap<Ticket, Arc<Live>>,
    requests: HashMap<String, (Arc<Live>, u64, Option<u32>)>,
    pub(crate) locks: LockTable,
    pub(crate) poisons: PoisonTable,
    history: History,
    last_finished: u64,
    /// The resource that each retrying or paused procedure waits for.
    pub(crate) awaited: BTreeMap<Ticket, String>,
}

impl ManagerState {
    fn insert(&mut self, live: &Arc<Live>) {
        if let Some(request) = &live.lock().record.header.request {
            self.requests.insert(request.id.clone(), (live.clone(), request.digest, request.version));
        }
        self.live.insert(live.id, live.clone());
        self.by_ticket.insert(live.ticket, live.clone());
    }

    pub(crate) fn notify_granted(&self, granted: Vec<ProcedureId>) {
        for live in granted.iter().filter_map(|id| self.live.get(id)) {
            live.signal(Signal::Granted);
        }
    }

    pub(crate) fn live_children(&self, parent: ProcedureId) -> Vec<ProcedureId> {
        self.by_ticket.values().filter(|live| live.parent == Some(parent)).map(|live| live.id).collect()
    }
}

impl Shared {
    pub(crate) fn now_ms(&self) -> u64 {
        self.options.clock.now_ms()
    }

    pub(crate) fn new_id(&self) -> ProcedureId {
        ProcedureId::generate(self.now_ms(), &mut self.random.lock())
    }

    pub(crate) fn jitter_seed(&self) -> u64 {
        self.random.lock().u64(..)
    }

    /// Runs `task` in the background until it or the term ends.
    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let term = self.term.clone();
        tokio::spawn(async move {
            tokio::select! {
                biased;
                () = term.ended() => {}
                () = task => {}
            }
        });
    }

    async fn within_term<T>(&self, future: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            biased;
            output = future => Ok(output),
            () = self.term.ended() => Err(Error::TermEnded),
        }
    }

    /// Passes on what was read from memory, unless another leader may have changed it since.
    fn if_current<T>(&self, value: T) -> Result<T> {
        if self.term.is_current() { Ok(value) } else { Err(Error::TermEnded) }
    }
}
