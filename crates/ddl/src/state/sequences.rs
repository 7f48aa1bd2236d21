//! Where each sequence stands.
//!
//! Clients take values at any time, while a restart commits with its procedure, so the two use different keys. Each
//! position names the restart that it follows, and one that follows an older restart is ignored.

use std::collections::BTreeMap;

use metasrv_catalog::{Catalog, Sequence};
use metasrv_kv::{Pending, Term, WriteBatch};
use metasrv_plan::{PlanError, PlanErrorKind};
use metasrv_types::SequenceId;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::restored::Restored;
use super::stored;
use crate::Result;

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Position {
    /// The catalog revision of the last restart, or 0.
    restart: u64,
    value: i64,
    /// Whether `value` is the last one served, and not the next.
    served: bool,
}

impl Position {
    fn restarted(value: i64, revision: u64) -> Self {
        Self { restart: revision, value, served: false }
    }

    fn next(self, sequence: &Sequence) -> Option<i64> {
        match self.served {
            true => sequence.after(self.value),
            false => Some(self.value).filter(|value| (sequence.min..=sequence.max).contains(value)),
        }
    }
}

/// A sequence with no position has served nothing.
pub(crate) struct Sequences(Mutex<BTreeMap<SequenceId, Position>>, Hold);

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

pub(crate) fn used_up(sequence: &Sequence) -> PlanError {
    let message = format!("sequence {} is used up. Widen or restart it with ALTER SEQUENCE", sequence.name);
    PlanError::new(PlanErrorKind::Invalid, message)
}

impl Sequences {
    pub(super) async fn load(term: &Term, restored: Option<&Restored>) -> Result<Self> {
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
        Ok(Self(Mutex::new(positions), hold.unwrap_or_default()))
    }

    pub(crate) fn is_held(&self, id: SequenceId) -> bool {
        self.1.holds(id, self.0.lock().get(&id))
    }

    /// Moves the sequence on in memory, if it would yet serve any of the values that are `taken`.
    pub(crate) fn raise(&self, sequence: &Sequence, taken: &[i64]) {
        let mut positions = self.0.lock();
        let position = positions.entry(sequence.id).or_insert(Position::restarted(sequence.start, 0));
        for &value in taken {
            if value == position.value || (value > position.value) == (sequence.increment > 0) {
                *position = Position { value, served: true, ..*position };
            }
        }
    }

    /// Lets a restored sequence serve, in memory.
    pub(crate) fn release(&self, id: SequenceId) {
        self.0.lock().entry(id).and_modify(|position| position.restart = position.restart.max(self.1.revision));
    }

    /// Gives a sequence that has no position one, at its start.
    pub(crate) fn pin(&self, sequence: &Sequence) {
        self.0.lock().entry(sequence.id).or_insert(Position::restarted(sequence.start, 0));
    }

    pub(crate) fn current(&self, sequence: &Sequence) -> i64 {
        self.0.lock().get(&sequence.id).map_or(sequence.start, |position| position.value)
    }

    /// Takes the next value in memory. It may be used only after a later [`Self::store`] has applied.
    pub(crate) fn take(&self, sequence: &Sequence) -> Result<i64, PlanError> {
        self.take_run(sequence, 1)
    }

    /// Takes `count` values that follow one another with no wrap, and returns the first.
    pub(crate) fn take_run(&self, sequence: &Sequence, count: u64) -> Result<i64, PlanError> {
        let mut positions = self.0.lock();
        let position = positions.entry(sequence.id).or_insert(Position::restarted(sequence.start, 0));
        if self.1.holds(sequence.id, Some(position)) {
            return Err(not_raised(sequence));
        }
        let first = position.next(sequence).ok_or_else(|| used_up(sequence))?;
        let last = last_of_run(sequence, first, count)?;
        *position = Position { restart: position.restart, value: last, served: true };
        Ok(first)
    }

    /// Sends the position under the lock, so that the store never sees an older one after a newer.
    pub(crate) fn store(&self, term: &Term, id: SequenceId) -> metasrv_kv::Result<Pending> {
        let positions = self.0.lock();
        let mut batch = WriteBatch::new();
        if let Some(position) = positions.get(&id) {
            batch.put(stored::key(stored::SEQUENCE_POSITIONS, id.0), stored::encode(position));
        }
        term.submit(batch)
    }

    /// The next value of each sequence that has moved. One that is used up gets a value outside its bounds.
    pub(crate) fn next_values(&self, catalog: &Catalog) -> BTreeMap<SequenceId, i64> {
        let next = |(id, position): (&SequenceId, &Position)| {
            let sequence = catalog.sequence_by_id(*id)?;
            let beyond = || position.value.saturating_add(if position.served { sequence.increment } else { 0 });
            Some((*id, position.next(sequence).unwrap_or_else(beyond)))
        };
        self.0.lock().iter().filter_map(next).collect()
    }

    pub(super) fn restart_writes(restarts: &[(SequenceId, i64)], revision: u64) -> WriteBatch {
        let mut batch = WriteBatch::new();
        for (id, value) in restarts {
            let position = Position::restarted(*value, revision);
            batch.put(stored::key(stored::SEQUENCE_RESTARTS, id.0), stored::encode(&position));
        }
        batch
    }

    /// For restarts that were loaded from the change log: a sequence may have served values since.
    pub(super) fn restart_unless_moved(&self, restarts: &[(SequenceId, i64)], revision: u64) {
        let mut positions = self.0.lock();
        for (id, value) in restarts {
            if positions.get(id).is_none_or(|known| known.restart < revision) {
                positions.insert(*id, Position::restarted(*value, revision));
            }
        }
    }

    pub(super) fn restart(&self, restarts: &[(SequenceId, i64)], revision: u64) {
        self.0.lock().extend(restarts.iter().map(|(id, value)| (*id, Position::restarted(*value, revision))));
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

/// The last of `count` values from `first`, if all lie within the sequence's bounds.
pub(crate) fn last_of_run(sequence: &Sequence, first: i64, count: u64) -> Result<i64, PlanError> {
    let last = i128::from(first) + i128::from(sequence.increment) * i128::from(count.saturating_sub(1));
    let in_bounds = |value: &i64| (sequence.min..=sequence.max).contains(value);
    i64::try_from(last).ok().filter(|last| in_bounds(&first) && in_bounds(last)).ok_or_else(|| used_up(sequence))
}
