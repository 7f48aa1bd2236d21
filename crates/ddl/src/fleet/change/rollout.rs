//! A file that goes shard by shard. Its entry stays marked as rolling until every shard has it, and no other change is
//! admitted meanwhile.

use metasrv_catalog::fleet::Cause;
use metasrv_procedure::{Context, Status, StepError};

use super::{FleetChange, Manner, Step};
use crate::fleet::look::{Look, Thoroughness, look};
use crate::migration::Entry;
use crate::state::Fleet;

impl FleetChange {
    fn canary(&self) -> Option<&String> {
        if let Manner::Rolling { canary, .. } = &self.change.request.manner { canary.as_ref() } else { None }
    }

    pub(super) async fn commit_rollout(
        &mut self,
        context: &mut Context,
        fleet: &mut Fleet,
        checksum: String,
        withdraws: bool,
    ) -> Result<(), StepError> {
        let entry = Entry {
            spans: self.script(fleet).await?.spans(self.change.done.statements, &self.change.refused),
            migration: self.change.request.migration.clone(),
            script: self.change.script,
            rolling: Some(checksum),
            withdraws,
            ..self.state.next_entry(context, fleet, &self.change.by)
        };
        self.state.stage_entry(context, fleet, entry);
        context.keep_work(true);
        Ok(())
    }

    /// A canary that has the file already is no reason to pause again.
    pub(super) fn start_rollout(&mut self, fleet: &Fleet, look: &Look) -> Result<Status, StepError> {
        let canary = look.shards.iter().find(|it| Some(&it.shard.name) == self.canary());
        let is_due = canary.is_some_and(|it| it.record.position < fleet.log.head()) && fleet.shards.len() > 1;
        self.go_to(if is_due { Step::Canary } else { Step::RollOut })
    }

    pub(super) async fn roll_out(&mut self, context: &mut Context, fleet: &mut Fleet) -> Result<Status, StepError> {
        let entry = fleet.log.rollout().cloned().ok_or_else(|| StepError::fatal("the log has lost the rollout"))?;
        let seen = look(&self.state, fleet, Thoroughness::Records).await;
        seen.require_reachable(fleet)?;
        seen.require_known(fleet)?;
        let mut lagging = seen.lagging(fleet);
        lagging.retain(|(shard, _)| self.change.step != Step::Canary || Some(&shard.name) == self.canary());
        // A shard that stopped midway goes first. So do those that have what this takes back.
        lagging.sort_by_key(|(_, position)| std::cmp::Reverse(*position));
        let wave = if let Manner::Rolling { wave, .. } = self.change.request.manner { wave } else { 1 };
        let orders = self.orders(fleet, context).await?;
        match orders.bring_forward(&lagging, wave, false).await {
            Err(halted) if halted.is_final() => {
                drop(orders);
                if let Cause::RefusesTransaction(index) = halted.stop.cause
                    && self.divide_anew(context, fleet, &entry, index).await?
                {
                    return Ok(Status::next());
                }
                return Err(StepError::fatal(format!("{halted}. Mend the cause, and repeat the command to go on")));
            }
            ran => orders.or_error(ran).await?,
        }
        let times = orders.end();
        self.add_times(times);
        if let (Step::Canary, Some(canary)) = (self.change.step, self.canary()) {
            let reason =
                format!("the canary {canary} has the change. Repeat the command, or resume the procedure, to go on");
            self.change.step = Step::CanaryDone;
            return Ok(Status::Paused { reason });
        }
        let seen = look(&self.state, fleet, self.closing_look()).await;
        seen.require_reachable(fleet)?;
        if !seen.lagging(fleet).is_empty() {
            return Err(StepError::retry("a shard has gone back during the rollout"));
        }
        self.state.stage_entry(context, fleet, Entry { rolling: None, ..Entry::clone(&entry) });
        self.conclude(context, fleet, seen).await
    }

    /// Lets a statement run alone, unless some shard has come past it in a transaction.
    async fn divide_anew(
        &mut self,
        context: &mut Context,
        fleet: &mut Fleet,
        entry: &Entry,
        index: usize,
    ) -> Result<bool, StepError> {
        let seen = look(&self.state, fleet, Thoroughness::Records).await;
        seen.require_reachable(fleet)?;
        let kept = entry.spans.partition_point(|span| span.end <= index);
        let is_passed = seen.shards.iter().any(|it| it.record.position > entry.from + kept as u64);
        let Some(span) = entry.spans.get(kept).filter(|_| !is_passed && self.change.refused.insert(index)) else {
            return Ok(false);
        };
        let spans = [&entry.spans[..kept], &self.script(fleet).await?.spans(span.start, &self.change.refused)].concat();
        self.state.stage_entry(context, fleet, Entry { spans, ..entry.clone() });
        Ok(true)
    }
}
