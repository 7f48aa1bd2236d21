//! MarkDiverged: poisons a table whose regions differ from the backup. It ends `poisoned`, as the poison's owner.

use std::collections::BTreeSet;
use std::sync::Arc;

use async_trait::async_trait;
use metasrv_catalog::{Route, Table};
use metasrv_plan::table_key;
use metasrv_procedure::{Context, Dump, LockKey, Poison, PoisonKey, Procedure, Status, StepError};
use metasrv_types::QualifiedName;
use serde::{Deserialize, Serialize};

use crate::procedures::DUMP_VERSION;
use crate::procedures::doubt::{Doubt, shell_word, table_of_key};
use crate::state::TermState;
use crate::{Finding, FindingKind};

/// The field of a poison's detail that tells these poisons from others.
const SET_BY_RESTORE: &str = "set_by_restore";

pub(crate) fn is_set_by_restore(poison: &Poison) -> bool {
    poison.detail.get(SET_BY_RESTORE).is_some()
}

/// A finding for each table that a restore has poisoned for a difference that `findings` do not show.
pub(crate) fn unshown_differences(state: &TermState, poisons: &[Poison], findings: &[Finding]) -> Vec<Finding> {
    let shown: BTreeSet<_> = findings.iter().filter_map(|finding| finding.table.as_ref()).map(table_key).collect();
    let unshown = poisons.iter().filter(|poison| is_set_by_restore(poison) && !shown.contains(&poison.key));
    let finding = |poison: &Poison| {
        let table = state.catalog.read().catalog.table(&table_of_key(&poison.key)?.parse().ok()?)?.clone();
        let (Route { region, node }, table) = (*table.routes.first()?, Some(table.name.clone()));
        Some(Finding { node, region: Some(region), kind: FindingKind::Drifted, table, detail: poison.cause.clone() })
    };
    unshown.filter_map(finding).collect()
}

pub(super) fn adopt_command(table: &QualifiedName) -> String {
    format!("metasrv repair {} --adopt", shell_word(&table.to_string()))
}

#[derive(Serialize, Deserialize)]
pub(super) struct MarkDiverged {
    table: QualifiedName,
    /// Wherever the catalog or a node has one of its regions, so that DROP TABLE leaves none.
    regions: Vec<Route>,
    cause: String,
    is_admitted: bool,
}

impl MarkDiverged {
    pub(super) const TYPE_NAME: &str = "metasrv-procedure::MarkDiverged";

    pub(super) fn new(table: &Table, mut regions: Vec<Route>, differences: &[String]) -> Self {
        regions.extend(&table.routes);
        regions.sort_unstable();
        regions.dedup();
        let mut cause = format!("it changed after the backup: {}", differences[0]);
        if differences.len() > 1 {
            cause += &format!(" (and {} more of its regions differ)", differences.len() - 1);
        }
        Self { table: table.name.clone(), regions, cause, is_admitted: false }
    }

    pub(super) fn from_json(dump: &Dump, _state: &Arc<TermState>) -> Result<Self, StepError> {
        dump.read(DUMP_VERSION)
    }
}

#[async_trait]
impl Procedure for MarkDiverged {
    fn type_name(&self) -> &str {
        Self::TYPE_NAME
    }

    fn step(&self) -> &str {
        if self.is_admitted { "Poison" } else { "Prepare" }
    }

    async fn execute(&mut self, context: &mut Context) -> Result<Status, StepError> {
        if !std::mem::replace(&mut self.is_admitted, true) {
            return Ok(Status::Executing { persist: false });
        }
        // It replaces any poison from the backup, whose repair would act on regions that are no longer as it thinks.
        context.lift_poison(table_key(&self.table));
        Ok(Status::Poisoned { cause: self.cause.clone() })
    }

    fn dump(&self) -> Result<Dump, StepError> {
        Dump::new(DUMP_VERSION, self)
    }

    /// None: a restored procedure may hold the table's, and nothing else runs yet.
    fn lock_key(&self) -> LockKey {
        LockKey::new()
    }

    /// None before its first step, which is how it is admitted on a poisoned table.
    fn poison_keys(&self) -> Vec<PoisonKey> {
        let mut key = Doubt { regions: self.regions.clone(), ..Doubt::default() }.key(&self.table);
        key.detail[SET_BY_RESTORE] = true.into();
        Vec::from_iter(self.is_admitted.then(|| key.remedy(format!("Run: {}", adopt_command(&self.table)))))
    }

    fn summary(&self) -> String {
        format!("poison {}, which differs from the backup", self.table)
    }

    fn subjects(&self) -> Vec<String> {
        vec![self.table.to_string()]
    }

    fn starts_in_memory(&self) -> bool {
        true
    }
}
