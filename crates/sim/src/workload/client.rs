//! Applications: they submit DDL and resend it, take sequence values, and follow the catalog.

use std::time::Duration;

use metasrv_catalog::{Catalog, Edit, Object};
use metasrv_ddl::{CatalogUpdate, Error, Leader};
use metasrv_procedure::ProcedureId;
use metasrv_types::DEFAULT_DATABASE;
use tokio::time::timeout;

use super::{Op, Workload};
use crate::world::Counter;
use crate::{Ask, Model, Sabotage};

const CALL_TIMEOUT: Duration = Duration::from_secs(2);

impl Workload<'_> {
    pub(crate) async fn furnish(&self) {
        let furniture = self.generator.borrow().furniture();
        for op in furniture {
            let (ask, request_id) = self.prepare(DEFAULT_DATABASE.into(), vec![op]);
            self.await_result(self.submit(&ask, &request_id).await).await;
        }
    }

    pub(crate) async fn client(&self, requests: usize) {
        for _ in 0..requests {
            let seen = self.any_leader().await.read(|catalog, _| Model::observe(catalog, &[]));
            let (database, ops) = self.generator.borrow_mut().request(seen.unwrap_or_default());
            let (ask, request_id) = self.prepare(database, ops);
            let mut id = self.submit(&ask, &request_id).await;
            if self.draw(2) == 0 {
                self.await_result(id).await;
                self.idle(200).await;
            }
            if self.draw(8) == 0 {
                id = self.submit(&ask, &request_id).await;
                self.await_result(id).await;
            }
        }
    }

    pub(super) fn prepare(&self, database: String, ops: Vec<Op>) -> (Ask, String) {
        let text = ops.iter().map(Op::to_string).collect::<Vec<_>>().join(";\n");
        let request_id = self.cluster.new_request_id();
        self.history.borrow_mut().requests.insert(request_id.clone(), ops);
        (Ask::Sql { database, text }, request_id)
    }

    /// Resends until it is answered. `None` if it was refused with no procedure.
    pub(super) async fn submit(&self, ask: &Ask, request_id: &str) -> Option<ProcedureId> {
        self.note(format_args!("{request_id}: {ask:?}"));
        let send = async || match timeout(CALL_TIMEOUT, ask.send(&self.any_leader().await, request_id)).await {
            Err(_) | Ok(Err(Error::TermEnded)) => None,
            Ok(answer) => Some(answer),
        };
        let answer = self.cluster.until("an answer", send).await;
        self.note(format_args!("{request_id} is answered: {answer:?}"));
        match &answer {
            Ok(id) => self.history.borrow_mut().acknowledged.push((request_id.into(), *id)),
            Err(Error::Problems { .. }) => {}
            Err(error) if error.to_string().contains("a rebalance is under way") => {}
            Err(error) => self.cluster.world.lock().journal.violation(format!("{request_id} was refused: {error}")),
        }
        answer.ok()
    }

    async fn await_result(&self, id: Option<ProcedureId>) {
        let Some(id) = id else { return };
        if let Ok(Ok(info)) = timeout(CALL_TIMEOUT, self.any_leader().await.procedures().wait(id)).await {
            self.history.borrow_mut().results.push((id, info.state));
        }
    }

    pub(crate) async fn take_sequence_values(&self) {
        loop {
            self.idle(800).await;
            let leader = self.any_leader().await;
            let sequence = |object: &Object| if let Object::Sequence(it) = object { Some(it.clone()) } else { None };
            let sequences = leader.read(|catalog, _| catalog.objects().filter_map(sequence).collect());
            let Some(sequence) = self.choose(sequences.unwrap_or_default()) else { continue };
            let counter =
                sequence.owner.map_or(Counter::Sequence(sequence.id), |it| Counter::Column(it.table, it.column));
            if let Ok(Ok(values)) = timeout(CALL_TIMEOUT, leader.reserve_values(&sequence.name, 2)).await {
                let (taker, journal) = (self.cluster.new_request_id(), &mut self.cluster.world.lock().journal);
                journal.count("values reserved");
                values.into_iter().for_each(|value| journal.serve(counter, value, &taker));
            }
        }
    }

    /// Asks any server that believes that it leads. It must show every change that any server had shown before.
    pub(crate) async fn read_revisions(&self) {
        loop {
            self.idle(100).await;
            let shown = |leader: &Leader| leader.read(|_, revision| revision).ok();
            let newest = self.cluster.world.lock().claimants().filter_map(|(_, leader)| shown(leader)).max();
            let leader = self.any_leader().await;
            let Some(read) = shown(&leader) else { continue };
            let asks = self.cluster.world.lock().sabotage != Some(Sabotage::NoConfirmation);
            if asks && !matches!(timeout(CALL_TIMEOUT, leader.term().confirm()).await, Ok(Ok(()))) {
                continue;
            }
            if Some(read) < newest {
                self.cluster
                    .world
                    .lock()
                    .journal
                    .violation(format!("a stale read gave revision {read} after {newest:?}"));
            }
        }
    }

    /// It sometimes hangs up and stays away, so that it must catch up from the stored log.
    pub(crate) async fn watch_catalog(&self) {
        loop {
            let revision = self.history.borrow().watched.1;
            let Ok(mut watch) = self.cluster.leader().await.watch_catalog(revision) else { continue };
            while let Ok(update) = watch.next().await {
                self.follow(update);
                if self.draw(8) == 0 {
                    break;
                }
            }
            self.idle(1_000).await;
        }
    }

    fn follow(&self, update: CatalogUpdate) {
        let (catalog, position) = &mut self.history.borrow_mut().watched;
        let (revision, follows) = match update {
            CatalogUpdate::Snapshot { revision, objects } => {
                *catalog = Catalog::default();
                objects.into_iter().for_each(|object| catalog.apply(&Edit::Put(object)));
                (revision, position.is_none())
            }
            CatalogUpdate::Change { revision, edits } => {
                edits.iter().for_each(|edit| catalog.apply(edit));
                (revision, *position == Some(revision - 1))
            }
        };
        if !follows {
            let gap = format!("a catalog watcher at revision {position:?} was taken to {revision} with a gap");
            self.cluster.world.lock().journal.violation(gap);
        }
        *position = Some(revision);
    }
}
