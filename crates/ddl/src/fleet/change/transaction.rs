//! Stage, Commit and Finish for one transaction of a file, on every shard or on none.
//!
//! A concurrent index build is staged too, since a drop undoes it. Any other statement that refuses a transaction cannot
//! be. Its entry is written first and it is tried on one shard, where a failure still takes the entry back.

use metasrv_catalog::fleet::{Cause, Mode, ShardScript, Span, StatementKind, Work};
use metasrv_procedure::{Context, Status, StepError};

use super::{FleetChange, Step};
use crate::fleet::Site;
use crate::fleet::look::{Thoroughness, look};
use crate::limits::CONCURRENT_CALLS;
use crate::migration::{Done, Entry};
use crate::state::Fleet;

fn builds_index(script: &ShardScript, span: Span) -> bool {
    span.is_alone && matches!(script.statements[span.end - 1].kind, StatementKind::BuildIndex { .. })
}

impl FleetChange {
    fn next_span(&self, script: &ShardScript) -> Span {
        script.span(self.change.done.statements, &self.change.refused)
    }

    /// Unsure counts as yes.
    pub(super) fn next_is_index(&self) -> bool {
        self.script.as_ref().is_none_or(|script| builds_index(script, self.next_span(script)))
    }

    fn done_after(&self, script: &ShardScript, span: Span) -> Done {
        script.statements[span.start..span.end].iter().fold(self.change.done.clone(), |done, it| done.then(&it.text))
    }

    /// Whether a shard was restored since Plan.
    async fn has_moved_shard(&self, fleet: &Fleet) -> bool {
        let seen = look(&self.state, fleet, Thoroughness::Records).await;
        seen.require_known(fleet).is_err() || !seen.lagging(fleet).is_empty()
    }

    pub(super) async fn stage(&mut self, context: &mut Context, fleet: &mut Fleet) -> Result<Status, StepError> {
        let script = self.script(fleet).await?;
        let (span, by) = (self.next_span(&script), &self.change.by);
        let (is_last, is_staged) = (span.end == script.statements.len(), !span.is_alone || builds_index(&script, span));
        let entry = Entry {
            spans: vec![span],
            migration: self.change.request.migration.clone(),
            done: (!is_last).then(|| self.done_after(&script, span)),
            script: self.change.script,
            ..self.state.next_entry(context, fleet, by)
        };
        if is_staged {
            let (orders, sites) = (self.orders(fleet, context).await?, Site::all(&fleet.shards));
            let work = entry.work(Mode::Rehearse, vec![script.part(span)], entry.from, entry.to());
            let on = |site: &Site| Work {
                mode: Mode::Stage { prepares: self.prepares(site) },
                schemas: site.schemas(),
                ..work.clone()
            };
            if let Err(halted) = orders.stage(&sites, on).await {
                // The rollback follows a failure at once. An index that is built holds no lock, and is worth keeping.
                if halted.stop.cause != Cause::Failed && !span.is_alone {
                    orders.settle(&sites, &[]).await;
                }
                if halted.stop.cause == Cause::Lost && self.has_moved_shard(fleet).await {
                    drop(orders);
                    self.level(context, fleet).await?;
                    return self.go_to(Step::Stage);
                }
                let Cause::RefusesTransaction(index) = halted.stop.cause else {
                    return orders.or_error(Err(halted)).await;
                };
                drop(orders);
                self.change.refused.insert(index);
                return self.go_to(Step::Stage);
            }
            let times = orders.end();
            self.add_times(times);
        }
        self.state.stage_entry(context, fleet, entry);
        context.keep_work(true);
        if is_last && is_staged {
            context.pass_point_of_no_return();
        }
        self.go_to(Step::Finish)
    }

    pub(super) async fn finish(&mut self, context: &mut Context, fleet: &mut Fleet) -> Result<Status, StepError> {
        let script = self.script(fleet).await?;
        let span = self.next_span(&script);
        let (is_last, is_staged) = (span.end == script.statements.len(), !span.is_alone || builds_index(&script, span));
        let thoroughness = if is_last { self.closing_look() } else { Thoroughness::Records };
        let (orders, sites) = (self.orders(fleet, context).await?, Site::all(&fleet.shards));
        let changes = fleet.log.0.last().map(|entry| entry.changes()).unwrap_or_default();
        let settled: Result<(), _> = orders.settle(&sites, &changes).await.into_iter().collect();

        let mut seen = look(&self.state, fleet, thoroughness).await;
        let mut lagging = seen.lagging(fleet);
        if !lagging.is_empty() {
            if !is_staged && lagging.len() == fleet.shards.len() {
                orders.or_error(orders.bring_forward(&[lagging.remove(0)], 1, false).await).await?;
            }
            match orders.bring_forward(&lagging, CONCURRENT_CALLS, false).await {
                Err(halted) if halted.is_final() => {
                    return Ok(Status::Poisoned { cause: format!("the change has committed, but {halted}") });
                }
                ran => orders.or_error(ran).await?,
            }
            seen = look(&self.state, fleet, thoroughness).await;
        }
        seen.require_reachable(fleet)?;
        if let Err(stranger) = seen.require_known(fleet) {
            return Ok(Status::Poisoned { cause: stranger.to_string() });
        }
        if !seen.lagging(fleet).is_empty() || !seen.unended.is_empty() {
            orders.or_error(settled).await?;
            return Err(StepError::retry("a shard has gone back while the change was being finished"));
        }
        let times = orders.end();
        self.add_times(times);
        if is_last {
            return self.conclude(context, fleet, seen).await;
        }
        (self.change.done, self.change.has_kept_work) = (self.done_after(&script, span), true);
        self.go_to(Step::Stage)
    }

    /// For a rollback that finds its entry in the log, once every site that can be reached is fenced.
    pub(super) async fn withdraw_or_keep(&self, context: &mut Context, fleet: &mut Fleet) -> Result<(), StepError> {
        let Some(entry) = fleet.log.0.last().cloned() else { return Ok(()) };
        let (orders, sites) = (self.orders(fleet, context).await?, Site::all(&fleet.shards));
        let settled: Result<(), _> = orders.settle(&sites, &entry.changes()).await.into_iter().collect();
        let seen = look(&self.state, fleet, Thoroughness::Records).await;
        let lagging = seen.lagging(fleet);
        let is_untouched = settled.is_ok()
            && seen.unended.is_empty()
            && lagging.len() == fleet.shards.len()
            && lagging.iter().all(|(_, position)| *position <= entry.from);
        if !is_untouched && entry.rolling.is_none() {
            orders.or_error(settled).await?;
            seen.require_reachable(fleet)?;
            orders.or_error(orders.bring_forward(&lagging, CONCURRENT_CALLS, false).await).await?;
        }
        drop(orders);
        if is_untouched {
            self.state.stage_withdrawal(context, fleet);
        }
        context.keep_work(!is_untouched || self.change.has_kept_work);
        Ok(())
    }
}
