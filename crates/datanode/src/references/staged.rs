//! A region's keys as they are after each statement of its prepared change.
//!
//! Those of inserted rows are in memory. So are those of stored rows, unless the key is unchanged and has a live index.

use std::collections::{HashMap, HashSet};
use std::future::ready;
use std::sync::Arc;

use metasrv_catalog::region::{PreparedChange, RegionSchema, RegionStep, StagedReferences};
use metasrv_types::{RegionId, Value, encode_key};
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::keys::KeyQuery;
use super::replay::{Key, KeyId, Replay, Row, too_entangled};
use crate::Datanode;
use crate::engine::TextRow;
use crate::fault::{Fault, Result};
use crate::limits::STAGED_KEY_BYTES;

pub(super) struct Staged {
    pub region: RegionId,
    pub from: Arc<RegionSchema>,
    pub prepared: PreparedChange,
    pub references: StagedReferences,
    inserted: OnceCell<Mutex<Inserted>>,
    sets: Mutex<HashMap<KeyId, Arc<KeySet>>>,
}

/// The rows that the change inserts, and that no conflict skips.
#[derive(Default)]
struct Inserted {
    rows: Vec<Row>,
    indexes: HashMap<KeyId, Index>,
    /// A conflict on a key that the evaluator cannot compute may have skipped some of `rows`.
    may_lack_some: bool,
}

#[derive(Default)]
struct Index {
    /// How many of the rows it covers.
    covered: usize,
    positions: HashMap<Vec<u8>, Vec<usize>>,
}

impl Inserted {
    fn has(&mut self, replay: &Replay, key: &Key, value: &[u8], shape: usize) -> bool {
        let Index { covered, positions } = self.indexes.entry(key.id()).or_default();
        for (position, row) in self.rows.iter().enumerate().skip(*covered) {
            key.of(replay, row).into_iter().for_each(|value| positions.entry(value).or_default().push(position));
        }
        *covered = self.rows.len();
        positions.get(value).is_some_and(|rows| rows.iter().any(|row| self.rows[*row].shapes.contains(&shape)))
    }
}

/// The values that the stored rows have in one key.
#[derive(Default)]
pub(super) struct KeySet {
    /// With the bytes that they take. Writes add theirs from the start, so that none slips past the scan.
    values: Mutex<(HashSet<Vec<u8>>, usize)>,
    scanned: OnceCell<()>,
}

impl KeySet {
    /// Stops at the limit, and the next [`require_room`](Self::require_room) then refuses the change.
    pub fn extend(&self, values: impl IntoIterator<Item = Vec<u8>>) {
        let (set, bytes) = &mut *self.values.lock();
        for value in values {
            let size = value.len() + 2 * size_of::<Vec<u8>>();
            *bytes += if *bytes <= STAGED_KEY_BYTES && set.insert(value) { size } else { 0 };
        }
    }

    fn require_room(&self) -> Result<()> {
        if self.values.lock().1 > STAGED_KEY_BYTES {
            let limit = STAGED_KEY_BYTES >> 20;
            return Err(too_entangled(&format!("makes or changes a key of over {limit} MiB, and looks rows up by it")));
        }
        Ok(())
    }
}

/// A key's value in one row, for an index and for a [`KeySet`].
type Probe = (Vec<Value>, Vec<u8>);

impl Staged {
    pub fn new(
        region: RegionId,
        from: Arc<RegionSchema>,
        prepared: PreparedChange,
        references: StagedReferences,
    ) -> Self {
        Self { region, from, prepared, references, inserted: OnceCell::new(), sets: Mutex::default() }
    }

    pub fn replay(&self) -> Result<Replay<'_>> {
        let StagedReferences { statements, references, checks, .. } = &self.references;
        let is_known = |step: u32, key: u32| (step as usize) < statements.len() && (key as usize) < references.len();
        // A change without steps arrives as one alter that does nothing.
        if statements.len() > self.prepared.change.steps.len()
            || !checks.iter().all(|it| is_known(it.step, it.reference))
        {
            return Err(Fault::failed("malformed change: its foreign keys do not match its steps"));
        }
        Replay::new(&self.from, &self.prepared)
    }

    /// Whether the region has each key as of its statement.
    pub async fn has_keys(&self, node: &Datanode, query: &KeyQuery) -> Result<Vec<bool>> {
        let replay = self.replay()?;
        let inserted = self.inserted(node, &replay).await?;
        if inserted.lock().may_lack_some {
            return Err(too_entangled(
                "skips conflicts on an index that metasrv cannot evaluate, and refers to the rows",
            ));
        }
        let (mut found, mut stored) = (vec![false; query.keys.len()], HashMap::<_, (Vec<_>, Vec<_>)>::new());
        for (position, (values, statement)) in query.keys.iter().zip(&query.statements).enumerate() {
            let shape = self.references.statements.partition_point(|earlier| earlier <= statement);
            let Some(key) = replay.slots(shape, &query.columns).map(Key::plain) else { continue };
            replay.require_repeatable(&key.slots)?;
            let value = encode_key(values);
            found[position] = inserted.lock().has(&replay, &key, &value, shape);
            if !found[position] && replay.life(0).contains(&shape) {
                let (positions, probes) = stored.entry(key.slots).or_default();
                positions.push(position);
                probes.push((values.clone(), value));
            }
        }
        for (slots, (positions, probes)) in stored {
            let is_stored = self.stores(node, &replay, &Key::plain(slots), probes).await?;
            positions.into_iter().zip(is_stored).for_each(|(position, is_stored)| found[position] = is_stored);
        }
        Ok(found)
    }

    pub async fn inserted_rows(&self, node: &Datanode, replay: &Replay<'_>) -> Result<Vec<Row>> {
        Ok(self.inserted(node, replay).await?.lock().rows.clone())
    }

    pub fn set(&self, key: &Key) -> Arc<KeySet> {
        self.sets.lock().entry(key.id()).or_default().clone()
    }

    /// Whether a stored row has each of these values in the key.
    async fn stores(&self, node: &Datanode, replay: &Replay<'_>, key: &Key, probes: Vec<Probe>) -> Result<Vec<bool>> {
        let is_plain = !key.is_computed() && !probes.iter().flat_map(|(values, _)| values).any(Value::is_null);
        if let Some(columns) = replay.live_index(&key.slots).filter(|_| is_plain) {
            let keys = probes.into_iter().map(|(values, _)| values).collect();
            return node.has_keys(self.region, &self.from, &columns, keys).await;
        }
        let (set, mut count) = (self.set(key), 0);
        let add = |page: Vec<TextRow>| {
            let added = replay
                .page(&page, &mut count)
                .map(|rows| set.extend(rows.iter().filter_map(|row| key.of(replay, row))));
            ready(added.and_then(|()| set.require_room()))
        };
        set.scanned.get_or_try_init(|| node.visit_rows(self.region, &self.from, add)).await?;
        set.require_room()?;
        let (known, _) = &*set.values.lock();
        Ok(probes.iter().map(|(_, value)| known.contains(value)).collect())
    }

    async fn inserted(&self, node: &Datanode, replay: &Replay<'_>) -> Result<&Mutex<Inserted>> {
        self.inserted.get_or_try_init(|| async { self.insert_all(node, replay).await.map(Mutex::new) }).await
    }

    async fn insert_all(&self, node: &Datanode, replay: &Replay<'_>) -> Result<Inserted> {
        let (mut inserted, mut inserts) = (Inserted::default(), Vec::new());
        for (position, step) in replay.function.steps.iter().enumerate() {
            let RegionStep::Insert { rows, on_conflict } = step.action else { continue };
            let rows = rows.iter().map(|row| Ok(replay.row(position + 1, step.fit(row)?))).collect::<Result<Vec<_>>>();
            let (arbiters, is_whole) = replay.arbiters(position + 1, on_conflict);
            inserted.may_lack_some |= !is_whole;
            inserts.push((rows.map_err(|fault| fault.at_step(position))?, arbiters));
        }
        let rows =
            || inserts.iter().flat_map(|(rows, arbiters)| rows.iter().map(move |row| (row, arbiters))).enumerate();
        let skipped = self.conflicts_with_stored(node, replay, rows().collect()).await?;
        // A serial fill numbers the stored rows first, and starts over after a truncate.
        let (mut ordinal, mut life) = (0, replay.life(0).end);
        if self.prepared.holds_writes() && !inserts.is_empty() {
            let count = |page: Vec<TextRow>| {
                ordinal += page.len() as u64;
                ready(Ok(()))
            };
            node.visit_rows(self.region, &self.from, count).await?;
        }
        for (number, (row, arbiters)) in rows() {
            let is_taken =
                |key: &Key| key.of(replay, row).is_some_and(|it| inserted.has(replay, key, &it, row.shapes.start));
            if !skipped.contains(&number) && !arbiters.iter().any(is_taken) {
                if std::mem::replace(&mut life, row.shapes.end) != row.shapes.end {
                    ordinal = 0;
                }
                inserted.rows.push(replay.run(row.clone(), ordinal)?);
                ordinal += 1;
            }
        }
        Ok(inserted)
    }

    /// The numbers of the rows that have a stored row's value in one of their keys.
    async fn conflicts_with_stored(
        &self,
        node: &Datanode,
        replay: &Replay<'_>,
        rows: Vec<(usize, (&Row, &Vec<Key>))>,
    ) -> Result<HashSet<usize>> {
        let mut asked = HashMap::new();
        for (number, (row, keys)) in rows.into_iter().filter(|(_, (row, _))| replay.life(0).contains(&row.shapes.start))
        {
            for (key, value) in keys.iter().filter_map(|key| Some((key, key.of(replay, row)?))) {
                let (_, numbers, probes) = asked.entry(key.id()).or_insert_with(|| (key, Vec::new(), Vec::new()));
                numbers.push(number);
                probes.push((key.slots.iter().map(|slot| row.slots[*slot].clone()).collect(), value));
            }
        }
        let mut conflicts = HashSet::new();
        for (key, numbers, probes) in asked.into_values() {
            let is_stored = self.stores(node, replay, key, probes).await?;
            conflicts.extend(numbers.into_iter().zip(is_stored).filter(|(_, is_stored)| *is_stored).map(|(it, _)| it));
        }
        Ok(conflicts)
    }
}
