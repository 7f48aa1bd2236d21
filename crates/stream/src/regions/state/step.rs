//! Writes of single rows: how they are checked, what a run of them comes to, and what it tells the outbox.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use metasrv_catalog::job::Lsn;
use metasrv_catalog::region::RegionSchema;
use metasrv_types::{RowColumn, Value, encode_key, fit_text_row};

use crate::error::with_key;
use crate::regions::{OutboxChange, OutboxRecord, RegionsError, RegionsErrorKind, TextRow, text_row};

type Result<T> = std::result::Result<T, RegionsError>;

/// A delete, an upsert, or both for an update that changes the key.
pub(super) struct Step {
    pub removed: Option<Key>,
    pub written: Option<Row>,
    pub lsn: Lsn,
    pub snapshot: bool,
}

pub(super) struct Key {
    pub bytes: Vec<u8>,
    pub values: Vec<Value>,
}

pub(super) struct Row {
    /// Encoded. `None` in a table without a primary key.
    pub key: Option<Vec<u8>>,
    pub values: Vec<Value>,
}

impl Step {
    pub fn keys(&self) -> impl Iterator<Item = &[u8]> {
        let written = self.written.iter().filter_map(|row| row.key.as_deref());
        self.removed.iter().map(|key| key.bytes.as_slice()).chain(written)
    }
}

/// A schema, ready to check rows and keys.
pub(super) struct Shape<'a> {
    columns: Vec<RowColumn<'a>>,
    key_columns: Vec<RowColumn<'a>>,
    key_positions: Vec<usize>,
}

impl<'a> Shape<'a> {
    pub fn new(schema: &'a RegionSchema) -> Self {
        let column = |position: usize| {
            let column = &schema.columns[position];
            let (name, data_type) = (column.name.as_str(), &column.data_type);
            RowColumn { name, data_type, nullable: !column.not_null, default: None, generated_always: false }
        };
        let key = schema.primary_key.iter().flat_map(|key| &key.columns);
        let key_positions: Vec<_> = key.filter_map(|id| schema.position(*id)).collect();
        let key_columns = key_positions.iter().copied().map(column).collect();
        Self { columns: (0..schema.columns.len()).map(column).collect(), key_columns, key_positions }
    }

    pub fn row(&self, texts: &[Option<String>]) -> Result<Row> {
        let values = fit_text_row(&self.columns, texts).map_err(|error| {
            let key = self.key_texts(texts);
            bad_data(with_key(format!("a row does not fit: {error}"), key.iter().flatten().map(String::as_str)))
        })?;
        Ok(self.keyed(values))
    }

    pub fn keyed(&self, values: Vec<Value>) -> Row {
        let key = self.key_positions.iter().map(|position| &values[*position]);
        Row { key: (!self.key_positions.is_empty()).then(|| encode_key(key)), values }
    }

    pub fn key(&self, texts: &[Option<String>]) -> Result<Key> {
        self.require_key()?;
        let values = fit_text_row(&self.key_columns, texts);
        let values = values.map_err(|error| bad_data(format!("a key does not fit: {error}")))?;
        Ok(Key { bytes: encode_key(&values), values })
    }

    pub fn require_key(&self) -> Result<()> {
        if self.key_positions.is_empty() {
            return Err(bad_data("its table has no primary key to find rows by. Add one".to_owned()));
        }
        Ok(())
    }

    pub fn key_texts(&self, row: &[Option<String>]) -> TextRow {
        self.key_positions.iter().map(|position| row.get(*position).cloned().flatten()).collect()
    }

    fn key_values(&self, row: &[Value]) -> Vec<Value> {
        self.key_positions.iter().map(|position| row[*position].clone()).collect()
    }
}

fn bad_data(message: String) -> RegionsError {
    RegionsError::new(RegionsErrorKind::BadData, message)
}

/// The distinct keys that some steps touch.
pub(super) struct Touched<'a> {
    pub keys: Vec<Vec<Value>>,
    positions: HashMap<&'a [u8], usize>,
}

impl<'a> Touched<'a> {
    pub fn new(shape: &Shape, steps: &'a [Step]) -> Self {
        let (mut keys, mut positions) = (Vec::new(), HashMap::with_capacity(steps.len()));
        let mut add = |bytes: &'a [u8], values: &dyn Fn() -> Vec<Value>| {
            if let Entry::Vacant(entry) = positions.entry(bytes) {
                entry.insert(keys.len());
                keys.push(values());
            }
        };
        for step in steps {
            if let Some(key) = &step.removed {
                add(&key.bytes, &|| key.values.clone());
            }
            if let Some(Row { key: Some(key), values }) = &step.written {
                add(key, &|| shape.key_values(values));
            }
        }
        Self { keys, positions }
    }

    /// What the steps change, given the row that each of `keys` has before them.
    pub fn records(&self, steps: &[Step], mut rows: Vec<Option<TextRow>>) -> Vec<OutboxRecord> {
        let mut records = Vec::with_capacity(steps.len());
        for step in steps {
            let mut record = |change| records.push(OutboxRecord { change, lsn: step.lsn, snapshot: step.snapshot });
            let mut swap = |key: &[u8], row| std::mem::replace(&mut rows[self.positions[key]], row);
            let removed = step.removed.as_ref().and_then(|key| swap(&key.bytes, None));
            let Some(row) = &step.written else {
                removed.into_iter().for_each(|old| record(OutboxChange::Delete(old)));
                continue;
            };
            let new = text_row(&row.values);
            let old = match (removed, row.key.as_ref().and_then(|key| swap(key, Some(new.clone())))) {
                (Some(removed), Some(replaced)) => {
                    record(OutboxChange::Delete(removed));
                    Some(replaced)
                }
                (removed, replaced) => removed.or(replaced),
            };
            match old {
                None => record(OutboxChange::Insert(new)),
                Some(old) if old != new => record(OutboxChange::Update { old, new }),
                Some(_) => {}
            }
        }
        records
    }
}

/// The keys to delete and the rows to write, which have the effect of some steps and touch no key twice.
#[derive(Default)]
pub(super) struct Net {
    pub deleted: Vec<Vec<Value>>,
    pub written: Vec<Vec<Value>>,
}

impl Net {
    /// Merges the steps into one `Net`, in which the last step on each key wins. Rows that trade the values of a unique
    /// column need the steps in between. So with `keep_every_step`, a new `Net` starts wherever a key repeats.
    pub fn of(steps: Vec<Step>, keep_every_step: bool) -> Vec<Self> {
        let (mut nets, mut fates) = (Vec::new(), Vec::with_capacity(steps.len()));
        let mut latest = HashMap::with_capacity(steps.len());
        for step in steps {
            let removed = step.removed.map(|key| (Some(key.bytes), Fate::Deleted(key.values)));
            let written = step.written.map(|row| (row.key, Fate::Written(row.values)));
            for (key, fate) in removed.into_iter().chain(written) {
                if keep_every_step && key.as_ref().is_some_and(|key| latest.contains_key(key)) {
                    nets.push(Self::from_fates(std::mem::take(&mut fates)));
                    latest.clear();
                }
                match key.map(|key| *latest.entry(key).or_insert(fates.len())) {
                    Some(position) if position < fates.len() => fates[position] = fate,
                    _ => fates.push(fate),
                }
            }
        }
        nets.push(Self::from_fates(fates));
        nets
    }

    fn from_fates(fates: Vec<Fate>) -> Self {
        let mut net = Self::default();
        for fate in fates {
            match fate {
                Fate::Deleted(key) => net.deleted.push(key),
                Fate::Written(row) => net.written.push(row),
            }
        }
        net
    }
}

enum Fate {
    Deleted(Vec<Value>),
    Written(Vec<Value>),
}
