//! What a program adds to metasrv: its own procedure types, and their way to run SQL.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use metasrv_plan::PlanErrorKind;
use metasrv_procedure::{Context, Dump, LockKey, Procedure, Registry, Status, StepError};
use serde_json::Value;

use crate::common::{DUMP_VERSION, refuse};
use crate::{Error, Result, Transaction};

/// Makes a procedure from the input of `procedure submit`, or says what is wrong with that.
pub type Starter = Arc<dyn Fn(&Value) -> Result<Box<dyn Procedure>, String> + Send + Sync>;

#[derive(Clone, Default)]
pub struct Extensions {
    pub registry: Registry,
    pub starters: BTreeMap<String, Starter>,
}

impl Extensions {
    pub(crate) fn start(&self, type_name: &str, input: &Value) -> Result<Box<dyn Procedure>> {
        let Some(start) = self.starters.get(type_name) else {
            let known = Vec::from_iter(self.starters.keys().map(String::as_str)).join(", ");
            let known = if known.is_empty() { "none: see docs/procedures.md" } else { &known };
            let message = format!("this server has no procedure type {type_name:?} to submit. It has {known}");
            return Err(Error::refused(PlanErrorKind::NotFound, message));
        };
        start(input).map_err(|cause| Error::refused(PlanErrorKind::Invalid, format!("input of {type_name}: {cause}")))
    }
}

impl fmt::Debug for Extensions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.starters.keys()).finish()
    }
}

/// A transaction on its way into a parent's record. The loader of its type gives the change that runs it.
pub struct SqlChild(pub Transaction);

impl SqlChild {
    pub(crate) const TYPE_NAME: &str = "metasrv-procedure::Sql";
}

#[async_trait]
impl Procedure for SqlChild {
    fn type_name(&self) -> &str {
        Self::TYPE_NAME
    }

    fn step(&self) -> &str {
        "Prepare"
    }

    async fn execute(&mut self, _context: &mut Context) -> Result<Status, StepError> {
        Err(StepError::refused("SQL runs only as a child"))
    }

    fn dump(&self) -> Result<Dump, StepError> {
        Dump::new(DUMP_VERSION, &self.0)
    }

    fn lock_key(&self) -> LockKey {
        LockKey::new()
    }

    fn summary(&self) -> String {
        match &self.0.statements[..] {
            [lone] => lone.task.summary(),
            all => format!("{} statements", all.len()),
        }
    }

    fn sql(&self) -> String {
        self.0.sql.clone()
    }
}

/// Under an ancestor with locks, a change locks only against its siblings. So the ancestor must keep all others away.
pub(crate) fn require_enclosed(context: &Context) -> Result<(), StepError> {
    let Some(outer) = context.enclosing_locks() else { return Ok(()) };
    let is_covered = |&(key, is_exclusive): &(&str, bool)| {
        outer.iter().any(|(held, exclusively)| match held == key {
            true => exclusively || !is_exclusive,
            false => exclusively && contains(held, key),
        })
    };
    let Some(key) = context.locks().iter().find(|lock| !is_covered(lock)).map(|(key, _)| key.to_owned()) else {
        return Ok(());
    };
    let message = format!("its parent's locks do not cover {key}. Give the parent that lock, or none at all");
    Err(refuse(PlanErrorKind::Invalid, message))
}

/// Whether `outer` is the key of a database or a schema, and `inner` that of something in it.
fn contains(outer: &str, inner: &str) -> bool {
    match (outer.split_once('/'), inner.split_once('/')) {
        (Some(("database", group)), Some(("schema" | "table", name)))
        | (Some(("schema", group)), Some(("table", name))) => {
            name.strip_prefix(group).is_some_and(|rest| rest.starts_with('.'))
        }
        _ => false,
    }
}
