//! Change events from a real slot.

use metasrv_catalog::job::{ChangeEvent, EventRow, EventType, Lsn, ReplicaIdentity};
use metasrv_stream::reader::{ChangeStream, Projection, Received};
use metasrv_testing::PATIENCE;
use metasrv_types::Value;
use serde_json::json;

use super::rig::{Rig, SLOT};

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn every_kind_of_event_is_decoded_and_survives_json() {
    let rig = Rig::new("CREATE TYPE mood AS ENUM ('ok'); CREATE TABLE t (id int PRIMARY KEY, mood mood, x real)").await;
    let script = "SELECT pg_replication_origin_create('elsewhere'), pg_replication_origin_session_setup('elsewhere');
        BEGIN;
        SELECT pg_replication_origin_xact_setup('0/ABC', now());
        INSERT INTO t VALUES (1, 'ok', 1.5); UPDATE t SET x = NULL; DELETE FROM t;
        SELECT pg_logical_emit_message(true, 'greeting', 'hi');
        TRUNCATE t;
        COMMIT;";
    rig.server.admin_sql(&rig.database, script);
    let projection = Projection {
        relation_oid: rig.value("SELECT 't'::regclass::oid").await.parse().unwrap(),
        key_columns: vec!["id".into()],
        blank_row: EventRow::new(["id", "mood", "x"].map(String::from).into(), vec![Value::Null; 3]),
    };
    let mut stream = ChangeStream::start(&rig.source.connection, None, rig.client.version(), SLOT, Lsn(0), projection)
        .await
        .unwrap();
    let mut events = Vec::<ChangeEvent>::new();
    while events.len() < 3 || events.last().unwrap().event_type_str() != "commit" {
        if let Received::Event(event, _) = tokio::time::timeout(PATIENCE, stream.next()).await.unwrap().unwrap() {
            events.push(event);
        }
    }

    let of_kind = |kind: &str| events.iter().rfind(|event| event.event_type_str() == kind).expect(kind);
    let field = |kind: &str, name: &str| serde_json::to_value(of_kind(kind)).unwrap()[name].clone();
    assert_eq!(field("insert", "data"), json!({"id": 1, "mood": "ok", "x": 1.5}));
    assert_eq!(field("update", "old_data"), field("insert", "data"));
    assert_eq!(field("update", "new_data"), json!({"id": 1, "mood": "ok", "x": null}));
    assert_eq!(field("delete", "old_data"), field("update", "new_data"));
    assert_eq!(of_kind("delete").replica_identity(), Some(ReplicaIdentity::Full));
    assert_eq!(of_kind("update").key_columns(), Some(&["id".to_owned()][..]));
    assert!(of_kind("insert").lsn < of_kind("update").lsn);
    assert_eq!(field("truncate", "tables"), json!(["public.t"]));
    assert_eq!(field("relation", "columns")[0], json!({"name": "id", "type_oid": 23, "type_modifier": -1}));
    assert_eq!(field("type", "name"), "mood");
    assert_eq!((field("origin", "name"), field("origin", "origin_lsn")), (json!("elsewhere"), json!("0/ABC")));
    assert_eq!(field("begin", "final_lsn"), field("commit", "commit_lsn"));
    let message = EventType::Message { transactional: true, prefix: "greeting".into(), content: b"hi".into() };
    assert_eq!(of_kind("message").event_type, message);
    for event in &events {
        assert_eq!(&serde_json::from_str::<ChangeEvent>(&serde_json::to_string(event).unwrap()).unwrap(), event);
    }
}
