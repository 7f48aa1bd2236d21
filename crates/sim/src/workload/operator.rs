//! An operator: meddlesome while the faults last, and then methodical.

use std::time::Duration;

use metasrv_ddl::{FindingKind, Leader};
use metasrv_procedure::{Filter, ProcedureId, State};
use metasrv_types::QualifiedName;
use tokio::time::{Instant, sleep, timeout};

use super::{Op, Workload};
use crate::Ask;

const CALL_TIMEOUT: Duration = Duration::from_secs(1);
const HEALING_TIME: Duration = Duration::from_secs(120);
const BY: &str = "operator";

async fn live(leader: &Leader) -> Option<Vec<ProcedureId>> {
    let mut filter = Filter::default();
    filter.live_only = true;
    Some(leader.procedures().list(&filter).await.ok()?.iter().map(|info| info.id).collect())
}

fn poisoned(leader: &Leader) -> Vec<QualifiedName> {
    let poisons = leader.procedures().poisons().unwrap_or_default();
    poisons.iter().map(|poison| poison.key.trim_start_matches("table/").parse().expect("a key names a table")).collect()
}

impl Workload<'_> {
    pub(crate) async fn operator(&self) {
        let max_pause_ms = [100, 400, 2_000][self.draw(3)];
        loop {
            self.idle(max_pause_ms).await;
            let leader = self.any_leader().await;
            if self.draw(4) == 0 {
                self.start_rescue(&leader).await;
            } else if let Some(id) = self.choose(live(&leader).await.unwrap_or_default()) {
                let _ = timeout(CALL_TIMEOUT, self.command(&leader, id)).await;
            }
        }
    }

    async fn command(&self, leader: &Leader, id: ProcedureId) {
        let procedures = leader.procedures();
        let (command, answer) = match self.draw(12) {
            0..3 => {
                let answer = procedures.cancel(id, BY).await;
                self.history.borrow_mut().cancels.extend(answer.iter().map(|answer| (id, *answer)));
                ("cancel", answer.map(drop))
            }
            3 => ("pause", procedures.pause(id, BY).await),
            4..8 => ("resume", procedures.resume(id, BY).await),
            8..10 => ("retry", procedures.retry(id, BY).await),
            _ => ("abandon", procedures.abandon(id, BY, "out of patience").await),
        };
        self.note(format_args!("{command} {id}: {answer:?}"));
    }

    /// Never by force: that leaves behind whatever it leaves, by design.
    async fn start_rescue(&self, leader: &Leader) {
        let table = self.choose(poisoned(leader));
        let ask = match (self.draw(4), table, self.lost_node.get()) {
            (0, _, Some(node)) => Ask::RemoveNodeLosingData(node),
            (1, Some(table), _) => Ask::clear_poison(&table.to_string(), false),
            (_, Some(table), _) => Ask::Repair(table),
            (0, None, _) if self.draw(4) == 0 => Ask::repair("t0"),
            _ => return,
        };
        self.submit(&ask, &self.cluster.new_request_id()).await;
    }

    /// With the faults over, does what the runbooks say. Each step must work.
    pub(crate) async fn heal(&self) -> Result<(), String> {
        self.note(format_args!("healing"));
        if let Some(node) = self.lost_node.get() {
            self.cluster.submit(Ask::RemoveNodeLosingData(node)).await;
            self.resume_all().await?;
            let lost_rows = self.cluster.replace_node(node).await;
            self.history.borrow_mut().lost_rows = lost_rows;
        }
        self.resume_all().await?;
        while let Some(table) = self.choose(poisoned(&self.cluster.leader().await)) {
            let is_host = self.cluster.catalog().await.logical_table_count(&table) > 0;
            let mut others = poisoned(&self.cluster.leader().await);
            others.retain(|other| *other != table);
            let (ask, request_id) = match self.draw(4) {
                0 if !is_host => self.prepare(table.database.clone(), vec![Op::DropTable(table)]),
                _ => (Ask::Repair(table), self.cluster.new_request_id()),
            };
            // A drop that would cascade to another poisoned table says to repair that one first.
            let is_advice = |failure: &str| {
                !matches!(ask, Ask::Repair(_))
                    && others.iter().any(|it| failure.contains(&format!("metasrv repair {it}")))
            };
            self.rescue(&ask, &request_id)
                .await
                .or_else(|failure| if is_advice(&failure) { Ok(()) } else { Err(failure) })?;
        }
        let findings = self.cluster.ask(async |leader| leader.verify().await).await.map_err(|it| it.to_string())?;
        let catalog = self.cluster.catalog().await;
        for finding in findings {
            // A drop goes on past a region that refuses it, with a warning to repair the table.
            let is_dropped = |name: &QualifiedName| catalog.table(name).is_some_and(|table| table.dropped.is_some());
            let is_lost = finding.kind == FindingKind::Missing && Some(finding.node) == self.lost_node.get();
            let table = finding
                .table
                .clone()
                .filter(|name| is_lost || is_dropped(name))
                .ok_or(format!("verify finds {finding}"))?;
            self.rescue(&Ask::Repair(table), &self.cluster.new_request_id()).await?;
        }
        self.cluster.until_jobs_run().await;
        self.resume_all().await
    }

    async fn rescue(&self, ask: &Ask, request_id: &str) -> Result<(), String> {
        let id = self.submit(ask, request_id).await.ok_or_else(|| format!("{ask:?} was refused"))?;
        self.resume_all().await?;
        let info = self.cluster.get(id).await;
        match info.state {
            State::Done => Ok(()),
            state => Err(format!("after healing, {} ended {state}: {:?}", info.summary, info.error)),
        }
    }

    pub(crate) async fn resume_all(&self) -> Result<(), String> {
        let deadline = Instant::now() + HEALING_TIME;
        loop {
            let leader = self.cluster.leader().await;
            let Some(ids) = live(&leader).await else { continue };
            let Some(oldest) = ids.last() else { return Ok(()) };
            if Instant::now() > deadline {
                return Err(format!("a procedure never ends: {:?}", self.cluster.get(*oldest).await));
            }
            for id in ids {
                let _ = leader.procedures().resume(id, BY).await;
            }
            sleep(Duration::from_millis(250)).await;
        }
    }
}
