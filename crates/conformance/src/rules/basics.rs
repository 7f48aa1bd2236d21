//! The rules that the others build on: each call does its plain job.

use metasrv_proto::limits::FIRST_TRIAL_REGION;
use metasrv_proto::v1::region_call::Action;
use metasrv_proto::v1::{Fence, RegionCall};
use tonic::Code;

use crate::Result;
use crate::limits::LAST_SEQUENCE;
use crate::probe::{DROP, Probe, UNDO, demand, expect};
use crate::samples::{ADA, BOB, NULL, Row, keyless, require_score, scores};
use crate::wire::{failed_with, sorted};

pub(super) async fn identify(probe: &Probe<'_>) -> Result {
    probe.admits("a call with the ids and the term that Identify gave", &probe.call(UNDO, &[probe.region()])).await?;
    let term = probe.wire().identify().await?.floor.unwrap_or_default().term;
    demand!(term >= probe.term, "after a call of term {}, Identify gives a floor of term {term}", probe.term);
    Ok(())
}

pub(super) async fn create(probe: &Probe<'_>) -> Result {
    let region = probe.region_with(&[]).await?;
    probe.is_at("after a create", region, &scores(), None).await?;
    probe.holds("after a create", region, 1, &[]).await
}

pub(super) async fn results(probe: &Probe<'_>) -> Result {
    let (present, absent, pair) = (probe.region_with(&[]).await?, probe.region(), [probe.region(), probe.region()]);
    let calls =
        [probe.call(Action::Prepare(require_score()), &[absent, present]), probe.call(Action::Create(scores()), &pair)];
    let results = probe.execute(&calls).await?;
    let succeeded = results[0].regions.iter().filter(|outcome| outcome.error.is_none());
    demand!(
        succeeded.map(|outcome| outcome.region_id).eq([present]),
        "a prepare of a region that is there and of one that is not must succeed on the first alone"
    );
    expect("a create in the same request as a call that fails", &results[1], None)?;
    demand!(probe.reports(&pair).await?.len() == 2, "a create of two regions did not make both");
    Ok(())
}

pub(super) async fn inspect(probe: &Probe<'_>) -> Result {
    let (asked, other) = (probe.region_with(&[]).await?, probe.region_with(&[]).await?);
    let (dropped, unknown) = (probe.region_with(&[]).await?, probe.region());
    probe.admits("a drop", &probe.call(DROP, &[dropped])).await?;
    probe.lacks("when no region is asked for", &[]).await?;
    let reported = sorted(probe.reports(&[asked, dropped, unknown]).await?.iter().map(|report| report.region_id));
    demand!(
        reported == [asked],
        "asked for a live, a dropped and an unknown region, Inspect must report the first alone"
    );
    let all = probe.all_regions().await?;
    demand!(all.contains(&asked) && all.contains(&other), "Inspect of all regions leaves one out");
    demand!(!all.contains(&dropped), "Inspect of all regions reports a dropped one");
    Ok(())
}

pub(super) async fn rows(probe: &Probe<'_>) -> Result {
    let (empty, odd): (Row, Row) = (&["3", "", NULL], &["-9223372036854775808", "é'; \"漢\\", "-1"]);
    let (region, neighbour) = (probe.region_with(&[ADA, empty, odd]).await?, probe.region_with(&[BOB]).await?);
    let replaced: Row = &["1", NULL, "12"];
    probe.stores("PutRows of a key that is there", region, 1, &[&["1", "ada", "11"], replaced]).await?;
    probe.holds("after three rows with key 1", region, 1, &[replaced, empty, odd]).await?;
    probe.holds("after writes to another region", neighbour, 1, &[BOB]).await?;

    let region = probe.region();
    probe.admits("a create", &probe.call(Action::Create(keyless()), &[region])).await?;
    probe.stores("PutRows", region, 1, &[ADA, ADA]).await?;
    probe.holds("without a primary key", region, 1, &[ADA, ADA]).await
}

pub(super) async fn bad_row(probe: &Probe<'_>) -> Result {
    let region = probe.region_with(&[ADA]).await?;
    let misfits: [(&str, Row); 5] = [
        ("a null in a NOT NULL column", &[NULL, "cy", "0"]),
        ("a word in an integer column", &["3", "cy", "many"]),
        ("a number past an integer's range", &["3", "cy", "2147483648"]),
        ("a text past its column's length", &["3", "123456789", "0"]),
        ("a row with another's unique key", &["3", "ada", "0"]),
    ];
    for (what, row) in misfits {
        probe.refuses_last(what, region, 1, &[BOB, row]).await?;
        probe.holds(&format!("after a request with {what}"), region, 1, &[ADA]).await?;
    }
    Ok(())
}

pub(super) async fn stale_route(probe: &Probe<'_>) -> Result {
    let (region, codes) = (probe.region_with(&[]).await?, &[Code::FailedPrecondition]);
    for (what, region, version) in [("an unknown region", probe.region(), 1), ("another version", region, 2)] {
        let put = probe.wire().put(probe.put_request(region, version, &[ADA])).await?;
        failed_with(&format!("PutRows of {what}"), put, codes)?;
        failed_with(
            &format!("ScanRows of {what}"),
            probe.wire().scan(probe.scan_request(region, version)).await?,
            codes,
        )?;
    }
    probe.holds("after refused writes", region, 1, &[]).await
}

pub(super) async fn clean_up(probe: &Probe<'_>) -> Result {
    // A node that cannot list its regions may still drop those of this run.
    let listed = probe.all_regions().await.unwrap_or_default().into_iter().filter(|id| *id >= FIRST_TRIAL_REGION);
    let mut regions = sorted(listed.chain(probe.regions_so_far()));
    regions.dedup();
    let fence = Some(Fence { term: probe.term, sequence: LAST_SEQUENCE });
    probe.admits("the last drop", &RegionCall { fence, ..probe.call(DROP, &regions) }).await?;
    probe.lacks("after the last drop", &regions).await
}
