//! Checks rows against their table, and fills in their defaults.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::time::SystemTime;

use metasrv_proto::limits::MAX_RESERVED_VALUES;
use metasrv_proto::v1::Name;
use metasrv_types::{EvalContext, QualifiedName, RowColumn, Value, ValueError, fit_json_row, quote_identifier};

use super::Rows;
use crate::error::{Error, Result};

/// A row that does not fit its table.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BadRow {
    /// The row's position among those given, from 0.
    pub index: usize,
    /// The column at fault, if it is one column.
    pub column: Option<String>,
    /// What is wrong.
    pub reason: String,
}

impl fmt::Display for BadRow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(column) = &self.column {
            write!(f, "column {}: ", quote_identifier(column))?;
        }
        f.write_str(&self.reason)
    }
}

/// Rows with every column filled in.
pub(super) struct Fitted {
    pub(super) rows: Vec<(usize, Vec<Value>)>,
    /// Whether fitting them again could give other values.
    pub(super) generated: bool,
}

impl Rows {
    /// The rows that do not fit the table's columns. It writes nothing, and takes no value from a sequence.
    /// Unique keys and checks are left to the regions, when the rows are written.
    pub fn check(&self, rows: &[impl AsRef<str>]) -> Vec<BadRow> {
        let (columns, mut defaults) = (self.layout.table.row_columns(), Defaults::new(None));
        let fits = rows.iter().enumerate().map(|(index, row)| fit(&columns, index, row.as_ref(), &mut defaults));
        fits.filter_map(Result::err).collect()
    }

    /// Fits the rows at `indexes`. A dry run first counts the sequence values that they need, so that none is wasted.
    pub(super) async fn fit(&self, rows: &[&str], indexes: &[usize]) -> Result<Result<Fitted, BadRow>> {
        let columns = self.layout.table.row_columns();
        let fit_all = |defaults: &mut Defaults| {
            let fits = indexes.iter().map(|&index| Ok((index, fit(&columns, index, rows[index], defaults)?)));
            Ok(Fitted { rows: fits.collect::<Result<_, BadRow>>()?, generated: defaults.used })
        };
        let mut dry_run = Defaults::new(None);
        let fitted = fit_all(&mut dry_run);
        if fitted.is_err() || dry_run.needed.is_empty() {
            return Ok(fitted);
        }
        let mut reserved = BTreeMap::new();
        for (sequence, count) in dry_run.needed {
            let values = self.reserve(&sequence, count).await?;
            reserved.insert(sequence, values);
        }
        Ok(fit_all(&mut Defaults::new(Some(reserved))))
    }

    async fn reserve(&self, sequence: &QualifiedName, count: usize) -> Result<VecDeque<i64>> {
        let mut values = VecDeque::new();
        while values.len() < count {
            let wanted = (count - values.len()).min(MAX_RESERVED_VALUES as usize) as u32;
            let range = self.client.reserve_values(Name::from(sequence), wanted).await?;
            if range.is_empty() {
                return Err(Error::invalid_response(format!("sequence {sequence} gave no value")));
            }
            values.extend(range);
        }
        Ok(values)
    }
}

fn fit(columns: &[RowColumn], index: usize, row: &str, defaults: &mut Defaults) -> Result<Vec<Value>, BadRow> {
    fit_json_row(columns, row, defaults).map_err(|error| BadRow { index, column: error.column, reason: error.reason })
}

/// What defaults are evaluated with. `now()` is one value for the batch, as in a transaction.
struct Defaults {
    now_micros: i64,
    /// Absent in a dry run, which only counts into `needed`.
    reserved: Option<BTreeMap<QualifiedName, VecDeque<i64>>>,
    needed: BTreeMap<QualifiedName, usize>,
    used: bool,
}

impl Defaults {
    fn new(reserved: Option<BTreeMap<QualifiedName, VecDeque<i64>>>) -> Self {
        let now_micros = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_micros() as i64);
        Self { now_micros, reserved, needed: BTreeMap::new(), used: false }
    }
}

impl EvalContext for Defaults {
    fn now(&mut self) -> Result<i64, ValueError> {
        self.used = true;
        Ok(self.now_micros)
    }

    fn nextval(&mut self, sequence: &QualifiedName) -> Result<i64, ValueError> {
        self.used = true;
        let Some(reserved) = &mut self.reserved else {
            *self.needed.entry(sequence.clone()).or_default() += 1;
            return Ok(1);
        };
        let value = reserved.get_mut(sequence).and_then(VecDeque::pop_front);
        value
            .ok_or_else(|| ValueError::invalid(format!("its default takes a varying number of values from {sequence}")))
    }

    fn random_uuid(&mut self) -> Result<[u8; 16], ValueError> {
        self.used = true;
        Ok(uuid::Uuid::new_v4().into_bytes())
    }

    /// These rise from row to row, as PostgreSQL's do.
    fn timed_uuid(&mut self) -> Result<uuid::Uuid, ValueError> {
        self.used = true;
        Ok(uuid::Uuid::now_v7())
    }
}
