//! The driver that follows a source's log.
//!
//! A change's position is the LSN of its transaction's commit record and its number in that transaction, from 1. Number
//! 0 at any LSN stands for all the transactions that committed before it. A replay gives the same positions again.

use std::sync::Arc;

use async_trait::async_trait;
use futures::FutureExt;
use metasrv_catalog::job::{ChangeEvent, EventColumn, EventTable, EventType, Lsn, Position, ReplicaIdentity};
use metasrv_types::{Value, quote_identifier};
use tokio::task::coop::unconstrained;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::driver::{CheckpointPolicy, ControlSignal, PositionedEvent, SourceDriver, SourceEvent, StopReason, Window};
use super::history::Commit;
use super::recopy::Recopy;
use super::replication::{ChangeStream, Received};
use super::status::Status;
use crate::Result;
use crate::limits::{BUSY_POLL_WAIT, IDLE_POLL_WAIT, POLL_BYTES, POLL_ROWS};
use crate::postgres::Session;
use crate::source::{Feed, Shape, TableFacts, run_at_source};

/// The source table, as this attempt found it.
#[derive(Clone, Copy)]
pub(super) struct Source<'a> {
    pub feed: Feed<'a>,
    pub client: &'a Session,
    pub shape: &'a Shape,
    pub facts: &'a TableFacts,
}

pub(super) struct LogDriver<'a> {
    source: Source<'a>,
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
    /// A relation or a truncate has arrived, and nothing after it has been read.
    must_settle: bool,
    flaw: Option<Flaw>,
    changes_sunk: u64,
}

struct Transaction {
    id: u32,
    commit: Commit,
    /// Of its last change.
    position: Position,
    has_events: bool,
}

/// Why the changes that follow a relation cannot be applied as they are.
#[derive(Clone)]
struct Flaw {
    cause: String,
    /// The rows only lack a column, so they are worth applying until a snapshot fills it in.
    is_usable: bool,
}

impl<'a> LogDriver<'a> {
    pub fn new(
        source: Source<'a>,
        stream: ChangeStream,
        recopy: Recopy<'a>,
        start: Lsn,
        status: Arc<Status>,
        stop: &'a CancellationToken,
    ) -> Self {
        let start = before(start);
        Self {
            source,
            stream,
            recopy,
            status,
            stop,
            transaction: None,
            read: start,
            emitted: start,
            sunk: start,
            events: Vec::new(),
            must_settle: false,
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
            Received::Incomplete => return self.take_incomplete().map(|()| 0),
            Received::OtherRelation(oid, identity) => {
                self.take_partition(oid, identity);
                return Ok(0);
            }
        };
        match &event.event_type {
            &EventType::Begin { transaction_id: id, final_lsn: lsn, commit_time_micros: time_micros } => {
                let commit = Commit { lsn, time_micros };
                self.transaction = Some(Transaction { id, commit, position: before(lsn), has_events: false });
            }
            &EventType::Commit { end_lsn, .. } => {
                self.read = self.read.max(before(end_lsn));
                if self.transaction.take().is_some_and(|transaction| transaction.has_events) {
                    self.emit(self.read, SourceEvent::Change(event));
                }
            }
            EventType::Relation { table, columns } => {
                self.flaw = self.flaw_of(table, columns);
                self.must_settle = true;
            }
            EventType::Message { transactional: true, .. } => self.take_message(event.lsn),
            EventType::Message { .. } | EventType::Type { .. } | EventType::Origin { .. } => {}
            _ => self.take_change(event),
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
        let Some(events) = self.recopy.arrive(lsn, position) else { return };
        let transaction = self.transaction.as_ref().map(|transaction| SourceEvent::Transaction(transaction.commit));
        transaction.into_iter().chain(events).for_each(|event| self.emit(position, event));
    }

    /// Counts a change of the table, whether or not it can be applied.
    fn count_change(&mut self) -> Position {
        let position = self.next_position();
        if let Some(transaction) = &mut self.transaction
            && !std::mem::replace(&mut transaction.has_events, true)
        {
            let commit = transaction.commit;
            self.recopy.note_transaction(transaction.id);
            self.emit(position, SourceEvent::Transaction(commit));
        }
        position
    }

    fn take_change(&mut self, change: ChangeEvent) {
        let position = self.count_change();
        if let Some(Flaw { cause, is_usable }) = self.flaw.clone() {
            self.request_snapshot(&cause);
            if !is_usable {
                return;
            }
        }
        if self.source.facts.is_partitioned() && lacks_key(&change) {
            return self.request_snapshot("a partition was written while it did not log its primary key");
        }
        // With one truncate in flight at most, a region that has missed one has missed the last.
        self.must_settle |= matches!(change.event_type, EventType::Truncate { .. });
        self.recopy.note_change(&change);
        self.emit(position, SourceEvent::Change(change));
    }

    /// A snapshot would mend the row, but the next such update would need another.
    fn take_incomplete(&mut self) -> Result<()> {
        let TableFacts { name, partitions, .. } = self.source.facts;
        let lacking = partitions.iter().filter(|partition| partition.identity != 'f');
        let fixes: Vec<_> = lacking.map(|it| format!("ALTER TABLE {} REPLICA IDENTITY FULL", it.name)).collect();
        if !fixes.is_empty() {
            let cause = format!("a partition of source table {name} has large values, and does not log whole old rows");
            return Err(run_at_source(cause, fixes.join("; ")));
        }
        self.count_change();
        self.request_snapshot("an update was logged without one of its values");
        Ok(())
    }

    /// The partition may have come and gone since the table was last looked at.
    fn take_partition(&mut self, oid: u32, identity: ReplicaIdentity) {
        let facts = self.source.facts;
        let is_known = facts.partitions.binary_search_by_key(&oid, |partition| partition.oid).is_ok();
        if facts.is_partitioned() && !(is_known && matches!(identity, ReplicaIdentity::Full | ReplicaIdentity::Default))
        {
            self.request_snapshot("a partition was written that is no longer as it was then");
        }
    }

    fn request_snapshot(&mut self, cause: &str) {
        if let Some(requests) = self.recopy.request() {
            tracing::info!(table = %self.source.feed.table.name, "copying the source again: {cause}");
            self.status.requested(requests);
            self.emit(self.read.max(self.emitted), SourceEvent::Requested(requests));
        }
    }

    fn emit(&mut self, position: Position, event: SourceEvent) {
        self.emitted = position;
        self.events.push(PositionedEvent { position, event });
    }

    /// Checks the table as the log describes it. A change at the source may have been reverted by now, while the log
    /// still holds rows that were written under it.
    fn flaw_of(&self, table: &EventTable, columns: &[EventColumn]) -> Option<Flaw> {
        let flaw = |what: String, is_usable| Some(Flaw { cause: format!("the table was written {what}"), is_usable });
        let Source { feed, shape, facts, .. } = self.source;
        let is_missing = |name: &&String| !columns.iter().any(|column| column.name == **name);
        if table.replica_identity != ReplicaIdentity::Full && !facts.is_partitioned() {
            return flaw("while its replica identity was not FULL".to_owned(), false);
        }
        if let Some(column) = columns.iter().find(|column| !shape.has_type_of(column)) {
            return flaw(format!("while column {} had another type", quote_identifier(&column.name)), false);
        }
        let missing = feed.table.columns.iter().map(|column| &column.name).find(is_missing)?;
        let has_key = !feed.key().iter().any(|name| is_missing(&name));
        flaw(format!("while it had no column {}", quote_identifier(missing)), has_key)
    }

    fn must_pause(&self) -> bool {
        self.must_settle || self.recopy.is_at_marker() && !self.stop.is_cancelled() || self.stop_reason().is_some()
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

fn lacks_key(change: &ChangeEvent) -> bool {
    let (EventType::Delete { table, old_data: old } | EventType::Update { table, old_data: Some(old), .. }) =
        &change.event_type
    else {
        return false;
    };
    table.key_columns.iter().any(|name| old.get(name).is_none_or(Value::is_null))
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
        if std::mem::take(&mut self.must_settle) {
            signals.push(ControlSignal::SchemaRefresh);
        }
        if !self.stop.is_cancelled() {
            self.recopy.prompt().await?;
            signals.extend(self.recopy.is_at_marker().then_some(ControlSignal::AdHocSnapshot));
        }
        Ok(signals)
    }

    async fn on_schema_refresh(&mut self) -> Result<()> {
        self.source.shape.verify(self.source.client, self.source.feed).await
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
