//! What one transaction does to one region: a list of steps, and the schema that they lead to.

use metasrv_types::{ColumnId, Expr, SequenceId, Value};
use serde::{Deserialize, Serialize};

use super::{RegionSchema, StagedReferences, is_default};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "StoredChange")]
pub struct RegionChange {
    pub from_version: u64,
    /// The schema of the last `Alter`, or else the region's own, with the version that the region has afterwards.
    /// That may equal `from_version` if only rows change.
    pub target: RegionSchema,
    /// With none, only the version moves.
    pub steps: Vec<RegionStep>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub references: Option<Box<StagedReferences>>,
}

/// One statement's effect on one region. Expressions and rows refer to the schema that the steps before it left.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RegionStep {
    Alter {
        /// It carries the version of the change's target.
        schema: RegionSchema,
        /// An added column without a source is null. A retyped one is its old value, assigned to the new type. An
        /// enum that keeps its id needs none: its labels were renamed in place if there are as many as before, else
        /// added to.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        sources: Vec<ColumnSource>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        serial_fills: Vec<SerialFill>,
    },
    /// It never assigns a column of the primary key or of the partition rule.
    Update {
        assignments: Vec<ColumnSource>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        filter: Option<Expr>,
    },
    Insert {
        /// Whole rows, for every region that the call names. The wire does not carry the schema that a change starts
        /// from, so rows that come before its first `Alter` arrive as [`Value::Text`], for the datanode to read.
        rows: Vec<Vec<Value>>,
        #[serde(default, skip_serializing_if = "is_default")]
        on_conflict: OnConflict,
    },
    Truncate,
}

/// A column's new value in each row.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ColumnSource {
    pub column: ColumnId,
    /// Over the row as it was before the step, with `now()` folded to a literal and no `nextval`. Its result is
    /// assigned to the column's type.
    pub expr: Expr,
}

/// An added column that numbers the rows present at its step, from a [first value](super::RegionTarget::first_values).
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SerialFill {
    pub column: ColumnId,
    pub sequence: SequenceId,
    pub increment: i64,
    /// The least and greatest values of a `CYCLE` sequence. A number that passes one starts again at the other.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cycle: Option<(i64, i64)>,
}

/// What an insert does with a row whose key is taken.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnConflict {
    #[default]
    Refuse,
    /// Skips the row if it conflicts on the key of these columns; with no columns, on any key.
    DoNothing(Vec<ColumnId>),
}

impl RegionChange {
    /// One `Alter` to `target`, which computes no values.
    pub fn new(from_version: u64, target: RegionSchema) -> Self {
        let alter = RegionStep::Alter { schema: target.clone(), sources: Vec::new(), serial_fills: Vec::new() };
        Self { from_version, target, steps: vec![alter], references: None }
    }

    /// The serial fills of all steps, in order.
    pub fn serial_fills(&self) -> impl Iterator<Item = &SerialFill> {
        self.steps.iter().flat_map(|step| match step {
            RegionStep::Alter { serial_fills, .. } => serial_fills.as_slice(),
            _ => &[],
        })
    }

    /// The rows of all inserts, each as its own step has it.
    pub fn inserted_rows(&self) -> impl Iterator<Item = &Vec<Value>> {
        self.steps.iter().flat_map(|step| match step {
            RegionStep::Insert { rows, .. } => rows.as_slice(),
            _ => &[],
        })
    }

    pub fn truncates(&self) -> bool {
        self.steps.contains(&RegionStep::Truncate)
    }

    /// Whether a [`FlatChange`] can say it, and so a datanode that does not claim `runs_steps` can run it.
    pub fn is_single_step(&self) -> bool {
        matches!(self.steps[..], [] | [RegionStep::Alter { .. } | RegionStep::Insert { .. } | RegionStep::Truncate])
            && self.serial_fills().all(|fill| fill.cycle.is_none())
    }
}

impl SerialFill {
    /// The number of the row that comes `ordinal`th, from 0. Without a cycle it may pass the range of any column.
    pub fn number(&self, first: i64, ordinal: u64) -> i128 {
        let (first, increment, ordinal) = (i128::from(first), i128::from(self.increment), i128::from(ordinal));
        let Some((min, max)) = self.cycle.filter(|_| increment != 0) else { return first + increment * ordinal };
        let (start, end) = if increment > 0 { (min, max) } else { (max, min) };
        let values_from = |from: i128| ((i128::from(end) - from) / increment).max(0) + 1;
        match ordinal - values_from(first) {
            ..0 => first + increment * ordinal,
            wrapped => i128::from(start) + increment * (wrapped % values_from(start.into())),
        }
    }
}

/// A step spelled as fields of its change. A single step travels so, and format 1 of every store holds changes so.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct FlatChange {
    pub sources: Vec<ColumnSource>,
    pub serial_fills: Vec<SerialFill>,
    pub truncate: bool,
    pub insert: Vec<Vec<Value>>,
    pub on_conflict: OnConflict,
}

impl FlatChange {
    pub fn into_steps(self, target: &RegionSchema) -> Vec<RegionStep> {
        let Self { sources, serial_fills, truncate, insert: rows, on_conflict } = self;
        let alters = !sources.is_empty() || !serial_fills.is_empty() || (!truncate && rows.is_empty());
        let alter = alters.then(|| RegionStep::Alter { schema: target.clone(), sources, serial_fills });
        let insert = (!rows.is_empty()).then_some(RegionStep::Insert { rows, on_conflict });
        alter.into_iter().chain(truncate.then_some(RegionStep::Truncate)).chain(insert).collect()
    }
}

#[derive(Deserialize)]
struct StoredChange {
    from_version: u64,
    target: RegionSchema,
    steps: Option<Vec<RegionStep>>,
    references: Option<Box<StagedReferences>>,
    #[serde(flatten)]
    flat: FlatChange,
}

impl From<StoredChange> for RegionChange {
    fn from(StoredChange { from_version, target, steps, references, flat }: StoredChange) -> Self {
        Self { from_version, steps: steps.unwrap_or_else(|| flat.into_steps(&target)), target, references }
    }
}
