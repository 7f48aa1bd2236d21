//! Freeze and Unfreeze: one commit each, so that history records them.

use std::sync::Arc;

use async_trait::async_trait;
use metasrv_procedure::{Context, Dump, LockKey, Procedure, Status, StepError};
use serde_json::json;

use crate::common::DUMP_VERSION;
use crate::state::{Freeze, TermState};

pub(crate) struct SetFreeze {
    state: Arc<TermState>,
    freeze: Option<Freeze>,
}

impl SetFreeze {
    pub(super) const TYPE_NAMES: [&str; 2] = ["metasrv-procedure::Unfreeze", "metasrv-procedure::Freeze"];

    pub(crate) fn new(freeze: Option<Freeze>, state: &Arc<TermState>) -> Self {
        Self { state: state.clone(), freeze }
    }

    pub(super) fn from_json(dump: &Dump, state: &Arc<TermState>) -> Result<Self, StepError> {
        Ok(Self::new(dump.read(DUMP_VERSION)?, state))
    }
}

#[async_trait]
impl Procedure for SetFreeze {
    fn type_name(&self) -> &str {
        Self::TYPE_NAMES[usize::from(self.freeze.is_some())]
    }

    fn step(&self) -> &str {
        if self.freeze.is_some() { "Freeze" } else { "Unfreeze" }
    }

    async fn execute(&mut self, context: &mut Context) -> Result<Status, StepError> {
        self.state.stage_freeze(context, self.freeze.clone());
        Ok(Status::done(json!({ "changed": self.freeze.is_some() || self.state.freeze.lock().is_some() })))
    }

    fn dump(&self) -> Result<Dump, StepError> {
        Dump::new(DUMP_VERSION, &self.freeze)
    }

    fn lock_key(&self) -> LockKey {
        LockKey::new().exclusive("freeze")
    }

    fn summary(&self) -> String {
        self.freeze
            .as_ref()
            .map_or_else(|| "unfreeze DDL".to_owned(), |freeze| format!("freeze DDL: {}", freeze.reason))
    }

    fn starts_in_memory(&self) -> bool {
        true
    }
}
