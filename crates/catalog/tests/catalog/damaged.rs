//! Seeded damage to SQL, stored objects and rows. Each is accepted or refused, with no panic and on a worker's stack.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;

use metasrv_catalog::*;
use metasrv_sql::Dialect;
use metasrv_testing::Mutator;

use crate::generate::{Context, samples};
use crate::scenarios::all_statements;
use crate::session::{Session, try_task};

/// Every statement of the scenarios, with the catalog that it met.
static MOMENTS: LazyLock<Vec<(Catalog, String)>> = LazyLock::new(|| {
    let mut moments = Vec::new();
    for script in all_statements() {
        let mut session = Session::new(EngineKind::Postgres);
        for sql in script {
            let before = session.catalog.clone();
            let _ = try_task(&sql).map(|task| session.run(&task));
            moments.push((before, sql));
        }
    }
    moments
});

/// Runs `case` for each seed. It makes its input, and then what reads it, which says whether it was accepted.
fn survives<R: FnOnce(&str) -> bool>(seeds: u64, mut case: impl FnMut(&mut Mutator) -> (String, R)) {
    let (mut accepted, mut panics) = (0, Vec::new());
    for mut mutator in Mutator::seeds(seeds) {
        let (input, read) = case(&mut mutator);
        match catch_unwind(AssertUnwindSafe(|| read(&input))) {
            Ok(was_accepted) => accepted += u64::from(was_accepted),
            Err(_) => panics.push(input.chars().take(2000).collect::<String>()),
        }
    }
    assert!(panics.is_empty(), "{} inputs panic:\n{}", panics.len(), panics.join("\n"));
    assert!(accepted > seeds / 50, "only {accepted} inputs got past the first check");
}

fn print(catalog: &Catalog) {
    for dialect in [Dialect::Metasrv, Dialect::Postgres] {
        metasrv_sql::dump(catalog, DEFAULT_DATABASE, dialect, &BTreeMap::new());
    }
}

#[test]
fn damaged_sql_is_planned_or_refused() {
    survives(6000, |mutator| {
        let (catalog, sql) = mutator.pick(&MOMENTS);
        let read = move |sql: &str| {
            let Some(statement) = metasrv_sql::parse(sql, DEFAULT_DATABASE).statements.pop() else { return false };
            let mut environment = ScratchEnvironment::after(catalog, vec![(NodeId(1), EngineKind::Sqlite)]);
            locks(catalog, &statement.task);
            let Ok(change) = plan(catalog, &statement.task, &mut environment) else { return false };
            let mut after = catalog.clone();
            environment.apply(&mut after, &change);
            print(&after);
            true
        };
        (mutator.words(sql), read)
    });
}

#[test]
fn a_damaged_object_is_loaded_or_refused() {
    survives(4000, |mutator| {
        let (catalog, _) = mutator.pick(&MOMENTS);
        let intact = *mutator.pick(&catalog.objects().collect::<Vec<_>>());
        let read = move |json: &str| {
            let Ok(object) = serde_json::from_str::<Object>(json) else { return false };
            if let Object::Table(table) = &object {
                let _ = (table.region_schema(), table.partition.router(&table.column_types()));
            }
            let mut loaded = catalog.clone();
            loaded.apply(&Edit::Remove(intact.clone()));
            loaded.apply(&Edit::Put(object.clone()));
            print(&loaded);
            loaded.apply(&Edit::Remove(object));
            true
        };
        (mutator.json(&serde_json::to_string(intact).unwrap()), read)
    });
}

#[test]
fn a_damaged_row_fits_or_is_refused_and_what_fits_reads_back_alike() {
    let mut samples = samples();
    samples.retain(|sample| !sample.values.is_empty());
    survives(6000, |mutator| {
        let (mut columns, mut values) = (Vec::new(), Vec::new());
        for name in ["a", "b", "c"] {
            let sample = mutator.pick(&samples);
            let data_type = &sample.data_type;
            columns.push(RowColumn { name, data_type, nullable: true, default: None, generated_always: false });
            values.push(mutator.pick(&sample.values).clone());
        }
        let read = move |json: &str| {
            let Ok(row) = fit_json_row(&columns, json, &mut Context::default()) else { return false };
            let texts: Vec<_> = row.iter().map(Value::to_text).collect();
            let on_datanode = fit_text_row(&columns, &texts).unwrap();
            assert_eq!((encode_key(&on_datanode), &on_datanode), (encode_key(&row), &row));
            true
        };
        (mutator.json(&row_to_json(["a", "b", "c"], &values)), read)
    });
}

#[test]
fn a_damaged_stored_value_is_read_or_refused() {
    let values: Vec<_> = samples().into_iter().flat_map(|sample| sample.values).collect();
    survives(6000, |mutator| {
        let intact = serde_json::to_string(mutator.pick(&values)).unwrap();
        let read = |json: &str| {
            let Ok(value) = serde_json::from_str::<Value>(json) else { return false };
            !value.to_json().is_empty() && !encode_key([&value]).is_empty()
        };
        (mutator.json(&intact), read)
    });
}
