//! Where each shard stands: by its record against the log, and by its schema against what the last change left.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::StreamExt;
use metasrv_catalog::fleet::{
    Cause, Depth, SchemaObject, ShardRecord, ShardReply, ShardReport, ShardRequest, SiteReport, Stop, Survey, fleet_key,
};
use metasrv_procedure::{Context, StepError};

use super::{Halted, Site, command, key};
use crate::common::shell_word;
use crate::datanodes::ask_about_site;
use crate::limits::{CONCURRENT_CALLS, SURVEY_SHARDS};
use crate::migration::{Direction, Entry};
use crate::state::{Fleet, FleetStatus, Seen, Shard, ShardStatus, Standing, TermState};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Thoroughness {
    Records,
    /// Just after a change. Reads the schema of the first shard of each site, and takes the others to be right.
    Sampling,
    /// Reads the schemas whose stamps have changed.
    Changed,
    Full,
}

pub(crate) struct Sighting {
    pub shard: Arc<Shard>,
    pub record: ShardRecord,
    pub standing: Standing,
    pub digest: Option<String>,
    /// What a drifted shard's digest should be.
    pub expected: Option<String>,
    is_fresh: bool,
}

#[derive(Default)]
pub(crate) struct Look {
    /// In the fleet's order.
    pub shards: Vec<Sighting>,
    /// The changes that some site has prepared or begun.
    pub unended: BTreeSet<String>,
    /// The shards whose sites have prepared transactions turned on.
    pub preparing: BTreeSet<u64>,
}

pub(super) async fn survey(
    state: &TermState,
    fleet: &Fleet,
    site: &Site,
    survey: Survey,
) -> Result<SiteReport, Halted> {
    let (count, survey) = (survey.shards.len(), Arc::new(survey));
    match ask_about_site(state, fleet.id, site.connection(), || ShardRequest::Survey(survey.clone())).await {
        Ok((_, ShardReply::Report(report))) if report.shards.len() == count => Ok(report),
        Ok((node, _)) => Err(site.halted(Stop::new(Cause::Lost, format!("node {node} answered amiss")))),
        Err(stop) => Err(site.halted(stop)),
    }
}

/// One shard's digest and objects.
pub(super) async fn read_schema(
    state: &TermState,
    fleet: &Fleet,
    shard: &Arc<Shard>,
) -> Result<(String, Vec<SchemaObject>), Halted> {
    let (site, shards) = (Site(vec![shard.clone()]), vec![(shard.schema.clone(), Depth::Objects)]);
    let ShardReport { stamp, digest, objects, .. } =
        survey(state, fleet, &site, Survey { shards, ..Survey::default() }).await?.shards.remove(0);
    state.fleets.seen.lock().extend(stamp.map(|stamp| (shard.id, Seen { stamp, digest: digest.clone() })));
    digest.zip(objects).ok_or_else(|| site.halted(Stop::new(Cause::Lost, "a prepared transaction holds its schema")))
}

pub(crate) async fn look(state: &TermState, fleet: &Fleet, thoroughness: Thoroughness) -> Look {
    let mut look = glance(state, fleet, thoroughness).await;
    // With no digest on record, a shard whose schema has changed can only be compared with all the others.
    let is_unsure = |it: &Sighting| it.is_fresh && fleet.log.digest_at(it.record.position).is_none();
    let is_unread = |it: &Sighting| it.standing == Standing::Current && it.digest.is_none();
    if thoroughness == Thoroughness::Changed && look.shards.iter().any(is_unsure) && look.shards.iter().any(is_unread) {
        look = glance(state, fleet, Thoroughness::Full).await;
    }
    let mut votes = BTreeMap::<_, BTreeMap<_, usize>>::new();
    for sighting in &look.shards {
        if let Some(digest) = &sighting.digest {
            *votes.entry(sighting.record.position).or_default().entry(digest.clone()).or_default() += 1;
        }
    }
    let mut expected = BTreeMap::new();
    for Sighting { record, digest, .. } in &look.shards {
        let Some((digest, votes)) = digest.as_ref().zip(votes.get(&record.position)) else { continue };
        let usual = Some(digest).filter(|digest| votes.get(*digest) == votes.values().max());
        if let Some(digest) = fleet.log.digest_at(record.position).or(usual) {
            expected.entry(record.position).or_insert_with(|| digest.clone());
        }
    }
    for sighting in look.shards.iter_mut().filter(|it| matches!(it.standing, Standing::Current | Standing::Behind)) {
        let expected = expected.get(&sighting.record.position);
        if sighting.digest.is_some() && sighting.digest.as_ref() != expected {
            (sighting.standing, sighting.expected) = (Standing::Drifted, expected.cloned());
        }
    }
    look
}

async fn glance(state: &TermState, fleet: &Fleet, thoroughness: Thoroughness) -> Look {
    let sites = Site::all(&fleet.shards).into_iter();
    let sites: Vec<_> =
        sites.flat_map(|site| Vec::from_iter(site.0.chunks(SURVEY_SHARDS).map(|it| Site(it.into())))).collect();
    let depth = |(index, shard): (usize, &Arc<Shard>)| {
        let depth = match thoroughness {
            Thoroughness::Records => Depth::Record,
            Thoroughness::Sampling if index == 0 => Depth::Digest { unless: None },
            Thoroughness::Sampling => Depth::Stamp,
            Thoroughness::Changed => {
                Depth::Digest { unless: state.fleets.seen.lock().get(&shard.id).map(|it| it.stamp.clone()) }
            }
            Thoroughness::Full => Depth::Digest { unless: None },
        };
        (shard.schema.clone(), depth)
    };
    let ask = |site: &Site| Survey { shards: site.0.iter().enumerate().map(depth).collect(), ..Survey::default() };
    let surveys: Vec<_> = sites.iter().map(|site| survey(state, fleet, site, ask(site))).collect();
    let reports: Vec<_> = futures::stream::iter(surveys).buffered(CONCURRENT_CALLS).collect().await;

    let (mut look, own_key) = (Look::default(), fleet_key(&state.cluster_id, fleet.id));
    for (site, report) in sites.into_iter().zip(reports) {
        let (report, silence) = match report {
            Ok(report) => (report, None),
            Err(halted) => (SiteReport::default(), Some(Standing::Unreachable(halted.stop.message))),
        };
        let reports = report.shards.into_iter().chain(std::iter::repeat_with(ShardReport::default));
        for (shard, ShardReport { record, stamp, digest, .. }) in site.0.into_iter().zip(reports) {
            let record = record.filter(|record| record.fleet == own_key && record.name == shard.name);
            let is_settled = report.prepared.is_empty() && record.as_ref().is_some_and(|record| record.begun.is_none());
            let standing = silence.clone().unwrap_or_else(|| by_record(fleet, record.as_ref(), is_settled));
            let is_fresh = digest.is_some();
            let digest =
                stamp.filter(|_| is_settled).and_then(|stamp| remember(state, &shard, stamp, digest, thoroughness));
            let record = record.unwrap_or_default();
            look.unended.extend(record.begun.clone());
            look.preparing.extend(report.can_prepare.then_some(shard.id));
            look.shards.push(Sighting { shard, record, standing, digest, expected: None, is_fresh });
        }
        look.unended.extend(report.prepared);
    }
    look.shards.sort_by_key(|sighting| sighting.shard.id);
    look
}

fn by_record(fleet: &Fleet, record: Option<&ShardRecord>, is_settled: bool) -> Standing {
    let Some(ShardRecord { position, procedure, .. }) = record else { return Standing::Unknown };
    if *position > 0 && fleet.log.at(*position).is_none_or(|entry| entry.procedure.to_string() != *procedure) {
        Standing::Ahead
    } else if *position < fleet.log.head() || !is_settled {
        Standing::Behind
    } else {
        Standing::Current
    }
}

/// Returns the shard's digest, if that is known.
fn remember(
    state: &TermState,
    shard: &Shard,
    stamp: String,
    digest: Option<String>,
    thoroughness: Thoroughness,
) -> Option<String> {
    let mut seen = state.fleets.seen.lock();
    let known = seen.get(&shard.id).filter(|seen| seen.stamp == stamp).and_then(|seen| seen.digest.clone());
    let digest = digest.or(known);
    if digest.is_some() || thoroughness != Thoroughness::Changed {
        seen.insert(shard.id, Seen { stamp, digest: digest.clone() });
    }
    digest
}

impl Look {
    pub fn first(&self, wanted: impl Fn(&Standing) -> bool) -> Option<&Sighting> {
        self.shards.iter().find(|sighting| wanted(&sighting.standing))
    }

    /// The step waits for a shard that is out of reach.
    pub(super) fn require_reachable(&self, fleet: &Fleet) -> Result<(), StepError> {
        match self.first(|standing| matches!(standing, Standing::Unreachable(_))) {
            Some(sighting) => Err(StepError::unreachable(key(&fleet.name), sighting.complaint(fleet))),
            None => Ok(()),
        }
    }

    /// Refuses a fleet with a shard that the log does not explain.
    pub(super) fn require_known(&self, fleet: &Fleet) -> Result<(), StepError> {
        let stranger = self.first(|standing| matches!(standing, Standing::Ahead | Standing::Unknown));
        stranger.map_or(Ok(()), |sighting| Err(StepError::refused(sighting.complaint(fleet))))
    }

    /// The shards that the log can bring forward, each with its position.
    pub(super) fn lagging(&self, fleet: &Fleet) -> Vec<(Arc<Shard>, u64)> {
        let lags = |it: &&Sighting| {
            matches!(it.standing, Standing::Behind | Standing::Drifted) && it.record.position < fleet.log.head()
        };
        self.shards.iter().filter(lags).map(|it| (it.shard.clone(), it.record.position)).collect()
    }

    pub fn status(&self, state: &TermState, fleet: &Fleet) -> FleetStatus {
        let mut versions = fleet.log.migrations();
        versions.retain(|info| info.migration.direction != Direction::Repeat);
        let status = |sighting: &Sighting| {
            let Sighting { shard, record, standing, .. } = sighting;
            let position =
                (!matches!(standing, Standing::Unknown | Standing::Unreachable(_))).then_some(record.position);
            ShardStatus {
                name: shard.name.clone(),
                url: shard.connection.url.clone(),
                schema: Some(shard.schema.clone()).filter(|schema| !schema.is_empty()),
                standing: standing.clone(),
                position,
                version: position
                    .and_then(|at| versions.iter().rfind(|info| info.is_at(at)))
                    .map(|info| info.migration.version.clone()),
                detail: (*standing != Standing::Current).then(|| sighting.detail(fleet)),
            }
        };
        let (shards, seen_ms) = (self.shards.iter().map(status).collect(), state.now_micros().unsigned_abs() / 1_000);
        FleetStatus { database: fleet.name.clone(), shards, head: fleet.log.head(), seen_ms }
    }

    /// Stores the schema that most shards have now, as what the last change left.
    pub(super) async fn record_schema(&self, state: &Arc<TermState>, context: &mut Context, fleet: &mut Fleet) {
        let usual = self.shards.iter().find(|it| it.standing == Standing::Current && it.digest.is_some());
        let (Some(usual), Some(last)) = (usual, fleet.log.0.last().filter(|last| last.digest.is_none())) else {
            return;
        };
        // The shard may have been restored since it was seen.
        if let Ok((digest, objects)) = read_schema(state, fleet, &usual.shard).await
            && usual.digest.as_ref() == Some(&digest)
        {
            state.stage_objects(context, fleet, &digest, &objects);
            let entry = Entry { digest: Some(digest), ..Entry::clone(last) };
            state.stage_entry(context, fleet, entry);
        }
    }
}

impl Sighting {
    pub(super) fn complaint(&self, fleet: &Fleet) -> String {
        format!("shard {}: {}", self.shard.name, self.detail(fleet))
    }

    pub(super) fn detail(&self, fleet: &Fleet) -> String {
        let run = |arguments: &str| command(&fleet.name, arguments);
        let is_rolling = fleet.log.rollout().is_some_and(|entry| self.record.position >= entry.from);
        match &self.standing {
            Standing::Current => String::new(),
            Standing::Behind if is_rolling => "a rollout has yet to reach it. Repeat its command to go on".to_owned(),
            Standing::Behind if self.record.position == fleet.log.head() => {
                format!("a change is begun there and not ended. Unless its procedure is live, run: {}", run("repair"))
            }
            Standing::Behind => format!(
                "it lacks the last {} of the fleet's {} transactions. Run: {}",
                fleet.log.head() - self.record.position,
                fleet.log.head(),
                run("repair")
            ),
            Standing::Ahead => {
                format!(
                    "it has a change that the store does not know, as after a restore. Run: {}",
                    run("repair --adopt")
                )
            }
            Standing::Unknown => format!(
                "its record in the schema metasrv is gone, or is another shard's. Run `{}`, and add it again",
                run(&format!("shard remove {}", shell_word(&self.shard.name)))
            ),
            Standing::Drifted => format!(
                "its schema is not what the last change left. Undo that by hand, or make every shard alike and run: {}",
                run("repair --adopt")
            ),
            Standing::Unreachable(cause) => cause.clone(),
        }
    }
}
