//! The stored mark under which new DDL is refused.

use std::sync::Arc;

use metasrv_kv::WriteBatch;
use metasrv_plan::PlanErrorKind;
use metasrv_procedure::Context;
use serde::{Deserialize, Serialize};

use super::{TermState, stored};
use crate::{Error, Result};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Freeze {
    pub reason: String,
    pub by: String,
    pub since_ms: u64,
}

impl TermState {
    pub(crate) fn require_unfrozen(&self) -> Result<()> {
        let Some(Freeze { reason, by, .. }) = &*self.freeze.lock() else { return Ok(()) };
        Err(Error::refused(
            PlanErrorKind::Frozen,
            format!("DDL is frozen by {by}: {reason}. To end that, run: metasrv unfreeze"),
        ))
    }

    /// Sets or lifts the freeze, with the step's checkpoint.
    pub(crate) fn stage_freeze(self: &Arc<Self>, context: &mut Context, freeze: Option<Freeze>) {
        let (mut batch, state) = (WriteBatch::new(), self.clone());
        match &freeze {
            Some(freeze) => batch.put(stored::FREEZE, stored::encode(freeze)),
            None => batch.delete(stored::FREEZE),
        };
        batch.on_applied(move || *state.freeze.lock() = freeze);
        context.stage(batch);
    }
}
