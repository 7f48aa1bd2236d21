//! What a table's poison records. A live procedure's poison keys say the same, so they also tell what it is working on.

use std::collections::BTreeMap;
use std::sync::Arc;

use metasrv_catalog::region::{RegionChange, RegionSchema, RegionStep};
use metasrv_catalog::{Catalog, Object, RegionWork, Repartition, Route, WorkAction};
use metasrv_plan::{PlanError, PlanErrorKind, table_key};
use metasrv_procedure::{Poison, PoisonKey, StepError};
use metasrv_types::{ColumnId, QualifiedName, RegionId, TableId};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::common::shell_word;
use crate::datanodes::{Cleanup, Move};

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct PoisonDetail {
    /// The regions that the procedure may have touched. The catalog need not know them.
    pub regions: Vec<Route>,
    /// What a change is doing to them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub intents: Vec<Intent>,
    /// Whether that change has committed, and so must be finished.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_committed: bool,
    /// What jobs may have left behind.
    #[serde(default, skip_serializing_if = "Cleanup::is_empty")]
    pub cleanup: Cleanup,
    /// A move that may have left a region sealed, and a copy of it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub moving: Option<Move>,
    /// The table's other regions that the same procedure moves.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub also_moving: Vec<Move>,
    /// One that may have left the old regions closed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub repartition: Option<Arc<Repartition>>,
    /// The table changed after the backup that the store was restored from.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub set_by_restore: bool,
    /// Only in a poison that is set: the table and its new sequences, as an uncommitted change had planned them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub planned: Vec<Object>,
    /// Only in a poison that is set: the committed change's alters. They may hold many rows and poisons are copied
    /// often, so each is kept as JSON text.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unfinished: Vec<String>,
}

/// Enough of a change's work on one table to tell, after a restore, how far its regions have come.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Intent {
    Create { table: TableId },
    Alter { table: TableId, from_version: u64, to_version: u64, target_digest: u64, rewrites_rows: bool },
    Drop { table: TableId },
}

impl PoisonDetail {
    /// For a poison that is to be acted on. What it fails to tell could be the very damage.
    pub fn of(poison: &Poison) -> Result<Self, StepError> {
        let read = |detail| Self::deserialize(detail).map_err(|error| unreadable(poison, error));
        let mut first = read(&poison.detail)?;
        // A file may drop a poisoned table, stage another of the same name, and be abandoned in its turn.
        for detail in &poison.later_details {
            let Self { regions, cleanup, .. } = read(detail)?;
            first.regions.extend(regions);
            first.cleanup.extend(cleanup);
        }
        first.regions.sort_unstable();
        first.regions.dedup();
        Ok(first)
    }

    /// For a look at a key, which an unreadable detail only makes less sharp.
    pub fn glimpse(detail: &serde_json::Value) -> Self {
        Self::deserialize(detail).unwrap_or_default()
    }

    pub fn on(regions: Vec<Route>) -> Self {
        Self { regions, ..Self::default() }
    }

    pub fn key(mut self, table: &QualifiedName) -> PoisonKey {
        self.regions.sort_unstable();
        self.regions.dedup();
        let remedy = format!("Run: metasrv repair {}", shell_word(&table.to_string()));
        PoisonKey::new(table_key(table)).remedy(remedy).detail(serde_json::to_value(self).expect("a detail serializes"))
    }

    pub fn add_repartition(&mut self, plan: &Arc<Repartition>) {
        self.regions.extend(&plan.targets);
        self.repartition = Some(plan.clone());
    }

    /// `catalog` is as it was before the work.
    pub fn add(&mut self, work: &RegionWork, catalog: &Catalog) {
        self.regions.extend(&work.routes);
        let intent = match &work.action {
            WorkAction::Create(table) => Intent::Create { table: *table },
            WorkAction::CreateAs(table) => Intent::Create { table: table.id },
            WorkAction::Alter(alter) => Intent::Alter {
                table: alter.target.table,
                from_version: alter.from_version,
                to_version: alter.target.version,
                target_digest: digest(&alter.target),
                rewrites_rows: rewrites_rows(alter, catalog),
            },
            WorkAction::Drop => match work.routes.first().and_then(|route| catalog.table_by_region(route.region)) {
                Some(table) => Intent::Drop { table: table.id },
                None => return,
            },
        };
        if !self.intents.contains(&intent) {
            self.intents.push(intent);
        }
    }
}

impl Intent {
    /// Whether a region with this schema has applied the alter. One that keeps the version leaves no such trace.
    pub fn is_applied_to(&self, schema: &RegionSchema) -> bool {
        matches!(self, Self::Alter { from_version, to_version, target_digest, .. }
            if from_version != to_version && *to_version == schema.version && *target_digest == digest(schema))
    }
}

fn digest(schema: &RegionSchema) -> u64 {
    let hash = Sha256::digest(serde_json::to_vec(schema).expect("a schema serializes"));
    hash.iter().take(8).fold(0, |digest, byte| digest << 8 | u64::from(*byte))
}

/// Whether the alter deletes or replaces values that the table has, or adds rows that may be there already.
pub(crate) fn rewrites_rows(alter: &RegionChange, catalog: &Catalog) -> bool {
    let Some(table) = catalog.table_by_id(alter.target.table) else { return false };
    let is_old = |column: ColumnId| table.column_by_id(column).is_some();
    alter.steps.iter().any(|step| match step {
        RegionStep::Alter { schema, sources, .. } => {
            table.columns.iter().any(|old| schema.column(old.id).is_none())
                || sources.iter().any(|it| is_old(it.column))
        }
        RegionStep::Update { assignments, .. } => assignments.iter().any(|it| is_old(it.column)),
        RegionStep::Insert { .. } | RegionStep::Truncate => true,
    })
}

pub(crate) fn unreadable(poison: &Poison, reason: impl std::fmt::Display) -> StepError {
    StepError::refused(format!(
        "cannot tell what procedure {} left to do ({reason}). Repair with a build that can read its poison, or drop the \
         table. To give its work up, run `metasrv poison clear --force` on {}, and repair again",
        poison.procedure_id, poison.key
    ))
}

/// For a procedure that touches none of the table's regions itself.
pub fn table_poison(table: &QualifiedName) -> PoisonKey {
    PoisonDetail::default().key(table)
}

/// The table that a lock's or a poison's key stands for. It undoes [`table_key`].
pub(crate) fn table_of_key(key: &str) -> Option<QualifiedName> {
    key.strip_prefix("table/")?.parse().ok()
}

pub(crate) fn is_set_by_restore(poison: &Poison) -> bool {
    poison.detail.get("set_by_restore").is_some()
}

/// For a region that is to be copied. A repair looks for a job's leftovers only where its poison says that they are.
pub(crate) fn require_no_leftovers(poisons: &[Poison], region: RegionId) -> Result<(), PlanError> {
    match poisons.iter().find(|poison| PoisonDetail::glimpse(&poison.detail).cleanup.concerns(region)) {
        Some(poison) => {
            Err(PlanError::new(PlanErrorKind::InUse, format!("a job may have left state in region {region}: {poison}")))
        }
        None => Ok(()),
    }
}

/// Each poisoned name, with what to tell a statement that touches it.
pub(crate) fn refusals(poisons: &[Poison]) -> BTreeMap<QualifiedName, String> {
    let refusal = |Poison { key, procedure_id, cause, remedy, .. }: &Poison| {
        let table = table_of_key(key)?;
        let message = format!("table {table} is poisoned by procedure {procedure_id}: {cause}. {remedy}");
        Some((table, message))
    };
    poisons.iter().filter_map(refusal).collect()
}
