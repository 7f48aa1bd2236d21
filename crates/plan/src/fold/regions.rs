//! A transaction's work on regions: each table's steps, and from them one change for each region.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use metasrv_catalog::region::{RegionChange, RegionStep};
use metasrv_catalog::{Edit, Object, RegionWork, Route, Table, WorkAction};
use metasrv_types::{ObjectId, RegionId, TableId};

use super::references::{Checks, Parents};
use super::serial::first_values;
use super::size::stored_bytes;
use super::{Fold, LastEdit};
use crate::error::{Result, refuse};
use crate::{Environment, Memory, TableStep};

#[derive(Default)]
pub(super) struct Regions {
    tables: BTreeMap<TableId, Steps>,
    pub bytes: usize,
}

/// What the statements so far do to the regions of one table.
#[derive(Default)]
pub(super) struct Steps {
    /// For every region.
    shared: Vec<Step>,
    /// The inserts, which each go to one region. Such a region gets its own copy of the shared steps too.
    own: BTreeMap<RegionId, Vec<Step>>,
    count: usize,
    /// Of the table's schema and the shared steps.
    shared_bytes: usize,
    /// The regions whose datanodes know only one step at a time.
    single_step: Vec<Route>,
    is_truncated: bool,
    /// Since the last `TRUNCATE`, rows that a conflict skips included.
    inserted: BTreeMap<RegionId, u64>,
    first_values: BTreeMap<RegionId, Vec<i64>>,
    is_uncounted: bool,
    checks: Checks,
}

#[derive(Clone)]
struct Step {
    position: usize,
    statement: u32,
    line: u32,
    step: RegionStep,
    /// Each with its place in the table's [`Checks`], and whether it is deferred.
    checks: Vec<(u32, bool)>,
}

impl Regions {
    pub fn of(&mut self, table: &Table, environment: &dyn Environment) -> &mut Steps {
        self.tables.entry(table.id).or_insert_with(|| {
            let single_step = table.routes.iter().copied().filter(|route| !environment.runs_steps(route.node));
            let shared_bytes = stored_bytes(&(&table.name, table.region_schema()));
            self.bytes += shared_bytes;
            Steps { shared_bytes, single_step: single_step.collect(), ..Steps::default() }
        })
    }

    pub fn add(
        &mut self,
        table: &Table,
        TableStep { route, step, checks, .. }: TableStep,
        statement: u32,
        line: u32,
    ) -> Result {
        let steps = self.tables.entry(table.id).or_default();
        let (checks, new_bytes) = steps.checks.add(checks);
        self.bytes += new_bytes * (1 + steps.own.len());
        steps.shared_bytes += new_bytes;
        let bytes = stored_bytes(&step) + checks.len() * Checks::BYTES_EACH;
        let is_update = matches!(step, RegionStep::Update { .. });
        steps.count += 1;
        let step = Step { position: steps.count, statement, line, step, checks };
        match route {
            Some(route) => {
                self.bytes += bytes + if steps.own.contains_key(&route.region) { 0 } else { steps.shared_bytes };
                steps.insert(route, step);
            }
            None => {
                self.bytes += bytes * (1 + steps.own.len());
                steps.shared_bytes += bytes;
                if step.step == RegionStep::Truncate {
                    (steps.is_truncated, steps.inserted) = (true, BTreeMap::new());
                }
                steps.shared.push(step);
            }
        }
        let count = |route: &Route| steps.shared.len() + steps.own.get(&route.region).map_or(0, Vec::len);
        match steps.single_step.iter().find(|route| is_update || count(route) > 1) {
            Some(Route { node, .. }) if is_update => {
                refuse!(
                    Unsupported,
                    "table {} has a region on node {node}, which cannot run UPDATE. Upgrade that datanode",
                    table.name
                )
            }
            Some(Route { node, .. }) => refuse!(
                Unsupported,
                "table {} has a region on node {node}, which can run only one statement in a transaction. Put a COMMIT \
                 before this one, or upgrade that datanode",
                table.name
            ),
            None => Ok(()),
        }
    }

    /// The steps of a table that is dropped afterwards are staged all the same, since a row may refuse one.
    pub fn finish(mut self, fold: &Fold) -> Vec<RegionWork> {
        let Memory { base, filled, .. } = &fold.memory;
        let mut works = Vec::new();
        for (id, LastEdit { edit, line, .. }) in &fold.edits {
            let Object::Table(table) = edit.object() else { continue };
            let create = match (filled.get(&table.id), edit) {
                (Some(first), _) => WorkAction::CreateAs(first.clone()),
                (None, Edit::Put(_)) if base.object(*id).is_none() => WorkAction::Create(table.id),
                _ => continue,
            };
            works.push(RegionWork { lines: lines([*line]), ..RegionWork::on(table, create) });
        }
        let parents = Parents::of(&fold.memory, self.tables.iter().map(|(id, steps)| (*id, &steps.checks)));
        for (id, steps) in std::mem::take(&mut self.tables) {
            if let Some((first, last)) = base.table_by_id(id).or(filled.get(&id)).zip(fold.table(id.into())) {
                steps.finish(first, last, &parents, &mut works);
            }
        }
        for LastEdit { edit, .. } in fold.edits.values() {
            if let Edit::Remove(Object::Table(last)) = edit
                && fold.memory.has_regions(last.id)
            {
                works.push(RegionWork::on(last, WorkAction::Drop));
            }
        }
        works
    }
}

impl Steps {
    /// Reserves numbers for the serial fills of the next step: one for each row that a region has by then.
    pub fn number<'a>(
        &mut self,
        table: &Table,
        step: &RegionStep,
        object: impl Fn(ObjectId) -> Option<&'a Object>,
        memory: &mut Memory,
        environment: &mut dyn Environment,
    ) -> Result {
        let RegionStep::Alter { serial_fills, .. } = step else { return Ok(()) };
        let starts_empty = self.is_truncated || memory.filled.contains_key(&table.id);
        for Route { region, .. } in table.routes.iter().filter(|_| !serial_fills.is_empty()) {
            let stored = if starts_empty { Some(0) } else { environment.rows(*region) };
            self.is_uncounted |= stored.is_none();
            let rows = stored.map_or(0, |stored| stored + self.inserted.get(region).unwrap_or(&0));
            let firsts = first_values(serial_fills, rows, &object, &mut memory.positions, environment)?;
            self.first_values.entry(*region).or_default().extend(firsts);
        }
        Ok(())
    }

    fn insert(&mut self, route: Route, next: Step) {
        let own = self.own.entry(route.region).or_default();
        if let RegionStep::Insert { rows, on_conflict } = &next.step {
            *self.inserted.entry(route.region).or_default() += rows.len() as u64;
            // Joined inserts lose their own lines, so they are joined only where that makes a file possible.
            if let Some(Step { step: RegionStep::Insert { rows: earlier, on_conflict: same }, .. }) = own.last_mut()
                && same == on_conflict
                && self.single_step.contains(&route)
            {
                return earlier.extend_from_slice(rows);
            }
        }
        own.push(next);
    }

    fn finish(mut self, first: &Table, table: &Table, parents: &Parents, works: &mut Vec<RegionWork>) {
        let (from_version, target) = (first.region_version, table.region_schema());
        let hides = self.count == 0 && first.dropped.is_none() && table.dropped.is_some();
        // A repartition's new regions are made at the new version.
        let stored: BTreeSet<_> = first.routes.iter().collect();
        let routes = table.routes.iter().filter(|route| stored.contains(route));
        let (special, rest): (Vec<Route>, _) = routes.partition(|route| self.own.contains_key(&route.region));
        let is_touched = !rest.is_empty() && (!self.shared.is_empty() || target.version != from_version);
        for routes in special.into_iter().map(|route| vec![route]).chain(is_touched.then_some(rest)) {
            let mut steps = self.own.remove(&routes[0].region).unwrap_or_default();
            steps.extend_from_slice(&self.shared);
            steps.sort_by_key(|step| step.position);
            let numbered = routes.iter().filter_map(|route| self.first_values.remove_entry(&route.region));
            let first_values = numbered.filter(|_| !self.is_uncounted).collect();
            let lines = lines(steps.iter().map(|step| step.line));
            let checked = steps.iter().map(|step| (step.statement, &step.checks[..]));
            let references = parents.staged(table.id, &self.checks, checked);
            let steps = steps.into_iter().map(|step| step.step).collect();
            let action =
                WorkAction::Alter(Arc::new(RegionChange { from_version, target: target.clone(), steps, references }));
            works.push(RegionWork {
                lines,
                first_values,
                hides,
                ..RegionWork::new(table.name.clone(), routes, action)
            });
        }
    }
}

/// Line 0 stands for a task that came from no text.
fn lines(lines: impl IntoIterator<Item = u32>) -> Vec<u32> {
    lines.into_iter().filter(|line| *line > 0).collect()
}
