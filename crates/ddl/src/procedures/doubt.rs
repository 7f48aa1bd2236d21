//! What a table's poison records, and whom it keeps out.

use std::collections::{BTreeMap, BTreeSet};

use metasrv_catalog::{Catalog, RegionWork, Route, Task};
use metasrv_plan::{Lock, PlanError, PlanErrorKind, table_key};
use metasrv_procedure::{Poison, PoisonKey};
use metasrv_types::QualifiedName;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::jobs::Cleanup;
use crate::limits::MAX_POISON_GUARDS;
use crate::moves::Move;

/// The detail of a table's poison.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Doubt {
    /// The regions that the procedure may have touched. The catalog need not know them.
    pub(crate) regions: Vec<Route>,
    #[serde(default, skip_serializing_if = "Guards::is_empty")]
    pub(crate) guards: Guards,
    /// What jobs may have left behind.
    #[serde(default, skip_serializing_if = "Cleanup::is_empty")]
    pub(crate) cleanup: Cleanup,
    /// A move that may have left a region sealed, and a copy of it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) moving: Option<Move>,
}

/// The locks that a change past its point of no return was planned under, and whether each is exclusive. A poisoned
/// procedure frees them, yet `repair` must still be able to commit its plan, so what conflicts with them is refused.
pub(crate) type Guards = BTreeMap<String, bool>;

impl Doubt {
    pub(crate) fn of(detail: &Value) -> Self {
        Self::deserialize(detail).unwrap_or_default()
    }

    pub(crate) fn key(&self, table: &QualifiedName) -> PoisonKey {
        let remedy = format!("Run: metasrv repair {}", shell_word(&table.to_string()));
        PoisonKey::new(table_key(table)).remedy(remedy).detail(serde_json::to_value(self).unwrap_or_default())
    }
}

/// The qualified name in the key of a table's lock or poison.
pub(crate) fn table_of_key(key: &str) -> Option<&str> {
    key.strip_prefix("table/")
}

pub(crate) fn shell_word(text: &str) -> String {
    match text.chars().all(|c| c.is_ascii_alphanumeric() || "._/".contains(c)) {
        true => text.to_owned(),
        false => format!("'{}'", text.replace('\'', r"'\''")),
    }
}

pub(super) fn regions_by_table(works: &[RegionWork]) -> BTreeMap<&QualifiedName, Vec<Route>> {
    let mut regions = BTreeMap::<_, Vec<Route>>::new();
    for work in works {
        regions.entry(&work.table).or_default().extend(&work.routes);
    }
    regions
}

/// A poison key for each table that has work.
pub(super) fn keys(works: &[RegionWork], guards: &Guards) -> Vec<PoisonKey> {
    let key = |(table, regions)| Doubt { regions, guards: guards.clone(), ..Doubt::default() }.key(table);
    regions_by_table(works).into_iter().map(key).collect()
}

/// The tables have their own poisons. Their schemas and database are not guarded: dropping those drops the tables, and
/// lifts the poison.
pub(super) fn guards(locks: Vec<Lock>, works: &[RegionWork]) -> Result<Guards, PlanError> {
    let tables = regions_by_table(works);
    let own: BTreeSet<_> = tables.keys().flat_map(|table| table_locks(table)).map(|lock| lock.key).collect();
    let others = locks.into_iter().filter(|lock| !own.contains(&lock.key));
    let guards: Guards = others.map(|lock| (lock.key, lock.exclusive)).collect();
    if tables.len() * guards.len() > MAX_POISON_GUARDS {
        let (tables, others) = (tables.len(), guards.len());
        let message = format!(
            "the statement changes the regions of {tables} tables and depends on {others} other objects, and the limit \
             for the two multiplied is {MAX_POISON_GUARDS}. Split it"
        );
        return Err(PlanError::new(PlanErrorKind::TooLarge, message));
    }
    Ok(guards)
}

/// A task that changes this table and nothing else, for the sake of its locks.
pub(crate) fn touch(table: &QualifiedName) -> Task {
    let target = metasrv_catalog::CommentTarget::Table(table.clone());
    Task::Comment(metasrv_catalog::Comment { target, text: None })
}

/// The locks of one who changes this table and nothing else, whether or not it exists.
pub(crate) fn table_locks(table: &QualifiedName) -> Vec<Lock> {
    metasrv_plan::locks(&Catalog::default(), &touch(table))
}

/// The poisons on the tables that a task drops.
pub(crate) fn lifted_by<'a>(poisons: &'a [Poison], task: &Task) -> Vec<(QualifiedName, &'a Poison)> {
    let Task::DropTable(drop) = task else { return Vec::new() };
    let poison_of = |name: &QualifiedName| poisons.iter().find(|poison| poison.key == table_key(name));
    drop.names.iter().filter_map(|name| Some((name.clone(), poison_of(name)?))).collect()
}

/// A poisoned name may have no table, after an abandoned create or drop. Dropping it only removes leftover regions.
pub(crate) fn without_leftovers(poisons: &[Poison], catalog: &Catalog, task: &Task) -> Option<Task> {
    let mut rest = task.clone();
    if let Task::DropTable(drop) = &mut rest {
        let lifted = lifted_by(poisons, task);
        drop.names.retain(|name| catalog.table(name).is_some() || !lifted.iter().any(|(table, _)| table == name));
        if drop.names.is_empty() && !lifted.is_empty() {
            return None;
        }
    }
    Some(rest)
}

/// Refuses a task that touches a poisoned table, or something that its unfinished change depends on.
pub(crate) fn admit(poisons: &[Poison], catalog: &Catalog, task: &Task) -> Result<(), PlanError> {
    if poisons.is_empty() {
        return Ok(());
    }
    let locks = metasrv_plan::locks(catalog, task);
    admit_locks(poisons, &locks, &lifted_by(poisons, task), matches!(task, Task::DropTable(_)))
}

/// One who `drops` tables may read a poisoned one, so that the tables which refer to it can go first.
pub(super) fn admit_locks(
    poisons: &[Poison],
    locks: &[Lock],
    lifted: &[(QualifiedName, &Poison)],
    drops: bool,
) -> Result<(), PlanError> {
    for poison in poisons.iter().filter(|poison| !lifted.iter().any(|(_, own)| own.key == poison.key)) {
        let Poison { key, procedure_id, cause, remedy, .. } = poison;
        let table = table_of_key(key).unwrap_or(key);
        let refuse = |prefix: String| {
            let message = format!("{prefix}table {table} is poisoned by procedure {procedure_id}: {cause}. {remedy}");
            Err(PlanError::new(PlanErrorKind::InUse, message))
        };
        let mut relevant = locks.iter().filter(|lock| lock.exclusive || !drops);
        if relevant.clone().any(|lock| lock.key == *key) {
            return refuse(String::new());
        }
        if lifted.iter().any(|(_, own)| own.procedure_id == *procedure_id) {
            continue;
        }
        let guards = Doubt::of(&poison.detail).guards;
        if let Some(lock) = relevant.find(|lock| guards.get(&lock.key).is_some_and(|guard| *guard || lock.exclusive)) {
            return refuse(format!("an unfinished change depends on {}: ", lock.key));
        }
    }
    Ok(())
}
