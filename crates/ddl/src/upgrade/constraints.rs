//! Format 1 recorded foreign keys, and checks outside PostgreSQL, without enforcing them. Each becomes NOT VALID if it can
//! be enforced from now on, and NOT ENFORCED if not. No region is asked, so this needs no datanode, and refuses nothing.

use std::collections::BTreeSet;
use std::sync::Arc;

use metasrv_catalog::job::{Job, JobWork};
use metasrv_catalog::region::EngineKind;
use metasrv_catalog::{Catalog, Change, CheckSupport, ConstraintKind, Edit, Object, Table};
use metasrv_kv::WriteBatch;
use metasrv_types::TableId;

use crate::Result;
use crate::limits::MAX_CHANGE_KEYS;
use crate::state::TermState;

pub(super) struct Constraints<'a> {
    state: &'a Arc<TermState>,
    catalog: Catalog,
    /// The tables that a job writes, or is about to.
    written: BTreeSet<TableId>,
}

impl<'a> Constraints<'a> {
    pub fn new<'j>(state: &'a Arc<TermState>, planned_jobs: impl Iterator<Item = &'j Arc<Job>>) -> Self {
        let catalog = state.catalog.snapshot();
        let written_by = |job: &Arc<Job>| job.written_table().map(|table| table.id);
        let written = catalog.jobs().filter_map(written_by).chain(planned_jobs.filter_map(written_by)).collect();
        Self { state, catalog, written }
    }

    /// Doing it again changes nothing.
    pub async fn convert_catalog(&self) -> Result<()> {
        let catalog = self.state.catalog.snapshot();
        let converted = catalog.tables().filter_map(|table| self.converted(table));
        let edits: Vec<_> = converted.map(|table| Edit::Put(Object::Table(table))).collect();
        for edits in edits.chunks(MAX_CHANGE_KEYS) {
            let mut batch = WriteBatch::new();
            self.state.change_writer(edits.to_vec(), Vec::new())(&mut batch);
            self.state.term.commit(batch).await?;
        }
        Ok(())
    }

    /// A change that has yet to commit carries whole tables.
    pub fn convert_change(&self, mut change: Change) -> Change {
        let put = change
            .edits
            .iter_mut()
            .filter_map(|edit| if let Edit::Put(Object::Table(it)) = edit { Some(it) } else { None });
        let replaced = change.jobs.iter_mut().filter_map(|work| match work {
            JobWork::Replace(plan) => Some(&mut plan.streaming_job.table),
            JobWork::Create(_) | JobWork::Drop(_) => None,
        });
        for table in put.chain(replaced) {
            *table = self.converted(table).unwrap_or_else(|| table.clone());
        }
        change
    }

    /// `None` if the table stays as it is. Its regions' schema always does.
    fn converted(&self, table: &Table) -> Option<Arc<Table>> {
        let is_on = |table: &Table, engine| {
            let nodes = &self.state.nodes;
            table.routes.iter().any(|route| nodes.address(route.node).is_some() && nodes.engine(route.node) == engine)
        };
        let takes_foreign_keys = |table: &Table| !is_on(table, EngineKind::Other) && !self.written.contains(&table.id);
        let support = match (is_on(table, EngineKind::Other), is_on(table, EngineKind::Sqlite)) {
            (true, _) => CheckSupport::None,
            (false, true) => CheckSupport::Evaluator,
            (false, false) => CheckSupport::Full,
        };
        let (mut constraints, unenforceable) = (table.constraints.clone(), table.unenforceable(support));
        for constraint in constraints.iter_mut().filter(|it| !it.not_enforced && it.held_as_valid.is_none()) {
            let is_enforceable = match &constraint.kind {
                ConstraintKind::ForeignKey(key) => {
                    let parent = self.catalog.table(&key.referenced_table);
                    takes_foreign_keys(table) && parent.is_none_or(|parent| takes_foreign_keys(parent))
                }
                ConstraintKind::Check(_) if support != CheckSupport::Full => {
                    constraint.held_as_valid = Some(!constraint.not_valid);
                    unenforceable.iter().all(|it| it.id != constraint.id)
                }
                _ => continue,
            };
            (constraint.not_valid, constraint.not_enforced) = (is_enforceable, !is_enforceable);
        }
        (constraints != table.constraints).then(|| Arc::new(Table { constraints, ..table.clone() }))
    }
}
