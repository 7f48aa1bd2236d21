//! The rules by which a node refuses calls that are late, or not meant for it.

use metasrv_proto::v1::RegionErrorKind::{StaleFence, StaleTerm, Unavailable, WrongNode};
use metasrv_proto::v1::region_call::Action;
use metasrv_proto::v1::{self, Fence, RegionCall};
use tonic::Code;

use crate::Result;
use crate::limits::RACED_REGIONS;
use crate::probe::{DROP, Probe, UNDO, errors, expect};
use crate::samples::{ADA, BOB, require_score, scores};
use crate::wire::failed_with;

pub(super) async fn wrong_node(probe: &Probe<'_>) -> Result {
    refuses_stranger(probe, "for another node", &probe.cluster_id, probe.node_id ^ 1).await
}

pub(super) async fn wrong_cluster(probe: &Probe<'_>) -> Result {
    if probe.has_joined() {
        refuses_stranger(probe, "with an empty cluster id", "", probe.node_id).await?;
    }
    refuses_stranger(probe, "from another cluster", "another-cluster", probe.node_id).await
}

async fn refuses_stranger(probe: &Probe<'_>, whose: &str, cluster_id: &str, node_id: u64) -> Result {
    let (region, wire, cluster_id) = (probe.region_with(&[ADA]).await?, probe.wire(), || cluster_id.to_owned());
    let own = probe.call(UNDO, &[region]);
    let calls = [RegionCall { cluster_id: cluster_id(), node_id, ..probe.call(DROP, &[region]) }];
    // Together, since a node that has not joined may hold each for a while in case it is about to.
    let (results, inspected, put, scanned) = tokio::try_join!(
        wire.execute(&calls),
        wire.inspect(v1::InspectRequest { cluster_id: cluster_id(), node_id, ..probe.inspect_request(&[region]) }),
        wire.put(v1::PutRowsRequest { cluster_id: cluster_id(), node_id, ..probe.put_request(region, 1, &[BOB]) }),
        wire.scan(v1::ScanRowsRequest { cluster_id: cluster_id(), node_id, ..probe.scan_request(region, 1) }),
    )?;
    let may_be_early = !probe.has_joined() && !cluster_id().is_empty();
    if !(may_be_early && errors(&results[0]).any(|error| error.kind() == Unavailable)) {
        expect(&format!("a drop {whose}"), &results[0], Some(WrongNode))?;
    }
    let codes: &[Code] =
        if may_be_early { &[Code::Unavailable, Code::FailedPrecondition] } else { &[Code::FailedPrecondition] };
    failed_with(&format!("Inspect {whose}"), inspected, codes)?;
    failed_with(&format!("PutRows {whose}"), put, codes)?;
    failed_with(&format!("ScanRows {whose}"), scanned, codes)?;
    probe.holds(&format!("after requests {whose}"), region, 1, &[ADA]).await?;
    probe.admits(&format!("a call below the fence of one {whose}"), &own).await
}

/// The call, moved to a fence and a floor of that term.
fn in_term(term: u64, call: RegionCall) -> RegionCall {
    let fence = call.fence.map(|fence| Fence { term, ..fence });
    RegionCall { fence, floor: Some(Fence { term, sequence: 0 }), ..call }
}

pub(super) async fn stale_term(probe: &Probe<'_>) -> Result {
    let (region, unknown, earlier) = (probe.region_with(&[ADA]).await?, probe.region(), probe.term - 1);
    probe.refuses("a create from an earlier term", &in_term(earlier, probe.create(unknown)), StaleTerm).await?;
    probe.refuses("a drop from an earlier term", &in_term(earlier, probe.call(DROP, &[region])), StaleTerm).await?;
    probe.lacks("after a create from an earlier term", &[unknown]).await?;
    probe.holds("after a drop from an earlier term", region, 1, &[ADA]).await
}

pub(super) async fn term_rises(probe: &Probe<'_>) -> Result {
    probe.skip_if_joined()?;
    let (region, later) = (probe.region_with(&[]).await?, probe.term.saturating_add(1));
    // Its floor is of the old term, so the term must be taken from the fence.
    let first = RegionCall { fence: Some(Fence { term: later, sequence: 1 }), ..probe.call(UNDO, &[region]) };
    probe.admits("a call from a later term, with a low sequence", &first).await?;
    probe.refuses("a create of another region, from the term before", &probe.create(probe.region()), StaleTerm).await
}

pub(super) async fn floor(probe: &Probe<'_>) -> Result {
    probe.region_with(&[]).await?;
    let (region, below) = (probe.region(), Some(Fence { term: probe.term, sequence: 0 }));
    let call = RegionCall { fence: below, floor: below, ..probe.create(region) };
    probe.refuses("a create below an earlier call's floor", &call, StaleFence).await?;
    probe.lacks("after a create below the floor", &[region]).await
}

pub(super) async fn floor_rises(probe: &Probe<'_>) -> Result {
    probe.skip_if_joined()?;
    let [below, at, raising] = [(); 3].map(|()| probe.create(probe.region()));
    probe.admits("a create", &RegionCall { floor: at.fence, ..raising }).await?;
    probe.admits("a create at the floor, which brings a lower floor", &at).await?;
    probe.refuses("a create below the highest floor", &below, StaleFence).await?;

    let [overreaching, next] = [(); 2].map(|()| probe.create(probe.region()));
    let overreaching = RegionCall { floor: Some(probe.fence()), ..overreaching };
    probe.admits("a create whose floor is above its fence", &overreaching).await?;
    probe.admits("a create between that fence and that floor", &next).await
}

pub(super) async fn late_call(probe: &Probe<'_>) -> Result {
    let (region, elsewhere) = (probe.region(), probe.create(probe.region()));
    let actions = [
        ("drop", DROP),
        ("create", Action::Create(scores())),
        ("prepare", Action::Prepare(require_score())),
        ("apply", Action::Apply(require_score())),
        ("undo", UNDO),
        ("mend", Action::Mend(scores())),
    ];
    let late = actions.map(|(name, action)| (name, probe.call(action, &[region])));
    probe.admits("a create", &probe.create(region)).await?;
    for (name, call) in &late {
        probe.refuses(&format!("a late {name}"), call, StaleFence).await?;
    }
    probe.is_at("after late calls", region, &scores(), None).await?;
    probe.admits("a create below the fence of another region", &elsewhere).await
}

pub(super) async fn fence_moves(probe: &Probe<'_>) -> Result {
    for (name, idle) in [("an undo of nothing", UNDO), ("a repeated create", Action::Create(scores()))] {
        let region = probe.region_with(&[]).await?;
        let late = probe.call(Action::Prepare(require_score()), &[region]);
        probe.admits(name, &probe.call(idle, &[region])).await?;
        probe.refuses(&format!("a prepare that {name} overtook"), &late, StaleFence).await?;
    }
    Ok(())
}

pub(super) async fn tombstone(probe: &Probe<'_>) -> Result {
    let region = probe.region_with(&[]).await?;
    overtaken_create_is_refused(probe, "a drop", DROP, region).await
}

pub(super) async fn unknown_region(probe: &Probe<'_>) -> Result {
    overtaken_create_is_refused(probe, "a drop of an unknown region", DROP, probe.region()).await?;
    overtaken_create_is_refused(probe, "an undo of an unknown region", UNDO, probe.region()).await
}

async fn overtaken_create_is_refused(probe: &Probe<'_>, name: &str, action: Action, region: u64) -> Result {
    let late = probe.create(region);
    probe.admits(name, &probe.call(action, &[region])).await?;
    probe.refuses(&format!("a create that {name} overtook"), &late, StaleFence).await?;
    probe.lacks("after a late create", &[region]).await
}

pub(super) async fn race(probe: &Probe<'_>) -> Result {
    let regions = [(); RACED_REGIONS].map(|()| probe.region());
    for (round, region) in regions.into_iter().enumerate() {
        let (create, drop) = ([probe.create(region)], probe.call(DROP, &[region]));
        let (create, drop) = (probe.execute(&create), probe.admits("a drop that races a create", &drop));
        if round % 2 == 0 {
            tokio::try_join!(create, drop)?;
        } else {
            tokio::try_join!(drop, create)?;
        }
    }
    probe.lacks("after creates raced the drops that follow them", &regions).await
}
