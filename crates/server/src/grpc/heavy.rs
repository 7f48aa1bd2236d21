//! Work that computes for long: a few jobs at once on threads of their own, behind a bounded queue.

use std::sync::Arc;

use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tonic::Code;

use super::refusal::{Refusal, Result};
use crate::limits::{HEAVY_QUEUE_BYTES, LEAST_QUEUED_BYTES, MAX_HEAVY_JOBS};

pub(super) struct HeavyJobs {
    turns: Arc<Semaphore>,
    /// A permit for each byte that may wait.
    queue: Semaphore,
}

impl HeavyJobs {
    pub fn new() -> Self {
        Self { turns: Arc::new(Semaphore::new(MAX_HEAVY_JOBS)), queue: Semaphore::new(HEAVY_QUEUE_BYTES) }
    }

    /// Runs `work`, for a request of `bytes`. Once started it runs to its end, so it must wait for nothing but the store.
    pub async fn run<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let place = self.queue.try_acquire_many(bytes.clamp(LEAST_QUEUED_BYTES, HEAVY_QUEUE_BYTES) as u32);
        let place = place.map_err(|_| {
            let (size, count) = (HEAVY_QUEUE_BYTES >> 20, HEAVY_QUEUE_BYTES / LEAST_QUEUED_BYTES);
            let message = format!(
                "too many files, dry runs and dumps wait for their turn: the limit is {count}, or {size} MiB. Try later"
            );
            Refusal::new(Code::ResourceExhausted, message)
        })?;
        let turn = self.turns.clone().acquire_owned().await;
        drop(place);
        let runtime = Handle::current();
        let job = move || {
            let _turn = turn;
            runtime.block_on(work)
        };
        tokio::task::spawn_blocking(job).await?
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use futures::future::join_all;
    use tonic::Status;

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
}
