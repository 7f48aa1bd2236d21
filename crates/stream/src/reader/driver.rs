//! What a source of events must do, and the one loop that drives any of them into a table's regions.

use std::collections::VecDeque;

use async_trait::async_trait;
use metasrv_catalog::job::{ChangeEvent, Position, SnapshotAssignment};
use tokio::time::Instant;

use super::edge::Edge;
use super::history::Commit;
use super::writer::Writer;
use crate::Result;
use crate::limits::{IDLE_CHECKPOINT_INTERVAL, WINDOW_BATCHES, WINDOW_BYTES};
use crate::regions::TextRow;

pub(super) enum SourceEvent {
    /// A change from the log. It is not sent to a region that had already stored it when the reader started.
    Change(ChangeEvent),
    /// From a snapshot.
    Row(TextRow),
    Edge(Box<Edge>),
    /// A snapshot begins: the rows that nothing writes from here to `Sweep` are not in the source.
    Mark,
    Sweep,
    /// The changes or the marker that follow are of this transaction.
    Transaction(Commit),
    /// The reader has asked for a snapshot, which brings the requests to this number.
    Requested(u64),
    /// Only brings the regions to its position.
    Checkpoint,
}

pub(super) struct PositionedEvent<P> {
    pub position: P,
    pub event: SourceEvent,
}

/// When the runtime calls [`SourceDriver::persist_checkpoint`]. A driver may change its policy at any time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CheckpointPolicy {
    PersistAfterAdvance,
    /// Never, because the position that is stored with the rows is enough to resume from.
    AdvanceOnly,
    /// Now and then while nothing is in flight, with what [`SourceDriver::read_progress_for_persist`] gives.
    IntervalWhenDrained,
}

/// Handled once every event before it is sunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ControlSignal {
    SchemaRefresh,
    AdHocSnapshot,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum StopReason {
    Requested,
    Finished,
}

/// An event is sunk once every region has stored it, or a later position.
#[async_trait]
pub(super) trait SourceDriver: Send {
    type Position: Copy + Into<Position> + Send;

    /// The next events, in order. It returns none, soon, when there are none.
    async fn poll_work(&mut self) -> Result<Vec<PositionedEvent<Self::Position>>>;

    /// Counts the rows, edges and changes among the events that the next `advance_watermark` covers.
    fn note_sunk_events(&mut self, count: u64);

    /// Everything up to `position` is sunk.
    fn advance_watermark(&mut self, position: Self::Position);

    fn checkpoint_policy(&self) -> CheckpointPolicy {
        CheckpointPolicy::PersistAfterAdvance
    }

    /// Has the regions store whatever is new in where the driver stands.
    fn persist_checkpoint(&mut self, position: Self::Position, window: &mut Window<'_, Self::Position>);

    /// How far the driver has read, if that is beyond its last event.
    fn read_progress_for_persist(&mut self) -> Option<Self::Position> {
        None
    }

    /// Called before each poll.
    async fn between_events(&mut self) -> Result<Vec<ControlSignal>> {
        Ok(Vec::new())
    }

    async fn on_schema_refresh(&mut self) -> Result<()> {
        Ok(())
    }

    async fn on_adhoc_snapshot(&mut self) -> Result<()> {
        Ok(())
    }

    /// With a reason, the runtime polls no more, and returns once what is in flight is sunk.
    fn stop_reason(&self) -> Option<StopReason>;

    /// Whether no more events will come.
    fn is_finished(&self) -> bool {
        false
    }
}

/// The batches that are on their way to the regions, oldest first.
pub(super) struct Window<'a, P> {
    writer: &'a mut Writer,
    batches: VecDeque<InFlight<P>>,
    bytes: usize,
}

struct InFlight<P> {
    number: u64,
    position: P,
    events: u64,
    bytes: usize,
}

impl<P: Copy + Into<Position>> Window<'_, P> {
    /// Sends `snapshot` with this batch and every later batch. A restart may read it from any region, so it must already
    /// be true of them all.
    pub fn checkpoint(&mut self, position: P, snapshot: Option<SnapshotAssignment>) {
        if let Some(snapshot) = snapshot {
            self.writer.progress.set_snapshot(snapshot);
        }
        let position = self.batches.back().map_or(position, |last| last.position);
        self.send(position, 0);
    }

    fn submit(&mut self, events: Vec<PositionedEvent<P>>) -> Result<()> {
        let Some(position) = events.last().map(|last| last.position) else { return Ok(()) };
        let mut count = 0;
        for PositionedEvent { position, event } in events {
            count += u64::from(self.writer.add(position.into(), event)?);
        }
        self.send(position, count);
        Ok(())
    }

    fn send(&mut self, position: P, events: u64) {
        let (number, bytes) = self.writer.send(position.into());
        self.bytes += bytes;
        self.batches.push_back(InFlight { number, position, events, bytes });
    }

    fn is_full(&self) -> bool {
        self.bytes >= WINDOW_BYTES || self.batches.len() >= WINDOW_BATCHES
    }

    /// Tells the driver of the batches that are sunk by now.
    fn settle(&mut self, driver: &mut impl SourceDriver<Position = P>) -> Result<()> {
        let stored = self.writer.stored()?;
        let sunk = self.batches.iter().take_while(|batch| batch.number <= stored).count();
        let (mut events, mut last) = (0, None);
        for batch in self.batches.drain(..sunk) {
            self.bytes -= batch.bytes;
            events += batch.events;
            last = Some(batch.position);
        }
        if let Some(position) = last {
            driver.note_sunk_events(events);
            driver.advance_watermark(position);
            if driver.checkpoint_policy() == CheckpointPolicy::PersistAfterAdvance {
                driver.persist_checkpoint(position, self);
            }
        }
        Ok(())
    }

    async fn drain(&mut self, driver: &mut impl SourceDriver<Position = P>) -> Result<()> {
        while !self.batches.is_empty() {
            self.writer.wait().await?;
            self.settle(driver)?;
        }
        Ok(())
    }

    fn persist_read_progress(&mut self, driver: &mut impl SourceDriver<Position = P>) {
        if self.batches.is_empty()
            && driver.checkpoint_policy() == CheckpointPolicy::IntervalWhenDrained
            && let Some(position) = driver.read_progress_for_persist()
        {
            driver.persist_checkpoint(position, self);
        }
    }
}

/// Reads ahead of the regions as far as the window allows. Returns with everything sunk.
pub(super) async fn drive<D: SourceDriver>(driver: &mut D, writer: &mut Writer) -> Result<StopReason> {
    let mut window = Window { writer, batches: VecDeque::new(), bytes: 0 };
    let mut next_checkpoint = Instant::now() + IDLE_CHECKPOINT_INTERVAL;
    loop {
        window.settle(driver)?;
        if let Some(reason) = driver.stop_reason().or(driver.is_finished().then_some(StopReason::Finished)) {
            window.drain(driver).await?;
            return Ok(reason);
        }
        if window.is_full() {
            window.writer.wait().await?;
            continue;
        }
        if window.batches.is_empty() && Instant::now() >= next_checkpoint {
            window.persist_read_progress(driver);
            next_checkpoint = Instant::now() + IDLE_CHECKPOINT_INTERVAL;
        }
        for signal in driver.between_events().await? {
            window.drain(driver).await?;
            match signal {
                ControlSignal::SchemaRefresh => driver.on_schema_refresh().await?,
                ControlSignal::AdHocSnapshot => driver.on_adhoc_snapshot().await?,
            }
        }
        window.submit(driver.poll_work().await?)?;
    }
}
