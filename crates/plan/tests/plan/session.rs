//! A catalog that runs SQL at once, as a leader would in the end, and checks what every plan must uphold.

use std::collections::BTreeSet;

use metasrv_catalog::region::EngineKind;
use metasrv_catalog::{Catalog, Change, Edit, Object, Task, WorkAction};
use metasrv_plan::{Effect, Fold, Lock, PlanError, Resource, ScratchEnvironment, bootstrap, locks, source_queries};
use metasrv_types::{DEFAULT_DATABASE, NodeId, QualifiedName};

use crate::streams;

/// 2024-01-01 00:00:00 UTC.
const NOW_MICROS: i64 = 1_704_067_200_000_000;

pub struct Session {
    pub catalog: Catalog,
    pub environment: ScratchEnvironment,
}

pub fn task(sql: &str) -> Task {
    try_task(sql).unwrap_or_else(|problem| panic!("{sql}: {problem}"))
}

pub fn try_task(sql: &str) -> Result<Task, String> {
    let mut script = metasrv_sql::parse(sql, DEFAULT_DATABASE);
    match script.problems.pop() {
        Some(problem) => Err(problem.message),
        None => {
            assert_eq!(script.statements.len(), 1, "{sql}");
            Ok(script.statements.remove(0).task)
        }
    }
}

impl Session {
    pub fn new(engine: EngineKind) -> Self {
        let nodes = vec![(NodeId(1), engine), (NodeId(2), engine)];
        let mut environment = ScratchEnvironment::new(1, nodes).at_micros(NOW_MICROS);
        let mut catalog = Catalog::default();
        bootstrap(&mut environment).iter().for_each(|edit| catalog.apply(edit));
        Self { catalog, environment }
    }

    /// A session in which the script has run.
    pub fn after(script: &str) -> Self {
        let mut session = Self::new(EngineKind::Postgres);
        for sql in script.split(';').filter(|sql| !sql.trim().is_empty()) {
            session.run(&task(sql)).unwrap_or_else(|error| panic!("{sql}: {error}"));
        }
        session
    }

    pub fn locks(&self, task: &Task) -> Vec<Lock> {
        locks(&self.catalog, [task].into_iter(), self.environment.keeps_dropped)
    }

    pub fn run(&mut self, task: &Task) -> Result<(Change, Effect), PlanError> {
        let (change, mut effects) = self.run_all(std::slice::from_ref(task))?;
        Ok((change, effects.remove(0)))
    }

    /// Runs the tasks as one transaction.
    pub fn run_all(&mut self, tasks: &[Task]) -> Result<(Change, Vec<Effect>), PlanError> {
        let (mut fold, mut effects) = (Fold::new(self.catalog.clone(), tasks.len()), Vec::new());
        for task in tasks {
            for query in source_queries(fold.catalog(), task) {
                self.environment.describe(query.clone(), streams::describe(&query));
            }
            effects.push(fold.add(task, 0, &mut self.environment)?);
        }
        let (held, change) = (fold.locks(), fold.finish());
        assert_eq!(change, serde_json::from_str(&serde_json::to_string(&change).unwrap()).unwrap());
        for held in [held, locks(&self.catalog, tasks.iter(), self.environment.keeps_dropped)] {
            self.check_locks(&change, &held);
            check_hosts_locked(&change, &held);
        }
        self.check_regions(&change);
        self.environment.apply(&mut self.catalog, &change);
        streams::check_wiring(&self.catalog);
        Ok((change, effects))
    }

    /// A load from the store, in another order, must give the same catalog with the same indexes.
    pub fn check_reload(&self) {
        let stored: Vec<_> = self.catalog.objects().map(|object| serde_json::to_string(object).unwrap()).collect();
        let mut loaded = Catalog::default();
        stored.iter().rev().for_each(|json| loaded.apply(&Edit::Put(serde_json::from_str(json).unwrap())));
        assert!(loaded == self.catalog, "the catalog differs after a reload");
    }

    fn check_locks(&self, change: &Change, held: &[Lock]) {
        let mut written: Vec<QualifiedName> = change.regions.iter().map(|work| work.table.clone()).collect();
        let restarted = change.sequence_restarts.iter().filter_map(|(id, _)| self.catalog.sequence_by_id(*id));
        written.extend(restarted.map(|sequence| sequence.name.clone()));
        for edit in &change.all_edits(&self.catalog) {
            let old = self.catalog.object(edit.object().id());
            let new = if let Edit::Put(object) = edit { Some(object) } else { None };
            written.extend(old.into_iter().chain(new).filter_map(name_of).cloned());
            written.extend(index_names(old).symmetric_difference(&index_names(new)).cloned());
            let database = holds(held, Resource::Database(edit.object().database().to_owned()));
            match edit.object() {
                Object::Database(_) => assert!(database, "{held:?}"),
                Object::Schema(schema) => {
                    assert!(database || holds(held, Resource::Schema(schema.name.clone())), "{held:?}")
                }
                _ => {}
            }
        }
        for name in written {
            assert!(covers(held, &name), "{name} is written but not locked: {held:?}");
        }
    }

    /// A table's regions get work exactly when its region schema changes, and that work leads to the new schema.
    fn check_regions(&self, change: &Change) {
        for edit in &change.all_edits(&self.catalog) {
            let Edit::Put(Object::Table(new)) = edit else { continue };
            if let Some(repartition) = change.repartition.as_ref().filter(|it| it.schema.table == new.id) {
                assert_eq!(*repartition.schema, new.region_schema());
                assert!(repartition.targets.iter().all(|route| new.routes.contains(route)));
                assert!(repartition.sources.iter().all(|route| !new.routes.contains(route)));
                continue;
            }
            let works = || change.regions.iter().filter(|work| new.routes.contains(&work.routes[0]));
            let first = match (self.catalog.table_by_id(new.id), works().next().map(|work| &work.action)) {
                (Some(old), _) => {
                    assert_eq!(new.version, old.version + 1);
                    old
                }
                (None, Some(WorkAction::CreateAs(first))) => first,
                (None, action) => {
                    assert_eq!(action, Some(&WorkAction::Create(new.id)));
                    new
                }
            };
            let mut altered = 0;
            for (work, alter) in works().filter_map(|work| Some((work, work.alter()?))) {
                assert_eq!((alter.from_version, &alter.target), (first.region_version, &new.region_schema()));
                altered += work.routes.len();
            }
            if new.region_schema() != first.region_schema() {
                assert_eq!((altered, new.region_version), (new.routes.len(), first.region_version + 1));
            }
        }
    }
}

fn check_hosts_locked(change: &Change, held: &[Lock]) {
    for edit in &change.edits {
        let Object::Table(table) = edit.object() else { continue };
        let Some(physical) = &table.physical else { continue };
        let is_shared = held.iter().any(|lock| lock.resource == Resource::Name(physical.name.clone()));
        assert!(is_shared || covers(held, &physical.name), "{} could move meanwhile: {held:?}", table.name);
    }
}

fn holds(held: &[Lock], resource: Resource) -> bool {
    held.contains(&Lock { resource, exclusive: true })
}

fn covers(held: &[Lock], name: &QualifiedName) -> bool {
    let around =
        [Resource::Name(name.clone()), Resource::Schema(name.schema_name()), Resource::Database(name.database.clone())];
    around.into_iter().any(|resource| holds(held, resource))
}

fn name_of(object: &Object) -> Option<&QualifiedName> {
    match object {
        Object::Table(table) => Some(&table.name),
        Object::Sequence(sequence) => Some(&sequence.name),
        Object::Enum(definition) => Some(&definition.name),
        Object::Source(source) => Some(&source.name),
        Object::Job(job) => Some(&job.name),
        Object::Database(_) | Object::Schema(_) => None,
    }
}

fn index_names(object: Option<&Object>) -> BTreeSet<QualifiedName> {
    match object {
        Some(Object::Table(table)) => table.taken_index_names().map(|name| table.name.sibling(name)).collect(),
        _ => BTreeSet::new(),
    }
}
