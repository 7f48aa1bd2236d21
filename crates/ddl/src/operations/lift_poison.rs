//! LiftPoison: clears a key of a program's own, about which metasrv can verify nothing.

use async_trait::async_trait;
use metasrv_procedure::{Context, Dump, LockKey, Procedure, Status, StepError};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::common::DUMP_VERSION;

#[derive(Serialize, Deserialize)]
pub(crate) struct LiftPoison {
    pub key: String,
    pub force: bool,
}

impl LiftPoison {
    pub(super) const TYPE_NAME: &str = "metasrv-procedure::LiftPoison";
}

#[async_trait]
impl Procedure for LiftPoison {
    fn type_name(&self) -> &str {
        Self::TYPE_NAME
    }

    fn step(&self) -> &str {
        "LiftPoison"
    }

    async fn execute(&mut self, context: &mut Context) -> Result<Status, StepError> {
        let key = &self.key;
        let Some(poison) = context.poisons().into_iter().find(|poison| poison.key == *key) else {
            return Err(StepError::refused(format!("{key} is not poisoned. See: metasrv poison list")));
        };
        if !self.force {
            return Err(StepError::refused(format!("{poison}. metasrv cannot verify it: to clear it, add --force")));
        }
        context.lift_poison(key);
        Ok(Status::done(
            json!({ "key": key, "forced": true, "poisoned_by": poison.procedure_id, "cause": poison.cause }),
        ))
    }

    fn dump(&self) -> Result<Dump, StepError> {
        Dump::new(DUMP_VERSION, self)
    }

    fn lock_key(&self) -> LockKey {
        LockKey::new().exclusive(&self.key)
    }

    fn summary(&self) -> String {
        format!("clear the poison of {}", self.key)
    }
}
