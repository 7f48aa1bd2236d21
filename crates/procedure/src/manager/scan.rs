//! Reading every procedure: history by ranges of keys, where a list reads each record alone.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use metasrv_kv::{Bytes, Pages};

use super::{Manager, Shared};
use crate::stored::id_in;
use crate::{Error, ProcedureId, ProcedureInfo, Result, stored};

/// Every procedure once, with its detail: first those that were live when the scan began, and then history, by id.
pub struct Scan {
    shared: Arc<Shared>,
    /// These may end while the scan runs, and then turn up in history too.
    were_live: BTreeSet<ProcedureId>,
    live: std::vec::IntoIter<ProcedureId>,
    pages: Pages,
    page: std::vec::IntoIter<(String, Bytes)>,
}

impl Manager {
    /// Starts to read every procedure, live and finished. It is much quicker than paging through [`list`](Self::list).
    pub async fn scan(&self) -> Result<Scan> {
        let shared = self.shared.clone();
        // The index stands in for a record that cannot be read.
        shared.within_term(shared.history_ready.cancelled()).await?;
        let live: Vec<_> = {
            let state = shared.state.lock();
            state.by_ticket.values().filter(|live| live.lock().is_stored()).map(|live| live.id).collect()
        };
        Ok(Scan {
            were_live: live.iter().copied().collect(),
            live: live.into_iter(),
            pages: shared.term.pages(stored::FINISHED),
            page: Default::default(),
            shared,
        })
    }
}

impl Scan {
    /// The next procedure, or `None` at the end.
    pub async fn next(&mut self) -> Result<Option<Arc<ProcedureInfo>>> {
        loop {
            tokio::task::consume_budget().await;
            if let Some(id) = self.live.next() {
                match self.shared.get(id).await {
                    Err(Error::NotFound { .. }) => {}
                    found => return found.map(Some),
                }
            } else if let Some((key, bytes)) = self.page.next() {
                let id = id_in(&key)?;
                if !self.were_live.contains(&id) {
                    return self.shared.read_finished(id, key, &bytes).map(Some);
                }
            } else {
                let Some(page) = self.pages.next().await? else { return self.shared.if_current(None) };
                self.page = page.into_iter();
            }
        }
    }
}

impl fmt::Debug for Scan {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Scan").finish_non_exhaustive()
    }
}
