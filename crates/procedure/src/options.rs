//! The adjustable bounds of a manager, and its sources of time and randomness.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use backon::{BackoffBuilder, ExponentialBuilder};

use crate::Observer;

/// How a [`Manager`](crate::Manager) behaves. Start from `Options::default()` and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// Attempts of one step before the procedure pauses.
    pub max_attempts: u32,
    /// The first back-off. Each later one doubles, and gets up to as much again as jitter.
    pub min_backoff: Duration,
    /// The longest back-off, before jitter.
    pub max_backoff: Duration,
    /// How long one attempt of a step may take, unless the procedure says otherwise.
    pub step_timeout: Duration,
    /// How many finished procedures are kept.
    pub history_count: usize,
    /// How much of the store finished procedures may take.
    pub history_bytes: u64,
    /// How long finished procedures are kept.
    pub history_age: Duration,
    /// How many procedures may hold locks or need none.
    pub max_running: usize,
    /// How many procedures may wait for locks in all.
    pub max_queued: usize,
    /// How many procedures may wait for one exclusive key.
    pub max_queued_per_key: usize,
    /// The wall clock, for ids, events and the age of history. Delays use tokio's clock.
    pub clock: Clock,
    /// Seeds ids and jitter, together with the term.
    pub seed: u64,
    /// Hears of ends and of waits for locks, for metrics.
    pub observer: Arc<dyn Observer>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            max_attempts: 12,
            min_backoff: Duration::from_millis(50),
            max_backoff: Duration::from_secs(5),
            step_timeout: Duration::from_secs(30),
            history_count: 100_000,
            history_bytes: 512 << 20,
            history_age: Duration::from_secs(7 * 24 * 60 * 60),
            max_running: 50_000,
            max_queued: 100_000,
            max_queued_per_key: 16_384,
            clock: Clock::new(SystemTime::now),
            seed: fastrand::u64(..),
            observer: Arc::new(()),
        }
    }
}

impl Options {
    /// The delay after the given number of failed attempts.
    pub(crate) fn backoff(&self, attempts: u32, jitter_seed: u64) -> Duration {
        let mut delays = ExponentialBuilder::new()
            .with_min_delay(self.min_backoff)
            .with_max_delay(self.max_backoff)
            .without_max_times()
            .with_jitter()
            .with_jitter_seed(jitter_seed)
            .build();
        delays.nth(attempts.saturating_sub(1).min(u64::BITS) as usize).unwrap_or(self.max_backoff)
    }
}

/// A source of wall-clock time.
#[derive(Clone)]
pub struct Clock(Arc<dyn Fn() -> SystemTime + Send + Sync>);

impl Clock {
    /// A clock that asks `now`.
    pub fn new(now: impl Fn() -> SystemTime + Send + Sync + 'static) -> Self {
        Self(Arc::new(now))
    }

    /// A clock that reads `start` now and then follows tokio's, which tests can pause and advance.
    pub fn following_tokio(start: SystemTime) -> Self {
        let origin = tokio::time::Instant::now();
        Self::new(move || start + origin.elapsed())
    }

    /// The time since the Unix epoch.
    pub fn since_epoch(&self) -> Duration {
        self.0().duration_since(UNIX_EPOCH).unwrap_or_default()
    }

    pub(crate) fn now_ms(&self) -> u64 {
        self.since_epoch().as_millis() as u64
    }
}

impl fmt::Debug for Clock {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Clock")
    }
}
