//! Waiting for a condition.

use std::panic::Location;
use std::time::{Duration, Instant};

/// A deadline that a correct program meets even on a loaded machine.
pub const PATIENCE: Duration = Duration::from_secs(60);

const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Blocks until the condition holds, and panics if it does not within `deadline`.
#[track_caller]
pub fn until(deadline: Duration, mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < deadline, "the condition did not hold within {deadline:?}");
        std::thread::sleep(POLL_INTERVAL);
    }
}

/// [`until`] on tokio's clock. The deadline also cuts short a condition that hangs.
#[track_caller]
pub fn until_async(deadline: Duration, mut condition: impl AsyncFnMut() -> bool) -> impl Future<Output = ()> {
    let caller = Location::caller();
    async move {
        let poll = async {
            while !condition().await {
                tokio::time::sleep(POLL_INTERVAL).await;
            }
        };
        let held = tokio::time::timeout(deadline, poll).await.is_ok();
        assert!(held, "the condition at {caller} did not hold within {deadline:?}");
    }
}
