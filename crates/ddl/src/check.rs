//! Checking statements against a scratch copy of the catalog, for `--dry-run` and before the first change of a file.

use std::collections::BTreeMap;
use std::sync::Arc;

use metasrv_catalog::job::Connection;
use metasrv_catalog::region::EngineKind;
use metasrv_catalog::{Catalog, Change, Task, WorkAction};
use metasrv_plan::{PlanError, PlanErrorKind, ScratchEnvironment};
use metasrv_procedure::Poison;
use metasrv_types::NodeId;
use tokio::time::Instant;

use crate::limits::LONG_FILE_STATEMENTS;
use crate::overlap::Overlap;
use crate::procedures::{check_size, doubt};
use crate::state::TermState;
use crate::{Error, Problem, Result, Statement};

pub(crate) struct Checked {
    pub(crate) changes: Vec<Change>,
    /// For a long file: the earlier statements that each one must follow.
    pub(crate) after: Option<Vec<Vec<usize>>>,
}

struct Scratch {
    catalog: Catalog,
    environment: ScratchEnvironment,
    poisons: Vec<Poison>,
}

impl TermState {
    /// What each statement would do, or every problem. A statement that fails is left out of what later ones see.
    pub(crate) async fn check(&self, statements: &[Statement], poisons: Vec<Poison>) -> Result<Checked> {
        let mut catalog = Catalog::clone(&self.catalog.read().catalog);
        let mut environment =
            ScratchEnvironment::new(self.catalog.first_free_id(), self.likely_nodes(catalog.region_counts()))
                .at_micros(self.now_micros());
        let sequence_restarts = self.sequences.next_values(&catalog).into_iter().collect();
        environment.apply(&mut catalog, &Change { sequence_restarts, ..Change::default() });
        let mut scratch = Scratch { catalog, environment, poisons };

        // A source that was slow to fail is not asked again for each of its tables.
        let mut silent = BTreeMap::<Connection, PlanError>::new();
        let (mut changes, mut problems) = (Vec::new(), Vec::new());
        let mut overlap = (statements.len() >= LONG_FILE_STATEMENTS).then(Overlap::default);
        for (index, Statement { task, line }) in statements.iter().enumerate() {
            let queries = metasrv_plan::source_queries(&scratch.catalog, task);
            let descriptions = match queries.iter().find_map(|query| silent.get(&query.connection)) {
                Some(error) => Err(error.clone()),
                None => {
                    let (asked_at, descriptions) = (Instant::now(), self.describe_all(queries.clone()).await);
                    if let (Err(error), true) = (&descriptions, asked_at.elapsed() > self.options.node_timeout) {
                        silent.extend(queries.into_iter().map(|query| (query.connection, error.clone())));
                    }
                    descriptions
                }
            };
            let locks = overlap.as_ref().and_then(|overlap| overlap.locks(&scratch.catalog, task));
            let planned = descriptions.and_then(|descriptions| {
                descriptions
                    .into_iter()
                    .for_each(|(query, description)| scratch.environment.describe(query, description));
                scratch.run(task).map_err(|error| match error.kind() {
                    PlanErrorKind::NoDatanode => self.nodes.all_drained().unwrap_or(error),
                    _ => error,
                })
            });
            match planned {
                Ok(change) => {
                    if let Some(overlap) = &mut overlap {
                        overlap.push(task, locks, &change);
                    }
                    changes.push(change);
                }
                Err(error) => problems.push(Problem {
                    statement: index,
                    line: *line,
                    kind: error.kind(),
                    message: error.to_string(),
                }),
            }
        }
        self.if_current(())?;
        let after = overlap.map(|overlap| overlap.after);
        if problems.is_empty() { Ok(Checked { changes, after }) } else { Err(Error::Problems { problems }) }
    }

    /// The nodes that take new regions, lightest first.
    fn likely_nodes(&self, region_counts: &BTreeMap<NodeId, usize>) -> Vec<(NodeId, EngineKind)> {
        let mut nodes = self.nodes.list(region_counts);
        nodes.retain(|node| node.alive && !node.drained);
        nodes.sort_by_key(|node| node.regions);
        nodes.into_iter().map(|node| (node.id, node.engine)).collect()
    }
}

impl Scratch {
    /// Plays a task as its procedure would, and returns its change with those of its children merged in.
    fn run(&mut self, task: &Task) -> Result<Change, PlanError> {
        let mut whole = Change::default();
        while let Some(task) = doubt::without_leftovers(&self.poisons, &self.catalog, task) {
            doubt::admit(&self.poisons, &self.catalog, &task)?;
            let mut change = metasrv_plan::plan(&self.catalog, &task, &mut self.environment)?;
            check_size(&change, &self.catalog)?;
            self.environment.apply(&mut self.catalog, &change);
            let children = std::mem::take(&mut change.children);
            merge(&mut whole, change);
            for child in &children {
                let change = self.run(child)?;
                merge(&mut whole, change);
            }
            if children.is_empty() {
                break;
            }
        }
        let lifted: Vec<_> =
            doubt::lifted_by(&self.poisons, task).into_iter().map(|(_, poison)| poison.key.clone()).collect();
        self.poisons.retain(|poison| !lifted.contains(&poison.key));
        Ok(whole)
    }
}

/// Leaves out the rows to insert, which a file may have more of than memory holds.
fn merge(whole: &mut Change, mut part: Change) {
    for work in &mut part.regions {
        if let WorkAction::Alter(change) = &mut work.action
            && change.inserted_rows().next().is_some()
        {
            Arc::make_mut(change).steps = Vec::new();
        }
    }
    whole.edits.extend(part.edits);
    whole.regions.extend(part.regions);
    whole.jobs.extend(part.jobs);
    whole.sequence_restarts.extend(part.sequence_restarts);
    whole.warnings.extend(part.warnings);
    whole.data_loss.extend(part.data_loss);
}
