//! Slows a region's writers while the target catches up, so that they add half as much as it takes.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{MutexGuard, Notify};
use tokio::time::{Instant, timeout_at};

use crate::limits::{MOVE_CAUGHT_UP_BYTES, MOVE_LONGEST_PAUSE, MOVE_SHORTEST_PAUSE};

#[derive(Default)]
pub(super) struct Pacer {
    queue: tokio::sync::Mutex<()>,
    /// `None` while writers go freely.
    credit: Mutex<Option<Credit>>,
    changed: Notify,
}

#[derive(Clone, Copy)]
struct Credit {
    bytes: i64,
    granted: Instant,
    /// Writers do not wait longer than this for a target that has stopped fetching.
    patience: Duration,
}

impl Pacer {
    /// Waits until a write may begin. The writer keeps its turn until it has been [charged](Self::charge).
    pub async fn turn(&self, lag_bytes: impl Fn() -> u64) -> Option<MutexGuard<'_, ()>> {
        if self.credit.lock().is_none() {
            return None;
        }
        let turn = self.queue.lock().await;
        loop {
            let changed = self.changed.notified();
            let owing = self.credit.lock().filter(|credit| credit.bytes <= 0 && lag_bytes() > MOVE_CAUGHT_UP_BYTES);
            let Some(Credit { granted, patience, .. }) = owing else { return Some(turn) };
            if timeout_at(granted + patience, changed).await.is_err() {
                return Some(turn);
            }
        }
    }

    pub fn charge(&self, bytes: usize) {
        if let Some(credit) = &mut *self.credit.lock() {
            credit.bytes -= bytes as i64;
        }
    }

    /// The target has taken `bytes`, and `lag_bytes` are left.
    pub fn grant(&self, bytes: usize, lag_bytes: u64) {
        let mut credit = self.credit.lock();
        // Writers never owe more than what is left to fetch.
        let debt = credit.map_or(0, |last| last.bytes.clamp(-lag_bytes.cast_signed(), 0));
        let interval = credit.map_or(Duration::ZERO, |last| last.granted.elapsed());
        let patience = (2 * interval).clamp(MOVE_SHORTEST_PAUSE, MOVE_LONGEST_PAUSE);
        *credit = Some(Credit { bytes: debt + bytes as i64 / 2, granted: Instant::now(), patience });
        self.changed.notify_waiters();
    }

    pub fn stop(&self) {
        *self.credit.lock() = None;
        self.changed.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    const BEHIND: u64 = 100 * MOVE_CAUGHT_UP_BYTES;

    #[tokio::test(start_paused = true)]
    async fn writers_get_half_of_what_the_target_takes_and_outlast_a_target_that_stops() {
        let pacer = Pacer::default();
        let may_write = |lag| pacer.turn(move || lag).now_or_never().is_some();
        assert!(may_write(BEHIND));
        pacer.grant(1000, BEHIND);
        assert!(may_write(BEHIND));
        pacer.charge(1000);
        assert!(!may_write(BEHIND) && may_write(MOVE_CAUGHT_UP_BYTES));
        pacer.grant(1000, BEHIND);
        assert!(!may_write(BEHIND));
        pacer.grant(1000, BEHIND);
        assert!(may_write(BEHIND));

        pacer.charge(1000);
        let started = Instant::now();
        pacer.turn(|| BEHIND).await;
        assert!((MOVE_SHORTEST_PAUSE..MOVE_LONGEST_PAUSE).contains(&started.elapsed()));
    }
}
