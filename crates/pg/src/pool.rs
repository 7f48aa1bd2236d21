//! A bounded pool of sessions, which replaces those that break.

use std::ops::Deref;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

use crate::{CallerError, Error, Profile, Session, Target};

pub struct Pool<E> {
    target: Target,
    profile: Profile,
    prelude: String,
    wait: Duration,
    idle: Mutex<Vec<Session<E>>>,
    permits: Semaphore,
    was_refused: AtomicBool,
}

impl<E: CallerError> Pool<E> {
    /// Lends up to `size` sessions, and lets a caller `wait` for one. Each new session first runs the SQL `prelude`.
    pub fn new(target: Target, profile: Profile, prelude: String, size: usize, wait: Duration) -> Self {
        let (idle, was_refused) = Default::default();
        Self { target, profile, prelude, wait, idle, permits: Semaphore::new(size), was_refused }
    }

    pub fn target(&self) -> &Target {
        &self.target
    }

    pub async fn lease(&self) -> Result<Lease<'_, E>, E> {
        let permit = timeout(self.wait, self.permits.acquire()).await.map_err(|_| Error::Exhausted)?;
        let permit = permit.map_err(|_| closed())?;
        let idle = {
            let mut idle = self.idle.lock();
            idle.retain(|session| !session.client.is_closed());
            idle.pop()
        };
        let session = match idle {
            Some(session) => session,
            None => self.connect().await?,
        };
        Ok(Lease { pool: self, session: Some(session), is_clean: false, _permit: permit })
    }

    /// A session outside the pool's count.
    pub async fn connect(&self) -> Result<Session<E>, E> {
        let session = self.connect_without_prelude().await?;
        session.client.batch_execute(&self.prelude).await.map_err(Error::from)?;
        Ok(session)
    }

    pub async fn connect_without_prelude(&self) -> Result<Session<E>, Error> {
        if self.permits.is_closed() {
            return Err(closed());
        }
        let connected = self.target.connect(&self.profile).await;
        self.was_refused.store(matches!(connected, Err(Error::Refused { .. })), Ordering::Relaxed);
        connected
    }

    /// If the last new session was refused, tries another. The open ones may well work, since a change to the
    /// database's or the role's settings reaches only new sessions.
    pub async fn recheck(&self) -> Result<(), Error> {
        if self.was_refused.load(Ordering::Relaxed) {
            self.connect_without_prelude().await?;
        }
        Ok(())
    }

    pub fn close(&self) {
        self.permits.close();
        self.idle.lock().clear();
    }
}

fn closed() -> Error {
    Error::unavailable("the node has stopped")
}

/// A session on loan. Unless it is [finished](Self::finish) it is closed, which rolls back what it had begun.
pub struct Lease<'a, E> {
    pool: &'a Pool<E>,
    session: Option<Session<E>>,
    is_clean: bool,
    _permit: SemaphorePermit<'a>,
}

impl<E: CallerError> Lease<'_, E> {
    /// Commits after a success, and rolls back after a failure.
    pub async fn finish<T>(&mut self, result: Result<T, E>) -> Result<T, E> {
        let ended = self.client.batch_execute(if result.is_ok() { "COMMIT" } else { "ROLLBACK" }).await;
        self.is_clean = ended.is_ok();
        let value = result?;
        ended?;
        Ok(value)
    }
}

impl<E> Deref for Lease<'_, E> {
    type Target = Session<E>;

    fn deref(&self) -> &Session<E> {
        self.session.as_ref().expect("a lease holds its session until it is dropped")
    }
}

impl<E> Drop for Lease<'_, E> {
    fn drop(&mut self) {
        match self.session.take() {
            Some(session) if !self.is_clean => session.abort(),
            Some(session) if !self.pool.permits.is_closed() => self.pool.idle.lock().push(session),
            _ => {}
        }
    }
}
