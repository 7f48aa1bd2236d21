//! `RegionChange` and its steps.

use metasrv_catalog::region::{
    ColumnSource, FlatChange, OnConflict, RegionChange, RegionSchema, RegionStep, SerialFill,
};
use metasrv_types::Value;

use super::InvalidMessage;
use super::model::{Model, Result, expose, field, message};
use crate::v1;
use crate::v1::region_step::Step;

message!(ColumnSource = v1::RegionColumnSource { column as column_id, expr });
message!(SerialFill = v1::RegionSerialFill { column as column_id, sequence as sequence_id, increment, cycle });

impl Model<v1::RegionCycle> for (i64, i64) {
    fn encode(&self) -> v1::RegionCycle {
        v1::RegionCycle { min: self.0, max: self.1 }
    }

    fn decode(wire: v1::RegionCycle) -> Result<Self> {
        Ok((wire.min, wire.max))
    }
}

impl Model<Option<v1::RegionSkipConflicts>> for OnConflict {
    fn encode(&self) -> Option<v1::RegionSkipConflicts> {
        match self {
            Self::Refuse => None,
            Self::DoNothing(columns) => Some(v1::RegionSkipConflicts { column_ids: columns.encode() }),
        }
    }

    fn decode(wire: Option<v1::RegionSkipConflicts>) -> Result<Self> {
        wire.map_or(Ok(Self::Refuse), |skip| field("column_ids", skip.column_ids).map(Self::DoNothing))
    }
}

impl Model<v1::RegionChange> for RegionChange {
    fn encode(&self) -> v1::RegionChange {
        let Self { from_version, target, steps, references } = self;
        let mut wire = v1::RegionChange { from_version: *from_version, target: target.encode(), ..Default::default() };
        wire.references = references.encode();
        let is_flat = self.is_single_step();
        for step in steps {
            match encode_step(step) {
                Step::Alter(it) if is_flat => (wire.sources, wire.serial_fills) = (it.sources, it.serial_fills),
                Step::Insert(it) if is_flat => (wire.insert, wire.skip_conflicts) = (it.rows, it.skip_conflicts),
                Step::Truncate(_) if is_flat => wire.truncate = true,
                step => wire.steps.push(v1::RegionStep { step: Some(step) }),
            }
        }
        wire
    }

    fn decode(wire: v1::RegionChange) -> Result<Self> {
        let (from_version, target) = (wire.from_version, field("target", wire.target)?);
        let references = field("references", wire.references)?;
        let flat = FlatChange {
            sources: field("sources", wire.sources)?,
            serial_fills: field("serial_fills", wire.serial_fills)?,
            truncate: wire.truncate,
            insert: decode_rows("insert", wire.insert, Some(&target))?,
            on_conflict: field("skip_conflicts", wire.skip_conflicts)?,
        };
        if wire.steps.is_empty() {
            return Ok(Self { from_version, steps: flat.into_steps(&target), target, references });
        }
        if flat.truncate || flat.sources.len() + flat.serial_fills.len() + flat.insert.len() > 0 {
            return Err(InvalidMessage::new("set either steps, or sources, serial_fills, truncate and insert"));
        }
        let alters = wire.steps.iter().any(|step| matches!(step.step, Some(Step::Alter(_))));
        let (mut steps, mut current) = (Vec::new(), (!alters).then(|| target.clone()));
        for (index, step) in wire.steps.into_iter().enumerate() {
            let step = decode_step(step, current.as_ref()).map_err(|error| error.within(&format!("steps[{index}]")))?;
            if let RegionStep::Alter { schema, .. } = &step {
                current = Some(schema.clone());
            }
            steps.push(step);
        }
        Ok(Self { from_version, target, steps, references })
    }
}
expose!(RegionChange = v1::RegionChange);

fn encode_step(step: &RegionStep) -> Step {
    match step {
        RegionStep::Alter { schema, sources, serial_fills } => Step::Alter(v1::RegionAlter {
            schema: schema.encode(),
            sources: sources.encode(),
            serial_fills: serial_fills.encode(),
        }),
        RegionStep::Update { assignments, filter } => {
            Step::Update(v1::RegionUpdate { assignments: assignments.encode(), filter: filter.encode() })
        }
        RegionStep::Insert { rows, on_conflict } => Step::Insert(v1::RegionInsert {
            rows: rows.iter().map(|row| row.as_slice().into()).collect(),
            skip_conflicts: on_conflict.encode(),
        }),
        RegionStep::Truncate => Step::Truncate(v1::RegionTruncate {}),
    }
}

fn decode_step(wire: v1::RegionStep, schema: Option<&RegionSchema>) -> Result<RegionStep> {
    Ok(match wire.step.ok_or_else(|| InvalidMessage::new("set one of alter, update, insert, truncate"))? {
        Step::Alter(alter) => RegionStep::Alter {
            schema: field("alter.schema", alter.schema)?,
            sources: field("alter.sources", alter.sources)?,
            serial_fills: field("alter.serial_fills", alter.serial_fills)?,
        },
        Step::Update(update) => RegionStep::Update {
            assignments: field("update.assignments", update.assignments)?,
            filter: field("update.filter", update.filter)?,
        },
        Step::Insert(insert) => RegionStep::Insert {
            rows: decode_rows("insert.rows", insert.rows, schema)?,
            on_conflict: field("insert.skip_conflicts", insert.skip_conflicts)?,
        },
        Step::Truncate(_) => RegionStep::Truncate,
    })
}

/// Without a schema, the cells stay text.
fn decode_rows(name: &str, rows: Vec<v1::RegionRow>, schema: Option<&RegionSchema>) -> Result<Vec<Vec<Value>>> {
    let row = |(index, row): (usize, v1::RegionRow)| match schema {
        Some(schema) => row.into_values(schema).map_err(|error| error.within(&format!("{name}[{index}]"))),
        None => Ok(row.into_texts().into_iter().map(|text| text.map_or(Value::Null, Value::Text)).collect()),
    };
    rows.into_iter().enumerate().map(row).collect()
}
