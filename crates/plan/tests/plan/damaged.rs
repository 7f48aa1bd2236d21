//! Seeded damage to SQL and stored objects. Each is accepted or refused, with no panic and on a worker's stack.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use metasrv_catalog::region::*;
use metasrv_catalog::*;
use metasrv_plan::*;
use metasrv_sql::Dialect;
use metasrv_testing::survives;
use metasrv_types::*;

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
            locks(catalog, [&statement.task].into_iter(), true);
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
