//! A manager for one term after another.

use metasrv_kv::{Candidate, Store, Term};

use super::Manager;
use crate::{Error, Options, Registry, Result};

impl Manager {
    /// Campaigns, starts a manager and gives it to `serve`. If the term ends first, `serve` is dropped and all this
    /// starts over, so it should submit under request ids. Once `serve` returns, it resigns.
    pub async fn lead<T>(
        store: &Store,
        candidate: &Candidate,
        options: Options,
        mut registry: impl FnMut(&Term) -> Registry,
        mut serve: impl AsyncFnMut(Manager) -> Result<T>,
    ) -> Result<T> {
        loop {
            let term = store.campaign(candidate).await?;
            let serving = async { serve(Self::start(term.clone(), registry(&term), options.clone()).await?).await };
            let outcome = tokio::select! {
                biased;
                outcome = serving => outcome,
                () = term.ended() => Err(Error::TermEnded),
            };
            term.resign().await;
            if !matches!(outcome, Err(Error::TermEnded)) {
                return outcome;
            }
        }
    }
}
