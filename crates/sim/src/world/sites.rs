//! A simulated PostgreSQL database of a fleet. A statement's effect is that its last word is appended to a list, so that
//! one which runs twice shows.

use std::collections::BTreeMap;
use std::time::Duration;

use metasrv_catalog::fleet::{
    Activity, Cause, Depth, Mode, Order, SchemaObject, ShardCall, ShardRecord, ShardReply, ShardReport, ShardRequest,
    ShardRun, SiteReport, Stop, Survey, Ticket, Work, change_id,
};
use metasrv_catalog::region::RegionError;
use metasrv_types::NodeId;
use tokio::time::Instant;

use super::datanode::listening;
use super::{Sabotage, State};

/// As a datanode's.
const LEADER_SILENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Default)]
pub(crate) struct Site {
    pub(crate) is_down: bool,
    pub(crate) can_prepare: bool,
    /// The application holds a lock.
    pub(crate) is_locked: bool,
    /// Its rows refuse every statement.
    pub(crate) refuses: bool,
    pub(crate) shards: BTreeMap<String, Shard>,
    pub(crate) staged: Option<Staged>,
    ticket: Ticket,
    entries: BTreeMap<u64, String>,
    /// Each node's last order: the run of the node that took it, when it was last asked about, and its answer.
    orders: BTreeMap<NodeId, (Ticket, u64, Instant, ShardReply)>,
}

#[derive(Clone, Default)]
pub(crate) struct Shard {
    record: Option<ShardRecord>,
    pub(crate) effects: Vec<String>,
}

#[derive(Clone)]
pub(crate) struct Staged {
    work: Work,
    /// The node whose session holds it, unless it is prepared.
    session: Option<NodeId>,
}

fn stop(cause: Cause, message: &str) -> ShardReply {
    ShardReply::Stopped(Stop::new(cause, message))
}

fn effects(work: &Work) -> impl Iterator<Item = String> {
    let statements = work.parts.iter().flat_map(|part| &part.statements).filter(|it| !it.text.starts_with("DO "));
    statements.filter_map(|statement| statement.text.split(' ').find(|word| word.starts_with('m')).map(str::to_owned))
}

impl State {
    pub(super) fn deliver_to_site(&mut self, address: &str, call: &ShardCall) -> Result<ShardReply, RegionError> {
        let node = listening(&mut self.nodes, address)?;
        node.admission()?.check_identity(&call.cluster_id, call.node)?;
        let (id, run, is_slow) = (node.id, node.starts, self.chance(200));
        let site = self.sites.get_mut(&call.connection.url).expect("the site exists");
        let runs: BTreeMap<_, _> = self.nodes.iter().map(|node| (node.id, node.starts)).collect();
        site.orders.retain(|node, (_, run, asked, _)| runs[node] == *run && asked.elapsed() < LEADER_SILENCE);
        site.staged.take_if(|staged| staged.session.is_some_and(|node| !site.orders.contains_key(&node)));
        let ticket = match &call.request {
            _ if site.is_down => return Ok(stop(Cause::Unreachable, "connection refused")),
            ShardRequest::Survey(survey) => return Ok(ShardReply::Report(site.survey(survey))),
            ShardRequest::Start { ticket, order, .. } => {
                let is_fenced = self.sabotage != Some(Sabotage::NoSiteFence);
                if !is_fenced || site.orders.get(&id).is_none_or(|(last, ..)| last < ticket) {
                    let is_late = *ticket < site.ticket;
                    let reply = match is_fenced && is_late {
                        true => stop(Cause::Fenced(site.ticket.fence.term), "a later order has reached it"),
                        false => site.obey(id, *ticket, order),
                    };
                    self.journal.note(format_args!("{}: {ticket:?} {}: {reply:?}", call.connection.url, brief(order)));
                    if is_late && matches!(&reply, ShardReply::Done(runs) if !runs.is_empty()) {
                        self.journal.violation(format!("a late order ran on {}", call.connection.url));
                    }
                    site.orders.insert(id, (*ticket, run, Instant::now(), reply));
                }
                ticket
            }
            ShardRequest::Poll(ticket) => ticket,
        };
        let Some((_, _, asked, reply)) = site.orders.get_mut(&id).filter(|(last, ..)| last == ticket) else {
            return Ok(stop(Cause::Lost, "the order was given up"));
        };
        *asked = Instant::now();
        Ok(if is_slow { ShardReply::Running(Activity::default()) } else { reply.clone() })
    }
}

fn brief(order: &Order) -> String {
    match order {
        Order::Run(work) => {
            format!("{:?} {:?} {}..{} {:?}", work.mode, work.schemas, work.from, work.to, Vec::from_iter(effects(work)))
        }
        other => format!("{other:?}"),
    }
}

impl Shard {
    fn undo_begun(&mut self, kept: &[String]) {
        if self.record.as_mut().is_some_and(|it| it.begun.take_if(|begun| !kept.contains(begun)).is_some()) {
            self.effects.pop();
        }
    }
}

impl Site {
    pub(crate) fn crash(&mut self) {
        self.staged.take_if(|staged| staged.session.is_some());
    }

    pub(crate) fn put_back(&mut self, copy: Self) {
        *self = Self { orders: std::mem::take(&mut self.orders), ..copy };
        self.crash();
    }

    pub(crate) fn has_leftovers(&self) -> bool {
        let is_begun = |shard: &Shard| shard.record.as_ref().is_some_and(|record| record.begun.is_some());
        self.staged.as_ref().is_some_and(|staged| staged.session.is_none()) || self.shards.values().any(is_begun)
    }

    fn survey(&self, survey: &Survey) -> SiteReport {
        let prepared =
            self.staged.iter().filter(|it| it.session.is_none()).map(|it| change_id(&it.work.procedure, it.work.to));
        let prepared: Vec<_> = prepared.collect();
        let report = |(schema, depth): &(String, Depth)| {
            let Shard { record, effects } = self.shards.get(schema).cloned().unwrap_or_default();
            let stamp = (*depth != Depth::Record).then(|| effects.join(" "));
            let is_read = matches!(depth, Depth::Digest { unless } if *unless != stamp) || *depth == Depth::Objects;
            let digest = stamp.clone().filter(|_| is_read && prepared.is_empty());
            let object = |name| SchemaObject { name, parent: None, definition: String::new(), rank: 0 };
            let objects = digest.as_ref().map(|_| effects.into_iter().map(object).collect());
            ShardReport { record, stamp, digest, objects }
        };
        let entries =
            survey.entries_from.into_iter().flat_map(|from| self.entries.range(from..)).map(|(_, it)| it.clone());
        let (shards, entries) = (survey.shards.iter().map(report).collect(), entries.collect());
        SiteReport { can_prepare: self.can_prepare, prepared, shards, entries, ..SiteReport::default() }
    }

    fn obey(&mut self, node: NodeId, ticket: Ticket, order: &Order) -> ShardReply {
        self.ticket = ticket;
        // Another node's session is ended, and so its open transaction is lost.
        let staged = self.staged.take().filter(|staged| staged.session.is_none_or(|own| own == node));
        match order {
            Order::Run(work) => return self.run(node, work),
            Order::Record { schema, record, .. } => {
                self.shards.entry(schema.clone()).or_default().record = record.clone()
            }
            Order::Settle { commit } => {
                if let Some(Staged { work, .. }) =
                    staged.filter(|it| commit.contains(&change_id(&it.work.procedure, it.work.to)))
                {
                    work.schemas.iter().for_each(|schema| self.commit(&work, schema));
                }
                self.shards.values_mut().for_each(|shard| shard.undo_begun(commit));
            }
        }
        ShardReply::Done(Vec::new())
    }

    fn run(&mut self, node: NodeId, work: &Work) -> ShardReply {
        let (mut lacking, is_applied) = (Vec::new(), matches!(work.mode, Mode::Apply { .. }));
        for schema in &work.schemas {
            match self.shards.get(schema).and_then(|shard| shard.record.as_ref()) {
                Some(record) if record.position == work.from => lacking.push(schema.clone()),
                Some(record) if is_applied && record.position >= work.to => {}
                Some(record) if record.position == work.to && record.procedure == work.procedure => {}
                _ => return stop(Cause::Lost, "it is elsewhere"),
            }
        }
        let (change, undoes) = (change_id(&work.procedure, work.to), work.mode != Mode::Rehearse);
        for (_, shard) in self.shards.iter_mut().filter(|(schema, _)| undoes && lacking.contains(schema)) {
            shard.undo_begun(std::slice::from_ref(&change));
        }
        if effects(work).next().is_some() && !lacking.is_empty() && (self.refuses || self.is_locked) {
            return if self.refuses { stop(Cause::Failed, "a row refuses") } else { stop(Cause::Blocked, "pid 1") };
        }
        let runs = lacking.iter().map(|schema| ShardRun { schema: schema.clone(), ..ShardRun::default() }).collect();
        match work.mode {
            Mode::Rehearse => {}
            Mode::Apply { .. } => lacking.iter().for_each(|schema| self.commit(work, schema)),
            Mode::Stage { .. } if work.parts[0].lone().is_some() => {
                for shard in
                    self.shards.iter_mut().filter(|(schema, _)| lacking.contains(schema)).map(|(_, shard)| shard)
                {
                    let begun = &mut shard.record.as_mut().expect("it has a record").begun;
                    if begun.replace(change_id(&work.procedure, work.to)).is_none() {
                        shard.effects.extend(effects(work));
                    }
                }
            }
            Mode::Stage { prepares } => {
                let work = Work { schemas: lacking, ..work.clone() };
                self.staged = Some(Staged { work, session: (!prepares).then_some(node) });
            }
        }
        ShardReply::Done(runs)
    }

    fn commit(&mut self, work: &Work, schema: &str) {
        let Some(Shard { record: Some(record), effects: list }) = self.shards.get_mut(schema) else { return };
        if record.begun.take().is_none() {
            list.extend(effects(work));
        }
        (record.position, record.procedure) = (work.to, work.procedure.clone());
        self.entries.insert(work.entry.0, work.entry.1.clone());
    }
}
