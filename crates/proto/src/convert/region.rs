//! The messages of `region.proto`.

use metasrv_catalog::region::{
    Fence, History, Mark, NodeMarks, RegionAction, RegionCall, RegionCheck, RegionColumn, RegionDone, RegionError,
    RegionErrorKind, RegionIndex, RegionIndexKey, RegionIndexTarget, RegionKey, RegionOutcome, RegionReport,
    RegionSchema, RegionTarget, StoreMark, WalOptions,
};
use metasrv_types::{Notation, RegionId, Value};

use super::InvalidMessage;
use super::model::{Model, Result, enumeration, expose, field, message};
use crate::v1;
use crate::v1::region_call::Action;
use crate::v1::region_index_key::Target;

message!(RegionColumn = v1::RegionColumn { id, name, data_type as r#type, not_null, collation });
message!(RegionKey = v1::RegionKey { name, columns as column_ids, include as include_column_ids, nulls_not_distinct });
message!(RegionCheck = v1::RegionCheck { name, expr, not_valid });
message!(RegionIndex = v1::RegionIndex {
    name, unique, method, keys, include as include_column_ids, nulls_not_distinct, predicate
});
message!(RegionIndexKey = v1::RegionIndexKey { target, descending, nulls_first, operator_class, collation });
message!(Fence = v1::Fence { term, sequence });
message!(RegionTarget = v1::RegionTarget { region as region_id, first_values, host as physical_region_id });
message!(RegionCall = v1::RegionCall { cluster_id, node as node_id, fence, floor, change_id, action, regions, in_slices });
message!(RegionError = v1::RegionError { kind, message, step });
message!(RegionReport = v1::RegionReport {
    region as region_id, schema, prepared as prepared_change_id, prepared_change, moving,
    state_tables as state_table_ids, hosted as hosted_region_ids, drift, damaged, dependents, broken_keys
});
message!(Mark = v1::Mark { epoch, nonce, count });
message!(StoreMark = v1::StoreMark { mark, values });
enumeration!(RegionErrorKind = v1::RegionErrorKind {
    Unavailable, Busy, WrongNode, StaleTerm, StaleFence, BadData, Failed
} else Failed);

impl Model<v1::NodeMarks> for NodeMarks {
    fn encode(&self) -> v1::NodeMarks {
        v1::NodeMarks { runs: self.runs.0.encode(), store: self.store.encode(), lineage: self.lineage.clone() }
    }

    fn decode(wire: v1::NodeMarks) -> Result<Self> {
        let (runs, store) = (History(field("runs", wire.runs)?), field("store", wire.store)?);
        Ok(Self { runs, store, lineage: wire.lineage })
    }
}

impl Model<v1::RegionSchema> for RegionSchema {
    fn encode(&self) -> v1::RegionSchema {
        let Self { table, version, columns, primary_key, unique_keys, checks, indexes, wal, logical } = self;
        v1::RegionSchema {
            table_id: table.0,
            version: *version,
            columns: columns.encode(),
            primary_key: primary_key.encode(),
            unique_keys: unique_keys.encode(),
            checks: checks.encode(),
            indexes: indexes.encode(),
            skip_wal: wal.skip_wal,
            logical: *logical,
        }
    }

    fn decode(wire: v1::RegionSchema) -> Result<Self> {
        Ok(Self {
            table: field("table_id", wire.table_id)?,
            version: wire.version,
            columns: field("columns", wire.columns)?,
            primary_key: field("primary_key", wire.primary_key)?,
            unique_keys: field("unique_keys", wire.unique_keys)?,
            checks: field("checks", wire.checks)?,
            indexes: field("indexes", wire.indexes)?,
            wal: WalOptions { skip_wal: wire.skip_wal },
            logical: wire.logical,
        })
    }
}
expose!(RegionSchema = v1::RegionSchema);
expose!(NodeMarks = v1::NodeMarks);

impl Model<Option<Target>> for RegionIndexTarget {
    const IS_ONEOF: bool = true;

    fn encode(&self) -> Option<Target> {
        Some(match self {
            Self::Column(id) => Target::ColumnId(id.0),
            Self::Expr(expr) => Target::Expr(expr.encode()),
        })
    }

    fn decode(wire: Option<Target>) -> Result<Self> {
        match wire {
            Some(Target::ColumnId(id)) => field("column_id", id).map(Self::Column),
            Some(Target::Expr(expr)) => field("expr", expr).map(Self::Expr),
            None => Err(InvalidMessage::new("set one of column_id, expr")),
        }
    }
}

impl Model<Option<Action>> for RegionAction {
    const IS_ONEOF: bool = true;

    fn encode(&self) -> Option<Action> {
        Some(match self {
            Self::Create(schema) => Action::Create(schema.encode()),
            Self::Drop => Action::Drop(v1::RegionDrop {}),
            Self::Prepare(change) => Action::Prepare(change.encode()),
            Self::Apply(change) => Action::Apply(change.encode()),
            Self::Undo => Action::Undo(v1::RegionUndo {}),
            Self::Mend(schema) => Action::Mend(schema.encode()),
            // It travels as a MoveCall.
            Self::Move(_) => return None,
        })
    }

    fn decode(wire: Option<Action>) -> Result<Self> {
        match wire {
            Some(Action::Create(schema)) => field("create", schema).map(Self::Create),
            Some(Action::Drop(_)) => Ok(Self::Drop),
            Some(Action::Prepare(change)) => field("prepare", change).map(Self::Prepare),
            Some(Action::Apply(change)) => field("apply", change).map(Self::Apply),
            Some(Action::Undo(_)) => Ok(Self::Undo),
            Some(Action::Mend(schema)) => field("mend", schema).map(Self::Mend),
            None => Err(InvalidMessage::new("set one of create, drop, prepare, apply, undo, mend")),
        }
    }
}

impl v1::RegionCallResult {
    /// The answer to the call at position `call` of its request.
    pub fn new(call: u32, result: std::result::Result<Vec<RegionOutcome>, RegionError>) -> Self {
        let outcome = |RegionOutcome { region, result }| match result {
            Ok(RegionDone { rows, rows_left }) => {
                v1::RegionOutcome { region_id: region.0, error: None, rows, rows_left }
            }
            Err(error) => v1::RegionOutcome { region_id: region.0, error: error.encode(), rows: 0, rows_left: None },
        };
        match result {
            Ok(outcomes) => Self { call, error: None, regions: outcomes.into_iter().map(outcome).collect() },
            Err(error) => Self { call, error: error.encode(), regions: Vec::new() },
        }
    }

    /// The outcome on each region, or why the whole call was refused.
    pub fn into_outcomes(self) -> std::result::Result<Vec<RegionOutcome>, RegionError> {
        let outcome = |v1::RegionOutcome { region_id, error, rows, rows_left }| RegionOutcome {
            region: RegionId(region_id),
            result: error.map_or(Ok(RegionDone { rows, rows_left }), |error| Err(lenient(error))),
        };
        match self.error {
            Some(error) => Err(lenient(error)),
            None => Ok(self.regions.into_iter().map(outcome).collect()),
        }
    }
}

/// An error of a kind that this version does not know still has a message worth showing.
pub(super) fn lenient(error: v1::RegionError) -> RegionError {
    let kind = RegionErrorKind::decode(error.kind).unwrap_or(RegionErrorKind::Failed);
    RegionError { kind, message: error.message, step: error.step }
}

impl From<&[Value]> for v1::RegionRow {
    fn from(values: &[Value]) -> Self {
        values.iter().map(Value::to_text).collect()
    }
}

impl FromIterator<Option<String>> for v1::RegionRow {
    fn from_iter<I: IntoIterator<Item = Option<String>>>(texts: I) -> Self {
        Self { cells: texts.into_iter().map(|text| v1::RegionCell { text }).collect() }
    }
}

impl v1::RegionRow {
    /// The text of each cell; `None` is null.
    pub fn into_texts(self) -> Vec<Option<String>> {
        self.cells.into_iter().map(|cell| cell.text).collect()
    }

    /// Reads each cell as the type of its column.
    pub fn into_values(self, schema: &RegionSchema) -> Result<Vec<Value>> {
        let (cells, columns) = (self.cells.len(), schema.columns.len());
        if cells != columns {
            return Err(InvalidMessage::new(format!("the row has {cells} cells for {columns} columns")));
        }
        let value = |(cell, column): (v1::RegionCell, &RegionColumn)| match cell.text {
            None => Ok(Value::Null),
            Some(text) => Value::read(&column.data_type, &text, &Notation::STORED)
                .map_err(|error| InvalidMessage::new(format!("column {:?}: {error}", column.name))),
        };
        self.cells.into_iter().zip(&schema.columns).map(value).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use metasrv_catalog::region::{ColumnSource, OnConflict, RegionChange, RegionStep, SerialFill};
    use metasrv_types::{ColumnId, DataType, Expr, NodeId, SequenceId, TableId};

    use super::*;

    fn change() -> RegionChange {
        let (id, name, expr) = (ColumnId(1), "a".to_owned(), Expr::column("a"));
        let (data_type, collation) = (DataType::Varchar(Some(3)), Some("C".to_owned()));
        let column = RegionColumn { id, name: name.clone(), data_type, not_null: true, collation };
        let key = RegionKey { name: name.clone(), columns: vec![id], include: vec![id], nulls_not_distinct: true };
        let keys = [RegionIndexTarget::Column(id), RegionIndexTarget::Expr(Box::new(expr.clone()))];
        let keys = keys.map(RegionIndexKey::new).to_vec();
        let target = RegionSchema {
            primary_key: Some(key.clone()),
            unique_keys: vec![key],
            checks: vec![RegionCheck { name: name.clone(), expr: expr.clone(), not_valid: true }],
            indexes: vec![RegionIndex { name, keys, predicate: Some(expr.clone()), ..Default::default() }],
            wal: WalOptions { skip_wal: true },
            logical: true,
            ..RegionSchema::new(TableId(4), 2, vec![column])
        };
        let (sources, cycle) = (vec![ColumnSource { column: id, expr: expr.clone() }], Some((-9, 9)));
        let serial_fills = vec![SerialFill { column: id, sequence: SequenceId(5), increment: -1, cycle }];
        let rows = vec![vec![Value::Text(String::new())], vec![Value::Null]];
        let steps = vec![
            RegionStep::Insert { rows: rows.clone(), on_conflict: OnConflict::Refuse },
            RegionStep::Alter { schema: target.clone(), sources: sources.clone(), serial_fills },
            RegionStep::Update { assignments: sources, filter: Some(expr) },
            RegionStep::Truncate,
            RegionStep::Insert { rows, on_conflict: OnConflict::DoNothing(Vec::new()) },
        ];
        RegionChange { from_version: 1, target, steps, references: None }
    }

    #[test]
    fn a_single_step_travels_in_the_flat_form_if_that_can_say_it() {
        let alter = RegionChange::new(1, change().target).steps;
        for (step, is_flat) in change().steps.into_iter().chain(alter).zip([true, false, false, true, true, true]) {
            let change = RegionChange { steps: vec![step], ..change() };
            let wire = v1::RegionChange::from(&change);
            assert_eq!((wire.steps.is_empty(), change.is_single_step()), (is_flat, is_flat));
            assert_eq!(wire.try_into(), Ok(change));
        }
    }

    #[test]
    fn every_action_survives_the_wire() {
        use RegionAction::*;
        let (schema, change) = (Arc::new(change().target), Arc::new(change()));
        for action in [Create(schema.clone()), Drop, Prepare(change.clone()), Apply(change), Undo, Mend(schema)] {
            let call = RegionCall {
                cluster_id: "c".into(),
                node: NodeId(1),
                fence: Fence { term: 2, sequence: 9 },
                floor: Fence { term: 2, sequence: 3 },
                change_id: "p".into(),
                action,
                regions: vec![RegionTarget { region: RegionId(7), first_values: vec![-4], host: Some(RegionId(6)) }],
                in_slices: true,
            };
            assert_eq!(RegionCall::try_from(v1::RegionCall::from(&call)), Ok(call));
        }
    }

    #[test]
    fn an_error_of_an_unknown_kind_is_a_failure() {
        let error = Some(v1::RegionError { kind: 99, message: "out of tape".into(), step: None });
        let result = v1::RegionCallResult { error, ..Default::default() };
        assert_eq!(result.into_outcomes(), Err(RegionError::new(RegionErrorKind::Failed, "out of tape")));
    }
}
