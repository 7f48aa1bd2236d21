//! A simulated datanode: the real admission and transition rules, over an engine that keeps only each row's key.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use async_trait::async_trait;
use metasrv_catalog::fleet::{ShardCall, ShardReply, ShardRequest};
use metasrv_catalog::job::{ActorStatus, InputState, SourceDescription, SourceQuery, StreamCall};
use metasrv_catalog::region::{
    Admission, EngineKind, Fence, MoveAction, MoveCall, MoveProgress, NodeMarks, RegionAction, RegionCall,
    RegionChange, RegionDone, RegionEffect, RegionEntry, RegionError, RegionErrorKind, RegionOutcome, RegionReport,
    RegionSchema, RegionStep, RegionTarget, StoreMark,
};
use metasrv_ddl::{Datanodes, Heartbeat, Sizes};
use metasrv_kv::testing::Fault;
use metasrv_types::{ColumnId, NodeId, RegionId, Value};
use tokio::time::sleep;

use super::moves::Moves;
use super::streams::{self, Streams};
use super::{Counter, Effect, Journal, Sabotage, State, World};

const ROW_BYTES: u64 = 1 << 20;
const OLDER_COPY: &str = "its file is an older copy";
pub(crate) const ROW_REFUSES: &str = "a row has no value for the new column";

/// Work that a node's engine fails at.
#[derive(Clone, Copy, Debug)]
pub struct Refusal {
    pub effect: Effect,
    /// `None` is every region.
    pub region: Option<RegionId>,
    pub kind: RegionErrorKind,
}

impl Refusal {
    /// A refusal that retrying does not overcome, on every region.
    pub fn of(effect: Effect) -> Self {
        Self { effect, region: None, kind: RegionErrorKind::Failed }
    }
}

pub(crate) struct Node {
    pub(crate) id: NodeId,
    pub(crate) address: String,
    pub(crate) up: bool,
    /// It will never be up again on this storage.
    pub(crate) lost: bool,
    pub(crate) engine: EngineKind,
    pub(crate) runs_jobs: bool,
    pub(crate) runs_steps: bool,
    pub(crate) refusal: Option<Refusal>,
    /// How often its storage was replaced.
    pub(super) instance: u32,
    /// `None` until it has joined.
    pub(crate) admission: Option<Admission>,
    pub(crate) entries: BTreeMap<RegionId, RegionEntry>,
    pub(crate) rows: BTreeMap<RegionId, Vec<i64>>,
    pub(crate) marks: NodeMarks,
    /// How often a process has started, on whichever copy of its storage.
    pub(super) starts: u64,
    /// Its storage was put back, so the leader is right to turn it away. It then exits.
    pub(crate) is_put_back: bool,
    /// The regions whose files are older copies. They take no change until they are mended.
    pub(crate) damaged: BTreeSet<RegionId>,
    pub(crate) streams: Streams,
    pub(crate) moves: Moves,
    /// The call that made each region, of which the network may still have a duplicate.
    creates: BTreeMap<RegionId, RegionCall>,
    /// The highest fence that each region has obeyed. Only the checks read it, and it is never trimmed.
    obeyed: BTreeMap<RegionId, Fence>,
}

impl Node {
    pub(super) fn new(id: NodeId) -> Self {
        let mut marks = NodeMarks::default();
        marks.begin_run(0);
        Self {
            marks,
            starts: 0,
            is_put_back: false,
            damaged: BTreeSet::new(),
            id,
            address: format!("node-{id}"),
            up: true,
            lost: false,
            engine: EngineKind::Other,
            runs_jobs: true,
            runs_steps: true,
            refusal: None,
            instance: 0,
            admission: None,
            entries: BTreeMap::new(),
            rows: BTreeMap::new(),
            streams: Streams::default(),
            moves: Moves::default(),
            creates: BTreeMap::new(),
            obeyed: BTreeMap::new(),
        }
    }

    /// Starts it on empty storage, and returns the rows that it had or was about to insert.
    pub(crate) fn replace(&mut self) -> Vec<i64> {
        let empty = Self { address: self.address.clone(), instance: self.instance + 1, ..Self::new(self.id) };
        let old = std::mem::replace(self, empty);
        let prepared = old.entries.values().filter_map(|entry| entry.state.as_ref()?.prepared.as_ref());
        prepared.flat_map(|prepared| keys_of(&prepared.change)).chain(old.rows.into_values().flatten()).collect()
    }

    pub(crate) fn lose_memory(&mut self) {
        self.streams.lose_memory();
        self.moves.sources.clear();
        self.moves.gatherings.clear();
        self.starts += 1;
        self.marks.begin_run(self.starts);
    }

    pub(crate) fn heartbeat(&self) -> Heartbeat {
        Heartbeat {
            node: self.id,
            address: self.address.clone(),
            engine: self.engine,
            runs_jobs: self.runs_jobs,
            runs_steps: self.runs_steps,
            enforces_checks: true,
            location_template: "memory/{id}".into(),
            cluster_id: self.admission.as_ref().map(|admission| admission.cluster_id.clone()).unwrap_or_default(),
            instance: self.instance.to_string(),
            highest_term: self.admission.as_ref().map_or(0, |admission| admission.floor.term),
            accepted_before: false,
            version: String::new(),
            marks: self.marks.clone(),
        }
    }

    pub(super) fn admission(&mut self) -> Result<&mut Admission, RegionError> {
        self.admission.as_mut().ok_or_else(|| unavailable("the node has not joined yet"))
    }

    pub(super) fn execute(
        &mut self,
        call: &RegionCall,
        journal: &mut Journal,
    ) -> Result<Vec<RegionOutcome>, RegionError> {
        self.admission()?.admit(call)?;
        let admission = self.admission()?.clone();
        self.entries.retain(|_, entry| admission.keeps(entry));
        let outcome = |target: &RegionTarget| RegionOutcome {
            region: target.region,
            result: self.execute_on(&admission, call, target, journal),
        };
        Ok(call.regions.iter().map(outcome).collect())
    }

    fn execute_on(
        &mut self,
        admission: &Admission,
        call: &RegionCall,
        target: &RegionTarget,
        journal: &mut Journal,
    ) -> Result<RegionDone, RegionError> {
        let region = target.region;
        let transition = admission.transition(call, region, self.entries.get(&region))?;
        let concerns = |it: &Refusal| it.effect == effect_of(call) && it.region.is_none_or(|only| only == region);
        if let Some(refusal) = self.refusal.filter(|it| concerns(it) && transition.effect != RegionEffect::None) {
            return Err(RegionError::new(refusal.kind, "the engine refuses"));
        }
        match transition.effect {
            RegionEffect::Mend(_) | RegionEffect::Drop => _ = self.damaged.remove(&region),
            RegionEffect::Prepare { .. } | RegionEffect::Apply { .. } if self.damaged.contains(&region) => {
                return Err(RegionError::new(RegionErrorKind::Failed, OLDER_COPY));
            }
            _ => {}
        }
        let before = self.rows.get(&region).cloned().unwrap_or_default();
        let mut done = RegionDone { rows: before.len() as u64, rows_left: None };
        if let RegionEffect::Prepare { from, change } = &transition.effect {
            if !self.runs_steps && !change.is_single_step() {
                journal.violation(format!("node {} was sent steps that it cannot run", self.id));
            }
            run_steps(before.clone(), from, change, &[], &mut |_, _| {})?;
            // A region with rows takes two slices, unless it only counts them.
            let only_counts = change.serial_fills().next().is_some() && target.first_values.is_empty();
            done.rows_left = Some(done.rows / 2).filter(|_| call.in_slices && done.rows > 0 && !only_counts);
        }
        let obeyed = self.obeyed.entry(region).or_default();
        if call.fence < *obeyed && !matches!(transition.effect, RegionEffect::None | RegionEffect::Drop) {
            let (effect, fence) = (effect_of(call), call.fence);
            journal.violation(format!("a late {effect:?} changed region {region}: fence {fence} after {obeyed}"));
        }
        *obeyed = call.fence.max(*obeyed);
        match &transition.effect {
            RegionEffect::Create(_) => _ = self.creates.insert(region, call.clone()),
            RegionEffect::Drop => {
                self.rows.remove(&region);
                self.moves.writes.remove(&region);
                self.streams.states.retain(|(on, _), _| *on != region);
            }
            RegionEffect::Apply { from, change } => {
                if change.inserted_rows().next().is_some() {
                    self.marks.count_writes();
                }
                let taker = format!("{} on region {region}", call.change_id);
                let mut serve = |column, value| journal.serve(Counter::Column(from.table, column), value, &taker);
                match run_steps(before, from, change, &target.first_values, &mut serve) {
                    Ok(rows) => _ = self.rows.insert(region, rows),
                    Err(error) => journal.violation(format!("region {region} refused a committed change: {error}")),
                }
            }
            _ => {}
        }
        self.entries.insert(region, transition.entry);
        Ok(done)
    }
}

/// The rows after the change. No key is enforced, so that a change applied twice shows. `serve` hears each value of a
/// serial column, which is any `NOT NULL` one after the key.
fn run_steps<'a>(
    mut rows: Vec<i64>,
    mut schema: &'a RegionSchema,
    change: &'a RegionChange,
    first_values: &[i64],
    serve: &mut dyn FnMut(ColumnId, i64),
) -> Result<Vec<i64>, RegionError> {
    let mut first_values = first_values.iter();
    for (position, step) in (0..).zip(&change.steps) {
        match step {
            RegionStep::Alter { schema: next, serial_fills, .. } => {
                let mut added = next.columns.iter().filter(|column| schema.column(column.id).is_none());
                if !rows.is_empty() && added.any(|column| column.not_null && serial_fills.is_empty()) {
                    return Err(RegionError {
                        step: Some(position),
                        ..RegionError::new(RegionErrorKind::BadData, ROW_REFUSES)
                    });
                }
                for (fill, first) in serial_fills.iter().zip(first_values.by_ref()) {
                    (0..rows.len() as i64).for_each(|row| serve(fill.column, first + row * fill.increment));
                }
                schema = next;
            }
            RegionStep::Insert { rows: inserted, .. } => {
                for (column, value) in inserted.iter().flat_map(|row| schema.columns.iter().zip(row)) {
                    match value {
                        Value::Integer(key) if column.id == schema.columns[0].id => rows.push(*key),
                        Value::Integer(value) if column.not_null => serve(column.id, *value),
                        _ => {}
                    }
                }
            }
            RegionStep::Truncate => rows.clear(),
            RegionStep::Update { .. } => {}
        }
    }
    Ok(rows)
}

fn keys_of(change: &RegionChange) -> impl Iterator<Item = i64> {
    change.inserted_rows().filter_map(|row| if let Some(Value::Integer(key)) = row.first() { Some(*key) } else { None })
}

fn effect_of(call: &RegionCall) -> Effect {
    match call.action {
        RegionAction::Create(_) => Effect::Create,
        RegionAction::Drop => Effect::Drop,
        RegionAction::Prepare(_) => Effect::Prepare,
        RegionAction::Apply(_) => Effect::Apply,
        RegionAction::Undo => Effect::Undo,
        RegionAction::Mend(_) => Effect::Mend,
        RegionAction::Move(_) => Effect::Move,
    }
}

fn unavailable(why: &str) -> RegionError {
    RegionError::new(RegionErrorKind::Unavailable, why)
}

pub(super) fn listening<'a>(nodes: &'a mut [Node], address: &str) -> Result<&'a mut Node, RegionError> {
    nodes.iter_mut().find(|node| node.up && node.address == address).ok_or_else(|| unavailable("connection refused"))
}

impl State {
    pub(super) fn deliver(&mut self, address: &str, call: &RegionCall) -> Result<Vec<RegionOutcome>, RegionError> {
        let Self { nodes, journal, sabotage, .. } = self;
        let node = listening(nodes, address)?;
        let answer = node.execute(call, journal);
        if *sabotage == Some(Sabotage::NoTombstones) {
            node.entries.retain(|_, entry| entry.state.is_some());
        }
        let errors = answer.iter().flatten().filter_map(|outcome| outcome.result.as_ref().err());
        let errors: Vec<_> = errors.chain(answer.as_ref().err()).map(|error| error.kind).collect();
        errors.iter().for_each(|kind| journal.count(format!("datanode {kind:?}")));
        let regions: Vec<_> = call.regions.iter().map(|target| target.region.0).collect();
        let (id, effect, RegionCall { fence, change_id, .. }) = (node.id, effect_of(call), call);
        journal.note(format_args!("node {id}: {effect:?} {regions:?} at {fence} for {change_id}, errors {errors:?}"));
        // The worst moment for a duplicate of a create is just after the drop.
        if effect == Effect::Drop && self.weather.datanode_faults > 0 {
            let duplicates: Vec<_> = call.regions.iter().filter_map(|it| node.creates.remove(&it.region)).collect();
            duplicates.iter().for_each(|create| drop(self.deliver(address, create)));
        }
        answer
    }
}

/// One server's way to the datanodes.
pub(super) struct Network {
    pub(super) world: World,
    pub(super) server: usize,
}

impl Network {
    /// A call that was sent arrives even if its sender has given up or died.
    async fn send<T: Send + 'static>(
        &self,
        effect: Option<Effect>,
        deliver: impl Fn(&mut State) -> Result<T, RegionError> + Clone + Send + 'static,
    ) -> Result<T, RegionError> {
        let fault = self.world.lock().datanode_fault(self.server, effect);
        let world = self.world.clone();
        let now = move || deliver(&mut world.lock());
        match fault {
            Fault::None => return now(),
            Fault::LoseReply => drop(now()),
            Fault::Late(delay) => drop(later(delay, now)),
            Fault::DelayRequest(delay) => return later(delay, now).await.expect("a datanode does not panic"),
            Fault::DelayReply(delay) => {
                let reply = now();
                sleep(delay).await;
                return reply;
            }
            Fault::Duplicate => {
                let delay = self.world.lock().delay();
                drop(later(delay, now.clone()));
                return now();
            }
            Fault::HangBefore => std::future::pending().await,
            Fault::HangAfter => {
                drop(now());
                std::future::pending().await
            }
            _ => {}
        }
        Err(unavailable("the connection broke"))
    }
}

fn later<T: Send + 'static>(delay: Duration, act: impl FnOnce() -> T + Send + 'static) -> tokio::task::JoinHandle<T> {
    tokio::spawn(async move {
        sleep(delay).await;
        act()
    })
}

#[async_trait]
impl Datanodes for Network {
    async fn execute(&self, address: &str, call: RegionCall) -> Result<Vec<RegionOutcome>, RegionError> {
        let address = address.to_owned();
        self.send(Some(effect_of(&call)), move |state| state.deliver(&address, &call)).await
    }

    async fn inspect(
        &self,
        address: &str,
        cluster_id: &str,
        id: NodeId,
        regions: Option<&[RegionId]>,
    ) -> Result<Vec<RegionReport>, RegionError> {
        let (address, cluster_id, regions) = (address.to_owned(), cluster_id.to_owned(), regions.map(<[_]>::to_vec));
        let inspect = move |state: &mut State| {
            let node = listening(&mut state.nodes, &address)?;
            node.admission()?.check_identity(&cluster_id, id)?;
            let wanted = node.entries.iter().filter(|(id, _)| regions.as_ref().is_none_or(|only| only.contains(id)));
            let report = |(id, entry): (&RegionId, &RegionEntry)| {
                let damaged = node.damaged.contains(id);
                let drift = Vec::from_iter(damaged.then(|| OLDER_COPY.to_owned()));
                Some(RegionReport { damaged, ..entry.state.as_ref()?.report(*id, drift) })
            };
            Ok(wanted.filter_map(report).collect())
        };
        self.send(None, inspect).await
    }

    async fn exchange_marks(
        &self,
        address: &str,
        cluster_id: &str,
        id: NodeId,
        store: Option<StoreMark>,
    ) -> Result<NodeMarks, RegionError> {
        let (address, cluster_id) = (address.to_owned(), cluster_id.to_owned());
        let exchange = move |state: &mut State| {
            let node = listening(&mut state.nodes, &address)?;
            node.admission()?.check_identity(&cluster_id, id)?;
            node.marks.witness(store);
            Ok(node.marks.clone())
        };
        self.send(None, exchange).await
    }

    async fn stream(&self, address: &str, call: StreamCall) -> Result<Vec<InputState>, RegionError> {
        let address = address.to_owned();
        self.send(Some(Effect::Job), move |state| state.deliver_stream(&address, &call)).await
    }

    async fn move_regions(&self, address: &str, call: MoveCall) -> Result<MoveProgress, RegionError> {
        let (address, effect) = (address.to_owned(), (call.action != MoveAction::Check).then_some(Effect::Move));
        self.send(effect, move |state| state.deliver_move(&address, &call)).await
    }

    async fn measure(&self, address: &str, _: &str, _: NodeId, _: Option<&[RegionId]>) -> Result<Sizes, RegionError> {
        let address = address.to_owned();
        let measure = move |state: &mut State| {
            let rows = &listening(&mut state.nodes, &address)?.rows;
            let regions: BTreeMap<_, _> = rows.iter().map(|(id, rows)| (*id, rows.len() as u64 * ROW_BYTES)).collect();
            Ok(Sizes { total: regions.values().sum(), regions })
        };
        self.send(None, measure).await
    }

    async fn shards(&self, address: &str, call: ShardCall) -> Result<ShardReply, RegionError> {
        let (address, effect) =
            (address.to_owned(), matches!(call.request, ShardRequest::Start { .. }).then_some(Effect::Shard));
        self.send(effect, move |state| state.deliver_to_site(&address, &call)).await
    }

    async fn actors(&self, address: &str, cluster_id: &str, id: NodeId) -> Result<Vec<ActorStatus>, RegionError> {
        let (address, cluster_id) = (address.to_owned(), cluster_id.to_owned());
        let actors = move |state: &mut State| {
            listening(&mut state.nodes, &address)?.admission()?.check_identity(&cluster_id, id)?;
            state.run_actors(id);
            Ok(state.node(id).streams.statuses())
        };
        self.send(None, actors).await
    }

    async fn describe(
        &self,
        address: &str,
        _: &str,
        _: NodeId,
        _: &SourceQuery,
    ) -> Result<SourceDescription, RegionError> {
        let address = address.to_owned();
        self.send(None, move |state| listening(&mut state.nodes, &address).map(|_| streams::source())).await
    }
}
