//! The one way in which [`crate::restore`], which lies above the procedures, has a say in their work.

use async_trait::async_trait;
use metasrv_catalog::{Change, RegionWork, Route};
use metasrv_procedure::{Context, Poison, ProcedureId, StepError};
use metasrv_types::QualifiedName;

use super::TermState;

/// After a restore, the datanodes may be ahead of the store. In a store that is known to be current, no method does
/// anything.
#[async_trait]
pub(crate) trait RestoreHook: Send + Sync {
    /// Readies the sequences that a statement on this table may draw on.
    async fn raise_sequences(&self, state: &TermState, table: &QualifiedName, poisons: &[Poison]);

    /// Holds a plan's ids back until the store is known to be current.
    /// Refuses what a statement that waited in the backup has now planned, if running it twice could do harm.
    async fn review_plan(&self, state: &TermState, context: &mut Context, change: &Change) -> Result<(), StepError>;

    /// The regions on which the `alters` of this procedure are still to be applied or undone.
    async fn unapplied(
        &self,
        state: &TermState,
        planner: ProcedureId,
        alters: Vec<RegionWork>,
    ) -> Result<Vec<RegionWork>, StepError>;

    /// Refuses a repair that would act on what the backup knew against what the datanodes hold now.
    async fn review_repair(
        &self,
        state: &TermState,
        context: &mut Context,
        table: &QualifiedName,
    ) -> Result<(), StepError>;

    /// Refuses a move that would leave behind rows which the catalog does not know of.
    async fn review_move(&self, state: &TermState, source: Route) -> Result<(), StepError>;
}
