//! Time-outs and back-off for calls to a back end.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use crate::limits::{CALL_TIMEOUT, FIRST_RETRY_DELAY, MAX_RETRY_DELAY, WARNING_INTERVAL};
use crate::{Error, Result};

/// Turns a call that takes too long into an unknown outcome.
pub(crate) async fn bounded<T>(call: impl Future<Output = Result<T>>) -> Result<T> {
    within(CALL_TIMEOUT, call).await
}

pub(crate) async fn within<T>(limit: Duration, call: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(limit, call).await.unwrap_or_else(|_| Err(Error::unavailable(format!("no answer within {limit:?}"))))
}

/// Growing pauses between attempts. There is no jitter: a store has only a few clients.
pub(crate) struct Backoff {
    action: &'static str,
    delay: Duration,
    warned: Option<Instant>,
}

impl Backoff {
    pub fn new(action: &'static str) -> Self {
        Self { action, delay: FIRST_RETRY_DELAY, warned: None }
    }

    pub async fn after(&mut self, error: &Error) {
        if self.warned.is_none_or(|at| at.elapsed() >= WARNING_INTERVAL) {
            tracing::warn!("cannot {} yet, still trying: {error}", self.action);
            self.warned = Some(Instant::now());
        }
        sleep(self.delay).await;
        self.delay = MAX_RETRY_DELAY.min(self.delay * 2);
    }
}
