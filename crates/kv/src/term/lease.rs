//! Keeping a term's lease alive, and giving it back.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::time::{Instant, sleep_until};

use super::Shared;
use crate::Error;
use crate::backend::{Backend, Lease};
use crate::limits::{CALL_TIMEOUT, RENEWALS_PER_TTL};
use crate::retry::{Backoff, within};

/// A lease that is released when dropped, so that nobody has to wait for it to run out.
pub(crate) struct HeldLease {
    backend: Arc<dyn Backend>,
    lease: Lease,
    held: AtomicBool,
}

impl HeldLease {
    pub fn new(backend: Arc<dyn Backend>, lease: Lease) -> Self {
        Self { backend, lease, held: AtomicBool::new(true) }
    }

    pub(super) fn ttl(&self) -> Duration {
        self.lease.ttl
    }

    /// Leaves the lease to run out.
    pub(super) fn abandon(&self) {
        self.held.store(false, Ordering::Relaxed);
    }

    pub(super) async fn release(&self) {
        release(self.backend.clone(), self.lease).await;
        self.abandon();
    }

    pub(super) fn release_in_background(&self) {
        if self.held.swap(false, Ordering::Relaxed)
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(release(self.backend.clone(), self.lease));
        }
    }
}

impl Drop for HeldLease {
    fn drop(&mut self) {
        self.release_in_background();
    }
}

/// Gives up after one TTL, when the lease has run out by itself.
async fn release(backend: Arc<dyn Backend>, lease: Lease) {
    let attempts = async {
        let mut backoff = Backoff::new("release the lease");
        while let Err(error) = backend.release(lease.id).await {
            backoff.after(&error).await;
        }
    };
    let _ = tokio::time::timeout(lease.ttl.min(CALL_TIMEOUT), attempts).await;
}

/// Renews the lease until it is lost, and returns why. Renewals overlap, so that a slow one neither holds up the next
/// nor is wasted.
pub(super) async fn keep_alive(shared: &Shared) -> String {
    let ttl = shared.lease.ttl();
    let interval = ttl / RENEWALS_PER_TTL;
    let mut next = Instant::now() + interval;
    let mut renewals = FuturesUnordered::new();
    let mut failure = None;
    loop {
        tokio::select! {
            biased;
            () = sleep_until(shared.deadline()) => {
                let cause = failure.map(|error| format!(": {error}")).unwrap_or_default();
                return format!("the lease was not renewed within {ttl:?}{cause}");
            }
            Some(renewal) = renewals.next() => match renewal {
                Ok(deadline) => {
                    shared.extend(deadline);
                    failure = None;
                }
                Err(Error::TermEnded) => return "the lease or the leader key is gone".to_owned(),
                Err(error) => failure = Some(error),
            },
            () = sleep_until(next) => {
                // The store restarts the lease no earlier than this, so the local deadline is never the later one.
                let sent = Instant::now();
                next = sent + interval;
                renewals.push(async move { within(ttl, shared.backend.renew(shared.claim)).await.map(|()| sent + ttl) });
            }
        }
    }
}
