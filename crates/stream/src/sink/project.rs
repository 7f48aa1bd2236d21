//! Filters and projects changes, for one version of the upstream table's schema.

use std::sync::Arc;

use metasrv_catalog::region::RegionSchema;
use metasrv_types::{BoundExpr, CastContext, DataType, Expr, PureContext, Scope, Value, ValueError};

use super::{Change, Definition};
use crate::error::{Error, Result, with_key};
use crate::regions::{TextRow, parse_row};

/// Where one value of a projected row comes from.
pub(super) enum Cell<'a> {
    /// A position in the upstream row.
    Copy(usize),
    Compute(&'a Expr, &'a DataType),
}

enum BoundCell {
    Copy(usize),
    Compute(BoundExpr),
    /// With the expression's own type, and the column's. Only a cast in the query may round or cut a value.
    Assign(BoundExpr, [DataType; 2]),
}

pub(super) struct Projection {
    definition: Arc<Definition>,
    schema: Arc<RegionSchema>,
    filter: Option<BoundExpr>,
    cells: Vec<BoundCell>,
}

impl Projection {
    pub fn new(definition: &Arc<Definition>, schema: &Arc<RegionSchema>, cells: Vec<Cell>) -> Result<Self> {
        // Expressions use the latest names, and the rows may be several barriers older.
        let table = &definition.merge.table;
        let name = |id| table.column_by_id(id).map_or("", |column| column.name.as_str());
        let scope: Scope =
            schema.columns.iter().map(|it| (name(it.id), &it.data_type, it.collation.as_deref())).collect();
        let bind = |expr: &Expr, target: &DataType| {
            if !expr.is_immutable() {
                // A delete must come to the same row as the insert before it did.
                let cause = format!("the sink's expression {expr} depends on more than its row");
                return Err(Error::refused(cause, "Use only the columns and immutable functions"));
            }
            let bound = scope.bind(expr, Some(target));
            bound.map_err(|error| definition.broken(format!("the sink's expression {expr} cannot be used: {error}")))
        };
        let filter = definition.project.as_ref().and_then(|project| project.filter.as_ref());
        let filter = filter.map(|filter| bind(filter, &DataType::Boolean)).transpose()?;
        let types: Vec<_> = schema.columns.iter().map(|it| (name(it.id), &it.data_type)).collect();
        let cells = cells.into_iter().map(|cell| match cell {
            Cell::Copy(position) => Ok(BoundCell::Copy(position)),
            Cell::Compute(expr, target) => match expr.data_type(&types) {
                Ok(own) if !own.widens_to(target) && !expr.columns().is_empty() => {
                    Ok(BoundCell::Assign(bind(expr, &own)?, [own, target.clone()]))
                }
                _ => bind(expr, target).map(BoundCell::Compute),
            },
        });
        Ok(Self {
            definition: definition.clone(),
            schema: schema.clone(),
            filter,
            cells: cells.collect::<Result<_>>()?,
        })
    }

    /// An update that crosses the filter becomes an insert or a delete. An update that changes nothing in the output is
    /// left out.
    pub fn apply(&self, changes: Vec<Change<TextRow>>) -> Result<Vec<Change>> {
        let mut projected = Vec::with_capacity(changes.len());
        for Change { old, new, origin } in changes {
            let project = |row: Option<TextRow>| match row {
                Some(row) => self.project(&row).map_err(|error| self.failure(&row, &error)),
                None => Ok(None),
            };
            let (old, new) = (project(old)?, project(new)?);
            if old != new {
                projected.push(Change { old, new, origin });
            }
        }
        Ok(projected)
    }

    fn project(&self, row: &TextRow) -> Result<Option<Vec<Value>>, ValueError> {
        let row = parse_row(&self.schema, row)?;
        if let Some(filter) = &self.filter
            && filter.evaluate(&row, &mut PureContext)? != Value::Boolean(true)
        {
            return Ok(None);
        }
        let value = |cell: &BoundCell| match cell {
            BoundCell::Copy(position) => Ok(row[*position].clone()),
            BoundCell::Compute(expr) => expr.evaluate(&row, &mut PureContext),
            BoundCell::Assign(expr, [from, to]) => {
                let value = expr.evaluate(&row, &mut PureContext)?;
                let stored = value.cast(from, to, CastContext::Assignment)?;
                value.check_kept(from, &stored, to).map(|()| stored)
            }
        };
        self.cells.iter().map(value).collect::<Result<_, _>>().map(Some)
    }

    fn failure(&self, row: &TextRow, error: &ValueError) -> Error {
        let key = self.schema.primary_key.iter().flat_map(|key| &key.columns);
        let key = key.filter_map(|id| row.get(self.schema.position(*id)?)?.as_ref());
        self.definition.broken(with_key(format!("the sink's query fails: {error}"), key.map(String::as_str)))
    }
}
