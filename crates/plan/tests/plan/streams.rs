//! The plans of stream jobs, field by field, and the source that every session sees. Refusals are in the scenarios.

use std::collections::BTreeMap;

use metasrv_catalog::job::{
    Connection, Job, JobWork, ReplaceStreamJobPlan, Repoint, SinkFragment, SourceColumn, SourceDescription,
    SourceQuery, SourceTable,
};
use metasrv_catalog::region::EngineKind;
use metasrv_catalog::{Catalog, Change, CreateSource, Table, Task};
use metasrv_plan::{PlanErrorKind, ScratchEnvironment, plan, source_queries};
use metasrv_sql::{Dialect, dump};
use metasrv_types::{FragmentId, NodeId, TypeName};

use crate::session::{Session, task};

const SHOP: &str = "
    CREATE SOURCE shop WITH (connector = 'postgres', url = 'postgres://app@db/shop', password_secret = 'shop');
    CREATE TABLE orders (id bigint, total numeric) FROM shop TABLE 'orders' PARTITION BY HASH (id) PARTITIONS 2;
    CREATE TABLE follows (*) FROM shop TABLE 'follows' WITH (relation = true);
    CREATE TABLE big (id bigint PRIMARY KEY, total numeric, seen timestamptz DEFAULT now());
    CREATE SINK audit FROM orders WITH (connector = 'jsonl', path = 'it''s/audit.jsonl');
    CREATE SINK copy FROM orders
        WITH (connector = 'postgres', url = 'postgres://db/copy', table = '\"A b\".c', auto_refresh_schema = true);
    CREATE SINK feed INTO big AS SELECT id, total * 2 AS doubled FROM orders WHERE total > 100";

/// `follows` joins two tables, and any other table looks like `orders`. A host named `old` lacks the later columns.
pub fn describe(query: &SourceQuery) -> SourceDescription {
    let table = query.table.as_ref().map(|table| {
        let (mut columns, key) = match table.name.as_str() {
            "follows" => (vec![("fan", "int4"), ("idol", "int4")], vec!["fan", "idol"]),
            _ => (vec![("id", "int8"), ("total", "numeric"), ("note", "text"), ("count", "int4")], vec!["id"]),
        };
        if query.connection.url.contains("@old/") {
            columns.truncate(2);
        }
        let column = |(name, data_type): (&str, &str)| SourceColumn {
            name: name.to_owned(),
            data_type: TypeName::new(data_type),
            not_null: key.contains(&name),
        };
        let columns = columns.into_iter().map(column).collect();
        SourceTable { columns, primary_key: key.into_iter().map(str::to_owned).collect() }
    });
    SourceDescription { table }
}

/// Every job holds its tables as their regions are, and names the fragments that now materialize them.
pub fn check_wiring(catalog: &Catalog) {
    let materializer = |held: &Table| {
        let table = catalog.table_by_id(held.id).unwrap();
        assert_eq!((&held.name, held.region_schema()), (&table.name, table.region_schema()));
        catalog.table_job(table.id).unwrap().fragments.last().unwrap().id
    };
    for job in catalog.jobs() {
        assert_eq!(catalog.job(&job.name), Some(job));
        if let Some(own) = job.materialize() {
            assert_eq!(materializer(&own.table), job.fragments.last().unwrap().id);
            assert_eq!(own.input.is_some(), job.source().is_some());
        }
        if let Some(reader) = job.source() {
            assert_eq!(reader.connection, catalog.source_by_id(reader.source).unwrap().connection);
            assert!(reader.split.is_some());
        }
        if let Some(merge) = job.merge() {
            assert_eq!(merge.upstream, materializer(&merge.table));
        }
        if let Some(SinkFragment::Table { downstream, table, .. }) = job.sink() {
            assert_eq!(*downstream, materializer(table));
        }
    }
}

fn job(session: &Session, name: &str) -> Job {
    Job::clone(session.catalog.job(&name.parse().unwrap()).unwrap())
}

fn run(session: &mut Session, sql: &str) -> Change {
    session.run(&task(sql)).unwrap().0
}

fn only_replacement(change: &Change) -> &ReplaceStreamJobPlan {
    let [plan] = change.replacements().collect::<Vec<_>>()[..] else { panic!("{:?}", change.jobs) };
    plan
}

fn materializer(plan: &ReplaceStreamJobPlan) -> FragmentId {
    plan.new_fragments.fragments.last().unwrap().id
}

#[test]
fn adding_a_column_replaces_the_reader_and_rewires_every_sink() {
    let mut session = Session::after(SHOP);
    let (old, sinks) = (job(&session, "orders"), ["audit", "copy", "feed"].map(|name| job(&session, name)));
    let change = run(&mut session, "ALTER TABLE orders ADD note text");
    let plan = only_replacement(&change);

    assert_eq!((change.edits.len(), change.regions.len()), (0, 1));
    assert_eq!((plan.old_job(), plan.new_job()), (old.clone(), job(&session, "orders")));
    assert_eq!((plan.fragment_changes().len(), plan.fragment_replacements().len()), (7, 2));
    let to = materializer(plan);
    assert_eq!(plan.replace_upstream, sinks.each_ref().map(|s| Repoint { job: s.id, fragment: s.fragments[0].id, to }));
    assert_eq!(plan.auto_refresh_schema_sinks, [sinks[1].id]);
    assert!(plan.upstream_fragment_downstreams.is_empty() && plan.to_drop_state_table_ids.is_empty());

    let (new, temporary) = (plan.new_job(), plan.temporary_job());
    assert_eq!((new.version, new.node, new.source().unwrap().snapshot_requests), (2, old.node, 2));
    assert_eq!(new.source().unwrap().split, old.source().unwrap().split);
    assert_eq!(new.materialize().unwrap().input, old.materialize().unwrap().input);
    assert!(temporary.id != new.id && temporary.source().unwrap().split.is_none());
    assert!(sinks.iter().all(|sink| job(&session, &sink.name.name).version == 2));
}

#[test]
fn a_temporary_job_is_found_only_by_its_id() {
    let mut session = Session::after(SHOP);
    let change = plan(&session.catalog, &task("CREATE INDEX ON orders (total)"), &mut session.environment).unwrap();
    let (temporary, real) = (only_replacement(&change).temporary_job(), job(&session, "orders"));
    let listed = session.catalog.jobs().count();
    session.catalog.apply(&metasrv_catalog::Edit::Put(metasrv_catalog::Object::Job(temporary.clone().into())));
    assert!(session.catalog.job_by_id(temporary.id).is_some());
    assert_eq!((job(&session, "orders"), session.catalog.jobs().count()), (real, listed));
}

#[test]
fn dropping_the_connector_drops_the_input_and_asks_nothing_of_the_source() {
    let mut session = Session::after(SHOP);
    let (sql, old) = ("ALTER TABLE orders DROP CONNECTOR", job(&session, "orders"));
    assert_eq!(source_queries(&session.catalog, &task(sql)), []);
    let change = run(&mut session, sql);
    let plan = only_replacement(&change);
    assert_eq!(plan.to_drop_state_table_ids, [old.materialize().unwrap().input.unwrap()]);
    assert_eq!((plan.new_job().actor(), &plan.init_split_assignment), (None, &None));
    assert!(change.regions.is_empty() && plan.auto_refresh_schema_sinks.is_empty());
}

#[test]
fn a_sink_into_a_table_replaces_its_job_and_is_attached_with_the_earlier_ones() {
    let mut session = Session::after(SHOP);
    let change = run(&mut session, "CREATE SINK small INTO big AS SELECT id FROM orders WHERE total < 0");
    let (plan, sinks) = (only_replacement(&change), ["feed", "small"].map(|name| job(&session, name)));
    let attached = sinks.each_ref().map(|s| Repoint { job: s.id, fragment: s.fragments[2].id, to: materializer(plan) });
    assert_eq!(plan.upstream_fragment_downstreams, attached);
    assert_eq!(sinks.each_ref().map(|sink| sink.version), [2, 1]);
    assert_eq!(change.jobs[0], JobWork::Create(sinks[1].clone().into()));
}

#[test]
fn moving_a_source_asks_for_each_slot_at_the_new_address() {
    let mut session = Session::after(SHOP);
    let sql = "ALTER SOURCE shop SET (url = 'postgres://app@new/shop')";
    let slots = ["orders", "follows"].map(|name| job(&session, name).source().unwrap().split.clone().unwrap().slot);
    let queries = source_queries(&session.catalog, &task(sql));
    assert!(queries.iter().all(|query| query.connection.url.contains("@new/")));
    assert_eq!(queries.into_iter().filter_map(|query| query.slot).collect::<Vec<_>>(), slots);
    assert_ne!(slots[0].rsplit('_').next(), slots[1].rsplit('_').next());
    assert_eq!(run(&mut session, sql).replacements().count(), 2);
}

#[test]
fn a_reader_whose_node_is_dead_is_replaced_on_a_live_one() {
    let mut session = Session::after(SHOP);
    session.environment = ScratchEnvironment::after(&session.catalog, vec![(NodeId(9), EngineKind::Sqlite)]);
    let change = run(&mut session, "ALTER TABLE orders RENAME TO sales");
    let plan = only_replacement(&change);
    assert_eq!((plan.old_fragments.node, plan.new_fragments.node), (NodeId(1), NodeId(9)));
}

#[test]
fn two_sinks_race_for_neither_a_file_nor_a_cycle() {
    let tables = ["a", "b", "c", "d"].map(|name| format!("CREATE TABLE {name} (id int PRIMARY KEY);")).concat();
    let session = Session::after(&format!("{tables} CREATE SINK ab INTO b FROM a; CREATE SINK cd INTO d FROM c"));
    for pair in [
        ["CREATE SINK bc INTO c FROM b", "CREATE SINK da INTO a FROM d"],
        [
            "CREATE SINK x FROM a WITH (connector = 'jsonl', path = 'log')",
            "CREATE SINK y FROM c WITH (connector = 'jsonl', path = 'LOG')",
        ],
    ] {
        let [left, right] = pair.map(|sql| session.locks(&task(sql)));
        assert!(
            left.iter().any(|a| right.iter().any(|b| a.resource == b.resource && (a.exclusive || b.exclusive))),
            "{pair:?}"
        );
    }
}

#[test]
fn a_typed_task_cannot_bring_a_password() {
    let connection = Connection { url: "postgres://app:hunter2@db/shop".to_owned(), password_secret: None };
    let task = Task::CreateSource(CreateSource { name: "s".parse().unwrap(), if_not_exists: false, connection });
    let mut session = Session::after("");
    assert_eq!(source_queries(&session.catalog, &task), []);
    let refusal = session.run(&task).unwrap_err();
    assert!(refusal.kind() == PlanErrorKind::Invalid && !refusal.message().contains("hunter2"), "{refusal}");
}

#[test]
fn a_dump_round_trips_and_its_postgres_form_has_plain_tables() {
    let dumped = |session: &Session, dialect| dump(&session.catalog, "default", dialect, &BTreeMap::new()).unwrap();
    let session = Session::after(&format!("{SHOP}; ALTER TABLE orders ADD note text; CREATE INDEX ON orders (note)"));
    let text = dumped(&session, Dialect::Metasrv);
    let loaded = Session::after(&text);
    assert_eq!(dumped(&loaded, Dialect::Metasrv), text);
    assert_eq!(loaded.catalog.jobs().count(), session.catalog.jobs().count());
    assert!(text.contains("FROM public.orders (id, total) WITH") && text.contains("relation = true"), "{text}");
    let plain = Session::after(&dumped(&session, Dialect::Postgres).replace("SET ", "-- ").replace("';\n", "\n"));
    assert_eq!((plain.catalog.table_count(), plain.catalog.jobs().count()), (3, 0));
}
