//! The marks in the node's storage, and whether the storage may be served.
//!
//! A node cannot tell by itself that it runs on an older or a second copy of its storage. So it serves nothing until
//! the leader has accepted the marks of this run.

use std::convert::Infallible;
use std::sync::atomic::{AtomicBool, Ordering};

use metasrv_catalog::region::{Mark, NodeMarks, StoreMark};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use crate::engine::Engine;
use crate::fault::{Fault, Result};
use crate::limits::{HEARTBEAT_PERIOD, JOIN_WAIT, MARKS_GAP, PROBE_TIMEOUT};

pub(crate) struct Marks {
    known: Mutex<Known>,
    /// Held while the storage's marks are read and written.
    updating: tokio::sync::Mutex<()>,
    has_uncounted_writes: AtomicBool,
    to_store: Notify,
    counted: Notify,
    /// The engine was out of reach, and another server may answer in its place.
    was_down: AtomicBool,
    accepted: watch::Sender<bool>,
}

struct Known {
    durable: NodeMarks,
    /// Whether the last of the durable runs is this process's.
    has_begun: bool,
    /// The store's mark, as a leader last gave it.
    told: Option<StoreMark>,
}

impl Marks {
    pub fn new(durable: NodeMarks) -> Self {
        Self {
            known: Mutex::new(Known { durable, has_begun: false, told: None }),
            updating: tokio::sync::Mutex::default(),
            has_uncounted_writes: false.into(),
            to_store: Notify::new(),
            counted: Notify::new(),
            was_down: false.into(),
            accepted: watch::Sender::new(true),
        }
    }

    pub fn durable(&self) -> NodeMarks {
        self.known.lock().durable.clone()
    }

    /// What a heartbeat says. It begins a run first, if need be.
    pub async fn of_this_run(&self, engine: &dyn Engine) -> Result<NodeMarks> {
        if !self.known.lock().has_begun {
            self.update(engine).await?;
        }
        Ok(self.durable())
    }

    /// Stops serving, until a leader has accepted a new run.
    pub fn withdraw(&self) {
        let mut known = self.known.lock();
        known.has_begun = false;
        self.accepted.send_replace(false);
    }

    /// The leader has accepted `run`. If it has `seen` that come further, the whole machine was put back, memory and
    /// all. A new run then shows the leader as much.
    pub fn accept(&self, run: Mark, seen: Option<Mark>) {
        let Known { durable, has_begun, .. } = &mut *self.known.lock();
        *has_begun &= !seen.is_some_and(|seen| durable.runs.lacks(seen));
        self.accepted.send_replace(*has_begun && durable.runs.last().is_some_and(|last| last.is_in_epoch_of(run)));
    }

    pub fn is_accepted(&self) -> bool {
        *self.accepted.borrow()
    }

    /// Waits a moment for the storage to be accepted: the leader's first call may outrun its answer.
    pub async fn await_accepted(&self, engine: &dyn Engine) -> Result<()> {
        if self.was_down.load(Ordering::Acquire) && self.known.lock().has_begun {
            self.update(engine).await?;
        }
        if self.is_accepted() || timeout(JOIN_WAIT, self.accepted.subscribe().wait_for(|it| *it)).await.is_ok() {
            return Ok(());
        }
        Err(Fault::unavailable("no leader has accepted its storage since it started"))
    }

    pub fn note_write(&self) {
        if !self.has_uncounted_writes.swap(true, Ordering::AcqRel) {
            self.to_store.notify_one();
        }
    }

    pub fn note_store_mark(&self, mark: StoreMark) {
        let mut known = self.known.lock();
        if mark.is_after(known.told) {
            known.told = Some(mark);
            self.to_store.notify_one();
        }
    }

    pub fn note_engine_down(&self) {
        self.was_down.store(true, Ordering::Release);
    }

    /// Returns once there are writes that the leader has yet to hear of.
    pub async fn counted(&self) {
        self.counted.notified().await;
    }

    /// Runs beside the heartbeats, which a slow or full disk must not hold up.
    pub async fn keep(&self, engine: &dyn Engine) -> Infallible {
        loop {
            let is_asked = timeout(HEARTBEAT_PERIOD, self.to_store.notified()).await.is_ok();
            if let Err(fault) = self.update(engine).await {
                tracing::debug!("cannot store the marks: {fault}");
            }
            if is_asked {
                sleep(MARKS_GAP).await;
            }
        }
    }

    /// Stores what has changed: the start of a run, that there were writes, and the store's mark.
    pub async fn update(&self, engine: &dyn Engine) -> Result<()> {
        let updated = timeout(PROBE_TIMEOUT, self.update_now(engine)).await;
        updated.unwrap_or_else(|_| Err(Fault::unavailable("the engine does not answer")))
    }

    async fn update_now(&self, engine: &dyn Engine) -> Result<()> {
        let _updating = self.updating.lock().await;
        let (before, stored) = (self.durable(), engine.marks().await?);
        if stored.lineage != before.lineage || before.runs.last().is_some_and(|run| stored.runs.lacks(run)) {
            tracing::warn!("the storage was replaced while the node ran");
            self.withdraw();
        }
        self.was_down.store(false, Ordering::Release);
        let (mut next, begins) = (stored.clone(), !self.known.lock().has_begun);
        if begins {
            next.begin_run(uuid::Uuid::new_v4().as_u64_pair().1);
        }
        let counts = self.has_uncounted_writes.swap(false, Ordering::AcqRel);
        if counts {
            next.count_writes();
        }
        next.witness(self.known.lock().told);
        if next != stored {
            let count_later = |_: &Fault| _ = self.has_uncounted_writes.fetch_or(counts, Ordering::AcqRel);
            engine.save_marks(&next).await.inspect_err(count_later)?;
        }
        let mut known = self.known.lock();
        known.durable = next;
        known.has_begun |= begins;
        if counts {
            self.counted.notify_one();
        }
        Ok(())
    }
}
