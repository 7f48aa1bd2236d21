//! Work that computes for long: a few jobs at once on threads of their own, behind a bounded queue.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use metasrv_proto::status::Reason;
use tokio::runtime::Handle;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

use super::refusal::{Refusal, Result};
use crate::limits::{HEAVY_PATIENCE, HEAVY_QUEUE_BYTES, LEAST_QUEUED_BYTES, MAX_HEAVY_JOBS, MAX_IDLE_HEAVY_JOBS};

pub(super) struct HeavyJobs {
    turns: Arc<Semaphore>,
    /// A permit for each job that may wait for a source without a turn.
    idle: Arc<Semaphore>,
    /// A permit for each byte of the requests that wait or run.
    queue: Semaphore,
}

impl HeavyJobs {
    pub fn new() -> Self {
        let [turns, idle] = [MAX_HEAVY_JOBS, MAX_IDLE_HEAVY_JOBS].map(|permits| Arc::new(Semaphore::new(permits)));
        Self { turns, idle, queue: Semaphore::new(HEAVY_QUEUE_BYTES) }
    }

    /// Runs `work`, for a request of `bytes`. If the caller leaves, the work ends the next time that it yields.
    pub async fn run<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let place = self.queue.try_acquire_many(bytes.clamp(LEAST_QUEUED_BYTES, HEAVY_QUEUE_BYTES) as u32);
        let _place = place.map_err(|_| {
            let (size, count) = (HEAVY_QUEUE_BYTES >> 20, HEAVY_QUEUE_BYTES / LEAST_QUEUED_BYTES);
            let message = format!(
                "too many files, dry runs and dumps wait for their turn: the limit is {count}, or {size} MiB. Try later"
            );
            Refusal::new(Reason::Overloaded, message)
        })?;
        let turn = self.turns.clone().acquire_owned().await.ok();
        let (runtime, left) = (Handle::current(), CancellationToken::new());
        let _leave = left.clone().drop_guard();
        let work = take_turns(work, turn, self.turns.clone(), self.idle.clone());
        let output = tokio::task::spawn_blocking(move || runtime.block_on(left.run_until_cancelled(work))).await?;
        output.unwrap_or_else(|| Err(Refusal::new(Reason::Cancelled, "the client has left")))
    }
}

struct Wakeup(Notify);

impl Wake for Wakeup {
    fn wake(self: Arc<Self>) {
        self.0.notify_one();
    }
}

/// Runs `work` only while it has a turn, and lets others have the turn while the work waits, as for a silent source.
async fn take_turns<T>(
    work: impl Future<Output = T>,
    mut turn: Option<OwnedSemaphorePermit>,
    turns: Arc<Semaphore>,
    idle: Arc<Semaphore>,
) -> T {
    let (mut work, wakeup) = (pin!(work), Arc::new(Wakeup(Notify::new())));
    let waker = Waker::from(wakeup.clone());
    loop {
        if let Poll::Ready(output) = work.as_mut().poll(&mut Context::from_waker(&waker)) {
            return output;
        }
        tokio::task::yield_now().await;
        while tokio::time::timeout(HEAVY_PATIENCE, wakeup.0.notified()).await.is_err() {
            if let Ok(_idle) = idle.try_acquire() {
                drop(turn.take());
                wakeup.0.notified().await;
                turn = turns.clone().acquire_owned().await.ok();
                break;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use futures::future::join_all;
    use tonic::Status;

    use tonic::Code;

    use super::*;

    #[tokio::test]
    async fn a_full_queue_refuses_at_once_and_has_room_again_afterwards() {
        let jobs = HeavyJobs::new();
        let run = async |bytes| jobs.run(bytes, async { Ok(()) }).await.map_err(|refusal| Status::from(refusal).code());
        let busy = jobs.turns.acquire_many(MAX_HEAVY_JOBS as u32).await;
        let mut waiting = Box::pin(join_all([run(HEAVY_QUEUE_BYTES - LEAST_QUEUED_BYTES), run(0)]));
        assert!((&mut waiting).now_or_never().is_none());
        assert_eq!(run(0).await, Err(Code::ResourceExhausted));
        drop(busy);
        assert_eq!(waiting.await, [Ok(()), Ok(())]);
        assert_eq!(run(HEAVY_QUEUE_BYTES).await, Ok(()));
    }

    #[tokio::test]
    async fn jobs_that_wait_or_whose_callers_have_left_hold_up_no_other() {
        let jobs = HeavyJobs::new();
        let endless = async || -> Result<()> {
            loop {
                tokio::task::yield_now().await;
            }
        };
        for _ in 0..MAX_HEAVY_JOBS {
            assert!(jobs.run(0, endless()).now_or_never().is_none());
        }
        let waiting = join_all((0..MAX_HEAVY_JOBS).map(|_| jobs.run(0, std::future::pending::<Result<()>>())));
        tokio::select! {
            biased;
            _ = waiting => unreachable!(),
            done = jobs.run(0, async { Ok(7) }) => assert_eq!(done.ok(), Some(7)),
        }
    }
}
