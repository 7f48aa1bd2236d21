//! Watches that carry on across a failover, from where they left off.

use metasrv_proto::status::is_retryable;
use metasrv_proto::v1::{
    CatalogEdit, Procedure, WatchCatalogRequest, WatchCatalogResponse, WatchProceduresRequest, WatchProceduresResponse,
};
use tonic::Streaming;

use crate::client::{Client, Effect};
use crate::connect::Backoff;
use crate::error::{Error, Result};

/// # Watches
impl Client {
    /// Reports the live procedures, those that ended after a [cursor](ProcedureWatch::cursor), and then each change.
    pub async fn watch_procedures(&self, after_cursor: Option<u64>) -> Result<ProcedureWatch> {
        let mut watch = ProcedureWatch { client: self.clone(), cursor: after_cursor, feed: Feed::new() };
        // The first message fixes where "now" is, so that a failover right after it loses nothing.
        while watch.cursor.is_none() {
            watch.receive().await?;
        }
        Ok(watch)
    }

    /// Follows schemas and routes without gaps: from a snapshot, or after a revision.
    pub fn watch_catalog(&self, after_revision: Option<u64>) -> CatalogWatch {
        CatalogWatch {
            client: self.clone(),
            revision: after_revision,
            partial: CatalogChange::default(),
            feed: Feed::new(),
        }
    }
}

/// A stream that may break, and be opened again.
struct Feed<T> {
    stream: Option<Streaming<T>>,
    /// Present from a break until the next message, so that a stream that keeps breaking is not reopened in a hot loop.
    backoff: Option<Backoff>,
}

impl<T> Feed<T> {
    fn new() -> Self {
        Self { stream: None, backoff: None }
    }

    /// `None` means that the stream must be opened again.
    async fn receive(&mut self) -> Result<Option<T>> {
        let Some(stream) = &mut self.stream else { return Ok(None) };
        let status = match stream.message().await {
            Ok(Some(message)) => {
                self.backoff = None;
                return Ok(Some(message));
            }
            Ok(None) => None,
            Err(status) => Some(status),
        };
        self.stream = None;
        if let Some(refusal) = status.filter(|status| !is_retryable(status)) {
            return Err(Error::refused(&refusal));
        }
        self.backoff.get_or_insert_with(Backoff::new).pause().await;
        Ok(None)
    }
}

/// Procedures as they change. Changes to a live procedure may be merged or repeated; its end is never skipped.
pub struct ProcedureWatch {
    client: Client,
    cursor: Option<u64>,
    feed: Feed<WatchProceduresResponse>,
}

impl ProcedureWatch {
    /// The next change. Cancel-safe, and after an error it may be called again.
    pub async fn next(&mut self) -> Result<Procedure> {
        loop {
            if let Some(procedure) = self.receive().await? {
                return Ok(procedure);
            }
        }
    }

    /// Where a new watch would go on from.
    pub fn cursor(&self) -> u64 {
        self.cursor.unwrap_or_default()
    }

    async fn receive(&mut self) -> Result<Option<Procedure>> {
        if self.feed.stream.is_none() {
            let request = WatchProceduresRequest { after_cursor: self.cursor };
            let opening = self.client.call(Effect::None, request, |to, request| async move {
                to.procedures().watch_procedures(request).await
            });
            self.feed.stream = Some(opening.await?);
        }
        Ok(self.feed.receive().await?.and_then(|message| {
            self.cursor = Some(message.cursor);
            message.procedure
        }))
    }
}

/// Edits to apply together.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct CatalogChange {
    /// The edits are a snapshot, which replaces everything received before.
    pub reset: bool,
    /// The objects that were put or removed.
    pub edits: Vec<CatalogEdit>,
    /// The catalog's revision after them.
    pub revision: u64,
}

/// The catalog's changes, in order and without gaps.
pub struct CatalogWatch {
    client: Client,
    revision: Option<u64>,
    partial: CatalogChange,
    feed: Feed<WatchCatalogResponse>,
}

impl CatalogWatch {
    /// The next whole snapshot or change. Cancel-safe, and after an error it may be called again.
    pub async fn next(&mut self) -> Result<CatalogChange> {
        loop {
            if self.feed.stream.is_none() {
                self.partial = CatalogChange::default();
                let request = WatchCatalogRequest { after_revision: self.revision };
                let opening = self.client.call(Effect::None, request, |to, request| async move {
                    to.catalog().watch_catalog(request).await
                });
                self.feed.stream = Some(opening.await?);
            }
            let Some(message) = self.feed.receive().await? else { continue };
            if message.reset {
                self.partial = CatalogChange { reset: true, ..CatalogChange::default() };
            }
            self.partial.edits.extend(message.edits);
            if let Some(revision) = message.revision {
                self.revision = Some(revision);
                return Ok(CatalogChange { revision, ..std::mem::take(&mut self.partial) });
            }
        }
    }
}

impl std::fmt::Debug for ProcedureWatch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ProcedureWatch").field("cursor", &self.cursor).finish_non_exhaustive()
    }
}

impl std::fmt::Debug for CatalogWatch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("CatalogWatch").field("revision", &self.revision).finish_non_exhaustive()
    }
}
