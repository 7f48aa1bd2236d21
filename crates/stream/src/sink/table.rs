//! The sink that writes into another table.
//!
//! Each of that table's regions stores the upstream offsets that it has reached. After a crash they may differ: the
//! sink resumes from the lowest, and sends each region only the changes past its own.

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use async_trait::async_trait;
use futures::future::try_join_all;
use metasrv_catalog::job::{Epoch, Lsn, Position};
use metasrv_catalog::region::RegionSchema;
use metasrv_catalog::{Column, Route, Table};
use metasrv_types::{
    BoundExpr, ColumnId, EvalContext, Expr, QualifiedName, Router, StateTableId, Value, ValueError, quote_identifier,
};
use serde::{Deserialize, Serialize};

use super::cursor::{decode, encode};
use super::project::{Cell, Projection};
use super::{Change, Definition, Offsets, Origin, Output, Target};
use crate::error::{Error, Result};
use crate::regions::{Batch, Regions, TextRow, Write, WriteOp, text_row};

pub(super) struct TableSink {
    pub definition: Arc<Definition>,
    pub regions: Arc<dyn Regions>,
    pub table: Arc<Table>,
    pub columns: Vec<ColumnId>,
    pub input: StateTableId,
}

/// Where one value of the target's row comes from.
enum Fill {
    Projected(usize),
    Default(BoundExpr),
    Null,
}

#[derive(Default, Serialize, Deserialize)]
struct Progress {
    offsets: Offsets,
    has_written: bool,
}

impl TableSink {
    fn fill(&self, column: &Column) -> Result<Fill> {
        if let Some(position) = self.columns.iter().position(|id| *id == column.id) {
            return Ok(Fill::Projected(position));
        }
        let refuse = |problem: &str| {
            let cause = format!("column {} of {} {problem}", quote_identifier(&column.name), self.table.name);
            Error::refused(cause, "Give it a value in the sink's query, or a constant default")
        };
        let key = self.table.primary_key().into_iter().flat_map(|key| &key.columns);
        let places_rows = key.chain(self.table.partition.columns()).any(|name| *name == column.name);
        match &column.default {
            None if column.not_null => Err(refuse("is NOT NULL and has no default")),
            None => Ok(Fill::Null),
            Some(default) if !default.sequences().is_empty() => Err(refuse("uses a sequence, which a sink cannot")),
            Some(default) if places_rows && !default.is_immutable() => {
                Err(refuse("identifies rows, and its default differs each time"))
            }
            Some(default) => (default.bind(&[], &column.data_type).map(Fill::Default))
                .map_err(|error| refuse(&format!("has a default that cannot be used: {error}"))),
        }
    }

    fn fills(&self) -> Result<Vec<Fill>> {
        self.table.columns.iter().map(|column| self.fill(column)).collect()
    }

    fn projection(&self, schema: &Arc<RegionSchema>) -> Result<Projection> {
        let column = |id: &ColumnId| {
            let missing = || self.definition.broken(format!("table {} has no column {id}", self.table.name));
            self.table.column_by_id(*id).ok_or_else(missing)
        };
        let columns = self.columns.iter().map(column).collect::<Result<Vec<_>>>()?;
        let namesakes: Vec<_> = columns.iter().map(|column| Expr::column(&column.name)).collect();
        let outputs = self.definition.project.as_ref().map_or(&namesakes, |project| &project.outputs);
        if outputs.len() != columns.len() {
            let cause = format!("the sink's query has {} values for {} columns", outputs.len(), columns.len());
            return Err(self.definition.broken(cause));
        }
        self.check_key(schema, &columns, outputs)?;
        let cells = outputs.iter().zip(columns).map(|(expr, column)| Cell::Compute(expr, &column.data_type));
        Projection::new(&self.definition, schema, cells.collect())
    }

    /// Changes from different regions come in any order, which is harmless only if they are to different rows here.
    fn check_key(&self, schema: &RegionSchema, columns: &[&Column], outputs: &[Expr]) -> Result<()> {
        let upstream = &self.definition.merge.table;
        let is_key = |column: &Column| self.table.primary_key().is_some_and(|key| key.columns.contains(&column.name));
        for id in schema.primary_key.iter().flat_map(|key| &key.columns) {
            let name = upstream.column_by_id(*id).map_or("", |column| &column.name);
            let mut filled = columns.iter().zip(outputs);
            if !filled.any(|(column, expr)| is_key(column) && expr.columns() == [name] && is_bare(expr)) {
                let (table, name) = (&self.table.name, quote_identifier(name));
                let cause = format!("the primary key of {table} lacks column {name} of the key of {}", upstream.name);
                return Err(Error::refused(cause, "Select every column of that key, unchanged, into the primary key"));
            }
        }
        Ok(())
    }

    fn router(&self) -> Result<Router> {
        let router = self.table.partition.router(&self.table.column_types());
        router.map_err(|error| self.definition.broken(format!("rows cannot be routed to {}: {error}", self.table.name)))
    }
}

fn is_bare(expr: &Expr) -> bool {
    match expr {
        Expr::Cast { expr, .. } => is_bare(expr),
        _ => matches!(expr, Expr::Column(_)),
    }
}

#[async_trait]
impl Target for TableSink {
    async fn check(&self) -> Result<()> {
        self.fills()?;
        self.router()?;
        self.projection(&Arc::new(self.definition.merge.table.region_schema())).map(drop)
    }

    /// All that it needs is its input, which the leader attaches and detaches.
    async fn provision(&self) -> Result<()> {
        self.check().await
    }

    async fn release(&self, _: bool) -> Result<()> {
        Ok(())
    }

    async fn open<'a>(&'a self, epoch: Epoch) -> Result<Box<dyn Output + 'a>> {
        let routes = &self.table.routes;
        let states =
            try_join_all(routes.iter().map(|route| self.regions.open_input(*route, self.input, epoch))).await?;
        let mut lanes = Vec::new();
        for (route, state) in routes.iter().zip(states) {
            let progress = match state.progress.as_str() {
                "" => Progress::default(),
                json => decode(json, &format!("region {}", route.region))?,
            };
            let progress = Progress { has_written: progress.has_written && !state.is_emptied, ..progress };
            lanes.push(Lane { route: *route, position: state.position, progress, writes: Vec::new() });
        }
        let key = self.table.primary_key().into_iter().flat_map(|key| &key.columns);
        let key = key.filter_map(|name| self.table.columns.iter().position(|column| column.name == *name)).collect();
        Ok(Box::new(TableOutput { sink: self, epoch, fills: self.fills()?, router: self.router()?, key, lanes }))
    }
}

struct TableOutput<'a> {
    sink: &'a TableSink,
    epoch: Epoch,
    fills: Vec<Fill>,
    router: Router,
    key: Vec<usize>,
    lanes: Vec<Lane>,
}

/// One region of the target.
struct Lane {
    route: Route,
    position: Position,
    progress: Progress,
    writes: Vec<Write>,
}

impl Lane {
    fn push(&mut self, op: WriteOp, Origin { region, offset, lsn, snapshot }: Origin) {
        if self.progress.offsets.get(&region).is_none_or(|reached| offset > *reached) {
            self.writes.push(Write { op, lsn, snapshot });
        }
    }

    /// `None` if the region has come this far already.
    fn batch(&mut self, offsets: &Offsets, version: u64, snapshots: u64) -> Option<(Route, Batch)> {
        // The number of snapshots leads the position, which must rise although the offsets start again.
        if self.position.lsn != Lsn(snapshots) {
            self.progress.offsets.clear();
        }
        for (region, offset) in offsets {
            let reached = self.progress.offsets.entry(*region).or_default();
            *reached = (*reached).max(*offset);
        }
        self.progress.has_written |= !self.writes.is_empty();
        let position = Position { lsn: Lsn(snapshots), change: self.progress.offsets.values().sum() };
        let (follows, writes) = (std::mem::replace(&mut self.position, position), std::mem::take(&mut self.writes));
        let batch = Batch { follows, position, version, progress: encode(&self.progress), writes };
        (position > follows).then_some((self.route, batch))
    }
}

impl TableOutput<'_> {
    /// For each upstream region, one of the offsets that the target's regions have reached.
    fn reached(&self, pick: fn(std::vec::IntoIter<u64>) -> Option<u64>) -> Offsets {
        let of = |route: &Route| {
            let reached = self.lanes.iter().map(|lane| lane.progress.offsets.get(&route.region).copied().unwrap_or(0));
            (route.region, pick(Vec::from_iter(reached).into_iter()).unwrap_or(0))
        };
        self.sink.definition.merge.table.routes.iter().map(of).collect()
    }

    /// The index of the row's region, and the whole row.
    fn complete(&self, projected: &[Value]) -> Result<(usize, TextRow)> {
        let value = |fill: &Fill| match fill {
            Fill::Projected(position) => Ok(projected[*position].clone()),
            Fill::Default(default) => default.evaluate(&[], &mut Defaults),
            Fill::Null => Ok(Value::Null),
        };
        let row = self.fills.iter().map(value).collect::<Result<Vec<_>, _>>().map_err(|error| {
            Error::refused(format!("a default of {} fails: {error}", self.sink.table.name), "Change the default")
        })?;
        Ok((self.router.route(&row), text_row(&row)))
    }

    fn key_of(&self, row: &TextRow) -> TextRow {
        self.key.iter().map(|position| row[*position].clone()).collect()
    }

    fn route(&mut self, Change { old, new, origin }: Change) -> Result<()> {
        let old = old.map(|row| self.complete(&row)).transpose()?.map(|(lane, row)| (lane, self.key_of(&row)));
        match (old, new.map(|row| self.complete(&row)).transpose()?) {
            (Some((from, old_key)), Some((to, row))) if from == to => {
                let op =
                    if old_key == self.key_of(&row) { WriteOp::Upsert(row) } else { WriteOp::Rekey { old_key, row } };
                self.lanes[to].push(op, origin);
            }
            (old, new) => {
                let delete = old.map(|(lane, key)| (lane, WriteOp::Delete(key)));
                for (lane, op) in delete.into_iter().chain(new.map(|(lane, row)| (lane, WriteOp::Upsert(row)))) {
                    self.lanes[lane].push(op, origin);
                }
            }
        }
        Ok(())
    }
}

#[async_trait]
impl Output for TableOutput<'_> {
    fn offsets(&self) -> Offsets {
        self.reached(Iterator::min)
    }

    fn furthest(&self) -> Offsets {
        self.reached(Iterator::max)
    }

    fn is_outdated(&self) -> bool {
        self.lanes.iter().any(|lane| lane.position.lsn != Lsn(self.sink.definition.merge.snapshots))
    }

    async fn reshape(&mut self, schema: &Arc<RegionSchema>) -> Result<Projection> {
        self.sink.projection(schema)
    }

    async fn write(&mut self, changes: Vec<Change>, offsets: Offsets) -> Result<()> {
        for change in changes {
            self.route(change)?;
        }
        let (TableSink { definition, regions, table, input, .. }, epoch) = (self.sink, self.epoch);
        let batch = |lane: &mut Lane| lane.batch(&offsets, table.region_version, definition.merge.snapshots);
        let batches: Vec<_> = self.lanes.iter_mut().filter_map(batch).collect();
        try_join_all(batches.iter().map(|(route, batch)| regions.write(*route, *input, epoch, batch))).await?;
        Ok(())
    }

    async fn truncate(&mut self, _: Lsn, offsets: Offsets) -> Result<()> {
        if !self.lanes.iter().any(|lane| lane.progress.has_written) {
            return self.write(Vec::new(), offsets).await;
        }
        let (definition, table) = (&self.sink.definition, &self.sink.table.name);
        let event = definition.why_emptied(self.is_outdated());
        let cause = format!("{event}, and the sink cannot tell its own rows in {table} from others");
        let fix = format!("If all of them may go, run: TRUNCATE {table};");
        Err(Error::refused(cause, fix))
    }
}

struct Defaults;

impl EvalContext for Defaults {
    fn now(&mut self) -> Result<i64, ValueError> {
        Ok(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as i64)
    }

    fn nextval(&mut self, sequence: &QualifiedName) -> Result<i64, ValueError> {
        Err(ValueError::invalid(format!("a sink cannot draw from sequence {sequence}")))
    }

    fn random_uuid(&mut self) -> Result<[u8; 16], ValueError> {
        Ok(uuid::Uuid::new_v4().into_bytes())
    }
}
