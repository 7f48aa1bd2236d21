//! Changes of several steps give what the steps would give one after another, whatever is written meanwhile.

mod model;

use std::sync::Arc;

use fastrand::Rng;
use futures::TryStreamExt;
use metasrv_catalog::region::*;
use metasrv_proto::v1;
use metasrv_types::{ColumnId, DataType, Expr, RegionId, SequenceId, Value};

use self::model::Table;
use crate::rig::{Rig, assert_has};

on_both_engines!(
    random_steps_and_writes_agree_with_a_model,
    a_key_that_a_later_step_drops_holds_at_its_own,
    a_write_decides_whether_an_insert_is_skipped,
    a_column_takes_nulls_once_a_step_allows_them,
    a_serial_fill_is_checked_with_its_real_values,
    a_serial_fill_cycles_and_numbers_inserted_rows,
    a_later_step_sees_the_labels_that_an_earlier_one_added,
);

/// The region of table `t`, changed by steps that no planner has seen.
pub struct Direct<'a> {
    pub rig: &'a mut Rig,
    pub schema: RegionSchema,
    pub first_values: Vec<i64>,
}

impl<'a> Direct<'a> {
    pub fn new(rig: &'a mut Rig) -> Self {
        Self { schema: rig.table().region_schema(), rig, first_values: Vec::new() }
    }

    pub fn change(&self, steps: Vec<RegionStep>) -> Arc<RegionChange> {
        let mut alters = steps
            .iter()
            .filter_map(|step| if let RegionStep::Alter { schema, .. } = step { Some(schema) } else { None });
        let target =
            RegionSchema { version: self.schema.version + 1, ..alters.next_back().unwrap_or(&self.schema).clone() };
        Arc::new(RegionChange { from_version: self.schema.version, target, steps, references: None })
    }

    /// The region's schema at its next version, after `edit`.
    pub fn altered(&self, edit: impl FnOnce(&mut RegionSchema)) -> RegionSchema {
        let mut schema = RegionSchema { version: self.schema.version + 1, ..self.schema.clone() };
        edit(&mut schema);
        schema
    }

    pub async fn send(&mut self, action: RegionAction) -> Result<u64, RegionError> {
        let regions: [RegionId; 1] = [self.rig.region()];
        let mut call = self.rig.call(&format!("from {}", self.schema.version), action, &regions);
        call.regions[0].first_values.clone_from(&self.first_values);
        self.rig.send(&[call]).await
    }

    pub async fn prepare(&mut self, change: &Arc<RegionChange>) -> Result<u64, RegionError> {
        self.send(RegionAction::Prepare(change.clone())).await
    }

    pub async fn apply(&mut self, change: &Arc<RegionChange>) -> Result<(), RegionError> {
        self.send(RegionAction::Apply(change.clone())).await?;
        self.schema = change.target.clone();
        Ok(())
    }

    /// The reason for a refusal.
    pub async fn put(&self, rows: &[impl AsRef<str>]) -> Option<String> {
        let request = v1::PutRowsRequest { schema_version: self.schema.version, ..self.rig.put_request(rows) };
        self.rig.client.clone().put_rows(request).await.unwrap().into_inner().refusal.map(|refusal| refusal.reason)
    }

    /// Sorted as text.
    pub async fn rows(&self) -> Vec<String> {
        let request = v1::ScanRowsRequest { schema_version: self.schema.version, ..self.rig.scan_request() };
        let pages: Vec<_> =
            self.rig.client.clone().scan_rows(request).await.unwrap().into_inner().try_collect().await.unwrap();
        sorted(pages.into_iter().flat_map(|page| page.rows).map(|row| line(&row.into_texts())))
    }

    /// Checks that the engine holds this schema and nothing staged, and that its indexes match its rows.
    pub async fn verify(&self, context: &str) {
        let reports = self.rig.inspect().await;
        assert!(reports.iter().all(|it| it.drift.is_empty() && it.prepared.is_none()), "{reports:?}\n{context}");
        assert!(reports.iter().any(|report| report.schema.as_ref() == Some(&self.schema)), "{context}");
        if self.rig.is_sqlite() && self.rig.file().exists() {
            let staged = "SELECT count(*) FROM sqlite_schema WHERE name GLOB '*_metasrv_staged*'";
            assert_eq!(self.rig.behind_its_back(staged), "0", "{context}");
            assert_eq!(self.rig.behind_its_back("SELECT * FROM pragma_integrity_check"), "ok", "{context}");
        }
    }
}

pub fn alter(schema: RegionSchema) -> RegionStep {
    RegionStep::Alter { schema, sources: Vec::new(), serial_fills: Vec::new() }
}

pub fn insert(rows: &[&str], on_conflict: OnConflict) -> RegionStep {
    let row = |row: &&str| row.split('|').map(|text| Value::Text(text.to_owned())).collect();
    RegionStep::Insert { rows: rows.iter().map(row).collect(), on_conflict }
}

pub fn update(column: u32, expr: Expr, filter: Option<Expr>) -> RegionStep {
    RegionStep::Update { assignments: vec![ColumnSource { column: ColumnId(column), expr }], filter }
}

pub fn unique(name: &str, column: u32) -> RegionKey {
    RegionKey { name: name.to_owned(), columns: vec![ColumnId(column)], ..RegionKey::default() }
}

fn line(cells: &[Option<impl ToString>]) -> String {
    let texts: Vec<_> = cells.iter().map(|cell| cell.as_ref().map_or("~".to_owned(), ToString::to_string)).collect();
    texts.join("|")
}

fn sorted(lines: impl Iterator<Item = String>) -> Vec<String> {
    let mut lines: Vec<_> = lines.collect();
    lines.sort();
    lines
}

/// Writes some rows. Each must be refused exactly if the table would refuse it, or the staged steps after it.
async fn write(region: &Direct<'_>, table: &mut Table, staged: &[model::Step], random: &mut Rng, log: &mut String) {
    for _ in 0..4 {
        let row = table.random_row(random);
        let expected = table.put(&row).filter(|table| table.run(staged).is_ok());
        let refusal = region.put(&[line(&row)]).await;
        *log += &format!("put {}: {refusal:?}\n", line(&row));
        assert_eq!(refusal.is_none(), expected.is_some(), "{log}");
        *table = expected.unwrap_or_else(|| table.clone());
    }
}

async fn random_steps_and_writes_agree_with_a_model(mut rig: Rig) {
    let (mut applied, mut refused) = (0, 0);
    rig.sql("CREATE TABLE host (a int)").await;
    let seeds = if metasrv_testing::long() { 400 } else { 20 };
    for seed in 0..seeds {
        let (mut random, mut log) = (Rng::with_seed(seed), format!("seed {seed}\n"));
        let key = ["", "PRIMARY KEY"][seed as usize % 2];
        let host = if seed % 3 == 0 { "WITH (on_physical_table = host)" } else { "" };
        rig.sql(&format!("DROP TABLE IF EXISTS t; CREATE TABLE t (id bigint {key}, a smallint, b text) {host}")).await;
        let mut region = Direct::new(&mut rig);
        let mut table = Table::new(region.schema.clone());
        for _ in 0..6 {
            if random.u8(..4) > 0 {
                write(&region, &mut table, &[], &mut random, &mut log).await;
            }
            let (change, steps) = table.random_change(&mut random);
            let (change, expected) = (Arc::new(change), table.run(&steps).err());
            log += &format!("{}\n", serde_json::to_string(&change.steps).unwrap());
            let is_prepared = expected.is_some() || random.u8(..5) > 0;
            if is_prepared {
                let error = region.prepare(&change).await.err();
                log += &format!("prepare: {error:?}, and the model refuses step {expected:?}\n");
                assert_eq!(error.as_ref().map(|it| it.kind), expected.map(|_| RegionErrorKind::BadData), "{log}");
                // Rows go through all steps one at a time, so a later step may be the first to meet a bad row.
                assert!(error.and_then(|it| it.step).is_none_or(|step| Some(step as usize) >= expected), "{log}");
            }
            if is_prepared && expected.is_none() {
                if random.u8(..10) == 0 {
                    region.rig.restart().await;
                }
                write(&region, &mut table, &steps, &mut random, &mut log).await;
            }
            if expected.is_some() || random.u8(..8) == 0 {
                region.send(RegionAction::Undo).await.unwrap();
                refused += usize::from(expected.is_some());
            } else {
                region.apply(&change).await.unwrap_or_else(|error| panic!("{log}{error}"));
                table = table.run(&steps).unwrap();
                table.schema.version = change.target.version;
                applied += 1;
            }
            assert_eq!(region.rows().await, sorted(table.rows.iter().map(|row| line(row))), "{log}");
            region.verify(&log).await;
        }
    }
    assert!(applied > 60 && refused > 3, "{applied} changes were applied, and {refused} refused");
}

async fn a_key_that_a_later_step_drops_holds_at_its_own(mut rig: Rig) {
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, a int)").await;
    rig.put(&["1|1", "2|1"]).await;
    let mut region = Direct::new(&mut rig);
    let keyed = alter(region.altered(|schema| schema.unique_keys.push(unique("for_now", 2))));
    let steps =
        [update(2, Expr::column("a"), None), keyed, alter(region.altered(|_| {})), update(2, Expr::integer(0), None)];
    let change = region.change(steps.to_vec());
    let error = region.prepare(&change).await.unwrap_err();
    assert_eq!((error.kind, error.step), (RegionErrorKind::BadData, Some(1)));
    assert_has(error, "for_now");
    region.send(RegionAction::Undo).await.unwrap();

    assert_eq!(region.put(&["2|2"]).await, None);
    region.prepare(&change).await.unwrap();
    assert_has(region.put(&["3|2"]).await.unwrap(), "for_now");
    region.apply(&change).await.unwrap();
    assert_eq!(region.rows().await, ["1|0", "2|0"]);
}

async fn a_write_decides_whether_an_insert_is_skipped(mut rig: Rig) {
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, a int UNIQUE)").await;
    rig.put(&["1|10"]).await;
    let mut region = Direct::new(&mut rig);
    let raise = update(2, Expr::binary(Expr::column("a"), "+", Expr::integer(100)), None);
    let change = region.change(vec![insert(&["2|10", "3|30"], OnConflict::DoNothing(Vec::new())), raise]);
    region.prepare(&change).await.unwrap();
    assert_eq!(region.put(&["1|11", "4|30"]).await, None);
    region.apply(&change).await.unwrap();
    assert_eq!(region.rows().await, ["1|111", "2|110", "4|130"]);
}

async fn a_column_takes_nulls_once_a_step_allows_them(mut rig: Rig) {
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, a int NOT NULL UNIQUE)").await;
    rig.put(&["1|10"]).await;
    let mut region = Direct::new(&mut rig);
    let nullable = alter(region.altered(|schema| schema.columns[1].not_null = false));
    let rows = vec![vec![Value::Text("2".to_owned()), Value::Null]];
    let null = RegionStep::Insert { rows, on_conflict: OnConflict::DoNothing(Vec::new()) };
    let change = region.change(vec![nullable, null, update(2, Expr::column("id"), None)]);
    region.prepare(&change).await.unwrap();
    region.apply(&change).await.unwrap();
    assert_eq!(region.rows().await, ["1|1", "2|2"]);
}

fn add_serial(region: &Direct, cycle: Option<(i64, i64)>) -> RegionStep {
    let id = ColumnId(9);
    let column =
        RegionColumn { id, name: "n".to_owned(), data_type: DataType::SmallInt, not_null: true, collation: None };
    let serial_fills = vec![SerialFill { column: id, sequence: SequenceId(1), increment: 1, cycle }];
    RegionStep::Alter {
        schema: region.altered(|schema| schema.columns.push(column)),
        sources: Vec::new(),
        serial_fills,
    }
}

async fn numbers(region: &Direct<'_>) -> Vec<String> {
    sorted(region.rows().await.iter().map(|row| row.split_once('|').unwrap().1.to_owned()))
}

async fn a_serial_fill_is_checked_with_its_real_values(mut rig: Rig) {
    rig.sql("CREATE TABLE t (id int)").await;
    rig.put(&["1", "2"]).await;
    let mut region = Direct::new(&mut rig);
    let change = region.change(vec![add_serial(&region, None)]);
    assert_eq!(region.prepare(&change).await, Ok(2));
    region.first_values = vec![32_767];
    let error = region.prepare(&change).await.unwrap_err();
    assert_eq!(error.kind, RegionErrorKind::BadData);
    assert_has(error, "out of range");
    region.first_values = vec![32_766];
    region.prepare(&change).await.unwrap();
    region.apply(&change).await.unwrap();
    assert_eq!(numbers(&region).await, ["32766", "32767"]);
}

async fn a_serial_fill_cycles_and_numbers_inserted_rows(mut rig: Rig) {
    rig.sql("CREATE TABLE t (id int)").await;
    rig.put(&["1", "2", "3"]).await;
    let mut region = Direct::new(&mut rig);
    let change = region.change(vec![insert(&["4", "5"], OnConflict::Refuse), add_serial(&region, Some((1, 4)))]);
    assert_eq!(region.prepare(&change).await, Ok(3));
    region.first_values = vec![3];
    region.prepare(&change).await.unwrap();
    region.apply(&change).await.unwrap();
    assert_eq!(numbers(&region).await, ["1", "2", "3", "3", "4"]);
}

async fn a_later_step_sees_the_labels_that_an_earlier_one_added(mut rig: Rig) {
    rig.sql("CREATE TYPE e AS ENUM ('b', 'c'); CREATE TABLE t (id int, x e)").await;
    rig.put(&["1|b", "2|c"]).await;
    let mut region = Direct::new(&mut rig);
    let with_labels = |labels: [&str; 3]| {
        alter(region.altered(|schema| {
            let DataType::Enum(reference) = &mut schema.columns[1].data_type else { unreachable!() };
            Arc::make_mut(reference).labels = labels.map(str::to_owned).into();
        }))
    };
    let change = region.change(vec![with_labels(["a", "b", "c"]), with_labels(["a", "B", "c"])]);
    region.prepare(&change).await.unwrap();
    region.apply(&change).await.unwrap();
    assert_eq!(region.rows().await, ["1|B", "2|c"]);
}
