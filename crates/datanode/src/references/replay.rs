//! Takes rows through the steps of a prepared change, as its engine does.
//!
//! The engine's staged version shows only the end of the transaction, and a foreign key is checked after each statement.
//! Once a row has been through the [`RowFunction`], its slots hold every value that it ever has.

use std::ops::Range;

use metasrv_catalog::region::{OnConflict, PreparedChange, RegionSchema, RegionStep};
use metasrv_types::{ColumnId, Value, encode_key};

use super::keys::read_row;
use crate::constraints::ComputedKey;
use crate::engine::TextRow;
use crate::fault::{Fault, Result};
use crate::row_function::{RowFunction, Slot};

#[derive(Clone)]
pub(super) struct Row {
    pub slots: Vec<Value>,
    /// It is in these shapes of the table. A stored row is in the first, and a truncate ends any.
    pub shapes: Range<usize>,
}

impl Row {
    pub fn key(&self, slots: &[Slot]) -> Vec<u8> {
        encode_key(slots.iter().map(|slot| &self.slots[*slot]))
    }
}

/// A unique key of one shape.
pub(super) struct Key {
    pub slots: Vec<Slot>,
    nulls_are_equal: bool,
    /// With its shape.
    computed: Option<(ComputedKey, usize)>,
}

/// The same for keys, of whatever shapes, in which every row has the same value.
pub(super) type KeyId = (Vec<Slot>, bool, Option<u64>);

impl Key {
    pub fn plain(slots: Vec<Slot>) -> Self {
        Self { slots, nulls_are_equal: false, computed: None }
    }

    pub fn id(&self) -> KeyId {
        (self.slots.clone(), self.nulls_are_equal, self.computed.as_ref().map(|(key, _)| key.fingerprint))
    }

    pub fn is_computed(&self) -> bool {
        self.computed.is_some()
    }

    /// Bytes that are the same exactly for rows that conflict, or `None` for a row that conflicts with no other.
    pub fn of(&self, replay: &Replay, row: &Row) -> Option<Vec<u8>> {
        let Some((key, shape)) = &self.computed else {
            let has_null = self.slots.iter().any(|slot| row.slots[*slot].is_null());
            return (self.nulls_are_equal || !has_null).then(|| row.key(&self.slots));
        };
        // A row whose key cannot be computed has made the engine refuse the change.
        let inputs = replay.function.read(&replay.function.shapes[*shape], &key.positions, &row.slots).ok()?;
        key.compute(&inputs).ok()?
    }
}

pub(super) struct Replay<'a> {
    pub function: RowFunction<'a>,
    /// The positions of the truncates, and of the steps that may compute a value.
    truncates: Vec<usize>,
    computing: Vec<usize>,
    numbers_rows: bool,
}

impl<'a> Replay<'a> {
    pub fn new(from: &'a RegionSchema, prepared: &'a PreparedChange) -> Result<Self> {
        let positions = |is_wanted: fn(&RegionStep) -> bool| {
            prepared.change.steps.iter().enumerate().filter(|(_, step)| is_wanted(step)).map(|(at, _)| at).collect()
        };
        Ok(Self {
            function: RowFunction::new(from, &prepared.change, &prepared.first_values)?,
            truncates: positions(|step| matches!(step, RegionStep::Truncate)),
            computing: positions(|step| matches!(step, RegionStep::Alter { .. } | RegionStep::Update { .. })),
            numbers_rows: prepared.holds_writes(),
        })
    }

    /// The shapes that a row is in, if this is its first.
    pub fn life(&self, first: usize) -> Range<usize> {
        let truncate = self.truncates.get(self.truncates.partition_point(|step| *step < first));
        first..truncate.map_or(self.function.shapes.len(), |step| step + 1)
    }

    /// A row as it enters this shape.
    pub fn row(&self, first: usize, values: Vec<Value>) -> Row {
        let mut slots = self.function.blank_slots();
        self.function.shapes[first].slots.iter().zip(values).for_each(|(slot, value)| slots[*slot] = value);
        Row { slots, shapes: self.life(first) }
    }

    /// Takes a row through the rest of its steps. `ordinal` is its place among the rows that a serial fill numbers.
    pub fn run(&self, mut row: Row, ordinal: u64) -> Result<Row> {
        let later = &self.computing[self.computing.partition_point(|step| *step < row.shapes.start)..];
        for step in later.iter().take_while(|step| **step + 1 < row.shapes.end) {
            self.function.compute(*step, &mut row.slots, ordinal)?;
        }
        Ok(row)
    }

    /// The stored rows of a page. `count` is how many came before them, and goes up.
    pub fn page(&self, texts: &[TextRow], count: &mut u64) -> Result<Vec<Row>> {
        let first = std::mem::replace(count, *count + texts.len() as u64);
        let read = |texts| read_row(self.function.shapes[0].schema, texts, |_| true);
        (first..).zip(texts).map(|(ordinal, texts)| self.run(self.row(0, read(texts)?), ordinal)).collect()
    }

    /// The slots of these columns, if the shape has them all.
    pub fn slots(&self, shape: usize, columns: &[ColumnId]) -> Option<Vec<Slot>> {
        let shape = &self.function.shapes[shape];
        columns.iter().map(|id| Some(shape.slots[shape.schema.position(*id)?])).collect()
    }

    /// Refuses a key whose values the engine may have given to other rows than this replay did.
    pub fn require_repeatable(&self, slots: &[Slot]) -> Result<()> {
        if self.numbers_rows && self.function.depends_on_order(slots) {
            return Err(too_entangled("computes a key from a column that it fills from a sequence, and checks it"));
        }
        Ok(())
    }

    /// The keys on which an insert into this shape skips a row that conflicts, and whether the evaluator knows them all.
    pub fn arbiters(&self, shape: usize, on_conflict: &OnConflict) -> (Vec<Key>, bool) {
        let OnConflict::DoNothing(named) = on_conflict else { return (Vec::new(), true) };
        let (schema, slots) = (self.function.shapes[shape].schema, &self.function.shapes[shape].slots);
        let plain = unique_keys(schema).filter(|(columns, _)| named.is_empty() || same_columns(columns, named));
        let plain = plain.map(|(columns, nulls_are_equal)| {
            Some(Key { slots: self.slots(shape, &columns)?, nulls_are_equal, computed: None })
        });
        let computed = schema.indexes.iter().filter(|it| named.is_empty() && it.unique && it.plain_columns().is_none());
        let computed = computed.map(|index| {
            let key = ComputedKey::new(schema, index)?;
            let slots = key.positions.iter().map(|position| slots[*position]).collect();
            Some(Key { slots, nulls_are_equal: false, computed: Some((key, shape)) })
        });
        let keys: Vec<_> = plain.chain(computed).collect();
        let is_whole = keys.iter().all(Option::is_some);
        (keys.into_iter().flatten().collect(), is_whole)
    }

    /// The columns of the stored rows' unique index that has these slots, if there is one.
    pub fn live_index(&self, slots: &[Slot]) -> Option<Vec<ColumnId>> {
        let from = self.function.shapes[0].schema;
        let columns: Vec<_> = slots.iter().map(|slot| Some(from.columns.get(*slot)?.id)).collect::<Option<_>>()?;
        unique_keys(from).any(|(key, _)| same_columns(&key, &columns)).then_some(columns)
    }
}

/// The refusal of a transaction that would pass as two.
pub(super) fn too_entangled(what: &str) -> Fault {
    Fault::failed(format!("a foreign key cannot be checked in a transaction that {what}. Put a COMMIT between the two"))
}

/// The columns of each plain unique key, and whether its nulls are equal.
fn unique_keys(schema: &RegionSchema) -> impl Iterator<Item = (Vec<ColumnId>, bool)> {
    let indexes = schema.indexes.iter().filter(|index| index.unique);
    let indexes = indexes.filter_map(|index| Some((index.plain_columns()?, index.nulls_not_distinct)));
    schema.keys().map(|key| (key.columns.clone(), key.nulls_not_distinct)).chain(indexes)
}

fn same_columns(left: &[ColumnId], right: &[ColumnId]) -> bool {
    left.len() == right.len() && left.iter().all(|id| right.contains(id))
}
