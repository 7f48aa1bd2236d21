//! Finish: what is left once the catalog shows a change. No row can refuse any of it, and each step may be repeated.
//!
//! If damaged storage refuses all the same, the work goes into the tables' poisons, and `repair` runs these same steps.

use std::collections::BTreeMap;
use std::sync::Arc;

use metasrv_catalog::job::Job;
use metasrv_catalog::region::{RegionAction, RegionChange, RegionStep};
use metasrv_catalog::{Catalog, RegionWork, Repartition, WorkAction};
use metasrv_procedure::{Context, Poison, ProcedureId, StepError};
use metasrv_types::{QualifiedName, StateTableId};
use serde::{Deserialize, Serialize};

use super::repartition;
use crate::datanodes::{self, Answer, Cleanup, Work, refusal_of};
use crate::limits::MAX_KEPT_ITEMS;
use crate::poison::{self, Intent, PoisonDetail};
use crate::state::TermState;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Finish {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub alters: Vec<RegionWork>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub late_state_tables: Vec<StateTableId>,
    /// Every job that is new or was changed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub jobs: Vec<Arc<Job>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub drops: Vec<RegionWork>,
    #[serde(skip_serializing_if = "Cleanup::is_empty")]
    pub cleanup: Cleanup,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repartition: Option<Arc<Repartition>>,
    /// Some of it is left from a procedure that was given up.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub was_poisoned: bool,
}

#[derive(Clone, Copy, PartialEq, PartialOrd, Serialize, Deserialize)]
pub(crate) enum FinishStep {
    ApplyRegions,
    StartActors,
    DropRemains,
}

impl Finish {
    /// The next step that has work.
    pub fn step_after(&self, done: Option<FinishStep>) -> Option<FinishStep> {
        let steps = [
            (FinishStep::ApplyRegions, self.alters.iter().any(RegionWork::is_staged) || self.repartition.is_some()),
            (FinishStep::StartActors, !self.jobs.is_empty()),
            (FinishStep::DropRemains, !self.only_retires() || !self.cleanup.is_empty()),
        ];
        steps.into_iter().find(|(step, has_work)| *has_work && Some(*step) > done).map(|(step, _)| step)
    }

    /// `planner` is the procedure that staged the change. An unreachable or busy node is retried.
    pub async fn run(
        &self,
        step: FinishStep,
        state: &TermState,
        context: &mut Context,
        planner: ProcedureId,
    ) -> Answer {
        match step {
            FinishStep::ApplyRegions => self.apply_regions(state, context, planner).await,
            FinishStep::StartActors => {
                let tables = self.jobs.iter().flat_map(|job| job.state_tables());
                let late = tables.filter(|table| self.late_state_tables.contains(&table.id)).collect();
                datanodes::attach(state, context, late).await?;
                Ok(datanodes::start_actors(state, context, self.jobs.clone()).await?)
            }
            FinishStep::DropRemains => {
                // A new region may have been lost while an old one's node was down, and then that has the last copy.
                self.activate(state, context, planner).await?;
                let dropped = self.drop_remains(state, context).await;
                self.hide(state, context, planner).await.and(dropped)
            }
        }
    }

    async fn apply_regions(&self, state: &TermState, context: &mut Context, planner: ProcedureId) -> Answer {
        // A sink that the change drops must not pass on any of it.
        let dropped: Vec<_> = self.cleanup.dropped.iter().map(Arc::as_ref).collect();
        datanodes::stop_actors(state, context, &dropped).await?;
        self.activate(state, context, planner).await?;
        let staged = self.alters.iter().filter(|work| work.is_staged()).cloned().collect();
        let alters = state.restore_hook.unapplied(state, planner, staged).await?;
        let applies = alters.iter().filter_map(|work| {
            let apply = Work::of(work, RegionAction::Apply(work.alter()?.clone()));
            Some(Work { first_values: &work.first_values, ..apply })
        });
        let applies: Vec<_> = applies.collect();
        datanodes::dispatch_for(state, context, &datanodes::change_id(planner), &applies).await.map(drop)
    }

    async fn activate(&self, state: &TermState, context: &mut Context, planner: ProcedureId) -> Answer {
        let Some(plan) = &self.repartition else { return Ok(()) };
        repartition::activate(state, context, plan, planner).await
    }

    /// Has the regions of dropped tables turn their clients away. A broken region must not keep its table from being
    /// dropped, and takes no writes anyway.
    async fn hide(&self, state: &TermState, context: &mut Context, planner: ProcedureId) -> Answer {
        let (id, hidden) = (datanodes::change_id(planner), self.alters.iter().filter(|work| work.hides));
        let applies: Vec<_> =
            hidden.filter_map(|work| Some(Work::of(work, RegionAction::Apply(work.alter()?.clone())))).collect();
        if refusal_of(datanodes::dispatch_for(state, context, &id, &applies).await)?.is_some() {
            for work in &applies {
                for route in work.routes.chunks(1) {
                    let alone = [Work::new(work.table, route, work.action.clone())];
                    if let Some(cause) = refusal_of(datanodes::dispatch_for(state, context, &id, &alone).await)? {
                        context.warn(format!("{cause}. Repair the table before an UNDROP, or purge it"));
                    }
                }
            }
        }
        Ok(())
    }

    /// Neither half waits for the other: a source that is down must not keep regions, nor a node that is down a slot.
    async fn drop_remains(&self, state: &TermState, context: &mut Context) -> Answer {
        let drops = self.drops.iter().collect();
        if self.was_poisoned {
            // A region that a stopped move left sealed refuses to part with its state tables, but it can go whole.
            let dropped = datanodes::drop_regions(state, context, drops).await;
            dropped.and(datanodes::clean_up(state, context, &self.cleanup, true).await)
        } else {
            let cleaned = datanodes::clean_up(state, context, &self.cleanup, false).await;
            datanodes::drop_regions(state, context, drops).await.and(cleaned)
        }
    }

    /// Whether all that remains to drop is the old side of a replacement.
    pub fn only_retires(&self) -> bool {
        self.drops.is_empty() && self.cleanup.dropped.is_empty() && !self.alters.iter().any(|work| work.hides)
    }

    /// What history keeps of a change that inserted rows: its other steps, for a repair to repeat on a region that has
    /// lost them. The regions of a table differ only in their inserts, so each table is left with one alter.
    pub fn without_rows(&self) -> Option<Self> {
        self.alters.iter().filter_map(RegionWork::alter).find(|alter| alter.inserted_rows().next().is_some())?;
        let mut alters = BTreeMap::<_, RegionWork>::new();
        for (work, alter) in self.alters.iter().filter_map(|work| Some((work, work.alter()?))) {
            let kept = alters.entry(alter.target.table).or_insert_with(|| {
                let steps = alter.steps.iter().filter(|step| !matches!(step, RegionStep::Insert { .. })).cloned();
                let (from_version, target) = (alter.from_version, alter.target.clone());
                let change = RegionChange { from_version, target, steps: steps.collect(), references: None };
                RegionWork::new(work.table.clone(), Vec::new(), WorkAction::Alter(change.into()))
            });
            kept.routes.extend(&work.routes);
            kept.first_values.extend_from_slice(&work.first_values);
        }
        Some(Self { alters: alters.into_values().collect(), ..Self::default() })
    }

    pub fn may_be_kept(&self) -> bool {
        may_be_kept(&self.alters) && may_be_kept(&self.drops)
    }

    pub fn tables(&self) -> impl Iterator<Item = &QualifiedName> {
        let of_jobs = self.jobs.iter().flat_map(|job| job.state_tables()).map(|state| &state.table.name);
        let retired = self.cleanup.retired.iter().map(|(job, _)| &job.name);
        self.alters.iter().chain(&self.drops).map(|work| &work.table).chain(retired).chain(of_jobs)
    }

    /// Shares the work out among the tables, so that each can be repaired or dropped by itself. Actors need no share:
    /// the supervisor starts them.
    pub fn poison_details(&self, catalog: &Catalog, in_full: bool) -> BTreeMap<QualifiedName, PoisonDetail> {
        let mut details = BTreeMap::<_, PoisonDetail>::new();
        for work in self.alters.iter().chain(&self.drops) {
            let detail = details.entry(work.table.clone()).or_default();
            detail.add(work, catalog);
            if in_full && work.alter().is_some() {
                detail.unfinished.push(serde_json::to_string(work).expect("work serializes"));
            }
        }
        if let Some(plan) = &self.repartition {
            details.entry(plan.table.clone()).or_default().add_repartition(plan);
        }
        let Cleanup { dropped, undone, retired, disconnected, .. } = self.cleanup.clone();
        let mut share =
            |job: &Job, add: &dyn Fn(&mut Cleanup)| add(&mut details.entry(job.name.clone()).or_default().cleanup);
        dropped.iter().for_each(|job| share(job, &|own| own.dropped.push(job.clone())));
        undone.iter().for_each(|job| share(job, &|own| own.undone.push(job.clone())));
        retired.iter().for_each(|entry| share(&entry.0, &|own| own.retired.push(entry.clone())));
        disconnected.iter().for_each(|job| share(job, &|own| own.disconnected.push(job.clone())));
        details.values_mut().for_each(|detail| detail.is_committed = true);
        details
    }

    /// Takes back a table's share. Of a change that never committed, that is only what its Stage left behind.
    pub fn add_poison(&mut self, table: &QualifiedName, poison: &Poison, catalog: &Catalog) -> Result<(), StepError> {
        let PoisonDetail { mut regions, intents, is_committed, cleanup, unfinished, repartition, .. } =
            PoisonDetail::of(poison)?;
        if is_committed && unfinished.is_empty() && intents.iter().any(|it| matches!(it, Intent::Alter { .. })) {
            return Err(poison::unreadable(poison, "its record could not be read when it was abandoned"));
        }
        for json in unfinished {
            self.alters.push(serde_json::from_str(&json).map_err(|error| poison::unreadable(poison, error))?);
        }
        regions.retain(|route| catalog.table_by_region(route.region).is_none());
        self.drops.extend((!regions.is_empty()).then(|| RegionWork::new(table.clone(), regions, WorkAction::Drop)));
        self.cleanup.extend(cleanup);
        self.repartition = self.repartition.take().or(repartition.filter(|_| is_committed));
        self.was_poisoned = true;
        Ok(())
    }
}

/// Whether history may keep these: they are few, and hold no inserted row.
pub(super) fn may_be_kept(works: &[RegionWork]) -> bool {
    works.len() <= MAX_KEPT_ITEMS
        && works.iter().filter_map(RegionWork::alter).all(|it| it.inserted_rows().next().is_none())
}
