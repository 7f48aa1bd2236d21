use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use metasrv_catalog::job::*;
use metasrv_catalog::*;
use metasrv_stream::regions::TextRow;
use metasrv_testing::{PATIENCE, until_async};
use metasrv_types::*;

use super::rig::{Rig, row, table, total_over};

fn big_orders() -> Table {
    let columns = [("id", DataType::BigInt), ("total", DataType::Numeric(None)), ("origin", DataType::Text)];
    let mut table = table("big_orders", &columns, 10..14);
    table.columns[2].default = Some(Box::new(Expr::string("sink")));
    table
}

fn job_into(rig: &Rig, target: &Table, filter: Option<Expr>, outputs: [Expr; 2]) -> Job {
    let (table, columns) = (Arc::new(target.clone()), vec![ColumnId(1), ColumnId(2)]);
    let sink = SinkFragment::Table { downstream: FragmentId(2), table, columns, input: StateTableId(3) };
    rig.job(Some(ProjectFragment { filter, outputs: outputs.into() }), sink)
}

fn both_columns() -> [Expr; 2] {
    [Expr::column("id"), Expr::column("total")]
}

/// A running sink that has written one row.
async fn with_one_row() -> (Rig, Table, Job) {
    let (rig, target) = (Rig::new(), big_orders());
    rig.create_regions(&target);
    let job = job_into(&rig, &target, None, both_columns());
    rig.create(&job).await;
    rig.put("1|10").await;
    rig.drained().await;
    (rig, target, job)
}

/// Checks that each lies in its own region.
fn rows(rig: &Rig, target: &Table) -> Vec<TextRow> {
    let (router, mut rows) = (target.partition.router(&target.column_types()).unwrap(), Vec::new());
    for (index, route) in target.routes.iter().enumerate() {
        for row in rig.regions.rows(route.region) {
            assert_eq!(
                router.route(&metasrv_stream::regions::parse_row(&target.region_schema(), &row).unwrap()),
                index
            );
            rows.push(row);
        }
    }
    rows.sort_by_key(|row| row[0].as_ref().unwrap().parse::<u64>().unwrap());
    rows
}

/// Leaves the target's regions at different offsets.
async fn crash(rig: &Rig, job: &Job, random: &mut fastrand::Rng) {
    let slow = RegionId(random.u64(10..14));
    tokio::time::sleep(Duration::from_millis(10)).await;
    rig.regions.slow(slow, Duration::from_secs(5));
    rig.regions.lose_replies(RegionId(random.u64(10..14)), random.usize(0..2));
    rig.put(&format!("{}|0", random.u64(100..1000))).await;
    tokio::time::sleep(Duration::from_millis(random.u64(0..100))).await;
    rig.stop(job).await;
    rig.regions.slow(slow, Duration::ZERO);
    rig.start(job).await;
}

#[tokio::test(start_paused = true)]
async fn the_target_equals_the_query_across_crashes() {
    let (rig, target) = (Rig::new(), big_orders());
    rig.create_regions(&target);
    let job = job_into(&rig, &target, Some(total_over(500)), both_columns());
    rig.create(&job).await;
    let (mut random, mut model) = (fastrand::Rng::with_seed(2), BTreeMap::new());
    for number in 0..400 {
        rig.change_at_random(&mut model, &mut random, number * 389 % 1000).await;
        if number % 10 == 0 {
            crash(&rig, &job, &mut random).await;
        }
    }
    rig.drained().await;
    let big = model.iter().filter(|(_, total)| **total > 500);
    assert_eq!(rows(&rig, &target), big.map(|(id, total)| row(&format!("{id}|{total}|sink"))).collect::<Vec<_>>());
}

#[tokio::test(start_paused = true)]
async fn a_stop_leaves_the_regions_of_the_target_level() {
    let (rig, _, job) = with_one_row().await;
    rig.regions.slow(RegionId(11), Duration::from_secs(2));
    rig.put("2|20").await;
    tokio::time::sleep(Duration::from_millis(500)).await;
    rig.stop(&job).await;

    let fence = region::Fence { term: 9, sequence: 1 };
    let reached: Vec<_> = (10..14).map(|id| rig.regions.seal(RegionId(id), StateTableId(3), fence).position).collect();
    assert_eq!(reached, [Position { lsn: Lsn(0), change: 2 }; 4]);
}

#[tokio::test(start_paused = true)]
async fn a_table_without_a_key_gets_each_row_once_across_crashes() {
    let (mut orders, mut target) = (Rig::new().orders, big_orders());
    orders.constraints.clear();
    target.constraints.clear();
    let rig = Rig::over(orders);
    rig.create_regions(&target);
    let job = job_into(&rig, &target, Some(total_over(0)), both_columns());
    rig.create(&job).await;
    let mut random = fastrand::Rng::with_seed(3);
    for id in 0..300 {
        if id % 10 == 0 {
            rig.regions.slow(RegionId(10 + id % 4), Duration::from_secs(1));
        }
        rig.put(&format!("{id}|1")).await;
        if id % 10 == 9 {
            crash(&rig, &job, &mut random).await;
            (10..14).for_each(|region| rig.regions.slow(RegionId(region), Duration::ZERO));
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
    rig.drained().await;
    assert_eq!(rows(&rig, &target), (0..300).map(|id| row(&format!("{id}|1|sink"))).collect::<Vec<_>>());
}

#[tokio::test(start_paused = true)]
async fn the_halves_of_a_key_update_may_come_in_either_order() {
    for late in [1, 2] {
        let (rig, target, _) = with_one_row().await;
        for region in [3 - late, late] {
            if region == 1 {
                rig.delete(1).await
            } else {
                rig.put("2|10").await
            }
            rig.drained().await;
        }
        assert_eq!(rows(&rig, &target), [row("2|10|sink")]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_row_whose_key_in_the_target_changes_is_moved() {
    let (rig, mut target) = (Rig::new(), big_orders());
    target.constraints[0].kind =
        ConstraintKind::PrimaryKey(Key { columns: vec!["id".into(), "total".into()], ..Key::default() });
    target.partition = PartitionRule::Hash { columns: vec!["total".into()], partitions: 4 };
    rig.create_regions(&target);
    rig.create(&job_into(&rig, &target, None, both_columns())).await;
    for total in 0..20 {
        rig.put(&format!("1|{total}")).await;
    }
    rig.drained().await;
    assert_eq!(rows(&rig, &target), [row("1|19|sink")]);
}

#[tokio::test(start_paused = true)]
async fn a_truncate_stops_the_sink_rather_than_remove_the_rows_of_others() {
    let (rig, target) = (Rig::new(), big_orders());
    rig.create_regions(&target);
    rig.create(&job_into(&rig, &target, None, both_columns())).await;
    rig.truncate(&[0, 1, 2], 1).await;
    rig.put("1|10").await;
    until_async(PATIENCE, async || !rows(&rig, &target).is_empty()).await;

    rig.truncate(&[0, 1, 2], 2).await;
    rig.reports(ActorState::Stopped, "orders was truncated").await;
    assert_eq!(rows(&rig, &target), [row("1|10|sink")]);
}

#[tokio::test]
async fn build_refuses_a_definition_that_cannot_work() {
    let (rig, target, mut strict) = (Rig::new(), big_orders(), big_orders());
    (strict.columns[2].default, strict.columns[2].not_null) = (None, true);
    let random = Expr::binary(Expr::function("random", Vec::new()), ">", Expr::integer(0));
    for (job, cause) in [
        (job_into(&rig, &target, None, [Expr::column("total"), Expr::column("id")]), "lacks column id"),
        (job_into(&rig, &target, None, [Expr::column("id"), Expr::column("price")]), "price"),
        (job_into(&rig, &target, Some(random), both_columns()), "depends on more than its row"),
        (job_into(&rig, &strict, None, both_columns()), "NOT NULL and has no default"),
    ] {
        let message = rig.refusal(StreamAction::Build, &job).await;
        assert!(message.contains(cause), "{message}");
    }
    assert_eq!(rig.host.actors(), []);
}

#[tokio::test(start_paused = true)]
async fn a_sink_waits_for_regions_that_are_behind_its_target() {
    let (rig, mut target) = (Rig::new(), big_orders());
    rig.create_regions(&target);
    target.region_version += 1;
    rig.create(&job_into(&rig, &target, None, both_columns())).await;
    for id in 0..20 {
        rig.put(&format!("{id}|1")).await;
    }
    for route in &target.routes {
        tokio::time::sleep(Duration::from_secs(5)).await;
        assert_eq!(rig.regions.rows(route.region), [] as [TextRow; 0]);
        rig.reports(ActorState::Stopped, "its schema version").await;
        rig.regions.alter(route.region, target.region_schema().into());
    }
    until_async(PATIENCE, async || rig.status().error.is_none()).await;
    rig.drained().await;
    assert_eq!(rows(&rig, &target), (0..20).map(|id| row(&format!("{id}|1|sink"))).collect::<Vec<_>>());
}
