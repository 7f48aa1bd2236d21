//! Where each sequence stands.
//!
//! Clients take values at any time, while a restart commits with its procedure, so the two use different keys. Each
//! position names the restart that it follows, and one that follows an older restart is ignored.

use std::collections::BTreeMap;
use std::sync::Arc;

use metasrv_catalog::{Catalog, Sequence, SequencePosition};
use metasrv_kv::{Pending, Term, WriteBatch};
use metasrv_plan::{PlanError, PlanErrorKind};
use metasrv_types::SequenceId;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::progress::Progress;
use super::restored::Restored;
use super::stored;
use crate::Result;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Position {
    /// The catalog revision of the last restart, or 0.
    restart: u64,
    value: i64,
    /// Whether `value` is the last one served, and not the next.
    served: bool,
}

impl Position {
    fn at_start(sequence: &Sequence) -> Self {
        Self::new(SequencePosition::Next(sequence.start), 0)
    }

    fn new(position: SequencePosition, restart: u64) -> Self {
        Self { restart, value: position.value(), served: matches!(position, SequencePosition::After { .. }) }
    }

    fn get(self) -> SequencePosition {
        if self.served { SequencePosition::After { served: self.value } } else { SequencePosition::Next(self.value) }
    }
}

/// Values that were taken in memory, and may yet be [given back](Sequences::give_back).
pub(crate) struct Taken {
    pub first: i64,
    sequence: SequenceId,
    before: Position,
    after: Position,
}

/// A sequence with no position has served nothing.
pub(crate) struct Sequences(Mutex<BTreeMap<SequenceId, Position>>, Hold, Arc<Progress>);

/// After a restore, a sequence with a lower id serves nothing until it has a position of this revision or a later one.
#[derive(Default)]
struct Hold {
    first_new_id: u64,
    revision: u64,
}

impl Hold {
    fn holds(&self, id: SequenceId, position: Option<&Position>) -> bool {
        id.0 < self.first_new_id && position.is_none_or(|position| position.restart < self.revision)
    }
}

fn not_raised(sequence: &Sequence) -> PlanError {
    let message = format!(
        "sequence {0} was restored from a backup, and serves nothing until it is raised above the values in its \
         regions. That is done by itself once they can be read (see: metasrv verify), or by: ALTER SEQUENCE {0} \
         RESTART WITH VALUE",
        sequence.name
    );
    PlanError::new(PlanErrorKind::InUse, message)
}

impl Sequences {
    pub(super) async fn load(term: &Term, restored: Option<&Restored>, progress: Arc<Progress>) -> Result<Self> {
        let (restarts, served) = futures::future::try_join(
            stored::scan::<Position>(term, stored::SEQUENCE_RESTARTS),
            stored::scan::<Position>(term, stored::SEQUENCE_POSITIONS),
        )
        .await?;
        let mut positions = BTreeMap::<_, Position>::new();
        for (id, position) in restarts.into_iter().chain(served) {
            if positions.get(&SequenceId(id)).is_none_or(|known| known.restart <= position.restart) {
                positions.insert(SequenceId(id), position);
            }
        }
        let hold = restored.map(|it| Hold { first_new_id: it.backup.first_new_id, revision: it.backup.revision });
        Ok(Self(Mutex::new(positions), hold.unwrap_or_default(), progress))
    }

    pub(crate) fn is_held(&self, id: SequenceId) -> bool {
        self.1.holds(id, self.0.lock().get(&id))
    }

    /// Moves the sequence on in memory, if it would yet serve any of the values that are `taken`.
    pub(crate) fn raise(&self, sequence: &Sequence, taken: &[i64]) {
        let mut positions = self.0.lock();
        let position = positions.entry(sequence.id).or_insert(Position::at_start(sequence));
        for &value in taken {
            if value == position.value || (value > position.value) == (sequence.increment > 0) {
                *position = Position { value, served: true, ..*position };
            }
        }
    }

    /// Moves the sequence past `count` values, in memory. Returns false, and leaves it, if it has fewer.
    pub(crate) fn skip(&self, sequence: &Sequence, count: u64) -> bool {
        let mut positions = self.0.lock();
        let position = positions.entry(sequence.id).or_insert(Position::at_start(sequence));
        let mut moved = position.get();
        let has_enough = count == 0 || moved.take(sequence, count).is_some();
        *position = Position::new(moved, position.restart);
        has_enough
    }

    /// Lets a restored sequence serve, in memory.
    pub(crate) fn release(&self, id: SequenceId) {
        self.0.lock().entry(id).and_modify(|position| position.restart = position.restart.max(self.1.revision));
    }

    /// Gives a sequence that has no position one, at its start.
    pub(crate) fn pin(&self, sequence: &Sequence) {
        self.0.lock().entry(sequence.id).or_insert(Position::at_start(sequence));
    }

    pub(crate) fn position(&self, sequence: &Sequence) -> SequencePosition {
        self.0.lock().get(&sequence.id).map_or(SequencePosition::Next(sequence.start), |position| position.get())
    }

    /// Takes the next `count` values in memory. They may be used only after a later [`Self::store`] has applied.
    pub(crate) fn take(&self, sequence: &Sequence, count: u64) -> Result<Taken, PlanError> {
        let mut positions = self.0.lock();
        let position = positions.entry(sequence.id).or_insert(Position::at_start(sequence));
        if self.1.holds(sequence.id, Some(position)) {
            return Err(not_raised(sequence));
        }
        let (before, mut moved) = (*position, position.get());
        let first = moved.take(sequence, count).ok_or_else(|| PlanError::used_up(sequence))?;
        *position = Position::new(moved, before.restart);
        self.2.count_values(count);
        Ok(Taken { first, sequence: sequence.id, before, after: *position })
    }

    /// Spares a gap for values that nobody has seen, unless the sequence has moved on since.
    pub(crate) fn give_back(&self, taken: &Taken) {
        if let Some(position) = self.0.lock().get_mut(&taken.sequence).filter(|position| **position == taken.after) {
            *position = taken.before;
        }
    }

    /// Sends the position under the lock, so that the store never sees an older one after a newer.
    pub(crate) fn store(&self, term: &Term, id: SequenceId) -> metasrv_kv::Result<Pending> {
        let positions = self.0.lock();
        let mut batch = WriteBatch::new();
        if let Some(position) = positions.get(&id) {
            batch.put(stored::key(stored::SEQUENCE_POSITIONS, id.0), stored::encode(position));
        }
        self.2.write_values(&mut batch);
        term.submit(batch)
    }

    /// Stores that at least this many values have been served, together with `batch`.
    pub(super) fn store_values_served(
        &self,
        term: &Term,
        mut batch: WriteBatch,
        values: u64,
    ) -> metasrv_kv::Result<Pending> {
        let _in_order = self.0.lock();
        self.2.raise_values(values);
        self.2.write_values(&mut batch);
        term.submit(batch)
    }

    /// The next value of each sequence that has moved. One that is used up gets a value outside its bounds.
    pub(crate) fn next_values(&self, catalog: &Catalog) -> BTreeMap<SequenceId, i64> {
        let next = |(id, position): (&SequenceId, &Position)| {
            Some((*id, position.get().next_or_beyond(catalog.sequence_by_id(*id)?)))
        };
        self.0.lock().iter().filter_map(next).collect()
    }

    pub(super) fn restart_writes(restarts: &[(SequenceId, SequencePosition)], revision: u64) -> WriteBatch {
        let mut batch = WriteBatch::new();
        for (id, value) in restarts {
            let position = Position::new(*value, revision);
            batch.put(stored::key(stored::SEQUENCE_RESTARTS, id.0), stored::encode(&position));
        }
        batch
    }

    /// For restarts that were loaded from the change log: a sequence may have served values since.
    pub(super) fn restart_unless_moved(&self, restarts: &[(SequenceId, SequencePosition)], revision: u64) {
        let mut positions = self.0.lock();
        for (id, value) in restarts {
            if positions.get(id).is_none_or(|known| known.restart < revision) {
                positions.insert(*id, Position::new(*value, revision));
            }
        }
    }

    pub(super) fn restart(&self, restarts: &[(SequenceId, SequencePosition)], revision: u64) {
        self.0.lock().extend(restarts.iter().map(|(id, value)| (*id, Position::new(*value, revision))));
    }

    /// Ids are never reused, so this is only tidying. If the write is lost, the next term does it.
    pub(super) fn forget(&self, term: &Term, id: SequenceId) {
        if self.0.lock().remove(&id).is_some() {
            let mut batch = WriteBatch::new();
            batch.delete(stored::key(stored::SEQUENCE_POSITIONS, id.0));
            batch.delete(stored::key(stored::SEQUENCE_RESTARTS, id.0));
            drop(term.submit(batch));
        }
    }

    pub(super) fn forget_dropped(&self, term: &Term, catalog: &Catalog) {
        let dropped: Vec<_> =
            self.0.lock().keys().copied().filter(|id| catalog.sequence_by_id(*id).is_none()).collect();
        dropped.into_iter().for_each(|id| self.forget(term, id));
    }
}
