//! A leader's term: the handle, and the state that it shares with its committer, its lease keeper and its sweeper.

mod committer;
mod layout;
mod lease;
mod parts;
mod reader;
mod window;

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::task::{Context, Poll};

use bytes::Bytes;
use parking_lot::Mutex;
use snafu::ensure;
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use self::committer::{Committer, Write};
pub(crate) use self::lease::HeldLease;
use self::parts::Ledger;
pub use self::reader::Pages;
pub(crate) use self::reader::first_keys;
use crate::backend::{Backend, Claim};
use crate::error::TermEndedSnafu;
use crate::retry::{Backoff, bounded};
use crate::{Error, Observer, Result, WriteBatch};

/// The right to read and write, from one election until the lease is lost or given up. Clones share the term, and
/// dropping the last one resigns.
#[derive(Clone)]
pub struct Term(Arc<Handle>);

struct Handle {
    shared: Arc<Shared>,
    queue: mpsc::UnboundedSender<Write>,
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.shared.ended.cancel();
        self.shared.lease.release_in_background();
    }
}

/// What a term has asked of the store so far. Repeated attempts count once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Transactions applied.
    pub transactions: u64,
    /// Batches applied.
    pub writes: u64,
    /// Read requests answered.
    pub reads: u64,
    /// Keys in those answers.
    pub keys_read: u64,
}

impl Term {
    /// Starts a term whose lease was asked for at `asked`.
    pub(crate) async fn start(
        backend: Arc<dyn Backend>,
        observer: Arc<dyn Observer>,
        claim: Claim,
        lease: HeldLease,
        asked: Instant,
    ) -> Result<Self> {
        let shared = Arc::new(Shared {
            backend,
            observer,
            claim,
            deadline: Mutex::new(asked + lease.ttl()),
            lease,
            ended: CancellationToken::new(),
            ledger: Ledger::default(),
            trouble: Mutex::default(),
            stats: Mutex::default(),
            questions_asked: AtomicU64::new(0),
            question_answered: tokio::sync::Mutex::new(0),
        });
        let (queue, writes) = mpsc::unbounded_channel();
        let term = Self(Arc::new(Handle { shared: shared.clone(), queue }));
        shared.spawn_vital(|shared| async move { lease::keep_alive(&shared).await });
        shared.spawn_vital(|shared| Committer::new(shared, writes).run());
        parts::start_sweep(shared).await?;
        Ok(term)
    }

    /// One more than the term before it, unless that one [passed](Self::pass) some. The first is 1.
    pub fn number(&self) -> u64 {
        self.0.shared.claim.term
    }

    /// Makes every later term higher than `term`, as when others remember terms that a restored store does not. This
    /// one keeps its number.
    pub async fn pass(&self, term: u64) -> Result<()> {
        let shared = &self.0.shared;
        shared.persist("raise the term", || shared.backend.pass_term(shared.claim, term), |_| ()).await
    }

    /// Whether the term has not ended and its lease cannot have run out, by this machine's clock.
    pub fn is_current(&self) -> bool {
        self.0.shared.is_current()
    }

    /// Asks the store whether the term still holds. Call it before an answer from a cache goes out, since a lease may be
    /// [cut short](crate::Watchdog) and a clock may stop. All who wait share one round trip.
    pub async fn confirm(&self) -> Result<()> {
        let shared = &self.0.shared;
        // A question that is already on its way may have been answered before this call began.
        let needed = shared.questions_asked.load(SeqCst) + 1;
        let mut answered = shared.question_answered.lock().await;
        if *answered < needed {
            let number = shared.questions_asked.fetch_add(1, SeqCst) + 1;
            let ask = || async {
                let leader = shared.backend.leader().await?;
                leader.filter(|leader| leader.term == shared.claim.term).map(drop).ok_or(Error::TermEnded)
            };
            shared.persist("confirm the term", ask, |_| ()).await?;
            *answered = number;
        }
        Ok(())
    }

    /// Waits until the term has ended, for whatever reason.
    pub async fn ended(&self) {
        self.0.shared.ended.cancelled().await;
    }

    /// Ends the term and frees the leader key, so that another candidate takes over at once. Writes that are still pending
    /// fail. If the store does not answer, this returns after one lease TTL or 10 seconds, whichever is less.
    pub async fn resign(&self) {
        self.0.shared.ended.cancel();
        self.0.shared.lease.release().await;
    }

    /// Stops at once, as a crash would: nothing more is sent, and the leader key stays taken until the lease runs out.
    pub fn end(&self) {
        self.0.shared.lease.abandon();
        self.0.shared.ended.cancel();
    }

    /// The value of a key. Sees every write whose [`Pending`] has resolved.
    pub async fn get(&self, key: impl AsRef<str>) -> Result<Option<Bytes>> {
        reader::get(&self.0.shared, key.as_ref()).await
    }

    /// All keys with a prefix, in bytewise order, as they were at one moment.
    pub async fn scan(&self, prefix: impl AsRef<str>) -> Result<Vec<(String, Bytes)>> {
        self.pages(prefix).collect().await
    }

    /// Like [`scan`](Self::scan), a few megabytes at a time.
    pub fn pages(&self, prefix: impl AsRef<str>) -> Pages {
        Pages::new(self.0.shared.clone(), prefix.as_ref())
    }

    /// Queues a batch behind all that were submitted before it. An error here means that it has no effect.
    ///
    /// This never waits, so it is the caller who bounds the queue, by bounding the writes that it leaves pending.
    pub fn submit(&self, batch: WriteBatch) -> Result<Pending> {
        batch.check()?;
        ensure!(self.is_current(), TermEndedSnafu);
        let (applied, pending) = oneshot::channel();
        self.0.queue.send(Write::new(batch, applied)).map_err(|_| Error::TermEnded)?;
        Ok(Pending(pending))
    }

    /// Submits a batch and waits until it has applied.
    pub async fn commit(&self, batch: WriteBatch) -> Result<()> {
        self.submit(batch)?.await
    }

    /// Why commits are stalled just now, if they are.
    pub fn trouble(&self) -> Option<String> {
        self.0.shared.trouble.lock().clone()
    }

    /// The counts so far.
    pub fn stats(&self) -> Stats {
        *self.0.shared.stats.lock()
    }
}

impl fmt::Debug for Term {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Term").field("number", &self.number()).field("current", &self.is_current()).finish()
    }
}

/// Resolves when a submitted batch has applied, or with [`Error::TermEnded`]. Dropping it cancels nothing.
#[derive(Debug)]
pub struct Pending(oneshot::Receiver<()>);

impl Future for Pending {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.0).poll(context).map_err(|_| Error::TermEnded)
    }
}

struct StepDownOnDrop(Arc<Shared>);

impl Drop for StepDownOnDrop {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.step_down("one of the term's tasks panicked");
        }
        self.0.ended.cancel();
    }
}

struct Shared {
    backend: Arc<dyn Backend>,
    observer: Arc<dyn Observer>,
    claim: Claim,
    lease: HeldLease,
    deadline: Mutex<Instant>,
    ended: CancellationToken,
    ledger: Ledger,
    trouble: Mutex<Option<String>>,
    stats: Mutex<Stats>,
    questions_asked: AtomicU64,
    question_answered: tokio::sync::Mutex<u64>,
}

impl Shared {
    fn deadline(&self) -> Instant {
        *self.deadline.lock()
    }

    /// A deadline that has passed stays passed: a term that was seen not to be current never is again.
    fn extend(&self, to: Instant) {
        let mut deadline = self.deadline.lock();
        if Instant::now() < *deadline {
            *deadline = to.max(*deadline);
        }
    }

    fn is_current(&self) -> bool {
        !self.ended.is_cancelled() && Instant::now() < self.deadline()
    }

    fn step_down(&self, reason: &str) {
        if !self.ended.is_cancelled() {
            tracing::warn!(term = self.claim.term, "stepping down: {reason}");
            self.ended.cancel();
            self.lease.release_in_background();
        }
    }

    async fn unless_ended<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            biased;
            () = self.ended.cancelled() => Err(Error::TermEnded),
            output = work => Ok(output),
        }
    }

    /// Runs a task that the term cannot do without. The task returns why it stopped; that, or its panic, ends the term.
    fn spawn_vital<F>(self: &Arc<Self>, task: impl FnOnce(Arc<Self>) -> F)
    where
        F: Future<Output = String> + Send + 'static,
    {
        let guard = StepDownOnDrop(self.clone());
        let task = task(self.clone());
        tokio::spawn(async move {
            let task = std::pin::pin!(task);
            // Dropped before the task, so that the term has ended by the time that its pending writes fail.
            let guard = guard;
            if let Ok(reason) = guard.0.unless_ended(task).await {
                guard.0.step_down(&reason);
            }
        });
    }

    /// Repeats a call until its outcome is known or the term ends.
    async fn persist<T, F>(&self, action: &'static str, call: impl Fn() -> F, failed: impl Fn(&Error)) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let mut backoff = Backoff::new(action);
        loop {
            match self.unless_ended(bounded(call())).await? {
                Err(Error::TermEnded) => {
                    self.step_down("the store no longer knows this server as the leader");
                    return Err(Error::TermEnded);
                }
                outcome @ (Ok(_) | Err(Error::Corrupt { .. })) => return outcome,
                Err(error) => {
                    failed(&error);
                    self.unless_ended(backoff.after(&error)).await?;
                }
            }
        }
    }
}
