//! The rules of changes with several steps, for a node that claims to run them.

use metasrv_proto::v1::RegionErrorKind::BadData;
use metasrv_proto::v1::expr::Kind;
use metasrv_proto::v1::region_call::Action;
use metasrv_proto::v1::region_step::Step;
use metasrv_proto::v1::{self, RegionCall};

use crate::Result;
use crate::probe::{Probe, UNDO, demand, errors, expect};
use crate::samples::{ADA, BOB, NULL, Row, UNSCORED, change_to, column, messages, scores};

fn next_version() -> v1::RegionSchema {
    v1::RegionSchema { version: 2, ..scores() }
}

fn change(target: v1::RegionSchema, steps: impl IntoIterator<Item = Step>) -> v1::RegionChange {
    let steps = steps.into_iter().map(|step| v1::RegionStep { step: Some(step) }).collect();
    v1::RegionChange { steps, ..change_to(target) }
}

fn alter(schema: &v1::RegionSchema) -> Step {
    Step::Alter(v1::RegionAlter { schema: Some(schema.clone()), ..Default::default() })
}

fn insert(rows: &[Row]) -> Step {
    Step::Insert(v1::RegionInsert { rows: messages(rows), skip_conflicts: Some(v1::RegionSkipConflicts::default()) })
}

/// Adds `points`, inserts (4, di, 40) unless that conflicts, sets `points` to `score` and NOT NULL, and drops `score`.
fn replace_score() -> v1::RegionChange {
    let mut schema = next_version();
    schema.columns.push(column(4, "points", "bigint", &[]));
    let add = alter(&schema);
    let score = v1::Expr { kind: Some(Kind::Column("score".to_owned())) };
    let assignments = vec![v1::RegionColumnSource { column_id: 4, expr: Some(score) }];
    let update = Step::Update(v1::RegionUpdate { assignments, filter: None });
    schema.columns[3].not_null = true;
    let require = alter(&schema);
    schema.columns.remove(2);
    change(schema.clone(), [add, insert(&[&["4", "di", "40", NULL]]), update, require, alter(&schema)])
}

pub(super) async fn in_order(probe: &Probe<'_>) -> Result {
    probe.skip_without_steps()?;
    let region = probe.region_with(&[ADA]).await?;
    probe.admits("a prepare of five steps", &probe.call(Action::Prepare(replace_score()), &[region])).await?;
    probe.holds("after the prepare", region, 1, &[ADA]).await?;
    probe.admits("the apply", &probe.call(Action::Apply(replace_score()), &[region])).await?;
    probe.holds("after the apply", region, 2, &[ADA, &["4", "di", "40"]]).await?;

    let region = probe.region_with(&[ADA]).await?;
    let steps = [insert(&[UNSCORED]), Step::Truncate(v1::RegionTruncate {}), insert(&[BOB])];
    let apply = probe.call(Action::Apply(change(next_version(), steps)), &[region]);
    probe.admits("an apply of steps that were not prepared", &apply).await?;
    probe.holds("after an insert, a truncate and an insert", region, 2, &[BOB]).await
}

pub(super) async fn refusal(probe: &Probe<'_>) -> Result {
    probe.skip_without_steps()?;
    let rows = [ADA, &["2", "bob", "10"]];
    let (region, mut keyed) = (probe.region_with(&rows).await?, next_version());
    keyed.unique_keys.push(v1::RegionKey { name: "for_now".into(), column_ids: vec![3], ..Default::default() });
    let steps = [insert(&[UNSCORED]), alter(&keyed), alter(&next_version())];
    let results = probe.execute(&[probe.call(Action::Prepare(change(next_version(), steps)), &[region])]).await?;
    expect("a prepare whose step 1 adds a key that the rows break", &results[0], Some(BadData))?;
    let step = errors(&results[0]).find_map(|error| error.step).unwrap_or(1);
    demand!(step == 1, "step 1 adds a key that the rows break, and the refusal names step {step}");
    probe.admits("an undo", &probe.call(UNDO, &[region])).await?;
    probe.is_at("after the undo", region, &scores(), None).await?;
    probe.holds("after the undo", region, 1, &rows).await
}

pub(super) async fn writes(probe: &Probe<'_>) -> Result {
    probe.skip_without_steps()?;
    let region = probe.region_with(&[ADA]).await?;
    probe.admits("a prepare of five steps", &probe.call(Action::Prepare(replace_score()), &[region])).await?;
    probe.refuses_last("a row that a step would give a null in a NOT NULL column", region, 1, &[UNSCORED]).await?;
    let rows: [Row; 2] = [&["1", "ada", "11"], &["4", "dee", "41"]];
    probe.stores("a row that replaces one, and a row that makes a step skip its own", region, 1, &rows).await?;
    probe.admits("the apply", &probe.call(Action::Apply(replace_score()), &[region])).await?;
    probe.holds("after the apply", region, 2, &rows).await
}

pub(super) async fn serial_values(probe: &Probe<'_>) -> Result {
    probe.skip_without_steps()?;
    let (region, mut schema) = (probe.region_with(&[ADA]).await?, next_version());
    schema.columns.push(column(4, "number", "integer", &[]));
    let numbering = |cycle| {
        let serial_fills = vec![v1::RegionSerialFill { column_id: 4, sequence_id: 1, increment: 1, cycle }];
        let fill = Step::Alter(v1::RegionAlter { schema: Some(schema.clone()), sources: Vec::new(), serial_fills });
        change(schema.clone(), [insert(&[BOB]), fill])
    };
    let from_largest = |action| -> RegionCall {
        let mut call = probe.call(action, &[region]);
        call.regions[0].first_values = vec![i32::MAX.into()];
        call
    };
    probe.admits("a first prepare", &probe.call(Action::Prepare(numbering(None)), &[region])).await?;
    let overflow = from_largest(Action::Prepare(numbering(None)));
    probe.refuses("a prepare that numbers two rows from the largest integer", &overflow, BadData).await?;
    let cycling = numbering(Some(v1::RegionCycle { min: 1, max: i32::MAX.into() }));
    probe.admits("the same with a cycle", &from_largest(Action::Prepare(cycling.clone()))).await?;
    probe.admits("the apply", &from_largest(Action::Apply(cycling))).await?;
    // The rows may be numbered in either order.
    let holds = async |first, second| {
        let rows: [Row; 2] = [&["1", "ada", "10", first], &["2", "bob", "20", second]];
        probe.holds("after a fill that cycles", region, 2, &rows).await
    };
    if holds("1", "2147483647").await.is_ok() { Ok(()) } else { holds("2147483647", "1").await }
}
