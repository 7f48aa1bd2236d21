//! A transaction: each statement is planned on the snapshot that the ones before it left, and all sum up to one change.
//!
//! The change is the net effect. A table that is created and then altered is created once, in its last form. A table
//! that has rows gets one step for each statement, and one new version for them all.

mod jobs;
mod references;
mod regions;
mod serial;
mod size;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::Arc;

use metasrv_catalog::job::JobWork;
use metasrv_catalog::{
    Catalog, Change, Edit, Object, PurgeScope, PurgeTable, RegionWork, Repartition, Route, SequencePosition, Settings,
    Table, Task, WorkAction,
};
use metasrv_types::{ObjectId, QualifiedName};

use self::jobs::Jobs;
use self::regions::Regions;
pub use self::serial::number_rows;
pub(crate) use self::size::check_count;
pub use self::size::check_size;
use self::size::{check_bytes, stored_bytes};
use crate::draft::Draft;
use crate::error::{Result, refuse};
use crate::locks::{Access, LockSet};
use crate::settings::qualify_in;
use crate::{Environment, Lock, Memory, Outcome, Planner, Resource};

/// What one statement does, as a dry run shows it.
#[derive(Clone, Debug, Default)]
pub struct Effect {
    pub regions: Vec<(QualifiedName, RegionVerb, Vec<Route>)>,
    pub jobs: Vec<JobWork>,
    pub warnings: Vec<String>,
    /// One line for each set of rows or values that the statement destroys.
    pub data_loss: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RegionVerb {
    Create,
    Alter,
    Drop,
}

#[derive(Default)]
pub struct Fold {
    memory: Memory,
    catalog: Catalog,
    /// The last statement's edits. They reach `catalog` only if another statement follows.
    unapplied: Vec<Edit>,
    /// The last edit of each object.
    edits: BTreeMap<ObjectId, LastEdit>,
    edit_bytes: usize,
    regions: Regions,
    jobs: Jobs,
    repartition: Option<Arc<Repartition>>,
    locks: LockSet,
    lifted: Vec<QualifiedName>,
    statements: u32,
}

struct LastEdit {
    edit: Edit,
    bytes: usize,
    /// Of the statement that first edited the object.
    line: u32,
}

impl Fold {
    /// Begins a transaction of this many statements.
    pub fn new(catalog: Catalog, statements: usize) -> Self {
        Self { memory: Memory::new(catalog.clone(), statements), catalog, ..Self::default() }
    }

    /// Refuses any statement that touches one of these names, with its message, unless it drops the table.
    pub fn with_poisoned(mut self, poisoned: BTreeMap<QualifiedName, String>) -> Self {
        self.memory.poisoned = poisoned;
        self
    }

    /// Begins the next transaction as if this one had committed, for checking a whole file.
    pub fn then(mut self, statements: usize) -> Self {
        let mut next = Self::new(self.catalog().clone(), statements).with_poisoned(self.memory.poisoned);
        next.memory.positions = self.memory.positions;
        next
    }

    /// As the statements so far leave it.
    pub fn catalog(&mut self) -> &Catalog {
        self.unapplied.drain(..).for_each(|edit| self.catalog.apply(&edit));
        &self.catalog
    }

    /// The locks on all that the statements so far have read and written, the refused ones too.
    pub fn locks(&self) -> Vec<Lock> {
        self.locks.list()
    }

    /// The poisoned names that the statements drop.
    pub fn lifted(&self) -> &[QualifiedName] {
        &self.lifted
    }

    /// Whether the transaction is past a limit, so that every further statement is refused too.
    pub fn is_too_large(&self) -> bool {
        self.check_size().is_err()
    }

    /// Takes the settings of the next statement, and returns the task to [add](Self::add), with every name qualified.
    pub fn qualify<'t>(&mut self, task: &'t Task, settings: &Arc<Settings>) -> Cow<'t, Task> {
        self.memory.settings = settings.clone();
        settings.constraints.iter().for_each(|mode| self.memory.deferrals.set(mode, self.statements));
        let mut draft = Draft::new(self.catalog());
        let (task, locks) = (qualify_in(&draft, task, settings), draft.take_locks());
        self.locks.merge(locks);
        task
    }

    /// Plans the next statement. After a refusal the fold may go on, to find further problems, but must not be finished.
    pub fn add(&mut self, task: &Task, line: u32, environment: &mut dyn Environment) -> Result<Effect> {
        self.statements += 1;
        let before = self.catalog().clone();
        let mut planner = Planner::new(Draft::new(&before), &mut self.memory, environment);
        let ran = planner.run(task);
        let locks = planner.draft.take_locks();
        let lifted = planner.admit(task, &locks);
        self.locks.merge(locks);
        let (lifted, ()) = (lifted?, ran?);
        let Outcome { change, steps, warnings, data_loss } = planner.finish()?;

        let mut effect = Effect { regions: Vec::new(), jobs: change.jobs, warnings, data_loss };
        self.jobs.add(&effect.jobs, line, &self.memory.base)?;
        for edit in &change.edits {
            let old = before.object(edit.object().id());
            self.add_edit(edit, old, line, &mut effect);
            // Regions must learn of a new version, even if it comes with no step.
            if let (Some(Object::Table(old)), Edit::Put(Object::Table(new))) = (old, edit)
                && old.region_version != new.region_version
            {
                self.regions.of(new, environment);
            }
            self.check_size()?;
        }
        self.unapplied = change.edits;
        for step in steps {
            let Some(table) = self.table(step.table.into()).cloned() else { continue };
            let routes = step.route.map_or_else(|| table.routes.clone(), |route| vec![route]);
            effect.regions.push((table.name.clone(), RegionVerb::Alter, routes));
            if self.memory.has_regions(table.id) {
                let (edits, memory) = (&self.edits, &mut self.memory);
                let object = |id| edits.get(&id).map_or(before.object(id), |last| last.edit.put());
                let steps = self.regions.of(&table, environment);
                steps.number(&table, &step.step, object, memory, environment)?;
                self.regions.add(&table, step, self.statements, line)?;
            }
            self.check_size()?;
        }
        lifted.iter().for_each(|name| drop(self.memory.poisoned.remove(name)));
        self.lifted.extend(lifted);
        Ok(effect)
    }

    fn add_edit(&mut self, edit: &Edit, old: Option<&Object>, line: u32, effect: &mut Effect) {
        match (old, edit) {
            (None, Edit::Put(Object::Table(new))) => {
                effect.regions.push((new.name.clone(), RegionVerb::Create, new.routes.clone()));
            }
            (_, Edit::Remove(Object::Table(old))) => {
                effect.regions.push((old.name.clone(), RegionVerb::Drop, old.routes.clone()));
            }
            (Some(Object::Table(old)), Edit::Put(Object::Table(new)))
                if old.dropped.is_none() && new.dropped.is_some() =>
            {
                effect.regions.push((old.name.clone(), RegionVerb::Drop, old.routes.clone()));
            }
            (Some(Object::Table(old)), Edit::Put(Object::Table(new))) => {
                if let Some(plan) = repartition_of(old, new) {
                    effect.regions.push((new.name.clone(), RegionVerb::Create, plan.targets.clone()));
                    effect.regions.push((new.name.clone(), RegionVerb::Drop, plan.sources.clone()));
                    self.repartition = Some(Arc::new(plan));
                }
            }
            _ => {}
        }
        if old.is_some_and(|old| frees_a_name(old, edit)) {
            self.memory.name_numbers.clear();
        }
        // A table's work on regions names its routes again.
        let routes =
            if let Object::Table(table) = edit.object() { stored_bytes(&(&table.name, &table.routes)) } else { 0 };
        let (id, bytes) = (edit.object().id(), stored_bytes(edit) + routes);
        let (earlier_bytes, line) = self.edits.get(&id).map_or((0, line), |earlier| (earlier.bytes, earlier.line));
        self.edits.insert(id, LastEdit { edit: edit.clone(), bytes, line });
        self.edit_bytes = self.edit_bytes + bytes - earlier_bytes;
    }

    /// The table in its last form, even if it has been dropped since.
    fn table(&self, id: ObjectId) -> Option<&Arc<Table>> {
        match self.edits.get(&id).map(|last| last.edit.object()).or_else(|| self.catalog.object(id))? {
            Object::Table(table) => Some(table),
            _ => None,
        }
    }

    fn check_size(&self) -> Result {
        check_count(self.edits.len().max(self.memory.positions.0.len()))?;
        check_bytes(self.edit_bytes + self.regions.bytes + self.jobs.bytes)
    }

    pub fn finish(mut self) -> Change {
        let (mut regions, repartition) = (mem::take(&mut self.regions).finish(&self), self.repartition.take());
        regions.extend(
            repartition.iter().map(|it| RegionWork::new(it.table.clone(), it.sources.clone(), WorkAction::Drop)),
        );
        let base = &self.memory.base;
        let mut sequence_restarts = Vec::new();
        for (&id, &position) in &self.memory.positions.0 {
            let last = self.edits.get(&id.into()).map_or(base.object(id), |last| last.edit.put());
            let Some(Object::Sequence(sequence)) = last else { continue };
            if base.object(id).is_some() || position != SequencePosition::Next(sequence.start) {
                sequence_restarts.push((id, position));
            }
        }
        let mut change = Change { regions, sequence_restarts, repartition, ..Change::default() };
        for (id, LastEdit { edit, .. }) in self.edits {
            match (base.object(id), edit) {
                (old, Edit::Put(new)) if old != Some(&new) => change.edits.push(Edit::Put(new)),
                (Some(old), Edit::Remove(_)) => change.edits.push(Edit::Remove(old.clone())),
                _ => {}
            }
        }
        self.jobs.finish(base, &mut change);
        change
    }
}

fn repartition_of(old: &Table, new: &Table) -> Option<Repartition> {
    let only_in = |one: &Table, other: &Table| {
        let known: BTreeSet<_> = other.routes.iter().collect();
        one.routes.iter().copied().filter(|route| !known.contains(route)).collect::<Vec<_>>()
    };
    let targets = (old.routes != new.routes).then(|| only_in(new, old)).filter(|targets| !targets.is_empty())?;
    Some(Repartition {
        table: new.name.clone(),
        schema: Arc::new(new.region_schema()),
        partition: new.partition.clone(),
        regions: new.routes.iter().map(|route| route.region).collect(),
        sources: only_in(old, new),
        targets,
    })
}

/// Whether a generated name that was taken may be free after the edit.
fn frees_a_name(old: &Object, edit: &Edit) -> bool {
    match (old, edit.put()) {
        (Object::Table(old), Some(Object::Table(new))) => {
            let keeps_constraints = old.constraints.iter().map(|it| &it.name).eq(new
                .constraints
                .iter()
                .map(|it| &it.name)
                .take(old.constraints.len()));
            let keeps_indexes =
                old.indexes.iter().map(|it| &it.name).eq(new.indexes.iter().map(|it| &it.name).take(old.indexes.len()));
            old.name != new.name || !keeps_constraints || !keeps_indexes
        }
        (old, new) => new.is_none_or(|new| new.to_string() != old.to_string()),
    }
}

impl Planner<'_> {
    /// Refuses a task that touches a poisoned name, and returns those that it drops. A drop may still read a poisoned
    /// table, so that the tables which refer to it can go first.
    fn admit(&self, task: &Task, locks: &LockSet) -> Result<Vec<QualifiedName>> {
        let poisoned = &self.memory.poisoned;
        if poisoned.is_empty() {
            return Ok(Vec::new());
        }
        let removed = self.draft.edits.values().filter_map(|edit| match edit {
            Edit::Remove(Object::Table(table)) => Some(&table.name),
            _ => None,
        });
        let named = match task {
            Task::DropTable(tables) | Task::PurgeTable(PurgeTable { tables, scope: PurgeScope::Live }) => {
                &tables.names[..]
            }
            _ => &[],
        };
        let is_kept = |edit: &Edit| edit.object().is_dropped() && self.draft.only_removes;
        let is_drop = matches!(task, Task::PurgeTable(_)) || self.draft.edits.values().any(is_kept);
        let dropped: BTreeSet<_> = removed.chain(named).collect();
        for (resource, access) in &locks.0 {
            let Resource::Name(name) = resource else { continue };
            let is_spared = dropped.contains(name) || ((is_drop || !dropped.is_empty()) && *access == Access::Read);
            if let Some(message) = poisoned.get(name).filter(|_| !is_spared) {
                refuse!(InUse, "{message}");
            }
        }
        Ok(dropped.into_iter().filter(|name| poisoned.contains_key(name)).cloned().collect())
    }
}
