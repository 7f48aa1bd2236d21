//! Runs the log on shards that lack some of it, each shard by itself. It serves a rollout, a transaction that was lost
//! after its commit, a shard that was restored, and one that joins empty.

use std::sync::Arc;

use futures::future::join_all;
use metasrv_catalog::fleet::{Cause, Mode, Part, ShardScript, Stop, Work};

use super::look::Look;
use super::orders::Orders;
use super::{Halted, Site};
use crate::migration::Entry;
use crate::state::{Shard, Standing};

impl Entry {
    /// Moves shards from `from` to `to`, a position of this entry.
    pub(super) fn work(&self, mode: Mode, parts: Vec<Part>, from: u64, to: u64) -> Work {
        let entry = (self.from, serde_json::to_string(self).expect("an entry serializes"));
        Work { mode, schemas: Vec::new(), parts: parts.into(), from, to, procedure: self.procedure.to_string(), entry }
    }
}

impl Orders<'_> {
    /// Ends what earlier procedures have left staged: it commits if the log or another shard has it.
    pub async fn end_leftovers(&self, look: &Look) -> Result<(), Halted> {
        let is_whole = look.first(|standing| matches!(standing, Standing::Unreachable(_))).is_none();
        let on_a_shard = |change: &str| {
            let has_it =
                |it: &super::look::Sighting| change.starts_with(&it.record.procedure) && it.standing == Standing::Ahead;
            look.shards.iter().any(has_it)
        };
        let (mut commit, unknown): (Vec<_>, _) =
            look.unended.iter().cloned().partition(|change| self.fleet.log.has(change) || on_a_shard(change));
        // A store that went back in time may have forgotten a decision that only the missing shard shows.
        if !unknown.is_empty() && !is_whole && self.state.restored.is_some() {
            return Ok(());
        }
        // A transaction that the log has may also be open on a datanode, or be prepared after the look.
        commit.extend(self.fleet.log.0.last().into_iter().flat_map(|entry| entry.changes()));
        let reached = look.shards.iter().filter(|it| !matches!(it.standing, Standing::Unreachable(_)));
        self.settle(&Site::all(reached.map(|it| &it.shard)), &commit).await.into_iter().collect()
    }

    /// Takes `wave` sites at a time, and starts no further wave after a failure.
    pub async fn bring_forward(
        &self,
        shards: &[(Arc<Shard>, u64)],
        wave: usize,
        is_repair: bool,
    ) -> Result<(), Halted> {
        let positions: std::collections::BTreeMap<_, _> = shards.iter().map(|(shard, at)| (shard.id, *at)).collect();
        let forward = async |site: &Site| {
            for alike in site.0.chunk_by(|one, other| positions[&one.id] == positions[&other.id]) {
                let from = positions[&alike[0].id];
                // Each shard gets all that it lacks before the next gets any.
                let together = if from + 1 == self.fleet.log.head() { alike.len() } else { 1 };
                for shards in alike.chunks(together) {
                    self.advance(&Site(shards.to_vec()), from, Mode::Apply { is_repair }).await?;
                }
            }
            Ok(())
        };
        for sites in Site::all(shards.iter().map(|(shard, _)| shard)).chunks(wave.max(1)) {
            let mut outcomes: Vec<Result<(), Halted>> = join_all(sites.iter().map(forward)).await;
            outcomes.sort_by_key(|outcome| !outcome.as_ref().is_err_and(Halted::is_final));
            outcomes.into_iter().collect::<Result<(), _>>()?;
        }
        Ok(())
    }

    async fn advance(&self, site: &Site, mut position: u64, mode: Mode) -> Result<(), Halted> {
        while position < self.fleet.log.head() {
            let work = self.work_after(position, mode).await.map_err(|stop| site.halted(stop))?;
            position = work.to;
            self.insist(site, &Work { schemas: site.schemas(), ..work }, "done").await?;
        }
        Ok(())
    }

    async fn work_after(&self, position: u64, mode: Mode) -> Result<Work, Stop> {
        let log = &self.fleet.log;
        let gone = || {
            let message = format!(
                "the text of transaction {} is no longer kept. Remove the shard, bring it up to date by hand, and add it again",
                position + 1
            );
            Stop::new(Cause::Failed, message)
        };
        let index = log.index_of(position + 1).ok_or_else(gone)?;
        let (entry, to) = match log.0.get(index + 1).filter(|next| next.withdraws) {
            Some(next) if position == log.0[index].from => return Ok(next.work(mode, Vec::new(), position, next.to())),
            Some(next) => (next, next.from + 1),
            None => (&log.0[index], position + 1),
        };
        let span = entry.spans[(to - entry.from - 1) as usize];
        if span.start == span.end {
            return Ok(entry.work(mode, Vec::new(), position, to));
        }
        let script = self.script_of(entry).await?.ok_or_else(gone)?;
        Ok(entry.work(mode, vec![script.part(span)], position, to))
    }

    async fn script_of(&self, entry: &Entry) -> Result<Option<Arc<ShardScript>>, Stop> {
        let Some(wanted) = entry.script else { return Ok(None) };
        if let Some((_, script)) = self.script.lock().as_ref().filter(|(id, _)| *id == wanted.id) {
            return Ok(Some(script.clone()));
        }
        let read = self.state.script(self.fleet.id, wanted).await;
        let script = read.map_err(|error| Stop::new(Cause::Lost, error.to_string()))?.map(Arc::new);
        *self.script.lock() = script.clone().map(|script| (wanted.id, script));
        Ok(script)
    }
}
