//! The driver that follows a source's log.
//!
//! A change's position is the LSN of its transaction's commit record and its number in that transaction, from 1. Number
//! 0 at any LSN stands for all the transactions that committed before it. A replay gives the same positions again.

use std::sync::Arc;

use async_trait::async_trait;
use futures::FutureExt;
use metasrv_catalog::job::{ChangeEvent, EventColumn, EventTable, EventType, Lsn, Position, ReplicaIdentity};
use metasrv_types::quote_identifier;
use tokio::task::coop::unconstrained;
use tokio::time::sleep;
use tokio_postgres::Client;
use tokio_util::sync::CancellationToken;

use super::driver::{CheckpointPolicy, ControlSignal, PositionedEvent, SourceDriver, SourceEvent, StopReason, Window};
use super::recopy::Recopy;
use super::replication::{ChangeStream, Received};
use super::status::Status;
use crate::limits::{BUSY_POLL_WAIT, IDLE_POLL_WAIT, POLL_BYTES, POLL_ROWS};
use crate::source::Feed;
use crate::{Result, postgres};

pub(super) struct LogDriver<'a> {
    feed: Feed<'a>,
    client: &'a Client,
    stream: ChangeStream,
    recopy: Recopy<'a>,
    status: Arc<Status>,
    stop: &'a CancellationToken,
    transaction: Option<Transaction>,
    /// How far the log is read, handed to the runtime, and sunk.
    read: Position,
    emitted: Position,
    sunk: Position,
    events: Vec<PositionedEvent<Position>>,
    /// A relation has arrived, and nothing after it has been read.
    is_at_relation: bool,
    flaw: Option<Flaw>,
    changes_sunk: u64,
}

struct Transaction {
    id: u32,
    /// Of its last change.
    position: Position,
    has_events: bool,
}

/// Why the changes that follow a relation cannot be applied as they are.
struct Flaw {
    cause: String,
    /// The rows only lack a column, so they are worth applying until a snapshot fills it in.
    is_usable: bool,
}

impl<'a> LogDriver<'a> {
    pub fn new(
        feed: Feed<'a>,
        client: &'a Client,
        stream: ChangeStream,
        recopy: Recopy<'a>,
        start: Lsn,
        status: Arc<Status>,
        stop: &'a CancellationToken,
    ) -> Self {
        let start = before(start);
        Self {
            feed,
            client,
            stream,
            recopy,
            status,
            stop,
            transaction: None,
            read: start,
            emitted: start,
            sunk: start,
            events: Vec::new(),
            is_at_relation: false,
            flaw: None,
            changes_sunk: 0,
        }
    }

    pub fn changes_sunk(&self) -> u64 {
        self.changes_sunk
    }

    /// Returns the size of what was received.
    fn take(&mut self, received: Received) -> Result<usize> {
        let (event, bytes) = match received {
            Received::Event(event, bytes) => (event, bytes),
            Received::Reached(lsn) => {
                if self.transaction.is_none() {
                    self.read = self.read.max(before(lsn));
                }
                return Ok(0);
            }
        };
        match &event.event_type {
            &EventType::Begin { transaction_id: id, final_lsn, .. } => {
                self.transaction = Some(Transaction { id, position: before(final_lsn), has_events: false });
            }
            &EventType::Commit { end_lsn, .. } => {
                self.read = self.read.max(before(end_lsn));
                if self.transaction.take().is_some_and(|transaction| transaction.has_events) {
                    self.emit(self.read, SourceEvent::Change(event));
                }
            }
            EventType::Relation { table, columns } => {
                self.flaw = self.flaw_of(table, columns);
                self.is_at_relation = true;
            }
            EventType::Message { transactional: true, .. } => self.take_message(event.lsn),
            EventType::Message { .. } | EventType::Type { .. } | EventType::Origin { .. } => {}
            _ => self.take_change(event)?,
        }
        Ok(bytes)
    }

    /// Counts a change or a message of the open transaction.
    fn next_position(&mut self) -> Position {
        if let Some(transaction) = &mut self.transaction {
            transaction.position.change += 1;
            self.read = transaction.position;
        }
        self.read
    }

    fn take_message(&mut self, lsn: Lsn) {
        let position = self.next_position();
        for event in self.recopy.arrive(lsn, position).into_iter().flatten() {
            self.emit(position, event);
        }
    }

    fn take_change(&mut self, change: ChangeEvent) -> Result<()> {
        let position = self.next_position();
        if let Some(transaction) = &mut self.transaction
            && !std::mem::replace(&mut transaction.has_events, true)
        {
            self.recopy.note_transaction(transaction.id);
        }
        match &self.flaw {
            Some(flaw) if !self.recopy.is_pending() => return Err(self.feed.outdated(flaw.cause.clone())),
            Some(Flaw { is_usable: false, .. }) => return Ok(()),
            _ => {}
        }
        self.recopy.note_change(&change);
        self.emit(position, SourceEvent::Change(change));
        Ok(())
    }

    fn emit(&mut self, position: Position, event: SourceEvent) {
        self.emitted = position;
        self.events.push(PositionedEvent { position, event });
    }

    /// Checks the table as the log describes it. A change at the source may have been reverted by now, while the log
    /// still holds rows that were written under it.
    fn flaw_of(&self, table: &EventTable, columns: &[EventColumn]) -> Option<Flaw> {
        let flaw = |what: String, is_usable| {
            let cause = format!("source table {} was written {what}", postgres::quoted(&self.feed.source.table));
            Some(Flaw { cause, is_usable })
        };
        let is_missing = |name: &&String| !columns.iter().any(|column| column.name == **name);
        if table.replica_identity != ReplicaIdentity::Full {
            return flaw("while its replica identity was not FULL".to_owned(), false);
        }
        if let Some(column) = columns.iter().find(|column| !self.recopy.tracker.sunk.source.has_type_of(column)) {
            return flaw(format!("while column {} had another type", quote_identifier(&column.name)), false);
        }
        let missing = self.feed.table.columns.iter().map(|column| &column.name).find(is_missing)?;
        let has_key = !self.feed.key().iter().any(|name| is_missing(&name));
        flaw(format!("while it had no column {}", quote_identifier(missing)), has_key)
    }

    fn must_pause(&self) -> bool {
        self.is_at_relation || self.recopy.is_at_marker() && !self.stop.is_cancelled() || self.stop_reason().is_some()
    }

    async fn wait_for_log(&mut self) -> Result<Option<Received>> {
        let wait = if self.sunk < self.emitted { BUSY_POLL_WAIT } else { IDLE_POLL_WAIT };
        tokio::select! {
            biased;
            received = self.stream.next() => received.map(Some),
            () = self.stop.cancelled(), if self.transaction.is_none() => Ok(None),
            () = sleep(wait) => Ok(None),
        }
    }
}

fn before(lsn: Lsn) -> Position {
    Position { lsn, change: 0 }
}

#[async_trait]
impl SourceDriver for LogDriver<'_> {
    type Position = Position;

    async fn poll_work(&mut self) -> Result<Vec<PositionedEvent<Position>>> {
        let mut next = if self.events.is_empty() { self.wait_for_log().await? } else { None };
        let (mut bytes, mut messages) = (0, 0);
        while let Some(received) = next.take() {
            bytes += self.take(received)?;
            messages += 1;
            if bytes >= POLL_BYTES || messages >= POLL_ROWS || self.must_pause() {
                break;
            }
            next = unconstrained(self.stream.next()).now_or_never().transpose()?;
        }
        if self.sunk >= self.emitted && self.transaction.is_none() {
            self.status.reached(self.read.lsn);
        }
        Ok(std::mem::take(&mut self.events))
    }

    fn note_sunk_events(&mut self, count: u64) {
        self.changes_sunk += count;
    }

    fn advance_watermark(&mut self, position: Position) {
        self.sunk = position;
        self.stream.acknowledge(position.lsn);
        self.recopy.tracker.advance(position);
        self.status.reached(position.lsn);
    }

    fn checkpoint_policy(&self) -> CheckpointPolicy {
        match self.transaction {
            _ if !self.recopy.tracker.is_saved() => CheckpointPolicy::PersistAfterAdvance,
            Some(_) => CheckpointPolicy::AdvanceOnly,
            None => CheckpointPolicy::IntervalWhenDrained,
        }
    }

    fn persist_checkpoint(&mut self, position: Position, window: &mut Window<'_, Position>) {
        self.emitted = self.emitted.max(position);
        window.checkpoint(position, self.recopy.tracker.save());
    }

    fn read_progress_for_persist(&mut self) -> Option<Position> {
        (self.read > self.emitted).then_some(self.read)
    }

    async fn between_events(&mut self) -> Result<Vec<ControlSignal>> {
        let mut signals = Vec::new();
        if std::mem::take(&mut self.is_at_relation) {
            signals.push(ControlSignal::SchemaRefresh);
        }
        if !self.stop.is_cancelled() {
            self.recopy.prompt().await?;
            signals.extend(self.recopy.is_at_marker().then_some(ControlSignal::AdHocSnapshot));
        }
        Ok(signals)
    }

    async fn on_schema_refresh(&mut self) -> Result<()> {
        if let Some(flaw) = self.flaw.as_ref().filter(|_| self.recopy.is_pending()) {
            tracing::warn!(table = %self.feed.table.name, "{}; a snapshot will mend those rows", flaw.cause);
        }
        self.recopy.tracker.sunk.source.verify(self.client, self.feed).await
    }

    async fn on_adhoc_snapshot(&mut self) -> Result<()> {
        if self.recopy.read_chunk().await? {
            self.emit(self.read, SourceEvent::Mark);
        }
        Ok(())
    }

    fn stop_reason(&self) -> Option<StopReason> {
        (self.transaction.is_none() && self.stop.is_cancelled()).then_some(StopReason::Requested)
    }
}
