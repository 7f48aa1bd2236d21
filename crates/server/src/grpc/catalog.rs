//! CatalogService. A read holds the catalog only to collect shared objects, and converts them as it sends them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use async_trait::async_trait;
use metasrv_catalog::{Catalog, Edit, Route, Schema, Table};
use metasrv_ddl::{CatalogUpdate, Finding, FindingKind, Leader, NodeInfo, Sizes};
use metasrv_proto::limits::MAX_RESERVED_VALUES;
use metasrv_proto::status::Reason;
use metasrv_proto::v1;
use metasrv_proto::v1::catalog_service_server::CatalogService;
use metasrv_sql::Dialect;
use metasrv_types::{DEFAULT_DATABASE, NodeId, QualifiedName, SchemaName, quote_identifier};
use tonic::Request;

use super::api::{Api, Reply, Sink, Stream, take_page};
use super::refusal::{Refusal, Result};
use super::{cluster, job};
use crate::limits::PAGE_BYTES;

#[async_trait]
impl CatalogService for Api {
    type ListDatabasesStream = Stream<v1::ListDatabasesResponse>;
    type ListSchemasStream = Stream<v1::ListSchemasResponse>;
    type ListTablesStream = Stream<v1::ListTablesResponse>;
    type ListRegionsStream = Stream<v1::ListRegionsResponse>;
    type DumpStream = Stream<v1::DumpResponse>;
    type VerifyStream = Stream<v1::VerifyResponse>;
    type WatchCatalogStream = Stream<v1::WatchCatalogResponse>;

    async fn list_databases(&self, _: Request<v1::ListDatabasesRequest>) -> Reply<Self::ListDatabasesStream> {
        self.stream(|services, sink| async move {
            let databases: Vec<_> = services.leader.read(|catalog, _| catalog.databases().cloned().collect())?;
            let databases = databases.into_iter().map(|database| v1::Database::from(&*database));
            sink.send_pages(databases, |databases| v1::ListDatabasesResponse { databases }).await
        })
        .await
    }

    async fn list_schemas(&self, request: Request<v1::ListSchemasRequest>) -> Reply<Self::ListSchemasStream> {
        self.stream(|services, sink| async move {
            let schemas = services.leader.read(|catalog, _| schemas_in(catalog, &request.get_ref().database))??;
            let schemas = schemas.into_iter().map(|schema| v1::Schema::from(&*schema));
            sink.send_pages(schemas, |schemas| v1::ListSchemasResponse { schemas }).await
        })
        .await
    }

    async fn list_tables(&self, request: Request<v1::ListTablesRequest>) -> Reply<Self::ListTablesStream> {
        let v1::ListTablesRequest { database, schema, dropped } = request.into_inner();
        self.stream(|services, sink| async move {
            let page = |tables| v1::ListTablesResponse { tables };
            if dropped {
                let tables = services.leader.read(|catalog, _| dropped_in(catalog, &database, &schema))?;
                return sink.send_pages(dropped_summaries(&services.leader, &tables).await.into_iter(), page).await;
            }
            let tables = services.leader.read(|catalog, _| tables_in(catalog, &database, &schema))??;
            sink.send_pages(tables.into_iter().map(|table| summary(&table)), page).await
        })
        .await
    }

    async fn get_table(&self, request: Request<v1::GetTableRequest>) -> Reply<v1::GetTableResponse> {
        self.call(|services| async move {
            let name = request.into_inner().name.unwrap_or_default().try_into()?;
            let (table, jobs, revision) = services.leader.read(|catalog, revision| {
                table(catalog, &name).map(|table| {
                    let running = catalog.jobs_using(table.id.into()).filter(|job| job.actor().is_some());
                    let jobs = running.map(|running| job::summary(running)).collect();
                    (table, jobs, revision)
                })
            })??;
            // Clients write to what this gives them, and such rows would be purged.
            if table.dropped.is_some() {
                let message = format!("table {name} was dropped. To bring it back, run: UNDROP TABLE {name}");
                return Err(Refusal::new(Reason::NotFound, message));
            }
            let routed: BTreeSet<_> = table.routes.iter().map(|route| route.node).collect();
            let nodes = services.leader.nodes()?;
            Ok(v1::GetTableResponse {
                table: Some((&*table).into()),
                nodes: nodes.iter().filter(|node| routed.contains(&node.id)).map(cluster::node).collect(),
                cluster_id: services.leader.cluster_id().to_owned(),
                revision,
                jobs,
            })
        })
        .await
    }

    async fn list_regions(&self, request: Request<v1::ListRegionsRequest>) -> Reply<Self::ListRegionsStream> {
        let v1::ListRegionsRequest { table: name, database, with_bytes } = request.into_inner();
        self.stream(|services, sink| async move {
            let tables = match name.map(QualifiedName::try_from).transpose()? {
                Some(name) => vec![services.leader.read(|catalog, _| table(catalog, &name))??],
                None => services.leader.read(|catalog, _| {
                    tables_in(catalog, &database, "").map(|live| [live, dropped_in(catalog, &database, "")].concat())
                })??,
            };
            let nodes: BTreeMap<_, _> = services.leader.nodes()?.into_iter().map(|node| (node.id, node)).collect();
            let sizes = sizes_of(&services.leader, if with_bytes { &tables } else { &[] }).await;
            let regions = tables.into_iter().flat_map(move |table| placements(&table, &nodes, &sizes));
            sink.send_pages(regions, |regions| v1::ListRegionsResponse { regions }).await
        })
        .await
    }

    async fn dump(&self, request: Request<v1::DumpRequest>) -> Reply<Self::DumpStream> {
        let v1::DumpRequest { database, postgres } = request.into_inner();
        let database = if database.is_empty() { DEFAULT_DATABASE.to_owned() } else { database };
        let dialect = if postgres { Dialect::Postgres } else { Dialect::Metasrv };
        let api = self.clone();
        self.stream(|services, sink| async move {
            if services.leader.is_fleet(&database) {
                return Err(Refusal::new(Reason::Invalid, "a fleet's schema is in its shards. Run pg_dump on one"));
            }
            let print = async move {
                // A copy, so that printing holds up no commit.
                let catalog = services.leader.read(|catalog, _| catalog.clone())?;
                let positions = services.leader.sequence_positions()?;
                metasrv_sql::dump(&catalog, &database, dialect, &positions).ok_or_else(|| no_database(&database))
            };
            send_text(&sink, &api.heavy(print).await?).await
        })
        .await
    }

    async fn verify(&self, request: Request<v1::VerifyRequest>) -> Reply<Self::VerifyStream> {
        let database = request.into_inner().database;
        self.stream(|services, sink| async move {
            let (leader, mut findings) = (&services.leader, Vec::new());
            if !database.is_empty() && leader.read(|catalog, _| catalog.database(&database).is_none())? {
                return Err(no_database(&database));
            }
            if !leader.is_fleet(&database) {
                findings.extend(leader.verify().await?.into_iter().map(finding));
            }
            for fleet in leader.fleets()?.into_iter().filter(|fleet| database.is_empty() || *fleet == database) {
                findings.extend(leader.verify_fleet(&fleet).await?.into_iter().map(super::fleet::finding));
            }
            sink.send_pages(findings.into_iter(), |findings| v1::VerifyResponse { findings }).await
        })
        .await
    }

    async fn reserve_sequence_values(
        &self,
        request: Request<v1::ReserveSequenceValuesRequest>,
    ) -> Reply<v1::ReserveSequenceValuesResponse> {
        let v1::ReserveSequenceValuesRequest { sequence, count } = request.into_inner();
        self.call(|services| async move {
            let name: QualifiedName = sequence.unwrap_or_default().try_into()?;
            if count > MAX_RESERVED_VALUES {
                let message =
                    format!("cannot reserve {count} values of {name} at once; the limit is {MAX_RESERVED_VALUES}");
                return Err(Refusal::new(Reason::TooLarge, message));
            }
            let values = services.leader.reserve_values(&name, count.max(1) as usize).await?;
            Ok(v1::ReserveSequenceValuesResponse { values })
        })
        .await
    }

    async fn watch_catalog(&self, request: Request<v1::WatchCatalogRequest>) -> Reply<Self::WatchCatalogStream> {
        self.watch(|services, sink| async move {
            let mut watch = services.leader.watch_catalog(request.get_ref().after_revision)?;
            if let Some(revision) = watch.caught_up_at() {
                send_edits(&sink, false, std::iter::empty(), revision).await?;
            }
            loop {
                match watch.next().await? {
                    CatalogUpdate::Snapshot { revision, objects } => {
                        let edits = objects.into_iter().map(|object| (&Edit::Put(object)).into());
                        send_edits(&sink, true, edits, revision).await?;
                    }
                    CatalogUpdate::Change { revision, edits } => {
                        let edits: Vec<_> = edits.iter().map(Into::into).collect();
                        send_edits(&sink, false, edits.into_iter(), revision).await?;
                    }
                }
            }
        })
        .await
    }
}

pub(super) fn no_database(name: &str) -> Refusal {
    Refusal::new(Reason::NotFound, format!("database {} does not exist", quote_identifier(name)))
}

pub(crate) fn table(catalog: &Catalog, name: &QualifiedName) -> Result<Arc<Table>> {
    let missing = || Refusal::new(Reason::NotFound, format!("table {name} does not exist. Run: metasrv table list"));
    catalog.table(name).cloned().ok_or_else(missing)
}

/// An empty name means every database.
fn schemas_in(catalog: &Catalog, database: &str) -> Result<Vec<Arc<Schema>>> {
    if database.is_empty() {
        return Ok(catalog.databases().flat_map(|database| catalog.schemas(&database.name)).cloned().collect());
    }
    catalog.database(database).ok_or_else(|| no_database(database))?;
    Ok(catalog.schemas(database).cloned().collect())
}

/// An empty name means every database, or every schema.
fn tables_in(catalog: &Catalog, database: &str, schema: &str) -> Result<Vec<Arc<Table>>> {
    let mut schemas = schemas_in(catalog, database)?;
    schemas.retain(|candidate| schema.is_empty() || candidate.name.schema == schema);
    if schemas.is_empty() && !schema.is_empty() && !database.is_empty() {
        return Err(Refusal::new(
            Reason::NotFound,
            format!("schema {} does not exist", SchemaName::new(database, schema)),
        ));
    }
    Ok(schemas.iter().flat_map(|schema| catalog.tables_in(&schema.name)).cloned().collect())
}

/// The oldest first. Their database or schema may be gone too.
fn dropped_in(catalog: &Catalog, database: &str, schema: &str) -> Vec<Arc<Table>> {
    let is_wanted = |name: &QualifiedName| {
        (database.is_empty() || name.database == database) && (schema.is_empty() || name.schema == schema)
    };
    catalog.dropped_tables().filter(|table| is_wanted(&table.name)).cloned().collect()
}

pub(crate) async fn sizes_of(leader: &Leader, tables: &[Arc<Table>]) -> BTreeMap<NodeId, Sizes> {
    leader.region_sizes(&Vec::from_iter(tables.iter().flat_map(|table| table.routes.iter().copied()))).await
}

/// `None` if a node did not say.
pub(crate) fn table_bytes(table: &Table, sizes: &BTreeMap<NodeId, Sizes>) -> Option<u64> {
    table.routes.iter().map(|route| Some(sizes.get(&route.node)?.of(route.region))).sum()
}

async fn dropped_summaries(leader: &Leader, tables: &[Arc<Table>]) -> Vec<v1::TableSummary> {
    let sizes = sizes_of(leader, tables).await;
    let describe = |table: &Arc<Table>| {
        let dropped_at = UNIX_EPOCH + Duration::from_micros(table.dropped.as_ref()?.at_micros.unsigned_abs());
        let dropped = v1::DroppedTable {
            kept_as: table.name.name.clone(),
            dropped_at: Some(dropped_at.into()),
            kept_until: Some((dropped_at + leader.keep_dropped()).into()),
            bytes: table_bytes(table, &sizes),
            node_ids: BTreeSet::from_iter(table.routes.iter().map(|route| route.node.0)).into_iter().collect(),
        };
        Some(v1::TableSummary { name: Some((&table.own_name()).into()), dropped: Some(dropped), ..summary(table) })
    };
    tables.iter().filter_map(describe).collect()
}

fn summary(table: &Table) -> v1::TableSummary {
    v1::TableSummary {
        id: table.id.0,
        name: Some((&table.name).into()),
        version: table.version,
        columns: table.columns.len() as u32,
        regions: table.routes.len() as u32,
        physical_table: table.physical.as_ref().map(|physical| (&physical.name).into()),
        dropped: None,
    }
}

pub(crate) fn placements(
    table: &Table,
    nodes: &BTreeMap<NodeId, NodeInfo>,
    sizes: &BTreeMap<NodeId, Sizes>,
) -> Vec<v1::RegionPlacement> {
    let placement = |(partition, route): (usize, &Route)| {
        let (node, host) = (nodes.get(&route.node), table.hosts().get(partition));
        let location = |node: &NodeInfo| {
            let (own, host) = (route.region.to_string(), host.unwrap_or(&route.region).to_string());
            node.location_template.replace("{id}", &own).replace("{host}", &host)
        };
        v1::RegionPlacement {
            id: route.region.0,
            table: Some((&table.name).into()),
            node_id: route.node.0,
            address: node.map(|node| node.address.clone()).unwrap_or_default(),
            location: node.map(location).unwrap_or_default(),
            physical_region_id: host.map(|host| host.0),
            bytes: sizes.get(&route.node).map(|sizes| sizes.of(route.region)),
        }
    };
    table.routes.iter().enumerate().map(placement).collect()
}

fn finding(finding: Finding) -> v1::Finding {
    let kind = match finding.kind {
        FindingKind::Orphan => v1::finding::Kind::Orphan,
        FindingKind::Missing => v1::finding::Kind::Missing,
        FindingKind::Drifted => v1::finding::Kind::Drifted,
        FindingKind::Damaged => v1::finding::Kind::Damaged,
        FindingKind::Outdated => v1::finding::Kind::Outdated,
        FindingKind::NodeBehind => v1::finding::Kind::NodeBehind,
        FindingKind::Twin => v1::finding::Kind::Twin,
        FindingKind::StoreBehind => v1::finding::Kind::StoreBehind,
        FindingKind::Foreign => v1::finding::Kind::Foreign,
        FindingKind::Unreachable => v1::finding::Kind::Unreachable,
    };
    v1::Finding {
        kind: kind.into(),
        node_id: finding.node.0,
        region_id: finding.region.map(|region| region.0),
        table: finding.table.as_ref().map(Into::into),
        detail: finding.detail,
        ..Default::default()
    }
}

async fn send_text(sink: &Sink<v1::DumpResponse>, mut text: &str) -> Result<()> {
    while !text.is_empty() {
        let end = (PAGE_BYTES..text.len()).find(|&end| text.is_char_boundary(end)).unwrap_or(text.len());
        sink.send(v1::DumpResponse { sql: text[..end].to_owned() }).await?;
        text = &text[end..];
    }
    Ok(())
}

/// Sends a snapshot or a change, in at least one message.
async fn send_edits(
    sink: &Sink<v1::WatchCatalogResponse>,
    mut reset: bool,
    edits: impl Iterator<Item = v1::CatalogEdit> + Send,
    revision: u64,
) -> Result<()> {
    let mut rest = edits.peekable();
    loop {
        let edits = take_page(&mut rest, PAGE_BYTES);
        let revision = rest.peek().is_none().then_some(revision);
        sink.send(v1::WatchCatalogResponse { reset: std::mem::take(&mut reset), edits, revision }).await?;
        if revision.is_some() {
            return Ok(());
        }
    }
}
