//! The rules of the actions: what each does to a region, and that doing it again does nothing more.

use metasrv_proto::v1::RegionErrorKind::{BadData, Failed};
use metasrv_proto::v1::region_call::Action;
use metasrv_proto::v1::{self, RegionCall};
use tonic::Code;

use crate::limits::MAX_SLICES;
use crate::probe::{CHANGE, DROP, Probe, UNDO, demand, expect};
use crate::samples::{ADA, BOB, NULL, UNSCORED, change_to, column, keyless, messages, require_score, scores};
use crate::wire::failed_with;
use crate::{BrokenSnafu, Result};

const OTHER_CHANGE: &str = "another";

fn of_other_change(call: RegionCall) -> RegionCall {
    RegionCall { change_id: OTHER_CHANGE.to_owned(), ..call }
}

/// Sends a call that has succeeded twice more: as the network would repeat it, and as the leader would.
async fn repeat(probe: &Probe<'_>, name: &str, call: &RegionCall) -> Result {
    probe.admits(&format!("the same {name} again"), call).await?;
    let retry = RegionCall { fence: Some(probe.fence()), ..call.clone() };
    probe.admits(&format!("the same {name} under a higher fence"), &retry).await
}

pub(super) async fn duplicate_create(probe: &Probe<'_>) -> Result {
    let region = probe.region();
    let create = probe.create(region);
    probe.admits("a create", &create).await?;
    probe.stores("PutRows", region, 1, &[ADA]).await?;
    repeat(probe, "create", &create).await?;
    probe.holds("after a repeated create", region, 1, &[ADA]).await
}

pub(super) async fn duplicate_apply(probe: &Probe<'_>) -> Result {
    let region = probe.region_with(&[ADA]).await?;
    let alter = probe.call(Action::Apply(require_score()), &[region]);
    probe.admits("an apply", &alter).await?;
    repeat(probe, "apply", &alter).await?;
    probe.holds("after a repeated apply", region, 2, &[ADA]).await?;

    // An insert leaves the version as it is, so only the change's id tells a repeat from another insert.
    let (region, insert) = (probe.region(), v1::RegionChange { insert: messages(&[ADA]), ..change_to(keyless()) });
    probe.admits("a create", &probe.call(Action::Create(keyless()), &[region])).await?;
    let apply = probe.call(Action::Apply(insert.clone()), &[region]);
    probe.admits("an insert", &apply).await?;
    repeat(probe, "insert", &apply).await?;
    probe.holds("after a repeated insert", region, 1, &[ADA]).await?;
    probe.admits("a prepare of the applied change", &probe.call(Action::Prepare(insert.clone()), &[region])).await?;
    probe.is_at("after a prepare of the applied change", region, &keyless(), None).await?;
    probe.admits("another insert", &of_other_change(probe.call(Action::Apply(insert), &[region]))).await?;
    probe.holds("after an insert with another change id", region, 1, &[ADA, ADA]).await
}

pub(super) async fn drop_region(probe: &Probe<'_>) -> Result {
    let region = probe.region_with(&[ADA]).await?;
    let drop = probe.call(DROP, &[region]);
    probe.admits("a drop", &drop).await?;
    probe.lacks("after a drop", &[region]).await?;
    repeat(probe, "drop", &drop).await?;
    let put = probe.wire().put(probe.put_request(region, 1, &[BOB])).await?;
    failed_with("PutRows of a dropped region", put, &[Code::FailedPrecondition])?;
    probe.admits("a create above the fence of a drop", &probe.create(region)).await?;
    probe.holds("after a drop and a new create", region, 1, &[]).await
}

pub(super) async fn prepare(probe: &Probe<'_>) -> Result {
    let region = probe.region_with(&[ADA, UNSCORED]).await?;
    let call = probe.call(Action::Prepare(require_score()), &[region]);
    probe.refuses("a prepare of NOT NULL over a null", &call, BadData).await?;
    probe.is_at("after a refused prepare", region, &scores(), None).await?;
    probe.holds("after a refused prepare", region, 1, &[ADA, UNSCORED]).await?;

    let region = probe.region_with(&[ADA]).await?;
    let call = probe.call(Action::Prepare(require_score()), &[region]);
    probe.admits("a prepare", &call).await?;
    repeat(probe, "prepare", &call).await?;
    probe.is_at("after a prepare", region, &scores(), Some(CHANGE)).await?;
    let truncate = Action::Prepare(v1::RegionChange { truncate: true, ..change_to(scores()) });
    probe.admits("a prepare over another", &of_other_change(probe.call(truncate, &[region]))).await?;
    probe.is_at("after a prepare over another", region, &scores(), Some(OTHER_CHANGE)).await?;
    probe.holds("after a truncate was prepared", region, 1, &[ADA]).await
}

async fn prepared_region(probe: &Probe<'_>) -> Result<u64> {
    let region = probe.region_with(&[ADA]).await?;
    probe.admits("a prepare", &probe.call(Action::Prepare(require_score()), &[region])).await?;
    Ok(region)
}

pub(super) async fn prepared_writes(probe: &Probe<'_>) -> Result {
    let region = prepared_region(probe).await?;
    probe.refuses_last("a null in a column that is about to be NOT NULL", region, 1, &[UNSCORED]).await?;
    probe.stores("a row that fits both schemas", region, 1, &[BOB]).await?;
    probe.admits("the apply", &probe.call(Action::Apply(require_score()), &[region])).await?;
    probe.holds("after the apply", region, 2, &[ADA, BOB]).await
}

pub(super) async fn undo(probe: &Probe<'_>) -> Result {
    let region = prepared_region(probe).await?;
    probe.admits("an undo of another change", &of_other_change(probe.call(UNDO, &[region]))).await?;
    probe.is_at("after an undo of another change", region, &scores(), Some(CHANGE)).await?;
    let undo = probe.call(UNDO, &[region]);
    probe.admits("an undo", &undo).await?;
    repeat(probe, "undo", &undo).await?;
    probe.is_at("after an undo", region, &scores(), None).await?;
    probe.stores("a row that only the undone change refused", region, 1, &[UNSCORED]).await?;

    let region = prepared_region(probe).await?;
    probe.admits("an apply", &probe.call(Action::Apply(require_score()), &[region])).await?;
    probe.refuses("an undo of the applied change", &probe.call(UNDO, &[region]), Failed).await
}

pub(super) async fn apply(probe: &Probe<'_>) -> Result {
    let region = probe.region_with(&[ADA, UNSCORED]).await?;
    // `name` is dropped, `score` is widened and takes its name, and two columns are added, one with a default.
    let mut target = v1::RegionSchema { version: 2, unique_keys: Vec::new(), ..scores() };
    target.columns.truncate(1);
    target.columns.extend([
        column(3, "name", "bigint", &[]),
        column(4, "note", "text", &[]),
        column(5, "rank", "integer", &[]),
    ]);
    let seven = v1::Expr { kind: Some(v1::expr::Kind::Number("7".to_owned())) };
    let sources = vec![v1::RegionColumnSource { column_id: 5, expr: Some(seven) }];
    let change = v1::RegionChange { sources, ..change_to(target.clone()) };
    probe.admits("a prepare", &probe.call(Action::Prepare(change.clone()), &[region])).await?;
    probe.admits("an apply", &probe.call(Action::Apply(change), &[region])).await?;
    probe.is_at("after an apply", region, &target, None).await?;
    probe.holds("after an apply", region, 2, &[&["1", "10", NULL, "7"], &["3", NULL, NULL, "7"]]).await?;

    let truncate = Action::Apply(v1::RegionChange { from_version: 2, truncate: true, ..change_to(target) });
    probe.admits("a truncate that was not prepared", &of_other_change(probe.call(truncate, &[region]))).await?;
    probe.holds("after a truncate", region, 2, &[]).await
}

pub(super) async fn serial_fill(probe: &Probe<'_>) -> Result {
    let region = probe.region_with(&[ADA]).await?;
    let mut target = v1::RegionSchema { version: 2, ..scores() };
    target.columns.push(v1::RegionColumn { not_null: true, ..column(4, "number", "integer", &[]) });
    let serial_fills = vec![v1::RegionSerialFill { column_id: 4, sequence_id: 1, increment: 1, cycle: None }];
    let change = v1::RegionChange { serial_fills, ..change_to(target) };
    let results = probe.execute(&[probe.call(Action::Prepare(change.clone()), &[region])]).await?;
    expect("a prepare of a serial fill", &results[0], None)?;
    let counted = results[0].regions[0].rows;
    demand!(counted == 1, "a prepare of a serial fill counted {counted} rows in a region of one");
    let put = probe.wire().put(probe.put_request(region, 1, &[BOB])).await?;
    failed_with("PutRows while a serial fill is prepared", put, &[Code::Aborted])?;
    let mut apply = probe.call(Action::Apply(change), &[region]);
    apply.regions[0].first_values = vec![41];
    probe.admits("an apply of a serial fill", &apply).await?;
    probe.holds("after a serial fill from 41", region, 2, &[&["1", "ada", "10", "41"]]).await
}

pub(super) async fn version(probe: &Probe<'_>) -> Result {
    let region = probe.region_with(&[ADA]).await?;
    let earlier = probe.call(UNDO, &[region]);
    let ahead = v1::RegionChange { from_version: 2, ..change_to(v1::RegionSchema { version: 3, ..scores() }) };
    let other_table = v1::RegionSchema { table_id: scores().table_id + 1, ..scores() };
    let misfits = [
        ("a prepare from another version", Action::Prepare(ahead.clone())),
        ("an apply from another version", Action::Apply(ahead)),
        ("a create over a region of another table", Action::Create(other_table)),
    ];
    for (what, action) in misfits {
        probe.refuses(what, &probe.call(action, &[region]), Failed).await?;
    }
    probe.is_at("after calls that failed", region, &scores(), None).await?;
    probe.admits("a call below the fences of calls that failed", &earlier).await
}

pub(super) async fn mend(probe: &Probe<'_>) -> Result {
    let (missing, sound) = (probe.region(), prepared_region(probe).await?);
    let mend = of_other_change(probe.call(Action::Mend(scores()), &[missing, sound]));
    probe.admits("a mend", &mend).await?;
    repeat(probe, "mend", &mend).await?;
    probe.holds("after a mend of a missing region", missing, 1, &[]).await?;
    probe.holds("after a mend of a sound region", sound, 1, &[ADA]).await?;
    probe.is_at("after a mend of a prepared region", sound, &scores(), Some(CHANGE)).await
}

pub(super) async fn slices(probe: &Probe<'_>) -> Result {
    let region = probe.region_with(&[ADA, BOB]).await?;
    for _ in 0..MAX_SLICES {
        let call = RegionCall { in_slices: true, ..probe.call(Action::Prepare(require_score()), &[region]) };
        let results = probe.execute(&[call]).await?;
        expect("a prepare in slices", &results[0], None)?;
        if results[0].regions[0].rows_left.is_none() {
            probe.admits("the apply", &probe.call(Action::Apply(require_score()), &[region])).await?;
            return probe.holds("after the apply", region, 2, &[ADA, BOB]).await;
        }
    }
    BrokenSnafu { what: format!("a prepare of two rows still has rows left after {MAX_SLICES} slices") }.fail()
}
