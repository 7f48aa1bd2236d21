//! Plan: whether the file may run, and from which statement. And the rehearsal, which changes nothing either.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::future::try_join_all;
use metasrv_catalog::fleet::{Mode, Part, Span, Work};
use metasrv_plan::PlanErrorKind;
use metasrv_procedure::{Context, Status, StepError};
use serde_json::json;
use tokio::time::Instant;

use super::{FleetChange, Manner, Step};
use crate::common::refuse;
use crate::fleet::look::{Look, Thoroughness, look};
use crate::fleet::{Site, command, drift};
use crate::limits::CONCURRENT_CALLS;
use crate::migration::{Admitted, Direction, Done, edited_start};
use crate::state::{Fleet, Standing};

impl FleetChange {
    pub(super) async fn plan(&mut self, context: &mut Context, fleet: &mut Fleet) -> Result<Status, StepError> {
        let (request, rollout) = (&self.change.request, fleet.log.rollout().cloned());
        let goes_on = request.manner != Manner::Rehearse
            && rollout.as_ref().is_some_and(|entry| entry.rolling == Some(request.checksum()));
        let was_finished = !goes_on && fleet.log.0.iter().any(|entry| Some(entry.id) == self.change.repeats);
        let admitted =
            request.migration.as_ref().map_or(Ok(Admitted::After(Done::default())), |it| fleet.log.admit(it));
        let done = match admitted.map_err(|message| refuse(PlanErrorKind::Invalid, message))? {
            Admitted::After(done) if !was_finished => done,
            _ => return Ok(Status::done(json!({ "changed": false, "already_applied": !was_finished }))),
        };
        self.check_request(fleet, goes_on)?;
        let look = self.level(context, fleet).await?;
        self.change.preparing = Site::all(&fleet.shards).iter().map(|site| site.0[0].id).collect::<BTreeSet<_>>();
        self.change.preparing.retain(|shard| look.preparing.contains(shard));
        if self.change.request.manner == Manner::Rehearse {
            return self.go_to(Step::Rehearse);
        }

        let checksum = self.change.request.checksum();
        let script = std::mem::take(&mut self.change.request.scripts).pop().unwrap_or_default();
        if let Some(entry) = rollout.as_ref().filter(|_| goes_on) {
            self.change.script = entry.script;
            return self.start_rollout(fleet, &look);
        }
        let start =
            script.statements.iter().take(done.statements).fold(Done::default(), |done, it| done.then(&it.text));
        if start != done {
            return Err(refuse(PlanErrorKind::Invalid, edited_start(&script.file, &done)));
        }
        self.change.script = Some(self.state.stage_script(context, fleet, &script));
        (self.change.done, self.script) = (done, Some(Arc::new(script)));
        if rollout.is_none() && self.change.request.manner == Manner::Atomic {
            return self.go_to(Step::Stage);
        }
        self.commit_rollout(context, fleet, checksum, rollout.is_some()).await?;
        self.start_rollout(fleet, &look)
    }

    fn check_request(&self, fleet: &Fleet, goes_on: bool) -> Result<(), StepError> {
        let request = &self.change.request;
        if fleet.shards.is_empty() {
            let add = command(&fleet.name, "shard add NAME --url URL");
            return Err(refuse(PlanErrorKind::Invalid, format!("fleet {} has no shards. Run: {add}", fleet.name)));
        }
        if let Manner::Rolling { canary: Some(canary), .. } = &request.manner
            && !fleet.shards.iter().any(|shard| shard.name == *canary)
        {
            return Err(refuse(PlanErrorKind::NotFound, format!("fleet {} has no shard {canary}", fleet.name)));
        }
        let Some(rollout) = fleet.log.rollout().filter(|_| !goes_on) else { return Ok(()) };
        let is_its_undo = request.migration.as_ref().zip(rollout.migration.as_ref()).is_some_and(|(down, up)| {
            down.version == up.version && down.direction == Direction::Down && up.direction == Direction::Up
        });
        if is_its_undo {
            return Ok(());
        }
        let message = format!(
            "the rollout of procedure {} has reached only some shards. Repeat it unedited, or run `{}`. To take it back, \
             use --down-to, or undo it by hand and run: {}",
            rollout.procedure,
            command(&fleet.name, "repair"),
            command(&fleet.name, "repair --adopt"),
        );
        Err(refuse(PlanErrorKind::InUse, message))
    }

    /// Returns once every shard is sound, and has all that is not still being rolled out.
    pub(super) async fn level(&self, context: &mut Context, fleet: &Fleet) -> Result<Look, StepError> {
        let is_sequel = self.state.fleets.sequels.lock().remove(&fleet.id).is_some_and(|until| Instant::now() < until);
        let thoroughness = if is_sequel { Thoroughness::Records } else { Thoroughness::Changed };
        let (mut seen, stored) = tokio::join!(look(&self.state, fleet, thoroughness), context.checkpoint());
        stored?;
        seen.require_reachable(fleet)?;
        seen.require_known(fleet)?;
        let mut settled = fleet.clone();
        settled.log.0.pop_if(|entry| entry.rolling.is_some());
        if !seen.unended.is_empty() || !seen.lagging(&settled).is_empty() {
            if self.change.request.manner == Manner::Rehearse {
                let behind = seen.first(|standing| *standing != Standing::Current);
                return Err(StepError::refused(behind.map(|it| it.complaint(fleet)).unwrap_or_default()));
            }
            let orders = self.orders(fleet, context).await?;
            orders.or_error(orders.end_leftovers(&seen).await).await?;
            let lagging = look(&self.state, fleet, Thoroughness::Records).await.lagging(&settled);
            let orders = self.orders(&settled, context).await?;
            orders.or_error(orders.bring_forward(&lagging, CONCURRENT_CALLS, false).await).await?;
            lagging.iter().for_each(|(shard, _)| {
                context.warn(format!("shard {} was behind, and was brought forward", shard.name))
            });
            seen = look(&self.state, fleet, Thoroughness::Changed).await;
            seen.require_reachable(fleet)?;
        }
        match drift::objection(&self.state, fleet, &seen).await {
            Some(objection) => Err(refuse(PlanErrorKind::InUse, objection)),
            None => Ok(seen),
        }
    }

    pub(super) async fn rehearse(&mut self, context: &mut Context, fleet: &Fleet) -> Result<Status, StepError> {
        let mut parts: Vec<Part> = Vec::new();
        for script in &self.change.request.scripts {
            let mut part = script.part(Span { start: 0, end: script.statements.len(), is_alone: false });
            for skipped in part.statements.extract_if(.., |statement| statement.kind.runs_alone()) {
                let (file, line) = (&script.file, skipped.line);
                context
                    .warn(format!("{file}:{line}: not rehearsed, since it cannot be rolled back: {}", skipped.shown));
            }
            parts.push(part);
        }
        let (from, procedure) = (fleet.log.head(), context.procedure_id().to_string());
        let (mode, parts, entry) = (Mode::Rehearse, parts.into(), Default::default());
        let work = Work { mode, schemas: Vec::new(), parts, from, to: from + 1, procedure, entry };
        let (orders, sites) = (self.orders(fleet, context).await?, Site::all(&fleet.shards));
        let rehearse = async |site: &Site| {
            orders.insist(site, &Work { schemas: site.schemas(), ..work.clone() }, "rehearsed").await
        };
        for sites in sites.chunks(CONCURRENT_CALLS) {
            orders.or_error(try_join_all(sites.iter().map(rehearse)).await).await?;
        }
        Ok(Status::done(json!({ "changed": false, "shards": orders.end() })))
    }
}
