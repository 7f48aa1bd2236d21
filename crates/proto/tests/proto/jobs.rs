//! Sources and jobs on the wire.

use metasrv_catalog::job::{Job, SnapshotSplit, SourceColumn, SourceDescription, SourceTable};
use metasrv_catalog::{Catalog, Object, Task};
use metasrv_plan::{ScratchEnvironment, bootstrap, plan, source_queries};
use metasrv_proto::v1;
use metasrv_types::TypeName;

use crate::round_trip;

const SCRIPT: &str = "
    CREATE SOURCE s WITH (connector = 'postgres', url = 'postgres://app@db/shop', password_secret = 'shop');
    CREATE TABLE t (*) FROM s TABLE 't' WITH (relation = true);
    CREATE TABLE u (id int PRIMARY KEY);
    CREATE SINK a FROM t (id) WITH (connector = 'jsonl', path = 'a');
    CREATE SINK b FROM t WITH (connector = 'postgres', url = 'postgres://db', table = 'b', auto_refresh_schema = true);
    CREATE SINK c INTO u AS SELECT id FROM t WHERE id > 0;
    ALTER SOURCE s RESET (password_secret);
    ALTER TABLE t DROP CONNECTOR;
    DROP SINK a;
    DROP SOURCE s";

#[test]
fn stream_tasks_and_their_objects_survive() {
    let (mut catalog, mut environment) = (Catalog::default(), ScratchEnvironment::default());
    bootstrap(&mut environment).iter().for_each(|edit| catalog.apply(edit));
    let id = SourceColumn { name: "id".to_owned(), data_type: TypeName::new("int4"), not_null: true };
    let table = Some(SourceTable { columns: vec![id], primary_key: vec!["id".to_owned()] });
    let script = metasrv_sql::parse(SCRIPT, "default");
    assert_eq!(script.problems, []);
    for task in script.statements.into_iter().map(|statement| statement.task) {
        assert_eq!(round_trip::<v1::Task, _>(&task), task);
        for query in source_queries(&catalog, &task) {
            environment.describe(query, SourceDescription { table: table.clone() });
        }
        let change = plan(&catalog, &task, &mut environment).unwrap();
        environment.apply(&mut catalog, &change);
        for object in catalog.objects() {
            assert_eq!(round_trip::<v1::CatalogObject, Object>(object), *object);
        }
        for mut job in catalog.jobs().map(|job| Job::clone(job)) {
            let Some(reader) = job.source_mut() else { continue };
            reader.snapshot.splits.push(SnapshotSplit { after: Some(vec![String::new()]), through: None });
            assert_eq!(round_trip::<v1::Job, _>(&job), job);
        }
    }
}

#[test]
fn a_password_is_refused_before_it_becomes_a_task() {
    let name = Some(v1::Name { name: "s".to_owned(), ..Default::default() });
    let url = "postgres://app:hunter2@db/shop".to_owned();
    let connection = Some(v1::Connection { url: url.clone(), password_secret: None });
    let target = v1::create_sink::Postgres { connection: connection.clone(), ..Default::default() };
    let target = Some(v1::create_sink::Target::Postgres(target));
    for task in [
        v1::task::Task::CreateSource(v1::CreateSource { name: name.clone(), if_not_exists: false, connection }),
        v1::task::Task::AlterSource(v1::AlterSource { name: name.clone(), url: Some(url), ..Default::default() }),
        v1::task::Task::CreateSink(v1::CreateSink { name: name.clone(), from: name, target, ..Default::default() }),
    ] {
        let refusal = Task::try_from(v1::Task { task: Some(task) }).unwrap_err().to_string();
        assert!(refusal.contains("password_secret") && !refusal.contains("hunter2"), "{refusal}");
    }
}
