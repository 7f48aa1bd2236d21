//! MarkDiverged: poisons a table whose regions differ from the backup. It ends `poisoned`, as the poison's owner.

use async_trait::async_trait;
use metasrv_catalog::{Route, Table};
use metasrv_plan::table_key;
use metasrv_procedure::{Context, Dump, LockKey, PoisonKey, Procedure, Status, StepError};
use metasrv_types::QualifiedName;
use serde::{Deserialize, Serialize};

use crate::common::{DUMP_VERSION, shell_word};
use crate::poison::PoisonDetail;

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

    pub(super) fn from_json(dump: &Dump) -> Result<Self, StepError> {
        dump.read_any(1..=DUMP_VERSION)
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

    /// A restored procedure may hold the table's lock, and nothing else runs yet. So it takes none.
    fn lock_key(&self) -> LockKey {
        LockKey::new()
    }

    /// A procedure whose keys are poisoned is refused at its start. So it has none until its first step is done.
    fn poison_keys(&self) -> Vec<PoisonKey> {
        let key = PoisonDetail { set_by_restore: true, ..PoisonDetail::on(self.regions.clone()) }.key(&self.table);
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
