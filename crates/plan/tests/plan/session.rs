//! A catalog that runs SQL at once, as a leader would in the end, and checks what every plan must uphold.

use std::collections::BTreeSet;
use std::mem::discriminant;

use metasrv_catalog::region::EngineKind;
use metasrv_catalog::{Catalog, Change, Edit, MAX_CHANGE_CHILDREN, MAX_CHANGE_EDITS, Object, Task, WorkAction};
use metasrv_plan::{
    Lock, PlanError, ScratchEnvironment, bootstrap, database_key, locks, plan, schema_key, source_queries, table_key,
};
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

    /// The changes of the task's children, if any, and then its own.
    pub fn run(&mut self, task: &Task) -> Result<Vec<Change>, PlanError> {
        let held = locks(&self.catalog, task);
        let mut changes = Vec::new();
        loop {
            for query in source_queries(&self.catalog, task) {
                self.environment.describe(query.clone(), streams::describe(&query));
            }
            let change = plan(&self.catalog, task, &mut self.environment)?;
            check_shape(&change);
            self.check_locks(&change, &held);
            check_hosts_locked(&change, &held);
            self.check_regions(&change);
            self.environment.apply(&mut self.catalog, &change);
            streams::check_wiring(&self.catalog);
            for child in &change.children {
                let of_child = self.run(child).unwrap_or_else(|error| panic!("{}: {error}", child.summary()));
                let edited = of_child.iter().flat_map(|change| &change.edits).filter_map(|edit| name_of(edit.object()));
                let replaced = of_child.iter().flat_map(Change::replacements).map(|plan| &plan.streaming_job.name);
                for name in edited.chain(replaced) {
                    assert!(covers(&held, name), "{} does not lock {name} for its child", task.summary());
                }
                of_child.iter().for_each(|change| check_hosts_locked(change, &held));
                changes.extend(of_child);
            }
            if change.children.is_empty() {
                changes.push(change);
                return Ok(changes);
            }
        }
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
            let database = holds(held, database_key(edit.object().database()));
            match edit.object() {
                Object::Database(_) => assert!(database, "{held:?}"),
                Object::Schema(schema) => assert!(database || holds(held, schema_key(&schema.name)), "{held:?}"),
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
            let action = change.regions.iter().find(|work| work.routes == new.routes).map(|work| &work.action);
            match (self.catalog.table_by_id(new.id), action) {
                (None, action) => assert_eq!(action, Some(&WorkAction::Create(new.id))),
                (Some(old), Some(WorkAction::Alter(alter))) => {
                    assert_eq!((alter.from_version, &alter.target), (old.region_version, &new.region_schema()));
                    assert_eq!((new.version, new.region_version), (old.version + 1, old.region_version + 1));
                }
                (Some(old), action) => {
                    assert_eq!((action, new.region_schema()), (None, old.region_schema()));
                    assert_eq!(new.version, old.version + 1);
                }
            }
        }
    }
}

fn check_shape(change: &Change) {
    assert!(change.edits.len() <= MAX_CHANGE_EDITS && change.children.len() <= MAX_CHANGE_CHILDREN);
    assert!(change.children.is_empty() || change.edits.is_empty());
    assert!(change.regions.windows(2).all(|pair| discriminant(&pair[0].action) == discriminant(&pair[1].action)));
    assert_eq!(*change, serde_json::from_str(&serde_json::to_string(change).unwrap()).unwrap());
}

fn check_hosts_locked(change: &Change, held: &[Lock]) {
    for edit in &change.edits {
        let Object::Table(table) = edit.object() else { continue };
        let Some(physical) = &table.physical else { continue };
        let is_shared = held.iter().any(|lock| lock.key == table_key(&physical.name));
        assert!(is_shared || covers(held, &physical.name), "{} could move meanwhile: {held:?}", table.name);
    }
}

fn holds(held: &[Lock], key: String) -> bool {
    held.contains(&Lock { key, exclusive: true })
}

fn covers(held: &[Lock], name: &QualifiedName) -> bool {
    [table_key(name), schema_key(&name.schema_name()), database_key(&name.database)].into_iter().any(|k| holds(held, k))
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
        Some(Object::Table(table)) => table.index_names().map(|name| table.name.sibling(name)).collect(),
        _ => BTreeSet::new(),
    }
}
