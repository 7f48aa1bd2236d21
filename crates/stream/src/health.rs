//! Whether an actor is failing, and whether its figures are current. It outlasts the actor's attempts.

use metasrv_catalog::job::{ActorState, ActorStatus};
use tokio::time::Instant;

use crate::limits::{MEASUREMENT_LIFE, PASSING_ERROR_PATIENCE, SILENCE_PATIENCE};
use crate::{Error, ErrorKind};

pub(crate) struct Health {
    /// When the lag was last measured, or else when the actor started.
    measured_at: Instant,
    /// The attempts that have failed since. `None` before the first measurement.
    failed_since: Option<u32>,
    /// The last error, and since when there has been one.
    failure: Option<(Error, Instant)>,
}

impl Default for Health {
    fn default() -> Self {
        Self { measured_at: Instant::now(), failed_since: None, failure: None }
    }
}

impl Health {
    pub fn measured(&mut self) {
        (self.measured_at, self.failed_since) = (Instant::now(), Some(0));
    }

    pub fn failed(&mut self, error: Error) {
        self.failed_since = self.failed_since.map(|count| count.saturating_add(1));
        self.failure = Some((error, self.failure.as_ref().map_or_else(Instant::now, |(_, since)| *since)));
    }

    pub fn recovered(&mut self) {
        self.failure = None;
    }

    /// Amends what the actor says of itself. `awaited` is what it may be waiting for without any error.
    pub fn amend(&self, mut status: ActorStatus, awaited: &str) -> ActorStatus {
        let age = self.measured_at.elapsed();
        // An actor that fails on a row measures anew at each attempt. One that fails twice in a row cannot measure.
        status.is_stale = age > MEASUREMENT_LIFE || self.failed_since.is_none_or(|count| count > 1);
        if let Some((error, since)) = &self.failure {
            if error.kind != ErrorKind::Passing || since.elapsed() > PASSING_ERROR_PATIENCE {
                status.state = ActorState::Stopped;
            }
            status.error.get_or_insert_with(|| error.clone().into());
        } else if age > SILENCE_PATIENCE {
            let silence = Error::passing(format!("it has waited {} s for {awaited}", age.as_secs()));
            status.error.get_or_insert_with(|| silence.with_fix("If it lasts, check that they are up").into());
        }
        status
    }
}

#[cfg(test)]
mod tests {
    use metasrv_types::{FragmentId, JobId};
    use tokio::time::advance;

    use super::*;

    fn report(health: &Health) -> (ActorState, bool, Option<String>) {
        let status = ActorStatus {
            job: JobId(1),
            actor: FragmentId(1),
            version: 1,
            state: ActorState::Running,
            lag_bytes: 0,
            retained_wal_bytes: 0,
            is_stale: false,
            snapshot: None,
            error: None,
        };
        let status = health.amend(status, "its source");
        (status.state, status.is_stale, status.error.map(|error| error.cause))
    }

    #[tokio::test(start_paused = true)]
    async fn an_actor_that_hangs_without_an_error_says_so() {
        let mut health = Health::default();
        assert_eq!(report(&health), (ActorState::Running, true, None));
        health.measured();
        assert_eq!(report(&health), (ActorState::Running, false, None));
        advance(SILENCE_PATIENCE).await;
        assert_eq!(report(&health), (ActorState::Running, true, None));
        advance(SILENCE_PATIENCE).await;
        assert_eq!(report(&health).2.unwrap(), "it has waited 20 s for its source");
    }

    #[tokio::test(start_paused = true)]
    async fn an_error_that_might_have_passed_and_did_not_counts_as_a_stop() {
        let (mut health, cause) = (Health::default(), Some("refused".to_owned()));
        health.measured();
        health.failed(Error::passing("refused"));
        assert_eq!(report(&health), (ActorState::Running, false, cause.clone()));
        health.failed(Error::passing("refused"));
        assert_eq!(report(&health), (ActorState::Running, true, cause.clone()));
        advance(2 * PASSING_ERROR_PATIENCE).await;
        health.measured();
        assert_eq!(report(&health), (ActorState::Stopped, false, cause));
        health.recovered();
        assert_eq!(report(&health), (ActorState::Running, false, None));
    }
}
