//! One seed on a fleet: changes under the same faults as any other seed's, on sites that also crash, are restored, hold
//! locks and refuse. Once it is healed, each statement has run on every shard once, or on none.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::time::Duration;

use futures::future::{join, join3};
use metasrv_ddl::Manner;
use metasrv_procedure::{Cancellation, ProcedureId, State};
use tokio::time::timeout;

use crate::simulation::{calm, report};
use crate::workload::Workload;
use crate::world::{Site, Weather};
use crate::{Ask, Cluster, Report, Sabotage, Setup};

pub(crate) const FLEET: &str = "app";
const CHANGES_PER_CLIENT: usize = 4;
const PATIENCE: Duration = Duration::from_secs(8);
const BY: &str = "operator";

struct Run<'a> {
    cluster: &'a Cluster,
    workload: Workload<'a>,
    /// Each procedure, with the effects of its statements.
    submitted: RefCell<Vec<(ProcedureId, Vec<String>)>>,
    undone: RefCell<BTreeSet<ProcedureId>>,
}

pub async fn simulate_fleet(seed: u64, sabotage: Option<Sabotage>, traced: bool) -> Report {
    let cluster = Cluster::start_with(Setup { seed, sabotage, traced, ..Setup::default() }).await;
    let run = Run {
        cluster: &cluster,
        workload: Workload::new(&cluster),
        submitted: RefCell::default(),
        undone: RefCell::default(),
    };
    run.furnish().await;
    let weather = Weather::random(&mut cluster.world.lock().random);
    cluster.world.lock().weather = weather;
    tokio::select! {
        biased;
        _ = join(run.client("a"), run.client("b")) => {}
        _ = join3(run.workload.nemesis(), run.strike_sites(), run.operate()) => {}
    }
    for site in cluster.world.lock().sites.values_mut() {
        (site.is_down, site.is_locked, site.refuses) = (false, false, false);
    }
    calm(&cluster, &run.workload).await;
    report(&cluster, run.check().await)
}

impl Run<'_> {
    /// Two whole databases, and two schemas of a third.
    async fn furnish(&self) {
        self.cluster.done("CREATE DATABASE app WITH (fleet = true)").await;
        for (index, (site, schema)) in
            [(1, None), (2, None), (3, Some("one")), (3, Some("two"))].into_iter().enumerate()
        {
            let (url, can_prepare) = (format!("postgres://app@site{site}/app"), self.workload.draw(2) == 0);
            self.cluster.world.lock().sites.entry(url.clone()).or_default().can_prepare = can_prepare;
            self.cluster.done(Ask::AddShard { name: format!("s{index}"), url, schema: schema.map(Into::into) }).await;
        }
    }

    async fn client(&self, name: &str) {
        for number in 0..CHANGES_PER_CLIENT {
            self.workload.idle(800).await;
            let [one, two] = [1, 2].map(|part| format!("m{name}{number}{part}"));
            let text = match self.workload.draw(6) {
                0 => format!("UPDATE {one}; COMMIT; UPDATE {two}"),
                1 => format!("CREATE INDEX CONCURRENTLY {one} ON t (a); UPDATE {two}"),
                2 => format!("VACUUM {one}; UPDATE {two}"),
                _ => format!("UPDATE {one}; UPDATE {two}"),
            };
            let canary = Some("s2".to_owned()).filter(|_| self.workload.draw(2) == 0);
            let manner = if self.workload.draw(4) == 0 { Manner::Rolling { canary, wave: 2 } } else { Manner::Atomic };
            let id = self.cluster.submit(Ask::OnFleet(text, manner)).await;
            self.submitted.borrow_mut().push((id, vec![one, two]));
            let _ = timeout(PATIENCE, self.cluster.wait(id)).await;
        }
    }

    async fn strike_sites(&self) {
        let (max_pause_ms, mut copy) = ([100, 1_000, 4_000][self.workload.draw(3)], None::<(usize, Site)>);
        loop {
            self.workload.idle(max_pause_ms).await;
            let (index, trouble) = (self.workload.draw(3), self.workload.draw(12));
            let state = &mut *self.cluster.world.lock();
            let site = state.sites.values_mut().nth(index).expect("there are three");
            (site.is_down, site.is_locked, site.refuses) = (trouble == 0, trouble == 1, trouble == 2);
            match trouble {
                0 | 3 | 4 => site.crash(),
                5 => match copy.take_if(|(of, _)| *of == index) {
                    Some((_, copy)) => site.put_back(copy),
                    None => copy = Some((index, site.clone())),
                },
                _ => {}
            }
            state.journal.note(format_args!("site {}: trouble {trouble}", index + 1));
        }
    }

    async fn operate(&self) {
        loop {
            self.workload.idle(600).await;
            let leader = self.workload.any_leader().await;
            let Some(id) =
                leader.procedures().locks().ok().and_then(|locks| Some(locks.iter().find(|it| it.held)?.procedure_id))
            else {
                if self.workload.draw(3) == 0 {
                    let _ = timeout(PATIENCE, Ask::RepairFleet.send(&leader, &self.cluster.new_request_id())).await;
                }
                continue;
            };
            let command = async {
                match self.workload.draw(10) {
                    0 if leader.procedures().cancel(id, BY).await.ok()? == Cancellation::WillUndo => {
                        _ = self.undone.borrow_mut().insert(id)
                    }
                    1 => leader.procedures().pause(id, BY).await.ok()?,
                    2 if self.workload.draw(3) == 0 => leader.procedures().abandon(id, BY, "it is stuck").await.ok()?,
                    _ => leader.procedures().resume(id, BY).await.ok()?,
                }
                Some(())
            };
            let _ = timeout(PATIENCE, command).await;
        }
    }

    async fn check(&self) -> Result<(), String> {
        self.workload.resume_all().await?;
        let repair = self.cluster.run(Ask::RepairFleet).await;
        if repair.state != State::Done {
            return Err(format!("after healing, the repair ended {}: {:?}", repair.state, repair.error));
        }
        let (leader, sites) = (self.cluster.fail_over().await, self.cluster.world.lock().sites.clone());
        let lists: BTreeSet<_> =
            sites.values().flat_map(|site| site.shards.values()).map(|shard| &shard.effects).collect();
        let effects =
            lists.first().filter(|first| lists.len() == 1 && BTreeSet::from_iter(first.iter()).len() == first.len());
        let effects = effects.ok_or_else(|| format!("the shards differ, or have run a statement twice: {lists:?}"))?;
        let differences = leader.verify_fleet(FLEET).await.map_err(|error| error.to_string())?;
        if sites.values().any(Site::has_leftovers) || !differences.is_empty() {
            return Err(format!("something is left behind: {differences:?}"));
        }
        for (id, own) in self.submitted.take() {
            let (info, present) = (self.cluster.get(id).await, own.iter().filter(|it| effects.contains(it)).count());
            self.cluster.world.lock().journal.count(format!("FleetChange {}", info.state));
            let is_undone = info.state.is_undone() || self.undone.borrow().contains(&id);
            if (is_undone && present > 0) || (info.state == State::Done && present < own.len()) {
                return Err(format!("{id} ended {}, and the shards have {present} of {own:?}", info.state));
            }
        }
        Ok(())
    }
}
