//! Catalog reads, and the watch within one term.

use metasrv_catalog::Edit;
use metasrv_proto::limits::MAX_RESERVED_VALUES;
use metasrv_proto::v1;
use tonic::{Code, Streaming};

use crate::cluster::{Cluster, Server, drain, name, next};

pub async fn watch(server: &Server, after_revision: Option<u64>) -> Streaming<v1::WatchCatalogResponse> {
    server.catalog().watch_catalog(v1::WatchCatalogRequest { after_revision }).await.unwrap().into_inner()
}

/// A message's edits, as `+table default.public.t`.
pub fn edits(message: &v1::WatchCatalogResponse) -> Vec<String> {
    let describe = |edit: &v1::CatalogEdit| match edit.clone().try_into().unwrap() {
        Edit::Put(object) => format!("+{object}"),
        Edit::Remove(object) => format!("-{object}"),
    };
    message.edits.iter().map(describe).collect()
}

#[tokio::test]
async fn a_table_comes_with_what_a_row_client_needs() {
    let cluster = Cluster::start(1).await;
    let server = &cluster.servers[0];
    server.run("CREATE TABLE t (id serial PRIMARY KEY) PARTITION BY HASH (id) PARTITIONS 3").await;

    let found = server.table("t").await.unwrap();
    let table = metasrv_catalog::Table::try_from(found.table.unwrap()).unwrap();
    assert_eq!(found.nodes, server.nodes().await.unwrap());
    assert_eq!((found.nodes[0].regions, found.nodes[0].engine()), (3, v1::EngineKind::Sqlite));
    assert!(!found.cluster_id.is_empty());

    let sequence = Some(table.columns[0].default.as_ref().unwrap().sequences()[0].into());
    let reserve = async |count| {
        let request = v1::ReserveSequenceValuesRequest { sequence: sequence.clone(), count };
        server.catalog().reserve_sequence_values(request).await.map(|response| response.into_inner().values)
    };
    assert_eq!(reserve(3).await.unwrap(), [1, 2, 3]);
    assert_eq!(reserve(0).await.unwrap(), [4]);
    assert_eq!(reserve(MAX_RESERVED_VALUES + 1).await.unwrap_err().code(), Code::OutOfRange);

    let request = v1::ListRegionsRequest { table: name("t"), ..Default::default() };
    let regions = drain(server.catalog().list_regions(request).await).await.unwrap().remove(0).regions;
    assert_eq!(regions.len(), 3);
    for (region, route) in regions.iter().zip(&table.routes) {
        assert_eq!((region.id, &region.address), (route.region.0, &found.nodes[0].address));
        assert!(region.location.ends_with(&format!("{}.db", region.id)), "{region:?}");
    }
    assert_eq!(drain(server.catalog().verify(v1::VerifyRequest::default()).await).await.unwrap(), []);
}

#[tokio::test]
async fn listings_are_by_name_and_refuse_what_does_not_exist() {
    let cluster = Cluster::start(1).await;
    let server = &cluster.servers[0];
    server.run("CREATE DATABASE app; CREATE TABLE app.public.z ()").await;
    server.run("CREATE SCHEMA s; CREATE TABLE s.c (); CREATE TABLE b ()").await;
    let tables = async |database: &str, schema: &str| {
        let request = v1::ListTablesRequest { database: database.into(), schema: schema.into(), dropped: false };
        let pages = drain(server.catalog().list_tables(request).await).await.map_err(|status| status.code())?;
        Ok(pages.into_iter().flat_map(|page| page.tables).map(|table| table.name.unwrap().name).collect::<String>())
    };
    assert_eq!(tables("", "").await, Ok("zbc".to_owned()));
    assert_eq!(tables("default", "").await, Ok("bc".to_owned()));
    assert_eq!(tables("", "s").await, Ok("c".to_owned()));
    assert_eq!(tables("app", "s").await, Err(Code::NotFound));
    assert_eq!(tables("nowhere", "").await, Err(Code::NotFound));
    assert_eq!(server.table("c").await.unwrap_err().code(), Code::NotFound);

    let databases = drain(server.catalog().list_databases(v1::ListDatabasesRequest {}).await).await.unwrap();
    assert_eq!(databases[0].databases.iter().map(|database| &database.name).collect::<Vec<_>>(), ["app", "default"]);
    let schemas = drain(server.catalog().list_schemas(v1::ListSchemasRequest::default()).await).await.unwrap();
    assert_eq!(schemas[0].schemas.len(), 3);
    let dump = v1::DumpRequest { database: "nowhere".into(), postgres: false };
    assert_eq!(drain(server.catalog().dump(dump).await).await.unwrap_err().code(), Code::NotFound);
}

#[tokio::test]
async fn a_watch_starts_with_a_snapshot_and_resumes_without_a_gap() {
    let cluster = Cluster::start(1).await;
    let server = &cluster.servers[0];
    let mut live = watch(server, None).await;
    let snapshot = next(&mut live).await;
    assert!(snapshot.reset);
    assert_eq!(edits(&snapshot).len(), 2);

    server.run("CREATE TABLE a (id int); COMMIT; ALTER TABLE a RENAME TO b; COMMIT; DROP TABLE b").await;
    let changes = [next(&mut live).await, next(&mut live).await, next(&mut live).await];
    assert!(changes.iter().all(|change| !change.reset));
    assert_eq!(
        changes.iter().flat_map(edits).collect::<Vec<_>>(),
        ["+table default.public.a", "+table default.public.b", "-table default.public.b"]
    );

    let mut resumed = watch(server, changes[0].revision).await;
    assert_eq!([next(&mut resumed).await, next(&mut resumed).await], changes[1..]);
    let current = next(&mut watch(server, changes[2].revision).await).await;
    assert_eq!(current, v1::WatchCatalogResponse { revision: changes[2].revision, ..Default::default() });
    let unknown_revision = next(&mut watch(server, Some(u64::MAX)).await).await;
    assert!(unknown_revision.reset && unknown_revision.revision == changes[2].revision);
}

#[tokio::test]
async fn a_large_catalog_comes_in_pieces() {
    let cluster = Cluster::start(1).await;
    let server = &cluster.servers[0];
    let comment = "語".repeat(10_000);
    let table = |number| format!("CREATE TABLE t{number} (); COMMENT ON TABLE t{number} IS '{comment}';");
    server.run(&(0..20).map(table).collect::<String>()).await;

    let pieces = drain(server.catalog().dump(v1::DumpRequest::default()).await).await.unwrap();
    assert!(pieces.len() > 1);
    assert_eq!(pieces.into_iter().map(|piece| piece.sql).collect::<String>().matches(&comment).count(), 20);

    let mut stream = watch(server, None).await;
    let mut snapshot = vec![next(&mut stream).await];
    while snapshot.last().unwrap().revision.is_none() {
        snapshot.push(next(&mut stream).await);
    }
    assert!(snapshot.len() > 1 && snapshot[0].reset && snapshot[1..].iter().all(|message| !message.reset));
    assert_eq!(snapshot.iter().flat_map(edits).count(), 22);
}
