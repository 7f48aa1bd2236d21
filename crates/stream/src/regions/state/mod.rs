//! A region's state tables: what each call does to them, written once for every engine.
//!
//! An engine begins a transaction that has the region to itself, loads [`StateTables`], makes one call on it, and
//! commits if that succeeds.

mod input;
mod ledger;
mod merge;
mod outbox;
mod step;
mod storage;
mod transfer;

use metasrv_catalog::job::{InputState, StateTableKind};
use metasrv_catalog::region::{Fence, MovePhase, RegionState};
use metasrv_types::{RegionId, StateTableId};

use self::ledger::{Input, Ledger};
pub use self::merge::{Positions, merge_ledgers};
pub use self::storage::{Chunk, Log, Mark, Storage};
pub use self::transfer::{Belongings, ledgers_agree};
use super::{Access, CursorState, RegionsError, RegionsErrorKind, Reply, Request};

/// What a leader does to a state table.
#[derive(Clone, Copy, Debug)]
pub enum StateChange {
    Attach { kind: StateTableKind, max_outbox_bytes: u64 },
    Seal(Fence),
    Detach,
}

/// The state tables in a stored ledger. An unreadable ledger lists none here; calls that use it fail.
pub fn state_table_ids(ledger: Option<&str>) -> Vec<StateTableId> {
    let ledger = Ledger::decode(ledger).unwrap_or_default();
    ledger.inputs.into_keys().chain(ledger.cursors.into_keys()).collect()
}

pub struct StateTables<'a, S> {
    storage: S,
    region: RegionId,
    state: &'a RegionState,
    ledger: Ledger,
}

impl<'a, S: Storage> StateTables<'a, S> {
    /// `ledger` is what was last given to [`Storage::save`].
    pub fn load(storage: S, region: RegionId, state: &'a RegionState, ledger: Option<&str>) -> Result<Self, S::Error> {
        Ok(Self { storage, region, state, ledger: Ledger::decode(ledger)? })
    }

    pub fn has_outbox(&self) -> bool {
        self.ledger.has_outbox()
    }

    pub fn outbox_bytes(&self) -> u64 {
        self.ledger.outbox.held_bytes()
    }

    /// Refuses more rows while the outbox is full.
    pub fn check_room(&self) -> Result<(), RegionsError> {
        self.ledger.check_room()
    }

    /// Whether a source's reader owns the rows.
    pub fn is_fed(&self) -> bool {
        self.ledger.inputs.values().any(|input| input.is_feed)
    }

    /// Only a seal has an answer.
    pub async fn change(mut self, id: StateTableId, change: StateChange) -> Result<Option<InputState>, S::Error> {
        self.check_serves()?;
        let mut sealed = None;
        match change {
            StateChange::Attach { kind: StateTableKind::Cursor, max_outbox_bytes } => {
                self.attach_cursor(id, max_outbox_bytes).await?;
            }
            StateChange::Attach { kind, .. } => {
                let input = Input { is_feed: kind == StateTableKind::Feed, ..Input::default() };
                self.ledger.inputs.entry(id).or_insert(input);
            }
            StateChange::Seal(fence) => {
                self.ledger.input(id)?.holder.seal(fence);
                sealed = Some(self.input_state(id)?);
            }
            StateChange::Detach => {
                if self.ledger.inputs.remove(&id).is_some_and(|input| input.has_marks) {
                    self.storage.clear_marks(id).await?;
                }
                self.detach_cursor(id).await?;
            }
        }
        self.save().await?;
        Ok(sealed)
    }

    /// A read does not wait here.
    pub async fn access(mut self, access: &Access) -> Result<Reply, S::Error> {
        let is_closed = self.state.moving.as_ref().is_some_and(|moving| moving.phase == MovePhase::Closed);
        if !is_closed || matches!(access.request, Request::OpenInput | Request::Write(_)) {
            self.check_serves()?;
        }
        let Access { state: id, epoch, .. } = *access;
        let reply = match &access.request {
            Request::OpenInput => {
                self.ledger.input(id)?.holder.open(epoch)?;
                Reply::Input(self.input_state(id)?)
            }
            Request::Write(batch) => {
                self.ledger.input(id)?.holder.check(epoch)?;
                self.write(id, batch).await?;
                Reply::Done
            }
            Request::OpenCursor => {
                let cursor = self.ledger.cursor(id)?;
                cursor.holder.open(epoch)?;
                let (acknowledged, truncated, vouched) =
                    (cursor.acknowledged, cursor.truncated.clone(), cursor.vouched);
                Reply::Cursor(CursorState { acknowledged, copied_rows: cursor.copy.records, truncated, vouched })
            }
            Request::Read { after, .. } => {
                self.ledger.cursor(id)?.holder.check(epoch)?;
                return Ok(Reply::Page(self.read(id, *after).await?));
            }
            Request::Acknowledge { through, vouches } => {
                self.ledger.cursor(id)?.holder.check(epoch)?;
                self.acknowledge(id, *through, *vouches).await?;
                Reply::Done
            }
        };
        self.save().await?;
        Ok(reply)
    }

    fn check_serves(&self) -> Result<(), RegionsError> {
        self.state.check_serves().map_err(|reason| RegionsError::new(RegionsErrorKind::Retry, reason))
    }

    fn input_state(&mut self, id: StateTableId) -> Result<InputState, RegionsError> {
        let Input { position, ref progress, truncated, is_emptied, .. } = *self.ledger.input(id)?;
        Ok(InputState { region: self.region, position, progress: progress.clone(), truncated, is_emptied })
    }

    async fn save(&mut self) -> Result<(), S::Error> {
        let json = self.ledger.encode()?;
        self.storage.save(json).await
    }
}
